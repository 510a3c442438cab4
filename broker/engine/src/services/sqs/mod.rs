//! Subscriptions as SQS has queues: under one [name](names), made and deleted together with their topic, and with a
//! record of attributes, tags and [`moves`]. Their messages are the business of the service for subscriptions.

mod moves;
mod names;

use std::sync::Arc;

use tidelog_metadata::{Catalog, SqsRecord, SubscriptionCommand, SubscriptionKey, Topic};
use tidelog_proto::subscription::{Mode, SubscriptionChange};
use tidelog_proto::units::quoted;
use tidelog_proto::wire::queue::v1::Clearing;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Position, Result, SettingsChange};

use self::names::OWN;
pub use self::names::{FIFO, Queue};
use super::subscriptions::{Checked, Subscriptions};
use super::topics::Topics;
use crate::access::rules::{self, Rule};
use crate::access::{Caller, Need};
use crate::queue::current;
use crate::routing::Router;

/// The service for SQS's queues. Cheap to clone.
#[derive(Clone)]
pub struct Sqs {
    pub(super) router: Router,
    pub(super) topics: Topics,
    pub(super) deletions: super::deletions::Deletions,
    pub(super) subscriptions: Subscriptions,
}

impl Queue {
    fn need(&self, rule: Rule) -> Need<'_> {
        rule.on_subscription(&self.topic.name, &self.subscription.name)
    }

    /// Whether a caller may know of it.
    pub fn is_seen_by(&self, caller: &Caller) -> bool {
        caller.may(self.need(rules::SEE_SUBSCRIPTION))
    }
}

impl Sqs {
    /// A queue that the caller may see. Only one that this broker does not know makes it ask metadata.
    pub async fn find(&self, caller: &Caller, name: &str) -> Result<Queue> {
        let look = |catalog: &Catalog| Queue::named(catalog, name).filter(|queue| queue.is_seen_by(caller));
        match look(&self.router.catalog()) {
            Some(known) => Ok(known),
            None => look(&*self.router.metadata().sync().await?).ok_or_else(|| {
                Error::new(ErrorCode::SubscriptionNotFound, format!("there is no queue {}", quoted(name)))
            }),
        }
    }

    /// The latest catalog, or the last one seen while metadata is out of reach. Later calls go by that or a newer one.
    pub async fn catch_up(&self) -> Arc<Catalog> {
        self.router.latest_catalog().await
    }

    /// The queues that the caller may see, in order of name.
    pub async fn list(&self, caller: &Caller) -> Vec<Queue> {
        let catalog = self.catch_up().await;
        let mut all = Vec::from_iter(catalog.subscriptions().filter_map(|it| Queue::of(&catalog, it)));
        all.sort_by(|one, other| (&one.name, one.subscription.key.1).cmp(&(&other.name, other.subscription.key.1)));
        all.dedup_by(|later, first| later.name == first.name);
        all.retain(|queue| queue.is_seen_by(caller));
        all
    }

    /// Creates a topic with one subscription, or adds that to the topic of this name. The queue starts empty, unless
    /// that is where dead letters go. One that somebody else has just created is returned as it is.
    pub async fn create(
        &self,
        caller: &Caller,
        name: &str,
        change: SubscriptionChange,
        record: SqsRecord,
    ) -> Result<Queue> {
        caller.admit(rules::CREATE_SUBSCRIPTION.on_subscription(name, OWN)).await?;
        self.router.require_format_2("creating a queue")?;
        self.subscriptions.check_new(caller, (name, OWN), &change)?;
        let catalog = self.router.metadata().sync().await?;
        let takes_letters =
            catalog.subscriptions().any(|it| it.settings.has_dead_letters() && it.settings.dead_letter_topic == name);
        if Queue::named(&catalog, name).is_some_and(|it| !it.is_seen_by(caller)) {
            return Err(Error::new(ErrorCode::PermissionDenied, format!("the name {} is taken", quoted(name))));
        }
        // A partition remembers ids by itself, so only with one does a queue deduplicate across its groups.
        let partitions = (change.mode == Some(Mode::Fifo)).then_some(1);
        let settings = SettingsChange { partitions, drop_settled: Some(true), ..SettingsChange::default() };
        let owns_topic = match self.topics.create(caller, name, settings).await {
            Ok((topic, is_new)) => is_new || (!takes_letters && self.is_unused(&topic)),
            Err(error) if error.code == ErrorCode::TopicExists => false,
            Err(error) => return Err(error),
        };
        let (now, token) = (self.router.now(), self.new_token());
        let record = Arc::new(SqsRecord { token, owns_topic, created_at: now, modified_at: now, ..record });
        let change = SubscriptionChange { from: (!owns_topic && !takes_letters).then_some(Position::Latest), ..change };
        match self.subscriptions.create_for(caller, (name, OWN), change, (None, Some(record))).await {
            Err(error) if error.code != ErrorCode::Conflict => Err(error),
            created => self.find(caller, name).await.map_err(|missing| created.err().unwrap_or(missing)),
        }
    }

