//! Transactions, which stay open while other steps are drawn.

use std::time::Duration;

use anyhow::{Result, ensure};
use tidelog_proto::duration_to_wire;
use tidelog_proto::wire::v1;
use tokio::time::Instant;

use super::kafka;
use crate::model::spec::{Open, Producer, Queue, Stage};
use crate::model::{LOOK_GAP, Model, Sequence};

const NAMES: [&str; 3] = ["t-1", "t-2", "u"];

/// A transaction with this timeout is left to run out.
const SHORT: Duration = Duration::from_secs(2);

/// Longer than any step takes.
const MARGIN: Duration = Duration::from_secs(30);

impl Sequence {
    pub(super) async fn begin(&mut self) -> Result<()> {
        let name = self.maybe(30, &["\n"]).or(self.maybe(5, &[""])).unwrap_or(self.dice.pick(&NAMES)).to_owned();
        let seconds = self.maybe(20, &[0, 86_401]).unwrap_or(self.dice.pick(&[SHORT.as_secs(), 3_600, 3_600, 86_400]));
        let timeout = (!self.dice.one_in(5)).then(|| duration_to_wire(Duration::from_secs(seconds)));
        drop(self.call("Transactions/Begin", v1::BeginRequest { name, timeout }, Model::begin).await);
        Ok(())
    }

    fn native_producers(&self) -> impl Iterator<Item = &Producer> {
        self.model.producers.iter().filter(|(name, _)| !kafka::NAMES.contains(&name.as_str())).map(|(_, it)| it)
    }

    /// Most often one that is current, and open if it `should_be_open`. Else an earlier one, or one that has never been.
    fn any_transaction(&self, should_be_open: bool) -> Option<v1::Transaction> {
        let producers = || self.native_producers();
        let is_fit = |it: &v1::Transaction| !should_be_open || self.model.transactions.contains_key(&it.name);
        let current = Vec::from_iter(producers().filter_map(|it| it.current.clone()).filter(is_fit));
        let recent = Vec::from_iter(producers().flat_map(|it| it.given.iter().rev().take(3).map(|it| it.0.clone())));
        let unknown = v1::Transaction { name: NAMES[0].to_owned(), producer: 7, epoch: 0 };
        let usual = self.maybe(1, &current).filter(|_| !self.dice.one_in(6)).or(self.maybe(1, &recent))?;
        self.maybe(40, &[None, Some(unknown)]).unwrap_or(Some(usual))
    }

    pub(super) async fn step_in_transaction(&mut self) -> Result<()> {
        if self.native_producers().all(|producer| producer.current.is_none()) {
            self.begin().await?;
            self.come_to_rest().await?;
        }
        let transaction = self.any_transaction(false);
        let actions = Some(self.any_actions(transaction.as_ref().map(|it| it.name.as_str())));
        drop(self.call("Transactions/Step", v1::StepRequest { transaction, actions }, Model::step).await);
        Ok(())
    }

    pub(super) async fn transact(&mut self) -> Result<()> {
        let request = v1::TransactRequest { actions: Some(self.any_actions(None)) };
        drop(self.call("Transactions/Transact", request, Model::transact).await);
        Ok(())
    }

    pub(super) async fn end_transaction(&mut self) -> Result<()> {
        let transaction = self.any_transaction(true);
        for _ in 0..self.dice.pick(&[1, 1, 1, 2]) {
            self.end(transaction.clone()).await;
        }
        Ok(())
    }

    pub(super) async fn end(&mut self, transaction: Option<v1::Transaction>) {
        if self.dice.one_in(2) {
            let request = v1::CommitTransactionRequest { transaction };
            drop(self.call("Transactions/CommitTransaction", request, Model::commit_transaction).await);
        } else {
            let request = v1::AbortTransactionRequest { transaction };
            drop(self.call("Transactions/AbortTransaction", request, Model::abort_transaction).await);
        }
    }

    pub(super) async fn force_abort(&mut self) -> Result<()> {
        let open = Vec::from_iter(self.model.transactions.values().map(|open| open.id.clone()));
        let id = self.maybe(1, &open).unwrap_or_else(|| self.dice.pick(&["7-1", "7"]).to_owned());
        for id in vec![id; self.dice.pick(&[1, 1, 2])] {
            drop(self.call("Transactions/ForceAbort", v1::ForceAbortRequest { id }, Model::force_abort).await);
            self.come_to_rest().await?;
        }
        Ok(())
    }

    pub(super) async fn list_transactions(&mut self) -> Result<()> {
        self.caller = self.maybe(2, &self.memory.secrets);
        let request = v1::ListTransactionsRequest { topic: self.maybe(2, &[self.any_topic()]).unwrap_or_default() };
        drop(self.call("Transactions/ListTransactions", request, Model::list_transactions).await);
        Ok(())
    }

    /// Ends the open transactions that are `in_the_way` of something that the model could not follow.
    pub(super) async fn end_transactions(&mut self, in_the_way: impl Fn(&Model, &Open) -> bool) -> Result<()> {
        let caller = self.caller.take();
        while let Some((name, _)) = self.model.transactions.iter().find(|(_, open)| in_the_way(&self.model, open)) {
            self.end(self.model.producers[name].current.clone()).await;
            self.come_to_rest().await?;
        }
        self.caller = caller;
        Ok(())
    }

    /// Nothing shows a dead letter that arrives behind an open transaction, nor whether it has come before a marker.
    pub(super) async fn make_way_for(&mut self, settings: &Option<v1::SubscriptionSettings>) -> Result<()> {
        let named = settings.as_ref().and_then(|it| it.dead_letter_topic.as_ref());
        let is_target = |topic: &String| named.map_or(topic.ends_with(".dlq"), |named| named == topic);
        self.end_transactions(|model, open| open.topics().any(is_target) || spans_growth(model, open)).await
    }

