//! Handles a member's messages in parallel, in order for each key, and commits only what is finished.
//!
//! When a partition is revoked, or the member stops, the messages before the last one that has started are still
//! handled, and the later ones are put back. So the committed offset ends up right behind all that was handled.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::dead_letter::{self, Provenance};
use tidelog_proto::{Error, ErrorCode, Result};
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::lanes::{Job, Lane, Lanes};
use super::standing::{Handout, Tenure};
use super::{Member, Received, Shared};
use crate::{Client, Producer, ProducerOptions, handler};

/// How many messages wait for each handler that may run, so that other keys can pass a slow one.
const WAITING_PER_HANDLER: usize = 16;
const WAITING_BYTES: usize = 32 << 20;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What becomes of a message on which the handler has failed for the last time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnExhausted {
    /// It goes to the topic `TOPIC.GROUP.group.dlq`, and the later messages of its key follow.
    #[default]
    DeadLetter,
    /// [`Member::process`] fails, and the group's offset does not pass the message.
    Stop,
}

/// How [`Member::process`] handles messages.
#[derive(Clone)]
#[must_use]
pub struct ProcessOptions {
    concurrency: usize,
    max_attempts: u32,
    backoff: Duration,
    on_exhausted: OnExhausted,
    on_missed: Option<Arc<OnMissed>>,
}

type OnMissed = dyn Fn(&Error) + Send + Sync;

impl Default for ProcessOptions {
    fn default() -> Self {
        let backoff = Duration::from_millis(100);
        Self { concurrency: 16, max_attempts: 5, backoff, on_exhausted: OnExhausted::default(), on_missed: None }
    }
}

impl ProcessOptions {
    /// How many handlers run at once, each on another key. The default is 16.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency: concurrency.max(1), ..self }
    }

    /// How often the handler is tried on one message. The default is 5, and under at-most-once it is always 1.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }

    /// The pause after a first failure. It doubles with each further one, up to 30 s. The default is 100 ms.
    pub fn backoff(self, backoff: Duration) -> Self {
        Self { backoff, ..self }
    }

    /// What follows the last attempt.
    pub fn on_exhausted(self, on_exhausted: OnExhausted) -> Self {
        Self { on_exhausted, ..self }
    }

    /// Has `tell` called with each [`ErrorCode::MessagesMissed`], and goes on. By default that error ends processing.
    pub fn on_missed(self, tell: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { on_missed: Some(Arc::new(tell)), ..self }
    }
}

impl fmt::Debug for ProcessOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessOptions").field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}

/// Why [`Member::process`] has failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProcessError {
    /// The cluster could not be read, or a dead letter could not be stored.
    #[error(transparent)]
    Client(#[from] Error),
    /// Under [`OnExhausted::Stop`], the handler has failed on a message for the last time.
    #[error("the handler failed on offset {} of partition {} of topic {:?}: {reason}", .at.offset, .at.partition, .at.topic)]
    Stopped {
        /// The message.
        at: Box<Received>,
        /// The handler's last error.
        reason: String,
    },
}

impl Member {
    /// Calls `handler` for each message until `shutdown` completes, and then finishes what has started and leaves.
    ///
    /// Messages of one key are handled one after the other, and others in parallel, as tasks of the caller's runtime. An
    /// error or a panic is a failed attempt. Attempts are counted in this process only.
    pub async fn process<Handler, Work, E>(
        self,
        options: ProcessOptions,
        handler: Handler,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), ProcessError>
    where
        Handler: Fn(Received) -> Work + Send + Sync + 'static,
        Work: Future<Output = Result<(), E>> + Send,
        E: Display,
    {
        let (client, shared) = (self.client.clone(), self.shared.clone());
        if options.on_exhausted == OnExhausted::DeadLetter {
            shared.topics.iter().try_for_each(|topic| dead_letter::group_topic(topic, &shared.group).map(drop))?;
        }
        let topics = self.feed.topic_ids.iter().map(|id| (*id, OnceCell::new())).collect();
        let processor = Arc::new(Processor { client, shared, options, handler, topics });
        let (lanes, running, started_at, last_started) = Default::default();
        let mut dispatcher =
            Dispatcher { member: self, processor, lanes, running, started_at, last_started, is_stopping: false };
        let worked = dispatcher.run(shutdown).await;
        while let Some(done) = dispatcher.running.join_next().await {
            drop(done.map(|done| dispatcher.handle_done(done)));
        }
        let left = dispatcher.member.leave().await;
        worked.and(left.or_else(|error| if error.code == ErrorCode::MemberLost { Ok(()) } else { Err(error.into()) }))
    }
}

