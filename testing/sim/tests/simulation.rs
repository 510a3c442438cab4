//! Runs the simulation's binary on a fixed set of seeds. `scripts/test` knows these tests by their prefix.

use std::process::Command;

fn simulate(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_tidelog-sim")).args(arguments).output().expect("it is built");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn simulation_of_every_scripted_fault_passes() {
    let scripts = simulate(&["list"]).lines().count() - 1;
    assert_eq!(simulate(&["campaign", "scripts", "0..1"]), format!("simulation: {scripts} passed, 0 failed\n"));
}

#[test]
fn simulation_of_random_storms_breaks_no_promise() {
    assert_eq!(simulate(&["campaign", "storm", "0..16"]), "simulation: 16 passed, 0 failed\n");
}

/// A campaign also prints a line for each operation, setting and route that none of its sequences has drawn.
#[test]
fn simulation_of_every_operation_agrees_with_the_model() {
    assert_eq!(simulate(&["campaign", "model", "0..32"]), "simulation: 32 passed, 0 failed\n");
}

#[test]
fn simulation_of_one_seed_gives_one_trace_printed_or_not_and_of_another_seed_another() {
    let trace = |arguments: &[&str]| {
        let summary = simulate(&[&["run", "storm"], arguments].concat());
        summary.split_once("; ").expect("it ends with a digest").1.to_owned()
    };
    let first = trace(&["1"]);
    assert_eq!(trace(&["1", "--trace", "info"]), first);
    assert_ne!(trace(&["2"]), first);
}
