//! The copy of a partition's checkpoint that goes with each object.
//!
//! Most of a large checkpoint is message ids, and those are in the messages too. So a copy that would be out of
//! proportion leaves them out, and says from which offset on a new owner has to read them again.

use bytes::Buf;
use prost::Message;
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::state::v1::Checkpoint;

/// The first byte of the checkpoints that this release understands. Any other is copied as it is.
const VERSION: u8 = 1;

/// An id's offset comes after its hash.
const HASH_BYTES: usize = 16;

/// Ids may take this much, and an eighth of the segment's size on top.
const FREE_BYTES: u64 = 1 << 10;

/// The copy for a segment of this size.
pub(super) fn in_proportion(stored: Entry, segment_bytes: u64) -> Entry {
    let decoded = (stored.payload.first() == Some(&VERSION)).then(|| Checkpoint::decode(stored.payload.slice(1..)));
    let Some(Ok(mut checkpoint)) = decoded else { return stored };
    if checkpoint.ids.len() as u64 <= FREE_BYTES + segment_bytes / 8 {
        return stored;
    }
    checkpoint.ids_left_out_from = Some(std::mem::take(&mut checkpoint.ids).slice(HASH_BYTES..).get_u64_le());
    let (header, payload) = (stored.header, [&[VERSION][..], &checkpoint.encode_to_vec()].concat());
    Entry::new(header.segment, header.entry, header.bytes_before, header.contents, payload.into())
}
