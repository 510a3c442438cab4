//! What a queue must do, said as plainly as possible: one row for each message, and a scan for every question.

use std::cmp::Reverse;

use tidelog_metadata::Attachment;
use tidelog_proto::Timestamp;
use tidelog_proto::subscription::{Mode, OnExhausted, Overflow, SubscriptionSettings};
use tidelog_proto::wire::queue::v1::Clearing;
use tidelog_proto::wire::v1::Counts;

use super::super::{Facts, Taker, Verdict};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    /// Ready from then on.
    Idle(Timestamp),
    Held {
        token: u64,
        until: Timestamp,
        worker: Option<Attachment>,
    },
    Blocked,
    Condemned,
    Settled,
}

#[derive(Debug)]
pub(super) struct Row {
    /// `None` if the filter leaves it out.
    facts: Option<Facts>,
    pub(super) state: State,
    pub(super) attempts: u32,
    is_suspect: bool,
}

impl Row {
    fn new(facts: Option<Facts>) -> Self {
        let state = facts.map_or(State::Settled, |facts| State::Idle(facts.due_at.unwrap_or_default()));
        Self { facts, state, attempts: 0, is_suspect: false }
    }
}

pub(super) struct Model {
    settings: SubscriptionSettings,
    pub(super) rows: Vec<Row>,
    pub(super) now: Timestamp,
    /// Only the counts that do not follow from the rows.
    totals: Counts,
}

impl Model {
    pub(super) fn new(settings: SubscriptionSettings, now: Timestamp) -> Self {
        Self { settings, rows: Vec::new(), now, totals: Counts::default() }
    }

    pub(super) fn publish(&mut self, facts: Option<Facts>) {
        self.rows.push(Row::new(facts));
    }

    pub(super) fn counts(&self) -> Counts {
        let count = |wanted: &dyn Fn(State) -> bool| self.all(|row| wanted(row.state)).len() as u64;
        let ready = self.deliverable().len() as u64;
        Counts {
            ready,
            behind: count(&|it| matches!(it, State::Idle(at) if at <= self.now)) - ready,
            delayed: count(&|it| matches!(it, State::Idle(at) if at > self.now)),
            in_flight: count(&|it| matches!(it, State::Held { .. })),
            blocked: count(&|it| it == State::Blocked),
            moving: count(&|it| it == State::Condemned) + self.totals.moving,
            backlog: count(&|it| it != State::Settled) + self.totals.moving,
            ..self.totals
        }
    }

    pub(super) fn length(&self) -> u64 {
        self.all(|row| !matches!(row.state, State::Settled | State::Condemned)).len() as u64
    }

    /// The ready messages that wait for no other, in the order of delivery.
    pub(super) fn deliverable(&self) -> Vec<usize> {
        let mut ready = self.all(|row| matches!(row.state, State::Idle(at) if at <= self.now));
        ready.retain(|offset| self.ahead_of(*offset).is_empty());
        ready.sort_by_key(|offset| Reverse(self.rows[*offset].facts.unwrap().priority));
        ready
    }

    /// Exactly what a taker gets, in the modes that do not pipeline.
    pub(super) fn next_for(&self, taker: &Taker) -> Vec<usize> {
        let next: Vec<_> = self.deliverable().into_iter().take(taker.most).collect();
        let is_last_chance = |row: &Row| row.is_suspect && row.attempts + 1 == self.settings.max_attempts;
        let alone = next.iter().position(|offset| taker.worker.is_some() && is_last_chance(&self.rows[*offset]));
        next[..alone.map_or(next.len(), |place| place.max(1))].to_vec()
    }

