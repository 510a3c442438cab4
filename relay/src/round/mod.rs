//! What becomes of each row of one read. No I/O and no clock.
//!
//! A producer lets later batches go on when one fails, which would let a row overtake an earlier one of its key. So
//! rows go out in *waves*: each is at most one batch for any partition, and none starts until the one before it has
//! all its outcomes. The rows of a key in a wave then succeed or fail together, and a busy key still moves many rows
//! with each round trip.
//!
//! | outcome of a row | what follows |
//! |---|---|
//! | confirmed | it is cleared |
//! | refused in company | it is sent again alone, since the fault may be another row's |
//! | refused alone | it is set aside, and so are the later rows of its key |
//! | a subscription has no room for its batch | its topic gets half as many rows in a wave, down to none for this round |
//! | unknown, or "try again" | the round ends, and the next reads the row again |
//!
//! Invariant: a row is sent or set aside only when each earlier row of its key is confirmed, or goes with it.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use bytes::Bytes;
use tidelog_proto::{Error, ErrorCode, Result};

use crate::message::Letter;

/// A wave stays under this size, or holds a single message. That is well within one of a producer's batches.
const WAVE_BYTES: usize = 768 << 10;

/// More than a batch needs for a message's id, reserved headers and framing, and for the framing of a header.
const MESSAGE_OVERHEAD_BYTES: usize = 256;
const HEADER_OVERHEAD_BYTES: usize = 8;

/// Stands for a key of any length: its SHA-256. Rows without a key have no order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(pub(crate) Bytes);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// It stays where it is.
    Open,
    Confirmed,
    /// It is set aside, for this reason.
    Refused(String),
    /// It is set aside behind an earlier row of its key.
    Behind,
}

struct Entry {
    key: Option<Key>,
    /// Every open entry has one.
    letter: Option<Letter>,
    fate: Fate,
    goes_alone: bool,
}

#[derive(Default)]
pub(crate) struct Round {
    entries: Vec<Entry>,
    /// The entries whose outcomes are awaited.
    wave: Vec<usize>,
    /// The most rows that a wave may have for each topic that has been found full.
    allowances: HashMap<String, usize>,
    has_ended: bool,
    setback: Option<Error>,
}

impl Round {
    /// Adds the next row.
    pub(crate) fn push(&mut self, key: Option<Key>, is_behind: bool, letter: Result<Letter>) {
        let (letter, fate) = match letter {
            _ if is_behind => (None, Fate::Behind),
            Ok(letter) => (Some(letter), Fate::Open),
            Err(error) => (None, Fate::Refused(error.message)),
        };
        self.entries.push(Entry { key, letter, fate, goes_alone: false });
    }

    /// The topics that rows may be sent to.
    pub(crate) fn topics(&self) -> BTreeSet<String> {
        self.entries.iter().filter_map(|entry| Some(entry.letter.as_ref()?.topic.clone())).collect()
    }

    /// Refuses all rows for a topic. It comes before the first wave.
    pub(crate) fn handle_unfit_topic(&mut self, topic: &str, error: &Error) {
        for entry in &mut self.entries {
            if entry.letter.take_if(|letter| letter.topic == topic).is_some() {
                entry.fate = Fate::Refused(error.message.clone());
            }
        }
    }

    /// What to send next, in order.
    pub(crate) fn poll_wave(&mut self) -> Option<Vec<Letter>> {
        assert!(self.wave.is_empty(), "a wave has its outcomes before the next one starts");
        if self.has_ended {
            return None;
        }
        let (mut letters, mut room_bytes, mut held) = (Vec::new(), WAVE_BYTES, HashSet::new());
        let mut allowances = self.allowances.clone();
        for (index, Entry { key, letter, fate, goes_alone }) in self.entries.iter().enumerate() {
            match (fate, letter) {
                (Fate::Confirmed, _) => {}
                (Fate::Open, Some(letter))
                    if key.as_ref().is_none_or(|key| !held.contains(key))
                        && allowances.get(&letter.topic) != Some(&0) =>
                {
                    let size_bytes = if *goes_alone { WAVE_BYTES } else { size_bytes(letter) };
                    if size_bytes > room_bytes && !letters.is_empty() {
                        break;
                    }
                    room_bytes = room_bytes.saturating_sub(size_bytes);
                    if let Some(rows) = allowances.get_mut(&letter.topic) {
                        *rows -= 1;
                    }
                    letters.push(letter.clone());
                    self.wave.push(index);
                }
                _ => held.extend(key),
            }
        }
        Some(letters).filter(|letters| !letters.is_empty())
    }

    /// Takes an outcome for each letter of the wave.
    pub(crate) fn handle_outcomes(&mut self, outcomes: Vec<Result<()>>) {
        assert_eq!(outcomes.len(), self.wave.len());
        let (was_alone, mut without_room) = (outcomes.len() == 1, BTreeMap::new());
        for (index, outcome) in self.wave.drain(..).zip(outcomes) {
            let entry = &mut self.entries[index];
            let topic = &entry.letter.as_ref().expect("an entry of a wave is open").topic;
            match outcome {
                Ok(()) => entry.fate = Fate::Confirmed,
                Err(error) if error.code == ErrorCode::SubscriptionFull => {
                    without_room.entry(topic.clone()).or_insert((0, error)).0 += 1;
                }
                Err(error) if !is_refusal(&error) => {
                    self.has_ended = true;
                    self.setback = Some(error.within(format_args!("topic {topic:?}")));
                }
                Err(error) if was_alone => entry.fate = Fate::Refused(error.message),
                Err(_) => entry.goes_alone = true,
            }
        }
        for (topic, (rows, error)) in without_room {
            if rows == 1 {
                self.setback.get_or_insert(error.within(format_args!("topic {topic:?}")));
            }
            self.allowances.insert(topic, rows / 2);
        }
    }

    /// The failure that has left rows to the next round, if one has.
    pub(crate) fn setback(&self) -> Option<&Error> {
        self.setback.as_ref()
    }

    /// The fate of each row, in order. It may be asked for between any two waves.
    pub(crate) fn finish(self) -> Vec<Fate> {
        // A key's first row that is not confirmed decides for those after it.
        let mut followers = HashMap::new();
        let fate = |Entry { key, fate, .. }| {
            let Some(key) = key.filter(|_| fate != Fate::Confirmed) else { return fate };
            followers.get(&key).cloned().unwrap_or_else(|| {
                followers.insert(key, if fate == Fate::Open { Fate::Open } else { Fate::Behind });
                fate
            })
        };
        self.entries.into_iter().map(fate).collect()
    }
}

/// Whether the fault is in what was sent. Any other may pass, and must not cost a row its place.
fn is_refusal(error: &Error) -> bool {
    matches!(error.code, ErrorCode::InvalidArgument | ErrorCode::TooLarge)
}

fn size_bytes(Letter { message, .. }: &Letter) -> usize {
    message.size_bytes() + MESSAGE_OVERHEAD_BYTES + message.headers.len() * HEADER_OVERHEAD_BYTES
}
