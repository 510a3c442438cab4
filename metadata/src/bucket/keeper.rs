//! The leader's chores in the bucket: it stores snapshots of the catalog, and deletes what no catalog refers to.
//!
//! An object goes in three steps: the catalog drops it, a snapshot without it is stored, and a grace period passes for
//! the reads that are under way. Nothing here has to survive a change of leader, because a sweep finds it again.
//! Snapshots have a loop of their own, so that they never wait behind a long sweep or many deletions.

use std::collections::{BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tidelog_env::Env;
use tidelog_node::bucket::{Bucket, BucketError};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::sweep::{Sweeper, sweep};
use super::{ObjectName, Snapshot, StoreLink};
use crate::{Catalog, Change, Counters, Partition, Segment, Snapshots, Store};
use crate::{Subscription, timing};

/// How old the newest snapshot gets while the catalog changes.
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(60);

/// A change of topics or subscriptions, a new node, a reopening and a deletion of messages get a snapshot sooner: this
/// long after the last one.
const SNAPSHOT_GAP: Duration = Duration::from_secs(3);

/// Nor so often that snapshots take more than this much of the network.
const SNAPSHOT_BYTES_PER_SECOND: f64 = 1e6;

/// Retention drops objects all the time, and their deletion can wait. So it gets a tenth of that.
const DELETION_PATIENCE: u32 = 10;

/// Bounds the memory for what sweeps have found. They go on after the next snapshot.
const SWEEP_OBJECTS: usize = 100_000;

const DELETIONS_AT_ONCE: usize = 16;
const STEP_GAP: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(3);

struct Keeper {
    seen: Arc<Catalog>,
    snapshot_due: Option<Instant>,
    /// The earliest time for another snapshot, and for one that only deletions wait for.
    rested_at: (Instant, Instant),
    sweeper: Sweeper,
    /// Dead, and perhaps still in the newest snapshot.
    dropped: BTreeSet<ObjectName>,
    /// In no snapshot that would be used, and to be deleted at this time.
    doomed: VecDeque<(Instant, BTreeSet<ObjectName>)>,
}

/// How far snapshots have come.
#[derive(Default)]
pub(crate) struct Progress {
    has_store: bool,
    taken_at: Option<Instant>,
    /// How old it was then, if it is another cluster's.
    followed_age: Duration,
    due: Option<Instant>,
    problem: Option<BucketError>,
}

impl Progress {
    pub(crate) fn has_any(&self) -> bool {
        self.taken_at.is_some()
    }

    /// Notes a snapshot that the store's owner has taken so long ago.
    pub(crate) fn follow(&mut self, age: Duration) {
        *self = Self { has_store: true, followed_age: age, taken_at: Some(Instant::now()), ..Self::default() };
    }

    pub(crate) fn report(&self) -> Option<Snapshots> {
        let since = |at: Instant| at.elapsed().as_millis() as u64;
        self.has_store.then(|| Snapshots {
            age_ms: self.taken_at.map(|at| since(at) + self.followed_age.as_millis() as u64),
            overdue_ms: self.due.map_or(0, since),
            problem: self.problem.as_ref().map(ToString::to_string).unwrap_or_default(),
        })
    }
}

/// Runs for as long as this node leads, once the cluster has a store. Whatever changes the store comes after `take_turn`.
pub(crate) async fn run<F: Future<Output = Result<(), BucketError>>>(
    env: &Env,
    link: &StoreLink,
    mut catalogs: watch::Receiver<Arc<Catalog>>,
    progress: &Mutex<Progress>,
    take_turn: impl Fn() -> F,
) -> Infallible {
    drop(catalogs.wait_for(|catalog| !catalog.store().url.is_empty()).await);
    let now = Instant::now();
    let keeper = Mutex::new(Keeper {
        seen: catalogs.borrow().clone(),
        snapshot_due: Some(now),
        rested_at: (now, now),
        sweeper: Sweeper::new(now),
        dropped: BTreeSet::new(),
        doomed: VecDeque::new(),
    });
    *progress.lock() = Progress { has_store: true, ..Progress::default() };
    let chores = Chores { link, keeper, take_turn, to_store: Notify::new(), to_tidy: Notify::new() };
    tokio::select! {
        biased;
        never = chores.store_snapshots(env, catalogs, progress) => never,
        never = chores.tidy() => never,
    }
}

/// What the two loops share.
struct Chores<'a, TakeTurn> {
    link: &'a StoreLink,
    keeper: Mutex<Keeper>,
    take_turn: TakeTurn,
    /// Each says that its loop may have work sooner than it knows.
    to_store: Notify,
    to_tidy: Notify,
}

