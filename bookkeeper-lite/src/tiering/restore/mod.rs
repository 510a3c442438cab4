//! Makes a catalog for a new cluster out of what a lost one has left in its bucket.
//!
//! The newest snapshot gives topics, settings, groups and subscriptions, and no token, which may be revoked by now.
//! The objects are newer than it, so they decide which messages there are: where two overlap, the later claim wins, and
//! either would do. An object that is newer than the snapshot also has its topic's newer settings. Offsets, epochs,
//! segment numbers, claims and ids all go on after a jump, because the lost cluster may have given out more than the
//! bucket shows.

mod objects;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::BoxFuture;
use tidelog_env::Env;
use tidelog_metadata::{
    Catalog, Change, Counters, Marker, NodeRole, ObjectName, Partition, Seal, Segment, Snapshot, Store, Subscription,
    TakenTurn, Topic, Upkeep,
};
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::{
    ClaimId, ClusterId, Epoch, LogKind, Offset, PartitionId, Release, Timestamp, TopicId, TopicSettings,
};

use super::format::Index;

/// How far epochs, segment numbers and claims jump.
const JUMP: u64 = 1_000_000;

/// How far the ids of topics, partitions, groups and subscriptions jump. They outlive their owners in stored messages,
/// such as dead letters, and a store that was down for days has missed many.
const ID_JUMP: u64 = 1_000_000_000;

/// Far more than a reopening passes over, since some may have happened after the snapshot.
const OFFSET_JUMP: u64 = 10 * Upkeep::JUMP;

/// What a bucket can bring back. Nothing has been changed until [`Restored::commit`].
#[derive(Debug)]
pub struct Restored {
    /// The cluster that the bucket belongs to.
    pub lost_cluster: ClusterId,
    /// Where clients reached its brokers.
    pub lost_brokers: Vec<String>,
    /// The time of the snapshot that topics and settings come from, if there is one.
    pub snapshot_at: Option<Timestamp>,
    /// In order of topic and number.
    pub partitions: Vec<RestoredPartition>,
    /// What is wrong with each object that could not be used.
    pub problems: Vec<String>,
    catalog: Catalog,
}

/// What comes back of one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RestoredPartition {
    /// Its topic's name.
    pub topic: String,
    /// Its number there.
    pub number: u32,
    /// From its first offset to the end of its last object.
    pub offsets: Range<Offset>,
    /// Offsets that are known to have held messages, and that no object holds.
    pub lost: Vec<Range<Offset>>,
    /// Whatever was confirmed from this offset on is lost too. The bucket cannot tell how much that was.
    pub unknown_from: Offset,
    /// The snapshot shows a segment that was being written there, so that loss is all but certain.
    pub was_open: bool,
    /// The offset of the next message to be published.
    pub resumes_at: Offset,
}

impl Restored {
    /// Gives the bucket to a new cluster, which starts from this catalog when it forms.
    pub async fn commit(&self, env: &Env, bucket: &dyn Bucket) -> Result<(), BucketError> {
        // The turn first: should the old cluster be alive after all, this stops it from changing anything.
        let Store { turn, recoveries, .. } = *self.catalog.store();
        if !(TakenTurn { turn, recoveries }).take(bucket).await? {
            return Err(BucketError::Refused(format!(
                "{} has been changed while it was read, by a cluster that is not lost or by another recovery; stop that \
                 first",
                bucket.url()
            )));
        }
        Marker { cluster: self.catalog.counters().cluster, recovered: true }.write(bucket).await?;
        Snapshot { catalog: self.catalog.clone(), taken_at: env.clock.now().into() }.write(env, bucket).await.map(drop)
    }
}

/// Examines a bucket.
pub async fn restore(env: &Env, bucket: &dyn Bucket) -> Result<Restored, BucketError> {
    examine(env, bucket, true).await
}

/// The catalog that a recovery would start from, without the jumps: a read-only cluster gives nothing out.
pub fn rehearse(env: Env, bucket: Arc<dyn Bucket>) -> BoxFuture<'static, Result<Catalog, BucketError>> {
    Box::pin(async move {
        let Restored { catalog, problems, .. } = examine(&env, &*bucket, false).await?;
        problems.iter().for_each(|problem| tracing::warn!(problem, "an object is left out"));
        Ok(catalog)
    })
}

