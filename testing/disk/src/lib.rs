//! A disk in memory that crashes, rots, fails and fills up on request, the same way for the same seed.
//!
//! A job runs at once and on the caller's thread, and its future completes after a latency. Until then a crash may undo
//! any suffix of its calls. A job that changes something and completes settles all earlier jobs too, since it may have
//! built on them. Calls made outside a job are settled at once.

#[cfg(test)]
mod tests;
mod volume;

use std::any::Any;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tidelog_env::Job;
use tidelog_env::disk::{Access, BLOCK_BYTES, Disk, File};

use self::volume::{Edit, Inode, SECTOR_BYTES, Sector, View, Volume};

/// A kind of call that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// [`File::read_at`].
    Read,
    /// [`File::write_at`], which then writes nothing.
    Write,
    /// [`File::flush`], which then loses a random share of the file's unflushed writes.
    Flush,
}

/// The disk. Clones are the same disk.
#[derive(Clone)]
pub struct MemoryDisk(Arc<Mutex<State>>);

struct State {
    volume: Volume,
    dirs: BTreeSet<PathBuf>,
    locked: BTreeSet<PathBuf>,
    /// Rises with each crash, which ends the handles and locks from before it.
    boot: u64,
    in_job: bool,
    random: StdRng,
    latency: RangeInclusive<Duration>,
    capacity_bytes: u64,
    direct_io: bool,
    failures: [u32; 3],
    zeros: Sector,
}

impl MemoryDisk {
    /// An empty disk of 1 TiB, with direct I/O and no latency.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            volume: Volume::default(),
            dirs: BTreeSet::new(),
            locked: BTreeSet::new(),
            boot: 0,
            in_job: false,
            random: StdRng::seed_from_u64(seed),
            latency: Duration::ZERO..=Duration::ZERO,
            capacity_bytes: 1 << 40,
            direct_io: true,
            failures: [0; 3],
            zeros: Arc::new([0; SECTOR_BYTES]),
        })))
    }

    /// Makes each job take a random time in this range.
    pub fn set_latency(&self, latency: RangeInclusive<Duration>) {
        self.0.lock().latency = latency;
    }

    /// Makes writes fail with `StorageFull` where they would take the disk past this size. Holes take no space.
    pub fn set_capacity(&self, capacity_bytes: u64) {
        self.0.lock().capacity_bytes = capacity_bytes;
    }

    /// Sets what [`File::is_direct`] says. Misaligned calls on [`Access::Direct`] files are refused either way.
    pub fn set_direct_io(&self, supported: bool) {
        self.0.lock().direct_io = supported;
    }

    /// Makes the next `count` calls of a kind fail, in place of any failures of that kind still to come.
    pub fn fail_next(&self, kind: Failure, count: u32) {
        self.0.lock().failures[kind as usize] = count;
    }

    /// A power cut: what [`MemoryDisk::crash_process`] does, and a random share of what is not flushed is lost.
    pub fn crash(&self) {
        self.crash_process();
        let State { volume, random, .. } = &mut *self.0.lock();
        volume.tear(None, random);
    }

    /// A killed process: its jobs stop at a random call, and its handles and locks end. What it has written and not
    /// flushed can be read, and can still be lost.
    pub fn crash_process(&self) {
        let state = &mut *self.0.lock();
        state.volume.interrupt(&mut state.random);
        state.boot += 1;
        state.locked.clear();
    }

    /// Replaces the disk with an empty one.
    pub fn wipe(&self) {
        self.crash_process();
        let mut state = self.0.lock();
        state.volume = Volume::default();
        state.dirs.clear();
    }

    /// Every file and its size, in order of path.
    pub fn files(&self) -> Vec<(PathBuf, u64)> {
        let size_bytes = |file: &Inode| file.lock()[View::Live as usize].size_bytes;
        self.0.lock().volume.names().iter().map(|(path, file)| (path.clone(), size_bytes(file))).collect()
    }

    /// The space that the files take.
    pub fn used_bytes(&self) -> u64 {
        self.0.lock().volume.used_bytes()
    }

    /// How many calls have changed or flushed something.
    pub fn writes(&self) -> u64 {
        self.0.lock().volume.calls()
    }

    /// Durably flips bit `bit % 8` of byte `bit / 8`, if the file reaches that far.
    pub fn flip_bit(&self, path: &Path, bit: u64) -> io::Result<()> {
        let mut state = self.0.lock();
        let (file, zeros, byte) = (state.find(path)?, state.zeros.clone(), bit / 8);
        state.volume.damage(&file, |content| {
            if byte < content.size_bytes {
                let sector = content.sectors.entry(byte / SECTOR_BYTES as u64).or_insert_with(|| zeros.clone());
                Arc::make_mut(sector)[byte as usize % SECTOR_BYTES] ^= 1 << (bit % 8);
            }
        });
        Ok(())
    }

    /// Durably cuts a file to at most `size_bytes`.
    pub fn truncate(&self, path: &Path, size_bytes: u64) -> io::Result<()> {
        let mut state = self.0.lock();
        let file = state.find(path)?;
        state.volume.damage(&file, |content| content.resize(content.size_bytes.min(size_bytes)));
        Ok(())
    }

    fn change<T>(&self, call: impl FnOnce(&mut State) -> io::Result<T>) -> io::Result<T> {
        let mut state = self.0.lock();
        let before = state.volume.calls();
        let result = call(&mut state);
        if !state.in_job && state.volume.calls() > before {
            state.volume.settle(u64::MAX);
        }
        result
    }

    fn handle(&self, state: &State, file: Inode, access: Access) -> Arc<dyn File> {
        let direct = access == Access::Direct && state.direct_io;
        Arc::new(MemoryFile { disk: self.clone(), boot: state.boot, file, access, direct })
    }
}

