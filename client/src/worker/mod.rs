//! Workers of subscriptions.
//!
//! The `holdings` holds a worker's jobs and what it has decided about them. The application works at it, and the `link`
//! keeps it in step with a broker, on a thread that the application cannot hold up.

mod holdings;
mod link;
mod options;
mod settlement;

use std::fmt::{self, Display};
use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_proto::{Error, Message, Offset, Receipt, Result, StoredMessage};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout_at;

use self::holdings::{Holdings, Phase};
pub use self::options::WorkerOptions;
use crate::brokers::after;
use crate::{Actions, Client, Queue, handler};

/// One delivery of a message to a worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    /// The message's partition.
    pub partition: u32,
    /// Its place there.
    pub offset: Offset,
    /// The message.
    pub message: Message,
    /// How often it has been delivered, from 1.
    pub attempt: u32,
    pub(crate) receipt: Receipt,
}

impl From<Job> for StoredMessage {
    fn from(Job { partition, offset, message, .. }: Job) -> Self {
        Self { partition, offset, message }
    }
}

/// What has become of a job. A handler may return a `Result` in its place: `Ok` acks, and `Err` nacks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It is done.
    Ack,
    /// It has failed, and comes again unless that was its last attempt.
    Nack {
        /// How long it waits, in place of the subscription's backoff.
        delay: Option<Duration>,
        /// For its dead letter.
        reason: String,
    },
    /// It will never succeed.
    Reject {
        /// For its dead letter.
        reason: String,
    },
    /// It was not started. It comes again at once, and the attempt does not count.
    Release,
}

impl Outcome {
    /// A nack with the subscription's backoff.
    pub fn nack(reason: impl Display) -> Self {
        Self::Nack { delay: None, reason: format!("{reason:#}") }
    }

    /// A reject.
    pub fn reject(reason: impl Display) -> Self {
        Self::Reject { reason: format!("{reason:#}") }
    }
}

impl<E: Display> From<Result<(), E>> for Outcome {
    fn from(result: Result<(), E>) -> Self {
        result.map_or_else(Self::nack, |()| Self::Ack)
    }
}

struct Shared {
    /// Of the topic and the subscription.
    names: (String, String),
    options: WorkerOptions,
    holdings: Mutex<Holdings>,
    /// Tells the link that there is something to send.
    to_send: Notify,
    /// Tells the application that the holdings has changed.
    changed: Notify,
}

impl Shared {
    /// Changes the holdings, and tells the application.
    fn tell<T>(&self, change: impl FnOnce(&mut Holdings) -> T) -> T {
        let result = change(&mut self.holdings.lock());
        self.changed.notify_waiters();
        result
    }

    /// Changes the holdings, and tells both sides.
    fn update(&self, change: impl FnOnce(&mut Holdings)) {
        self.tell(change);
        self.to_send.notify_one();
    }

    /// Tries `attempt` now and whenever the holdings has changed, until it succeeds or the link has failed.
    async fn when<T>(&self, mut attempt: impl FnMut(&mut Holdings) -> Option<T>) -> Result<T> {
        loop {
            let changed = self.changed.notified();
            let outcome = {
                let mut holdings = self.holdings.lock();
                attempt(&mut holdings).map(Ok).or_else(|| holdings.ending.clone()?.err().map(Err))
            };
            match outcome {
                Some(outcome) => return outcome,
                None => changed.await,
            }
        }
    }

    fn advance(&self, phase: Phase) {
        self.update(|holdings| holdings.phase = holdings.phase.max(phase));
    }
}

/// One consumer of a subscription.
///
/// It extends the visibility timeout of all that it holds, sends outcomes in batches, and moves to another broker when
/// its own fails. A job that was in hand then may also go to another worker.
///
/// ```no_run
/// # use tidelog_client::{Client, Job, WorkerOptions};
/// # async fn send_mail(_: &Job) -> std::io::Result<()> { Ok(()) }
/// # async fn example(client: Client, told_to_stop: impl Future<Output = ()>) -> tidelog_client::Result<()> {
/// let worker = client.queue("orders", "mail")?.worker(WorkerOptions::default()).await?;
/// worker.run(8.try_into().unwrap(), |job| async move { send_mail(&job).await }, told_to_stop).await
/// # }
/// ```
pub struct Worker {
    client: Client,
    shared: Arc<Shared>,
}

impl Worker {
    pub(crate) async fn start(queue: &Queue, options: WorkerOptions) -> Result<Self> {
        options.check()?;
        let (holdings, to_send, changed) = Default::default();
        let worker = Self {
            client: queue.client.clone(),
            shared: Arc::new(Shared { names: queue.names(), options, holdings, to_send, changed }),
        };
        let (shared, known) = (worker.shared.clone(), queue.client.brokers.clone());
        queue.client.brokers.spawn_aside(|brokers| link::run(shared, brokers, known))?;
        worker.shared.when(|holdings| (holdings.phase > Phase::Opening).then_some(())).await?;
        Ok(worker)
    }

    /// Waits for a job. In the modes that pipeline a key, a caller that holds several must keep to their order. Safe to
    /// cancel.
    pub async fn next(&self) -> Result<Job> {
        self.shared.when(|holdings| holdings.take(false)).await
    }

