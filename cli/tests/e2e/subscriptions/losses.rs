//! Subscriptions after a recovery from the bucket, and after an accepted loss.

use super::*;
use crate::harness::Node;
use crate::steps::{offload, retried};

fn with_store(bookies: usize) -> (Cluster, String) {
    let cluster = Cluster::plan(1, bookies, 1);
    let store = format!("file://{}", cluster.sandbox.path("store"));
    std::fs::create_dir(cluster.sandbox.path("store")).unwrap();
    let cluster = cluster.with_store(&store).started();
    cluster.create_topic("t", json!({"replicas": bookies}));
    (cluster, store)
}

/// Loses every disk once the bucket has a snapshot of all that has been done, and starts again from the bucket.
fn recover(cluster: &Cluster, store: &str, marker: &str) {
    let recover = |flags: &[&str]| run(cluster.cli(&["cluster", "recover", "--store", store]).args(flags)).success();
    cluster.create_topic(marker, json!({"replicas": 1}));
    wait_until("a snapshot", || recover(&["--dry-run"]).text().contains(marker));
    cluster.kill_all();
    cluster.metadata.iter().chain(&cluster.bookies).for_each(Node::wipe);
    recover(&[]);
    cluster.start_all();
    retried(|| cluster.broker().get("/v1/topics/t/subscriptions/s")).json(200);
}

#[test]
fn recovered_dead_letters_are_counted_and_can_be_redriven() {
    let (cluster, store) = with_store(1);
    let queue = Rest::create(&cluster, "s", json!({}));
    let other = Rest::create(&cluster, "other", json!({"dead_letter_topic": "t.s.dlq"}));
    publish(&cluster, plain(&["a", "b"]));
    queue.reject_all(2);
    other.reject_all(1);
    queue.post("seek", json!({"to": "latest"}), 204);
    ["t", "t.s.dlq"].into_iter().for_each(|topic| offload(&cluster, topic));
    recover(&cluster, &store, "first");

    queue.wait_for_count("dead_lettered", 2);
    other.wait_for_count("dead_lettered", 1);
    assert_eq!(queue.post("redrive", json!({}), 200), json!({"redriven": 2}));
    assert_eq!(bodies(&[queue.next(), queue.next()]), ["a", "b"]);
}

#[test]
fn a_subscription_passes_over_a_jump_that_a_second_recovery_no_longer_lists() {
    let (cluster, store) = with_store(1);
    let queue = Rest::create(&cluster, "s", json!({"holds_retention": false}));
    publish(&cluster, plain(&["a"]));
    offload(&cluster, "t");
    recover(&cluster, &store, "first");
    let jumped = retried(|| cluster.broker().post("/v1/topics/t/messages", json!({"body": "b"}))).json(201);
    offload(&cluster, "t");
    expire_all(&cluster, "t", jumped["offset"].as_u64().unwrap() + 1);
    recover(&cluster, &store, "second");

    retried(|| cluster.broker().post("/v1/topics/t/messages", json!({"body": "c"}))).json(201);
    assert_eq!((&queue.next()["body"], queue.counts(["backlog"])), (&json!("c"), [1]));
}

#[test]
fn dead_letters_are_stored_after_their_topic_has_been_reopened() {
    let (cluster, _) = with_store(3);
    let queue = Rest::create(&cluster, "s", json!({}));
    publish(&cluster, plain(&["a", "b", "c", "d"]));
    queue.reject_all(1);
    // The bookie that will be left never hears of the next letter, which the store keeps.
    cluster.bookies[0].kill();
    queue.reject_all(1);
    offload(&cluster, "t.s.dlq");
    cluster.kill_all();
    cluster.bookies[1..].iter().for_each(Node::wipe);
    cluster.start_all();
    for topic in ["t.s.dlq", "t"] {
        wait_until("the reopening", || {
            run(&mut cluster.cli(&["cluster", "reopen", topic, "--accept-loss"])).status.success()
        });
    }

    let rejected: Vec<_> = (0..3).map(|_| queue.next()).collect();
    queue.settle("reject", &rejected[2..]);
    queue.wait_for_count("moving", 0);
    let letters = run(&mut cluster.cli(&["consume", "t.s.dlq", "--until-end"])).success();
    assert_eq!((letters.text(), queue.counts(["dead_lettered"])), ("a\nb\nd\n", [3]));
}
