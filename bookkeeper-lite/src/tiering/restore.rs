//! Makes a catalog for a new cluster out of what a lost one has left in its bucket.
//!
//! The newest snapshot gives topics, settings, groups and subscriptions, and no token, which may be revoked by now.
//! The objects are newer than it, so they decide which messages there are: where two overlap, the later claim wins, and
//! either would do. Offsets, epochs, segment numbers and claims all go on after a jump, because the lost cluster may
//! have given out more than the bucket shows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use tidelog_env::Env;
use tidelog_env::bucket::{Bucket, BucketError};
use tidelog_metadata::{
    Catalog, Change, Counters, Marker, NodeRole, ObjectName, Partition, Seal, Segment, Snapshot, Store, Subscription,
    Topic, Upkeep,
};
use tidelog_proto::{ClaimId, ClusterId, Epoch, LogKind, Offset, PartitionId, Timestamp, TopicId, TopicSettings};

use super::format::{self, FOOTER_BYTES, Index, Unreadable};

/// How far epochs, segment numbers and claims jump.
const JUMP: u64 = 1_000_000;

/// Far more than a reopening passes over, since some may have happened after the snapshot.
const OFFSET_JUMP: u64 = 10 * Upkeep::JUMP;

const READS_AT_ONCE: usize = 32;

/// No index is this large: it would take a million blocks.
const INDEX_BYTES: u64 = 32 << 20;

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
    /// Offsets that are known to have held messages, and that no object holds. More may have followed them.
    pub lost: Vec<Range<Offset>>,
    /// The offset of the next message to be published.
    pub resumes_at: Offset,
}

impl Restored {
    /// Gives the bucket to a new cluster, which starts from this catalog when it forms.
    pub async fn commit(&self, env: &Env, bucket: &dyn Bucket) -> Result<(), BucketError> {
        // The marker first: should the old cluster be alive after all, this stops it from deleting anything.
        Marker { cluster: self.catalog.counters().cluster, recovered: true }.write(bucket).await?;
        Snapshot { catalog: self.catalog.clone(), taken_at: env.clock.now().into() }.write(env, bucket).await.map(drop)
    }
}

/// Examines a bucket.
pub async fn restore(env: &Env, bucket: &dyn Bucket) -> Result<Restored, BucketError> {
    let (snapshot, mut problems) = Snapshot::newest(bucket).await?;
    let listed: BTreeMap<_, _> = ObjectName::list(bucket).try_collect().await?;
    if snapshot.is_none() && listed.is_empty() {
        return Err(BucketError::Refused(format!("{} holds no cluster's data; check --store", bucket.url())));
    }
    let (snapshot_at, old) = snapshot.map_or_else(Default::default, |found| (Some(found.taken_at), found.catalog));
    let mut draft = Draft::new(&old, ClusterId(env.random.next_u64().max(1)));

    let is_whole = |segment: &&Segment| {
        let size_bytes = ObjectName::of(segment).and_then(|name| listed.get(&name).copied());
        size_bytes.is_some() && size_bytes == segment.object.map(|object| object.size_bytes)
    };
    let mut found: Vec<_> = old.segments().filter(is_whole).cloned().collect();
    let unknown = listed.iter().filter(|(name, _)| {
        let is_known = old.segment(name.segment).filter(is_whole).and_then(ObjectName::of) == Some(**name);
        !is_known && !name.is_dead(&old) && !old.is_partition_deleted(name.segment.partition)
    });
    let unknown: Vec<_> = unknown.map(|(name, size_bytes)| (*name, *size_bytes)).collect();
    let read = |(name, size_bytes)| async move { (name, read_index(bucket, name, size_bytes).await) };
    let mut indexes = stream::iter(unknown).map(read).buffered(READS_AT_ONCE);
    while let Some((name, index)) = indexes.next().await {
        match index.and_then(|index| draft.learn(&index).map(|()| index).map_err(|e| bucket.damaged(&name.path(), &e)))
        {
            Ok(index) => found.push(Segment {
                id: name.segment,
                epoch: Epoch(0),
                ensemble: Vec::new(),
                seal: Some(index.seal()),
                sealed_at: None,
                object: Some(index.object()),
            }),
            Err(BucketError::Damaged(problem)) => problems.push(problem),
            Err(error) => return Err(error),
        }
    }

    let last_claim = listed.keys().map(|name| name.claim).fold(old.store().last_claim, ClaimId::max);
    let (catalog, partitions) = draft.finish(&old, found, last_claim);
    let lost_brokers = old.nodes(NodeRole::Broker).map(|broker| broker.client_address.clone()).collect();
    Ok(Restored { lost_cluster: old.counters().cluster, lost_brokers, snapshot_at, partitions, problems, catalog })
}

