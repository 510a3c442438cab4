//! The catalog's records.

use std::sync::Arc;

use prost::Message;
use tidelog_proto::{
    ClaimId, ClusterId, EntryId, Epoch, Error, GroupId, NodeId, Offset, PartitionId, Result, SubscriptionId, Timestamp,
    TopicId,
};

use super::groups::{key_from_wire, key_to_wire};
use super::pb::change::Change as Kind;
use super::subscriptions::{self, floor_from_wire, floor_to_wire};
use super::{ensemble_from_wire, ensemble_to_wire, pb, required, segment_id, tokens};
use crate::{Change, Counters, Floor, Growth, Node, Partition, Seal, Segment, Topic, Upkeep};

const PIECE_BYTES: usize = 256 << 10;

/// Groups changes into pieces that are small enough to send or store one at a time. The flag marks the last piece,
/// and there always is one.
pub(crate) fn in_pieces(changes: impl Iterator<Item = Change>) -> impl Iterator<Item = (Vec<pb::Change>, bool)> {
    let (mut changes, mut ended) = (changes.map(pb::Change::from).peekable(), false);
    std::iter::from_fn(move || {
        if ended {
            return None;
        }
        let (mut piece, mut size_bytes) = (Vec::new(), 0);
        while let Some(change) = changes.next_if(|_| size_bytes < PIECE_BYTES) {
            size_bytes += change.encoded_len();
            piece.push(change);
        }
        ended = changes.peek().is_none();
        Some((piece, ended))
    })
}

impl From<Change> for pb::Change {
    fn from(change: Change) -> Self {
        let kind = match change {
            Change::Counters(counters) => Kind::Counters(counters.into()),
            Change::Node(node) => Kind::Node(node.into()),
            Change::NodeRemoved(id) => Kind::NodeRemoved(id.0),
            Change::Progress(bookie, position) => Kind::Progress(pb::Progress { bookie: bookie.0, position }),
            Change::Topic(topic) => Kind::Topic((&*topic).into()),
            Change::TopicRemoved(id) => Kind::TopicRemoved(id.0),
            Change::Partition(partition) => Kind::Partition(partition.into()),
            Change::PartitionRemoved(id) => Kind::PartitionRemoved(id.0),
            Change::Segment(segment) => Kind::Segment(segment.into()),
            Change::SegmentRemoved(id) => Kind::SegmentRemoved(id.into()),
            Change::Store(store) => Kind::Store(store.into()),
            Change::Claim(claim) => Kind::Claim(claim.into()),
            Change::ClaimRemoved(id) => Kind::ClaimRemoved(id.0),
            Change::Group(group) => Kind::Group((&*group).into()),
            Change::GroupRemoved(id) => Kind::GroupRemoved(id.0),
            Change::Member(member) => Kind::Member((&*member).into()),
            Change::MemberRemoved(key) => Kind::MemberRemoved(key_to_wire(key)),
            Change::Offset((group, partition), offset) => {
                Kind::Offset(pb::GroupOffset { group: group.0, partition: partition.0, offset: offset.0 })
            }
            Change::OffsetRemoved((group, partition)) => {
                Kind::OffsetRemoved(pb::GroupOffset { group: group.0, partition: partition.0, offset: 0 })
            }
            Change::Roster(group, roster) => {
                Kind::Roster(pb::RosterChange { group: group.0, roster: roster.as_deref().map(Into::into) })
            }
            Change::Note((group, partition), note) => {
                Kind::Note(pb::NoteChange { group: group.0, partition: partition.0, note: note.map(Into::into) })
            }
            Change::Subscription(subscription) => Kind::Subscription((&*subscription).into()),
            Change::SubscriptionRemoved(key) => Kind::SubscriptionRemoved(subscriptions::key_to_wire(key)),
            Change::Floor(key, floor) => Kind::Floor(floor_to_wire(key, floor)),
            Change::FloorRemoved(key) => Kind::FloorRemoved(floor_to_wire(key, Floor::default())),
            Change::Token(digest, token) => Kind::Token(tokens::to_wire(digest, &token)),
            Change::TokenRemoved(digest) => Kind::TokenRemoved(tokens::digest_to_wire(digest)),
        };
        Self { change: Some(kind) }
    }
}

impl TryFrom<pb::Change> for Change {
    type Error = Error;

