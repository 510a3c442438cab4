//! The counters, and the records of topics, partitions and segments.

use std::collections::BTreeMap;
use std::ops::Range;

use tidelog_proto::{
    ClusterId, EntryId, Epoch, GroupId, LogKind, NodeId, Offset, PartitionId, SegmentId, SubscriptionId, Timestamp,
    TopicId, TopicSettings,
};

use super::Deletion;
use super::{Growth, Manifest, Object, Upkeep};

/// The cluster's id, and the last ids that it has given out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Zero until the first leader has chosen it. A client never sees it zero.
    pub cluster: ClusterId,
    /// A topic up to this id that is not in the catalog has been deleted.
    pub last_topic: TopicId,
    /// A partition up to this id that is not in the catalog has been deleted.
    pub last_partition: PartitionId,
    /// The last id that a group has got.
    pub last_group: GroupId,
    /// The last id that a subscription has got.
    pub last_subscription: SubscriptionId,
    /// See [`Catalog::format`](super::Catalog::format). Zero stands for the first.
    pub format: u32,
    /// Tells a watcher that a token has changed or gone, even one that came after the last catalog that it saw.
    pub token_changes: u64,
    /// A recent reading of the cluster's clock, which retention and compaction go by. It counts only time that has
    /// surely passed, so it falls behind the wall clock while the cluster is stopped. `None` before format 2.
    pub time: Option<Timestamp>,
}

/// A topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    /// Its id.
    pub id: TopicId,
    /// Its name.
    pub name: String,
    /// Its settings.
    pub settings: TopicSettings,
    /// By partition number.
    pub partitions: Vec<PartitionId>,
    /// The token of the command that created it, so that a repeat of that command recognises its own success.
    pub creation_token: u64,
    /// The rises in its number of partitions, oldest first. Those that retention has overtaken are dropped in time.
    pub growths: Vec<Growth>,
    /// While it grows, the epoch that each of its old partitions had; otherwise empty. The growth is complete once
    /// nothing more can be stored under those epochs. Until then, no batch that was routed by key is taken.
    pub growing_from: Vec<Epoch>,
    /// The numbers of partitions that it had before its latest growths, for as long as message ids hold that were
    /// routed by them.
    pub former_partitions: Vec<u32>,
    /// The settings that Kafka clients have set, by Kafka's names and as they wrote them. They are only read back.
    pub kafka_settings: BTreeMap<String, String>,
    /// Present while it is deleted and can be restored.
    pub deletion: Option<Deletion>,
    /// How often it has been restored, so that a late repeat of a deletion does not undo that.
    pub restores: u32,
    /// Present if it is a mirror, or has been one.
    pub mirror: Option<Mirror>,
}

/// Says that a topic is a copy of one in another cluster, offset for offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirror {
    /// Names that topic, and no other that has had or will have its name.
    pub source: String,
    /// It has been cut over to: it takes publishes, and never a copy again.
    pub has_ended: bool,
}

impl Topic {
    /// A topic that has no partitions yet.
    pub fn new(id: TopicId, name: String, settings: TopicSettings) -> Self {
        let (partitions, growths, growing_from, former_partitions, kafka_settings) = Default::default();
        Self {
            id,
            name,
            settings,
            partitions,
            creation_token: 0,
            growths,
            growing_from,
            former_partitions,
            kafka_settings,
            deletion: None,
            restores: 0,
            mirror: None,
        }
    }

    /// Its source, for as long as it takes only copies from there.
    pub fn mirror_of(&self) -> Option<&str> {
        self.mirror.as_ref().filter(|mirror| !mirror.has_ended).map(|mirror| mirror.source.as_str())
    }

    /// Whether a growth has begun and is not complete.
    pub fn is_growing(&self) -> bool {
        !self.growing_from.is_empty()
    }
}

/// A partition, without its segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    /// Its id.
    pub id: PartitionId,
    /// Its topic.
    pub topic: TopicId,
    /// Its number within the topic.
    pub number: u32,
    /// The broker that serves it. `None` only while no broker is up.
    pub owner: Option<NodeId>,
    /// Rises with every change of owner, and with every release.
    pub epoch: Epoch,
    /// Asks the owner to finish its writes and release the partition, which then goes to this broker.
    pub successor: Option<NodeId>,
    /// The first offset that is kept.
    pub start: Offset,
    /// The number of the next segment of each log that its owner writes, by [`LogKind`].
    /// A lower one that is not in the catalog has been deleted.
    pub next_segments: [u64; LogKind::OWNED.len()],
    /// How far tiering, retention and compaction have come.
    pub upkeep: Upkeep,
}

