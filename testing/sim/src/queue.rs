//! A subscription on a keyed topic that may grow, with workers that nack, reject, hang and vanish.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tidelog_client::subscription::Mode;
use tidelog_client::{Counts, Job, Message, Outcome, Queue, SubscriptionChange, WorkerOptions};
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, until};
use crate::numbered::{KEYS, Numbered};

const TOPIC: &str = "jobs";
const DEAD_LETTERS: &str = "jobs.workers.dlq";
const MAX_ATTEMPTS: u32 = 4;

/// What the workers have seen, by the number of each message.
#[derive(Default)]
struct History {
    /// A worker has said so, which may or may not have counted.
    acked: BTreeSet<u64>,
    /// The last outcome that is known to have counted: the attempt, whether it was an ack, and when that was known.
    confirmed: BTreeMap<u64, (u32, bool, Instant)>,
    /// The next message of their key came before any ack of them, so they must be dead letters.
    passed: BTreeSet<u64>,
}

pub(crate) struct QueueLoad<'a> {
    cluster: &'a Cluster,
    topic: Numbered<'a>,
    queue: Queue,
    mode: Mode,
    history: RefCell<History>,
    /// Once set, workers neither hang nor vanish.
    is_calm: Cell<bool>,
}

impl<'a> QueueLoad<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, replicas: u32) -> Result<Self> {
        let (topic, queue) =
            (Numbered::create(cluster, TOPIC, replicas).await?, cluster.client.queue(TOPIC, "workers")?);
        let mode = cluster.dice.pick(&[Mode::Shared, Mode::Fifo, Mode::KeyShared, Mode::Exclusive]);
        let settings = SubscriptionChange {
            mode: Some(mode),
            max_attempts: Some(MAX_ATTEMPTS),
            backoff: Some(Duration::from_millis(20)),
            visibility_timeout: Some(Duration::from_secs(2)),
            ..SubscriptionChange::default()
        };
        tracing::info!(?mode, "a subscription is created");
        queue.create(settings).await?;
        Ok(Self { cluster, topic, queue, mode, history: RefCell::default(), is_calm: Cell::new(false) })
    }

    /// Publishes until `is_over`, and ends once all of it is settled.
    pub(crate) async fn run(&self, is_over: &Cell<bool>) -> Result<()> {
        let workers = try_join_all((0..self.cluster.dice.between(2..=3)).map(|_| self.worker_after_worker()));
        let traffic = async {
            let published = self.topic.write(is_over).await?;
            self.is_calm.set(true);
            let mut counts = None;
            let is_empty = async || {
                counts = self.queue.describe().await.ok().and_then(|it| it.counts);
                counts.is_some_and(|counts| counts.backlog == 0)
            };
            until("the subscription has settled everything", is_empty).await.with_context(|| format!("{counts:?}"))?;
            self.check_end(published, counts.unwrap_or_default()).await
        };
        tokio::select! {
            biased;
            Err(error) = workers => Err(error),
            outcome = traffic => outcome,
        }
    }

    async fn worker_after_worker(&self) -> Result<()> {
        let dice = &self.cluster.dice;
        loop {
            let options =
                WorkerOptions::default().prefetch(dice.pick(&[1, 8])).processing_timeout(Duration::from_secs(1));
            let opened_at = Instant::now();
            let Ok(worker) = self.queue.worker(options).await else { continue };
            while let Ok(job) = worker.next().await {
                let number = self.check_delivery(&job, opened_at)?;
                if !self.is_calm.get() && dice.one_in(25) {
                    match dice.one_in(3) {
                        true => sleep(dice.millis(1000..=4000)).await,
                        false => break,
                    }
                }
                let outcome = match dice.between(0..=29) {
                    0 => Outcome::reject("it is bad"),
                    1..=6 => Outcome::nack("not now"),
                    _ => Outcome::Ack,
                };
                tracing::debug!(number, ?outcome, "a job is done");
                let is_ack = outcome == Outcome::Ack;
                self.history.borrow_mut().acked.extend(is_ack.then_some(number));
                worker.settle(&job, outcome);
                match worker.flush().await {
                    Ok(0) => {
                        _ = self.history.borrow_mut().confirmed.insert(number, (job.attempt, is_ack, Instant::now()));
                    }
                    Ok(_) => {}
                    Err(_) => break,
                }
            }
        }
    }

    /// A worker may get to a job long after it has lost it, unless it was `opened_at` a later time.
    fn check_delivery(&self, job: &Job, opened_at: Instant) -> Result<u64> {
        let (number, attempt, mut history) = (number_of(&job.message)?, job.attempt, self.history.borrow_mut());
        tracing::debug!(number, attempt, job.partition, ?job.offset, ?opened_at, "a job is handed out");
        ensure!(attempt <= MAX_ATTEMPTS, "job {number} has attempt {attempt}");
        if let Some(&(before, was_ack, known_at)) = history.confirmed.get(&number) {
            let (is_later, has_counted_on) = (known_at < opened_at, attempt > before);
            ensure!(!was_ack || !(is_later || has_counted_on), "job {number} came again after its ack was confirmed");
            ensure!(
                !is_later || has_counted_on,
                "job {number} has attempt {attempt} after attempt {before} had failed"
            );
        }
        let previous = number.checked_sub(KEYS).filter(|it| self.mode != Mode::Shared && !history.acked.contains(it));
        history.passed.extend(previous);
        Ok(number)
    }

    async fn check_end(&self, published: u64, counts: Counts) -> Result<()> {
        let mut dead = BTreeSet::new();
        if counts.dead_lettered > 0 {
            for letter in self.cluster.read_all(DEAD_LETTERS).await? {
                ensure!(dead.insert(number_of(&letter)?), "a job is a dead letter twice: {letter:?}");
            }
        }
        let history = self.history.borrow();
        for number in 0..published {
            let (is_dead, confirmed) = (dead.contains(&number), history.confirmed.get(&number));
            ensure!(is_dead || history.acked.contains(&number), "job {number} is neither acked nor a dead letter");
            ensure!(is_dead || !history.passed.contains(&number), "job {number} was overtaken by the next of its key");
            ensure!(!is_dead || confirmed.is_none_or(|(_, was_ack, _)| !was_ack), "job {number} is acked and dead");
        }
        let expected = (published - dead.len() as u64, dead.len() as u64);
        ensure!((counts.acked, counts.dead_lettered) == expected, "acked and dead are {expected:?}, not {counts:?}");
        Ok(())
    }
}

fn number_of(message: &Message) -> Result<u64> {
    Ok(str::from_utf8(message.body.as_deref().unwrap_or_default())?.parse()?)
}
