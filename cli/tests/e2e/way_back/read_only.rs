//! A cluster that is started on another's object store.

use std::process::Command;

use serde_json::json;

use super::{everything, json_of, produce, receive, settle, succeed};
use crate::harness::{Cluster, Minio, Sandbox, Store, StoreProxy, Variables, run, run_with_input, tidelog, wait_until};
use crate::kafka::kcat;
use crate::steps::{cli, number_lines, offload};

fn read_only(cluster: Cluster, url: &str, mut variables: Variables) -> Cluster {
    variables.push(("TIDELOG_READ_ONLY", "true".to_owned()));
    cluster.with_variables(variables).with_store(url).started()
}

#[test]
fn a_restore_is_rehearsed_beside_the_live_cluster_which_never_notices() {
    let minio = Minio::start();
    let (store, proxy) = (minio.store(), StoreProxy::start(&minio));
    let live = Cluster::plan(1, 3, 1).with_variables(minio.variables()).with_store(store.url()).started();
    live.create_topic("orders", json!({"partitions": 2}));
    live.create_topic("prices", json!({"compact": true}));
    produce(&live, "orders --key first", &number_lines(0..300));
    produce(&live, "prices --key apple", "1\n");
    succeed(&live, "consume orders --group billing --count 100");
    succeed(&live, "subscription create orders mail");
    ["orders", "prices"].into_iter().for_each(|topic| offload(&live, topic));
    let dry_run = format!("cluster recover --store {} --dry-run --json", store.url());
    live.create_topic("last", json!({}));
    wait_until("a snapshot", || run(&mut cli(&live, &dry_run)).text().contains("\"last\""));

    let rehearsal = read_only(Cluster::plan_dev(), store.url(), proxy.variables());
    assert_eq!(everything(&rehearsal, "orders"), everything(&live, "orders"));
    assert_eq!(succeed(&rehearsal, "consume orders --group billing --until-end").text(), number_lines(100..300));
    assert_eq!(run(&mut kcat(&rehearsal, "-C -e -q -t orders")).success().text(), number_lines(0..300));
    let (bodies, receipts) = receive(&rehearsal, "orders/mail", 300);
    settle(&rehearsal, "orders/mail", "ack", &receipts);
    assert_eq!(bodies.join("\n") + "\n", number_lines(0..300));
    assert_eq!(json_of(&rehearsal, "cluster status")["store"]["read_only"], true);
    for change in
        ["topic create more", "topic delete orders", "topic alter orders --retention 1s", "topic offload orders"]
    {
        run(&mut cli(&rehearsal, change)).failure(1, &["this cluster is read-only"]);
    }
    run_with_input(&mut cli(&rehearsal, "produce orders"), b"no\n").failure(1, &["this cluster is read-only"]);

    // The owner merges, compacts and deletes objects, and has not lost its store or its own groups and queues.
    let first_objects = Vec::from_iter(store.objects().into_iter().filter(|(path, _)| path.starts_with("segments")));
    for round in 3..12 {
        produce(&live, "orders --key first", &number_lines(round * 100..round * 100 + 100));
        produce(&live, "prices --key apple", &format!("{round}\n"));
        ["orders", "prices"].into_iter().for_each(|topic| offload(&live, topic));
    }
    succeed(&live, "topic delete last");
    wait_until("the first objects to go", || first_objects.iter().all(|it| !store.objects().contains(it)));
    wait_until("the rehearsal to follow", || {
        ["orders", "prices"].iter().all(|it| everything(&rehearsal, it) == everything(&live, it))
    });
    rehearsal.kill_all();
    rehearsal.start_all();
    assert_eq!(receive(&rehearsal, "orders/mail", 1).0, ["300"]);
    assert_eq!(json_of(&rehearsal, "topic list")["topics"].as_array().unwrap().len(), 2);
    assert_eq!(succeed(&live, "consume orders --group billing --count 1").text(), "100\n");
    assert_eq!(receive(&live, "orders/mail", 1).0, ["0"]);
    live.wait_healthy();
    assert!(proxy.requests() > 0);
    assert_eq!(proxy.writes(), 0);
}

#[test]
fn a_copy_of_a_store_is_served_and_mirrored_back() {
    let sandbox = Sandbox::new();
    let (store, copy) = (Store::folder(&sandbox), sandbox.path("copy"));
    let live = Cluster::plan_dev().with_store(store.url()).started();
    produce(&live, "orders", &number_lines(0..50));
    offload(&live, "orders");
    let before = everything(&live, "orders");
    live.broker().freeze();
    run(Command::new("cp").args(["--recursive", store.url().trim_start_matches("file://"), &copy])).success();
    live.broker().thaw();
    succeed(&live, "topic delete orders --erase");

    let url = format!("file://{copy}");
    let backup = read_only(Cluster::plan(3, 3, 2), &url, Vec::new());
    succeed(&live, &format!("mirror cut-over --from {} --topics orders", backup.broker().address));
    assert_eq!(everything(&live, "orders"), before);
    backup.wait_healthy();

    let data_dir = &live.broker().data_dir;
    live.broker().stop();
    let start = |flags: &[&str]| {
        run(tidelog(["dev", "--listen", "127.0.0.1:0", "--kafka-listen", "off", "--data-dir"]).args(flags))
    };
    start(&[data_dir, "--store", store.url(), "--read-only"]).failure(1, &["not read-only", "an empty one"]);
    start(&[&sandbox.path("a"), "--store", &url]).failure(1, &["belongs to another cluster", "--read-only"]);
    start(&[&sandbox.path("b"), "--read-only"]).failure(2, &["--store"]);
}
