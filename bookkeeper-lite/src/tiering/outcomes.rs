//! Writes into an object's entries how their transactions have ended, so that neither a cold read nor a compaction has
//! to ask. A segment is uploaded only once a checkpoint has the outcome of every transaction in it.

use roaring::RoaringTreemap;
use tidelog_proto::Offset;
use tidelog_proto::entry::{Contents, Entry};
use tidelog_proto::transaction::{Role, TransactionFields};
use tidelog_proto::wire::state::v1::Checkpoint;

/// The aborted messages that a checkpoint knows.
pub(super) struct Outcomes {
    aborted: RoaringTreemap,
    /// How many come before those.
    earlier: u64,
}

impl Outcomes {
    /// `None` unless `checkpoint` has the outcome of all that lies before `end`.
    pub(super) fn before(end: Offset, checkpoint: &Entry) -> Option<Self> {
        let set = |bytes: &[u8]| {
            if bytes.is_empty() { Some(RoaringTreemap::new()) } else { RoaringTreemap::deserialize_from(bytes).ok() }
        };
        let transactions = Checkpoint::from_stored(&checkpoint.payload).ok()?.transactions?;
        let is_decided = checkpoint.header.contents.first_offset >= end
            && transactions.open.iter().all(|open| set(&open.offsets).is_some_and(|it| it.min() >= Some(end.0)));
        let census = transactions.aborted.filter(|_| is_decided)?;
        let aborted = set(&census.offsets)?;
        Some(Self { earlier: census.total.saturating_sub(aborted.len()), aborted })
    }

    /// The entry as its object has it. Its size stays the same.
    pub(super) fn apply(&self, entry: Entry) -> Entry {
        let Contents { first_offset: Offset(first), transactions: Some(fields), .. } = entry.header.contents else {
            return entry;
        };
        let role = if fields.role == Role::Part && self.aborted.contains(first) { Role::Aborted } else { fields.role };
        let aborted_before = self.earlier + first.checked_sub(1).map_or(0, |last| self.aborted.rank(last));
        let (header, transactions) = (entry.header, Some(TransactionFields { role, aborted_before, ..fields }));
        Entry::new(
            header.segment,
            header.entry,
            header.bytes_before,
            Contents { transactions, ..header.contents },
            entry.payload,
        )
    }
}
