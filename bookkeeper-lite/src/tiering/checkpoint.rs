//! The copy of a partition's checkpoint that goes with each object.
//!
//! Most of a large checkpoint is message ids, and those are in the messages too. So a copy that would be out of
//! proportion leaves them out, and says from which offset on a new owner has to read them again.

use tidelog_proto::entry::Entry;
use tidelog_proto::wire::state::v1::Checkpoint;

/// Ids may take this much, and an eighth of the segment's size on top.
const FREE_BYTES: u64 = 1 << 10;

/// The copy for a segment of this size. A checkpoint that this release cannot read is copied as it is.
pub(super) fn in_proportion(stored: Entry, segment_bytes: u64) -> Entry {
    let Ok(mut checkpoint) = Checkpoint::from_stored(&stored.payload) else { return stored };
    if checkpoint.ids.len() as u64 <= FREE_BYTES + segment_bytes / 8 {
        return stored;
    }
    let oldest = checkpoint.recent_ids().next();
    checkpoint.ids_left_out_from = oldest.map(|id| id.offset.0);
    checkpoint.ids.clear();
    let header = stored.header;
    Entry::new(header.segment, header.entry, header.bytes_before, header.contents, checkpoint.to_stored())
}
