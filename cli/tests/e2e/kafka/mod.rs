//! The Kafka front door, driven by stock clients and by hand-made requests.

mod access;
mod bad_input;
mod drivers;
mod groups;
mod judge;
mod kcat;
mod moving_in;
mod protocol;
mod real;
mod settings;
mod share;
mod stock_libraries;
mod wire;

use std::process::Command;

use serde_json::Value;

use crate::harness::{Cluster, in_repository, run, run_with_input, tool};

/// kcat with its default settings, except that it verifies checksums.
pub(crate) fn kcat(cluster: &Cluster, arguments: &str) -> Command {
    let mut command = Command::new(tool("kcat"));
    // It would read settings from the home folder.
    command.env_remove("KCAT_CONFIG").env("HOME", cluster.sandbox.path(""));
    command.args(["-b", &cluster.bootstrap(), "-X", "check.crcs=true"]).args(arguments.split(' '));
    command
}

#[track_caller]
fn produce(cluster: &Cluster, arguments: &str, lines: &str) {
    run_with_input(&mut kcat(cluster, &format!("-P {arguments}")), lines.as_bytes()).success();
}

/// What kcat prints up to the end of every partition, with nothing to complain of.
#[track_caller]
fn consume(cluster: &Cluster, arguments: &str) -> String {
    let output = run(&mut kcat(cluster, &format!("-C -e -q -X fetch.wait.max.ms=20 {arguments}"))).success();
    assert_eq!(output.stderr, "");
    output.text().to_owned()
}

/// One function of a script in `python/`.
fn python(cluster: &Cluster, script: &str, function: &str) -> Command {
    let mut command = Command::new(tool("python"));
    command.args(["-B", "-u"]).arg(in_repository(&format!("cli/tests/e2e/kafka/python/{script}.py"))).arg(function);
    command.envs([("KAFKA", cluster.bootstrap()), ("REST", cluster.broker().address.clone())]);
    command
}

/// A partition's messages, as REST shows them.
#[track_caller]
fn messages(cluster: &Cluster, topic: &str, partition: u32) -> Vec<Value> {
    let path = format!("/v1/topics/{topic}/partitions/{partition}/messages?max=100000&max_bytes=32MiB");
    serde_json::from_value(cluster.broker().get(&path).json(200)["messages"].take()).unwrap()
}
