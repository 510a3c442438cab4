//! Steps that tests of several subjects take.

use std::ops::Range;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Cluster, Output, Reply, run, tool, wait_for};

/// A client command, whose arguments have spaces between them.
pub(crate) fn cli(cluster: &Cluster, arguments: &str) -> Command {
    cluster.cli(&arguments.split(' ').collect::<Vec<_>>())
}

/// Each number on a line.
pub(crate) fn number_lines(numbers: Range<u32>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

/// Repeats a request for as long as its answer is "try again", as it may be during a take-over.
#[track_caller]
pub(crate) fn retried(request: impl Fn() -> Reply) -> Reply {
    wait_for("an answer other than 503", || Some(request()).filter(|reply| reply.status != 503))
}

/// Partition 0, as REST describes it.
#[track_caller]
pub(crate) fn first_partition(cluster: &Cluster, topic: &str) -> Value {
    cluster.broker().get(&format!("/v1/topics/{topic}")).json(200)["partitions"][0].take()
}

#[track_caller]
pub(crate) fn offload(cluster: &Cluster, topic: &str) {
    run(&mut cluster.cli(&["topic", "offload", topic])).success();
}

#[track_caller]
pub(crate) fn grpcurl(arguments: &[&str]) -> Output {
    run(Command::new(tool("grpcurl")).arg("-plaintext").args(arguments)).success()
}
