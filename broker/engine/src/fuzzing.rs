//! The way from the fuzz targets to this crate's parsers.

use bytes::Bytes;
use prost::Message;
use tidelog_proto::Timestamp;
use tidelog_proto::wire::state::v1::{CoordinatorRecords, QueueRecord, QueueRecords};

use crate::coordinator::restore_for_fuzzing;
use crate::log_state::{Checkpoint, LogState, Now};

/// Checkpoints, the journals and sets of offsets. Each is the payload of an entry, whose checksum is not its own.
pub fn stored(bytes: &[u8]) {
    let bytes = Bytes::copy_from_slice(bytes);
    let now = Now { wall: Timestamp(0), steady: Timestamp(0) };
    if let Ok(records) = CoordinatorRecords::decode(bytes.clone()) {
        restore_for_fuzzing(records, now);
    }
    if let Ok(checkpoint) = Checkpoint::decode(&bytes) {
        drop(checkpoint.pages(now));
        drop(LogState::default().restore(checkpoint, now));
    }
    let replayed = crate::journal::replay_for_fuzzing::<QueueRecords>(&bytes);
    for record in replayed.into_iter().flat_map(|it| it.queues).chain(QueueRecord::decode(bytes.clone())) {
        let sets = record.tried.iter().map(|row| &row.offsets).chain([&record.settled]);
        sets.for_each(|set| drop(crate::offset_set::decode(set)));
    }
    if let Ok(set) = crate::offset_set::decode(&bytes) {
        let again = crate::offset_set::decode(&crate::offset_set::encode(&set));
        assert!(again.is_ok_and(|again| again.len() == set.len()));
    }
}
