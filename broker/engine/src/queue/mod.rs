//! The queues of the partitions that this broker owns: one for each subscription in each.
//!
//! A partition with subscriptions has a [`host`] for one epoch. It restores the queues from the partition's queue log,
//! keeps that journal, and runs each queue's chores ([`live`]). The queues themselves are the state machine in
//! [`machine`]. A broker reaches them through [`owners`], and [`serving`] answers. A take looks only at
//! the queues on the subscription's [`agenda`].

mod agenda;
mod holdovers;
mod host;
mod length;
mod letters;
mod live;
mod machine;
mod owners;
mod reader;
mod serving;
mod shared_run;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_env::Task;
use tidelog_metadata::{Attachment, Catalog, Change, NodeRole};
use tidelog_proto::wire::queue::v1::Worker;
use tidelog_proto::{NodeId, PartitionId, SubscriptionId, TopicId};
use tokio::sync::Notify;

use self::agenda::Agenda;
use self::holdovers::Holdovers;
use self::host::Host;
use self::length::{Room, Trimming};
use self::letters::Slowest;
pub(crate) use self::letters::{check_no_endless_ring, past_eras};
pub(crate) use self::machine::Verdict;
pub(crate) use self::owners::{RETRY, current, owners, target};
use self::reader::RecentBatches;
pub(crate) use self::serving::verdict_of;
use self::shared_run::SharedRun;
use crate::routing::Router;

/// The queues of this broker, and the way to those of the others. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Queues {
    router: Router,
    local: Arc<Local>,
}

#[derive(Default)]
struct Local {
    hosts: Mutex<BTreeMap<PartitionId, (Arc<Host>, Task)>>,
    hubs: Mutex<BTreeMap<SubscriptionId, Weak<Hub>>>,
    batches: RecentBatches,
}

/// What the queues of one subscription share on one broker.
#[derive(Default)]
struct Hub {
    /// Wakes those who wait for messages: one of them if any will do.
    offers: Notify,
    agenda: Mutex<Agenda>,
    holdovers: Holdovers,
    room: Room,
    trimming: Trimming,
    tidying: SharedRun,
    slowest: Slowest,
}

impl Hub {
    /// The one who is woken may not come for the messages, so another is woken after this long.
    const SECOND_CALL: Duration = Duration::from_millis(10);

    fn call_again_soon(self: Arc<Self>) {
        tokio::spawn(async move {
            tokio::time::sleep(Self::SECOND_CALL).await;
            self.offers.notify_one();
        });
    }
}

impl Queues {
    pub(crate) fn new(router: Router) -> Self {
        Self { router, local: Arc::default() }
    }

    fn hub(&self, subscription: SubscriptionId) -> Arc<Hub> {
        let mut hubs = self.local.hubs.lock();
        hubs.get(&subscription).and_then(Weak::upgrade).unwrap_or_else(|| {
            let hub = Arc::default();
            hubs.insert(subscription, Arc::downgrade(&hub));
            hub
        })
    }

    /// The host of a partition, started if need be, if this broker owns the partition.
    fn host(&self, catalog: &Catalog, id: PartitionId) -> Option<Arc<Host>> {
        let record = catalog.partition(id)?;
        let partition = self.router.owned(record)?;
        let mut hosts = self.local.hosts.lock();
        if hosts.get(&id).is_none_or(|(host, _)| host.partition.tenure().1 < partition.tenure().1) {
            let host = Host::new(self, partition, (record.topic, record.number));
            hosts.insert(id, (host.clone(), tidelog_env::spawn(host.run())));
        }
        hosts.get(&id).map(|(host, _)| host.clone())
    }

    /// Starts and ends hosts as the catalog changes, and tells them of changes. Dropping the future ends them all.
    pub(crate) async fn follow_catalog(self) {
        struct EndAll<'a>(&'a Local);

        impl Drop for EndAll<'_> {
            fn drop(&mut self) {
                drop(std::mem::take(&mut *self.0.hosts.lock()));
            }
        }

        let (queues, metadata) = (&*self.local, self.router.metadata());
        let (_end_all, mut catalogs, mut seen) = (EndAll(queues), metadata.watch(), Arc::<Catalog>::default());
        catalogs.mark_changed();
        while catalogs.changed().await.is_ok() {
            let catalog = catalogs.borrow_and_update().clone();
            let earlier = std::mem::replace(&mut seen, catalog.clone());
            if catalog.subscriptions().len() + earlier.subscriptions().len() == 0 && queues.hosts.lock().is_empty() {
                continue;
            }
            let of_topic = |id: TopicId| catalog.topic(id).map(|topic| topic.partitions.clone()).unwrap_or_default();
            let mut changed = BTreeSet::new();
            for change in catalog.changes_since(&earlier) {
                match change {
                    Change::Partition(partition) => _ = changed.insert(partition.id),
                    Change::PartitionRemoved(id) => _ = changed.insert(id),
                    Change::Segment(segment) => _ = changed.insert(segment.id.partition),
                    Change::Topic(topic) => changed.extend(&topic.partitions),
                    Change::Subscription(subscription) => changed.extend(of_topic(subscription.key.0)),
                    Change::SubscriptionRemoved((topic, id)) => {
                        queues
                            .hubs
                            .lock()
                            .remove(&id)
                            .and_then(|hub| hub.upgrade())
                            .inspect(|hub| hub.offers.notify_waiters());
                        changed.extend(of_topic(topic));
                    }
                    Change::Node(node) if node.role == NodeRole::Broker || !node.takes_work() => {
                        changed.extend(queues.hosts.lock().keys());
                    }
                    _ => {}
                }
            }
            changed.into_iter().for_each(|id| self.follow(&catalog, id));
        }
    }

    fn follow(&self, catalog: &Catalog, id: PartitionId) {
        let is_subscribed = catalog.partition(id).is_some_and(|it| catalog.subscriptions_of(it.topic).next().is_some());
        // A host stays for its epoch, because the queue log has one writer in each.
        let is_wanted = is_subscribed || self.local.hosts.lock().contains_key(&id);
        if let Some(host) = is_wanted.then(|| self.host(catalog, id)).flatten() {
            return host.news.notify_one();
        }
        let mut hosts = self.local.hosts.lock();
        let is_over = |host: &Host| {
            catalog.partition(id).map_or(catalog.is_partition_deleted(id), |it| it.epoch > host.partition.tenure().1)
        };
        if hosts.get(&id).is_some_and(|(host, _)| is_over(host)) {
            hosts.remove(&id);
        }
    }
}

pub(crate) fn worker_to_wire(Attachment { broker, token }: Attachment) -> Worker {
    Worker { broker: broker.0, token }
}

fn worker_from_wire(Worker { broker, token }: Worker) -> Attachment {
    Attachment { broker: NodeId(broker), token }
}
