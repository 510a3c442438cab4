//! Runs the simulation's binary on a fixed set of seeds.

use std::process::Command;

fn simulate(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_tidelog-sim")).args(arguments).output().expect("it is built");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn every_scripted_fault_is_survived() {
    let scripts = simulate(&["list"]).lines().count() - 1;
    assert_eq!(simulate(&["campaign", "scripts", "0..1"]), format!("simulation: {scripts} passed, 0 failed\n"));
}

#[test]
fn random_storms_break_no_promise() {
    assert_eq!(simulate(&["campaign", "storm", "0..32"]), "simulation: 32 passed, 0 failed\n");
}

#[test]
fn one_seed_gives_one_trace_whether_it_is_printed_or_not_and_another_seed_another() {
    let trace = |arguments: &[&str]| {
        let summary = simulate(&[&["run", "storm"], arguments].concat());
        summary.split_once("; ").expect("it ends with a digest").1.to_owned()
    };
    let first = trace(&["1"]);
    assert_eq!(trace(&["1", "--trace", "info"]), first);
    assert_ne!(trace(&["2"]), first);
}
