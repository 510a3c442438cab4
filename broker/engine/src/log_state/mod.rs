//! What a partition remembers in order to store each message once: producers' sequences and recent message ids.
//! Beside those, it has the marks that its queues go by, the private entries that counts leave out, and its transactions.
//!
//! The log state is a function of the message log. The owner [records](LogState::record) each entry as it writes it, and
//! a new owner records the same entries again on top of the last checkpoint, so the two cannot disagree. It runs ahead
//! of confirmation, and is never rolled back: an owner that cannot confirm an entry drops its log state and the partition.

mod budget;
mod checkpoint;
mod clocks;
mod ids;
mod marks;
mod private;
mod producers;
#[cfg(test)]
mod tests;
mod transactions;

use std::collections::HashMap;
use std::ops::Range;

use tidelog_proto::batch::{Batch, ProducerStamp, Summary};
use tidelog_proto::entry::Contents;
use tidelog_proto::transaction::{Role, TransactionFields};
use tidelog_proto::wire::batch::v1::Placement;
use tidelog_proto::wire::owner::v1::ActiveProducer;
use tidelog_proto::{Error, ErrorCode, GroupId, Offset, Published, Result, Sequence, Timestamp, TopicSettings};

use self::budget::Shortage;
pub(crate) use self::budget::{Budget, Share};
pub(crate) use self::checkpoint::{Checkpoint, LogPosition, Snapshot};
pub(crate) use self::clocks::{Now, SteadyClock};
pub(crate) use self::ids::{IdHash, Page};
use self::ids::{PAGE_IDS, RecentIds};
pub(crate) use self::marks::Marks;
use self::private::PrivateEntries;
pub(crate) use self::private::PrivateView;
use self::producers::{Producers, Sent};
pub(crate) use self::transactions::{Census, Open, Step, Transactions};
use crate::returned;

/// A partition always has room for this many ids, so that a flood into another does not stop it.
const FEW_IDS: usize = 1_000;

/// With so many ids that no page has, new ones wait for a checkpoint. More would not fit into one.
const MOST_UNPAGED_IDS: usize = 6 * PAGE_IDS;

/// Ids of a batch that other partitions have stored, each with the number of that partition and its offset there.
pub(crate) type Elsewhere = HashMap<IdHash, (u32, Offset)>;

/// What the log state needs to know of a valid batch.
#[derive(Clone, Debug, Default)]
pub(crate) struct Offer {
    pub(crate) producer: Option<ProducerStamp>,
    pub(crate) count: u32,
    pub(crate) max_timestamp: Timestamp,
    min_timestamp: Timestamp,
    /// The size of its largest message, or of the whole batch if compression has made that smaller.
    largest_bytes: usize,
    /// Its producer has no earlier batch under way, so it cannot overtake one.
    pub(crate) is_oldest_unanswered: bool,
    /// By index in the batch, in order.
    ids: Vec<(u32, IdHash)>,
    is_urgent: bool,
    is_timed: bool,
    /// Only the subscription or group that its messages name may read them.
    pub(crate) is_private: bool,
    /// If it is private, the group that it is meant for.
    pub(crate) group: Option<GroupId>,
    pub(crate) transaction: Option<Step>,
    /// Present if it is a copy for a mirror.
    pub(crate) placement: Option<Placement>,
}

impl Offer {
    pub(crate) fn new(batch: &Batch, summary: &Summary, is_private: bool) -> Self {
        let hash = |id| if is_private { IdHash::of(id).private() } else { IdHash::of(id) };
        let ids = summary.ids.iter().map(|(index, id)| (*index, hash(id.as_str()))).collect();
        let group = summary.ids.first().filter(|_| is_private).and_then(|(_, id)| returned::group_of(id));
        let Summary { max_timestamp, min_timestamp, is_urgent, is_timed, .. } = *summary;
        let (producer, count) = (batch.producer(), batch.message_count());
        let (largest_bytes, is_oldest_unanswered) = (summary.largest_bytes.min(batch.size_bytes()), false);
        Self {
            producer,
            count,
            max_timestamp,
            min_timestamp,
            largest_bytes,
            is_oldest_unanswered,
            ids,
            is_urgent,
            is_timed,
            is_private,
            group,
            transaction: None,
            placement: None,
        }
    }

    /// The offer that a marker makes.
    pub(crate) fn of_marker(step: Step) -> Self {
        Self { count: 1, transaction: Some(step), ..Self::default() }
    }

    /// The offer of a copy that has no messages.
    pub(crate) fn of_gap(placement: Placement) -> Self {
        Self { placement: Some(placement), ..Self::default() }
    }

    pub(crate) fn is_marker(&self) -> bool {
        self.transaction.is_some_and(|step| step.ends.is_some())
    }

