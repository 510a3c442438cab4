use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{ErrorCode, Header, Message};

const NOW: Timestamp = Timestamp(1_700_000_000_000);
const STAMP: ProducerStamp = ProducerStamp { id: ProducerId(77), epoch: 0, sequence: Sequence(5) };

fn build(messages: &[Message], compression: Compression) -> Batch {
    let mut builder = BatchBuilder::default();
    messages.iter().for_each(|message| builder.push(message, NOW));
    builder.finish(compression, None)
}

fn read(batch: &Batch) -> Vec<Message> {
    batch.records().unwrap().map(|record| record.unwrap().1).collect()
}

/// Changes a batch as a faulty producer would: with a checksum that matches.
fn tamper(batch: Batch, change: impl FnOnce(&mut [u8])) -> Result<Summary> {
    let mut bytes = bytes::BytesMut::from(batch.0);
    change(&mut bytes);
    Batch::parse(builder::stamp(bytes, None).0)?.validate()
}

fn any_message() -> impl Strategy<Value = Message> {
    let bytes = || proptest::option::of(proptest::collection::vec(0..4u8, 0..300).prop_map(Bytes::from));
    let time = || (0..=Timestamp::MAX.0).prop_map(Timestamp);
    let headers =
        proptest::collection::vec(("\\PC{0,5}", bytes()).prop_map(|(name, value)| Header { name, value }), 0..3);
    let options = (proptest::option::of("\\PC{1,20}"), proptest::option::of(0..=9u8), proptest::option::of(time()));
    (bytes(), bytes(), headers, time(), options).prop_map(|(key, body, headers, time, (id, priority, due))| Message {
        key,
        body,
        headers,
        timestamp: Some(time),
        id,
        priority,
        deliver_at: due,
        expires_at: due,
    })
}

fn any_compression() -> impl Strategy<Value = Compression> {
    prop::sample::select(&Compression::ALL[..])
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn messages_come_back_as_they_went_in(
        messages in proptest::collection::vec(any_message(), 1..8),
        compression in any_compression(),
    ) {
        let batch = Batch::parse(build(&messages, compression).stamped(Some(STAMP)).into()).unwrap();
        let summary = batch.validate().unwrap();
        prop_assert_eq!(Some(summary.max_timestamp), messages.iter().filter_map(|message| message.timestamp).max());
        prop_assert_eq!(summary.ids.len(), messages.iter().filter(|message| message.id.is_some()).count());
        prop_assert_eq!(batch.producer(), Some(STAMP));
        prop_assert_eq!(read(&batch), messages);
    }

    #[test]
    fn a_batch_that_passes_validation_can_be_read(
        messages in proptest::collection::vec(any_message(), 1..4),
        compression in any_compression(),
        changes in proptest::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = bytes::BytesMut::from(build(&messages, compression).0);
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        if let Ok(batch) = Batch::parse(builder::stamp(bytes, None).0) && batch.validate().is_ok() {
            prop_assert_eq!(read(&batch).len(), batch.message_count() as usize);
        }
    }

    #[test]
    fn records_that_are_cut_short_or_noise_are_refused(
        compression in any_compression(),
        kept in any::<prop::sample::Index>(),
        noise in proptest::collection::vec(any::<u8>(), 0..64),
    ) {
        let refused = with_records(compression, |records| {
            let stored = compression.compress(records, 0).map_or(records.to_vec(), |stored| stored.to_vec());
            [&stored[..kept.index(stored.len())], &noise].concat()
        });
        prop_assert!(refused.is_err());
    }
}

#[test]
fn version_2_keeps_opening_and_is_what_we_write() {
    let first = Message::new("paid").with_key("order-7").with_header("trace", "abc").with_id("m-1");
    let messages = [first, Message::tombstone("order-8")].map(|message| Message { timestamp: Some(NOW), ..message });
    let stored = Batch::parse(Bytes::from_static(include_bytes!("../../fixtures/batch-v2.bin"))).unwrap();
    assert_eq!(read(&stored), messages);
    assert_eq!(stored.stamped(None).at(VERSION_AT), build(&messages, Compression::None).at(VERSION_AT));
}

#[test]
fn a_decompression_bomb_is_refused() {
    let messages = vec![Message::new(vec![0; limits::MESSAGE_BYTES]); 5];
    for compression in &Compression::ALL[1..] {
        let bomb = build(&messages, *compression);
        assert!(bomb.size_bytes() < 2 << 20);
        assert_eq!(bomb.validate().unwrap_err().code, ErrorCode::TooLarge);
    }
}

