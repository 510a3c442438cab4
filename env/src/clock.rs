//! The wall clock. It stamps messages and drives retention; time-outs use `tokio::time`.

use std::time::SystemTime;

/// A source of wall time, which may jump in either direction.
pub trait Clock: Send + Sync + 'static {
    /// The time now.
    fn now(&self) -> SystemTime;
}

/// The operating system's clock.
pub struct SystemClock;

impl Clock for SystemClock {
    #[expect(clippy::disallowed_methods, reason = "this is the seam")]
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }
}
