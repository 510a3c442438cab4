//! The task of one partition for one epoch: take it over, serve it, give it up.
//!
//! Nothing here outlives the epoch. Whatever goes wrong, the way out is the same: drop all state and release the
//! partition, so that the next owner, which may be this broker again, starts from what the bookies hold.

use std::sync::Arc;
use std::time::Duration;

use bookkeeper_lite::{RecoveryError, Stopped, recover};
use tidelog_env::backoff::Backoff;
use tidelog_metadata::{Catalog, Command, Partition, Topic};
use tidelog_proto::{Error, ErrorCode, LogKind, TopicSettings};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::appender::Appender;
use super::inbox::Inbox;
use super::load::{self, Loaded};
use super::set::Bed;
use super::tail::Tail;
use super::{Context, LOG_STATE_JOBS, LogStateJob};
use crate::timing;

/// An owner that cannot get at a partition's bookies for this long lets another broker try.
pub(super) const GIVE_UP_AFTER: Duration = Duration::from_secs(5);

/// A checkpoint that only tiering waits for is written within this long after a take-over, and not in its first half,
/// when partitions that clients wait for need the bookies.
const COVER_WITHIN: Duration = Duration::from_secs(4);

/// Between failed tries to load a log state that only queues wait for.
const LOAD_PAUSE: Duration = Duration::from_millis(200);

const RETRY: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));

/// What the catalog asks of a partition's task. It is sent again unchanged when a bookie stops taking work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Orders {
    pub(super) settings: TopicSettings,
    /// The size at which a segment of messages rolls.
    pub(super) segment_bytes: u64,
    pub(super) hand_over: bool,
    pub(super) is_growing: bool,
    /// The message segments below this number are to be sealed now.
    pub(super) seal_before: u64,
    /// The newest sealed message segment, if tiering and retention wait for a checkpoint that covers it.
    pub(super) uncovered: Option<u64>,
}

impl Orders {
    pub(super) fn new(catalog: &Catalog, record: &Partition, topic: &Topic) -> Self {
        Self {
            settings: topic.settings,
            segment_bytes: catalog.roll_bytes(topic.settings),
            hand_over: record.successor.is_some(),
            is_growing: topic.is_growing(),
            seal_before: record.upkeep.seal_before,
            uncovered: uncovered(catalog, record),
        }
    }

    /// Whether a batch may be stored whose keys were routed by so many partitions.
    pub(super) fn check_routing(&self, routed_by: u32) -> Result<(), Error> {
        let partitions = self.settings.partitions;
        if (1..partitions).contains(&routed_by) {
            let why =
                format!("the topic has grown from {routed_by} to {partitions} partitions; route the messages again");
            return Err(Error::new(ErrorCode::TopicGrew, why));
        }
        if routed_by > partitions || (routed_by > 0 && self.is_growing) {
            return Err(Error::unavailable("the topic is growing; try again"));
        }
        Ok(())
    }
}

/// Whether a partition needs its task even if nobody uses it.
pub(super) fn has_work(catalog: &Catalog, record: &Partition) -> bool {
    record.successor.is_some() || catalog.has_open_segment(record.id) || uncovered(catalog, record).is_some()
}

fn uncovered(catalog: &Catalog, record: &Partition) -> Option<u64> {
    let sealed = catalog.log(record.id, LogKind::Messages).rfind(|segment| segment.seal.is_some());
    sealed.map(|segment| segment.id.number).filter(|number| *number >= record.upkeep.covered)
}

/// Why the task stops serving.
#[derive(Debug)]
pub(super) enum Ending {
    /// Another broker is to have the partition, and nothing is in flight.
    HandedOver,
    /// The partition has a newer epoch, or has been deleted.
    Deposed,
    /// It has nothing to do. It keeps its owner and its epoch, and the next use starts another task.
    Asleep,
    /// This owner cannot serve it.
    Failed(String),
}

impl From<Stopped> for Ending {
    fn from(stopped: Stopped) -> Self {
        match stopped {
            Stopped::Closed => Self::HandedOver,
            Stopped::Deposed => Self::Deposed,
            Stopped::Stuck | Stopped::Refused(_) => Self::Failed(stopped.to_string()),
        }
    }
}

pub(super) async fn run(
    context: Arc<Context>,
    record: Partition,
    orders: watch::Receiver<Orders>,
    mut inbox: Inbox,
    tail: watch::Sender<Option<Tail>>,
    without_queues: CancellationToken,
    bed: Bed,
) {
    let (to_log_state, log_state_jobs) = mpsc::channel(LOG_STATE_JOBS);
    let tenure = Tenure {
        context: &context,
        record: &record,
        orders: orders.clone(),
        inbox: &mut inbox,
        log_state_jobs,
        tail,
        without_queues,
        bed,
    };
    let ending = tokio::select! {
        biased;
        () = revoked(orders.clone()) => Ending::Deposed,
        Err(ending) = tenure.serve(to_log_state) => ending,
    };
    inbox.close();
    match &ending {
        Ending::Asleep => return,
        Ending::Failed(cause) => tracing::warn!(cause, "giving the partition up"),
        Ending::HandedOver | Ending::Deposed => {}
    }
    // Also when a bookie has said "fenced": if the catalog did not agree, the partition would have no owner that serves.
    let release =
        context.metadata.propose_until_decided(Command::Release { partition: record.id, epoch: record.epoch });
    tokio::select! {
        biased;
        () = revoked(orders) => {}
        _ = Box::pin(release) => {}
    }
}

async fn revoked(mut orders: watch::Receiver<Orders>) {
    while orders.changed().await.is_ok() {}
}

