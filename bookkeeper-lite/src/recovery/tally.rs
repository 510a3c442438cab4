//! Decides where an open segment ends, from what its fenced bookies say.
//!
//! A confirmed entry is on a majority, and any two majorities share a member. So the highest end among any fenced
//! majority covers every entry that was confirmed, and the fence keeps later ones from being confirmed.

use tidelog_metadata::majority_of;
use tidelog_proto::{EntryId, NodeId};

/// The definite answers so far. "I can't tell" is never entered.
#[derive(Debug)]
pub(super) struct Tally {
    majority: usize,
    /// From the lowest end to the highest.
    holdings: Vec<(EntryId, NodeId)>,
}

/// How to finish a segment.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub(super) end: EntryId,
    /// The bookies that have every entry before `end`.
    pub(super) holders: Vec<NodeId>,
    /// The bookies to bring up to `end` so that a majority has it, each with its own end.
    pub(super) copies: Vec<(EntryId, NodeId)>,
}

impl Tally {
    pub(super) fn new(ensemble_size: usize) -> Self {
        Self { majority: majority_of(ensemble_size), holdings: Vec::new() }
    }

    pub(super) fn handle_holding(&mut self, bookie: NodeId, end: EntryId) {
        assert!(self.holdings.iter().all(|(_, other)| *other != bookie), "a bookie counts once toward a majority");
        self.holdings.push((end, bookie));
        self.holdings.sort_unstable();
    }

    /// A safe plan, once a majority has answered. It uses the majority with the lowest ends, which needs the least
    /// copying: none at all once the whole ensemble has answered.
    pub(super) fn plan(&self) -> Option<Plan> {
        let (end, _) = *self.holdings.get(self.majority - 1)?;
        let (behind, complete) = self.holdings.split_at(self.holdings.partition_point(|(held, _)| *held < end));
        Some(Plan {
            end,
            holders: complete.iter().map(|(_, bookie)| *bookie).collect(),
            copies: behind.iter().rev().take(self.majority.saturating_sub(complete.len())).copied().collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(ensemble_size: usize, ends: &[u64]) -> Option<Plan> {
        let mut tally = Tally::new(ensemble_size);
        (0..).zip(ends).for_each(|(bookie, end)| tally.handle_holding(NodeId(bookie), EntryId(*end)));
        tally.plan()
    }

    #[test]
    fn a_minority_decides_nothing() {
        assert_eq!(plan(3, &[7]), None);
        assert_eq!(plan(5, &[7, 7]), None);
    }

    #[test]
    fn an_entry_on_one_of_two_may_have_been_confirmed_and_is_copied() {
        let expected = Plan { end: EntryId(7), holders: vec![NodeId(1)], copies: vec![(EntryId(5), NodeId(0))] };
        assert_eq!(plan(3, &[5, 7]), Some(expected));
    }

    #[test]
    fn every_plan_keeps_what_was_confirmed_and_leaves_it_on_a_majority() {
        for size in [1, 3, 5] {
            // Every way for the members to hold 0 to 2 entries, with the first `answers` of them answering.
            for state in 0..3u64.pow(size as u32) {
                let ends: Vec<u64> = (0..size as u32).map(|member| state / 3u64.pow(member) % 3).collect();
                let on_majority = |end: &u64| ends.iter().filter(|held| *held >= end).count() >= majority_of(size);
                let confirmed = (0..3).filter(on_majority).max().unwrap();
                for answers in majority_of(size)..=size {
                    let plan = plan(size, &ends[..answers]).unwrap();
                    assert!(plan.end.0 >= confirmed, "{ends:?}");
                    assert!(plan.holders.iter().all(|bookie| ends[bookie.0 as usize] >= plan.end.0), "{ends:?}");
                    assert!(plan.holders.len() + plan.copies.len() >= majority_of(size), "{ends:?}");
                    assert!(answers < size || plan.copies.is_empty(), "{ends:?}");
                }
            }
        }
    }
}
