//! Carries a decision out in each of a transaction's parts. Every part takes it once, however often it is told.

use std::collections::BTreeSet;

use futures::future::join_all;
use tidelog_metadata::{Command, TransactionCommand};
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::queue::v1::{Conclude, Conclusion};
use tidelog_proto::wire::state::v1::{Outcome, QueueKey, Transaction};
use tidelog_proto::{SubscriptionId, TopicId, TransactionId};

use super::Coordinators;
use super::machine::id_of;
use crate::queue::RETRY;

impl Coordinators {
    /// It never gives up. A part that has been erased needs nothing.
    pub(super) async fn carry_out(&self, transaction: &Transaction) {
        let (id, outcome, Some(parts)) = (id_of(transaction), transaction.outcome(), &transaction.parts) else {
            return;
        };
        assert_ne!(outcome, Outcome::Unspecified, "only a decision is carried out");
        let is_commit = outcome == Outcome::Committed;

        let markers = async {
            let (mut unmarked, mut backoff) = (BTreeSet::from_iter(parts.partitions.iter().copied()), RETRY);
            while !unmarked.is_empty() {
                self.router.mark((id, transaction.marker_epoch), is_commit, &mut unmarked).await;
                if !unmarked.is_empty() {
                    backoff.pause(self.router.env()).await;
                }
            }
        };
        let offsets = async {
            if parts.has_offsets {
                let conclude = Command::Transaction(TransactionCommand::Conclude { transaction: id, is_commit });
                drop(self.router.metadata().propose_until_decided(conclude).await);
            }
        };
        let by_subscription = parts.queues.chunk_by(|one, next| one.subscription == next.subscription);
        let acks = join_all(by_subscription.map(|queues| self.conclude_acks(id, outcome, queues)).collect::<Vec<_>>());
        futures::join!(markers, offsets, acks);
    }

    /// `queues` are of one subscription.
    async fn conclude_acks(&self, id: TransactionId, outcome: Outcome, queues: &[QueueKey]) {
        let (key, mut backoff) = ((TopicId(queues[0].topic), SubscriptionId(queues[0].subscription)), RETRY);
        let conclusion = match outcome {
            Outcome::Committed => Conclusion::Committed,
            Outcome::Withdrawn => Conclusion::Withdrawn,
            _ => Conclusion::Aborted,
        };
        let conclude = Question::Conclude(Conclude { transaction: Some(id.into()), conclusion: conclusion.into() });
        loop {
            let catalog = self.router.catalog();
            let questions = Vec::from_iter(queues.iter().map(|queue| (queue.partition, conclude.clone())));
            let is_done = match catalog.kept_subscription(key) {
                Some(subscription) => self.queues.ask(subscription, questions).await.is_ok(),
                None => catalog.counters().last_subscription >= key.1,
            };
            if is_done {
                return;
            }
            backoff.pause(self.router.env()).await;
        }
    }
}
