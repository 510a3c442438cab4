//! `tidelog bench`: publishes for a while, and reports what was confirmed and how fast.
//!
//! Only confirmed messages count, and at the end the topic's ends must add up to them.

mod drain;
mod load;
mod measure;

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;
use tidelog_client::{Acks, Client, Message, Producer, SettingsChange, limits};
use tidelog_env::Env;
use tidelog_proto::units::{format_size, parse_duration, parse_size};
use tokio::time::{Instant, sleep};

use self::load::Load;
use self::measure::{Measurements, Report};
use super::{Common, Publishing, topic, topic_name};
use crate::output::{print, print_json};
use crate::process::Signals;

/// Under weaker acks an answer comes before the end moves, so the ends get this long to catch up.
const SETTLE_TIME: Duration = Duration::from_secs(10);
const SETTLE_INTERVAL: Duration = Duration::from_millis(50);

const LONGEST_RUN: Duration = Duration::from_secs(30 * 24 * 3600);

const EXAMPLES: &str = "\
Examples:
  tidelog bench                                  throughput, with 1 KiB messages for 10 seconds
  tidelog bench --in-flight 1                    latency with one message in flight
  tidelog bench --rate 50000 --duration 30s      latency at a fixed rate
  tidelog bench --drain                          then work the messages off a subscription
  tidelog bench --size 100 --partitions 12 --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Bench {
    /// The size of each body, which is random and does not compress
    #[arg(long, value_name = "SIZE", value_parser = body_size, default_value = "1KiB")]
    size: usize,
    /// How long to publish
    #[arg(long, value_name = "DURATION", value_parser = run_time, default_value = "10s")]
    duration: Duration,
    /// Publish this many messages a second, and measure latency from when each was due [default: as fast as possible]
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// The most messages that may be unconfirmed; the producer's buffer of 32 MiB limits them too
    #[arg(long, value_name = "N", default_value = "250000")]
    in_flight: NonZeroUsize,
    /// Publish to this topic and leave the messages in it, in place of a temporary one
    #[arg(long, value_parser = topic_name, conflicts_with_all = ["partitions", "replicas"])]
    topic: Option<String>,
    /// Afterwards receive every message from a subscription, and acknowledge each durably
    #[arg(long, conflicts_with = "topic")]
    drain: bool,
    /// The partitions of the temporary topic [default: 1]
    #[arg(long, value_name = "N")]
    partitions: Option<u32>,
    /// The replicas of the temporary topic [default: the cluster's]
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    #[command(flatten)]
    publishing: Publishing,
    #[command(flatten)]
    common: Common,
}

fn body_size(text: &str) -> anyhow::Result<usize> {
    let (size, limit) = (parse_size(text)?, limits::MESSAGE_BYTES as u64);
    ensure!(size <= limit, "a message has at most {}", format_size(limit));
    Ok(size as usize)
}

fn run_time(text: &str) -> anyhow::Result<Duration> {
    let time = parse_duration(text)?;
    ensure!(!time.is_zero() && time <= LONGEST_RUN, "a run takes more than 0s and at most 30d");
    Ok(time)
}

impl Bench {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let settings = SettingsChange { partitions: self.partitions, replicas: self.replicas, ..Default::default() };
        let (settings, client) = (topic::checked(settings)?, self.common.connect().await?);
        if let Some(topic) = &self.topic {
            return self.measure(&client, topic).await;
        }
        let mut signals = Signals::catch()?;
        let topic = format!("bench-{:016x}", Env::real().random.next_u64());
        client.create_topic(&topic, settings).await?;
        let measured = tokio::select! {
            measured = self.measure(&client, &topic) => measured,
            () = signals.next() => Err(anyhow::anyhow!("interrupted")),
        };
        let deleted = client.remove_topic(&topic, true).await.map(drop);
        measured.and(deleted.with_context(|| format!("cannot delete the temporary topic {topic}")))
    }

    async fn measure(&self, client: &Client, topic: &str) -> anyhow::Result<()> {
        let producer = client.producer(topic, self.publishing.options()).await?;
        let queue = client.queue(topic, "bench")?;
        if self.drain {
            queue.create(Default::default()).await?;
        }
        let ends_before = sum_of_ends(client, topic, 0).await?;
        let warm_up = warm_up(&producer).await?;

        let load = Load { size: self.size, duration: self.duration, rate: self.rate, in_flight: self.in_flight.get() };
        let measurements = load.run(&producer).await?;
        let expected = ends_before + warm_up + measurements.confirmed;
        let stored = sum_of_ends(client, topic, expected).await?.saturating_sub(ends_before + warm_up);

        let described = client.topic(topic).await?.settings.unwrap_or_default();
        let setup = (described.partitions(), described.replicas(), self.publishing.acks);
        let drained = if self.drain { Some(drain::drain(&queue, warm_up + stored).await?) } else { None };
        let report = Report::new(&load, setup, &measurements, stored, drained);
        if self.common.json { print_json(&report) } else { print(&report) }?;
        self.check(&measurements, stored)
    }

    fn check(&self, measurements: &Measurements, stored: u64) -> anyhow::Result<()> {
        let Measurements { confirmed, failed, first_failure, .. } = measurements;
        // Others may publish to a topic that is not ours.
        let most = if self.topic.is_some() { u64::MAX } else { confirmed + failed };
        let answered = if self.publishing.acks == Acks::Majority { "confirmed" } else { "answered" };
        ensure!((*confirmed..=most).contains(&stored), "{confirmed} messages were {answered}, but {stored} are stored");
        match first_failure {
            Some(error) => bail!("{failed} messages failed, the first with: {error}"),
            None => Ok(()),
        }
    }
}

/// Publishes one message to each partition, so that the run does not measure the opening of segments.
async fn warm_up(producer: &Producer) -> anyhow::Result<u64> {
    let partitions = producer.partitions();
    for partition in 0..partitions {
        producer.send_to(partition, Message::new("")).await?;
    }
    producer.flush().await?;
    Ok(partitions.into())
}

/// Waits a while for every owner to tell its end, and for the sum to reach `expected`.
async fn sum_of_ends(client: &Client, topic: &str, expected: u64) -> anyhow::Result<u64> {
    let deadline = Instant::now() + SETTLE_TIME;
    loop {
        let sum: Option<u64> = client.topic(topic).await?.partitions.iter().map(|partition| partition.end).sum();
        if sum.is_some_and(|sum| sum >= expected) || Instant::now() >= deadline {
            return sum.context("a partition has no owner that tells its end");
        }
        sleep(SETTLE_INTERVAL).await;
    }
}