impl Partition {
    /// An empty partition that has had no owner yet.
    pub fn new(id: PartitionId, topic: TopicId, number: u32) -> Self {
        let (epoch, start, upkeep) = Default::default();
        Self {
            id,
            topic,
            number,
            owner: None,
            epoch,
            successor: None,
            start,
            next_segments: Default::default(),
            upkeep,
        }
    }

    /// The first offset that its segments account for. That is before `start` if a deletion has ended inside one.
    pub fn base(&self) -> Offset {
        Offset(self.start.0.saturating_sub(self.upkeep.hidden))
    }

    /// How many of these offsets were given to a message that has not been lost since.
    pub fn count_messages(&self, offsets: Range<Offset>) -> u64 {
        let length = |start: Offset, end: Offset| end.0.saturating_sub(start.0);
        let holes =
            self.upkeep.holes.iter().map(|hole| length(hole.start.max(offsets.start), hole.end.min(offsets.end)));
        length(offsets.start, offsets.end) - holes.sum::<u64>()
    }

    /// Whether any of these offsets has neither been passed by the start nor been lost.
    pub fn keeps(&self, offsets: Range<Offset>) -> bool {
        self.count_messages(offsets.start.max(self.start)..offsets.end) > 0
    }

    /// The id that the next segment must have, in a log that its owner writes.
    pub fn next_segment(&self, log: LogKind) -> SegmentId {
        SegmentId { partition: self.id, log, number: self.next_segments[log as usize] }
    }
}

/// A run of entries with one writer and one ensemble, or a [`Manifest`] that stands for many such once they are tiered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Its id.
    pub id: SegmentId,
    /// The epoch of its writer.
    pub epoch: Epoch,
    /// The bookies that hold it. A member is replaced or added only after the seal. None once it is an object.
    pub ensemble: Vec<NodeId>,
    /// `None` while it is open. Within a log, sealed segments come before open ones.
    pub seal: Option<Seal>,
    /// When a segment of messages was sealed, by the [cluster's clock](Counters::time). `None` if no leader noted that.
    pub sealed_at: Option<Timestamp>,
    /// Where it is once it has been made an object.
    pub object: Option<Object>,
}

impl Segment {
    /// The time from which a sealed segment's age counts. Only where the leader noted none does a broker's clock count.
    pub fn ages_from(&self) -> Option<Timestamp> {
        self.sealed_at.or(self.seal.map(|seal| seal.appended_at))
    }

    /// What it lists, if it is a manifest or a page of one.
    pub fn manifest(&self) -> Option<Manifest> {
        self.object?.manifest
    }

    /// How many objects in the store hold its messages.
    pub fn objects(&self) -> u64 {
        self.manifest().map_or(self.is_tiered().into(), |manifest| manifest.objects)
    }

    /// Their size.
    pub fn tiered_bytes(&self) -> u64 {
        self.object.filter(|_| self.is_tiered()).map_or(0, |object| object.size_bytes)
    }

    /// Whether both are sealed, and this one begins where `earlier` ends.
    pub fn follows(&self, earlier: &Self) -> bool {
        self.seal.zip(earlier.seal).is_some_and(|(own, earlier)| own.first_offset == earlier.next_offset)
    }

    /// Whether `parts` are tiered, and span just what this manifest or page does.
    pub fn is_made_of(&self, parts: &[Self]) -> bool {
        let (Some(first), Some(last), Some(manifest)) = (parts.first(), parts.last(), self.manifest()) else {
            return false;
        };
        let span = |first: &Self, last: &Self| Some(first.seal?.first_offset..last.seal?.next_offset);
        (SegmentId { number: manifest.first_segment, ..self.id } <= first.id && last.id == self.id)
            && span(first, last).is_some_and(|offsets| Some(offsets) == span(self, self))
            && parts.iter().all(|part| part.object.is_some())
            && parts.windows(2).all(|pair| pair[0].id < pair[1].id && pair[1].follows(&pair[0]))
    }
}

/// The final extent of a segment. It changes only when a merge or a compaction replaces the segment's object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seal {
    /// The end of its entries. A bookie may hold more, and those are never served.
    pub end: EntryId,
    /// The offset of its first message.
    pub first_offset: Offset,
    /// The offset after its last message.
    pub next_offset: Offset,
    /// The `latest_timestamp` of its last entry.
    pub latest_timestamp: Timestamp,
    /// When its last entry was accepted.
    pub appended_at: Timestamp,
    /// The size of its entries.
    pub size_bytes: u64,
    /// Whether its partition has had a transaction by then.
    pub has_transactions: bool,
}

/// The smallest number of `members` that any two such groups share one of.
pub fn majority_of(members: usize) -> usize {
    members / 2 + 1
}
