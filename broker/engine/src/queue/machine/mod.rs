//! One subscription's queue in one partition: every decision, and no I/O.
//!
//! `handle_*` takes input, `poll_*` gives output, and the time is an argument. The queue never holds a message, only
//! offsets. It says which messages it needs read ([`reading`]), is told their [`Facts`], and chooses what to deliver
//! ([`delivering`]). What it has decided counts once the records of [`stored`] are confirmed.

mod backlog;
mod clearing;
mod deferring;
mod delivering;
mod describing;
mod endings;
mod index;
mod keys;
mod length;
mod letters;
mod moving;
mod pledges;
mod reading;
mod resting;
mod rows;
mod settling;
mod stored;
mod tenants;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use tidelog_metadata::{Attachment, Deferral, Floor, Sleeper, Upkeep};
use tidelog_proto::subscription::SubscriptionSettings;
use tidelog_proto::wire::state::v1::Tally;
use tidelog_proto::{ClaimId, Timestamp};

use self::backlog::{Backlog, Reason, Stage, WAITING};
pub(super) use self::clearing::Reach;
pub(super) use self::delivering::{Delivered, Standing, Taker};
pub(super) use self::keys::Gate;
use self::keys::Keys;
pub(super) use self::length::Length;
use self::letters::Letters;
pub(super) use self::letters::{Kept, Place, Transfer};
pub(super) use self::moving::{Direction, Moved};
pub(super) use self::reading::Outlook;
pub(crate) use self::settling::Verdict;
use self::tenants::Tenants;
use crate::log_state::{Marks, Transactions};
use crate::offset_set::{self, OffsetSet};

/// What a queue needs to know of a message that is meant for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Facts {
    pub(super) offset: u64,
    /// A hash of its key. In the modes that keep order, a message without one has a key of its own.
    pub(super) key: u64,
    pub(super) priority: u8,
    pub(super) due_at: Option<Timestamp>,
    /// By its own time to live or the subscription's, whichever ends first.
    pub(super) expires_at: Option<Timestamp>,
}

/// The bounds on one queue's memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    /// Rows of messages in flight, and as many again of those that wait after a nack.
    tried: usize,
    /// Rows of messages that wait for the dead-letter topic. Their notes go into the letters, so these are kept longer.
    condemned: usize,
    /// Keys with a line, and how many there are before those that are not due become dormant.
    keys: usize,
    awake: usize,
    dormant: usize,
    /// Messages in the lines of all keys, and in one.
    known: usize,
    line: usize,
    /// No more keys are admitted while each worker is offered this many.
    offers: usize,
    timer_buckets: usize,
    /// Messages in one read.
    read: usize,
}

impl Capacity {
    /// A line that is shorter than this is refilled.
    const LEAST_LINE: usize = 2;

    /// A partition's share of what one subscription may take: some 30 MB of rows, 30 MB of lines, and 70 bytes for
    /// each dormant key.
    pub(super) fn shared_by(partitions: usize) -> Self {
        let share = (200_000 / partitions).clamp(1_000, 100_000);
        Self {
            tried: share,
            condemned: 100_000,
            keys: share,
            awake: share / 2,
            dormant: (5_000_000 / partitions).max(250_000),
            known: 2 * share,
            line: 1_024,
            offers: 2_048,
            timer_buckets: 4_096,
            read: 4_096,
        }
    }
}

/// What the catalog says about a queue.
#[derive(Clone, Debug)]
pub(super) struct Terms {
    pub(super) settings: Arc<SubscriptionSettings>,
    /// Other filters than that of the settings decide about the messages before this offset.
    pub(super) filtered_otherwise_before: u64,
    pub(super) place: Place,
    /// How often the partition has been reopened or recovered.
    pub(super) losses: u64,
    /// Whether every broker reads what only format 2 can store.
    pub(super) has_format_2: bool,
    /// Compaction may have removed any message, so all must be read.
    pub(super) is_compacted: bool,
    pub(super) capacity: Capacity,
}

/// Which offsets a partition has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Log<'a> {
    pub(super) start: u64,
    /// The stable offset.
    pub(super) end: u64,
    /// Offsets that have been lost or jumped over, in order. Those before the start may be missing.
    pub(super) holes: &'a [Range<u64>],
    pub(super) marks: &'a Marks,
    pub(super) transactions: &'a Transactions,
    /// What it keeps for this queue, wherever its start is.
    pub(super) deferral: Option<&'a Deferral>,
}

/// A partition's latest compaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Compaction {
    /// It may have removed any message before this offset.
    pub(super) end: u64,
    pub(super) claim: ClaimId,
}

