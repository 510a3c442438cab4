//! What transactions have done to a partition: which are open, and which offsets have no message for a reader.
//!
//! The log state has one copy, which runs ahead and judges batches. Readers go by another, which has only what is
//! confirmed. Both are made by [`Transactions::record`].
//!
//! Neither grows with the log. Aborted messages are forgotten once objects have them, since those say so themselves, and
//! all but the last markers are, since entry headers count them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tidelog_proto::entry::Contents;
use tidelog_proto::transaction::{Role, TransactionFields};
use tidelog_proto::wire::state::v1 as wire;
use tidelog_proto::{Error, ErrorCode, Offset, ProducerId, Result, Timestamp, TransactionId, limits};

use crate::offset_set::{self, OffsetSet};

/// So many markers are remembered, which spares counts and queues near the end of the log from reading it.
const RECENT_MARKERS: u64 = 4_096;

/// With more than this, a checkpoint could outgrow an entry. It takes millions of aborts that have not been tiered.
const ABORTED_BYTES: usize = 8 << 20;

/// What a batch does in a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Step {
    pub(crate) producer: ProducerId,
    pub(crate) epoch: u16,
    /// For a marker: the transaction's number, and whether it commits that.
    pub(crate) ends: Option<(u64, bool)>,
}

/// A transaction that has messages here, and no marker yet.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Open {
    pub(crate) id: TransactionId,
    pub(crate) epoch: u16,
    /// When its first batch was accepted.
    pub(crate) since: Timestamp,
    pub(crate) first: Offset,
    offsets: OffsetSet,
}

/// Offsets of one kind: how many there have ever been, and all of them from one offset on.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Census {
    total: u64,
    pub(crate) from: Offset,
    /// Shared with the reads that are under way.
    pub(crate) offsets: Arc<OffsetSet>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Transactions {
    used_from: Option<Offset>,
    open: BTreeMap<ProducerId, Open>,
    /// The same, by their first offsets.
    oldest_first: BTreeMap<Offset, ProducerId>,
    pub(crate) markers: Census,
    pub(crate) aborted: Census,
}

impl Transactions {
    pub(crate) fn is_used(&self) -> bool {
        self.used_from.is_some()
    }

    pub(crate) fn open_of(&self, producer: ProducerId) -> Option<&Open> {
        self.open.get(&producer)
    }

    /// The open ones, oldest first.
    pub(crate) fn open(&self) -> impl Iterator<Item = &Open> {
        self.oldest_first.values().map(|producer| &self.open[producer])
    }

    /// The first offset of the oldest open one.
    pub(crate) fn unstable_from(&self) -> Option<Offset> {
        self.oldest_first.first_key_value().map(|(first, _)| *first)
    }

    /// The open one that has the message at this offset.
    pub(crate) fn open_at(&self, offset: Offset) -> Option<&Open> {
        self.open().take_while(|open| open.first <= offset).find(|open| open.offsets.contains(offset.0))
    }

    /// Those of `offsets` that are known to be markers or aborted.
    pub(crate) fn hidden_among(&self, offsets: &OffsetSet) -> OffsetSet {
        (offsets & &*self.markers.offsets) | (offsets & &*self.aborted.offsets)
    }

    /// How many those are.
    pub(crate) fn count_hidden(&self, offsets: &Range<Offset>) -> u64 {
        offset_set::count(&self.markers.offsets, offsets) + offset_set::count(&self.aborted.offsets, offsets)
    }

    /// The offsets among which there may be more.
    pub(crate) fn forgotten(&self) -> Range<Offset> {
        self.used_from.map_or(Offset(0)..Offset(0), |first| first.min(self.markers.from)..self.markers.from)
    }

    /// Those for the header of the next entry. An entry outside transactions has some only once there have been any.
    pub(super) fn fields(&self, role: Role, number: u64) -> Option<TransactionFields> {
        let fields = TransactionFields { role, number, markers_before: self.markers.total, aborted_before: 0 };
        (self.is_used() || role != Role::Outside).then_some(fields)
    }

