//! What groups and topics have only for the sake of Kafka clients.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use tidelog_proto::{GroupId, MemberId, NodeId, Offset, PartitionId};

use super::{Catalog, Change, GroupMember};

/// What a record takes beside its texts and bytes.
const RECORD_BYTES: usize = 256;

/// The members of a group that assigns its partitions itself, by Kafka's classic protocol: all that a broker needs to
/// coordinate it, and the fence for its commits. A group that has a roster has no other members.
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
    /// The address that it has joined from, for people.
    pub host: String,
    /// How long it may be silent.
    pub session_timeout: Duration,
    /// How long it may take to join again.
    pub rebalance_timeout: Duration,
    /// The assignors that it has, its favourite first, each with its subscription.
    pub protocols: Vec<(String, Bytes)>,
    /// As the leader has encoded it.
    pub assignment: Bytes,
}

/// What a Kafka member asks for whose partitions the metadata leader assigns, beside what every member does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KafkaTerms {
    /// As the member names itself.
    pub id: String,
    /// The address that it has joined from, for people.
    pub host: String,
    /// Its rack, or empty.
    pub rack: String,
    /// Whether it speaks the classic protocol.
    pub is_classic: bool,
    /// Whether it wants partitions shared out in ranges, if it has a wish.
    pub wants_ranges: Option<bool>,
    /// The topics that it names. They need not exist.
    pub topic_names: BTreeSet<String>,
    /// A regular expression for further topics, or empty.
    pub pattern: String,
}

/// A change to a topic's [`kafka_settings`](super::Topic::kafka_settings).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KafkaEdit {
    /// The new values, by name.
    pub set: BTreeMap<String, String>,
    /// The names that go back to their default.
    pub removed: BTreeSet<String>,
}

/// What a Kafka client has committed with an offset. It goes when that offset changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Note {
    /// The offset.
    pub offset: Offset,
    /// Kafka calls it the offset's metadata.
    pub text: Arc<str>,
    /// That of the last message that the client has read.
    pub leader_epoch: Option<u32>,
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

    /// Whether it has anything beside its offset.
    pub(crate) fn says_more(&self) -> bool {
        !self.text.is_empty() || self.leader_epoch.is_some()
    }

    pub(super) fn size_bytes(&self) -> usize {
        size_of::<Self>() + if self.text.is_empty() { 0 } else { RECORD_BYTES + self.text.len() }
    }
}

impl KafkaEdit {
    /// Makes it.
    pub fn apply(self, settings: &mut BTreeMap<String, String>) {
        settings.retain(|name, _| !self.removed.contains(name));
        settings.extend(self.set);
    }
}

impl GroupMember {
    /// What its subscription takes, which has no bound but the one that it shares with rosters and notes.
    fn kafka_bytes(&self) -> usize {
        let Some(KafkaTerms { topic_names, pattern, .. }) = self.terms.kafka.as_deref() else { return 0 };
        let names_bytes: usize = topic_names.iter().map(|name| size_of::<String>() + name.len()).sum();
        names_bytes + pattern.len() + self.terms.topics.len() * size_of::<u64>()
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

    pub(super) fn count_member(&mut self, old: Option<&GroupMember>, new: Option<&GroupMember>) {
        self.size_bytes += new.map_or(0, GroupMember::kafka_bytes);
        self.size_bytes -= old.map_or(0, GroupMember::kafka_bytes);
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

pub(super) fn difference<'a, K: Ord + Copy, V: Clone + PartialEq>(
    earlier: &'a OrdMap<K, V>,
    later: &'a OrdMap<K, V>,
) -> impl Iterator<Item = (K, Option<V>)> + 'a {
    earlier.diff(later).map(|item| match item {
        DiffItem::Add(key, value) | DiffItem::Update { new: (key, value), .. } => (*key, Some(value.clone())),
        DiffItem::Remove(key, _) => (*key, None),
    })
}

impl Catalog {
    /// Whether a group's members are Kafka clients. It has one kind at a time.
    pub fn has_kafka_members(&self, group: GroupId) -> bool {
        self.roster(group).is_some() || self.members_of(group).next().is_some_and(|it| it.terms.kafka.is_some())
    }

    /// Whether a group's partitions are shared out in ranges, as most of its members want that have a wish.
    pub fn assigns_ranges(&self, group: GroupId) -> bool {
        let wishes = self.members_of(group).filter_map(|member| member.terms.kafka.as_ref()?.wants_ranges);
        wishes.map(|wants_ranges| if wants_ranges { 1 } else { -1 }).sum::<i32>() > 0
    }

    /// A group's roster, if its members assign partitions themselves.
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

    /// About what all rosters, subscriptions and notes take.
    pub(crate) fn kafka_bytes(&self) -> usize {
        self.kafka.size_bytes
    }
}