    /// The offer that its batch makes once all its messages are dated `time`.
    pub(crate) fn dated(&self, time: Timestamp) -> Self {
        Self { min_timestamp: time, max_timestamp: time, ..self.clone() }
    }

    /// Fails unless a topic with these settings takes all of its messages.
    pub(crate) fn check(&self, settings: &TopicSettings, now: Timestamp) -> Result<()> {
        let checked = settings.check_size(self.largest_bytes);
        let checked = checked.and_then(|()| settings.check_timestamp(self.min_timestamp, now));
        let checked = checked.and_then(|()| settings.check_timestamp(self.max_timestamp, now));
        checked.map_err(|error| error.within("a message of the batch"))
    }

    /// The offer that a batch makes which has been validated before.
    pub(crate) fn of_stored(batch: &Batch, is_private: bool) -> Result<Self> {
        Ok(Self::new(batch, &batch.summarize()?, is_private))
    }

    pub(crate) fn has_ids(&self) -> bool {
        !self.ids.is_empty()
    }

    pub(crate) fn has_id_on_every_message(&self) -> bool {
        self.ids.len() == self.count as usize
    }
}

/// What to do with a batch.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Write nothing, and answer this once all that has been written is confirmed.
    Known(Published),
    /// Write an entry with the messages that are not duplicates, even if that is none.
    Fresh(Published),
}

#[derive(Debug, Default)]
pub(crate) struct LogState {
    producers: Producers,
    ids: RecentIds,
    pub(crate) marks: Marks,
    pub(crate) private: PrivateEntries,
    pub(crate) transactions: Transactions,
    next_offset: Offset,
    latest_timestamp: Timestamp,
}

impl LogState {
    /// Goes on from the end of a log that has been recorded, or whose records have expired.
    pub(crate) fn continue_at(&mut self, next_offset: Offset, latest_timestamp: Timestamp) {
        (self.next_offset, self.latest_timestamp) = (next_offset, latest_timestamp);
    }

    /// Where a message is whose id holds. That of an aborted message does not.
    pub(crate) fn offset_of(&self, id: IdHash) -> Option<Offset> {
        self.ids.offset_of(id).filter(|at| !self.transactions.aborted.offsets.contains(at.0))
    }

    /// Fails if a message at one of these offsets may yet be aborted, other than together with the batch of `step`.
    pub(crate) fn check_decided(&self, mut originals: impl Iterator<Item = Offset>, step: Option<Step>) -> Result<()> {
        let is_foreign =
            |open: &&Open| step.is_none_or(|step| (step.producer, step.epoch) != (open.id.producer, open.epoch));
        match originals.find_map(|at| self.transactions.open_at(at).filter(is_foreign)) {
            Some(open) => Err(Error::unavailable(format!(
                "a message with the same id is part of the open transaction {}; try again",
                open.id
            ))),
            None => Ok(()),
        }
    }

    /// The offset before which no id holds.
    pub(crate) fn ids_from(&self) -> Offset {
        self.ids.floor().unwrap_or(self.next_offset)
    }

    /// The producers that it has heard from last.
    pub(crate) fn active_producers(&self, most: usize, now: Now) -> Vec<ActiveProducer> {
        let known = self.producers.known.iter().filter(|(id, _)| !id.is_mover());
        let mut active = Vec::from_iter(known.map(|(id, producer)| ActiveProducer {
            id: id.0,
            epoch: producer.epoch.into(),
            last_sequence: producer.batches.back().map_or(u32::MAX, |last| last.sequence.after(last.count - 1).0),
            seen_at: now.stored_from_steady(producer.seen_at).0,
            open_from: self.transactions.open_of(*id).map(|open| open.first.0),
        }));
        active.sort_by_key(|producer| std::cmp::Reverse(producer.seen_at));
        active.truncate(most);
        active
    }

    /// Decides what a batch is. It changes nothing.
    pub(crate) fn screen(&self, offer: &Offer, elsewhere: Option<&Elsewhere>) -> Result<Verdict> {
        if let Some(Placement { first, .. }) = offer.placement {
            let published = Published { first_offset: Offset(first), ..Published::default() };
            return match self.next_offset.0 {
                end if first + u64::from(offer.count) <= end => Ok(Verdict::Known(published)),
                end if first == end => Ok(Verdict::Fresh(published)),
                end => Err(Error::new(
                    ErrorCode::OutOfOrderSequence,
                    format!("the mirror ends at offset {end}, not {first}"),
                )),
            };
        }
        if let Some(step) = offer.transaction
            && self.is_repeated_marker(step)?
        {
            return Ok(Verdict::Known(Published::default()));
        }
        if let Some(stamp) = offer.producer
            && let Some(sent) = self.producers.find(stamp, offer.count, offer.is_oldest_unanswered)?
        {
            return self.placed_before(offer, elsewhere, sent).map(Verdict::Known);
        }
        let published = self.place(offer, elsewhere, self.next_offset);
        let originals = published.duplicates.iter().filter(|(index, _)| !published.elsewhere.contains_key(index));
        self.check_decided(originals.map(|(_, original)| *original), offer.transaction)?;
        let all_known = published.duplicates.len() == offer.count as usize;
        // A producer's sequence must advance in the log, or the next owner would find a gap in it.
        Ok(if all_known && offer.producer.is_none() { Verdict::Known(published) } else { Verdict::Fresh(published) })
    }