/// What the task has for as long as it serves.
pub(super) struct Tenure<'a> {
    pub(super) context: &'a Context,
    /// The partition as it was when this epoch began.
    pub(super) record: &'a Partition,
    pub(super) orders: watch::Receiver<Orders>,
    pub(super) inbox: &'a mut Inbox,
    pub(super) log_state_jobs: mpsc::Receiver<LogStateJob>,
    pub(super) tail: watch::Sender<Option<Tail>>,
    without_queues: CancellationToken,
    bed: Bed,
}

impl Tenure<'_> {
    /// Each stage is boxed, so that an idle partition's task is small.
    async fn serve(mut self, log_state_jobs: mpsc::Sender<LogStateJob>) -> Result<std::convert::Infallible, Ending> {
        Box::pin(self.take_over()).await?;
        // Retention may have removed the last segment since the epoch began, and only the newest record tells its end.
        let catalog = self.context.metadata.catalog();
        let end = catalog.sealed_end(catalog.partition(self.record.id).ok_or(Ending::Deposed)?);
        let has_transactions = catalog.has_transactions(self.record.id);
        drop(catalog);

        // Without transactions, reads need no log state. So a partition that nobody writes to is spared loading it, once its
        // segments are covered.
        let (mut cover_from, mut at_hand) = (self.cover_from(), None);
        if has_transactions {
            at_hand = Some(Box::pin(self.load_when_needed(cover_from, true)).await?);
        }
        let transactions = at_hand.as_ref().map(|it| it.log_state.transactions.clone()).unwrap_or_default();
        let (recent, marks, messages, bytes, watchers) = Default::default();
        self.tail.send_replace(Some(Tail {
            end,
            recent,
            marks,
            transactions,
            messages,
            bytes,
            watchers,
            log_state_jobs,
        }));
        loop {
            let loaded = match at_hand.take() {
                Some(loaded) => loaded,
                None => self.load_when_needed(cover_from, false).await?,
            };
            let end = self.tail.borrow().as_ref().map_or(end, |tail| tail.end);
            self = Box::pin(Appender::new(self, end, loaded, cover_from).run()).await?;
            cover_from = Instant::now();
        }
    }

    /// Ends the task if nobody has used the partition since the last call. Its logs must be idle.
    pub(super) fn sleep_if_unused(&mut self) -> Result<(), Ending> {
        if self.bed.lie_down(self.record, || self.inbox.peek().is_none()) { Err(Ending::Asleep) } else { Ok(()) }
    }

    async fn take_over(&self) -> Result<(), Ending> {
        let Partition { id, epoch, .. } = *self.record;
        let Context { bookies, env, metadata, metrics, .. } = self.context;
        if metadata.catalog().is_open(id, LogKind::Messages) {
            metrics.take_overs.inc();
        }
        let (give_up_at, mut backoff, mut attempt) = (Instant::now() + GIVE_UP_AFTER, RETRY, 0);
        loop {
            match recover(bookies, id, epoch, attempt).await {
                Ok(()) => return Ok(()),
                Err(RecoveryError::Deposed) => return Err(Ending::Deposed),
                Err(error) if Instant::now() >= give_up_at => return Err(Ending::Failed(error.to_string())),
                Err(error) => tracing::debug!(%error, "the take-over is tried again"),
            }
            attempt += 1;
            backoff.pause(env).await;
        }
    }

    /// Whether a sealed segment waits for a checkpoint. The orders may not show the take-over's seals yet.
    fn is_uncovered(&self) -> bool {
        uncovered(&self.context.metadata.catalog(), self.record).is_some()
    }

    fn cover_from(&self) -> Instant {
        let share = if self.is_uncovered() { 0.5 + self.context.env.random.fraction() / 2.0 } else { 0.0 };
        Instant::now() + COVER_WITHIN.mul_f64(share)
    }

    async fn load_when_needed(&mut self, mut cover_from: Instant, is_needed: bool) -> Result<Loaded, Ending> {
        let (is_uncovered, mut failing_since) = (self.is_uncovered(), None);
        let (mut orders, mut pause) = (self.orders.clone(), Duration::ZERO);
        loop {
            let mut first_job = None;
            let load = async {
                loop {
                    tokio::select! {
                        biased;
                        () = self.inbox.arrival() => {}
                        Some(job) = self.log_state_jobs.recv() => (first_job, failing_since) = (Some(job), None),
                        () = async { sleep_until(cover_from).await }, if is_uncovered => failing_since = None,
                        () = async { if !pause.is_zero() { sleep(pause).await } }, if is_needed => {}
                        () = async { self.without_queues.cancelled().await; sleep(pause).await } => {}
                        () = sleep(timing::IDLE_BEFORE_SLEEP) => {
                            self.sleep_if_unused()?;
                            continue;
                        }
                    }
                    return Ok::<_, Ending>(Box::pin(load::load(self.context, self.record.id)).await);
                }
            };
            let loaded = tokio::select! {
                biased;
                _ = orders.wait_for(|orders| orders.hand_over) => return Err(Ending::HandedOver),
                loaded = load => loaded?,
            };
            match loaded {
                Ok(mut loaded) => {
                    first_job.into_iter().for_each(|job| job(&mut loaded.log_state));
                    return Ok(loaded);
                }
                Err(error) if failing_since.get_or_insert_with(Instant::now).elapsed() >= GIVE_UP_AFTER => {
                    return Err(Ending::Failed(error.message));
                }
                // Also what looks like damage may pass, as a read error does, or be repaired.
                Err(error) => {
                    self.inbox.refuse_all(&Error::unavailable(format!("cannot load the partition's state: {error}")))
                }
            }
            while self.log_state_jobs.try_recv().is_ok() {}
            (cover_from, pause) = (self.cover_from(), LOAD_PAUSE);
        }
    }
}
