//! Runs the tutorials as they are written.
//!
//! A `python` block is saved under the name in its first line. In a `console` block each `$` line is run, and must print
//! what follows it, where `…` stands for anything within a line. An `sh` block is set-up, which the test does its own way.

use std::path::Path;
use std::process::Command;

use crate::harness::{Cluster, in_repository, run, tool};
use crate::python_client::install;

fn fits(line: &str, pattern: &str) -> bool {
    match pattern.split_once('…') {
        None => line == pattern,
        Some((start, rest)) => line
            .strip_prefix(start)
            .is_some_and(|line| (0..=line.len()).any(|at| line.get(at..).is_some_and(|line| fits(line, rest)))),
    }
}

fn follow(tutorial: &str) {
    let cluster = Cluster::dev();
    let (folder, package) = (cluster.sandbox.path("tutorial"), install(&cluster.sandbox));
    std::fs::create_dir(&folder).unwrap();
    let programs =
        [tool("python"), env!("CARGO_BIN_EXE_tidelog").into()].map(|it| it.parent().unwrap().display().to_string());
    let path = format!("{}:{}", programs.join(":"), std::env::var("PATH").unwrap());
    let text = std::fs::read_to_string(in_repository(tutorial)).unwrap();
    let text =
        text.replace("localhost:7650", &cluster.broker().address).replace("localhost:9092", &cluster.bootstrap());
    let mut commands = 0;
    for (language, block) in text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()) {
        if language == "python" {
            let name = block.lines().next().and_then(|line| line.strip_prefix("# ")).expect("it names its file");
            std::fs::write(Path::new(&folder).join(name), block).unwrap();
        }
        for step in format!("\n{block}").split("\n$ ").skip(1).filter(|_| language == "console") {
            let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
            let mut shell = Command::new("bash");
            shell.args(["-o", "pipefail", "-c", command]).current_dir(&folder).envs(package.clone());
            shell.envs([("PATH", &*path), ("TIDELOG_SERVER", &cluster.broker().address), ("no_proxy", "*")]);
            shell.envs(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| (name, "any")));
            shell.envs([("AWS_DEFAULT_REGION", "us-east-1"), ("AWS_EC2_METADATA_DISABLED", "true")]);
            let output = run(&mut shell).success();
            let (printed, expected) = (Vec::from_iter(output.text().lines()), Vec::from_iter(expected.lines()));
            let is_as_written = printed.len() == expected.len()
                && printed.iter().zip(&expected).all(|(line, pattern)| fits(line, pattern));
            assert!(is_as_written, "$ {command}\n{}", output.text());
            commands += 1;
        }
    }
    assert!(commands >= 3, "{commands} commands were found");
}

#[test]
fn the_readme() {
    follow("README.md");
}

#[test]
fn the_first_ten_minutes() {
    follow("docs/tutorials/first-ten-minutes.md");
}

#[test]
fn a_first_worker() {
    follow("docs/tutorials/first-worker.md");
}

#[test]
fn an_exactly_once_pipeline() {
    follow("docs/tutorials/exactly-once.md");
}
