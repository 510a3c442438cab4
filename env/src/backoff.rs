//! Pauses between retries.

use std::time::Duration;

use crate::Env;

/// A pause that doubles up to a limit, with jitter so that callers who failed together do not retry together.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    /// Starts at `first` and never exceeds `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    /// The next pause: between half and all of the current step.
    pub fn next_pause(&mut self, env: &Env) -> Duration {
        let step = self.next;
        self.next = step.saturating_mul(2).min(self.longest);
        step.mul_f64(0.5 + env.random.fraction() / 2.0)
    }

    /// Sleeps for the next pause.
    pub async fn pause(&mut self, env: &Env) {
        tokio::time::sleep(self.next_pause(env)).await;
    }

    /// Starts over after a success.
    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
