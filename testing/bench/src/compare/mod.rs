//! `tidelog-bench compare`: the same workloads on Tidelog and on other brokers, in turns, beside the disk's own speed.
//!
//! `bench/compare` installs what this needs. Every figure comes from `tidelog-load`, which is in `testing/bench/load`,
//! or from its twin for the Java clients, but for those of the SQS API.

mod against;
mod chart;
mod contender;
mod disk;
mod elasticmq;
mod figures;
mod generator;
mod jvm;
mod kafka;
mod machine;
mod nats;
mod pulsar;
mod queues;
mod rabbitmq;
mod sqs;
mod table;
mod targets;
mod transactions;
mod turn;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use serde::Serialize;
use tidelog_harness::{Sandbox, in_repository, run, tidelog, tool};
use tidelog_proto::units::{format_duration, parse_duration};

use self::contender::{Contender, System};
use self::figures::Figures;
use self::generator::Generator;
use self::queues::Protocols;
use self::turn::Turn;
use crate::report::Report;

#[derive(Args)]
pub(crate) struct Compare {
    /// How long each run for throughput lasts; those for latency take a quarter of it
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "20s")]
    duration: Duration,
    /// How many turns each system gets; the medians are reported [default: 3, or 1 with --quick]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroUsize>,
    /// Runs of 8 s, in which the page cache hides the disk from those that do not flush
    #[arg(long, conflicts_with = "duration")]
    quick: bool,
    /// Only these systems [default: all]
    #[arg(long, value_delimiter = ',', conflicts_with = "against")]
    systems: Vec<System>,
    /// Compare with this other tidelog binary, in the place of the other brokers
    #[arg(long, value_name = "PATH")]
    against: Option<PathBuf>,
    /// Compare only transactions, with Kafka's Java client on Tidelog and on Kafka
    #[arg(long, conflicts_with_all = ["systems", "against"])]
    transactions: bool,
    /// Compare only share groups with Kafka's, and the SQS API with ElasticMQ's, or one of the two
    #[arg(long, value_name = "WHICH", num_args = 0..=1, default_missing_value = "both")]
    #[arg(conflicts_with_all = ["systems", "against", "transactions"])]
    queues: Option<Protocols>,
    /// With --queues, leave the peers out: for profiling
    #[arg(long, requires = "queues")]
    alone: bool,
    /// The folder that gets table.md, chart.svg and figures.json
    #[arg(long, value_name = "DIR", default_value = "target/comparison")]
    out: PathBuf,
}

#[derive(Serialize)]
pub(crate) struct Results {
    setting: BTreeMap<&'static str, String>,
    figures: Figures,
}

impl Compare {
    pub(crate) fn run(self, load: &Path) -> anyhow::Result<Results> {
        let (duration, rounds) = if self.quick { (Duration::from_secs(8), 1) } else { (self.duration, 3) };
        let (rounds, against) = (self.rounds.map_or(rounds, NonZeroUsize::get), self.against.as_deref());
        if let Some(binary) = against {
            ensure!(binary.is_file(), "--against: there is no binary at {}", binary.display());
        }
        std::fs::create_dir_all(&self.out).with_context(|| format!("cannot create {}", self.out.display()))?;
        let mut results = Results { setting: setting(self.queues.is_some())?, figures: Figures::default() };
        let mut order = match self.queues {
            Some(protocols) => protocols.systems(),
            None if against.is_some() => System::BUILDS.to_vec(),
            None if self.transactions => transactions::SYSTEMS.to_vec(),
            None if self.systems.is_empty() => System::value_variants().to_vec(),
            None => self.systems.clone(),
        };
        order.retain(|system| !self.alone || !system.is_on_jvms());
        for round in 1..=rounds {
            eprintln!("round {round} of {rounds}");
            disk::measure(duration, &mut results.figures)?;
            machine::measure_hop(duration / 4, &mut results.figures)?;
            for &system in &order {
                let contender = Contender::start(system, against);
                let (generator, figures) = (Generator::start(system, load), Some(&mut results.figures));
                let turn = Turn { contender, generator, duration, figures, created: 0 };
                let taken = match self.queues {
                    Some(_) => turn.take_with_queues(),
                    None if self.transactions => turn.take_with_transactions(),
                    None => turn.take(),
                };
                taken.with_context(|| format!("{system} has failed"))?;
            }
            // So that none always follows the same other one, and the disk that it has left behind.
            order.rotate_left(1);
            let rounds = if round == 1 { "one round".to_owned() } else { format!("medians of {round} rounds") };
            let method = format!("{rounds}, with runs of {} for throughput", format_duration(duration));
            results.setting.insert("Method", method);
            self.write(&results)?;
        }
        Ok(results)
    }

    fn write(&self, results: &Results) -> anyhow::Result<()> {
        std::fs::write(self.out.join("table.md"), format!("{results}\n"))?;
        if self.against.is_none() && !self.transactions && self.queues.is_none() {
            std::fs::write(self.out.join("chart.svg"), chart::draw(&results.figures))?;
        }
        Ok(std::fs::write(self.out.join("figures.json"), serde_json::to_string_pretty(results)?)?)
    }
}

/// Hardware and versions.
fn setting(is_for_queues: bool) -> anyhow::Result<BTreeMap<&'static str, String>> {
    let said = |command: &mut Command| run(command).success().text().trim().to_owned();
    let field = |file: &str, name: &str| {
        let text = std::fs::read_to_string(file)?;
        let value = text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim().to_owned()));
        anyhow::Ok(value.unwrap_or_default())
    };
    let (cores, processor) = (std::thread::available_parallelism()?, field("/proc/cpuinfo", "model name")?);
    let memory_gib = field("/proc/meminfo", "MemTotal")?.trim_end_matches(" kB").parse::<f64>()? / f64::from(1 << 20);
    let sandbox = Sandbox::new();
    let file_system =
        said(Command::new("findmnt").args(["--noheadings", "--output=FSTYPE", "--target", &sandbox.path("")]));
    let linux = said(Command::new("uname").arg("--kernel-release"));
    let other_peers = if is_for_queues {
        format!("ElasticMQ {}", pinned("testing/bench/elasticmq/pom.xml", "elasticmq")?)
    } else {
        let pulsar = pinned("testing/bench/java/pom.xml", "pulsar")?;
        let rabbitmq = said(rabbitmq::command(&sandbox, "rabbitmqctl").arg("version"));
        let nats = said(Command::new(tool("nats-server")).arg("--version")).replace(": v", " ");
        format!("Pulsar {pulsar}, RabbitMQ {rabbitmq}, {nats}")
    };
    let versions = [
        said(&mut tidelog(["--version"])),
        format!("Kafka {}", pinned("testing/kafka/pom.xml", "kafka")?),
        other_peers,
        said(jvm::java().arg("--version")).split(' ').take(2).collect::<Vec<_>>().join(" "),
        said(Command::new(tool("fio")).arg("--version")).replace('-', " "),
    ];
    Ok(BTreeMap::from([
        ("Hardware", format!("{cores} cores of {processor}, {memory_gib:.0} GiB, {file_system}, Linux {linux}")),
        ("Versions", versions.join(", ")),
    ]))
}

/// The version of `name` that a POM asks for.
fn pinned(pom: &str, name: &str) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(in_repository(pom))?;
    let version = text.split_once(&format!("<{name}.version>")).and_then(|(_, rest)| rest.split('<').next());
    Ok(version.with_context(|| format!("{pom} has no version of {name}"))?.to_owned())
}

/// A target that is missed shows in the table. Only a message that is lost fails the run, and does so at once.
impl Report for Results {}
