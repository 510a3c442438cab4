//! What becomes of sealed segments. Segment `n` holds the offsets from `10n` to `10n + 10`.

use tidelog_proto::{
    ClaimId, EntryId, LogKind, Offset, SegmentId, SettingsChange, SubscriptionId, SubscriptionSettings, TopicId,
};

use super::*;
use crate::{Attachment, Claim, Floor, Object, ObjectName, Salvage, Seal, Segment, Upkeep, Work};

pub(super) const PARTITION: PartitionId = PartitionId(1);
const EPOCH: Epoch = Epoch(1);
pub(super) const SEGMENT_BYTES: u64 = 1000;
pub(super) const HOUR: Duration = Duration::from_secs(3600);

pub(super) fn id(number: u64) -> SegmentId {
    SegmentId { partition: PARTITION, log: LogKind::Messages, number }
}

pub(super) fn with_topic(change: SettingsChange, store: Option<&str>) -> Leader {
    let mut leader = Leader::with_brokers(1);
    let settings = TopicSettings::default().with(change).unwrap();
    leader.run(Command::CreateTopic { name: "orders".into(), settings, token: 1, kafka: Default::default() });
    store.into_iter().for_each(|url| leader.run(Command::SetStore { url: url.into() }));
    leader
}

pub(super) fn with_store(change: SettingsChange) -> Leader {
    with_topic(change, Some("s3://bucket"))
}

impl Leader {
    pub(super) fn record(&self) -> &Partition {
        self.catalog.partition(PARTITION).unwrap()
    }

    pub(super) fn numbers(&self) -> Vec<u64> {
        self.catalog.log(PARTITION, LogKind::Messages).map(|segment| segment.id.number).collect()
    }

    pub(super) fn claims(&self) -> Vec<Claim> {
        self.catalog.claims().cloned().collect()
    }

    fn open_next(&mut self) -> SegmentId {
        let (id, epoch) = (self.record().next_segment(LogKind::Messages), self.record().epoch);
        self.run(Command::OpenSegment { id, epoch, ensemble: BOOKIES.into() });
        id
    }

    fn seal_next(&mut self) {
        let id = self.open_next();
        let (first_offset, appended_at) = (Offset(10 * id.number), self.time);
        let offsets = Seal { first_offset, next_offset: first_offset + 10, ..Seal::default() };
        let seal = Seal { end: EntryId(10), appended_at, size_bytes: SEGMENT_BYTES, ..offsets };
        self.run(Command::SealSegment { id, epoch: EPOCH, seal });
    }

    fn cover(&mut self) {
        let (segment, covered) = (self.record().next_segment(LogKind::State), self.record().next_segments[0]);
        self.run(Command::RecordCheckpoint { segment, entry: EntryId(0), covered, keep_from: None, epoch: EPOCH });
        self.wait(TICK);
    }

    pub(super) fn add(&mut self, segments: u64) {
        (0..segments).for_each(|_| self.seal_next());
        self.cover();
    }

    /// The command that a claim's holder sends once it has written one object for all its segments.
    pub(super) fn stored(&self, claim: &Claim, object: Object) -> Command {
        let (first, last) = claim.segments.clone().into_inner();
        let [oldest, newest] = [first, last].map(|number| self.catalog.segment(id(number)).unwrap().seal.unwrap());
        let seal = Seal { first_offset: oldest.first_offset, ..newest };
        Command::StoreObject {
            claim: claim.id,
            partition: PARTITION,
            first,
            last,
            seal,
            object: Object { claim: claim.id, ..object },
            carrier: None,
        }
    }

    /// Creates a subscription whose floor in the first partition is `offset`.
    pub(super) fn subscribe(&mut self, offset: u64, is_temporary: bool) -> SubscriptionId {
        let id = SubscriptionId(self.catalog.counters().last_subscription.0 + 1);
        let (name, settings) = (format!("s{id}"), Box::new(SubscriptionSettings::new("orders", "s")));
        let worker = is_temporary.then_some(Attachment { broker: NodeId(1), token: 1 });
        let starts = [(PARTITION, Offset(offset))].into();
        self.run(
            SubscriptionCommand::Create { topic: TopicId(1), name, settings, token: id.0, starts, worker, sqs: None }
                .into(),
        );
        id
    }

