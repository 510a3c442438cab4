//! The workloads. Each one that reads fails unless it finds every message that was confirmed.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until, timeout};

use crate::bodies::Bodies;
use crate::systems::{Confirmation, Purpose, Reader, System, Tuning};

/// A broker that says nothing for this long has failed the run.
const PATIENCE: Duration = Duration::from_secs(60);

const READER_PATIENCE: Duration = Duration::from_secs(1);

/// A paced publisher sends what is due this often.
const TICK: Duration = Duration::from_millis(1);

/// The time between messages while a pause is measured, and so the shortest that can be.
const PROBE_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub(crate) struct Load {
    pub(crate) system: Arc<dyn System>,
    pub(crate) tuning: Tuning,
    pub(crate) bodies: Bodies,
    pub(crate) duration: Duration,
    /// Whether messages are read in the order in which they were published.
    pub(crate) is_ordered: bool,
}

#[derive(Serialize)]
pub(crate) struct Throughput {
    messages: u64,
    per_second: f64,
}

impl Throughput {
    fn since(started: Instant, messages: u64) -> Self {
        Self { messages, per_second: messages as f64 / started.elapsed().as_secs_f64() }
    }
}

#[derive(Serialize)]
pub(crate) struct Latency {
    messages: u64,
    p50_ms: f64,
    p99_ms: f64,
}

impl From<Histogram<u64>> for Latency {
    fn from(microseconds: Histogram<u64>) -> Self {
        let [p50_ms, p99_ms] = [0.5, 0.99].map(|quantile| microseconds.value_at_quantile(quantile) as f64 / 1e3);
        Self { messages: microseconds.len(), p50_ms, p99_ms }
    }
}

#[derive(Serialize)]
pub(crate) struct Pause {
    longest_gap_ms: f64,
}

impl Load {
    /// The time includes the wait for the last confirmation.
    pub(crate) async fn publish(&self) -> anyhow::Result<Throughput> {
        let (mut publisher, Tuning { batch, window, .. }) = (self.system.publisher().await?, self.tuning);
        let (started, mut unconfirmed, mut sent) = (Instant::now(), VecDeque::new(), 0);
        while started.elapsed() < self.duration {
            unconfirmed.push_back(publisher.send(self.bodies.make(sent..sent + batch, Duration::ZERO)).await?);
            sent += batch;
            if unconfirmed.len() as u64 * batch >= window {
                confirmed(unconfirmed.pop_front()).await?;
            }
        }
        confirmed(unconfirmed).await?;
        Ok(Throughput::since(started, sent))
    }

    pub(crate) async fn read_back(&self, purpose: Purpose, messages: u64) -> anyhow::Result<Throughput> {
        let started = Instant::now();
        let mut reader = self.system.reader(purpose, self.tuning.prefetch).await?;
        self.read_all(&mut *reader, watch::channel(Some(messages)).1, |_| ()).await?;
        reader.finish().await?;
        Ok(Throughput::since(started, messages))
    }

    /// The time lasts until the consumer has everything, so a publisher gains nothing by running ahead.
    pub(crate) async fn together(&self) -> anyhow::Result<Throughput> {
        let mut reader = self.system.reader(Purpose::Log, self.tuning.prefetch).await?;
        let (load, started, (total, told)) = (self.clone(), Instant::now(), watch::channel(None));
        let reading = tokio::spawn(async move { load.read_all(&mut *reader, told, |_| ()).await });
        let Throughput { messages, .. } = self.publish().await?;
        total.send_replace(Some(messages));
        reading.await??;
        Ok(Throughput::since(started, messages))
    }

    pub(crate) async fn one_in_flight(&self) -> anyhow::Result<Latency> {
        let (mut publisher, mut latencies) = (self.system.publisher().await?, Histogram::new(3)?);
        let started = Instant::now();
        while started.elapsed() < self.duration {
            let (body, sent_at) =
                (self.bodies.make(latencies.len()..latencies.len() + 1, Duration::ZERO), Instant::now());
            confirmed([publisher.send(body).await?]).await?;
            latencies.record(sent_at.elapsed().as_micros() as u64)?;
        }
        self.read_back(Purpose::Log, latencies.len()).await?;
        Ok(latencies.into())
    }

    /// A message's time starts when it is due, so a stall counts against all that it holds up.
    pub(crate) async fn paced(&self, per_second: u64) -> anyhow::Result<Latency> {
        let mut reader = self.system.reader(Purpose::Log, self.tuning.prefetch).await?;
        let (mut publisher, mut latencies) = (self.system.publisher().await?, Histogram::new(3)?);
        let due_by = |time: Duration| (time.as_secs_f64() * per_second as f64) as u64;
        let ticks = (self.duration.as_nanos() / TICK.as_nanos()) as u32;
        let (load, started, total) = (self.clone(), Instant::now(), watch::channel(Some(due_by(TICK * ticks))).1);
        let reading = tokio::spawn(async move {
            let record = |due| latencies += started.elapsed().saturating_sub(due).as_micros() as u64;
            load.read_all(&mut *reader, total, record).await.map(|()| latencies)
        });
        let (mut unconfirmed, mut in_flight, mut sent) = (VecDeque::new(), 0, 0);
        for due in (1..=ticks).map(|tick| TICK * tick) {
            sleep_until(started + due).await;
            while sent < due_by(due) {
                let count = (due_by(due) - sent).min(self.tuning.batch);
                unconfirmed.push_back((count, publisher.send(self.bodies.make(sent..sent + count, due)).await?));
                (sent, in_flight) = (sent + count, in_flight + count);
                while let Some((count, oldest)) = unconfirmed.pop_front_if(|_| in_flight >= self.tuning.window) {
                    confirmed([oldest]).await?;
                    in_flight -= count;
                }
            }
        }
        confirmed(unconfirmed.into_iter().map(|(_, confirmation)| confirmation).collect::<Vec<_>>()).await?;
        Ok(reading.await??.into())
    }

