//! Tidelog's Raft service for topics, nodes, owners, segments, groups and subscriptions, and its client.
//!
//! A command travels from `client` to the leader's `server`, is decided in `control`, is replicated by `raft` as the
//! changes that it makes to the `catalog`, is flushed by `store`, and comes back to every client through its watch.

mod bucket;
mod catalog;
mod client;
mod command;
mod control;
#[cfg(test)]
mod fixtures;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod raft;
mod server;
mod status;
mod store;
#[cfg(test)]
mod testing;
pub mod timing;
mod wire;

pub use crate::bucket::{Listed, Marker, ObjectKind, ObjectName, ReadManifests, Snapshot, StoreLink, TakenTurn};
pub use crate::catalog::{
    Attachment, COORDINATORS, Catalog, Change, Claim, Counters, Credential, Deferral, Deletion, Floor, FormerFilter,
    Group, GroupMember, Growth, KafkaEdit, KafkaTerms, Manifest, MemberKey, Mirror, MoveState, MoveTarget, MoveTask,
    Node, NodeRole, Note, Object, Partition, Pending, PendingOffsets, Registration, Roster, Seal, Seat, Segment, Share,
    ShareEdit, ShareGroup, Sleeper, Sleepers, SqsRecord, Store, Subscription, SubscriptionKey, Terms, Topic, Turn,
    Upkeep, Work, majority_of,
};
pub use crate::client::{MetadataClient, Registered};
pub use crate::command::{
    Command, Committer, GroupCommand, KafkaCommand, MetadataError, Offsets, Outcome, Recalled, Refusal, Salvage,
    SubscriptionCommand, TransactionCommand,
};
pub use crate::server::{Examine, MetadataConfig, RunError, run};
pub use crate::status::{Member, Report, Snapshots, Status};
pub use crate::store::StoreError;
