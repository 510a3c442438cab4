//! What a benchmark counts, and how it is reported.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;
use tidelog_client::{Acks, Error, Result};
use tidelog_proto::units::format_size;
use tokio::time::Instant;

use super::drain::Drained;
use super::load::Load;
use crate::output::{cell, counted, facts};

pub(super) struct Measurements {
    pub(super) confirmed: u64,
    pub(super) failed: u64,
    pub(super) first_failure: Option<Error>,
    /// Messages that were due at the fixed rate, and never had their turn.
    pub(super) unsent: u64,
    start: Instant,
    last_confirmation: Option<Instant>,
    longest_gap: Duration,
    by_second: Vec<u64>,
    latency_micros: Histogram<u64>,
}

impl Measurements {
    pub(super) fn new(start: Instant) -> Self {
        Self {
            confirmed: 0,
            failed: 0,
            first_failure: None,
            unsent: 0,
            start,
            last_confirmation: None,
            longest_gap: Duration::ZERO,
            by_second: Vec::new(),
            latency_micros: Histogram::new(3).expect("three significant figures are supported"),
        }
    }

    pub(super) fn settled(&self) -> u64 {
        self.confirmed + self.failed
    }

    pub(super) fn record<T>(&mut self, due: Instant, now: Instant, outcome: Result<T>) {
        if let Err(error) = outcome {
            self.failed += 1;
            self.first_failure.get_or_insert(error);
            return;
        }
        self.confirmed += 1;
        self.latency_micros.record((now - due).as_micros() as u64).expect("the histogram grows as needed");
        self.longest_gap = self.longest_gap.max(now - self.last_confirmation.replace(now).unwrap_or(self.start));
        let second = (now - self.start).as_secs() as usize;
        self.by_second.resize(self.by_second.len().max(second + 1), 0);
        self.by_second[second] += 1;
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    message_bytes: usize,
    partitions: u32,
    replicas: u32,
    acks: &'static str,
    rate: Option<u32>,
    /// The run's duration, or the time up to the last confirmation if that is longer.
    seconds: f64,
    confirmed: u64,
    stored: u64,
    failed: u64,
    unsent: u64,
    messages_per_second: f64,
    megabytes_per_second: f64,
    /// The confirmations in the whole second that had the fewest.
    slowest_second: Option<u64>,
    latency_ms: Latency,
    longest_gap_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    drain: Option<Drained>,
}

#[derive(Serialize)]
struct Latency {
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Report {
    pub(super) fn new(
        load: &Load,
        (partitions, replicas, acks): (u32, u32, Acks),
        measured: &Measurements,
        stored: u64,
        drain: Option<Drained>,
    ) -> Self {
        let elapsed = measured.last_confirmation.map_or(Duration::ZERO, |last| last - measured.start);
        let seconds = elapsed.max(load.duration).as_secs_f64();
        let messages_per_second = measured.confirmed as f64 / seconds;
        let in_second = |second| measured.by_second.get(second).copied().unwrap_or(0);
        let [p50, p90, p99, p999, max] = [0.5, 0.9, 0.99, 0.999, 1.0]
            .map(|quantile| measured.latency_micros.value_at_quantile(quantile) as f64 / 1e3);
        Self {
            message_bytes: load.size,
            partitions,
            replicas,
            acks: match acks {
                Acks::Majority => "majority",
                Acks::One => "one",
                Acks::None => "none",
            },
            rate: load.rate.map(Into::into),
            seconds,
            confirmed: measured.confirmed,
            stored,
            failed: measured.failed,
            unsent: measured.unsent,
            messages_per_second,
            megabytes_per_second: messages_per_second * load.size as f64 / 1e6,
            slowest_second: (0..load.duration.as_secs() as usize).map(in_second).min(),
            latency_ms: Latency { p50, p90, p99, p999, max },
            longest_gap_ms: measured.longest_gap.as_micros() as f64 / 1e3,
            drain,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { acks, seconds, confirmed, stored, failed, unsent, .. } = self;
        let Latency { p50, p90, p99, p999, max } = self.latency_ms;
        let (partitions, replicas) = (counted(self.partitions, "partition"), counted(self.replicas, "replica"));
        let size = format_size(self.message_bytes as u64);
        let mut rows = vec![
            ("setup", format!("{size} messages, {partitions}, {replicas}, acks {acks}")),
            ("messages", format!("{confirmed} in {seconds:.2} s; {stored} stored, {failed} failed")),
            ("throughput", format!("{:.0} msg/s, {:.1} MB/s", self.messages_per_second, self.megabytes_per_second)),
            ("slowest second", cell(self.slowest_second.map(|count| format!("{count} msg/s")))),
            ("latency (ms)", format!("p50 {p50:.3}, p90 {p90:.3}, p99 {p99:.3}, p99.9 {p999:.3}, max {max:.3}")),
            ("longest gap", format!("{:.1} ms", self.longest_gap_ms)),
        ];
        if let Some(Drained { acked, seconds, messages_per_second: rate }) = self.drain {
            let share = 100.0 * rate / self.messages_per_second;
            rows.push((
                "drain",
                format!("{acked} acked in {seconds:.2} s; {rate:.0} msg/s, {share:.0}% of publishing"),
            ));
        }
        if *unsent > 0 {
            rows.push((
                "rate not held",
                format!("{unsent} messages were due and never sent, so the latency is higher"),
            ));
        }
        f.write_str(&facts(rows))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_shows_in_every_figure_and_a_failure_in_none() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut measured = Measurements::new(start);
        for (due, confirmed) in [(0, 1), (500, 501), (1000, 2500), (2000, 2500)] {
            measured.record(at(due), at(confirmed), Ok(()));
        }
        measured.record::<()>(at(0), at(9000), Err(Error::unavailable("why")));

        let load = Load { size: 1000, duration: Duration::from_secs(4), rate: None, in_flight: 1 };
        let report = Report::new(&load, (1, 3, Acks::Majority), &measured, 4, None);
        assert_eq!((report.messages_per_second, report.slowest_second, report.failed), (1.0, Some(0), 1));
        assert_eq!((report.latency_ms.p50, report.latency_ms.max.round()), (1.0, 1500.0));
        assert_eq!(report.longest_gap_ms, 1999.0);
    }
}
