//! What one bookie owes one segment. Every bookie works this out from the catalog alone, so repair needs no leader.

use tidelog_metadata::{Catalog, Node, NodeRole, Segment};
use tidelog_proto::{EntryId, NodeId, Release};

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
    /// Replace the damaged entries of an open segment, and have it sealed if doubt remains.
    Mend,
    /// Pull a whole copy, and take a place in the ensemble. The bookie of rank 0 does it, unless it stalls.
    Join { vacancy: Vacancy, end: EntryId, rank: u32 },
    /// Drop a copy that no ensemble counts.
    Release,
}

/// A place in an ensemble that is to be filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Vacancy {
    /// That of a member which is lost or leaving.
    Of(NodeId),
    /// A new one after so many members, since the topic's `replicas` has been raised.
    After(usize),
}

impl Vacancy {
    /// Whether a request to fill it can still succeed.
    pub(super) fn is_unfilled(self, segment: &Segment) -> bool {
        match self {
            Self::Of(old) => segment.ensemble.contains(&old),
            Self::After(members) => segment.ensemble.len() == members,
        }
    }
}

pub(super) fn duty(catalog: &Catalog, me: NodeId, segment: &Segment, local: Local) -> Option<Duty> {
    let is_member = segment.ensemble.contains(&me);
    let Some(seal) = segment.seal else { return (is_member && local == Local::Incomplete).then_some(Duty::Mend) };
    if is_member {
        return (local != Local::Complete).then_some(Duty::CatchUp { end: seal.end });
    }
    let Some(vacancy) = vacancy(catalog, segment) else { return (local != Local::Nothing).then_some(Duty::Release) };
    if let Some(rank) = successors(catalog, segment, vacancy).iter().position(|successor| *successor == me) {
        return Some(Duty::Join { vacancy, end: seal.end, rank: rank as u32 });
    }
    // A bookie that has just restarted is still down in the catalog, and keeps its part in order to resume.
    let is_out_of_the_running = catalog.node(me).is_some_and(|node| node.up);
    (local == Local::Incomplete && is_out_of_the_running).then_some(Duty::Release)
}

/// The place to fill next: a lost member's, then a new one, then that of a member which is leaving and can still be read.
pub(super) fn vacancy(catalog: &Catalog, segment: &Segment) -> Option<Vacancy> {
    let first = |departs: fn(&Node) -> bool| {
        segment.ensemble.iter().copied().find(|member| catalog.node(*member).is_none_or(departs)).map(Vacancy::Of)
    };
    let is_short = catalog.format() >= Release::FORMAT_2 && catalog.members_wanted(segment) > 0;
    let added = is_short.then_some(Vacancy::After(segment.ensemble.len()));
    first(|node| node.lost).or(added).or_else(|| first(|node| node.leaving))
}

/// The bookies that could fill a vacancy, best first: by the zones that stay, then by rendezvous hash.
pub(super) fn successors(catalog: &Catalog, segment: &Segment, vacancy: Vacancy) -> Vec<NodeId> {
    let staying = segment.ensemble.iter().filter(|id| Vacancy::Of(**id) != vacancy);
    let staying: Vec<_> = staying.filter_map(|id| catalog.node(*id)).collect();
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
