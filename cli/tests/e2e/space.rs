//! Full disks, copies and compaction on real processes, and what the cluster says of them.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Cluster, Reply, run, wait_for, wait_until};
use crate::steps::{cli, first_partition, offload};
use crate::subscriptions::{Rest, publish};

const LIMIT_BYTES: u64 = 16 << 20;

fn publish_bytes(cluster: &Cluster, size_bytes: usize) -> Reply {
    cluster.broker().post("/v1/topics/t/messages", json!({"body": "x".repeat(size_bytes)}))
}

/// Publishes until the first refusal, which must be a clear one. Returns how many messages were stored.
fn fill(cluster: &Cluster, size_bytes: usize) -> usize {
    let replies =
        std::iter::repeat_with(|| publish_bytes(cluster, size_bytes)).take(2 * LIMIT_BYTES as usize / size_bytes);
    let (count, refusal) = replies.enumerate().find(|(_, reply)| reply.status != 201).expect("there is no limit");
    let error = refusal.json(503)["error"].take();
    assert!(error["code"] == "unavailable" && error["message"].to_string().contains("free space"), "{error}");
    count
}

fn problems(cluster: &Cluster) -> String {
    cluster.status()["problems"].to_string()
}

fn size_of_dir(dir: &Path) -> u64 {
    use std::os::unix::fs::MetadataExt;

    let size_of = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => size_of_dir(&entry.path()),
        found => found.map_or(0, |found| found.blocks() * 512),
    };
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(size_of).sum()
}

#[test]
fn workers_drain_a_full_cluster_though_they_reject_some_messages() {
    let cluster = Cluster::plan(1, 3, 2).with_flag("bookie", "--max-disk", "16MiB").started();
    cluster.create_topic("t", json!({"partitions": 50, "drop_settled": true}));
    let queue = Rest::create(&cluster, "work", json!({}));
    let mut stored = 0;
    // After the first refusals, bookies still win back what padding has taken.
    wait_until("the cluster to say that it is full", || {
        stored += fill(&cluster, 50_000);
        problems(&cluster).contains("publishing has stopped")
    });

    let (mut settled, mut rejected) = (0, 0);
    while settled < stored {
        let messages = wait_for("messages", || Some(queue.receive(20)).filter(|messages| !messages.is_empty()));
        queue.settle("reject", &messages[..1]);
        messages[1..].iter().for_each(|message| queue.settle("ack", [message]));
        (settled, rejected) = (settled + messages.len(), rejected + 1);
    }
    queue.wait_for_count("dead_lettered", rejected);
    assert_eq!(queue.describe()["backlog"], 0);
    cluster.wait_healthy();
    publish_bytes(&cluster, 50_000).json(201);
}

#[test]
fn the_disk_limit_of_dev_counts_its_store() {
    let cluster = Cluster::plan_dev().with_flag("dev", "--max-disk", "16MiB").started();
    cluster.create_topic("t", json!({}));
    let used_bytes = |folder| size_of_dir(&Path::new(&cluster.broker().data_dir).join(folder));
    // Tiering makes a little room each time, until the store has taken it all.
    wait_until("the store to hold half of the limit", || {
        fill(&cluster, 200_000);
        offload(&cluster, "t");
        used_bytes("store") > LIMIT_BYTES / 2
    });
    fill(&cluster, 200_000);
    offload(&cluster, "t");
    let total_bytes = used_bytes("store") + used_bytes("bookie");
    assert!(total_bytes <= LIMIT_BYTES, "{total_bytes}");

    cluster.broker().send("DELETE", "/v1/topics/t", "").json(204);
    cluster.create_topic("t", json!({}));
    wait_until("room for a large message", || publish_bytes(&cluster, 3 << 20).status == 201);
}

