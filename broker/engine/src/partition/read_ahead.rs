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
use parking_lot::Mutex;
use tidelog_env::Task;
use tidelog_proto::entry::Entry;
use tidelog_proto::{EntryId, Offset, SegmentId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout};

/// What is asked of a bookie at once. Pieces of this size stay in the processor's cache from one copy to the next.
const PIECE_BYTES: usize = 1 << 20;

/// A piece of larger entries than were expected is cut here. An entry that is larger still ends the reading ahead, which
/// would take too much memory.
const LARGEST_PIECE_BYTES: usize = 2 * PIECE_BYTES;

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
    /// The entry before them. A fetch may have had no room for it, or for all of its messages, and so ask for it again.
    last_given: Option<Entry>,
    at_hand: VecDeque<Entry>,
    pieces: mpsc::Receiver<Vec<Entry>>,
    _reading: Task,
    _place: OwnedSemaphorePermit,
}

impl Trail {
    fn leads_to(&self, (segment, offset): (SegmentId, Offset)) -> bool {
        let last_given = self.ahead.as_ref().and_then(|ahead| ahead.last_given.as_ref());
        let earliest = last_given.map_or(self.reached.1, |entry| entry.header.contents.first_offset);
        segment == self.reached.0 && (earliest..=self.reached.1).contains(&offset)
    }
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
            Some(ahead) => ahead.take(offset, limits).await,
            None => Vec::new(),
        };
        if entries.is_empty() {
            ahead = None;
            entries = read(ReadFrom::Offset(offset), end, limits).await?;
        }
        let Some(last) = entries.last().filter(|last| last.header.entry + 1 < end) else { return Ok(entries) };
        if ahead.is_none() && size_bytes(&entries) < LARGE_BYTES {
            return Ok(entries);
        }
        if ahead.is_none() && is_followed {
            let place = self.readers.clone().try_acquire_owned().ok();
            ahead = place.map(|place| Ahead::start(last.header.entry + 1..end, piece_entries(&entries), read, place));
        }
        if let Some(ahead) = &mut ahead {
            ahead.last_given = Some(last.clone());
        }
        let reached = (segment, last.header.contents.next_offset);
        self.leave_trail(Trail { reached, moved_at: Instant::now(), ahead });
        Ok(entries)
    }

    fn take_trail(&self, sought: (SegmentId, Offset)) -> Option<Trail> {
        let mut trails = self.trails.lock();
        trails.retain(|trail| trail.moved_at.elapsed() < PATIENCE);
        let place = trails.iter().rposition(|trail| trail.leads_to(sought))?;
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
    fn start<Reading, E>(
        entries: Range<EntryId>,
        piece_entries: u64,
        read: impl Fn(ReadFrom, EntryId, ReadLimits) -> Reading + Send + 'static,
        _place: OwnedSemaphorePermit,
    ) -> Self
    where
        Reading: Future<Output = Result<Vec<Entry>, E>> + Send + 'static,
        E: Send + 'static,
    {
        let (ready, pieces) = mpsc::channel(PIECES_READY);
        let read_piece = move |Range { start, end }| {
            let reading = read(ReadFrom::Entry(start), end, ReadLimits::bytes(LARGEST_PIECE_BYTES));
            // A task of its own, so that it is not timed out while the reader takes its time.
            tidelog_env::spawn(async move { reading.await.ok() })
        };
        let _reading = tidelog_env::spawn(read_pieces(entries, piece_entries, read_piece, ready));
        Self { last_given: None, at_hand: VecDeque::new(), pieces, _reading, _place }
    }

    /// The entries from `offset` on within `limits`, and at least one unless the reading has ended.
    async fn take(&mut self, offset: Offset, limits: ReadLimits) -> Vec<Entry> {
        if let Some(again) = self.last_given.take().filter(|last| offset < last.header.contents.next_offset) {
            self.at_hand.push_front(again);
        }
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

/// Sends `left` to `ready` in order. Only entries' numbers are known in advance, so a piece is so many of them.
async fn read_pieces(
    mut left: Range<EntryId>,
    mut count: u64,
    read: impl Fn(Range<EntryId>) -> Task<Option<Vec<Entry>>>,
    ready: mpsc::Sender<Vec<Entry>>,
) {
    let mut under_way = VecDeque::new();
    loop {
        while under_way.len() < PIECES_UNDER_WAY && !left.is_empty() {
            let end = left.end.min(left.start + count);
            under_way.push_back((read(std::mem::replace(&mut left.start, end)..end), end));
        }
        let Some((reading, end)) = under_way.pop_front() else { return };
        let Ok(Some(piece)) = reading.await else { return };
        let Some(reached) = piece.last().map(|last| last.header.entry + 1) else { return };
        if reached < end {
            under_way.push_front((read(reached..end), end));
        }
        count = piece_entries(&piece);
        let is_too_large = size_bytes(&piece) > LARGEST_PIECE_BYTES;
        if !matches!(timeout(PATIENCE, ready.send(piece)).await, Ok(Ok(()))) || is_too_large {
            return;
        }
    }
}

/// How many entries like these make a piece.
fn piece_entries(like: &[Entry]) -> u64 {
    (PIECE_BYTES * like.len() / size_bytes(like)).max(1) as u64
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

    /// What a replay has cost.
    #[derive(Default)]
    struct Cost {
        /// Reads that the reader had to wait for.
        waits: AtomicUsize,
        entries_read: AtomicUsize,
    }

    /// Reads a segment whose entries have one message each, and these sizes in KiB. Reading ahead fails at `bad`.
    /// Like a fetch, it fills answers of 1 MiB, and leaves an entry that does not fit for the next. Returns its `Cost`.
    async fn replay(sizes: Vec<usize>, bad: Option<u64>) -> (usize, usize) {
        const ANSWER_BYTES: usize = 1 << 20;

        let entry = |(number, size): (u64, usize)| {
            let contents =
                Contents { first_offset: Offset(number), next_offset: Offset(number + 1), ..Default::default() };
            Entry::new(SEGMENT, EntryId(number), 0, contents, vec![0; size << 10].into())
        };
        let (stored, cost) = (Arc::new((0..).zip(sizes).map(entry).collect::<Vec<_>>()), Arc::new(Cost::default()));
        let (read_ahead, end) = (ReadAhead::default(), EntryId(stored.len() as u64));
        let (mut next, mut room_bytes) = (0, ANSWER_BYTES);
        while next < end.0 {
            let (stored, cost) = (stored.clone(), cost.clone());
            let bookie = move |from, end: EntryId, limits: ReadLimits| {
                let (first, fails) = match from {
                    ReadFrom::Entry(first) => (first.0, bad.is_some_and(|bad| (first.0..end.0).contains(&bad))),
                    ReadFrom::Offset(first) => {
                        cost.waits.fetch_add(1, Relaxed);
                        (first.0, false)
                    }
                    ReadFrom::Time(_) => unreachable!(),
                };
                let mut entries = stored[first as usize..end.0 as usize].to_vec();
                while entries.len() > 1 && size_bytes(&entries) > limits.max_bytes {
                    entries.pop();
                }
                cost.entries_read.fetch_add(entries.len(), Relaxed);
                std::future::ready(if fails { Err(()) } else { Ok(entries) })
            };
            let limits = ReadLimits::bytes(room_bytes);
            let entries = read_ahead.read((SEGMENT, Offset(next)), end, limits, bookie).await.unwrap();
            assert!(entries.iter().zip(next..).all(|(entry, number)| entry.header.entry == EntryId(number)));
            let fits = size_bytes(&entries) <= room_bytes;
            assert!(fits || entries.len() == 1);
            if fits || room_bytes == ANSWER_BYTES {
                next += entries.len() as u64;
            }
            room_bytes = if fits { room_bytes - size_bytes(&entries) } else { ANSWER_BYTES };
        }
        assert_eq!(read_ahead.readers.available_permits(), READERS, "a reader at the end keeps no place");
        (cost.waits.load(Relaxed), cost.entries_read.load(Relaxed))
    }

    #[tokio::test]
    async fn a_replay_waits_for_its_first_reads_only_and_reads_each_entry_once() {
        assert_eq!(replay(vec![300; 200], None).await, (2, 200));
    }

    #[tokio::test]
    async fn so_does_one_of_entries_whose_sizes_jump() {
        assert_eq!(replay([300, 1000, 20, 990, 1000, 1000, 500, 20].repeat(25), None).await, (2, 200));
    }

    #[tokio::test]
    async fn nothing_is_skipped_where_entries_grow_or_a_read_fails() {
        assert!(replay([vec![10; 500], vec![700; 10], vec![3000; 3], vec![1; 50]].concat(), None).await.0 > 2);
        assert!(replay([vec![300; 20], vec![3000; 3], vec![1; 50]].concat(), None).await.0 > 2);
        assert!(replay(vec![300; 200], Some(77)).await.0 > 2);
    }
}