impl State {
    fn find(&self, path: &Path) -> io::Result<Inode> {
        self.volume.names().get(path).cloned().ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn find_dir(&self, dir: &Path) -> io::Result<()> {
        if self.dirs.contains(dir) { Ok(()) } else { Err(ErrorKind::NotFound.into()) }
    }

    fn available_bytes(&self) -> u64 {
        self.capacity_bytes.saturating_sub(self.volume.used_bytes())
    }

    fn inject(&mut self, kind: Failure) -> io::Result<()> {
        let Some(left) = self.failures[kind as usize].checked_sub(1) else { return Ok(()) };
        self.failures[kind as usize] = left;
        Err(io::Error::other("simulated input/output error"))
    }
}

impl Disk for MemoryDisk {
    fn run(&self, job: Job) -> BoxFuture<'static, ()> {
        let before = {
            let mut state = self.0.lock();
            state.in_job = true;
            state.volume.calls()
        };
        job();
        let state = &mut *self.0.lock();
        state.in_job = false;
        let (disk, boot, after) = (self.clone(), state.boot, state.volume.calls());
        let latency = state.random.random_range(state.latency.clone());
        Box::pin(async move {
            if latency.is_zero() {
                tokio::task::yield_now().await
            } else {
                tokio::time::sleep(latency).await
            }
            // The caller died in the crash, even if its task has not been dropped yet.
            if disk.0.lock().boot != boot {
                std::future::pending::<()>().await;
            }
            if after > before {
                disk.0.lock().volume.settle(after);
            }
        })
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.0.lock().dirs.extend(dir.ancestors().map(Path::to_owned));
        Ok(())
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let state = self.0.lock();
        state.find_dir(dir)?;
        let children = state.volume.names().keys().chain(&state.dirs).filter(|path| path.parent() == Some(dir));
        let names: BTreeSet<_> = children.filter_map(|path| path.file_name()).collect();
        Ok(names.into_iter().map(|name| name.to_string_lossy().into_owned()).collect())
    }

    fn create(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        self.change(|state| {
            state.find_dir(path.parent().unwrap_or(path))?;
            let existing = state.find(path).ok();
            let file = existing.clone().unwrap_or_default();
            match existing {
                Some(file) => state.volume.call(vec![Edit::Resize { file, size_bytes: 0 }]),
                None => state.volume.name(file.clone(), path, Some(path)),
            }
            Ok(self.handle(state, file, access))
        })
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let state = self.0.lock();
        Ok(self.handle(&state, state.find(path)?, access))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change(|state| state.find(from).map(|file| state.volume.name(file, from, Some(to))))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.change(|state| state.find(path).map(|file| state.volume.name(file, path, None)))
    }

