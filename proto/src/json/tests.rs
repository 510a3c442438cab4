use std::time::Duration;

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{json, to_value};

use super::*;
use crate::wire::v1;
use crate::{Error, ErrorCode, Header, Message, Offset, Result, SettingsChange, StoredMessage, Timestamp};
use crate::{TopicSettings, limits};

const NOW: Timestamp = Timestamp(1_000_000);

fn parse(request: impl Into<Bytes>) -> Result<Vec<(Message, Option<u32>)>> {
    parse_publish(&request.into(), NOW).map(|body| body.submission.messages().to_vec())
}

fn stored(message: Message) -> StoredMessage {
    StoredMessage { partition: 1, offset: Offset(2), message }
}

#[test]
fn every_field_of_a_publish_is_read() {
    let request = r#"{"key": "k\u00e9", "body_base64": "/w", "headers": {"a": ["1", null, {"base64": "/g=="}]},
        "id": "x", "partition": 3, "priority": 9, "timestamp": "1970-01-01T01:00:01+01:00", "delay": "2s", "ttl": "3s"}"#;
    let mut expected = Message::new(&b"\xff"[..]).with_key("ké").with_id("x").with_header("a", "1");
    expected.headers.push(Header { name: "a".to_owned(), value: None });
    expected = expected.with_header("a", &b"\xfe"[..]);
    (expected.priority, expected.timestamp) = (Some(9), Some(Timestamp(1_000)));
    (expected.deliver_at, expected.expires_at) = (Some(Timestamp(1_002_000)), Some(Timestamp(1_005_000)));
    assert_eq!(parse(request).unwrap(), [(expected, Some(3))]);
}

