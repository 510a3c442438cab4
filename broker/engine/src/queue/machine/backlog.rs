//! Where each unsettled message of a queue stands, whatever its key.
//!
//! A message that has never been delivered is only a bit in the [`Index`]. One that has is a row here until it is
//! settled. The rows of messages in flight are bounded by not delivering more. Those of messages that wait are bounded
//! by [folding](Backlog::fold_waiting) them back into the index, so what is not due takes no place from what is.
//! Whatever must survive a take-over is noted in [`Changes`]; the rest follows from the log.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tidelog_metadata::Attachment;
use tidelog_proto::{Timestamp, TransactionId};

use super::Facts;
use super::endings::Endings;
use super::index::Index;
use super::rows::Rows;
use crate::offset_set::OffsetSet;

/// A message that has been delivered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Tried {
    pub(super) stage: Stage,
    pub(super) attempts: u32,
    /// `None` if the first release has stored the row.
    pub(super) first_delivered_at: Option<Timestamp>,
    pub(super) priority: u8,
    pub(super) expires_at: Option<Timestamp>,
    /// Its last attempt was lost with a stream, so another message may be to blame.
    pub(super) is_suspect: bool,
    /// What the last nack or reject said.
    pub(super) note: Option<Arc<str>>,
    /// The open transaction that has acked it: see [`pledges`](super::pledges).
    pub(super) acked_in: Option<TransactionId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    InFlight { token: u64, until: Timestamp, worker: Option<Attachment> },
    Waiting { until: Timestamp },
    Ready,
    Blocked,
    Condemned,
}

/// Why a message becomes a dead letter. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    OutOfAttempts = 0,
    Rejected = 1,
    Expired = 2,
    Overflowed = 3,
}

impl Reason {
    pub(super) const ALL: [Self; 4] = [Self::OutOfAttempts, Self::Rejected, Self::Expired, Self::Overflowed];

    pub(super) fn name(self) -> &'static str {
        ["max_attempts", "rejected", "expired", "overflowed"][self as usize]
    }
}

pub(super) type ByReason = [OffsetSet; Reason::ALL.len()];

/// What has changed since it was last stored.
#[derive(Debug, Default)]
pub(super) struct Changes {
    pub(super) tried: OffsetSet,
    pub(super) condemned: ByReason,
    pub(super) settled: OffsetSet,
    /// Those of them that may have been delivered, and were not acked.
    pub(super) unacked: OffsetSet,
    /// Markers and aborted messages, which a successor may have to read. They are worth no write of their own.
    pub(super) passed: OffsetSet,
}

#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// The end of the messages that the queue has heard of.
    pub(super) taken_in: u64,
    pub(super) unsettled: OffsetSet,
    pub(super) index: Index,
    pub(super) tried: Rows,
    /// Tried messages by stage: in flight, waiting, ready and blocked.
    pub(super) stages: [OffsetSet; 4],
    /// Delivered messages that are to be read again, because the subscription's time to live has changed.
    pub(super) undated: OffsetSet,
    /// Messages that compaction may have removed since they were read. This is not stored.
    pub(super) unchecked: OffsetSet,
    /// To be moved to the dead-letter topic.
    pub(super) condemned: ByReason,
    /// What each open transaction has acked, and perhaps more.
    pub(super) pledged: BTreeMap<TransactionId, OffsetSet>,
    pub(super) endings: Endings,
    pub(super) changes: Changes,
    /// What has changed its standing since the keys last looked.
    pub(super) touched: OffsetSet,
}

pub(super) const IN_FLIGHT: usize = 0;
pub(super) const WAITING: usize = 1;
pub(super) const RETURNED: usize = 2;
pub(super) const BLOCKED: usize = 3;

