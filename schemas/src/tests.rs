//! What real serializers write is tested on real processes. These are the forms that they do not reach, and bad input.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidelog_proto::Message;

use super::*;

const TREE: &str = r#"{"type": "record", "name": "Tree", "fields": [
    {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    {"name": "price", "type": ["null", {"type": "bytes", "logicalType": "big-decimal"}]},
    {"name": "nothings", "type": {"type": "array", "items": "null"}},
    {"name": "next", "type": ["null", "Tree"]}]}"#;

const ORDER: &str = r#"syntax = "proto3"; package shop;
    import "confluent/meta.proto"; import "google/type/money.proto"; import "google/protobuf/timestamp.proto"; import "item.proto";
    message Other { Other next = 1; google.protobuf.Timestamp at = 2; }
    message Order {
        message Line { Item item = 1 [(confluent.field_meta).tags = "PII"]; google.type.Money price = 2; bool is_gift = 3; }
    }"#;

fn source(kind: &str, text: &str) -> Source {
    Source { schema: text.to_owned(), schema_type: Some(kind.to_owned()), references: None }
}

fn order() -> Arc<Schema> {
    let item = source("PROTOBUF", "syntax = 'proto3'; package shop; message Item { string name = 1; }");
    Arc::new(Schema::parse(&source("PROTOBUF", ORDER), &[("item.proto".to_owned(), item)]).unwrap())
}

fn avro(text: &str) -> Arc<Schema> {
    Arc::new(Schema::parse(&source("AVRO", text), &[]).unwrap())
}

fn decode(schema: &Arc<Schema>, payload: &[u8]) -> Result<String> {
    match (Framed { id: SchemaId::Number(7), schema: schema.clone(), payload: payload.to_vec().into() }).decode()? {
        DecodedPart::Json { text, .. } => Ok(text),
        DecodedPart::Failure { error } => Err(error),
    }
}

#[test]
fn a_schema_as_source_text_decodes_with_its_references_and_the_files_that_registries_assume() {
    let line = decode(&order(), b"\x04\x02\x00\x0a\x05\x0a\x03tea\x12\x07\x0a\x03EUR\x10\x04").unwrap();
    assert_eq!(
        line,
        r#"{"item":{"name":"tea"},"price":{"currency_code":"EUR","units":"4","nanos":0},"is_gift":false}"#
    );
    assert_eq!(
        decode(&order(), b"\x02\x06").unwrap_err(),
        "it does not decode with schema 7: it names no message of that schema"
    );
}

#[test]
fn what_json_or_a_calendar_cannot_hold_is_still_shown() {
    assert_eq!(decode(&avro(r#""double""#), &f64::NAN.to_le_bytes()).unwrap(), r#""NaN""#);
    let never = decode(&avro(r#"{"type": "int", "logicalType": "date"}"#), b"\xc0\x82\xe6\x02").unwrap();
    assert_eq!(never, r#""9999-12-31""#);
    let latest = decode(&avro(TREE), b"\xfe\xff\xff\xff\xff\xff\xff\xff\xff\x01\0\0\0").unwrap();
    assert_eq!(latest, r#"{"at":9223372036854775807,"price":null,"nothings":[],"next":null}"#);
}

#[test]
fn a_few_bytes_cannot_take_much_memory_or_stack() {
    let tree = avro(TREE);
    assert!(decode(&tree, b"\0\0\xfe\xff\xff\xff\x0f\0\0").unwrap_err().contains("too much memory"));
    assert!(decode(&tree, &b"\0\0\0\x02".repeat(100_000)).unwrap_err().contains("more than 48 deep"));
    assert!(
        decode(&tree, b"\0\x02\x0e\x02\x01\xfe\xff\xff\xff\x0f\0\0")
            .unwrap_err()
            .ends_with("a decimal has too many digits")
    );
    assert!(decode(&tree, b"\0\0\0\0\0").unwrap_err().ends_with("1 bytes are left over"));
    let wrap = |inner: Vec<u8>, _| {
        let mut outer = Vec::new();
        prost::encoding::bytes::encode(1, &inner, &mut outer);
        outer
    };
    let chain = |depth| (0..depth).fold(Vec::new(), wrap);
    let others = [99, 5_000].map(|depth| decode(&order(), &[&[0], &chain(depth)[..]].concat()).is_ok());
    assert_eq!(others, [true, false]);
    Schema::parse(&source("PROTOBUF", &format!("{}{}", "message A { ".repeat(30), "}".repeat(30))), &[]).unwrap();
    drop(Schema::parse(&source("PROTOBUF", &format!("{}{}", "message A { ".repeat(64), "}".repeat(64))), &[]));
    drop(Schema::parse(
        &source("AVRO", &format!("{}\"int\"{}", r#"{"type": "array", "items": "#.repeat(126), "}".repeat(126))),
        &[],
    ));
    let nested = source("PROTOBUF", &"message A { ".repeat(100_000));
    assert_eq!(Schema::parse(&nested, &[]).err().unwrap(), "it is nested more than 64 deep");
}

#[test]
fn an_id_in_a_header_comes_before_one_in_the_content() {
    let open = |message: Message| frame::open(message.body.as_ref().unwrap(), &message.headers, frame::BODY_HEADER);
    let body = || Message::new(&b"\0\0\0\0\x07rest"[..]);
    assert_eq!(open(body()), Some(Ok((SchemaId::Number(7), "rest".into()))));
    let named = body().with_header(frame::BODY_HEADER, &b"\0\0\0\x01\0\x02"[..]);
    assert_eq!(open(named), Some(Ok((SchemaId::Number(256), b"\x02\0\0\0\0\x07rest"[..].into()))));
    assert!(open(body().with_header(frame::BODY_HEADER, "seven")).unwrap().is_err());
    for plain in [&b"{}"[..], b"\0\0\0", b"\0\0\0\0\0\0\0\x2a"] {
        assert_eq!(open(Message::new(plain)), None);
    }
}

#[test]
fn json_comes_on_one_line() {
    assert_eq!(decode(&Arc::new(Schema::Json), b"{\r\n\"a\": \"b\\n\"\n}\n").unwrap(), r#"{"a": "b\n"}"#);
}

#[test]
fn any_bytes_give_json_or_a_reason() {
    let config =
        ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 5_000, ..Default::default() };
    let schemas = [avro(TREE), order(), Arc::new(Schema::Json)];
    proptest!(config, |(payload in prop::collection::vec(prop_oneof![0..5_u8, any::<u8>()], 0..12))| {
        for text in schemas.iter().filter_map(|schema| decode(schema, &payload).ok()) {
            prop_assert!(serde_json::from_str::<&RawValue>(&text).is_ok(), "{text}");
        }
    });
}
