//! The partitions that this broker owns.
//!
//! One that is awake has a task, which takes the partition over, writes to it and gives it up ([`owner`]). One whose
//! logs are sealed, and that nobody uses, is asleep: the broker keeps nothing of it but its records ([`set`]). Reads
//! do not pass through that task: they follow the [`Tail`] that it publishes ([`reader`]).

mod admission;
mod appender;
mod by_time;
mod checkpoints;
mod counting;
mod for_queues;
mod for_transactions;
mod inbox;
mod load;
mod memory;
mod owner;
mod read_ahead;
mod reader;
mod references;
mod segments;
mod set;
mod sight;
mod tail;
mod tail_cache;
mod turn;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bookkeeper_lite::{Bookies, ObjectReader, Zone};
use tidelog_env::Env;
use tidelog_metadata::{Catalog, MetadataClient, StoreLink};
use tidelog_node::bucket::BucketError;
use tidelog_proto::batch::Batch;
use tidelog_proto::wire::batch::v1::Rate;
use tidelog_proto::wire::owner::v1::ActiveProducer;
use tidelog_proto::{
    Acks, Epoch, Error, ErrorCode, NodeId, Offset, PartitionId, Published, Result, SegmentId, Timestamp,
};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

pub(crate) use self::admission::{Admission, Claim, Grant};
pub(crate) use self::for_queues::Logged;
use self::inbox::Request;
pub(crate) use self::memory::PublishMemory;
pub use self::memory::Reservation;
use self::read_ahead::ReadAhead;
pub(crate) use self::reader::Reader;
pub(crate) use self::set::Partitions;
use self::tail::Tail;
pub(crate) use self::tail::Watcher;
use self::tail_cache::TailCache;
use self::turn::GoAhead;
pub(crate) use self::turn::Turn;
pub use self::turn::Turns;
use crate::config::BrokerConfig;
use crate::log_state::{Budget, Elsewhere, LogState, Now, Offer, SteadyClock};
use crate::metrics::{CrossZone, Metrics};
use crate::timing;

/// How long the owner tries to make sure that it still is one.
const CHECK_PATIENCE: Duration = Duration::from_secs(1);

/// The memory for reads from bookies that are under way.
const READ_BYTES: usize = 96 << 20;

/// What all partitions of a broker share.
pub(crate) struct Context {
    pub(crate) id: NodeId,
    /// Empty where there are no zones.
    pub(crate) zone: String,
    pub(crate) metadata: MetadataClient,
    pub(crate) bookies: Bookies,
    pub(crate) objects: ObjectReader,
    pub(crate) env: Env,
    pub(crate) metrics: Metrics,
    cache: TailCache,
    read_ahead: ReadAhead,
    resolving: references::Resolving,
    read_bytes: Semaphore,
    log_state_budget: Arc<Budget>,
    steady_clock: SteadyClock,
}

impl Context {
    pub(crate) fn new(
        env: &Env,
        id: NodeId,
        metadata: &MetadataClient,
        link: StoreLink,
        config: &BrokerConfig,
        metrics: &Metrics,
    ) -> Self {
        let CrossZone { replication: written_bytes, bookie_reads: read_bytes, .. } = metrics.cross_zone.clone();
        let bookies =
            Bookies::new(env, metadata, Zone { name: config.zone.as_str().into(), written_bytes, read_bytes });
        Self {
            zone: config.zone.clone(),
            resolving: Default::default(),
            id,
            metadata: metadata.clone(),
            objects: ObjectReader::new(link, bookies.clone(), config.cache.clone()),
            bookies,
            env: env.clone(),
            cache: TailCache::new(config.tail_cache_bytes),
            read_ahead: ReadAhead::default(),
            read_bytes: Semaphore::new(READ_BYTES),
            log_state_budget: Budget::new(config.remembered_ids, metrics.remembered_ids.clone()),
            steady_clock: SteadyClock::new(env.clock.now()),
            metrics: metrics.clone(),
        }
    }

    fn now(&self) -> Timestamp {
        self.env.clock.now().into()
    }

