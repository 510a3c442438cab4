//! Deletes topics and subscriptions, and lists, restores and erases those that are deleted.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tidelog_metadata::{Catalog, Command, Deletion, Subscription, SubscriptionCommand, Topic};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, LogKind, Release, Result, Timestamp, check_name, limits};
use tokio::time::timeout;

use super::subscriptions::{check_reach, outline};
use crate::access::{Caller, rules};
use crate::queue::check_no_endless_ring;
use crate::routing::Router;

/// How long a deletion waits until a topic's last owners are fenced. That comes about regardless.
const FENCE_PATIENCE: Duration = Duration::from_secs(1);

/// The service for what is deleted. Cheap to clone.
#[derive(Clone)]
pub struct Deletions {
    pub(super) router: Router,
    /// How long what is deleted through this broker can be restored.
    pub(super) keep: Duration,
}

impl Deletions {
    /// Deletes a topic with its messages and subscriptions. Unless it is erased, tells how long it can be restored.
    pub async fn delete_topic(&self, caller: &Caller, name: &str, erase: bool) -> Result<Option<v1::Deleted>> {
        caller.admit(rules::DELETE_TOPIC.on(name)).await?;
        self.remove_topic(&*self.router.current_topic(name).await?, erase).await
    }

    /// The same, and never another that has got its name.
    pub async fn delete_exactly(&self, caller: &Caller, topic: &Topic) -> Result<()> {
        caller.admit(rules::DELETE_TOPIC.on(&topic.name)).await?;
        // A broker that is behind would not know of a restoration, and its deletion would pass for a late repeat.
        let current = self.router.current_catalog().await?;
        self.remove_topic(current.topic(topic.id).map_or(topic, |it| it), false).await.map(drop)
    }

    async fn remove_topic(&self, topic: &Topic, erase: bool) -> Result<Option<v1::Deleted>> {
        let (context, (at, keep)) = (self.router.context(), self.terms(erase));
        let before = context.metadata.catalog();
        context.metadata.propose(Command::DeleteTopic { topic: topic.id, restores: topic.restores, at, keep }).await?;
        // An owner that has not heard of it must confirm nothing more. Fencing before the proposal would leave a topic
        // that nobody can write, should the proposal fail.
        let newest = topic.partitions.iter().filter_map(|id| before.log(*id, LogKind::Messages).next_back());
        let open = Vec::from_iter(newest.filter(|segment| segment.seal.is_none()));
        let fenced = async {
            if context.metadata.catalog().kept_topic(topic.id).is_none() {
                return drop(join_all(Vec::from_iter(open.iter().map(|it| context.bookies.fence_deleted(it)))).await);
            }
            let are_sealed =
                |now: &Arc<Catalog>| open.iter().all(|it| now.segment(it.id).is_none_or(|it| it.seal.is_some()));
            drop(context.metadata.watch().wait_for(are_sealed).await);
        };
        drop(timeout(FENCE_PATIENCE, fenced).await);
        let catalog = context.metadata.catalog();
        Ok(catalog.kept_topic(topic.id).and_then(|topic| deleted_topic(&catalog, topic)))
    }

    /// Deletes a subscription. Its dead-letter topic stays.
    pub async fn delete_subscription(
        &self,
        caller: &Caller,
        request: v1::DeleteSubscriptionRequest,
    ) -> Result<Option<v1::Deleted>> {
        let v1::DeleteSubscriptionRequest { topic, name, erase } = request;
        caller.admit(rules::DELETE_SUBSCRIPTION.on_subscription(&topic, &name)).await?;
        let id = self.router.current_topic(&topic).await?.id;
        check_name("subscription", &name)?;
        let found = self.router.catalog().subscription_named(id, &name).cloned();
        self.remove_subscription(&*found.ok_or_else(|| Error::subscription_not_found(&topic, &name))?, erase).await
    }

    pub(super) async fn remove_subscription(&self, found: &Subscription, erase: bool) -> Result<Option<v1::Deleted>> {
        let (Subscription { key, restores, .. }, (at, keep)) = (found, self.terms(erase));
        let command = match self.router.catalog().format() >= Release::FORMAT_2 {
            true => SubscriptionCommand::Delete { key: *key, restores: *restores, at, keep },
            false => SubscriptionCommand::Erase { key: *key },
        };
        self.router.metadata().propose(command.into()).await?;
        let catalog = self.router.catalog();
        Ok(catalog.kept_subscription(*key).and_then(|it| deleted_subscription(&catalog, it)))
    }