    pub(super) fn raise_floor(&mut self, subscription: SubscriptionId, offset: u64) {
        let floor = Floor { generation: 0, offset: Offset(offset) };
        self.run(SubscriptionCommand::RaiseFloor { partition: PARTITION, subscription, floor }.into());
        self.wait(TICK);
    }

    pub(super) fn finish_uploads(&mut self) {
        for claim in self.claims().iter().filter(|claim| claim.work == Work::Upload) {
            self.run(self.stored(claim, Object::default()));
        }
        self.wait(TICK);
    }
}

#[test]
fn a_segment_is_tiered_only_once_a_checkpoint_covers_it() {
    let mut leader = with_store(SettingsChange::default());
    leader.seal_next();
    leader.wait(HOUR);
    assert_eq!(leader.claims(), []);
    leader.cover();
    assert_eq!(leader.claims().len(), 1);
    leader.finish_uploads();
    assert_eq!(leader.catalog.segment(id(0)).unwrap().ensemble, []);
    assert_eq!((leader.catalog.tiered_end(leader.record()), leader.claims()), (Offset(10), vec![]));
}

#[test]
fn nothing_is_recorded_under_a_revoked_claim_and_its_object_is_dead() {
    let mut leader = with_store(SettingsChange::default());
    leader.add(1);
    let claim = leader.claims().remove(0);
    let name = ObjectName::new(id(0), claim.id);
    assert!(!name.is_dead(&leader.catalog));
    leader.lose(claim.bookie);
    leader.wait(TICK);
    leader.rejection(leader.stored(&claim, Object::default()));
    assert!(name.is_dead(&leader.catalog));
    assert!(!ObjectName { claim: ClaimId(99), ..name }.is_dead(&leader.catalog), "the catalog may be stale");

    let second = leader.claims().remove(0);
    assert_ne!(second.bookie, claim.bookie);
    leader.finish_uploads();
    assert!(!ObjectName { claim: second.id, ..name }.is_dead(&leader.catalog));
}

#[test]
fn an_upload_must_match_the_seal() {
    let mut leader = with_store(SettingsChange::default());
    leader.add(1);
    let mut short = leader.stored(&leader.claims()[0], Object::default());
    if let Command::StoreObject { seal, .. } = &mut short {
        seal.end = EntryId(9);
    }
    leader.rejection(short);
}

#[test]
fn a_failed_upload_is_tried_again_after_a_pause_and_shows_until_then() {
    let mut leader = with_store(SettingsChange::default());
    leader.add(1);
    leader.run(Command::EndClaim { claim: leader.claims()[0].id, result: Err("503".into()) });
    leader.wait(TICK);
    assert_eq!((leader.claims().len(), &*leader.catalog.store().problem), (0, "503"));
    leader.wait(TICK * 50);
    assert_eq!((leader.claims().len(), &*leader.catalog.store().problem), (1, "503"));
    leader.finish_uploads();
    assert_eq!(leader.catalog.store().problem, "");
}

#[test]
fn a_rewrite_that_always_fails_is_tried_ever_more_rarely() {
    let mut leader = with_store(SettingsChange::default());
    leader.add(8);
    leader.finish_uploads();
    for _ in 0..3600 {
        leader.wait(TICK * 10);
        for claim in leader.claims() {
            leader.run(Command::EndClaim { claim: claim.id, result: Err("damaged".into()) });
        }
    }
    assert_eq!((leader.catalog.store().broken_claims, &*leader.catalog.store().problem), (9, "damaged"));
    leader.run(Command::erase(TopicId(1)));
    leader.wait(TICK);
    assert_eq!(leader.catalog.store().problem, "");
}

