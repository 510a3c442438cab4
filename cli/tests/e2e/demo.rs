//! `tidelog demo`.

use rustix::process::Signal;

use crate::harness::{Process, Sandbox, tidelog};

fn start(sandbox: &Sandbox) -> Process {
    Process::start(tidelog(["demo"]).env("TMPDIR", sandbox.path("")))
}

#[track_caller]
fn assert_nothing_is_left(sandbox: &Sandbox) {
    assert_eq!((std::fs::read_dir(sandbox.path("")).unwrap().count(), sandbox.processes()), (0, 0));
}

#[test]
fn the_demo_kills_a_broker_and_a_bookie_and_loses_nothing() {
    let sandbox = Sandbox::new();
    let output = start(&sandbox).wait().success();
    let count = |words| output.text().matches(words).count();
    assert_eq!([count("kill -9"), count("Longest pause"), count("Nothing was lost")], [2, 3, 1], "{}", output.text());
    assert_nothing_is_left(&sandbox);
}

#[test]
fn an_interrupted_demo_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    let mut demo = start(&sandbox);
    demo.wait_for_stdout("All is well");
    assert!(sandbox.processes() > 0);
    demo.signal(Signal::INT);
    demo.wait().failure(1, &["interrupted"]);
    assert_nothing_is_left(&sandbox);
}
