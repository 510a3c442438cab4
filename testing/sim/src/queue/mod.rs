//! A subscription on a keyed topic that may grow, with workers that nack, reject, hang and vanish.

mod history;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tidelog_client::subscription::Mode;
use tidelog_client::{Counts, Message, Outcome, Queue, SubscriptionChange, WorkerOptions};
use tokio::time::{Instant, sleep};

use self::history::{History, MAX_ATTEMPTS};
use crate::cluster::{Cluster, until};
use crate::kafka::ShareMember;
use crate::numbered::Numbered;

pub(crate) const SUBSCRIPTION: &str = "workers";

/// Who works on the messages.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Workers {
    /// Those of the Rust client.
    Native,
    /// The members of one of Kafka's.
    ShareGroup,
}

impl Workers {
    pub(crate) fn topic(self) -> &'static str {
        match self {
            Self::Native => "jobs",
            Self::ShareGroup => "share-jobs",
        }
    }
}

pub(crate) struct QueueLoad<'a> {
    pub(crate) cluster: &'a Cluster,
    workers: Workers,
    topic: Numbered<'a>,
    queue: Queue,
    pub(crate) history: RefCell<History>,
    /// Once set, workers neither hang nor vanish.
    pub(crate) is_calm: Cell<bool>,
}

impl<'a> QueueLoad<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, replicas: u32, workers: Workers) -> Result<Self> {
        let topic = Numbered::create(cluster, workers.topic(), replicas).await?;
        let queue = cluster.client.queue(workers.topic(), SUBSCRIPTION)?;
        let mode = cluster.dice.pick(match workers {
            Workers::Native => &[Mode::Shared, Mode::Fifo, Mode::KeyShared, Mode::Exclusive],
            Workers::ShareGroup => &[Mode::Shared, Mode::Fifo],
        });
        let settings = SubscriptionChange {
            mode: Some(mode),
            max_attempts: Some(MAX_ATTEMPTS),
            backoff: Some(Duration::from_millis(20)),
            visibility_timeout: Some(Duration::from_secs(2)),
            ..SubscriptionChange::default()
        };
        tracing::info!(?mode, ?workers, "a subscription is created");
        queue.create(settings).await?;
        let history = RefCell::new(History::new(mode != Mode::Shared));
        Ok(Self { cluster, workers, topic, queue, history, is_calm: Cell::new(false) })
    }

    /// Publishes until `is_over`, and ends once all of it is settled.
    pub(crate) async fn run(&self, is_over: &Cell<bool>) -> Result<()> {
        let work = async |_| match self.workers {
            Workers::Native => self.worker_after_worker().await,
            Workers::ShareGroup => loop {
                ShareMember::new(self).live().await?;
            },
        };
        let workers = try_join_all((0..self.cluster.dice.between(2..=3)).map(work));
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
                let (number, attempt) = (number_of(&job.message)?, job.attempt);
                tracing::debug!(number, attempt, job.partition, ?job.offset, ?opened_at, "a job is handed out");
                self.history.borrow_mut().handle_delivery(number, attempt, opened_at)?;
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
                if is_ack {
                    self.history.borrow_mut().handle_acking(number);
                }
                worker.settle(&job, outcome);
                match worker.flush().await {
                    Ok(0) => self.history.borrow_mut().handle_confirmation(number, attempt, is_ack, Instant::now()),
                    Ok(_) => {}
                    Err(_) => break,
                }
            }
        }
    }

    async fn check_end(&self, published: u64, counts: Counts) -> Result<()> {
        let mut dead = BTreeSet::new();
        if counts.dead_lettered > 0 {
            for letter in self.cluster.read_all(&format!("{}.{SUBSCRIPTION}.dlq", self.workers.topic())).await? {
                ensure!(dead.insert(number_of(&letter)?), "a job is a dead letter twice: {letter:?}");
            }
        }
        self.history.borrow().check_end(published, &dead)?;
        tracing::info!(?counts, "the subscription has settled everything");
        let expected = (published - dead.len() as u64, dead.len() as u64);
        ensure!((counts.acked, counts.dead_lettered) == expected, "acked and dead are {expected:?}, not {counts:?}");
        Ok(())
    }
}

fn number_of(message: &Message) -> Result<u64> {
    Ok(str::from_utf8(message.body.as_deref().unwrap_or_default())?.parse()?)
}