#[test]
fn claims_are_bounded_and_the_rest_follow() {
    let mut leader = with_store(SettingsChange { segment_bytes: Some(4096), ..SettingsChange::default() });
    leader.add(60);
    assert_eq!(leader.claims().len(), 48);
    leader.finish_uploads();
    leader.finish_uploads();
    assert_eq!(leader.catalog.tiered_end(leader.record()), Offset(600));
}

#[test]
fn retention_by_age_empties_an_idle_partition_without_a_store() {
    let mut leader = with_topic(SettingsChange { retention: Some(HOUR), ..SettingsChange::default() }, None);
    leader.add(1);
    leader.wait(HOUR / 2);
    leader.add(1);
    leader.wait(HOUR / 2);
    assert_eq!((leader.numbers(), leader.record().start), (vec![1], Offset(10)));
    leader.wait(HOUR / 2);
    assert_eq!((leader.numbers(), leader.record().start), (vec![], Offset(20)));
    leader.add(1);
    assert_eq!(leader.numbers(), [2]);
}

#[test]
fn a_subscription_holds_back_retention_by_age_and_not_by_size() {
    let mut leader = with_topic(SettingsChange { retention: Some(HOUR), ..SettingsChange::default() }, None);
    let (topic, partition, subscription) = (TopicId(1), leader.record().id, SubscriptionId(1));
    let (name, settings) = ("s".to_owned(), Box::new(SubscriptionSettings::new("t", "s")));
    leader.run(
        SubscriptionCommand::Create { topic, name, settings, token: 1, starts: [].into(), worker: None, sqs: None }
            .into(),
    );
    leader.add(4);
    let mut kept_with = |generation, offset| {
        let floor = Floor { generation, offset: Offset(offset) };
        leader.run(SubscriptionCommand::RaiseFloor { partition, subscription, floor }.into());
        leader.wait(2 * HOUR);
        leader.numbers().len()
    };
    // A floor of another generation is from before or after a seek, and does not count.
    assert_eq!([kept_with(0, 9), kept_with(0, 10), kept_with(1, 40)], [4, 3, 3]);
    let change = SettingsChange { retention_bytes: Some(SEGMENT_BYTES), ..SettingsChange::default() };
    leader.run(Command::UpdateTopic { topic, change, kafka: Default::default() });
    leader.wait(TICK);
    assert_eq!(leader.numbers(), [3]);
}

#[test]
fn a_temporary_subscription_holds_settled_messages_back_and_never_lets_any_go() {
    let mut leader = with_topic(SettingsChange { drop_settled: Some(true), ..SettingsChange::default() }, None);
    leader.add(3);
    let temporary = leader.subscribe(20, true);
    leader.wait(TICK);
    assert_eq!(leader.record().start, Offset(0));
    let durable = leader.subscribe(0, false);
    leader.raise_floor(durable, 30);
    assert_eq!(leader.record().start, Offset(20));
    leader.raise_floor(temporary, 30);
    assert_eq!(leader.numbers(), [0; 0]);
}

#[test]
fn retention_goes_on_in_a_new_partition_once_the_subscription_that_held_it_is_deleted() {
    let mut leader = with_topic(SettingsChange { retention: Some(HOUR), ..SettingsChange::default() }, None);
    let subscription = leader.subscribe(0, false);
    // As in a partition that the topic has gained since.
    leader.catalog.apply(Change::FloorRemoved((PARTITION, subscription)));
    leader.add(1);
    (0..3).for_each(|_| leader.wait(HOUR));
    assert_eq!(leader.numbers(), [0]);
    leader.run(SubscriptionCommand::Erase { key: (TopicId(1), subscription) }.into());
    leader.wait(TICK);
    assert_eq!(leader.numbers(), [0; 0]);
}

