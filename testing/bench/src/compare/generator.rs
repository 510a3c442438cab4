//! Runs workloads: with `tidelog-load`, or with its twin for the Java clients in `testing/bench/java`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::Value;
use tidelog_harness::Process;

use super::contender::System;
use super::jvm::{self, KAFKA_JARS, PULSAR_JARS};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) enum Generator {
    /// A process for each run.
    Rust(PathBuf),
    /// One for all runs, which stays warm.
    Java { process: Process, runs: ChildStdin },
}

impl Generator {
    pub(super) fn start(system: System, tidelog_load: &Path) -> Self {
        if !system.has_java_client() {
            return Self::Rust(tidelog_load.to_owned());
        }
        let jars = if system == System::Pulsar { PULSAR_JARS } else { KAFKA_JARS };
        let mut process = Process::start(&mut jvm::command(&[".tools/kafka/load", jars], "Load"));
        Self::Java { runs: process.stdin(), process }
    }

    /// The figures of one run. `meanwhile` is called about ten times a second.
    pub(super) fn run(&mut self, arguments: &[String], mut meanwhile: impl FnMut()) -> anyhow::Result<Value> {
        let mut wait = || {
            std::thread::sleep(POLL_INTERVAL);
            meanwhile();
        };
        match self {
            Self::Rust(binary) => {
                let mut process = Process::start(Command::new(binary).args(arguments));
                while process.is_running() {
                    wait();
                }
                let output = process.wait();
                ensure!(output.status.success(), "{}", output.stderr.trim());
                Ok(serde_json::from_slice(&output.stdout)?)
            }
            Self::Java { process, runs } => {
                let printed_before = process.stdout().len();
                writeln!(runs, "{}", arguments.join(" "))?;
                loop {
                    let printed = process.stdout().split_off(printed_before);
                    // A library may log to standard output.
                    if let Some(line) = printed.lines().find(|line| line.starts_with('{') && line.ends_with('}')) {
                        return serde_json::from_str(line).context("the Java client's answer is no JSON");
                    }
                    ensure!(process.is_running(), "{}", process.stderr().trim());
                    wait();
                }
            }
        }
    }
}
