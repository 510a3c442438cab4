//! What one bookie owes one segment. Every bookie works this out from the catalog alone, so repair needs no leader.

use tidelog_metadata::{Catalog, Node, NodeRole, Segment};
use tidelog_proto::{EntryId, NodeId};

/// What a bookie has of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Local {
    Nothing,
    /// Short of the sealed end, damaged, or in doubt.
    Incomplete,
    /// All up to the sealed end; of an open segment, a sound prefix.
    Complete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Duty {
    /// Pull what is missing up to the sealed end.
    CatchUp { end: EntryId },
    /// Replace the damaged entries of an open segment. Doubt about it lasts until it is sealed.
    Mend,
    /// Pull a whole copy, and take the place of `old`. The bookie of rank 0 does it, unless it stalls.
    Replace { old: NodeId, end: EntryId, rank: u32 },
    /// Drop a copy that no ensemble counts.
    Release,
}

pub(super) fn duty(catalog: &Catalog, me: NodeId, segment: &Segment, local: Local) -> Option<Duty> {
    let is_member = segment.ensemble.contains(&me);
    let Some(seal) = segment.seal else { return (is_member && local == Local::Incomplete).then_some(Duty::Mend) };
    if is_member {
        return (local != Local::Complete).then_some(Duty::CatchUp { end: seal.end });
    }
    let Some(old) = departing(catalog, segment) else { return (local != Local::Nothing).then_some(Duty::Release) };
    if let Some(rank) = successors(catalog, segment, old).iter().position(|successor| *successor == me) {
        return Some(Duty::Replace { old, end: seal.end, rank: rank as u32 });
    }
    // A bookie that has just restarted is still down in the catalog, and keeps its part in order to resume.
    let is_out_of_the_running = catalog.node(me).is_some_and(|node| node.up);
    (local == Local::Incomplete && is_out_of_the_running).then_some(Duty::Release)
}

/// The member to replace next: a lost one before one that is leaving, whose copy can still be read.
pub(super) fn departing(catalog: &Catalog, segment: &Segment) -> Option<NodeId> {
    let first = |departs: fn(&Node) -> bool| {
        segment.ensemble.iter().copied().find(|member| catalog.node(*member).is_none_or(departs))
    };
    first(|node| node.lost).or_else(|| first(|node| node.leaving))
}

/// The bookies that could take the place of `old`, best first: by the zones that stay, then by rendezvous hash.
pub(super) fn successors(catalog: &Catalog, segment: &Segment, old: NodeId) -> Vec<NodeId> {
    let staying: Vec<_> = segment.ensemble.iter().filter(|id| **id != old).filter_map(|id| catalog.node(*id)).collect();
    let mut candidates: Vec<_> = catalog.nodes(NodeRole::Bookie).collect();
    candidates.retain(|node| node.takes_work() && !segment.ensemble.contains(&node.id));
    candidates.sort_by_cached_key(|node| {
        let neighbours = staying.iter().filter(|member| member.zone == node.zone).count();
        (
            neighbours,
            [node.id.0, segment.id.partition.0, segment.id.log as u64, segment.id.number].into_iter().fold(0, mix),
        )
    });
    candidates.into_iter().map(|node| node.id).collect()
}

/// A hash that is the same in every build, since bookies of different releases should agree.
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}
