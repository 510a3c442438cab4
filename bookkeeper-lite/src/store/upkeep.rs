//! Background work that wins space back and keeps an extent ready. All of it can be cut short by a crash.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use tidelog_env::disk::{self, Access, AlignedBuf, UNFINISHED_SUFFIX};
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::bookie::v1::AppendResult;
use tokio::time::{Instant, sleep, timeout};

use super::files::{self, BALLAST, SPARE_SUFFIX};
use super::flush::BLOCK;
use super::state::Extent;
use super::writer::Chore;
use super::{Query, Source, Store};

/// How often the file system's free space is looked at when nothing else happens.
const TICK: Duration = Duration::from_secs(1);

const MOVE_BYTES: usize = 1 << 20;
const MAX_BALLAST_BYTES: u64 = 1 << 20;

/// A move leaves padding and a marker in up to two extents. It must win more than that, or moves would never end.
const LEAST_GAIN_BYTES: u64 = 5 * BLOCK;

// While appends pause, zeros are written in pieces that the next one would hardly wait for, at about 40 MB/s.
const PIECE_BYTES: u64 = 512 << 10;
const PIECE_PAUSE: Duration = Duration::from_millis(10);

/// While appends go on, zeros only keep pace with the open extent, and in pieces so large that few appends meet one.
const BUSY_PIECE_BYTES: u64 = 4 << 20;

/// Above this rate, zeros would take bandwidth that appends need, and would not be ready in time either.
const QUIET_BYTES_PER_SECOND: f64 = 32e6;

impl Store {
    /// Reclaims dead extents and idle buffers, and empties mostly dead extents.
    pub(super) async fn win_space(&self) -> io::Result<()> {
        // Each is tried once, so that one with a damaged entry does not hold up the rest.
        let mut tried = BTreeSet::new();
        let mut released_at = Instant::now();
        loop {
            if released_at.elapsed() >= TICK {
                AlignedBuf::release_unused();
                released_at = Instant::now();
            }
            // No move is under way here.
            self.shared.state.lock().space.pledge(0);
            if self.shared.state.lock().extents.values().any(|extent| is_closed(extent) && extent.live_entries == 0) {
                self.chore(Chore::Reclaim).await.ok();
            }
            self.measure().await?;
            if !self.shared.state.lock().has_resumed {
                timeout(TICK, self.shared.upkeep.notified()).await.ok();
            } else if let Some(extent) = self.most_worth_emptying(&mut tried) {
                self.move_out(extent).await;
            } else if !self.wants_open_extent_back() || self.chore(Chore::CloseExtent).await.is_err() {
                tried.clear();
                timeout(TICK, self.shared.upkeep.notified()).await.ok();
            }
        }
    }

    pub(super) async fn measure(&self) -> io::Result<()> {
        let available_bytes = self.shared.on_disk(|disk, dir| disk.available_bytes(dir)).await?;
        let mut state = self.shared.state.lock();
        let was_writable = state.space.is_writable();
        state.measure(&self.shared.config, available_bytes);
        if was_writable != state.space.is_writable() {
            self.shared.changed.notify_one();
        }
        Ok(())
    }

    /// The closed extent with the least to move, of those that have not been `tried`. The less space is left, the less
    /// a move has to win. One that could not be finished is not begun, since it would only use up the reserve.
    fn most_worth_emptying(&self, tried: &mut BTreeSet<u64>) -> Option<u64> {
        let state = self.shared.state.lock();
        let quarters = if state.space.is_tight() { 3 } else { 1 };
        let is_worth_it = |extent: &Extent| {
            extent.live_bytes * 4 < extent.end * quarters
                || (!state.space.is_writable() && extent.garbage_bytes() >= LEAST_GAIN_BYTES.max(extent.end / 16))
        };
        tried.retain(|number| state.extents.contains_key(number));
        let untried = state.extents.values().filter(|extent| is_closed(extent) && !tried.contains(&extent.id.number));
        let best = untried.filter(|extent| is_worth_it(extent)).min_by_key(|extent| extent.live_bytes)?;
        (state.space.affords_move(best.move_bytes()) && tried.insert(best.id.number)).then_some(best.id.number)
    }

    /// What a read-only store still takes may never fill its open extent, and only a closed one is won back.
    fn wants_open_extent_back(&self) -> bool {
        let state = self.shared.state.lock();
        let is_worth_it = |open: &Extent| {
            open.garbage_bytes() >= LEAST_GAIN_BYTES.max(self.shared.config.extent_bytes / 4)
                && state.space.affords_move(open.move_bytes())
        };
        !state.space.is_writable() && state.open_extent().is_some_and(is_worth_it)
    }

