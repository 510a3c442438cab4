//! Bounds the memory of requests that are still arriving.
//!
//! A request gets room for its announced size before it is read, and keeps it until publish memory has been
//! reserved for it. The two budgets are apart, so a slow upload never holds publish memory. Requests of very different
//! sizes have separate pools, so large uploads cannot starve small ones, and an upload that stalls loses its room.

use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use bytes::Bytes;
use futures::StreamExt;
use tidelog_proto::units::{format_duration, format_size};
use tidelog_proto::{Error, ErrorCode, Result, limits};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

/// A request this small costs less than its call does. Fetches and administration fit, so they never wait for room.
const FREE_BYTES: usize = 4 << 10;

/// For each pool, the largest request that it takes and its size.
const POOLS: [(usize, usize); 3] =
    [(64 << 10, 16 << 20), (2 << 20, 48 << 20), (limits::FRAME_BYTES, 2 * limits::FRAME_BYTES)];

/// Shorter than [`PACE_PERIOD`]: requests that wait can fill an HTTP/2 connection's window, and must give way before
/// those that have room are taken for stalled.
const ROOM_TIMEOUT: Duration = Duration::from_secs(5);

const PACE_BYTES: usize = 256 << 10;
const PACE_PERIOD: Duration = Duration::from_secs(10);

/// One broker's memory for arriving requests.
#[derive(Clone)]
pub struct Uploads(Arc<[Arc<Semaphore>; POOLS.len()]>);

impl Default for Uploads {
    fn default() -> Self {
        Self(Arc::new(POOLS.map(|(_, pool_bytes)| Arc::new(Semaphore::new(pool_bytes)))))
    }
}

impl Uploads {
    /// Waits for room for a request of `size_bytes`, which must be within [`limits::FRAME_BYTES`].
    pub async fn room(&self, size_bytes: usize) -> Result<Room> {
        if size_bytes <= FREE_BYTES {
            return Ok(Room::default());
        }
        let taking = self.0[pool_for(size_bytes)].clone().acquire_many_owned(size_bytes as u32);
        match timeout(ROOM_TIMEOUT, taking).await {
            Ok(permit) => Ok(Room(permit.ok())),
            Err(_) => {
                Err(Error::new(ErrorCode::Overloaded, "too many requests are arriving at once; try again shortly"))
            }
        }
    }

    /// Makes `room` hold `size_bytes`, for a request that announced no size. Each step leads to a later pool, so two
    /// growing requests never wait for each other.
    pub async fn grow(&self, room: &mut Room, size_bytes: usize) -> Result<()> {
        if size_bytes > room.0.as_ref().map_or(FREE_BYTES, OwnedSemaphorePermit::num_permits) {
            *room = self.room(POOLS[pool_for(size_bytes)].0).await?;
        }
        Ok(())
    }
}

fn pool_for(size_bytes: usize) -> usize {
    POOLS.partition_point(|(largest, _)| *largest < size_bytes)
}

/// Memory for one request, until this is dropped.
#[derive(Default)]
pub struct Room(Option<OwnedSemaphorePermit>);

/// Insists that a request keeps arriving.
pub struct Pace {
    deadline: Instant,
    arrived_bytes: usize,
}

impl Pace {
    /// Starts the first period.
    pub fn start() -> Self {
        Self { deadline: Instant::now() + PACE_PERIOD, arrived_bytes: 0 }
    }

    /// The next part of `body`, if it comes in time.
    pub async fn read(&mut self, body: &mut BodyDataStream) -> Result<Option<Bytes>> {
        let chunk = self.keep(read_chunk(body)).await??;
        self.count(chunk.as_ref().map_or(0, Bytes::len));
        Ok(chunk)
    }

    /// What `reading` gives, if it comes in time.
    pub async fn keep<T>(&self, reading: impl Future<Output = T>) -> Result<T> {
        timeout_at(self.deadline, reading).await.map_err(|_| {
            let (least, period) = (format_size(PACE_BYTES as u64), format_duration(PACE_PERIOD));
            Error::unavailable(format!("the request stalled: under {least} of it arrived in {period}; send it again"))
        })
    }

    /// Counts bytes that have arrived.
    pub fn count(&mut self, arrived_bytes: usize) {
        self.arrived_bytes += arrived_bytes;
        if self.arrived_bytes >= PACE_BYTES {
            *self = Self::start();
        }
    }
}

/// The next part of `body`, however long that takes.
pub async fn read_chunk(body: &mut BodyDataStream) -> Result<Option<Bytes>> {
    body.next().await.transpose().map_err(|error| Error::unavailable(format!("the request broke off: {error}")))
}

#[cfg(test)]
mod tests {
    use axum::body::Body;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn large_uploads_wait_for_each_other_but_never_hold_up_small_ones() {
        let uploads = Uploads::default();
        let first = uploads.room(limits::REQUEST_BYTES).await.unwrap();
        let mut second = Room::default();
        uploads.grow(&mut second, 3 << 20).await.unwrap();
        assert_eq!(uploads.room(limits::REQUEST_BYTES).await.err().unwrap().code, ErrorCode::Overloaded);
        assert!(uploads.room(1 << 20).await.is_ok());
        drop(first);
        assert!(uploads.room(limits::REQUEST_BYTES).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_upload_is_read_and_a_trickle_is_given_up() {
        for (bytes_per_second, completes) in [(64 << 10, true), (1 << 10, false)] {
            let chunks = futures::stream::iter(0..60).then(move |_| async move {
                tokio::time::sleep(Duration::from_secs(1)).await;
                Ok::<_, Error>(vec![0; bytes_per_second])
            });
            let (mut body, mut pace) = (Body::from_stream(chunks).into_data_stream(), Pace::start());
            let mut last = pace.read(&mut body).await;
            while let Ok(Some(_)) = last {
                last = pace.read(&mut body).await;
            }
            assert_eq!(last.is_ok(), completes);
        }
    }
}
