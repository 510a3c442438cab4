//! The relay, the broker and PostgreSQL fail.

use rustix::process::Signal;

use super::{Shop, insert, insert_numbers, numbers};
use crate::harness::{Sql, request, wait_until};

in_both_modes!(
    a_crash_between_publishing_and_clearing_stores_nothing_twice,
    either_side_may_be_down,
    a_standby_takes_over_from_a_frozen_relay,
);

/// Until it is dropped, the relay can read and publish rows, and not clear them.
fn keep_rows(shop: &Shop) -> Sql {
    let keeper = shop.postgres.connect();
    keeper.run("BEGIN; SELECT FROM tidelog_outbox FOR SHARE");
    keeper
}

fn a_crash_between_publishing_and_clearing_stores_nothing_twice(mode: &'static str) {
    let shop = Shop::open(mode);
    let mut relay = shop.relay();
    relay.signal(Signal::TERM);
    relay.wait().success();
    shop.sql.run(&insert_numbers(1500));
    let keeper = keep_rows(&shop);
    let relay = shop.relay();
    let clearing = "FROM pg_stat_activity WHERE wait_event_type = 'Lock'";
    shop.sql.wait_until(&format!("EXISTS (SELECT {clearing})"));
    drop(relay);
    shop.sql.run(&format!("SELECT pg_terminate_backend(pid, 60000) {clearing}"));
    drop(keeper);
    assert!(!shop.messages("orders").is_empty());
    assert_eq!(shop.sql.value("SELECT count(*) FROM tidelog_outbox"), "1500");

    let _relay = shop.relay();
    assert_eq!(shop.published(), numbers(1500));
}

fn either_side_may_be_down(mode: &'static str) {
    let mut shop = Shop::open(mode);
    let mut relay = shop.relay();
    shop.sql.run(&insert("a1"));
    shop.wait_drained();

    shop.cluster.brokers[0].kill();
    shop.sql.run(&insert("a2 a3"));
    let committed = shop.sql.value("SELECT pg_current_wal_insert_lsn()");
    relay.wait_for_stderr("cannot publish");
    assert_eq!(shop.sql.value("SELECT count(*) FROM tidelog_outbox"), "2");
    let slots_past = |position| format!("SELECT FROM pg_replication_slots WHERE confirmed_flush_lsn >= '{position}'");
    assert!(shop.sql.run(&slots_past(&committed)).is_empty(), "the slot has moved before a confirmation");

    shop.postgres.kill();
    shop.cluster.start_all();
    shop.postgres.restart();
    shop.sql = shop.postgres.connect();
    shop.sql.run(&insert("a4"));
    assert_eq!(shop.published(), "a1 a2 a3 a4");
    wait_until("the slot to move on", || mode == "poll" || !shop.sql.run(&slots_past(&committed)).is_empty());
    assert!(relay.is_running());
}

fn a_standby_takes_over_from_a_frozen_relay(mode: &'static str) {
    let shop = Shop::open(mode);
    let mut first = shop.relay();
    let mut second = shop.start(&[], "standing by");
    // The first is frozen with rows in its hands.
    shop.cluster.brokers[0].kill();
    shop.sql.run(&insert("a1 a2"));
    first.wait_for_stderr("cannot publish");
    first.signal(Signal::STOP);
    shop.cluster.start_all();
    shop.sql.run(&insert("a3"));
    assert_eq!(shop.published(), "a1 a2 a3");
    second.wait_for_stderr("gone silent");

    first.signal(Signal::CONT);
    first.wait_for_stderr("standing by");
    drop(second);
    shop.sql.run(&insert("a4"));
    assert_eq!(shop.published(), "a1 a2 a3 a4");
}

#[test]
fn confirmed_rows_are_not_sent_again_after_an_outage_of_postgres() {
    let mut shop = Shop::open("poll");
    shop.sql.run(&insert("a1 a2"));
    let (_keeper, metrics) = (keep_rows(&shop), shop.cluster.sandbox.address());
    let _relay = shop.start(&["--metrics-listen", &metrics], "relaying");
    shop.sql.wait_until("EXISTS (SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock')");
    shop.crash_postgres();
    assert_eq!(shop.published(), "a1 a2");
    let metrics = request(&metrics, "GET", "/metrics", b"").unwrap().text;
    assert!(metrics.contains("tidelog_relay_published_rows_total 2\n"), "{metrics}");
}