async fn examine(env: &Env, bucket: &dyn Bucket, jumps: bool) -> Result<Restored, BucketError> {
    // Before all else, so that `commit` fails if anything that is read here is changed afterwards.
    let last_turn = TakenTurn::newest(bucket).await?;
    let newest_name = Snapshot::newest_name(bucket).await?;
    let (snapshot, mut problems) = Snapshot::newest(bucket).await?;
    let listed: BTreeMap<_, _> = ObjectName::list(bucket, None).try_collect().await?;
    if snapshot.is_none() && listed.is_empty() {
        return Err(BucketError::Refused(format!("{} holds no cluster's data; check --store", bucket.url())));
    }
    let (snapshot_at, old) = snapshot.map_or_else(Default::default, |found| (Some(found.taken_at), found.catalog));
    let recoveries = last_turn.recoveries.max(newest_name.map_or(0, |(recoveries, _)| recoveries)) + 1;
    let mut draft = Draft::new(&old, ClusterId(env.random.next_u64().max(1)), recoveries);

    draft.jumps *= u64::from(jumps);
    let found = objects::find(bucket, &old, &listed, |index| draft.learn(index), &mut problems).await?;

    let last_claim = listed.keys().map(|name| name.claim).fold(old.store().last_claim, ClaimId::max);
    let store = Store { recoveries, last_claim, turn: last_turn.turn.next(env), ..Store::default() };
    let (catalog, partitions) = draft.finish(&old, found, store);
    let lost_brokers = old.nodes(NodeRole::Broker).map(|broker| broker.client_address.clone()).collect();
    Ok(Restored { lost_cluster: old.counters().cluster, lost_brokers, snapshot_at, partitions, problems, catalog })
}

/// The new catalog while it is being put together.
struct Draft {
    counters: Counters,
    /// Each name's newest topic, and under their ids those that are deleted.
    topics: BTreeMap<(String, Option<TopicId>), DraftTopic>,
    /// The keys of those that the snapshot has. A topic may have been restored under another name than its objects tell.
    keys: BTreeMap<TopicId, (String, Option<TopicId>)>,
    /// The version and the last claim of the snapshot.
    snapshot: Age,
    /// One, and one more for each recovery whose snapshots are all unusable, since that has jumped from the same place.
    jumps: u64,
}

/// The version of a catalog, and a claim. Objects of the first release have only the claim to tell their age by.
type Age = (u64, ClaimId);

#[derive(Default)]
struct DraftTopic {
    id: TopicId,
    settings: TopicSettings,
    /// Of the object that the settings come from. `None` while they are the snapshot's.
    settings_age: Option<Age>,
    /// Those of its partitions that are known, by number.
    partitions: BTreeMap<u32, PartitionId>,
}

impl Draft {
    fn new(old: &Catalog, cluster: ClusterId, recoveries: u32) -> Self {
        let key = |topic: &Topic| (topic.name.clone(), topic.deletion.map(|_| topic.id));
        let topics = old.kept_topics().map(|topic| {
            let partitions = (0..).zip(topic.partitions.clone()).collect();
            (key(topic), DraftTopic { id: topic.id, settings: topic.settings, settings_age: None, partitions })
        });
        Self {
            counters: Counters { cluster, format: Release::FORMAT, ..old.counters() },
            topics: topics.collect(),
            keys: old.kept_topics().map(|topic| (topic.id, key(topic))).collect(),
            snapshot: (old.version(), old.store().last_claim),
            jumps: recoveries.saturating_sub(old.store().recoveries).max(1).into(),
        }
    }

