//! Objects as bytes, and compaction against a naive model. The simulation has the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use object_store::ObjectStoreExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidelog_metadata::{ObjectName, Seal};
use tidelog_node::bucket::{Bucket, MemoryBucket};
use tidelog_proto::batch::{Batch, BatchBuilder, Compression};
use tidelog_proto::entry::{Contents, Entry};
use tidelog_proto::wire::metadata::v1 as pb;
use tidelog_proto::{ClaimId, EntryId, LogKind, Message, Offset, PartitionId, SegmentId, SettingsChange, Timestamp};

use super::compaction::Sieve;
use super::format::{self, Index};
use super::multipart::Upload;
use super::writer::{ObjectWriter, Sink};

const SEGMENT: SegmentId = SegmentId { partition: PartitionId(3), log: LogKind::Messages, number: 5 };
const NAME: ObjectName = ObjectName::new(SEGMENT, ClaimId(8));
const FIXTURE: &[u8] = include_bytes!("../../fixtures/object-v1");
const GRACE: Duration = Duration::from_secs(10);

/// Entries with these payloads, one offset each.
fn entries(payloads: impl IntoIterator<Item = Bytes>) -> Vec<Entry> {
    let entry = |(number, payload)| {
        let contents =
            Contents { first_offset: Offset(number), next_offset: Offset(number + 1), ..Contents::default() };
        Entry::new(SEGMENT, EntryId(number), 0, contents, payload)
    };
    (0..).zip(payloads).map(entry).collect()
}

/// All that an index says beside where the blocks and the checkpoint are. Recovery from the bucket goes by it.
fn index(entries: u64) -> pb::ObjectIndex {
    let seal = Seal { end: EntryId(entries), next_offset: Offset(entries), size_bytes: 206, ..Seal::default() };
    pb::ObjectIndex {
        cluster: 0x2a,
        topic: 1,
        topic_name: "orders".into(),
        settings: Some(SettingsChange { partitions: Some(7), compact: Some(true), ..Default::default() }.into()),
        partition: 3,
        partition_number: 6,
        first_segment: 4,
        segment: 5,
        claim: 8,
        seal: Some(seal.into()),
        level: 2,
        oldest_tombstone: Some(1_700_000_000_000),
        ..Default::default()
    }
}

async fn write(entries: &[Entry], checkpoint: Option<Entry>) -> Bytes {
    let bucket = std::sync::Arc::new(MemoryBucket::default());
    let mut writer = ObjectWriter::start(Sink::Bucket(Upload::new(bucket.clone(), NAME)), false).await.unwrap();
    for entry in entries {
        writer.push(entry).await.unwrap();
    }
    writer.finish(Index(index(entries.len() as u64)), checkpoint).await.unwrap();
    bucket.objects().get(&NAME.path()).await.unwrap().bytes().await.unwrap()
}

/// An object's blocks, and then its checkpoint.
fn read(object: &Bytes) -> Result<Vec<Vec<Entry>>, String> {
    let index_bytes = format::index_bytes(&object[object.len() - format::FOOTER_BYTES as usize..]).unwrap();
    let index_at = object.len().checked_sub(index_bytes as usize).ok_or("cut short")?;
    let index = Index::decode(&object[index_at..], NAME).map_err(|error| error.to_string())?;
    assert_eq!((index.object().index_at, index.object().size_bytes), (index_at as u64, object.len() as u64));
    let places = index.blocks().map(|block| block.bytes).chain([index.checkpoint()]);
    let parts = places.map(|place| format::entries(object.slice(place.start as usize..place.end as usize)));
    parts
        .map(|part| part.map(|entry| entry?.verify()).collect::<Result<_, _>>().map_err(|error| error.to_string()))
        .collect()
}

