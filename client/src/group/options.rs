//! How a member takes part in its group.

use std::time::Duration;

use tidelog_proto::units::duration_within;
use tidelog_proto::{Position, Result, limits};

/// How a [`Member`](crate::Member) takes part in its group.
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupOptions {
    pub(super) from: Position,
    pub(super) instance: String,
    pub(super) label: String,
    pub(super) session_timeout: Duration,
    pub(super) processing_timeout: Duration,
    pub(super) commit_interval: Duration,
    pub(super) at_most_once: bool,
    pub(super) until_end: bool,
    pub(super) prefetch_bytes: usize,
    pub(super) retry_timeout: Duration,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self {
            from: Position::Earliest,
            instance: String::new(),
            label: String::new(),
            session_timeout: limits::DEFAULT_SESSION_TIMEOUT,
            processing_timeout: limits::DEFAULT_PROCESSING_TIMEOUT,
            commit_interval: Duration::from_millis(100),
            at_most_once: false,
            until_end: false,
            prefetch_bytes: 32 << 20,
            retry_timeout: Duration::from_secs(120),
        }
    }
}

impl GroupOptions {
    /// Where the group starts in a topic for which it has no offsets yet. The default is [`Position::Earliest`].
    pub fn from(self, from: Position) -> Self {
        Self { from, ..self }
    }

    /// A name that stays the same when this process is restarted. If it is back within the session timeout, it gets
    /// the partitions that it had, and no other member is disturbed.
    pub fn instance(self, instance: impl Into<String>) -> Self {
        Self { instance: instance.into(), ..self }
    }

    /// What descriptions of the group show for this member, such as a host's name.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// How long the process may be dead, frozen or cut off before its partitions go to others. The default is 10 s.
    pub fn session_timeout(self, session_timeout: Duration) -> Self {
        Self { session_timeout, ..self }
    }

    /// How long the application may take over a message or a batch. After that the member leaves, and joins again when
    /// the application asks for more. The default is five minutes.
    pub fn processing_timeout(self, processing_timeout: Duration) -> Self {
        Self { processing_timeout, ..self }
    }

    /// How often finished messages are committed, and so how much is repeated after a crash. The default is 100 ms.
    pub fn commit_interval(self, commit_interval: Duration) -> Self {
        Self { commit_interval, ..self }
    }

    /// Whether messages are committed before the application gets them, so that a crash loses them in place of
    /// repeating them. Each call then waits for a commit, and so for the metadata service.
    pub fn at_most_once(self, at_most_once: bool) -> Self {
        Self { at_most_once, ..self }
    }

    /// Whether to stop once the whole group has got to the ends that the partitions have at the start.
    pub fn until_end(self, until_end: bool) -> Self {
        Self { until_end, ..self }
    }

    /// How much is fetched ahead of the application. The default is 32 MiB.
    pub fn prefetch_bytes(self, prefetch_bytes: usize) -> Self {
        Self { prefetch_bytes, ..self }
    }

    /// How long a partition or all brokers may be out of reach before the member fails, and how long
    /// [`Member::commit`](crate::Member::commit) waits. The default is two minutes.
    pub fn retry_timeout(self, retry_timeout: Duration) -> Self {
        Self { retry_timeout, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        duration_within("session_timeout", self.session_timeout, limits::SESSION_TIMEOUT)?;
        duration_within("processing_timeout", self.processing_timeout, limits::PROCESSING_TIMEOUT)?;
        duration_within("commit_interval", self.commit_interval, Duration::from_millis(1)..=Duration::from_secs(3600))
            .map(drop)
    }
}
