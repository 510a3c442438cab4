//! One subscription through SQS and REST.

use serde_json::{Value, json};

use super::{Queue, bodies, request};
use crate::harness::Cluster;
use crate::subscriptions::Rest;

#[test]
fn a_subscription_is_a_queue_with_its_own_settings_and_messages_from_any_door() {
    let cluster = Cluster::dev();
    cluster.create_topic("t", json!({"partitions": 3}));
    let settings = json!({"mode": "fifo", "visibility_timeout": "10m", "filter": {"headers": {"type": "paid"}}});
    let (rest, queue) = (Rest::create(&cluster, "mail", settings), Queue(cluster.broker(), "t--mail.fifo"));
    let listed = request(cluster.broker(), "ListQueues", &json!({"QueueNamePrefix": "t"})).json(200);
    assert_eq!(listed["QueueUrls"], json!([format!("http://{}/000000000000/t--mail.fifo", cluster.broker().address)]));
    assert_eq!([queue.attribute("VisibilityTimeout"), queue.attribute("DeduplicationScope")], ["600", "queue"]);

    let publish = |key, body, kind, priority| {
        let message = json!({"key": key, "body": body, "headers": {"type": kind}, "priority": priority});
        cluster.broker().post("/v1/topics/t/messages", message).json(201);
    };
    publish("a", "plain", "paid", 0);
    publish("b", "left out", "sent", 0);
    publish("c", "\u{0}", "paid", 9);
    let received = queue.receive(json!({}));
    assert_eq!(bodies(&received), ["AA==", "plain"]);
    assert_eq!(received[0]["MessageAttributes"]["tidelog-encoding"]["StringValue"], "base64");
    assert_eq!(received[1]["MessageAttributes"], json!({"type": {"DataType": "String", "StringValue": "paid"}}));
    assert_eq!((&received[1]["Attributes"]["MessageGroupId"], &rest.describe()["in_flight"]), (&json!("a"), &json!(2)));
    received.iter().for_each(|message| queue.delete(message));

    let typed = json!({"type": {"DataType": "String", "StringValue": "paid"}});
    let sent =
        json!({"MessageBody": "b", "MessageGroupId": "g", "MessageDeduplicationId": "1", "MessageAttributes": typed});
    queue.call("SendMessage", sent);
    let native = rest.next();
    assert_eq!([&native["key"], &native["body"]], ["g", "b"]);
    queue.call("DeleteQueue", json!({}));
    assert_eq!(cluster.broker().get("/v1/topics/t/subscriptions").json(200)["subscriptions"], json!([]));
}

#[test]
fn a_queue_on_a_topic_that_exists_starts_empty_and_leaves_that_as_it_is() {
    let cluster = Cluster::dev();
    cluster.create_topic("t", "");
    cluster.broker().post("/v1/topics/t/messages", json!({"body": "before"})).json(201);
    let queue = Queue::create(&cluster, "t", json!({}));
    queue.send("after");
    assert_eq!(bodies(&queue.next()), ["after"]);
    queue.call("DeleteQueue", json!({}));
    let topic = cluster.broker().get("/v1/topics/t").json(200);
    assert_eq!((&topic["drop_settled"], &topic["partitions"][0]["end"]), (&json!(false), &json!(2)));
}

#[test]
fn a_send_that_is_repeated_after_a_purge_reaches_the_topics_other_queue_once() {
    let cluster = Cluster::dev();
    cluster.create_topic("t", "");
    let [_, other] = ["a", "b"].map(|name| Rest::create(&cluster, name, json!({"mode": "fifo"})));
    let queue = Queue(cluster.broker(), "t--a.fifo");
    let send =
        || queue.call("SendMessage", json!({"MessageBody": "b", "MessageGroupId": "g", "MessageDeduplicationId": "1"}));
    let first = send();
    queue.call("PurgeQueue", json!({}));
    assert_eq!((send(), &other.describe()["backlog"]), (first, &json!(1)));
}

#[test]
fn rest_has_what_sqs_has_added_to_queues() {
    let cluster = Cluster::dev();
    cluster.create_topic("t", "");
    let (shared, fifo) =
        (Rest::create(&cluster, "s", json!({"fair": true})), Rest::create(&cluster, "f", json!({"mode": "fifo"})));
    for key in ["a", "a", "b"] {
        cluster.broker().post("/v1/topics/t/messages", json!({"key": key, "body": ""})).json(201);
    }
    let receive = |queue: &Rest<'_>, body| queue.post("receive", body, 200)["messages"].as_array().unwrap().clone();
    let offsets = |messages: &[Value]| Vec::from_iter(messages.iter().map(|it| it["offset"].as_u64().unwrap()));

    let received = receive(&shared, json!({"visibility_timeout": "0s"}));
    assert_eq!(offsets(&received), [0, 2, 1]);
    let receipts = json!([received[0]["receipt"]]);
    assert_eq!(shared.post("ack", json!({"receipts": receipts}), 200)["stale"], receipts);
    shared.post("ack", json!({"receipts": receipts, "even_if_late": true}), 204);
    let again = shared.receive(9);
    assert_eq!((offsets(&again), &again[0]["first_delivered_at"]), (vec![1, 2], &received[2]["first_delivered_at"]));

    let asked = json!({"max": 2, "several_per_key": true, "id": "one"});
    let received = receive(&fifo, asked.clone());
    assert_eq!((offsets(&received), &receive(&fifo, asked)), (vec![0, 1], &received));
    fifo.post("ack", json!({"receipts": [received[0]["receipt"]], "even_if_late": true}), 400);
}
