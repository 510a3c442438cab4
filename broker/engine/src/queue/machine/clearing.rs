//! Redrives and purges. Each can be counted first, and then be held to what was counted.

use std::collections::BTreeMap;
use std::ops::Range;

use tidelog_proto::Timestamp;
use tidelog_proto::wire::queue::v1::Clearing;

use super::backlog::{BLOCKED, Stage};
use super::{Direction, Place, Queue};
use crate::offset_set::{self, OffsetSet};

/// Marks off what a queue had at one moment. Offsets only rise, so an end in each log does, except where
/// messages are chosen by their state.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reach {
    pub(crate) generation: u64,
    pub(crate) messages_before: u64,
    pub(crate) messages: OffsetSet,
    pub(crate) letters_before: BTreeMap<Place, u64>,
    /// In these places, not all of those letters.
    pub(crate) only: BTreeMap<Place, OffsetSet>,
}

/// What a redrive or a purge applies to.
struct Selection {
    messages: OffsetSet,
    letters: Vec<(Place, OffsetSet)>,
}

impl Selection {
    fn count(&self) -> u64 {
        self.messages.len() + self.letters.iter().map(|(_, letters)| letters.len()).sum::<u64>()
    }
}

impl Queue {
    /// How many messages and letters would be cleared, and the reach that covers no others.
    pub(crate) fn preview(&self, what: Clearing, within: Option<&Reach>) -> (u64, Reach) {
        let selection = self.select(what, within);
        let only = within.map(|it| it.only.clone()).unwrap_or_default();
        (selection.count(), Reach { only, ..self.reach_of(what, &selection) })
    }

    /// The reach of a redrive, with each letter named.
    pub(crate) fn list_redrive(&self, within: Option<&Reach>) -> Reach {
        let selection = self.select(Clearing::Redrive, within);
        let reach = self.reach_of(Clearing::Redrive, &selection);
        Reach { only: selection.letters.into_iter().collect(), ..reach }
    }

    /// It goes as far as the selection's last letter in each place.
    fn reach_of(&self, what: Clearing, selection: &Selection) -> Reach {
        let end = |set: &OffsetSet| Some(set.max()? + 1);
        Reach {
            generation: self.generation,
            messages_before: end(&selection.messages).unwrap_or_default(),
            letters_before: selection.letters.iter().filter_map(|(place, it)| Some((*place, end(it)?))).collect(),
            messages: if what == Clearing::PurgeBacklog { OffsetSet::new() } else { selection.messages.clone() },
            only: BTreeMap::new(),
        }
    }

    /// Tells how many messages and letters that was. A redrive also gives blocked messages their attempts back.
    pub(crate) fn handle_clear(&mut self, what: Clearing, within: Option<&Reach>, now: Timestamp) -> u64 {
        let selection = self.select(what, within);
        let count = selection.count();
        if what == Clearing::Redrive {
            for offset in &selection.messages {
                self.backlog.edit(offset, |it| (it.stage, it.attempts, it.is_suspect) = (Stage::Ready, 0, false));
            }
            selection.letters.iter().for_each(|(place, letters)| self.letters.call_back(*place, letters));
            self.handle_hindrance(Direction::Back, None);
        } else {
            self.backlog.settle(&selection.messages);
            selection.letters.iter().for_each(|(place, letters)| self.letters.spend(*place, letters));
            self.tally.purged += count;
        }
        self.advance(now);
        count
    }

    /// The unsettled messages that a seek to `offset` passes over.
    pub(crate) fn skipped_by_seek(&self, offset: u64) -> u64 {
        self.unsettled_within(0..offset).len()
    }

    /// Without those that have begun to move.
    pub(crate) fn unsettled_within(&self, offsets: Range<u64>) -> OffsetSet {
        offset_set::within(&self.backlog.unsettled, offsets) - self.letters.in_transfer(self.terms.place)
    }

    /// The offsets from `first` on that are settled, and in none of the `holes`.
    pub(crate) fn settled_from(&self, mut first: u64, holes: &[Range<u64>]) -> OffsetSet {
        let (end, mut all) = (self.backlog.taken_in, OffsetSet::new());
        for hole in holes.iter().chain([&(end..end)]) {
            all.insert_range(first..hole.start.min(end));
            first = first.max(hole.end);
        }
        all - &self.backlog.unsettled
    }

    /// What has begun to move is left alone, since it may have arrived already.
    fn select(&self, what: Clearing, within: Option<&Reach>) -> Selection {
        let mut messages = match what {
            Clearing::Redrive => self.backlog.stages[BLOCKED].clone(),
            Clearing::PurgeBacklog => self.backlog.unsettled.clone(),
            // Letters that cannot be stored would otherwise hold retention back for good.
            _ if self.hindrance(Direction::Out).is_some() => {
                self.backlog.condemned.iter().fold(OffsetSet::new(), |all, condemned| all | condemned)
            }
            _ => OffsetSet::new(),
        } - self.letters.in_transfer(self.terms.place);
        match within {
            // Since a seek, these offsets may stand for messages that were not counted.
            Some(reach) if reach.generation != self.generation => messages.clear(),
            Some(reach) if what == Clearing::PurgeBacklog => _ = messages.remove_range(reach.messages_before..),
            Some(reach) => messages &= &reach.messages,
            None => {}
        }
        let letters = self.letters.outlets.iter().map(|(place, outlet)| {
            let all = if what == Clearing::PurgeBacklog { &outlet.returning } else { &outlet.dead };
            let end = within.map_or(u64::MAX, |reach| reach.letters_before.get(place).copied().unwrap_or_default());
            let mut letters = offset_set::before(all, end) - self.letters.in_transfer(*place);
            if let Some(only) = within.and_then(|reach| reach.only.get(place)) {
                letters &= only;
            }
            (*place, letters)
        });
        Selection { messages, letters: letters.collect() }
    }
}
