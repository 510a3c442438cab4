//! What nodes tell the leader about themselves, and what the leader knows beyond the catalog.

use std::collections::BTreeMap;

use tidelog_env::rpc::check_address;
use tidelog_proto::{Error, NodeId, Release};

use crate::NodeRole;

const TEXT_BYTES: usize = 512;

/// What a broker or bookie says of itself. The fields are those of [`Node`](crate::Node).
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "described in `Node`")]
pub struct Registration {
    pub id: NodeId,
    pub role: NodeRole,
    pub address: String,
    pub client_address: String,
    pub kafka_address: String,
    pub zone: String,
    pub release: Release,
}

impl Registration {
    pub(crate) fn check(&self) -> Result<(), Error> {
        check_address(&self.address).map_err(|bad| Error::invalid(bad.to_string()))?;
        let texts = [
            ("address", &self.address),
            ("client address", &self.client_address),
            ("Kafka address", &self.kafka_address),
            ("zone", &self.zone),
            ("version", &self.release.version),
        ];
        match texts.into_iter().find(|(_, text)| text.len() > TEXT_BYTES) {
            Some((what, _)) => Err(Error::invalid(format!("a node's {what} must be at most {TEXT_BYTES} bytes long"))),
            None => Ok(()),
        }
    }
}

/// How a bookie is doing. A broker sends the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Whether it takes appends.
    pub writable: bool,
    /// The disk space that it uses.
    pub used_bytes: u64,
    /// The disk space that it may still use.
    pub free_bytes: u64,
    /// The segments of which it should have a complete copy and has none.
    pub missing_copies: u64,
}

/// What the leader knows beyond the catalog.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The Raft group, in order of id.
    pub members: Vec<Member>,
    /// The latest report of each bookie that is up.
    pub reports: BTreeMap<NodeId, Report>,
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
