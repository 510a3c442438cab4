//! Conversions between this crate's types and their protobuf forms. Whatever comes in is validated here.

mod call;
mod catalog;
mod command;
mod groups;
mod kafka;
pub(crate) mod raft;
mod status;
mod subscriptions;
mod tiering;
mod tokens;

pub(crate) use tidelog_proto::wire::metadata::v1 as pb;
use tidelog_proto::{Error, NodeId, Result, SegmentId};

pub(crate) use self::call::{channel, within};
pub(crate) use self::catalog::in_pieces;
pub(crate) use self::command::{Verdict, verdict_from_wire, verdict_to_wire};
pub(crate) use self::status::{release_from_wire, release_to_wire};

/// The largest gRPC message between metadata nodes and their clients.
pub(crate) const MESSAGE_BYTES: usize = 16 << 20;

/// The value of a protobuf field that must be present.
pub(crate) fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid(format!("`{field}` is missing, or of a kind that this release does not know")))
}

fn segment_id(wire: Option<tidelog_proto::wire::bookie::v1::Segment>) -> Result<SegmentId> {
    required("segment", wire)?.try_into()
}

fn ensemble_to_wire(ensemble: Vec<NodeId>) -> Vec<u64> {
    ensemble.into_iter().map(|bookie| bookie.0).collect()
}

fn ensemble_from_wire(ensemble: Vec<u64>) -> Vec<NodeId> {
    ensemble.into_iter().map(NodeId).collect()
}