impl<F: Future<Output = Result<(), BucketError>>, TakeTurn: Fn() -> F> Chores<'_, TakeTurn> {
    async fn store_snapshots(
        &self,
        env: &Env,
        mut catalogs: watch::Receiver<Arc<Catalog>>,
        progress: &Mutex<Progress>,
    ) -> Infallible {
        let mut failing = false;
        loop {
            let due = self.keeper.lock().snapshot_due;
            tokio::select! {
                biased;
                Some(()) = async { sleep_until(due?).await; Some(()) } => {}
                Ok(()) = catalogs.changed() => {}
                () = self.to_store.notified() => {}
            }
            self.keeper.lock().notice(catalogs.borrow_and_update().clone());
            let (due, now) = (self.keeper.lock().snapshot_due, Instant::now());
            progress.lock().due = due;
            if due.is_some_and(|due| due <= now) {
                let stored = self.store_snapshot(env).await;
                log_change("snapshots", &stored, &mut failing);
                let mut progress = progress.lock();
                progress.problem = stored.err();
                if !failing {
                    (progress.taken_at, progress.due) = (Some(now), None);
                }
            }
            self.to_tidy.notify_one();
            sleep(if failing { RETRY_PAUSE } else { STEP_GAP }).await;
        }
    }

    async fn store_snapshot(&self, env: &Env) -> Result<(), BucketError> {
        // What a sweep finds from now on may be dead only in a later catalog.
        let (catalog, dropped) = {
            let keeper = self.keeper.lock();
            (Catalog::clone(&keeper.seen), keeper.dropped.clone())
        };
        let bucket = self.link.bucket().await?;
        (self.take_turn)().await?;
        let size_bytes = Snapshot { catalog, taken_at: env.clock.now().into() }.write(env, &*bucket).await?;
        self.keeper.lock().handle_snapshot(size_bytes, dropped);
        Ok(())
    }

    async fn tidy(&self) -> Infallible {
        let mut failing = false;
        loop {
            let due = self.keeper.lock().tidying_due();
            drop(timeout_at(due, self.to_tidy.notified()).await);
            if due <= Instant::now() {
                let done = async {
                    let bucket = self.link.bucket().await?;
                    self.delete_doomed(&*bucket).await?;
                    self.sweep_on(&*bucket).await
                };
                log_change("deletions", &done.await, &mut failing);
                sleep(if failing { RETRY_PAUSE } else { STEP_GAP }).await;
            }
        }
    }

    async fn delete_doomed(&self, bucket: &dyn Bucket) -> Result<(), BucketError> {
        let now = Instant::now();
        let next = || {
            let keeper = self.keeper.lock();
            let (_, names) = keeper.doomed.front().filter(|(at, _)| *at <= now)?;
            Some(Vec::from_iter(names.iter().map(|name| name.path())))
        };
        if next().is_some() {
            (self.take_turn)().await?;
        }
        while let Some(paths) = next() {
            let delete = |path| async move { bucket.delete(&path).await };
            stream::iter(paths).map(delete).buffer_unordered(DELETIONS_AT_ONCE).try_collect::<()>().await?;
            self.keeper.lock().doomed.pop_front();
        }
        Ok(())
    }

    async fn sweep_on(&self, bucket: &dyn Bucket) -> Result<(), BucketError> {
        if self.keeper.lock().sweeper.is_whole_sweep_due() {
            self.abort_dead_uploads(bucket).await?;
            let (now, partitions) = (Instant::now(), ObjectName::partitions(bucket).await?);
            self.keeper.lock().sweeper.begin_whole_sweep(partitions, now);
        }
        let (catalog, partitions) = {
            let mut keeper = self.keeper.lock();
            (
                keeper.seen.clone(),
                if keeper.dropped.len() < SWEEP_OBJECTS { keeper.sweeper.take_next() } else { Vec::new() },
            )
        };
        let found = sweep(bucket, &catalog, partitions.clone()).await;
        let keeper = &mut *self.keeper.lock();
        let dead = found.inspect_err(|_| partitions.into_iter().for_each(|id| keeper.sweeper.suspect(id)))?;
        let is_new = |name: &ObjectName| !keeper.doomed.iter().any(|(_, names)| names.contains(name));
        keeper.dropped.extend(dead.into_iter().filter(is_new));
        keeper.want_deletions();
        self.to_store.notify_one();
        Ok(())
    }

    async fn abort_dead_uploads(&self, bucket: &dyn Bucket) -> Result<(), BucketError> {
        let catalog = self.keeper.lock().seen.clone();
        let mut uploads = bucket.open_uploads().await?;
        uploads.retain(|upload| ObjectName::parse(&upload.path).is_some_and(|name| catalog.has_ended(name.claim)));
        if !uploads.is_empty() {
            (self.take_turn)().await?;
        }
        for upload in &uploads {
            bucket.abort(upload).await?;
        }
        Ok(())
    }
}

fn log_change(chores: &str, done: &Result<(), BucketError>, failing: &mut bool) {
    match (done, std::mem::replace(failing, done.is_err())) {
        (Err(error), false) => tracing::warn!(%error, "{chores} wait for the object store"),
        (Ok(()), true) => tracing::info!("{chores} in the object store go on"),
        _ => {}
    }
}

impl Keeper {
    fn tidying_due(&self) -> Instant {
        self.doomed.front().map(|(at, _)| *at).into_iter().fold(self.sweeper.next_due(), Instant::min)
    }