    /// Panics unless the message may go to this taker now.
    pub(super) fn deliver(&mut self, offset: usize, taker: &Taker) {
        let is_at_taker =
            |earlier: usize| matches!(self.rows[earlier].state, State::Held { worker, .. } if worker == taker.worker);
        let may_follow = |earlier| self.settings.mode != Mode::Fifo && is_at_taker(earlier);
        assert!(self.ahead_of(offset).into_iter().all(may_follow), "{offset} overtakes its key");
        let (row, until) = (&mut self.rows[offset], self.now.plus(self.settings.visibility_timeout));
        assert!(matches!(row.state, State::Idle(at) if at <= self.now), "{offset} is not ready: {row:?}");
        (row.state, row.attempts) = (State::Held { token: taker.token, until, worker: taker.worker }, row.attempts + 1);
        if self.settings.at_most_once {
            row.state = State::Settled;
            self.totals.acked += 1;
        }
    }

    /// Tells whether the receipt held.
    pub(super) fn settle(&mut self, offset: usize, token: u64, verdict: &Verdict) -> bool {
        let worker = match self.rows[offset].state {
            State::Held { token: its, worker, .. } if its == token => worker,
            _ => return false,
        };
        match *verdict {
            Verdict::Ack { is_cumulative } => {
                let is_alike = |row: &Row| matches!(row.state, State::Held { token: its, worker: holder, .. } if holder == worker && (worker.is_some() || its == token));
                let mut acked = self.all(is_alike);
                acked.retain(|other| *other == offset || is_cumulative && *other < offset);
                self.totals.acked += self.set(acked, State::Settled);
            }
            Verdict::Nack { delay, .. } => {
                let backoff = self.settings.backoff * (1 << (self.rows[offset].attempts - 1).min(20));
                self.rows[offset].is_suspect = false;
                self.fail(offset, self.now.plus(delay.unwrap_or(backoff.min(std::time::Duration::from_secs(300)))));
            }
            Verdict::Reject { .. } => self.exhaust(offset),
            Verdict::Extend { by } => {
                let until = self.now.plus(by.unwrap_or(self.settings.visibility_timeout));
                self.rows[offset].state = State::Held { token, until, worker };
            }
            Verdict::Release => self.recall(offset),
        }
        true
    }

    pub(super) fn drop_worker(&mut self, gone: Attachment) {
        self.lose(self.all(|row| matches!(row.state, State::Held { worker, .. } if worker == Some(gone))));
    }

    pub(super) fn cancel(&mut self, offset: usize) -> u64 {
        let is_idle = matches!(self.rows[offset].state, State::Idle(_) | State::Blocked);
        let cancelled = self.set(is_idle.then_some(offset), State::Settled);
        self.totals.dropped += cancelled;
        cancelled
    }

    pub(super) fn finish_moves(&mut self) {
        self.totals.dead_lettered += self.set(self.all(|row| row.state == State::Condemned), State::Settled);
        self.totals.moving = 0;
    }

    pub(super) fn alter(&mut self, settings: SubscriptionSettings, log: &[Option<Facts>]) {
        self.settings = settings;
        self.rows.iter_mut().zip(log).for_each(|(row, facts)| row.facts = *facts);
    }

    pub(super) fn clear(&mut self, what: Clearing) -> u64 {
        let purged = match what {
            Clearing::Redrive => return self.redrive(),
            Clearing::PurgeBacklog => {
                self.set(0..self.rows.len(), State::Settled) + std::mem::take(&mut self.totals.moving)
            }
            _ => std::mem::take(&mut self.totals.dead_lettered),
        };
        self.totals.purged += purged;
        purged
    }

    fn redrive(&mut self) -> u64 {
        let (blocked, dead) =
            (self.all(|row| row.state == State::Blocked), std::mem::take(&mut self.totals.dead_lettered));
        blocked.iter().for_each(|offset| self.rows[*offset] = Row::new(self.rows[*offset].facts));
        self.totals.moving += dead;
        blocked.len() as u64 + dead
    }

    pub(super) fn seek(&mut self, to: usize) {
        self.totals.purged += self.set(0..to, State::Settled);
        self.rows[to..].iter_mut().for_each(|row| *row = Row::new(row.facts));
    }