/// What the tasks that run the handler share.
struct Processor<Handler> {
    client: Client,
    shared: Arc<Shared>,
    options: ProcessOptions,
    handler: Handler,
    /// The id of each topic, and the producer of its dead letters.
    topics: Vec<(u64, OnceCell<Producer>)>,
}

/// A job that has ended, with the serial that it was started under.
type Done = (u64, Handout, Option<Lane>, Result<(), ProcessError>);

struct Dispatcher<Handler> {
    member: Member,
    processor: Arc<Processor<Handler>>,
    lanes: Lanes,
    running: JoinSet<Done>,
    started_at: BTreeMap<u64, Instant>,
    /// By grant, the highest offset that has been started.
    last_started: BTreeMap<u64, Handout>,
    is_stopping: bool,
}

impl<Handler, Work, E> Dispatcher<Handler>
where
    Handler: Fn(Received) -> Work + Send + Sync + 'static,
    Work: Future<Output = Result<(), E>> + Send,
    E: Display,
{
    async fn run(&mut self, shutdown: impl Future<Output = ()>) -> Result<(), ProcessError> {
        let (shared, concurrency) = (self.member.shared.clone(), self.processor.options.concurrency);
        let (mut shutdown, mut version, mut serial) = (std::pin::pin!(shutdown), 0, 0);
        loop {
            let changed = shared.changed.notified();
            let (has_lease, latest, failure) = {
                let standing = shared.standing.lock();
                (standing.has_lease(Instant::now()), standing.readers_version(), standing.failure())
            };
            failure.map_or(Ok(()), Err)?;
            if std::mem::replace(&mut version, latest) != latest {
                self.put_back_unstarted();
            }
            while has_lease
                && self.running.len() < concurrency
                && let Some(job) = self.lanes.pop()
            {
                serial += 1;
                self.start(serial, job);
            }
            self.member.set_busy(self.started_at.values().next().copied());
            let (waiting, waiting_bytes) = self.lanes.waiting();
            let has_room = waiting < concurrency.saturating_mul(WAITING_PER_HANDLER) && waiting_bytes < WAITING_BYTES;
            // A staged message is committed whether it is handled or not.
            let is_stopping = self.is_stopping;
            let may_take = if is_stopping { self.member.staged.is_some() } else { has_room };
            if is_stopping && !may_take && waiting == 0 && self.running.is_empty() {
                return Ok(());
            }
            let member = &mut self.member;
            let take = async move { if is_stopping { member.take_rest().await } else { member.take(1).await } };
            tokio::select! {
                biased;
                () = &mut shutdown, if !is_stopping => self.stop(),
                Some(Ok(done)) = self.running.join_next() => self.handle_done(done)?,
                taken = take, if may_take => match taken {
                    Ok(Some((handout, messages))) => {
                        messages.into_iter().for_each(|received| self.lanes.push(Job::new(handout, received)));
                    }
                    Ok(None) => self.stop(),
                    Err(error) => match &self.processor.options.on_missed {
                        Some(tell) if error.code == ErrorCode::MessagesMissed => tell(&error),
                        _ => return Err(error.into()),
                    },
                },
                () = changed, if waiting > 0 => {}
            }
        }
    }

    fn start(&mut self, serial: u64, job: Job) {
        let (processor, handout, lane) = (self.processor.clone(), job.handout, job.lane());
        let last = self.last_started.entry(handout.grant).or_insert(handout);
        last.first = last.first.max(handout.first);
        self.started_at.insert(serial, Instant::now());
        self.running.spawn(async move { (serial, handout, lane, processor.handle(job).await) });
    }

    fn handle_done(&mut self, (serial, handout, lane, outcome): Done) -> Result<(), ProcessError> {
        self.started_at.remove(&serial);
        outcome?;
        self.member.shared.finish(handout);
        self.lanes.free(lane);
        Ok(())
    }

    fn stop(&mut self) {
        self.is_stopping = true;
        self.put_back_unstarted();
    }

    fn put_back_unstarted(&mut self) {
        let shared = &self.member.shared;
        let mut standing = shared.standing.lock();
        self.last_started.retain(|_, handout| standing.tenure(*handout) != Tenure::Lost);
        self.lanes.retain(|Job { handout, .. }| {
            let is_before_started =
                self.last_started.get(&handout.grant).is_some_and(|last| last.first > handout.first);
            match standing.tenure(*handout) {
                Tenure::Lost => false,
                Tenure::Assigned if !self.is_stopping => true,
                // What is committed already would be lost.
                _ if is_before_started || shared.options.at_most_once => true,
                _ => {
                    standing.put_back(*handout, handout.first);
                    false
                }
            }
        });
        self.lanes.hasten(|job| standing.tenure(job.handout) == Tenure::Revoked);
        shared.to_send.notify_one();
    }
}

