//! The catalog: all that the metadata service knows, as one immutable value.
//!
//! Its maps share structure, so a copy costs nothing and the difference between two related catalogs costs about as
//! much as it is large. That difference, a list of [`Change`]s, is the one currency of this crate: the Raft log holds
//! it, a snapshot is the difference from nothing, and a watcher is sent the difference from what it last saw.

mod carriers;
mod deferrals;
mod deletions;
mod followed;
mod groups;
mod growth;
mod kafka;
mod nodes;
mod offsets;
mod records;
mod share_groups;
mod shares;
mod sqs;
mod subscriptions;
#[cfg(test)]
mod tests;
mod tiering;
mod tiers;
mod tokens;
mod transactions;
mod zones;

use std::ops::Range;
use std::sync::Arc;

use imbl::ordmap::DiffItem;
use imbl::{OrdMap, OrdSet};
use tidelog_proto::access::Digest;
use tidelog_proto::{
    ClaimId, GroupId, LogKind, NodeId, Offset, PartitionId, ProducerId, Release, SegmentId, SubscriptionId, TopicId,
    TopicSettings,
};

pub use self::deferrals::Deferral;
pub(crate) use self::deletions::Deleted;
pub use self::deletions::Deletion;
use self::deletions::Deletions;
pub use self::groups::{Attachment, Group, GroupMember, MemberKey, Terms};
pub use self::growth::Growth;
use self::kafka::KafkaRecords;
pub use self::kafka::{KafkaEdit, KafkaTerms, Note, Roster, Seat};
pub use self::nodes::{Node, NodeRole, Registration};
pub use self::records::{Counters, Mirror, Partition, Seal, Segment, Topic, majority_of};
pub use self::share_groups::{ShareEdit, ShareGroup};
pub use self::shares::Share;
use self::shares::Shares;
pub use self::sqs::{MoveState, MoveTarget, MoveTask, SqsRecord};
pub use self::subscriptions::{Floor, FormerFilter, Sleeper, Sleepers, Subscription, SubscriptionKey};
pub use self::tiering::{Claim, Manifest, Object, Store, Turn, Upkeep, Work};
use self::tiers::Tiers;
pub use self::tokens::Credential;
use self::transactions::TransactionRecords;
pub use self::transactions::{COORDINATORS, Pending, PendingOffsets};

/// One record that is written or removed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each puts or removes the record that it names")]
pub enum Change {
    Counters(Counters),
    Node(Node),
    NodeRemoved(NodeId),
    Progress(NodeId, u64),
    Topic(Arc<Topic>),
    TopicRemoved(TopicId),
    Partition(Partition),
    PartitionRemoved(PartitionId),
    Segment(Segment),
    SegmentRemoved(SegmentId),
    Store(Store),
    Claim(Claim),
    ClaimRemoved(ClaimId),
    Group(Arc<Group>),
    GroupRemoved(GroupId),
    Member(Arc<GroupMember>),
    MemberRemoved(MemberKey),
    Offset((GroupId, PartitionId), Offset),
    OffsetRemoved((GroupId, PartitionId)),
    Commit((GroupId, PartitionId), Option<Offset>),
    Roster(GroupId, Option<Arc<Roster>>),
    Note((GroupId, PartitionId), Option<Note>),
    Subscription(Arc<Subscription>),
    SubscriptionRemoved(SubscriptionKey),
    Floor((PartitionId, SubscriptionId), Floor),
    FloorRemoved((PartitionId, SubscriptionId)),
    ShareGroup(String, Option<Arc<ShareGroup>>),
    Token(Arc<Credential>),
    TokenRemoved(Digest),
    Pending(ProducerId, Option<Arc<Pending>>),
}

/// Topics, nodes, owners, segments, claims, groups, subscriptions and tokens at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    /// Rises with every committed proposal that changes something.
    pub(crate) version: u64,
    counters: Counters,
    nodes: OrdMap<NodeId, Node>,
    progress: OrdMap<NodeId, u64>,
    topics: OrdMap<TopicId, Arc<Topic>>,
    topic_names: OrdMap<String, TopicId>,
    deletions: Deletions,
    /// Large records are behind pointers: half of a map's slots are empty, and each change copies some of the others.
    partitions: OrdMap<PartitionId, Arc<Partition>>,
    shares: Shares,
    segments: OrdMap<SegmentId, Arc<Segment>>,
    tiers: Tiers,
    store: Store,
    claims: OrdMap<ClaimId, Claim>,
    groups: OrdMap<GroupId, Arc<Group>>,
    group_names: OrdMap<String, GroupId>,
    members: OrdMap<MemberKey, Arc<GroupMember>>,
    offsets: OrdMap<(GroupId, PartitionId), Offset>,
    commits: OrdMap<(GroupId, PartitionId), Offset>,
    kafka: KafkaRecords,
    subscriptions: OrdMap<SubscriptionKey, Arc<Subscription>>,
    with_workers: OrdSet<SubscriptionKey>,
    with_moves: OrdSet<SubscriptionKey>,
    /// A subscription has one in each partition of its topic.
    queues: usize,
    floors: OrdMap<(PartitionId, SubscriptionId), Floor>,
    share_groups: OrdMap<String, Arc<ShareGroup>>,
    tokens: OrdMap<Digest, Arc<Credential>>,
    transactions: TransactionRecords,
}

