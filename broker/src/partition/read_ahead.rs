//! Keeps a bookie's disk busy for a reader that works through a backlog.
//!
//! A fetch does not say who sends it, so such a reader is recognised by its trail: a large read that starts where
//! another has ended. Only confirmed entries are read ahead, and those never change. Whatever goes wrong ends the reading
//! ahead, and the plain read that follows reports it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bookkeeper_lite::{ReadFrom, ReadLimits};
use futures::StreamExt;
use parking_lot::Mutex;
use tidelog_env::Task;
use tidelog_proto::entry::Entry;
use tidelog_proto::{EntryId, Offset, SegmentId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout};

/// What is asked of a bookie at once. Pieces of this size stay in the processor's cache from one copy to the next.
const PIECE_BYTES: usize = 1 << 20;

const PIECES_UNDER_WAY: usize = 3;
const PIECES_READY: usize = 3;

/// More readers than this keep the disks busy between them.
const READERS: usize = 4;

const TRAILS: usize = 64;

/// A smaller read is of the tail, or of a reader that takes its time.
const LARGE_BYTES: usize = 256 << 10;

/// A reader that has not come back after this long has gone, or has reached the tail cache.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct ReadAhead {
    /// Oldest first.
    trails: Mutex<VecDeque<Trail>>,
    readers: Arc<Semaphore>,
}

struct Trail {
    /// Where its last read has ended.
    reached: (SegmentId, Offset),
    moved_at: Instant,
    ahead: Option<Ahead>,
}

/// The entries that follow a trail's end.
struct Ahead {
    at_hand: VecDeque<Entry>,
    pieces: mpsc::Receiver<Vec<Entry>>,
    _reading: Task,
    _place: OwnedSemaphorePermit,
}

impl Default for ReadAhead {
    fn default() -> Self {
        Self { trails: Mutex::default(), readers: Arc::new(Semaphore::new(READERS)) }
    }
}

impl ReadAhead {
    /// What `read(ReadFrom::Offset(offset), end, limits)` gives, or fewer of those entries.
    pub(super) async fn read<Reading, E>(
        &self,
        (segment, offset): (SegmentId, Offset),
        end: EntryId,
        limits: ReadLimits,
        read: impl Fn(ReadFrom, EntryId, ReadLimits) -> Reading + Send + 'static,
    ) -> Result<Vec<Entry>, E>
    where
        Reading: Future<Output = Result<Vec<Entry>, E>> + Send + 'static,
        E: Send + 'static,
    {
        let trail = self.take_trail((segment, offset));
        let (is_followed, mut ahead) = (trail.is_some(), trail.and_then(|trail| trail.ahead));
        let mut entries = match &mut ahead {
            Some(ahead) => ahead.take(limits).await,
            None => Vec::new(),
        };
        if entries.is_empty() {
            ahead = None;
            entries = read(ReadFrom::Offset(offset), end, limits).await?;
        }
        let Some(last) = entries.last().map(|last| &last.header) else { return Ok(entries) };
        let size_bytes = size_bytes(&entries);
        if ahead.is_none() && size_bytes < LARGE_BYTES {
            return Ok(entries);
        }
        if ahead.is_none() && is_followed {
            let piece_entries = (PIECE_BYTES * entries.len()).div_ceil(size_bytes) as u64;
            let place = self.readers.clone().try_acquire_owned().ok();
            ahead = place.map(|place| Ahead::start(last.entry + 1..end, piece_entries, read, place));
        }
        self.leave_trail(Trail { reached: (segment, last.contents.next_offset), moved_at: Instant::now(), ahead });
        Ok(entries)
    }

    fn take_trail(&self, reached: (SegmentId, Offset)) -> Option<Trail> {
        let mut trails = self.trails.lock();
        trails.retain(|trail| trail.moved_at.elapsed() < PATIENCE);
        let place = trails.iter().position(|trail| trail.reached == reached)?;
        trails.remove(place)
    }

    fn leave_trail(&self, trail: Trail) {
        let mut trails = self.trails.lock();
        if trails.len() == TRAILS {
            trails.pop_front();
        }
        trails.push_back(trail);
    }
}

