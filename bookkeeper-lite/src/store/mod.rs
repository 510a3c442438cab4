//! A bookie's storage: one append stream for all segments and fences, cut into extents.
//!
//! - What is answered as stored, and every fence that is answered, survives any crash.
//! - Reads and holdings see flushed entries only, and every entry that is read has been verified.
//! - Where damage may hide an entry, the answer is "I can't tell", never "I don't have it".
//!
//! Dropping a segment is not durable: what is left of it returns at a restart, and is dropped again.

mod batch;
mod extents;
mod fences;
mod files;
mod flush;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod index;
mod locate;
mod manifest;
mod metrics;
mod progress;
mod read;
mod restart;
mod runs;
mod scan;
mod shared_dir;
mod space;
mod state;
#[cfg(test)]
pub(crate) mod tests;
mod upkeep;
mod writer;

use std::collections::BTreeSet;
use std::io;
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::TryFutureExt;
use parking_lot::Mutex;
use tidelog_env::disk::Disk;
use tidelog_env::{Env, Task};
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::bookie::v1::AppendResult;
use tidelog_proto::{EntryId, Epoch, PartitionId, SegmentId};
use tokio::sync::{Notify, Semaphore, mpsc, oneshot};

pub(crate) use self::metrics::StoreMetrics;
pub(crate) use self::read::{Query, ReadError, Start};
use self::state::State;
use self::writer::{Chore, Command, Writer};

/// Appends that wait for their flush. More would only add to their latency.
const APPEND_MEMORY_BYTES: usize = 32 << 20;
const QUEUED_COMMANDS: usize = 4096;

/// Reads under way. Each has at most one file open.
const READERS: usize = 16;
const READ_MEMORY_BYTES: usize = 48 << 20;

/// Positions in an extent are 32 bits wide.
const EXTENT_BYTES: RangeInclusive<u64> = 64 << 10..=1 << 30;

/// Extents shrink to fit a small disk limit, so that the reserve is a small part of it.
const MIN_EXTENTS: u64 = 16;

/// The smallest disk limit that a store can keep to.
pub(crate) const MIN_DISK_BYTES: u64 = *EXTENT_BYTES.start() * MIN_EXTENTS;

#[derive(Clone)]
pub(crate) struct StoreConfig {
    pub dir: PathBuf,
    pub extent_bytes: u64,
    /// The first extent has only this share of that size.
    pub first_extent_share: f64,
    pub max_disk_bytes: Option<u64>,
    /// The folder of an object store that counts against that limit too.
    pub shared_dir: Option<PathBuf>,
    /// The directory has been used, so finding it without a store is damage.
    pub must_exist: bool,
}

/// Why a store did not open, or has stopped.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum StoreError {
    #[error("`{file}` has format version {found}, and this release reads version {known}; run a later release")]
    UnknownVersion { file: String, found: u8, known: u8 },
    #[error("{0}; check the disk, then start the bookie again")]
    Io(#[from] io::Error),
}

impl StoreError {
    fn check_version(file: &str, found: u8, known: u8) -> Result<(), Self> {
        if found == known { Ok(()) } else { Err(Self::UnknownVersion { file: file.to_owned(), found, known }) }
    }
}

/// A write that may or may not have happened.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("this bookie cannot write to its disk")]
pub(crate) struct Unanswered;

/// Who sends an entry, which decides what it must pass.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    /// The partition's owner, who must pass the fence.
    Owner(Epoch),
    /// The same, with dead letters. They have a share of the reserve.
    DeadLetters(Epoch),
    /// A new owner that copies the end of a segment, or a bookie that writes a carrier. Both may use the reserve.
    Copy,
    /// This bookie, completing its copy of a sealed segment.
    Repair,
    /// This store, emptying an extent.
    Move,
}

/// Raises a partition's lowest allowed epoch, and asks about some segments.
pub(crate) struct Fence {
    pub partition: PartitionId,
    pub epoch: Epoch,
    pub segments: Vec<SegmentId>,
}

/// What a [`Fence`] found.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Fenced {
    pub epoch: Epoch,
    /// How many entries of each segment are stored. `None` is "I can't tell".
    pub holdings: Vec<Option<u64>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Status {
    pub writable: bool,
    pub used_bytes: u64,
    pub live_bytes: u64,
    pub free_bytes: u64,
    pub reserve_bytes: u64,
}

/// Names one finding of lost records, so that epochs from before a later one are not taken for fresh.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loss(u64);

