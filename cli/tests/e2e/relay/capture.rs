//! What is special to change data capture.

use super::{Shop, insert};

#[test]
fn rows_go_in_order_of_commit_also_after_a_restart() {
    let shop = Shop::open("cdc");
    drop(shop.relay());
    let late = shop.postgres.connect();
    late.run(&format!("BEGIN; {}", insert("a2")));
    shop.sql.run(&insert("a1"));
    late.run("COMMIT");
    let mut relay = shop.relay();
    assert_eq!(shop.published(), "a1 a2");

    shop.sql.run(&format!("{} DELETE FROM tidelog_outbox", insert("withdrawn")));
    relay.wait_for_stderr("rows were deleted before their turn, and are not published: 1");
}

#[test]
fn a_commit_that_is_in_the_log_and_not_yet_visible_is_waited_for() {
    let shop = Shop::open("cdc");
    // Only the writer below waits for this standby, which never comes.
    shop.sql.run("ALTER ROLE postgres SET synchronous_commit = local; SET synchronous_commit = local");
    shop.sql.run("ALTER SYSTEM SET synchronous_standby_names = 'absent'");
    shop.sql.run("SELECT pg_reload_conf()");
    let relay = shop.relay();
    let writer = shop.postgres.connect();
    std::thread::scope(|scope| {
        scope.spawn(|| writer.run(&format!("SET synchronous_commit = on; {}", insert("a1"))));
        let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        shop.sql.wait_until(&format!("EXISTS (SELECT {waiting})"));
        shop.sql.run(&insert("a2"));
        let logged = shop.sql.value("SELECT pg_current_wal_flush_lsn()");
        shop.sql.wait_until(&format!("(SELECT sent_lsn >= '{logged}' FROM pg_stat_replication)"));
        assert!(shop.messages("orders").is_empty());
        shop.sql.run(&format!("SELECT pg_cancel_backend(pid) {waiting}"));
    });
    assert_eq!(shop.published(), "a1 a2");
    assert!(!relay.stderr().contains("WARN"), "{}", relay.stderr());
}

#[test]
fn no_row_is_lost_with_the_slot() {
    let shop = Shop::open("cdc");
    let each_slot = |call| format!("SELECT {call} FROM pg_replication_slots");
    let drop_publication = "DO $$ BEGIN EXECUTE 'DROP PUBLICATION ' || (SELECT pubname FROM pg_publication); END $$";
    let mut relay = shop.relay();
    for (body, mishap) in [
        ("a1", each_slot("pg_drop_replication_slot(slot_name)")),
        ("a2", each_slot("pg_replication_slot_advance(slot_name, pg_current_wal_lsn())")),
        ("a3", drop_publication.to_owned()),
    ] {
        drop(relay);
        shop.sql.wait_until("NOT EXISTS (SELECT FROM pg_replication_slots WHERE active)");
        shop.sql.run(&insert(body));
        shop.sql.run(&mishap);
        shop.run(&["init"]).success();
        relay = shop.relay();
        shop.wait_drained();
        shop.sql.wait_until("(SELECT captured_by IS NOT NULL FROM tidelog_outboxes)");
    }
    shop.sql.run(&insert("a4"));
    assert_eq!(shop.published(), "a1 a2 a3 a4");

    drop(relay);
    shop.start(&["--mode", "poll"], "pg_drop_replication_slot");
}
