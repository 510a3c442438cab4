//! Fetches the blocks that a replay is about to ask for.
//!
//! Requests do not say who sends them, so a replay is recognised by its trail: a read of the block that follows one
//! which was read lately. The longer the trail, the further ahead it is worth going. A reader that jumps leaves none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join, join_all};
use parking_lot::Mutex;
use tidelog_env::Task;
use tidelog_metadata::{Catalog, ReadManifests};
use tidelog_proto::{Offset, PartitionId, SegmentId};
use tokio::time::Instant;

use super::format::{BLOCK_BYTES, Block, Index};
use super::parts::{Parts, Tiered};

/// Enough to keep 1 GB/s flowing from a store that takes 50 ms to answer.
const FURTHEST_BLOCKS: usize = 16;

const TRAILS: usize = 256;

/// A replay that has not moved on for this long no longer counts when the cache is shared out.
const ACTIVE_FOR: Duration = Duration::from_secs(5);

pub(super) struct ReadAhead {
    /// How many blocks all replays together may be ahead: half the cache, so that none is evicted before its turn.
    budget_blocks: usize,
    /// Least recently used first.
    trails: Mutex<VecDeque<Trail>>,
}

struct Trail {
    partition: PartitionId,
    /// Where the block after the last one read begins.
    reached: Offset,
    steps: u32,
    moved_at: Instant,
    _fetching: Option<Task>,
}

impl ReadAhead {
    pub(super) fn new(cache_bytes: usize) -> Self {
        Self { budget_blocks: cache_bytes / 2 / BLOCK_BYTES as usize, trails: Mutex::default() }
    }

    pub(super) fn handle_read(
        &self,
        parts: &Parts,
        catalog: &Arc<Catalog>,
        tiered: &Tiered,
        index: &Index,
        block: &Block,
    ) {
        let (partition, now) = (tiered.name.segment.partition, Instant::now());
        let is_last = block.bytes.end == index.checkpoint().start;
        let reached = if is_last { tiered.seal.next_offset } else { block.offsets.end };
        let mut trails = self.trails.lock();
        let ending_at =
            |offset| trails.iter().position(|trail| (trail.partition, trail.reached) == (partition, offset));
        let steps = match (ending_at(block.offsets.start), ending_at(reached)) {
            (Some(followed), _) => trails.remove(followed).map_or(0, |trail| trail.steps + 1),
            (None, Some(_)) => return,
            (None, None) => 0,
        };

        let others = trails.iter().filter(|trail| trail.steps > 0 && now < trail.moved_at + ACTIVE_FOR).count();
        let count = (2 * steps as usize).min(FURTHEST_BLOCKS).min(self.budget_blocks / (others + 1));
        let _fetching = (count > 0).then(|| {
            let here = first_blocks(index.blocks().filter(|later| later.bytes.start >= block.bytes.end), count);
            let left =
                if here.last().unwrap_or(block).bytes.end == index.checkpoint().start { count - here.len() } else { 0 };
            tidelog_env::spawn(fetch(parts.clone(), catalog.clone(), *tiered, here, left))
        });
        if trails.len() == TRAILS {
            trails.pop_front();
        }
        trails.push_back(Trail { partition, reached, steps, moved_at: now, _fetching });
    }
}

/// As many as take the room of `count` usual blocks. One large entry makes a larger block.
fn first_blocks(blocks: impl Iterator<Item = Block>, count: usize) -> Vec<Block> {
    let fitting = blocks.scan(count as u64 * BLOCK_BYTES, |room, block| {
        *room = room.checked_sub(block.size_bytes().max(BLOCK_BYTES))?;
        Some(block)
    });
    fitting.collect()
}

/// Gets the blocks `here` into the cache, and the first `count` of the segments that follow.
async fn fetch(parts: Parts, catalog: Arc<Catalog>, tiered: Tiered, here: Vec<Block>, count: usize) {
    let parts = &parts;
    let beginnings = async {
        let shares = following(parts, catalog, &tiered, count).await.into_iter().scan(count, |left, tiered| {
            let share = (*left).min(tiered.object.size_bytes.div_ceil(BLOCK_BYTES) as usize);
            *left -= share;
            (share > 0).then_some((tiered, share))
        });
        let beginning = |(tiered, share)| async move {
            if let Ok(index) = parts.index(&tiered).await {
                fetch_blocks(parts, &tiered, first_blocks(index.blocks(), share)).await;
            }
        };
        join_all(shares.map(beginning)).await
    };
    join(fetch_blocks(parts, &tiered, here), beginnings).await;
}

/// Up to `most` tiered segments after `tiered`, whether the catalog or a manifest has them.
async fn following(parts: &Parts, catalog: Arc<Catalog>, tiered: &Tiered, most: usize) -> Vec<Tiered> {
    let (next, mut found) = (SegmentId { number: tiered.name.segment.number + 1, ..tiered.name.segment }, Vec::new());
    for segment in catalog.log_from(next).take(most) {
        let Ok(listed) = parts.listed(segment, next.number, most - found.len()).await else { break };
        found.extend(listed.segments);
    }
    found.iter().map_while(|segment| Tiered::new(&catalog, segment)).collect()
}

/// A failure is left for the reader to meet.
async fn fetch_blocks(parts: &Parts, tiered: &Tiered, blocks: Vec<Block>) {
    join_all(blocks.into_iter().map(|block| async move { drop(parts.get(tiered, &block.bytes).await) })).await;
}
