//! Queues on bookies that are full. A publish is refused at once, and workers can always make room.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tidelog_client::{ConsumerOptions, Message, Outcome, Queue, SubscriptionChange, WorkerOptions};
use tidelog_proto::{ErrorCode, SettingsChange};
use tokio::time::{Instant, sleep};

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::idle::LONG_REST;
use crate::node::{Role, Shape};

const DISK_BYTES: u64 = 4 << 20;

pub(super) const SMALL_DISKS: Shape = Shape { max_disk_bytes: Some(DISK_BYTES), metadata_nodes: 1, ..Shape::USUAL };

/// A refusal waits for a seal and a few round trips, and for no time-out.
const AT_ONCE: Duration = SECOND;

const SHORT_REST: Duration = Duration::from_secs(10);

/// A queue on a topic with `drop_settled`. Its messages are numbered.
struct Jobs<'a> {
    cluster: &'a Cluster,
    queue: Queue,
    next: Cell<u64>,
    /// Confirmed, and not acked or rejected yet.
    waiting: RefCell<BTreeSet<u64>>,
    settled: RefCell<BTreeSet<u64>>,
    rejected: RefCell<BTreeSet<u64>>,
}

impl<'a> Jobs<'a> {
    async fn create(cluster: &'a Cluster, partitions: u32) -> Result<Self> {
        let (partitions, drop_settled) = (Some(partitions), Some(true));
        cluster.create_topic(SettingsChange { partitions, drop_settled, ..SettingsChange::default() }).await?;
        let queue = cluster.client.queue(TOPIC, "workers")?;
        queue.create(SubscriptionChange { max_attempts: Some(0), ..SubscriptionChange::default() }).await?;
        let (next, waiting, settled, rejected) = Default::default();
        Ok(Self { cluster, queue, next, waiting, settled, rejected })
    }

    /// Publishes through any broker, and tells whether there was room.
    async fn publish(&self, size_bytes: usize) -> Result<bool> {
        let (number, started) = (self.next.replace(self.next.get() + 1), Instant::now());
        let broker = self.cluster.dice.pick(&self.cluster.all(Role::Broker));
        let body = number.to_string() + &"-".repeat(size_bytes);
        let Err(error) = self.cluster.publish(&broker, &body, None).await else {
            return Ok(self.waiting.borrow_mut().insert(number));
        };
        let is_clear = error.code == ErrorCode::Unavailable && error.message.contains("free space");
        ensure!(is_clear && started.elapsed() < AT_ONCE, "after {:?}, {:?}: {error}", started.elapsed(), error.code);
        Ok(false)
    }

    /// Publishes until there is no room, with several messages under way at that moment.
    async fn fill(&self, size_bytes: usize) -> Result<()> {
        let publisher = async |_| {
            while self.publish(size_bytes).await? {}
            anyhow::Ok(())
        };
        try_join_all((0..8).map(publisher)).await?;
        let stored_bytes = (self.waiting.borrow().len() * size_bytes) as u64;
        ensure!(stored_bytes > DISK_BYTES / 4, "the cluster is full after {stored_bytes} bytes");
        Ok(())
    }

    /// Settles all that is waiting, and rejects the messages that `is_bad` picks.
    async fn drain(&self, prefetch: u32, is_bad: impl Fn(u64) -> bool) -> Result<()> {
        let work = async {
            let worker = self.queue.worker(WorkerOptions::default().prefetch(prefetch as _)).await?;
            loop {
                let job = worker.next().await?;
                let number = number_of(&job.message)?;
                let is_new = self.waiting.borrow_mut().remove(&number) && self.settled.borrow_mut().insert(number);
                ensure!(
                    is_new || self.settled.borrow().contains(&number),
                    "message {number} was refused, and is there"
                );
                self.rejected.borrow_mut().extend(is_bad(number).then_some(number));
                worker.settle(&job, if is_bad(number) { Outcome::reject("it is bad") } else { Outcome::Ack });
            }
        };
        let mut counts = None;
        let is_empty = async || {
            sleep(SECOND / 2).await;
            counts = self.queue.describe().await.ok().and_then(|it| it.counts);
            counts.is_some_and(|counts| counts.backlog == 0)
        };
        let drained = tokio::select! {
            biased;
            failed = work => failed,
            drained = until("the queue is empty", is_empty) => drained,
        };
        drained.with_context(|| format!("{counts:?}"))?;
        ensure!(self.waiting.borrow().is_empty(), "never delivered: {:?}", self.waiting.borrow());
        Ok(())
    }

