//! A log state as a [checkpoint](tidelog_proto::checkpoint): the payload of one entry in the partition's state log.

use bytes::Bytes;
use tidelog_proto::checkpoint::RecentId;
use tidelog_proto::limits::ID_WINDOW;
use tidelog_proto::wire::state::v1 as wire;
use tidelog_proto::{EntryId, Offset, ProducerId, Result, Sequence, Timestamp};

use super::ids::{IdHash, PAGE_IDS, Page};
use super::private::PrivateEntries;
use super::producers::{Producer, Sent};
use super::{LogState, Now, Transactions};
use crate::offset_set;

/// A place between two entries of a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogPosition {
    /// The segment's number.
    pub(crate) segment: u64,
    /// The first entry after the place.
    pub(crate) entry: EntryId,
}

impl LogPosition {
    pub(crate) fn start_of(segment: u64) -> Self {
        Self { segment, entry: EntryId(0) }
    }
}

/// A log state as it was after some entry. Where that entry ends up is known only once it is confirmed.
pub(crate) struct Snapshot {
    checkpoint: wire::Checkpoint,
    /// If it has enough ids to become a page, the offset and the time of the last.
    pub(crate) page_through: Option<(Offset, Timestamp)>,
    /// The first offset of its oldest open transaction.
    pub(crate) unstable_from: Option<Offset>,
}

impl Snapshot {
    /// The number of the oldest segment of the state log in which it names a page.
    pub(crate) fn pages_from(&self) -> Option<u64> {
        self.checkpoint.id_pages.first().map(|page| page.segment)
    }

    /// The checkpoint that covers the message log up to `position`.
    pub(crate) fn encode(self, position: LogPosition) -> Bytes {
        wire::Checkpoint { segment: position.segment, entry: position.entry.0, ..self.checkpoint }.to_stored()
    }
}

/// A checkpoint that has been read back.
pub(crate) struct Checkpoint(wire::Checkpoint);

impl Checkpoint {
    pub(crate) fn decode(stored: &Bytes) -> Result<Self> {
        wire::Checkpoint::from_stored(stored).map(Self)
    }

    /// The place in the message log from which its log state needs the entries recorded again.
    pub(crate) fn position(&self) -> LogPosition {
        LogPosition { segment: self.0.segment, entry: EntryId(self.0.entry) }
    }

    /// In the copy that goes with an object: the offset from which on its ids have to be read from the messages.
    pub(crate) fn ids_left_out_from(&self) -> Option<Offset> {
        self.0.ids_left_out_from.map(Offset)
    }

    pub(crate) fn names_pages(&self) -> bool {
        !self.0.id_pages.is_empty()
    }

    /// The pages that have ids which still hold, oldest first. They are restored before the checkpoint itself.
    pub(crate) fn pages(&self, now: Now) -> Vec<Page> {
        let pages = self.0.id_pages.iter().map(|page| Page {
            at: LogPosition { segment: page.segment, entry: EntryId(page.entry) },
            last: (Offset(page.last_offset), now.steady_from_stored(Timestamp(page.last_at))),
        });
        pages.skip_while(|page| now.steady.since(page.last.1) > ID_WINDOW).collect()
    }
}

impl LogState {
    pub(crate) fn snapshot(&mut self, now: Now) -> Snapshot {
        self.producers.forget_expired(now.steady);
        let producers = self.producers.known.iter().map(|(id, producer)| wire::Producer {
            id: id.0,
            epoch: producer.epoch.into(),
            seen_at: now.stored_from_steady(producer.seen_at).0,
            batches: producer.batches.iter().map(|sent| (*sent).into()).collect(),
            ended: producer.ended,
        });
        let unpaged = self.ids.unpaged();
        let mut ids = Vec::with_capacity(unpaged.len() * RecentId::BYTES);
        for (id, offset, at) in unpaged {
            RecentId { hash: id.0, offset: *offset, at: now.stored_from_steady(*at) }.put(&mut ids);
        }
        let id_pages = self.ids.pages().iter().map(|Page { at, last }| wire::IdPage {
            segment: at.segment,
            entry: at.entry.0,
            last_offset: last.0.0,
            last_at: now.stored_from_steady(last.1).0,
        });
        let [marked, urgent] = [&self.marks.marked, &self.marks.urgent].map(offset_set::encode);
        let checkpoint = wire::Checkpoint {
            producers: producers.collect(),
            ids: ids.into(),
            id_pages: id_pages.collect(),
            marked,
            urgent,
            private: Some(self.private.to_wire()),
            transactions: self.transactions.to_wire(),
            ..Default::default()
        };
        let page_through = unpaged.back().filter(|_| unpaged.len() >= PAGE_IDS).map(|(_, offset, at)| (*offset, *at));
        Snapshot { checkpoint, page_through, unstable_from: self.transactions.unstable_from() }
    }

    /// Takes the ids of `page` from the checkpoint that is stored in its place.
    pub(crate) fn restore_page(&mut self, page: Page, stored: &Checkpoint, now: Now) {
        self.restore_ids(stored, now);
        self.ids.handle_page(page);
    }

    /// Takes all that the last checkpoint has.
    pub(crate) fn restore(&mut self, stored: Checkpoint, now: Now) -> Result<()> {
        self.restore_ids(&stored, now);
        let wire::Checkpoint { producers, marked, urgent, private, transactions, .. } = stored.0;
        self.transactions = transactions.map(Transactions::from_wire).transpose()?.unwrap_or_default();
        self.marks.marked = offset_set::decode(&marked)?;
        self.marks.urgent = offset_set::decode(&urgent)?;
        self.private = PrivateEntries::from_wire(private, &self.marks.marked)?;
        for stored in producers {
            let batches = stored.batches.into_iter().map(Sent::from).collect();
            let seen_at = now.steady_from_stored(Timestamp(stored.seen_at));
            let producer = Producer { epoch: stored.epoch as u16, seen_at, batches, ended: stored.ended };
            self.producers.known.insert(ProducerId(stored.id), producer);
        }
        Ok(())
    }

    fn restore_ids(&mut self, stored: &Checkpoint, now: Now) {
        for RecentId { hash, offset, at } in stored.0.recent_ids() {
            self.ids.record(IdHash(hash), offset, now.steady_from_stored(at));
        }
    }
}

impl From<Sent> for wire::Batch {
    fn from(Sent { sequence, count, first_offset, next_offset }: Sent) -> Self {
        Self { sequence: sequence.0, count, first_offset: first_offset.0, next_offset: next_offset.0 }
    }
}

impl From<wire::Batch> for Sent {
    fn from(wire::Batch { sequence, count, first_offset, next_offset }: wire::Batch) -> Self {
        Self {
            sequence: Sequence(sequence),
            count,
            first_offset: Offset(first_offset),
            next_offset: Offset(next_offset),
        }
    }
}
