//! Sending, receiving and deleting.

use serde_json::{Value, json};

use super::{Queue, bodies, request};
use crate::harness::{Cluster, request as plain_request, run};

#[test]
fn a_late_delete_deletes_and_never_in_another_queue_of_that_name() {
    let cluster = Cluster::dev();
    let queue = Queue::create(&cluster, "jobs", json!({}));
    let id = queue.send("old");
    let [first, second] = [(); 2].map(|()| queue.receive(json!({"VisibilityTimeout": 0})).remove(0));
    let seen = |it: &Value| {
        ["ApproximateReceiveCount", "ApproximateFirstReceiveTimestamp"].map(|name| it["Attributes"][name].clone())
    };
    assert_eq!((&second["MessageId"], seen(&second)), (&id, ["2".into(), seen(&first)[1].clone()]));
    queue.delete(&first);
    assert_eq!(queue.receive(json!({})), [] as [Value; 0]);

    queue.call("DeleteQueue", json!({}));
    cluster.broker().get("/v1/topics/jobs").json(404);
    assert_eq!(queue.refusal("SendMessage", json!({"MessageBody": "a"})), "AWS.SimpleQueueService.NonExistentQueue");
    Queue::create(&cluster, "jobs", json!({"VisibilityTimeout": "0"}));
    assert_ne!(queue.send("new"), id);
    assert_eq!(bodies(&queue.receive(json!({}))), ["new"]);
    assert_eq!(
        queue.refusal("DeleteMessage", json!({"ReceiptHandle": first["ReceiptHandle"]})),
        "ReceiptHandleIsInvalid"
    );
    assert_eq!(bodies(&queue.receive(json!({}))), ["new"]);
}

#[test]
fn a_fifo_queue_deduplicates_across_groups_and_repeats_a_receive_through_a_restart() {
    let cluster = Cluster::dev();
    let queue = Queue::create(
        &cluster,
        "orders.fifo",
        json!({"ContentBasedDeduplication": "true", "VisibilityTimeout": "600"}),
    );
    let send = |group, body| queue.call("SendMessage", json!({"MessageBody": body, "MessageGroupId": group}));
    let first = send("a", "a1");
    send("b", "b1");
    send("a", "a2");
    let receive = |attempt| queue.receive(json!({"ReceiveRequestAttemptId": attempt}));
    let mut received = receive("one");
    assert_eq!(bodies(&received), ["a1", "a2", "b1"]);

    cluster.kill_all();
    cluster.start_all();
    assert_eq!(send("c", "a1"), first);
    send("a", "a3");
    assert_eq!(receive("two"), [] as [Value; 0]);
    received.swap(1, 2);
    assert_eq!(receive("one"), received);
    received.iter().chain(&received).for_each(|message| queue.delete(message));
    assert_eq!(bodies(&receive("two")), ["a3"]);
}

#[test]
fn a_send_that_is_repeated_after_a_growth_is_stored_once() {
    let cluster = Cluster::dev();
    let queue = Queue::create(&cluster, "orders.fifo", json!({"ContentBasedDeduplication": "true"}));
    let send = |group| queue.call("SendMessage", json!({"MessageBody": group, "MessageGroupId": group}));
    let first = ["a", "b", "c", "d"].map(send);
    run(&mut cluster.cli(&["topic", "grow", "orders.fifo", "--partitions", "4"])).success();
    assert_eq!(["a", "b", "c", "d"].map(send), first);
    assert_eq!(queue.attribute("ApproximateNumberOfMessages"), "4");
}

#[test]
fn a_noisy_group_delays_no_other_in_a_standard_queue() {
    let cluster = Cluster::dev();
    let queue = Queue::create(&cluster, "jobs", json!({}));
    let entries =
        Vec::from_iter((0..10).map(|id| json!({"Id": id.to_string(), "MessageBody": "noise", "MessageGroupId": "a"})));
    (0..20).for_each(|_| drop(queue.call("SendMessageBatch", json!({"Entries": entries}))));
    queue.call("SendMessage", json!({"MessageBody": "quiet", "MessageGroupId": "b"}));
    assert_eq!(queue.attribute("ApproximateNumberOfMessages"), "201");
    assert_eq!(bodies(&queue.receive(json!({})))[..3], ["noise", "quiet", "noise"]);
}

#[test]
fn a_batch_reports_each_entry_and_bad_input_stores_nothing() {
    let cluster = Cluster::dev();
    let queue = Queue::create(&cluster, "jobs", json!({"MaximumMessageSize": "1024"}));
    let entry = |id: &str, body: &str| json!({"Id": id, "MessageBody": body});
    let entries = [entry("good", "<a>&\r"), entry("control", "\u{1}"), entry("long", &"x".repeat(1_025))];
    let result = queue.call("SendMessageBatch", json!({"Entries": entries}));
    let failed = result["Failed"].as_array().unwrap().iter().map(|it| [it["Id"].clone(), it["Code"].clone()]);
    assert_eq!(Vec::from_iter(failed), [["control", "InvalidMessageContents"], ["long", "InvalidParameterValue"]]);

    let old = |code| format!("AWS.SimpleQueueService.{code}");
    let deep = (0..100).fold(json!([]), |inner, _| json!([inner]));
    let refused = [
        ("SendMessageBatch", json!({"Entries": []}), old("EmptyBatchRequest")),
        ("SendMessageBatch", json!({"Entries": [entry("a", "1"), entry("a", "2")]}), old("BatchEntryIdsNotDistinct")),
        ("SendMessageBatch", json!({"Entries": vec![json!({}); 100_000]}), old("TooManyEntriesInBatchRequest")),
        ("SendMessage", json!({"MessageBody": deep}), "MalformedInput".into()),
        ("SendMessage", json!({"MessageBody": "x".repeat(8 << 20)}), "InvalidParameterValue".into()),
        ("SendMessage", json!({"MessageBody": "a", "DelaySeconds": 901}), "InvalidParameterValue".into()),
        ("SendMessage", json!({}), "MissingParameter".into()),
        (
            "SetQueueAttributes",
            json!({"Attributes": {"DelaySeconds": "1", "Colour": "red"}}),
            "InvalidAttributeName".into(),
        ),
        ("SetQueueAttributes", json!({"Attributes": {"VisibilityTimeout": "-1"}}), "InvalidAttributeValue".into()),
        ("CreateQueue", json!({"QueueName": "jobs", "Attributes": {"DelaySeconds": "1"}}), "QueueAlreadyExists".into()),
        ("CreateQueue", json!({"QueueName": "../jobs"}), "InvalidParameterValue".into()),
        ("Frobnicate", json!({}), "InvalidAction".into()),
    ];
    for (action, parameters, code) in refused {
        assert_eq!(queue.refusal(action, parameters), code, "{action}");
    }
    assert_eq!([queue.attribute("ApproximateNumberOfMessages"), queue.attribute("DelaySeconds")], ["1", "0"]);
    assert_eq!(request(cluster.broker(), "ListQueues", &json!({})).json(200)["QueueUrls"].as_array().unwrap().len(), 1);

    let xml = plain_request(&cluster.broker().address, "POST", "/000000000000/jobs", b"Action=ReceiveMessage").unwrap();
    assert!(xml.text.contains("<Body>&lt;a&gt;&amp;&#xD;</Body>"), "{}", xml.text);
}
