//! Clients that publish in transactions, and end those in every way.

use anyhow::{Result, ensure};
use kafka_protocol::ResponseError;
use tidelog_client::{Transaction, Transactor, TransactorOptions};
use tidelog_proto::wire::v1;

use super::{AUDIT, Ending, TIMEOUT, TransactionLoad, publishing, tolerate};
use crate::kafka::{Failure, KafkaTransactor, Protocol};

const ABORTED: Failure = Failure::Refused(ResponseError::InvalidTxnState);

impl TransactionLoad<'_> {
    pub(super) async fn write_in_steps(&self) -> Result<()> {
        const NAME: &str = "native";
        while !self.is_calm.get() {
            let Some(mut transactor) = self.transactor(NAME).await? else { continue };
            while !self.is_calm.get() {
                self.pause().await;
                let begun = transactor.begin().await;
                tolerate(&begun)?;
                let (Ok(mut transaction), number) = (begun, self.begin()) else { break };
                for _ in 0..self.cluster.dice.between(1..=3) {
                    let writes = self.draw_writes(number);
                    self.stepped(&writes, &transaction.step(publishing(&writes)).await)?;
                }
                if !self.end(NAME, number, transaction).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn transactor(&self, name: &str) -> Result<Option<Transactor>> {
        self.pause().await;
        let taken = self.cluster.client.transactor(TransactorOptions::default().name(name).timeout(TIMEOUT)).await;
        tolerate(&taken).map(|()| taken.ok())
    }

    /// Returns whether its client lives on.
    pub(super) async fn end(&self, name: &str, number: u32, transaction: Transaction<'_>) -> Result<bool> {
        let ending = self.draw_ending();
        tracing::info!(name, transaction = number, ?ending);
        match ending {
            Ending::Abort => {
                self.history.borrow_mut().aborted(number)?;
                return tolerate(&transaction.abort().await).map(|()| true);
            }
            Ending::Abandon => {
                // Dropping it would abort it.
                std::mem::forget(transaction);
                self.outstay().await;
                return Ok(false);
            }
            Ending::Fenced if self.transactor(name).await?.is_some() => self.history.borrow_mut().aborted(number)?,
            Ending::Outstay => self.outstay().await,
            Ending::Commit | Ending::Fenced => {}
        }
        self.commit(number, transaction.commit()).await.map(|_| ending != Ending::Fenced)
    }

    pub(super) async fn write_in_one_call(&self) -> Result<()> {
        while !self.is_calm.get() {
            let number = self.begin();
            let writes = self.draw_writes(number);
            self.stepped(&writes, &self.commit(number, self.cluster.client.transact(publishing(&writes))).await?)?;
            self.pause().await;
        }
        Ok(())
    }

    /// Messages outside transactions, among the others. To the history, each is a transaction of its own.
    pub(super) async fn write_outside(&self) -> Result<()> {
        for sequence in (0..).take_while(|_| !self.is_calm.get()) {
            let number = self.begin();
            let write = self.write(number, AUDIT);
            let message = v1::Message { body: Some(write.body), ..Default::default() };
            self.history.borrow_mut().committed(number)?;
            let offset = self.cluster.insist_on(AUDIT.topic, message, sequence).await?;
            self.history.borrow_mut().stored(write.tag, offset)?;
            self.pause().await;
        }
        Ok(())
    }

    pub(super) async fn write_through_kafka(&self, name: &str, protocol: Protocol) -> Result<()> {
        while !self.is_calm.get() {
            let life = async {
                let mut producer = self.kafka_transactor(name, protocol).await?;
                while !self.is_calm.get() && !producer.needs_new_epoch() {
                    let number = self.begin();
                    self.produce(&mut producer, number).await?;
                    if !self.end_through_kafka(&mut producer, number).await? {
                        break;
                    }
                    self.pause().await;
                }
                Ok(())
            };
            self.survive(name, life.await)?;
        }
        Ok(())
    }

    pub(super) async fn kafka_transactor(&self, name: &str, protocol: Protocol) -> Result<KafkaTransactor<'_>> {
        self.pause().await;
        let mut producer = KafkaTransactor::new(self.cluster, name, protocol);
        producer.init(TIMEOUT).await?;
        Ok(producer)
    }

    pub(super) async fn produce(&self, producer: &mut KafkaTransactor<'_>, number: u32) -> Result<()> {
        for write in self.draw_writes(number) {
            let offset = producer.produce(write.log, write.key, write.body).await?;
            self.history.borrow_mut().stored(write.tag, offset)?;
        }
        Ok(())
    }

    /// A message of an aborted transaction arrives after the abort. It may be stored before the marker, or refused.
    async fn produce_late(&self, late: &mut KafkaTransactor<'_>, number: u32) -> Result<()> {
        let write = self.write(number, late.partitions()[0]);
        if let Ok(offset) = late.produce(write.log, write.key, write.body).await {
            self.history.borrow_mut().stored(write.tag, offset)?;
        }
        Ok(())
    }

    /// Returns whether the producer lives on. Being fenced does not tell it how its transaction has ended.
    pub(super) async fn end_through_kafka(&self, producer: &mut KafkaTransactor<'_>, number: u32) -> Result<bool> {
        let ending = self.draw_ending();
        tracing::info!(holder = ?producer.holder, transaction = number, ?ending);
        match ending {
            Ending::Abort => {
                self.history.borrow_mut().aborted(number)?;
                let mut late = producer.twin();
                producer.end(false).await?;
                let has_late_request = self.cluster.dice.one_in(3);
                if has_late_request {
                    self.pause().await;
                    self.produce_late(&mut late, number).await?;
                }
                return Ok(!has_late_request);
            }
            Ending::Abandon => {
                self.outstay().await;
                return Ok(false);
            }
            Ending::Fenced => {
                producer.twin().init(TIMEOUT).await?;
                self.history.borrow_mut().aborted(number)?;
                if self.cluster.dice.one_in(2) {
                    self.produce(producer, number).await?;
                }
            }
            Ending::Outstay => self.outstay().await,
            Ending::Commit => {}
        }
        self.history.borrow_mut().committing(number);
        let answer = producer.end(true).await;
        if answer == Err(ABORTED) {
            self.history.borrow_mut().aborted(number)?;
        }
        answer?;
        self.history.borrow_mut().committed(number)?;
        Ok(true)
    }

    /// A Kafka producer starts anew when it is fenced, gets no answer, or an operator has aborted its transaction. Any
    /// other refusal would end an application.
    pub(super) fn survive(&self, name: &str, life: Result<()>) -> Result<()> {
        let Err(error) = life else { return Ok(()) };
        let failure: Failure = error.downcast()?;
        tracing::info!(?failure, "a Kafka producer has ended");
        let is_forced = failure == ABORTED && self.forced.borrow().contains(name);
        ensure!(failure == Failure::Unanswered || failure.is_fencing() || is_forced, failure);
        Ok(())
    }
}
