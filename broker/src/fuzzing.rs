//! The way from the fuzz targets to this crate's parsers.

use bytes::Bytes;
use tidelog_proto::Timestamp;

pub use crate::doors::kafka::fuzzing::kafka;
use crate::ledger::{Checkpoint, Ledger, Now};

/// Checkpoints, the queue log and sets of offsets. Each is the payload of an entry, whose checksum is not its own.
pub fn stored(bytes: &[u8]) {
    let bytes = Bytes::copy_from_slice(bytes);
    if let Ok(checkpoint) = Checkpoint::decode(&bytes) {
        let now = Now { wall: Timestamp(0), steady: Timestamp(0) };
        drop(checkpoint.pages(now));
        drop(Ledger::default().restore(checkpoint, now));
    }
    crate::queue::Queues::replay_for_fuzzing(&bytes);
    if let Ok(set) = crate::offset_set::decode(&bytes) {
        let again = crate::offset_set::decode(&crate::offset_set::encode(&set));
        assert!(again.is_ok_and(|again| again.len() == set.len()));
    }
}