#[derive(Debug)]
pub(super) struct Queue {
    terms: Terms,
    generation: u64,
    backlog: Backlog,
    /// In the modes that keep order.
    keys: Option<Keys>,
    /// Empty unless it is fair, and keeps no order.
    tenants: Tenants,
    /// Keys are admitted only once somebody has asked, and at least this far.
    admit_to: Option<u64>,
    /// Deliveries that were lost before their keys were known.
    postponed: OffsetSet,
    letters: Letters,
    /// By direction, why letters cannot move.
    hindrances: [Option<String>; 2],
    tally: Tally,
    /// The last one that it has been told of.
    compaction: Compaction,
    /// For each partition that has its letters, the last one after which they have been looked for.
    letters_checked: BTreeMap<Place, Compaction>,
    /// Each unsettled message before this offset is meant for it, so one that is missing when read again has been removed.
    own_before: u64,
    /// That offset in its last record.
    stored_own_before: u64,
    /// What was unsettled at the last seek. A filter that has changed may now leave some of it out. This is not stored.
    unsettled_at_seek: OffsetSet,
    /// Whether its next record must hold all of it.
    is_new: bool,
}

impl Queue {
    pub(super) fn new(terms: Terms, floor: Floor) -> Self {
        let keys = terms.settings.is_keyed().then(|| Keys::new(&terms.settings, terms.capacity));
        let backlog = Backlog::starting_at(floor.offset.0);
        let (generation, (letters, hindrances, tally, compaction)) = (floor.generation, Default::default());
        Self {
            terms,
            generation,
            backlog,
            keys,
            tenants: Tenants::default(),
            admit_to: None,
            postponed: OffsetSet::new(),
            letters,
            hindrances,
            tally,
            compaction,
            letters_checked: BTreeMap::new(),
            own_before: 0,
            stored_own_before: 0,
            unsettled_at_seek: OffsetSet::new(),
            is_new: true,
        }
    }

    /// Takes the partition's messages, and the floor in the catalog. One of a new generation is a seek, which starts the
    /// queue anew and leaves it its dead letters.
    pub(super) fn handle_log(&mut self, log: Log<'_>, floor: Floor) {
        if floor.generation != self.generation {
            self.follow_log(log);
            self.tally.purged += self.skipped_by_seek(floor.offset.0);
            let (letters, hindrances) = (std::mem::take(&mut self.letters), std::mem::take(&mut self.hindrances));
            let unsettled_at_seek = match self.terms.settings.filter.is_empty() {
                true => OffsetSet::new(),
                false => self.unsettled_within(floor.offset.0..u64::MAX) - &self.backlog.index.unsorted,
            };
            // An ack that is tried again must not take the seek for its own doing.
            self.backlog.settle(&self.backlog.unsettled.clone());
            let fresh = Self {
                letters,
                hindrances,
                tally: self.tally,
                unsettled_at_seek,
                ..Self::new(self.terms.clone(), floor)
            };
            self.backlog.endings = std::mem::replace(self, fresh).backlog.endings.before(floor.offset.0);
        }
        self.pass_over(floor.offset.0);
        log.deferral.into_iter().for_each(|deferral| self.take_in_deferred(deferral));
        self.follow_log(log);
    }

    pub(super) fn handle_terms(&mut self, terms: Terms, marks: &Marks) {
        if std::mem::replace(&mut self.terms, terms).settings.ttl != self.terms.settings.ttl {
            self.sort_anew(marks);
        }
    }

    /// Compaction waits only for subscriptions that hold retention. Any other has to find out what it has lost.
    pub(super) fn handle_compaction(&mut self, compaction: Compaction) {
        if std::mem::replace(&mut self.compaction, compaction) != compaction {
            let Backlog { unsettled, index, unchecked, .. } = &mut self.backlog;
            *unchecked = offset_set::before(unsettled, compaction.end) - &index.unsorted;
        }
    }

    /// Takes the workers that the catalog lists, the growths that it remembers, and the brokers that it has up.
    pub(super) fn handle_company(
        &mut self,
        workers: &[Attachment],
        gates: Vec<Gate>,
        is_up: impl Fn(Attachment) -> bool,
        now: Timestamp,
    ) {
        let is_listed = self.terms.settings.needs_stream();
        self.drop_workers(|worker| !is_up(worker) || (is_listed && !workers.contains(&worker)), now);
        self.rearrange(Some(workers), gates, now);
    }

