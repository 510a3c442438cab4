//! Copied and restored data directories, and clusters that outlive their recovery: only one past of a cluster may go on.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Minio, Node, Store, run, run_with_input, wait_until};
use crate::steps::{cli, number_lines, offload, retried};

const TOPIC: &str = "orders";

fn produce(cluster: &Cluster, numbers: std::ops::Range<u32>) {
    run_with_input(&mut cluster.cli(&["produce", TOPIC]), number_lines(numbers).as_bytes()).success();
}

fn consume(cluster: &Cluster) -> String {
    run(&mut cli(cluster, "consume orders --until-end")).success().text().to_string()
}

/// What a snapshot of the node's disk would hold now, whether or not the node runs.
fn snapshot(node: &Node) -> String {
    let (copy, is_running) = (format!("{}.snapshot", node.data_dir), node.is_running());
    if is_running {
        node.freeze();
    }
    run(Command::new("cp").args(["-a", &node.data_dir, &copy])).success();
    if is_running {
        node.thaw();
    }
    copy
}

/// Swaps the directory of a node that is not running with `snapshot`.
fn swap(node: &Node, snapshot: &str) {
    let aside = format!("{snapshot}.aside");
    for (from, to) in [(&*node.data_dir, &*aside), (snapshot, &node.data_dir), (&aside, snapshot)] {
        std::fs::rename(from, to).unwrap();
    }
}

fn contents(store: &Store) -> BTreeMap<String, Vec<u8>> {
    store.objects().into_iter().map(|(path, _)| (path.clone(), store.read(&path))).collect()
}

fn on_a_folder(cluster: Cluster) -> (Cluster, Store) {
    let store = Store::folder(&cluster.sandbox);
    (cluster.with_store(store.url()).started(), store)
}

fn recover(cluster: &Cluster, store: &Store, flags: &[&str]) -> String {
    run(cluster.cli(&["cluster", "recover", "--store", store.url()]).args(flags)).success().text().to_string()
}

/// Returns once the store has a snapshot with all that the catalog holds now.
fn await_snapshot(cluster: &Cluster, store: &Store, witness: &str) {
    cluster.create_topic(witness, json!({"replicas": 1}));
    wait_until("a snapshot", || {
        run(&mut cluster.cli(&["cluster", "recover", "--dry-run", "--store", store.url()])).text().contains(witness)
    });
}

fn lose_and_recover(cluster: &Cluster, store: &Store) {
    cluster.kill_all();
    cluster.metadata.iter().chain(&cluster.bookies).for_each(Node::wipe);
    recover(cluster, store, &[]);
    cluster.start_all();
}

#[track_caller]
fn ends_with(node: &Node, words: &[&str]) {
    wait_until(&format!("{node} to end"), || !node.is_running());
    node.process().wait().failure(1, words);
}

fn a_copy_of_dev_is_refused_once_the_original_has_gone_on(cluster: &Cluster, store: &Store) {
    let dev = cluster.broker();
    cluster.create_topic(TOPIC, json!({}));
    produce(cluster, 0..10);
    offload(cluster, TOPIC);
    let copy = snapshot(dev);
    produce(cluster, 10..20);
    offload(cluster, TOPIC);
    dev.stop();

    let before = contents(store);
    swap(dev, &copy);
    dev.start();
    ends_with(dev, &["another copy of this cluster", "tidelog cluster recover"]);
    assert!(contents(store) == before, "the copy has changed the store");

    swap(dev, &copy);
    dev.restart();
    produce(cluster, 20..30);
    offload(cluster, TOPIC);
    assert_eq!(consume(cluster), number_lines(0..30));
}

#[test]
fn a_copy_of_dev_changes_nothing_in_the_originals_folder() {
    let (cluster, store) = on_a_folder(Cluster::plan_dev());
    a_copy_of_dev_is_refused_once_the_original_has_gone_on(&cluster, &store);
}

