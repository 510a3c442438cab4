//! How deliveries end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::Attachment;
use tidelog_proto::Timestamp;
use tidelog_proto::subscription::OnExhausted;

use super::Queue;
use super::backlog::{IN_FLIGHT, Reason, Stage};
use crate::offset_set::{self, OffsetSet};

/// A loss is looked at again after this long if it is not known yet whether the message was the first of its key.
const POSTPONEMENT: Duration = Duration::from_millis(100);

/// What a worker says about a delivery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Ack { is_cumulative: bool },
    Nack { delay: Option<Duration>, note: Option<Arc<str>> },
    Reject { note: Option<Arc<str>> },
    Extend { by: Option<Duration> },
    Release,
}

/// What a cumulative ack covers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Recipient {
    Stream(Attachment),
    /// The answer to a single request, by its token.
    Answer(u64),
}

impl Recipient {
    fn of(token: u64, worker: Option<Attachment>) -> Self {
        worker.map_or(Self::Answer(token), Self::Stream)
    }
}

impl Queue {
    /// Applies a verdict to deliveries, each an offset and a token. Returns the places of those that are stale.
    pub(crate) fn handle_verdict(&mut self, verdict: &Verdict, deliveries: &[(u64, u64)], now: Timestamp) -> Vec<u32> {
        self.advance(now);
        if *verdict == (Verdict::Ack { is_cumulative: false }) {
            let (acked, stale) = self.still_held(deliveries);
            self.ack(&acked, now);
            return stale;
        }
        let (mut stale, mut acked_to) = (Vec::new(), BTreeMap::new());
        for (place, &(offset, token)) in (0..).zip(deliveries) {
            let worker = match self.backlog.tried.get(&offset).map(|tried| (tried.stage, tried.acked_in)) {
                Some((Stage::InFlight { token: its, worker, .. }, None)) if its == token => worker,
                _ => {
                    stale.push(place);
                    continue;
                }
            };
            match verdict {
                Verdict::Ack { .. } => {
                    let last = acked_to.entry(Recipient::of(token, worker)).or_insert(offset);
                    *last = offset.max(*last);
                }
                Verdict::Nack { delay, note } => self.nack(offset, *delay, note.clone(), now),
                Verdict::Reject { note } => {
                    self.backlog.edit(offset, |tried| tried.note = note.clone());
                    self.exhaust(offset, Reason::Rejected);
                }
                Verdict::Extend { by } => {
                    let until = now.plus(by.unwrap_or(self.terms.settings.visibility_timeout));
                    self.backlog.edit(offset, |tried| tried.stage = Stage::InFlight { token, until, worker });
                }
                Verdict::Release => self.recall([offset]),
            }
        }
        self.ack(&self.in_flight_up_to(&acked_to).into_iter().collect(), now);
        stale
    }

    /// Makes deliveries good again whose messages have timed out since, or have gone to another worker.
    pub(crate) fn reclaim(&mut self, deliveries: &mut [(u64, u64)], now: Timestamp) {
        self.advance(now);
        let until = now.plus(self.terms.settings.visibility_timeout);
        for (offset, token) in deliveries {
            match self.backlog.tried.get(offset).map(|tried| tried.stage) {
                Some(Stage::InFlight { token: present, .. }) => *token = present,
                Some(Stage::Ready | Stage::Waiting { .. }) => {
                    self.backlog.edit(*offset, |it| it.stage = Stage::InFlight { token: *token, until, worker: None });
                }
                Some(Stage::Blocked | Stage::Condemned) | None => {}
            }
        }
    }

    pub(super) fn nack(&mut self, offset: u64, delay: Option<Duration>, note: Option<Arc<str>>, now: Timestamp) {
        self.backlog.edit(offset, |tried| (tried.is_suspect, tried.note) = (false, note));
        let delay = delay.unwrap_or_else(|| self.terms.settings.backoff_after(self.backlog.attempts_of(offset)));
        self.fail(offset, if delay.is_zero() { Stage::Ready } else { Stage::Waiting { until: now.plus(delay) } });
    }

    fn ack(&mut self, acked: &OffsetSet, now: Timestamp) {
        self.tally.acked += acked.len();
        self.backlog.ack(acked);
        self.advance(now);
    }

    /// The messages that `deliveries` still hold, and the places of the other deliveries. It goes by runs.
    fn still_held(&self, deliveries: &[(u64, u64)]) -> (OffsetSet, Vec<u32>) {
        let (mut held, mut stale, mut place) = (Vec::new(), Vec::new(), 0);
        for run in deliveries.chunk_by(|one, next| (one.0.checked_add(1), one.1) == (Some(next.0), next.1)) {
            let ((first, token), first_place) = (run[0], place);
            let place_of = |offset: u64| first_place + (offset - first) as u32;
            for (offsets, tried) in self.backlog.tried.within(first..first.saturating_add(run.len() as u64)) {
                if matches!(tried.stage, Stage::InFlight { token: its, .. } if its == token) && tried.acked_in.is_none()
                {
                    stale.extend(std::mem::replace(&mut place, place_of(offsets.end))..place_of(offsets.start));
                    held.push(offsets);
                }
            }
            stale.extend(std::mem::replace(&mut place, first_place + run.len() as u32)..first_place + run.len() as u32);
        }
        (offset_set::of_runs(held), stale)
    }

    /// A worker's stream has ended.
    pub(crate) fn handle_worker_gone(&mut self, gone: Attachment, now: Timestamp) {
        self.drop_workers(|worker| worker == gone, now);
        self.advance(now);
    }

