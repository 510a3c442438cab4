//! Keeps the set of owned partitions in step with the catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tidelog_metadata::{Catalog, Change, NodeRole, Partition};
use tidelog_proto::{PartitionId, TopicId};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::inbox::Inbox;
use super::owner::{self, Orders};
use super::{Context, OwnedPartition};

/// The partitions of one broker.
pub(crate) struct Partitions {
    context: Arc<Context>,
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
}

impl Partitions {
    pub(crate) fn new(context: Context) -> Arc<Self> {
        Arc::new(Self { context: Arc::new(context), state: Mutex::new(Some(State::default())) })
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// The partition, if `record` gives it to this broker and is still true.
    pub(crate) fn get(&self, record: &Partition) -> Option<Arc<OwnedPartition>> {
        if record.owner != Some(self.context.id) {
            return None;
        }
        let mut state = self.state.lock();
        let state = state.as_mut()?;
        // The caller may have seen a new catalog before `follow_catalog` has.
        if state.owned.get(&record.id).is_none_or(|owned| owned.handle.epoch < record.epoch) {
            state.catch_up(&self.context);
        }
        state.owned.get(&record.id).map(|owned| owned.handle.clone())
    }

    /// Starts and ends partitions as the catalog changes. Dropping the future ends them all at once.
    pub(crate) async fn follow_catalog(self: Arc<Self>) {
        struct EndAll<'a>(&'a Partitions);

        impl Drop for EndAll<'_> {
            fn drop(&mut self) {
                self.0.state.lock().take();
            }
        }

        let _end_all = EndAll(&self);
        let mut catalogs = self.context.metadata.watch();
        catalogs.mark_changed();
        while catalogs.changed().await.is_ok() {
            if let Some(state) = &mut *self.state.lock() {
                state.catch_up(&self.context);
            }
        }
    }
}

impl State {
    fn catch_up(&mut self, context: &Arc<Context>) {
        let catalog = context.metadata.catalog();
        let earlier = std::mem::replace(&mut self.catalog, catalog.clone());
        let mut bookies_changed = false;
        for change in catalog.changes_since(&earlier) {
            match change {
                Change::Partition(record) => self.update(context, &record),
                Change::PartitionRemoved(id) => drop(self.owned.remove(&id)),
                Change::Segment(segment) if segment.seal.is_some() => {
                    catalog.partition(segment.id.partition).into_iter().for_each(|record| self.update(context, record));
                }
                Change::Topic(topic) => self.update_topic(context, topic.id),
                Change::Subscription(subscription) => self.update_topic(context, subscription.key.0),
                Change::SubscriptionRemoved((topic, _)) => self.update_topic(context, topic),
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
        context.metrics.owned_partitions.set(self.owned.len() as i64);
    }

    fn update_topic(&mut self, context: &Arc<Context>, topic: TopicId) {
        let catalog = self.catalog.clone();
        let ids = catalog.topic(topic).into_iter().flat_map(|topic| &topic.partitions);
        ids.filter_map(|id| catalog.partition(*id)).for_each(|record| self.update(context, record));
    }

    fn update(&mut self, context: &Arc<Context>, record: &Partition) {
        let topic = self.catalog.topic(record.topic).filter(|_| record.owner == Some(context.id));
        let Some(topic) = topic else { return drop(self.owned.remove(&record.id)) };
        let orders = Orders::new(&self.catalog, record, topic);
        match self.owned.get(&record.id) {
            Some(owned) if owned.handle.epoch == record.epoch => {
                owned.orders.send_if_modified(|current| std::mem::replace(current, orders) != orders);
            }
            _ => {
                let span = tracing::warn_span!(
                    "partition",
                    topic = topic.name,
                    number = record.number,
                    epoch = record.epoch.0
                );
                let owned = self.start(context, record, orders, span);
                self.owned.insert(record.id, owned);
            }
        }
    }

    fn start(&mut self, context: &Arc<Context>, record: &Partition, orders: Orders, span: tracing::Span) -> Owned {
        let (requests, inbox) = mpsc::unbounded_channel();
        let (orders, told) = watch::channel(orders);
        let (publisher, tail) = watch::channel(None);
        let task = owner::run(context.clone(), record.clone(), told, Inbox::new(inbox), publisher);
        self.tasks.spawn(tracing::Instrument::instrument(task, span));
        let handle = OwnedPartition {
            id: record.id,
            epoch: record.epoch,
            context: context.clone(),
            requests,
            tail,
            owned_since: Instant::now(),
        };
        Owned { handle: Arc::new(handle), orders }
    }
}