impl<Handler, Work, E> Processor<Handler>
where
    Handler: Fn(Received) -> Work,
    Work: Future<Output = Result<(), E>>,
    E: Display,
{
    async fn handle(&self, Job { handout, received, .. }: Job) -> Result<(), ProcessError> {
        let max_attempts = if self.shared.options.at_most_once { 1 } else { self.options.max_attempts };
        let (mut attempts, mut pause) = (1, self.options.backoff.min(LONGEST_PAUSE));
        let reason = loop {
            match handler::attempt(|| (self.handler)(received.clone())).await {
                Ok(()) => return Ok(()),
                Err(reason) if attempts >= max_attempts => break reason,
                Err(_) => sleep(pause).await,
            }
            if !self.may_go_on(handout).await? {
                return Ok(());
            }
            (attempts, pause) = (attempts + 1, LONGEST_PAUSE.min(pause * 2));
        };
        match self.options.on_exhausted {
            OnExhausted::DeadLetter if !self.may_go_on(handout).await? => Ok(()),
            OnExhausted::DeadLetter => Ok(self.bury(handout, received, attempts, &reason).await?),
            OnExhausted::Stop => Err(ProcessError::Stopped { at: Box::new(received), reason }),
        }
    }

    /// False if the message has gone to another member.
    async fn may_go_on(&self, handout: Handout) -> Result<bool> {
        let known = self.shared.when(|standing| match standing.tenure(handout) {
            Tenure::Lost => Some(Ok(false)),
            _ if standing.has_lease(Instant::now()) => Some(Ok(true)),
            _ => standing.failure().map(Err),
        });
        known.await
    }

    async fn bury(&self, handout: Handout, received: Received, attempts: u32, reason: &str) -> Result<()> {
        let (topic, (topic_id, producer)) = (received.topic.clone(), &self.topics[handout.place.0]);
        let producer = producer.get_or_try_init(|| self.open_dead_letters(&topic)).await?;
        // A crash before the commit makes the next member fail on it too. The id keeps that to one dead letter.
        let id = format!("dead:{topic_id}:{}:{}", received.partition, received.offset);
        let letter =
            Provenance { topic: &topic, reader: &self.shared.group, attempts, reason }.letter(&received.into());
        producer.send(letter.with_id(id)).await?.await.map(drop)
    }

    async fn open_dead_letters(&self, topic: &str) -> Result<Producer> {
        let name = dead_letter::group_topic(topic, &self.shared.group)?;
        let replicas = self.client.topic(topic).await?.settings.unwrap_or_default().replicas();
        match self.client.create_topic(&name, dead_letter::topic_settings(replicas)).await {
            // A token that may only publish there needs an administrator to have created it.
            Err(error) if !matches!(error.code, ErrorCode::TopicExists | ErrorCode::PermissionDenied) => {
                Err(error.within("cannot create the dead-letter topic"))
            }
            _ => self.client.producer(&name, ProducerOptions::default()).await,
        }
    }
}
