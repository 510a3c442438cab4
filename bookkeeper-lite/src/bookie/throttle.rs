//! Keeps background work to a rate.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// How much idle time counts as paid. It makes up for the time that the work itself takes.
const CREDIT: Duration = Duration::from_millis(100);

/// Shared by all who draw on one rate.
pub(super) struct Throttle {
    bytes_per_second: u64,
    paid_until: Mutex<Instant>,
}

impl Throttle {
    pub(super) fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second, paid_until: Mutex::new(Instant::now()) }
    }

    /// Waits for as long as `size_bytes` take at the rate, after those who came before.
    pub(super) async fn pay(&self, size_bytes: usize) {
        let until = {
            let mut paid_until = self.paid_until.lock();
            let idle = paid_until.elapsed().saturating_sub(CREDIT);
            *paid_until += idle + Duration::from_secs_f64(size_bytes as f64 / self.bytes_per_second as f64);
            *paid_until
        };
        sleep_until(until).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn callers_share_the_rate_and_idle_time_is_not_saved_up() {
        let throttle = Throttle::new(1000);
        tokio::time::sleep(Duration::from_secs(60)).await;
        let started = Instant::now();
        futures::join!(throttle.pay(2000), throttle.pay(3000));
        assert_eq!(started.elapsed(), Duration::from_secs(5) - CREDIT);
    }
}