/// A handle to an open store. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Store {
    shared: Arc<Shared>,
    commands: mpsc::Sender<Command>,
}

struct Shared {
    env: Env,
    config: StoreConfig,
    metrics: StoreMetrics,
    state: Mutex<State>,
    append_memory: Arc<Semaphore>,
    readers: Semaphore,
    read_memory: Semaphore,
    /// There may be space to win.
    upkeep: Notify,
    /// See [`Store::changed`].
    changed: Notify,
    /// See [`Store::progressed`].
    progressed: Notify,
}

impl Shared {
    async fn on_disk<T: Send + 'static>(&self, job: impl FnOnce(&dyn Disk, &Path) -> T + Send + 'static) -> T {
        let dir = self.config.dir.clone();
        self.env.on_disk(move |disk| job(disk, &dir)).await
    }
}

impl Store {
    /// Opens the store in a locked directory. It works while the task lives, which ends only if the disk fails.
    pub(crate) async fn open(
        env: &Env,
        mut config: StoreConfig,
        metrics: StoreMetrics,
    ) -> Result<(Self, Task<Result<(), StoreError>>), StoreError> {
        let wanted_bytes = config.extent_bytes.min(config.max_disk_bytes.unwrap_or(u64::MAX) / MIN_EXTENTS);
        config.extent_bytes =
            wanted_bytes.clamp(*EXTENT_BYTES.start(), *EXTENT_BYTES.end()) / flush::BLOCK * flush::BLOCK;
        let settings = config.clone();
        let (state, file) = env.on_disk(move |disk| restart::restart(disk, &settings)).await?;
        let shared = Arc::new(Shared {
            env: env.clone(),
            config,
            metrics,
            state: Mutex::new(state),
            append_memory: Arc::new(Semaphore::new(APPEND_MEMORY_BYTES)),
            readers: Semaphore::new(READERS),
            read_memory: Semaphore::new(READ_MEMORY_BYTES),
            upkeep: Notify::new(),
            changed: Notify::new(),
            progressed: Notify::new(),
        });
        let mut writer = Writer::new(shared.clone(), file);
        let saved = writer.save_manifest().await;
        writer.survive_full_disk(saved.map_err(StoreError::from)).await?;

        let (commands, queue) = mpsc::channel(QUEUED_COMMANDS);
        let store = Self { shared, commands };
        store.measure_shared_dir().await?;
        let own = store.clone();
        let work = async move {
            let upkeep =
                futures::future::try_join3(own.win_space(), own.stock_up(), own.follow_shared_dir()).err_into();
            futures::future::try_join(writer.run(queue), upkeep).await.map(drop)
        };
        Ok((store, tidelog_env::spawn(work)))
    }

    /// Queues entries, waiting for room. The returned future tells what became of each, once that is flushed.
    pub(crate) async fn append(
        &self,
        entries: Vec<(Entry, Source)>,
    ) -> impl Future<Output = Result<Vec<AppendResult>, Unanswered>> + use<> {
        let size_bytes: usize = entries.iter().map(|(entry, _)| entry.size_bytes() + size_of::<Entry>()).sum();
        let memory = self.shared.append_memory.clone().acquire_many_owned(size_bytes.min(APPEND_MEMORY_BYTES) as u32);
        let memory = memory.await.expect("the semaphore is never closed");
        let (answer, answered) = oneshot::channel();
        self.commands.send(Command::Append { entries, answer, memory }).await.ok();
        answered.map_err(|_| Unanswered)
    }

    /// Stores fences after all appends queued so far, and then reports on their segments.
    pub(crate) async fn fence(&self, fences: Vec<Fence>) -> Result<Vec<Fenced>, Unanswered> {
        let (answer, answered) = oneshot::channel();
        self.commands.send(Command::Fence { fences, answer }).await.ok();
        answered.await.map_err(|_| Unanswered)
    }

    /// Flushes what is queued and marks it, ahead of a planned stop.
    pub(crate) async fn mark(&self) -> Result<(), Unanswered> {
        self.chore(Chore::Mark).await
    }

    async fn chore(&self, chore: Chore) -> Result<(), Unanswered> {
        let (done, finished) = oneshot::channel();
        self.commands.send(Command::Chore { chore, done }).await.ok();
        finished.await.map_err(|_| Unanswered)
    }

    pub(crate) fn status(&self) -> Status {
        self.shared.state.lock().status()
    }