/// A batch of two messages, with `stored` in the place of its records.
fn with_records(compression: Compression, stored: impl FnOnce(&[u8]) -> Vec<u8>) -> Result<Summary> {
    let plain = build(&[Message::new("a"), Message::new("b")], Compression::None);
    let mut bytes = [&plain.0[..HEADER_BYTES], &stored(plain.at(HEADER_BYTES))].concat();
    let length = (bytes.len() - LEADER_EPOCH_AT) as u32;
    bytes[LENGTH_AT..LEADER_EPOCH_AT].copy_from_slice(&length.to_be_bytes());
    tamper(Batch(bytes.into()), |bytes| bytes[ATTRIBUTES_AT + 1] = compression as u8)
}

#[test]
fn snappy_is_read_without_framing_too_and_its_announced_size_is_not_believed() {
    let raw = |records: &[u8]| snap::raw::Encoder::new().compress_vec(records).unwrap();
    assert!(with_records(Compression::Snappy, raw).is_ok());
    let boast = with_records(Compression::Snappy, |_| vec![0x80, 0x80, 0x80, 0x08, 0]);
    assert!(boast.unwrap_err().message.contains("announces more"));
}

#[test]
fn nothing_may_follow_the_compressed_records() {
    for compression in Compression::ALL.into_iter().skip(1) {
        let stored = |records: &[u8]| compression.compress(records, 0).unwrap().to_vec();
        assert!(with_records(compression, stored).is_ok(), "{compression:?}");
        assert!(with_records(compression, |records| [stored(records), vec![7]].concat()).is_err(), "{compression:?}");
    }
}

#[test]
fn counts_that_lie_are_refused() {
    let two = build(&[Message::new("a"), Message::new("b")], Compression::None);
    for claimed in [0u32, 1, 3, 100_000, u32::MAX] {
        let refused = tamper(two.clone(), |bytes| {
            bytes[COUNT_AT..][..4].copy_from_slice(&claimed.to_be_bytes());
            bytes[LAST_DELTA_AT..][..4].copy_from_slice(&claimed.wrapping_sub(1).to_be_bytes());
        });
        assert!(refused.is_err(), "{claimed}");
    }
}

#[test]
fn a_wrong_checksum_or_version_is_named() {
    let sound = Bytes::from(build(&[Message::new("a")], Compression::None));
    for (position, cause) in [(sound.len() - 1, "checksum"), (VERSION_AT, "version 3"), (LENGTH_AT, "length")] {
        let mut bytes = sound.to_vec();
        bytes[position] ^= 1;
        assert!(Batch::parse(bytes.into()).unwrap_err().message.contains(cause), "{cause}");
    }
}

#[test]
fn a_message_over_the_limit_is_named() {
    let batch = build(&[Message::new("a"), Message::new(vec![0; limits::MESSAGE_BYTES + 1])], Compression::None);
    let error = batch.validate().unwrap_err();
    assert_eq!((error.code, error.message.starts_with("message 1: ")), (ErrorCode::TooLarge, true));
}

#[test]
fn compaction_keeps_offsets_and_the_span() {
    let message = |key: &'static str| Message { key: Some(key.into()), timestamp: Some(NOW), ..Message::default() };
    let batch = build(&["a", "b", "c", "d"].map(message), Compression::None);
    let compacted = batch.compacted(|delta, _| delta == 1 || delta == 2).unwrap().unwrap();
    let parsed = Batch::parse(compacted.into()).unwrap();
    let records: Vec<_> = parsed.records().unwrap().map(Result::unwrap).collect();
    assert_eq!(records, [(1, message("b")), (2, message("c"))]);
    assert_eq!((parsed.message_count(), parsed.offset_span()), (2, 4));
    assert_eq!(parsed.compacted(|_, _| false), Ok(None));
}

#[test]
fn the_time_of_appending_dates_every_message_and_outlasts_compaction() {
    let mut builder = BatchBuilder::default();
    [5, 900, 7].into_iter().for_each(|time| builder.push(&Message::new(vec![0; 99]), Timestamp(time)));
    let stored = Batch::parse(builder.finish(Compression::Zstd, None).appended_at(Timestamp(40)).into()).unwrap();
    let times = |batch: &Batch| Vec::from_iter(batch.records().unwrap().map(|it| it.unwrap().1.timestamp.unwrap().0));
    assert_eq!(times(&stored), [40; 3]);
    let compacted = stored.compacted(|delta, _| delta > 0).unwrap().unwrap();
    assert_eq!((times(&compacted), compacted.append_time()), (vec![40; 2], Some(Timestamp(40))));
}
