//! Keeps the set of partitions that are awake in step with the catalog, and with their use.
//!
//! A partition wakes as it is taken over: it finds its logs sealed, and loads its state when that is needed. So it falls
//! asleep only when its task has nothing under way, and nobody has a handle on it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tidelog_metadata::{Catalog, Change, NodeRole, Partition};
use tidelog_proto::PartitionId;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::inbox::Inbox;
use super::owner::{self, Orders};
use super::{Context, OwnedPartition};

/// The partitions of one broker.
pub(crate) struct Partitions {
    context: Arc<Context>,
    bed: Bed,
    /// `None` once the broker has stopped.
    state: Mutex<Option<State>>,
}

#[derive(Default)]
struct State {
    /// The catalog that `owned` reflects.
    catalog: Arc<Catalog>,
    owned: BTreeMap<PartitionId, Owned>,
    tasks: JoinSet<()>,
}

struct Owned {
    handle: Arc<OwnedPartition>,
    /// Dropping this tells the task that the partition is no longer ours.
    orders: watch::Sender<Orders>,
    /// Since its task last asked.
    was_used: bool,
}

/// A task's way out of the set.
#[derive(Clone)]
pub(super) struct Bed(Weak<Partitions>);

impl Bed {
    /// Takes the partition out, if it has not been used since the last call, has no work, and `is_idle` even then.
    pub(super) fn lie_down(&self, record: &Partition, is_idle: impl FnOnce() -> bool) -> bool {
        let Some(set) = self.0.upgrade() else { return false };
        let mut state = set.state.lock();
        let Some(state) = state.as_mut() else { return false };
        state.catch_up(&set);
        let Some(owned) = state.owned.get_mut(&record.id).filter(|it| it.handle.epoch == record.epoch) else {
            return false;
        };
        let is_used = std::mem::take(&mut owned.was_used) || Arc::strong_count(&owned.handle) > 1;
        let has_work = state.catalog.partition(record.id).is_none_or(|now| owner::has_work(&state.catalog, now));
        let sleeps = !is_used && !has_work && is_idle();
        if sleeps {
            state.owned.remove(&record.id);
            state.count(&set.context);
            while state.tasks.try_join_next().is_some() {}
        }
        sleeps
    }
}

impl Partitions {
    pub(crate) fn new(context: Context) -> Arc<Self> {
        let (context, state) = (Arc::new(context), Mutex::new(Some(State::default())));
        Arc::new_cyclic(|set| Self { context, bed: Bed(set.clone()), state })
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// The partition, woken if need be, if `record` gives it to this broker and is still true.
    pub(crate) fn get(&self, record: &Partition) -> Option<Arc<OwnedPartition>> {
        if record.owner != Some(self.context.id) {
            return None;
        }
        let mut state = self.state.lock();
        let state = state.as_mut()?;
        // The caller may have seen a new catalog before `follow_catalog` has.
        if state.owned.get(&record.id).is_none_or(|owned| owned.handle.epoch < record.epoch) {
            state.catch_up(self);
            state.update(self, record.id, true);
            state.count(&self.context);
        }
        let owned = state.owned.get_mut(&record.id)?;
        owned.was_used = true;
        Some(owned.handle.clone())
    }

    /// Those that are awake. Looking at them does not keep them so.
    pub(crate) fn awake(&self) -> Vec<Arc<OwnedPartition>> {
        self.state.lock().iter().flat_map(|state| state.owned.values()).map(|owned| owned.handle.clone()).collect()
    }

    /// Starts and ends partitions as the catalog changes. Dropping the future ends them all at once.
    pub(crate) async fn follow_catalog(self: Arc<Self>) {
        struct EndAll<'a>(&'a Partitions);

        impl Drop for EndAll<'_> {
            fn drop(&mut self) {
                self.0.state.lock().take();
            }
        }

        let (_end_all, context) = (EndAll(&self), self.context.clone());
        let _shrinking = tidelog_env::spawn(async move { context.cache.shrink().await });
        let mut catalogs = self.context.metadata.watch();
        catalogs.mark_changed();
        while catalogs.changed().await.is_ok() {
            if let Some(state) = &mut *self.state.lock() {
                state.catch_up(&self);
            }
        }
    }
}

impl State {
    fn catch_up(&mut self, set: &Partitions) {
        let catalog = set.context.metadata.catalog();
        if catalog.version() == self.catalog.version() {
            return;
        }
        let earlier = std::mem::replace(&mut self.catalog, catalog.clone());
        let mut bookies_changed = false;
        for change in catalog.changes_since(&earlier) {
            match change {
                Change::Partition(Partition { id, .. }) | Change::PartitionRemoved(id) => self.update(set, id, false),
                Change::Segment(segment) if segment.seal.is_some() => self.update(set, segment.id.partition, false),
                Change::Topic(topic) => topic.partitions.iter().for_each(|id| self.update(set, *id, false)),
                Change::Node(node) if node.role == NodeRole::Bookie => {
                    bookies_changed |=
                        earlier.node(node.id).is_some_and(|before| before.takes_work()) && !node.takes_work();
                }
                _ => {}
            }
        }
        if bookies_changed {
            self.owned.values().for_each(|owned| owned.orders.send_modify(|_| ()));
        }
        while self.tasks.try_join_next().is_some() {}
        self.count(&set.context);
    }

    fn count(&self, Context { id, metrics, .. }: &Context) {
        metrics.owned_partitions.set(self.catalog.share(*id).owned);
        metrics.awake_partitions.set(self.owned.len() as i64);
    }

    /// Gives a partition's task its orders, ends it, or starts one if there is work or the partition `is_wanted`.
    fn update(&mut self, set: &Partitions, id: PartitionId, is_wanted: bool) {
        let (catalog, context) = (&self.catalog, &set.context);
        let record = catalog.partition(id).filter(|record| record.owner == Some(context.id));
        let Some((record, topic)) = record.and_then(|record| Some((record, catalog.kept_topic(record.topic)?))) else {
            return drop(self.owned.remove(&id));
        };
        if let Some(owned) = self.owned.get(&id).filter(|owned| owned.handle.epoch == record.epoch) {
            let orders = Orders::new(catalog, record, topic);
            owned.orders.send_if_modified(|current| std::mem::replace(current, orders) != orders);
            return;
        }
        self.owned.remove(&id);
        if !is_wanted && !owner::has_work(catalog, record) {
            return;
        }
        let (epoch, without_queues) = (record.epoch, CancellationToken::new());
        let (requests, inbox) = mpsc::unbounded_channel();
        let (orders, told) = watch::channel(Orders::new(catalog, record, topic));
        let (publisher, tail) = watch::channel(None);
        let (inbox, bed) = (Inbox::new(inbox), set.bed.clone());
        let task = owner::run(context.clone(), record.clone(), told, inbox, publisher, without_queues.clone(), bed);
        let span = tracing::warn_span!("partition", topic = topic.name, number = record.number, epoch = epoch.0);
        self.tasks.spawn(tracing::Instrument::instrument(task, span));
        let (context, owned_since) = (context.clone(), Instant::now());
        let handle = Arc::new(OwnedPartition { id, epoch, context, requests, tail, owned_since, without_queues });
        self.owned.insert(id, Owned { handle, orders, was_used: false });
    }
}
