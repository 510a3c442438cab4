//! Which rows are published, as what, and in which order.

use serde_json::json;

use super::{Shop, insert, insert_numbers, numbers};
use crate::harness::{Cluster, Sql, wait_until};

in_both_modes!(
    a_late_commit_is_published_and_a_rollback_is_not,
    every_type_of_body_arrives_whole_under_its_rows_id,
    a_backlog_gets_past_a_subscription_that_rejects_what_it_has_no_room_for,
    huge_transactions_and_rows_take_bounded_memory,
);

fn a_late_commit_is_published_and_a_rollback_is_not(mode: &'static str) {
    let shop = Shop::open(mode);
    shop.sql.run(&insert("a1 a2"));
    let _relay = shop.relay();
    let (late, undone) = (shop.postgres.connect(), shop.postgres.connect());
    late.run(&format!("BEGIN; {} SAVEPOINT s; {} ROLLBACK TO s", insert("late"), insert("never")));
    undone.run(&format!("BEGIN; {}", insert("undone")));
    shop.sql.run(&insert("a3"));
    assert_eq!(shop.published(), "a1 a2 a3");
    undone.run("ROLLBACK");
    late.run("COMMIT");
    assert_eq!(shop.published(), "a1 a2 a3 late");
}

fn a_backlog_gets_past_a_subscription_that_rejects_what_it_has_no_room_for(mode: &'static str) {
    let shop = Shop::open(mode);
    let (broker, route) = (shop.cluster.broker(), "/v1/topics/orders/subscriptions/billing");
    broker.put(route, json!({"max_length": 100, "overflow": "reject"})).json(201);
    shop.sql.run(&format!("{} INSERT INTO tidelog_outbox (topic) VALUES ('audit')", insert_numbers(350)));
    let _relay = shop.start(&[], "cannot publish");
    assert_eq!(shop.messages("audit").len(), 1, "a row for another topic goes on");
    assert!(broker.get(route).json(200)["backlog"].as_u64().unwrap() >= 100);

    let mut worked = 0;
    wait_until("all rows to be worked on", || {
        let received = broker.post(&format!("{route}/receive"), json!({"max": 100, "wait": "100ms"})).json(200);
        let receipts: Vec<_> = received["messages"].as_array().unwrap().iter().map(|it| &it["receipt"]).collect();
        if !receipts.is_empty() {
            broker.post(&format!("{route}/ack"), json!({"receipts": receipts})).json(204);
        }
        worked += receipts.len();
        worked == 350
    });
    assert_eq!(shop.published(), numbers(350));
}

