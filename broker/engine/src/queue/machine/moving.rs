//! The queue's side of moving dead letters away and back.

use std::collections::BTreeSet;
use std::ops::Range;

use tidelog_proto::batch::ProducerStamp;
use tidelog_proto::{Epoch, Timestamp, TopicId};

use super::backlog::Reason;
use super::index::total;
use super::letters::Kept;
use super::{Compaction, Place, Queue, Transfer};
use crate::offset_set::{self, OffsetSet};

/// Which way letters move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// To the dead-letter topic.
    Out = 0,
    Back = 1,
}

/// How a move has ended.
#[derive(Clone, Debug)]
pub(crate) enum Moved {
    /// The target has those of the messages that still existed, at these offsets.
    To(Range<u64>),
    /// The target took them all earlier. Some have gone from their source since, so it no longer tells where they are.
    Earlier,
    /// All have gone from their source.
    Gone,
    /// The target has not taken them, and its sequence stands. They are to be moved anew.
    Refused,
    /// The same, where the target has gone or does not agree about the sequence.
    Not,
}

impl Queue {
    /// The move that has begun, with the stamp that its batch must carry.
    pub(crate) fn poll_transfer(&self) -> Option<(Transfer, ProducerStamp)> {
        self.letters.pending()
    }

    /// The first `most` messages that are to go to the dead-letter topic. In this order a key's letters stay in theirs.
    pub(crate) fn condemned(&self, most: usize) -> Vec<u64> {
        let mut offsets: Vec<_> = self.backlog.condemned.iter().flat_map(|set| set.iter().take(most)).collect();
        offsets.sort_unstable();
        offsets.truncate(most);
        offsets
    }

    /// Up to `most` letters of one partition that are to return, from a place and an offset in it on.
    pub(crate) fn returning_from(&self, (first, offset): (Place, u64), most: usize) -> Option<(Place, Vec<u64>)> {
        self.letters.outlets.range(first..).find_map(|(place, outlet)| {
            let letters = offset_set::starting_at(&outlet.returning, if *place == first { offset } else { 0 });
            Some((*place, letters.take(most).collect::<Vec<_>>())).filter(|(_, offsets)| !offsets.is_empty())
        })
    }

    /// How many messages wait to move.
    pub(crate) fn moving(&self, direction: Direction) -> u64 {
        match direction {
            Direction::Out => total(&self.backlog.condemned),
            Direction::Back => self.letters.count(|outlet| &outlet.returning),
        }
    }

    /// Begins a move, unless a purge or a seek has taken some of its messages since they were chosen.
    pub(crate) fn handle_transfer_begun(&mut self, transfer: Transfer, epoch: Epoch, random: u64) -> bool {
        assert!(self.poll_transfer().is_none(), "a move in doubt is finished before the next takes its sequence");
        let is_wanted = match self.letters.outlets.get(&transfer.from) {
            _ if transfer.from == self.terms.place => transfer.offsets.iter().all(|it| self.backlog.is_condemned(it)),
            outlet => outlet.is_some_and(|outlet| transfer.offsets.is_subset(&outlet.returning)),
        };
        if is_wanted {
            self.letters.begin(transfer, if self.terms.has_format_2 { epoch } else { Epoch(0) }, random);
        }
        is_wanted
    }

    pub(crate) fn handle_transfer_ended(&mut self, moved: Moved, now: Timestamp) {
        let taken = match &moved {
            Moved::To(offsets) => Some((offsets.end - offsets.start) as u32),
            Moved::Refused => Some(0),
            Moved::Earlier | Moved::Gone | Moved::Not => None,
        };
        let Some(Transfer { from, to, offsets, .. }) = self.letters.end(taken) else { return };
        assert!(u64::from(taken.unwrap_or(0)) <= offsets.len(), "a move stores no more than it was begun with");
        let lost = if matches!(moved, Moved::Earlier) { 0 } else { offsets.len() - u64::from(taken.unwrap_or(0)) };
        match moved {
            // A seek that has passed them meanwhile has left it to the move to account for them.
            Moved::Refused | Moved::Not if from == self.terms.place => {
                self.tally.purged += (offsets - &self.backlog.unsettled).len();
            }
            Moved::Refused | Moved::Not => {}
            _ if from != self.terms.place => {
                self.letters.spend(from, &offsets);
                self.tally.removed += lost;
            }
            moved => {
                match moved {
                    Moved::To(stored) => _ = self.letters.outlets.entry(to).or_default().dead.insert_range(stored),
                    Moved::Earlier => self.letters.searched_after = u64::MAX,
                    _ => {}
                }
                // After a seek they are new messages again.
                let still_condemned =
                    self.backlog.condemned.iter().fold(OffsetSet::new(), |all, set| all | (set & &offsets));
                let new_again = (offsets & &self.backlog.unsettled).len() - still_condemned.len();
                self.tally.removed += lost.saturating_sub(new_again);
                self.backlog.settle(&still_condemned);
            }
        }
        self.advance(now);
    }

