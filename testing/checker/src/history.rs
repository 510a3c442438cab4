//! What the clients of one topic were told, checked as it comes in.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_proto::{Error, ErrorCode, Offset, StoredMessage};
use tokio::time::Instant;

use crate::Tag;

/// A broken promise.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Violation {
    #[error("{tag} was confirmed or read at {place}, and is lost")]
    Lost { tag: Tag, place: Place },
    #[error("{place} held {before}, and then {after}")]
    Changed { place: Place, before: Tag, after: Tag },
    #[error("{tag} is at {first} and at {second}")]
    Repeated { tag: Tag, first: Place, second: Place },
    #[error("{earlier} was sent first, and is stored after {later}")]
    Reordered { earlier: Tag, later: Tag },
    #[error("{0} was refused as certainly not stored, and is stored")]
    StoredThoughRefused(Tag),
    #[error("{0} holds a body that nobody sent")]
    Invented(Place),
    #[error("a reader expected offset {expected} and got {got}")]
    Skipped { expected: Offset, got: Place },
}

/// Where a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    partition: u32,
    offset: Offset,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "offset {} of partition {}", self.offset, self.partition)
    }
}

/// How the messages of a run have fared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Handed to a client.
    pub sent: u64,
    /// Confirmed by a majority.
    pub confirmed: u64,
    /// Answered with an error, in the end.
    pub failed: u64,
    /// Known to be stored, because they were confirmed or read.
    pub stored: u64,
}

/// The record of one run. Cheap to clone.
#[derive(Clone, Default)]
pub struct History(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    /// By writer and number.
    fates: Vec<Vec<Fate>>,
    log: BTreeMap<Place, Tag>,
    tally: Tally,
    violation: Option<Violation>,
    first_error: Option<String>,
    last_confirmed_at: BTreeMap<u32, Instant>,
    longest_pause: Duration,
}

#[derive(Clone, Copy, Default)]
struct Fate {
    place: Option<Place>,
    confirmed: bool,
    refused: bool,
}

/// Where one reader has come to in each partition, having started at offset 0.
#[derive(Default)]
pub struct Cursor(BTreeMap<u32, Offset>);

impl Cursor {
    pub(crate) fn offsets(&self) -> impl Iterator<Item = (u32, Offset)> {
        self.0.iter().map(|(partition, offset)| (*partition, *offset))
    }
}

impl History {
    /// Adds a writer, and returns its number.
    pub fn add_writer(&self) -> u32 {
        let fates = &mut self.0.lock().fates;
        fates.push(Vec::new());
        fates.len() as u32 - 1
    }

    /// The tag of a message that `writer` is about to send.
    pub fn send(&self, writer: u32) -> Tag {
        let mut record = self.0.lock();
        record.tally.sent += 1;
        let fates = &mut record.fates[writer as usize];
        fates.push(Fate::default());
        Tag { writer, number: fates.len() as u32 - 1 }
    }

    /// The message was confirmed.
    pub fn confirmed(&self, tag: Tag, partition: u32, offset: Offset) {
        tracing::trace!(tag.writer, tag.number, partition, %offset, "confirmed");
        let mut record = self.0.lock();
        if record.fate(tag).is_some_and(|fate| !std::mem::replace(&mut fate.confirmed, true)) {
            record.tally.confirmed += 1;
        }
        let now = Instant::now();
        if let Some(before) = record.last_confirmed_at.insert(partition, now) {
            record.longest_pause = record.longest_pause.max(now - before);
        }
        record.place(tag, Place { partition, offset });
    }

    /// The message's writer was given an error, and does not try again.
    pub fn failed(&self, tag: Tag, error: &Error) {
        tracing::debug!(tag.writer, tag.number, code = error.code.name(), %error, "failed");
        let mut record = self.0.lock();
        record.tally.failed += 1;
        record.first_error.get_or_insert_with(|| format!("{tag}: {error}"));
        let Some(fate) = record.fate(tag).filter(|_| error.code != ErrorCode::OutcomeUnknown) else { return };
        fate.refused = true;
        if fate.place.is_some() {
            record.report(Violation::StoredThoughRefused(tag));
        }
    }

    /// A reader has been given a message.
    pub fn read(&self, cursor: &mut Cursor, stored: &StoredMessage) {
        let place = Place { partition: stored.partition, offset: stored.offset };
        let mut record = self.0.lock();
        let expected = cursor.0.insert(place.partition, place.offset + 1).unwrap_or_default();
        if place.offset != expected {
            record.report(Violation::Skipped { expected, got: place });
        }
        match stored.message.body.as_deref().and_then(Tag::of) {
            Some(tag) => record.place(tag, place),
            None => record.report(Violation::Invented(place)),
        }
    }

    /// The counts so far.
    pub fn tally(&self) -> Tally {
        self.0.lock().tally
    }