    /// The cluster must have its room back and every dead letter once, and come to rest.
    async fn expect_recovery(&self, rest: Duration) -> Result<()> {
        self.cluster.until_healthy().await?;
        let mut dead = Vec::new();
        if !self.rejected.borrow().is_empty() {
            let options = ConsumerOptions::default().until_end(true);
            let mut letters = self.cluster.client.consumer(&format!("{TOPIC}.workers.dlq"), options).await?;
            while let Some(letter) = letters.next().await? {
                dead.push(number_of(&letter.message)?);
            }
        }
        dead.sort_unstable();
        ensure!(dead.iter().eq(self.rejected.borrow().iter()), "the dead letters are {dead:?}");
        ensure!(self.publish(100).await?, "the cluster is still full");
        self.cluster.until_idle(rest).await
    }
}

fn number_of(message: &Message) -> Result<u64> {
    Ok(str::from_utf8(message.body.as_deref().unwrap_or_default())?.trim_end_matches('-').parse()?)
}

pub(super) async fn full_cluster_of_many_partitions_is_drained_and_rests(cluster: &Cluster) -> Result<()> {
    let jobs = Jobs::create(cluster, 50).await?;
    jobs.fill(4_000).await?;
    jobs.drain(2, |_| false).await?;
    jobs.expect_recovery(LONG_REST).await
}

pub(super) async fn rejects_on_full_bookies_become_dead_letters(cluster: &Cluster) -> Result<()> {
    let jobs = Jobs::create(cluster, 1).await?;
    jobs.fill(10_000).await?;
    jobs.drain(20, |number| number % 4 == 0).await?;
    jobs.expect_recovery(SHORT_REST).await
}

pub(super) async fn large_message_is_refused_and_leaves_the_reserve(cluster: &Cluster) -> Result<()> {
    let jobs = Jobs::create(cluster, 1).await?;
    ensure!(jobs.publish(2_200_000).await?);
    // The first is within what the catalog may be off by, so only the bookies can tell that it does not fit.
    ensure!(!jobs.publish(1_800_000).await? && !jobs.publish(6_000_000).await?);
    ensure!(jobs.publish(100).await?, "a small message has room");
    ensure!(cluster.partition()?.epoch.0 == 1, "a refusal has cost the partition its owner");
    jobs.drain(1, |_| false).await?;
    jobs.expect_recovery(SHORT_REST).await
}

pub(super) async fn full_cluster_that_nobody_drains_says_so_and_rests(cluster: &Cluster) -> Result<()> {
    let jobs = Jobs::create(cluster, 8).await?;
    jobs.fill(10_000).await?;
    cluster.until_idle(SHORT_REST).await?;
    // Space that only padding took may have been won back.
    while jobs.publish(10_000).await? {}
    let has_stopped = async || cluster.client.cluster().await.is_ok_and(|status| status.unwritable_topics == 1);
    until("the status says that publishing has stopped", has_stopped).await?;
    cluster.until_idle(SHORT_REST).await
}

/// Each seed draws its own topic, messages and share of rejects, and nodes are killed while the queue is worked.
pub(super) async fn full_cluster_is_drained_twice_while_nodes_die(cluster: &Cluster) -> Result<()> {
    let dice = &cluster.dice;
    let jobs = Jobs::create(cluster, dice.pick(&[1, 3, 12, 50])).await?;
    for _ in 0..2 {
        let (size_bytes, prefetch) = (dice.pick(&[3_000, 20_000, 150_000]), dice.pick(&[1, 10, 100]));
        let one_bad_in = dice.pick(&[10, 50, u64::MAX]);
        tracing::info!(size_bytes, prefetch, one_bad_in, "the cluster is filled");
        jobs.fill(size_bytes).await?;
        let strikes = async {
            for _ in 0..dice.between(0..=3) {
                sleep(dice.millis(0..=2000)).await;
                cluster.kill(&dice.pick(&cluster.nodes)).lasting(dice.millis(10..=3000)).await;
            }
        };
        tokio::join!(jobs.drain(prefetch, |number| number % one_bad_in == 0), strikes).0?;
        cluster.until_healthy().await?;
    }
    jobs.expect_recovery(SHORT_REST).await
}
