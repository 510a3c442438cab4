//! A real Kafka as the judge: both get the same seeded requests, valid and not, and their answers are compared field by field.
//!
//! A step draws its requests from dice that are alike on both sides, and fills in what each has chosen for itself, such as
//! topic ids. `JUDGE_SEEDS=0..50` runs more.

mod differences;
mod fields;
mod groups;
mod messages;
mod shares;
mod side;
mod topics;
mod transactions;

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpStream;

use self::differences::{DIFFERENCES, excuse};
use self::side::{Side, Step};
use super::wire::Wire;
use crate::harness::Cluster;

const STEPS: usize = 250;

/// These follow each seed's drawn steps. They wait for fetches that find nothing, so their number is fixed.
const LAST_STEPS: [Step; 3] = [shares::live, shares::configure, shares::live];

/// Kafka is not to delete, compact or assign in the background, at times of its own.
const KAFKA_SETTINGS: [&str; 7] = [
    "group.share.assignment.interval.ms=0",
    "group.share.assignor.offload.enable=false",
    "auto.create.topics.enable=true",
    "log.initial.task.delay.ms=3600000",
    "log.cleaner.backoff.ms=3600000",
    "group.consumer.assignment.interval.ms=0",
    "group.consumer.assignor.offload.enable=false",
];

/// Each step, and how often it is drawn.
const DRAWS: [(Step, usize); 18] = [
    (topics::create, 6),
    (topics::delete, 1),
    (topics::grow, 1),
    (topics::alter, 4),
    (topics::describe, 3),
    (topics::describe_settings, 2),
    (topics::describe_cluster, 1),
    (messages::produce, 12),
    (messages::fetch, 5),
    (messages::fetch_in_a_session, 2),
    (messages::list_offsets, 5),
    (messages::delete_records, 1),
    (messages::describe_partition, 2),
    (groups::commit_as_nobody, 3),
    (groups::inspect, 3),
    (groups::live_by_the_classic_protocol, 1),
    (groups::live_by_the_consumer_protocol, 1),
    (transactions::live, 2),
];

#[test]
fn tidelog_answers_as_kafka_does_but_for_the_known_differences() {
    let cluster = Cluster::dev();
    let (_kafka, address) =
        super::real::start(&cluster.sandbox, |_| KAFKA_SETTINGS.iter().map(ToString::to_string).collect());
    let wire = Wire::over(TcpStream::connect(address).unwrap());
    let mut sides = [Side::new(wire), Side::new(Wire::to(cluster.broker()))];
    let seeds = std::env::var("JUDGE_SEEDS").unwrap_or("0..4".to_owned());
    let [first, end] = <[_; 2]>::from(seeds.split_once("..").unwrap()).map(|seed| seed.parse().unwrap());
    let steps = Vec::from_iter(DRAWS.iter().flat_map(|(step, odds)| std::iter::repeat_n(*step, *odds)));

    let (mut unknown, mut known) = (BTreeMap::new(), BTreeSet::new());
    for (seed, number) in (first..end).flat_map(|seed| (0..STEPS + LAST_STEPS.len()).map(move |number| (seed, number)))
    {
        let steps = number.checked_sub(STEPS).map_or(&steps[..], |last| &LAST_STEPS[last..=last]);
        let [by_kafka, by_tidelog] = sides.each_mut().map(|side| side.play(seed, number, steps));
        let mut has_diverged = false;
        for (kafka, tidelog) in by_kafka.iter().zip(&by_tidelog) {
            // What follows a difference within a step says nothing more.
            if has_diverged {
                break;
            }
            for found in fields::compare(&kafka.fields, &tidelog.fields) {
                match excuse(&found) {
                    Some(difference) => drop(known.insert(difference.what)),
                    None => {
                        let report = format!("seed {seed}, step {number}: {found:?}\n    {:.900}", kafka.request);
                        unknown.entry(found.kind()).or_insert(report);
                        has_diverged = true;
                    }
                }
            }
        }
    }
    assert!(
        unknown.is_empty(),
        "{} kinds of difference:\n{}",
        unknown.len(),
        Vec::from_iter(unknown.into_values()).join("\n")
    );
    let outdated = Vec::from_iter(DIFFERENCES.iter().map(|it| it.what).filter(|what| !known.contains(what)));
    assert!(outdated.is_empty(), "these were not seen: {outdated:?}");
}