    /// Completes when the store has found damage, or may have become writable or read-only. For one caller.
    pub(crate) async fn changed(&self) {
        self.shared.changed.notified().await;
    }

    /// Every segment that has entries here or is in doubt.
    pub(crate) fn segments(&self) -> BTreeSet<SegmentId> {
        let state = self.shared.state.lock();
        state.copies.keys().chain(&state.doubt.segments).copied().collect()
    }

    /// The segments among `ids` that have entries here.
    pub(crate) fn segments_within(&self, ids: RangeInclusive<SegmentId>) -> Vec<SegmentId> {
        self.shared.state.lock().copies.range(ids).map(|(id, _)| *id).collect()
    }

    /// Whether a segment has neither damage nor a gap and is not in doubt, or `None` if it is none of [`Self::segments`].
    pub(crate) fn is_sound(&self, segment: SegmentId) -> Option<bool> {
        let state = self.shared.state.lock();
        let is_doubted = state.doubt.segments.contains(&segment);
        (is_doubted || state.copies.contains_key(&segment)).then(|| !is_doubted && state.runs(segment).is_sound())
    }

    /// The segments with a gap or a damaged entry, and those in doubt since epochs were reloaded.
    pub(crate) fn unsound_segments(&self) -> BTreeSet<SegmentId> {
        let State { suspects, copies, doubt, .. } = &mut *self.shared.state.lock();
        suspects.retain(|segment| copies.get(segment).is_some_and(|runs| !runs.is_sound()));
        suspects.union(&doubt.segments).copied().collect()
    }

    /// Where the last entry that was stored for a segment ends, whatever lies before it.
    pub(crate) fn stored_end(&self, segment: SegmentId) -> EntryId {
        self.shared.state.lock().runs(segment).all().last().map_or(EntryId(0), |run| run.end)
    }

    /// The first entries before `end` that are absent or damaged.
    pub(crate) fn first_missing(&self, segment: SegmentId, end: EntryId) -> Option<Range<EntryId>> {
        self.shared.state.lock().runs(segment).first_missing(end)
    }

    /// Ends all doubt about a segment that is sealed at `end`, if it is complete here. Returns whether it is.
    pub(crate) fn vouch_for(&self, segment: SegmentId, end: EntryId) -> bool {
        let mut state = self.shared.state.lock();
        let is_complete = state.runs(segment).first_missing(end).is_none();
        if is_complete {
            state.doubt.segments.remove(&segment);
            if !state.runs(segment).is_sound() {
                state.truncate(segment, end);
            }
        }
        is_complete
    }

    /// Forgets a segment, so that its space can be used again.
    pub(crate) fn drop_segment(&self, segment: SegmentId) {
        let mut state = self.shared.state.lock();
        state.doubt.segments.remove(&segment);
        if state.copies.contains_key(&segment) {
            state.remove_copy(segment);
            self.shared.upkeep.notify_one();
        }
    }

    /// Fences partitions for good, and drops their segments.
    pub(crate) async fn delete_partitions(
        &self,
        partitions: Vec<RangeInclusive<PartitionId>>,
    ) -> Result<(), Unanswered> {
        let is_known = |state: &State| partitions.iter().all(|range| state.fences.has_deleted(range));
        if is_known(&self.shared.state.lock()) {
            return Ok(());
        }
        self.chore(Chore::Amend(Box::new(move |state| {
            state.fences.delete(partitions);
            state.remove_deleted_partitions();
        })))
        .await
    }

    /// The loss of records that keeps the store from taking appends, if there is one.
    pub(crate) fn loss(&self) -> Option<Loss> {
        let state = self.shared.state.lock();
        state.doubt.everything.then_some(Loss(state.losses))
    }

    /// Takes appends again, given what metadata said after `loss` was known: each partition's epoch, and the segments
    /// that this bookie should hold. Only those stay in doubt.
    pub(crate) async fn reload(
        &self,
        loss: Loss,
        epochs: Vec<(PartitionId, Epoch)>,
        segments: BTreeSet<SegmentId>,
    ) -> Result<(), Unanswered> {
        self.chore(Chore::Amend(Box::new(move |state| {
            if state.losses == loss.0 {
                epochs.into_iter().for_each(|(partition, epoch)| state.fences.raise(partition, epoch));
                state.doubt = manifest::Doubt { everything: false, segments };
            }
        })))
        .await
    }
}
