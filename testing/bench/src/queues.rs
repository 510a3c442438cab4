//! `tidelog-bench queues`: what further subscriptions and a longer backlog cost.

use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};
use tidelog_client::{Bytes, Client, Message, Outcome, ProducerOptions, WorkerOptions};
use tidelog_harness::{Cluster, Node};
use tokio::runtime::Runtime;
use tokio::time::Instant;

use crate::report::{Report, median, milliseconds};

const DRAINED_BODY_BYTES: usize = 1024;

/// A million of these fill a broker's caches, so that those do not count as growth.
const BACKLOG_BODY_BYTES: usize = 256;

/// Long enough for bookies to hear of the last trim, and to count again.
const SETTLING_TIME: Duration = Duration::from_secs(3);

const SUBSCRIPTION: &str = "/v1/topics/backlog/subscriptions/s";

#[derive(Args)]
pub(crate) struct Queues {
    /// How many messages of 1 KiB one subscription drains, and then each of ten
    #[arg(long, value_name = "N", default_value = "200000")]
    drained: NonZeroU64,
    /// The shorter backlog, in messages of 256 bytes; the longer one is ten times that
    #[arg(long, value_name = "N", default_value = "1000000")]
    backlog: NonZeroU64,
    /// How often the owner is killed at each length; the medians are reported
    #[arg(long, value_name = "N", default_value = "41")]
    trials: NonZeroUsize,
}

#[derive(Serialize)]
pub(crate) struct Results {
    with_one: Usage,
    with_ten: Usage,
    backlogs: [Backlog; 2],
}

/// Of all bookies together, once every subscription is drained.
#[derive(Serialize)]
struct Usage {
    /// The entries that they keep: messages, and the state of partition and queues.
    stored_bytes: u64,
    /// All that they have written, with padding and with what has been trimmed since.
    written_bytes: u64,
}

#[derive(Serialize)]
struct Backlog {
    messages: u64,
    /// Of the broker that took the publishes.
    owner_peak_bytes: u64,
    /// From kill -9 until another broker has delivered a message and confirmed its ack.
    take_over_ms: f64,
    successor_peak_bytes: u64,
}

impl Queues {
    pub(crate) fn run(self) -> anyhow::Result<Results> {
        let (runtime, short) = (Runtime::new()?, self.backlog.get());
        let [one, ten] = [1, 10].map(|count| runtime.block_on(self.usage_with(count)));
        let [short, long] = [short, 10 * short].map(|messages| runtime.block_on(Filled::with(messages)));
        let mut filled = [short?, long?];
        // In turns, so that whatever else the machine is doing falls on both alike.
        for offset in 0..self.trials.get() {
            filled.iter_mut().try_for_each(|filled| filled.take_over(offset))?;
        }
        Ok(Results { with_one: one?, with_ten: ten?, backlogs: filled.map(Filled::medians) })
    }

    async fn usage_with(&self, subscriptions: usize) -> anyhow::Result<Usage> {
        let (cluster, count) = (Cluster::start(3, 3, 3), self.drained.get());
        let client = Client::connect(cluster.servers()).await?;
        publish(&client, "drained", count, DRAINED_BODY_BYTES).await?;
        for number in 0..subscriptions {
            let queue = client.queue("drained", &number.to_string())?;
            queue.create(Default::default()).await?;
            let worker = queue.worker(WorkerOptions::default()).await?;
            for _ in 0..count {
                worker.settle(&worker.next().await?, Outcome::Ack);
            }
            worker.close().await?;
            let counts = queue.describe().await?.counts.unwrap_or_default();
            ensure!((counts.acked, counts.backlog) == (count, 0), "a subscription is not drained: {counts:?}");
        }
        tokio::time::sleep(SETTLING_TIME).await;
        let [stored_bytes, written_bytes] = ["live_bytes", "written_bytes_total"].map(|it| total_bytes(&cluster, it));
        Ok(Usage { stored_bytes, written_bytes })
    }
}

/// A cluster with a backlog, and what its take-overs have cost so far.
struct Filled {
    cluster: Cluster,
    messages: u64,
    owner_peak_bytes: u64,
    times: Vec<Duration>,
    peaks: Vec<u64>,
}

