//! Which segments the catalog keeps, and which a manifest does. The tests play the bookie, with a bucket in memory.

use futures::FutureExt;
use proptest::prelude::*;
use tidelog_node::bucket::{Bucket, MemoryBucket};
use tidelog_proto::{LogKind, Offset, SettingsChange, TopicId};

use super::storage::{HOUR, PARTITION, SEGMENT_BYTES, id, with_store};
use super::*;
use crate::testing::seeded;
use crate::{Claim, Manifest, ReadManifests, Recalled, Salvage, Seal, Segment, Work};

/// Too small for any merge.
const UNMERGED: Option<u64> = Some(4096);

struct Archiving {
    leader: Leader,
    bucket: MemoryBucket,
}

impl Archiving {
    fn new(change: SettingsChange) -> Self {
        Self { leader: with_store(change), bucket: MemoryBucket::default() }
    }

    fn log(&self) -> Vec<Segment> {
        self.leader.catalog.log(PARTITION, LogKind::Messages).cloned().collect()
    }

    fn listed(&self, segment: &Segment) -> Vec<Segment> {
        (&self.bucket as &dyn Bucket).listed(segment, 0, usize::MAX).now_or_never().unwrap().unwrap().segments
    }

    /// The numbers of all segments, wherever their records are.
    fn history(&self) -> Vec<u64> {
        self.log().iter().flat_map(|segment| self.listed(segment)).map(|segment| segment.id.number).collect()
    }

    fn result_of(&self, claim: &Claim) -> Command {
        let mut run = self.log();
        run.retain(|segment| claim.segments.contains(&segment.id.number));
        let (bucket, (first, last)): (&dyn Bucket, _) = (&self.bucket, claim.segments.clone().into_inner());
        match claim.work {
            Work::Archive => {
                let written = Manifest::write(bucket, &bucket, &run, claim.id).now_or_never().unwrap().unwrap();
                let (seal, object) = written.seal.zip(written.object).unwrap();
                Command::StoreObject { claim: claim.id, partition: PARTITION, first, last, seal, object, carrier: None }
            }
            Work::Recall => {
                let segments = self.listed(&run[0]).into_iter().take(16).collect();
                Command::Recall {
                    claim: claim.id,
                    recalled: Recalled { manifest: run[0].object.unwrap().claim, segments },
                }
            }
            Work::Compact => {
                Command::EndClaim { claim: claim.id, result: Ok(run[run.len() - 1].seal.unwrap().next_offset) }
            }
            Work::Upload | Work::Merge | Work::SetAside | Work::Transfer => {
                self.leader.stored(claim, Default::default())
            }
        }
    }

    fn work(&mut self) {
        self.leader.wait(Duration::ZERO);
        while !self.leader.claims().is_empty() {
            self.leader.claims().iter().for_each(|claim| self.leader.run(self.result_of(claim)));
            (0..2).for_each(|_| self.leader.wait(Duration::ZERO));
        }
    }

    fn add(&mut self, segments: u64) {
        self.leader.add(segments);
        self.work();
    }

    fn alter(&mut self, change: SettingsChange) {
        self.leader.run(Command::UpdateTopic { topic: TopicId(1), change, kafka: Default::default() });
        self.work();
    }
}

#[test]
fn a_week_of_hourly_segments_takes_ten_records_at_most_and_expires_to_the_hour() {
    let mut it = Archiving::new(SettingsChange { segment_bytes: UNMERGED, ..Default::default() });
    for hour in 0..400u64 {
        it.add(1);
        assert!(it.log().len() <= 10, "{:?}", it.leader.numbers());
        assert!(it.history().into_iter().eq(hour.saturating_sub(167)..=hour), "after {hour} hours");
        it.leader.wait(HOUR);
    }
}

#[test]
fn a_manifest_that_has_expired_as_a_whole_goes_without_the_store() {
    let mut it = Archiving::new(SettingsChange { segment_bytes: UNMERGED, ..Default::default() });
    it.add(30);
    assert_eq!(it.leader.catalog.manifests(PARTITION).count(), 1);
    it.leader.wait(8 * 24 * HOUR);
    assert_eq!((it.log(), it.leader.record().start), (vec![], Offset(300)));
}