    /// Takes note of a topic, a partition or settings that are younger than the snapshot.
    fn learn(&mut self, Index(index): &Index) -> tidelog_proto::Result<()> {
        let settings: TopicSettings = index.settings.unwrap_or_default().try_into()?;
        let (id, partition) = (TopicId(index.topic), PartitionId(index.partition));
        let age = (index.catalog_version, ClaimId(index.claim));
        self.counters.last_topic = self.counters.last_topic.max(id);
        self.counters.last_partition = self.counters.last_partition.max(partition);
        let key = self.keys.get(&id).cloned().unwrap_or_else(|| (index.topic_name.clone(), None));
        let known = self.topics.entry(key).or_default();
        if known.id < id {
            *known = DraftTopic { id, settings, settings_age: Some(age), partitions: BTreeMap::new() };
        }
        if known.id == id {
            let partitions = known.settings.partitions.max(settings.partitions);
            let is_after_snapshot = age.0 > self.snapshot.0 || age.1 > self.snapshot.1;
            if known.settings_age.map_or(is_after_snapshot, |known| age > known) {
                (known.settings, known.settings_age) = (settings, Some(age));
            }
            known.settings.partitions = partitions;
            known.partitions.insert(index.partition_number, partition);
        }
        Ok(())
    }

    fn finish(mut self, old: &Catalog, found: Vec<Segment>, store: Store) -> (Catalog, Vec<RestoredPartition>) {
        let Counters { last_topic, last_partition, last_group, last_subscription, .. } = &mut self.counters;
        for last in [&mut last_topic.0, &mut last_partition.0, &mut last_group.0, &mut last_subscription.0] {
            *last += self.jumps * ID_JUMP;
        }
        let mut objects = BTreeMap::<_, Vec<_>>::new();
        found.into_iter().for_each(|segment| objects.entry(segment.id.partition).or_default().push(segment));
        let (mut catalog, mut report) = (Catalog::default(), Vec::new());
        for ((name, _), DraftTopic { id: topic, settings, partitions: known, .. }) in self.topics {
            let mut partitions = Vec::new();
            for number in 0..settings.partitions {
                let id = known.get(&number).copied().unwrap_or_else(|| {
                    self.counters.last_partition.0 += 1;
                    self.counters.last_partition
                });
                let record = old.partition(id).cloned().unwrap_or_else(|| Partition::new(id, topic, number));
                let objects = objects.remove(&id).unwrap_or_default();
                report.push(put_partition(&mut catalog, old, &name, record, objects, self.jumps));
                partitions.push(id);
            }
            let known =
                old.kept_topic(topic).map_or_else(|| Topic::new(topic, name, settings), |known| Topic::clone(known));
            catalog.apply(Change::Topic(Arc::new(Topic { settings, partitions, ..known })));
        }
        put_groups(&mut catalog, old);
        put_subscriptions(&mut catalog, old);
        catalog.apply(Change::Counters(self.counters));
        catalog.apply(Change::Store(Store { last_claim: ClaimId(store.last_claim.0 + self.jumps * JUMP), ..store }));
        (catalog, report)
    }
}

/// Groups come back without members. An offset beyond what was recovered lies in a hole, which readers pass over.
fn put_groups(catalog: &mut Catalog, old: &Catalog) {
    for group in old.groups() {
        catalog.apply(Change::Group(group.clone()));
        for (partition, offset) in old.kept_offsets_of(group.id) {
            if catalog.partition(partition).is_some() {
                catalog.apply(Change::Offset((group.id, partition), offset));
                catalog.apply(Change::Note((group.id, partition), old.note(group.id, partition).cloned()));
            }
        }
    }
}

/// Subscriptions come back at their floors, so what they had settled beyond those is delivered again.
fn put_subscriptions(catalog: &mut Catalog, old: &Catalog) {
    let all = old.kept_topics().flat_map(|topic| old.kept_subscriptions_of(topic.id));
    for subscription in all.filter(|subscription| !subscription.is_temporary) {
        let (topic, id) = subscription.key;
        let Some(topic) = catalog.kept_topic(topic).cloned() else { continue };
        catalog.apply(Change::Subscription(Arc::new(Subscription {
            workers: Vec::new(),
            ..Subscription::clone(subscription)
        })));
        for partition in topic.partitions.iter().filter(|it| old.floor(**it, id) != Default::default()) {
            catalog.apply(Change::Floor((*partition, id), old.floor(*partition, id)));
        }
    }
}

