//! Which messages a queue needs to have read, and what it makes of them.

use std::time::Duration;

use tidelog_proto::Timestamp;

use super::backlog::{Backlog, Reason};
use super::{Compaction, Facts, Queue};
use crate::offset_set::{self, OffsetSet};

/// Messages that a queue wants the facts of.
#[derive(Clone, Debug)]
pub(crate) struct Wanted {
    purpose: Purpose,
    basis: Basis,
    /// In order. Fewer may be read, from the first on.
    pub(crate) offsets: Vec<u64>,
}

/// What facts depend on beside their messages. Those that were read on another basis count for nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Basis {
    generation: u64,
    ttl: Duration,
    compaction: Compaction,
}

impl Wanted {
    /// Whether what it shows is part of a checkpoint.
    pub(crate) fn is_kept(&self) -> bool {
        matches!(self.purpose, Purpose::Sort)
    }
}

#[derive(Clone, Copy, Debug)]
enum Purpose {
    /// To place them in the index.
    Sort,
    /// To line them up by key.
    Admit,
    /// To line up parked messages from this offset on.
    Refill(u64),
    /// To see whether they still exist.
    Check,
}

/// Whether reading on could change what is delivered next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outlook {
    Clear,
    /// It could bring more.
    MayAdd,
    /// It could bring something that goes first.
    MayOvertake,
}

impl Queue {
    pub(crate) fn basis(&self) -> Basis {
        Basis { generation: self.generation, ttl: self.terms.settings.ttl, compaction: self.compaction }
    }

    /// The most pressing read.
    pub(crate) fn poll_wanted(&self) -> Option<Wanted> {
        let Backlog { index, unchecked, .. } = &self.backlog;
        let wanted = |purpose, offsets: &mut dyn Iterator<Item = u64>| Wanted {
            purpose,
            basis: self.basis(),
            offsets: offsets.take(self.terms.capacity.read).collect(),
        };
        let sort = |set: &OffsetSet| (!set.is_empty()).then(|| wanted(Purpose::Sort, &mut set.iter()));
        let refill =
            || self.keys.as_ref()?.to_refill().map(|(from, mut parked)| wanted(Purpose::Refill(from), &mut parked));
        let admit = || {
            let keys = self.keys.as_ref().filter(|keys| keys.has_room())?;
            let is_needed = keys.is_short() || keys.cursor < self.admit_to? || self.has_unadmitted_priority(u64::MAX);
            let sorted_to = index.unsorted.min().unwrap_or(u64::MAX);
            let mut next =
                offset_set::starting_at(&self.backlog.unsettled, keys.cursor).take_while(|it| *it < sorted_to);
            (is_needed && self.admit_to.is_some())
                .then(|| wanted(Purpose::Admit, &mut next))
                .filter(|it| !it.offsets.is_empty())
        };
        sort(&index.urgent)
            .or_else(refill)
            .or_else(admit)
            .or_else(|| sort(&self.backlog.undated))
            .or_else(|| sort(&index.vague))
            .or_else(|| sort(&index.unsorted))
            .or_else(|| (!unchecked.is_empty()).then(|| wanted(Purpose::Check, &mut unchecked.iter())))
    }

    /// Takes the facts of the first `read` messages that were wanted. One without facts is gone, or not for this queue.
    pub(crate) fn handle_read(&mut self, wanted: &Wanted, read: usize, facts: &[Facts], now: Timestamp) {
        if wanted.basis != self.basis() {
            return;
        }
        let offsets = &wanted.offsets[..read];
        self.drop_absent(offsets, facts);
        let recalls = match (wanted.purpose, &mut self.keys) {
            (Purpose::Admit, Some(keys)) => offsets.last().map(|last| keys.admit(facts, last + 1, &self.backlog)),
            (Purpose::Refill(from), Some(keys)) => Some(keys.refill(facts, from, offsets, &self.backlog)),
            (Purpose::Check, _) => {
                self.backlog.unchecked -= offsets.iter().copied().collect::<OffsetSet>();
                None
            }
            _ => {
                let Backlog { index, undated, .. } = &mut self.backlog;
                let is_open =
                    |it: &&Facts| [&index.unsorted, &index.vague, undated].iter().any(|set| set.contains(it.offset));
                let open: Vec<_> = facts.iter().filter(is_open).copied().collect();
                let read: OffsetSet = offsets.iter().copied().collect();
                [&mut index.vague, undated].into_iter().for_each(|set| *set -= &read);
                self.sort(&open, now);
                None
            }
        };
        self.recall(recalls.unwrap_or_default());
        self.advance(now);
    }

