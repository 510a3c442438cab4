//! Redrive policies, and the tasks that move dead letters.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Queue, bodies};
use crate::harness::{Cluster, wait_for, wait_until};
use crate::subscriptions::Rest;

/// A message dies as soon as it has been received.
fn give_up_at_once(queue: Queue<'_>, dead: Queue<'_>) {
    let policy = json!({"deadLetterTargetArn": dead.arn(), "maxReceiveCount": 1}).to_string();
    queue.call("SetQueueAttributes", json!({"Attributes": {"RedrivePolicy": policy, "VisibilityTimeout": "0"}}));
    assert_eq!(queue.attribute("RedrivePolicy"), policy);
}

fn latest_task(dead: Queue<'_>) -> Value {
    dead.call("ListMessageMoveTasks", json!({"SourceArn": dead.arn()}))["Results"][0].take()
}

fn ended_task(dead: Queue<'_>) -> Value {
    wait_for("the task to end", || Some(latest_task(dead)).filter(|task| task["Status"] != "RUNNING"))
}

#[test]
fn a_dead_letter_keeps_its_id_and_returns_to_its_own_queue_alone() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", "");
    let [mail, audit] = ["orders--mail", "orders--audit"].map(|name| Queue(cluster.broker(), name));
    for name in ["mail", "audit"] {
        cluster.broker().put(&format!("/v1/topics/orders/subscriptions/{name}"), "").json(201);
    }
    let dead = Queue::create(&cluster, "dead", json!({}));
    give_up_at_once(mail, dead);
    let id = mail.send("paid");
    assert_eq!([mail.next(), audit.next()].map(|it| it.len()), [1, 1]);

    wait_until("it has died", || dead.attribute("ApproximateNumberOfMessages") == "1");
    let letter = dead.receive(json!({"VisibilityTimeout": 0})).remove(0);
    assert_eq!((&letter["MessageId"], letter.get("MessageAttributes")), (&id, None));
    assert_eq!(letter["Attributes"]["DeadLetterQueueSourceArn"], mail.arn());
    mail.call("SetQueueAttributes", json!({"Attributes": {"VisibilityTimeout": "600"}}));
    dead.send("sent here");
    dead.call("StartMessageMoveTask", json!({"SourceArn": dead.arn()}));
    let task = ended_task(dead);
    assert_eq!(task["FailureReason"], "CouldNotDetermineMessageSource");
    assert_eq!(task["ApproximateNumberOfMessagesMoved"], 1);
    assert_eq!([bodies(&mail.next()), bodies(&dead.next())], [["paid"], ["sent here"]]);
    assert_eq!(audit.attribute("ApproximateNumberOfMessages"), "0");
}

#[test]
fn a_dead_letter_queue_that_is_made_again_has_what_has_died_meanwhile() {
    let cluster = Cluster::dev();
    let [jobs, dead] = ["jobs", "dead"].map(|name| Queue::create(&cluster, name, json!({})));
    give_up_at_once(jobs, dead);
    dead.call("DeleteQueue", json!({}));
    jobs.send("resize");
    jobs.next();
    let describe = || cluster.broker().get("/v1/topics/jobs/subscriptions/sqs").json(200);
    wait_until("it has died", || describe()["dead_lettered"] == 1);
    assert_eq!(bodies(&Queue::create(&cluster, "dead", json!({})).next()), ["resize"]);
}

#[test]
fn a_letter_is_moved_to_the_partition_that_its_publisher_chose() {
    let cluster = Cluster::dev();
    cluster.create_topic("t", json!({"partitions": 2}));
    let rest = Rest::create(&cluster, "s", json!({"mode": "fifo"}));
    let (queue, dead) = (Queue(cluster.broker(), "t--s.fifo"), Queue::create(&cluster, "dead.fifo", json!({})));
    give_up_at_once(queue, dead);
    // Its key would choose the other.
    cluster.broker().post("/v1/topics/t/messages", json!({"key": "kafka", "body": "", "partition": 1})).json(201);
    queue.next();
    wait_until("it has died", || dead.attribute("ApproximateNumberOfMessages") == "1");
    dead.call("StartMessageMoveTask", json!({"SourceArn": dead.arn()}));
    assert_eq!(rest.next()["partition"], 1);
}

#[test]
fn a_move_outlives_its_broker_and_keeps_each_message_once_and_in_order() {
    let cluster = Cluster::start(1, 3, 2);
    let [dead, _] = ["dead.fifo", "orders.fifo"].map(|name| Queue::create(&cluster, name, json!({})));
    give_up_at_once(Queue::create(&cluster, "source.fifo", json!({})), dead);
    let sent = Vec::from_iter((0..40).map(|number| number.to_string()));
    for some in sent.chunks(10) {
        let entry = |id| json!({"Id": id, "MessageBody": id, "MessageDeduplicationId": id, "MessageGroupId": "g"});
        dead.call("SendMessageBatch", json!({"Entries": Vec::from_iter(some.iter().map(entry))}));
    }
    let [dead, target] = ["dead.fifo", "orders.fifo"].map(|name| Queue(cluster.non_owner("dead.fifo", 0), name));
    let task = json!({"SourceArn": dead.arn(), "DestinationArn": target.arn(), "MaxNumberOfMessagesPerSecond": 10});
    dead.call("StartMessageMoveTask", task);
    wait_until("some have moved", || latest_task(dead)["ApproximateNumberOfMessagesMoved"] != 0);
    cluster.owner("dead.fifo", 0).kill();

    assert_eq!(ended_task(dead)["Status"], "COMPLETED");
    let mut received = Vec::new();
    while received.len() < sent.len() {
        let some = target.next();
        some.iter().for_each(|message| target.delete(message));
        received.extend(some);
    }
    assert_eq!(bodies(&received), sent);
    assert_eq!(BTreeSet::from_iter(received.iter().map(|it| it["MessageId"].to_string())).len(), sent.len());
    assert_eq!([dead, target].map(|queue| queue.attribute("ApproximateNumberOfMessages")), ["0", "0"]);
}