    fn flush_dir(&self, dir: &Path) -> io::Result<()> {
        self.change(|state| state.find_dir(dir).map(|()| state.volume.call(vec![Edit::FlushDir { dir: dir.into() }])))
    }

    fn lock(&self, dir: &Path) -> io::Result<Box<dyn Any + Send + Sync>> {
        let mut state = self.0.lock();
        state.find_dir(dir)?;
        if !state.locked.insert(dir.to_owned()) {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(Box::new(Lock { disk: self.clone(), boot: state.boot, dir: dir.to_owned() }))
    }

    fn available_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(self.0.lock().available_bytes())
    }
}

struct Lock {
    disk: MemoryDisk,
    boot: u64,
    dir: PathBuf,
}

impl Drop for Lock {
    fn drop(&mut self) {
        let mut state = self.disk.0.lock();
        if state.boot == self.boot {
            state.locked.remove(&self.dir);
        }
    }
}

struct MemoryFile {
    disk: MemoryDisk,
    boot: u64,
    file: Inode,
    access: Access,
    direct: bool,
}

impl MemoryFile {
    fn call<T>(&self, call: impl FnOnce(&mut State) -> io::Result<T>) -> io::Result<T> {
        self.disk.change(|state| {
            if state.boot == self.boot { call(state) } else { Err(io::Error::other("opened before a crash")) }
        })
    }

    fn check_alignment(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let aligned = (bytes.as_ptr().addr() | bytes.len() | position as usize).is_multiple_of(BLOCK_BYTES);
        if aligned || self.access == Access::Buffered {
            return Ok(());
        }
        Err(io::Error::new(ErrorKind::InvalidInput, "direct I/O that is not aligned"))
    }
}

/// Splits a transfer by sector: the sector's index, the part of the sector, and the part of the caller's buffer.
fn pieces(position: u64, length: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (at, start) = (position + done as u64, done);
        let within = at as usize % SECTOR_BYTES;
        let count = (SECTOR_BYTES - within).min(length - done);
        done += count;
        (count > 0).then_some((at / SECTOR_BYTES as u64, within..within + count, start..done))
    })
}

impl File for MemoryFile {
    fn size_bytes(&self) -> io::Result<u64> {
        self.call(|_| Ok(self.file.lock()[View::Live as usize].size_bytes))
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.check_alignment(buffer, position)?;
        self.call(|state| {
            state.inject(Failure::Read)?;
            let content = &self.file.lock()[View::Live as usize];
            if position + buffer.len() as u64 > content.size_bytes {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            for (index, within, part) in pieces(position, buffer.len()) {
                buffer[part].copy_from_slice(&content.sectors.get(&index).unwrap_or(&state.zeros)[within]);
            }
            Ok(())
        })
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.check_alignment(bytes, position)?;
        self.call(|state| {
            state.inject(Failure::Write)?;
            let (mut edits, mut added_bytes) = (Vec::new(), 0);
            for (index, within, part) in pieces(position, bytes.len()) {
                let old = self.file.lock()[View::Live as usize].sectors.get(&index).cloned();
                added_bytes += if old.is_none() { SECTOR_BYTES as u64 } else { 0 };
                let mut sector = old.unwrap_or_else(|| state.zeros.clone());
                if sector[within.clone()] != bytes[part.clone()] {
                    Arc::make_mut(&mut sector)[within].copy_from_slice(&bytes[part.clone()]);
                }
                edits.push(Edit::Write { file: self.file.clone(), index, sector, end: position + part.end as u64 });
            }
            if added_bytes > state.available_bytes() {
                return Err(ErrorKind::StorageFull.into());
            }
            state.volume.call(edits);
            Ok(())
        })
    }

    fn resize(&self, size_bytes: u64) -> io::Result<()> {
        self.call(|state| {
            state.volume.call(vec![Edit::Resize { file: self.file.clone(), size_bytes }]);
            Ok(())
        })
    }

    fn flush(&self) -> io::Result<()> {
        self.call(|state| {
            state.inject(Failure::Flush).inspect_err(|_| state.volume.tear(Some(&self.file), &mut state.random))?;
            state.volume.call(vec![Edit::Flush { file: self.file.clone() }]);
            Ok(())
        })
    }

    fn is_direct(&self) -> bool {
        self.direct
    }
}