#[tokio::test]
async fn a_large_object_goes_in_parts_and_comes_back_in_blocks() {
    let written = entries([1, 1, 1, 17, 0, 2].map(|mebibytes| vec![7; mebibytes << 20].into()));
    let blocks = read(&write(&written, None).await).unwrap();
    assert_eq!(blocks.iter().map(Vec::len).collect::<Vec<_>>(), [2, 1, 1, 2, 0]);
    assert!(blocks.concat() == written);
}

#[tokio::test]
async fn version_1_keeps_opening_and_no_flipped_bit_goes_unnoticed() {
    let (messages, checkpoint) = (entries(["one".into(), "two".into()]), entries(["state".into()]));
    assert_eq!(read(&Bytes::from_static(FIXTURE)), Ok(vec![messages.clone(), checkpoint.clone()]));
    let object = write(&messages, checkpoint.into_iter().next()).await;
    assert_eq!(object, FIXTURE);
    for position in format::HEADER_BYTES as usize..object.len() {
        let mut flipped = object.to_vec();
        flipped[position] ^= 4;
        assert!(read(&flipped.into()).is_err(), "byte {position}");
    }
}

#[tokio::test]
async fn an_index_with_counts_of_messages_keeps_opening() {
    let stored = Bytes::from_static(include_bytes!("../../fixtures/object-v1-counted"));
    // Compaction leaves two of the first batch's three messages, and the second batch is private.
    let (mut written, _) =
        compact(log(&[vec![(1, false), (2, false), (1, false)], vec![(3, false)]]), Offset(0), Timestamp(1), 9);
    let Entry { header, payload } = written.remove(1);
    written.push(Entry::new(SEGMENT, EntryId(1), 0, Contents { is_private: true, ..header.contents }, payload));
    let bucket = std::sync::Arc::new(MemoryBucket::default());
    let mut writer = ObjectWriter::start(Sink::Bucket(Upload::new(bucket.clone(), NAME)), true).await.unwrap();
    for entry in &written {
        writer.push(entry).await.unwrap();
    }
    let index = writer.finish(Index(index(4)), None).await.unwrap().index;
    assert_eq!(Vec::from_iter(index.blocks().map(|block| block.messages)), [Some(2)]);

    assert_eq!(read(&stored), read(&Bytes::from_static(FIXTURE)));
    let index_bytes = format::index_bytes(&stored[stored.len() - format::FOOTER_BYTES as usize..]).unwrap();
    let index = Index::decode(&stored[stored.len() - index_bytes as usize..], NAME).unwrap();
    assert_eq!(Vec::from_iter(index.blocks().map(|block| block.messages)), [Some(2)]);
}

#[test]
fn an_unknown_version_and_another_object_are_refused_by_name() {
    let mut future = 2u32.to_le_bytes().to_vec();
    future.extend(0u32.to_le_bytes());
    future.extend(crc_fast::crc32_iscsi(&future).to_le_bytes());
    assert!(Index::decode(&future, NAME).unwrap_err().to_string().contains("format version 2"));
    assert!(Index::decode(&Index::default().encode(), NAME).unwrap_err().to_string().contains("another segment"));
}

/// Batches of keys, each with whether it is a tombstone.
fn log(batches: &[Vec<(u8, bool)>]) -> Vec<Entry> {
    let mut next_offset = Offset(0);
    let entry = |batch: &Vec<(u8, bool)>| {
        let mut builder = BatchBuilder::default();
        for &(key, is_tombstone) in batch {
            let message =
                if is_tombstone { Message::tombstone(vec![key]) } else { Message::new("value").with_key(vec![key]) };
            builder.push(&message, Timestamp(1));
        }
        let first_offset = next_offset;
        next_offset += batch.len() as u64;
        let contents = Contents { first_offset, next_offset, ..Contents::default() };
        Entry::new(SEGMENT, EntryId(0), 0, contents, builder.finish(Compression::Lz4, None).into())
    };
    batches.iter().map(entry).collect()
}

