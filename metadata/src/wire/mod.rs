//! Conversions between this crate's types and their protobuf forms. Whatever comes in is validated here.

mod call;
mod catalog;
mod command;
mod kafka;
mod mapping;
pub(crate) mod raft;
mod sqs;
mod status;
mod tiering;
mod transactions;

pub(crate) use tidelog_proto::wire::metadata::v1 as pb;
use tidelog_proto::{Error, Result};

pub(crate) use self::call::{channel, within};
pub(crate) use self::catalog::in_pieces;
pub(crate) use self::command::{Verdict, verdict_from_wire, verdict_to_wire};
pub(crate) use self::mapping::Wire;

/// The largest gRPC message between metadata nodes and their clients.
pub(crate) const MESSAGE_BYTES: usize = 16 << 20;

/// The value of a protobuf field that must be present.
pub(crate) fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid(format!("`{field}` is missing, or of a kind that this release does not know")))
}

/// Gives `From` and `TryFrom` to the types that are sent or stored by themselves.
macro_rules! conversions {
    ($($ours:ty = $theirs:ty),*) => {$(
        impl From<$ours> for $theirs {
            fn from(it: $ours) -> Self {
                it.to_wire()
            }
        }

        impl TryFrom<$theirs> for $ours {
            type Error = Error;

            fn try_from(wire: $theirs) -> Result<Self> {
                Self::from_wire(wire, "")
            }
        }
    )*};
}

conversions! {
    crate::Change = pb::Change,
    crate::Command = pb::Command,
    crate::Registration = pb::Registration,
    crate::Report = pb::Report,
    crate::Seal = pb::Seal,
    crate::Status = pb::GetStatusResponse
}
