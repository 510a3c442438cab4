//! Dead letters, where they meet other features.

use tidelog_proto::limits::MESSAGE_BYTES;

use super::*;

#[test]
fn purging_the_letters_of_one_subscription_leaves_those_of_another_in_their_topic() {
    let cluster = with_topic(json!({}));
    let one = Rest::create(&cluster, "s", json!({}));
    let other = Rest::create(&cluster, "other", json!({"dead_letter_topic": "t.s.dlq"}));
    publish(&cluster, plain(&["a", "b"]));
    one.reject_all(2);
    expire_all(&cluster, "t.s.dlq", 2);
    other.reject_all(2);
    other.alter(json!({"dead_letter_topic": "elsewhere"}));
    publish(&cluster, plain(&["c"]));
    one.settle("reject", [&one.next()]);
    wait_until("the last letter", || first_partition(&cluster, "t.s.dlq")["end"] == 5);

    assert_eq!(one.post("purge", json!({"dead_letters": true}), 200), json!({"purged": 1}));
    other.settle("ack", [&other.next()]);
    assert_eq!(other.post("redrive", json!({}), 200), json!({"redriven": 2}));
    assert_eq!(bodies(&other.receive(9)), ["a", "b"]);
}

#[test]
fn a_redriven_message_keeps_its_id_and_headers_and_no_id_can_stop_it() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({}));
    let headers = json!({"tidelog-dead-line": "noon", "tidelog-dead-reason": "mine"});
    publish(&cluster, json!({"body": "a", "id": "order-7", "headers": headers}));
    queue.reject_all(1);
    publish(&cluster, json!([{"body": "b", "id": "1:2:0:0"}, {"body": "c", "id": "1:id"}]));
    queue.settle("ack", &queue.receive(9));
    queue.post("redrive", json!({}), 200);
    let again = queue.next();
    assert_eq!([&again["body"], &again["id"], &again["headers"]], [&json!("a"), &json!("order-7"), &headers]);

    let later = cluster.broker().post("/v1/topics/t/messages", json!({"body": "d", "id": "1:"})).json(201);
    assert_eq!(later["duplicate"], Value::Null);
}

#[test]
fn the_letter_of_the_largest_message_names_its_origin() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({}));
    publish(&cluster, json!({"body": "x".repeat(MESSAGE_BYTES)}));
    queue.reject_all(1);
    let headers = &fetch(&cluster, "t.s.dlq")[0]["headers"];
    assert_eq!([&headers["tidelog-dead-topic"], &headers["tidelog-dead-reason"]], ["t", "rejected"]);
    queue.post("redrive", json!({}), 200);
    assert_eq!(queue.next()["body"].as_str().unwrap().len(), MESSAGE_BYTES);
}

#[test]
fn a_keyless_letter_returns_to_a_topic_that_has_become_compacted() {
    let cluster = with_topic(json!({}));
    let queue = Rest::create(&cluster, "s", json!({}));
    publish(&cluster, json!({"body": "a"}));
    queue.reject_all(1);
    cluster.broker().send("PATCH", "/v1/topics/t", r#"{"compact": true}"#).json(200);
    queue.post("redrive", json!({}), 200);
    assert_eq!(queue.next()["body"], "a");
    publish(&cluster, json!({"body": "b", "key": "k"}));
    queue.reject_all(1);
}

#[test]
fn after_a_growth_a_redriven_message_lines_up_with_its_key() {
    let cluster = Cluster::start(1, 1, 2);
    cluster.create_topic("t", json!({"replicas": 1}));
    let queue = Rest::create(&cluster, "s", json!({"mode": "fifo"}));
    let keyed = |body| (0..8).map(|key| json!({"key": key.to_string(), "body": body})).collect();
    publish(&cluster, keyed("old"));
    queue.reject_all(8);
    run(&mut cluster.cli(&["topic", "grow", "t", "--partitions", "5"])).success();
    publish(&cluster, keyed("new"));
    let held: Vec<_> = (0..8).map(|_| queue.next()).collect();
    queue.post("redrive", json!({}), 200);
    queue.wait_for_count("moving", 0);
    assert_eq!((queue.receive(99), queue.counts(["behind"])), (vec![], [8]));
    queue.settle("ack", &held);
    assert_eq!(bodies(&Vec::from_iter((0..8).map(|_| queue.next()))), ["old"; 8]);
}

#[test]
fn a_keys_letters_from_before_and_after_each_growth_return_in_order() {
    let cluster = Cluster::start(1, 1, 2);
    cluster.create_topic("t", json!({"replicas": 1, "partitions": 2}));
    let queue = Rest::create(&cluster, "s", json!({"mode": "fifo"}));
    for partitions in ["3", "5", "7"] {
        publish(&cluster, (0..6).map(|key| json!({"key": key.to_string(), "body": partitions})).collect());
        queue.reject_all(6);
        run(&mut cluster.cli(&["topic", "grow", "t", "--partitions", partitions])).success();
    }
    assert_eq!(queue.post("redrive", json!({}), 200), json!({"redriven": 18}));
    for body in ["3", "5", "7"] {
        let held: Vec<_> = (0..6).map(|_| queue.next()).collect();
        assert_eq!(bodies(&held), [body; 6]);
        queue.settle("ack", &held);
    }
}

#[test]
fn letters_that_their_topic_has_lost_are_neither_counted_nor_redriven() {
    let cluster = with_topic(json!({}));
    cluster.create_topic("brief", json!({"retention": "1s"}));
    let deleted = Rest::create(&cluster, "s", json!({}));
    let expired = Rest::create(&cluster, "other", json!({"dead_letter_topic": "brief"}));
    publish(&cluster, plain(&["a", "b", "c"]));
    deleted.reject_all(3);
    expired.settle("reject", &expired.receive(3));
    cluster.broker().send("DELETE", "/v1/topics/t.s.dlq?erase=true", "").json(204);
    wait_until("the letters to expire", || first_partition(&cluster, "brief")["start"] == 3);
    for queue in [deleted, expired] {
        assert_eq!(queue.counts(["dead_lettered", "removed"]), [0, 3]);
        assert_eq!(queue.post("redrive", json!({}), 200), json!({"redriven": 0}));
    }
}

#[test]
fn letters_that_cannot_move_are_counted_with_the_cause_and_hold_nothing_up() {
    let cluster = with_topic(json!({}));
    cluster.create_topic("table", json!({"compact": true}));
    let queue = Rest::create(&cluster, "s", json!({"mode": "fifo"}));
    publish(&cluster, ["a", "b", "c"].map(|body| json!({"body": body, "key": "k"})).into_iter().collect());
    queue.reject_all(1);
    queue.alter(json!({"dead_letter_topic": "table"}));
    queue.settle("reject", [&queue.next()]);
    queue.wait_for_count("stuck", 1);
    let described = run(&mut cluster.cli(&["subscription", "describe", "t", "s"])).success();
    assert!(described.text().contains("\"table\" is compacted"), "{}", described.text());

    queue.post("redrive", json!({}), 200);
    for body in ["c", "a"] {
        let message = queue.next();
        assert_eq!(message["body"], body);
        queue.settle("ack", [&message]);
    }
    queue.alter(json!({"dead_letter_topic": "log"}));
    queue.wait_for_count("dead_lettered", 1);
    assert_eq!((bodies(&fetch(&cluster, "log")), queue.counts(["stuck"])), (vec!["b"], [0]));
}
