//! What a native client does in a transaction.
//!
//! A step is checked whole before any of it is done, and acks go first, since a stale receipt is the likeliest failure.
//! One that fails halfway aborts its transaction, so that no commit can have a part of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use tidelog_metadata::{Committer, Note, Subscription};
use tidelog_proto::transaction::{Actions, UNNAMED};
use tidelog_proto::wire::queue::v1::Pledge;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::state::v1::{Outcome as Ending, Parts, QueueKey};
use tidelog_proto::wire::v1;
use tidelog_proto::{
    Acks, Error, ErrorCode, MemberId, Offset, PartitionId, Receipt, Result, TransactionId, check_group_name,
};

use super::{Protocol, Transactions};
use crate::access::{Caller, rules};
use crate::services::publishing::{Line, Outcome, Prepared, Publish};
use crate::timing;

/// So many transactions are kept for requests to come.
const SPARE: usize = 1_000;

/// A step, once all that can be checked beforehand has been.
struct Plan {
    publish: Vec<Prepared>,
    ack: Vec<Acking>,
    commit: Vec<(String, Committer, BTreeMap<PartitionId, Note>)>,
}

struct Acking {
    subscription: Arc<Subscription>,
    by_partition: BTreeMap<u32, Vec<Receipt>>,
}

/// Why a step has failed.
struct Failure {
    error: Error,
    may_be_partial: bool,
}

impl Transactions {
    /// Takes a step in a transaction. Returns, for each publication, where its messages are.
    pub async fn step(
        &self,
        caller: &Caller,
        transaction: v1::Transaction,
        actions: Actions,
    ) -> Result<Vec<Vec<Outcome>>> {
        caller.admit(rules::TRANSACT.on(&transaction.name)).await?;
        let (plan, this) = (self.plan(caller, actions).await?, self.clone());
        to_the_end(async move {
            let id = this.join(&transaction, plan.parts(), false).await?;
            match this.carry_out(&transaction, id, plan).await {
                Ok(published) => Ok(published),
                Err(Failure { error, may_be_partial: false }) => Err(error),
                Err(Failure { error, .. }) => {
                    Err(match this.decide(&transaction, Ending::Aborted, Protocol::Native).await {
                        Ok(_) if error.code.is_transient() => Error::new(
                            ErrorCode::TransactionAborted,
                            format!("the transaction has been aborted: {error}"),
                        ),
                        Ok(_) => error.within("the transaction has been aborted"),
                        Err(_) => Error::outcome_unknown(format!(
                            "a part of the step may have been done, so abort the transaction: {error}"
                        )),
                    })
                }
            }
        })
        .await
    }

    /// Does all of `actions`, or none.
    pub async fn transact(&self, caller: &Caller, actions: Actions) -> Result<Vec<Vec<Outcome>>> {
        let (plan, this) = (self.plan(caller, actions).await?, self.clone());
        to_the_end(async move {
            let (transaction, id) = this.open_spare(plan.parts()).await?;
            let done = this.carry_out(&transaction, id, plan).await;
            let ending = if done.is_ok() { Ending::Committed } else { Ending::Withdrawn };
            let next = this.decide(&transaction, ending, Protocol::Native).await;
            if let Ok(Some(next)) = &next {
                let mut spare = this.spare.lock();
                spare.truncate(SPARE);
                spare.push(next.clone());
            }
            match (done, next) {
                (Ok(published), Ok(_)) => Ok(published),
                (Ok(_), Err(error)) if error.code == ErrorCode::OutcomeUnknown => Err(error),
                (Err(Failure { error, .. }), _) | (_, Err(error)) => Err(never_committed(error)),
            }
        })
        .await
    }

    async fn open_spare(&self, parts: Parts) -> Result<(v1::Transaction, TransactionId)> {
        let spare = self.spare.lock().pop();
        if let Some(transaction) = spare {
            match self.join(&transaction, parts.clone(), false).await {
                // It has been forgotten, or an operator has been at it.
                Err(error) if is_about_transaction(&error) => {}
                joined => return Ok((transaction, joined?)),
            }
        }
        self.coordinators.create().await?;
        let transaction =
            self.take(self.make_up_name(&format!("{UNNAMED}{UNNAMED}")), timing::ONE_REQUEST_TIMEOUT, None).await?;
        let id = self.join(&transaction, parts, false).await.map_err(never_committed)?;
        Ok((transaction, id))
    }

