//! The cache's disk: one file for each value, of which the oldest make room for new ones.
//!
//! The disk may fill up, fail or hang at any time, and that costs downloads and nothing else. This is why the tier is
//! not foyer's own, whose writer panics after a failed write. Nothing is flushed, since the cache starts empty.
//! Files are read and written past the page cache, which would be a second cache in memory, with no bound, whose
//! write-back stalls the flushes of others.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tidelog_env::disk::{Access, AlignedBuf, BLOCK_BYTES, Disk};
use tidelog_env::{Env, Task};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout};

use super::{DiskCache, directory};

/// A value counts as at least this large, which bounds the number of files and the memory of their index.
const LEAST_BYTES: usize = 64 << 10;

/// Reads under way. A disk that hangs holds no more threads than this.
const READS: usize = 16;

/// A read that takes longer is given up for a download.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// The least time between two warnings.
const WARNING_GAP: Duration = Duration::from_secs(60);

pub(super) struct Files {
    env: Env,
    dir: PathBuf,
    largest_value_bytes: usize,
    index: Mutex<Index>,
    writes: mpsc::UnboundedSender<Write>,
    /// Bounds `writes`, in bytes.
    waiting_room: Arc<Semaphore>,
    reads: Arc<Semaphore>,
    warned_at: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Index {
    /// Each key's file number, and what has become of its value.
    slots: BTreeMap<String, (u32, Content)>,
    last_number: u32,
}

impl Index {
    /// Does nothing if the key has been forgotten and given another file since.
    fn forget_file(&mut self, key: &str, number: u32) {
        if self.slots.get(key).is_some_and(|(current, _)| *current == number) {
            self.slots.remove(key);
        }
    }
}

#[derive(Clone)]
enum Content {
    Waiting(Bytes),
    Written { size_bytes: usize, checksum: u32 },
}

struct Write {
    key: String,
    number: u32,
    value: Bytes,
    _room: OwnedSemaphorePermit,
}

impl Files {
    /// An empty tier in a directory that is ready for it, and the task that writes to it.
    pub(super) fn start(
        env: &Env,
        DiskCache { dir, size_bytes }: DiskCache,
        largest_value_bytes: usize,
        waiting_bytes: usize,
    ) -> (Arc<Self>, Task) {
        let (writes, waiting) = mpsc::unbounded_channel();
        let files = Arc::new(Self {
            env: env.clone(),
            dir,
            largest_value_bytes,
            index: Mutex::default(),
            writes,
            waiting_room: Arc::new(Semaphore::new(waiting_bytes)),
            reads: Arc::new(Semaphore::new(READS)),
            warned_at: Mutex::default(),
        });
        let writer = Writer { files: files.clone(), on_disk: VecDeque::new(), free_bytes: size_bytes };
        (files, tidelog_env::spawn(writer.run(waiting)))
    }

    /// Has a value written, unless it is there already, is too large, or the disk is behind.
    pub(super) fn offer(&self, key: &str, value: &Bytes) {
        let mut index = self.index.lock();
        if value.len() > self.largest_value_bytes || index.slots.contains_key(key) {
            return;
        }
        let Ok(room) = self.waiting_room.clone().try_acquire_many_owned(footprint(value) as u32) else { return };
        let number = index.last_number.wrapping_add(1);
        index.last_number = number;
        index.slots.insert(key.to_owned(), (number, Content::Waiting(value.clone())));
        drop(self.writes.send(Write { key: key.to_owned(), number, value: value.clone(), _room: room }));
    }

