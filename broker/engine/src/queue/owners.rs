//! Calls to the brokers that own a subscription's queues.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tidelog_env::backoff::Backoff;
use tidelog_metadata::{Catalog, Node, Subscription, SubscriptionKey};
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, NodeId, Result, TopicId};
use tokio::time::Instant;

use super::Queues;
use crate::timing;

pub(crate) const RETRY: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(100));

/// A subscription as it is now.
pub(crate) fn current(catalog: &Catalog, key: SubscriptionKey) -> Result<&Arc<Subscription>> {
    catalog
        .subscription(key)
        .ok_or_else(|| Error::new(ErrorCode::SubscriptionNotFound, "the subscription has been deleted"))
}

/// The same for these questions. A deleted subscription still learns how its transactions end, and nothing else.
pub(super) fn current_for<'a, 'b>(
    catalog: &'a Catalog,
    key: SubscriptionKey,
    mut questions: impl Iterator<Item = &'b Question>,
) -> Result<&'a Arc<Subscription>> {
    current(catalog, key).or_else(|gone| {
        catalog.kept_subscription(key).filter(|_| questions.all(|it| matches!(it, Question::Conclude(_)))).ok_or(gone)
    })
}

pub(crate) fn target(subscription: &Subscription) -> Option<wire::Target> {
    let (topic, id) = subscription.key;
    Some(wire::Target { topic: topic.0, subscription: id.0, revision: subscription.revision })
}

/// The brokers that own partitions of a topic.
pub(crate) fn owners(catalog: &Catalog, topic: TopicId) -> Vec<&Node> {
    catalog.owners(topic).filter_map(|owner| catalog.node(owner)).collect()
}

impl Queues {
    /// The same question for each partition of the subscription's topic.
    pub(crate) async fn ask_all(&self, subscription: &Subscription, question: Question) -> Result<Vec<wire::Answer>> {
        let partitions = self.router.catalog().topic(subscription.key.0).map_or(0, |topic| topic.settings.partitions);
        let questions = (0..partitions).map(|number| (number, question.clone()));
        Ok(self.ask(subscription, questions).await?.into_values().collect())
    }

    /// Has each partition's queue answer its question, through any change of owner. Questions must be safe to repeat.
    pub(crate) async fn ask(
        &self,
        subscription: &Subscription,
        questions: impl IntoIterator<Item = (u32, Question)>,
    ) -> Result<BTreeMap<u32, wire::Answer>> {
        let (mut open, mut answers): (BTreeMap<_, _>, BTreeMap<_, _>) =
            (questions.into_iter().collect(), BTreeMap::new());
        let (deadline, mut backoff) = (Instant::now() + timing::OWNER_PATIENCE, RETRY);
        while !open.is_empty() {
            let catalog = self.router.catalog();
            let target = target(current_for(&catalog, subscription.key, open.values())?);
            let topic = catalog.kept_topic(subscription.key.0);
            let mut calls = BTreeMap::<NodeId, wire::AskRequest>::new();
            for (number, question) in &open {
                let owner = topic.and_then(|topic| catalog.partition(*topic.partitions.get(*number as usize)?)?.owner);
                let Some(owner) = owner else { continue };
                let call = calls.entry(owner).or_insert_with(|| wire::AskRequest { target, ..Default::default() });
                call.questions.insert(*number, wire::Question { question: Some(question.clone()) });
            }
            let calls =
                calls.into_iter().filter_map(|(owner, request)| Some(self.ask_at(catalog.node(owner)?, request)));
            for answer in join_all(calls.collect::<Vec<_>>()).await {
                match answer {
                    Ok(answer) => answers.extend(answer.answers),
                    Err(error) if error.code.is_transient() => {}
                    Err(error) => return Err(error),
                }
            }
            open.retain(|number, _| !answers.contains_key(number));
            for (number, question) in &mut open {
                match question {
                    _ if Instant::now() >= deadline => {
                        return Err(unanswered(question).within(format_args!("partition {number}")));
                    }
                    Question::Settle(settle) => settle.is_repeat = true,
                    _ => {}
                }
            }
            if !open.is_empty() {
                backoff.pause(self.router.env()).await;
            }
        }
        Ok(answers)
    }

    async fn ask_at(&self, owner: &Node, request: wire::AskRequest) -> Result<wire::AskResponse> {
        if owner.id == self.router.id() {
            return self.answer(request).await;
        }
        self.router.remotely(owner, self.router.queues_at(&owner.address)?.ask(request)).await
    }

    pub(crate) async fn take_at(&self, owner: &Node, request: wire::TakeRequest) -> Result<wire::TakeResponse> {
        if owner.id == self.router.id() {
            return self.take(request).await;
        }
        let answer =
            self.router.remotely(owner, wire::TAKE.call(self.router.channel_to(&owner.address)?, request)).await?;
        answer.deliveries.iter().try_for_each(v1::Delivery::verify)?;
        if owner.is_far_from(&self.router.context().zone) {
            self.router.context().metrics.cross_zone.forwarding.inc_by(prost::Message::encoded_len(&answer) as u64);
        }
        Ok(answer)
    }

    pub(super) async fn measure_at(
        &self,
        owner: &Node,
        request: wire::MeasureRequest,
    ) -> Result<wire::MeasureResponse> {
        if owner.id == self.router.id() {
            return self.answer_measure(request).await;
        }
        self.router.remotely(owner, self.router.queues_at(&owner.address)?.measure(request)).await
    }

    pub(super) async fn trim_at(&self, owner: &Node, request: wire::TrimRequest) -> Result<()> {
        if owner.id == self.router.id() {
            return self.trim(request).await;
        }
        self.router.remotely(owner, self.router.queues_at(&owner.address)?.trim(request)).await.map(drop)
    }
}

fn unanswered(question: &Question) -> Error {
    match question {
        Question::Count(_)
        | Question::Peek(_)
        | Question::PeekBlocked(_)
        | Question::Explain(_)
        | Question::Describe(_)
        | Question::Spent(_)
        | Question::AnnounceRedrive(_)
        | Question::EraDone(_)
        | Question::CountBefore(_)
        | Question::PreviewSeek(_)
        | Question::Oldest(_)
        | Question::Repeat(_)
        | Question::Holdings(_)
        | Question::ListLetters(_)
        | Question::Clear(wire::Clear { dry_run: true, .. })
        | Question::Pledge(wire::Pledge { dry_run: true, .. })
        | Question::Holdovers(_) => Error::unavailable("its owner does not answer; try again"),
        _ => Error::outcome_unknown("its owner has not confirmed the change; repeat it"),
    }
}
