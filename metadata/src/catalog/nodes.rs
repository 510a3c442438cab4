//! Brokers and bookies.

use std::ops::Deref;

use tidelog_env::rpc::check_address;
use tidelog_proto::{Error, ErrorCode, NodeId, Release, TopicSettings};

use super::{Catalog, Segment, majority_of};

const TEXT_BYTES: usize = 512;

/// However little room is left, a segment may grow to this size.
const LEAST_SEGMENT_BYTES: u64 = 32 << 10;

/// What a registered node does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeRole {
    /// Owns partitions.
    Broker,
    /// Stores entries.
    Bookie,
}

/// What a broker or bookie says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    /// Its id.
    pub id: NodeId,
    /// What it does.
    pub role: NodeRole,
    /// Where other nodes reach it.
    pub address: String,
    /// Where clients reach a broker.
    pub client_address: String,
    /// Where Kafka clients reach a broker; empty if they cannot.
    pub kafka_address: String,
    /// Its failure domain; empty where there are none.
    pub zone: String,
    /// What it runs.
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

/// A broker or a bookie. The fields of its registration can be read as its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// What it has last said of itself.
    pub registration: Registration,
    /// Whether its heartbeats arrive.
    pub up: bool,
    /// It is being drained or decommissioned: it gets no new work, and what it has moves elsewhere.
    pub leaving: bool,
    /// A bookie that has been down too long, or whose address a new bookie has taken. Its copies are made again.
    pub lost: bool,
    /// Whether a bookie takes appends.
    pub writable: bool,
    /// A bookie's free space, roughly: it is recorded only when it has changed a good deal.
    pub free_bytes: u64,
    /// The space that a full bookie still has for the state logs and queue logs of all partitions together.
    pub reserve_bytes: u64,
}

impl Node {
    /// Whether it may be given new partitions or segments.
    pub fn takes_work(&self) -> bool {
        self.up && !self.leaving && !self.lost && (self.writable || self.role == NodeRole::Broker)
    }

    /// Whether it is up, and counted on.
    pub fn is_serving(&self) -> bool {
        self.up && !self.lost
    }

    /// How far a bookie's true free space may be from the recorded one: a tenth, and at least 1 MiB.
    pub(crate) fn free_bytes_slack(&self) -> u64 {
        (self.free_bytes / 10).max(1 << 20)
    }
}

impl Catalog {
    /// The size that a topic's segments may reach. Settled messages free their space a segment at a time, and compaction
    /// on bookies first needs room for a copy of one. There, one segment of every partition takes an eighth of the free space.
    pub fn roll_bytes(&self, settings: TopicSettings) -> u64 {
        if !(settings.drop_settled || settings.compact && self.store().url.is_empty()) {
            return settings.roll_bytes();
        }
        let room_bytes =
            self.nodes(NodeRole::Bookie).map(|bookie| bookie.reserve_bytes.max(bookie.free_bytes / 8)).max();
        let share_bytes = room_bytes.unwrap_or(0) / u64::from(settings.partitions);
        settings.roll_bytes().min(share_bytes.max(LEAST_SEGMENT_BYTES))
    }

    /// Fails unless there are bookies for a topic with so many replicas.
    pub fn check_bookies(&self, replicas: u32) -> Result<(), Error> {
        let bookies = self.nodes(NodeRole::Bookie).filter(|bookie| !bookie.lost && !bookie.leaving).count();
        if bookies >= replicas as usize {
            return Ok(());
        }
        let advice = if bookies == 0 { "start a bookie" } else { "start more bookies, or ask for fewer replicas" };
        let why =
            format!("`replicas` is {replicas}, which needs as many bookies, and the cluster has {bookies}; {advice}");
        Err(Error::new(ErrorCode::NotEnoughBookies, why))
    }

    /// Whether enough bookies are up for a write with so many `replicas`, and too few of them have room for it.
    pub fn is_too_full_for(&self, replicas: u32, size_bytes: u64) -> bool {
        let needed = majority_of(replicas as usize);
        let serving = || self.nodes(NodeRole::Bookie).filter(|bookie| bookie.is_serving());
        // A bookie that is nearly full takes a last entry of up to the size of its reserve.
        let room_bytes =
            |bookie: &Node| bookie.free_bytes.saturating_add(bookie.free_bytes_slack() + bookie.reserve_bytes);
        let with_room = serving().filter(|bookie| bookie.writable && size_bytes <= room_bytes(bookie));
        with_room.take(needed).count() < needed && serving().count() >= needed
    }

    /// How many more members a segment's ensemble needs since its topic's `replicas` was raised.
    pub fn members_wanted(&self, segment: &Segment) -> usize {
        let settings = self.settings_of(segment.id.partition).filter(|_| segment.object.is_none());
        settings.map_or(0, |settings| (settings.replicas as usize).saturating_sub(segment.ensemble.len()))
    }

    /// The bookies of a segment that are up and read-only.
    pub fn full_members<'a>(&'a self, segment: &'a Segment) -> impl Iterator<Item = &'a Node> {
        segment.ensemble.iter().filter_map(|id| self.node(*id)).filter(|bookie| bookie.up && !bookie.writable)
    }
}

impl Deref for Node {
    type Target = Registration;

    fn deref(&self) -> &Registration {
        &self.registration
    }
}
