//! Reaches any partition from any broker: finds its owner, calls or forwards to it, and tries again when it changes.

mod asking;
mod ends;
mod fetch;
mod former_homes;
mod forward;
mod group_fetch;
mod letters;
mod markers;
mod positions;
mod publish;
mod route;
mod topics;

use std::sync::Arc;

use tidelog_env::Env;
use tidelog_metadata::{Catalog, MetadataClient, Partition};
use tidelog_proto::{NodeId, Result, Timestamp};
use tokio_util::task::TaskTracker;

use self::forward::Channels;
pub(crate) use self::letters::{MOVE_BYTES, MOVE_MESSAGES};
pub(crate) use self::publish::{Approvers, Joining, LengthLimits};
pub(crate) use self::route::Route;
pub(crate) use self::topics::deleted;
use crate::catalogs;
use crate::partition::{Context, OwnedPartition, Partitions, PublishMemory, Reservation};

/// Cheap to clone.
#[derive(Clone)]
pub(crate) struct Router(Arc<Inner>);

struct Inner {
    partitions: Arc<Partitions>,
    channels: Channels,
    memory: PublishMemory,
    heard_ends: asking::HeardEnds,
    /// The publishes under way that a broker answers before it stops. A stream never runs dry, so its own are left out.
    publishes: TaskTracker,
}

impl Router {
    pub(crate) fn new(partitions: Arc<Partitions>, publishes: TaskTracker) -> Self {
        let channels = Channels::new(&partitions.context().env);
        Self(Arc::new(Inner {
            partitions,
            channels,
            memory: PublishMemory::default(),
            heard_ends: Default::default(),
            publishes,
        }))
    }

    pub(crate) fn context(&self) -> &Context {
        self.0.partitions.context()
    }

    /// This broker's.
    pub(crate) fn id(&self) -> NodeId {
        self.context().id
    }

    pub(crate) fn env(&self) -> &Env {
        &self.context().env
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.env().clock.now().into()
    }

    pub(crate) fn metadata(&self) -> &MetadataClient {
        &self.context().metadata
    }

    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.metadata().catalog()
    }

    /// Shows a change that was made through another broker, unless metadata is out of reach.
    pub(crate) async fn latest_catalog(&self) -> Arc<Catalog> {
        catalogs::latest(self.metadata()).await
    }

    /// The partition, if `record` gives it to this broker.
    pub(crate) fn owned(&self, record: &Partition) -> Option<Arc<OwnedPartition>> {
        self.0.partitions.get(record)
    }

    /// This broker's partitions that are awake.
    pub(crate) fn awake(&self) -> Vec<Arc<OwnedPartition>> {
        self.0.partitions.awake()
    }

    /// Runs `work`, which decompresses a batch, off the async threads and beside few enough others.
    pub(crate) async fn decompress<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.0.memory.decompressing(self.env().compute(work)).await
    }

    /// Sets aside memory for a publish of `size_bytes`, waiting for earlier ones to be confirmed if need be.
    pub(crate) async fn reserve(&self, size_bytes: usize) -> Result<Reservation> {
        self.0.memory.reserve(size_bytes).await
    }
}