    /// What was delivered under `token` never arrived.
    pub(crate) fn handle_undo(&mut self, token: u64, now: Timestamp) {
        self.recall(self.in_flight(|its, _| its == token).collect::<Vec<_>>());
        self.advance(now);
    }

    /// Settles those of the messages that no worker holds, and tells how many that was.
    pub(crate) fn handle_cancel(&mut self, offsets: &OffsetSet, now: Timestamp) -> u64 {
        let cancelled = self.backlog.idle() & offsets;
        self.tally.dropped += cancelled.len();
        self.backlog.settle(&cancelled);
        self.advance(now);
        cancelled.len()
    }

    pub(crate) fn is_settled(&self, offset: u64) -> bool {
        offset < self.backlog.taken_in && !self.backlog.unsettled.contains(offset)
    }

    /// Whether an earlier try of an ack of this delivery has counted.
    pub(crate) fn has_acked(&self, (offset, token): (u64, u64)) -> bool {
        self.is_settled(offset) && self.backlog.endings.was_acked(offset, token)
    }

    /// Whether it is known which deliveries follow which. A new owner must first read them.
    pub(crate) fn knows_pipelines(&self) -> bool {
        self.backlog.stages[IN_FLIGHT].max().is_none_or(|last| self.knows_key_of(last))
    }

    fn knows_key_of(&self, offset: u64) -> bool {
        let pipelined = self.keys.as_ref().filter(|_| self.terms.settings.needs_stream());
        pipelined.is_none_or(|keys| offset < keys.cursor || !keys.has_room())
    }

    pub(super) fn drop_workers(&mut self, is_gone: impl Fn(Attachment) -> bool, now: Timestamp) {
        let lost: Vec<_> = self.in_flight(|_, worker| worker.is_some_and(&is_gone)).collect();
        lost.into_iter().for_each(|offset| self.lose(offset, now));
    }

    /// A delivery has ended without a word.
    pub(super) fn lose(&mut self, offset: u64, now: Timestamp) {
        if self.backlog.is_pledged(offset) {
            return;
        }
        if !self.knows_key_of(offset) {
            self.postponed.insert(offset);
            return self.backlog.edit(offset, |tried| {
                if let Stage::InFlight { until, .. } = &mut tried.stage {
                    *until = now.plus(POSTPONEMENT);
                }
            });
        }
        // A message that waited in a stream behind another of its key has not had its turn.
        let pipelined = self.keys.as_ref().filter(|_| self.terms.settings.needs_stream());
        let was_waiting = pipelined.is_some_and(|keys| keys.is_behind(offset));
        if was_waiting {
            return self.recall([offset]);
        }
        self.backlog.edit(offset, |tried| tried.is_suspect = tried.holder().flatten().is_some());
        self.fail(offset, Stage::Ready);
    }

    /// Ends the postponed deliveries whose keys have become known.
    pub(super) fn lose_postponed(&mut self, now: Timestamp) {
        while let Some(offset) = self.postponed.min().filter(|offset| self.knows_key_of(*offset)) {
            self.postponed.remove(offset);
            if self.backlog.stages[IN_FLIGHT].contains(offset) {
                self.lose(offset, now);
            }
        }
    }

    /// Takes deliveries back, and their attempts with them.
    pub(super) fn recall(&mut self, offsets: impl IntoIterator<Item = u64>) {
        for offset in offsets {
            if !self.backlog.is_pledged(offset) {
                self.backlog.edit(offset, |it| (it.stage, it.attempts) = (Stage::Ready, it.attempts.saturating_sub(1)));
            }
        }
    }

    /// Sends a message on to `next`, unless that was its last attempt.
    fn fail(&mut self, offset: u64, next: Stage) {
        if (1..=self.backlog.tried[&offset].attempts).contains(&self.terms.settings.max_attempts) {
            self.exhaust(offset, Reason::OutOfAttempts);
        } else {
            self.backlog.edit(offset, |tried| tried.stage = next);
        }
    }

    fn exhaust(&mut self, offset: u64, reason: Reason) {
        match self.terms.settings.on_exhausted {
            OnExhausted::BlockKey => self.backlog.edit(offset, |tried| tried.stage = Stage::Blocked),
            OnExhausted::Drop => {
                self.tally.dropped += 1;
                self.backlog.settle(&[offset].into());
            }
            OnExhausted::DeadLetter | OnExhausted::Unspecified => self.backlog.condemn(&[offset].into(), reason),
        }
    }

    /// What each of these recipients holds, up to and with its offset. One pass serves all receipts of a settlement.
    fn in_flight_up_to(&self, lasts: &BTreeMap<Recipient, u64>) -> Vec<u64> {
        let Some(highest) = lasts.values().max() else { return Vec::new() };
        let is_covered = |offset: &u64| match self.backlog.tried[offset].stage {
            _ if self.backlog.is_pledged(*offset) => false,
            Stage::InFlight { token, worker, .. } => lasts.get(&Recipient::of(token, worker)) >= Some(offset),
            _ => false,
        };
        self.backlog.stages[IN_FLIGHT].iter().take_while(|offset| offset <= highest).filter(is_covered).collect()
    }

    /// The messages in flight whose token and worker pass `wanted`, in order.
    fn in_flight(&self, wanted: impl Fn(u64, Option<Attachment>) -> bool) -> impl Iterator<Item = u64> {
        self.backlog.stages[IN_FLIGHT].iter().filter(move |offset| {
            matches!(self.backlog.tried[offset].stage, Stage::InFlight { token, worker, .. } if wanted(token, worker))
        })
    }
}