fn every_type_of_body_arrives_whole_under_its_rows_id(mode: &'static str) {
    let shop = Shop::without_outbox(mode, Cluster::dev());
    // Too large for a page even when it is compressed, so it is TOASTed.
    let toasted = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 9000) n)";
    for (kind, body, (field, expected)) in [
        ("text", toasted, ("body", shop.sql.value(&format!("SELECT {toasted}")))),
        ("json", r#"'{"b":1,  "a":"é"}'"#, ("body", r#"{"b":1,  "a":"é"}"#.into())),
        ("jsonb", r#"'{"b":1,  "a":"é"}'"#, ("body", r#"{"a": "é", "b": 1}"#.into())),
        ("bytea", r"'\x00ff'", ("body_base64", "AP8=".into())),
    ] {
        shop.run(&["init", "--table", kind, "--body-type", kind]).success();
        let _relay = shop.start(&["--table", kind], "relaying");
        let ids = shop.sql.run(&format!(
            r#"INSERT INTO "{kind}" (topic, key, body, headers)
               VALUES ('orders', 'k', {body}, '{{"by": "ann", "tidelog-priority": 7}}'), ('orders', 'k', NULL, NULL)
               RETURNING tidelog_stamp || ':' || id"#
        ));
        shop.sql.wait_until(&format!(r#"NOT EXISTS (SELECT FROM "{kind}")"#));

        let messages = shop.messages("orders");
        let [.., message, tombstone] = &messages[..] else { panic!("{messages:?}") };
        assert_eq!((&message[field], &message["id"]), (&json!(expected), &json!(ids[0])));
        assert_eq!(
            [&message["key"], &message["headers"]["by"], &message["priority"]],
            [&json!("k"), &json!("ann"), &json!(7)]
        );
        assert_eq!((tombstone.get("body"), &tombstone["id"]), (Some(&json!(null)), &json!(ids[1])));
    }
}

fn huge_transactions_and_rows_take_bounded_memory(mode: &'static str) {
    let shop = Shop::open(mode);
    shop.cluster.create_topic("scans", "{}");
    let relay = shop.relay();
    let idle_bytes = relay.reset_peak_memory();
    let scans = |count, bytes| {
        format!(
            "INSERT INTO tidelog_outbox (topic, body)
             SELECT 'scans', repeat(repeat('x', 1000), {bytes} / 1000) FROM generate_series(1, {count});"
        )
    };
    shop.sql.run(&[scans(25, 6_000_000), scans(1, 150_000_000), insert_numbers(10_000)].concat());
    assert_eq!(shop.published(), numbers(10_000));
    assert_eq!(shop.cluster.broker().get("/v1/topics/scans").json(200)["partitions"][0]["end"], 25);
    assert_eq!(shop.sql.value("SELECT length(body), reason LIKE '%the limit is 8%' FROM tidelog_aside"), "150000000|t");
    let grown_bytes = relay.peak_memory_bytes() - idle_bytes;
    assert!(grown_bytes < 120_000_000, "the relay grew by {grown_bytes} bytes");
}

#[test]
fn a_row_is_durable_before_it_is_published() {
    let mut shop = Shop::open("poll");
    shop.sql.run("ALTER SYSTEM SET synchronous_commit = off");
    shop.sql.run("ALTER SYSTEM SET wal_writer_delay = '10s'");
    shop.sql.run("SELECT pg_reload_conf()");
    let _relay = shop.relay();
    // The relay cannot clear, so no commit after the publish flushes the row's.
    shop.sql.run("CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(600); END'");
    shop.sql
        .run("CREATE TRIGGER hang BEFORE DELETE ON tidelog_outbox EXECUTE FUNCTION hang(); CREATE TABLE paid (n int)");
    shop.sql.run("CHECKPOINT");
    shop.sql.run(&format!("INSERT INTO paid VALUES (1); {}", insert("a1")));
    shop.sql.wait_until("EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')");
    shop.crash_postgres();
    assert_eq!((shop.messages("orders").len(), shop.sql.value("SELECT count(*) FROM paid").as_str()), (1, "1"));
}

#[test]
fn a_table_that_is_made_anew_or_copied_does_not_repeat_message_ids() {
    let mut shop = Shop::open("poll");
    for (body, remake) in [("a1", "DROP TABLE tidelog_outbox"), ("a2", "TRUNCATE tidelog_outbox RESTART IDENTITY")] {
        shop.run(&["init"]).success();
        shop.sql.run(&insert(body));
        let relay = shop.relay();
        shop.wait_drained();
        drop(relay);
        shop.sql.run(remake);
    }
    let elsewhere = |database: &str| format!("postgres://postgres@{}/{database}", shop.postgres.address);
    let (template, copy) = (elsewhere("template1"), elsewhere("copy"));
    shop.sql = Sql::connect(&template);
    shop.sql.run("CREATE DATABASE copy TEMPLATE postgres");
    shop.sql = Sql::connect(&copy);
    shop.sql.run(&insert("a3"));
    let _relay = shop.start(&["--postgres", &copy], "relaying");
    assert_eq!(shop.published(), "a1 a2 a3");
    assert!(shop.messages("orders").iter().all(|message| message["id"].as_str().unwrap().ends_with(":1")));
}
