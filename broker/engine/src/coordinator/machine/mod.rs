//! One coordinator: every decision, and no I/O. What it has decided counts once its records are confirmed.
//!
//! A client *holds* a transactional id as a producer id and an epoch. The epoch rises when another client takes the id,
//! when a transaction is aborted behind its client's back, and, except under Kafka's first protocol, at every end. So a
//! request names its transaction, and a late one cannot join or end the next.

mod refusals;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidelog_proto::wire::coordinator::v1::ask_request::Question;
use tidelog_proto::wire::coordinator::v1::{AskResponse, End, Join, Protocol, Take};
use tidelog_proto::wire::state::v1::{CoordinatorRecords, Holder, Outcome, Parts, Transaction, TransactionalId};
use tidelog_proto::{Error, ErrorCode, ProducerId, Result, Timestamp, TransactionId, limits};

pub(crate) use self::refusals::not_live;
use crate::log_state::Now;

/// The highest epoch that a client is given. Kafka's are 16 bits with a sign, and a marker takes one more.
const LAST_EPOCH: u32 = i16::MAX as u32 - 1;

/// The transactional ids of one coordinator, and the parts of all its transactions together.
const IDS: usize = 20_000;
const PARTS: usize = 500_000;

/// An id is forgotten once it has not been used for the first time, or for the second if there is no room for a new one.
const IDLE: (Duration, Duration) = (Duration::from_secs(7 * 24 * 3600), Duration::from_secs(15 * 60));

/// The gap between two searches for such ids, and that if there is no room.
const SWEEP_GAPS: (Duration, Duration) = (Duration::from_secs(3600), Duration::from_secs(1));

/// Under one name, so many decided transactions may wait for their parts before the next is refused.
const ENDING: usize = 2;

/// What a question may need beside the state.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub(super) now: Now,
    pub(super) random: u64,
}

#[derive(Debug, Default)]
pub(super) struct Coordinator {
    number: u8,
    losses: u64,
    ids: BTreeMap<String, TransactionalId>,
    /// The transactions that are open or ending, each with its name and its steady deadline.
    live: BTreeMap<TransactionId, (String, Timestamp)>,
    /// Of the open ones.
    deadlines: BTreeSet<(Timestamp, TransactionId)>,
    part_count: usize,
    swept_at: Timestamp,
    /// The names that are to be stored, and those with a decision that nobody has been told to carry out.
    changed: BTreeSet<String>,
    decided: Vec<String>,
}

pub(crate) fn id_of(transaction: &Transaction) -> TransactionId {
    TransactionId { producer: ProducerId(transaction.by.unwrap_or_default().producer), number: transaction.number }
}

pub(crate) fn restore_for_fuzzing(records: CoordinatorRecords, now: Now) {
    Coordinator::restore(0, records, 0, Moment { now, random: 0 });
}

fn size_of(parts: Option<&Parts>) -> usize {
    parts.map_or(0, |parts| parts.partitions.len() + parts.queues.len())
}

impl Coordinator {
    /// After a loss, the records may be older than what clients and partitions have been told. Then all are fenced.
    pub(super) fn restore(number: u8, records: CoordinatorRecords, losses: u64, moment: Moment) -> Self {
        let mut restored = Self { number, losses, ..Self::default() };
        let latest: BTreeMap<_, _> = records.ids.into_iter().map(|record| (record.name.clone(), record)).collect();
        for (place, (name, mut record)) in (0..).zip(latest).filter(|(_, (_, record))| record.holder.is_some()) {
            record.ending.iter().chain(&record.open).for_each(|it| restored.note(&record, it, moment.now));
            restored.decided.extend((!record.ending.is_empty()).then(|| name.clone()));
            if records.losses != losses {
                restored.decide(&mut record, Outcome::Fenced, false);
                restored.renew(&mut record, moment.random.wrapping_add(place << 32));
                (record.previous, record.last) = (None, None);
            }
            restored.ids.insert(name, record);
        }
        restored
    }

