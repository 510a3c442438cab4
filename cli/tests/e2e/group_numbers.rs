//! What REST, the command line and the metrics say of groups and topics is so, and what they show is what is done.

use serde_json::{Value, json};

use crate::harness::{Cluster, run, wait_for, wait_until};

fn publish(cluster: &Cluster, topic: &str, partition: u32, count: usize) {
    let messages = Value::from_iter((0..count).map(|number| json!({"body": number, "partition": partition})));
    cluster.broker().post(&format!("/v1/topics/{topic}/messages"), messages).json(201);
}

#[test]
fn a_seek_and_a_redrive_do_what_was_shown_and_no_more() {
    let cluster = Cluster::dev();
    let (broker, dead) = (cluster.broker(), "t.g.group.dlq");
    cluster.create_topic("t", json!({"partitions": 2}));
    cluster.create_topic(dead, json!({}));
    [("t", 0, 2), ("t", 1, 3), (dead, 0, 1)]
        .into_iter()
        .for_each(|(topic, to, count)| publish(&cluster, topic, to, count));
    broker.put("/v1/topics/t/partitions/0/offsets/g", json!({"committed": 0})).json(204);
    let group = || broker.get("/v1/groups/g").json(200);
    let (shown, preview) =
        (group(), broker.post("/v1/groups/g/seek", json!({"to": "latest", "dry_run": true})).json(200));
    assert_eq!([&shown["lag"], &shown["dead_letters"]], [5, 1]);
    assert_eq!(
        preview["moves"][1],
        json!({"topic": "t", "partition": 1, "from": null, "to": 3, "skipped": 3, "repeated": 0})
    );

    [("t", 0, 500), (dead, 0, 20)].into_iter().for_each(|(topic, to, count)| publish(&cluster, topic, to, count));
    assert_eq!(broker.post("/v1/groups/g/seek", &preview).json(200), preview);
    let redrive = |until: &Value| broker.post("/v1/groups/g/redrive", json!({"until": until}));
    assert_eq!(redrive(&json!([])).json(200)["redriven"], 0);
    assert_eq!(redrive(&shown["dead_letter_ends"]).json(200)["redriven"], 1);
    // As if it had been cut off before it noted how far it had come.
    broker.put(&format!("/v1/topics/{dead}/partitions/0/offsets/g"), json!({"committed": 0})).json(204);
    redrive(&shown["dead_letter_ends"]).json(200);
    assert_eq!([&group()["lag"], &group()["dead_letters"]], [501, 20]);
    assert_eq!(broker.get("/v1/topics/t").json(200)["messages"], 505);
    let described = run(&mut cluster.cli(&["topic", "describe", "t"])).success();
    assert!(
        described.text().lines().any(|line| line.split_whitespace().eq(["messages", "505"])),
        "{}",
        described.text()
    );
    let newest = broker.get("/v1/topics/t/partitions/0/messages?last=2").json(200)["messages"].take();
    assert_eq!([&newest[0]["offset"], &newest[1]["offset"], &newest[2]], [&json!(500), &json!(501), &Value::Null]);

    redrive(&json!([{"topic": "t", "partition": 0, "offset": 9}])).json(400);
    broker.post("/v1/groups/g/seek", json!({"to": "latest", "moves": preview["moves"]})).json(400);
    broker.post("/v1/groups/g/seek", json!({"moves": []})).json(400);
    broker
        .post("/v1/groups/g/seek", json!({"moves": [{"topic": "t", "partition": 0, "from": 2, "to": 999}]}))
        .json(416);
    broker.get("/v1/topics/t/partitions/0/messages?last=2&offset=0").json(400);
}

#[test]
fn how_far_a_group_is_behind_is_unknown_while_its_bookies_are_down() {
    let cluster = Cluster::start(1, 1, 1);
    let (broker, series) = (cluster.broker(), r#"tidelog_group_lag_seconds{group="g",topic="t"}"#);
    cluster.create_topic("t", json!({"partitions": 2, "replicas": 1}));
    publish(&cluster, "t", 0, 3);
    for partition in 0..2 {
        broker.put(&format!("/v1/topics/t/partitions/{partition}/offsets/g"), json!({"committed": 0})).json(204);
    }
    wait_until("the age to be told", || broker.get("/metrics").metric(series) > Some(0.0));

    cluster.bookies[0].kill();
    let group = wait_for("the age to be unknown", || {
        Some(broker.get("/v1/groups/g").json(200)).filter(|group| group["partitions"][0]["lag_seconds"].is_null())
    });
    assert_eq!((group.get("lag_seconds"), &group["partitions"][1]["lag"]), (Some(&Value::Null), &json!(0)), "{group}");
    wait_until("the gauge to go", || broker.get("/metrics").metric(series).is_none());
}
