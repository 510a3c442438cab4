//! Tiering into real MinIO and into a folder: what comes back, and what each failure says.

use std::io::Write;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Minio, Node, Output, ProxyMode, Store, StoreProxy, Variables, run, run_with_input, tidelog, wait_for,
    wait_until,
};
use crate::steps::{first_partition, offload, retried};

const TOPIC: &str = "orders";

/// Line `n` is the number `n`, padded to 1,000 bytes.
fn lines(numbers: std::ops::Range<u64>) -> Vec<u8> {
    let mut text = Vec::new();
    numbers.for_each(|number| writeln!(text, "{number}{}", &PADDING[number.to_string().len()..]).unwrap());
    text
}

const PADDING: &str = match str::from_utf8(&[b'.'; 999]) {
    Ok(text) => text,
    Err(_) => unreachable!(),
};

fn plan(variables: Variables, url: &str) -> Cluster {
    Cluster::plan(1, 3, 1).with_variables(variables).with_store(url)
}

fn produce(cluster: &Cluster, text: &[u8]) {
    run_with_input(&mut cluster.cli(&["produce", TOPIC]), text).success();
}

fn consume(cluster: &Cluster) -> Output {
    run(&mut cluster.cli(&["consume", TOPIC, "--until-end"]))
}

fn segments(store: &Store) -> Vec<String> {
    store.objects().into_iter().map(|(path, _)| path).filter(|path| path.starts_with("segments/")).collect()
}

/// The broker comes back with empty caches.
fn restart_broker(cluster: &Cluster) {
    cluster.brokers[0].kill();
    cluster.brokers[0].restart();
}

fn lose_every_disk(cluster: &Cluster) {
    cluster.kill_all();
    cluster.metadata.iter().chain(&cluster.bookies).for_each(Node::wipe);
}

#[track_caller]
fn refusal(node: &Node, words: &[&str]) {
    node.start();
    node.process().wait().failure(1, words);
}

#[test]
fn a_topic_larger_than_its_bookies_is_read_back_by_many_in_bounded_memory() {
    const MESSAGES: u64 = 300_000;
    let minio = Minio::start();
    let cluster = plan(minio.variables(), minio.store().url()).with_flag("bookie", "--max-disk", "128MiB");
    let cluster = cluster.with_flag("broker", "--cache-memory", "16MiB").started();
    cluster.create_topic(TOPIC, json!({"segment_bytes": "24MiB"}));
    let text = lines(0..MESSAGES);
    produce(&cluster, &text);
    offload(&cluster, TOPIC);
    assert_eq!(first_partition(&cluster, TOPIC)["tiered_end"], MESSAGES);
    assert_eq!(cluster.status()["store"]["lag_bytes"], 0);

    cluster.bookies.iter().for_each(Node::kill);
    let address = &cluster.broker().address;
    let before = cluster.broker().process().reset_peak_memory();
    std::thread::scope(|scope| {
        for reader in 0..200 {
            scope.spawn(move || {
                let offset = StdRng::seed_from_u64(reader).random_range(0..MESSAGES);
                let path = format!("/v1/topics/{TOPIC}/partitions/0/messages?offset={offset}&max=10");
                let fetch =
                    || crate::harness::request(address, "GET", &path, b"").ok().filter(|reply| reply.status != 503);
                let body = wait_for("a fetch", fetch).json(200)["messages"][0]["body"].take();
                assert_eq!(body.as_str().map(str::as_bytes), lines(offset..offset + 1).strip_suffix(b"\n"));
            });
        }
    });
    // A block for each reader would be 600 MiB.
    let grown_mib = cluster.broker().process().peak_memory_bytes().saturating_sub(before) >> 20;
    assert!(grown_mib < 256, "the broker grew by {grown_mib} MiB");
    assert!(consume(&cluster).success().stdout == text);
}

#[test]
fn a_death_in_an_upload_and_another_in_a_deletion_leave_the_bucket_empty() {
    let minio = Minio::start();
    let (proxy, store) = (StoreProxy::start(&minio), minio.store());
    let cluster = plan(proxy.variables(), store.url()).started();
    cluster.create_topic(TOPIC, json!({}));
    let text = lines(0..20_000);
    produce(&cluster, &text);
    store.write("segments/notes.txt", "not ours");
    proxy.set(ProxyMode::HoldParts);
    cluster.broker().post(&format!("/v1/topics/{TOPIC}/offload"), "").json(202);
    wait_until("a part to be on its way", || proxy.held_parts() > 0);
    cluster.bookies.iter().for_each(Node::kill);
    assert_eq!(store.open_uploads().len(), 1);
    proxy.set(ProxyMode::Pass);
    cluster.start_all();
    offload(&cluster, TOPIC);
    restart_broker(&cluster);
    assert!(consume(&cluster).success().stdout == text);

    run(&mut cluster.cli(&["topic", "delete", TOPIC, "--erase"])).success();
    cluster.metadata[0].kill();
    cluster.metadata[0].restart();
    wait_until("the bucket to empty", || segments(&store) == ["segments/notes.txt"] && store.open_uploads().is_empty());
}

