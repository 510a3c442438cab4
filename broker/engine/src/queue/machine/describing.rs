//! What a queue tells people: its counts, what is next, and where one message stands.

use std::collections::BTreeMap;

use tidelog_metadata::Attachment;
use tidelog_proto::Timestamp;
use tidelog_proto::wire::v1;

use super::backlog::{BLOCKED, IN_FLIGHT, Stage, WAITING};
use super::delivering::by_priority;
use super::index::total;
use super::{Direction, Facts, Queue};
use crate::offset_set::{self, OffsetSet};

impl Queue {
    /// Without the oldest age.
    pub(crate) fn counts(&self) -> v1::Counts {
        let (backlog, index, tally) = (&self.backlog, &self.backlog.index, &self.tally);
        let (returning, due) = (self.moving(Direction::Back), total(&index.ready));
        let ready =
            self.keys.as_ref().map_or(due, |keys| keys.ready(backlog).count() as u64 + self.due_and_unadmitted());
        let hindered = [Direction::Out, Direction::Back].into_iter().filter(|it| self.hindrance(*it).is_some());
        v1::Counts {
            ready: ready + index.unsorted.len(),
            behind: due - ready,
            in_flight: backlog.stages[IN_FLIGHT].len(),
            delayed: total(&index.delayed) + backlog.stages[WAITING].len(),
            blocked: backlog.stages[BLOCKED].len(),
            moving: total(&backlog.condemned) + returning,
            stuck: hindered.map(|direction| self.moving(direction)).sum(),
            backlog: backlog.unsettled.len() + returning,
            dead_lettered: self.letters.count(|outlet| &outlet.dead),
            oldest_age: None,
            scanning: !self.is_sorted_to(u64::MAX)
                || self.must_search()
                || self.due_and_unadmitted() > 0
                || self.keys.as_ref().is_some_and(|keys| !keys.knows_heads()),
            acked: tally.acked,
            expired: tally.expired,
            overflowed: tally.overflowed,
            dropped: tally.dropped,
            removed: tally.removed,
            purged: tally.purged,
        }
    }

    /// Whether all messages before `end` have been placed.
    pub(crate) fn is_sorted_to(&self, end: u64) -> bool {
        self.backlog.index.unsorted.min().is_none_or(|unsorted| unsorted >= end) && !self.backlog.must_read_again()
    }

    /// Has the messages before `end` lined up by key, and tells whether they have been, as far as there is room.
    pub(crate) fn line_up(&mut self, end: u64) -> bool {
        let last = offset_set::before(&self.backlog.unsettled, end).max();
        last.is_none_or(|last| self.look_through(last)) && self.keys.as_ref().is_none_or(|keys| keys.knows_heads())
    }

    /// The due messages of which it is not known yet whether they wait behind another.
    fn due_and_unadmitted(&self) -> u64 {
        let Some(keys) = &self.keys else { return 0 };
        self.backlog.index.ready.iter().map(|due| due.len() - offset_set::count_before(due, keys.cursor)).sum()
    }

    /// Up to `most` unsettled messages: the ready ones by priority, then the others.
    pub(crate) fn upcoming(&self, most: usize) -> Vec<u64> {
        let mut ready: Vec<_> = match &self.keys {
            Some(keys) => keys.ready(&self.backlog).collect(),
            None => by_priority(self.backlog.index.ready.iter()).take(most).collect(),
        };
        ready.sort_unstable();
        let ready: Vec<_> = ready.into_iter().take(most).map(|(_, offset)| offset).collect();
        let others = self.backlog.unsettled.iter().filter(|offset| !ready.contains(offset));
        ready.iter().copied().chain(others).take(most).collect()
    }

    /// The messages that are out of attempts, and hold their key up.
    pub(crate) fn blocked(&self) -> impl Iterator<Item = u64> {
        self.backlog.stages[BLOCKED].iter()
    }

