//! Which messages go out next.
//!
//! A delivery takes two steps, with a read in between: [`Queue::choose`] changes nothing, and [`Queue::handle_delivery`]
//! chooses again, so whatever has happened meanwhile counts.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use tidelog_metadata::Attachment;
use tidelog_proto::Timestamp;

use super::backlog::{Backlog, IN_FLIGHT, RETURNED, Stage, Tried};
use super::keys::Rank;
use super::{Facts, Queue};
use crate::offset_set::{self, OffsetSet};

/// Who asks for messages, and for how many.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Taker {
    /// `None` for a single request.
    pub(crate) worker: Option<Attachment>,
    /// Whether it holds nothing.
    pub(crate) is_idle: bool,
    pub(crate) most: usize,
    pub(crate) least_priority: u8,
    pub(crate) token: u64,
    /// In place of the subscription's.
    pub(crate) visibility_timeout: Option<Duration>,
    /// In fifo mode, whether it takes several messages of a key at once.
    pub(crate) several_per_key: bool,
}

/// A message that has been given out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Delivered {
    pub(crate) offset: u64,
    pub(crate) attempt: u32,
    pub(crate) first_delivered_at: Option<Timestamp>,
    /// The offset and token of its key's previous message, if the worker holds that.
    pub(crate) follows: Option<(u64, u64)>,
    /// The worker must get nothing else until this is settled.
    pub(crate) is_alone: bool,
}

/// What a queue can say of itself without knowing who will ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Standing {
    /// It holds for the messages before this offset.
    pub(crate) taken_in: u64,
    /// Nobody is offered a higher priority, and without one nobody is offered anything.
    pub(crate) best: Option<u8>,
    /// It holds until then.
    pub(crate) due: Option<Timestamp>,
}

impl Standing {
    pub(crate) const AT_ONCE: Timestamp = Timestamp(i64::MIN);
}

impl Queue {
    pub(crate) fn standing(&self) -> Standing {
        let index = &self.backlog.index;
        let best = index.ready.iter().rposition(|ready| !ready.is_empty()).map(|priority| priority as u8);
        Standing {
            taken_in: self.backlog.taken_in,
            best: best.or((!index.unsorted.is_empty()).then_some(0)),
            // Unread messages that may have a priority can change it at any moment.
            due: if index.urgent.is_empty() { self.poll_deadline() } else { Some(Standing::AT_ONCE) },
        }
    }

    /// The highest priority that there is for a worker.
    pub(crate) fn offer(&self, worker: Option<Attachment>) -> Option<u8> {
        self.candidates(worker, false).next().map(|(Reverse(priority), _)| priority)
    }

    /// Whether there is anything for anybody.
    pub(crate) fn has_ready(&self) -> bool {
        self.backlog.index.ready.iter().any(|ready| !ready.is_empty())
    }

    /// The offsets to deliver, in order.
    pub(crate) fn choose(&self, taker: &Taker) -> Vec<u64> {
        if let Some(plain) = self.plain_candidates().filter(|_| taker.least_priority == 0) {
            return plain.take(taker.most).collect();
        }
        let mut chosen = Vec::new();
        let wanted = self
            .candidates(taker.worker, taker.several_per_key)
            .take_while(|(Reverse(priority), _)| *priority >= taker.least_priority);
        for (_, offset) in wanted.take(taker.most) {
            if self.goes_alone(offset, taker) {
                chosen.extend((chosen.is_empty() && taker.is_idle).then_some(offset));
                break;
            }
            chosen.push(offset);
        }
        chosen
    }