    /// Says that somebody wants messages. What follows it is about the messages before `end`.
    pub(crate) fn outlook(&mut self, end: u64) -> Outlook {
        self.admit_to.get_or_insert(0);
        let (index, is_before_end) = (&self.backlog.index, |offset: u64| offset < end);
        let keys = self.keys.as_ref();
        let admits = keys.filter(|keys| keys.has_room());
        if index.urgent.min().is_some_and(is_before_end) || (admits.is_some() && self.has_unadmitted_priority(end)) {
            return Outlook::MayOvertake;
        }
        let unadmitted = admits.filter(|keys| keys.is_short()).and_then(|keys| self.first_from(keys.cursor));
        let unread = [index.unsorted.min(), unadmitted, keys.and_then(|keys| Some(keys.to_refill()?.0))];
        if unread.into_iter().flatten().any(is_before_end) { Outlook::MayAdd } else { Outlook::Clear }
    }

    /// The keys with unsettled messages from before a growth whose boundary here is `boundary`, once they are known.
    pub(crate) fn holdovers(&mut self, boundary: u64) -> Option<Vec<u64>> {
        self.admit_to = self.admit_to.max(Some(boundary));
        let keys = self.keys.as_ref()?;
        let is_known =
            self.backlog.taken_in >= boundary && self.first_from(keys.cursor).is_none_or(|next| next >= boundary);
        is_known.then(|| keys.holdovers(boundary))
    }

    /// Places the messages that have no row, and gives the others their expiry.
    pub(super) fn sort(&mut self, facts: &[Facts], now: Timestamp) {
        for &Facts { offset, expires_at, .. } in facts {
            if self.backlog.tried.get(&offset).is_some_and(|tried| tried.expires_at != expires_at) {
                self.backlog.edit(offset, |tried| tried.expires_at = expires_at);
            }
        }
        let untried = || facts.iter().filter(|facts| self.backlog.tried.get(&facts.offset).is_none());
        let (offsets, mut expired): (OffsetSet, _) = (untried().map(|facts| facts.offset).collect(), OffsetSet::new());
        self.backlog.index.withdraw(&offsets);
        for facts in facts.iter().filter(|facts| offsets.contains(facts.offset)) {
            match facts.expires_at {
                Some(expires_at) if expires_at <= now => _ = expired.insert(facts.offset),
                _ => self.backlog.index.place(*facts, now),
            }
        }
        if self.has_tenants() {
            let is_ready = |it: &&Facts| offsets.contains(it.offset) && self.backlog.index.ready[0].contains(it.offset);
            facts.iter().filter(is_ready).for_each(|facts| self.tenants.line_up(facts));
        }
        let index = &mut self.backlog.index;
        [&mut index.due, &mut index.expiries]
            .into_iter()
            .for_each(|it| it.shrink(self.terms.capacity.timer_buckets, now));
        self.backlog.touched |= offsets;
        self.tally.expired += expired.len();
        self.dispose(&expired, Reason::Expired);
    }

    /// Settles those of `offsets` that have no facts. That is stored: once they have left the log, a successor could not
    /// tell that they were meant for others, and would count them as removed.
    pub(super) fn drop_absent(&mut self, offsets: &[u64], facts: &[Facts]) {
        if offsets.len() > facts.len() {
            let present: OffsetSet = facts.iter().map(|facts| facts.offset).collect();
            let absent = (offsets.iter().copied().collect::<OffsetSet>() - present) & &self.backlog.unsettled;
            let mut not_its_own = &absent & &self.backlog.index.unsorted;
            not_its_own.remove_range(..self.own_before);
            self.tally.purged += not_its_own.intersection_len(&self.unsettled_at_seek);
            self.backlog.settle(&not_its_own);
            self.remove(absent - not_its_own);
        }
    }

    fn first_from(&self, offset: u64) -> Option<u64> {
        offset_set::starting_at(&self.backlog.unsettled, offset).next()
    }

    fn has_unadmitted_priority(&self, end: u64) -> bool {
        let Some(keys) = &self.keys else { return false };
        let is_ahead = |ready| offset_set::starting_at(ready, keys.cursor).next().is_some_and(|offset| offset < end);
        self.backlog.index.ready[1..].iter().any(is_ahead)
    }
}
