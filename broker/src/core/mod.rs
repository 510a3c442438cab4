//! The broker's core: what every front door calls. It answers for any partition, whoever owns it.

mod asking;
mod ends;
mod fetch;
mod former_homes;
mod forward;
mod group_fetch;
mod memory;
mod publish;
mod route;
mod topics;
mod turn;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use tidelog_env::{Env, Task};
use tidelog_metadata::{MetadataClient, Partition, StoreLink, Topic};
use tidelog_proto::{Error, NodeId, Result, Timestamp};
use tokio_util::task::TaskTracker;

use self::forward::Peers;
use self::memory::PublishMemory;
pub(crate) use self::memory::Reservation;
pub(crate) use self::route::Route;
pub(crate) use self::turn::{Baton, Turn, Turns};
use crate::BrokerConfig;
use crate::access::Passes;
use crate::groups::Attendance;
use crate::metrics::Metrics;
use crate::partition::{Context, OwnedPartition, Partitions};
use crate::queue::Queues;

/// A handle on the core. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Core(Arc<Inner>);

struct Inner {
    env: Env,
    config: BrokerConfig,
    metrics: Metrics,
    memory: PublishMemory,
    peers: Peers,
    attendance: Attendance,
    queues: Queues,
    passes: Passes,
    round_robin: AtomicU32,
    publishes: TaskTracker,
    /// Set once the metadata service has answered.
    partitions: OnceLock<Arc<Partitions>>,
}

impl Core {
    /// A core that answers "try again" until [`Core::connect`].
    pub(crate) fn new(env: Env, config: BrokerConfig, metrics: Metrics) -> Self {
        let peers = Peers::new(&env);
        let (memory, attendance, queues, passes, round_robin, publishes, partitions) = Default::default();
        Self(Arc::new(Inner {
            env,
            config,
            metrics,
            memory,
            peers,
            attendance,
            queues,
            passes,
            round_robin,
            publishes,
            partitions,
        }))
    }

    /// Serves the partitions and members that the catalog gives to the broker `id`, for as long as the tasks live.
    pub(crate) fn connect(&self, id: NodeId, metadata: &MetadataClient, link: StoreLink) -> [Task; 4] {
        let context = || Context::new(self.env(), id, metadata, link, self.config(), &self.0.metrics);
        [
            tidelog_env::spawn(self.0.partitions.get_or_init(|| Partitions::new(context())).clone().follow_catalog()),
            tidelog_env::spawn(self.0.attendance.clone().follow_catalog(id, metadata.clone())),
            tidelog_env::spawn(Queues::follow_catalog(self.clone())),
            tidelog_env::spawn(Passes::follow_tokens(self.clone())),
        ]
    }

    pub(crate) fn env(&self) -> &Env {
        &self.0.env
    }

    pub(crate) fn config(&self) -> &BrokerConfig {
        &self.0.config
    }

    pub(crate) fn attendance(&self) -> &Attendance {
        &self.0.attendance
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    pub(crate) fn passes(&self) -> &Passes {
        &self.0.passes
    }

    pub(crate) fn queues(&self) -> &Queues {
        &self.0.queues
    }

    /// The partition, if `record` gives it to this broker.
    pub(crate) fn owned(&self, record: &Partition) -> Option<Arc<OwnedPartition>> {
        self.partitions().ok()?.get(record)
    }

    /// Runs `work`, which decompresses a batch, off the async threads and beside few enough others.
    pub(crate) async fn decompress<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.0.memory.decompressing(self.env().compute(work)).await
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.0.env.clock.now().into()
    }

    pub(crate) fn metadata(&self) -> Result<&MetadataClient> {
        Ok(&self.partitions()?.context().metadata)
    }

    pub(crate) fn context(&self) -> Result<&Context> {
        Ok(self.partitions()?.context())
    }

    /// Sets aside memory for a publish of `size_bytes`, waiting for earlier ones to be confirmed if need be.
    pub(crate) async fn reserve(&self, size_bytes: usize) -> Result<Reservation> {
        self.0.memory.reserve(size_bytes).await
    }

    /// The partition for messages that do not call for one.
    pub(crate) fn next_partition(&self, topic: &Topic) -> u32 {
        self.0.round_robin.fetch_add(1, Ordering::Relaxed) % topic.settings.partitions
    }

    fn partitions(&self) -> Result<&Partitions> {
        let waiting = || Error::unavailable("the broker is waiting for the metadata service; try again");
        self.0.partitions.get().map(Arc::as_ref).ok_or_else(waiting)
    }
}
