//! What a fair subscription promises: no key of a partition is served twice while another one waits.
//!
//! That holds among the messages without a priority or a delay that have never been delivered, under one owner.

use anyhow::{Result, ensure};
use tidelog_proto::Timestamp;

use super::{Model, Place, Queue};

impl Model {
    /// A new owner knows nothing of whose turn it is.
    pub(super) fn forget_turns(&mut self) {
        self.queues_mut().flat_map(|queue| queue.jobs.values_mut()).for_each(|job| job.passed_by = None);
    }

    /// Among several brokers, a partition may have moved at any time.
    pub(super) fn doubt_turns(&mut self) {
        if self.shape.brokers > 1 {
            self.forget_turns();
        }
    }
}

impl Queue {
    /// The message at `place` is about to be delivered.
    pub(super) fn take_turn(&mut self, place: Place, now: Timestamp) -> Result<()> {
        let (ready, job) = (self.surely_ready(now), self.job(place));
        let (has_turn, key) = (job.passed_by.take().is_some() && job.priority() == 0, job.entry.message.key.clone());
        let Some(key) = key.filter(|_| self.settings.fair && !self.settings.needs_stream()) else { return Ok(()) };
        for (other, job) in self.jobs.range_mut((place.0, 0)..=(place.0, u64::MAX)) {
            let (Some(its_key), Some(passed_by)) = (&job.entry.message.key, &mut job.passed_by) else { continue };
            if *its_key == key {
                passed_by.clear();
            } else if has_turn && ready.contains(&place) && ready.contains(other) {
                ensure!(passed_by.insert(key.clone()), "{key:?} is served twice while {other:?} waits for its turn");
            }
        }
        Ok(())
    }
}