    /// Says what has become of a job. That is sent in the background, and [`Worker::flush`] waits for it.
    pub fn settle(&self, job: &Job, outcome: Outcome) {
        self.settle_receipt(job.receipt, outcome);
    }

    fn settle_receipt(&self, receipt: Receipt, outcome: Outcome) {
        if self.shared.holdings.lock().settle(receipt, outcome) {
            self.shared.to_send.notify_one();
        }
    }

    /// Waits until all outcomes so far are on a majority of bookies. Returns how many since the last call may have had
    /// no effect, because the worker had lost their jobs.
    pub async fn flush(&self) -> Result<u64> {
        let goal = self.shared.holdings.lock().goal();
        self.in_time(|holdings| holdings.has_reached(goal).then(|| holdings.take_stale())).await
    }

    /// Gives back the jobs that were not handed out, and flushes. Dropping a worker does the same without waiting.
    pub async fn close(self) -> Result<u64> {
        self.shared.advance(Phase::Closing);
        self.in_time(|holdings| (holdings.ending == Some(Ok(()))).then(|| holdings.take_stale())).await
    }

    /// Runs `handler` on up to `concurrency` jobs at once, each as a task, and on one at a time of a key whose order the
    /// subscription keeps. A handler that panics has its job nacked. When `shutdown` is ready, the started jobs are
    /// finished, the others are given back, and the worker is closed.
    pub async fn run<Work>(
        self,
        concurrency: NonZeroUsize,
        handler: impl Fn(Job) -> Work + Send + Sync + 'static,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()>
    where
        Work: Future<Output: Into<Outcome>> + Send + 'static,
    {
        let (handler, mut shutdown, mut is_stopping) = (Arc::new(handler), pin!(shutdown), false);
        let mut running = JoinSet::new();
        loop {
            let next = |holdings: &mut Holdings| match holdings.phase {
                // Jobs that are settled already would be lost, so they are all worked on.
                phase if phase == Phase::Working || holdings.is_at_most_once && holdings.has_waiting_jobs() => {
                    holdings.take(true).map(Some)
                }
                phase => (phase == Phase::Stopped).then_some(None),
            };
            tokio::select! {
                biased;
                () = &mut shutdown, if !is_stopping => {
                    is_stopping = true;
                    self.shared.advance(Phase::Stopping);
                }
                Some(Ok((receipt, outcome))) = running.join_next() => self.settle_receipt(receipt, outcome),
                job = self.shared.when(next), if running.len() < concurrency.get() => match job {
                    Ok(Some(job)) => {
                        let (handler, receipt) = (handler.clone(), job.receipt);
                        let work = handler::guarded(async move { handler(job).await.into() });
                        running.spawn(async move { (receipt, work.await.unwrap_or_else(Outcome::nack)) });
                    }
                    Ok(None) | Err(_) => break,
                },
            }
        }
        while let Some(Ok((receipt, outcome))) = running.join_next().await {
            self.settle_receipt(receipt, outcome);
        }
        self.close().await.map(drop)
    }

    /// Like [`Worker::run`], for a handler that returns what is to be published. That and the job's ack are one
    /// transaction, so each job has its effect exactly once, however often it is worked on. An error settles the job with
    /// that [`Outcome`], and a transaction that fails is a nack.
    ///
    /// ```no_run
    /// # use tidelog_client::{Actions, Job, Message, Outcome, Worker};
    /// # async fn example(worker: Worker, told_to_stop: impl Future<Output = ()>) -> tidelog_client::Result<()> {
    /// let bill = async |job: Job| {
    ///     let order = job.message.body.ok_or_else(|| Outcome::reject("the order is empty"))?;
    ///     Ok(Actions::default().publish("invoices", [Message::new(order)]))
    /// };
    /// worker.run_in_transactions(8.try_into().unwrap(), bill, told_to_stop).await
    /// # }
    /// ```
    pub async fn run_in_transactions<Work>(
        self,
        concurrency: NonZeroUsize,
        handler: impl Fn(Job) -> Work + Send + Sync + 'static,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()>
    where
        Work: Future<Output = Result<Actions, Outcome>> + Send + 'static,
    {
        let (client, names) = (self.client.clone(), self.shared.names.clone());
        let transacting = move |job: Job| {
            let (client, names, receipt, work) = (client.clone(), names.clone(), job.receipt.to_string(), handler(job));
            async move {
                match work.await {
                    // Either outcome frees the job's place in the stream, and neither touches a job that a transaction has acked.
                    Ok(actions) => client.transact(actions.add_receipt(names, receipt)).await.map(drop).into(),
                    Err(outcome) => outcome,
                }
            }
        };
        self.run(concurrency, transacting, shutdown).await
    }

    async fn in_time<T>(&self, attempt: impl FnMut(&mut Holdings) -> Option<T>) -> Result<T> {
        let late = |_| Error::outcome_unknown("no broker has confirmed the worker's outcomes yet");
        timeout_at(after(self.shared.options.retry_timeout), self.shared.when(attempt)).await.map_err(late)?
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.advance(Phase::Closing);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (topic, subscription) = &self.shared.names;
        f.debug_struct("Worker").field("topic", topic).field("subscription", subscription).finish_non_exhaustive()
    }
}
