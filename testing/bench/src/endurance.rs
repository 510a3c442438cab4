//! `tidelog-bench endurance`: a steady load on one topic, under which memory, open files and disk must stay flat.
//!
//! Segments roll, are tiered and expire all the while. A group commits, a worker acks, and producers come and go.

use std::convert::Infallible;
use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use serde::Serialize;
use serde_json::json;
use tidelog_client::{Client, GroupOptions, Message, Outcome, ProducerOptions, WorkerOptions};
use tidelog_harness::{Cluster, Node, Store};
use tidelog_proto::units::parse_duration;
use tokio::time::{MissedTickBehavior, interval};

use crate::noise::Noise;
use crate::report::{Report, mebibytes, median, rounded};
use crate::rig::{TOPIC, check_running};

/// The run is cut into this many parts. The first fills the caches, and the last is held against the second.
const PARTS: usize = 6;
const SAMPLES_IN_A_PART: u32 = 60;

/// What counts as flat. Segments and extents come and go in steps, so the medians wander a little.
const MOST_GROWTH: f64 = 1.2;

const TICKS_A_SECOND: u32 = 100;

/// Each producer has a connection and an id of its own.
const TICKS_OF_A_PRODUCER: u32 = 200;

const COLUMNS: [&str; 5] = ["brokers, MiB", "bookies, MiB", "metadata, MiB", "open files", "disk, MiB"];

#[derive(Args)]
pub(crate) struct Endurance {
    /// How long to run; retention and segments shrink with it
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "1h")]
    duration: Duration,
    /// Messages of 1 KiB a second
    #[arg(long, value_name = "N", default_value = "10000")]
    rate: NonZeroU32,
}

#[derive(Serialize)]
pub(crate) struct Results {
    /// The medians of [`COLUMNS`] in each part.
    parts: Vec<[f64; COLUMNS.len()]>,
    published: u64,
    consumed: u64,
    acked: u64,
}

#[derive(Default)]
struct Counts {
    published: AtomicU64,
    consumed: AtomicU64,
    acked: AtomicU64,
}

impl Endurance {
    pub(crate) fn run(self) -> anyhow::Result<Results> {
        let cluster = Cluster::plan(3, 3, 3);
        let store = Store::folder(&cluster.sandbox);
        let cluster = cluster.with_store(store.url()).started();
        let share = |parts: u32| format!("{}s", (self.duration / parts).as_secs().max(1));
        cluster.create_topic(TOPIC, json!({"partitions": 6, "retention": share(30), "segment_age": share(180)}));

        let (runtime, counts) = (tokio::runtime::Runtime::new()?, Arc::<Counts>::default());
        let load = runtime.spawn(load(cluster.servers(), self.rate.get(), counts.clone()));
        let mut parts = Vec::new();
        for part in 1..=PARTS {
            let mut samples = Vec::new();
            for _ in 0..SAMPLES_IN_A_PART {
                std::thread::sleep(self.duration / PARTS as u32 / SAMPLES_IN_A_PART);
                cluster.nodes().try_for_each(check_running)?;
                if load.is_finished() {
                    let Err(error) = runtime.block_on(load)?;
                    bail!(error);
                }
                samples.push(sample(&cluster));
            }
            let medians = std::array::from_fn(|column| median(samples.clone(), |sample| sample[column])[column]);
            eprintln!("part {part} of {PARTS}: {medians:.0?}");
            parts.push(medians);
        }
        let [published, consumed, acked] =
            [&counts.published, &counts.consumed, &counts.acked].map(|it| it.load(Relaxed));
        Ok(Results { parts, published, consumed, acked })
    }
}

fn sample(cluster: &Cluster) -> [f64; COLUMNS.len()] {
    let memory = |nodes: &[Node]| mebibytes(nodes.iter().map(|node| node.process().memory_bytes()).sum());
    let open_files = cluster.nodes().map(|node| node.process().open_files()).sum::<usize>() as f64;
    let disk = mebibytes(cluster.sandbox.used_bytes());
    [memory(&cluster.brokers), memory(&cluster.bookies), memory(&cluster.metadata), open_files, disk]
}

async fn load(servers: Vec<String>, rate: u32, counts: Arc<Counts>) -> anyhow::Result<Infallible> {
    let client = Client::connect(&servers).await?;
    let queue = client.queue(TOPIC, "workers")?;
    queue.create(Default::default()).await?;
    let worker = queue.worker(WorkerOptions::default().prefetch(1_000)).await?;
    let mut member = client.join("readers", [TOPIC], GroupOptions::default()).await?;
    let consume = async {
        loop {
            member.next().await?.context("the member has ended")?;
            counts.consumed.fetch_add(1, Relaxed);
        }
    };
    let work = async {
        loop {
            worker.settle(&worker.next().await?, Outcome::Ack);
            counts.acked.fetch_add(1, Relaxed);
        }
    };
    tokio::select! {
        failed = publish(&servers, rate, &counts.published) => failed,
        failed = consume => failed,
        failed = work => failed,
    }
}

async fn publish(servers: &[String], rate: u32, published: &AtomicU64) -> anyhow::Result<Infallible> {
    let (mut noise, mut ticks) = (Noise::new(1024), interval(Duration::from_secs(1) / TICKS_A_SECOND));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let producer = Client::connect(servers).await?.producer(TOPIC, ProducerOptions::default()).await?;
        for _ in 0..TICKS_OF_A_PRODUCER {
            ticks.tick().await;
            for _ in 0..rate.div_ceil(TICKS_A_SECOND) {
                let key = published.fetch_add(1, Relaxed).to_string();
                producer.send(Message::new(noise.next_body()).with_key(key)).await?;
            }
        }
        producer.flush().await?;
    }
}

impl Report for Results {
    fn broken_promise(&self) -> Option<String> {
        let (early, late) = (self.parts[1], self.parts[PARTS - 1]);
        let grown = (0..COLUMNS.len()).find(|column| late[*column] > MOST_GROWTH * early[*column])?;
        Some(format!("`{}` has grown from {:.0} to {:.0}", COLUMNS[grown], early[grown], late[grown]))
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { parts, published, consumed, acked } = self;
        write!(f, "{published} messages published, {consumed} consumed and {acked} acked; medians of each sixth:")?;
        for (column, name) in COLUMNS.iter().enumerate() {
            write!(f, "\n{name:<16}")?;
            parts.iter().try_for_each(|part| write!(f, "{:>8}", rounded(part[column])))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_after_the_first_part_breaks_the_promise() {
        let verdict = |open_files: [f64; PARTS]| {
            let parts = open_files.map(|files| [1.0, 1.0, 1.0, files, 1.0]).to_vec();
            Results { parts, published: 0, consumed: 0, acked: 0 }.broken_promise()
        };
        assert_eq!(verdict([10.0, 100.0, 90.0, 110.0, 100.0, 105.0]), None);
        let leak = verdict([90.0, 100.0, 110.0, 120.0, 130.0, 140.0]);
        assert_eq!(leak.unwrap(), "`open files` has grown from 100 to 140");
    }
}
