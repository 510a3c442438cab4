//! Chooses the bookies of a new segment: healthy ones, in different zones, with odds that follow their free space.

use tidelog_env::random::Random;
use tidelog_metadata::{Catalog, Node, NodeRole, majority_of};
use tidelog_proto::NodeId;

/// What a new segment needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need<'a> {
    pub(crate) replicas: usize,
    /// Read-only bookies keep a reserve for the writes without which nothing could make room.
    pub(crate) may_use_reserve: bool,
    /// These bookies have just had no room for the entries that wait, whatever the catalog says.
    pub(crate) full: &'a [NodeId],
}

/// The bookies for a segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(crate) ensemble: Vec<NodeId>,
    /// How many of them are healthy. With no spare bookie, the others are members all the same, and catch up later.
    pub(crate) healthy: usize,
}

/// Why no segment can be opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlacementError {
    /// No other broker would do better.
    #[error("a write needs {needed} bookies that are up, and there are {usable}")]
    TooFew {
        /// The bookies that are up.
        usable: usize,
        /// A majority of the replicas, or all of them if the cluster has fewer bookies than that.
        needed: usize,
    },
    /// Enough bookies are up, and too few of them have room.
    #[error("too few bookies have free space")]
    Full,
    /// Enough bookies are up, so another broker might do better.
    #[error("the partition's owner cannot reach a majority of bookies")]
    Unreachable,
}

/// Chooses `replicas` bookies, a majority of which take appends and are `reachable` from here.
pub(crate) fn place(
    catalog: &Catalog,
    need: Need<'_>,
    reachable: impl Fn(NodeId) -> bool,
    random: &dyn Random,
) -> Result<Placement, PlacementError> {
    let mut candidates: Vec<_> =
        catalog.nodes(NodeRole::Bookie).map(|node| Candidate::new(node, need, reachable(node.id), random)).collect();
    let count = |standing| candidates.iter().filter(|candidate| candidate.standing <= standing).count();
    let (replicas, majority, usable) = (need.replicas, majority_of(need.replicas), count(Standing::Full));
    if usable < majority || candidates.len() < replicas {
        return Err(PlacementError::TooFew { usable, needed: if usable < majority { majority } else { replicas } });
    }
    if count(Standing::Unreachable) < majority {
        return Err(PlacementError::Full);
    }

    let mut chosen: Vec<Candidate<'_>> = Vec::with_capacity(replicas);
    while chosen.len() < replicas {
        let rank = |candidate: &Candidate<'_>| {
            let neighbours = chosen.iter().filter(|member| member.node.zone == candidate.node.zone).count();
            (candidate.standing, neighbours, candidate.draw)
        };
        let best = (0..candidates.len()).min_by_key(|index| rank(&candidates[*index])).expect("counted above");
        chosen.push(candidates.swap_remove(best));
    }

    let at_least = |standing| chosen.iter().filter(|member| member.standing <= standing).count();
    if at_least(Standing::Leaving) < majority {
        return Err(PlacementError::Unreachable);
    }
    Ok(Placement {
        healthy: at_least(Standing::Healthy),
        ensemble: chosen.iter().map(|member| member.node.id).collect(),
    })
}

/// From most to least wanted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Healthy,
    Leaving,
    Unreachable,
    Full,
    Down,
    Lost,
}

struct Candidate<'a> {
    node: &'a Node,
    standing: Standing,
    /// The lowest draw wins.
    draw: u64,
}

