//! The ways back from a mistake or a disaster: restoring what was deleted, a read-only cluster, and mirrors.

mod mirror;
mod read_only;
mod restore;

use serde_json::Value;

use crate::harness::{Cluster, Output, run, run_with_input};
use crate::steps::cli;

#[track_caller]
fn succeed(cluster: &Cluster, arguments: &str) -> Output {
    run(&mut cli(cluster, arguments)).success()
}

#[track_caller]
fn json_of(cluster: &Cluster, arguments: &str) -> Value {
    serde_json::from_str(succeed(cluster, &format!("{arguments} --json")).text()).unwrap()
}

#[track_caller]
fn produce(cluster: &Cluster, arguments: &str, lines: &str) {
    run_with_input(&mut cli(cluster, &format!("produce {arguments}")), lines.as_bytes()).success();
}

/// Every message with its place, its time and its headers.
#[track_caller]
fn everything(cluster: &Cluster, topic: &str) -> Vec<Value> {
    let output = succeed(cluster, &format!("consume {topic} --until-end --json"));
    let mut all = Vec::from_iter(output.text().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    all.sort_by_key(|it| (it["partition"].as_u64(), it["offset"].as_u64()));
    all
}

/// The bodies that a receive brings, and their receipts.
#[track_caller]
fn receive(cluster: &Cluster, subscription: &str, most: usize) -> (Vec<String>, Vec<Value>) {
    let path = format!("/v1/topics/{}/receive", subscription.replace('/', "/subscriptions/"));
    let answer = cluster.broker().post(&path, serde_json::json!({"max": most, "wait": "20s"})).json(200);
    let deliveries = answer["messages"].as_array().unwrap().iter();
    deliveries.map(|it| (it["body"].as_str().unwrap().to_owned(), it["receipt"].clone())).unzip()
}

#[track_caller]
fn settle(cluster: &Cluster, subscription: &str, how: &str, receipts: &[Value]) {
    let path = format!("/v1/topics/{}/{how}", subscription.replace('/', "/subscriptions/"));
    assert!(cluster.broker().post(&path, serde_json::json!({"receipts": receipts})).status < 300);
}
