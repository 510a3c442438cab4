//! Slowly reads all that is stored, so that rot is found while the other copies are still good.
//!
//! Reading is all it takes: the store verifies what it reads, and remembers the damage for repair to find.

use std::time::Duration;

use tidelog_env::disk::BLOCK_BYTES;
use tidelog_node::rate::RateLimit;
use tidelog_proto::EntryId;
use tokio::time::{Instant, sleep};

use crate::bookie::BACKGROUND_BURST;
use crate::store::{Query, Store};

/// A terabyte in three days.
const BYTES_PER_SECOND: u64 = 4 << 20;
const STEP_BYTES: usize = 512 << 10;

/// The rest between two passes is this many times as long as the pass, within the bounds below.
const REST_FACTOR: u32 = 10;
const SHORTEST_REST: Duration = Duration::from_secs(30);
const LONGEST_REST: Duration = Duration::from_secs(24 * 3600);

pub(super) async fn run(store: Store) {
    let (throttle, mut rest) = (RateLimit::new(BYTES_PER_SECOND, BACKGROUND_BURST), SHORTEST_REST);
    loop {
        sleep(rest).await;
        let started = Instant::now();
        for segment in store.segments() {
            let (mut next, end) = (EntryId(0), store.stored_end(segment));
            while next < end.min(store.stored_end(segment)) {
                let entries = store.read(Query::entries(segment, next..end, STEP_BYTES)).await.unwrap_or_default();
                next += entries.len().max(1) as u64;
                // A tiny entry may cost a whole block.
                throttle
                    .pay(BLOCK_BYTES + entries.iter().map(|entry| entry.size_bytes().max(BLOCK_BYTES)).sum::<usize>())
                    .await;
            }
        }
        rest = (started.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::tests::{Machine, entries, flip_near, segment, until};

    #[tokio::test(start_paused = true)]
    async fn rot_that_nobody_reads_is_found() {
        let mut machine = Machine::new(0);
        let store = machine.start().await;
        store.put([entries(segment(1), 0..30), entries(segment(2), 0..30), entries(segment(3), 0..30)].concat()).await;
        flip_near(&machine.disk, ".extent", b"<1/messages/0:0>", 100);
        flip_near(&machine.disk, ".extent", b"<3/messages/0:29>", 100);
        let _scrubbing = tidelog_env::spawn(run(store.clone()));
        until(async || store.unsound_segments() == [segment(1), segment(3)].into()).await;
    }
}
