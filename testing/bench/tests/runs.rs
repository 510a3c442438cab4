//! Short runs of `tidelog-bench`. They need root, and the `tidelog` binary that `cargo test --workspace` builds.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking, and so do its helpers")]

use std::process::Command;
use std::sync::{PoisonError, RwLock};

use rustix::process::Signal;
use serde_json::{Value, json};
use tidelog_harness::{Process, Sandbox, run, wait_until};

/// A rolling restart has the cores to itself: its clients give a call 3 seconds, which a starved cluster overruns.
static CORES: RwLock<()> = RwLock::new(());

fn bench(sandbox: &Sandbox, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidelog-bench"));
    command.args(arguments).args(["--dir", &sandbox.path("")]);
    command
}

#[track_caller]
fn assert_empty(sandbox: &Sandbox) {
    assert_eq!(std::fs::read_dir(sandbox.path("")).unwrap().count(), 0);
}

#[test]
fn twenty_seconds_of_chaos_lose_and_repeat_nothing() {
    let _cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
    let sandbox = Sandbox::new();
    let output = run(&mut bench(&sandbox, &["chaos", "--duration", "20s", "--seed", "1", "--json"])).success();
    let results: Value = serde_json::from_str(output.text()).unwrap();
    assert!(results["confirmed"].as_u64() > Some(0) && !results["faults"].as_object().unwrap().is_empty());
    assert_empty(&sandbox);
}

#[test]
fn a_rolling_restart_gives_clients_no_error() {
    let _cores = CORES.write().unwrap_or_else(PoisonError::into_inner);
    let output = run(&mut bench(&Sandbox::new(), &["rolling-restart", "--json"])).success();
    let results: Value = serde_json::from_str(output.text()).unwrap();
    assert_eq!((results["restarts"].as_array().unwrap().len(), results["failed"].as_u64()), (9, Some(0)));
}

#[test]
fn a_slow_secured_cluster_elects_and_restarts_at_new_addresses() {
    let _cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
    let arguments = ["zones", "--round-trip", "100ms", "--flush", "150ms", "--stale", "2s", "--json"];
    let output = run(&mut bench(&Sandbox::new(), &arguments)).success();
    let results: Value = serde_json::from_str(output.text()).unwrap();
    assert_eq!((results["restarts"].as_array().unwrap().len(), results["failed"].as_u64()), (9, Some(0)));
}

#[test]
fn readers_that_name_their_zones_add_nothing_to_the_bytes_between_them() {
    let _cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
    let output = run(&mut bench(&Sandbox::new(), &["zone-traffic", "--messages", "3000", "--json"])).success();
    let cases: Vec<Value> = serde_json::from_str(output.text()).unwrap();
    assert_eq!(cases.len(), 4);
    for case in cases {
        let [crossed, exported] = ["crossed", "exported"].map(|name| case[name].as_f64().unwrap());
        assert_eq!(crossed <= 4.2, case["name_their_zones"] == true, "{case}");
        assert!((2.0..crossed).contains(&exported), "{case}");
    }
}

/// Runs one kind at a fiftieth of its size, checks that it has so many figures at each of `sizes`, and returns those.
fn growth(kind: &str, sizes: &[u64], count: usize) -> Value {
    let _cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
    let arguments = ["growth", kind, "--shrink", "50", "--duration", "200ms", "--json"];
    let results: Value = serde_json::from_str(run(&mut bench(&Sandbox::new(), &arguments)).success().text()).unwrap();
    let measured = results[0][1].as_array().unwrap();
    assert_eq!(Vec::from_iter(measured.iter().map(|size| size[0].as_u64().unwrap())), sizes);
    for figures in measured.iter().map(|size| size[1].as_array().unwrap()) {
        // JSON has `null` for what was divided by zero.
        assert_eq!(figures.iter().filter(|figure| figure[1].is_number()).count(), count, "{results}");
    }
    results[0][1].clone()
}

