//! Planned changes to a running cluster: drain, decommission, add and replace.

use serde_json::{Value, json};
use tidelog_checker::{Load, WriterKind};

use crate::harness::{Cluster, Node, Output, Traffic, run, wait_until};

fn operate(cluster: &Cluster, arguments: &[&str]) -> Output {
    run(cluster.cli(&["cluster"]).args(arguments))
}

/// Starts one more bookie, and returns its index.
fn add_bookie(cluster: &mut Cluster) -> usize {
    let (sandbox, seed) = (&cluster.sandbox, &cluster.metadata[0].address);
    let bookie = Node::new(sandbox, "bookie", sandbox.address(), &["--metadata", seed, "--zone", "added"]);
    bookie.restart();
    cluster.bookies.push(bookie);
    cluster.bookies.len() - 1
}

fn segments(cluster: &Cluster, bookie: &Node) -> u64 {
    cluster.status_of(bookie)["segments"].as_u64().unwrap()
}

#[track_caller]
fn assert_all_confirmed(traffic: Traffic) {
    traffic.wait_for_progress();
    let tally = traffic.finish().unwrap();
    assert_eq!((tally.failed, tally.confirmed), (0, tally.sent));
}

#[test]
fn a_broker_is_drained_under_load_and_no_client_gets_an_error() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("orders", json!({"partitions": 4}));
    let writers = vec![WriterKind::Idempotent, WriterKind::ById];
    let traffic = Traffic::start(Load { writers, ..Traffic::light(&cluster, "orders") });
    let (drained, other) = (cluster.owner("orders", 0), cluster.non_owner("orders", 0));

    assert!(operate(&cluster, &["drain", &drained.address]).success().text().contains("can be stopped"));
    let status = cluster.status_of(drained);
    assert_eq!((&status["state"], &status["partitions"]), (&json!("leaving"), &json!(0)));
    operate(&cluster, &["drain", &other.address]).failure(1, &["no other broker could take over"]);
    traffic.wait_for_progress();

    let undone = operate(&cluster, &["drain", status["id"].as_str().unwrap(), "--undo", "--json"]).success();
    assert_eq!(serde_json::from_str::<Value>(undone.text()).unwrap(), json!({"id": status["id"], "state": "undone"}));
    wait_until("its share to come back", || cluster.status_of(drained)["partitions"] == 2);
    assert_all_confirmed(traffic);
}

#[test]
fn a_decommissioned_bookie_can_be_destroyed_with_the_only_copies_that_it_had() {
    let mut cluster = Cluster::start(1, 1, 1);
    cluster.create_topic("orders", json!({"partitions": 2, "replicas": 1}));
    let traffic = Traffic::start(Traffic::light(&cluster, "orders"));
    let address = cluster.bookies[0].address.clone();
    operate(&cluster, &["decommission", &address]).failure(1, &["\"orders\"", "add a bookie"]);

    add_bookie(&mut cluster);
    for (flag, state) in [("--no-wait", "leaving"), ("--undo", "up")] {
        operate(&cluster, &["decommission", &address, flag]).success();
        assert_eq!(cluster.status_of(&cluster.bookies[0])["state"], state);
    }
    assert!(operate(&cluster, &["decommission", &address]).success().text().contains("can be stopped"));
    cluster.bookies[0].kill();
    cluster.bookies[0].wipe();
    // Its cache would hide a loss.
    cluster.broker().stop();
    cluster.brokers[0].restart();
    assert_all_confirmed(traffic);
    cluster.wait_healthy();
}

#[test]
fn a_dead_bookie_is_decommissioned_from_the_other_copies() {
    let mut cluster = Cluster::start(1, 3, 1);
    cluster.create_topic("orders", json!({"partitions": 2}));
    let traffic = Traffic::start(Traffic::light(&cluster, "orders"));
    cluster.bookies[0].kill();
    let added = add_bookie(&mut cluster);
    operate(&cluster, &["decommission", &cluster.bookies[0].address]).success();
    cluster.wait_healthy();
    assert!(segments(&cluster, &cluster.bookies[added]) >= 2);
    assert_all_confirmed(traffic);
}

#[test]
fn a_dead_bookie_with_an_only_copy_is_not_decommissioned() {
    let mut cluster = Cluster::start(1, 1, 1);
    cluster.create_topic("orders", json!({"replicas": 1}));
    cluster.broker().post("/v1/topics/orders/messages", json!({"body": "paid"})).json(201);
    add_bookie(&mut cluster);
    let dead = &cluster.bookies[0];
    dead.kill();
    wait_until("the bookie to be down", || cluster.status_of(dead)["state"] == "down");
    operate(&cluster, &["decommission", &dead.address]).failure(1, &["only copy", "\"orders\""]);
}

