//! Keeps the hosts in step with the catalog: a partition of this broker has one unless its queues are asleep.
//!
//! Nobody has to wake a queue for a message. A partition whose queues sleep has no open segment, so the catalog changes
//! before any message is stored there, and whoever needs the hosts first catches up with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tidelog_env::Task;
use tidelog_metadata::{Catalog, Change, NodeRole, SubscriptionKey};
use tidelog_proto::wire::state::v1::QueueKey;
use tidelog_proto::{PartitionId, SubscriptionId, TopicId, TransactionId};

use super::host::Host;
use super::sleeping::Asleep;
use super::{Hub, Queues};

/// The hosts and hubs of one broker.
#[derive(Default)]
pub(super) struct Hosts(Mutex<State>);

#[derive(Default)]
struct State {
    /// The catalog that the rest reflects.
    catalog: Arc<Catalog>,
    hosts: BTreeMap<PartitionId, (Arc<Host>, Task)>,
    hubs: BTreeMap<SubscriptionId, Arc<Hub>>,
    started: u64,
    has_stopped: bool,
}

/// The queues of a partition that this broker owns.
pub(super) enum Hosted {
    Awake(Arc<Host>),
    Asleep(Asleep),
}

impl Queues {
    /// Starts and ends hosts as the catalog changes, and tells them of changes. Dropping the future ends them all.
    pub(crate) async fn follow_catalog(self) {
        struct EndAll<'a>(&'a Hosts);

        impl Drop for EndAll<'_> {
            fn drop(&mut self) {
                let ended = std::mem::replace(&mut *self.0.0.lock(), State { has_stopped: true, ..State::default() });
                drop(ended);
            }
        }

        let local = self.local.clone();
        let _shrinking = tidelog_env::spawn(async move { local.batches.shrink().await });
        let (_end_all, mut catalogs) = (EndAll(&self.local.hosts), self.router.metadata().watch());
        catalogs.mark_changed();
        while catalogs.changed().await.is_ok() {
            drop(self.caught_up());
        }
    }

    /// A subscription's hub. Its agenda has every partition that may have had a message before this call.
    pub(super) fn hub(&self, key: SubscriptionKey) -> Arc<Hub> {
        self.caught_up().hub(key)
    }

    /// The host of a partition, if it has one at this moment.
    pub(super) fn host_now(&self, id: PartitionId) -> Option<Arc<Host>> {
        self.local.hosts.0.lock().hosts.get(&id).map(|(host, _)| host.clone())
    }

    /// Each open transaction that holds messages in a queue of this broker, with that queue.
    pub(crate) fn pledges(&self) -> Vec<(TransactionId, QueueKey)> {
        let hosts = Vec::from_iter(self.local.hosts.0.lock().hosts.values().map(|(host, _)| host.clone()));
        let pledges = hosts.iter().flat_map(|host| host.queues_now()).flat_map(|live| {
            let key = QueueKey { topic: live.key.0.0, subscription: live.key.1.0, partition: live.host.place.1 };
            live.pledgees().into_iter().map(move |transaction| (transaction, key))
        });
        pledges.collect()
    }

    /// The queues of a partition as they are, if this broker owns it. This neither wakes them nor keeps them awake.
    pub(super) fn hosted(&self, id: PartitionId) -> Option<Hosted> {
        let state = self.caught_up();
        match state.hosts.get(&id) {
            Some((host, _)) => Some(Hosted::Awake(host.clone())),
            None => {
                let record = state.catalog.partition(id).filter(|record| record.owner == Some(self.router.id()))?;
                Asleep::new(&state.catalog, record).map(Hosted::Asleep)
            }
        }
    }

    /// The host of a partition, woken if need be, if this broker owns the partition.
    pub(super) fn host(&self, id: PartitionId) -> Option<Arc<Host>> {
        let mut state = self.caught_up();
        let host = state.hosts.get(&id).map(|(host, _)| host.clone()).or_else(|| state.start(self, id))?;
        host.note_use();
        Some(host)
    }

    /// Takes a host's leave, once it has sealed its log. If anything has happened meanwhile, another takes its place.
    pub(super) fn handle_asleep(&self, host: &Host) {
        let (mut state, id) = (self.caught_up(), host.partition.tenure().0);
        if state.hosts.get(&id).is_some_and(|(listed, _)| listed.slot == host.slot) {
            state.hosts.remove(&id);
            state.follow(self, id);
        }
        state.count(self);
    }

    fn caught_up(&self) -> MutexGuard<'_, State> {
        let mut state = self.local.hosts.0.lock();
        let catalog = self.router.catalog();
        if catalog.version() > state.catalog.version() && !state.has_stopped {
            let earlier = std::mem::replace(&mut state.catalog, catalog.clone());
            if catalog.queues() + earlier.queues() + state.hosts.len() > 0 {
                state.handle_changes(self, &earlier, &catalog);
            }
        }
        state
    }
}

