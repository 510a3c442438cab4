//! What is wrong gets an error or a closed connection, costs little memory, and leaves other clients alone.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, MetadataRequest};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tidelog_proto::batch::{Batch, Compression};
use tidelog_proto::{Message, limits};

use super::messages;
use super::wire::{Wire, batch, fetching, frame, one_message, outcome, publishing};
use crate::harness::Cluster;

/// Where a batch has its checksum, its attributes, its last offset delta, its two timestamps and its count.
const CHECKSUM_AT: usize = 17;
const ATTRIBUTES_AT: usize = 21;
const LAST_DELTA_AT: usize = 23;
const TIMESTAMPS_AT: usize = 27;
const COUNT_AT: usize = 57;

/// A batch as a faulty producer would make it: wrong, under a checksum that matches.
fn forged(batch: Batch, changes: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = Bytes::from(batch).to_vec();
    changes.iter().for_each(|(at, new)| bytes[*at..][..new.len()].copy_from_slice(new));
    let checksum = crc_fast::crc32_iscsi(&bytes[ATTRIBUTES_AT..]);
    bytes[CHECKSUM_AT..ATTRIBUTES_AT].copy_from_slice(&checksum.to_be_bytes());
    bytes
}

#[test]
fn a_bad_frame_closes_its_own_connection_only() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", "{}");
    let mut bystander = Wire::to(cluster.broker());
    let idle_bytes = cluster.broker().process().reset_peak_memory();
    let frames: [&[u8]; 7] = [
        b"GET /v1/topics HTTP/1.1\r\n\r\n",
        // The start of a TLS handshake.
        &[0x16, 3, 1, 2, 0, 1, 0, 1, 0xfc, 3, 3, 0],
        &[0, 0, 0, 0],
        &[0x7f, 0xff, 0xff, 0xff, 0, 0, 0, 8, 0, 0, 0, 1],
        // Metadata for two billion topics, and a client id of 32,767 bytes.
        &[0, 0, 0, 14, 0, 3, 0, 1, 0, 0, 0, 1, 0xff, 0xff, 0x7f, 0xff, 0xff, 0xff],
        &[0, 0, 0, 10, 0, 3, 0, 1, 0, 0, 0, 1, 0x7f, 0xff],
        // AddPartitionsToTxn.
        &[0, 0, 0, 10, 0, 24, 0, 0, 0, 0, 0, 1, 0xff, 0xff],
    ];
    for (offset, bad) in (0..).zip(frames) {
        let mut wire = Wire::to(cluster.broker());
        let id = wire.send(8, &publishing("orders", one_message("before")));
        wire.send_bytes(bad);
        assert_eq!(outcome(&wire.receive(id, 8)), (0, 2 * offset));
        assert_eq!(wire.next_frame(), None, "{bad:?}");
        assert_eq!(bystander.publish("orders", one_message("after")), (0, 2 * offset + 1));
    }

    // Together these announce 6 GiB, and never send it.
    let announcing =
        [&(limits::REQUEST_BYTES as u32).to_be_bytes()[..], &[0, 0, 0, 8, 0, 0, 0, 1], &[0; 1000]].concat();
    let mut stalled: Vec<_> = (0..200).map(|_| Wire::to(cluster.broker())).collect();
    stalled.iter_mut().for_each(|wire| wire.send_bytes(&announcing));
    assert_eq!(bystander.publish("orders", one_message(vec![0; 1 << 20])), (0, 14));
    assert!(cluster.broker().process().peak_memory_bytes() < idle_bytes + (128 << 20));
    assert!(cluster.broker().get("/metrics").text.contains(r#"tidelog_cut_connections_total{reason="kafka"} 7"#));
}

#[test]
fn a_bad_batch_is_refused_by_name_and_nothing_of_it_is_stored() {
    use ResponseError::{CorruptMessage, InvalidRecord, MessageTooLarge};

    let cluster = Cluster::dev();
    cluster.create_topic("orders", "{}");
    let sound = || one_message("paid");
    let mut flipped = Bytes::from(sound()).to_vec();
    *flipped.last_mut().unwrap() ^= 1;
    let lying = [(COUNT_AT, &[0, 1, 0, 0][..]), (LAST_DELTA_AT, &[0, 0, 0xff, 0xff])];
    let mut cases = vec![
        (flipped, CorruptMessage, "checksum"),
        (Vec::new(), CorruptMessage, "0 bytes"),
        (Bytes::from(sound()).repeat(2), CorruptMessage, "length"),
        (forged(sound(), &lying), InvalidRecord, "cut short"),
        (forged(sound(), &[(ATTRIBUTES_AT, &[0, 0x30])]), InvalidRecord, "control"),
        (forged(sound(), &[(ATTRIBUTES_AT, &[0, 1])]), InvalidRecord, "does not decompress"),
        (forged(sound(), &[(ATTRIBUTES_AT, &[0, 5])]), InvalidRecord, "compression type 5"),
    ];
    let priority = batch(&[Message::new("").with_header("tidelog-priority", "high")], Compression::None);
    cases.push((forged(priority, &[]), InvalidRecord, "0 to 9"));
    let zeros = vec![Message::new(vec![0; limits::MESSAGE_BYTES]); 5];
    cases.extend(
        Compression::ALL[1..].iter().map(|codec| (forged(batch(&zeros, *codec), &[]), MessageTooLarge, "32 MiB")),
    );

    let (mut wire, idle_bytes) = (Wire::to(cluster.broker()), cluster.broker().process().reset_peak_memory());
    for (records, error, cause) in cases {
        let response = wire.call(8, &publishing("orders", records));
        let message = response.responses[0].partition_responses[0].error_message.clone().unwrap();
        assert!(outcome(&response) == (error.code(), -1) && message.contains(cause), "{cause}: {response:?}");
    }
    assert!(cluster.broker().process().peak_memory_bytes() < idle_bytes + (256 << 20));
    assert_eq!(wire.publish("orders", sound()), (0, 0));
}

#[test]
fn a_batch_without_timestamps_is_dated_on_arrival() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", "{}");
    let undated = forged(one_message("paid"), &[(TIMESTAMPS_AT, &[0xff; 16])]);
    assert_eq!(Wire::to(cluster.broker()).publish("orders", undated), (0, 0));
    assert!(messages(&cluster, "orders", 0)[0]["timestamp"].as_str() > Some("2026"));
}

