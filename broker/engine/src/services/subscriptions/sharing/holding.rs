//! Takes and settles messages for one share session.
//!
//! A session is a worker, so its messages come back when it ends or its broker dies. All its deliveries have that worker's
//! token. An offset is therefore as good as a receipt, and only the queues know what the session holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tidelog_metadata::{Attachment, Subscription, SubscriptionKey, Topic};
use tidelog_proto::units::quoted;
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::v1;
use tidelog_proto::{NodeId, Result, duration_to_wire, limits};

use super::{ShareGroups, check_mode};
use crate::access::{Caller, rules};
use crate::partition::moved;
use crate::queue::{Presence, current, worker_to_wire};
use crate::services::subscriptions::Subscriptions;
use crate::services::subscriptions::receiving::{TRIM_PATIENCE, asking};
use crate::timing;

/// Some partitions of a subscription that have one owner, and that a caller has been admitted to.
pub struct Source {
    subscription: Arc<Subscription>,
    topic: Arc<Topic>,
    owner: NodeId,
    partitions: Vec<u32>,
}

impl Source {
    /// Their numbers, in order.
    pub fn partitions(&self) -> &[u32] {
        &self.partitions
    }
}

/// Holds the messages of one session. Dropping it gives them back.
pub struct Holder {
    service: Subscriptions,
    worker: Attachment,
    /// Where it may hold something.
    used: Mutex<BTreeSet<(SubscriptionKey, u32)>>,
    label: String,
    /// The subscriptions that it has asked for messages.
    presences: Mutex<BTreeMap<SubscriptionKey, Presence>>,
}

impl ShareGroups {
    /// One that holds nothing yet, for the member with this id.
    pub fn holder(&self, member: &str) -> Holder {
        let router = &self.subscriptions.router;
        let worker = Attachment { broker: router.id(), token: router.env().random.next_u64() };
        let label = format!("share group member {}", quoted(member));
        Holder {
            service: self.subscriptions.clone(),
            worker,
            used: Mutex::default(),
            label,
            presences: Mutex::default(),
        }
    }

    /// `None` while the group has no subscription on the topic, or there are no `partitions`.
    pub async fn source(
        &self,
        caller: &Caller,
        (group, topic): (&str, &Arc<Topic>),
        owner: NodeId,
        partitions: BTreeSet<u32>,
    ) -> Result<Option<Source>> {
        caller.admit(rules::RECEIVE.on_subscription(&topic.name, group)).await?;
        self.subscriptions.router.require_format_2("a share group")?;
        let catalog = self.subscriptions.router.catalog();
        let found = Self::subscription(&catalog, group, topic).filter(|_| !partitions.is_empty());
        let Some(subscription) = found.cloned() else { return Ok(None) };
        check_mode(&subscription)?;
        Ok(Some(Source { subscription, topic: topic.clone(), owner, partitions: Vec::from_iter(partitions) }))
    }
}

impl Holder {
    /// The longest that a call waits. The caller should then look whether partitions have moved.
    pub const LONGEST_WAIT: Duration = timing::LOOK_AGAIN;

    /// Whether it is worth taking, as soon as it is, or after `wait`. Safe to cancel.
    pub fn has_offer<'a>(&'a self, source: &'a Source, wait: Duration) -> BoxFuture<'a, Result<bool>> {
        let wait = Some(duration_to_wire(wait.min(Self::LONGEST_WAIT)));
        let request = wire::TakeRequest { wait, ..self.asking(source) };
        async move { Ok(self.call(source, request).await?.offer.is_some()) }.boxed()
    }

