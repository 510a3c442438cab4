//! `tidelog-bench outbox`: the relay's rate beside that of the inserts, and the time from a commit to a consumer.
//!
//! Each insert is a transaction of its own with nothing else in it, which is the fastest that a service could commit.

use std::fmt;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use futures::future::try_join_all;
use rustix::process::Signal;
use serde::Serialize;
use tidelog_client::{Client, ConsumerOptions, Position};
use tidelog_harness::Process;
use tidelog_proto::units::{parse_duration, parse_size};
use tokio::time::{Instant, interval, sleep, timeout};
use tokio_postgres::{NoTls, Statement};

use super::{MODES, Stage, TOPIC};
use crate::report::{Report, milliseconds};

const WRITERS: usize = 8;

/// The low rate is 50 commits a second.
const LOW_RATE_INTERVAL: Duration = Duration::from_millis(20);

/// How long the relay may take for what it has been given.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Args)]
pub(crate) struct OutboxSpeed {
    /// How long each of the three loads lasts, in each mode
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10s")]
    duration: Duration,
    /// The size of each body
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "256")]
    size: u64,
}

#[derive(Serialize)]
pub(crate) struct Results {
    body_bytes: u64,
    modes: Vec<Speed>,
}

#[derive(Serialize)]
struct Speed {
    mode: &'static str,
    inserts_per_second_alone: f64,
    /// Through the backlog that those have left, from the start of its process.
    relayed_per_second_alone: f64,
    inserts_per_second_together: f64,
    relayed_per_second_together: f64,
    rows_left_together: i64,
    /// From before the insert is sent, so with the commit itself.
    latency_p50_ms: f64,
    latency_p99_ms: f64,
}

impl OutboxSpeed {
    pub(crate) fn run(self) -> anyhow::Result<Results> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let modes = MODES.into_iter().map(|mode| runtime.block_on(self.measure(&Stage::start(mode), mode)));
        Ok(Results { body_bytes: self.size, modes: modes.collect::<Result<_, _>>()? })
    }

    async fn measure(&self, stage: &Stage, mode: &'static str) -> anyhow::Result<Speed> {
        let writers = try_join_all((0..WRITERS).map(|_| Writer::connect(stage, self.size))).await?;
        let (first, seconds) = (&writers[0], self.duration.as_secs_f64());

        eprintln!("{mode}: a low rate");
        let mut relay = Process::start(&mut stage.relay());
        let latencies = self.latencies(stage, first).await?;
        let percentile = |percent| milliseconds(latencies[(latencies.len() - 1) * percent / 100]);

        eprintln!("{mode}: inserts and the relay together");
        let inserted = self.insert_at_full_speed(&writers).await?;
        let rows_left_together = first.backlog().await?;
        first.wait_for_the_relay().await?;
        relay.signal(Signal::TERM);
        relay.wait().success();

        eprintln!("{mode}: each alone");
        let backlog = self.insert_at_full_speed(&writers).await?;
        let (started, _relay) = (Instant::now(), Process::start(&mut stage.relay()));
        first.wait_for_the_relay().await?;
        Ok(Speed {
            mode,
            inserts_per_second_alone: backlog as f64 / seconds,
            relayed_per_second_alone: backlog as f64 / started.elapsed().as_secs_f64(),
            inserts_per_second_together: inserted as f64 / seconds,
            relayed_per_second_together: (inserted - rows_left_together) as f64 / seconds,
            rows_left_together,
            latency_p50_ms: percentile(50),
            latency_p99_ms: percentile(99),
        })
    }

    /// In rising order, and never empty.
    async fn latencies(&self, stage: &Stage, writer: &Writer) -> anyhow::Result<Vec<Duration>> {
        let client = Client::connect(stage.cluster.servers()).await?;
        let mut consumer = client.consumer(TOPIC, ConsumerOptions::default().from(Position::Latest)).await?;
        let mut trip = async |key| {
            let sent = Instant::now();
            writer.insert(key).await?;
            timeout(PATIENCE, consumer.next()).await.context("a commit has not reached the consumer")??;
            anyhow::Ok(sent.elapsed())
        };
        // The first waits for the relay to start.
        trip(0).await?;
        let (mut pace, mut latencies, started) = (interval(LOW_RATE_INTERVAL), Vec::new(), Instant::now());
        while latencies.is_empty() || started.elapsed() < self.duration {
            pace.tick().await;
            latencies.push(trip(latencies.len() as i64).await?);
        }
        latencies.sort_unstable();
        Ok(latencies)
    }

    /// Returns how many rows that was.
    async fn insert_at_full_speed(&self, writers: &[Writer]) -> anyhow::Result<i64> {
        let started = Instant::now();
        let write = async |writer: &Writer| {
            let mut rows = 0;
            while started.elapsed() < self.duration {
                writer.insert(rows).await?;
                rows += 1;
            }
            anyhow::Ok(rows)
        };
        Ok(try_join_all(writers.iter().map(write)).await?.into_iter().sum())
    }
}

struct Writer {
    client: tokio_postgres::Client,
    insert: Statement,
    body: String,
}

impl Writer {
    async fn connect(stage: &Stage, body_bytes: u64) -> anyhow::Result<Self> {
        let (client, connection) = tokio_postgres::connect(&stage.postgres.url(), NoTls).await?;
        tokio::spawn(connection);
        let insert = format!("INSERT INTO tidelog_outbox (topic, key, body) VALUES ('{TOPIC}', $1::bigint % 1000, $2)");
        Ok(Self { insert: client.prepare(&insert).await?, client, body: "x".repeat(body_bytes.try_into()?) })
    }

    async fn insert(&self, key: i64) -> anyhow::Result<()> {
        self.client.execute(&self.insert, &[&key, &self.body]).await?;
        Ok(())
    }

    async fn backlog(&self) -> anyhow::Result<i64> {
        Ok(self.client.query_one("SELECT count(*) FROM tidelog_outbox", &[]).await?.get(0))
    }

    async fn wait_for_the_relay(&self) -> anyhow::Result<()> {
        // From the top of the index, where the rows that are left are.
        let highest = "SELECT id FROM tidelog_outbox ORDER BY id DESC LIMIT 1";
        let wait = async {
            while self.client.query_opt(highest, &[]).await?.is_some() {
                sleep(Duration::from_millis(20)).await;
            }
            Ok(())
        };
        timeout(PATIENCE, wait).await.context("the relay has not emptied the outbox")?
    }
}

impl Report for Results {}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{WRITERS} writers, one row of {} bytes in each transaction", self.body_bytes)?;
        for speed in &self.modes {
            let rates = |inserts: f64, relayed: f64| format!("{inserts:.0} inserts/s, {relayed:.0} relayed/s");
            let together = rates(speed.inserts_per_second_together, speed.relayed_per_second_together);
            writeln!(f, "\n\nmode                {}", speed.mode)?;
            writeln!(
                f,
                "each alone          {}",
                rates(speed.inserts_per_second_alone, speed.relayed_per_second_alone)
            )?;
            writeln!(f, "together            {together}, {} rows left at the end", speed.rows_left_together)?;
            write!(f, "commit to consumer  p50 {:.1} ms, p99 {:.1} ms", speed.latency_p50_ms, speed.latency_p99_ms)?;
        }
        Ok(())
    }
}