    pub(crate) fn log_state_time(&self) -> Now {
        self.steady_clock.read(self.now())
    }
}

/// A valid batch on its way to being stored. Its memory stays reserved for as long as anyone holds it.
pub(crate) struct Publish {
    pub(crate) batch: Batch,
    pub(crate) offer: Offer,
    pub(crate) acks: Acks,
    /// The number of partitions that its keys were routed by, or zero.
    pub(crate) routed_by: u32,
    /// Whether it may use the room that full bookies keep for dead letters and markers.
    pub(crate) uses_reserve: bool,
    /// Set before it is screened, if the topic has grown lately.
    pub(crate) elsewhere: OnceLock<Elsewhere>,
    /// The number of its transaction, once the coordinator has said that this partition is part of that.
    pub(crate) joined: OnceLock<u64>,
    /// Given once the batch has its offsets.
    pub(crate) go_ahead: GoAhead,
    pub(crate) _reservation: Option<Reservation>,
}

/// Work that the partition's task does on its log state for somebody else.
type LogStateJob = Box<dyn FnOnce(&mut LogState) + Send>;

/// How many of those wait at most.
const LOG_STATE_JOBS: usize = 64;

/// A handle on a partition that this broker owns under one epoch. The partition stays awake while anybody has one.
pub(crate) struct OwnedPartition {
    id: PartitionId,
    epoch: Epoch,
    context: Arc<Context>,
    /// Bounded by the memory that each publish has reserved.
    requests: mpsc::UnboundedSender<Request>,
    /// `None` during the take-over, and closed once the partition has been given up.
    tail: watch::Receiver<Option<Tail>>,
    owned_since: Instant,
    /// Cancelled once queues need the log state's marks.
    without_queues: CancellationToken,
}

impl OwnedPartition {
    /// Stores a batch, and answers when its acks say so.
    pub(crate) async fn publish(&self, publish: Arc<Publish>, admission: Admission) -> Result<Published> {
        self.end().await?;
        let (answer, answered) = oneshot::channel();
        self.requests.send(Request { publish, admission, answer }).map_err(|_| moved())?;
        match timeout(timing::CONFIRM_TIMEOUT, answered).await {
            // A deposed owner does not know the producer's last batches, and this answer would make it start over.
            Ok(Ok(Err(error))) if matches!(error.code, ErrorCode::OutOfOrderSequence | ErrorCode::UnknownProducer) => {
                Box::pin(self.check_still_owner(&error.message)).await.and(Err(error))
            }
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(Error::outcome_unknown("the broker lost the partition before a majority had answered")),
            Err(_) => Err(Error::outcome_unknown("no majority of bookies answered in time")),
        }
    }

    /// Comes before a refusal that only the present owner may give, for the reason `why`.
    async fn check_still_owner(&self, why: &str) -> Result<()> {
        let unsure = |_| Error::unavailable(format!("{why}, and the metadata service does not answer; try again"));
        let catalog = timeout(CHECK_PATIENCE, self.context.metadata.sync()).await.map_err(unsure)??;
        catalog.partition(self.id).filter(|record| record.epoch == self.epoch).map(drop).ok_or_else(moved)
    }

    /// The offset after the last confirmed message. It waits for the take-over.
    pub(crate) async fn end(&self) -> Result<Offset> {
        self.with_tail(|tail| tail.end).await
    }

    /// Completes once the partition has been given up.
    pub(crate) async fn given_up(&self) {
        drop(self.tail.clone().wait_for(|_| false).await);
    }

    /// What `look` makes of the tail. It waits for the take-over.
    async fn with_tail<T>(&self, look: impl Fn(&Tail) -> T) -> Result<T> {
        self.tail.has_changed().map_err(|_| moved())?;
        if let Some(tail) = &*self.tail.borrow() {
            return Ok(look(tail));
        }
        let taking_over = || {
            Error::unavailable("the partition is being taken over, and waits for a majority of its bookies; try again")
        };
        self.tail_once(timing::TAKE_OVER_PATIENCE, |tail| Some(look(tail))).await?.ok_or_else(taking_over)
    }