#[test]
fn growth_has_every_figure_at_each_size_and_counts_each_delivery() {
    growth("partitions", &[1, 20, 200], 4);
    growth("connections", &[2, 20], 5);
    growth("megabytes", &[20, 200], 2);
    growth("brokers", &[1, 2], 5);
    let subscriptions = growth("subscriptions", &[1, 2], 4);
    let deliveries = [0, 1].map(|size| &subscriptions[size][1][0]);
    assert_eq!(deliveries, [&json!(["messages", 400.0]), &json!(["messages", 800.0])]);
}

#[test]
fn growth_has_every_figure_of_what_lies_unused() {
    growth("topics", &[20, 200], 3);
    growth("receives", &[1, 20, 200], 1);
    growth("polls", &[20, 200], 2);
    growth("queues", &[20, 200], 1);
    growth("idle", &[200, 2_000], 4);
}

#[test]
fn growth_has_every_figure_of_what_is_kept_and_held() {
    growth("weeks", &[20, 200], 8);
    growth("commits", &[1, 1, 2], 6);
    growth("readers", &[1, 4], 6);
    for (kind, sizes) in [("ids", [400, 4_000]), ("delayed", [2, 20])] {
        let measured = growth(kind, &sizes, 1);
        assert!((300.0..2_000.0).contains(&measured[1][1][0][1].as_f64().unwrap()), "{measured}");
    }
}

#[test]
fn an_interrupted_run_leaves_nothing_behind() {
    let _cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
    let sandbox = Sandbox::new();
    let mut chaos = Process::start(&mut bench(&sandbox, &["chaos", "--duration", "1h"]));
    wait_until("the cluster to start", || chaos.stderr().contains("running") || !chaos.is_running());
    chaos.signal(Signal::INT);
    chaos.wait().failure(1, &["interrupted"]);
    assert_empty(&sandbox);
    assert_eq!(sandbox.processes(), 0);
}

#[test]
fn what_passes_through_small_bookies_is_read_back_whole() {
    let _cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
    let arguments = ["tiering", "--size", "100MB", "--max-disk", "64MB", "--rate", "100", "--duration", "1s", "--json"];
    let results: Value = serde_json::from_str(run(&mut bench(&Sandbox::new(), &arguments)).success().text()).unwrap();
    assert_eq!((results["same_checksum"].as_bool(), results["replays"].as_array().unwrap().len()), (Some(true), 2));
}

#[test]
fn subscriptions_are_drained_and_an_urgent_message_passes_a_backlog() {
    let _cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
    let arguments = ["queues", "--drained", "3000", "--backlog", "1000", "--trials", "1", "--json"];
    let results: Value = serde_json::from_str(run(&mut bench(&Sandbox::new(), &arguments)).success().text()).unwrap();
    let [one, ten] = ["with_one", "with_ten"].map(|name| results[name]["stored_bytes"].as_u64().unwrap());
    assert!(one > 3 * 3000 * 1024 && ten < one * 11 / 10, "{results}");
}

#[test]
fn kcat_and_the_native_client_each_read_back_the_file_that_they_are_compared_on() {
    let _cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
    let output =
        run(&mut bench(&Sandbox::new(), &["kafka", "--messages", "1000", "--rounds", "1", "--json"])).success();
    let results: Value = serde_json::from_str(output.text()).unwrap();
    assert_eq!(results["read_back"], json!([1000, 1000]));
    for work in ["produce", "consume"].map(|work| &results[work]) {
        let [native, librdkafka] = ["native", "librdkafka"].map(|it| work[it]["messages_per_second"].as_f64().unwrap());
        assert!((work["ratio"].as_f64().unwrap() * native / librdkafka - 1.0).abs() < 1e-9, "{work}");
    }
}

#[test]
fn each_committed_order_gets_one_invoice_while_everything_is_killed() {
    let _cores = CORES.read().unwrap_or_else(PoisonError::into_inner);
    let arguments = ["outbox-chaos", "--orders", "2000", "--rate", "250", "--seed", "1", "--json"];
    let results: Value = serde_json::from_str(run(&mut bench(&Sandbox::new(), &arguments)).success().text()).unwrap();
    for (run, mode) in [0, 1].map(|index| &results["runs"][index]).into_iter().zip(["poll", "cdc"]) {
        assert!(run["mode"] == mode && run["invoices"] == 1800 && run["kills"].as_object().unwrap().len() > 1, "{run}");
    }
}