async fn read_index(bucket: &dyn Bucket, name: ObjectName, size_bytes: u64) -> Result<Index, BucketError> {
    let path = &name.path();
    let cut_short = || bucket.damaged(path, &"it is cut short, or its footer is wrong");
    let last = |bytes: u64| async move {
        let start = size_bytes.checked_sub(bytes).filter(|_| bytes <= INDEX_BYTES).ok_or_else(cut_short)?;
        bucket.objects().get_range(path, start..size_bytes).await.map_err(|error| bucket.explain(error))
    };
    let index_bytes = format::index_bytes(&last(FOOTER_BYTES).await?).ok_or_else(cut_short)?;
    let index = Index::decode(&last(index_bytes).await?, name).map_err(|problem| match problem {
        // Leaving it out would have the new cluster delete it.
        Unreadable::Version(_) => BucketError::Refused(format!("cannot read {}/{path}: {problem}", bucket.url())),
        Unreadable::Damaged(_) => bucket.damaged(path, &problem),
    })?;
    if index.object().size_bytes == size_bytes { Ok(index) } else { Err(cut_short()) }
}

/// The new catalog while it is being put together.
struct Draft {
    counters: Counters,
    /// A name's newest topic, with the ids of those of its partitions that are known.
    topics: BTreeMap<String, (TopicId, TopicSettings, BTreeMap<u32, PartitionId>)>,
}

impl Draft {
    fn new(old: &Catalog, cluster: ClusterId) -> Self {
        let topics =
            old.topics().map(|t| (t.name.clone(), (t.id, t.settings, (0..).zip(t.partitions.clone()).collect())));
        Self { counters: Counters { cluster, ..old.counters() }, topics: topics.collect() }
    }

    /// Takes note of a topic or partition that is younger than the snapshot.
    fn learn(&mut self, Index(index): &Index) -> tidelog_proto::Result<()> {
        let settings: TopicSettings = index.settings.unwrap_or_default().try_into()?;
        let (topic, partition) = (TopicId(index.topic), PartitionId(index.partition));
        self.counters.last_topic = self.counters.last_topic.max(topic);
        self.counters.last_partition = self.counters.last_partition.max(partition);
        let known = self.topics.entry(index.topic_name.clone()).or_default();
        if known.0 < topic {
            *known = (topic, settings, BTreeMap::new());
        }
        if known.0 == topic {
            known.1.partitions = known.1.partitions.max(settings.partitions);
            known.2.insert(index.partition_number, partition);
        }
        Ok(())
    }

    fn finish(mut self, old: &Catalog, found: Vec<Segment>, last_claim: ClaimId) -> (Catalog, Vec<RestoredPartition>) {
        let mut objects = BTreeMap::<_, Vec<_>>::new();
        found.into_iter().for_each(|segment| objects.entry(segment.id.partition).or_default().push(segment));
        let (mut catalog, mut report) = (Catalog::default(), Vec::new());
        for (name, (topic, settings, known)) in self.topics {
            let mut partitions = Vec::new();
            for number in 0..settings.partitions {
                let id = known.get(&number).copied().unwrap_or_else(|| {
                    self.counters.last_partition.0 += 1;
                    self.counters.last_partition
                });
                let record = old.partition(id).cloned().unwrap_or_else(|| Partition::new(id, topic, number));
                report.push(put_partition(&mut catalog, old, &name, record, objects.remove(&id).unwrap_or_default()));
                partitions.push(id);
            }
            let known = old.topic(topic).map_or_else(|| Topic::new(topic, name, settings), |known| Topic::clone(known));
            catalog.apply(Change::Topic(Arc::new(Topic { settings, partitions, ..known })));
        }
        put_groups(&mut catalog, old);
        put_subscriptions(&mut catalog, old);
        catalog.apply(Change::Counters(self.counters));
        let (recoveries, last_claim) = (old.store().recoveries + 1, ClaimId(last_claim.0 + JUMP));
        catalog.apply(Change::Store(Store { recoveries, last_claim, ..Store::default() }));
        (catalog, report)
    }
}