    pub(super) fn handle_question(&mut self, question: Question, moment: Moment) -> Result<AskResponse> {
        self.handle_time(moment);
        let (nothing, only) =
            (AskResponse::default(), |record: Option<&TransactionalId>| Vec::from_iter(record.cloned()));
        Ok(match question {
            Question::Take(take) => AskResponse { holder: self.take(take, moment)?, ..nothing },
            Question::Join(join) => AskResponse { number: self.join(join, moment.now)?, ..nothing },
            Question::End(end) => AskResponse { holder: self.end(end, moment)?, ..nothing },
            Question::Force(id) => self.force(id.into(), moment).map(|()| nothing)?,
            Question::Find(id) => AskResponse { ids: only(self.find(id.into())), ..nothing },
            Question::Describe(name) => AskResponse { ids: only(self.ids.get(&name)), ..nothing },
            Question::List(list) => AskResponse { ids: self.list(list.with_idle), ..nothing },
        })
    }

    /// Aborts the transactions that have been open for too long.
    pub(super) fn handle_time(&mut self, mut moment: Moment) {
        while let Some((_, id)) = self.deadlines.first().filter(|(at, _)| *at <= moment.now.steady) {
            let name = self.live[id].0.clone();
            self.edit(&name, |this, record| this.end_and_raise(record, Outcome::Expired, moment));
            moment.random = moment.random.wrapping_add(1 << 32);
        }
    }

    /// The steady time at which [`Coordinator::handle_time`] has something to do.
    pub(super) fn poll_deadline(&self) -> Option<Timestamp> {
        self.deadlines.first().map(|(at, _)| *at)
    }

    /// The names that have had a decision since the last call.
    pub(super) fn poll_decided(&mut self) -> Vec<String> {
        std::mem::take(&mut self.decided)
    }

    /// The decision that is to be carried out next under a name.
    pub(super) fn first_ending(&self, name: &str) -> Option<&Transaction> {
        self.ids.get(name)?.ending.first()
    }

    /// That has been done. Nothing waits for this to be stored: a successor would do it again.
    pub(super) fn handle_finished(&mut self, name: &str) {
        self.edit(name, |this, record| {
            let finished = record.ending.remove(0);
            this.live.remove(&id_of(&finished));
            this.part_count -= size_of(finished.parts.as_ref());
        });
    }

    /// What has changed since the last call, or all there is.
    pub(super) fn poll_records(&mut self, is_whole: bool) -> CoordinatorRecords {
        let changed = std::mem::take(&mut self.changed);
        if is_whole {
            return CoordinatorRecords { ids: self.ids.values().cloned().collect(), losses: self.losses };
        }
        let record = |name| self.ids.get(&name).cloned().unwrap_or(TransactionalId { name, ..Default::default() });
        CoordinatorRecords { ids: changed.into_iter().map(record).collect(), losses: 0 }
    }

    fn take(&mut self, Take { name, timeout_ms, holder }: Take, moment: Moment) -> Result<Option<Holder>> {
        let Some(known) = self.ids.get(&name) else {
            self.make_room(moment.now.wall)?;
            let holder = Some(Holder { producer: ProducerId::of_coordinator(self.number, moment.random).0, epoch: 0 });
            let record = TransactionalId {
                name: name.clone(),
                holder,
                timeout_ms,
                used_at: moment.now.wall.0,
                ..Default::default()
            };
            self.ids.insert(name.clone(), record);
            self.changed.insert(name);
            return Ok(holder);
        };
        match holder {
            Some(_) if holder == known.previous => {
                return Ok(known.holder.inspect(|_| self.note_use(&name, moment.now)));
            }
            Some(_) if holder != known.holder => return Err(refusals::fenced(&name)),
            _ => {}
        }
        Ok(self.edit(&name, |this, record| {
            this.decide(record, if holder.is_some() { Outcome::Aborted } else { Outcome::Fenced }, false);
            this.raise(record, moment);
            if holder.is_none() {
                (record.previous, record.held_since) = (None, record.holder.unwrap_or_default().epoch);
            }
            record.timeout_ms = timeout_ms;
            record.holder
        }))
    }

