//! Row ids go back, and are used again.

use std::process::Command;

use super::{Shop, insert};
use crate::harness::{run, tool};

in_both_modes!(
    new_rows_do_not_pass_for_repeats_when_their_ids_start_again,
    after_a_restored_dump_old_rows_are_repeats_and_new_ones_are_not,
    after_a_restored_disk_old_rows_are_repeats_and_new_ones_are_not,
    a_new_row_is_not_cleared_in_place_of_a_confirmed_one_with_its_id,
);

fn new_rows_do_not_pass_for_repeats_when_their_ids_start_again(mode: &'static str) {
    let shop = Shop::open(mode);
    let _relay = shop.relay();
    for going_back in [
        "",
        "TRUNCATE tidelog_outbox RESTART IDENTITY;",
        "ALTER TABLE tidelog_outbox ALTER id RESTART;",
        "SELECT setval('tidelog_outbox_id_seq', 1, false);",
    ] {
        shop.sql.run(&format!("{going_back} {}", insert("a1 a2")));
        shop.wait_drained();
    }
    assert_eq!(shop.published(), ["a1 a2"; 4].join(" "));
}

fn after_a_restored_dump_old_rows_are_repeats_and_new_ones_are_not(mode: &'static str) {
    let shop = Shop::open(mode);
    let (url, dump) = (shop.postgres.url(), shop.postgres.sandbox.path("dump"));
    shop.sql.run(&insert("a1"));
    run(Command::new(tool("pg_dump")).args(["--format=custom", "--file", &dump, &url])).success();
    let _relay = shop.relay();
    shop.sql.run(&insert("a2"));
    assert_eq!(shop.published(), "a1 a2");

    run(Command::new(tool("pg_restore")).args(["--clean", "--single-transaction", "--dbname", &url, &dump])).success();
    shop.sql.run(&insert("a3"));
    assert_eq!(shop.published(), "a1 a2 a3");
    let slots = shop.sql.value("SELECT count(*) FROM pg_replication_slots");
    assert_eq!(slots, if mode == "cdc" { "1" } else { "0" }, "the slot of the old table would keep the log for ever");
}

/// Nothing in the database tells this from a crash, and the new row is even equal to the one that had its id.
fn after_a_restored_disk_old_rows_are_repeats_and_new_ones_are_not(mode: &'static str) {
    let mut shop = Shop::open(mode);
    let (data, snapshot) = (shop.postgres.sandbox.path("data"), shop.postgres.sandbox.path("snapshot"));
    drop(shop.relay());
    shop.sql.run(&insert("a1"));
    shop.while_postgres_is_down(|| drop(run(Command::new("cp").args(["-a", &data, &snapshot])).success()));
    let _relay = shop.relay();
    shop.sql.run(&insert("a2"));
    assert_eq!(shop.published(), "a1 a2");

    shop.while_postgres_is_down(|| {
        std::fs::remove_dir_all(&data).unwrap();
        std::fs::rename(&snapshot, &data).unwrap();
    });
    shop.sql.run(&insert("a2"));
    assert_eq!(shop.published(), "a1 a2 a2");
}

fn a_new_row_is_not_cleared_in_place_of_a_confirmed_one_with_its_id(mode: &'static str) {
    let shop = Shop::open(mode);
    drop(shop.relay());
    shop.sql.run(&insert("a1"));
    let truncater = shop.postgres.connect();
    truncater.run("BEGIN; LOCK tidelog_outbox IN SHARE MODE");
    let _relay = shop.relay();
    shop.sql.wait_until("EXISTS (SELECT FROM pg_locks WHERE NOT granted AND relation = 'tidelog_outbox'::regclass)");
    truncater.run(&format!("TRUNCATE tidelog_outbox RESTART IDENTITY; {} COMMIT", insert("a2")));
    assert_eq!(shop.published(), "a1 a2");
}
