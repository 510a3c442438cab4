//! The cache of what was read from the store: foyer's in memory, and optionally files on a disk behind it.
//!
//! What memory evicts is offered to the disk, and dropped if the disk is behind, so a read never waits for a write.
//! Whatever the disk fails to give back, whole and in time, is downloaded again.

mod directory;
mod files;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use foyer::{CacheBuilder, Event, EventListener, LruConfig};
use tidelog_env::{Env, Task};
use tidelog_node::bucket::{BucketError, Cache, Download};
use tidelog_node::data_dir::{DataDir, Problem};
use tidelog_proto::units::format_size;

use self::files::Files;

const MIB: usize = 1 << 20;

/// What foyer spends on an entry beside its key and value, rounded up.
const ENTRY_BYTES: usize = 256;

/// A smaller value is copied, since it may be a slice that keeps a whole buffer of its connection alive.
const COPY_BELOW_BYTES: usize = MIB;

/// How many values of the largest size may wait for the disk, and how many more are set aside for aligned copies.
const WAITING_VALUES: usize = 3;
const COPIES: usize = 2;

const MIN_DISK_BYTES: u64 = 64 << 20;

/// The sizes of a [`HybridCache`].
#[derive(Clone, Debug)]
pub struct CacheConfig {
    /// All the memory that it may use, the buffers of the disk included. Those take 20 MiB or more, and at most half is
    /// set aside for them, so a size under 40 MiB is exceeded by up to 20 MiB.
    /// The latest value is kept whatever its size.
    pub memory_bytes: usize,
    /// Without it, what memory evicts is gone.
    pub disk: Option<DiskCache>,
}

/// The part of a [`HybridCache`] that is on disk. It starts empty, so it cannot hold another cluster's objects.
#[derive(Clone, Debug)]
pub struct DiskCache {
    /// A directory of its own, which is created if it is missing.
    pub dir: PathBuf,
    /// The most that its files hold: 64 MiB or more.
    pub size_bytes: u64,
}

/// Why a cache cannot be opened.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum CacheError {
    #[error("cannot use the cache directory {dir}: {problem}")]
    Directory { dir: PathBuf, problem: Problem },
    #[error("a cache on disk needs at least {}, not {}", format_size(MIN_DISK_BYTES), format_size(*.0))]
    TooSmall(u64),
    #[error(
        "a cache of {} does not fit in {dir}, which has {} free; make it smaller, or choose another disk",
        format_size(*size_bytes),
        format_size(*free_bytes)
    )]
    TooLarge { dir: PathBuf, size_bytes: u64, free_bytes: u64 },
}

/// Keeps the parts of objects that were read last.
#[derive(derive_more::Debug)]
#[debug("HybridCache of {memory_bytes} bytes")]
pub struct HybridCache {
    memory: foyer::Cache<String, Bytes>,
    /// For values alone.
    memory_bytes: usize,
    disk: Option<OnDisk>,
}

struct OnDisk {
    files: Arc<Files>,
    _writer: Task,
    _lock: DataDir,
}

impl HybridCache {
    /// An empty cache. Its downloads and its writes run on the current runtime.
    pub async fn open(env: &Env, config: CacheConfig) -> Result<Self, CacheError> {
        let (mut memory_bytes, mut disk) = (config.memory_bytes, None);
        if let Some(wanted) = config.disk {
            // A usual block must fit. A larger value is kept in memory only.
            let value_bytes = (memory_bytes / 32).clamp(4 * MIB, 16 * MIB);
            memory_bytes -= ((WAITING_VALUES + COPIES) * value_bytes).min(memory_bytes / 2);
            let lock = directory::open(env, &wanted).await?;
            let (files, writer) = Files::start(env, wanted, value_bytes, WAITING_VALUES * value_bytes);
            disk = Some(OnDisk { files, _writer: writer, _lock: lock });
        }
        let mut builder = CacheBuilder::new(memory_bytes)
            // Each shard would get an equal share, which a few blocks overflow. The lock is taken once per block.
            .with_shards(1)
            .with_eviction_config(LruConfig::default())
            .with_weighter(|key: &String, value: &Bytes| ENTRY_BYTES + key.len() + value.len());
        if let Some(disk) = &disk {
            builder = builder.with_event_listener(disk.files.clone());
        }
        Ok(Self { memory: builder.build(), memory_bytes, disk })
    }
}

impl EventListener for Files {
    type Key = String;
    type Value = Bytes;

    fn on_leave(&self, reason: Event, key: &String, value: &Bytes) {
        if reason == Event::Evict {
            self.offer(key, value);
        }
    }
}

#[async_trait]
impl Cache for HybridCache {
    async fn get(&self, key: String, download: Download) -> Result<Bytes, BucketError> {
        let owned = |value: Bytes| if value.len() < COPY_BELOW_BYTES { Bytes::copy_from_slice(&value) } else { value };
        let fetch = || {
            let on_disk = self.disk.as_ref().map(|disk| (disk.files.clone(), key.clone()));
            async move {
                if let Some((files, key)) = on_disk
                    && let Some(value) = files.read(&key).await
                {
                    return Ok(value);
                }
                download.await.map(owned)
            }
        };
        match self.memory.get_or_fetch(&key, fetch).await {
            Ok(entry) => Ok(entry.value().clone()),
            Err(error) => Err(match error.downcast_ref::<BucketError>() {
                Some(failed_download) => failed_download.clone(),
                None => BucketError::Unavailable(format!("the cache failed to load {key}: {error}")),
            }),
        }
    }

    fn remove(&self, key: &str) {
        self.memory.remove(key);
        if let Some(disk) = &self.disk {
            disk.files.forget(key);
        }
    }

    fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }
}
