//! `tidelog-bench chaos`: random faults under every kind of writer, then calm, and then the checker's verdict.

mod schedule;

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use rustix::process::Signal;
use serde::Serialize;
use serde_json::json;
use tidelog_checker::{Load, Tally, WriterKind};
use tidelog_env::Env;
use tidelog_harness::{Node, Traffic};
use tidelog_proto::Timestamp;
use tidelog_proto::units::{format_duration, parse_duration};
use tokio::time::Instant;

use self::schedule::{Fault, Kind, Round, Schedule};
use crate::report::Report;
use crate::rig::{Rig, TOPIC, check_running, wait_for_every_partition};

const PARTITIONS: usize = 6;

#[derive(Args)]
pub(crate) struct Chaos {
    /// How long faults go on
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "1m")]
    duration: Duration,
    /// Chooses the faults, their order and the pauses between them [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(Serialize)]
pub(crate) struct Results {
    seed: u64,
    seconds: u64,
    faults: BTreeMap<&'static str, u32>,
    sent: u64,
    confirmed: u64,
    failed: u64,
    stored: u64,
}

impl Chaos {
    pub(crate) fn run(self, rig: &Rig) -> anyhow::Result<Results> {
        let seed = self.seed.unwrap_or_else(|| Env::real().random.next_u64());
        let command = format!("tidelog-bench chaos --duration {} --seed {seed}", format_duration(self.duration));
        eprintln!("running: {command}");
        self.run_seed(rig, seed).with_context(|| format!("`{command}` failed"))
    }

    fn run_seed(&self, rig: &Rig, seed: u64) -> anyhow::Result<Results> {
        let traffic = start_traffic(rig);
        let striker = Striker { rig, nodes: rig.cluster.nodes().collect() };
        let started = Instant::now();
        let (mut schedule, mut faults) = (Schedule::new(seed), BTreeMap::new());
        while started.elapsed() < self.duration {
            let round = schedule.next_round();
            striker.play(&round)?;
            round.faults.iter().for_each(|fault| *faults.entry(fault.kind.name()).or_default() += 1);
            traffic.history().violation().map_or(Ok(()), Err)?;
        }
        let seconds = started.elapsed().as_secs();

        rig.settle()?;
        wait_for_every_partition(traffic.history(), PARTITIONS);
        let Tally { sent, confirmed, failed, stored } = traffic.finish()?;
        rig.settle()?;
        Ok(Results { seed, seconds, faults, sent, confirmed, failed, stored })
    }
}

/// About 2,500 messages a second, and a roll of each partition every few seconds.
fn start_traffic(rig: &Rig) -> Traffic {
    use WriterKind::{AcksOne, ById, Idempotent, Plain};
    rig.cluster.create_topic(TOPIC, json!({"partitions": PARTITIONS, "segment_bytes": "256KiB"}));
    Traffic::start(Load {
        writers: vec![Idempotent, Idempotent, AcksOne, ById, Plain],
        interval: Duration::from_millis(25),
        burst: 20,
        ..Traffic::light(&rig.cluster, TOPIC)
    })
}

/// Carries a schedule out. Between rounds every node is running, though perhaps not yet ready, and nothing is cut.
struct Striker<'a> {
    rig: &'a Rig,
    nodes: Vec<&'a Node>,
}

impl Striker<'_> {
    fn play(&self, round: &Round) -> anyhow::Result<()> {
        let mut active = BTreeMap::<usize, &Fault>::new();
        for &(pause, index) in &round.steps {
            std::thread::sleep(pause);
            self.check_survivors(&active)?;
            let fault = &round.faults[index];
            if active.remove(&index).is_some() {
                self.end(fault)?;
            } else {
                self.begin(fault)?;
                active.insert(index, fault);
            }
            if !fault.dropped.is_empty() {
                let hosts: Vec<_> = self.rig.hosts().collect();
                let dropped = active.values().flat_map(|fault| &fault.dropped);
                self.rig.network.drop_packets(dropped.map(|&(from, to)| (hosts[from], hosts[to])));
            }
        }
        Ok(())
    }

    fn check_survivors(&self, active: &BTreeMap<usize, &Fault>) -> anyhow::Result<()> {
        let ends = |fault: &Fault, node| match fault.kind {
            Kind::Kill | Kind::Stop | Kind::Wipe => fault.node == node,
            kind => kind == Kind::KillAll,
        };
        let mut spared = (0..self.nodes.len()).filter(|node| !active.values().any(|fault| ends(fault, *node)));
        spared.try_for_each(|node| check_running(self.nodes[node]))
    }

    fn begin(&self, fault: &Fault) -> anyhow::Result<()> {
        let node = self.nodes[fault.node];
        match fault.kind {
            Kind::Kill => node.kill(),
            Kind::Freeze => node.freeze(),
            Kind::Stop => node.process().signal(Signal::TERM),
            Kind::FullCut | Kind::PartialCut | Kind::OneWayCut => {}
            Kind::KillAll => self.rig.cluster.kill_all(),
            Kind::Wipe => {
                // Two disks lost before repair has finished are more than three copies promise to survive.
                self.rig.settle()?;
                node.kill();
                node.wipe();
            }
        }
        self.tell("begins", fault);
        Ok(())
    }

    fn end(&self, fault: &Fault) -> anyhow::Result<()> {
        let node = self.nodes[fault.node];
        match fault.kind {
            Kind::Kill | Kind::Wipe => node.start(),
            Kind::Freeze => node.thaw(),
            Kind::Stop => {
                let status = node.process().wait().status;
                // A process that has only just started has yet to catch the signal.
                let is_clean = status.success() || status.signal() == Some(Signal::TERM.as_raw());
                ensure!(is_clean, "{node} did not stop cleanly on SIGTERM ({status})");
                node.start();
            }
            Kind::FullCut | Kind::PartialCut | Kind::OneWayCut => {}
            Kind::KillAll => self.nodes.iter().for_each(|node| node.start()),
        }
        self.tell("ends", fault);
        Ok(())
    }

    /// With the time of day, as the nodes' logs have it.
    fn tell(&self, what: &str, fault: &Fault) {
        let target = if fault.kind == Kind::KillAll { String::new() } else { format!(": {}", self.nodes[fault.node]) };
        eprintln!("{} {} {what}{target}", Timestamp::from(Env::real().clock.now()), fault.kind.name());
    }
}

impl Report for Results {}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<20}{:>10}", "FAULT", "TIMES")?;
        self.faults.iter().try_for_each(|(fault, times)| writeln!(f, "{fault:<20}{times:>10}"))?;
        writeln!(f, "\n{:<20}{:>10}", "MESSAGES", "COUNT")?;
        let counts =
            [("sent", self.sent), ("confirmed", self.confirmed), ("failed", self.failed), ("stored", self.stored)];
        counts.iter().try_for_each(|(what, count)| writeln!(f, "{what:<20}{count:>10}"))?;
        let Self { seed, seconds, .. } = self;
        write!(f, "\nSeed {seed}, {seconds} s of faults: nothing lost, repeated or reordered, and the cluster healed.")
    }
}
