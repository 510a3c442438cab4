//! One system's turn in a round: every workload once, each on a topic, queue or stream of its own.

use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use serde_json::Value;
use tidelog_harness::{run, wait_until};
use tokio::time::Instant;

use super::contender::{Contender, System};
use super::figures::{Figures, Measure};
use super::generator::Generator;
use super::machine::busy_time;
use super::sqs;
use crate::report::{mebibytes, rounded};

pub(super) const BODY_BYTES: u32 = 1024;
const SMALL_BODY_BYTES: u32 = 100;

const WIDE_PARTITIONS: u32 = 12;

/// Only a system that publishes a fifth more than this is measured at it.
const PACED_RATE: f64 = 50_000.0;

const SHARE_GROUP_MEMBERS: u32 = 4;

/// A share group's backlog has this many messages for each second of a run, on every system.
const BACKLOG_PER_SECOND: f64 = 100_000.0;

/// A system is warm once a run of this length is no more than so much faster than all before it.
const WARM_UP_RUN: Duration = Duration::from_secs(3);
const WARM_UP_GAIN: f64 = 1.03;

/// A JVM's rate may rise again after it has stood still, so it is warmed for at least this many runs for throughput.
const JVM_WARM_UP_RUNS: u32 = 3;

/// For a new cluster to finish starting, before its idle memory is read.
const REST: Duration = Duration::from_secs(3);

/// How often memory is read under load. Each reading walks the processes' page tables.
const MEMORY_INTERVAL: Duration = Duration::from_millis(500);

/// The leader is killed halfway through this.
const PAUSE_RUN: Duration = Duration::from_secs(4);

/// What a cluster may keep of deleted messages, in logs and spare files, when the next workload starts.
const LEFTOVER_BYTES: u64 = 3 << 30;

/// Deleting has ended when nothing has left the disk for this long.
const QUIET: Duration = Duration::from_millis(1500);

pub(super) struct Turn<'a> {
    pub(super) contender: Contender,
    pub(super) generator: Generator,
    pub(super) duration: Duration,
    /// `None` while the system warms up.
    pub(super) figures: Option<&'a mut Figures>,
    /// How many topics, queues or streams it has created.
    pub(super) created: u32,
}

/// A topic, queue or stream.
struct Subject {
    name: String,
    partitions: u32,
    /// The one that clients use comes first.
    servers: Vec<String>,
    body_bytes: u32,
    duration: Duration,
}

/// What `tidelog-load` has printed, and what the cluster took meanwhile.
struct Outcome {
    printed: Value,
    peak_memory_bytes: u64,
    processor_time: Duration,
}

impl Outcome {
    fn get(&self, figure: &str) -> anyhow::Result<f64> {
        self.printed[figure].as_f64().with_context(|| format!("`{figure}` is missing from {}", self.printed))
    }
}