impl State {
    fn handle_changes(&mut self, queues: &Queues, earlier: &Catalog, catalog: &Catalog) {
        let of_topic =
            |id: TopicId| catalog.kept_topic(id).into_iter().flat_map(|topic| topic.partitions.iter().copied());
        let mut changed = BTreeSet::new();
        for change in catalog.changes_since(earlier) {
            match change {
                Change::Partition(partition) => _ = changed.insert(partition.id),
                Change::PartitionRemoved(id) => _ = changed.insert(id),
                Change::Segment(segment) => _ = changed.insert(segment.id.partition),
                Change::Floor((id, _), _) if !self.hosts.contains_key(&id) => _ = changed.insert(id),
                Change::Topic(topic) => changed.extend(&topic.partitions),
                Change::Subscription(subscription) => {
                    let (key, is_new) = (subscription.key, earlier.subscription(subscription.key).is_none());
                    let awake = of_topic(key.0).filter_map(|id| Some(self.hosts.get(&id)?.0.slot)).collect::<Vec<_>>();
                    changed.extend(of_topic(key.0).filter(|id| is_new || self.hosts.contains_key(id)));
                    if !catalog.is_shown(&subscription) {
                        self.hubs.get(&key.1).into_iter().for_each(|hub| hub.offers.notify_waiters());
                    }
                    if !awake.is_empty() {
                        self.hub(key).agenda.lock().handle_revision(subscription.revision, awake);
                    }
                }
                Change::SubscriptionRemoved((topic, id)) => {
                    self.hubs.remove(&id).into_iter().for_each(|hub| hub.offers.notify_waiters());
                    changed.extend(of_topic(topic).filter(|id| self.hosts.contains_key(id)));
                }
                Change::Node(node) if node.role == NodeRole::Broker || !node.takes_work() => {
                    changed.extend(self.hosts.keys());
                }
                _ => {}
            }
        }
        changed.into_iter().for_each(|id| self.follow(queues, id));
        self.count(queues);
    }

    fn follow(&mut self, queues: &Queues, id: PartitionId) {
        let catalog = self.catalog.clone();
        let record = catalog.partition(id);
        match self.hosts.get(&id) {
            Some((host, _)) if record.is_some_and(|it| it.epoch <= host.partition.tenure().1) => {
                return host.news.notify_one();
            }
            Some(_) => drop(self.hosts.remove(&id)),
            None => {}
        }
        if record.is_some_and(|it| it.owner == Some(queues.router.id()) && !catalog.queues_may_sleep(it)) {
            self.start(queues, id);
        }
    }

    fn start(&mut self, queues: &Queues, id: PartitionId) -> Option<Arc<Host>> {
        let catalog = self.catalog.clone();
        let record = catalog.partition(id)?;
        let partition = queues.router.owned(record)?;
        self.started += 1;
        let host = Host::new(queues, partition, (record.topic, record.number), (id, self.started));
        for subscription in catalog.kept_subscriptions_of(record.topic) {
            self.hub(subscription.key).agenda.lock().handle_revision(subscription.revision, [host.slot]);
        }
        self.hosts.insert(id, (host.clone(), tidelog_env::spawn(host.clone().run())));
        self.count(queues);
        Some(host)
    }

    fn hub(&mut self, key: SubscriptionKey) -> Arc<Hub> {
        match self.catalog.kept_subscription(key) {
            Some(_) => self.hubs.entry(key.1).or_default().clone(),
            None => Arc::default(),
        }
    }

    fn count(&self, queues: &Queues) {
        queues.router.context().metrics.awake_hosts.set(self.hosts.len() as i64);
    }
}