    /// Delivers as many as are still next of the messages that have been `read`. `facts` is in order of offset.
    pub(crate) fn handle_delivery(
        &mut self,
        taker: &Taker,
        read: &[u64],
        facts: &[Facts],
        now: Timestamp,
    ) -> Vec<Delivered> {
        self.drop_absent(read, facts);
        // Where marks have been lost, only the message itself tells that its time has not come, or is over.
        let is_untimely = |it: &&Facts| it.due_at > Some(now) || it.expires_at.is_some_and(|at| at <= now);
        let is_ready = |it: &&Facts| self.backlog.index.priority_if_ready(it.offset).is_some();
        self.sort(&facts.iter().filter(is_untimely).filter(is_ready).copied().collect::<Vec<_>>(), now);
        self.advance(now);

        // Most often the messages go out in the order of their offsets, which saves the search.
        let facts_of = |(place, offset)| match facts.get(place) {
            Some(found @ Facts { offset: its, .. }) if *its == offset => Some(found),
            _ => facts.get(facts.binary_search_by_key(&offset, |facts| facts.offset).ok()?),
        };
        let due = self.choose(&Taker { most: taker.most.min(facts.len()), ..*taker });
        let chosen: Vec<_> = due.into_iter().enumerate().map_while(facts_of).collect();
        let runs = chosen.chunk_by(|one, next| one.offset + 1 == next.offset);
        let offsets = offset_set::of_runs(runs.map(|run| run[0].offset..run[0].offset + run.len() as u64));
        assert_eq!(offsets.len(), chosen.len() as u64, "a delivery has each message once");
        assert!(offsets.is_disjoint(&self.backlog.stages[IN_FLIGHT]), "a message is with one worker at a time");
        self.backlog.index.withdraw(&offsets);
        let stage = self.held_by(taker, now);
        let (mut rows, mut delivered) = (Vec::<(Range<u64>, Tried)>::new(), Vec::with_capacity(chosen.len()));
        for (tried, delivery) in chosen.iter().map(|facts| self.send(facts, stage, taker, now)) {
            match rows.last_mut() {
                Some((run, alike)) if run.end == delivery.offset && *alike == tried => run.end += 1,
                _ => rows.push((delivery.offset..delivery.offset + 1, tried)),
            }
            delivered.push(delivery);
        }
        self.backlog.put_in_flight(&offsets, rows);
        delivered.iter_mut().zip(&chosen).for_each(|(delivered, facts)| delivered.follows = self.followed_by(facts));
        match &mut self.keys {
            Some(keys) => chosen.iter().for_each(|facts| keys.handle_served(facts.key)),
            None if self.tenants.is_empty() => {}
            None => chosen.iter().for_each(|facts| self.tenants.handle_served(facts)),
        }
        if self.terms.settings.at_most_once {
            self.tally.acked += offsets.len();
            self.backlog.ack(&offsets);
        }
        self.advance(now);
        delivered
    }

    /// Delivers again those of the messages at `offsets` that are in flight under the taker's token, as the same attempts.
    pub(crate) fn handle_repeat(&mut self, taker: &Taker, offsets: &[u64], now: Timestamp) -> Vec<Delivered> {
        self.advance(now);
        let (stage, held) = (self.held_by(taker, now), self.held_under(taker.token));
        let repeat = |offset| {
            self.backlog.edit(offset, |tried| tried.stage = stage);
            let Tried { attempts: attempt, first_delivered_at, .. } = self.backlog.tried[&offset];
            Delivered { offset, attempt, first_delivered_at, follows: None, is_alone: false }
        };
        offsets.iter().copied().filter(|offset| held.binary_search(offset).is_ok()).map(repeat).collect()
    }

    /// The messages that are in flight under a token, and that no transaction has acked, in order.
    pub(crate) fn held_under(&self, token: u64) -> Vec<u64> {
        let is_held = |tried: &Tried| matches!(tried.stage, Stage::InFlight { token: its, .. } if its == token);
        let held = self.backlog.tried.iter().filter(|(_, tried)| is_held(tried) && tried.acked_in.is_none());
        held.flat_map(|(offsets, _)| offsets).collect()
    }

    fn held_by(&self, taker: &Taker, now: Timestamp) -> Stage {
        let until = now.plus(taker.visibility_timeout.unwrap_or(self.terms.settings.visibility_timeout));
        Stage::InFlight { token: taker.token, until, worker: taker.worker }
    }

    /// A message's row once it is in flight, and its delivery.
    fn send(&self, facts: &Facts, stage: Stage, taker: &Taker, now: Timestamp) -> (Tried, Delivered) {
        let Facts { offset, priority, expires_at, .. } = *facts;
        let before = self.backlog.row_of_ready(offset);
        let attempt = before.map_or_else(|| self.backlog.index.resting.attempts_of(offset), |tried| tried.attempts);
        let attempt = attempt.saturating_add(1);
        let (is_suspect, note) = before.map_or((false, None), |tried| (tried.is_suspect, tried.note.clone()));
        let first_delivered_at = before.filter(|_| attempt > 1).and_then(|it| it.first_delivered_at).or(Some(now));
        let delivered =
            Delivered { offset, attempt, first_delivered_at, follows: None, is_alone: self.goes_alone(offset, taker) };
        (
            Tried {
                stage,
                attempts: attempt,
                first_delivered_at,
                priority,
                expires_at,
                is_suspect,
                note,
                acked_in: None,
            },
            delivered,
        )
    }