    /// The header of an entry for the offsets that a copy leaves out, if it is next and leaves out any.
    pub(crate) fn gap_before(&self, offer: &Offer, now: Timestamp) -> Option<Contents> {
        let Placement { first, .. } =
            offer.placement.filter(|it| (it.after..it.first).contains(&self.next_offset.0))?;
        let (nothing, transactions) = (Offer::default(), self.transactions.fields(Role::Gap, 0));
        Some(Contents { next_offset: Offset(first), transactions, ..self.contents(&nothing, &nothing, now) })
    }

    /// Whether a step is a marker that has been stored before. It fails for a batch of an epoch that a marker has ended.
    fn is_repeated_marker(&self, Step { producer, epoch, ends }: Step) -> Result<bool> {
        let (known, open) = (self.producers.known.get(&producer), self.transactions.open_of(producer));
        match ends {
            Some((number, _)) => {
                Ok(known.is_some_and(|it| it.ended >= number) && open.is_none_or(|it| it.id.number != number))
            }
            None if known.is_some_and(|it| epoch < it.epoch) => Err(not_open()),
            None => Ok(false),
        }
    }

    /// What the header of a fresh batch says of transactions. A transaction's first batch needs the number that its
    /// coordinator has `joined` the partition under, and a marker since then cancels that.
    pub(crate) fn transaction_fields(&self, offer: &Offer, joined: Option<u64>) -> Result<Option<TransactionFields>> {
        let Some(Step { producer, epoch, ends }) = offer.transaction else {
            return match offer.producer.and_then(|stamp| self.transactions.open_of(stamp.id)) {
                Some(open) => Err(Error::invalid(format!(
                    "the batch's producer has the open transaction {}, and the batch is not part of it",
                    open.id
                ))),
                None => Ok(self.transactions.fields(Role::Outside, 0)),
            };
        };
        let ended = self.producers.known.get(&producer).map_or(0, |known| known.ended);
        let (role, number) = match (ends, self.transactions.open_of(producer), joined) {
            (Some((number, is_commit)), ..) => (if is_commit { Role::Commit } else { Role::Abort }, number),
            (_, Some(open), _) if open.epoch == epoch && joined.is_none_or(|it| it == open.id.number) => {
                (Role::Part, open.id.number)
            }
            (_, _, Some(number)) if number <= ended => return Err(not_open()),
            (_, _, None) => return Err(not_open()),
            (_, Some(open), Some(_)) => {
                return Err(Error::unavailable(format!(
                    "the earlier transaction {} has not ended here yet; try again",
                    open.id
                )));
            }
            (_, None, Some(number)) => self.transactions.check_room().map(|()| (Role::Part, number))?,
        };
        Ok(self.transactions.fields(role, number))
    }

    /// The answer that a batch got when it was first sent.
    fn placed_before(&self, offer: &Offer, elsewhere: Option<&Elsewhere>, sent: Sent) -> Result<Published> {
        let duplicates = u64::from(offer.count) - (sent.next_offset - sent.first_offset).min(offer.count.into());
        let published = match duplicates {
            0 => Published { first_offset: sent.first_offset, ..Published::default() },
            _ => self.place(offer, elsewhere, sent.first_offset),
        };
        if published.duplicates.len() as u64 != duplicates {
            return Err(Error::outcome_unknown("the batch was stored long ago, and its offsets are forgotten"));
        }
        Ok(Published { resent: true, ..published })
    }

    /// Lays a batch out from `first_offset`. Its duplicates are the ids that were stored before there, or `elsewhere`.
    fn place(&self, offer: &Offer, elsewhere: Option<&Elsewhere>, first_offset: Offset) -> Published {
        let (mut published, mut in_batch) = (Published { first_offset, ..Published::default() }, HashMap::new());
        for &(index, id) in &offer.ids {
            let here = self.offset_of(id).filter(|at| *at < first_offset).or_else(|| in_batch.get(&id).copied());
            match (here, elsewhere.and_then(|elsewhere| elsewhere.get(&id))) {
                (Some(original), _) => published.duplicates.push((index, original)),
                (None, Some(&(partition, original))) => {
                    published.duplicates.push((index, original));
                    published.elsewhere.insert(index, partition);
                }
                (None, None) => {
                    in_batch.insert(id, first_offset + u64::from(index - published.duplicates.len() as u32));
                }
            }
        }
        published
    }

