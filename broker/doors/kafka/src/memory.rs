//! Bounds what all Kafka connections hold together. Each use has a pool of its own, so that none can starve another.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) struct Pools {
    /// Produce requests until they are answered, apart from their batches, which the publishing service counts.
    pub(super) publishes: Pool,
    /// Other requests until they are answered.
    pub(super) requests: Pool,
    /// Fetched batches, from before they are read until they are sent.
    pub(super) batches: Pool,
    /// Batches that are opened to find a time, or the messages that they are refused for.
    pub(super) lookups: Pool,
    /// The offsets that a share group's acknowledgements stand for, until they are settled.
    pub(super) acknowledgements: Pool,
    /// Other answers until they are sent.
    pub(super) answers: Pool,
    /// The members of the groups that this broker coordinates.
    pub(super) groups: Pool,
    /// Fetch sessions and share sessions.
    pub(super) sessions: Pool,
}

impl Default for Pools {
    fn default() -> Self {
        Self {
            publishes: Pool::new(128 << 20),
            requests: Pool::new(256 << 20),
            batches: Pool::new(256 << 20),
            lookups: Pool::new(256 << 20),
            acknowledgements: Pool::new(128 << 20),
            answers: Pool::new(128 << 20),
            groups: Pool::new(256 << 20),
            sessions: Pool::new(128 << 20),
        }
    }
}

#[derive(Clone)]
pub(super) struct Pool {
    bytes: Arc<Semaphore>,
    size_bytes: usize,
}

impl Pool {
    fn new(size_bytes: usize) -> Self {
        Self { bytes: Arc::new(Semaphore::new(size_bytes)), size_bytes }
    }

    /// Waits for a share, in order of arrival.
    pub(super) async fn take(&self, size_bytes: usize) -> Share {
        let permit = self.bytes.clone().acquire_many_owned(size_bytes.min(self.size_bytes) as u32).await;
        Share { pool: self.clone(), permit: permit.expect("a pool is never closed") }
    }

    /// A share, if there is that much to spare right now.
    pub(super) fn try_take(&self, size_bytes: usize) -> Option<Share> {
        let permit = self.bytes.clone().try_acquire_many_owned(size_bytes.try_into().ok()?).ok()?;
        Some(Share { pool: self.clone(), permit })
    }
}

/// Memory from a pool, until this is dropped.
pub(super) struct Share {
    pool: Pool,
    permit: OwnedSemaphorePermit,
}

impl Share {
    /// Tells whether it could. It never waits, since two that did could wait for each other.
    #[must_use]
    pub(super) fn resize(&mut self, size_bytes: usize) -> bool {
        match self.permit.num_permits().checked_sub(size_bytes) {
            Some(surplus) => drop(self.permit.split(surplus)),
            None => match self.pool.try_take(size_bytes - self.permit.num_permits()) {
                Some(more) => self.permit.merge(more.permit),
                None => return false,
            },
        }
        true
    }

    /// Whether it holds memory that others may soon be waiting for.
    pub(super) fn is_wanted(&self) -> bool {
        self.permit.num_permits() > 0 && self.pool.bytes.available_permits() < self.pool.size_bytes / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_grows_only_into_what_is_free() {
        let pool = Pool::new(100);
        let (mut first, second) = (pool.try_take(10).unwrap(), pool.try_take(30).unwrap());
        assert!(!first.is_wanted() && !first.resize(71) && first.resize(70) && second.is_wanted());
        assert!(pool.try_take(1).is_none());
        assert!(first.resize(0) && pool.try_take(70).is_some());
    }
}