    /// Takes the keys that still have messages from before the topic had more than so many `partitions`.
    pub(super) fn handle_holdovers(&mut self, partitions: u32, keys: Arc<BTreeSet<u64>>, now: Timestamp) {
        let mut gates = self.gates().to_vec();
        let asked = gates.iter_mut().filter(|gate| gate.partitions == partitions);
        asked.for_each(|gate| gate.holdovers = Some(keys.clone()));
        self.rearrange(None, gates, now);
    }

    /// Does what is due, and what follows from all input so far.
    pub(super) fn advance(&mut self, now: Timestamp) {
        self.own_before = self.own_before.max(self.backlog.index.unsorted.min().unwrap_or(self.backlog.taken_in));
        let [released, mut expired] = self.backlog.index.advance(now);
        self.backlog.touched |= released;
        self.backlog.endings.advance(now);
        self.lose_postponed(now);
        // Twice, because a message whose visibility timeout ends may have expired meanwhile.
        for _ in 0..2 {
            for offset in self.backlog.tried.overdue(now) {
                match self.backlog.tried[&offset] {
                    backlog::Tried { stage: Stage::InFlight { .. }, .. } => self.lose(offset, now),
                    backlog::Tried { expires_at: Some(at), .. } if at <= now => _ = expired.insert(offset),
                    _ => self.backlog.edit(offset, |tried| tried.stage = Stage::Ready),
                }
            }
        }
        self.tally.expired += expired.len();
        self.dispose(&expired, Reason::Expired);
        self.shed_excess();
        self.fold_rows(now);
        loop {
            let touched = std::mem::take(&mut self.backlog.touched);
            if !self.tenants.is_empty() {
                self.tenants.follow(&touched, &self.backlog.index.ready[0]);
            }
            match &mut self.keys {
                Some(keys) if !touched.is_empty() => {
                    let recalls = keys.follow(&touched, &self.backlog);
                    self.recall(recalls);
                }
                _ => return,
            }
        }
    }

    /// When [`Queue::advance`] has something to do without further input.
    pub(super) fn poll_deadline(&self) -> Option<Timestamp> {
        self.backlog.next_time()
    }

    pub(super) fn floor(&self) -> Floor {
        let offset = tidelog_proto::Offset(self.backlog.unsettled.min().unwrap_or(self.backlog.taken_in));
        Floor { generation: self.generation, offset }
    }

    /// All that it has to tell, if it has nothing to do until there are more messages.
    pub(super) fn as_sleeper(&self) -> Option<Sleeper> {
        let is_moving = self.letters.transfer.is_some() || self.moving(Direction::Back) > 0;
        let is_idle = self.backlog.unsettled.is_empty() && !is_moving && !self.must_search() && !self.has_changes();
        let has_letters = self
            .letters
            .outlets
            .values()
            .chain(self.letters.parked.values())
            .any(|outlet| !outlet.dead.is_empty() || !outlet.spent.is_empty());
        is_idle.then_some(Sleeper { tally: self.tally, has_letters })
    }

    pub(super) fn taken_in(&self) -> u64 {
        self.backlog.taken_in
    }

    pub(super) fn own_before(&self) -> u64 {
        self.own_before
    }

    pub(super) fn acked(&self) -> u64 {
        self.tally.acked
    }

    pub(super) fn gates(&self) -> &[Gate] {
        self.keys.as_ref().map_or(&[], |keys| &keys.gates)
    }

    pub(super) fn has_unsettled_from(&self, offset: u64) -> bool {
        self.backlog.unsettled.max().is_some_and(|newest| newest >= offset)
    }

    fn has_tenants(&self) -> bool {
        self.terms.settings.fair && self.keys.is_none()
    }

    fn rearrange(&mut self, workers: Option<&[Attachment]>, gates: Vec<Gate>, now: Timestamp) {
        let recalls = self.keys.as_mut().map(|keys| keys.rearrange(workers, gates, &self.backlog));
        self.recall(recalls.unwrap_or_default());
        self.advance(now);
    }

    fn follow_log(&mut self, log: Log<'_>) {
        self.take_in(log);
        for gone in log.passed().chain(log.holes.iter().cloned()) {
            if offset_set::starting_at(&self.backlog.unsettled, gone.start).next().is_some_and(|it| it < gone.end) {
                self.remove(offset_set::within(&self.backlog.unsettled, gone));
            }
        }
    }

    /// Settles messages that have left the log. One that has begun to move may have arrived, which only the move can tell.
    fn remove(&mut self, gone: OffsetSet) {
        let removed = gone - self.letters.in_transfer(self.terms.place);
        self.tally.removed += removed.len();
        self.backlog.settle(&removed);
    }

