//! What `consume --json` prints, `produce --format messages` stores again exactly.

use serde_json::{Value, json};
use tidelog_client::limits;

use crate::harness::{Cluster, run, run_with_input};
use crate::steps::cli;

fn export(cluster: &Cluster, topic: &str, partition: u32) -> Vec<u8> {
    run(&mut cli(cluster, &format!("consume {topic} --until-end --json --partition {partition}"))).success().stdout
}

#[test]
fn a_topic_is_copied_with_its_keys_headers_binary_bodies_ids_and_times() {
    let cluster = Cluster::dev();
    ["original", "copy"].into_iter().for_each(|topic| cluster.create_topic(topic, json!({"partitions": 3})));
    let messages = r#"[
        {"partition": 2, "key_base64": "/wA=", "body_base64": "AP8K", "timestamp": "2020-02-02T02:02:02.222Z"},
        {"partition": 2, "key": "", "body": null, "headers": {"z": "1", "a": null, "z": {"base64": "/g=="}}},
        {"partition": 2, "body": "", "id": "order-7", "priority": 9, "delay": "1h", "ttl": "1d"},
        {"partition": 2, "body": "two\r\nlines \ufeff", "headers": {"b": "", "a": ["1", "2"]}}]"#;
    cluster.broker().post("/v1/topics/original/messages", messages).json(201);
    let escaped = [&[1; limits::MESSAGE_BYTES / 4][..], b"\n"].concat();
    run_with_input(&mut cli(&cluster, "produce original --partition 2"), &escaped).success();

    let exported = export(&cluster, "original", 2);
    assert!(exported.len() > limits::MESSAGE_BYTES, "a line may be longer than a message");
    let line = str::from_utf8(&exported).unwrap().lines().nth(1).unwrap();
    assert_eq!(serde_json::from_str::<Value>(line).unwrap()["header_order"], json!(["z", "a", "z"]));
    let copy =
        || run_with_input(&mut cli(&cluster, "produce copy --format messages --keep-partitions --json"), &exported);
    assert_eq!(copy().success().stderr, "");
    assert!(export(&cluster, "copy", 2) == exported);

    let again = copy().success();
    assert_eq!(serde_json::from_slice::<Value>(&again.stdout).unwrap()["duplicates"], 1);
    assert!(again.stderr.contains("had the id of 1 message already"), "{}", again.stderr);

    run_with_input(&mut cli(&cluster, "produce narrow --format messages"), &exported).success();
    assert_eq!(export(&cluster, "narrow", 0).len(), exported.len());
}

#[test]
fn a_copy_into_a_compacted_topic_stops_at_the_line_that_has_no_key() {
    let cluster = Cluster::dev();
    cluster.create_topic("table", json!({"compact": true}));
    let lines = [r#"{"key":"a","body":"1"}"#, r#"{"key":"b","body":"2"}"#, r#"{"body":"3"}"#].join("\n");
    run_with_input(&mut cli(&cluster, "produce table --format messages"), lines.as_bytes())
        .failure(1, &["line 3", "needs a key"]);
    assert_eq!(run(&mut cli(&cluster, "consume table --until-end")).success().text(), "1\n2\n");
}
