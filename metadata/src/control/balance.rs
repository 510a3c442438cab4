//! Keeps partitions on brokers that are up, off brokers that are leaving, and evenly spread.
//!
//! A partition is taken from a broker that is down. A broker that is up is asked to release it, by naming a successor,
//! so that its clients see no failed write. Partitions are gone through only while some have to move.

use std::collections::BTreeMap;
use std::time::Duration;

use tidelog_proto::{Epoch, NodeId, PartitionId};
use tokio::time::Instant;

use super::assignment::{self, is_up, takes_work};
use crate::timing;
use crate::{Catalog, Node, NodeRole, Partition};

/// Brokers often come and go in groups, so evening out waits until they have stopped.
pub(super) const STABLE_AFTER: Duration = Duration::from_secs(1);

/// Evening out adds moves only up to this many at a time.
pub(super) const GENTLE_MOVES: usize = 64;

/// A dead broker's partitions that are in use move at once. So that they need not wait behind the idle ones, those follow
/// in rounds of this many, or of a sixteenth of what is left.
const IDLE_AT_ONCE: usize = 1_000;

/// How many of a broker's partitions are compared to find one whose topic the receiver is short of.
const SAMPLE: usize = 128;

pub(super) struct Balancer {
    /// Each broker's id, `up` and `leaving` in the last round.
    brokers: Option<Vec<(NodeId, bool, bool)>>,
    stable_since: Instant,
    /// When each owner was first seen to have a successor.
    asked: BTreeMap<(PartitionId, Epoch), Instant>,
}

impl Balancer {
    pub(super) fn new(now: Instant) -> Self {
        Self { brokers: None, stable_since: now, asked: BTreeMap::new() }
    }

    pub(super) fn run(&mut self, draft: &mut Catalog, now: Instant, periodic: bool) {
        let brokers = Some(draft.nodes(NodeRole::Broker).map(|node| (node.id, node.up, node.leaving)).collect());
        if self.brokers != brokers {
            (self.brokers, self.stable_since) = (brokers, now);
        } else if !periodic {
            return;
        }
        let orphans = assignment::orphans(draft);
        if orphans > 0 {
            assignment::take_over(draft, IDLE_AT_ONCE.max(orphans / 16));
        }
        self.review_successors(draft, now);
        if now >= self.stable_since + STABLE_AFTER && assignment::orphans(draft) == 0 {
            even_out(draft, self.asked.len());
        }
    }

    fn review_successors(&mut self, draft: &mut Catalog, now: Instant) {
        let (before, asked_before) = (draft.clone(), std::mem::take(&mut self.asked));
        let brokers = || before.nodes(NodeRole::Broker);
        let is_to_be_emptied =
            |broker: &Node| broker.up && !broker.takes_work() && before.share(broker.id).destined > 0;
        let doubtful: Vec<_> = match brokers().any(is_to_be_emptied) && brokers().any(Node::takes_work) {
            true => before.partitions().collect(),
            false => before.partitions_with_successor().collect(),
        };
        for partition in doubtful {
            let mut successor = partition.successor.filter(|successor| takes_work(&before, *successor));
            if successor.is_none()
                && partition.owner.is_some_and(|owner| is_up(&before, owner) && !takes_work(&before, owner))
            {
                successor = assignment::pick(draft, partition.topic, Node::takes_work);
            }
            if successor != partition.successor {
                assignment::put(draft, Partition { successor, ..partition.clone() });
            }
            if successor.is_some() {
                let key = (partition.id, partition.epoch);
                let since = asked_before.get(&key).copied().unwrap_or(now);
                if now >= since + timing::RELEASE_TIMEOUT {
                    assignment::hand_over(draft, Partition { successor, ..partition.clone() });
                } else {
                    self.asked.insert(key, since);
                }
            }
        }
    }
}

/// Starts moves from the fullest brokers to the emptiest.
fn even_out(draft: &mut Catalog, under_way: usize) {
    let (before, mut movable) = (draft.clone(), BTreeMap::<NodeId, Vec<_>>::new());
    let brokers = || before.nodes(NodeRole::Broker).filter(|broker| broker.takes_work()).map(|broker| broker.id);
    for _ in under_way..GENTLE_MOVES {
        let load = |broker: &NodeId| draft.share(*broker).destined;
        let extremes = brokers().max_by_key(load).zip(brokers().min_by_key(load));
        let Some((from, to)) = extremes.filter(|(from, to)| load(from) > load(to) + 1) else { return };
        if movable.is_empty() {
            for partition in before.partitions().filter(|partition| partition.successor.is_none()) {
                partition.owner.into_iter().for_each(|owner| movable.entry(owner).or_default().push(partition));
            }
        }
        let owned = movable.entry(from).or_default();
        let of_topic = |broker, place: usize| draft.share_of_topic(broker, owned[place].topic).destined;
        let surplus = |place: &usize| of_topic(from, *place) - of_topic(to, *place);
        let Some(place) = (0..owned.len()).step_by(owned.len() / SAMPLE + 1).max_by_key(surplus) else { return };
        assignment::put(draft, Partition { successor: Some(to), ..owned.swap_remove(place).clone() });
    }
}