#[test]
fn a_segments_age_does_not_go_by_the_clock_of_its_broker() {
    for appended_at in [Timestamp(0), Timestamp::MAX] {
        let mut leader = with_topic(SettingsChange { retention: Some(HOUR), ..SettingsChange::default() }, None);
        leader.wait(24 * HOUR);
        let (id, seal) = (leader.open_next(), Seal { end: EntryId(1), next_offset: Offset(1), ..Seal::default() });
        leader.run(Command::SealSegment { id, epoch: EPOCH, seal: Seal { appended_at, ..seal } });
        leader.cover();
        let kept = [HOUR / 2, HOUR / 2].map(|pause| (leader.wait(pause), leader.numbers().len()).1);
        assert_eq!(kept, [1, 0]);
    }
}

#[test]
fn an_undated_segment_from_the_future_goes_one_retention_later() {
    let mut leader = with_topic(SettingsChange { retention: Some(HOUR), ..SettingsChange::default() }, None);
    leader.add(1);
    let segment = leader.catalog.segment(id(0)).cloned().unwrap();
    let seal = segment.seal.map(|seal| Seal { appended_at: Timestamp::MAX, ..seal });
    leader.catalog.apply(Change::Segment(Segment { seal, sealed_at: None, ..segment }));
    let kept = [TICK, HOUR / 2, HOUR / 2].map(|pause| (leader.wait(pause), leader.numbers().len()).1);
    assert_eq!(kept, [1, 1, 0]);
}

#[test]
fn compaction_takes_only_what_every_subscription_has_settled() {
    let mut leader = with_store(SettingsChange { compact: Some(true), ..SettingsChange::default() });
    let subscription = leader.subscribe(0, false);
    leader.add(3);
    leader.finish_uploads();
    assert_eq!(leader.claims(), []);
    leader.raise_floor(subscription, 29);
    let claim = leader.claims().remove(0);
    assert_eq!((claim.work, claim.segments.clone()), (Work::Compact, 0..=1));

    // One that begins while the compaction runs is owed all that it finds.
    leader.subscribe(5, false);
    leader.rejection(leader.stored(&claim, Object::default()));
    leader.wait(TICK);
    assert_eq!((leader.numbers(), leader.claims()), (vec![0, 1, 2], vec![]));
}

#[test]
fn an_ensemble_grows_to_its_topics_replicas_and_a_late_request_adds_nobody() {
    let mut leader = with_topic(SettingsChange { replicas: Some(1), ..SettingsChange::default() }, None);
    leader.run(Command::OpenSegment { id: id(0), epoch: EPOCH, ensemble: vec![BOOKIES[0]] });
    leader.run(Command::SealSegment { id: id(0), epoch: EPOCH, seal: Seal { end: EntryId(1), ..Seal::default() } });
    let add = |members, place: usize| Command::AddMember { segment: id(0), members, new: BOOKIES[place] };
    leader.rejection(add(1, 1));
    let change = SettingsChange { replicas: Some(3), ..SettingsChange::default() };
    leader.run(Command::UpdateTopic { topic: TopicId(1), change, kafka: Default::default() });
    leader.run(add(1, 1));
    leader.rejection(add(1, 2));
    leader.run(add(2, 2));
    assert_eq!(leader.catalog.segment(id(0)).unwrap().ensemble, BOOKIES);
}

#[test]
fn retention_by_size_keeps_the_newest_bytes_and_revokes_claims_on_the_rest() {
    let mut leader = with_store(SettingsChange::default());
    leader.add(5);
    let change = SettingsChange { retention_bytes: Some(5 * SEGMENT_BYTES / 2), ..SettingsChange::default() };
    leader.run(Command::UpdateTopic { topic: TopicId(1), change, kafka: Default::default() });
    leader.wait(TICK);
    assert_eq!((leader.numbers(), leader.claims().len()), (vec![2, 3, 4], 3));
}

