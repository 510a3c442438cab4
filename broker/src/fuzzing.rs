//! The way from the fuzz targets to this crate's parsers.

use bytes::Bytes;

pub use crate::doors::kafka::fuzzing::kafka;

/// Checkpoints, the queue log and sets of offsets. Each is the payload of an entry, whose checksum is not its own.
pub fn stored(bytes: &[u8]) {
    let bytes = Bytes::copy_from_slice(bytes);
    drop(crate::ledger::Ledger::decode(&bytes));
    crate::queue::Queues::replay_for_fuzzing(&bytes);
    if let Ok(set) = crate::offset_set::decode(&bytes) {
        let again = crate::offset_set::decode(&crate::offset_set::encode(&set));
        assert!(again.is_ok_and(|again| again.len() == set.len()));
    }
}
