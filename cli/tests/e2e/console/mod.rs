//! The console, in Chromium.

use std::process::Command;

use serde_json::json;

use crate::harness::{Cluster, Node, in_repository, run, tool};
use crate::security::{ADMIN, Secured};

/// Runs one of the scripts in this folder against the broker at `address`.
fn browse(scenario: &str, address: &str) {
    let script = in_repository(&format!("cli/tests/e2e/console/{scenario}.py"));
    run(Command::new(tool("python")).arg("-B").arg(script).args([address, ADMIN])).success();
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

/// Makes the topic `orders` with 1,200 messages, of which the group `billing` has read all but ten.
fn take_orders(cluster: &Cluster) {
    cluster.create_topic("orders", "{}");
    let orders: Vec<_> = (0..1200).map(|number| json!({"body": format!("order {number}")})).collect();
    cluster.broker().post("/v1/topics/orders/messages", json!(orders)).json(201);
    cluster.broker().put("/v1/topics/orders/partitions/0/offsets/billing", json!({"committed": 1190})).json(204);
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