    /// What each worker holds and has not acked. `None` stands for all single requests.
    pub(crate) fn holdings(&self) -> BTreeMap<Option<Attachment>, OffsetSet> {
        let mut holdings = BTreeMap::<_, OffsetSet>::new();
        for offset in &self.backlog.stages[IN_FLIGHT] {
            let tried = &self.backlog.tried[&offset];
            if let Some(holder) = tried.holder().filter(|_| tried.acked_in.is_none()) {
                holdings.entry(holder).or_default().insert(offset);
            }
        }
        holdings
    }

    /// Has keys admitted through this offset, and tells whether they have been, as far as there is room.
    pub(crate) fn look_through(&mut self, offset: u64) -> bool {
        self.admit_to = self.admit_to.max(Some(offset + 1));
        let is_admitted = self.keys.as_ref().is_none_or(|keys| keys.cursor > offset || !keys.has_room());
        !self.backlog.unsettled.contains(offset) || (self.is_sorted_to(offset + 1) && is_admitted)
    }

    /// Where a message stands that is meant for this queue.
    pub(crate) fn explain(&self, Facts { offset, key, due_at, .. }: Facts) -> v1::Explanation {
        let (backlog, tried) = (&self.backlog, self.backlog.tried.get(&offset));
        let attempts = backlog.attempts_of(offset);
        let plain = |state: &str, text: String| v1::Explanation {
            state: state.to_owned(),
            text,
            attempts,
            ..Default::default()
        };
        let timed = |state, text, until: Timestamp| v1::Explanation { until: Some(until.into()), ..plain(state, text) };
        let head = self.keys.as_ref().and_then(|keys| keys.head_before(offset, key));
        let is_gated = self.keys.as_ref().is_some_and(|keys| keys.is_gated(key, offset));
        let is_unread =
            backlog.index.unsorted.contains(offset) || self.keys.as_ref().is_some_and(|keys| keys.cursor <= offset);
        let resting = backlog.index.resting.waits_until(offset).map(|until| Stage::Waiting { until });
        match (tried.map(|tried| tried.stage).or(resting), head, due_at) {
            _ if !backlog.unsettled.contains(offset) => v1::Explanation {
                attempts_unknown: true,
                ..plain("settled", "it was acked, dead-lettered, dropped or passed over".to_owned())
            },
            _ if backlog.is_condemned(offset) => {
                let (reason, hindrance) = (self.attempts_and_reason(offset).1, self.hindrance(Direction::Out));
                let hindrance = hindrance.map(|why| format!(", and waits: {why}")).unwrap_or_default();
                plain("moving", format!("it is on its way to the dead-letter topic ({reason}){hindrance}"))
            }
            _ if let Some(id) = tried.and_then(|tried| tried.acked_in) => v1::Explanation {
                transaction: id.to_string(),
                ..plain("in_flight", format!("transaction {id} has acked it, as attempt {attempts}, and is open"))
            },
            (Some(Stage::InFlight { until, worker, .. }), ..) => {
                let worker = worker.map(|worker| format!("{:016x}", worker.token)).unwrap_or_default();
                let holder = if worker.is_empty() { "a single request".to_owned() } else { format!("worker {worker}") };
                v1::Explanation {
                    worker,
                    ..timed("in_flight", format!("{holder} holds it until {until}, as attempt {attempts}"), until)
                }
            }
            (Some(Stage::Waiting { until }), ..) => {
                timed("delayed", format!("it was nacked, and comes again at {until}"), until)
            }
            (Some(Stage::Blocked), ..) => plain(
                "blocked",
                "it is out of attempts, and holds its key up until it is redriven or cancelled".to_owned(),
            ),
            (.., Some(due_at)) if backlog.index.delayed.iter().any(|delayed| delayed.contains(offset)) => {
                timed("delayed", format!("it is due at {due_at}"), due_at)
            }
            (_, Some(head), _) => v1::Explanation {
                behind: Some(head),
                ..plain("behind", format!("it waits for offset {head}, which has the same key"))
            },
            _ if is_gated => plain(
                "waits_for_growth",
                "the topic has grown, and its key may have unsettled messages in another partition".to_owned(),
            ),
            _ if is_unread => plain("scanning", "the subscription has not read this far yet".to_owned()),
            _ => plain("ready", "it is due, and waits for a worker".to_owned()),
        }
    }
}
