use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{join_all, ready};
use tidelog_test_disk::{Failure, MemoryDisk};
use tokio::sync::oneshot;

use super::*;

const BLOCK_BYTES: usize = 3 * MIB;

async fn in_memory() -> HybridCache {
    HybridCache::open(&Env::real(), CacheConfig { memory_bytes: 8 * MIB, disk: None }).await.unwrap()
}

async fn on_disk(dir: &Path, memory_bytes: usize, size_bytes: u64) -> Result<HybridCache, CacheError> {
    HybridCache::open(&Env::real(), CacheConfig { memory_bytes, disk: Some(DiskCache { dir: dir.into(), size_bytes }) })
        .await
}

fn giving(value: impl Into<Bytes>) -> Download {
    ready(Ok(value.into())).boxed()
}

/// What the cache has for `key` without the store.
async fn kept(cache: &HybridCache, key: &str) -> Option<Bytes> {
    cache.get(key.into(), ready(Err(BucketError::NotFound(key.into()))).boxed()).await.ok()
}

fn block(number: u8) -> Bytes {
    vec![number; BLOCK_BYTES].into()
}

/// A cache whose memory holds one block, with blocks 1 and 2 on its disk only.
async fn with_spilled_blocks(dir: &Path) -> HybridCache {
    let cache = on_disk(dir, 8 * MIB, MIN_DISK_BYTES).await.unwrap();
    read_blocks(&cache, 1..=3).await;
    assert!(!cache.memory.contains("1") && !cache.memory.contains("2"));
    cache
}

/// Reads each at a pace that the disk keeps up with.
async fn read_blocks(cache: &HybridCache, numbers: RangeInclusive<u8>) {
    for number in numbers {
        assert!(cache.get(number.to_string(), giving(block(number))).await.unwrap() == block(number));
        cache.disk.as_ref().unwrap().files.wait_for_writes().await;
    }
}