#[test]
fn eight_small_objects_become_one() {
    let mut leader = with_store(SettingsChange::default());
    leader.add(9);
    leader.finish_uploads();
    let claim = leader.claims().remove(0);
    assert_eq!((claim.work, claim.segments.clone()), (Work::Merge, 0..=7));
    leader.run(leader.stored(&claim, Object { level: 1, ..Object::default() }));
    leader.wait(TICK);
    assert_eq!((leader.numbers(), leader.claims()), (vec![7, 8], vec![]));
}

#[test]
fn a_compacted_topic_outlives_its_retention_and_is_compacted_again_when_a_grace_period_ends() {
    let change = SettingsChange { compact: Some(true), retention: Some(HOUR), ..SettingsChange::default() };
    let mut leader = with_store(change);
    leader.add(2);
    leader.finish_uploads();
    let claim = leader.claims().remove(0);
    assert_eq!((claim.work, claim.segments.clone()), (Work::Compact, 0..=1));
    leader.run(leader.stored(&claim, Object { oldest_tombstone: Some(leader.time), ..Object::default() }));
    leader.run(Command::EndClaim { claim: claim.id, result: Ok(Offset(20)) });
    let version = leader.catalog.version;
    leader.wait(HOUR * 23);
    assert_eq!((leader.numbers(), leader.catalog.version), (vec![1], version));
    leader.wait(HOUR);
    assert_eq!(leader.claims()[0].work, Work::Compact);
}

#[test]
fn a_filling_bookie_has_its_open_segments_sealed() {
    let mut leader = with_topic(SettingsChange::default(), None);
    leader.open_next();
    for (free_mib, seal_before) in [(1000, 0), (890, 0), (790, 1)] {
        let report = Report { writable: true, free_bytes: free_mib << 20, ..Report::default() };
        leader.health.insert(BOOKIES[0], Health::Up(registration(BOOKIES[0], NodeRole::Bookie), report));
        leader.wait(TICK);
        assert_eq!(leader.record().upkeep.seal_before, seal_before, "{free_mib}");
    }
}

#[test]
fn a_cluster_keeps_its_first_store() {
    let refusal = with_store(SettingsChange::default()).rejection(Command::SetStore { url: "s3://other".into() });
    assert!(refusal.message.contains("s3://bucket, not s3://other"), "{refusal}");
}

#[test]
fn reopening_leaves_holes_and_passes_over_offsets_that_may_have_been_given_out() {
    let mut leader = with_topic(SettingsChange::default(), None);
    leader.add(2);
    let (open, was) = (leader.open_next(), leader.catalog.segment(id(0)).unwrap().seal);
    let cut = Salvage { segment: id(0), was, seal: Seal { end: EntryId(4), next_offset: Offset(4), ..was.unwrap() } };
    let seal = Seal { end: EntryId(3), first_offset: Offset(20), next_offset: Offset(23), ..Seal::default() };
    let reopen = |salvages| Command::Reopen { partition: PARTITION, salvages, recalled: Vec::new() };
    leader.rejection(reopen(vec![Salvage { was: None, ..cut }]));
    leader.run(reopen(vec![cut, Salvage { segment: open, was: None, seal }]));

    let end = Offset(23) + Upkeep::JUMP;
    assert_eq!(leader.record().upkeep.holes, [Offset(4)..Offset(10), Offset(23)..end]);
    assert_eq!((leader.catalog.sealed_end(leader.record()), leader.record().epoch), (end, Epoch(2)));
    assert_eq!(leader.record().upkeep.losses, 1);
}

#[test]
fn a_second_loss_keeps_the_first_jump_and_takes_nothing_that_was_deleted_for_lost() {
    let mut leader = with_topic(SettingsChange::default(), None);
    let lose_open_segment = |leader: &mut Leader| {
        let salvages = vec![Salvage { segment: leader.open_next(), was: None, seal: Seal::default() }];
        leader.run(Command::Reopen { partition: PARTITION, salvages, recalled: Vec::new() });
        leader.catalog.sealed_end(leader.record())
    };
    leader.add(2);
    let start = lose_open_segment(&mut leader);
    leader.run(Command::MoveStart { partition: PARTITION, start });
    leader.wait(TICK);
    assert_eq!(leader.numbers(), [0; 0]);

    let end = lose_open_segment(&mut leader);
    assert_eq!((end, leader.record().count_messages(Offset(0)..end)), (start + Upkeep::JUMP, 20));
}