#[test]
fn a_copy_of_dev_changes_nothing_in_the_originals_bucket() {
    let minio = Minio::start();
    let store = minio.store();
    let cluster = Cluster::plan_dev().with_variables(minio.variables()).with_store(store.url()).started();
    a_copy_of_dev_is_refused_once_the_original_has_gone_on(&cluster, &store);
}

#[test]
fn a_whole_cluster_goes_on_from_snapshots_that_its_store_has_not_passed() {
    let (cluster, _store) = on_a_folder(Cluster::plan(1, 1, 1));
    cluster.create_topic(TOPIC, json!({"replicas": 1}));
    produce(&cluster, 0..10);
    offload(&cluster, TOPIC);
    produce(&cluster, 10..20);
    cluster.kill_all();
    cluster.metadata.iter().chain(&cluster.bookies).for_each(|node| swap(node, &snapshot(node)));
    cluster.start_all();
    produce(&cluster, 20..30);
    offload(&cluster, TOPIC);
    assert_eq!(consume(&cluster), number_lines(0..30));
}

#[test]
fn a_cluster_that_wakes_after_its_recovery_stops() {
    let (cluster, store) = on_a_folder(Cluster::plan(1, 1, 1));
    cluster.create_topic(TOPIC, json!({"replicas": 1}));
    produce(&cluster, 0..10);
    await_snapshot(&cluster, &store, "witness");
    cluster.nodes().for_each(Node::freeze);
    recover(&cluster, &store, &[]);
    let before = contents(&store);
    cluster.nodes().for_each(Node::thaw);
    cluster.nodes().for_each(|node| ends_with(node, &["belongs to another cluster"]));
    assert!(contents(&store) == before, "the old cluster has changed the store");
}

#[test]
fn brokers_and_bookies_that_outlive_their_metadata_stop_after_a_recovery() {
    let (cluster, store) = on_a_folder(Cluster::plan(1, 1, 1));
    cluster.create_topic(TOPIC, json!({"replicas": 1}));
    produce(&cluster, 0..10);
    await_snapshot(&cluster, &store, "witness");
    cluster.metadata[0].kill();
    cluster.broker().freeze();
    recover(&cluster, &store, &[]);
    cluster.brokers[0].thaw();
    [&cluster.brokers[0], &cluster.bookies[0]]
        .into_iter()
        .for_each(|node| ends_with(node, &["belongs to another cluster"]));
}

#[test]
fn only_one_of_the_clusters_that_form_at_once_gets_a_recovered_catalog() {
    let (cluster, store) = on_a_folder(Cluster::plan(1, 1, 1));
    await_snapshot(&cluster, &store, "witness");
    cluster.kill_all();
    recover(&cluster, &store, &[]);

    let heirs: Vec<_> = (0..4).map(|_| Cluster::plan(1, 1, 1).with_store(store.url())).collect();
    heirs.iter().for_each(|heir| heir.metadata[0].start());
    let running = || heirs.iter().map(|heir| &heir.metadata[0]).filter(|node| node.is_running());
    wait_until("all but one to end", || running().count() <= 1);
    running().next().expect("one goes on").wait_ready();
}

#[test]
fn a_restored_bookie_is_not_believed_that_it_never_had_a_message() {
    let cluster = Cluster::start(1, 3, 1);
    let [restored, away, behind] = &cluster.bookies[..] else { unreachable!() };
    cluster.create_topic(TOPIC, json!({}));
    produce(&cluster, 0..10);
    let copy = snapshot(restored);
    cluster.wait_healthy();
    behind.kill();
    produce(&cluster, 10..20);
    [&cluster.brokers[0], away, restored].into_iter().for_each(Node::kill);

    swap(restored, &copy);
    [restored, behind, &cluster.brokers[0]].into_iter().for_each(Node::restart);
    let statement = run(&mut cli(&cluster, "cluster reopen orders"));
    statement.failure(1, &["from offset 10 on is lost", "bring the bookies back"]);
    away.restart();
    assert_eq!(consume(&cluster), number_lines(0..20));
    cluster.wait_healthy();
}