    /// It never waits for an answer before it sends the next message, so no time-out of its own lengthens the pause.
    /// It ends with the first confirmation after its duration.
    pub(crate) async fn pause(&self) -> anyhow::Result<Pause> {
        let (mut publisher, mut publishers) = (Some(self.system.publisher().await?), 1);
        let (started, mut unconfirmed, mut stored) = (Instant::now(), FuturesUnordered::new(), BTreeSet::new());
        let (mut sent, mut last_confirmed_at, mut longest_gap) = (0, started, Duration::ZERO);
        let mut probes = interval(PROBE_INTERVAL);
        probes.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while last_confirmed_at < started + self.duration {
            ensure!(last_confirmed_at.elapsed() < PATIENCE, "nothing has been confirmed for {PATIENCE:?}");
            tokio::select! {
                Some((number, sent_by, outcome)) = unconfirmed.next() => match outcome {
                    Ok(()) => {
                        longest_gap = longest_gap.max(last_confirmed_at.elapsed());
                        last_confirmed_at = Instant::now();
                        stored.insert(number);
                    }
                    Err(_) => drop(publisher.take_if(|_| sent_by == publishers)),
                },
                _ = probes.tick() => match &mut publisher {
                    None => (publisher, publishers) = (self.system.publisher().await.ok(), publishers + 1),
                    Some(open) => {
                        match open.send(self.bodies.make(sent..sent + 1, Duration::ZERO)).await {
                            Ok(confirmation) => unconfirmed.push(async move { (sent, publishers, confirmation.await) }),
                            Err(_) => publisher = None,
                        }
                        sent += 1;
                    }
                },
            }
        }
        let mut reader = self.reader_after_a_failure().await?;
        while let Some(missing) = stored.first().copied() {
            let mut note = |body: &[u8]| self.bodies.check(body).map(|header| _ = stored.remove(&header.number));
            let read = timeout(PATIENCE, reader.read_some(&mut note)).await;
            read.with_context(|| format!("message {missing} was confirmed, and is not stored"))??;
        }
        Ok(Pause { longest_gap_ms: longest_gap.as_secs_f64() * 1e3 })
    }

    /// A broker may put the reader on the node that has died, and then never answer.
    async fn reader_after_a_failure(&self) -> anyhow::Result<Box<dyn Reader>> {
        let (give_up_at, mut tries) = (Instant::now() + PATIENCE, interval(READER_PATIENCE));
        loop {
            tries.tick().await;
            match timeout(READER_PATIENCE, self.system.reader(Purpose::Log, self.tuning.prefetch)).await {
                Ok(Ok(reader)) => return Ok(reader),
                failed if Instant::now() >= give_up_at => return failed?,
                _ => {}
            }
        }
    }

    /// Reads the messages from 0 up to `total`, which may become known only later, and tells when each was due.
    async fn read_all(
        &self,
        reader: &mut dyn Reader,
        mut total: watch::Receiver<Option<u64>>,
        mut each: impl FnMut(Duration) + Send,
    ) -> anyhow::Result<()> {
        let (mut next, mut seen) = (0, Vec::<bool>::new());
        while total.borrow_and_update().is_none_or(|total| next < total) {
            let mut check = |body: &[u8]| {
                let header = self.bodies.check(body)?;
                if self.is_ordered {
                    ensure!(header.number == next, "message {} came in place of {next}", header.number);
                } else {
                    seen.resize(seen.len().max(header.number as usize + 1), false);
                    ensure!(
                        !std::mem::replace(&mut seen[header.number as usize], true),
                        "message {} came twice",
                        header.number
                    );
                }
                each(header.due);
                next += 1;
                Ok(())
            };
            let read = tokio::select! {
                biased;
                read = timeout(PATIENCE, reader.read_some(&mut check)) => read,
                Ok(()) = total.changed() => continue,
            };
            read.with_context(|| format!("message {next} was confirmed, and is not stored"))??;
        }
        Ok(())
    }
}

async fn confirmed(confirmations: impl IntoIterator<Item = Confirmation>) -> anyhow::Result<()> {
    for confirmation in confirmations {
        timeout(PATIENCE, confirmation).await.with_context(|| format!("no confirmation within {PATIENCE:?}"))??;
    }
    Ok(())
}
