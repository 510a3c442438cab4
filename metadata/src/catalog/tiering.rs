//! The records of tiering, retention and compaction.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use tidelog_proto::{
    ClaimId, EntryId, Error, ErrorCode, LogKind, NodeId, Offset, PartitionId, SegmentId, SubscriptionId, Timestamp,
};

use super::{Deferral, Segment, Sleepers};

/// The cluster's object store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Store {
    /// Empty while there is none. Once set, it never changes.
    pub url: String,
    /// How often the cluster has been brought back from this store.
    pub recoveries: u32,
    /// A claim up to this id that is not in the catalog has ended.
    pub last_claim: ClaimId,
    /// How many objects have been recorded.
    pub recorded_objects: u64,
    /// How many claims have failed or been revoked. Each may have left something in the bucket.
    pub broken_claims: u64,
    /// Why the last claim failed. Empty once another has succeeded, or no work is left.
    pub problem: String,
    /// The turn that the leader has taken last, or is about to take.
    pub turn: Turn,
    /// The claims up to this id were granted before a turn that has been taken, so their objects may be written.
    pub cleared_claim: ClaimId,
    /// Present if the store is another cluster's, which makes this one read-only. With `recoveries`, it names the
    /// owner's snapshot that was read last.
    pub followed_version: Option<u64>,
}

impl Store {
    /// The `url` of the folder inside the data directory of `tidelog dev`. It is no path, so that the directory can move.
    pub const OWN_FOLDER: &str = "the data directory";

    /// Whether the cluster only reads what another has stored here.
    pub fn is_read_only(&self) -> bool {
        self.followed_version.is_some()
    }

    /// Fails in a cluster that does.
    pub fn check_writable(&self) -> tidelog_proto::Result<()> {
        if !self.is_read_only() {
            return Ok(());
        }
        let why = format!("this cluster is read-only: it serves what another has stored in {}", self.url);
        Err(Error::new(ErrorCode::Conflict, why))
    }
}

/// One link of the chain that ties a catalog to its object store: see `bucket/turns.rs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Turn {
    /// Counts from 1. Zero stands for the time before the first turn.
    pub number: u64,
    /// Random, so that two copies of a cluster cannot both take a turn for their own.
    pub token: u64,
}

/// Where a tiered segment is, and what its rewriting needs to know without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Object {
    /// The claim that wrote it, which is part of its name.
    pub claim: ClaimId,
    /// Its whole size.
    pub size_bytes: u64,
    /// Where its index starts.
    pub index_at: u64,
    /// How many merges have led to it.
    pub level: u32,
    /// When the grace period of its oldest tombstone began. Only compaction starts one.
    pub oldest_tombstone: Option<Timestamp>,
    /// Present if it holds no messages, and lists the segments that do. `size_bytes` is then that of all their objects.
    pub manifest: Option<Manifest>,
    /// Present if it is on bookies: the number of the segment that carries it. See `catalog/carriers.rs`.
    pub carrier: Option<u64>,
}

/// What a manifest, or one of its pages, lists: see `bucket/manifest.rs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    /// It has the segments from this number up to its own.
    pub first_segment: u64,
    /// How many those are.
    pub objects: u64,
    /// Zero for the manifest itself, 1 for a page of segments, 2 for a page of those pages, and so on.
    pub page_depth: u32,
}

/// How far tiering, retention and compaction may go, and have gone, in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Upkeep {
    /// A confirmed checkpoint: the number of its segment in the state log, and its entry there.
    pub checkpoint: Option<(u64, EntryId)>,
    /// That checkpoint covers the message segments below this number. Only those may leave the bookies, so a new owner
    /// never needs the object store, and loses no producer's sequence to retention.
    pub covered: u64,
    /// Asks the owner to seal the message segments below this number now.
    pub seal_before: u64,
    /// The same for the segments of the queue log.
    pub seal_queues_before: u64,
    /// Below this offset, each key has one message at most.
    pub compacted_to: Offset,
    /// Offsets that were lost, or passed over after a loss, in order.
    pub holes: Vec<Range<Offset>>,
    /// How many offsets before the partition's start have been deleted while their segments are still there.
    pub hidden: u64,
    /// Rises with every reopening and every recovery: whenever any of the partition's logs may have lost its end.
    pub losses: u64,
    /// Present while the queue log ends with queues that have nothing to do.
    pub sleepers: Option<Sleepers>,
    /// Of the queues that wait for messages which are delayed for long.
    pub deferrals: BTreeMap<SubscriptionId, Deferral>,
    /// The objects that have those of them whose segments have gone, oldest first.
    pub set_aside: Vec<Segment>,
}

impl Upkeep {
    /// How many offsets are passed over after a loss of unknown size: more than a partition gives out in a week at full
    /// speed, and few enough that offsets stay exact in JSON after thousands of losses.
    pub const JUMP: u64 = 1_000_000_000_000;
}

/// What a claim is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Make an object of one sealed segment.
    Upload,
    /// Make one object of several small ones.
    Merge,
    /// Rewrite objects without the messages that a later one of their key has replaced.
    Compact,
    /// Write a manifest that lists tiered segments, so that the catalog need not.
    Archive,
    /// Read a manifest's oldest segments, so that the catalog can have them back.
    Recall,
    /// Copy the deferred messages out of the oldest segment, so that it can go.
    SetAside,
    /// Copy an object from bookies to the bucket, now that the cluster has one.
    Transfer,
}

/// One bookie's sole right to write objects for some segments. It is good for one attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Its id.
    pub id: ClaimId,
    /// Who does the work.
    pub bookie: NodeId,
    /// What is to be done.
    pub work: Work,
    /// Whose segments they are.
    pub partition: PartitionId,
    /// Their numbers in the message log.
    pub segments: RangeInclusive<u64>,
    /// When it was granted, by the cluster's clock.
    pub granted_at: Timestamp,
    /// Whether its objects go to bookies, because the cluster had no store then.
    pub is_for_bookies: bool,
}

impl Claim {
    /// The id of the message segment with this number.
    pub fn segment(&self, number: u64) -> SegmentId {
        SegmentId { partition: self.partition, log: LogKind::Messages, number }
    }
}

impl super::Catalog {
    /// Fails for a mirror, and in a read-only cluster.
    pub fn check_takes_publishes(&self, topic: &super::Topic) -> tidelog_proto::Result<()> {
        self.store().check_writable()?;
        let Some(source) = topic.mirror_of() else { return Ok(()) };
        let why = format!("topic {:?} is a mirror of {source}; publish there, or cut over first", topic.name);
        Err(Error::new(ErrorCode::Conflict, why))
    }
}