    /// The value of `key`, if the disk has it and gives it back undamaged.
    pub(super) async fn read(&self, key: &str) -> Option<Bytes> {
        let (number, size_bytes, expected) = match self.index.lock().slots.get(key).cloned()? {
            (_, Content::Waiting(value)) => return Some(value),
            (number, Content::Written { size_bytes, checksum }) => (number, size_bytes, checksum),
        };
        let path = directory::file_path(&self.dir, number);
        let reading = async {
            let turn = self.reads.clone().acquire_owned().await.expect("the semaphore is never closed");
            let read = move |disk: &dyn Disk| {
                let (_turn, mut buffer) = (turn, AlignedBuf::to_overwrite(size_bytes));
                disk.open(&path, Access::Direct)?.read_at(&mut buffer, 0)?;
                let value = &buffer[..size_bytes];
                if checksum(value) == expected {
                    Ok(Bytes::copy_from_slice(value))
                } else {
                    Err(io::Error::other("a file does not match its checksum"))
                }
            };
            self.env.on_disk(read).await
        };
        let error = match timeout(READ_TIMEOUT, reading).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.index.lock().forget_file(key, number);
        // A file may make room for another just as it is about to be read.
        if error.kind() != io::ErrorKind::NotFound {
            self.warn(&error);
        }
        None
    }

    /// Its file stays until it is the oldest.
    pub(super) fn forget(&self, key: &str) {
        self.index.lock().slots.remove(key);
    }

    #[cfg(test)]
    pub(super) async fn wait_for_writes(&self) {
        let all = super::WAITING_VALUES * self.largest_value_bytes;
        drop(self.waiting_room.acquire_many(all as u32).await);
    }

    fn warn(&self, error: &io::Error) {
        let mut warned_at = self.warned_at.lock();
        if warned_at.is_none_or(|at| at.elapsed() >= WARNING_GAP) {
            *warned_at = Some(Instant::now());
            let dir = self.dir.display();
            tracing::warn!(%error, %dir, "the cache's disk has failed a call; what it lacks is read from the store");
        }
    }
}

/// Creates and removes the files, one at a time.
struct Writer {
    files: Arc<Files>,
    /// The key, number and footprint of each file that may exist, oldest first.
    on_disk: VecDeque<(String, u32, u64)>,
    free_bytes: u64,
}

impl Writer {
    async fn run(mut self, mut waiting: mpsc::UnboundedReceiver<Write>) {
        while let Some(write) = waiting.recv().await {
            if let Err(error) = self.write(&write).await {
                self.files.index.lock().forget_file(&write.key, write.number);
                self.files.warn(&error);
                // If others have filled the disk, the cache goes on turning over within the space that it has.
                drop(self.remove_oldest().await);
            }
        }
    }

    async fn write(&mut self, Write { key, number, value, .. }: &Write) -> io::Result<()> {
        let needed_bytes = footprint(value) as u64;
        while self.free_bytes < needed_bytes {
            self.remove_oldest().await?;
        }
        let (path, bytes) = (directory::file_path(&self.files.dir, *number), value.clone());
        let write = move |disk: &dyn Disk| {
            let mut buffer = AlignedBuf::zeroed(bytes.len());
            buffer[..bytes.len()].copy_from_slice(&bytes);
            let written = disk.create(&path, Access::Direct).and_then(|file| file.write_at(&buffer, 0));
            written.map(|()| checksum(&bytes)).inspect_err(|_| drop(disk.remove(&path)))
        };
        let checksum = self.files.env.on_disk(write).await?;
        self.free_bytes -= needed_bytes;
        self.on_disk.push_back((key.clone(), *number, needed_bytes));
        if let Some((_, content)) = self.files.index.lock().slots.get_mut(key).filter(|slot| slot.0 == *number) {
            *content = Content::Written { size_bytes: value.len(), checksum };
        }
        Ok(())
    }

    /// A file that cannot be removed goes on counting, so the directory never outgrows its size.
    async fn remove_oldest(&mut self) -> io::Result<()> {
        let (key, number, size_bytes) = self.on_disk.pop_front().ok_or(io::ErrorKind::StorageFull)?;
        self.files.index.lock().forget_file(&key, number);
        let path = directory::file_path(&self.files.dir, number);
        match self.files.env.on_disk(move |disk| disk.remove(&path)).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                self.on_disk.push_back((key, number, size_bytes));
                Err(error)
            }
            _ => {
                self.free_bytes += size_bytes;
                Ok(())
            }
        }
    }
}

fn footprint(value: &Bytes) -> usize {
    value.len().next_multiple_of(BLOCK_BYTES).max(LEAST_BYTES)
}

fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, bytes) as u32
}