    pub(super) fn remove_before(&mut self, start: usize) {
        let unsettled = self.all(|row| row.state != State::Settled);
        self.totals.removed += self.set(unsettled.into_iter().filter(|offset| *offset < start), State::Settled);
    }

    /// Does what follows from the time and from all calls so far.
    pub(super) fn advance(&mut self) {
        let (now, SubscriptionSettings { max_length, overflow, dead_letter_expired, dead_letter_overflowed, .. }) =
            (self.now, self.settings.clone());
        let fate = |is_kept| if is_kept { State::Condemned } else { State::Settled };
        self.lose(self.all(|row| matches!(row.state, State::Held { until, .. } if until <= now)));

        let is_over = |row: &Row| row.facts.and_then(|facts| facts.expires_at).is_some_and(|at| at <= now);
        let expired = self.all(|row| matches!(row.state, State::Idle(_)) && is_over(row));
        self.totals.expired += self.set(expired, fate(dead_letter_expired));

        if max_length > 0 && overflow == Overflow::DropOldest {
            let mut oldest = self.all(|row| matches!(row.state, State::Idle(_) | State::Blocked));
            oldest.truncate(self.length().saturating_sub(max_length) as usize);
            self.totals.overflowed += self.set(oldest, fate(dead_letter_overflowed));
        }

        let is_held = |row: &Row| matches!(row.state, State::Held { .. });
        let mut out_of_turn = self.all(is_held);
        out_of_turn.retain(|offset| self.ahead_of(*offset).into_iter().any(|earlier| !is_held(&self.rows[earlier])));
        if !out_of_turn.is_empty() {
            out_of_turn.into_iter().for_each(|offset| self.recall(offset));
            self.advance();
        }
    }

    fn lose(&mut self, offsets: Vec<usize>) {
        let (waited, had_their_turn): (Vec<_>, Vec<_>) =
            offsets.into_iter().partition(|it| !self.ahead_of(*it).is_empty());
        waited.into_iter().for_each(|offset| self.recall(offset));
        for offset in had_their_turn {
            self.rows[offset].is_suspect = matches!(self.rows[offset].state, State::Held { worker: Some(_), .. });
            self.fail(offset, self.now);
        }
    }

    fn recall(&mut self, offset: usize) {
        let row = &mut self.rows[offset];
        (row.state, row.attempts) = (State::Idle(self.now), row.attempts - 1);
    }

    fn fail(&mut self, offset: usize, again_at: Timestamp) {
        self.rows[offset].state = State::Idle(again_at);
        if self.rows[offset].attempts == self.settings.max_attempts {
            self.exhaust(offset);
        }
    }

    fn exhaust(&mut self, offset: usize) {
        self.rows[offset].state = match self.settings.on_exhausted {
            OnExhausted::BlockKey => State::Blocked,
            OnExhausted::Drop => State::Settled,
            _ => State::Condemned,
        };
        self.totals.dropped += u64::from(self.settings.on_exhausted == OnExhausted::Drop);
    }

    /// The earlier messages of the same key that are neither settled nor on their way out, if keys count.
    fn ahead_of(&self, offset: usize) -> Vec<usize> {
        let key = |row: &Row| row.facts.map(|facts| facts.key).filter(|_| self.settings.mode != Mode::Shared);
        let mut same = self.all(|row| {
            !matches!(row.state, State::Settled | State::Condemned)
                && key(row).is_some()
                && key(row) == key(&self.rows[offset])
        });
        same.retain(|other| *other < offset);
        same
    }

    fn all(&self, wanted: impl Fn(&Row) -> bool) -> Vec<usize> {
        (0..self.rows.len()).filter(|offset| wanted(&self.rows[*offset])).collect()
    }

    /// Tells how many that has changed.
    fn set(&mut self, offsets: impl IntoIterator<Item = usize>, state: State) -> u64 {
        offsets.into_iter().filter(|offset| std::mem::replace(&mut self.rows[*offset].state, state) != state).count()
            as u64
    }
}
