//! The memory that the answers of all of a port's connections share.
//!
//! What has been made already is counted whether it fits or not, and what is yet to be read waits for room. So the pool is
//! overdrawn only by the answers that are being encoded at one moment.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Mutex, Notify};

const POOL_BYTES: usize = 256 << 20;

#[derive(Default)]
pub(super) struct Pool {
    used_bytes: AtomicUsize,
    waiting: AtomicUsize,
    /// Held by the first in line.
    line: Mutex<()>,
    freed: Notify,
}

impl Pool {
    /// Whether memory that is kept for nothing costs others.
    pub(super) fn is_short(&self) -> bool {
        self.waiting.load(SeqCst) > 0 || self.used_bytes.load(SeqCst) > POOL_BYTES
    }

    pub(super) fn overdraw(&self, size_bytes: usize) {
        self.used_bytes.fetch_add(size_bytes, SeqCst);
    }

    /// Takes memory, if there is that much and nobody waits for it.
    pub(super) fn try_take(&self, size_bytes: usize) -> bool {
        self.waiting.load(SeqCst) == 0 && self.take_if_free(size_bytes)
    }

    /// Waits for memory, in order of arrival. Safe to cancel.
    pub(super) async fn take(&self, size_bytes: usize) {
        struct InLine<'a>(&'a AtomicUsize);

        impl Drop for InLine<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }

        self.waiting.fetch_add(1, SeqCst);
        let _in_line = InLine(&self.waiting);
        let _first = self.line.lock().await;
        while !self.take_if_free(size_bytes) {
            self.freed.notified().await;
        }
    }

    pub(super) fn give_back(&self, size_bytes: usize) {
        self.used_bytes.fetch_sub(size_bytes, SeqCst);
        if self.waiting.load(SeqCst) > 0 {
            self.freed.notify_one();
        }
    }

    fn take_if_free(&self, size_bytes: usize) -> bool {
        let more = |used| (used == 0 || used + size_bytes <= POOL_BYTES).then_some(used + size_bytes);
        self.used_bytes.fetch_update(SeqCst, SeqCst, more).is_ok()
    }
}
