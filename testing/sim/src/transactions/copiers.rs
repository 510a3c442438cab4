//! Clients that consume inputs and publish for them, in one transaction.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join;
use tidelog_checker::{Input, Log};
use tidelog_client::{
    GroupOptions, Job, Message, Outcome, ProducerOptions, Queue, SettingsChange, SubscriptionChange, WorkerOptions,
};

use tokio::time::sleep;

use super::{TransactionLoad, publishing, tolerate};
use crate::cluster::until;
use crate::kafka::{Failure, Protocol};

/// For each copier. That is about as many as it takes during a storm.
const INPUTS: u64 = 24;

const SESSION: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub(super) enum Copier {
    /// Two members of a group.
    Members,
    /// Two workers of a subscription.
    Workers,
    /// A Kafka producer that commits a group's offset.
    Kafka,
    /// Two of those, each with a transactional id of its own, whose consumers are members of one group.
    KafkaMembers,
}

impl Copier {
    pub(super) const ALL: [Self; 4] = [Self::Members, Self::Workers, Self::Kafka, Self::KafkaMembers];

    /// That of its inputs, and the name of its group.
    pub(super) fn topic(self) -> &'static str {
        match self {
            Self::Members => "deposits",
            Self::Workers => "invoices",
            Self::Kafka => "refunds",
            Self::KafkaMembers => "fees",
        }
    }

    pub(super) fn is_native(self) -> bool {
        matches!(self, Self::Members | Self::Workers)
    }
}