#[test]
fn a_new_bookie_takes_load_and_no_data_moves() {
    let mut cluster = Cluster::start(1, 3, 1);
    cluster.create_topic("old", json!({"partitions": 8}));
    assert_all_confirmed(Traffic::start(Traffic::light(&cluster, "old")));
    let added = add_bookie(&mut cluster);
    let held = || cluster.bookies.iter().map(|bookie| segments(&cluster, bookie)).collect::<Vec<_>>();
    let before = held();
    assert_eq!(before[added], 0);

    cluster.create_topic("new", json!({"partitions": 24}));
    assert_all_confirmed(Traffic::start(Traffic::light(&cluster, "new")));
    assert!(held()[added] > 0);
    cluster.broker().send("DELETE", "/v1/topics/new?erase=true", "").json(204);
    assert_eq!(held()[added], 0, "it holds nothing of the old topic");
}

#[test]
fn rest_starts_and_undoes_a_move_and_a_wrong_name_is_explained() {
    let cluster = Cluster::start(1, 1, 2);
    let (broker, bookie) = (cluster.broker(), &cluster.bookies[0]);
    for (node, kind, action) in [(broker, "brokers", "drain"), (bookie, "bookies", "decommission")] {
        let path = format!("/v1/cluster/{kind}/{}/{action}", node.address);
        assert_eq!(broker.put(&path, "").json(202)["id"], cluster.status_of(node)["id"]);
        assert_eq!(cluster.status_of(node)["state"], "leaving");
        broker.send("DELETE", &path, "").json(200);
        assert_eq!(cluster.status_of(node)["state"], "up");
    }
    let replace = |body| broker.post("/v1/cluster/metadata/1/replace", body);
    assert!(replace(json!({"id": 2})).json(400).to_string().contains("name the new node"));
    assert!(replace(json!({"id": 2, "address": cluster.sandbox.address()})).json(409).to_string().contains("--join"));

    operate(&cluster, &["drain", &bookie.address]).failure(1, &["is a bookie, not a broker", "decommissioned"]);
    operate(&cluster, &["decommission", "1"]).failure(1, &["is a metadata node, not a bookie"]);
    operate(&cluster, &["decommission", ""]).failure(1, &["no bookie has the id or address"]);
    operate(&cluster, &["replace-metadata", &broker.address, &format!("2={}", cluster.sandbox.address())])
        .failure(1, &["is a broker, not a metadata node"]);
    operate(&cluster, &["replace-metadata", "1", "2"]).failure(2, &["a number and an address"]);
}

#[test]
fn a_wiped_metadata_node_is_replaced_online() {
    let mut cluster = Cluster::start(3, 3, 1);
    cluster.create_topic("orders", "{}");
    let traffic = Traffic::start(Traffic::light(&cluster, "orders"));
    cluster.metadata[2].kill();
    cluster.metadata[2].wipe();

    let [first, second, third] = [0, 1, 2].map(|index| cluster.metadata[index].address.clone());
    let flags = ["--id", "3", "--peers", &format!("1={first},2={second},3={third}"), "--join"];
    cluster.metadata[2] = Node::new(&cluster.sandbox, "metadata", third.clone(), &flags);
    cluster.metadata[2].start();
    cluster.metadata[2].wait_for_ok("/healthz");
    operate(&cluster, &["replace-metadata", "3", &format!("3={third}")]).success();
    cluster.wait_healthy();

    // From here on a majority needs the new node's vote.
    cluster.metadata[0].kill();
    run(&mut cluster.cli(&["topic", "create", "refunds"])).success();
    assert_all_confirmed(traffic);
}

#[test]
fn without_a_metadata_quorum_only_a_partition_with_no_open_segment_says_try_again() {
    let cluster = Cluster::start(3, 3, 2);
    cluster.create_topic("busy", json!({"partitions": 2}));
    cluster.create_topic("idle", "{}");
    let traffic = Traffic::start(Traffic::light(&cluster, "busy"));
    cluster.metadata[..2].iter().for_each(Node::kill);

    let publish = || cluster.broker().post("/v1/topics/idle/messages", json!({"body": "paid"}));
    assert_eq!(publish().json(503)["error"]["code"], "unavailable");
    operate(&cluster, &["status"]).failure(1, &["no leader"]);
    assert_all_confirmed(traffic);

    cluster.start_all();
    cluster.wait_healthy();
    assert_eq!(publish().json(201)["offset"], 0);
}

#[test]
fn a_topic_has_one_three_or_five_copies_and_five_outlive_two_bookies() {
    let cluster = Cluster::start(1, 5, 1);
    let copies = || cluster.bookies.iter().map(|bookie| segments(&cluster, bookie)).sum::<u64>();
    for replicas in [1, 3, 5] {
        let (topic, before) = (format!("r{replicas}"), copies());
        cluster.create_topic(&topic, json!({"replicas": replicas}));
        cluster.broker().post(&format!("/v1/topics/{topic}/messages"), json!({"body": "paid"})).json(201);
        assert_eq!(copies() - before, replicas);
    }
    cluster.create_topic("orders", json!({"replicas": 5}));
    let traffic = Traffic::start(Traffic::light(&cluster, "orders"));
    cluster.bookies[..2].iter().for_each(Node::kill);
    cluster.broker().kill();
    cluster.brokers[0].restart();
    assert_all_confirmed(traffic);
}