    /// The longest time between two confirmations of one partition since the last call.
    pub fn take_longest_pause(&self) -> Duration {
        std::mem::take(&mut self.0.lock().longest_pause)
    }

    /// The first message that failed, and its error.
    pub fn first_error(&self) -> Option<String> {
        self.0.lock().first_error.clone()
    }

    /// How many partitions have confirmed a message at or after `since`.
    pub fn partitions_confirmed_since(&self, since: Instant) -> usize {
        self.0.lock().last_confirmed_at.values().filter(|at| **at >= since).count()
    }

    /// The first broken promise so far.
    pub fn violation(&self) -> Option<Violation> {
        self.0.lock().violation.clone()
    }

    /// Judges the run, given a reader that has gone to the end of every partition after the last confirmation.
    pub fn verdict(&self, last_reader: &Cursor) -> Result<Tally, Violation> {
        let record = self.0.lock();
        record.violation.clone().map_or(Ok(()), Err)?;
        let mut last_confirmed = BTreeMap::new();
        for (&place, &tag) in &record.log {
            if last_reader.0.get(&place.partition).is_none_or(|end| place.offset >= *end) {
                return Err(Violation::Lost { tag, place });
            }
            // A message that was not confirmed may have been on its way for any length of time.
            if record.fates[tag.writer as usize][tag.number as usize].confirmed
                && let Some(later) = last_confirmed.insert((place.partition, tag.writer), tag)
                && later > tag
            {
                return Err(Violation::Reordered { earlier: tag, later });
            }
        }
        Ok(record.tally)
    }
}

impl Record {
    fn fate(&mut self, tag: Tag) -> Option<&mut Fate> {
        self.fates.get_mut(tag.writer as usize)?.get_mut(tag.number as usize)
    }

    fn place(&mut self, tag: Tag, place: Place) {
        let Some(fate) = self.fate(tag) else { return self.report(Violation::Invented(place)) };
        let (first, refused) = (*fate.place.get_or_insert(place), fate.refused);
        let before = *self.log.entry(place).or_insert(tag);
        self.tally.stored = self.log.len() as u64;
        if before != tag {
            self.report(Violation::Changed { place, before, after: tag });
        } else if first != place {
            self.report(Violation::Repeated { tag, first, second: place });
        } else if refused {
            self.report(Violation::StoredThoughRefused(tag));
        }
    }

    fn report(&mut self, violation: Violation) {
        self.violation.get_or_insert(violation);
    }
}

#[cfg(test)]
mod tests {
    use tidelog_proto::Message;

    use super::*;

    /// One writer sends messages 0 and 1. `confirmed` and `log` are pairs of a message and an offset.
    fn judge(confirmed: &[(u32, u64)], refused: &[u32], log: &[(u32, u64)]) -> Result<Tally, Violation> {
        let (history, mut cursor) = (History::default(), Cursor::default());
        let writer = history.add_writer();
        let tags = [history.send(writer), history.send(writer), Tag { writer, number: 2 }];
        confirmed.iter().for_each(|(number, offset)| history.confirmed(tags[*number as usize], 0, Offset(*offset)));
        refused.iter().for_each(|number| history.failed(tags[*number as usize], &Error::unavailable("")));
        for (number, offset) in log {
            let message = Message::new(tags[*number as usize].body(40));
            history.read(&mut cursor, &StoredMessage { partition: 0, offset: Offset(*offset), message });
        }
        history.verdict(&cursor)
    }

    #[test]
    fn an_unanswered_message_may_be_stored_or_not() {
        assert_eq!(judge(&[(1, 0)], &[], &[(1, 0)]), Ok(Tally { sent: 2, confirmed: 1, failed: 0, stored: 1 }));
        assert_eq!(judge(&[(1, 0)], &[], &[(1, 0), (0, 1)]).map(|tally| tally.stored), Ok(2));
    }

    #[test]
    fn each_broken_promise_is_found() {
        use Violation::*;
        assert!(matches!(judge(&[(0, 0), (1, 1)], &[], &[(0, 0)]), Err(Lost { .. })));
        assert!(matches!(judge(&[(0, 0)], &[], &[(1, 0)]), Err(Changed { .. })));
        assert!(matches!(judge(&[], &[], &[(0, 0), (0, 1)]), Err(Repeated { .. })));
        assert!(matches!(judge(&[(0, 1), (1, 0)], &[], &[(1, 0), (0, 1)]), Err(Reordered { .. })));
        assert!(matches!(judge(&[], &[0], &[(0, 0)]), Err(StoredThoughRefused(_))));
        assert!(matches!(judge(&[], &[], &[(2, 0)]), Err(Invented(_))));
        assert!(matches!(judge(&[], &[], &[(0, 0), (1, 2)]), Err(Skipped { .. })));
    }
}
