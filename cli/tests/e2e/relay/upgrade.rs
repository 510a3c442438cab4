//! The tables that each release has made.

use super::{Shop, insert};

in_both_modes!(
    the_tables_of_version_1_are_upgraded_by_their_owners_relay,
    the_tables_of_version_1_keep_working_until_their_owner_upgrades_them,
    the_tables_of_version_2_keep_working,
);

const OUTBOX: &str = "00000000-0000-4000-8000-00000000002a";

/// A shop on a server that allows two-phase commit, with the fixtures of a version.
fn shop_of(version: u32, mode: &'static str) -> Shop {
    let shop = Shop::with_two_phase_commit(mode);
    for part in ["tables", mode] {
        let fixture = crate::harness::in_repository(&format!("relay/fixtures/{part}-v{version}.sql"));
        shop.sql.run(&std::fs::read_to_string(fixture).unwrap());
    }
    shop
}

/// Publishes what the fixtures hold, and returns the ids of their rows.
fn publish_fixtures(shop: &Shop) -> Vec<String> {
    shop.sql.run(&insert("a4"));
    assert_eq!(shop.published(), "b3", "the key `a` waits behind its refused row");
    shop.run(&["retry", "--all"]).success();
    shop.sql.wait_until("NOT EXISTS (SELECT FROM tidelog_aside)");
    assert_eq!(shop.published(), "b3 a1 a2 a4");
    let messages = shop.messages("orders");
    assert_eq!(messages[1]["headers"]["by"], "ann");
    messages[..3].iter().map(|message| message["id"].as_str().unwrap().to_owned()).collect()
}

/// Does all that version 1 stood in the way of.
fn assert_is_upgraded(shop: &Shop) {
    let before = shop.published();
    shop.sql.run("ALTER TABLE tidelog_outbox ALTER id TYPE integer; TRUNCATE tidelog_outbox RESTART IDENTITY");
    shop.sql.run(&format!("BEGIN; {} PREPARE TRANSACTION 'order'", insert("c1")));
    shop.sql.run("COMMIT PREPARED 'order'");
    assert_eq!(shop.published(), format!("{before} c1"));
}

fn the_tables_of_version_1_are_upgraded_by_their_owners_relay(mode: &'static str) {
    let shop = shop_of(1, mode);
    let _relay = shop.relay();
    assert_eq!(publish_fixtures(&shop), [3, 1, 2].map(|row| format!("{OUTBOX}:{row}")));
    assert_is_upgraded(&shop);
}

fn the_tables_of_version_1_keep_working_until_their_owner_upgrades_them(mode: &'static str) {
    let shop = shop_of(1, mode);
    shop.sql.run(
        "CREATE USER relay REPLICATION;
         GRANT SELECT, DELETE ON tidelog_outbox TO relay;
         GRANT SELECT, INSERT, UPDATE ON tidelog_outboxes TO relay;
         GRANT SELECT, INSERT, UPDATE, DELETE ON tidelog_aside TO relay",
    );
    let as_relay = ["--postgres", &shop.url.replace("postgres@", "relay@")];
    let mut relay = shop.start(&as_relay, "run `tidelog relay init` as its owner");
    assert_eq!(publish_fixtures(&shop), [3, 1, 2].map(|row| format!("{OUTBOX}:{row}")));

    shop.run(&["init"]).success();
    assert_is_upgraded(&shop);
    assert!(relay.is_running());
}

#[test]
fn rows_that_wait_in_the_slot_of_version_1_keep_their_order_of_commit() {
    let shop = shop_of(1, "cdc");
    shop.sql.run("DELETE FROM tidelog_outbox");
    // As a relay of version 1 leaves it.
    shop.sql.run(
        "SELECT pg_create_logical_replication_slot(
             format('tidelog_%s_%s', oid, 'tidelog_outbox'::regclass::oid), 'pgoutput')
         FROM pg_database WHERE datname = current_database()",
    );
    shop.sql.run("UPDATE tidelog_outboxes SET captured_by = (SELECT oid FROM pg_publication_rel)");
    let late = shop.postgres.connect();
    late.run(&format!("BEGIN; {}", insert("b2")));
    shop.sql.run(&insert("b1"));
    late.run("COMMIT");
    let _relay = shop.start(&[], "added the column");
    shop.sql.run(&insert("b3"));
    assert_eq!(shop.published(), "b1 b2 b3");
}

#[test]
fn a_relay_adds_no_column_to_a_table_that_others_replicate() {
    let shop = shop_of(1, "poll");
    shop.sql.run("CREATE PUBLICATION warehouse FOR ALL TABLES");
    let _relay = shop.start(&[], r#"the subscribers of publication "warehouse""#);
    assert_eq!(shop.published(), "b3");
    assert_eq!(shop.sql.value("SELECT count(*) FROM pg_attribute WHERE attname = 'tidelog_stamp'"), "0");
}

fn the_tables_of_version_2_keep_working(mode: &'static str) {
    let shop = shop_of(2, mode);
    let _relay = shop.relay();
    let expected = ["b3:3", "2a:1", "a2:2"].map(|end| format!("00000000-0000-4000-8000-0000000000{end}"));
    assert_eq!(publish_fixtures(&shop), expected);
}
