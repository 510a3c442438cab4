//! Shows transactions to operators, and aborts them on their behalf.

use std::time::Duration;

use futures::future::join_all;
use tidelog_metadata::{Catalog, Partition};
use tidelog_proto::wire::coordinator::v1::List;
use tidelog_proto::wire::coordinator::v1::ask_request::Question;
use tidelog_proto::wire::state::v1::{Outcome, Transaction, TransactionalId};
use tidelog_proto::wire::v1;
use tidelog_proto::{PartitionId, Result, SubscriptionId, Timestamp, TopicId, TransactionId, duration_to_wire};

use super::Transactions;
use crate::access::{Caller, rules};
use crate::coordinator::{COUNT, coordinator_for, coordinator_of, has_journal, id_of, not_live, partition_of};

/// The most transactions in a list, and the most parts of each.
const LISTED: usize = 1_000;
const LISTED_PARTS: usize = 100;

impl Transactions {
    /// The transactions that are not over and that the caller may see, in `only_topic` unless that is empty.
    pub async fn list(&self, caller: &Caller, only_topic: &str) -> Result<v1::ListTransactionsResponse> {
        if !only_topic.is_empty() {
            caller.admit(rules::SEE_TOPIC.on(only_topic)).await?;
            self.router.topic(only_topic).await?;
        }
        let catalog = self.router.latest_catalog().await;
        let records = self.ask_all(|_| true, false).await?;
        let seen = records.iter().filter(|record| caller.may(rules::SEE_TRANSACTION.on(&record.name)));
        let mut live = Vec::from_iter(seen.flat_map(|record| live_in(record).map(move |it| (record, it))));
        live.retain(|(_, it)| only_topic.is_empty() || parts_of(&catalog, it).any(|part| part.topic == only_topic));
        live.sort_by_key(|(_, it)| it.began_at);

        let status = |(record, it): &(&TransactionalId, &Transaction)| v1::TransactionStatus {
            id: id_of(it).to_string(),
            name: record.name.clone(),
            state: match it.outcome() {
                Outcome::Unspecified => "open",
                Outcome::Committed => "committing",
                _ => "aborting",
            }
            .to_owned(),
            age: Some(duration_to_wire(self.age_of(it))),
            timeout: Some(duration_to_wire(Duration::from_millis(record.timeout_ms))),
            parts: parts_of(&catalog, it)
                .filter(|part| caller.may(rules::SEE_TOPIC.on(&part.topic)))
                .take(LISTED_PARTS)
                .collect(),
            commits_offsets: it.parts.as_ref().is_some_and(|parts| parts.has_offsets),
        };
        let mut size_bytes = 0;
        let fits = |status: &v1::TransactionStatus| {
            size_bytes += prost::encoding::message::encoded_len(1, status);
            size_bytes < tidelog_proto::limits::DEFAULT_ANSWER_BYTES
        };
        Ok(v1::ListTransactionsResponse {
            transactions: live.iter().take(LISTED).map(status).take_while(fits).collect(),
            total: live.len() as u32,
        })
    }

    /// Aborts a transaction. The number zero stands for whichever its producer has open.
    pub async fn force_abort(&self, caller: &Caller, id: TransactionId) -> Result<()> {
        let coordinator = coordinator_for(id);
        let found = match self.router.latest_catalog().await.coordinators() {
            Some(_) => self.coordinators.ask(coordinator, Question::Find(id.into())).await?.ids.pop(),
            None => None,
        };
        // Only one who may abort any transaction learns that there is none.
        caller.admit(rules::ABORT_TRANSACTION.on(found.as_ref().map_or("", |record| &record.name))).await?;
        found.ok_or_else(|| not_live(id))?;
        self.coordinators.ask(coordinator, Question::Force(id.into())).await?;
        tracing::info!(transaction = %id, "aborted a transaction for an operator");
        Ok(())
    }

    /// All that is known of a transactional id.
    pub async fn describe(&self, caller: &Caller, name: &str) -> Result<Option<TransactionalId>> {
        caller.admit(rules::SEE_TRANSACTION.on(name)).await?;
        if self.router.latest_catalog().await.coordinators().is_none() {
            return Ok(None);
        }
        Ok(self.coordinators.ask(coordinator_of(name), Question::Describe(name.to_owned())).await?.ids.pop())
    }

    /// The transactional ids that the caller may see, without their parts, of the coordinators that are `wanted`.
    pub async fn list_ids(&self, caller: &Caller, wanted: impl Fn(&Partition) -> bool) -> Result<Vec<TransactionalId>> {
        let mut records = self.ask_all(wanted, true).await?;
        records.retain(|record| caller.may(rules::SEE_TRANSACTION.on(&record.name)));
        Ok(records)
    }

    /// The ages of the transactions that this broker coordinates, and that are not over.
    pub(crate) async fn ages_here(&self) -> Vec<Duration> {
        let records = self.ask_all(|record| record.owner == Some(self.router.id()), false).await.unwrap_or_default();
        records.iter().flat_map(live_in).map(|it| self.age_of(it)).collect()
    }

    fn age_of(&self, transaction: &Transaction) -> Duration {
        self.router.now().since(Timestamp(transaction.began_at))
    }

    async fn ask_all(&self, wanted: impl Fn(&Partition) -> bool, with_idle: bool) -> Result<Vec<TransactionalId>> {
        let catalog = self.router.catalog();
        let used =
            (0..COUNT).filter(|number| partition_of(&catalog, *number).is_some_and(|it| has_journal(it) && wanted(it)));
        let asking =
            Vec::from_iter(used.map(|number| self.coordinators.ask(number, Question::List(List { with_idle }))));
        let answers: Vec<_> = join_all(asking).await.into_iter().collect::<Result<_>>()?;
        Ok(answers.into_iter().flat_map(|answer| answer.ids).collect())
    }
}

fn live_in(record: &TransactionalId) -> impl Iterator<Item = &Transaction> {
    record.ending.iter().chain(&record.open)
}

/// Those that have not been deleted.
fn parts_of<'a>(catalog: &'a Catalog, transaction: &'a Transaction) -> impl Iterator<Item = v1::TransactionPart> + 'a {
    let part = |topic, partition, subscription: &str| {
        Some(v1::TransactionPart {
            topic: catalog.topic(topic)?.name.clone(),
            partition,
            subscription: subscription.to_owned(),
        })
    };
    let partitions = transaction.parts.iter().flat_map(|parts| &parts.partitions).filter_map(move |id| {
        let record = catalog.partition(PartitionId(*id))?;
        part(record.topic, record.number, "")
    });
    let queues = transaction.parts.iter().flat_map(|parts| &parts.queues).filter_map(move |queue| {
        let subscription = catalog.subscription((TopicId(queue.topic), SubscriptionId(queue.subscription)))?;
        part(subscription.key.0, queue.partition, &subscription.name)
    });
    partitions.chain(queues)
}