#[test]
fn publishing_goes_on_through_503_and_a_take_over() {
    let minio = Minio::start();
    let proxy = StoreProxy::start(&minio);
    let cluster = plan(proxy.variables(), minio.store().url()).started();
    cluster.create_topic(TOPIC, json!({"segment_age": "1s"}));
    produce(&cluster, &lines(0..100));
    offload(&cluster, TOPIC);
    proxy.set(ProxyMode::Unavailable);
    produce(&cluster, &lines(100..200));
    restart_broker(&cluster);
    produce(&cluster, &lines(200..300));
    wait_until("the status to name the cause", || cluster.status()["problems"].to_string().contains("tiering fails"));
    proxy.set(ProxyMode::Pass);
    cluster.wait_healthy();
    offload(&cluster, TOPIC);
    assert!(consume(&cluster).success().stdout == lines(0..300));
    assert!(cluster.nodes().all(Node::is_running));
}

#[test]
fn a_cluster_comes_back_from_its_bucket() {
    let minio = Minio::start();
    let store = minio.store();
    let cluster = plan(minio.variables(), store.url()).started();
    cluster.create_topic(TOPIC, json!({"segment_bytes": "64KiB", "retention": "30d"}));
    let publish = |id: &str| {
        let answer = || cluster.broker().post(&format!("/v1/topics/{TOPIC}/messages"), json!({"id": id, "body": id}));
        retried(answer).json(201)["offset"].as_u64().unwrap()
    };
    produce(&cluster, &lines(0..2000));
    cluster.broker().put(&format!("/v1/topics/{TOPIC}/partitions/0/offsets/g"), json!({"committed": 2000})).json(204);
    assert_eq!(publish("tiered"), 2000);
    offload(&cluster, TOPIC);
    assert_eq!(publish("untiered"), 2001);
    let recover = |flags: &[&str]| run(cluster.cli(&["cluster", "recover", "--store", store.url()]).args(flags));
    cluster.create_topic("latecomer", "{}");
    wait_until("a snapshot with the offset", || recover(&["--dry-run"]).success().text().contains("latecomer"));
    recover(&[]).failure(1, &["is not lost"]);

    lose_every_disk(&cluster);
    refusal(&cluster.metadata[0], &["belongs to another cluster", "tidelog cluster recover"]);
    let report: Value = serde_json::from_slice(&recover(&["--json"]).success().stdout).unwrap();
    assert_eq!((&report["partitions"][1]["tiered_end"], &report["problems"]), (&json!(2001), &json!([])));
    cluster.start_all();

    assert_eq!(cluster.broker().get(&format!("/v1/topics/{TOPIC}")).json(200)["retention"], "30d");
    assert_eq!(publish("tiered"), 2000, "its id came back with the checkpoint");
    let resumed_at = publish("untiered");
    assert!(resumed_at > 2001 && resumed_at == report["partitions"][1]["resumes_at"]);
    let all = [&lines(0..2000)[..], b"tiered\nuntiered\n"].concat();
    assert!(consume(&cluster).success().stdout == all);
    let from_the_hole = run(&mut cluster.cli(&["consume", TOPIC, "--from", "2002", "--until-end"]));
    assert_eq!(from_the_hole.success().text(), "untiered\n");
    assert_eq!(cluster.broker().get("/v1/groups/g").json(200)["lag"], 2, "the hole is no lag");
    let for_the_group = run(&mut cluster.cli(&["consume", TOPIC, "--group", "g", "--until-end"]));
    assert_eq!(for_the_group.success().text(), "tiered\nuntiered\n");

    // And once more, from what the second cluster has added.
    offload(&cluster, TOPIC);
    lose_every_disk(&cluster);
    recover(&[]).success();
    cluster.start_all();
    assert!(consume(&cluster).success().stdout == all && publish("third") > resumed_at + 1);
}

#[test]
fn a_store_that_cannot_be_used_is_refused_with_the_cause() {
    let minio = Minio::start();
    let store = minio.store();
    refusal(&plan(minio.variables(), &minio.fresh_url()).metadata[0], &["bucket", "does not exist"]);
    let wrong_secret = vec![("AWS_SECRET_ACCESS_KEY", "wrong".to_owned())];
    let denied = plan(minio.variables(), store.url()).with_variables(wrong_secret);
    refusal(&denied.metadata[0], &["AWS_SECRET_ACCESS_KEY"]);

    let mut cluster = plan(minio.variables(), store.url()).started();
    wait_until("the store to be recorded", || cluster.status()["store"]["url"] == store.url());
    cluster.bookies[0].kill();
    cluster.bookies[0].set_flag("--store", minio.store().url());
    refusal(&cluster.bookies[0], &["the cluster's object store is", store.url()]);

    let mut other = Cluster::plan(1, 1, 1).with_variables(minio.variables());
    other.metadata[0].restart();
    other.brokers[0].set_flag("--store", store.url());
    refusal(&other.brokers[0], &["belongs to another cluster"]);
    run(tidelog(["cluster", "recover", "--store", minio.store().url()]).envs(minio.variables()))
        .failure(1, &["holds no"]);
    run(&mut tidelog(["dev", "--store", "ftp://host/path"])).failure(2, &["s3://"]);
}

