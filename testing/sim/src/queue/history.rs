//! What a subscription's workers have seen, by the number of each message, held to what a queue promises.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use tokio::time::Instant;

use crate::numbered::KEYS;

pub(super) const MAX_ATTEMPTS: u32 = 4;

#[derive(Default)]
pub(crate) struct History {
    is_keyed: bool,
    /// A worker has said so, which may or may not have counted.
    acked: BTreeSet<u64>,
    /// The last outcome that is known to have counted: the attempt, whether it was an ack, and when that was known.
    confirmed: BTreeMap<u64, (u32, bool, Instant)>,
    /// The next message of their key came before any ack of them, so they must be dead letters.
    passed: BTreeSet<u64>,
    /// By number and attempt, when a share group's member got it.
    acquired: BTreeMap<(u64, u32), Instant>,
}

impl History {
    pub(super) fn new(is_keyed: bool) -> Self {
        Self { is_keyed, ..Self::default() }
    }

    /// A worker may get to a job long after it has lost it, unless it has `asked_at` a later time.
    pub(super) fn handle_delivery(&mut self, number: u64, attempt: u32, asked_at: Instant) -> Result<()> {
        ensure!(attempt <= MAX_ATTEMPTS, "job {number} has attempt {attempt}");
        if let Some(&(before, was_ack, known_at)) = self.confirmed.get(&number) {
            let (is_later, has_counted_on) = (known_at < asked_at, attempt > before);
            ensure!(!was_ack || !(is_later || has_counted_on), "job {number} came again after its ack was confirmed");
            ensure!(
                !is_later || has_counted_on,
                "job {number} has attempt {attempt} after attempt {before} had failed"
            );
        }
        let previous = number.checked_sub(KEYS).filter(|it| self.is_keyed && !self.acked.contains(it));
        self.passed.extend(previous);
        Ok(())
    }

    /// A delivery to a member of a share group. Each of those counts, however it ends.
    pub(crate) fn handle_acquired(&mut self, number: u64, count: u32, asked_at: Instant, now: Instant) -> Result<()> {
        let came_before =
            |number, from| self.acquired.range((number, from)..(number + 1, 0)).any(|(_, at)| *at < asked_at);
        ensure!(!came_before(number, count + 1), "the delivery count of job {number} has fallen to {count}");
        ensure!(!(self.is_keyed && came_before(number + KEYS, 0)), "job {number} came after the next of its key");
        ensure!(self.acquired.insert((number, count), now).is_none(), "job {number} came twice with the count {count}");
        self.handle_delivery(number, count, asked_at)
    }

    /// A worker is about to ack.
    pub(crate) fn handle_acking(&mut self, number: u64) {
        self.acked.insert(number);
    }

    pub(crate) fn handle_confirmation(&mut self, number: u64, attempt: u32, is_ack: bool, now: Instant) {
        self.confirmed.insert(number, (attempt, is_ack, now));
    }

    /// All that was `published` is settled, and some of it is `dead`.
    pub(super) fn check_end(&self, published: u64, dead: &BTreeSet<u64>) -> Result<()> {
        for number in 0..published {
            let (is_dead, confirmed) = (dead.contains(&number), self.confirmed.get(&number));
            ensure!(is_dead || self.acked.contains(&number), "job {number} is neither acked nor a dead letter");
            ensure!(is_dead || !self.passed.contains(&number), "job {number} was overtaken by the next of its key");
            ensure!(!is_dead || confirmed.is_none_or(|(_, was_ack, _)| !was_ack), "job {number} is acked and dead");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn times() -> [Instant; 3] {
        let start = Instant::now();
        [0, 1, 2].map(|seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn a_delivery_count_is_given_once_and_falls_only_between_fetches_that_overlap() {
        let [before, first, after] = times();
        let second = |count, asked_at| {
            let mut history = History::new(false);
            history.handle_acquired(0, 2, before, first).unwrap();
            history.handle_acquired(0, count, asked_at, after).is_ok()
        };
        assert_eq!(
            [second(3, after), second(1, before), second(1, after), second(2, before)],
            [true, true, false, false]
        );
    }

    #[test]
    fn no_job_comes_after_its_confirmed_accept() {
        let ([_, first, after], mut history) = (times(), History::new(false));
        history.handle_confirmation(0, 1, true, first);
        assert!(history.handle_acquired(0, 2, after, after).is_err());
    }

    #[test]
    fn only_a_dead_letter_is_passed_by_the_next_of_its_key_and_it_does_not_come_again() {
        let ([before, first, after], mut history) = (times(), History::new(true));
        history.handle_acquired(KEYS, 1, before, first).unwrap();
        history.handle_acking(0);
        assert!(history.check_end(1, &[].into()).is_err());
        history.check_end(1, &[0].into()).unwrap();
        assert!(history.handle_acquired(0, 1, after, after).is_err());
    }

    #[test]
    fn each_job_ends_either_acked_or_dead() {
        let mut history = History::new(false);
        assert!(history.check_end(1, &[].into()).is_err());
        history.handle_acking(0);
        history.handle_confirmation(0, 1, true, Instant::now());
        history.check_end(1, &[].into()).unwrap();
        assert!(history.check_end(1, &[0].into()).is_err());
    }
}
