//! Stock clients with their default settings, all at once, through a broker's death and for longer than a session.
//!
//! The drivers are in `testing/kafka`. They only report what their libraries tell them.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use crate::harness::{Cluster, Process, in_repository, wait_until};

const DRIVERS: [&str; 9] = [
    "java-classic",
    "java-consumer",
    "franz-go",
    "sarama",
    "sarama-pinned",
    "kafkajs",
    "confluent",
    "confluent-consumer",
    "aiokafka",
];

/// These send again without a sequence, or give up, so a message may be stored twice or fail.
const NOT_IDEMPOTENT: [&str; 6] = ["sarama", "sarama-pinned", "kafkajs", "confluent", "confluent-consumer", "aiokafka"];

/// A driver publishes ten a second at most, and the longest session timeout is 45 s.
const MESSAGES_OF_A_SESSION: usize = 480;

/// The numbers of each line that begins with `word`.
pub(super) fn lines(output: &str, word: &str) -> Vec<Vec<i64>> {
    let lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.strip_prefix(word));
    lines.map(|numbers| numbers.split_whitespace().map(|number| number.parse().unwrap()).collect()).collect()
}

pub(super) fn count(driver: &mut Process, word: &str) -> usize {
    assert!(driver.is_running(), "a driver has ended: {}", driver.stderr());
    lines(&driver.stdout(), word).len()
}

/// Waits until each driver has read so many more messages.
fn read_on(drivers: &mut [Process], messages: usize) {
    let before = Vec::from_iter(drivers.iter_mut().map(|driver| count(driver, "read")));
    for step in (100..messages).step_by(100).chain([messages]) {
        for ((driver, before), name) in drivers.iter_mut().zip(&before).zip(DRIVERS) {
            wait_until(&format!("{name} to read on"), || count(driver, "read") >= before + step);
        }
    }
}

#[test]
fn every_library_outlasts_a_killed_broker_and_its_session_timeout() {
    let cluster = Cluster::start(1, 3, 3);
    let mut drivers = DRIVERS.map(|name| {
        let mut command = Command::new(in_repository("testing/kafka/client"));
        Process::start(
            command.args([name, &cluster.bootstrap(), name, &format!("{name}: eu/1, @home")]).env("REPLICAS", "2"),
        )
    });
    let inputs = drivers.each_mut().map(Process::stdin);
    read_on(&mut drivers, 10);
    cluster.brokers[1].kill();
    read_on(&mut drivers, 100);
    let assignments = drivers.each_mut().map(|driver| count(driver, "assigned"));
    read_on(&mut drivers, MESSAGES_OF_A_SESSION);
    drop(inputs);

    for ((mut driver, name), assignments) in drivers.into_iter().zip(DRIVERS).zip(assignments) {
        let output = driver.wait().success();
        let (confirmed, read) = (lines(output.text(), "confirmed"), BTreeSet::from_iter(lines(output.text(), "read")));
        assert_eq!(lines(output.text(), "assigned").len(), assignments, "{name} has lost its session");
        assert!(confirmed.iter().all(|message| read.contains(message)), "{name} has missed a message");
        let mut ends = BTreeMap::new();
        for message in &read {
            assert_eq!(
                ends.insert(message[0], message[1] + 1).unwrap_or(0),
                message[1],
                "{name} has skipped an offset"
            );
        }
        let committed =
            lines(output.text(), "committed").into_iter().map(|it| (it[0], it[1])).filter(|(_, offset)| *offset > 0);
        assert_eq!(BTreeMap::from_iter(committed), ends, "{name}");
        if !NOT_IDEMPOTENT.contains(&name) {
            assert_eq!((lines(output.text(), "failed").len(), read.len()), (0, confirmed.len()), "{name}");
        }
    }
}