impl Tried {
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        match self.stage {
            Stage::InFlight { until, .. } => self.acked_in.is_none().then_some(until),
            Stage::Waiting { until } => self.expires_at.into_iter().chain([until]).min(),
            Stage::Ready => self.expires_at,
            Stage::Blocked | Stage::Condemned => None,
        }
    }

    fn stage_set(&self) -> Option<usize> {
        match self.stage {
            Stage::InFlight { .. } => Some(IN_FLIGHT),
            Stage::Waiting { .. } => Some(WAITING),
            Stage::Ready => Some(RETURNED),
            Stage::Blocked => Some(BLOCKED),
            Stage::Condemned => None,
        }
    }

    /// The worker that holds it, which is `None` for a single request.
    pub(super) fn holder(&self) -> Option<Option<Attachment>> {
        if let Stage::InFlight { worker, .. } = self.stage { Some(worker) } else { None }
    }
}

impl Backlog {
    pub(super) fn starting_at(taken_in: u64) -> Self {
        Self { taken_in, ..Self::default() }
    }

    /// Writes a message's row. If it had none, the caller has withdrawn it from the index.
    pub(super) fn put(&mut self, offset: u64, tried: Tried) {
        self.remove_row(offset);
        tried.stage_set().into_iter().for_each(|set| _ = self.stages[set].insert(offset));
        if tried.stage == Stage::Ready {
            self.index.ready[usize::from(tried.priority)].insert(offset);
        }
        tried
            .acked_in
            .into_iter()
            .for_each(|transaction| _ = self.pledged.entry(transaction).or_default().insert(offset));
        self.tried.insert(offset..offset + 1, tried);
        self.changes.tried.insert(offset);
        self.touched.insert(offset);
    }

    /// The same for messages that go out together, each of which is withdrawn from the index. The sets take them at once.
    pub(super) fn put_in_flight(&mut self, offsets: &OffsetSet, rows: impl IntoIterator<Item = (Range<u64>, Tried)>) {
        self.remove_rows(&(offsets & &self.stages[RETURNED]));
        self.index.resting.forget(offsets);
        rows.into_iter().for_each(|(run, tried)| self.tried.insert(run, tried));
        for set in [&mut self.stages[IN_FLIGHT], &mut self.changes.tried, &mut self.touched] {
            *set |= offsets;
        }
    }

    /// The row of a message that is ready. Most have none, and a set that is usually empty says so sooner than the rows.
    pub(super) fn row_of_ready(&self, offset: u64) -> Option<&Tried> {
        self.stages[RETURNED].contains(offset).then(|| &self.tried[&offset])
    }

    pub(super) fn edit(&mut self, offset: u64, edit: impl FnOnce(&mut Tried)) {
        if let Some(mut tried) = self.tried.get(&offset).cloned() {
            edit(&mut tried);
            self.put(offset, tried);
        }
    }

    pub(super) fn is_pledged(&self, offset: u64) -> bool {
        !self.pledged.is_empty() && self.tried.get(&offset).is_some_and(|tried| tried.acked_in.is_some())
    }

    /// Whether a message that has been read may yet be found expired or gone.
    pub(super) fn must_read_again(&self) -> bool {
        !self.undated.is_empty() || !self.unchecked.is_empty()
    }

    /// Settles unsettled messages that nobody has acked.
    pub(super) fn settle(&mut self, offsets: &OffsetSet) {
        for given_out in self.stages.iter().chain(&self.condemned).filter(|set| !set.is_disjoint(offsets)) {
            let unacked = given_out & offsets;
            self.endings.note_unacked(&unacked);
            self.changes.unacked |= unacked;
        }
        self.ack(offsets);
    }

    pub(super) fn ack(&mut self, offsets: &OffsetSet) {
        self.changes.settled |= offsets;
        self.forget(offsets);
    }

    /// Settles messages that a successor would settle by itself.
    pub(super) fn forget(&mut self, offsets: &OffsetSet) {
        if offsets.is_empty() {
            return;
        }
        let retried = self.remove_rows(offsets);
        self.endings.note_retried(retried);
        self.index.withdraw(offsets);
        self.index.resting.forget(offsets);
        let others = [&mut self.unsettled, &mut self.undated, &mut self.unchecked];
        self.condemned.iter_mut().chain(others).for_each(|set| *set -= offsets);
        self.touched |= offsets;
    }

