//! `tidelog-bench queues`: what further subscriptions and a longer backlog cost.

use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::process::Command;

use anyhow::{Context, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};
use tidelog_client::{Bytes, Client, Message, Outcome, ProducerOptions, WorkerOptions};
use tidelog_harness::{Cluster, Node, run};
use tokio::runtime::Runtime;
use tokio::time::Instant;

use crate::report::{Report, milliseconds};

const DRAINED_BODY_BYTES: usize = 1024;

/// A million of these fill a broker's caches, so that those do not count as growth.
const BACKLOG_BODY_BYTES: usize = 256;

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
    #[arg(long, value_name = "N", default_value = "9")]
    trials: NonZeroUsize,
}

#[derive(Serialize)]
pub(crate) struct Results {
    /// All that the bookies have written, whether or not it is still needed.
    bytes_with_one: u64,
    bytes_with_ten: u64,
    backlogs: [Backlog; 2],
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
        // The run has a network namespace of its own.
        run(Command::new("ip").args(["link", "set", "lo", "up"])).success();
        let (runtime, short) = (Runtime::new()?, self.backlog.get());
        let [one, ten] = [1, 10].map(|count| runtime.block_on(self.bytes_with(count)));
        let [short, long] = [short, 10 * short].map(|messages| runtime.block_on(self.backlog(messages)));
        Ok(Results { bytes_with_one: one?, bytes_with_ten: ten?, backlogs: [short?, long?] })
    }

    async fn bytes_with(&self, subscriptions: usize) -> anyhow::Result<u64> {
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
        cluster.bookies.iter().map(written_bytes).sum()
    }

    async fn backlog(&self, messages: u64) -> anyhow::Result<Backlog> {
        let cluster = Cluster::start(3, 3, 3);
        cluster.create_topic("backlog", json!({}));
        cluster.broker().put(SUBSCRIPTION, json!({})).json(201);
        publish(&Client::connect(cluster.servers()).await?, "backlog", messages, BACKLOG_BODY_BYTES).await?;
        cluster.broker().post("/v1/topics/backlog/messages", json!({"body": "urgent", "priority": 9})).json(201);
        let first = work_one(cluster.broker());
        ensure!(first["offset"] == messages, "the message of priority 9 is not the first: {first}");
        let owner_peak_bytes = cluster.owner("backlog", 0).process().peak_memory_bytes();

        let (mut times, mut peaks) = (Vec::new(), Vec::new());
        for offset in 0..self.trials.get() {
            let (owner, other) = (cluster.owner("backlog", 0), cluster.non_owner("backlog", 0));
            let killed_at = Instant::now();
            owner.kill();
            let next = work_one(other);
            times.push(killed_at.elapsed());
            ensure!(next["offset"] == offset, "offset {offset} is not next: {next}");
            owner.restart();
            cluster.wait_healthy();
            peaks.push(cluster.owner("backlog", 0).process().peak_memory_bytes());
        }
        let take_over_ms = milliseconds(median(times));
        Ok(Backlog { messages, owner_peak_bytes, take_over_ms, successor_peak_bytes: median(peaks) })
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

fn written_bytes(bookie: &Node) -> anyhow::Result<u64> {
    let metrics = bookie.get("/metrics").text;
    let value = metrics.lines().find_map(|line| line.strip_prefix("tidelog_bookie_written_bytes_total "));
    Ok(value.context("a bookie does not tell what it has written")?.parse()?)
}

fn median<T: Ord + Copy>(mut values: Vec<T>) -> T {
    values.sort_unstable();
    values[values.len() / 2]
}

impl Report for Results {}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [one, ten] = [self.bytes_with_one, self.bytes_with_ten].map(|bytes| bytes as f64 / 1e6);
        writeln!(
            f,
            "bookies write {one:.1} MB with one subscription and {ten:.1} MB with ten: {:.3} times\n",
            ten / one
        )?;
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
