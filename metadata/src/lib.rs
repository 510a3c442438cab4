//! Tidelog's Raft service for topics, nodes, owners and segments, and its client.

mod catalog;
mod command;

pub use crate::catalog::{Catalog, Change, Counters, Node, NodeRole, Partition, Seal, Segment, Topic, majority_of};
pub use crate::command::{Command, MetadataError, Outcome, Refusal};
