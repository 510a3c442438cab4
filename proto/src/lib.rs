//! What every part of Tidelog agrees on: wire types, ids, limits, errors, and the formats of batches and entries.
//! Nothing here does I/O.

pub mod access;
pub mod batch;
pub mod bulk;
pub mod checkpoint;
mod codec;
pub mod dead_letter;
mod delivery;
pub mod entry;
mod error;
mod fetch;
mod ids;
pub mod json;
pub mod limits;
mod message;
mod names;
mod publish;
mod receipt;
mod release;
pub mod routing;
mod submission;
pub mod subscription;
#[cfg(test)]
mod tests;
mod time;
mod topic;
pub mod trace;
pub mod transaction;
pub mod units;
pub mod wire;

pub use crate::error::{Error, ErrorCode, Result};
pub use crate::fetch::{FetchLimits, Fetched, Position, StoredBatch};
pub use crate::ids::{
    ClaimId, ClusterId, EntryId, Epoch, GroupId, LogKind, MemberId, NodeId, Offset, PartitionId, ProducerId, SegmentId,
    Sequence, SubscriptionId, TopicId,
};
pub use crate::message::{Header, Message, StoredMessage};
pub use crate::names::{check_group_name, check_label, check_name};
pub use crate::publish::{Acks, Placed, Published};
pub use crate::receipt::Receipt;
pub use crate::release::Release;
pub use crate::submission::Submission;
pub use crate::subscription::{SubscriptionChange, SubscriptionSettings};
pub use crate::time::{Timestamp, duration_from_wire, duration_to_wire};
pub use crate::topic::{SettingsChange, TopicSettings};
pub use crate::transaction::TransactionId;