impl Turn<'_> {
    pub(super) fn take(mut self) -> anyhow::Result<()> {
        let system = self.contender.system;
        std::thread::sleep(REST);
        self.note(Measure::IdleMemory, mebibytes(self.contender.memory_bytes()));
        if system != System::Tiering {
            self.warm_up()?;
        }
        let peak_rate = self.publish_and_read()?;
        if matches!(system, System::Tiering | System::Tls) {
            return Ok(());
        }
        self.others(peak_rate)?;
        // The Java clients' pause is a matter of their time-outs.
        if system.has_java_client() { Ok(()) } else { self.pause() }
    }

    /// Only the workloads with transactions, after the same for warming up.
    pub(super) fn take_with_transactions(mut self) -> anyhow::Result<()> {
        let figures = self.figures.take();
        (1..JVM_WARM_UP_RUNS).try_for_each(|_| self.transact())?;
        self.figures = figures;
        self.transact()
    }

    /// Only a share group for Kafka's client, and only the SQS API for the others.
    pub(super) fn take_with_queues(mut self) -> anyhow::Result<()> {
        if !self.contender.system.has_java_client() {
            self.repeat_until_warm(Self::call_sqs)?;
            return self.call_sqs().map(drop);
        }
        let subject = self.create("shared", "log", self.duration)?;
        let messages = format!("{:.0}", (BACKLOG_PER_SECOND * self.duration.as_secs_f64()).max(1.0));
        self.run(&subject, &["fill", &messages])?;
        run(&mut Command::new("sync")).success();
        self.repeat_until_warm(|turn| turn.drain_shared(&subject, &messages))?;
        self.drain_shared(&subject, &messages).map(drop)
    }

    /// A new group takes the whole backlog. Returns its rate.
    fn drain_shared(&mut self, subject: &Subject, messages: &str) -> anyhow::Result<f64> {
        self.created += 1;
        let (group, members) = (format!("group-{}", self.created), SHARE_GROUP_MEMBERS.to_string());
        let outcome = self.run(subject, &["drain-shared", messages, &group, &members])?;
        eprintln!("  {}: the members of {group} took {}", self.contender.system, outcome.printed["by_member"]);
        let rate = outcome.get("per_second")?;
        self.note(Measure::DrainShared, rate);
        Ok(rate)
    }

    /// Returns the rate.
    fn call_sqs(&mut self) -> anyhow::Result<f64> {
        self.created += 1;
        let outcome = sqs::run(&self.contender, &format!("batches-{}", self.created), self.duration)?;
        self.note(Measure::SqsBatches, outcome.per_second);
        self.note(Measure::SqsClientTime, outcome.client_percent);
        Ok(outcome.per_second)
    }

    fn transact(&mut self) -> anyhow::Result<()> {
        let subject = self.create("each", "log", self.duration / 2)?;
        let outcome = self.run(&subject, &["commit-each"])?;
        self.note(Measure::CommitEach, outcome.get("per_second")?);
        self.delete(subject)?;

        let subject = self.create("committing", "log", self.duration)?;
        let published = self.run(&subject, &["publish-committing"])?;
        self.note(Measure::PublishCommitting, published.get("per_second")?);
        self.run(&subject, &["read-committed", &published.get("messages")?.to_string()])?;
        self.delete(subject)
    }

    fn others(&mut self, peak_rate: f64) -> anyhow::Result<()> {
        self.one_in_flight()?;
        if self.contender.system.has_partitions() {
            self.wide()?;
        }
        self.publish_small()?;
        self.together()?;
        if peak_rate >= 1.2 * PACED_RATE {
            self.paced(PACED_RATE, &[(Measure::PacedP50, "p50_ms"), (Measure::PacedP99, "p99_ms")])?;
        }
        self.paced(peak_rate / 2.0, &[(Measure::HalfRateP99, "p99_ms")])?;
        if self.contender.system.has_queues() { self.drain() } else { Ok(()) }
    }

    /// Publishes and reads until the rate stops rising. Where there is a JVM, every other workload then runs once too.
    fn warm_up(&mut self) -> anyhow::Result<()> {
        let rate = self.repeat_until_warm(Self::publish_and_read)?;
        if self.contender.system.has_java_client() { self.unmeasured(|turn| turn.others(rate)) } else { Ok(()) }
    }

    /// Repeats a workload until the rate that it returns stops rising, and returns the last.
    fn repeat_until_warm(&mut self, mut once: impl FnMut(&mut Self) -> anyhow::Result<f64>) -> anyhow::Result<f64> {
        let (system, started) = (self.contender.system, Instant::now());
        let has_jvm = system.is_on_jvms() || system.has_java_client();
        let least_time = if has_jvm { JVM_WARM_UP_RUNS * self.duration } else { Duration::ZERO };
        let (mut best_rate, mut rates) = (0.0, Vec::new());
        loop {
            let rate = self.unmeasured(&mut once)?;
            rates.push(rounded(rate));
            if rate <= WARM_UP_GAIN * best_rate && started.elapsed() >= least_time {
                eprintln!("  {system}: warm after {} s, at {} msg/s", started.elapsed().as_secs(), rates.join("; "));
                return Ok(rate);
            }
            best_rate = rate.max(best_rate);
        }
    }

    /// Runs workloads briefly, and notes nothing of them.
    fn unmeasured<T>(&mut self, workloads: impl FnOnce(&mut Self) -> T) -> T {
        let (figures, duration) = (self.figures.take(), std::mem::replace(&mut self.duration, WARM_UP_RUN));
        let outcome = workloads(self);
        (self.figures, self.duration) = (figures, duration);
        outcome
    }

    fn one_in_flight(&mut self) -> anyhow::Result<()> {
        let subject = self.create("alone", "log", self.duration / 4)?;
        let outcome = self.run(&subject, &["one-in-flight"])?;
        self.note(Measure::OneInFlightP50, outcome.get("p50_ms")?);
        self.note(Measure::OneInFlightP99, outcome.get("p99_ms")?);
        self.delete(subject)
    }

    /// Returns the rate of publishing.
    fn publish_and_read(&mut self) -> anyhow::Result<f64> {
        let subject = self.create("large", "log", self.duration)?;
        let published = self.run(&subject, &["publish"])?;
        let (rate, messages) = (published.get("per_second")?, published.get("messages")?);
        self.note(Measure::Publish, rate);
        self.note(Measure::LoadedMemory, mebibytes(published.peak_memory_bytes));
        self.note(Measure::PublishProcessorTime, published.processor_time.as_secs_f64() * 1e6 / messages);
        let read = self.run(&subject, &["read", &messages.to_string()])?;
        self.note(Measure::Read, read.get("per_second")?);
        // A cluster that tiers ends its turn here, with uploads under way.
        if self.contender.system != System::Tiering {
            self.delete(subject)?;
        }
        Ok(rate)
    }

    fn wide(&mut self) -> anyhow::Result<()> {
        let subject = self.create_with("wide", "log", self.duration, WIDE_PARTITIONS)?;
        let published = self.run(&subject, &["publish"])?;
        self.note(Measure::PublishWide, published.get("per_second")?);
        let read = self.run(&subject, &["read", &published.get("messages")?.to_string()])?;
        self.note(Measure::ReadWide, read.get("per_second")?);
        self.delete(subject)
    }

    fn publish_small(&mut self) -> anyhow::Result<()> {
        let subject = Subject { body_bytes: SMALL_BODY_BYTES, ..self.create("small", "log", self.duration)? };
        let published = self.run(&subject, &["publish"])?;
        self.note(Measure::PublishSmall, published.get("per_second")?);
        self.run(&subject, &["read", &published.get("messages")?.to_string()])?;
        self.delete(subject)
    }

    fn together(&mut self) -> anyhow::Result<()> {
        let subject = self.create("together", "log", self.duration)?;
        let outcome = self.run(&subject, &["together"])?;
        self.note(Measure::Together, outcome.get("per_second")?);
        self.delete(subject)
    }

    fn paced(&mut self, rate: f64, wanted: &[(Measure, &str)]) -> anyhow::Result<()> {
        let subject = self.create("paced", "log", self.duration / 4)?;
        let outcome = self.run(&subject, &["paced", &format!("{rate:.0}")])?;
        for (measure, figure) in wanted {
            self.note(*measure, outcome.get(figure)?);
        }
        self.delete(subject)
    }

    fn drain(&mut self) -> anyhow::Result<()> {
        let subject = self.create("drained", "queue", self.duration / 4)?;
        let messages = self.run(&subject, &["publish"])?.get("messages")?;
        let outcome = self.run(&subject, &["drain", &messages.to_string()])?;
        self.note(Measure::Drain, outcome.get("per_second")?);
        self.delete(subject)
    }

    /// The client is connected to a node that survives, so it loses no time in finding another.
    fn pause(mut self) -> anyhow::Result<()> {
        let mut subject = self.create("paused", "log", PAUSE_RUN)?;
        subject.servers.rotate_left(1);
        let (arguments, started, mut leader) =
            (self.arguments(&subject, &["pause"]), Instant::now(), subject.servers.last());
        let printed = self.generator.run(&arguments, || {
            leader.take_if(|_| started.elapsed() >= PAUSE_RUN / 2).into_iter().for_each(|it| self.contender.kill(it));
        })?;
        self.note(Measure::Pause, printed["longest_gap_ms"].as_f64().context("the gap is missing")?);
        Ok(())
    }

    fn create(&mut self, name: &str, purpose: &str, duration: Duration) -> anyhow::Result<Subject> {
        self.create_with(name, purpose, duration, 1)
    }

    /// A client that does not find the leader by itself will connect to it, which saves the others a hop.
    fn create_with(
        &mut self,
        name: &str,
        purpose: &str,
        duration: Duration,
        partitions: u32,
    ) -> anyhow::Result<Subject> {
        self.created += 1;
        let (name, servers) = (format!("{name}-{}", self.created), self.contender.servers.clone());
        let mut subject = Subject { name, partitions, servers, body_bytes: BODY_BYTES, duration };
        let created = self.run(&subject, &["create", purpose])?.printed;
        if !self.contender.system.has_java_client() {
            let leader = subject.servers.iter().position(|server| created["leader"] == *server);
            subject
                .servers
                .rotate_left(leader.with_context(|| format!("the leader is none of the servers: {created}"))?);
        }
        // No workload pays for the writes that the one before it has left in the page cache.
        run(&mut Command::new("sync")).success();
        Ok(subject)
    }

    fn delete(&mut self, subject: Subject) -> anyhow::Result<()> {
        self.run(&subject, &["delete"])?;
        wait_until("deleted messages to leave the disk", || {
            let before = self.contender.disk_bytes();
            std::thread::sleep(if self.figures.is_some() { QUIET } else { Duration::ZERO });
            (before..LEFTOVER_BYTES).contains(&self.contender.disk_bytes())
        });
        Ok(())
    }

    fn run(&mut self, subject: &Subject, workload: &[&str]) -> anyhow::Result<Outcome> {
        let (arguments, busy_before) = (self.arguments(subject, workload), busy_time()?);
        let has_memory = workload == ["publish"] && !self.contender.system.is_on_jvms();
        let (mut peak_memory_bytes, mut read_at) = (0, Instant::now());
        let printed = self.generator.run(&arguments, || {
            if has_memory && read_at.elapsed() >= MEMORY_INTERVAL {
                (peak_memory_bytes, read_at) = (peak_memory_bytes.max(self.contender.memory_bytes()), Instant::now());
            }
        });
        let printed = printed.with_context(|| format!("`{}` on {}", workload.join(" "), subject.name))?;
        Ok(Outcome { printed, peak_memory_bytes, processor_time: busy_time()? - busy_before })
    }

    fn arguments(&self, subject: &Subject, workload: &[&str]) -> Vec<String> {
        let Subject { name, partitions, servers, body_bytes, duration } = subject;
        let mut arguments = vec![
            self.contender.system.argument().to_owned(),
            format!("--name={name}"),
            format!("--partitions={partitions}"),
            format!("--servers={}", servers.join(",")),
            format!("--body-bytes={body_bytes}"),
            format!("--duration={}ms", duration.as_millis()),
        ];
        arguments.extend(self.contender.flags.iter().cloned().chain(workload.iter().map(ToString::to_string)));
        arguments
    }

    /// A JVM's memory is the heap that it has been given, and so says nothing.
    fn note(&mut self, measure: Measure, value: f64) {
        let (system, (name, unit)) = (self.contender.system, measure.name_and_unit());
        if let Some(figures) = self.figures.as_mut().filter(|_| unit != "MiB" || !system.is_on_jvms()) {
            eprintln!("  {system}: {name}: {} {unit}", rounded(value));
            figures.add(system, measure, value);
        }
    }
}