#[test]
fn segments_that_may_yet_be_merged_stay_in_the_catalog() {
    let mut it = Archiving::new(SettingsChange::default());
    (0..7).for_each(|_| it.add(1));
    assert_eq!(it.leader.numbers(), [0, 1, 2, 3, 4, 5, 6]);
}

#[test]
fn a_topic_that_becomes_compacted_gets_its_whole_history_back() {
    let mut it = Archiving::new(SettingsChange { segment_bytes: UNMERGED, ..Default::default() });
    it.add(60);
    it.alter(SettingsChange { compact: Some(true), ..Default::default() });
    assert_eq!((it.leader.numbers(), it.leader.record().upkeep.compacted_to), ((0..60).collect(), Offset(600)));

    it.alter(SettingsChange { compact: Some(false), ..Default::default() });
    it.add(10);
    let archived: Vec<_> =
        it.leader.catalog.manifests(PARTITION).map(|it| it.manifest().unwrap().first_segment).collect();
    assert_eq!(archived, [60], "what has been compacted is counted by its objects");
}

#[test]
fn nothing_is_archived_while_a_node_of_the_first_release_may_run() {
    let mut it = Archiving::new(SettingsChange { segment_bytes: UNMERGED, ..Default::default() });
    it.leader.catalog.apply(Change::Counters(Counters { format: 1, ..it.leader.catalog.counters() }));
    it.add(30);
    assert_eq!(it.log().len(), 30);
    it.leader.run(Command::RaiseFormat { format: Release::FORMAT });
    it.work();
    assert_eq!((it.log().len(), it.history()), (6, (0..30).collect()));
}

#[test]
fn an_object_inside_a_manifest_can_be_given_up() {
    let mut it = Archiving::new(SettingsChange { segment_bytes: UNMERGED, ..Default::default() });
    it.add(30);
    let manifest = it.leader.catalog.manifests(PARTITION).next().cloned().unwrap();
    let segments: Vec<_> = it.listed(&manifest).into_iter().take_while(|segment| segment.id <= id(15)).collect();
    let salvages = vec![Salvage { segment: id(15), was: segments.last().unwrap().seal, seal: Seal::default() }];
    let reopen = |recalled| Command::Reopen { partition: PARTITION, salvages: salvages.clone(), recalled };
    let written_by = manifest.object.unwrap().claim;
    it.leader.rejection(reopen(Vec::new()));
    it.leader.rejection(reopen(vec![Recalled { manifest: written_by, segments: segments[1..].to_vec() }]));
    it.leader.run(reopen(vec![Recalled { manifest: written_by, segments }]));
    it.work();
    assert_eq!(it.leader.record().upkeep.holes, [Offset(150)..Offset(160)]);
    assert!(it.history().into_iter().eq((0..30).filter(|number| *number != 15)));
    assert_eq!(it.leader.catalog.manifests(PARTITION).count(), 2, "none spans the hole");
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn retention_by_size_and_deletions_keep_just_what_they_would_without_a_manifest(
        steps in prop::collection::vec((1..40u64, 1..80u64, 0..30u64), 1..6),
    ) {
        let mut it = Archiving::new(SettingsChange { segment_bytes: UNMERGED, ..Default::default() });
        let (mut first, mut end, mut kept) = (0, 0, u64::MAX);
        for (added, limit, deleted) in steps {
            it.add(added);
            end += added;
            first = end.saturating_sub(kept).max(first);
            it.alter(SettingsChange { retention_bytes: Some(limit * SEGMENT_BYTES), ..Default::default() });
            (kept, first) = (limit, end.min(end.saturating_sub(limit).max(first) + deleted));
            it.leader.run(Command::MoveStart { partition: PARTITION, start: Offset(10 * first) });
            it.work();
            prop_assert_eq!(it.history(), Vec::from_iter(first..end));
            let stored_bytes: u64 = it.log().iter().map(|segment| segment.seal.unwrap().size_bytes).sum();
            prop_assert_eq!(stored_bytes, (end - first) * SEGMENT_BYTES);
        }
    }
}