async fn on_simulated_disk() -> (HybridCache, MemoryDisk) {
    let disk = MemoryDisk::new(1);
    let env = Env { disk: Arc::new(disk.clone()), ..Env::real() };
    let on_disk = Some(DiskCache { dir: "/cache".into(), size_bytes: MIN_DISK_BYTES });
    (HybridCache::open(&env, CacheConfig { memory_bytes: 8 * MIB, disk: on_disk }).await.unwrap(), disk)
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_others_fill_keeps_recent_values_in_the_space_that_is_left() {
    let (cache, disk) = on_simulated_disk().await;
    disk.set_capacity(0);
    read_blocks(&cache, 1..=4).await;
    assert!(kept(&cache, "1").await.is_none());

    disk.set_capacity(4 * BLOCK_BYTES as u64);
    read_blocks(&cache, 5..=20).await;
    assert!(kept(&cache, "17").await.or(kept(&cache, "18").await).is_some());

    disk.set_capacity(2 * MIN_DISK_BYTES);
    read_blocks(&cache, 21..=50).await;
    assert!(kept(&cache, "28").await.is_none() && kept(&cache, "31").await == Some(block(31)));
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_fails_or_hangs_costs_only_downloads() {
    let (cache, disk) = on_simulated_disk().await;
    disk.fail_next(Failure::Write, 2);
    read_blocks(&cache, 1..=6).await;
    assert!(kept(&cache, "2").await.is_none() && kept(&cache, "3").await == Some(block(3)));

    disk.fail_next(Failure::Read, 1);
    assert_eq!(cache.get("4".into(), giving("downloaded")).await.unwrap(), "downloaded");
    disk.set_latency(Duration::from_secs(3600)..=Duration::from_secs(3600));
    assert_eq!(cache.get("5".into(), giving("downloaded")).await.unwrap(), "downloaded");
}

#[tokio::test]
async fn concurrent_readers_share_one_download_which_outlives_the_first() {
    let cache = in_memory().await;
    let (finish, finished) = oneshot::channel();
    let first = cache.get("key".into(), async { Ok(finished.await.unwrap()) }.boxed());
    assert!(first.now_or_never().is_none());
    let others = join_all((0..10).map(|_| cache.get("key".into(), giving("second"))));
    let (read, ()) = tokio::join!(others, async { finish.send(Bytes::from("first")).unwrap() });
    assert_eq!(read, vec![Ok(Bytes::from("first")); 10]);
}

#[tokio::test]
async fn a_failure_comes_back_as_it_was_and_is_not_kept() {
    let (cache, failure) = (in_memory().await, BucketError::Damaged("bad checksum".into()));
    assert_eq!(cache.get("key".into(), ready(Err(failure.clone())).boxed()).await, Err(failure));
    assert_eq!(cache.get("key".into(), giving("good")).await.unwrap(), "good");
    assert_eq!(kept(&cache, "key").await.unwrap(), "good");
}

#[tokio::test]
async fn a_value_larger_than_the_cache_is_served() {
    let dir = tempfile::tempdir().unwrap();
    let cache = on_disk(dir.path(), 8 * MIB, MIN_DISK_BYTES).await.unwrap();
    for key in ["a", "b"] {
        assert_eq!(cache.get(key.into(), giving(vec![7; 33 * MIB])).await.unwrap().len(), 33 * MIB);
    }
    assert_eq!(kept(&cache, "a").await, None);
}

#[tokio::test]
async fn what_memory_evicts_comes_from_the_disk_until_it_is_removed() {
    let dir = tempfile::tempdir().unwrap();
    let cache = with_spilled_blocks(dir.path()).await;
    assert!(kept(&cache, "1").await == Some(block(1)));
    for key in ["1", "2"] {
        cache.remove(key);
        assert!(kept(&cache, key).await.is_none());
    }
}

#[tokio::test]
async fn a_damaged_file_is_never_served() {
    let damages: [fn(&std::fs::File); 3] = [
        |file| file.write_all_at(b"rot", MIB as u64).unwrap(),
        |file| file.write_all_at(&[0xff; 8192], 0).unwrap(),
        |file| file.set_len(0).unwrap(),
    ];
    for damage in damages {
        let dir = tempfile::tempdir().unwrap();
        let cache = with_spilled_blocks(dir.path()).await;
        for file in dir.path().read_dir().unwrap() {
            damage(&std::fs::File::options().write(true).open(file.unwrap().path()).unwrap());
        }
        assert!(cache.get("1".into(), giving("downloaded")).await.unwrap() == "downloaded");
    }
}

/// A block that counts how many of its kind are in memory.
struct Counted(Bytes, Arc<AtomicUsize>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.fetch_sub(1, Ordering::Relaxed);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replay_that_outruns_the_disk_stays_within_the_memory_and_the_disk() {
    let (dir, memory_bytes, buffers_bytes) = (tempfile::tempdir().unwrap(), 64 * MIB, 2 * 4 * MIB);
    let cache = on_disk(dir.path(), memory_bytes, MIN_DISK_BYTES).await.unwrap();
    let (content, alive) = (block(1), Arc::new(AtomicUsize::new(0)));
    for number in 0..2000 {
        let held_bytes = alive.fetch_add(1, Ordering::Relaxed) * BLOCK_BYTES + buffers_bytes;
        // Each of the three threads may be about to drop one.
        assert!(held_bytes <= memory_bytes + 3 * BLOCK_BYTES, "{held_bytes} bytes are held at block {number}");
        cache
            .get(format!("fast {number}"), giving(Bytes::from_owner(Counted(content.clone(), alive.clone()))))
            .await
            .unwrap();
    }
    read_blocks(&cache, 0..=40).await;
    let files = dir.path().read_dir().unwrap().map(Result::unwrap).filter(|file| file.file_name() != "identity");
    let used_bytes = files.map(|file| file.metadata().unwrap().len()).sum::<u64>();
    assert_eq!(used_bytes, MIN_DISK_BYTES - MIN_DISK_BYTES % BLOCK_BYTES as u64);
}

#[tokio::test]
async fn a_directory_serves_one_cache_at_a_time_and_each_starts_empty() {
    let dir = tempfile::tempdir().unwrap();
    let first = with_spilled_blocks(dir.path()).await;
    let refusal = on_disk(dir.path(), MIB, MIN_DISK_BYTES).await.unwrap_err().to_string();
    assert!(refusal.contains("another process is using it"), "{refusal}");
    assert!(kept(&first, "1").await.is_some());
    drop(first);
    assert!(kept(&on_disk(dir.path(), MIB, MIN_DISK_BYTES).await.unwrap(), "1").await.is_none());
}

#[tokio::test]
async fn a_directory_with_foreign_files_is_refused_and_left_as_it_was() {
    for used_before in [false, true] {
        let dir = tempfile::tempdir().unwrap();
        if used_before {
            on_disk(dir.path(), MIB, MIN_DISK_BYTES).await.unwrap();
        }
        std::fs::write(dir.path().join("thesis.txt"), "mine").unwrap();
        let files = dir.path().read_dir().unwrap().count();
        let refusal = on_disk(dir.path(), MIB, MIN_DISK_BYTES).await.unwrap_err().to_string();
        assert!(refusal.contains("thesis.txt"), "{refusal}");
        assert_eq!(dir.path().read_dir().unwrap().count(), files);
        assert_eq!(std::fs::read(dir.path().join("thesis.txt")).unwrap(), b"mine");
    }
}

#[tokio::test]
async fn a_size_that_the_disk_cannot_serve_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    assert!(matches!(on_disk(dir.path(), MIB, 0).await, Err(CacheError::TooSmall(0))));
    assert!(matches!(on_disk(dir.path(), MIB, u64::MAX).await, Err(CacheError::TooLarge { .. })));
}
