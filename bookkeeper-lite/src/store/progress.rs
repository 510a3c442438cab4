//! How far the append stream has come, as one number that never falls: the open extent's number in the high half, and
//! how far that extent is flushed in the low half. The catalog keeps it, so a store that starts with less than the
//! catalog has is an earlier state of itself.

use std::io;
use std::ops::RangeInclusive;

use tidelog_proto::{Epoch, PartitionId};

use super::Store;
use super::state::State;
use super::writer::{Chore, Writer};

/// A store that went back goes on this many extents after the last that the catalog heard of. The lost past may have
/// come further unheard, and no snapshot of it may ever pass for the present.
const EXTENTS_SKIPPED: u64 = 1_000;

impl State {
    pub(super) fn progress(&self) -> u64 {
        self.extents.values().next_back().map_or(0, |extent| (extent.id.number << 32) + extent.end)
    }
}

impl Store {
    pub(crate) fn progress(&self) -> u64 {
        self.shared.state.lock().progress()
    }

    /// Completes when something has been flushed since the last call. For one caller.
    pub(crate) async fn progressed(&self) {
        self.shared.progressed.notified().await;
    }

    /// The partitions that are fenced for good, in order.
    pub(crate) fn deleted_partitions(&self) -> Vec<RangeInclusive<PartitionId>> {
        self.shared.state.lock().fences.deleted.clone()
    }

    /// Goes on after a start, given what the catalog says: the progress that it has `recorded`, and each partition's
    /// epoch. If the store has less progress than that, it has lost records.
    pub(crate) async fn resume(&self, recorded: u64, epochs: Vec<(PartitionId, Epoch)>) {
        // On a full disk this takes effect in memory, and nothing is answered until the manifest has been saved.
        self.chore(Chore::Resume { recorded, epochs }).await.ok();
    }
}

impl Writer {
    pub(super) async fn resume(&mut self, recorded: u64, epochs: Vec<(PartitionId, Epoch)>) -> io::Result<()> {
        let went_back = self.shared.state.lock().progress() < recorded;
        let change = |state: &mut State| {
            epochs.into_iter().for_each(|(partition, epoch)| state.fences.raise(partition, epoch));
            if went_back {
                (state.doubt.everything, state.losses) = (true, state.losses + 1);
                state.least_new_extent = (recorded >> 32) + EXTENTS_SKIPPED;
            }
            state.has_resumed = true;
        };
        self.amend(change).await?;
        if went_back { self.switch_extents(0).await } else { Ok(()) }
    }
}
