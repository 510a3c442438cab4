//! Keeps partitions on brokers that are up, off brokers that are leaving, and evenly spread.
//!
//! A partition is taken from a broker that is down. A broker that is up is asked to release it, by naming a successor,
//! so that its clients see no failed write. Once all is settled a round costs nothing per partition.

use std::collections::BTreeMap;
use std::time::Duration;

use tidelog_proto::{Epoch, NodeId, PartitionId};
use tokio::time::Instant;

use super::assignment::{self, Loads, takes_work};
use crate::timing;
use crate::{Catalog, Node, NodeRole, Partition};

/// Brokers often come and go in groups, so evening out waits until they have stopped.
pub(super) const STABLE_AFTER: Duration = Duration::from_secs(1);

/// Evening out adds moves only up to this many at a time.
pub(super) const GENTLE_MOVES: usize = 64;

/// How many of a broker's partitions are compared to find one whose topic the receiver is short of.
const SAMPLE: usize = 128;

pub(super) struct Balancer {
    /// Each broker's id, `up` and `leaving` in the last round.
    brokers: Option<Vec<(NodeId, bool, bool)>>,
    stable_since: Instant,
    /// When each owner was first seen to have a successor.
    asked: BTreeMap<(PartitionId, Epoch), Instant>,
    settled: bool,
}

impl Balancer {
    pub(super) fn new(now: Instant) -> Self {
        Self { brokers: None, stable_since: now, asked: BTreeMap::new(), settled: false }
    }

    /// Says that partitions have come, gone or moved.
    pub(super) fn unsettle(&mut self) {
        self.settled = false;
    }

    pub(super) fn run(&mut self, draft: &mut Catalog, now: Instant, periodic: bool) {
        let brokers = Some(draft.nodes(NodeRole::Broker).map(|node| (node.id, node.up, node.leaving)).collect());
        let mut loads = Loads::default();
        if self.brokers != brokers {
            (self.brokers, self.stable_since) = (brokers, now);
            assignment::take_over(draft, &mut loads);
        } else if self.settled || !periodic {
            return;
        }
        self.review_successors(draft, &mut loads, now);
        let is_even = now >= self.stable_since + STABLE_AFTER && even_out(draft, &mut loads, self.asked.len());
        self.settled = is_even && self.asked.is_empty();
    }

    fn review_successors(&mut self, draft: &mut Catalog, loads: &mut Loads, now: Instant) {
        let (before, asked_before) = (draft.clone(), std::mem::take(&mut self.asked));
        for partition in before.partitions() {
            let mut successor = partition.successor.filter(|successor| takes_work(&before, *successor));
            if successor.is_none() && partition.owner.is_some_and(|owner| !takes_work(&before, owner)) {
                successor = loads.pick(draft, partition.topic, Node::takes_work);
            }
            if successor != partition.successor {
                loads.put(draft, Partition { successor, ..partition.clone() });
            }
            if successor.is_some() {
                let key = (partition.id, partition.epoch);
                let since = asked_before.get(&key).copied().unwrap_or(now);
                if now >= since + timing::RELEASE_TIMEOUT {
                    assignment::hand_over(draft, loads, Partition { successor, ..partition.clone() });
                } else {
                    self.asked.insert(key, since);
                }
            }
        }
    }
}

/// Starts moves from the fullest brokers to the emptiest, and returns whether none was needed.
fn even_out(draft: &mut Catalog, loads: &mut Loads, under_way: usize) -> bool {
    let before = draft.clone();
    let brokers = before.nodes(NodeRole::Broker).filter(|broker| broker.takes_work());
    let mut movable: BTreeMap<_, Vec<_>> = brokers.map(|broker| (broker.id, Vec::new())).collect();
    for partition in before.partitions().filter(|partition| partition.successor.is_none()) {
        partition.owner.and_then(|owner| movable.get_mut(&owner)).into_iter().for_each(|owned| owned.push(partition));
    }
    for moves in under_way..GENTLE_MOVES {
        let counts = loads.counts(draft);
        let Some(to) = movable.keys().copied().min_by_key(|broker| counts.of(*broker)) else { return true };
        let fullest = movable.iter_mut().max_by_key(|(broker, _)| counts.of(**broker));
        let Some((&from, owned)) = fullest.filter(|(from, _)| counts.of(**from) > counts.of(to) + 1) else {
            return moves == under_way;
        };
        let surplus =
            |place: &usize| counts.of_topic(from, owned[*place].topic) - counts.of_topic(to, owned[*place].topic);
        let Some(place) = (0..owned.len()).step_by(owned.len() / SAMPLE + 1).max_by_key(surplus) else { break };
        loads.put(draft, Partition { successor: Some(to), ..owned.swap_remove(place).clone() });
    }
    false
}