    /// Fails unless the log state can remember a fresh batch, which has these `duplicates`, for as long as it must.
    pub(crate) fn check_room(&self, offer: &Offer, duplicates: usize, shortage: Shortage) -> Result<()> {
        let new_ids = offer.ids.len() - duplicates;
        let why = if new_ids > 0 && shortage.no_room_for_ids && self.ids.len() + new_ids > FEW_IDS {
            "the broker remembers as many message ids as it can, each for five minutes"
        } else if new_ids > 0 && self.ids.unpaged().len() >= MOST_UNPAGED_IDS {
            "message ids arrive faster than the partition can store its record of them"
        } else if !offer.is_marker()
            && stamp_of(offer).is_some_and(|(stamp, _)| !self.producers.has_room_for(stamp.id, shortage))
        {
            "the partition has had too many new producers in the last five minutes"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorCode::Overloaded, format!("{why}; nothing was stored, so slow down and try again")))
    }

    /// The header of the entry that stores `kept`, which is `offered` without its duplicates, but for its
    /// [`transaction_fields`](Self::transaction_fields).
    pub(crate) fn contents(&self, offered: &Offer, kept: &Offer, now: Timestamp) -> Contents {
        Contents {
            first_offset: self.next_offset,
            next_offset: self.next_offset + u64::from(kept.count),
            latest_timestamp: self.latest_timestamp.max(kept.max_timestamp),
            appended_at: now,
            producer: stamp_of(offered),
            has_ids: !kept.ids.is_empty(),
            is_urgent: kept.is_urgent,
            is_timed: kept.is_timed,
            is_private: offered.is_private,
            grace_from: None,
            transactions: None,
        }
    }

    /// Notes the log's next entry, which was accepted `at` that steady time. `stored` describes its batch, and matters
    /// only if that has ids.
    pub(crate) fn record(&mut self, contents: &Contents, stored: &Offer, at: Timestamp) {
        self.producers.record(contents, at);
        self.marks.record(contents);
        self.transactions.record(contents);
        if contents.is_private {
            self.private.record(contents.first_offset..contents.next_offset, stored.group);
        }
        self.record_ids(contents, stored, at);
        self.continue_at(contents.next_offset, contents.latest_timestamp);
    }

    /// Notes only the ids of an entry.
    pub(crate) fn record_ids(&mut self, contents: &Contents, stored: &Offer, at: Timestamp) {
        for (index, id) in &stored.ids {
            self.ids.record(*id, contents.first_offset + u64::from(*index), at);
        }
    }

    /// Forgets the ids and producers of messages that have been lost, so that none is answered as stored.
    pub(crate) fn lose(&mut self, hole: &Range<Offset>) {
        let is_lost = |sent: &Sent| sent.next_offset > hole.start && sent.first_offset < hole.end;
        self.producers.known.retain(|_, producer| !producer.batches.iter().any(is_lost));
        self.ids.lose(hole);
        self.private.remove(hole);
        self.transactions.lose(hole);
    }

    /// Forgets what need not be remembered any longer, at the steady time `now`.
    pub(crate) fn forget(&mut self, now: Timestamp, shortage: Shortage) {
        self.producers.forget_quietest(now, shortage);
        self.ids.forget_expired(now);
    }

    /// Whether time alone may let it [forget](Self::forget) something.
    pub(crate) fn may_shrink(&self) -> bool {
        self.ids.len() > 0 || self.producers.known.len() > producers::FEW
    }

    /// How many ids and producers it remembers.
    pub(crate) fn size(&self) -> (usize, usize) {
        (self.ids.len(), self.producers.known.len())
    }

    /// Whether its next checkpoint would become a page.
    pub(crate) fn fills_a_page(&self) -> bool {
        self.ids.unpaged().len() >= PAGE_IDS
    }

    pub(crate) fn has_pages(&self) -> bool {
        !self.ids.pages().is_empty()
    }

    /// A checkpoint that had enough ids has been confirmed.
    pub(crate) fn handle_page(&mut self, page: Page) {
        self.ids.handle_page(page);
    }
}

/// The producer for an entry's header, with the number of messages that its sequence advances by.
fn stamp_of(offer: &Offer) -> Option<(ProducerStamp, u32)> {
    let without_sequence = |Step { producer: id, epoch, .. }| (ProducerStamp { id, epoch, sequence: Sequence(0) }, 0);
    offer.producer.map(|stamp| (stamp, offer.count)).or(offer.transaction.map(without_sequence))
}

/// For a transaction's batch. Unless its coordinator has been asked, the transaction may also be new here.
fn not_open() -> Error {
    Error::new(ErrorCode::TransactionEnded, "the messages are for a transaction that is over, and were not stored")
}