    fn terms(&self, erase: bool) -> (Timestamp, Duration) {
        (self.router.now(), if erase { Duration::ZERO } else { self.keep })
    }

    /// What the caller may see of all that can be restored, or of that under one topic's name.
    pub async fn list(&self, caller: &Caller, only_topic: &str) -> v1::ListDeletedResponse {
        let catalog = self.router.latest_catalog().await;
        let topics = catalog.deleted_topics().filter_map(|topic| deleted_topic(&catalog, topic));
        let subscriptions = catalog.deleted_subscriptions().filter_map(|it| deleted_subscription(&catalog, it));
        let is_seen = |v1::Deleted { topic, subscription, .. }: &v1::Deleted| {
            let rule = if subscription.is_empty() { rules::SEE_TOPIC } else { rules::SEE_SUBSCRIPTION };
            (only_topic.is_empty() || topic == only_topic) && caller.may(rule.on_subscription(topic, subscription))
        };
        let mut deleted = Vec::from_iter(topics.chain(subscriptions).filter(is_seen));
        deleted.sort_by_key(|it| std::cmp::Reverse((it.deleted_at.map(Timestamp::from), it.id)));
        let has_more = deleted.len() > limits::LISTED_DELETIONS;
        deleted.truncate(limits::LISTED_DELETIONS);
        v1::ListDeletedResponse { deleted, has_more }
    }

    /// Brings a deleted topic back.
    pub async fn restore_topic(&self, caller: &Caller, request: v1::RestoreTopicRequest) -> Result<Arc<Topic>> {
        let v1::RestoreTopicRequest { name, id, new_name } = request;
        caller.admit(rules::RESTORE_TOPIC.on(&name)).await?;
        let new_name = if new_name.is_empty() { name.clone() } else { new_name };
        caller.require(rules::CREATE_TOPIC.on(&new_name))?;
        check_name("topic", &new_name)?;
        let (catalog, found) = self.topics_named(&name, id).await?;
        let topic = only_one(&found, &format!("topics called {name:?}"), |it| it.id.0)?;
        for subscription in catalog.kept_subscriptions_of(topic.id).filter(|it| it.deletion.is_none()) {
            check_no_endless_ring(&catalog, &new_name, &subscription.settings)?;
        }
        let command = Command::RestoreTopic { topic: topic.id, restores: topic.restores, name: new_name };
        self.router.metadata().propose(command).await?;
        self.router.catalog().topic(topic.id).cloned().ok_or_else(|| crate::routing::deleted(&name))
    }

    /// Erases deleted topics, and tells which.
    pub async fn erase_topic(&self, caller: &Caller, request: v1::EraseTopicRequest) -> Result<Vec<v1::Deleted>> {
        caller.admit(rules::ERASE_TOPIC.on(&request.name)).await?;
        let (catalog, found) = self.topics_named(&request.name, request.id).await?;
        for topic in &found {
            self.remove_topic(topic, true).await?;
            check_erased(self.router.catalog().kept_topic(topic.id).is_none())?;
        }
        Ok(found.iter().filter_map(|topic| deleted_topic(&catalog, topic)).collect())
    }

    /// Brings a deleted subscription back.
    pub async fn restore_subscription(
        &self,
        caller: &Caller,
        request: v1::RestoreSubscriptionRequest,
    ) -> Result<v1::Subscription> {
        let v1::RestoreSubscriptionRequest { topic, name, id, new_name } = request;
        caller.admit(rules::RESTORE_SUBSCRIPTION.on_subscription(&topic, &name)).await?;
        let new_name = if new_name.is_empty() { name.clone() } else { new_name };
        caller.require(rules::CREATE_SUBSCRIPTION.on_subscription(&topic, &new_name))?;
        check_name("subscription", &new_name)?;
        let (catalog, found) = self.subscriptions_named((&topic, &name), id).await?;
        let found = only_one(&found, &format!("subscriptions called {name:?}"), |it| it.key.1.0)?;
        check_reach(caller, &topic, &found.settings, false)?;
        check_no_endless_ring(&catalog, &topic, &found.settings)?;
        let command = SubscriptionCommand::Restore { key: found.key, restores: found.restores, name: new_name };
        self.router.metadata().propose(command.into()).await?;
        Ok(outline(&topic, crate::queue::current(&self.router.catalog(), found.key)?))
    }