    fn take_in(&mut self, Log { start, end, holes, marks, transactions, deferral }: Log<'_>) {
        let has_tenants = self.has_tenants();
        while self.backlog.taken_in < end {
            let from = self.backlog.taken_in;
            let hole = holes.iter().find(|hole| hole.end > from).cloned().unwrap_or(end..end);
            let (to, backlog) = (hole.start.clamp(from, end), &mut self.backlog);
            // A jump that retention has passed is no longer listed as a hole, and no set could hold it. Jumps are
            // multiples of a number that no partition reaches, so the remainder is the messages.
            if let passed @ Upkeep::JUMP.. = start.min(to).saturating_sub(from) {
                self.tally.removed += passed % Upkeep::JUMP;
                backlog.taken_in = from + passed;
                continue;
            }
            backlog.taken_in = hole.end.min(end);
            let (mut all, [mut marked, mut urgent]) = (offset_set::of_range(from..to), marks.within(from..to));
            if deferral.is_some() {
                // Marks are not kept from before the start.
                marked.insert_range(from..to.min(start));
            }
            if transactions.is_used() {
                let (hidden, forgotten) = (transactions.hidden_among(&all), transactions.forgotten());
                marked.insert_range(from.max(forgotten.start.0)..to.min(forgotten.end.0));
                [&mut all, &mut marked, &mut urgent].into_iter().for_each(|set| *set -= &hidden);
                backlog.changes.passed |= hidden;
            }
            let SubscriptionSettings { filter, ttl, .. } = &*self.terms.settings;
            let reads_all = !filter.is_empty() || !ttl.is_zero() || self.terms.is_compacted || has_tenants;
            if from < self.terms.filtered_otherwise_before {
                marked |= offset_set::before(&all, self.terms.filtered_otherwise_before);
            }
            let unsorted = if reads_all { all.clone() } else { marked };
            backlog.index.ready[0] |= &all - &unsorted;
            backlog.index.unsorted |= unsorted;
            backlog.index.urgent |= urgent;
            backlog.unsettled |= all;
        }
    }

    /// Forgets the messages before `offset`, which have been settled though this queue's state does not show it.
    fn pass_over(&mut self, offset: u64) {
        self.backlog.taken_in = self.backlog.taken_in.max(offset);
        if self.backlog.unsettled.min().is_some_and(|oldest| oldest < offset) {
            self.backlog.forget(&offset_set::before(&self.backlog.unsettled, offset));
        }
    }

    /// Has all messages read again, because their expiries have changed.
    fn sort_anew(&mut self, marks: &Marks) {
        let backlog = &mut self.backlog;
        backlog.undated = backlog.stages.iter().fold(OffsetSet::new(), |all, tried| all | tried);
        backlog.undated.clone().iter().for_each(|offset| backlog.edit(offset, |tried| tried.expires_at = None));
        let untried = backlog.stages.iter().fold(backlog.idle(), |untried, tried| untried - tried);
        backlog.index.withdraw(&untried);
        let [_, urgent] = marks.within(untried.min().unwrap_or(0)..backlog.taken_in);
        (backlog.index.due, backlog.index.expiries) = Default::default();
        backlog.index.urgent = urgent & &untried;
        backlog.touched |= &untried;
        backlog.index.unsorted = untried;
        self.is_new = true;
    }

    fn fold_rows(&mut self, now: Timestamp) {
        let (Capacity { tried, condemned, .. }, backlog) = (self.terms.capacity, &mut self.backlog);
        if self.terms.has_format_2 && backlog.stages[WAITING].len() > tried as u64 {
            backlog.fold_waiting(now);
            backlog.index.expiries.shrink(self.terms.capacity.timer_buckets, now);
            self.is_new = true;
        }
        if self.terms.has_format_2 && backlog.condemned_rows() > condemned as u64 {
            backlog.fold_condemned();
            self.is_new = true;
        }
    }

    /// Drops expired or overflowed messages, or makes dead letters of them.
    fn dispose(&mut self, offsets: &OffsetSet, reason: Reason) {
        let SubscriptionSettings { dead_letter_expired, dead_letter_overflowed, .. } = *self.terms.settings;
        match reason {
            _ if offsets.is_empty() => {}
            Reason::Expired if !dead_letter_expired => self.backlog.settle(offsets),
            Reason::Overflowed if !dead_letter_overflowed => self.backlog.settle(offsets),
            _ => self.backlog.condemn(offsets, reason),
        }
    }
}