    /// The offset and token of the previous message of its key, if that is in flight.
    fn followed_by(&self, Facts { offset, key, .. }: &Facts) -> Option<(u64, u64)> {
        let keys =
            self.keys.as_ref().filter(|_| self.terms.settings.needs_stream() && !self.terms.settings.at_most_once)?;
        let previous = keys.predecessor(*offset, *key, &self.backlog)?;
        match self.backlog.tried.get(&previous)?.stage {
            Stage::InFlight { token, .. } => Some((previous, token)),
            _ => None,
        }
    }

    /// A worker that crashes loses all that it has fetched ahead. So that only the message which is to blame runs out of
    /// attempts, each of them gets its last one alone.
    fn goes_alone(&self, offset: u64, taker: &Taker) -> bool {
        let is_last_chance = |tried: &Tried| tried.is_suspect && tried.attempts + 1 == self.terms.settings.max_attempts;
        taker.worker.is_some() && self.backlog.row_of_ready(offset).is_some_and(is_last_chance)
    }

    /// The same as [`Queue::candidates`] but by runs, where only offsets decide, as in most backlogs.
    fn plain_candidates(&self) -> Option<impl Iterator<Item = u64>> {
        let Backlog { index, stages, .. } = &self.backlog;
        let mut special = index.ready[1..].iter().chain([&stages[RETURNED]]);
        let is_plain = self.keys.is_none() && self.tenants.is_empty() && special.all(OffsetSet::is_empty);
        is_plain.then(|| {
            let room = self.terms.capacity.tried.saturating_sub(stages[IN_FLIGHT].len() as usize);
            let sorted_to = index.unsorted.min().unwrap_or(u64::MAX);
            offset_set::runs(&index.ready[0]).flatten().take_while(move |offset| *offset < sorted_to).take(room)
        })
    }

    /// What may go to a worker, in order.
    fn candidates(&self, worker: Option<Attachment>, several_per_key: bool) -> Box<dyn Iterator<Item = Rank> + '_> {
        // Rows that wait behind a stuck key must not keep other keys out. The bound on lines holds for them.
        let backlog = &self.backlog;
        let returned = if self.keys.is_some() { 0 } else { backlog.stages[RETURNED].len() };
        let mut room = self.terms.capacity.tried.saturating_sub((backlog.stages[IN_FLIGHT].len() + returned) as usize);
        // Beyond the bound on rows, only messages that have one go out.
        let all: Box<dyn Iterator<Item = Rank>> = match &self.keys {
            Some(keys) => Box::new(keys.candidates(worker, several_per_key, backlog)),
            None if room == 0 => {
                Box::new(by_priority(backlog.index.ready.iter().map(|it| it & &backlog.stages[RETURNED])))
            }
            None if !self.tenants.is_empty() => {
                let urgent = by_priority(backlog.index.ready.iter()).take_while(|(Reverse(it), _)| *it > 0);
                Box::new(urgent.chain(self.tenants.candidates(&backlog.index.ready[0]).map(|at| (Reverse(0), at))))
            }
            None => {
                let sorted_to = backlog.index.unsorted.min().unwrap_or(u64::MAX);
                Box::new(
                    by_priority(backlog.index.ready.iter())
                        .take_while(move |(Reverse(it), at)| *it > 0 || *at < sorted_to),
                )
            }
        };
        if room == 0 {
            return Box::new(all.filter(|(_, offset)| backlog.row_of_ready(*offset).is_some()));
        }
        Box::new(all.take_while(move |(_, offset)| {
            backlog.row_of_ready(*offset).is_some() || room.checked_sub(1).map(|less| room = less).is_some()
        }))
    }
}

/// The members of sets that are in order of priority, highest priority first.
pub(super) fn by_priority<Set: IntoIterator<Item = u64>>(
    sets: impl DoubleEndedIterator<Item = Set> + ExactSizeIterator,
) -> impl Iterator<Item = Rank> {
    sets.enumerate()
        .rev()
        .flat_map(|(priority, set)| set.into_iter().map(move |offset| (Reverse(priority as u8), offset)))
}
