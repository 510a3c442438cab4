//! Deleted topics and subscriptions.

use serde_json::{Value, json};

use super::{everything, json_of, produce, receive, settle, succeed};
use crate::harness::{Cluster, Sandbox, Store, run, wait_until};
use crate::steps::{cli, number_lines, offload};

fn counts(cluster: &Cluster, names: &str) -> [u64; 3] {
    let counts = json_of(cluster, &format!("subscription describe {names}"));
    ["ready", "in_flight", "dead_lettered"].map(|name| counts[name].as_u64().unwrap())
}

fn deleted(cluster: &Cluster) -> Vec<Value> {
    serde_json::from_value(json_of(cluster, "topic deleted")["deleted"].take()).unwrap()
}

#[test]
fn a_deleted_topic_comes_back_whole_after_a_crash_of_every_node() {
    let sandbox = Sandbox::new();
    let store = Store::folder(&sandbox);
    let cluster = Cluster::plan(1, 3, 2).with_store(store.url()).started();
    cluster.create_topic("orders", json!({"partitions": 2, "retention": "30d"}));
    succeed(&cluster, "subscription create orders mail --visibility-timeout 1h");
    produce(&cluster, "orders --key tiered", &number_lines(0..500));
    offload(&cluster, "orders");
    produce(&cluster, "orders", &number_lines(500..600));
    let (_, receipts) = receive(&cluster, "orders/mail", 30);
    settle(&cluster, "orders/mail", "ack", &receipts[..10]);
    settle(&cluster, "orders/mail", "reject", &receipts[10..15]);
    wait_until("the dead letters", || counts(&cluster, "orders mail")[2] == 5);
    succeed(&cluster, "consume orders --group billing --count 77");
    let offsets = || {
        Vec::from_iter(
            json_of(&cluster, "group describe billing")["partitions"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["committed"].clone()),
        )
    };
    let state = || {
        (
            everything(&cluster, "orders"),
            counts(&cluster, "orders mail"),
            offsets(),
            json_of(&cluster, "topic describe orders")["retention"].take(),
        )
    };
    let before = state();

    assert!(succeed(&cluster, "topic delete orders").stderr.contains("`tidelog topic restore` brings it back until 2"));
    succeed(&cluster, "topic delete orders.mail.dlq");
    run(&mut cli(&cluster, "consume orders --until-end")).failure(1, &["orders", "does not exist"]);
    assert_eq!((json_of(&cluster, "topic list")["topics"].take(), offsets().len()), (json!([]), 0));
    cluster.kill_all();
    cluster.start_all();
    assert_eq!(Vec::from_iter(deleted(&cluster).iter().map(|it| it["topic"].clone())), ["orders.mail.dlq", "orders"]);

    succeed(&cluster, "topic restore orders");
    assert_eq!(counts(&cluster, "orders mail")[2], 0, "its letters are in a topic that is deleted");
    succeed(&cluster, "topic restore orders.mail.dlq");
    assert_eq!((state(), deleted(&cluster).len()), (before, 0));
    settle(&cluster, "orders/mail", "ack", &receipts[15..]);
    assert_eq!(json_of(&cluster, "subscription redrive orders mail")["redriven"], 5);
    produce(&cluster, "orders", "more\n");
    wait_until("the letters to return", || counts(&cluster, "orders mail") == [601 - receipts.len() as u64 + 5, 0, 0]);
}