impl Catalog {
    /// A later catalog has a higher version.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The cluster's id, and the last ids that it has given out.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The newest data format that may be written: every node reads it.
    pub fn format(&self) -> u32 {
        self.counters.format.max(1)
    }

    /// A broker or bookie.
    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id)
    }

    /// The nodes of one role, in order of id.
    pub fn nodes(&self, role: NodeRole) -> impl Iterator<Item = &Node> {
        self.nodes.values().filter(move |node| node.role == role)
    }

    /// How far a bookie has said that it has written, which is not followed. One that starts with less has a disk that went back in time.
    pub fn progress_of(&self, bookie: NodeId) -> u64 {
        self.progress.get(&bookie).copied().unwrap_or_default()
    }

    /// A topic, by id, unless it is deleted.
    pub fn topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.kept_topic(id).filter(|topic| topic.deletion.is_none())
    }

    /// A topic, by name.
    pub fn topic_named(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topic(*self.topic_names.get(name)?)
    }

    /// All topics but that of the coordinators, in order of name.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topic_names.values().filter_map(|id| self.topic(*id))
    }

    /// A partition.
    pub fn partition(&self, id: PartitionId) -> Option<&Partition> {
        self.partitions.get(&id).map(Arc::as_ref)
    }

    /// The settings of a partition's topic.
    pub fn settings_of(&self, id: PartitionId) -> Option<TopicSettings> {
        Some(self.kept_topic(self.partition(id)?.topic)?.settings)
    }

    /// All partitions, in order of id.
    pub fn partitions(&self) -> impl ExactSizeIterator<Item = &Partition> {
        self.partitions.values().map(Arc::as_ref)
    }

    /// A segment.
    pub fn segment(&self, id: SegmentId) -> Option<&Segment> {
        self.segments.get(&id).map(Arc::as_ref)
    }

    /// All segments, in order of id.
    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.values().map(Arc::as_ref)
    }

    /// The segments of one log, oldest first.
    pub fn log(&self, partition: PartitionId, log: LogKind) -> impl DoubleEndedIterator<Item = &Segment> {
        self.log_from(SegmentId { partition, log, number: 0 })
    }

    /// The segments of one log from `first` on.
    pub fn log_from(&self, first: SegmentId) -> impl DoubleEndedIterator<Item = &Segment> {
        self.segments.range(first..=SegmentId { number: u64::MAX, ..first }).map(|(_, segment)| &**segment)
    }

    /// Whether a log has an open segment.
    pub fn is_open(&self, partition: PartitionId, log: LogKind) -> bool {
        self.log(partition, log).next_back().is_some_and(|newest| newest.seal.is_none())
    }

    /// Whether any of a partition's logs has.
    pub fn has_open_segment(&self, partition: PartitionId) -> bool {
        LogKind::OWNED.into_iter().any(|log| self.is_open(partition, log))
    }

    /// A partition's manifests, oldest first. None spans a hole, and apart from that there is seldom more than one.
    pub fn manifests(&self, partition: PartitionId) -> impl Iterator<Item = &Segment> {
        self.log(partition, LogKind::Messages).filter(|segment| segment.manifest().is_some())
    }

    /// The manifest whose numbers include that of `id`.
    pub fn manifest_with(&self, id: SegmentId) -> Option<&Segment> {
        self.log_from(id).next().filter(|next| next.manifest().is_some_and(|it| it.first_segment <= id.number))
    }

    /// The first sealed segment of a log for which `reaches` holds. It must hold for all later ones too.
    pub fn first_sealed(
        &self,
        partition: PartitionId,
        log: LogKind,
        reaches: impl Fn(&Seal) -> bool,
    ) -> Option<&Segment> {
        let at_or_after = |number| self.log_from(SegmentId { partition, log, number }).next();
        let (mut low, mut high) = (0, self.partition(partition)?.next_segment(log).number);
        while low < high {
            let middle = low.midpoint(high);
            match at_or_after(middle) {
                Some(Segment { id, seal: Some(seal), .. }) if !reaches(seal) => low = id.number + 1,
                _ => high = middle,
            }
        }
        at_or_after(low).filter(|segment| segment.seal.is_some())
    }

    /// The offset at which a partition's oldest open segment starts, or its next one will.
    pub fn sealed_end(&self, partition: &Partition) -> Offset {
        let sealed = self.log(partition.id, LogKind::Messages).rev().find_map(|segment| segment.seal);
        let after_holes = partition.upkeep.holes.last().map(|hole| hole.end);
        [sealed.map(|seal| seal.next_offset), after_holes].into_iter().flatten().fold(partition.base(), Offset::max)
    }

    /// The offset up to which all that a partition keeps is in the object store.
    pub fn tiered_end(&self, partition: &Partition) -> Offset {
        self.end_of_run(partition, Segment::is_tiered)
    }

    /// The offset up to which all that a partition keeps is in objects, wherever those are.
    pub fn objects_end(&self, partition: &Partition) -> Offset {
        self.end_of_run(partition, |segment| segment.object.is_some())
    }

    /// Where the partition's oldest segments end for which `belongs` holds, which it does for no open one.
    fn end_of_run(&self, partition: &Partition, belongs: fn(&Segment) -> bool) -> Offset {
        let end = match self.log(partition.id, LogKind::Messages).find(|segment| !belongs(segment)) {
            Some(Segment { seal: Some(seal), .. }) => seal.first_offset,
            _ => self.sealed_end(partition),
        };
        end.max(partition.start)
    }

    /// The offset before which a copy of a partition's messages may have some that compaction has removed. A compaction
    /// replaces objects before it reports how far it has got.
    pub fn compactable_end(&self, partition: &Partition) -> Offset {
        match self.settings_of(partition.id) {
            Some(settings) if settings.compact => self.objects_end(partition).max(partition.upkeep.compacted_to),
            _ => partition.upkeep.compacted_to,
        }
    }

    /// The parts of `offsets` that no sealed segment of a partition holds.
    pub fn gaps(&self, partition: PartitionId, offsets: Range<Offset>) -> Vec<Range<Offset>> {
        let seals = self.log(partition, LogKind::Messages).filter_map(|segment| segment.seal);
        let held =
            seals.map(|seal| seal.first_offset..seal.next_offset).chain(std::iter::once(offsets.end..offsets.end));
        let gaps = held.scan(offsets.start, |reached, held| Some(std::mem::replace(reached, held.end)..held.start));
        gaps.filter(|gap| !gap.is_empty()).collect()
    }

    /// A partition's record after a loss, with a hole for whatever no segment holds up to `end`. What had been deleted was
    /// not lost, and earlier holes stay, so that a reader from before the start is told how many messages it has missed.
    pub fn with_holes(&self, mut partition: Partition, end: Offset) -> Partition {
        let oldest = self.log(partition.id, LogKind::Messages).find_map(|segment| segment.seal);
        let base = oldest.map_or(end, |seal| seal.first_offset).min(partition.start);
        let earlier = partition.upkeep.holes.iter().filter(|hole| hole.start < base);
        let earlier = earlier.map(|hole| hole.start..hole.end.min(base));
        partition.upkeep.holes = earlier.chain(self.gaps(partition.id, base..end)).collect();
        partition.upkeep.hidden = partition.start - base;
        partition
    }

    /// The cluster's object store.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// A claim that has not ended.
    pub fn claim(&self, id: ClaimId) -> Option<&Claim> {
        self.claims.get(&id)
    }

    /// The claims that have not ended, oldest first. There are a few for each bookie at most.
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values()
    }

    /// Whether a claim has certainly ended, as opposed to not been granted yet. Holds however stale this is.
    pub fn has_ended(&self, id: ClaimId) -> bool {
        id <= self.store.last_claim && self.claim(id).is_none()
    }

    /// Whether a claim's objects may be written: the leader has made sure, since it granted the claim, that the object
    /// store is this cluster's. Format 1 has no such step.
    pub fn is_cleared(&self, claim: &Claim) -> bool {
        claim.is_for_bookies || claim.id <= self.store.cleared_claim || self.format() < Release::FORMAT_2
    }

    /// Whether the partition has certainly been erased, as opposed to not created yet. Holds however stale this is.
    pub fn is_partition_deleted(&self, id: PartitionId) -> bool {
        id <= self.counters.last_partition && self.partition(id).is_none()
    }

    /// Whether the segment has certainly been deleted or archived, as opposed to not opened yet. Holds however stale this is.
    pub fn is_segment_deleted(&self, id: SegmentId) -> bool {
        match self.partition(id.partition) {
            Some(_) if self.segment(id).is_some() => false,
            Some(_) if id.log == LogKind::Objects => self.has_ended(carriers::claim_of(id)),
            Some(partition) => id < partition.next_segment(id.log),
            None => self.is_partition_deleted(id.partition),
        }
    }

    /// Whether anybody has been allowed to write the segment, by this catalog or an earlier one.
    pub fn has_begun(&self, id: SegmentId) -> bool {
        let is_being_written = id.log == LogKind::Objects && self.claim(carriers::claim_of(id)).is_some();
        is_being_written || self.segment(id).is_some() || self.is_segment_deleted(id)
    }

    /// How many records of each kind there are.
    pub(crate) fn sizes(&self) -> [(&'static str, usize); 10] {
        [
            ("nodes", self.nodes.len()),
            ("topics", self.topics.len()),
            ("partitions", self.partitions.len()),
            ("segments", self.segments.len()),
            ("groups", self.groups.len()),
            ("members", self.members.len()),
            ("offsets", self.offsets.len()),
            ("subscriptions", self.subscriptions.len()),
            ("floors", self.floors.len()),
            ("tokens", self.tokens.len()),
        ]
    }

    fn put_topic(&mut self, id: TopicId, new: Option<Arc<Topic>>) {
        self.recount_queues(id, new.as_ref().map_or(0, |topic| topic.partitions.len()));
        let old = match new.clone() {
            Some(new) => self.topics.insert(id, new),
            None => self.topics.remove(&id),
        };
        let [before, after] = [&old, &new].map(|it| it.as_ref()?.deletion);
        self.deletions.replace(Deleted::Topic(id), before, after);
        // Another topic may have taken the name already.
        if let Some(old) = old.filter(|old| self.topic_names.get(&old.name) == Some(&id)) {
            self.topic_names.remove(&old.name);
        }
        match new.filter(|new| new.deletion.is_none()) {
            Some(new) if new.name == COORDINATORS => self.transactions.coordinators = Some(id),
            Some(new) => drop(self.topic_names.insert(new.name.clone(), id)),
            None => {}
        }
    }

    fn put_partition(&mut self, id: PartitionId, new: Option<Partition>) {
        let old = self.partitions.get(&id).map(Arc::as_ref);
        self.shares.replace(old, new.as_ref());
        let [was_aside, is_aside] = [old, new.as_ref()].map(|it| it.into_iter().flat_map(|it| &it.upkeep.set_aside));
        self.tiers.replace(was_aside, is_aside);
        match new {
            Some(new) => self.partitions.insert(id, Arc::new(new)),
            None => self.partitions.remove(&id),
        };
    }

    /// Writes or removes one record.
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Counters(counters) => self.counters = counters,
            Change::Node(node) => drop(self.nodes.insert(node.id, node)),
            Change::NodeRemoved(id) => {
                self.nodes.remove(&id);
                self.progress.remove(&id);
            }
            Change::Progress(bookie, 0) => drop(self.progress.remove(&bookie)),
            Change::Progress(bookie, position) => drop(self.progress.insert(bookie, position)),
            Change::Topic(topic) => self.put_topic(topic.id, Some(topic)),
            Change::TopicRemoved(id) => self.put_topic(id, None),
            Change::Partition(partition) => self.put_partition(partition.id, Some(partition)),
            Change::PartitionRemoved(id) => self.put_partition(id, None),
            Change::Segment(segment) => {
                self.tiers.replace(self.segments.get(&segment.id).map(Arc::as_ref), [&segment]);
                self.segments.insert(segment.id, Arc::new(segment));
            }
            Change::SegmentRemoved(id) => self.tiers.replace(self.segments.remove(&id).as_deref(), None),
            Change::Store(store) => self.store = store,
            Change::Claim(claim) => drop(self.claims.insert(claim.id, claim)),
            Change::ClaimRemoved(id) => drop(self.claims.remove(&id)),
            Change::Group(group) => {
                self.group_names.insert(group.name.clone(), group.id);
                self.groups.insert(group.id, group);
            }
            Change::GroupRemoved(id) => {
                if let Some(group) = self.groups.remove(&id)
                    && self.group_names.get(&group.name) == Some(&id)
                {
                    self.group_names.remove(&group.name);
                }
            }
            Change::Member(member) => {
                self.kafka.count_member(self.members.insert(member.key, member.clone()).as_deref(), Some(&member))
            }
            Change::MemberRemoved(key) => self.kafka.count_member(self.members.remove(&key).as_deref(), None),
            Change::Offset(key, offset) => {
                self.offsets.insert(key, offset);
                self.drop_outdated_note(key);
            }
            Change::OffsetRemoved(key) => {
                self.offsets.remove(&key);
                self.commits.remove(&key);
                self.kafka.set_note(key, None);
            }
            Change::Commit(key, Some(offset)) => drop(self.commits.insert(key, offset)),
            Change::Commit(key, None) => drop(self.commits.remove(&key)),
            Change::Roster(group, roster) => self.kafka.set_roster(group, roster),
            Change::Note(key, note) => self.kafka.set_note(key, note),
            Change::Subscription(subscription) => self.put_subscription(subscription),
            Change::SubscriptionRemoved(key) => self.remove_subscription(key),
            Change::Floor(key, floor) => drop(self.floors.insert(key, floor)),
            Change::FloorRemoved(key) => drop(self.floors.remove(&key)),
            Change::ShareGroup(name, Some(group)) => drop(self.share_groups.insert(name, group)),
            Change::ShareGroup(name, None) => drop(self.share_groups.remove(&name)),
            Change::Token(credential) => drop(self.tokens.insert(credential.digest, credential)),
            Change::TokenRemoved(digest) => drop(self.tokens.remove(&digest)),
            Change::Pending(producer, pending) => self.transactions.set_pending(producer, pending),
        }
    }

    /// The changes that turn `earlier` into this catalog. Only all of them together leave a consistent catalog.
    pub fn changes_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = Change> + 'a {
        let counters = (self.counters != earlier.counters).then_some(Change::Counters(self.counters));
        counters
            .into_iter()
            .chain(difference(&earlier.nodes, &self.nodes, Change::Node, Change::NodeRemoved))
            .chain(keyed_difference(&earlier.progress, &self.progress, Change::Progress, |id| Change::Progress(id, 0)))
            .chain(difference(&earlier.topics, &self.topics, Change::Topic, Change::TopicRemoved))
            .chain(difference(
                &earlier.partitions,
                &self.partitions,
                |it| Change::Partition(Arc::unwrap_or_clone(it)),
                Change::PartitionRemoved,
            ))
            .chain(difference(
                &earlier.segments,
                &self.segments,
                |it| Change::Segment(Arc::unwrap_or_clone(it)),
                Change::SegmentRemoved,
            ))
            .chain((self.store != earlier.store).then(|| Change::Store(self.store.clone())))
            .chain(difference(&earlier.claims, &self.claims, Change::Claim, Change::ClaimRemoved))
            .chain(difference(&earlier.groups, &self.groups, Change::Group, Change::GroupRemoved))
            .chain(self.member_changes_since(earlier))
            .chain(keyed_difference(
                &earlier.commits,
                &self.commits,
                |key, it| Change::Commit(key, Some(it)),
                |key| Change::Commit(key, None),
            ))
            .chain(keyed_difference(&earlier.offsets, &self.offsets, Change::Offset, Change::OffsetRemoved))
            .chain(self.kafka.changes_since(&earlier.kafka))
            .chain(difference(
                &earlier.subscriptions,
                &self.subscriptions,
                Change::Subscription,
                Change::SubscriptionRemoved,
            ))
            .chain(keyed_difference(&earlier.floors, &self.floors, Change::Floor, Change::FloorRemoved))
            .chain(self.share_group_changes_since(earlier))
            .chain(keyed_difference(&earlier.tokens, &self.tokens, |_, it| Change::Token(it), Change::TokenRemoved))
            .chain(self.transactions.changes_since(&earlier.transactions))
    }
}

/// For records that hold their own key.
fn difference<'a, K: Ord + Copy, V: Clone + PartialEq>(
    earlier: &'a OrdMap<K, V>,
    later: &'a OrdMap<K, V>,
    put: fn(V) -> Change,
    remove: fn(K) -> Change,
) -> impl Iterator<Item = Change> + 'a {
    keyed_difference(earlier, later, move |_, record| put(record), remove)
}

fn keyed_difference<'a, K: Ord + Copy, V: Clone + PartialEq>(
    earlier: &'a OrdMap<K, V>,
    later: &'a OrdMap<K, V>,
    put: impl Fn(K, V) -> Change + 'a,
    remove: fn(K) -> Change,
) -> impl Iterator<Item = Change> + 'a {
    earlier.diff(later).map(move |item| match item {
        DiffItem::Add(key, record) | DiffItem::Update { new: (key, record), .. } => put(*key, record.clone()),
        DiffItem::Remove(key, _) => remove(*key),
    })
}