/// Groups come back without members. An offset beyond what was recovered lies in a hole, which readers pass over.
fn put_groups(catalog: &mut Catalog, old: &Catalog) {
    for group in old.groups() {
        catalog.apply(Change::Group(group.clone()));
        for (partition, offset) in old.offsets_of(group.id) {
            if catalog.partition(partition).is_some() {
                catalog.apply(Change::Offset((group.id, partition), offset));
                catalog.apply(Change::Note((group.id, partition), old.note(group.id, partition).cloned()));
            }
        }
    }
}

/// Subscriptions come back at their floors, so what they had settled beyond those is delivered again.
fn put_subscriptions(catalog: &mut Catalog, old: &Catalog) {
    for subscription in old.subscriptions().filter(|subscription| !subscription.is_temporary) {
        let (topic, id) = subscription.key;
        let Some(topic) = catalog.topic(topic).cloned() else { continue };
        catalog.apply(Change::Subscription(Arc::new(Subscription {
            workers: Vec::new(),
            ..Subscription::clone(subscription)
        })));
        topic.partitions.iter().for_each(|it| catalog.apply(Change::Floor((*it, id), old.floor(*it, id))));
    }
}

fn put_partition(
    catalog: &mut Catalog,
    old: &Catalog,
    topic: &str,
    record: Partition,
    mut objects: Vec<Segment>,
) -> RestoredPartition {
    objects.sort_by_key(|segment| std::cmp::Reverse(segment.object.map(|object| object.claim)));
    // By first offset, to next offset.
    let mut taken = BTreeMap::new();
    for segment in objects {
        let Seal { first_offset, next_offset, .. } = segment.seal.unwrap_or_default();
        let overlaps = taken.range(..next_offset).next_back().is_some_and(|(_, end)| *end > first_offset);
        if !overlaps && record.base() <= first_offset && first_offset < next_offset {
            taken.insert(first_offset, next_offset);
            catalog.apply(Change::Segment(segment));
        }
    }

    let (id, base, start) = (record.id, record.base(), record.start);
    let tiered_end = taken.pop_last().map_or(start, |(_, end)| end.max(start));
    let known_end = tiered_end.max(old.sealed_end(&record));
    let resumes_at = known_end + OFFSET_JUMP;
    let newest = catalog.log(id, LogKind::Messages).next_back().map_or(0, |segment| segment.id.number);
    let next_segments = record.next_segments.map(|number| number.max(newest) + JUMP);
    let lost =
        without(without(catalog.gaps(id, base..known_end), &record.upkeep.holes), std::slice::from_ref(&(base..start)));
    let holes = catalog.gaps(id, base..resumes_at);
    let Upkeep { compacted_to, hidden, losses, .. } = record.upkeep;
    let losses = losses + JUMP;
    let upkeep = Upkeep { covered: next_segments[0], compacted_to, holes, hidden, losses, ..Upkeep::default() };
    let (number, epoch) = (record.number, Epoch(record.epoch.0 + JUMP));
    catalog.apply(Change::Partition(Partition {
        owner: None,
        successor: None,
        epoch,
        next_segments,
        upkeep,
        ..record
    }));
    RestoredPartition { topic: topic.to_owned(), number, offsets: start..tiered_end, lost, resumes_at }
}

/// What is left of `gaps` once `holes` are taken out.
fn without(gaps: Vec<Range<Offset>>, holes: &[Range<Offset>]) -> Vec<Range<Offset>> {
    holes.iter().fold(gaps, |gaps, hole| {
        let sides =
            gaps.into_iter().flat_map(|gap| [gap.start..gap.end.min(hole.start), gap.start.max(hole.end)..gap.end]);
        sides.filter(|side| !side.is_empty()).collect()
    })
}