    /// Sees to it that no transaction runs out in the middle of the next step, or keeps a queue waiting at a growth.
    pub(super) async fn tend_transactions(&mut self) -> Result<()> {
        let has_short = |model: &Model| model.transactions.values().any(|open| open.timeout == SHORT);
        let is_due =
            |model: &Model, open: &Open| open.longest_age(model.now, turmoil::elapsed()) + MARGIN > open.timeout;
        if self.model.transactions.values().any(|open| is_due(&self.model, open)) && self.dice.one_in(4) {
            self.restart().await?;
            self.come_to_rest().await?;
        }
        let deadline = Instant::now() + 2 * SHORT;
        while has_short(&self.model) {
            ensure!(Instant::now() < deadline, "a transaction outlasts its timeout");
            self.pass(LOOK_GAP).await?;
            self.come_to_rest().await?;
        }
        self.end_transactions(|model, open| {
            let is_keyed = |topic: &String| model.topics[topic].queues.values().any(|it| it.settings.is_keyed());
            is_due(model, open) || (spans_growth(model, open) && open.topics().any(is_keyed))
        })
        .await
    }

    /// Takes the ids off those messages whose publish would wait for another transaction than `own`.
    pub(super) fn drop_undecided_ids(&self, topic: &str, messages: &mut [v1::Message], own: Option<&str>) {
        let Some(topic) = self.model.topics.get(topic) else { return };
        messages.iter_mut().for_each(|message| _ = message.id.take_if(|id| topic.is_undecided(id, own)));
    }

    fn any_actions(&mut self, own: Option<&str>) -> v1::Actions {
        let mut actions = v1::Actions::default();
        for _ in 0..self.dice.pick(&[0, 1, 1, 1, 2]) {
            actions.publish.extend(self.any_publication(own));
        }
        actions.ack.extend((0..self.dice.pick(&[0, 1, 1, 2])).filter_map(|_| self.any_acknowledgement()));
        actions.commit.extend(self.dice.one_in(3).then(|| self.any_offset_commit()));
        self.subject.take();

        // If a length limit refuses one batch of several, nothing tells which of the others have taken offsets.
        let count = actions.publish.iter().map(|it| it.messages.len() as u64).sum();
        let may_be_full =
            |it: &&v1::Publication| self.model.topics.get(&it.topic).is_some_and(|topic| topic.room() < count);
        let Some(mut publication) = actions.publish.iter().find(may_be_full).cloned() else { return actions };
        publication.messages.truncate(1);
        v1::Actions { publish: vec![publication], ..Default::default() }
    }

    /// No transaction publishes to a topic that dead letters may come to.
    pub(super) fn gets_letters(&self, topic: &str) -> bool {
        self.model.queues().any(|(its_topic, _, queue)| {
            queue.settings.dead_letter_topic == topic || (its_topic == topic && queue.awaits_letters())
        })
    }

    fn any_publication(&mut self, own: Option<&str>) -> Option<v1::Publication> {
        let topic = self.any_topic();
        if self.gets_letters(&topic) {
            return None;
        }
        let is_compacted = self.model.topics.get(&topic).is_some_and(|it| it.settings.compact);
        let needs_key = (is_compacted && !self.dice.one_in(20)) || topic.contains(".group");
        let mut messages = Vec::from_iter((0..self.dice.pick(&[1, 1, 2, 4])).map(|_| self.any_message(needs_key)));
        self.drop_undecided_ids(&topic, &mut messages, own);
        // A step that fails does not tell where it would have put a message without a route.
        for message in messages.iter_mut().filter(|it| it.key.is_none() && it.id.is_none()) {
            message.partition = Some(self.any_place(&topic).0);
        }
        Some(v1::Publication { topic, messages })
    }

    fn any_acknowledgement(&self) -> Option<v1::Acknowledgement> {
        let held = |queue: &Queue| {
            Vec::from_iter(queue.jobs.values().filter_map(|job| match &job.stage {
                Stage::InFlight { receipt, .. } => Some(receipt.clone()),
                Stage::Acked { receipt, .. } => self.dice.one_in(6).then(|| receipt.clone()),
                _ => None,
            }))
        };
        let (topic, subscription) = self.any_queue(|queue| !held(queue).is_empty())?;
        let queue = self.model.topics.get(&topic).and_then(|topic| topic.queues.get(&subscription));
        let mut receipts = queue.map(held).unwrap_or_default();
        receipts.retain(|_| !self.dice.one_in(4));
        receipts.extend(self.maybe(8, &self.memory.receipts));
        (!receipts.is_empty() || self.dice.one_in(5)).then_some(v1::Acknowledgement { topic, subscription, receipts })
    }

    fn any_offset_commit(&self) -> v1::OffsetCommit {
        let topic = self.topic_for_group();
        let (partition, offset) = self.any_place(&topic);
        let log = self.model.topics.get(&topic).and_then(|it| it.logs.get(partition as usize));
        let offset = log.filter(|log| offset > log.end).map_or(offset, |log| log.next_offset() + 1);
        let offsets = vec![v1::PartitionOffset { topic, partition, offset }];
        v1::OffsetCommit { group: self.any_group(), member_id: self.maybe(8, &[7]).unwrap_or(0), offsets }
    }
}

pub(super) fn spans_growth(model: &Model, open: &Open) -> bool {
    open.topics().any(|topic| model.topics[topic].has_grown_while_held_up())
}