    fn try_from(wire: pb::Change) -> Result<Self> {
        Ok(match required("change", wire.change)? {
            Kind::Counters(counters) => Self::Counters(counters.into()),
            Kind::Node(node) => Self::Node(node.try_into()?),
            Kind::NodeRemoved(id) => Self::NodeRemoved(NodeId(id)),
            Kind::Progress(pb::Progress { bookie, position }) => Self::Progress(NodeId(bookie), position),
            Kind::Topic(topic) => Self::Topic(Arc::new(topic.try_into()?)),
            Kind::TopicRemoved(id) => Self::TopicRemoved(TopicId(id)),
            Kind::Partition(partition) => Self::Partition(partition.into()),
            Kind::PartitionRemoved(id) => Self::PartitionRemoved(PartitionId(id)),
            Kind::Segment(segment) => Self::Segment(segment.try_into()?),
            Kind::SegmentRemoved(id) => Self::SegmentRemoved(id.try_into()?),
            Kind::Store(store) => Self::Store(store.into()),
            Kind::Claim(claim) => Self::Claim(claim.try_into()?),
            Kind::ClaimRemoved(id) => Self::ClaimRemoved(ClaimId(id)),
            Kind::Group(group) => Self::Group(Arc::new(group.into())),
            Kind::GroupRemoved(id) => Self::GroupRemoved(GroupId(id)),
            Kind::Member(member) => Self::Member(Arc::new(member.try_into()?)),
            Kind::MemberRemoved(key) => Self::MemberRemoved(key_from_wire(Some(key))?),
            Kind::Offset(at) => Self::Offset((GroupId(at.group), PartitionId(at.partition)), Offset(at.offset)),
            Kind::Roster(it) => Self::Roster(GroupId(it.group), it.roster.map(|roster| Arc::new(roster.into()))),
            Kind::Note(it) => Self::Note((GroupId(it.group), PartitionId(it.partition)), it.note.map(Into::into)),
            Kind::OffsetRemoved(at) => Self::OffsetRemoved((GroupId(at.group), PartitionId(at.partition))),
            Kind::Subscription(subscription) => Self::Subscription(Arc::new(subscription.try_into()?)),
            Kind::SubscriptionRemoved(key) => Self::SubscriptionRemoved(subscriptions::key_from_wire(Some(key))?),
            Kind::Floor(wire) => {
                let (key, floor) = floor_from_wire(wire);
                Self::Floor(key, floor)
            }
            Kind::FloorRemoved(wire) => Self::FloorRemoved(floor_from_wire(wire).0),
            Kind::Token(wire) => tokens::from_wire(wire).map(|(digest, token)| Self::Token(digest, token))?,
            Kind::TokenRemoved(digest) => Self::TokenRemoved(tokens::digest_from_wire(&digest)?),
        })
    }
}

impl From<Counters> for pb::Counters {
    fn from(counters: Counters) -> Self {
        let Counters {
            cluster,
            last_topic,
            last_partition,
            last_group,
            last_subscription,
            format,
            revoked_tokens,
            time,
        } = counters;
        Self {
            cluster: cluster.0,
            last_topic: last_topic.0,
            last_partition: last_partition.0,
            last_group: last_group.0,
            last_subscription: last_subscription.0,
            format,
            revoked_tokens,
            time: time.map(|time| time.0),
        }
    }
}

impl From<pb::Counters> for Counters {
    fn from(wire: pb::Counters) -> Self {
        let pb::Counters {
            cluster,
            last_topic,
            last_partition,
            last_group,
            last_subscription,
            format,
            revoked_tokens,
            time,
        } = wire;
        Self {
            cluster: ClusterId(cluster),
            last_topic: TopicId(last_topic),
            last_partition: PartitionId(last_partition),
            last_group: GroupId(last_group),
            last_subscription: SubscriptionId(last_subscription),
            format,
            revoked_tokens,
            time: time.map(Timestamp),
        }
    }
}

impl From<Node> for pb::Node {
    fn from(Node { registration, up, leaving, lost, writable, free_bytes, reserve_bytes }: Node) -> Self {
        Self { registration: Some(registration.into()), up, leaving, lost, writable, free_bytes, reserve_bytes }
    }
}

impl TryFrom<pb::Node> for Node {
    type Error = Error;

    fn try_from(
        pb::Node { registration, up, leaving, lost, writable, free_bytes, reserve_bytes }: pb::Node,
    ) -> Result<Self> {
        let registration = required("registration", registration)?.try_into()?;
        Ok(Self { registration, up, leaving, lost, writable, free_bytes, reserve_bytes })
    }
}