    async fn plan(&self, caller: &Caller, actions: Actions) -> Result<Plan> {
        if actions.count() == 0 {
            return Err(Error::invalid("there is nothing to do; publish, ack or commit something"));
        }
        actions.check_size()?;
        let Actions { publish, ack, commit } = actions;
        publish.iter().try_for_each(|(topic, _)| caller.require(rules::PUBLISH.on(topic)))?;
        let mut plan = Plan { publish: Vec::new(), ack: Vec::new(), commit: Vec::new() };
        for acknowledgement in ack {
            plan.ack.push(self.plan_ack(caller, acknowledgement).await?);
        }
        for offsets in commit {
            plan.commit.push(self.plan_commit(caller, offsets).await?);
        }
        for (topic, submission) in publish {
            let publish = Publish { topic, submission, acks: Acks::Majority, producer: None, zone: String::new() };
            plan.publish.push(self.publishing.prepare(caller, publish).await?);
        }
        Ok(plan)
    }

    async fn plan_ack(
        &self,
        caller: &Caller,
        v1::Acknowledgement { topic, subscription, receipts }: v1::Acknowledgement,
    ) -> Result<Acking> {
        caller.admit(rules::SETTLE.on_subscription(&topic, &subscription)).await?;
        let subscription = self.subscriptions.find(&topic, &subscription).await?;
        if subscription.settings.at_most_once {
            let why = format!(
                "subscription {:?} acks each message as it delivers it, so no transaction can",
                subscription.name
            );
            return Err(Error::invalid(why));
        }
        let mut by_partition = BTreeMap::<_, Vec<_>>::new();
        for receipt in receipts {
            let receipt: Receipt = receipt.parse()?;
            by_partition.entry(receipt.partition).or_default().push(receipt);
        }
        let (highest, receipts) =
            by_partition.last_key_value().ok_or_else(|| Error::invalid("`receipts` is empty; send at least one"))?;
        match self.router.topic_with(&topic, [*highest]).await {
            Err(error) if error.code == ErrorCode::PartitionNotFound => Err(stale(receipts[0])),
            found => found.map(|_| Acking { subscription, by_partition }),
        }
    }

    async fn plan_commit(
        &self,
        caller: &Caller,
        v1::OffsetCommit { group, member_id, offsets }: v1::OffsetCommit,
    ) -> Result<(String, Committer, BTreeMap<PartitionId, Note>)> {
        caller.admit(rules::COMMIT.on(&group)).await?;
        offsets.iter().try_for_each(|it| caller.require(rules::COMMIT_IN_TOPIC.on(&it.topic)))?;
        check_group_name(&group)?;
        if offsets.is_empty() {
            return Err(Error::invalid("`offsets` is empty; name at least one partition"));
        }
        let (mut by_topic, mut notes) = (BTreeMap::<_, BTreeMap<_, _>>::new(), BTreeMap::new());
        for v1::PartitionOffset { topic, partition, offset } in offsets {
            by_topic.entry(topic).or_default().insert(partition, Offset(offset));
        }
        for (name, wanted) in by_topic {
            let topic = self.router.topic_with(&name, wanted.keys().copied()).await?;
            let limited = self.router.limit_to_ends(&topic, wanted.clone()).await;
            for (number, offset) in wanted {
                let place = || format!("partition {number} of {name:?}");
                match limited.get(&number) {
                    None => {
                        return Err(Error::unavailable(format!("the owner of {} does not answer; try again", place())));
                    }
                    Some(end) if *end < offset => {
                        return Err(Error::new(
                            ErrorCode::OffsetOutOfRange,
                            format!("offset {offset} is past {end}, the end of {}", place()),
                        ));
                    }
                    Some(_) => notes.insert(topic.partitions[number as usize], Note { offset, ..Note::default() }),
                };
            }
        }
        Ok((group, Committer { member: (member_id != 0).then_some(MemberId(member_id)), generation: None }, notes))
    }

