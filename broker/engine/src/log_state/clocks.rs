//! The time by which a log state forgets. Setting the wall clock must not make it forget early.

use std::time::SystemTime;

use tidelog_proto::Timestamp;
use tokio::time::Instant;

/// The wall time at which the broker started, from which the monotonic clock counts on.
pub(crate) struct SteadyClock {
    started: (Timestamp, Instant),
}

impl SteadyClock {
    pub(crate) fn new(wall: SystemTime) -> Self {
        Self { started: (wall.into(), Instant::now()) }
    }

    pub(crate) fn read(&self, wall: Timestamp) -> Now {
        Now { wall, steady: self.started.0.plus(self.started.1.elapsed()) }
    }
}

/// One moment on both clocks. They differ once the wall clock has been set, and nobody knows which is right. A log state's
/// times are steady ones, and stored times are of the wall, so each conversion takes the view that forgets later.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub(crate) wall: Timestamp,
    pub(crate) steady: Timestamp,
}

impl Now {
    pub(crate) fn steady_from_stored(self, stored: Timestamp) -> Timestamp {
        stored.plus(self.steady.since(self.wall)).min(self.steady)
    }

    pub(super) fn stored_from_steady(self, steady: Timestamp) -> Timestamp {
        steady.plus(self.wall.since(self.steady))
    }
}