#[test]
fn a_bookie_that_has_only_crashed_is_believed() {
    let cluster = Cluster::start(1, 3, 1);
    cluster.create_topic(TOPIC, json!({}));
    produce(&cluster, 0..10);
    cluster.bookies[2].kill();
    produce(&cluster, 10..20);
    [&cluster.brokers[0], &cluster.bookies[1], &cluster.bookies[0]].into_iter().for_each(Node::kill);
    [&cluster.bookies[0], &cluster.bookies[2], &cluster.brokers[0]].into_iter().for_each(Node::restart);
    assert_eq!(consume(&cluster), number_lines(0..20));
}

#[test]
fn nodes_stop_when_their_only_metadata_node_goes_back_in_time() {
    let cluster = Cluster::start(1, 1, 1);
    let (metadata, bookie) = (&cluster.metadata[0], &cluster.bookies[0]);
    let copy = snapshot(metadata);
    cluster.create_topic(TOPIC, json!({"replicas": 1}));
    produce(&cluster, 0..10);
    metadata.kill();
    swap(metadata, &copy);
    metadata.restart();
    [&cluster.brokers[0], bookie].into_iter().for_each(|node| ends_with(node, &["has gone back in time"]));
    // A new topic would get the old one's ids, and the old entries with them.
    bookie.start();
    ends_with(bookie, &["is older than this bookie", "has never opened"]);

    metadata.kill();
    swap(metadata, &copy);
    cluster.start_all();
    assert_eq!(consume(&cluster), number_lines(0..10));
}

#[test]
fn the_statement_of_loss_names_what_was_in_an_open_segment() {
    let (cluster, store) = on_a_folder(Cluster::plan(1, 1, 1));
    cluster.create_topic(TOPIC, json!({"replicas": 1}));
    produce(&cluster, 0..10);
    offload(&cluster, TOPIC);
    produce(&cluster, 10..15);
    await_snapshot(&cluster, &store, "witness");

    let text = recover(&cluster, &store, &["--dry-run"]);
    let row = |topic| text.lines().find(|line| line.starts_with(topic)).unwrap();
    assert!(row(TOPIC).contains("all from 10 on") && row("witness").contains("any from 0 on"), "{text}");
    let report: Value = serde_json::from_str(&recover(&cluster, &store, &["--dry-run", "--json"])).unwrap();
    assert_eq!(report["partitions"][0]["lost"], json!([{"start": 10, "end": null}]));
}

#[test]
fn a_topic_comes_back_with_the_settings_of_its_last_object() {
    let (cluster, store) = on_a_folder(Cluster::plan(1, 1, 1));
    cluster.create_topic(TOPIC, json!({"replicas": 1, "retention": "1h"}));
    await_snapshot(&cluster, &store, "witness");
    cluster.metadata[0].freeze();
    let mut older = contents(&store);
    cluster.metadata[0].thaw();
    older.retain(|path, _| path.starts_with("snapshots/"));
    for (first, retention) in [(0, "2h"), (10, "30d")] {
        run(&mut cli(&cluster, &format!("topic alter orders --retention {retention}"))).success();
        produce(&cluster, first..first + 10);
        offload(&cluster, TOPIC);
    }
    // The disaster comes before the next snapshot.
    cluster.metadata[0].freeze();
    store.objects().iter().filter(|(path, _)| path.starts_with("snapshots/")).for_each(|(path, _)| store.delete(path));
    older.into_iter().for_each(|(path, bytes)| store.write(&path, bytes));
    lose_and_recover(&cluster, &store);
    assert_eq!(retried(|| cluster.broker().get("/v1/topics/orders")).json(200)["retention"], "30d");
    assert_eq!(consume(&cluster), number_lines(0..20));
}
