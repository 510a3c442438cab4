//! The cluster's clock, which retention and compaction go by.
//!
//! A wall clock can be set to any time, and what is removed by mistake stays removed. So the wall clock is read once, when
//! the cluster gets its clock, and from then on only monotonic time is added, and only time that a node has lived through:
//!
//! - The leader adds a reading to a proposal now and then. It never proposes for that alone.
//! - Every member counts the time since it applied the latest reading, and goes on from there if it is elected.
//!
//! No member's count is ever ahead of the time that has really passed, so nothing goes early. The clock stands still
//! while the cluster is stopped, when nobody could read the messages either.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_proto::{Release, Timestamp};
use tokio::time::{Instant, sleep};

use crate::raft::Applied;
use crate::{Catalog, Change, Counters};

const TICK: Duration = Duration::from_secs(1);

/// A longer gap between two ticks is a stall, or a jump of the monotonic clock. The rest of it is not counted.
const LONGEST_TICK: Duration = Duration::from_secs(2);

/// How old the catalog's reading may get while there are proposals. A restart of all members loses this much.
const RECORD_AFTER: Duration = Duration::from_secs(5);

/// A member's count of the time since the catalog's reading.
#[derive(Default)]
pub(super) struct MemberClock(Mutex<Option<Count>>);

struct Count {
    recorded: Timestamp,
    elapsed: Duration,
    counted_at: Instant,
}

impl MemberClock {
    /// Counts for as long as the node runs.
    pub(super) async fn run(&self, applied: &Applied) -> Infallible {
        loop {
            self.read(&applied.catalog(), Instant::now());
            sleep(TICK).await;
        }
    }

    /// The cluster's time, or `None` if the cluster has no clock yet.
    pub(super) fn read(&self, catalog: &Catalog, now: Instant) -> Option<Timestamp> {
        let (recorded, mut count) = (catalog.counters().time?, self.0.lock());
        let elapsed = match &*count {
            Some(count) if count.recorded == recorded => count.elapsed + LONGEST_TICK.min(now - count.counted_at),
            _ => Duration::ZERO,
        };
        *count = Some(Count { recorded, elapsed, counted_at: now });
        Some(recorded.plus(elapsed))
    }
}

/// The clock of one leadership. A stall ends the leadership, so all its time counts.
pub(super) struct LeaderClock {
    started: (Timestamp, Instant),
    has_recorded: bool,
}

impl LeaderClock {
    pub(super) fn starting_at(time: Timestamp, now: Instant) -> Self {
        Self { started: (time, now), has_recorded: false }
    }

    pub(super) fn read(&self, now: Instant) -> Timestamp {
        self.started.0.plus(now - self.started.1)
    }

    /// Adds a reading to a draft that is about to be proposed, if one is due, and tells whether it did.
    ///
    /// A leader's first proposal always gets a new one. Members that have run for longer have counted further, and
    /// would otherwise take what this leader dates for older than it is.
    pub(super) fn record(&mut self, draft: &mut Catalog, time: Timestamp) -> bool {
        let counters = draft.counters();
        let is_fresh = self.has_recorded && counters.time.is_some_and(|recorded| time.since(recorded) < RECORD_AFTER);
        if is_fresh || draft.format() < Release::FORMAT_2 {
            return false;
        }
        let time = Some(time).max(counters.time.map(|recorded| Timestamp(recorded.0 + 1)));
        draft.apply(Change::Counters(Counters { time, ..counters }));
        self.has_recorded = true;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    fn at(millis: i64) -> Catalog {
        let mut catalog = Catalog::default();
        let counters = Counters { format: Release::FORMAT_2, time: Some(Timestamp(millis)), ..Counters::default() };
        catalog.apply(Change::Counters(counters));
        catalog
    }

    #[test]
    fn a_member_counts_the_time_that_it_lives_through_and_no_jump() {
        let (clock, start) = (MemberClock::default(), Instant::now());
        let readings = [Duration::ZERO, TICK, 2 * TICK, DAY].map(|after| clock.read(&at(7), start + after).unwrap().0);
        assert_eq!(readings, [7, 1_007, 2_007, 4_007]);
    }

    #[test]
    fn a_leader_that_is_behind_takes_the_other_members_back_with_its_first_proposal() {
        let (member, start, mut catalog) = (MemberClock::default(), Instant::now(), at(7));
        (0..100).for_each(|ticks| _ = member.read(&catalog, start + TICK * ticks));

        let now = start + TICK * 100;
        let mut restarted = LeaderClock::starting_at(MemberClock::default().read(&catalog, now).unwrap(), now);
        assert!(restarted.record(&mut catalog, restarted.read(now)));
        assert_eq!(member.read(&catalog, now), Some(Timestamp(8)));
        let recorded =
            [TICK, 2 * RECORD_AFTER].map(|after| restarted.record(&mut catalog, restarted.read(now + after)));
        assert_eq!(recorded, [false, true]);
    }
}
