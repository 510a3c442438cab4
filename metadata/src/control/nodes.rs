//! Brings the catalog's nodes in line with what the leader believes of them. While that stays the same, and free
//! space roughly so, nothing is changed.

use std::time::Duration;

use tidelog_proto::NodeId;
use tokio::time::Instant;

use super::Health;
use crate::{Catalog, Change, Counters, Node, NodeRole, Registration, Report};

/// A broker's id dies with its process, so one that stays down is only listed for the operator to notice.
pub(super) const FORGET_BROKER_AFTER: Duration = Duration::from_secs(5 * 60);

/// Long enough for a reboot, which is cheaper than copying all that a bookie holds.
pub(super) const LOSE_BOOKIE_AFTER: Duration = Duration::from_secs(10 * 60);

pub(super) fn reconcile(draft: &mut Catalog, id: NodeId, health: Health, now: Instant) {
    match (health, draft.node(id).cloned()) {
        // It registered while the format was being raised.
        (Health::Up(registration, _), _) if registration.release.format < draft.format() => {}
        (Health::Up(registration, report), known) => mark_up(draft, registration, report, known),
        (Health::Down { since }, Some(node)) => mark_down(draft, node, now - since),
        (Health::Down { .. }, None) | (Health::Awaited, _) => {}
    }
}

fn mark_up(draft: &mut Catalog, registration: Registration, report: Report, known: Option<Node>) {
    if known.is_none() {
        supersede(draft, &registration);
    }
    let leaving = known.as_ref().is_some_and(|node| node.leaving);
    let Report { writable, free_bytes, reserve_bytes, .. } = report;
    let is_close = |node: &Node| node.free_bytes.abs_diff(free_bytes) <= node.free_bytes_slack();
    let free_bytes = known.filter(is_close).map_or(free_bytes, |node| node.free_bytes);
    put(draft, Node { registration, up: true, leaving, lost: false, writable, free_bytes, reserve_bytes });
}

/// A newcomer on a node's address shows that that broker's process, or that bookie's disk, is gone.
fn supersede(draft: &mut Catalog, newcomer: &Registration) {
    let before = draft.clone();
    for old in before.nodes(newcomer.role).filter(|old| old.address == newcomer.address) {
        match old.role {
            NodeRole::Broker => draft.apply(Change::NodeRemoved(old.id)),
            NodeRole::Bookie => put(draft, Node { up: false, lost: true, ..old.clone() }),
        }
    }
}

fn mark_down(draft: &mut Catalog, node: Node, down_for: Duration) {
    match node.role {
        NodeRole::Broker if down_for >= FORGET_BROKER_AFTER => draft.apply(Change::NodeRemoved(node.id)),
        NodeRole::Broker => put(draft, Node { up: false, ..node }),
        NodeRole::Bookie => {
            let lost = node.lost || node.leaving || down_for >= LOSE_BOOKIE_AFTER;
            put(draft, Node { up: false, lost, ..node });
        }
    }
}

/// A bookie that is down holds the format back, since it may return as it was. A broker never returns.
pub(super) fn raise_format(draft: &mut Catalog, of_members: u32) {
    let bookies = draft.nodes(NodeRole::Bookie).filter(|bookie| !bookie.lost);
    let nodes = bookies.chain(draft.nodes(NodeRole::Broker).filter(|broker| broker.up));
    let format = nodes.map(|node| node.release.format).fold(of_members, u32::min);
    if format > draft.format() {
        draft.apply(Change::Counters(Counters { format, ..draft.counters() }));
    }
}

/// Removes the lost bookies that are in no ensemble.
pub(super) fn remove_unneeded_bookies(draft: &mut Catalog) {
    let before = draft.clone();
    for lost in before.nodes(NodeRole::Bookie).filter(|bookie| bookie.lost) {
        if !before.segments_on_bookies().any(|segment| segment.ensemble.contains(&lost.id)) {
            draft.apply(Change::NodeRemoved(lost.id));
        }
    }
}

/// Writing an equal record would still copy part of the map, ten times a second.
fn put(draft: &mut Catalog, node: Node) {
    if draft.node(node.id) != Some(&node) {
        draft.apply(Change::Node(node));
    }
}
