//! `tidelog-bench`: the faults, speed and endurance of clusters of real processes.

mod chaos;
mod committers;
mod compare;
mod endurance;
mod failover;
mod groups;
mod growth;
mod isolate;
mod kafka;
mod noise;
mod outbox;
mod queues;
mod report;
mod rig;
mod rolling_restart;
mod soak;
mod tiering;
mod zone_traffic;
mod zones;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};

use crate::report::publish;
use crate::rig::Rig;

/// Puts a Tidelog cluster of three metadata nodes, three bookies and three brokers through faults and load.
///
/// It runs in network namespaces of its own, so it needs Linux, root, iproute2 and nftables. It exits with 1
/// if the cluster breaks a promise, and then keeps the nodes' logs.
#[derive(Parser)]
#[command(name = "tidelog-bench", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The tidelog binary [default: the one beside this program]
    #[arg(long, global = true, value_name = "PATH")]
    tidelog: Option<PathBuf>,
    /// Where the nodes' temporary folder goes; it should be on a real disk
    #[arg(long, global = true, value_name = "DIR", default_value = ".")]
    dir: PathBuf,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[arg(long = isolate::INSIDE, hide = true)]
    inside: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Kill, freeze, stop, wipe and cut off nodes at random, and check that nothing is lost or repeated
    Chaos(chaos::Chaos),
    /// Run the same workloads on Tidelog, Kafka, Pulsar, RabbitMQ and NATS; `bench/compare` installs what this needs
    Compare(compare::Compare),
    /// Measure the longest gap between confirmations when one node fails
    Failover(failover::Failover),
    /// Measure how quickly a group settles after a join or a leave, and how many commits a second are confirmed
    Groups(groups::Groups),
    /// Measure loads, and what lies unused beside them, at one size and at ten times that
    Growth(growth::Growth),
    /// Keep up a steady load, and check that memory, open files and disk stay flat
    Endurance(endurance::Endurance),
    /// Measure what ten subscriptions store beside one, and memory and take-over with a backlog ten times as long
    Queues(queues::Queues),
    /// Publish at full speed, and check that no node is taken for dead
    Soak(soak::Soak),
    /// Restart every node in turn under load, and check that no client gets an error
    RollingRestart(rolling_restart::RollingRestart),
    /// Restart each node of a secured cluster at a new address, with delays between zones and slow flushes; needs strace
    Zones(zones::Zones),
    /// Count the bytes between three zones, with a producer and a reader in each; needs scripts/install-tools
    ZoneTraffic(zone_traffic::ZoneTraffic),
    /// Tier far more than the bookies hold into MinIO, and measure a cold replay of it
    Tiering(tiering::Tiering),
    /// Measure the outbox relay's rate beside that of PostgreSQL's inserts, and the time from a commit to a consumer
    Outbox(outbox::OutboxSpeed),
    /// Kill the relay, billing, a broker and PostgreSQL at random, and check that each order gets one invoice
    OutboxChaos(outbox::OutboxChaos),
    /// Compare librdkafka's throughput with the native client's; needs kcat
    Kafka(kafka::Kafka),
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    let binary = cli.tidelog.map_or_else(|| std::env::current_exe().map(|own| own.with_file_name("tidelog")), Ok)?;
    let missing = format!("there is no tidelog binary at {}; build it, or name it with --tidelog", binary.display());
    let binary = binary.canonicalize().ok().filter(|binary| binary.is_file()).context(missing)?;
    let Some(folder) = cli.inside else { return isolate::run_again_inside(&cli.dir) };
    let [example, load] = ["orders", "tidelog-load"].map(|name| binary.with_file_name(name));
    isolate::settle_in(&folder, binary.clone())?;

    match cli.command {
        Command::Chaos(chaos) => publish(&chaos.run(&Rig::start())?, cli.json),
        Command::Compare(compare) => publish(&compare.run(&load)?, cli.json),
        Command::Failover(failover) => publish(&failover.run(&Rig::start())?, cli.json),
        Command::Groups(groups) => publish(&groups.run(&Rig::start())?, cli.json),
        Command::Growth(growth) => publish(&growth.run()?, cli.json),
        Command::Endurance(endurance) => publish(&endurance.run()?, cli.json),
        Command::Queues(queues) => publish(&queues.run()?, cli.json),
        Command::Soak(soak) => publish(&soak.run(&Rig::start())?, cli.json),
        Command::RollingRestart(restart) => publish(&restart.run(&binary)?, cli.json),
        Command::ZoneTraffic(traffic) => publish(&traffic.run(&binary)?, cli.json),
        Command::Zones(zones) => publish(&zones.run(&binary)?, cli.json),
        Command::Tiering(tiering) => publish(&tiering.run()?, cli.json),
        Command::Outbox(outbox) => publish(&outbox.run()?, cli.json),
        Command::OutboxChaos(chaos) => publish(&chaos.run(&example)?, cli.json),
        Command::Kafka(kafka) => publish(&kafka.run()?, cli.json),
    }?;
    Ok(ExitCode::SUCCESS)
}