    /// Whether a topic is as an earlier try of a creation has left it.
    fn is_unused(&self, topic: &Topic) -> bool {
        let catalog = self.router.catalog();
        let mut partitions = topic.partitions.iter().filter_map(|id| catalog.partition(*id));
        catalog.subscriptions_of(topic.id).next().is_none()
            && partitions.all(|it| catalog.is_settled(it) && catalog.sealed_end(it).0 == 0)
    }

    /// Deletes the subscription, and its topic if that was made for it and has no other.
    pub async fn delete(&self, caller: &Caller, queue: &Queue) -> Result<()> {
        caller.admit(queue.need(rules::DELETE_SUBSCRIPTION)).await?;
        let (catalog, key) = (self.router.current_catalog().await?, queue.subscription.key);
        if queue.record.owns_topic && catalog.subscriptions_of(key.0).all(|it| it.key == key) {
            return self.deletions.delete_exactly(caller, &queue.topic).await;
        }
        self.deletions
            .remove_subscription(catalog.subscription(key).unwrap_or(&queue.subscription), false)
            .await
            .map(drop)
    }

    /// Changes a queue's record and settings in one step. `edit` is called again if somebody else has changed it first.
    pub async fn revise<E: From<Error>>(
        &self,
        caller: &Caller,
        queue: &Queue,
        edit: impl Fn(&Queue, &mut SqsRecord) -> Result<SubscriptionChange, E>,
    ) -> Result<(), E> {
        caller.admit(queue.need(rules::ALTER_SUBSCRIPTION)).await?;
        self.rewrite(queue.subscription.key, |queue, record| {
            let change = edit(queue, record)?;
            self.subscriptions.check_change(caller, &queue.topic.name, &queue.subscription, &change)?;
            Ok(change)
        })
        .await
    }

    async fn rewrite<E: From<Error>>(
        &self,
        key: SubscriptionKey,
        edit: impl Fn(&Queue, &mut SqsRecord) -> Result<SubscriptionChange, E>,
    ) -> Result<(), E> {
        self.router.require_format_2("changing a queue")?;
        let mut queue = self.by_key(key)?;
        loop {
            let mut record = SqsRecord { token: self.new_token(), ..SqsRecord::clone(&queue.record) };
            let (change, replaces) = (Box::new(edit(&queue, &mut record)?), queue.record.token);
            let revise = SubscriptionCommand::Revise { key, change, replaces, sqs: Arc::new(record) };
            let Err(error) = self.router.metadata().propose(revise.into()).await.map_err(Error::from) else {
                return Ok(());
            };
            self.catch_up().await;
            queue = self.by_key(key)?;
            if error.code != ErrorCode::Conflict || queue.record.token == replaces {
                return Err(error.into());
            }
        }
    }

    /// Drops the backlog, and notes when.
    pub async fn purge(&self, caller: &Caller, queue: &Queue) -> Result<()> {
        caller.admit(queue.need(rules::PURGE_SUBSCRIPTION)).await?;
        self.subscriptions.clear(&queue.subscription, Clearing::PurgeBacklog, false, "").await?;
        self.rewrite(queue.subscription.key, |_, record| {
            record.purged_at = self.router.now();
            Ok(SubscriptionChange::default())
        })
        .await
    }

    /// Its counts, as far as they are known without reading ahead.
    pub async fn counts(&self, caller: &Caller, queue: &Queue) -> Result<v1::Counts> {
        caller.admit(queue.need(rules::SEE_SUBSCRIPTION)).await?;
        self.subscriptions.counts(&queue.subscription).await
    }

    /// As a subscription's receive, whatever names the request has.
    pub async fn receive(
        &self,
        caller: &Caller,
        queue: &Queue,
        request: &v1::ReceiveRequest,
    ) -> Result<Vec<v1::Delivery>> {
        caller.admit(queue.need(rules::RECEIVE)).await?;
        caller.until_revoked(Box::pin(self.subscriptions.long_poll(caller, &queue.subscription, request))).await?
    }

    /// Returns the receipts that were stale. That of an ack which has counted before is not.
    pub async fn settle(&self, caller: &Caller, queue: &Queue, settlement: v1::Settlement) -> Result<Vec<String>> {
        caller.admit(queue.need(rules::SETTLE)).await?;
        let mut checked = Checked::new(settlement)?;
        checked.is_repeat = true;
        Box::pin(self.subscriptions.settle_checked(&queue.subscription, checked)).await
    }

    fn by_key(&self, key: SubscriptionKey) -> Result<Queue> {
        let catalog = self.router.catalog();
        Ok(Queue::of(&catalog, current(&catalog, key)?).expect("a subscription has a topic"))
    }

    fn new_token(&self) -> u64 {
        self.router.env().random.next_u64().max(1)
    }
}
