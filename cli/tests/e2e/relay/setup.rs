//! `relay init`, tables that exist already, and what the relay says about a setup that cannot work.

use super::{Shop, insert};
use crate::harness::{Cluster, Postgres, Sandbox, run, tidelog};

in_both_modes!(
    any_names_can_be_mapped_and_the_printed_sql_works,
    a_transaction_with_rows_can_be_prepared,
    every_column_can_change_its_type_while_the_relay_runs,
);

fn a_transaction_with_rows_can_be_prepared(mode: &'static str) {
    let shop = Shop::with_two_phase_commit(mode);
    shop.run(&["init"]).success();
    let _relay = shop.relay();
    for body in ["paid", "undone"] {
        shop.sql.run(&format!("BEGIN; {} PREPARE TRANSACTION '{body}'", insert(body)));
    }
    shop.sql.run(&insert("a1"));
    assert_eq!(shop.published(), "a1");
    shop.sql.run("ROLLBACK PREPARED 'undone'");
    shop.sql.run("COMMIT PREPARED 'paid'");
    assert_eq!(shop.published(), "a1 paid");
}

fn every_column_can_change_its_type_while_the_relay_runs(mode: &'static str) {
    let shop = Shop::without_outbox(mode, Cluster::dev());
    shop.sql.run("CREATE TABLE tidelog_outbox (id serial PRIMARY KEY, topic text, key text, body text, headers json)");
    shop.run(&["init"]).success();
    let _relay = shop.relay();
    let changes = [
        "id TYPE bigint",
        "topic TYPE varchar(249)",
        "key TYPE bytea USING key::bytea",
        "body TYPE bytea USING body::bytea",
        "headers TYPE jsonb",
        "body TYPE text",
    ];
    for (number, change) in changes.iter().enumerate() {
        shop.sql.run(&format!("ALTER TABLE tidelog_outbox ALTER {change}; {}", insert(&format!("a{number}"))));
        shop.wait_drained();
    }
    assert_eq!(shop.published(), "a0 a1 a2 a3 a4 a5");
}

fn any_names_can_be_mapped_and_the_printed_sql_works(mode: &'static str) {
    let shop = Shop::without_outbox(mode, Cluster::dev());
    let table = r#""My.Shop"."out""box'; $$ \ %s --""#;
    shop.sql.run(&format!(
        r#"CREATE SCHEMA "My.Shop";
           CREATE TABLE {table} (size text, "n'"" $$" serial UNIQUE, "select" varchar(20), walk uuid, id bytea)
           PARTITION BY RANGE ("n'"" $$");
           CREATE TABLE part PARTITION OF {table} DEFAULT"#
    ));
    let flags = [
        ["--schema", "My.Shop"],
        ["--table", r#"out"box'; $$ \ %s --"#],
        ["--id-column", r#"n'" $$"#],
        ["--topic-column", "select"],
        ["--key-column", "walk"],
        ["--body-column", "id"],
    ];
    let with = |arguments: &[&str]| shop.run(&[arguments, flags.as_flattened()].concat());
    with(&[]).failure(1, &["tidelog_outboxes is missing", "tidelog relay init"]);
    shop.sql.run(with(&["init", "--print"]).success().text());
    with(&["init"]).success();

    let _relay = shop.start(flags.as_flattened(), "relaying");
    let key = "00000000-0000-0000-0000-000000000007";
    shop.sql.run(&format!(
        r#"INSERT INTO {table} ("select", walk, id) VALUES ('orders', '{key}', 'paid'), (NULL, NULL, 'x')"#
    ));
    shop.sql.wait_until(&format!("NOT EXISTS (SELECT FROM {table})"));
    let messages = shop.messages("orders");
    assert!(messages.len() == 1 && messages[0]["key"] == key && messages[0]["body"] == "paid", "{messages:?}");
    with(&["discard", "2"]).success();
}

#[test]
fn a_wrong_url_is_named_and_its_password_is_not() {
    let nobody = format!("postgres://ann:hunter2@{}/shop", Sandbox::new().address());
    for (url, status, words) in [
        ("mysql://ann:hunter2@127.0.0.1/shop", 2, "postgres://USER:PASSWORD@HOST:PORT/DATABASE"),
        ("postgres://ann:a/hunter2@127.0.0.1/shop", 2, "%2F"),
        ("postgres://ann:hunter2@127.0.0.1:99999", 2, "port"),
        ("postgres://ann:hunter2@127.0.0.1?sslmode=yes", 2, "verify-full"),
        (&nobody, 1, "check that it runs"),
    ] {
        let refused = run(&mut tidelog(["relay", "--wait", "100ms", "--postgres", url])).failure(status, &[words]);
        assert!(!refused.stderr.contains("hunter2"), "{}", refused.stderr);
    }
    let help = run(tidelog(["relay", "--help"]).env("TIDELOG_POSTGRES", &nobody)).success();
    assert!(!help.text().contains("hunter2"));
}

#[test]
fn a_setup_that_cannot_work_is_refused_with_what_to_do() {
    let postgres = Postgres::plan();
    postgres.restart();
    let (sql, url) = (postgres.connect(), postgres.url());
    let relay = |arguments: &[&str]| run(tidelog([&["relay"], arguments].concat()).env("TIDELOG_POSTGRES", &url));
    relay(&[]).failure(1, &[r#"no table "tidelog_outbox""#, "tidelog relay init"]);
    relay(&["init", "--mode", "cdc"]).failure(1, &["wal_level = logical", "has replica", "--mode poll"]);
    relay(&["init", "--table", "nowhere.outbox"]).failure(1, &["nowhere", "--schema"]);
    relay(&["init"]).success();
    sql.run(
        "CREATE USER ann; CREATE VIEW seen AS SELECT * FROM tidelog_outbox;
         CREATE TABLE cached (
             id bigint GENERATED ALWAYS AS IDENTITY (CACHE 20) UNIQUE, topic text, key text, body text)",
    );
    let (as_ann, elsewhere) = (url.replace("postgres@", "ann@"), format!("{url}2"));
    for (arguments, words) in [
        (["--mode", "cdc"], "ALTER SYSTEM SET wal_level = logical"),
        (["--table", "\"tidelog_outbox\""], "without SQL's quoting"),
        (["--table", "seen"], "not a logged table"),
        (["--table", "cached"], "ALTER SEQUENCE cached_id_seq"),
        (["--body-column", "payload"], r#"no column "payload"; add it, or give --body-column one of "id", "topic""#),
        (["--headers-column", "meta"], "--headers-column"),
        (["--id-column", "key"], "GENERATED ALWAYS AS IDENTITY"),
        (["--postgres", &as_ann], r#"GRANT SELECT, DELETE ON "public"."tidelog_outbox" TO ann"#),
        (["--postgres", &elsewhere], r#"database "postgres2" does not exist; create it"#),
    ] {
        relay(&arguments).failure(1, &[words]);
    }
    relay(&["--table", &"x".repeat(64)]).failure(2, &["63 bytes"]);
}