    /// Erases deleted subscriptions, and tells which.
    pub async fn erase_subscription(
        &self,
        caller: &Caller,
        request: v1::EraseSubscriptionRequest,
    ) -> Result<Vec<v1::Deleted>> {
        let v1::EraseSubscriptionRequest { topic, name, id } = request;
        caller.admit(rules::ERASE_SUBSCRIPTION.on_subscription(&topic, &name)).await?;
        let (catalog, found) = self.subscriptions_named((&topic, &name), id).await?;
        for subscription in &found {
            self.remove_subscription(subscription, true).await?;
            check_erased(self.router.catalog().kept_subscription(subscription.key).is_none())?;
        }
        Ok(found.iter().filter_map(|it| deleted_subscription(&catalog, it)).collect())
    }

    /// The deleted ones with this name and, unless that is zero, this id. There is at least one.
    async fn topics_named(&self, name: &str, id: u64) -> Result<(Arc<Catalog>, Vec<Arc<Topic>>)> {
        check_name("topic", name)?;
        let catalog = self.router.current_catalog().await?;
        let found = catalog.deleted_topics().filter(|it| it.name == name && [0, it.id.0].contains(&id));
        let found = Vec::from_iter(found.cloned());
        if found.is_empty() {
            Err(none(ErrorCode::TopicNotFound, &format!("topic {name:?}"), id))
        } else {
            Ok((catalog, found))
        }
    }

    async fn subscriptions_named(
        &self,
        (topic, name): (&str, &str),
        id: u64,
    ) -> Result<(Arc<Catalog>, Vec<Arc<Subscription>>)> {
        let (found, catalog) = (self.router.current_topic(topic).await, self.router.catalog());
        if found.is_err() && catalog.deleted_topics().any(|it| it.name == topic) {
            return Err(Error::new(
                ErrorCode::TopicNotFound,
                format!("topic {topic:?} is deleted; its subscriptions come back when it is restored"),
            ));
        }
        let topic = found?;
        check_name("subscription", name)?;
        let deleted = catalog.kept_subscriptions_of(topic.id).filter(|it| it.deletion.is_some());
        let found = Vec::from_iter(deleted.filter(|it| it.name == name && [0, it.key.1.0].contains(&id)).cloned());
        if found.is_empty() {
            Err(none(ErrorCode::SubscriptionNotFound, &format!("subscription {name:?}"), id))
        } else {
            Ok((catalog, found))
        }
    }
}

fn none(code: ErrorCode, what: &str, id: u64) -> Error {
    let with_id = if id > 0 { format!(" with the id {id}") } else { String::new() };
    Error::new(code, format!("there is no deleted {what}{with_id}: it has not been deleted, or has been erased"))
}

/// The latest may well be an empty one that a client has created by publishing, so none is guessed.
fn only_one<'a, T>(found: &'a [Arc<T>], what: &str, id: fn(&T) -> u64) -> Result<&'a T> {
    const SHOWN: usize = 10;
    if let [only] = found {
        return Ok(only);
    }
    let ids = Vec::from_iter(found.iter().take(SHOWN).map(|it| id(it).to_string())).join(", ");
    Err(Error::new(
        ErrorCode::Conflict,
        format!("{} {what} are deleted; name one by its id, oldest first: {ids}", found.len()),
    ))
}

fn check_erased(is_gone: bool) -> Result<()> {
    if is_gone { Ok(()) } else { Err(Error::new(ErrorCode::Conflict, "it has just been restored, and was not erased")) }
}

fn deleted_topic(catalog: &Catalog, topic: &Topic) -> Option<v1::Deleted> {
    let seals = topic.partitions.iter().flat_map(|id| catalog.log(*id, LogKind::Messages)).filter_map(|it| it.seal);
    Some(v1::Deleted {
        id: topic.id.0,
        size_bytes: seals.map(|seal| seal.size_bytes).sum(),
        ..described(topic, topic.deletion?)
    })
}

/// `None` while its topic is deleted too.
fn deleted_subscription(catalog: &Catalog, subscription: &Subscription) -> Option<v1::Deleted> {
    let (topic, id) = subscription.key;
    Some(v1::Deleted {
        subscription: subscription.name.clone(),
        id: id.0,
        ..described(catalog.topic(topic)?, subscription.deletion?)
    })
}

fn described(topic: &Topic, Deletion { at, keep, .. }: Deletion) -> v1::Deleted {
    v1::Deleted {
        topic: topic.name.clone(),
        deleted_at: Some(at.into()),
        kept_until: Some(at.plus(keep).into()),
        ..Default::default()
    }
}
