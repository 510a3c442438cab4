//! Which of a subscription's queues on this broker a take has to look at. No I/O and no clock.
//!
//! A queue tells how it stands whenever it is used, and a partition tells of new messages before it answers their
//! producer. A queue that has nothing, and waits for no time, is not listed. So a take costs the same however many of
//! those there are, and still finds all that was confirmed before it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use tidelog_proto::{Epoch, PartitionId, Timestamp};

use super::machine::Standing;

/// A partition under one epoch.
pub(super) type Tenure = (PartitionId, Epoch);

/// What of a catalog can change queues behind their backs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Basis {
    /// The subscription's.
    pub(super) revision: u64,
    /// See [`tidelog_metadata::Catalog::tenures`].
    pub(super) tenures: i64,
}

/// A place in the line of queues that have messages ready: by priority, and then by who has waited longest.
pub(super) type Rank = (Reverse<u8>, u64);

#[derive(Debug, Default)]
pub(super) struct Agenda {
    /// With the version of the catalog that it is from.
    basis: (u64, Basis),
    entries: BTreeMap<Tenure, Entry>,
    due: BTreeSet<(Timestamp, Tenure)>,
    line: BTreeMap<Rank, Tenure>,
    turns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Entry {
    /// The end of the newest message that the partition has told of.
    end: u64,
    due: Option<Timestamp>,
    rank: Option<Rank>,
}

impl Agenda {
    /// Has all the `owned` partitions looked at, if a newer catalog has another basis.
    pub(super) fn handle_catalog(&mut self, version: u64, basis: Basis, owned: impl Iterator<Item = Tenure>) {
        if version > self.basis.0 && std::mem::replace(&mut self.basis, (version, basis)).1 != basis {
            let former = std::mem::take(&mut self.entries);
            (self.due, self.line) = Default::default();
            for tenure in owned {
                let entry = former.get(&tenure).copied().unwrap_or_default();
                self.put(tenure, Entry { due: Some(Standing::AT_ONCE), ..entry });
            }
        }
    }

    pub(super) fn handle_messages(&mut self, tenure: Tenure, end: u64) {
        self.put(tenure, Entry { end, due: Some(Standing::AT_ONCE), ..self.entry(tenure) });
    }

    /// Takes how a queue stands that knows its subscription's `revision`. Its word counts only if it is not behind.
    pub(super) fn handle_standing(&mut self, tenure: Tenure, revision: u64, standing: Standing) {
        let Entry { end, rank, .. } = self.entry(tenure);
        let is_behind = standing.taken_in < end || revision < self.basis.1.revision;
        let rank = standing.best.map(|best| (Reverse(best), rank.map_or_else(|| self.next_turn(), |rank| rank.1)));
        self.put(tenure, Entry { end, due: if is_behind { Some(Standing::AT_ONCE) } else { standing.due }, rank });
    }

    /// Sends a queue that has delivered to the back of its priority's line.
    pub(super) fn handle_served(&mut self, tenure: Tenure) {
        let entry = self.entry(tenure);
        let rank = entry.rank.map(|(priority, _)| (priority, self.next_turn()));
        self.put(tenure, Entry { rank, ..entry });
    }

    /// The queues whose standing may be out of date.
    pub(super) fn due(&self, now: Timestamp) -> Vec<Tenure> {
        self.due.iter().take_while(|(at, _)| *at <= now).map(|(_, tenure)| *tenure).collect()
    }

    /// The first queue in the line, or the one after a place.
    pub(super) fn next_in_line(&self, after: Option<Rank>) -> Option<(Rank, Tenure)> {
        let from = after.map_or((Reverse(u8::MAX), 0), |(priority, turn)| (priority, turn + 1));
        self.line.range(from..).next().map(|(rank, tenure)| (*rank, *tenure))
    }

    fn entry(&self, tenure: Tenure) -> Entry {
        self.entries.get(&tenure).copied().unwrap_or_default()
    }

    fn next_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }

    fn put(&mut self, tenure: Tenure, entry: Entry) {
        let is_listed = entry.due.is_some() || entry.rank.is_some();
        let former = if is_listed { self.entries.insert(tenure, entry) } else { self.entries.remove(&tenure) };
        let former = former.unwrap_or_default();
        if former.due != entry.due {
            former.due.into_iter().for_each(|at| _ = self.due.remove(&(at, tenure)));
            self.due.extend(entry.due.map(|at| (at, tenure)));
        }
        if former.rank != entry.rank {
            former.rank.into_iter().for_each(|rank| _ = self.line.remove(&rank));
            self.line.extend(entry.rank.map(|rank| (rank, tenure)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp(1_000);
    const EMPTY: Standing = Standing { taken_in: 0, best: None, due: None };

    fn tenure(partition: u64) -> Tenure {
        (PartitionId(partition), Epoch(1))
    }

    fn line(agenda: &Agenda) -> Vec<u64> {
        let places = std::iter::successors(agenda.next_in_line(None), |(rank, _)| agenda.next_in_line(Some(*rank)));
        places.map(|(_, (partition, _))| partition.0).collect()
    }

    #[test]
    fn an_empty_queue_is_listed_only_from_a_message_until_it_has_taken_that_in() {
        let mut agenda = Agenda::default();
        agenda.handle_messages(tenure(1), 5);
        agenda.handle_standing(tenure(1), 0, Standing { taken_in: 4, ..EMPTY });
        assert_eq!(agenda.due(NOW), [tenure(1)]);
        agenda.handle_standing(tenure(1), 0, Standing { taken_in: 5, ..EMPTY });
        assert!(agenda.entries.is_empty() && agenda.due.is_empty());
    }

    #[test]
    fn a_queue_that_waits_for_a_time_is_due_from_then_on() {
        let mut agenda = Agenda::default();
        agenda.handle_standing(tenure(1), 0, Standing { due: Some(NOW), ..EMPTY });
        assert_eq!((agenda.due(Timestamp(NOW.0 - 1)), agenda.due(NOW)), (vec![], vec![tenure(1)]));
    }

    #[test]
    fn after_a_seek_or_a_take_over_only_a_queue_that_knows_of_it_can_say_that_it_is_empty() {
        let (mut agenda, sought) = (Agenda::default(), Basis { revision: 2, tenures: 2 });
        agenda.handle_catalog(7, sought, [tenure(1), tenure(2)].into_iter());
        agenda.handle_standing(tenure(1), 1, EMPTY);
        agenda.handle_standing((PartitionId(2), Epoch(0)), 2, EMPTY);
        assert_eq!(agenda.due(NOW), [tenure(1), tenure(2)]);

        agenda.handle_standing(tenure(1), 2, EMPTY);
        agenda.handle_catalog(6, Basis::default(), [tenure(3)].into_iter());
        agenda.handle_catalog(8, sought, [tenure(1), tenure(2)].into_iter());
        assert_eq!(agenda.due(NOW), [tenure(2)]);
    }

    #[test]
    fn queues_line_up_by_priority_and_take_turns() {
        let mut agenda = Agenda::default();
        for (partition, best) in [(1, 0), (2, 0), (3, 9), (1, 0)] {
            agenda.handle_standing(tenure(partition), 0, Standing { best: Some(best), ..EMPTY });
        }
        assert_eq!(line(&agenda), [3, 1, 2]);
        [1, 3].into_iter().for_each(|partition| agenda.handle_served(tenure(partition)));
        assert_eq!(line(&agenda), [3, 2, 1]);
    }
}