impl From<&Topic> for pb::Topic {
    fn from(topic: &Topic) -> Self {
        Self {
            id: topic.id.0,
            name: topic.name.clone(),
            settings: Some(topic.settings.into()),
            partitions: topic.partitions.iter().map(|id| id.0).collect(),
            creation_token: topic.creation_token,
            growths: topic
                .growths
                .iter()
                .map(|growth| pb::Growth { ends: growth.ends.iter().map(|end| end.0).collect() })
                .collect(),
            growing_from: topic.growing_from.iter().map(|epoch| epoch.0).collect(),
            former_partitions: topic.former_partitions.clone(),
        }
    }
}

impl TryFrom<pb::Topic> for Topic {
    type Error = Error;

    fn try_from(wire: pb::Topic) -> Result<Self> {
        Ok(Self {
            id: TopicId(wire.id),
            name: wire.name,
            settings: required("settings", wire.settings)?.try_into()?,
            partitions: wire.partitions.into_iter().map(PartitionId).collect(),
            creation_token: wire.creation_token,
            growths: wire
                .growths
                .into_iter()
                .map(|growth| Growth { ends: growth.ends.into_iter().map(Offset).collect() })
                .collect(),
            growing_from: wire.growing_from.into_iter().map(Epoch).collect(),
            former_partitions: wire.former_partitions,
        })
    }
}

impl From<Partition> for pb::Partition {
    fn from(partition: Partition) -> Self {
        let [next_message_segment, next_state_segment, next_queue_segment] = partition.next_segments;
        Self {
            id: partition.id.0,
            topic: partition.topic.0,
            number: partition.number,
            owner: partition.owner.map(|id| id.0),
            epoch: partition.epoch.0,
            successor: partition.successor.map(|id| id.0),
            start: partition.start.0,
            next_message_segment,
            next_state_segment,
            next_queue_segment,
            upkeep: (partition.upkeep != Upkeep::default()).then(|| partition.upkeep.into()),
        }
    }
}

impl From<pb::Partition> for Partition {
    fn from(wire: pb::Partition) -> Self {
        Self {
            id: PartitionId(wire.id),
            topic: TopicId(wire.topic),
            number: wire.number,
            owner: wire.owner.map(NodeId),
            epoch: Epoch(wire.epoch),
            successor: wire.successor.map(NodeId),
            start: Offset(wire.start),
            next_segments: [wire.next_message_segment, wire.next_state_segment, wire.next_queue_segment],
            upkeep: wire.upkeep.map(Into::into).unwrap_or_default(),
        }
    }
}

impl From<Segment> for pb::Segment {
    fn from(Segment { id, epoch, ensemble, seal, sealed_at, object }: Segment) -> Self {
        Self {
            id: Some(id.into()),
            epoch: epoch.0,
            ensemble: ensemble_to_wire(ensemble),
            seal: seal.map(Into::into),
            sealed_at: sealed_at.map(|time| time.0),
            object: object.map(Into::into),
        }
    }
}

impl TryFrom<pb::Segment> for Segment {
    type Error = Error;

    fn try_from(wire: pb::Segment) -> Result<Self> {
        Ok(Self {
            id: segment_id(wire.id)?,
            epoch: Epoch(wire.epoch),
            ensemble: ensemble_from_wire(wire.ensemble),
            seal: wire.seal.map(Into::into),
            sealed_at: wire.sealed_at.map(Timestamp),
            object: wire.object.map(Into::into),
        })
    }
}

impl From<Seal> for pb::Seal {
    fn from(seal: Seal) -> Self {
        Self {
            end: seal.end.0,
            first_offset: seal.first_offset.0,
            next_offset: seal.next_offset.0,
            latest_timestamp: seal.latest_timestamp.0,
            appended_at: seal.appended_at.0,
            size_bytes: seal.size_bytes,
        }
    }
}

impl From<pb::Seal> for Seal {
    fn from(wire: pb::Seal) -> Self {
        Self {
            end: EntryId(wire.end),
            first_offset: Offset(wire.first_offset),
            next_offset: Offset(wire.next_offset),
            latest_timestamp: Timestamp(wire.latest_timestamp),
            appended_at: Timestamp(wire.appended_at),
            size_bytes: wire.size_bytes,
        }
    }
}
