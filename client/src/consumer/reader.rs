//! Fetches one partition, one answer after another.
//!
//! Once the first answer has turned the starting position into an offset, every fetch names the offset after the last
//! batch received. So a fetch can be dropped and repeated anywhere without a gap or a repeat.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tidelog_proto::wire::batch::v1::{FetchRequest, Target};
use tidelog_proto::{Error, ErrorCode, Fetched, Offset, Position, Result, duration_to_wire, limits};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::ConsumerOptions;
use super::chunk::{Chunk, Source, damaged};
use crate::brokers::{RETRIES, after, no_answer};
use crate::routes::{Route, Routes};

/// Up to this many partitions, each waits for messages in a fetch of its own. Any of those may bring a whole batch, so
/// with more they would not fit in memory: they wait for the supervisor to see their end move instead.
const LONG_POLLS: usize = 64;

/// Slots besides one for each long poll, so that a partition can fetch while its last answers are being read.
const SPARE_SLOTS: usize = 4;

const LONG_POLL_WAIT: Duration = Duration::from_secs(10);

/// How long an answer may take beyond its wait.
const ANSWER_TIME: Duration = Duration::from_secs(20);

/// The pause after a fetch that did not wait and got nothing, as when a group is held up by a growth of the topic.
const EMPTY_PAUSE: Duration = Duration::from_millis(50);

/// What the readers of one consumer share.
pub(crate) struct Readers {
    pub(crate) routes: Arc<Routes>,
    pub(super) options: ConsumerOptions,
    pub(super) sink: mpsc::UnboundedSender<Result<Chunk>>,
    /// The highest known end of each partition, kept up to date only if there are too many for long polls.
    pub(super) ends: watch::Sender<Vec<Offset>>,
    slots: Arc<Semaphore>,
    count: Arc<AtomicUsize>,
    /// The highest `count` so far. Slots are not taken back.
    most: AtomicUsize,
    fetching: Arc<AtomicUsize>,
}

/// One more in a count, until it is dropped.
struct Counted(Arc<AtomicUsize>);

impl Counted {
    fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Readers {
    pub(crate) fn new(
        routes: Arc<Routes>,
        options: ConsumerOptions,
        sink: mpsc::UnboundedSender<Result<Chunk>>,
    ) -> Self {
        let slots = Arc::new(Semaphore::new(SPARE_SLOTS));
        let (ends, count, most, fetching) = Default::default();
        Self { routes, options, sink, ends, slots, count, most, fetching }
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
        let long_polls = self.count.load(Relaxed).min(LONG_POLLS);
        self.slots.add_permits(long_polls.saturating_sub(self.most.fetch_max(long_polls, Relaxed)));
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
                let slot = this.slots.clone().acquire_owned().await.expect("the slots are never closed");
                let fetching = Counted::new(&this.fetching);
                // Boxed, so that the thousands of readers that only wait stay small.
                let fetched = Box::pin(this.fetch(partition, position)).await;
                drop(fetching);
                let chunk = match fetched {
                    Ok(fetched) => {
                        let next = fetched.next_offset().min(stop.unwrap_or(Offset(u64::MAX)));
                        end = fetched.end;
                        Chunk::new(source, fetched.offset..next, fetched.batches, slot)
                    }
                    Err(error) => {
                        let missed = error.offsets.clone().filter(|_| error.code == ErrorCode::MessagesMissed);
                        let mut chunk = Chunk::new(source, missed.ok_or_else(|| error.clone())?, Vec::new(), slot);
                        chunk.missed = Some(error);
                        chunk
                    }
                };
                let next = Position::Offset(chunk.offsets.end);
                if std::mem::replace(&mut position, next) != next {
                    drop(this.sink.send(Ok(chunk)));
                } else if !this.use_long_polls() {
                    drop(chunk);
                    sleep(EMPTY_PAUSE).await;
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
        let mut owners = self.routes.watch();
        loop {
            let route = self.routes.route(partition);
            let mut owner_changes = std::pin::pin!(async {
                drop(owners.wait_for(|owners| owners[partition as usize].epoch > route.epoch).await);
            });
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

    async fn fetch_once(&self, partition: u32, position: Position, route: &Route, wait: Duration) -> Result<Fetched> {
        let slots = self.count.load(Relaxed).min(LONG_POLLS) + SPARE_SLOTS;
        let request = FetchRequest {
            target: Some(Target { group: self.options.group.clone(), ..self.routes.target(partition, route) }),
            from: Some(position.into()),
            max_bytes: (self.options.prefetch_bytes / slots).clamp(1, limits::DEFAULT_ANSWER_BYTES) as u32,
            wait: Some(duration_to_wire(wait)),
            max_messages: 0,
        };
        let Ok(answer) = timeout(wait + ANSWER_TIME, route.broker.batches().fetch(request)).await else {
            route.broker.mark_unreachable();
            return Err(no_answer(wait + ANSWER_TIME).within(&route.broker.address));
        };
        route.broker.answered(answer, Error::from_read)?.try_into().map_err(|error| damaged(partition, &error))
    }

    /// Whether there is no reader, or the application has left so much untaken that nothing is being fetched.
    pub(super) fn are_held_up(&self) -> bool {
        self.count.load(Relaxed) == 0 || (self.slots.available_permits() == 0 && self.fetching.load(Relaxed) == 0)
    }
}
