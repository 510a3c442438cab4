//! Which of a subscription's queues on this broker a take has to look at. No I/O and no clock.
//!
//! A queue tells how it stands whenever it is used, and a partition tells of new messages before it answers their
//! producer. A queue that has nothing, and waits for no time, is not listed. So a take costs the same however many of
//! those there are, and still finds all that was confirmed before it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use tidelog_proto::{PartitionId, Timestamp};

use super::machine::Standing;

/// A host: its partition, and a number that tells it from the partition's earlier hosts.
pub(super) type Slot = (PartitionId, u64);

/// A place in the line of queues that have messages ready: by priority, and then by who has waited longest.
pub(super) type LinePlace = (Reverse<u8>, u64);

#[derive(Debug, Default)]
pub(super) struct Agenda {
    /// The subscription's.
    revision: u64,
    entries: BTreeMap<Slot, Entry>,
    due: BTreeSet<(Timestamp, Slot)>,
    line: BTreeMap<LinePlace, Slot>,
    turns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Entry {
    /// The end of the newest message that the partition has told of.
    end: u64,
    due: Option<Timestamp>,
    rank: Option<LinePlace>,
}

impl Agenda {
    /// Has queues looked at that are new, or have yet to learn of the subscription's `revision`.
    pub(super) fn handle_revision(&mut self, revision: u64, slots: impl IntoIterator<Item = Slot>) {
        self.revision = revision;
        slots.into_iter().for_each(|slot| self.put(slot, Entry { due: Some(Standing::AT_ONCE), ..self.entry(slot) }));
    }

    /// Forgets a queue whose host has gone.
    pub(super) fn handle_gone(&mut self, slot: Slot) {
        self.put(slot, Entry::default());
    }

    pub(super) fn handle_messages(&mut self, slot: Slot, end: u64) {
        self.put(slot, Entry { end, due: Some(Standing::AT_ONCE), ..self.entry(slot) });
    }

    /// Takes how a queue stands that knows its subscription's `revision`. Its word counts only if it is not behind.
    pub(super) fn handle_standing(&mut self, slot: Slot, revision: u64, standing: Standing) {
        let Entry { end, rank, .. } = self.entry(slot);
        let is_behind = standing.taken_in < end || revision < self.revision;
        let rank = standing.best.map(|best| (Reverse(best), rank.map_or_else(|| self.next_turn(), |rank| rank.1)));
        self.put(slot, Entry { end, due: if is_behind { Some(Standing::AT_ONCE) } else { standing.due }, rank });
    }

    /// Sends a queue that has delivered to the back of its priority's line.
    pub(super) fn handle_served(&mut self, slot: Slot) {
        let entry = self.entry(slot);
        let rank = entry.rank.map(|(priority, _)| (priority, self.next_turn()));
        self.put(slot, Entry { rank, ..entry });
    }

    /// The queues whose standing may be out of date.
    pub(super) fn due(&self, now: Timestamp) -> Vec<Slot> {
        self.due.iter().take_while(|(at, _)| *at <= now).map(|(_, slot)| *slot).collect()
    }

    /// The first queue in the line, or the one after a place.
    pub(super) fn next_in_line(&self, after: Option<LinePlace>) -> Option<(LinePlace, Slot)> {
        let from = after.map_or((Reverse(u8::MAX), 0), |(priority, turn)| (priority, turn + 1));
        self.line.range(from..).next().map(|(rank, slot)| (*rank, *slot))
    }

    fn entry(&self, slot: Slot) -> Entry {
        self.entries.get(&slot).copied().unwrap_or_default()
    }

    fn next_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }

    fn put(&mut self, slot: Slot, entry: Entry) {
        let is_listed = entry.due.is_some() || entry.rank.is_some();
        let former = if is_listed { self.entries.insert(slot, entry) } else { self.entries.remove(&slot) };
        let former = former.unwrap_or_default();
        if former.due != entry.due {
            former.due.into_iter().for_each(|at| _ = self.due.remove(&(at, slot)));
            self.due.extend(entry.due.map(|at| (at, slot)));
        }
        if former.rank != entry.rank {
            former.rank.into_iter().for_each(|rank| _ = self.line.remove(&rank));
            self.line.extend(entry.rank.map(|rank| (rank, slot)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp(1_000);
    const EMPTY: Standing = Standing { taken_in: 0, best: None, due: None };

    fn slot(partition: u64) -> Slot {
        (PartitionId(partition), 1)
    }

    fn line(agenda: &Agenda) -> Vec<u64> {
        let places = std::iter::successors(agenda.next_in_line(None), |(rank, _)| agenda.next_in_line(Some(*rank)));
        places.map(|(_, (partition, _))| partition.0).collect()
    }

    #[test]
    fn an_empty_queue_is_listed_only_from_a_message_until_it_has_taken_that_in() {
        let mut agenda = Agenda::default();
        agenda.handle_messages(slot(1), 5);
        agenda.handle_standing(slot(1), 0, Standing { taken_in: 4, ..EMPTY });
        assert_eq!(agenda.due(NOW), [slot(1)]);
        agenda.handle_standing(slot(1), 0, Standing { taken_in: 5, ..EMPTY });
        assert!(agenda.entries.is_empty() && agenda.due.is_empty());
    }

    #[test]
    fn a_queue_that_waits_for_a_time_is_due_from_then_on() {
        let mut agenda = Agenda::default();
        agenda.handle_standing(slot(1), 0, Standing { due: Some(NOW), ..EMPTY });
        assert_eq!((agenda.due(Timestamp(NOW.0 - 1)), agenda.due(NOW)), (vec![], vec![slot(1)]));
    }

    #[test]
    fn after_a_seek_or_a_take_over_only_a_queue_that_knows_of_it_can_say_that_it_is_empty() {
        let mut agenda = Agenda::default();
        agenda.handle_revision(2, [slot(1), slot(2)]);
        agenda.handle_standing(slot(1), 1, EMPTY);
        agenda.handle_standing((PartitionId(2), 0), 2, EMPTY);
        assert_eq!(agenda.due(NOW), [slot(1), slot(2)]);

        agenda.handle_standing(slot(1), 2, EMPTY);
        assert_eq!(agenda.due(NOW), [slot(2)]);
    }

    #[test]
    fn queues_line_up_by_priority_and_take_turns() {
        let mut agenda = Agenda::default();
        for (partition, best) in [(1, 0), (2, 0), (3, 9), (1, 0)] {
            agenda.handle_standing(slot(partition), 0, Standing { best: Some(best), ..EMPTY });
        }
        assert_eq!(line(&agenda), [3, 1, 2]);
        [1, 3].into_iter().for_each(|partition| agenda.handle_served(slot(partition)));
        assert_eq!(line(&agenda), [3, 2, 1]);
    }
}