    /// Fails unless another transaction may be opened.
    pub(super) fn check_room(&self) -> Result<()> {
        let why = if self.open.len() >= limits::OPEN_TRANSACTIONS {
            format!("the partition has {} open transactions", limits::OPEN_TRANSACTIONS)
        } else if self.aborted.offsets.serialized_size() > ABORTED_BYTES {
            "the partition has millions of aborted transactions that wait for tiering or retention".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorCode::Overloaded, format!("{why}; nothing was stored, so slow down and try again")))
    }

    /// Notes the log's next entry.
    pub(crate) fn record(&mut self, contents: &Contents) {
        let Contents { first_offset, next_offset, appended_at, producer, transactions: Some(fields), .. } = *contents
        else {
            return;
        };
        self.used_from.get_or_insert(first_offset);
        self.markers.total = fields.markers_before;
        if fields.role == Role::Gap {
            self.markers.add(&offset_set::of_range(first_offset.0..next_offset.0));
        }
        let Some((stamp, _)) = producer else { return };
        let id = TransactionId { producer: stamp.id, number: fields.number };

        if fields.role.is_marker() {
            self.markers.add(&[first_offset.0].into());
            let ended = self.open_of(id.producer).filter(|open| open.id == id).map(|open| open.first);
            let ended = ended.and_then(|first| self.open.remove(&self.oldest_first.remove(&first)?));
            ended.filter(|_| fields.role == Role::Abort).into_iter().for_each(|open| self.aborted.add(&open.offsets));
        } else if fields.role == Role::Part && first_offset < next_offset {
            let new =
                || Open { id, epoch: stamp.epoch, since: appended_at, first: first_offset, offsets: OffsetSet::new() };
            let open = self.open.entry(id.producer).or_insert_with(new);
            open.offsets.insert_range(first_offset.0..next_offset.0);
            self.oldest_first.insert(open.first, id.producer);
        }
    }

    /// Forgets old markers, and the aborted messages before them that lie before `passed`.
    pub(crate) fn forget(&mut self, passed: Offset) {
        let surplus = self.markers.offsets.len().saturating_sub(RECENT_MARKERS);
        if let Some(last) = surplus.checked_sub(1).and_then(|last| self.markers.offsets.select(last)) {
            self.markers.forget_before(Offset(last + 1));
        }
        self.aborted.forget_before(passed.min(self.markers.from));
    }

    /// A transaction whose messages have all been lost holds nobody up.
    pub(super) fn lose(&mut self, hole: &Range<Offset>) {
        self.open.values_mut().for_each(|open| _ = open.offsets.remove_range(hole.start.0..hole.end.0));
        let open = std::mem::take(&mut self.open);
        self.reopen(open.into_values());
    }

    fn reopen(&mut self, all: impl IntoIterator<Item = Open>) {
        let kept = all.into_iter().filter_map(|open| Some(Open { first: Offset(open.offsets.min()?), ..open }));
        self.open = kept.map(|open| (open.id.producer, open)).collect();
        self.oldest_first = self.open.values().map(|open| (open.first, open.id.producer)).collect();
    }

    pub(super) fn to_wire(&self) -> Option<wire::PartitionTransactions> {
        let open = self.open().map(|open| wire::OpenTransaction {
            id: Some(open.id.into()),
            epoch: open.epoch.into(),
            since: open.since.0,
            offsets: offset_set::encode(&open.offsets),
        });
        let [markers, aborted] = [&self.markers, &self.aborted].map(|Census { total, from, offsets }| {
            Some(wire::Census { total: *total, from: from.0, offsets: offset_set::encode(offsets) })
        });
        Some(wire::PartitionTransactions { used_from: self.used_from?.0, open: open.collect(), markers, aborted })
    }

    pub(super) fn from_wire(stored: wire::PartitionTransactions) -> Result<Self> {
        let [markers, aborted] = [stored.markers, stored.aborted].map(|census| -> Result<_> {
            let wire::Census { total, from, offsets } = census.unwrap_or_default();
            Ok(Census { total, from: Offset(from), offsets: Arc::new(offset_set::decode(&offsets)?) })
        });
        let open = stored.open.into_iter().map(|open| {
            let (id, since) = (open.id.unwrap_or_default().into(), Timestamp(open.since));
            Ok(Open {
                id,
                epoch: open.epoch as u16,
                since,
                first: Offset(0),
                offsets: offset_set::decode(&open.offsets)?,
            })
        });
        let used_from = Some(Offset(stored.used_from));
        let mut restored = Self { used_from, markers: markers?, aborted: aborted?, ..Self::default() };
        restored.reopen(open.collect::<Result<Vec<_>>>()?);
        Ok(restored)
    }
}

impl Census {
    /// How many lie before `offset`, if that is known.
    pub(crate) fn count_before(&self, offset: Offset) -> Option<u64> {
        let later = || self.offsets.len() - offset_set::count_before(&self.offsets, offset.0);
        (offset >= self.from).then(|| self.total.saturating_sub(later()))
    }

    fn add(&mut self, offsets: &OffsetSet) {
        self.total = self.total.saturating_add(offsets.len());
        *Arc::make_mut(&mut self.offsets) |= offsets;
    }

    fn forget_before(&mut self, offset: Offset) {
        if offset > self.from {
            self.from = offset;
            let offsets = Arc::make_mut(&mut self.offsets);
            offsets.remove_range(..offset.0);
            offsets.optimize();
        }
    }
}
