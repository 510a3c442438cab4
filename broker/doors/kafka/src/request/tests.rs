use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::protocol::Encodable;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn decode(key: ApiKey, version: i16, body: &[u8]) -> Result<Decoded, String> {
    let header = Header::parse([0, key as u8, 0, version as u8, 0, 0, 0, 0], 0)?;
    let no_tags = &[0][..usize::from(key.request_header_version(version) > 1)];
    header.decode([&[0xff, 0xff], no_tags, body].concat().into())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Small numbers make counts and lengths that hold, and the others make some that would take gigabytes.
    #[test]
    fn no_request_costs_more_than_its_size_warrants(
        body in proptest::collection::vec(prop_oneof![8 => Just(0), 4 => 0..4u8, 1 => Just(0x7f), 1 => Just(0xff)], 0..120),
    ) {
        for (api, version) in APIS.iter().flat_map(|api| api.versions.clone().map(move |version| (api, version))) {
            if let Ok(decoded) = decode(api.key, version, &body) {
                prop_assert!(decoded.cost_bytes <= (2 * body.len() + 3) * api.budget.field_bytes, "{:?}", api.key);
            }
        }
    }
}

#[test]
fn a_true_count_has_a_limit_too() {
    for version in [1, 13] {
        let asking_for = |count| {
            let mut body = Vec::new();
            let topics = vec![MetadataRequestTopic::default(); count];
            MetadataRequest::default().with_topics(Some(topics)).encode(&mut body, version).unwrap();
            decode(ApiKey::Metadata, version, &body)
        };
        assert!(asking_for(100_000).unwrap().cost_bytes > 100_000 * size_of::<MetadataRequestTopic>());
        assert!(asking_for(MANY.fields).err().unwrap().contains("more than 1000000 fields"));
    }
}

#[test]
fn tagged_fields_are_passed_over_and_count_against_the_limit() {
    let heartbeat = |tags: &[u8]| decode(ApiKey::Heartbeat, 4, &[&[1, 0, 0, 0, 0, 1, 0], tags].concat());
    assert!(heartbeat(&[1, 99, 2, 7, 7]).is_ok());
    assert!(heartbeat(&[1, 99, 3, 7, 7]).is_err());
    assert!(heartbeat(&[0xff, 0xff, 0xff, 0xff, 0x0f, 99, 0]).is_err());
    let many = [&[0xa0, 0x8d, 0x06][..], &[99, 0].repeat(100_000)].concat();
    assert!(heartbeat(&many).err().unwrap().contains("more than 50000 fields"));
}

#[test]
fn a_header_may_have_any_client_id_and_tagged_fields_but_must_not_lie() {
    let take = |bytes: &'static [u8]| {
        let mut rest = Bytes::from_static(bytes);
        take_rest_of_header(&mut rest, true).map(|client_id| (client_id, rest))
    };
    assert_eq!(take(b"\0\x01\xff\x01\x09\x02..body"), Some((b"\xff"[..].into(), "body".into())));
    for lying in [&b"\0\x09id\0"[..], b"\0\0\x01\x09\x7f..", b"\0\0\xff\xff\xff\xff\x0f\x09\0", b"\0\0"] {
        assert_eq!(take(lying), None);
    }
}