/// By offset.
fn messages(log: &[Entry]) -> BTreeMap<u64, (u8, bool)> {
    let of_entry = |entry: &Entry| {
        let (first, records) =
            (entry.header.contents.first_offset.0, Batch::parse(entry.payload.clone()).unwrap().records());
        records
            .unwrap()
            .map(Result::unwrap)
            .map(move |(delta, m)| (first + u64::from(delta), (m.key.unwrap()[0], m.body.is_none())))
    };
    log.iter().flat_map(of_entry).collect()
}

/// What a reader of these messages believes: the offset of each key that has a value.
fn table(messages: &BTreeMap<u64, (u8, bool)>) -> BTreeMap<u8, u64> {
    let last: BTreeMap<_, _> =
        messages.iter().map(|(offset, (key, is_gone))| (*key, (!is_gone).then_some(*offset))).collect();
    last.into_iter().filter_map(|(key, offset)| Some((key, offset?))).collect()
}

fn compact(log: Vec<Entry>, compacted_to: Offset, now: Timestamp, capacity: usize) -> (Vec<Entry>, Offset) {
    let mut sieve = Sieve::new(compacted_to, now, GRACE, 1);
    let new = log.partition_point(|entry| entry.header.contents.next_offset <= compacted_to);
    sieve.note(&log[new..], capacity).unwrap();
    (sieve.sift(log).unwrap().entries, sieve.noted_to)
}

#[test]
fn a_tombstones_entry_keeps_the_time_at_which_it_was_stored() {
    let entries = log(&[vec![(1, false), (2, true)]]);
    let stored_at = entries[0].header.contents.appended_at;
    let contents = compact(entries, Offset(0), Timestamp(500_000), 9).0[0].header.contents;
    assert_eq!((contents.appended_at, contents.grace_from), (stored_at, Some(Timestamp(500_000))));
}

#[test]
fn the_tombstone_of_a_key_that_a_growth_has_moved_outlasts_its_grace_period() {
    let tombstones = log(&[(0..12).map(|key| (key, true)).collect()]);
    let end = tombstones[0].header.contents.next_offset;
    let kept_in = |partition, earlier_counts| {
        let mut sieve = Sieve::new(end, Timestamp::MAX, GRACE, 1);
        (sieve.partition, sieve.earlier_counts) = (partition, earlier_counts);
        let kept = sieve.sift(tombstones.clone()).unwrap();
        assert_eq!(kept.oldest_tombstone, None, "it would be due again and again");
        messages(&kept.entries).len()
    };
    assert_eq!([kept_in(1, vec![]), kept_in(0, vec![1]), kept_in(1, vec![1])], [0, 0, 12]);
    assert_eq!(kept_in(0, vec![2]) + kept_in(1, vec![2]), 12);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn compaction_in_steps_of_any_size_keeps_the_table_and_ends_with_only_that(
        batches in prop::collection::vec(prop::collection::vec((0..12u8, prop::bool::weighted(0.3)), 1..6), 1..25),
        capacity in 1..15usize,
    ) {
        let (mut entries, mut compacted_to, now) = (log(&batches), Offset(0), Timestamp(500_000));
        let (original, end) = (messages(&entries), entries.last().unwrap().header.contents.next_offset);
        while compacted_to < end {
            (entries, compacted_to) = compact(entries, compacted_to, now, capacity);
            prop_assert_eq!(table(&messages(&entries)), table(&original));
        }
        let mut last = original.clone();
        last.retain(|offset, (key, _)| original.range(offset + 1..).all(|(_, (later, _))| later != key));
        let (entries, _) = compact(entries, end, Timestamp(now.plus(GRACE).0 - 1), capacity);
        prop_assert_eq!(&messages(&entries), &last);

        last.retain(|_, (_, is_tombstone)| !*is_tombstone);
        prop_assert_eq!(messages(&compact(entries, end, now.plus(GRACE), capacity).0), last);
    }
}
