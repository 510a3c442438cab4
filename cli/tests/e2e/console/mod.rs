//! The console, in Chromium.

use std::io::Write;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Node, Process, in_repository, run, run_with_input, tool, wait_until};
use crate::security::{ADMIN, Secured};
use crate::steps::{cli, offload};

/// Runs one of the scripts in this folder against the broker at `address`.
pub(crate) fn browse(scenario: &str, address: &str) {
    run(&mut script(scenario, address)).success();
}

/// With SCREENSHOTS in the environment, pictures of the pages go into that folder.
fn script(scenario: &str, address: &str) -> Command {
    let mut python = Command::new(tool("python"));
    python.arg("-B").arg(in_repository(&format!("cli/tests/e2e/console/{scenario}.py"))).args([address, ADMIN]);
    python.args(std::env::var_os("SCREENSHOTS"));
    python
}

#[test]
fn the_pages_of_a_secured_cluster_stay_true_while_its_brokers_die() {
    let cluster = crate::security::tls::secured(3, 3);

    run(&mut cli(&cluster, "topic create orders --partitions 6")).success();
    run(&mut cli(&cluster, "subscription create orders mail --visibility-timeout 1h")).success();
    run_with_input(&mut cli(&cluster, "produce orders --partition 0"), b"first\n").success();
    let mut worker = Process::start(
        cli(&cluster, "work orders mail -- sh -c").arg("echo started; while kill -0 $PPID; do sleep 0.2; done"),
    );
    worker.wait_for_stdout("started");
    // Otherwise it would come back through another broker.
    worker.signal(Signal::STOP);
    let described = run(&mut cli(&cluster, "subscription describe orders mail --json")).success();
    let described: serde_json::Value = serde_json::from_str(described.text()).unwrap();
    let [own, doomed] = [false, true].map(|has_it| {
        cluster.brokers.iter().find(|it| (described["workers"][0]["broker"] == it.address) == has_it).unwrap()
    });

    let mut browser =
        Process::start(script("dying", &own.address).env("TIDELOG_TLS_CA", cluster.sandbox.path("certs/ca.crt")));
    let mut input = browser.stdin();
    browser.wait_for_stdout("kill another broker");
    doomed.kill();
    writeln!(input, "killed").unwrap();
    browser.wait_for_stdout("kill this broker");
    own.kill();
    browser.wait().success();
}

#[test]
fn a_browser_publishes_browses_html_as_text_and_redrives_a_dead_letter() {
    let secured = Secured::start();
    browse("browser", secured.address());
    let page = secured.send("", "GET /", "");
    assert!(page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
}

#[test]
fn what_is_typed_and_clicked_is_taken_as_it_was_meant() {
    browse("gestures", Secured::start().address());
}

#[test]
fn a_subscriptions_page_counts_every_message_and_does_no_more_than_it_has_shown() {
    browse("subscriptions", Secured::start().address());
}

#[test]
fn no_page_says_what_has_stopped_being_true() {
    browse("candour", Secured::start().address());
}

#[test]
fn every_setting_is_given_and_changed_and_tokens_are_managed() {
    browse("settings", Secured::start().address());
}

#[test]
fn a_groups_seek_does_what_its_preview_has_said() {
    browse("groups", Secured::start().address());
}

#[test]
fn an_open_transaction_is_shown_and_aborted_and_its_gaps_mislead_no_page() {
    browse("transactions", Secured::start().address());
}

#[test]
fn what_is_deleted_is_restored_or_erased_from_the_list_of_topics() {
    browse("deleted", Secured::start().address());
}

/// Makes the topic `orders` with 1,200 messages, of which the group `billing` has read all but ten.
fn take_orders(cluster: &Cluster) {
    cluster.create_topic("orders", "{}");
    let orders: Vec<_> = (0..1200).map(|number| json!({"body": format!("order {number}")})).collect();
    cluster.broker().post("/v1/topics/orders/messages", json!(orders)).json(201);
    cluster.broker().put("/v1/topics/orders/partitions/0/offsets/billing", json!({"committed": 1190})).json(204);
}

#[test]
fn messages_are_counted_and_found_across_the_jump_of_a_recovery() {
    let cluster = Cluster::plan(1, 3, 1);
    let store = format!("file://{}", cluster.sandbox.path("store"));
    std::fs::create_dir(cluster.sandbox.path("store")).unwrap();
    let cluster = cluster.with_store(&store).started();
    take_orders(&cluster);
    offload(&cluster, "orders");
    let recover = |flags: &[&str]| run(cluster.cli(&["cluster", "recover", "--store", &store]).args(flags));
    cluster.create_topic("latecomer", "{}");
    wait_until("a snapshot with the offset", || recover(&["--dry-run"]).text().contains("latecomer"));
    cluster.kill_all();
    cluster.metadata.iter().chain(&cluster.bookies).for_each(Node::wipe);
    recover(&[]).success();
    cluster.start_all();
    cluster.wait_healthy();
    browse("recovered", &cluster.broker().address);
}

#[test]
fn an_outage_is_shown_and_what_it_hides_is_not_shown_as_zero() {
    let cluster = Cluster::start(1, 3, 1);
    take_orders(&cluster);
    cluster.bookies[1..].iter().for_each(Node::kill);
    cluster.brokers[0].kill();
    cluster.brokers[0].restart();
    browse("outage", &cluster.broker().address);
}