    pub(super) fn condemn(&mut self, offsets: &OffsetSet, reason: Reason) {
        for offset in self.rows_among(offsets) {
            self.edit(offset, |tried| tried.stage = Stage::Condemned);
        }
        self.index.withdraw(offsets);
        self.undated -= offsets;
        for set in
            [&mut self.condemned[reason as usize], &mut self.changes.condemned[reason as usize], &mut self.touched]
        {
            *set |= offsets;
        }
    }

    pub(super) fn is_condemned(&self, offset: u64) -> bool {
        self.condemned.iter().any(|set| set.contains(offset))
    }

    /// Whether a message is unsettled and not on its way out. Only such a one holds its key up.
    pub(super) fn is_live(&self, offset: u64) -> bool {
        self.unsettled.contains(offset) && !self.is_condemned(offset)
    }

    pub(super) fn attempts_of(&self, offset: u64) -> u32 {
        self.tried.get(&offset).map_or_else(|| self.index.resting.attempts_of(offset), |tried| tried.attempts)
    }

    pub(super) fn condemned_rows(&self) -> u64 {
        self.tried.len() as u64 - super::index::total(&self.stages)
    }

    /// Takes their rows from the messages that wait after a nack. Only a whole record can store that.
    pub(super) fn fold_waiting(&mut self, now: Timestamp) {
        let waiting = self.stages[WAITING].clone();
        for offset in &waiting {
            let Tried { stage, attempts, priority, expires_at, .. } = self.tried[&offset];
            let Stage::Waiting { until } = stage else { unreachable!("the sets follow the rows") };
            self.index.resting.note_attempts(offset, attempts);
            self.index.resting.wait(offset, until, now);
            self.index.place(Facts { offset, priority, expires_at, ..Facts::default() }, now);
        }
        self.remove_rows(&waiting);
    }

    /// The same for those that wait to be moved to the dead-letter topic.
    pub(super) fn fold_condemned(&mut self) {
        let condemned = self.tried.iter().filter(|(_, tried)| tried.stage == Stage::Condemned);
        for (run, tried) in condemned.map(|(run, tried)| (run, tried.clone())).collect::<Vec<_>>() {
            run.clone().for_each(|offset| self.index.resting.note_attempts(offset, tried.attempts));
            self.tried.remove(run, &tried);
        }
    }

    /// The unsettled messages that are neither in flight nor on their way out.
    pub(super) fn idle(&self) -> OffsetSet {
        self.condemned.iter().fold(&self.unsettled - &self.stages[IN_FLIGHT], |idle, condemned| idle - condemned)
    }

    pub(super) fn next_time(&self) -> Option<Timestamp> {
        self.tried.next_deadline().into_iter().chain(self.index.next_time()).min()
    }

    pub(super) fn rows_among(&self, offsets: &OffsetSet) -> Vec<u64> {
        self.tried.among(offsets).into_iter().flat_map(|(run, _)| run).collect()
    }

    /// The caller withdraws them from the index.
    /// Returns the offset and token of those that were in flight, and not for the first time.
    fn remove_rows(&mut self, offsets: &OffsetSet) -> Vec<(u64, u64)> {
        let mut retried = Vec::new();
        for (run, tried) in self.tried.among(offsets).into_iter().map(|(run, it)| (run, it.clone())).collect::<Vec<_>>()
        {
            if let Tried { stage: Stage::InFlight { token, .. }, attempts: 2.., .. } = tried {
                retried.extend(run.clone().map(|offset| (offset, token)));
            }
            self.tried.remove(run, &tried);
        }
        self.stages.iter_mut().for_each(|stage| *stage -= offsets);
        retried
    }

    fn remove_row(&mut self, offset: u64) {
        let Some(tried) = self.tried.get(&offset).cloned() else { return };
        self.tried.remove(offset..offset + 1, &tried);
        tried.stage_set().into_iter().for_each(|set| _ = self.stages[set].remove(offset));
        if tried.stage == Stage::Ready {
            self.index.ready[usize::from(tried.priority)].remove(offset);
        }
    }
}