    fn join(&mut self, Join { name, holder, parts, only_checks }: Join, now: Now) -> Result<u64> {
        let record = self.held(&name, holder)?;
        let known = record.open.as_ref().and_then(|open| open.parts.as_ref());
        let joined = merged(known.cloned().unwrap_or_default(), parts.unwrap_or_default());
        let added = size_of(Some(&joined)) - size_of(known);
        match &record.open {
            Some(open) if known == Some(&joined) => return Ok(open.number),
            _ if only_checks => return Err(refusals::not_added()),
            None if record.ending.len() >= ENDING => {
                return Err(Error::unavailable("earlier transactions wait for a part that does not answer; try again"));
            }
            _ if size_of(Some(&joined)) > limits::TRANSACTION_PARTITIONS => return Err(refusals::too_many_parts()),
            _ if self.part_count + added > PARTS => return Err(refusals::full("partitions in open transactions")),
            _ => {}
        }
        self.part_count += added;
        Ok(self.edit(&name, |this, record| {
            let mut open = record.open.take().unwrap_or_else(|| {
                (record.begun, record.used_at) = (record.begun + 1, now.wall.0);
                let new =
                    Transaction { by: holder, number: record.begun, began_at: now.wall.0, ..Transaction::default() };
                this.note(record, &new, now);
                new
            });
            open.parts = Some(joined);
            record.open.insert(open).number
        }))
    }

    fn end(&mut self, end: End, moment: Moment) -> Result<Option<Holder>> {
        let (outcome, protocol, End { name, holder, .. }) = (end.outcome(), end.protocol(), end);
        if outcome == Outcome::Unspecified || protocol == Protocol::Unspecified {
            return Err(Error::invalid("the end is of a kind that this release does not know"));
        }
        let record = self.ids.get(&name).ok_or_else(|| refusals::unknown(&name))?;
        let keeps_epoch = protocol == Protocol::KafkaFirst;
        let needs_open = keeps_epoch || (protocol == Protocol::KafkaSecond && outcome == Outcome::Committed);
        if holder != record.holder || (needs_open && record.open.is_none()) {
            // It is a repeat, or comes too late. Only the client that has not been fenced may go on.
            refusals::check_repeat(record, holder, outcome == Outcome::Committed)?;
            let next = record.holder.filter(|_| [record.holder, record.previous].contains(&holder));
            return Ok(next.inspect(|_| self.note_use(&name, moment.now)));
        }
        Ok(self.edit(&name, |this, record| {
            if record.open.is_none() {
                let began_at = moment.now.wall.0;
                record.last =
                    Some(Transaction { by: holder, began_at, outcome: outcome.into(), ..Transaction::default() });
            }
            match keeps_epoch {
                true => this.decide(record, outcome, true),
                false => this.end_and_raise(record, outcome, moment),
            }
            record.holder
        }))
    }

    fn force(&mut self, id: TransactionId, moment: Moment) -> Result<()> {
        let record = self.find(id).ok_or_else(|| not_live(id))?;
        let is_meant = |it: &&Transaction| id_of(it).producer == id.producer && [0, it.number].contains(&id.number);
        if record.open.as_ref().filter(is_meant).is_some() {
            let name = record.name.clone();
            self.edit(&name, |this, record| this.end_and_raise(record, Outcome::Forced, moment));
        } else if record.ending.iter().rfind(is_meant).is_some_and(|it| it.outcome() == Outcome::Committed) {
            return Err(Error::new(ErrorCode::TransactionEnded, format!("transaction {id} has been committed")));
        }
        Ok(())
    }

    /// The record that has a live transaction. The number zero stands for any of its producer's.
    fn find(&self, id: TransactionId) -> Option<&TransactionalId> {
        let last = TransactionId { number: if id.number == 0 { u64::MAX } else { id.number }, ..id };
        self.ids.get(&self.live.range(id..=last).next()?.1.0)
    }

    fn list(&self, with_idle: bool) -> Vec<TransactionalId> {
        if with_idle {
            let mut all = Vec::from_iter(self.ids.values().cloned());
            all.iter_mut().flat_map(|it| it.ending.iter_mut().chain(&mut it.open)).for_each(|it| it.parts = None);
            return all;
        }
        let names: BTreeSet<_> = self.live.values().map(|(name, _)| name).collect();
        names.into_iter().map(|name| self.ids[name].clone()).collect()
    }

    /// The record of a name, if it is this holder's.
    fn held(&self, name: &str, holder: Option<Holder>) -> Result<&TransactionalId> {
        let record = self.ids.get(name).ok_or_else(|| refusals::unknown(name))?;
        if record.holder == holder { Ok(record) } else { Err(refusals::not_held(record, holder)) }
    }