    /// Writes an extent's live entries again. What cannot be read stays, until repair replaces it.
    async fn move_out(&self, extent: u64) {
        let pledge_the_rest = || {
            let mut state = self.shared.state.lock();
            let size_bytes = state.extents.get(&extent).map_or(0, Extent::move_bytes);
            state.space.pledge(size_bytes);
        };
        pledge_the_rest();
        let runs = self.shared.state.lock().runs_in(extent);
        let (mut entries, mut size_bytes) = (Vec::new(), 0);
        for (segment, run) in runs.into_iter().filter(|(_, run)| !run.damaged) {
            let mut next = run.first;
            while let Ok(read) = self.read(Query::entries(segment, next..run.end, MOVE_BYTES)).await
                && !read.is_empty()
            {
                next += read.len() as u64;
                size_bytes += read.iter().map(Entry::size_bytes).sum::<usize>();
                entries.extend(read);
                if size_bytes >= MOVE_BYTES {
                    size_bytes = 0;
                    if !self.write_again(std::mem::take(&mut entries)).await {
                        return;
                    }
                    pledge_the_rest();
                }
            }
        }
        self.write_again(entries).await;
    }

    /// Returns whether there was room.
    async fn write_again(&self, entries: Vec<Entry>) -> bool {
        self.shared.metrics.moved_bytes.inc_by(entries.iter().map(|entry| entry.size_bytes() as u64).sum());
        let results = self.append(entries.into_iter().map(|entry| (entry, Source::Move)).collect()).await.await;
        results.is_ok_and(|results| !results.contains(&AppendResult::ReadOnly))
    }

    /// Keeps the ballast and one spare extent in stock, while there is room for them.
    pub(super) async fn stock_up(&self) -> io::Result<()> {
        loop {
            let (wants_ballast, wants_spare) = {
                let state = self.shared.state.lock();
                (
                    !state.has_ballast && state.space.is_writable(),
                    state.spares.is_empty() && state.space.affords_spare(0),
                )
            };
            let result = match (wants_ballast, wants_spare) {
                (true, _) => self.write_ballast().await,
                (_, true) => self.write_spare().await,
                _ => Ok(()),
            };
            match result {
                Ok(()) if wants_ballast => {}
                Err(error) if !files::is_full(&error) => return Err(error),
                _ => sleep(TICK).await,
            }
        }
    }

    async fn write_ballast(&self) -> io::Result<()> {
        let zeros = vec![0; (self.shared.config.extent_bytes / 2).min(MAX_BALLAST_BYTES) as usize];
        self.shared.on_disk(move |disk, dir| disk::replace_file(disk, dir, BALLAST, &zeros)).await?;
        self.shared.state.lock().has_ballast = true;
        Ok(())
    }

    /// Flushing blocks that were written before costs far less than flushing fresh ones.
    async fn write_spare(&self) -> io::Result<()> {
        let name = format!("{:016x}{SPARE_SUFFIX}", self.shared.env.random.next_u64());
        let path = self.shared.config.dir.join(&name);
        let unfinished = path.with_added_extension(&UNFINISHED_SUFFIX[1..]);
        let filled = self.fill_with_zeros(unfinished.clone()).await;
        let is_complete = matches!(filled, Ok(true));
        let finish = move |disk: &dyn disk::Disk| match is_complete {
            true => disk.rename(&unfinished, &path),
            false => files::remove(disk, &unfinished),
        };
        self.shared.env.on_disk(finish).await?;
        self.shared.state.lock().spares.extend(is_complete.then_some(name));
        filled.map(drop)
    }

    /// Returns false if space has become too short to go on.
    async fn fill_with_zeros(&self, path: std::path::PathBuf) -> io::Result<bool> {
        let file = self.shared.env.on_disk(move |disk| disk.create(&path, Access::Direct)).await?;
        let size_bytes = self.shared.config.extent_bytes;
        let mut position = 0;
        while position < size_bytes {
            let (started, written_before) = (Instant::now(), self.shared.metrics.written_bytes.get());
            sleep(PIECE_PAUSE).await;
            if !self.shared.state.lock().space.affords_spare(0) {
                return Ok(false);
            }
            let written_bytes = self.shared.metrics.written_bytes.get() - written_before;
            if written_bytes as f64 > QUIET_BYTES_PER_SECOND * started.elapsed().as_secs_f64() {
                sleep(TICK).await;
                continue;
            }
            let room_bytes =
                self.shared.state.lock().open_extent().map_or(0, |open| open.size_bytes.saturating_sub(open.end));
            let piece_bytes = match size_bytes - position {
                missing_bytes if written_bytes == 0 => missing_bytes.min(PIECE_BYTES),
                missing_bytes if missing_bytes + BUSY_PIECE_BYTES > room_bytes => missing_bytes.min(BUSY_PIECE_BYTES),
                _ => continue,
            };
            let file = file.clone();
            let write = move |_: &_| {
                file.write_at(&AlignedBuf::zeroed(piece_bytes as usize), position)?;
                file.flush()
            };
            self.shared.env.on_disk(write).await?;
            position += piece_bytes;
        }
        Ok(true)
    }
}

fn is_closed(extent: &Extent) -> bool {
    extent.layout.is_some()
}
