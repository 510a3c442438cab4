//! Databases whose text is not UTF-8.

use super::{Shop, insert, insert_numbers, numbers};
use crate::harness::{Cluster, Sql};

in_both_modes!(text_without_an_equivalent_in_utf8_is_set_aside_and_stops_nothing);

fn text_without_an_equivalent_in_utf8_is_set_aside_and_stops_nothing(mode: &'static str) {
    let mut shop = Shop::without_outbox(mode, Cluster::dev());
    let mut expected = Vec::new();
    // Each with bytes that it accepts as text, and that stand for no character.
    for (encoding, bytes) in [("WIN1252", "9d"), ("ISO_8859_7", "ae"), ("EUC_JP", "a9a1")] {
        shop.sql.run(&format!(r#"CREATE DATABASE "{encoding}" TEMPLATE template0 ENCODING '{encoding}'"#));
        shop.url = format!("postgres://postgres@{}/{encoding}", shop.postgres.address);
        shop.sql = Sql::connect(&shop.url);
        shop.run(&["init"]).success();
        let mut relay = shop.relay();
        let odd = format!(r"convert_from('\x{bytes}', '{encoding}')");
        let unfit = format!(
            "INSERT INTO tidelog_outbox (topic, key, body, headers) VALUES
                ('orders', 'a', 'a' || {odd}, NULL), ('orders', 'a', 'a§', NULL), ('orders', 'a', {odd}, NULL),
                ('orders', {odd}, 'key', NULL), ('orders', {odd}, 'behind', NULL), ({odd}, 'b', 'topic', NULL),
                ('orders', 'c', 'headers', jsonb_build_object('by', {odd}));"
        );
        shop.sql.run(&[insert("a0"), insert_numbers(100), unfit, insert("d§")].concat());
        expected.push(format!("a0 {} d§", numbers(100)));
        assert_eq!(shop.published(), expected.join(" "));
        let named = ["text of the body", "text of the key", "text of the topic", "text of the headers"];
        let status = shop.run(&["status"]).failure(1, &["4 rows cannot be published"]);
        assert!(named.iter().all(|part| status.text().contains(part)), "{}", status.text());

        // As they are, they are refused again.
        shop.run(&["retry", "--all"]).success();
        shop.sql.wait_until("(SELECT count(reason) FROM tidelog_aside) = 4");
        assert_eq!(shop.published(), expected.join(" "));

        shop.sql.run("UPDATE tidelog_aside SET body = convert_to('a°', 'UTF8'), reason = NULL WHERE id = 102");
        shop.sql.wait_until("EXISTS (SELECT FROM tidelog_aside WHERE id = 104 AND reason LIKE '%not UTF-8%')");
        expected.push("a° a§".into());
        assert_eq!(shop.published(), expected.join(" "));
        assert!(relay.is_running());
    }
}

#[test]
fn a_reason_that_the_database_cannot_hold_is_escaped() {
    let mut shop = Shop::without_outbox("poll", Cluster::dev());
    shop.sql.run("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'");
    shop.url = format!("postgres://postgres@{}/latin", shop.postgres.address);
    shop.sql = Sql::connect(&shop.url);
    shop.sql.run("CREATE TABLE tidelog_outbox (id serial UNIQUE, topic bytea, key text, body text)");
    shop.run(&["init"]).success();
    let _relay = shop.relay();
    shop.sql.run(&format!(r"INSERT INTO tidelog_outbox (topic) VALUES ('\xe282ac'); {}", insert("a1")));
    assert_eq!(shop.published(), "a1");
    assert!(shop.sql.value("SELECT reason FROM tidelog_aside").contains(r"\u{20ac}"));
}
