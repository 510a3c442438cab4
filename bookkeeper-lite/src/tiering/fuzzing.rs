//! The way from the fuzz targets to the reader of objects.

use bytes::Bytes;
use tidelog_metadata::ObjectName;
use tidelog_proto::{ClaimId, LogKind, PartitionId, SegmentId};

use super::format::{self, FOOTER_BYTES, Index};

/// That of the fixture.
const NAME: ObjectName =
    ObjectName::new(SegmentId { partition: PartitionId(3), log: LogKind::Messages, number: 5 }, ClaimId(8));

/// Finds the index by the footer, and reads all that it points to.
pub(crate) fn read_as_object(object: &[u8]) {
    let last = |size_bytes: u64| object.get(object.len().checked_sub(size_bytes as usize)?..);
    let Some(mut stored) = last(FOOTER_BYTES).and_then(format::index_bytes).and_then(last).map(<[u8]>::to_vec) else {
        return;
    };
    if let Some((covered, checksum)) = stored.split_last_chunk_mut() {
        *checksum = crc_fast::crc32_iscsi(covered).to_le_bytes();
    }
    let Ok(index) = Index::decode(&stored, NAME) else { return };
    _ = (index.seal(), index.object());
    for place in index.blocks().map(|block| block.bytes).chain([index.checkpoint()]) {
        let block = object.get(place.start as usize..place.end as usize).unwrap_or_default();
        format::entries(Bytes::copy_from_slice(block)).flatten().for_each(|entry| drop(entry.verify()));
    }
}
