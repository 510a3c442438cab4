//! The queue's side of moving dead letters away and back.

use std::ops::Range;

use tidelog_proto::Timestamp;
use tidelog_proto::batch::ProducerStamp;

use super::backlog::{BLOCKED, Reason, Stage};
use super::{Place, Queue, Transfer};
use crate::offset_set::OffsetSet;

/// How a move has ended.
#[derive(Clone, Debug)]
pub(crate) enum Moved {
    /// The target has the messages, at these offsets.
    To(Range<u64>),
    /// The messages have gone meanwhile, or some have after the target took them all.
    Beyond,
    /// The target has gone or has forgotten the queue, and has not taken them. They are to be moved anew.
    Not,
}

impl Queue {
    /// The move that has begun, with the stamp that its batch must carry.
    pub(crate) fn poll_transfer(&self) -> Option<(Transfer, ProducerStamp)> {
        self.letters.pending()
    }

    /// Where the next messages to move are, and up to `most` of them.
    pub(crate) fn poll_movable(&self, most: usize) -> Option<(Place, Vec<u64>)> {
        let returning = self.letters.outlets.iter().map(|(place, outlet)| (*place, &outlet.returning));
        let condemned = self.backlog.condemned.iter().map(|set| (self.terms.place, set));
        condemned
            .chain(returning)
            .find(|(_, set)| !set.is_empty())
            .map(|(place, set)| (place, set.iter().take(most).collect()))
    }

    pub(crate) fn handle_transfer_begun(&mut self, transfer: Transfer, random: u64) {
        self.letters.begin(transfer, random);
    }

    pub(crate) fn handle_transfer_ended(&mut self, moved: Moved, now: Timestamp) {
        let count = if let Moved::To(offsets) = &moved { Some((offsets.end - offsets.start) as u32) } else { None };
        let Some(Transfer { from, to, offsets }) = self.letters.end(count) else { return };
        match moved {
            Moved::Not => {}
            _ if from != self.terms.place => self.letters.outlets.entry(from).or_default().returning -= offsets,
            moved => {
                if let Moved::To(stored) = moved {
                    self.letters.outlets.entry(to).or_default().dead.insert_range(stored);
                }
                // After a seek they are new messages again.
                let still_condemned =
                    self.backlog.condemned.iter().fold(OffsetSet::new(), |all, set| all | (set & &offsets));
                self.backlog.settle(&still_condemned);
            }
        }
        self.advance(now);
    }

    /// How often a condemned message was delivered, and why it is given up on.
    pub(crate) fn obituary(&self, offset: u64) -> (u32, String) {
        let reason = Reason::ALL.into_iter().find(|reason| self.backlog.condemned[*reason as usize].contains(offset));
        let (reason, tried) = (reason.unwrap_or(Reason::OutOfAttempts).name(), self.backlog.tried.get(&offset));
        let note = tried.and_then(|tried| tried.note.as_ref());
        (
            tried.map_or(0, |tried| tried.attempts),
            note.map_or_else(|| reason.to_owned(), |note| format!("{reason}: {note}")),
        )
    }

    /// Has the dead letters return, and gives blocked messages their attempts back. Tells how many there are of both.
    pub(crate) fn handle_redrive(&mut self, now: Timestamp) -> u64 {
        let blocked = self.backlog.stages[BLOCKED].clone();
        for offset in &blocked {
            self.backlog
                .edit(offset, |tried| (tried.stage, tried.attempts, tried.is_suspect) = (Stage::Ready, 0, false));
        }
        self.advance(now);
        blocked.len() + self.letters.take_dead(true)
    }

    pub(crate) fn handle_dead_letters_purged(&mut self) -> u64 {
        self.letters.take_dead(false)
    }

    pub(crate) fn is_returning(&self) -> bool {
        self.letters.count(|outlet| &outlet.returning) > 0
    }

    pub(crate) fn oldest_dead_letter(&self) -> Option<u64> {
        self.letters.oldest()
    }
}
