//! What a member has lately heard, and how slow its network and its disk have been. Its deadlines follow from both.
//!
//! Only exchanges that have succeeded are measured, so a peer that has died lengthens no deadline.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::timing;

pub(crate) struct Pulse(Mutex<State>);

#[derive(Clone, Copy)]
struct State {
    leader_heard_at: Option<Instant>,
    /// When it started, or last voted for itself or another.
    voted_at: Instant,
    /// What a heartbeat takes. It is smoothed, so that one late heartbeat is forgotten within a second.
    beat: Duration,
    /// What the last write to the log has taken.
    flush: Duration,
    /// What the last call on a new connection has taken, with its name lookup and its handshakes.
    first_call: Duration,
}

impl Pulse {
    pub(crate) fn new(now: Instant) -> Self {
        let (beat, flush, first_call) = Default::default();
        Self(Mutex::new(State { leader_heard_at: None, voted_at: now, beat, flush, first_call }))
    }

    /// A leader sends its next heartbeat only when the last is answered, so a longer gap shows a slow round trip.
    pub(crate) fn handle_leader(&self, now: Instant) {
        let earlier = self.0.lock().leader_heard_at.replace(now);
        if let Some(gap) = earlier.map(|at| now - at).filter(|gap| *gap < timing::RAFT_CALL) {
            self.handle_beat(gap.saturating_sub(timing::HEARTBEAT_INTERVAL));
        }
    }

    pub(crate) fn handle_vote(&self, now: Instant) {
        self.0.lock().voted_at = now;
    }

    pub(crate) fn handle_beat(&self, took: Duration) {
        let beat = &mut self.0.lock().beat;
        *beat = (*beat + took) / 2;
    }

    pub(crate) fn handle_flush(&self, took: Duration) {
        self.0.lock().flush = took.min(timing::RAFT_CALL);
    }

    pub(crate) fn handle_first_call(&self, took: Duration) {
        self.0.lock().first_call = took;
    }

    /// How long a silence between two members may last, if that is `usual` where all is quick.
    pub(crate) fn allow(&self, usual: Duration) -> Duration {
        let State { beat, flush, .. } = *self.0.lock();
        usual + 2 * (beat + flush)
    }

    /// The same for an exchange that must first connect.
    pub(crate) fn allow_connecting(&self, usual: Duration) -> Duration {
        let first_call = self.0.lock().first_call;
        self.allow(usual) + 2 * first_call
    }

    /// Whether a leader has reached this process.
    pub(crate) fn has_heard_leader(&self) -> bool {
        self.0.lock().leader_heard_at.is_some()
    }

    pub(crate) fn hears_leader(&self, now: Instant) -> bool {
        let heard_at = self.0.lock().leader_heard_at;
        heard_at.is_some_and(|at| now < at + self.allow(timing::LEASE))
    }

    /// When it may stand for election, apart from a random pause. The last one that it has voted in gets time to finish.
    pub(crate) fn may_stand_at(&self) -> Instant {
        let State { leader_heard_at, voted_at, .. } = *self.0.lock();
        match leader_heard_at.filter(|at| *at >= voted_at) {
            Some(at) => at + self.allow(timing::LEASE),
            None => voted_at + self.allow_connecting(Duration::ZERO),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEAT: Duration = timing::HEARTBEAT_INTERVAL;

    fn lease_after(gaps: &[Duration]) -> Duration {
        let mut now = Instant::now();
        let pulse = Pulse::new(now);
        for gap in gaps {
            now += *gap;
            pulse.handle_leader(now);
        }
        pulse.may_stand_at() - now
    }

    #[test]
    fn a_leader_that_is_always_slow_gets_more_time_and_one_that_was_late_once_does_not() {
        assert_eq!(lease_after(&[BEAT; 9]), timing::LEASE);
        assert!(lease_after(&[8 * BEAT; 9]) > 16 * BEAT);
        assert!(lease_after(&[&[BEAT, 19 * BEAT][..], &[BEAT; 9]].concat()) < timing::LEASE + BEAT / 10);
    }
}