    /// The end, for a caller that needs to know whether it has reached `offset`. A deposed owner's end is too low, and
    /// to be told that an offset is out of range would make a consumer reset its position.
    pub(crate) async fn end_for(&self, offset: Offset) -> Result<Offset> {
        let end = self.end().await?;
        if offset <= end {
            return Ok(end);
        }
        Box::pin(self.check_still_owner("the offset is past the end that this broker knows")).await?;
        self.end().await
    }

    /// The size of the confirmed part of a segment whose seal the catalog does not show yet.
    pub(crate) fn confirmed_bytes(&self, segment: SegmentId) -> Option<u64> {
        let tail = self.tail.borrow();
        tail.as_ref()?.recent.iter().find(|(id, _)| *id == segment).map(|(_, confirmed)| confirmed.size_bytes)
    }

    /// The idempotent producers that it has heard from last.
    pub(crate) async fn active_producers(&self, most: usize) -> Result<Vec<ActiveProducer>> {
        let now = self.context.log_state_time();
        self.with_log_state(move |log_state| log_state.active_producers(most, now)).await
    }

    /// What `job` makes of the log state, which is loaded for it if need be. The log state runs ahead of the end.
    pub(crate) async fn with_log_state<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut LogState) -> T + Send + 'static,
    ) -> Result<T> {
        self.end().await?;
        let jobs = self.tail.borrow().as_ref().map(|tail| tail.log_state_jobs.clone()).ok_or_else(moved)?;
        let (answer, answered) = oneshot::channel();
        jobs.send(Box::new(move |log_state| drop(answer.send(job(log_state))))).await.map_err(|_| moved())?;
        answered.await.map_err(|_| match jobs.is_closed() {
            true => moved(),
            false => Error::unavailable("the partition's state cannot be loaded; try again"),
        })
    }

    /// The confirmed size of the segments that `catalog` shows open.
    pub(crate) fn open_bytes(&self, catalog: &Catalog) -> u64 {
        let tail = self.tail.borrow();
        let recent = tail.iter().flat_map(|tail| &tail.recent);
        let open = recent.filter(|(id, _)| catalog.segment(*id).is_some_and(|segment| segment.seal.is_none()));
        open.map(|(_, confirmed)| confirmed.size_bytes).sum()
    }

    /// What has been published to it of late.
    pub(crate) fn rate(&self) -> Rate {
        let now = self.context.now();
        let rate = |tail: &Tail| Rate {
            messages_per_second: tail.messages.per_second(now),
            bytes_per_second: tail.bytes.per_second(now),
        };
        self.tail.borrow().as_ref().map(rate).unwrap_or_default()
    }

    /// What `find` finds in the tail, as soon as it does, or `None` if that takes longer than `patience`.
    async fn tail_once<T>(&self, patience: Duration, find: impl Fn(&Tail) -> Option<T>) -> Result<Option<T>> {
        let (mut tail, mut found) = (self.tail.clone(), None);
        let is_there = |tail: &Option<Tail>| {
            found = tail.as_ref().and_then(&find);
            found.is_some()
        };
        if let Ok(waited) = timeout(patience, tail.wait_for(is_there)).await {
            waited.map_err(|_| moved())?;
        }
        Ok(found)
    }
}

pub(crate) fn moved() -> Error {
    Error::new(ErrorCode::NotOwner, "the partition is moving to another owner; try again")
}

pub(crate) fn store_failure(error: BucketError) -> Error {
    match error {
        BucketError::Damaged(cause) => Error::new(ErrorCode::DataDamaged, cause),
        BucketError::NotFound(cause) => {
            Error::new(ErrorCode::DataDamaged, format!("a tiered segment is missing: {cause}"))
        }
        BucketError::Refused(cause) | BucketError::Unavailable(cause) => {
            Error::unavailable(format!("tiered or compacted messages cannot be read: {cause}; try again"))
        }
    }
}