#[test]
fn with_two_bookies_dead_the_status_says_that_publishing_has_stopped_and_their_space_is_unknown() {
    let cluster = Cluster::start(1, 3, 1);
    cluster.create_topic("t", json!({}));
    cluster.bookies[1..].iter().for_each(|bookie| bookie.kill());
    wait_until("both to be down", || cluster.bookies[1..].iter().all(|it| cluster.status_of(it)["state"] == "down"));

    assert!(problems(&cluster).contains("publishing has stopped for topic"), "{}", problems(&cluster));
    let space =
        |place: usize| ["used_bytes", "free_bytes"].map(|it| cluster.status_of(&cluster.bookies[place])[it].is_u64());
    assert_eq!([space(0), space(1)], [[true; 2], [false; 2]]);
    let printed = run(&mut cli(&cluster, "cluster status")).failure(1, &["publishing has stopped"]);
    assert_eq!(printed.text().matches("space unknown").count(), 2);
    assert_eq!(cluster.broker().get("/metrics").metric("tidelog_cluster_unwritable_topics{}"), Some(1.0));
}

#[test]
fn after_replicas_is_raised_a_healthy_topic_outlives_its_first_bookie() {
    let cluster = Cluster::start(1, 3, 1);
    cluster.create_topic("t", json!({"replicas": 1}));
    publish(&cluster, json!({"body": "old"}));
    let first = cluster.bookies.iter().find(|bookie| cluster.status_of(bookie)["segments"] == 1).unwrap();
    run(&mut cli(&cluster, "topic alter t --replicas 3")).success();
    publish(&cluster, json!({"body": "new"}));
    cluster.wait_healthy();
    first.kill();
    cluster.brokers[0].kill();
    cluster.brokers[0].restart();
    assert_eq!(run(&mut cli(&cluster, "consume t --until-end")).success().text(), "old\nnew\n");
}

#[test]
fn compaction_waits_until_a_subscription_has_settled_every_value_of_a_key() {
    let cluster = Cluster::dev();
    cluster.create_topic("t", json!({"compact": true}));
    let queue = Rest::create(&cluster, "work", json!({}));
    publish(&cluster, (0..100).map(|value| json!({"key": "k", "body": value.to_string()})).collect());
    offload(&cluster, "t");
    assert_eq!(first_partition(&cluster, "t")["held_by"], json!(["work"]));

    let messages = queue.receive(1000);
    assert_eq!(messages.len(), 100);
    queue.settle("ack", &messages);
    let values = || run(&mut cli(&cluster, "consume t --until-end")).success().text().lines().count();
    wait_until("one value to be left", || values() == 1);
}

#[test]
fn a_compacted_topic_is_shown_without_a_retention_and_gets_none_back_unasked() {
    let cluster = Cluster::dev();
    let limits = |topic: Value| json!([topic["retention"], topic["retention_bytes"]]);
    let created = cluster.broker().put("/v1/topics/t", json!({"compact": true, "retention_bytes": 1 << 30}));
    assert_eq!(limits(created.json(201)), json!(["0s", 0]));
    cluster.broker().put("/v1/topics/t", json!({"compact": true, "retention": "0s"})).json(200);
    let altered = cluster.broker().send("PATCH", "/v1/topics/t", json!({"compact": false}).to_string());
    assert_eq!(limits(altered.json(200)), json!(["0s", 0]));
}

#[test]
fn a_change_that_has_been_applied_is_never_answered_with_unavailable() {
    let cluster = Cluster::start(1, 1, 1);
    cluster.create_topic("t", json!({"replicas": 1}));
    let queue = Rest::create(&cluster, "work", json!({}));
    publish(&cluster, json!({"body": "waits"}));
    queue.next();
    // The new owner cannot take the partition over, so nobody can count its messages.
    cluster.bookies[0].kill();
    cluster.brokers[0].kill();
    cluster.brokers[0].restart();

    let changes = [("", json!({"retention": "1h"})), ("/subscriptions/work", json!({"max_attempts": 9}))];
    for (path, change) in changes {
        let reply = cluster.broker().send("PATCH", &format!("/v1/topics/t{path}"), change.to_string());
        assert!(reply.status == 200 || reply.json(503)["error"]["code"] == "outcome_unknown", "{}", reply.text);
    }
    let listed = cluster.broker().get("/v1/topics/t/subscriptions").json(200);
    assert!(listed.to_string().contains(r#""max_attempts":9"#), "{listed}");
}