    fn notice(&mut self, catalog: Arc<Catalog>) {
        let (earlier, now) = (std::mem::replace(&mut self.seen, catalog.clone()), Instant::now());
        let (mut wanted_at, mut recorded_objects) = (None, earlier.store().recorded_objects);
        for change in catalog.changes_since(&earlier) {
            let is_pressing = match &change {
                Change::Partition(now) => {
                    // A recovery must bring back neither what was lost nor what was deleted.
                    earlier.partition(now.id).is_some_and(|old| {
                        old.upkeep.holes != now.upkeep.holes || old.upkeep.hidden < now.upkeep.hidden
                    })
                }
                Change::Node(node) => earlier.node(node.id).is_none(),
                Change::Subscription(now) => {
                    let is_other =
                        |was: &Arc<Subscription>| was.settings != now.settings || was.deletion != now.deletion;
                    !now.is_temporary && earlier.kept_subscription(now.key).is_none_or(is_other)
                }
                Change::SubscriptionRemoved(key) => {
                    earlier.kept_subscription(*key).is_some_and(|was| !was.is_temporary)
                }
                other => matches!(other, Change::Topic(_) | Change::TopicRemoved(_)),
            };
            if let Change::Partition(Partition { id, .. }) | Change::PartitionRemoved(id) = change {
                let set_aside = earlier.set_aside(id).iter();
                self.dropped.extend(set_aside.filter_map(ObjectName::of).filter(|name| name.is_dead(&catalog)));
            }
            let replaced = match change {
                // What was given up may have been in a manifest.
                Change::Partition(now)
                    if earlier.partition(now.id).is_some_and(|old| old.upkeep.losses != now.upkeep.losses) =>
                {
                    self.sweeper.suspect(now.id);
                    None
                }
                Change::Node(_) | Change::NodeRemoved(_) if !is_pressing => continue,
                Change::Progress(..) => continue,
                // A snapshot takes a turn, and that records the time. Neither must call for another snapshot.
                Change::Counters(now) if Counters { time: earlier.counters().time, ..now } == earlier.counters() => {
                    continue;
                }
                Change::Store(store) if Store { turn: earlier.store().turn, ..store.clone() } == *earlier.store() => {
                    continue;
                }
                Change::Segment(segment)
                    if ObjectName::of(&segment) != earlier.segment(segment.id).and_then(ObjectName::of) =>
                {
                    let is_recalled = ObjectName::of(&segment).is_some_and(|name| name.depends_on(&earlier).is_some());
                    recorded_objects += u64::from(!is_recalled);
                    earlier.segment(segment.id)
                }
                Change::Segment(segment) => earlier.segment(segment.id).filter(|old| old.manifest().is_some()),
                Change::SegmentRemoved(id) => earlier.segment(id),
                _ => None,
            };
            if let Some(old) = replaced {
                self.dropped.extend(ObjectName::of(old).filter(|name| name.is_dead(&catalog)));
                if has_lost_unseen(old, &catalog) {
                    self.sweeper.suspect(old.id.partition);
                }
            }
            wanted_at = if is_pressing { Some(now) } else { wanted_at.or(Some(now + SNAPSHOT_INTERVAL)) };
        }
        wanted_at.into_iter().for_each(|at| self.want_snapshot(at));
        self.want_deletions();
        // An object that came and went between two looks shows in neither catalog. A sweep finds it.
        let has_missed_some = recorded_objects != catalog.store().recorded_objects;
        if has_missed_some || catalog.store().broken_claims != earlier.store().broken_claims {
            self.sweeper.suspect_all();
        }
    }

    fn want_snapshot(&mut self, at: Instant) {
        let at = at.max(self.rested_at.0);
        self.snapshot_due = Some(self.snapshot_due.map_or(at, |due| due.min(at)));
    }

    fn want_deletions(&mut self) {
        if !self.dropped.is_empty() {
            self.want_snapshot(self.rested_at.1);
        }
    }

    /// A snapshot has been stored that lacks the objects `dropped`.
    fn handle_snapshot(&mut self, size_bytes: usize, dropped: BTreeSet<ObjectName>) {
        let rest = Duration::from_secs_f64(size_bytes as f64 / SNAPSHOT_BYTES_PER_SECOND);
        let after = |rest: Duration| Instant::now() + rest.clamp(SNAPSHOT_GAP, SNAPSHOT_INTERVAL);
        (self.snapshot_due, self.rested_at) = (None, (after(rest), after(rest * DELETION_PATIENCE)));
        self.dropped.retain(|name| !dropped.contains(name));
        if !dropped.is_empty() {
            self.doomed.push_back((Instant::now() + timing::READER_GRACE, dropped));
        }
        self.want_deletions();
    }
}

/// Whether `old` is a manifest that has left objects behind which no record of the two catalogs names: segments that
/// have gone since, or its pages.
fn has_lost_unseen(old: &Segment, catalog: &Catalog) -> bool {
    let (Some(seal), Some(_)) = (old.seal, old.manifest()) else { return false };
    let base = catalog.partition(old.id.partition).map(|partition| partition.base());
    base.is_none_or(|base| base > seal.first_offset) || catalog.manifest_with(old.id).is_none()
}
