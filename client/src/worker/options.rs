//! How a worker takes messages.

use std::time::Duration;

use tidelog_proto::{Error, Result, SubscriptionChange, limits};

/// How a [`Worker`](crate::Worker) takes messages.
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerOptions {
    pub(super) label: String,
    pub(super) prefetch: u32,
    pub(super) prefetch_bytes: u64,
    pub(super) processing_timeout: Duration,
    pub(super) temporary: Option<SubscriptionChange>,
    pub(super) retry_timeout: Duration,
}

impl Default for WorkerOptions {
    fn default() -> Self {
        Self {
            label: String::new(),
            prefetch: 100,
            prefetch_bytes: 32 << 20,
            processing_timeout: limits::DEFAULT_PROCESSING_TIMEOUT,
            temporary: None,
            retry_timeout: Duration::from_secs(120),
        }
    }
}

impl WorkerOptions {
    /// The most messages that the worker holds, started or not. The default is 100. Keep it near the concurrency if jobs
    /// are slow, so that none waits here while another worker is idle.
    pub fn prefetch(self, prefetch: u32) -> Self {
        Self { prefetch, ..self }
    }

    /// The same in bytes. The default is 32 MiB.
    pub fn prefetch_bytes(self, prefetch_bytes: u64) -> Self {
        Self { prefetch_bytes, ..self }
    }

    /// What descriptions of the subscription show for this worker, such as a host's name.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// How long after it has arrived a message's visibility timeout is still extended. After that, a handler that hangs
    /// loses it to another worker. The default is five minutes.
    pub fn processing_timeout(self, processing_timeout: Duration) -> Self {
        Self { processing_timeout, ..self }
    }

    /// Creates the subscription with these settings unless it exists, and has it deleted when its last worker goes.
    pub fn temporary(self, settings: SubscriptionChange) -> Self {
        Self { temporary: Some(settings), ..self }
    }

    /// How long all brokers may be out of reach before the worker fails, and how long
    /// [`Worker::flush`](crate::Worker::flush) waits. The default is two minutes.
    pub fn retry_timeout(self, retry_timeout: Duration) -> Self {
        Self { retry_timeout, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        if !(1..=limits::CREDIT_MESSAGES).contains(&(self.prefetch as usize)) {
            return Err(Error::invalid(format!("`prefetch` must be from 1 to {}", limits::CREDIT_MESSAGES)));
        }
        Ok(())
    }
}
