//! The store's promises, on a disk that crashes and rots.

mod crashes;
mod damage;
mod formats;
mod progress;
mod promises;
mod space;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};
use tidelog_env::random::Random;
use tidelog_proto::entry::Contents;
use tidelog_proto::{LogKind, Offset, Timestamp};
use tidelog_test_disk::MemoryDisk;

use super::*;

const EXTENT: u64 = 64 << 10;
const OWNER: Source = Source::Owner(Epoch(1));

pub(crate) fn segment(partition: u64) -> SegmentId {
    SegmentId { partition: PartitionId(partition), log: LogKind::Messages, number: 0 }
}

/// Entry `n` holds offsets `10n..10n+10` and has the time `100n`.
pub(crate) fn entry(segment: SegmentId, number: u64, payload_bytes: usize) -> Entry {
    let contents = Contents {
        first_offset: Offset(number * 10),
        next_offset: Offset(number * 10 + 10),
        latest_timestamp: Timestamp(number as i64 * 100),
        ..Contents::default()
    };
    let mut payload = format!("<{segment}:{number}>").into_bytes();
    payload.resize(payload_bytes, (number % 251) as u8);
    Entry::new(segment, EntryId(number), 0, contents, payload.into())
}

pub(crate) fn entries(segment: SegmentId, numbers: Range<u64>) -> Vec<Entry> {
    numbers.map(|number| entry(segment, number, 3000)).collect()
}

/// Flips a bit `distance` bytes after the last place where `text` is stored in a file whose name ends in `suffix`.
pub(crate) fn flip_near(disk: &MemoryDisk, suffix: &str, text: &[u8], distance: isize) {
    let paths = disk.files().into_iter().rev().map(|(path, _)| path);
    let mut places = paths.filter(|path| path.to_string_lossy().ends_with(suffix)).filter_map(|path| {
        let bytes = tidelog_env::disk::read_file(disk, &path).unwrap();
        bytes.windows(text.len()).rposition(|window| window == text).map(|position| (path, position))
    });
    let (path, position) = places.next().unwrap();
    disk.flip_bit(&path, position.strict_add_signed(distance) as u64 * 8).unwrap();
}

/// Waits for a condition, which must hold within two minutes of the runtime's time.
pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), waiting).await.expect("the condition never held");
}

struct Seeded(Mutex<StdRng>);

impl Random for Seeded {
    fn next_u64(&self) -> u64 {
        self.0.lock().next_u64()
    }
}

/// A machine whose store can be started and crashed.
pub(crate) struct Machine {
    pub(crate) disk: MemoryDisk,
    env: Env,
    config: StoreConfig,
    task: Option<Task<Result<(), StoreError>>>,
}

impl Machine {
    pub(crate) fn new(seed: u64) -> Self {
        let (disk, dir) = (MemoryDisk::new(seed), PathBuf::from("/bookie"));
        disk.create_dir(&dir).unwrap();
        disk.set_latency(Duration::from_millis(1)..=Duration::from_millis(3));
        let random = Arc::new(Seeded(Mutex::new(StdRng::seed_from_u64(seed))));
        let env = Env { disk: Arc::new(disk.clone()), random, ..Env::real() };
        let config = StoreConfig {
            dir,
            extent_bytes: EXTENT,
            first_extent_share: 1.0,
            max_disk_bytes: None,
            shared_dir: None,
            must_exist: false,
        };
        Self { disk, env, config, task: None }
    }

    async fn try_start(&mut self) -> Result<Store, StoreError> {
        let metrics = StoreMetrics::register(&mut Registry::default());
        let (store, task) = Store::open(&self.env, self.config.clone(), metrics).await?;
        (self.task, self.config.must_exist) = (Some(task), true);
        store.shared.state.lock().has_resumed = true;
        Ok(store)
    }

    pub(crate) async fn start(&mut self) -> Store {
        self.try_start().await.unwrap()
    }

    fn cut_power(&mut self) {
        self.task = None;
        self.disk.crash();
    }

    async fn restart(&mut self) -> Store {
        self.cut_power();
        self.start().await
    }

    /// The files whose names end in `suffix`, oldest first.
    fn files(&self, suffix: &str) -> Vec<PathBuf> {
        self.disk
            .files()
            .into_iter()
            .map(|(path, _)| path)
            .filter(|path| path.to_string_lossy().ends_with(suffix))
            .collect()
    }
}

impl Store {
    async fn offer(&self, entries: Vec<Entry>, source: Source) -> Vec<AppendResult> {
        self.append(entries.into_iter().map(|entry| (entry, source)).collect()).await.await.unwrap()
    }

    pub(crate) async fn put(&self, entries: Vec<Entry>) {
        let count = entries.len();
        assert_eq!(self.offer(entries, OWNER).await, vec![AppendResult::Stored; count]);
    }

    async fn fence_one(&self, segment: SegmentId, epoch: u64) -> (u64, Option<u64>) {
        let fence = Fence { partition: segment.partition, epoch: Epoch(epoch), segments: vec![segment] };
        let fenced = self.fence(vec![fence]).await.unwrap().remove(0);
        (fenced.epoch.0, fenced.holdings[0])
    }

    async fn holding(&self, segment: SegmentId) -> Option<u64> {
        self.fence_one(segment, 0).await.1
    }

    async fn read_from(&self, segment: SegmentId, first: u64) -> Result<Vec<Entry>, ReadError> {
        self.read(Query::entries(segment, EntryId(first)..EntryId(u64::MAX), usize::MAX)).await
    }

    async fn read_all(&self, segment: SegmentId) -> Vec<Entry> {
        let mut all = Vec::new();
        loop {
            match self.read_from(segment, all.len() as u64).await.unwrap() {
                more if more.is_empty() => return all,
                more => all.extend(more),
            }
        }
    }
}
