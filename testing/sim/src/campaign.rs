//! Runs many seeds, each in a process of its own.

use std::collections::BTreeSet;
use std::ops::Range;
use std::process::Command;

use anyhow::{anyhow, ensure};
use parking_lot::Mutex;

use crate::model;
use crate::scenarios::{self, STORM};

const PROGRESS_EVERY: usize = 250;

pub(crate) fn replay_command(scenario: &str, seed: u64) -> String {
    format!("cargo run --release -p tidelog-sim -- run {scenario} {seed} --trace info")
}

pub(crate) fn run(scenario: &str, seeds: Range<u64>, jobs: Option<usize>) -> anyhow::Result<()> {
    let names = match scenario {
        "scripts" => scenarios::ALL.iter().map(|scenario| scenario.name).filter(|name| *name != STORM).collect(),
        model::NAME => vec![model::NAME],
        name => vec![scenarios::named(name).map_err(|error| anyhow!(error))?.name],
    };
    let program = std::env::current_exe()?;
    let runs = Mutex::new(seeds.flat_map(|seed| names.iter().map(move |name| (*name, seed))));
    let (counts, drawn) = (Mutex::new((0, 0)), Mutex::new(BTreeSet::new()));

    let work = || {
        for (name, seed) in std::iter::from_fn(|| runs.lock().next()) {
            let mut run = Command::new(&program);
            // Errors are ordinary here, and a backtrace for each costs more than the rest of the run.
            let failure = match run.args(["run", name, &seed.to_string()]).env("RUST_LIB_BACKTRACE", "0").output() {
                Ok(output) if output.status.success() => {
                    let printed = String::from_utf8_lossy(&output.stdout);
                    let names = printed
                        .lines()
                        .filter_map(|line| line.strip_prefix(model::DRAWN))
                        .flat_map(str::split_whitespace);
                    drawn.lock().extend(names.map(str::to_owned));
                    None
                }
                Ok(output) => Some(format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stderr))),
                Err(error) => Some(error.to_string()),
            };
            let (passed, failed) = &mut *counts.lock();
            *if failure.is_some() { &mut *failed } else { &mut *passed } += 1;
            if let Some(failure) = failure {
                eprintln!("{name} {seed} failed, with {failure}");
            } else if usize::is_multiple_of(*passed, PROGRESS_EVERY) {
                eprintln!("{passed} passed so far");
            }
        }
    };
    let jobs = jobs.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    std::thread::scope(|scope| (0..jobs.max(1)).for_each(|_| drop(scope.spawn(work))));

    let (passed, failed) = counts.into_inner();
    println!("simulation: {passed} passed, {failed} failed");
    if scenario == model::NAME {
        model::Api::read().undrawn(&drawn.into_inner()).iter().for_each(|name| println!("never drawn: {name}"));
    }
    ensure!(failed == 0, "the simulation has found a fault");
    Ok(())
}
