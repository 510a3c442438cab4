//! Manifests as they are stored. Segment `n` holds the offsets from `10n` to `10n + 10`.

use std::ops::Range;

use tidelog_proto::{EntryId, Epoch, Offset};

use super::super::sweep::dead_objects;
use super::*;
use crate::{Change, Manifest, Object, Seal, Segment, Store};

const FIXTURE: &[u8] = include_bytes!("../../../fixtures/bucket-manifest-v2");

fn segments(numbers: Range<u64>) -> Vec<Segment> {
    let segment = |number| {
        let (first_offset, time) = (Offset(10 * number), Timestamp(number as i64));
        let (next_offset, latest_timestamp, appended_at) = (first_offset + 10, time, time);
        let seal = Seal {
            end: EntryId(3),
            first_offset,
            next_offset,
            latest_timestamp,
            appended_at,
            size_bytes: 100,
            ..Seal::default()
        };
        let object = Object { claim: ClaimId(1), size_bytes: 150, index_at: 120, ..Object::default() };
        let (id, ensemble) = (SegmentId { number, ..SEGMENT }, Vec::new());
        Segment { id, epoch: Epoch(2), ensemble, seal: Some(seal), sealed_at: Some(time), object: Some(object) }
    };
    numbers.map(segment).collect()
}

/// A manifest that has been written anew for each step.
async fn grown(bucket: &dyn Bucket, steps: &[u64]) -> Segment {
    let (mut manifest, mut end) = (None, 0);
    for (claim, step) in (2..).zip(steps) {
        let run = [Vec::from_iter(manifest), segments(end..end + step)].concat();
        (manifest, end) = (Some(Manifest::write(bucket, &bucket, &run, ClaimId(claim)).await.unwrap()), end + step);
    }
    manifest.unwrap()
}

#[tokio::test]
async fn a_manifest_keeps_opening() {
    let manifest = grown(&MemoryBucket::default(), &[129, 2]).await;
    let bucket: &dyn Bucket = &holding(&[("segments/4/0000000130-3.manifest", FIXTURE)]).await;
    let records = bucket.records(&manifest).await.unwrap();
    assert_eq!(records[0].manifest(), Some(Manifest { first_segment: 0, objects: 128, page_depth: 1 }));
    assert_eq!((records[0].tiered_bytes(), &records[1..]), (128 * 150, &segments(128..131)[..]));
}

#[tokio::test]
async fn every_segment_is_found_however_deep_the_pages_are() {
    let bucket: &dyn Bucket = &MemoryBucket::default();
    let manifest = grown(bucket, &[4, 123, 1, 5, 16_300, 4, 63]).await;
    let all = segments(0..16_500);
    let listed = bucket.listed(&manifest, 0, usize::MAX).await.unwrap();
    assert!(
        listed.segments == all && manifest.objects() == 16_500 && bucket.records(&manifest).await.unwrap().len() < 128
    );
    assert_eq!(listed.lists.iter().filter_map(|list| Some(list.manifest()?.page_depth)).max(), Some(2));
    for number in [0, 127, 128, 8_191, 16_383, 16_384, 16_499] {
        let found = bucket.locate(&manifest, &|seal| seal.next_offset.0 > 10 * number as u64 + 9).await.unwrap();
        assert_eq!(found, (all[number].clone(), 100 * (16_499 - number as u64)));
        let some = bucket.listed(&manifest, number as u64, 3).await.unwrap().segments;
        assert_eq!(some, all[number..all.len().min(number + 3)]);
    }
}

#[tokio::test]
async fn a_manifest_that_lists_anything_else_than_the_catalog_says_is_damaged() {
    let bucket: &dyn Bucket = &MemoryBucket::default();
    let manifest = grown(bucket, &[5]).await;
    let looping = [segments(0..4), vec![manifest.clone()]].concat();
    for records in [vec![], segments(1..5), segments(0..4), [segments(0..2), segments(3..5)].concat(), looping] {
        let decoded = Manifest::decode(bucket, &manifest, &Manifest::encode(&manifest, records));
        assert!(matches!(decoded, Err(BucketError::Damaged(_))), "{decoded:?}");
    }
}

#[tokio::test]
async fn a_sweep_spares_what_a_manifest_lists_and_all_that_a_damaged_one_may() {
    let bucket: &dyn Bucket = &MemoryBucket::default();
    let (manifest, mut catalog) = (grown(bucket, &[130, 4]).await, Catalog::default());
    let stray = ObjectName::new(SEGMENT, ClaimId(4));
    for name in segments(0..134).iter().filter_map(ObjectName::of).chain([stray]) {
        bucket.objects().put(&name.path(), "".into()).await.unwrap();
    }
    catalog.apply(Change::Store(Store { last_claim: ClaimId(4), ..Store::default() }));
    catalog.apply(Change::Segment(manifest.clone()));
    let outdated = ObjectName::at_end_of("memory:/segments/4/0000000129-2.manifest").unwrap();
    assert_eq!(dead_objects(bucket, &catalog, SEGMENT.partition).await, Ok(vec![stray, outdated]));

    bucket.objects().put(&ObjectName::of(&manifest).unwrap().path(), "rubbish".into()).await.unwrap();
    assert_eq!(dead_objects(bucket, &catalog, SEGMENT.partition).await, Ok(vec![outdated]));
}
