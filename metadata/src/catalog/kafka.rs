//! What groups have beyond members and offsets when their members are Kafka clients.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use tidelog_proto::{GroupId, MemberId, NodeId, Offset, PartitionId};

use super::{Catalog, Change};

/// What a record takes beside its texts and bytes.
const RECORD_BYTES: usize = 256;

/// The Kafka members of a group: all that a broker needs to coordinate it, and the fence for its commits. A group has
/// a roster for as long as it has such members, and has no others then.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    /// Random, and new each time the roster is recorded. Zero stands for no roster.
    pub token: u64,
    /// The broker that has recorded it.
    pub coordinator: NodeId,
    /// The generation that its assignments belong to.
    pub generation: i32,
    /// Whether the members are to join again.
    pub is_rebalancing: bool,
    /// Such as `consumer`.
    pub protocol_type: String,
    /// The assignor that the members have agreed on.
    pub protocol: String,
    /// The member that assigns.
    pub leader: MemberId,
    /// The members.
    pub seats: BTreeMap<MemberId, Seat>,
}

/// One Kafka member.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seat {
    /// A name that outlasts its process, or empty.
    pub instance: String,
    /// Its client id, for people.
    pub client: String,
    /// How long it may be silent.
    pub session_timeout: Duration,
    /// How long it may take to join again.
    pub rebalance_timeout: Duration,
    /// The assignors that it has, its favourite first, each with its subscription.
    pub protocols: Vec<(String, Bytes)>,
    /// As the leader has encoded it.
    pub assignment: Bytes,
}

/// The text that a Kafka client has committed with an offset. It goes when that offset changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    /// The offset.
    pub offset: Offset,
    /// Kafka calls it the offset's metadata.
    pub text: Arc<str>,
}

impl Roster {
    /// The limit of all its seats together.
    pub const MOST_BYTES: usize = 2 << 20;

    /// About what its seats take.
    pub fn size_bytes(&self) -> usize {
        self.seats.values().map(Seat::size_bytes).sum()
    }
}

impl Seat {
    /// Its subscription under a protocol, if it has that protocol.
    pub fn subscription(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, subscription)| subscription)
    }

    /// About what it takes.
    pub fn size_bytes(&self) -> usize {
        let protocols: usize = self.protocols.iter().map(|(name, subscription)| name.len() + subscription.len()).sum();
        RECORD_BYTES + self.instance.len() + self.client.len() + protocols + self.assignment.len()
    }
}

impl Note {
    /// The limit of its text, which is Kafka's.
    pub const MOST_BYTES: usize = 4096;

    fn size_bytes(&self) -> usize {
        RECORD_BYTES + self.text.len()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct KafkaRecords {
    rosters: OrdMap<GroupId, Arc<Roster>>,
    notes: OrdMap<(GroupId, PartitionId), Note>,
    size_bytes: usize,
}

impl KafkaRecords {
    pub(super) fn set_roster(&mut self, group: GroupId, roster: Option<Arc<Roster>>) {
        self.size_bytes += roster.as_deref().map_or(0, Roster::size_bytes);
        self.size_bytes -= set(&mut self.rosters, group, roster).as_deref().map_or(0, Roster::size_bytes);
    }

    pub(super) fn set_note(&mut self, key: (GroupId, PartitionId), note: Option<Note>) {
        self.size_bytes += note.as_ref().map_or(0, Note::size_bytes);
        self.size_bytes -= set(&mut self.notes, key, note).as_ref().map_or(0, Note::size_bytes);
    }

    pub(super) fn notes_in(&self, keys: RangeInclusive<(GroupId, PartitionId)>) -> impl Iterator<Item = Change> {
        self.notes.range(keys).map(|(key, note)| Change::Note(*key, Some(note.clone())))
    }

    /// Only the leader goes by the size, so that stays as it is.
    pub(super) fn without_notes(&self) -> Self {
        Self { notes: OrdMap::new(), ..self.clone() }
    }

    /// They must be applied after the changes to offsets, which remove notes.
    pub(super) fn changes_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = Change> + 'a {
        let rosters = difference(&earlier.rosters, &self.rosters).map(|(group, roster)| Change::Roster(group, roster));
        rosters.chain(difference(&earlier.notes, &self.notes).map(|(key, note)| Change::Note(key, note)))
    }
}

fn set<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, key: K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None if map.contains_key(&key) => map.remove(&key),
        None => None,
    }
}

fn difference<'a, K: Ord + Copy, V: Clone + PartialEq>(
    earlier: &'a OrdMap<K, V>,
    later: &'a OrdMap<K, V>,
) -> impl Iterator<Item = (K, Option<V>)> + 'a {
    earlier.diff(later).map(|item| match item {
        DiffItem::Add(key, value) | DiffItem::Update { new: (key, value), .. } => (*key, Some(value.clone())),
        DiffItem::Remove(key, _) => (*key, None),
    })
}

impl Catalog {
    /// A group's roster, if its members are Kafka clients.
    pub fn roster(&self, group: GroupId) -> Option<&Roster> {
        self.kafka.rosters.get(&group).map(Arc::as_ref)
    }

    /// The groups whose roster is not the one that they had in `earlier`.
    pub fn rosters_changed_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = GroupId> + 'a {
        difference(&earlier.kafka.rosters, &self.kafka.rosters).map(|(group, _)| group)
    }

    /// The note on a group's committed offset.
    pub fn note(&self, group: GroupId, partition: PartitionId) -> Option<&Note> {
        self.kafka.notes.get(&(group, partition))
    }

    /// About what all rosters and notes take.
    pub(crate) fn kafka_bytes(&self) -> usize {
        self.kafka.size_bytes
    }
}