    async fn carry_out(
        &self,
        transaction: &v1::Transaction,
        id: TransactionId,
        plan: Plan,
    ) -> Result<Vec<Vec<Outcome>>, Failure> {
        let queues: usize = plan.ack.iter().map(|it| it.by_partition.len()).sum();
        let places =
            queues + plan.commit.len() + plan.publish.iter().map(|it| it.partition_ids().count()).sum::<usize>();
        let failure = |is_only_place: bool| {
            move |error: Error| Failure {
                may_be_partial: !is_only_place || error.code == ErrorCode::OutcomeUnknown,
                error,
            }
        };

        if queues > 1 {
            self.pledge(id, &plan.ack, true).await.map_err(failure(true))?;
        }
        self.pledge(id, &plan.ack, false).await.map_err(failure(queues == 1))?;
        for (place, (group, by, notes)) in plan.commit.into_iter().enumerate() {
            self.pend(id, group, by, notes).await.map_err(failure(queues + place == 0))?;
        }
        let (mut line, within) = (Line::default(), Some(Box::new(transaction.clone())));
        let storing =
            Vec::from_iter(plan.publish.into_iter().map(|it| it.within(within.clone()).store(Some(&mut line))));
        let published: Vec<_> =
            join_all(storing).await.into_iter().collect::<Result<_>>().map_err(failure(places == 1))?;
        let failed = published.iter().flatten().find_map(|outcome| outcome.place.clone().err());
        failed.map(failure(false)).map_or(Ok(published), Err)
    }

    async fn pledge(&self, id: TransactionId, all: &[Acking], dry_run: bool) -> Result<()> {
        let pledging = all.iter().map(|Acking { subscription, by_partition }| async move {
            let questions = by_partition.iter().map(|(number, receipts)| {
                let (offsets, tokens) = receipts.iter().map(|receipt| (receipt.offset.0, receipt.token)).unzip();
                (*number, Question::Pledge(Pledge { transaction: Some(id.into()), offsets, tokens, dry_run }))
            });
            let answers = self.subscriptions.queues.ask(subscription, Vec::from_iter(questions)).await?;
            let first_stale = answers
                .iter()
                .find_map(|(number, answer)| by_partition.get(number)?.get(*answer.stale.first()? as usize));
            first_stale.map_or(Ok(()), |receipt| Err(stale(*receipt)))
        });
        try_join_all(pledging.collect::<Vec<_>>()).await.map(drop)
    }
}

impl Plan {
    fn parts(&self) -> Parts {
        let queues = self.ack.iter().flat_map(|Acking { subscription, by_partition }| {
            let (topic, id) = subscription.key;
            by_partition.keys().map(move |number| QueueKey { topic: topic.0, subscription: id.0, partition: *number })
        });
        let partitions = self.publish.iter().flat_map(Prepared::partition_ids).map(|id| id.0).collect();
        Parts { partitions, queues: queues.collect(), has_offsets: !self.commit.is_empty() }
    }
}

fn stale(receipt: Receipt) -> Error {
    let why = "it was settled, its visibility timeout has ended, or another transaction has acked it";
    Error::new(ErrorCode::StaleReceipt, format!("receipt {receipt} no longer holds its message: {why}"))
}

fn is_about_transaction(error: &Error) -> bool {
    use ErrorCode::*;
    matches!(
        error.code,
        ProducerFenced | TransactionExpired | TransactionAborted | TransactionEnded | TransactionNotFound
    )
}

/// For the caller of a transaction that is one request, and that nobody is going to commit.
fn never_committed(error: Error) -> Error {
    match is_about_transaction(&error) || error.code == ErrorCode::OutcomeUnknown {
        true => Error::unavailable(format!("nothing was committed, so try again: {error}")),
        false => error,
    }
}

/// A caller that goes away must not leave a step half done.
async fn to_the_end<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.unwrap_or_else(|_| Err(Error::outcome_unknown("the broker is stopping")))
}
