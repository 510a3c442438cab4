//! Topics and subscriptions that have been deleted, and can still be restored.
//!
//! Such a record stays where it is, with its partitions, segments, floors and offsets, and only gives up its name. The
//! ordinary lookups pass it over, so to clients it is gone. What keeps data safe asks for the `kept_` ones: deleted
//! messages are still sealed, tiered and healed, and a transaction still gets its outcome there.

use std::sync::Arc;
use std::time::Duration;

use imbl::OrdSet;
use tidelog_proto::{SubscriptionId, Timestamp, TopicId};

use super::{Catalog, Subscription, SubscriptionKey, Topic};

/// When something was deleted, and how long it is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deletion {
    /// By a broker's wall clock, for people to read.
    pub at: Timestamp,
    /// How long it can be restored.
    pub keep: Duration,
    /// When it is erased, by the [cluster's clock](super::Counters::time).
    pub ends_at: Timestamp,
}

/// Something that is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Deleted {
    Topic(TopicId),
    Subscription(SubscriptionKey),
}

/// Follows from the records.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Deletions {
    topics: OrdSet<TopicId>,
    by_end: OrdSet<(Timestamp, Deleted)>,
}

impl Deletions {
    pub(super) fn replace(&mut self, what: Deleted, before: Option<Deletion>, after: Option<Deletion>) {
        before.into_iter().for_each(|deletion| _ = self.by_end.remove(&(deletion.ends_at, what)));
        self.by_end.extend(after.map(|deletion| (deletion.ends_at, what)));
        match (what, after) {
            (Deleted::Topic(id), Some(_)) => drop(self.topics.insert(id)),
            (Deleted::Topic(id), None) => drop(self.topics.remove(&id)),
            (Deleted::Subscription(_), _) => {}
        }
    }
}

impl Catalog {
    /// Whether a topic is deleted and can be restored. This costs next to nothing while none is.
    pub fn is_deleted(&self, id: TopicId) -> bool {
        self.deletions.topics.contains(&id)
    }

    /// A topic, deleted or not.
    pub fn kept_topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    /// All topics, deleted or not, but that of the coordinators.
    pub fn kept_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics().chain(self.deleted_topics())
    }

    /// The topics that can be restored, in order of id.
    pub fn deleted_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.deletions.topics.iter().filter_map(|id| self.kept_topic(*id))
    }

    /// A subscription, whether or not it or its topic is deleted.
    pub fn kept_subscription(&self, key: SubscriptionKey) -> Option<&Arc<Subscription>> {
        self.subscriptions.get(&key)
    }

    /// All such subscriptions of a topic, oldest first.
    pub fn kept_subscriptions_of(&self, topic: TopicId) -> impl Iterator<Item = &Arc<Subscription>> {
        let all = (topic, SubscriptionId(0))..=(topic, SubscriptionId(u64::MAX));
        self.subscriptions.range(all).map(|(_, subscription)| subscription)
    }

    /// The subscriptions that have been deleted by themselves, and not with their topics.
    pub fn deleted_subscriptions(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        self.deleted().filter_map(|(_, what)| match what {
            Deleted::Subscription(key) => self.kept_subscription(key),
            Deleted::Topic(_) => None,
        })
    }

    /// Whether clients see a subscription.
    pub fn is_shown(&self, subscription: &Subscription) -> bool {
        subscription.deletion.is_none() && !self.is_deleted(subscription.key.0)
    }

    /// All that is deleted, in the order in which it is to be erased.
    pub(crate) fn deleted(&self) -> impl Iterator<Item = (Timestamp, Deleted)> {
        self.deletions.by_end.iter().copied()
    }
}
