//! Where segments and logs end.

use tidelog_metadata::{Catalog, Partition, Seal};
use tidelog_proto::entry::EntryHeader;
use tidelog_proto::{LogKind, Offset, PartitionId};

/// The seal of a segment that starts at `first_offset` and whose last entry has the header `last`.
pub fn seal_through(first_offset: Offset, last: &EntryHeader) -> Seal {
    Seal {
        end: last.entry + 1,
        first_offset,
        next_offset: last.contents.next_offset,
        latest_timestamp: last.contents.latest_timestamp,
        appended_at: last.contents.appended_at,
        size_bytes: last.bytes_before + (last.encoded().len() + last.payload_bytes()) as u64,
        has_transactions: last.contents.transactions.is_some(),
    }
}

/// Where the segment starts whose last entry has the header `last`, given the [`log_end`] before it. A queue log may have
/// been trimmed of all sealed segments, but each of its entries takes one offset.
pub(crate) fn segment_start(log_end: Offset, last: &EntryHeader) -> Offset {
    match last.segment.log {
        LogKind::Queues => Offset(last.contents.first_offset.0.saturating_sub(last.entry.0)),
        LogKind::Messages | LogKind::State => log_end,
        LogKind::Objects => unreachable!("a carrier is never open"),
    }
}

/// The seal of a log's newest sealed segment.
pub fn last_seal(catalog: &Catalog, partition: PartitionId, log: LogKind) -> Option<Seal> {
    catalog.log(partition, log).rev().find_map(|segment| segment.seal)
}

/// The offset at which a log's sealed segments end.
pub fn log_end(catalog: &Catalog, partition: &Partition, log: LogKind) -> Offset {
    match log {
        LogKind::Messages => catalog.sealed_end(partition),
        LogKind::State => last_seal(catalog, partition.id, log).map_or(partition.base(), |seal| seal.next_offset),
        LogKind::Queues => last_seal(catalog, partition.id, log).unwrap_or_default().next_offset,
        LogKind::Objects => unreachable!("no carrier goes on from another"),
    }
}
