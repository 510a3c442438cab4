//! A seeded simulation of a whole Tidelog cluster.
//!
//! The real broker, bookie, metadata and client code runs on one thread, through the same start-up functions as in
//! production, on a simulated network, disk and clock. All that happens follows from the seed, so a failure replays.
//! The C library's clock and randomness are replaced too, once for the process, so each run is a process of its own.

mod bucket;
mod campaign;
mod cluster;
mod dice;
mod door;
mod faults;
mod group;
mod idle;
mod kafka;
mod keyed;
mod links;
mod managed;
mod model;
mod node;
mod numbered;
mod observer;
mod probe;
mod queue;
mod reminders;
mod restores;
mod scenarios;
mod seams;
mod sqs;
mod storm;
mod trace;
mod transactions;
mod upkeep;
mod way_back;
mod world;

use std::ops::Range;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs one seed, and prints a digest of all that happened.
    Run {
        /// A name from `list`, or `model`.
        scenario: String,
        /// The seed.
        seed: u64,
        /// Also prints the events that pass this filter, such as `info` or `tidelog_broker=debug,tidelog_sim=info`.
        #[arg(long, value_name = "FILTER")]
        trace: Option<String>,
    },
    /// Runs many seeds, and prints the command that replays each failure.
    Campaign {
        /// A name from `list`, `model`, or `scripts` for every scenario but the storm.
        scenario: String,
        /// The seeds, such as `0..5000`.
        #[arg(value_parser = parse_seeds)]
        seeds: Range<u64>,
        /// How many run at a time. Defaults to the number of cores.
        #[arg(long)]
        jobs: Option<usize>,
    },
    /// Lists the scenarios.
    List,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, String> {
    let bounds = || text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    bounds().filter(|seeds| !seeds.is_empty()).ok_or_else(|| "expected a range such as 0..100".to_owned())
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run { scenario, seed, trace } => run(&scenario, seed, trace.as_deref()),
        Command::Campaign { scenario, seeds, jobs } => campaign::run(&scenario, seeds, jobs),
        Command::List => {
            scenarios::ALL.iter().for_each(|scenario| println!("{}", scenario.name));
            Ok(())
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(name: &str, seed: u64, filter: Option<&str>) -> anyhow::Result<()> {
    anyhow::ensure!(
        cfg!(tokio_unstable),
        "a seed replays only in a build with `--cfg tokio_unstable`; unset RUSTFLAGS"
    );
    let scenario = (name != model::NAME).then(|| scenarios::named(name)).transpose().map_err(anyhow::Error::msg)?;
    let replay = campaign::replay_command(name, seed);
    let (report_panic, hint) = (std::panic::take_hook(), replay.clone());
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        eprintln!("replay with: {hint}");
        std::process::exit(1);
    }));

    world::seed_process(seed);
    let digest = trace::install(filter)?;
    let outcome = scenario.map_or_else(|| model::simulate(seed), |scenario| world::simulate(scenario, seed));
    let elapsed = outcome.map_err(|error| anyhow::anyhow!("{error}\nreplay with: {replay}"))?;
    println!("{name} {seed}: passed in {:.1} simulated seconds; {digest}", elapsed.as_secs_f64());
    Ok(())
}
