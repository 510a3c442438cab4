//! Back-pressure: the bytes of all publishes that a broker holds, from arrival to confirmation, have one bound.

use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::{Error, ErrorCode, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Two requests of the largest size, and far more than it takes to keep a disk busy.
const PUBLISH_BYTES: usize = 64 << 20;

/// What a publish costs beside its bytes: its future, its place in queues, its entry's header and its answer.
const OVERHEAD_BYTES: usize = 2 << 10;

/// How long a publish waits for memory before it is told to slow down.
const PATIENCE: Duration = Duration::from_secs(5);

/// Each decompression may take as much memory as the largest request, whatever its batch has reserved.
const DECOMPRESSIONS: usize = 4;

pub(crate) struct PublishMemory {
    bytes: Arc<Semaphore>,
    decompressions: Semaphore,
}

impl Default for PublishMemory {
    fn default() -> Self {
        Self { bytes: Arc::new(Semaphore::new(PUBLISH_BYTES)), decompressions: Semaphore::new(DECOMPRESSIONS) }
    }
}

impl PublishMemory {
    /// Runs `work`, which decompresses a batch, once few enough others do.
    pub(crate) async fn decompressing<T>(&self, work: impl Future<Output = T>) -> T {
        let _permit = self.decompressions.acquire().await;
        work.await
    }

    /// Publishes wait in order of arrival, so small ones cannot starve a large one.
    pub(crate) async fn reserve(&self, size_bytes: usize) -> Result<Reservation> {
        let permits = size_bytes.saturating_add(OVERHEAD_BYTES).min(PUBLISH_BYTES) as u32;
        match tokio::time::timeout(PATIENCE, self.bytes.clone().acquire_many_owned(permits)).await {
            Ok(Ok(permit)) => Ok(Reservation(permit)),
            _ => Err(Error::new(
                ErrorCode::Overloaded,
                "the broker is full of unconfirmed messages; slow down and try again",
            )),
        }
    }
}

/// Memory set aside for one publish, until this is dropped.
pub struct Reservation(OwnedSemaphorePermit);

impl Reservation {
    /// Moves `size_bytes`, or all that is left, to a reservation of its own.
    pub fn split(&mut self, size_bytes: usize) -> Self {
        Self(self.0.split(size_bytes.min(self.0.num_permits())).expect("it has that many"))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_full_broker_holds_publishes_back_until_memory_is_freed() {
        let memory = PublishMemory::default();
        let mut all = memory.reserve(usize::MAX).await.unwrap();
        let mut waiting = std::pin::pin!(memory.reserve(1 << 20));
        drop(all.split(1 << 20));
        assert!(waiting.as_mut().now_or_never().is_none());
        drop(all.split(OVERHEAD_BYTES));
        assert!(waiting.await.is_ok());
    }
}
