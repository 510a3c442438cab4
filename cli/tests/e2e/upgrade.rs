//! A whole data directory, as a release has left it.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Node, in_repository, run, wait_for, wait_until};
use crate::steps::retried;

const MAIL: &str = "/v1/topics/orders/subscriptions/mail";

fn unpack(fixture: &str, folder: &str) {
    std::fs::create_dir_all(folder).unwrap();
    let archive = in_repository(&format!("cli/fixtures/{fixture}.tar.gz"));
    run(Command::new("tar").arg("-xzf").arg(archive).args(["-C", folder])).success();
}

fn fields(messages: &Value, name: &str) -> Value {
    messages["messages"].as_array().unwrap().iter().map(|message| message[name].clone()).collect()
}

/// `tidelog dev` 0.1.0 was killed with three orders tiered and two in an open segment. The subscription had acked the
/// first, rejected the second and nacked the third.
#[test]
fn what_dev_has_stored_in_format_1_opens_whole() {
    let cluster = Cluster::plan_dev();
    unpack("dev-v1", &cluster.brokers[0].data_dir);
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

/// `tidelog dev` 0.1.0 was killed with each of 40 orders in an object of its own, and the group `billing` at offset 7.
const HISTORY: &str = "dev-history-v1";

fn assert_history(cluster: &Cluster) {
    let get = |path: &str| retried(|| cluster.broker().get(path)).json(200);
    let orders = get("/v1/topics/orders/partitions/0/messages");
    assert_eq!(fields(&orders, "body"), Value::from_iter((0..40).map(|it| format!("order {it:<5000}"))));
    let time = orders["messages"][20]["timestamp"].as_str().unwrap();
    assert_eq!(get(&format!("/v1/topics/orders/partitions/0/messages?time={time}"))["messages"][0]["offset"], 20);
    assert_eq!(get("/v1/groups/billing")["lag"], 33);
}

fn await_manifest(data_dir: &str) {
    let objects = || std::fs::read_dir(format!("{data_dir}/store/segments/1")).unwrap().flatten();
    wait_until("a manifest", || objects().any(|it| it.path().extension().is_some_and(|it| it == "manifest")));
}

#[test]
fn a_history_of_format_1_moves_into_a_manifest() {
    let cluster = Cluster::plan_dev();
    unpack(HISTORY, &cluster.brokers[0].data_dir);
    let cluster = cluster.started();
    await_manifest(&cluster.broker().data_dir);
    cluster.kill_all();
    cluster.start_all();
    assert_history(&cluster);
}

#[test]
fn a_bucket_of_format_1_is_recovered_and_again_once_it_has_a_manifest() {
    let cluster = Cluster::plan(1, 1, 1);
    let folder = cluster.sandbox.path("dev");
    unpack(HISTORY, &folder);
    let url = format!("file://{folder}/store");
    let cluster = cluster.with_store(&url);
    let recover = |flags: &[&str]| run(cluster.cli(&["cluster", "recover", "--store", &url]).args(flags));
    for witness in ["first-witness", "second-witness"] {
        recover(&[]).success();
        cluster.start_all();
        await_manifest(&folder);
        assert_history(&cluster);
        cluster.create_topic(witness, json!({"replicas": 1}));
        wait_until("a snapshot", || recover(&["--dry-run"]).text().contains(witness));
        cluster.kill_all();
        cluster.metadata.iter().chain(&cluster.bookies).for_each(Node::wipe);
    }
}