#[test]
fn tiering_records_and_commands_survive_the_wire() {
    let mut leader = with_store(SettingsChange::default());
    leader.add(3);
    let claims = leader.claims();
    let object =
        Object { size_bytes: 9, index_at: 7, level: 2, oldest_tombstone: Some(Timestamp(5)), ..Object::default() };
    let salvages = vec![Salvage { segment: leader.open_next(), was: None, seal: Seal::default() }];
    for command in [
        leader.stored(&claims[0], object),
        Command::EndClaim { claim: claims[1].id, result: Err("503".into()) },
        Command::EndClaim { claim: ClaimId(99), result: Ok(Offset(3)) },
        Command::RecordTurn { turn: crate::Turn { number: 3, token: 9 }, cleared_claim: ClaimId(2) },
        Command::SealNow { topic: TopicId(1) },
        Command::SealSoon { segment: salvages[0].segment },
        Command::SetStore { url: "s3://bucket".into() },
        Command::Reopen { partition: PARTITION, salvages, recalled: Vec::new() },
    ] {
        assert_eq!(Command::try_from(pb::Command::from(command.clone())).as_ref(), Ok(&command));
        leader.run(command);
        for change in leader.catalog.changes_since(&Catalog::default()) {
            assert_eq!(Change::try_from(pb::Change::from(change.clone())), Ok(change));
        }
    }
}

#[test]
fn a_start_inside_an_open_segment_lets_it_be_sealed_and_frees_only_whole_segments() {
    let mut leader = with_store(SettingsChange::default());
    let move_start = |start| Command::MoveStart { partition: PARTITION, start: Offset(start) };
    let state = |leader: &Leader| (leader.numbers(), leader.record().base().0, leader.record().start.0);
    leader.add(2);
    leader.run(move_start(25));
    leader.run(move_start(3));
    leader.wait(TICK);
    assert_eq!((state(&leader), leader.claims()), ((vec![], 20, 25), vec![]));

    leader.add(2);
    leader.finish_uploads();
    assert_eq!((state(&leader), leader.catalog.tiered_end(leader.record())), ((vec![2, 3], 20, 25), Offset(40)));
    leader.wait(24 * 8 * HOUR);
    assert_eq!(state(&leader), (vec![], 40, 40));
}

fn compactions(leader: &Leader) -> Vec<std::ops::RangeInclusive<u64>> {
    leader.claims().into_iter().filter(|claim| claim.work == Work::Compact).map(|claim| claim.segments).collect()
}

#[test]
fn no_segment_is_compacted_before_its_delay_is_over() {
    let mut leader =
        with_store(SettingsChange { compact: Some(true), compaction_delay: Some(HOUR), ..Default::default() });
    for _ in 0..2 {
        leader.add(1);
        leader.finish_uploads();
        assert_eq!(compactions(&leader), []);
        leader.wait(HOUR * 2 / 3);
    }
    assert_eq!(compactions(&leader), [0..=0]);
}

#[test]
fn a_partition_with_little_that_is_new_is_compacted_by_its_deadline() {
    let (dirty_percent, compaction_deadline) = (Some(90), Some(3 * HOUR));
    let mut leader =
        with_store(SettingsChange { compact: Some(true), dirty_percent, compaction_deadline, ..Default::default() });
    leader.add(1);
    leader.finish_uploads();
    leader.run(Command::EndClaim { claim: leader.claims()[0].id, result: Ok(Offset(10)) });
    leader.add(1);
    leader.finish_uploads();
    // Its first message may be an hour older than its seal.
    let due = [HOUR, HOUR].map(|pause| (leader.wait(pause), compactions(&leader)).1);
    assert_eq!(due, [vec![], vec![0..=1]]);
}