impl Filled {
    async fn with(messages: u64) -> anyhow::Result<Self> {
        let cluster = Cluster::start(3, 3, 3);
        cluster.create_topic("backlog", json!({}));
        cluster.broker().put(SUBSCRIPTION, json!({})).json(201);
        publish(&Client::connect(cluster.servers()).await?, "backlog", messages, BACKLOG_BODY_BYTES).await?;
        cluster.broker().post("/v1/topics/backlog/messages", json!({"body": "urgent", "priority": 9})).json(201);
        let first = work_one(cluster.broker());
        ensure!(first["offset"] == messages, "the message of priority 9 is not the first: {first}");
        let owner_peak_bytes = cluster.owner("backlog", 0).process().peak_memory_bytes();
        Ok(Self { cluster, messages, owner_peak_bytes, times: Vec::new(), peaks: Vec::new() })
    }

    /// Kills the owner, and works off the message at `offset`.
    fn take_over(&mut self, offset: usize) -> anyhow::Result<()> {
        let cluster = &self.cluster;
        let (owner, other) = (cluster.owner("backlog", 0), cluster.non_owner("backlog", 0));
        let killed_at = Instant::now();
        owner.kill();
        let next = work_one(other);
        self.times.push(killed_at.elapsed());
        ensure!(next["offset"] == offset, "offset {offset} is not next: {next}");
        owner.restart();
        cluster.wait_healthy();
        self.peaks.push(cluster.owner("backlog", 0).process().peak_memory_bytes());
        Ok(())
    }

    fn medians(self) -> Backlog {
        let Self { messages, owner_peak_bytes, times, peaks, .. } = self;
        let take_over_ms = milliseconds(median(times, Duration::as_secs_f64));
        Backlog { messages, owner_peak_bytes, take_over_ms, successor_peak_bytes: median(peaks, |it| *it as f64) }
    }
}

async fn publish(client: &Client, topic: &str, count: u64, body_bytes: usize) -> anyhow::Result<()> {
    client.create_topic(topic, Default::default()).await?;
    let (producer, body) =
        (client.producer(topic, ProducerOptions::default()).await?, Bytes::from(vec![b'x'; body_bytes]));
    for _ in 0..count {
        producer.send(Message::new(body.clone())).await?;
    }
    Ok(producer.flush().await?)
}

/// Receives a message and acks it.
fn work_one(broker: &Node) -> Value {
    let received = broker.post(&format!("{SUBSCRIPTION}/receive"), json!({"max": 1, "wait": "30s"})).json(200);
    let message = received["messages"][0].clone();
    broker.post(&format!("{SUBSCRIPTION}/ack"), json!({"receipts": [message["receipt"]]})).json(204);
    message
}

/// What all bookies together show as `metric`.
fn total_bytes(cluster: &Cluster, metric: &str) -> u64 {
    let shown = cluster.bookies.iter().map(|bookie| bookie.get("/metrics").metric(&format!("tidelog_bookie_{metric}")));
    shown.sum::<Option<f64>>().expect("every bookie has the metric") as u64
}

impl Report for Results {}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { with_one: one, with_ten: ten, .. } = self;
        for (what, one, ten) in
            [("store", one.stored_bytes, ten.stored_bytes), ("write", one.written_bytes, ten.written_bytes)]
        {
            let [one, ten] = [one, ten].map(|bytes| bytes as f64 / 1e6);
            writeln!(
                f,
                "bookies {what} {one:.1} MB with one subscription and {ten:.1} MB with ten: {:.3} times",
                ten / one
            )?;
        }
        write!(f, "{:>10}{:>14}{:>18}{:>16}", "backlog", "owner, MiB", "successor, MiB", "take-over, ms")?;
        for Backlog { messages, owner_peak_bytes, take_over_ms, successor_peak_bytes } in &self.backlogs {
            write!(
                f,
                "\n{messages:>10}{:>14}{:>18}{take_over_ms:>16.1}",
                owner_peak_bytes >> 20,
                successor_peak_bytes >> 20
            )?;
        }
        Ok(())
    }
}
