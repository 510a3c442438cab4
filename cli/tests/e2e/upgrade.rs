//! A whole data directory, as a release has left it.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, in_repository, run, wait_for};

const MAIL: &str = "/v1/topics/orders/subscriptions/mail";

fn fields(messages: &Value, name: &str) -> Value {
    messages["messages"].as_array().unwrap().iter().map(|message| message[name].clone()).collect()
}

/// `tidelog dev` 0.1.0 was killed with three orders tiered and two in an open segment. The subscription had acked the
/// first, rejected the second and nacked the third.
#[test]
fn what_dev_has_stored_in_format_1_opens_whole() {
    let cluster = Cluster::plan_dev();
    let (archive, data_dir) = (in_repository("cli/fixtures/dev-v1.tar.gz"), &cluster.brokers[0].data_dir);
    std::fs::create_dir_all(data_dir).unwrap();
    run(Command::new("tar").arg("-xzf").arg(archive).args(["-C", data_dir])).success();
    let cluster = cluster.started();
    let dev = cluster.broker();

    let orders = dev.get("/v1/topics/orders/partitions/0/messages").json(200);
    assert_eq!(fields(&orders, "body"), json!(["order 0", "order 1", "order 2", "order 3", "order 4"]));
    assert_eq!(
        (&orders["messages"][4]["key"], &orders["messages"][4]["headers"]),
        (&json!("k4"), &json!({"by": "shop"}))
    );
    assert_eq!(dev.get("/v1/groups/billing").json(200)["lag"], 3);
    let mail = dev.get(MAIL).json(200);
    assert_eq!([&mail["acked"], &mail["dead_lettered"], &mail["backlog"]], [1, 1, 3]);

    // A redrive needs format 2, to which the cluster moves on by itself.
    let redrive = || Some(dev.post(&format!("{MAIL}/redrive"), "{}")).filter(|reply| reply.status == 200);
    assert_eq!(wait_for("a redrive is taken", redrive).json(200)["redriven"], 1);
    let received = dev.post(&format!("{MAIL}/receive"), r#"{"max": 10}"#).json(200);
    assert_eq!(fields(&received, "body"), json!(["order 2", "order 3", "order 4", "order 1"]));
    assert_eq!(fields(&received, "attempt"), json!([2, 1, 1, 1]));
    let published = dev.post("/v1/topics/orders/messages", r#"{"body": "order 5"}"#).json(201);
    assert_eq!(published["offset"], 6);
}
