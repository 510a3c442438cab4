//! What the leader knows beyond the catalog: the bookies' latest reports, and the members of its group.

use std::collections::BTreeMap;

use tidelog_proto::NodeId;

/// How a bookie is doing. A broker sends the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Whether it takes appends.
    pub writable: bool,
    /// The disk space that it uses.
    pub used_bytes: u64,
    /// The disk space that it may still use.
    pub free_bytes: u64,
    /// See [`Node::reserve_bytes`](crate::Node::reserve_bytes).
    pub reserve_bytes: u64,
    /// The segments of which it should have a complete copy and has none.
    pub missing_copies: u64,
    /// How far it has flushed its append stream. For one data directory this never falls.
    pub progress: u64,
}

/// What the leader knows beyond the catalog.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The Raft group, in order of id.
    pub members: Vec<Member>,
    /// The latest report of each bookie that is up.
    pub reports: BTreeMap<NodeId, Report>,
    /// `None` without a store.
    pub snapshots: Option<Snapshots>,
}

/// How the catalog's snapshots in the bucket are doing. One that is old is sound for as long as nothing changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshots {
    /// The age of the newest, or `None` until this leader has stored one.
    pub age_ms: Option<u64>,
    /// For how long the next one has been due.
    pub overdue_ms: u64,
    /// Why the last try failed. Empty if it did not.
    pub problem: String,
}

/// A member of the Raft group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// The id that it was started with.
    pub id: u64,
    /// Where it is reached.
    pub address: String,
    /// Whether it leads.
    pub leader: bool,
    /// Whether it answers the leader.
    pub up: bool,
    /// False while it catches up in order to replace another.
    pub voter: bool,
    /// Its release; empty if it has not told.
    pub version: String,
}
