//! Rows that cannot be published.

use serde_json::{Value, json};

use super::{Shop, insert, insert_numbers, numbers};
use crate::harness::{Cluster, request, wait_until};

in_both_modes!(a_refused_row_blocks_only_its_key_until_it_is_released);

fn a_refused_row_blocks_only_its_key_until_it_is_released(mode: &'static str) {
    // Unlike `tidelog dev`, this cluster creates no topic by itself.
    let shop = Shop::without_outbox(mode, Cluster::start(1, 1, 1));
    shop.run(&["init"]).success();
    let metrics = shop.cluster.sandbox.address();
    let mut relay = shop.start(&["--metrics-listen", &metrics], "relaying");
    let unfit = "INSERT INTO tidelog_outbox (topic, key, body, headers) VALUES
        ('refunds', 'a', 'a2', NULL), ('no spaces', 'b', 'b1', NULL),
        ('orders', 'c', 'c1', '[]'), ('orders', 'n', 'n', '1');";
    shop.sql.run(&[&insert("a1"), unfit, &insert("a3 b2 c2 d1"), &insert_numbers(2500)].concat());
    assert_eq!(shop.published(), "a1 d1");
    relay.wait_for_stderr("row 2 is set aside: topic \"refunds\" does not exist");
    let counted = "tidelog_relay_aside_rows 2507\n";
    wait_until(counted, || request(&metrics, "GET", "/metrics", b"").unwrap().text.contains(counted));

    drop(relay);
    let _relay = shop.relay();
    shop.sql.run(&insert("a4 d2"));
    assert_eq!(shop.published(), "a1 d1 d2");
    let status = shop.run(&["status", "--json"]).failure(1, &["4 rows cannot be published", "relay retry"]);
    let status: Value = serde_json::from_str(status.text()).unwrap();
    assert_eq!((&status["waiting_rows"], &status["refused"][1]["key"]), (&json!(2504), &json!("b")));
    assert!(shop.run(&["status"]).text().contains("the headers must be a JSON object"));
    shop.run(&["discard", "2", "6"]).failure(1, &["row 6 is not"]);

    let wait_for_key =
        |key| shop.sql.wait_until(&format!("NOT EXISTS (SELECT FROM tidelog_aside WHERE key = '{key}')"));
    shop.cluster.create_topic("refunds", r#"{"replicas": 1}"#);
    let id = shop.sql.value("SELECT stamp || ':2' FROM tidelog_aside WHERE id = 2");
    shop.run(&["retry", "--all"]).success();
    wait_for_key("a");
    shop.sql.wait_until("(SELECT count(reason) FROM tidelog_aside) = 3");
    shop.sql.run("UPDATE tidelog_aside SET topic = 'orders' WHERE id = 3");
    shop.run(&["retry", "3"]).success();
    wait_for_key("b");
    shop.sql.run("DELETE FROM tidelog_aside WHERE id = 4");
    wait_for_key("c");
    shop.run(&["discard", "5"]).success();
    shop.sql.run(&insert("next"));
    shop.wait_drained();
    wait_for_key("n");
    assert_eq!(shop.published(), format!("a1 d1 d2 a3 a4 b1 b2 c2 {} next", numbers(2500)));
    assert_eq!(shop.messages("refunds")[0]["id"], id);
    shop.run(&["status"]).success();
}

#[test]
fn a_row_that_the_broker_refuses_takes_no_other_with_it() {
    let shop = Shop::open("poll");
    shop.cluster.create_topic("latest", r#"{"compact": true}"#);
    // Had the rows after the keyless one left in a batch of their own, they would overtake those before it.
    shop.sql.run(
        "INSERT INTO tidelog_outbox (topic, key, body)
         SELECT 'latest', CASE WHEN n <> 3 THEN 'k' || n END, n FROM generate_series(1, 400) n",
    );
    let _relay = shop.relay();
    shop.wait_drained();
    let bodies: Vec<u32> =
        shop.messages("latest").iter().map(|message| message["body"].as_str().unwrap().parse().unwrap()).collect();
    assert_eq!(bodies, (1..=400).filter(|number| *number != 3).collect::<Vec<_>>());
    assert_eq!(shop.sql.value("SELECT id, reason LIKE '%compacted%' FROM tidelog_aside"), "3|t");
}

#[test]
fn rows_of_other_keys_are_not_compared_with_each_row_that_is_set_aside() {
    let shop = Shop::open("poll");
    shop.sql.run("ANALYZE tidelog_aside");
    let relay = shop.relay();
    shop.sql.run(&format!("INSERT INTO tidelog_outbox (topic, key) VALUES ('', 'n'); {}", insert_numbers(3000)));
    shop.sql.run("INSERT INTO tidelog_outbox (topic, key) SELECT 'orders', generate_series(1, 1000)");
    shop.wait_drained();
    drop(relay);
    // A session reports what it has read when it ends.
    shop.sql.wait_until("NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'tidelog-relay')");
    let read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'tidelog_aside'";
    let read: u64 = shop.sql.value(read).parse().unwrap();
    assert!((1..1_000_000).contains(&read), "{read} rows were read");
}