impl<'a> Candidate<'a> {
    fn new(node: &'a Node, need: Need<'_>, reachable: bool, random: &dyn Random) -> Self {
        let standing = match node {
            Node { lost: true, .. } => Standing::Lost,
            Node { up: false, .. } => Standing::Down,
            Node { writable: false, .. } if !need.may_use_reserve => Standing::Full,
            _ if need.full.contains(&node.id) => Standing::Full,
            _ if !reachable => Standing::Unreachable,
            Node { leaving: true, .. } | Node { writable: false, .. } => Standing::Leaving,
            _ => Standing::Healthy,
        };
        // The least of exponential draws falls on each candidate in proportion to its rate. Floats that are not
        // negative sort as their bits do.
        let draw = (1.0 - random.fraction()).ln().abs() / node.free_bytes.max(1) as f64;
        Self { node, standing, draw: draw.to_bits() }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use parking_lot::Mutex;
    use rand::rngs::StdRng;
    use rand::{RngCore, SeedableRng};
    use tidelog_metadata::{Change, Registration};

    use super::*;

    struct Seeded(Mutex<StdRng>);

    impl Random for Seeded {
        fn next_u64(&self) -> u64 {
            self.0.lock().next_u64()
        }
    }

    pub(crate) fn bookie(id: u64, zone: &str) -> Node {
        Node {
            registration: Registration {
                id: NodeId(id),
                role: NodeRole::Bookie,
                address: String::new(),
                client_address: String::new(),
                kafka_address: String::new(),
                release: tidelog_proto::Release::current(),
                zone: zone.to_owned(),
            },
            up: true,
            leaving: false,
            lost: false,
            writable: true,
            free_bytes: 1 << 30,
            reserve_bytes: 1 << 20,
        }
    }

    /// A thousand placements among `nodes`, of which `unreachable` are out of reach.
    fn placements(nodes: &[Node], replicas: usize, unreachable: &[u64]) -> Result<Vec<Placement>, PlacementError> {
        let mut catalog = Catalog::default();
        nodes.iter().for_each(|node| catalog.apply(Change::Node(node.clone())));
        let random = Seeded(Mutex::new(StdRng::seed_from_u64(1)));
        let need = Need { replicas, may_use_reserve: false, full: &[] };
        (0..1000).map(|_| place(&catalog, need, |id| !unreachable.contains(&id.0), &random)).collect()
    }

    fn times_chosen(placements: &[Placement], id: u64) -> usize {
        placements.iter().filter(|placement| placement.ensemble.contains(&NodeId(id))).count()
    }

    #[test]
    fn an_ensemble_spans_the_zones() {
        let nodes = [bookie(1, "a"), bookie(2, "a"), bookie(3, "a"), bookie(4, "b"), bookie(5, "c")];
        let placements = placements(&nodes, 3, &[]).unwrap();
        assert_eq!([4, 5].map(|id| times_chosen(&placements, id)), [1000, 1000]);
    }

    #[test]
    fn load_follows_free_space() {
        let nodes = [bookie(1, ""), Node { free_bytes: 3 << 30, ..bookie(2, "") }];
        let roomy = times_chosen(&placements(&nodes, 1, &[]).unwrap(), 2);
        assert!((700..800).contains(&roomy), "{roomy}");
    }

    #[test]
    fn a_healthy_spare_is_preferred_even_in_a_used_zone() {
        let up = bookie(3, "c");
        for ailing in
            [Node { up: false, ..up.clone() }, Node { writable: false, ..up.clone() }, Node { leaving: true, ..up }]
        {
            let placements = placements(&[bookie(1, "a"), bookie(2, "b"), ailing, bookie(4, "a")], 3, &[]).unwrap();
            assert_eq!((times_chosen(&placements, 3), placements[0].healthy), (0, 3));
        }
    }

    #[test]
    fn with_no_spare_writes_go_on_at_two_of_three() {
        let nodes = [bookie(1, "a"), bookie(2, "b"), Node { up: false, ..bookie(3, "c") }];
        let placement = &placements(&nodes, 3, &[]).unwrap()[0];
        assert_eq!((placement.ensemble.len(), placement.healthy), (3, 2));
    }

    #[test]
    fn without_a_majority_the_error_says_whose_fault_it_is() {
        let nodes = [bookie(1, "a"), bookie(2, "b"), Node { up: false, ..bookie(3, "c") }];
        assert_eq!(placements(&nodes, 3, &[2]), Err(PlacementError::Unreachable));
        assert_eq!(placements(&nodes[1..], 3, &[]), Err(PlacementError::TooFew { usable: 1, needed: 2 }));
        let nodes = [bookie(1, "a"), Node { writable: false, ..bookie(2, "b") }, nodes[2].clone()];
        assert_eq!(placements(&nodes, 3, &[]), Err(PlacementError::Full));
    }
}
