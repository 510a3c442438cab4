//! One system's turn in a round: every workload once, each on a topic, queue or stream of its own.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::Value;
use tidelog_harness::{Process, run, wait_until};

use super::contender::{Contender, System};
use super::figures::{Figures, Measure};
use crate::report::{mebibytes, rounded};

pub(super) const BODY_BYTES: u32 = 1024;
pub(super) const SMALL_BODY_BYTES: u32 = 100;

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
    pub(super) load: &'a Path,
    pub(super) duration: Duration,
    pub(super) figures: &'a mut Figures,
}

/// A topic, queue or stream.
struct Subject {
    name: &'static str,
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
        if system == System::Tiering {
            return self.publish_and_read().map(drop);
        }
        let peak_rate = self.publish_and_read()?;
        // Not first: by now every system has warmed up, and has files to use again, as one in service has.
        self.one_in_flight()?;
        self.publish_small()?;
        self.together()?;
        self.half_rate(peak_rate)?;
        if system != System::Streams {
            self.drain()?;
        }
        self.pause()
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
        self.note(Measure::Read, self.run(&subject, &["read", &messages.to_string()])?.get("per_second")?);
        // A cluster that tiers ends its turn here, with uploads under way.
        if self.contender.system != System::Tiering {
            self.delete(subject)?;
        }
        Ok(rate)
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
        self.note(Measure::Together, self.run(&subject, &["together"])?.get("per_second")?);
        self.delete(subject)
    }

    fn half_rate(&mut self, peak_rate: f64) -> anyhow::Result<()> {
        let subject = self.create("paced", "log", self.duration / 4)?;
        let outcome = self.run(&subject, &["paced", &format!("{:.0}", peak_rate / 2.0)])?;
        self.note(Measure::HalfRateP99, outcome.get("p99_ms")?);
        self.delete(subject)
    }

    fn drain(&mut self) -> anyhow::Result<()> {
        let subject = self.create("drained", "queue", self.duration / 4)?;
        let messages = self.run(&subject, &["publish"])?.get("messages")?;
        self.note(Measure::Drain, self.run(&subject, &["drain", &messages.to_string()])?.get("per_second")?);
        self.delete(subject)
    }

    /// The client is connected to a node that survives, so it loses no time in finding another.
    fn pause(mut self) -> anyhow::Result<()> {
        let mut subject = self.create("paused", "log", PAUSE_RUN)?;
        subject.servers.rotate_left(1);
        let publishing = self.start(&subject, &["pause"]);
        std::thread::sleep(PAUSE_RUN / 2);
        self.contender.kill(subject.servers.last().expect("a cluster has servers"));
        self.note(Measure::Pause, finish(publishing)?["longest_gap_ms"].as_f64().context("the gap is missing")?);
        Ok(())
    }

    /// Clients will connect to its leader, which saves the others a hop.
    fn create(&self, name: &'static str, purpose: &str, duration: Duration) -> anyhow::Result<Subject> {
        let mut subject = Subject { name, servers: self.contender.servers.clone(), body_bytes: BODY_BYTES, duration };
        let created = finish(self.start(&subject, &["create", purpose]))?;
        let leader = subject.servers.iter().position(|server| created["leader"] == *server);
        subject.servers.rotate_left(leader.with_context(|| format!("the leader is none of the servers: {created}"))?);
        // No workload pays for the writes that the one before it has left in the page cache.
        run(&mut Command::new("sync")).success();
        Ok(subject)
    }

    fn delete(&self, subject: Subject) -> anyhow::Result<()> {
        finish(self.start(&subject, &["delete"]))?;
        wait_until("deleted messages to leave the disk", || {
            let before = self.contender.disk_bytes();
            std::thread::sleep(QUIET);
            (before..LEFTOVER_BYTES).contains(&self.contender.disk_bytes())
        });
        Ok(())
    }

    fn run(&self, subject: &Subject, workload: &[&str]) -> anyhow::Result<Outcome> {
        let (busy_before, mut process) = (busy_time()?, self.start(subject, workload));
        let mut peak_memory_bytes = 0;
        while process.is_running() {
            std::thread::sleep(MEMORY_INTERVAL);
            if workload == ["publish"] {
                peak_memory_bytes = peak_memory_bytes.max(self.contender.memory_bytes());
            }
        }
        let printed = finish(process).with_context(|| format!("`{}` on {}", workload.join(" "), subject.name))?;
        Ok(Outcome { printed, peak_memory_bytes, processor_time: busy_time()? - busy_before })
    }

    fn start(&self, subject: &Subject, workload: &[&str]) -> Process {
        let mut command = Command::new(self.load);
        command.args([
            self.contender.system.argument(),
            "--name",
            subject.name,
            "--servers",
            &subject.servers.join(","),
        ]);
        command.arg(format!("--body-bytes={}", subject.body_bytes));
        Process::start(command.arg(format!("--duration={}ms", subject.duration.as_millis())).args(workload))
    }

    fn note(&mut self, measure: Measure, value: f64) {
        let (system, (name, unit)) = (self.contender.system, measure.name_and_unit());
        eprintln!("  {system}: {name}: {} {unit}", rounded(value));
        self.figures.add(system, measure, value);
    }
}

fn finish(mut load: Process) -> anyhow::Result<Value> {
    let output = load.wait();
    ensure!(output.status.success(), "{}", output.stderr.trim());
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// How long the machine's cores have worked, for programs and for the kernel.
fn busy_time() -> anyhow::Result<Duration> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(1).take(7).map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    let &[user, nice, system, _idle, _waiting, interrupts, soft_interrupts] = &ticks[..] else {
        anyhow::bail!("/proc/stat is too short")
    };
    Ok(Duration::from_millis(10 * (user + nice + system + interrupts + soft_interrupts)))
}
