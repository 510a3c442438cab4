//! What is known of each message of a round, and the rules that it is held to.
//!
//! A call without an answer may have taken effect, or may do so later. So an operation excuses the absence of the
//! messages that it names from the moment it is sent, and forbids their delivery only once it has been confirmed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, ensure};
use tidelog_proto::wire::v1;
use tokio::time::Instant;

/// A partition's number and an offset in it.
pub(super) type Place = (u32, u64);

#[derive(Default)]
pub(super) struct Accounts {
    sent: u64,
    /// Where each confirmed message was first stored.
    pub(super) places: BTreeMap<u64, Place>,
    /// An ack has been sent, and has not been called stale.
    acked: BTreeSet<u64>,
    /// The message whose ack has not been answered yet.
    pub(super) being_acked: Option<u64>,
    /// When an ack was known to have counted.
    acked_at: BTreeMap<u64, Instant>,
    /// When an operator's call was known to have settled what is there.
    pub(super) settled_at: BTreeMap<Place, Instant>,
    /// The places that operators have asked to be rid of.
    pub(super) given_up: Vec<Range<Place>>,
    /// So many had been sent when a purge of the backlog was last previewed.
    pub(super) purged_before: u64,
    /// A message that is among so many first ones and has been a dead letter may have been given up too: as a letter, or
    /// at the place that a redrive gave it.
    pub(super) letters_given_up: u64,
    /// A seek brings settled messages back, and counts them a second time.
    pub(super) has_sought: bool,
    /// The start that DeleteRecords has confirmed, by partition.
    pub(super) starts: BTreeMap<u32, u64>,
    /// The secrets whose revocation has been confirmed.
    pub(super) revoked: Vec<String>,
    last_counts: Option<v1::Counts>,
}

impl Accounts {
    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    /// Takes the numbers of the next messages.
    pub(super) fn note_sent(&mut self, count: u64) -> Range<u64> {
        self.sent += count;
        self.sent - count..self.sent
    }

    pub(super) fn note_stored(&mut self, number: u64, place: Place) {
        self.places.insert(number, place);
    }

    /// `has_counted` is absent if the ack got no answer.
    pub(super) fn note_ack(&mut self, number: u64, has_counted: Option<bool>) {
        self.being_acked = None;
        self.acked.extend((has_counted != Some(false)).then_some(number));
        self.acked_at.extend((has_counted == Some(true)).then(|| (number, Instant::now())));
    }

    /// Whether the counts are the same as last time.
    pub(super) fn is_steady(&mut self, counts: v1::Counts) -> bool {
        self.last_counts.replace(counts) == Some(counts)
    }

    /// Returns the number of a message that a receive has brought, which was `asked_at` that time.
    pub(super) fn check_delivery(&self, message: &v1::StoredMessage, asked_at: Instant) -> Result<u64> {
        let (number, place) = (number_of(message.body.as_deref())?, (message.partition, message.offset));
        ensure!(number < self.sent && message.id == Some(number.to_string()), "{message:?} was not published so");
        let is_over = |known_at: Option<&Instant>| !self.has_sought && known_at.is_some_and(|at| *at < asked_at);
        ensure!(!is_over(self.acked_at.get(&number)), "message {number} came again after its ack was confirmed");
        ensure!(!is_over(self.settled_at.get(&place)), "message {number} came from {place:?}, which had been settled");
        Ok(number)
    }

    /// Once the queue is empty, each message has been acked or given up, and is in exactly one total.
    pub(super) fn balance(&self, letters: &[u64], counts: v1::Counts) -> Result<()> {
        let unacked = Vec::from_iter(self.places.iter().filter(|(number, _)| !self.acked.contains(number)));
        for (number, place) in &unacked {
            let as_letter = **number < self.letters_given_up && letters.contains(number);
            let is_given_up =
                as_letter || **number < self.purged_before || self.given_up.iter().any(|places| places.contains(place));
            ensure!(is_given_up, "message {number} at {place:?} has vanished: {counts:?}");
        }
        let given_up = counts.dropped + counts.purged + counts.removed;
        ensure!(given_up >= unacked.len() as u64, "{unacked:?} were never acked, and are not all in {counts:?}");
        ensure!(counts.acked >= self.acked_at.len() as u64, "{} acks have counted: {counts:?}", self.acked_at.len());
        let is_exact = counts.acked + given_up == self.sent && counts.acked <= self.acked.len() as u64;
        ensure!(is_exact || self.has_sought, "{} were published and {} acked: {counts:?}", self.sent, self.acked.len());
        Ok(())
    }
}

pub(super) fn number_of(body: Option<&[u8]>) -> Result<u64> {
    Ok(str::from_utf8(body.unwrap_or_default())?.parse()?)
}
