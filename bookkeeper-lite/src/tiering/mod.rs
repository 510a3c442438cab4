//! Segments in the object store: writing them there, rewriting them, and reading them back.
//!
//! The metadata leader grants a bookie a claim, and its [`worker`] makes one attempt at it: write an object under the
//! claim's name, verify it, and have it recorded. Local copies and replaced objects go only once the catalog shows
//! that. So a crash at any point leaves at most an object that nothing refers to, which the leader's sweep deletes.
//!
//! A cluster without a store makes objects only in order to compact them, and keeps each in a [`carrier`] on its bookies.

mod aside;
mod carrier;
mod checkpoint;
mod compaction;
mod counting;
mod format;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod indexes;
mod manifests;
mod multipart;
mod outcomes;
mod parts;
mod read_ahead;
mod reader;
mod restore;
mod rewrite;
#[cfg(test)]
mod tests;
mod upload;
pub(crate) mod worker;
mod writer;

use tidelog_metadata::Refusal;
use tidelog_node::bucket::BucketError;

pub use self::reader::ObjectReader;
pub use self::restore::{Restored, RestoredPartition, rehearse, restore};

/// Why an attempt at a claim failed.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Bucket(#[from] BucketError),
    #[error(transparent)]
    Read(#[from] crate::ReadError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Batch(#[from] tidelog_proto::Error),
    #[error("the bookies' entries of segment {0} do not match its seal")]
    NotAsSealed(tidelog_proto::SegmentId),
    #[error("no readable checkpoint tells how the transactions in segment {0} have ended")]
    Undecided(tidelog_proto::SegmentId),
    #[error("its segments are gone")]
    Gone,
    #[error("the bookie has restarted")]
    Restarted,
}
