//! A rate limit with a burst.
//!
//! Spending comes first and is paid off afterwards, because the size of an answer is known only once it has been made.
//! So a single request may exceed the rate, and the average does not.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Shared by all who draw on one rate.
pub struct RateLimit {
    per_second: u64,
    /// How much idle time counts as paid.
    burst: Duration,
    /// When all that has been spent is paid for.
    paid_at: Mutex<Instant>,
}

impl RateLimit {
    /// Starts with the whole burst to spend.
    pub fn new(per_second: u64, burst: Duration) -> Self {
        assert!(per_second > 0, "a rate of zero would never be paid off");
        Self { per_second, burst, paid_at: Instant::now().into() }
    }

    /// Spends `amount`, and tells how long to wait before using it. Past `patience` it spends nothing.
    pub fn spend(&self, amount: usize, patience: Duration) -> Option<Duration> {
        let (mut paid_at, now) = (self.paid_at.lock(), Instant::now());
        let wait = paid_at.saturating_duration_since(now + self.burst);
        (wait <= patience).then(|| {
            *paid_at = now.max(*paid_at) + Duration::from_secs_f64(amount as f64 / self.per_second as f64);
            wait
        })
    }

    /// Spends `amount`, and waits until that and all before it is paid for.
    pub async fn pay(&self, amount: usize) {
        self.spend(amount, Duration::MAX);
        tokio::time::sleep(self.spend(0, Duration::MAX).unwrap_or_default()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BURST: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn callers_share_the_rate_and_idle_time_is_not_saved_up() {
        let limit = RateLimit::new(1000, BURST);
        tokio::time::sleep(Duration::from_secs(60)).await;
        let started = Instant::now();
        futures::join!(limit.pay(2000), limit.pay(3000));
        assert_eq!(started.elapsed(), Duration::from_secs(5) - BURST);
    }

    #[tokio::test(start_paused = true)]
    async fn a_patient_spender_gets_the_rate_and_idleness_saves_up_only_the_burst() {
        let budget = RateLimit::new(100, BURST);
        tokio::time::sleep(Duration::from_secs(3600)).await;
        let start = Instant::now();
        for _ in 0..=110 {
            tokio::time::sleep(budget.spend(10, Duration::MAX).unwrap()).await;
        }
        assert_eq!(start.elapsed().as_secs(), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_costs_nothing() {
        let budget = RateLimit::new(10, BURST);
        assert_eq!(budget.spend(50, Duration::ZERO), Some(Duration::ZERO));
        assert!((0..100).all(|_| budget.spend(50, BURST).is_none()));
        assert_eq!(budget.spend(0, Duration::MAX), Some(Duration::from_secs(4)));
    }
}
