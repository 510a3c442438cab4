//! Fetches one partition, one answer after another until it finds a `backlog`.
//!
//! Once the first answer has turned the starting position into an offset, every fetch names the offset after the last
//! batch received. So a fetch can be dropped and repeated anywhere without a gap or a repeat.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tidelog_proto::wire::batch::v1::{FETCH, FetchRequest, Target};
use tidelog_proto::{Error, ErrorCode, Fetched, Offset, Position, Result, duration_to_wire, limits};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::ConsumerOptions;
use super::backlog::Backlog;
use super::chunk::{Chunk, Source, damaged};
use super::slots::{Counted, SPARE_SLOTS, Slots};
use crate::brokers::{RETRIES, after, no_answer};
use crate::routes::{Route, Routes};

/// Up to this many partitions, each waits for messages in a fetch of its own. Any of those may bring a whole batch, so
/// with more they would not fit in memory: they wait for the supervisor to see their end move instead.
const LONG_POLLS: usize = 64;

const LONG_POLL_WAIT: Duration = Duration::from_secs(10);

/// The pause after a fetch that did not wait and got nothing, as when a group is held up by a growth of the topic.
const EMPTY_PAUSE: Duration = Duration::from_millis(50);

/// What the readers of one consumer share.
pub(crate) struct Readers {
    pub(crate) routes: Arc<Routes>,
    pub(super) options: ConsumerOptions,
    pub(super) sink: mpsc::UnboundedSender<Result<Chunk>>,
    /// The highest known end of each partition, kept up to date only if there are too many for long polls.
    pub(super) ends: watch::Sender<Vec<Offset>>,
    pub(super) slots: Slots,
    count: Arc<AtomicUsize>,
}

impl Readers {
    pub(crate) fn new(
        routes: Arc<Routes>,
        options: ConsumerOptions,
        sink: mpsc::UnboundedSender<Result<Chunk>>,
    ) -> Self {
        let (ends, slots, count) = Default::default();
        Self { routes, options, sink, ends, slots, count }
    }

    pub(super) fn use_long_polls(&self) -> bool {
        !self.options.until_end && self.count.load(Relaxed) <= LONG_POLLS
    }

    /// Reads a partition from `position` up to `stop`, or without end.
    pub(crate) fn read(
        self: &Arc<Self>,
        source: Source,
        mut position: Position,
        stop: Option<Offset>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (this, counted, partition) = (self.clone(), Counted::new(&self.count), source.partition);
        self.slots.make_room_for(self.count.load(Relaxed).min(LONG_POLLS));
        async move {
            let (_counted, mut end) = (counted, Offset(0));
            loop {
                if let Position::Offset(next) = position {
                    if stop.is_some_and(|stop| next >= stop) {
                        return Ok(());
                    }
                    if stop.is_none() && next >= end && !this.use_long_polls() {
                        this.wait_for_messages(partition, next).await;
                    }
                }
                let (slot, fetching) = this.slots.take().await;
                // Boxed, so that the thousands of readers that only wait stay small.
                let fetched = Box::pin(this.fetch(partition, position)).await;
                drop(fetching);
                let (chunk, backlog) = match fetched {
                    Ok(fetched) => {
                        let backlog = Backlog::after(&fetched, stop.unwrap_or(Offset(u64::MAX)));
                        end = backlog.end;
                        (Chunk::new(source, fetched.offset..backlog.next, fetched.batches, slot), Some(backlog))
                    }
                    Err(error) => {
                        let missed = error.offsets.clone().filter(|_| error.code == ErrorCode::MessagesMissed);
                        let mut chunk = Chunk::new(source, missed.ok_or_else(|| error.clone())?, Vec::new(), slot);
                        chunk.missed = Some(error);
                        (chunk, None)
                    }
                };
                let next = Position::Offset(chunk.offsets.end);
                if std::mem::replace(&mut position, next) != next {
                    drop(this.sink.send(Ok(chunk)));
                } else if !this.use_long_polls() {
                    drop(chunk);
                    sleep(EMPTY_PAUSE).await;
                }
                // Where other partitions take the slots, their fetches keep the brokers busy.
                if let Some(mut backlog) = backlog.filter(|backlog| backlog.outlasts(1) && this.slots.free() > 1) {
                    Box::pin(this.read_backlog(source, &mut backlog)).await;
                    (position, end) = (Position::Offset(backlog.next), backlog.end);
                }
            }
        }
    }

    async fn wait_for_messages(&self, partition: u32, next: Offset) {
        let mut ends = self.ends.subscribe();
        drop(ends.wait_for(|ends| ends.get(partition as usize).is_some_and(|end| *end > next)).await);
    }

    async fn fetch(&self, partition: u32, position: Position) -> Result<Fetched> {
        let (mut backoff, mut give_up_at) = (RETRIES, None);
        loop {
            let route = self.routes.route_for_reading(partition);
            let mut owner_changes = std::pin::pin!(self.owner_changes(partition, &route));
            // After a failure the first answer should come at once, or a long poll would count as time out of reach.
            let may_wait = give_up_at.is_none() && self.use_long_polls() && matches!(position, Position::Offset(_));
            let wait = if may_wait { LONG_POLL_WAIT } else { Duration::ZERO };
            let error = tokio::select! {
                biased;
                answer = self.fetch_once(partition, position, &route, wait) => match answer {
                    Err(error) if error.code.is_transient() => error,
                    answer => return answer.map_err(|error| error.within(format_args!("partition {partition}"))),
                },
                () = &mut owner_changes => continue,
            };
            if Instant::now() >= *give_up_at.get_or_insert_with(|| after(self.options.retry_timeout)) {
                return Err(Error::unavailable(format!("partition {partition} stays out of reach: {error}")));
            }
            self.routes.refresh();
            tokio::select! {
                biased;
                () = owner_changes => backoff.reset(),
                () = sleep(backoff.next_pause(&self.routes.brokers.env)) => {}
            }
        }
    }

    pub(super) async fn owner_changes(&self, partition: u32, route: &Route) {
        drop(self.routes.watch().wait_for(|owners| owners[partition as usize].epoch > route.epoch).await);
    }

    pub(super) fn request(&self, partition: u32, position: Position, route: &Route, wait: Duration) -> FetchRequest {
        let slots = self.count.load(Relaxed).min(LONG_POLLS) + SPARE_SLOTS;
        FetchRequest {
            target: Some(Target { group: self.options.group.clone(), ..self.routes.target(partition, route) }),
            from: Some(position.into()),
            max_bytes: (self.options.prefetch_bytes / slots).clamp(1, limits::DEFAULT_ANSWER_BYTES) as u32,
            wait: Some(duration_to_wire(wait)),
            ..FetchRequest::default()
        }
    }

    async fn fetch_once(&self, partition: u32, position: Position, route: &Route, wait: Duration) -> Result<Fetched> {
        let request = self.request(partition, position, route, wait);
        let Ok(answer) = timeout(wait + limits::ANSWER_TIME, FETCH.call(route.broker.channel(), request)).await else {
            route.broker.mark_unreachable();
            return Err(no_answer(wait + limits::ANSWER_TIME).within(&route.broker.address));
        };
        route.broker.answered(answer, Error::from_read)?.try_into().map_err(|error| damaged(partition, &error))
    }

    /// Whether there is no reader, or the application has left so much untaken that nothing is being fetched.
    pub(super) fn are_held_up(&self) -> bool {
        self.count.load(Relaxed) == 0 || self.slots.are_all_filled()
    }
}
