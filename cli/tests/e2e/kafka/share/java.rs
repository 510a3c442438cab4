//! Java's stock share consumer, through a broker's death.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use serde_json::json;

use super::{counts, publish, subscribe};
use crate::harness::{Cluster, Process, in_repository, wait_until};
use crate::kafka::drivers::{count, lines};

const KEYS: i64 = 100;
const EACH: i64 = 15;

#[test]
fn twenty_consumers_of_one_partition_lose_nothing_and_keep_each_keys_order_through_a_killed_broker() {
    let cluster = Cluster::start(1, 3, 3);
    cluster.create_topic("jobs", json!({"partitions": 1}));
    // No lock ends by itself while the test runs.
    subscribe(&cluster, json!({"mode": "fifo", "visibility_timeout": "1h"}));
    let mut java = Command::new(in_repository("testing/kafka/jvm"));
    java.arg(in_repository(".tools/kafka/lib").join("*"))
        .arg(in_repository("testing/kafka/drivers/java/ShareWorkers.java"));
    let mut workers = Process::start(java.args([&cluster.bootstrap(), "jobs", "mail", "20"]));
    let input = workers.stdin();

    // Each round has later messages of every key, and more come until all workers have joined in.
    let mut published = 0;
    let mut publish_round = || {
        let numbers = published..published + EACH;
        let messages = (0..KEYS)
            .flat_map(|key| numbers.clone().map(move |it| json!({"key": key.to_string(), "body": it.to_string()})));
        publish(&cluster, messages);
        published = numbers.end;
        (KEYS * published) as usize
    };
    let mut total = 0;
    while BTreeSet::from_iter(lines(&workers.stdout(), "read").iter().map(|line| line[0])).len() < 20 {
        assert!(total < 60_000, "some workers get nothing");
        total = publish_round();
        wait_until("a round to be read", || count(&mut workers, "read") >= total);
    }
    let before = total;
    (0..2).for_each(|_| total = publish_round());
    wait_until("the work to be under way", || count(&mut workers, "read") > before + 100);
    let owner = cluster.owner("jobs", 0);
    owner.kill();
    let distinct =
        |output: &str| BTreeSet::from_iter(lines(output, "read").iter().map(|line| (line[1], line[2]))).len();
    wait_until("the rest to be read", || count(&mut workers, "read") >= total && distinct(&workers.stdout()) == total);
    drop(input);

    // A message may be read again, but for the first time only after the one before it.
    let mut next = BTreeMap::<i64, i64>::new();
    for line in lines(workers.wait().success().text(), "read") {
        let next = next.entry(line[1]).or_default();
        assert!(line[2] <= *next, "key {} has {} before {next}", line[1], line[2]);
        *next = (line[2] + 1).max(*next);
    }
    assert_eq!(next, BTreeMap::from_iter((0..KEYS).map(|key| (key, published))));
    owner.start();
    owner.wait_ready();
    assert_eq!(counts(&cluster, ["acked", "backlog", "dead_lettered"]), [total as u64, 0, 0]);
}