impl Ahead {
    /// Only entries' numbers are known in advance, so a piece is so many of them.
    fn start<Reading, E>(
        Range { start, end }: Range<EntryId>,
        piece_entries: u64,
        read: impl Fn(ReadFrom, EntryId, ReadLimits) -> Reading + Send + 'static,
        _place: OwnedSemaphorePermit,
    ) -> Self
    where
        Reading: Future<Output = Result<Vec<Entry>, E>> + Send + 'static,
        E: Send + 'static,
    {
        let (ready, pieces) = mpsc::channel(PIECES_READY);
        let read_piece = move |first: u64| {
            let count = piece_entries.min(end.0 - first);
            let reading =
                read(ReadFrom::Entry(EntryId(first)), EntryId(first + count), ReadLimits::bytes(2 * PIECE_BYTES));
            // A task of its own, so that it is not timed out while the reader takes its time.
            tidelog_env::spawn(async move { (reading.await, count) })
        };
        let _reading = tidelog_env::spawn(async move {
            let firsts = futures::stream::iter((start.0..end.0).step_by(piece_entries as usize));
            let mut arriving = firsts.map(read_piece).buffered(PIECES_UNDER_WAY);
            while let Some(Ok((Ok(piece), count))) = arriving.next().await {
                // Where entries have grown, the next piece would leave a gap, or take too much memory.
                let is_as_expected = piece.len() as u64 == count && size_bytes(&piece) <= 2 * PIECE_BYTES;
                if !matches!(timeout(PATIENCE, ready.send(piece)).await, Ok(Ok(()))) || !is_as_expected {
                    return;
                }
            }
        });
        Self { at_hand: VecDeque::new(), pieces, _reading, _place }
    }

    /// The next entries within `limits`, and at least one unless the reading has ended.
    async fn take(&mut self, limits: ReadLimits) -> Vec<Entry> {
        if self.at_hand.is_empty() {
            self.at_hand.extend(self.pieces.recv().await.into_iter().flatten());
        }
        let (mut taken, mut size_bytes, mut messages) = (Vec::new(), 0, 0);
        while let Some(entry) = self.at_hand.pop_front_if(|next| {
            let has_enough = limits.max_messages > 0 && messages >= limits.max_messages as u64;
            taken.is_empty() || (size_bytes + next.size_bytes() <= limits.max_bytes && !has_enough)
        }) {
            size_bytes += entry.size_bytes();
            messages += entry.header.contents.next_offset - entry.header.contents.first_offset;
            taken.push(entry);
        }
        taken
    }
}

fn size_bytes(entries: &[Entry]) -> usize {
    entries.iter().map(Entry::size_bytes).sum()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use tidelog_proto::entry::Contents;
    use tidelog_proto::{LogKind, PartitionId};

    use super::*;

    const SEGMENT: SegmentId = SegmentId { partition: PartitionId(1), log: LogKind::Messages, number: 0 };

    /// Reads a segment whose entries have one message each, and these sizes in KiB. Reading ahead fails at `bad`.
    /// Returns how many reads the reader had to wait for.
    async fn replay(sizes: Vec<usize>, bad: Option<u64>) -> usize {
        let entry = |(number, size): (u64, usize)| {
            let contents =
                Contents { first_offset: Offset(number), next_offset: Offset(number + 1), ..Default::default() };
            Entry::new(SEGMENT, EntryId(number), 0, contents, vec![0; size << 10].into())
        };
        let (stored, waited) =
            (Arc::new((0..).zip(sizes).map(entry).collect::<Vec<_>>()), Arc::new(AtomicUsize::new(0)));
        let (read_ahead, end, limits) =
            (ReadAhead::default(), EntryId(stored.len() as u64), ReadLimits::bytes(1 << 20));
        let mut next = 0;
        while next < end.0 {
            let (stored, waited) = (stored.clone(), waited.clone());
            let bookie = move |from, end: EntryId, limits: ReadLimits| {
                let (first, fails) = match from {
                    ReadFrom::Entry(first) => (first.0, bad.is_some_and(|bad| (first.0..end.0).contains(&bad))),
                    ReadFrom::Offset(first) => {
                        waited.fetch_add(1, Relaxed);
                        (first.0, false)
                    }
                    ReadFrom::Time(_) => unreachable!(),
                };
                let mut entries = stored[first as usize..end.0 as usize].to_vec();
                while entries.len() > 1 && size_bytes(&entries) > limits.max_bytes {
                    entries.pop();
                }
                std::future::ready(if fails { Err(()) } else { Ok(entries) })
            };
            let entries = read_ahead.read((SEGMENT, Offset(next)), end, limits, bookie).await.unwrap();
            assert!(entries.len() == 1 || size_bytes(&entries) <= limits.max_bytes);
            for entry in entries {
                assert_eq!(entry.header.entry, EntryId(next));
                next += 1;
            }
        }
        waited.load(Relaxed)
    }

    #[tokio::test]
    async fn a_replay_waits_for_its_first_two_reads_only() {
        assert_eq!(replay(vec![100; 200], None).await, 2);
    }

    #[tokio::test]
    async fn nothing_is_skipped_where_entries_grow_or_a_read_fails() {
        assert!(replay([vec![10; 500], vec![700; 10], vec![3000; 3], vec![1; 50]].concat(), None).await > 2);
        assert!(replay(vec![100; 200], Some(77)).await > 2);
    }
}
