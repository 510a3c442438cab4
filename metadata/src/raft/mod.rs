//! Replicates the catalog with openraft.
//!
//! The log holds changes, not commands, so followers decide nothing. Raft knows a member by its [`Incarnation`] and
//! not by the id that the operator gave it, so a node that has lost its disk can never be taken for a voter.

mod election;
mod group;
mod log;
mod machine;
mod network;
mod probation;
mod pulse;
mod service;

use std::sync::Arc;

use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf};
use openraft::{Config, EntryPayload, SnapshotPolicy};

pub(crate) use self::election::keep_led;
pub(crate) use self::group::{Group, Identity};
pub(crate) use self::log::Log;
pub(crate) use self::machine::{Applied, Machine};
pub(crate) use self::network::{Network, greet};
pub(crate) use self::probation::{Probation, hear_peers};
pub(crate) use self::pulse::Pulse;
pub(crate) use self::service::serve;
use crate::{Catalog, Change, timing};

openraft::declare_raft_types!(
    pub(crate) Types:
        D = Proposal,
        // Whether the proposal's base was the current catalog.
        R = bool,
        NodeId = Incarnation,
        Node = Peer,
);

pub(crate) type Raft = openraft::Raft<Types, Machine>;
pub(crate) type Entry = EntryOf<Types>;
pub(crate) type LogId = LogIdOf<Types>;
pub(crate) type Vote = VoteOf<Types>;
pub(crate) type Snapshot = SnapshotOf<Types, Arc<Catalog>>;
pub(crate) type SnapshotMeta = SnapshotMetaOf<Types>;
pub(crate) type StoredMembership = StoredMembershipOf<Types>;

/// The random number of a member's data directory.
pub(crate) type Incarnation = u64;

/// The largest message between members. It holds the deletion of a topic with ten million segments.
const MESSAGE_BYTES: usize = 256 << 20;

/// A member of the group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Peer {
    pub id: u64,
    pub address: String,
    /// Whether it replaced another, as opposed to founding the group.
    pub joined: bool,
}

/// Changes that apply only to the catalog of version `base`.
#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display("{} changes to version {base}", changes.len())]
pub(crate) struct Proposal {
    pub base: u64,
    pub changes: Arc<[Change]>,
}

fn changes_in(entry: &Entry) -> usize {
    match &entry.payload {
        EntryPayload::Normal(proposal) => proposal.changes.len(),
        EntryPayload::Blank | EntryPayload::Membership(_) => 0,
    }
}

pub(crate) fn config() -> Arc<Config> {
    let config = Config {
        cluster_name: "tidelog".to_owned(),
        // `election.rs` keeps the time. These remain as the deadlines of a heartbeat and of a vote.
        enable_heartbeat: false,
        enable_elect: false,
        heartbeat_interval: timing::RAFT_CALL.as_millis() as u64,
        election_timeout_min: timing::VOTE_CALL.as_millis() as u64,
        election_timeout_max: timing::VOTE_CALL.as_millis() as u64 + 1,
        // The stored commit index may lag, so a restarted leader has to be elected again.
        enable_leader_restore: Some(false),
        // Rot in a follower's last write looks like a torn write. That must not bring the leader down.
        allow_log_reversion: Some(true),
        backoff: "10ms 20ms ...200ms".to_owned(),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(5_000),
        replication_lag_threshold: 10_000,
        max_in_snapshot_log_to_keep: 64,
        install_snapshot_timeout: 120_000,
        api_channel_size: Some(1024),
        notification_channel_size: Some(1024),
        ..Config::default()
    };
    Arc::new(config.validate().expect("these constants fit together"))
}