#[test]
fn a_json_body_is_stored_as_its_exact_text() {
    for body in [r#"{"b": 1,  "a": "[\"["}"#, "[1.10]", "123456789012345678901234567890", "true"] {
        assert_eq!(parse(format!("\u{feff} {{\"body\": {body} }}\r\n")).unwrap(), [(Message::new(body), None)]);
    }
    assert_eq!(parse(r#"[{"key": "k", "body": null}]"#).unwrap(), [(Message::tombstone("k"), None)]);
}

#[test]
fn a_refusal_names_the_message_the_field_and_the_cause() {
    let cases: &[(&[u8], &str)] = &[
        (b" ", "the request is empty"),
        (b"[]", "the array is empty"),
        (b"{\"body\": \"a\"\n", "not valid JSON: EOF while parsing an object at line 2"),
        (br#"{"body": 1} {"body": 2}"#, "trailing characters"),
        (b"\xff\xfe{\0", "UTF-16"),
        (b"{\"body\": \"\xe9\"}", "not UTF-8 at byte 10"),
        (br#"[{"body": 1}, {"bdoy": 2}]"#, "message 1: unknown field \"bdoy\"; did you mean `body`?"),
        (br#"{"body": 1, "colour": 2}"#, "the known ones are key, "),
        (br#"{"body": 1, "body": 2}"#, "`body` appears twice"),
        (br#"{"key": "k"}"#, "`body` is missing"),
        (br#"{"body_base64": null}"#, "`body` is missing"),
        (br#"[["body"]]"#, "message 0: expected a message"),
        (br#"{"body": "a", "body_base64": "YQ=="}"#, "not both"),
        (br#"{"body_base64": "!"}"#, "`body_base64`: it is not standard base64"),
        (br#"{"body": "\ud800"}"#, "`body`: the string has a \\u escape"),
        (br#"{"body": 1, "key": 7}"#, "`key`: expected a string, not 7"),
        (br#"{"body": 1, "partition": -1}"#, "`partition`: expected a whole number"),
        (br#"{"body": 1, "priority": 256}"#, "`priority` must be 0 to 9"),
        (br#"{"body": 1, "delay": 5}"#, "`delay`: expected a duration"),
        (br#"{"body": 1, "headers": {"a": [["b"]]}}"#, "`headers`: \"a\": expected a string, not an array"),
    ];
    for (request, cause) in cases {
        let error = parse(*request).unwrap_err();
        assert!(error.code == ErrorCode::InvalidArgument && error.message.contains(cause), "{cause}: {error:?}");
    }
}

#[test]
fn nesting_is_limited_and_never_overflows_the_stack() {
    let nested = |depth| parse(format!(r#"{{"body": {}{}}}"#, "[".repeat(depth), "]".repeat(depth)));
    assert!(nested(limits::JSON_DEPTH).is_ok());
    for depth in [limits::JSON_DEPTH + 1, 500_000] {
        assert!(nested(depth).unwrap_err().message.contains("nested more than 128 levels"));
    }
}

#[test]
fn a_small_request_cannot_stand_for_a_huge_one() {
    let repeating = |name_bytes, values| json!({"body": "", "headers": {"n".repeat(name_bytes): vec![""; values]}});
    let requests = [
        repeating(1, limits::MESSAGE_HEADERS + 1),
        repeating(1 << 20, 1_000),
        json!(vec![repeating(8_000, 1_000); 5]),
        json!(vec![json!({"body": 0}); limits::REQUEST_MESSAGES + 1]),
    ];
    for request in requests {
        assert_eq!(parse(request.to_string()).unwrap_err().code, ErrorCode::TooLarge);
    }
}

#[test]
fn settings_take_counts_or_strings_and_default_when_blank() {
    assert_eq!(parse_settings(b""), Ok(SettingsChange::default()));
    let change = parse_settings(br#"{"retention": "1h", "retention_bytes": 5, "segment_bytes": "1MiB"}"#).unwrap();
    assert_eq!(change.retention, Some(Duration::from_secs(3600)));
    assert_eq!((change.retention_bytes, change.segment_bytes, change.compact), (Some(5), Some(1 << 20), None));
    assert!(parse_settings(br#"{"partition": 3}"#).unwrap_err().message.contains("did you mean `partitions`?"));
    assert!(parse_settings(br#"{"compact": "yes"}"#).unwrap_err().message.contains("expected true or false"));
}

#[test]
fn answers_have_the_documented_shape() {
    let mut tombstone = Message::tombstone(&b"\xff"[..]).with_header("a", "1").with_header("a", &b"\xfe"[..]);
    tombstone.timestamp = Some(Timestamp(1_500));
    assert_eq!(
        to_value(message(&stored(tombstone))).unwrap(),
        json!({"partition": 1, "offset": 2, "timestamp": "1970-01-01T00:00:01.500Z", "key_base64": "/w==",
            "body": null, "headers": {"a": ["1", {"base64": "/g=="}]}})
    );

    let partitions = vec![v1::Partition { end: Some(4), messages: Some(3), ..v1::Partition::default() }];
    let orders = v1::Topic {
        name: "orders".into(),
        id: 1,
        settings: Some(TopicSettings::default().into()),
        partitions,
        ..v1::Topic::default()
    };
    assert_eq!(
        to_value(topic(&orders)).unwrap(),
        json!({"name": "orders", "id": 1, "partition_count": 1, "replicas": 3, "retention": "7d", "retention_bytes": 0,
            "compact": false, "segment_bytes": 256 << 20, "segment_age": "1h", "tombstone_grace": "1d",
            "expire_compacted": false, "compaction_delay": "0s", "compaction_deadline": "0s", "dirty_percent": 50,
            "append_time": false, "max_timestamp_age": "0s", "max_timestamp_lead": "0s", "max_message_bytes": 8 << 20,
            "drop_settled": false, "messages": 3, "messages_per_second": 0.0, "bytes_per_second": 0.0, "skew": 1.0,
            "partitions": [{"partition": 0, "owner": null, "epoch": 0, "start": 0, "end": 4, "messages": 3, "set_aside_from": null, "tiered_end": 0,
                "bookie_bytes": 0, "tiered_bytes": 0}]})
    );

    let nodes = vec![v1::Node { id: "1".into(), role: v1::Role::Metadata.into(), ..v1::Node::default() }];
    let shown = to_value(cluster(&v1::GetClusterResponse { nodes, ..Default::default() })).unwrap();
    assert_eq!(
        shown["nodes"],
        json!([{"id": "1", "role": "metadata", "address": "", "state": "", "safe_to_restart": false, "version": null}])
    );

    let shown = to_value(error(&Error::offset_out_of_range(Offset(9), Offset(2)..Offset(5)))).unwrap();
    assert_eq!([&shown["code"], &shown["start"], &shown["end"]], [&json!("offset_out_of_range"), &json!(2), &json!(5)]);
}

fn any_bytes() -> impl Strategy<Value = Option<Bytes>> {
    prop::option::of(prop_oneof![any::<String>().prop_map(Bytes::from), any::<Vec<u8>>().prop_map(Bytes::from)])
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_message_that_was_read_can_be_published_again_unchanged(
        key in any_bytes(),
        body in any_bytes(),
        headers in prop::collection::vec(("[a\"é]?", any_bytes()), 0..4),
    ) {
        let mut headers: Vec<_> = headers.into_iter().map(|(name, value)| Header { name, value }).collect();
        headers.sort_by(|a, b| a.name.cmp(&b.name));
        let original = Message { key, body, headers, timestamp: Some(NOW), ..Message::default() };
        let text = serde_json::to_string(&message(&stored(original.clone()))).unwrap();
        prop_assert_eq!(parse(text.replacen("\"offset\":2,", "", 1)).unwrap(), [(original, Some(1))]);
    }
}