#[test]
fn a_damaged_object_is_named_and_never_served() {
    let minio = Minio::start();
    let store = minio.store();
    let cluster = plan(minio.variables(), store.url()).started();
    cluster.create_topic(TOPIC, json!({}));
    for first in [0, 100, 200] {
        produce(&cluster, &lines(first..first + 100));
        offload(&cluster, TOPIC);
    }
    let path = segments(&store).remove(1);
    let sound = store.read(&path);
    let flipped = |position: usize| [&sound[..position], &[sound[position] ^ 1], &sound[position + 1..]].concat();
    for damaged in
        [Some(flipped(50_000)), Some(flipped(20)), Some(flipped(sound.len() - 20)), Some(sound[..999].to_vec()), None]
    {
        damaged.map_or_else(|| store.delete(&path), |bytes| store.write(&path, bytes));
        restart_broker(&cluster);
        let read = consume(&cluster).failure(1, &[&path]);
        assert!(lines(0..200).starts_with(&read.stdout) && read.stdout.len() < 200_000);
    }

    let reopen = ["cluster", "reopen", TOPIC, "--object", &path];
    run(&mut cluster.cli(&reopen)).failure(1, &["offsets 100 to 199 are lost", "--accept-loss"]);
    run(cluster.cli(&reopen).arg("--accept-loss")).success();
    assert!(consume(&cluster).success().stdout == [lines(0..100), lines(200..300)].concat());
}

#[test]
fn dev_compacts_in_its_own_folder_and_can_be_moved() {
    let mut cluster = Cluster::dev();
    run(&mut cluster.cli(&["topic", "create", TOPIC, "--compact", "--tombstone-grace", "0s"])).success();
    let messages = json!([
        {"key": "a", "body": "old"},
        {"key": "b", "body": "gone"},
        {"key": "a", "body": "new"},
        {"key": "b", "body": null},
    ]);
    cluster.broker().post(&format!("/v1/topics/{TOPIC}/messages"), messages).json(201);
    offload(&cluster, TOPIC);
    let page = |cluster: &Cluster| {
        cluster.broker().get(&format!("/v1/topics/{TOPIC}/partitions/0/messages?offset=0")).json(200)
    };
    wait_until("the compaction", || page(&cluster)["messages"].as_array().unwrap().len() == 1);
    let compacted = page(&cluster);
    assert_eq!((&compacted["messages"][0]["offset"], &compacted["next_offset"]), (&json!(2), &json!(4)));

    let (dev, moved) = (&mut cluster.brokers[0], cluster.sandbox.path("moved #1"));
    dev.kill();
    std::fs::rename(&dev.data_dir, &moved).unwrap();
    dev.set_flag("--data-dir", &moved);
    dev.restart();
    assert_eq!(consume(&cluster).success().text(), "new\n");
}

#[test]
fn retention_works_without_a_store_and_offload_says_why_it_cannot() {
    let cluster = Cluster::start(1, 1, 1);
    cluster.create_topic(TOPIC, json!({"replicas": 1, "retention": "2s"}));
    produce(&cluster, b"one\n");
    run(&mut cluster.cli(&["topic", "offload", TOPIC])).failure(1, &["no object store"]);
    wait_until("the message to expire", || first_partition(&cluster, TOPIC)["start"] == 1);
    let gone = cluster.broker().get(&format!("/v1/topics/{TOPIC}/partitions/0/messages?offset=0")).json(416);
    assert_eq!((&gone["error"]["start"], &gone["error"]["end"]), (&json!(1), &json!(1)));
}

#[test]
fn a_partition_falls_asleep_once_its_segment_is_sealed_and_wakes_for_a_message() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", json!({"segment_age": "1s"}));
    let (dev, publish) = (cluster.broker(), r#"{"body": "order"}"#);
    let awake = || dev.get("/metrics").metric("tidelog_broker_awake_partitions");
    assert_eq!(dev.post("/v1/topics/orders/messages", publish).json(201)["offset"], 0);
    assert_eq!(awake(), Some(1.0));
    wait_until("the partition to sleep", || awake() == Some(0.0));
    assert_eq!(dev.post("/v1/topics/orders/messages", publish).json(201)["offset"], 1);
}
