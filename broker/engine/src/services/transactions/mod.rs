//! Transactions: begins and ends them, takes their [`steps`], and shows them to operators ([`overseeing`]).

mod overseeing;
mod steps;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_metadata::{Catalog, Command, Committer, Note, Partition, Topic, TransactionCommand};
use tidelog_proto::transaction::check_transactional_id;
use tidelog_proto::units::duration_within;
pub use tidelog_proto::wire::coordinator::v1::Protocol;
use tidelog_proto::wire::coordinator::v1::ask_request::Question;
use tidelog_proto::wire::coordinator::v1::{End, Take};
use tidelog_proto::wire::state::v1::{Holder, Outcome, Parts};
use tidelog_proto::wire::v1;
use tidelog_proto::{PartitionId, ProducerId, Result, TransactionId, limits};

use super::publishing::Publishing;
use super::subscriptions::Subscriptions;
use crate::access::{Caller, rules};
use crate::coordinator::{COUNT, Coordinators, coordinator_of, holder_of, partition_of};
use crate::routing::Router;

/// The service for transactions. Cheap to clone.
#[derive(Clone)]
pub struct Transactions {
    pub(super) router: Router,
    pub(super) coordinators: Coordinators,
    pub(super) publishing: Arc<Publishing>,
    pub(super) subscriptions: Subscriptions,
    /// For the transactions that are one request. Each is a producer to its partitions, so they are used again.
    pub(super) spare: Arc<Mutex<Vec<v1::Transaction>>>,
}

impl Transactions {
    /// Gives out the first transaction under a name, or under one that is made up. Whoever has had the name is fenced,
    /// unless the caller says that this was its own `earlier` self: then the call fails if another has taken it since.
    pub async fn begin(
        &self,
        caller: &Caller,
        name: Option<String>,
        timeout: Duration,
        earlier: Option<Holder>,
    ) -> Result<v1::Transaction> {
        if let Some(name) = &name {
            caller.admit(rules::TRANSACT.on(name)).await?;
            check_transactional_id(name)?;
        }
        let timeout = duration_within("timeout", timeout, limits::TRANSACTION_TIMEOUT)?;
        self.coordinators.create().await?;
        self.take(name.unwrap_or_else(|| self.make_up_name(&caller.unnamed_prefix())), timeout, earlier).await
    }

    /// Adds partitions to a transaction, or that it commits offsets, as Kafka's first protocol does before each step.
    pub async fn add(
        &self,
        caller: &Caller,
        transaction: &v1::Transaction,
        partitions: &[(&Topic, u32)],
        has_offsets: bool,
    ) -> Result<()> {
        caller.admit(rules::TRANSACT.on(&transaction.name)).await?;
        partitions.iter().try_for_each(|(topic, _)| caller.require(rules::PUBLISH.on(&topic.name)))?;
        let partitions = partitions.iter().map(|(topic, number)| topic.partitions[*number as usize].0).collect();
        self.coordinators
            .join(transaction, Parts { partitions, queues: Vec::new(), has_offsets }, false)
            .await
            .map(drop)
    }

    /// Commits a Kafka client's offsets in a transaction. Unless it `is_added` that this has offsets, the call adds that.
    pub async fn commit_notes(
        &self,
        caller: &Caller,
        (transaction, is_added): (&v1::Transaction, bool),
        (group, by): (&str, Committer),
        notes: BTreeMap<PartitionId, Note>,
    ) -> Result<()> {
        caller.admit(rules::TRANSACT.on(&transaction.name)).await?;
        caller.require(rules::COMMIT.on(group))?;
        let catalog = self.router.catalog();
        let mut topics = notes.keys().filter_map(|id| catalog.topic(catalog.partition(*id)?.topic));
        topics.try_for_each(|topic| caller.require(rules::COMMIT_IN_TOPIC.on(&topic.name)))?;
        let id = self.join(transaction, Parts { has_offsets: true, ..Parts::default() }, is_added).await?;
        self.pend(id, group.to_owned(), by, notes).await
    }

    /// Commits or aborts a transaction. Returns the next, unless its producer has been fenced meanwhile.
    pub async fn end(
        &self,
        caller: &Caller,
        transaction: &v1::Transaction,
        is_commit: bool,
        protocol: Protocol,
    ) -> Result<Option<v1::Transaction>> {
        caller.admit(rules::TRANSACT.on(&transaction.name)).await?;
        self.decide(transaction, if is_commit { Outcome::Committed } else { Outcome::Aborted }, protocol).await
    }

    /// Makes sure that there are coordinators.
    pub async fn set_up(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.require(rules::SEE_TRANSACTION.on(name))?;
        self.coordinators.create().await
    }

    /// The partition whose owner coordinates a transactional id.
    pub fn coordinator<'a>(catalog: &'a Catalog, name: &str) -> Option<&'a Partition> {
        partition_of(catalog, coordinator_of(name))
    }

    /// One that this broker coordinates, if it finds one soon.
    fn make_up_name(&self, prefix: &str) -> String {
        let (catalog, random) = (self.router.catalog(), &self.router.env().random);
        let is_here =
            |name: &String| Self::coordinator(&catalog, name).is_some_and(|it| it.owner == Some(self.router.id()));
        let new = || format!("{prefix}{:016x}", random.next_u64());
        std::iter::repeat_with(new).take(2 * usize::from(COUNT)).find(is_here).unwrap_or_else(new)
    }

    async fn take(&self, name: String, timeout: Duration, holder: Option<Holder>) -> Result<v1::Transaction> {
        let take = Take { name: name.clone(), timeout_ms: timeout.as_millis() as u64, holder };
        let answer = self.coordinators.ask(coordinator_of(&name), Question::Take(take)).await?;
        Ok(held_by(name, answer.holder.unwrap_or_default()))
    }

    async fn join(&self, transaction: &v1::Transaction, parts: Parts, only_checks: bool) -> Result<TransactionId> {
        let number = self.coordinators.join(transaction, parts, only_checks).await?;
        Ok(TransactionId { producer: ProducerId(transaction.producer), number })
    }

    async fn pend(
        &self,
        transaction: TransactionId,
        group: String,
        by: Committer,
        notes: BTreeMap<PartitionId, Note>,
    ) -> Result<()> {
        self.router
            .metadata()
            .propose(Command::Transaction(TransactionCommand::Pend { transaction, group, by, notes }))
            .await?;
        Ok(())
    }

    async fn decide(
        &self,
        transaction: &v1::Transaction,
        outcome: Outcome,
        protocol: Protocol,
    ) -> Result<Option<v1::Transaction>> {
        let (name, holder, outcome) = (transaction.name.clone(), holder_of(transaction), outcome.into());
        let end = End { name, holder, outcome, protocol: protocol.into() };
        let answer = self.coordinators.ask(coordinator_of(&transaction.name), Question::End(end)).await?;
        Ok(answer.holder.map(|holder| held_by(transaction.name.clone(), holder)))
    }
}

fn held_by(name: String, Holder { producer, epoch }: Holder) -> v1::Transaction {
    v1::Transaction { name, producer, epoch }
}
