//! Tidelog's Raft service for topics, nodes, owners and segments, and its client.

mod catalog;
mod client;
mod command;
mod status;
mod wire;

pub use crate::catalog::{Catalog, Change, Counters, Node, NodeRole, Partition, Seal, Segment, Topic, majority_of};
pub use crate::client::{MetadataClient, Registered};
pub use crate::command::{Command, MetadataError, Outcome, Refusal};
pub use crate::status::{Member, Registration, Report, Status};
