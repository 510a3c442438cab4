//! Which faults strike which nodes, and when. No I/O: a seed always gives the same schedule.
//!
//! Faults come in rounds of up to three that overlap, each on a node of its own. Any nodes may be hit together, whole
//! majorities included: that may stop the cluster for a while, and must never lose a message.

use std::ops::Range;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{SliceRandom, index};
use rand::{Rng, SeedableRng};

use crate::rig::NODES_OF_A_ROLE;

/// Metadata nodes, then bookies, then brokers.
const NODES: usize = 3 * NODES_OF_A_ROLE;

const BOOKIES: Range<usize> = NODES_OF_A_ROLE..2 * NODES_OF_A_ROLE;

/// The nodes, and then the clients.
const HOSTS: usize = NODES + 1;

const MOST_AT_ONCE: usize = 3;

/// From well under the 600 ms after which a silent node is down, to well over.
const PAUSE_MS: Range<u64> = 0..1200;

/// Faults are dealt from a shuffled deck with this many of each, so that even a short run sees most kinds.
const DECK: [(Kind, usize); 8] = [
    (Kind::Kill, 8),
    (Kind::Freeze, 6),
    (Kind::Stop, 4),
    (Kind::FullCut, 4),
    (Kind::PartialCut, 4),
    (Kind::OneWayCut, 4),
    (Kind::KillAll, 1),
    (Kind::Wipe, 1),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Kill,
    Freeze,
    Stop,
    FullCut,
    PartialCut,
    OneWayCut,
    KillAll,
    Wipe,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Kill => "kill -9",
            Self::Freeze => "SIGSTOP",
            Self::Stop => "SIGTERM",
            Self::FullCut => "full cut",
            Self::PartialCut => "partial cut",
            Self::OneWayCut => "one-way cut",
            Self::KillAll => "kill -9 of all",
            Self::Wipe => "wiped bookie",
        }
    }

    /// Whether it needs every node running, and so a round to itself.
    fn is_alone(self) -> bool {
        matches!(self, Self::KillAll | Self::Wipe)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Fault {
    pub(super) kind: Kind,
    pub(super) node: usize,
    /// For a cut, the hosts from and to which packets are dropped.
    pub(super) dropped: Vec<(usize, usize)>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Round {
    pub(super) faults: Vec<Fault>,
    /// A pause and then a fault's index. Each fault has two steps: it begins at its first, and ends at its second.
    pub(super) steps: Vec<(Duration, usize)>,
}

pub(super) struct Schedule {
    random: StdRng,
    deck: Vec<Kind>,
}

impl Schedule {
    pub(super) fn new(seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), deck: Vec::new() }
    }

    pub(super) fn next_round(&mut self) -> Round {
        let kinds = self.deal();
        let nodes = index::sample(&mut self.random, NODES, kinds.len());
        let faults: Vec<_> = kinds.into_iter().zip(nodes).map(|(kind, node)| self.aim(kind, node)).collect();
        let mut order: Vec<_> = (0..faults.len()).chain(0..faults.len()).collect();
        order.shuffle(&mut self.random);
        let steps = order.into_iter().map(|fault| (Duration::from_millis(self.random.random_range(PAUSE_MS)), fault));
        Round { faults, steps: steps.collect() }
    }

    fn deal(&mut self) -> Vec<Kind> {
        if self.deck.is_empty() {
            self.deck.extend(DECK.into_iter().flat_map(|(kind, count)| std::iter::repeat_n(kind, count)));
            self.deck.shuffle(&mut self.random);
        }
        let together = self.deck.iter().take_while(|kind| !kind.is_alone()).count();
        let count = self.random.random_range(1..=MOST_AT_ONCE).min(together).max(1);
        self.deck.drain(..count).collect()
    }

    fn aim(&mut self, kind: Kind, node: usize) -> Fault {
        let node = if kind == Kind::Wipe { self.random.random_range(BOOKIES) } else { node };
        let mut others: Vec<_> = (0..HOSTS).filter(|host| *host != node).collect();
        others.shuffle(&mut self.random);
        let some = &others[..self.random.random_range(1..others.len())];
        let both_ways = |hosts: &[usize]| hosts.iter().flat_map(|&host| [(node, host), (host, node)]).collect();
        let dropped = match kind {
            Kind::FullCut => both_ways(&others),
            Kind::PartialCut => both_ways(some),
            Kind::OneWayCut if self.random.random() => some.iter().map(|&host| (node, host)).collect(),
            Kind::OneWayCut => some.iter().map(|&host| (host, node)).collect(),
            _ => Vec::new(),
        };
        Fault { kind, node, dropped }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn rounds(seed: u64) -> Vec<Round> {
        let mut schedule = Schedule::new(seed);
        (0..100).map(|_| schedule.next_round()).collect()
    }

    #[test]
    fn a_seed_gives_one_schedule_with_every_kind_of_fault() {
        assert!(rounds(1) == rounds(1) && rounds(1) != rounds(2));
        let kinds: BTreeSet<_> = rounds(1).iter().flat_map(|round| &round.faults).map(|fault| fault.kind).collect();
        assert_eq!(kinds.len(), DECK.len());
    }

    #[test]
    fn faults_overlap_only_on_different_nodes_and_never_with_a_wipe() {
        assert!(rounds(3).iter().any(|round| round.faults.len() == MOST_AT_ONCE));
        for Round { faults, .. } in rounds(3) {
            assert_eq!(faults.iter().map(|fault| fault.node).collect::<BTreeSet<_>>().len(), faults.len());
            assert!(faults.len() == 1 || faults.iter().all(|fault| !fault.kind.is_alone()));
        }
    }
}
