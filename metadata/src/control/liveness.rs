//! Which nodes are alive, from their heartbeats.
//!
//! A node is down once its last stream breaks, or after a silence. Time in which the leader was itself stalled or cut
//! off is no evidence, and does not count. A mistake here costs a needless take-over, never a message.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidelog_proto::{Error, ErrorCode, NodeId};
use tokio::time::Instant;

use crate::timing;
use crate::{Catalog, NodeRole, Registration, Report};

/// How many times slower a node may say that its heartbeats are.
pub(crate) const UNHURRIED: u32 = 10;

/// Names a heartbeat stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId {
    node: NodeId,
    number: u64,
}

/// What the leader believes of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    /// It was up under the previous leader, and has yet to be heard.
    Awaited,
    Up(Registration, Report),
    Down {
        since: Instant,
    },
}

struct Contact {
    health: Health,
    /// When it is down, unless it is heard.
    deadline: Instant,
    /// Its open streams. There are two while it replaces one.
    streams: BTreeSet<u64>,
    registration: Option<Registration>,
    /// The progress in its last heartbeat, which is kept when it goes down, and whether that was news.
    progress: (u64, bool),
}

pub(crate) struct Liveness {
    contacts: BTreeMap<NodeId, Contact>,
    last_stream: u64,
    last_look: Instant,
}

impl Liveness {
    /// The nodes that are up have `grace` to be heard.
    pub(crate) fn new(catalog: &Catalog, now: Instant, grace: Duration) -> Self {
        let mut liveness = Self { contacts: BTreeMap::new(), last_stream: 0, last_look: now };
        liveness.adopt(catalog, now, grace);
        liveness
    }

    /// Starts to wait for the catalog's nodes that have no contact.
    fn adopt(&mut self, catalog: &Catalog, now: Instant, grace: Duration) {
        for node in catalog.nodes(NodeRole::Broker).chain(catalog.nodes(NodeRole::Bookie)) {
            self.contacts.entry(node.id).or_insert_with(|| Contact {
                health: if node.up { Health::Awaited } else { Health::Down { since: now } },
                deadline: now + grace,
                streams: BTreeSet::new(),
                registration: None,
                progress: (0, false),
            });
        }
    }

    /// A stream's first heartbeat. Two live nodes cannot share an address, or each would keep replacing the other.
    pub(crate) fn open(&mut self, node: Registration, report: Report, now: Instant) -> Result<StreamId, Error> {
        let is_rival =
            |other: &Registration| other.id != node.id && (other.role, &other.address) == (node.role, &node.address);
        if self.contacts.values().any(|contact| matches!(&contact.health, Health::Up(other, _) if is_rival(other))) {
            let why = format!("another node is up at {}; each needs its own --advertise address", node.address);
            return Err(Error::new(ErrorCode::Conflict, why));
        }
        self.last_stream += 1;
        let stream = StreamId { node: node.id, number: self.last_stream };
        let (mut streams, heard) =
            self.contacts.remove(&node.id).map(|contact| (contact.streams, contact.progress.0)).unwrap_or_default();
        streams.insert(stream.number);
        for rival in self.contacts.values_mut().filter(|contact| contact.registration.as_ref().is_some_and(is_rival)) {
            // If it wakes it has to register again, and is refused.
            rival.streams.clear();
        }
        let (health, progress) = (Health::Up(node.clone(), report), (report.progress.max(heard), false));
        self.contacts.insert(
            node.id,
            Contact { health, deadline: now + timing::NODE_SILENCE, streams, registration: Some(node), progress },
        );
        Ok(stream)
    }

    /// A later heartbeat. Returns whether it is urgent news, or `None` if the node has to register again.
    pub(crate) fn beat(&mut self, stream: StreamId, report: Report, unhurried: bool, now: Instant) -> Option<bool> {
        let contact = self.contacts.get_mut(&stream.node).filter(|contact| contact.streams.contains(&stream.number))?;
        let urgent = !matches!(&contact.health, Health::Up(_, last) if last.writable == report.writable);
        // The first write after a pause is recorded at once, and those that follow it with the periodic rounds.
        let (heard, was_writing) = contact.progress;
        let is_writing = report.progress > heard;
        let urgent = urgent || (is_writing && !was_writing);
        contact.progress = (report.progress.max(heard), is_writing);
        contact.health = Health::Up(contact.registration.clone()?, report);
        contact.deadline = now + if unhurried { timing::NODE_SILENCE * UNHURRIED } else { timing::NODE_SILENCE };
        Some(urgent)
    }

    pub(crate) fn close(&mut self, stream: StreamId, now: Instant) {
        if let Some(contact) = self.contacts.get_mut(&stream.node)
            && contact.streams.remove(&stream.number)
            && contact.streams.is_empty()
            && matches!(contact.health, Health::Up(..))
        {
            contact.health = Health::Down { since: now };
        }
    }

    /// Lets time pass, and returns every node's health. `in_touch` is whether a majority answered the leader lately.
    pub(crate) fn look(&mut self, catalog: &Catalog, now: Instant, in_touch: bool) -> Vec<(NodeId, Health)> {
        let gap = now - std::mem::replace(&mut self.last_look, now);
        for contact in self.contacts.values_mut().filter(|contact| !matches!(contact.health, Health::Down { .. })) {
            if gap > timing::LEADER_STALL || !in_touch {
                contact.deadline = (contact.deadline + gap).min(contact.deadline.max(now + timing::NODE_SILENCE));
            } else if now >= contact.deadline {
                contact.health = Health::Down { since: now };
            }
        }
        self.contacts.retain(|id, contact| matches!(contact.health, Health::Up(..)) || catalog.node(*id).is_some());
        // A node that died while its registration was being committed has been forgotten, and is up in the catalog.
        self.adopt(catalog, now, timing::NODE_SILENCE);
        self.contacts.iter().map(|(id, contact)| (*id, contact.health.clone())).collect()
    }

    /// The most progress that each node has reported to this leader.
    pub(crate) fn progress(&self) -> Vec<(NodeId, u64)> {
        self.contacts.iter().map(|(id, contact)| (*id, contact.progress.0)).collect()
    }

    /// The latest report of each bookie that is up.
    pub(crate) fn reports(&self) -> BTreeMap<NodeId, Report> {
        let reports = self.contacts.values().filter_map(|contact| match &contact.health {
            Health::Up(node, report) if node.role == NodeRole::Bookie => Some((node.id, *report)),
            _ => None,
        });
        reports.collect()
    }
}
