//! Ids and positions. Each is its own type, so that none can stand in for another.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident as $format:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    )*};
}

numbers! {
    /// Random, and fixed when a cluster first starts.
    ClusterId as "{:016x}";
    /// Random. A bookie's lasts as long as its data directory, and a broker's as long as its process.
    NodeId as "{:016x}";
    /// Counts up from 1 and is never reused.
    TopicId as "{}";
    /// Counts up from 1 across all topics and is never reused, so a fence on it holds for good.
    PartitionId as "{}";
    /// Rises whenever a partition's owner changes.
    Epoch as "{}";
    /// An entry's place in its segment, from 0. As an end it is exclusive, and so also a count.
    EntryId as "{}";
    /// A message's place in its partition, from 0. As an end it is exclusive.
    Offset as "{}";
    /// Counts up from 1 and is never reused. It names a piece of tiering work, and the objects which that writes.
    ClaimId as "{}";
    /// Counts up from 1 and is never reused.
    GroupId as "{}";
    /// Counts up from 1 across all topics and is never reused.
    SubscriptionId as "{}";
    /// Random, and new each time a consumer joins a group.
    MemberId as "{:016x}";
    /// Chosen at random by an idempotent producer; below 2^63.
    ProducerId as "{}";
}

macro_rules! positions {
    ($($name:ident),*) => {$(
        impl Add<u64> for $name {
            type Output = Self;

            fn add(self, count: u64) -> Self {
                Self(self.0 + count)
            }
        }

        impl AddAssign<u64> for $name {
            fn add_assign(&mut self, count: u64) {
                self.0 += count;
            }
        }

        impl Sub for $name {
            type Output = u64;

            fn sub(self, earlier: Self) -> u64 {
                self.0.checked_sub(earlier.0).expect("positions are subtracted in order")
            }
        }
    )*};
}

positions!(EntryId, Offset);

impl Epoch {
    /// The fence of a deleted partition, which no owner passes.
    pub const DELETED: Self = Self(u64::MAX);
}

impl ProducerId {
    const MOVERS: u64 = 0x7fff << 48;

    /// An id for a queue that moves dead letters. A partition remembers those for good.
    pub fn of_mover(random: u64) -> Self {
        Self(Self::MOVERS | (random >> 16))
    }

    /// Whether it is of the kind that [`ProducerId::of_mover`] makes.
    pub fn is_mover(self) -> bool {
        self.0 >= Self::MOVERS
    }

    /// An id that the coordinator with this number gives out, and by which it is found again.
    pub fn of_coordinator(coordinator: u8, random: u64) -> Self {
        Self((1 << 61) | (random >> 11 << 8) | u64::from(coordinator))
    }

    /// The coordinator of an id that [`ProducerId::of_coordinator`] has made.
    pub fn coordinator(self) -> u8 {
        self.0 as u8
    }
}

/// How many messages a producer has sent to a partition, modulo 2^31 as in Kafka.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sequence(pub u32);

impl Sequence {
    /// The highest sequence, after which comes 0.
    pub const MAX: Self = Self(i32::MAX as u32);

    /// The sequence `count` messages later.
    #[must_use]
    pub fn after(self, count: u32) -> Self {
        Self(self.0.wrapping_add(count) & Self::MAX.0)
    }
}

/// The chains of segments that a partition has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LogKind {
    /// Batches of messages.
    Messages = 0,
    /// Checkpoints of what the owner knows about them.
    State = 1,
    /// What its subscriptions have delivered and settled.
    Queues = 2,
    /// The bytes of its objects, where a cluster without a store keeps those on its bookies. Since format 2.
    Objects = 3,
}

impl LogKind {
    /// All kinds, in order of number.
    pub const ALL: [Self; 4] = [Self::Messages, Self::State, Self::Queues, Self::Objects];

    /// The kinds that a partition's owner writes. Only their segments are ever open.
    pub const OWNED: [Self; 3] = [Self::Messages, Self::State, Self::Queues];

    /// The kind with this number in stored formats.
    pub fn from_number(number: u32) -> Option<Self> {
        Self::ALL.get(number as usize).copied()
    }
}

/// Names a segment in the whole cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentId {
    /// Whose it is.
    pub partition: PartitionId,
    /// Which of the partition's logs it is part of.
    pub log: LogKind,
    /// Rises from 0 within that log and is never reused.
    pub number: u64,
}

impl fmt::Display for SegmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let log = match self.log {
            LogKind::Messages => "messages",
            LogKind::State => "state",
            LogKind::Queues => "queues",
            LogKind::Objects => "objects",
        };
        write!(f, "{}/{log}/{}", self.partition, self.number)
    }
}

impl From<SegmentId> for crate::wire::bookie::v1::Segment {
    fn from(id: SegmentId) -> Self {
        Self { partition: id.partition.0, log: id.log as u32, number: id.number }
    }
}

impl TryFrom<crate::wire::bookie::v1::Segment> for SegmentId {
    type Error = crate::Error;

    fn try_from(wire: crate::wire::bookie::v1::Segment) -> crate::Result<Self> {
        let log = LogKind::from_number(wire.log)
            .ok_or_else(|| crate::Error::invalid(format!("a partition has no log of kind {}", wire.log)))?;
        Ok(Self { partition: PartitionId(wire.partition), log, number: wire.number })
    }
}
