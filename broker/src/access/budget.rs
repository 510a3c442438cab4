//! A rate, with a burst of one second's worth.
//!
//! Spending comes first and is paid off afterwards, because the size of an answer is known only once it has been made.
//! So a single request may exceed the rate, and the average does not.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const BURST: Duration = Duration::from_secs(1);

pub(super) struct Budget {
    per_second: u64,
    /// When all that has been spent is paid for.
    paid_at: Mutex<Instant>,
}

impl Budget {
    /// `None` for zero, which means no limit.
    pub(super) fn new(per_second: u64) -> Option<Self> {
        (per_second > 0).then(|| Self { per_second, paid_at: Instant::now().into() })
    }

    /// Spends `amount`, and tells how long to wait before using it. Past `patience` it spends nothing.
    pub(super) fn spend(&self, amount: usize, patience: Duration) -> Option<Duration> {
        let (mut paid_at, now) = (self.paid_at.lock(), Instant::now());
        let wait = paid_at.saturating_duration_since(now + BURST);
        (wait <= patience).then(|| {
            *paid_at = now.max(*paid_at) + Duration::from_secs_f64(amount as f64 / self.per_second as f64);
            wait
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_patient_spender_gets_the_rate_and_idleness_saves_up_only_the_burst() {
        let budget = Budget::new(100).unwrap();
        tokio::time::sleep(Duration::from_secs(3600)).await;
        let start = Instant::now();
        for _ in 0..=110 {
            tokio::time::sleep(budget.spend(10, Duration::MAX).unwrap()).await;
        }
        assert_eq!(start.elapsed().as_secs(), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_costs_nothing() {
        let budget = Budget::new(10).unwrap();
        assert_eq!(budget.spend(50, Duration::ZERO), Some(Duration::ZERO));
        assert!((0..100).all(|_| budget.spend(50, BURST).is_none()));
        assert_eq!(budget.spend(0, Duration::MAX), Some(Duration::from_secs(4)));
    }
}