    fn edit<T>(&mut self, name: &str, edit: impl FnOnce(&mut Self, &mut TransactionalId) -> T) -> T {
        let (name, mut record) = self.ids.remove_entry(name).expect("it has been looked up");
        let result = edit(self, &mut record);
        self.changed.insert(name.clone());
        self.ids.insert(name, record);
        result
    }

    /// An id must not be forgotten just after its client has been told to go on with it.
    fn note_use(&mut self, name: &str, now: Now) {
        if self.ids[name].open.is_none() {
            self.edit(name, |_, record| record.used_at = now.wall.0);
        }
    }

    /// Indexes a transaction that is new here.
    fn note(&mut self, record: &TransactionalId, transaction: &Transaction, now: Now) {
        let deadline =
            now.steady_from_stored(Timestamp(transaction.began_at)).plus(Duration::from_millis(record.timeout_ms));
        self.live.insert(id_of(transaction), (record.name.clone(), deadline));
        self.deadlines.extend((transaction.outcome() == Outcome::Unspecified).then(|| (deadline, id_of(transaction))));
        self.part_count += size_of(transaction.parts.as_ref());
    }

    fn end_and_raise(&mut self, record: &mut TransactionalId, outcome: Outcome, moment: Moment) {
        self.decide(record, outcome, false);
        self.raise(record, moment);
    }

    /// Decides the open transaction, if there is one.
    fn decide(&mut self, record: &mut TransactionalId, outcome: Outcome, keeps_epoch: bool) {
        let Some(open) = record.open.take() else { return };
        self.deadlines.remove(&(self.live[&id_of(&open)].1, id_of(&open)));
        let marker_epoch = open.by.unwrap_or_default().epoch.saturating_add((!keeps_epoch).into());
        let decided = Transaction { outcome: outcome.into(), marker_epoch, ..open };
        record.last = Some(Transaction { parts: None, ..decided });
        record.ending.push(decided);
        self.decided.push(record.name.clone());
    }

    fn raise(&self, record: &mut TransactionalId, Moment { now, random }: Moment) {
        (record.previous, record.used_at) = (record.holder, now.wall.0);
        match record.holder.as_mut().filter(|holder| holder.epoch < LAST_EPOCH) {
            Some(holder) => holder.epoch += 1,
            None => self.renew(record, random),
        }
    }

    fn renew(&self, record: &mut TransactionalId, random: u64) {
        let new = Holder { producer: ProducerId::of_coordinator(self.number, random).0, epoch: 0 };
        (record.former_producer, record.held_since) = (record.holder.replace(new).unwrap_or_default().producer, 0);
    }

    /// Forgets idle ids, and fails unless there is room for another then.
    fn make_room(&mut self, now: Timestamp) -> Result<()> {
        let is_full = self.ids.len() >= IDS;
        let (gap, idle) = if is_full { (SWEEP_GAPS.1, IDLE.1) } else { (SWEEP_GAPS.0, IDLE.0) };
        if !(self.swept_at..self.swept_at.plus(gap)).contains(&now) {
            let is_idle = |it: &&TransactionalId| {
                it.open.is_none() && it.ending.is_empty() && now.since(Timestamp(it.used_at)) >= idle
            };
            let mut oldest_first =
                Vec::from_iter(self.ids.values().filter(is_idle).map(|it| (it.used_at, it.name.clone())));
            oldest_first.sort_unstable();
            for (_, name) in oldest_first.into_iter().take(if is_full { IDS / 8 } else { IDS }) {
                self.ids.remove(&name);
                self.changed.insert(name);
            }
            self.swept_at = now;
        }
        if self.ids.len() < IDS { Ok(()) } else { Err(refusals::full("transactional ids that have been used lately")) }
    }
}

fn merged(mut parts: Parts, more: Parts) -> Parts {
    parts.partitions.extend(more.partitions);
    parts.partitions.sort();
    parts.partitions.dedup();
    parts.queues.extend(more.queues);
    parts.queues.sort_by_key(|queue| (queue.subscription, queue.partition));
    parts.queues.dedup();
    Parts { has_offsets: parts.has_offsets || more.has_offsets, ..parts }
}