fn put_partition(
    catalog: &mut Catalog,
    old: &Catalog,
    topic: &str,
    record: Partition,
    mut objects: Vec<Segment>,
    jumps: u64,
) -> RestoredPartition {
    objects.sort_by_key(|segment| std::cmp::Reverse(segment.object.map(|object| object.claim)));
    // By first offset, to next offset.
    let mut taken = BTreeMap::new();
    let mut set_aside: Vec<_> = objects.extract_if(.., |it| record.upkeep.set_aside.contains(it)).collect();
    for segment in objects {
        let Seal { first_offset, next_offset, .. } = segment.seal.unwrap_or_default();
        let overlaps = taken.range(..next_offset).next_back().is_some_and(|(_, end)| *end > first_offset);
        if !overlaps && record.base() <= first_offset && first_offset < next_offset {
            taken.insert(first_offset, next_offset);
            // After a segment that is all deleted, the deleted messages that follow it would pass for lost ones.
            if next_offset > record.start {
                catalog.apply(Change::Segment(segment));
            } else if record.defers(&segment) {
                set_aside.push(segment);
            }
        }
    }

    let (id, base, start) = (record.id, record.base(), record.start);
    let tiered_end = taken.pop_last().map_or(start, |(_, end)| end.max(start));
    let known_end = tiered_end.max(old.sealed_end(&record));
    let resumes_at = known_end + jumps * OFFSET_JUMP;
    let newest = catalog.log(id, LogKind::Messages).next_back().map_or(0, |segment| segment.id.number);
    let is_tiered = |number| catalog.log(id, LogKind::Messages).any(|tiered| tiered.id.number >= number);
    let was_open = old.log(id, LogKind::Messages).any(|open| open.seal.is_none() && !is_tiered(open.id.number));
    let next_segments = record.next_segments.map(|number| number.max(newest) + jumps * JUMP);
    set_aside.sort_by_key(|segment| segment.id);
    let mut lost = lost_deferred(catalog, &record, &set_aside);
    lost.extend(without(catalog.gaps(id, base..known_end), std::slice::from_ref(&(base..start))));
    let lost = without(lost, &record.upkeep.holes);
    let Upkeep { compacted_to, holes, hidden, losses, mut deferrals, .. } =
        catalog.with_holes(record.clone(), resumes_at).upkeep;
    let losses = losses + jumps * JUMP;
    deferrals.retain(|id, _| old.kept_subscription((record.topic, *id)).is_some_and(|it| !it.is_temporary));
    let upkeep = Upkeep {
        covered: next_segments[0],
        compacted_to,
        holes,
        hidden,
        losses,
        deferrals,
        set_aside,
        ..Upkeep::default()
    };
    let (number, epoch) = (record.number, Epoch(record.epoch.0 + jumps * JUMP));
    catalog.apply(Change::Partition(Partition {
        owner: None,
        successor: None,
        epoch,
        next_segments,
        upkeep,
        ..record
    }));
    let (topic, offsets) = (topic.to_owned(), start..tiered_end);
    RestoredPartition { topic, number, offsets, lost, unknown_from: known_end, was_open, resumes_at }
}

/// The offsets before a partition's start that queues wait for, and that no object has.
fn lost_deferred(catalog: &Catalog, record: &Partition, set_aside: &[Segment]) -> Vec<Range<Offset>> {
    let held = set_aside.iter().chain(catalog.log(record.id, LogKind::Messages)).filter_map(|segment| segment.seal);
    let held: Vec<_> = held.map(|seal| seal.first_offset..seal.next_offset).collect();
    let all = || std::iter::once(Offset(0)..record.start).collect();
    let needless = without(all(), &record.deferred().cloned().collect::<Vec<_>>());
    without(without(all(), &needless), &held).into_iter().filter(|range| !range.is_empty()).collect()
}

/// What is left of `gaps` once `holes` are taken out.
fn without(gaps: Vec<Range<Offset>>, holes: &[Range<Offset>]) -> Vec<Range<Offset>> {
    holes.iter().fold(gaps, |gaps, hole| {
        let sides =
            gaps.into_iter().flat_map(|gap| [gap.start..gap.end.min(hole.start), gap.start.max(hole.end)..gap.end]);
        sides.filter(|side| !side.is_empty()).collect()
    })
}
