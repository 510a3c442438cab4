//! Transactions for a storm, through both doors, on two plain topics, a compacted one and one that retention cuts.
//!
//! [`writers`] only publish. [`copiers`] also consume inputs, each of which must count once. [`readers`] follow both,
//! and an [`operator`] meddles. Every client tells one history what it has asked and what it was told.

mod copiers;
mod operator;
mod readers;
mod writers;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::try_join_all;
use tidelog_checker::{Log, Tag, TransactionHistory};
use tidelog_client::{Actions, Delivered, Error, ErrorCode, Message, SettingsChange};
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::kafka::Protocol;

const LEDGER: [Log; 2] = [Log { topic: "ledger", partition: 0 }, Log { topic: "ledger", partition: 1 }];
const AUDIT: Log = Log { topic: "audit", partition: 0 };
const BALANCES: Log = Log { topic: "balances", partition: 0 };

const RECENT: Log = Log { topic: "recent", partition: 0 };

/// The first three keep everything.
const LOGS: [Log; 5] = [LEDGER[0], LEDGER[1], AUDIT, BALANCES, RECENT];

const TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct TransactionLoad<'a> {
    cluster: &'a Cluster,
    /// For every topic.
    settings: SettingsChange,
    history: RefCell<TransactionHistory>,
    copiers: Vec<copiers::Copier>,
    /// The offsets that the subscription on [`AUDIT`] has delivered.
    delivered: RefCell<BTreeSet<u64>>,
    /// The transactional ids under which the operator has tried to abort.
    forced: RefCell<BTreeSet<String>>,
    /// Once set, writers stop, and copiers hurry and commit.
    is_calm: Cell<bool>,
}

/// What a client does with its transaction after the last step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Commit,
    Abort,
    /// It dies.
    Abandon,
    /// It commits at about the time-out.
    Outstay,
    /// It commits after a successor has taken its name.
    Fenced,
}

/// A message that the history knows of.
struct Write {
    tag: Tag,
    log: Log,
    key: Option<Bytes>,
    body: Bytes,
}