impl TransactionLoad<'_> {
    /// Publishes the copier's inputs.
    pub(super) async fn prepare(&self, copier: Copier) -> Result<()> {
        let (client, topic) = (&self.cluster.client, copier.topic());
        let partitions = Some(if copier.is_native() { 2 } else { 1 });
        client.create_topic(topic, SettingsChange { partitions, ..self.settings }).await?;
        if matches!(copier, Copier::Workers) {
            self.subscribe(topic).await?;
        }
        let (producer, mut deliveries) = (client.producer(topic, ProducerOptions::default()).await?, Vec::new());
        for number in 0..INPUTS {
            self.history.borrow_mut().offer(Input { topic, number });
            deliveries.push(producer.send(Message::new(number.to_string()).with_key(number.to_string())).await?);
        }
        futures::future::try_join_all(deliveries).await?;
        Ok(())
    }

    /// Ends once the group or the subscription says that all inputs are consumed.
    pub(super) async fn copy(&self, copier: Copier) -> Result<()> {
        let topic = copier.topic();
        let copying = async {
            match copier {
                Copier::Members => try_join(self.members(topic), self.members(topic)).await.map(drop),
                Copier::Workers => try_join(self.workers(topic, "one"), self.workers(topic, "two")).await.map(drop),
                Copier::Kafka => self.kafka_copiers(topic, None).await,
                Copier::KafkaMembers => {
                    try_join(self.kafka_copiers(topic, Some("left")), self.kafka_copiers(topic, Some("right")))
                        .await
                        .map(drop)
                }
            }
        };
        let is_done = async || match copier {
            _ if !self.is_calm.get() => false,
            Copier::Workers => self.is_settled(topic).await,
            _ => (self.cluster.client.group(topic).await)
                .is_ok_and(|group| group.partitions.iter().map(|it| it.committed).sum::<u64>() == INPUTS),
        };
        let what = format!("the inputs of {topic} are consumed");
        tokio::select! {
            biased;
            Err(error) = copying => Err(error),
            outcome = until(&what, is_done) => outcome,
        }
    }

    pub(super) fn queue(&self, topic: &str) -> Queue {
        self.cluster.client.queue(topic, "workers").expect("the names are valid")
    }

    /// No message of this subscription becomes a dead letter.
    pub(super) async fn subscribe(&self, topic: &str) -> Result<()> {
        let settings = SubscriptionChange {
            max_attempts: Some(100),
            backoff: Some(Duration::from_millis(20)),
            visibility_timeout: Some(SESSION),
            ..SubscriptionChange::default()
        };
        Ok(self.queue(topic).create(settings).await.map(drop)?)
    }

    pub(super) async fn is_settled(&self, topic: &str) -> bool {
        self.queue(topic).describe().await.is_ok_and(|it| it.counts.is_some_and(|counts| counts.backlog == 0))
    }

    fn consume(&self, transaction: u32, topic: &'static str, message: &Message) -> Result<()> {
        let number = str::from_utf8(message.body.as_deref().unwrap_or_default())?.parse()?;
        tracing::info!(transaction, topic, number, "an input is taken");
        self.history.borrow_mut().consume(transaction, Input { topic, number });
        Ok(())
    }

    /// Whether a client dies here.
    fn dies(&self) -> bool {
        !self.is_calm.get() && self.cluster.dice.one_in(8)
    }

    async fn members(&self, topic: &'static str) -> Result<()> {
        loop {
            self.pause().await;
            let options = GroupOptions::default().session_timeout(SESSION).processing_timeout(SESSION);
            let Ok(mut member) = self.cluster.client.join(topic, [topic], options).await else { continue };
            while let Ok(batch) = member.next_batch(self.cluster.dice.pick(&[1, 1, 2])).await {
                self.pause().await;
                let number = self.begin();
                batch.iter().try_for_each(|received| self.consume(number, topic, &received.message))?;
                let writes = self.draw_writes(number);
                self.stepped(&writes, &self.commit(number, member.transact(publishing(&writes))).await?)?;
                if self.dies() {
                    break;
                }
            }
        }
    }

    async fn workers(&self, topic: &'static str, name: &str) -> Result<()> {
        let queue = self.queue(topic);
        loop {
            self.pause().await;
            let options = WorkerOptions::default().prefetch(1).processing_timeout(SESSION);
            let Ok(worker) = queue.worker(options).await else { continue };
            while let Ok(job) = worker.next().await {
                self.pause().await;
                let number = self.begin();
                self.consume(number, topic, &job.message)?;
                self.work(name, number, (&queue, &job)).await?;
                if self.dies() {
                    break;
                }
                // This frees the job's place, and does nothing to a job that a transaction has acked.
                worker.settle(&job, Outcome::nack("its transaction has failed"));
            }
        }
    }

    async fn work(&self, name: &str, number: u32, (queue, job): (&Queue, &Job)) -> Result<()> {
        let writes = self.draw_writes(number);
        let actions = publishing(&writes).ack(queue, job);
        if self.cluster.dice.one_in(2) {
            return self.stepped(&writes, &self.commit(number, self.cluster.client.transact(actions)).await?);
        }
        let Some(mut transactor) = self.transactor(name).await? else { return Ok(()) };
        let mut transaction = transactor.begin().await?;
        let answer = transaction.step(actions).await;
        self.stepped(&writes, &answer)?;
        match answer {
            Ok(_) => self.end(name, number, transaction).await.map(drop),
            Err(_) => tolerate(&transaction.abort().await),
        }
    }

    /// Input `n` has the offset `n`, so there is no need to fetch it.
    async fn kafka_copiers(&self, topic: &'static str, member: Option<&str>) -> Result<()> {
        let (log, name) = (Log { topic, partition: 0 }, member.unwrap_or(topic));
        loop {
            let protocol = self.cluster.dice.pick(&[Protocol::First, Protocol::Second]);
            let life = async {
                let mut producer = self.kafka_transactor(name, protocol).await?;
                while !producer.needs_new_epoch() {
                    self.pause().await;
                    if member.is_some() && !producer.join(topic, log).await? {
                        continue;
                    }
                    let from = producer.stable_offset(topic, log).await?;
                    let inputs = from..INPUTS.min(from + self.cluster.dice.between(1..=3));
                    if inputs.is_empty() {
                        continue;
                    }
                    let (transaction, next) = (self.begin(), inputs.end);
                    tracing::info!(transaction, topic, ?inputs, "inputs are taken");
                    inputs.for_each(|number| self.history.borrow_mut().consume(transaction, Input { topic, number }));
                    self.produce(&mut producer, transaction).await?;
                    if member.is_some() && self.dies() {
                        // It only seems to have died, for long enough that its group goes on without it.
                        sleep(self.cluster.dice.millis(1_000..=2_500)).await;
                    }
                    producer.commit_offset(topic, log, next).await?;
                    if !self.end_through_kafka(&mut producer, transaction).await? {
                        break;
                    }
                }
                anyhow::Ok(())
            };
            match life.await {
                Err(error) if member.is_some() && error.downcast_ref().copied().is_some_and(Failure::is_deposing) => {}
                life => self.survive(name, life)?,
            }
        }
    }
}