#[test]
fn a_name_that_has_been_used_again_is_never_guessed() {
    let cluster = Cluster::dev();
    produce(&cluster, "orders", "first\n");
    succeed(&cluster, "topic delete orders");
    produce(&cluster, "orders", "second\n");
    run(&mut cli(&cluster, "topic restore orders")).failure(1, &["there is a topic \"orders\" again", "another name"]);
    succeed(&cluster, "topic delete orders");
    run(&mut cli(&cluster, "topic restore orders"))
        .failure(1, &["2 topics called \"orders\" are deleted", "oldest first: 1, 2"]);
    succeed(&cluster, "topic restore orders --id 1 --as old-orders");
    assert_eq!(succeed(&cluster, "consume old-orders --until-end").text(), "first\n");

    produce(&cluster, "orders", "third\n");
    assert_eq!(succeed(&cluster, "topic erase orders").text(), "topic orders with the id 2 was erased\n");
    run(&mut cli(&cluster, "topic erase orders")).failure(1, &["there is no deleted topic \"orders\""]);
    assert_eq!(succeed(&cluster, "consume orders --until-end").text(), "third\n");
    assert_eq!(cluster.broker().send("DELETE", "/v1/topics/orders?erase=true", "").status, 204);
    assert_eq!(cluster.broker().post("/v1/topics/orders/restore", "").json(404)["error"]["code"], "topic_not_found");
}

#[test]
fn a_deleted_subscription_keeps_its_backlog_until_it_is_erased() {
    let cluster = Cluster::dev();
    cluster.create_topic("jobs", json!({"drop_settled": true}));
    ["fast", "slow"].into_iter().for_each(|name| drop(succeed(&cluster, &format!("subscription create jobs {name}"))));
    produce(&cluster, "jobs", &number_lines(0..10));
    settle(&cluster, "jobs/slow", "ack", &receive(&cluster, "jobs/slow", 4).1);
    let start = || json_of(&cluster, "topic describe jobs")["partitions"][0]["start"].take();

    succeed(&cluster, "subscription delete jobs slow");
    produce(&cluster, "jobs", &number_lines(10..12));
    settle(&cluster, "jobs/fast", "ack", &receive(&cluster, "jobs/fast", 12).1);
    assert_eq!(cluster.broker().post("/v1/topics/jobs/subscriptions/slow/receive", "").status, 404);
    succeed(&cluster, "subscription restore jobs slow --as later");
    assert_eq!(receive(&cluster, "jobs/later", 100).0.join("\n") + "\n", number_lines(4..12));
    wait_until("what both have settled to go", || start() == 4);

    succeed(&cluster, "subscription delete jobs later");
    succeed(&cluster, "subscription erase jobs later");
    wait_until("the rest to go", || start() == 12);
    run(&mut cli(&cluster, "subscription restore jobs later"))
        .failure(1, &["there is no deleted subscription \"later\""]);
}

#[test]
fn what_is_deleted_is_erased_after_its_time_with_its_objects() {
    let sandbox = Sandbox::new();
    let store = Store::folder(&sandbox);
    let cluster = Cluster::plan_dev().with_store(store.url()).with_flag("dev", "--keep-deleted", "1s").started();
    produce(&cluster, "orders", "secret\n");
    offload(&cluster, "orders");
    assert!(json_of(&cluster, "topic delete orders")["kept_until"].is_string());
    wait_until("the topic to be erased", || deleted(&cluster).is_empty());
    wait_until("its objects to go", || store.objects().iter().all(|(path, _)| !path.starts_with("segments")));
}

#[test]
fn a_recovery_brings_back_what_is_deleted_as_deleted() {
    let sandbox = Sandbox::new();
    let store = Store::folder(&sandbox);
    let start = || Cluster::plan_dev().with_store(store.url()).started();
    let lost = start();
    produce(&lost, "orders", "first\n");
    offload(&lost, "orders");
    succeed(&lost, "topic delete orders");
    produce(&lost, "orders", "second\n");
    offload(&lost, "orders");
    let recover = |flag: &str| run(&mut cli(&lost, format!("cluster recover --store {} {flag}", store.url()).trim()));
    wait_until("a snapshot with both", || recover("--dry-run --json").text().matches("\"orders\"").count() == 2);
    lost.kill_all();
    recover("").success();

    let cluster = start();
    succeed(&cluster, "topic restore orders --as old-orders");
    let read = ["old-orders", "orders"]
        .map(|topic| succeed(&cluster, &format!("consume {topic} --until-end")).text().to_owned());
    assert_eq!(read, ["first\n", "second\n"]);
}
