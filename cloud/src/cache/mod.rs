//! The cache of what was read from the store: foyer's, in memory and optionally on disk.
//!
//! What memory evicts is offered to the disk, and dropped if the disk is behind, so a read never waits for a write.
//! What comes back from the disk has its checksum and its key checked, and is downloaded again if either is wrong.

mod directory;
#[cfg(test)]
mod tests;

use std::fmt::{self, Debug};
use std::path::PathBuf;

use async_trait::async_trait;
use bytes::Bytes;
use foyer::{
    BlockEngineConfig, EstimatedSize, HybridCacheBuilder, HybridCachePolicy, LruConfig, RecoverMode, StorageFilter,
};
use tidelog_env::bucket::{BucketError, Cache, Download};
use tidelog_env::data_dir::{DataDir, Problem};
use tidelog_proto::units::format_size;

const MIB: usize = 1 << 20;

/// What foyer spends on an entry beside its key and value, rounded up.
const ENTRY_BYTES: usize = 256;

/// A smaller value is copied, since it may be a slice that keeps a whole buffer of its connection alive.
const COPY_BELOW_BYTES: usize = MIB;

/// How many times the size of a write buffer the way to the disk can hold: one buffer being written and one being
/// filled, the values that were copied into each, and the queue in front of them.
const BUFFERS_IN_USE: usize = 5;

/// The disk is filled and freed a file at a time, and each file stays open.
const TARGET_FILES: usize = 256;
const MIN_FILE_BYTES: usize = 16 * MIB;
const MAX_FILE_BYTES: usize = 1024 * MIB;

/// One file being written, one being freed, and two to read from.
const MIN_DISK_BYTES: u64 = 4 * MIN_FILE_BYTES as u64;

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
    #[error("cannot open the cache: {0}")]
    Foyer(Box<foyer::Error>),
}

impl From<foyer::Error> for CacheError {
    fn from(error: foyer::Error) -> Self {
        Self::Foyer(Box::new(error))
    }
}

/// Keeps the parts of objects that were read last.
pub struct HybridCache {
    parts: foyer::HybridCache<String, Bytes>,
    /// For values alone.
    memory_bytes: usize,
    _lock: Option<DataDir>,
}

impl HybridCache {
    /// An empty cache. Its downloads and its writes run on the current runtime.
    pub async fn open(config: CacheConfig) -> Result<Self, CacheError> {
        // A usual block must fit. A larger value is kept in memory only.
        let buffer_bytes = (config.memory_bytes / 32).clamp(4 * MIB, 16 * MIB);
        let set_aside =
            config.disk.as_ref().map_or(0, |_| (BUFFERS_IN_USE * buffer_bytes).min(config.memory_bytes / 2));
        let memory_bytes = config.memory_bytes - set_aside;
        let builder = HybridCacheBuilder::new()
            .with_policy(HybridCachePolicy::WriteOnEviction)
            .with_flush_on_close(false)
            .memory(memory_bytes)
            // Each shard would get an equal share, which a few blocks overflow. The lock is taken once per block.
            .with_shards(1)
            .with_eviction_config(LruConfig::default())
            .with_weighter(|key: &String, value: &Bytes| ENTRY_BYTES + key.len() + value.len())
            .storage()
            .with_recover_mode(RecoverMode::None);
        let Some(disk) = config.disk else {
            return Ok(Self { parts: builder.build().await?, memory_bytes, _lock: None });
        };
        if disk.size_bytes < MIN_DISK_BYTES {
            return Err(CacheError::TooSmall(disk.size_bytes));
        }
        let (lock, device) = directory::open(&disk).await?;
        let file_bytes = (device.capacity() / TARGET_FILES).clamp(MIN_FILE_BYTES, MAX_FILE_BYTES);
        let engine = BlockEngineConfig::new(device)
            .with_block_size(file_bytes)
            .with_buffer_pool_size(buffer_bytes)
            .with_submit_queue_size_threshold(buffer_bytes / 2)
            .with_admission_filter(StorageFilter::new().with_condition(EstimatedSize::new(..buffer_bytes)));
        Ok(Self { parts: builder.with_engine_config(engine).build().await?, memory_bytes, _lock: Some(lock) })
    }
}

#[async_trait]
impl Cache for HybridCache {
    async fn get(&self, key: String, download: Download) -> Result<Bytes, BucketError> {
        let owned = |value: Bytes| if value.len() < COPY_BELOW_BYTES { Bytes::copy_from_slice(&value) } else { value };
        match self.parts.get_or_fetch(&key, || async move { download.await.map(owned) }).await {
            Ok(entry) => Ok(entry.value().clone()),
            Err(error) => Err(match error.downcast_ref::<BucketError>() {
                Some(failed_download) => failed_download.clone(),
                None => BucketError::Unavailable(format!("the cache failed to load {key}: {error}")),
            }),
        }
    }

    fn remove(&self, key: &str) {
        self.parts.remove(&key.to_owned());
    }

    fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }
}

impl Debug for HybridCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HybridCache").field("memory_bytes", &self.memory_bytes).finish_non_exhaustive()
    }
}