    /// Takes what there is, highest priority first. A first message goes whatever its size if the answer `is_empty` so far.
    pub fn take<'a>(
        &'a self,
        source: &'a Source,
        (max_messages, max_bytes): (usize, usize),
        is_empty: bool,
    ) -> BoxFuture<'a, Result<wire::TakeResponse>> {
        Box::pin(async move {
            let Source { subscription, topic, partitions, .. } = source;
            self.service.queues.have_trimmed(&self.service.router.catalog(), subscription, TRIM_PATIENCE).await;
            // A take that fails or is given up may have been carried out.
            self.used.lock().extend(partitions.iter().map(|number| (subscription.key, *number)));
            let request = wire::TakeRequest {
                is_idle: is_empty,
                max_messages: max_messages.min(limits::DELIVERIES) as u32,
                max_bytes: max_bytes as u64,
                token: self.worker.token,
                takes_runs: true,
                ..self.asking(source)
            };
            let answer = self.call(source, request).await?;
            answer
                .deliveries
                .iter()
                .for_each(|it| _ = crate::traces::note_delivery(&topic.name, &subscription.name, it));
            Ok(answer)
        })
    }

    /// Applies a settlement without receipts to `offsets`, which are by partition. Once that is durable, it returns the
    /// partitions in which some were not held. An ack may be repeated.
    pub fn settle<'a>(
        &'a self,
        caller: &'a Caller,
        (group, topic): (&'a str, &'a Topic),
        settlement: v1::Settlement,
        offsets: BTreeMap<u32, Vec<u64>>,
    ) -> BoxFuture<'a, Result<BTreeSet<u32>>> {
        Box::pin(async move {
            caller.admit(rules::SETTLE.on_subscription(&topic.name, group)).await?;
            let found = ShareGroups::subscription(&self.service.router.catalog(), group, topic).cloned();
            let Some(subscription) = found else { return Ok(offsets.into_keys().collect()) };
            let questions = Vec::from_iter(offsets.into_iter().map(|(number, offsets)| {
                let (settlement, tokens) = (Some(settlement.clone()), vec![self.worker.token; offsets.len()]);
                (number, Question::Settle(wire::Settle { settlement, offsets, tokens, is_repeat: true }))
            }));
            let answers = self.service.queues.ask(&subscription, questions).await?;
            Ok(answers.into_iter().filter(|(_, answer)| !answer.stale.is_empty()).map(|(number, _)| number).collect())
        })
    }

    /// In how many partitions it may hold something.
    pub fn partitions_used(&self) -> usize {
        self.used.lock().len()
    }

    /// Gives back what it holds in the partitions that `is_over` picks, as failed attempts. Where that fails, the visibility
    /// timeout does the same. It goes on if the result is not awaited.
    pub fn give_back(&self, is_over: impl Fn(SubscriptionKey, u32) -> bool) -> BoxFuture<'static, ()> {
        let (gone, mut questions) = (Question::DropWorker(worker_to_wire(self.worker)), BTreeMap::<_, Vec<_>>::new());
        for (key, number) in self.used.lock().extract_if(.., |(key, number)| is_over(*key, *number)) {
            questions.entry(key).or_default().push((number, gone.clone()));
        }
        // It is back on the roll with its next request, if it has other partitions there.
        self.presences.lock().retain(|key, _| !questions.contains_key(key));
        let runtime = tokio::runtime::Handle::try_current().ok().filter(|_| !questions.is_empty());
        let Some(runtime) = runtime else { return async {}.boxed() };
        let service = self.service.clone();
        let giving = runtime.spawn(async move {
            for (key, questions) in questions {
                if let Ok(subscription) = current(&service.router.catalog(), key).cloned() {
                    drop(service.queues.ask(&subscription, questions).await);
                }
            }
        });
        giving.map(drop).boxed()
    }

    fn asking(&self, source: &Source) -> wire::TakeRequest {
        let key = source.subscription.key;
        self.presences.lock().entry(key).or_insert_with(|| self.service.queues.enrol(key, self.worker, &self.label));
        wire::TakeRequest { partitions: source.partitions.clone(), ..asking(&source.subscription, Some(self.worker)) }
    }

    async fn call(&self, source: &Source, request: wire::TakeRequest) -> Result<wire::TakeResponse> {
        let catalog = self.service.router.catalog();
        self.service.queues.take_at(catalog.node(source.owner).ok_or_else(moved)?, request).await
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        drop(self.give_back(|_, _| true));
    }
}