    /// Notes why letters cannot move at present, or that they can.
    pub(crate) fn handle_hindrance(&mut self, direction: Direction, why: Option<String>) {
        self.hindrances[direction as usize] = why;
    }

    pub(crate) fn hindrance(&self, direction: Direction) -> Option<&str> {
        self.hindrances[direction as usize].as_deref().filter(|_| self.moving(direction) > 0)
    }

    /// How often a condemned message was delivered, and why it is given up on.
    pub(crate) fn attempts_and_reason(&self, offset: u64) -> (u32, String) {
        let reason = Reason::ALL.into_iter().find(|reason| self.backlog.condemned[*reason as usize].contains(offset));
        let reason = reason.unwrap_or(Reason::OutOfAttempts).name();
        let note = self.backlog.tried.get(&offset).and_then(|tried| tried.note.as_ref());
        (self.backlog.attempts_of(offset), note.map_or_else(|| reason.to_owned(), |note| format!("{reason}: {note}")))
    }

    /// Forgets the letters that their topics no longer keep.
    pub(crate) fn handle_kept(&mut self, kept: impl Fn(Place) -> Option<Kept>) {
        self.tally.removed += self.letters.retain(kept);
    }

    pub(crate) fn handle_deleted_topics(&mut self, is_deleted: impl Fn(TopicId) -> bool) {
        self.letters.park(is_deleted);
    }

    /// Letters that the `latest` compaction of their partition may have removed, unless they have been looked for since.
    pub(crate) fn unchecked_letters(
        &self,
        latest: impl Fn(Place) -> Option<Compaction>,
    ) -> Option<(Place, Compaction, OffsetSet)> {
        self.letters.outlets.iter().find_map(|(place, outlet)| {
            let compaction = latest(*place).filter(|it| self.letters_checked.get(place) != Some(it))?;
            Some((*place, compaction, offset_set::before(&(&outlet.dead | &outlet.returning), compaction.end)))
        })
    }

    /// Takes those of the unchecked letters that are `gone`.
    pub(crate) fn handle_letters_checked(&mut self, place: Place, compaction: Compaction, gone: OffsetSet) {
        if let Some(outlet) = self.letters.outlets.get(&place) {
            let gone = (gone - self.letters.in_transfer(place)) & (&outlet.dead | &outlet.returning);
            self.tally.removed += gone.len();
            self.letters.spend(place, &gone);
        }
        self.letters_checked.insert(place, compaction);
    }

    /// Whether a loss may have left it with letters that it does not know of.
    pub(crate) fn must_search(&self) -> bool {
        self.letters.searched_after != self.terms.losses
    }

    /// The topics that it has moved letters to.
    pub(crate) fn letter_topics(&self) -> BTreeSet<TopicId> {
        self.letters.outlets.keys().map(|(topic, _)| *topic).filter(|topic| *topic != self.terms.place.0).collect()
    }

    /// Where such letters would begin in a partition of the dead-letter topic.
    pub(crate) fn known_letters_end(&self, place: Place) -> u64 {
        let sets = self.letters.outlets.get(&place).into_iter().flat_map(|it| [&it.dead, &it.returning, &it.spent]);
        sets.filter_map(OffsetSet::max).max().map_or(0, |last| last + 1)
    }

    /// Takes all the letters that a search has found.
    pub(crate) fn handle_searched(&mut self, found: Vec<(Place, OffsetSet)>) {
        for (place, letters) in found.into_iter().filter(|(_, letters)| !letters.is_empty()) {
            self.letters.outlets.entry(place).or_default().dead |= letters;
        }
        (self.letters.searched_after, self.letters.has_changed) = (self.terms.losses, true);
    }

    /// The letters that have returned or been purged, and are still in their topic.
    pub(crate) fn spent_letters(&self) -> impl Iterator<Item = (Place, &OffsetSet)> {
        self.letters.outlets.iter().map(|(place, outlet)| (*place, &outlet.spent)).filter(|(_, it)| !it.is_empty())
    }
}