impl<'a> TransactionLoad<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, replicas: u32) -> Result<Self> {
        let (dice, client) = (&cluster.dice, &cluster.client);
        let settings = SettingsChange {
            replicas: Some(replicas),
            retention: Some(Duration::ZERO),
            segment_age: Some(Duration::from_secs(dice.pick(&[1, 3600]))),
            segment_bytes: Some(dice.pick(&[4 << 10, 1 << 20])),
            ..SettingsChange::default()
        };
        let compacted = SettingsChange { compact: Some(true), segment_age: Some(Duration::from_secs(1)), ..settings };
        client.create_topic(LEDGER[0].topic, SettingsChange { partitions: Some(2), ..settings }).await?;
        client.create_topic(AUDIT.topic, settings).await?;
        client.create_topic(BALANCES.topic, compacted).await?;
        let cut = SettingsChange { retention_bytes: Some(2 << 10), segment_age: compacted.segment_age, ..settings };
        client.create_topic(RECENT.topic, cut).await?;

        let copiers = copiers::Copier::ALL.into_iter().filter(|_| dice.one_in(2)).collect();
        let (history, delivered, forced, is_calm) = Default::default();
        let load = Self { cluster, settings, history, copiers, delivered, forced, is_calm };
        load.subscribe(AUDIT.topic).await?;
        try_join_all(load.copiers.iter().map(|copier| load.prepare(*copier))).await?;
        Ok(load)
    }

    /// Makes transactions until `is_over`, and ends once all inputs are consumed and no transaction is left.
    pub(crate) async fn run(&self, is_over: &Cell<bool>) -> Result<()> {
        let mut clients = vec![
            self.write_in_steps().boxed_local(),
            self.write_in_one_call().boxed_local(),
            self.write_outside().boxed_local(),
            self.meddle().boxed_local(),
            self.write_through_kafka("first", Protocol::First).boxed_local(),
            self.write_through_kafka("second", Protocol::Second).boxed_local(),
        ];
        clients.retain(|_| !self.cluster.dice.one_in(3));
        clients.extend(self.copiers.iter().map(|copier| self.copy(*copier).boxed_local()));
        let calm = async {
            while !is_over.get() {
                sleep(Duration::from_millis(100)).await;
            }
            self.is_calm.set(true);
            Ok(())
        };
        let traffic = async {
            futures::try_join!(calm, try_join_all(clients))?;
            self.until_all_have_ended().await
        };
        tokio::select! {
            biased;
            Err(error) = self.follow() => Err(error),
            outcome = traffic => outcome,
        }
    }

    fn begin(&self) -> u32 {
        self.history.borrow_mut().begin()
    }

    /// The messages of one step. The first is in a plain topic, where it shows the transaction's outcome for good.
    fn draw_writes(&self, transaction: u32) -> Vec<Write> {
        let dice = &self.cluster.dice;
        let more = (0..dice.between(0..=2)).map(|_| dice.pick(&LOGS));
        [dice.pick(&LOGS[..3])].into_iter().chain(more).map(|log| self.write(transaction, log)).collect()
    }

    fn write(&self, transaction: u32, log: Log) -> Write {
        let key = (log == BALANCES).then(|| self.cluster.dice.between(0..=4) as u8);
        let (tag, body) = self.history.borrow_mut().write(transaction, log, key);
        Write { tag, log, key: key.map(|key| vec![key].into()), body }
    }

    fn draw_ending(&self) -> Ending {
        match self.cluster.dice.between(0..=19) {
            _ if self.is_calm.get() => Ending::Commit,
            0 => Ending::Abandon,
            1 => Ending::Outstay,
            2 | 3 => Ending::Fenced,
            4..=8 => Ending::Abort,
            _ => Ending::Commit,
        }
    }

    async fn pause(&self) {
        sleep(self.cluster.dice.millis(10..=if self.is_calm.get() { 20 } else { 400 })).await;
    }

    async fn outstay(&self) {
        sleep(TIMEOUT - Duration::from_millis(500) + self.cluster.dice.millis(0..=1000)).await;
    }

    /// Notes the answer to a step.
    fn stepped(&self, writes: &[Write], answer: &Result<Vec<Delivered>, Error>) -> Result<()> {
        let mut history = self.history.borrow_mut();
        match answer {
            Ok(delivered) => {
                for (write, delivered) in writes.iter().zip(delivered) {
                    history.stored(write.tag, delivered.offset.expect("a confirmed message has an offset").0)?;
                }
            }
            Err(error) if error.code == ErrorCode::OutcomeUnknown => {}
            Err(_) => writes.iter().for_each(|write| history.refused(write.tag)),
        }
        tolerate(answer)
    }

    /// Asks for a commit through the native door, and notes the answer.
    async fn commit<T>(
        &self,
        transaction: u32,
        commit: impl Future<Output = Result<T, Error>>,
    ) -> Result<Result<T, Error>> {
        self.history.borrow_mut().committing(transaction);
        let answer = commit.await;
        tracing::info!(transaction, error = ?answer.as_ref().err(), "a commit is answered");
        match &answer {
            Ok(_) => self.history.borrow_mut().committed(transaction)?,
            Err(error) if error.code == ErrorCode::OutcomeUnknown => {}
            Err(_) => self.history.borrow_mut().aborted(transaction)?,
        }
        tolerate(&answer).map(|()| answer)
    }
}

fn publishing(writes: &[Write]) -> Actions {
    writes.iter().fold(Actions::default(), |actions, Write { log, key, body, .. }| {
        let message = key.iter().cloned().fold(Message::new(body.clone()), Message::with_key);
        actions.publish_to(log.topic, log.partition, message)
    })
}

/// Fails on an error that neither a fault nor another client explains.
fn tolerate<T>(answer: &Result<T, Error>) -> Result<()> {
    use ErrorCode::*;
    match answer.as_ref().map_err(|error| (error.code, error)) {
        Ok(_) | Err((ProducerFenced | TransactionExpired | TransactionAborted | TransactionEnded, _)) => Ok(()),
        // A disk's passing read error looks like damage.
        Err((StaleReceipt | MemberLost | DataDamaged, _)) => Ok(()),
        Err((code, _)) if code.is_transient() => Ok(()),
        Err((code, error)) => bail!("a client of transactions was told {code:?}: {error}"),
    }
}