#[test]
fn consumers_that_never_read_hold_bounded_memory_and_others_are_served() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", "{}");
    let mut bystander = Wire::to(cluster.broker());
    assert_eq!(bystander.publish("orders", one_message(vec![7; limits::MESSAGE_BYTES])), (0, 0));
    let idle_bytes = cluster.broker().process().reset_peak_memory();
    let mut deaf: Vec<_> = (0..100).map(|_| Wire::to(cluster.broker())).collect();
    deaf.iter_mut().for_each(|wire| _ = wire.send(11, &fetching("orders", &[0])));
    let fetched = bystander.call(11, &fetching("orders", &[0]));
    assert!(fetched.responses[0].partitions[0].records.as_ref().unwrap().len() > limits::MESSAGE_BYTES);
    assert!(cluster.broker().process().peak_memory_bytes() < idle_bytes + (400 << 20));
}

/// Zeros are a sound body before the flexible versions: empty texts and lists. Noise in them makes lists with anything inside.
#[test]
fn no_damage_to_a_request_harms_the_broker() {
    let (cluster, mut random) = (Cluster::dev(), StdRng::seed_from_u64(1));
    cluster.create_topic("orders", "{}");
    let mut wire = Wire::to(cluster.broker());
    let mut samples = Vec::new();
    for api in wire.call(0, &ApiVersionsRequest::default()).api_keys.into_iter().filter(|api| api.api_key != 0) {
        for version in api.min_version..=api.max_version {
            let sample = [&[0, 0, 0, 72][..], &api.api_key.to_be_bytes(), &version.to_be_bytes(), &[0; 68]].concat();
            if ApiKey::try_from(api.api_key).unwrap().request_header_version(version) < 2 {
                wire.send_bytes(&sample);
                assert!(wire.next_frame().is_some(), "API {} in version {version}", api.api_key);
            }
            samples.push(sample);
        }
    }
    let keyed = [Message::new("paid ".repeat(30)).with_key("k").with_header("by", "a")];
    for (version, codec) in (3..).zip(Compression::ALL) {
        samples.push(frame(1, version, &publishing("orders", batch(&keyed, codec))));
        samples.push(frame(1, version + 5, &publishing("orders", batch(&keyed, codec))));
        samples.push(frame(1, 12, &fetching("orders", &[0, 0]).with_session_epoch(0)));
        samples.push(frame(1, version + 4, &fetching("orders", &[0, 0])));
    }

    for sample in samples.iter().cycle().take(2_000) {
        let (mut damaged, mut wire) = (sample.clone(), Wire::to(cluster.broker()));
        for _ in 0..random.random_range(1..5) {
            let byte = [1, 2, 0xff, random.random()][random.random_range(0..4)];
            damaged[random.random_range(8..sample.len())] = byte;
        }
        wire.send_bytes(&damaged);
        wire.finish();
        while wire.next_frame().is_some() {}
    }
    assert!(!wire.call(8, &MetadataRequest::default()).brokers.is_empty());
    assert!(messages(&cluster, "orders", 0).iter().all(|read| read["key"] == "k"));
    assert!(!cluster.broker().process().stderr().contains("panicked"));
}
