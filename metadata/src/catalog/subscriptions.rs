//! Subscriptions: their settings and workers, and how far each has come. The state of their messages is on bookies.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidelog_proto::subscription::{Filter, SubscriptionSettings};
use tidelog_proto::wire::state::v1::Tally;
use tidelog_proto::{LogKind, Offset, PartitionId, SubscriptionId, TopicId};

use super::{Attachment, Catalog, Deleted, Deletion, Partition, SqsRecord};
use crate::Offsets;

/// Names a subscription in the whole cluster.
pub type SubscriptionKey = (TopicId, SubscriptionId);

/// A queue over a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subscription {
    /// Its topic and id.
    pub key: SubscriptionKey,
    /// Its name within the topic.
    pub name: String,
    /// Its settings.
    pub settings: SubscriptionSettings,
    /// Rises with every change of this record, and with every seek.
    pub revision: u64,
    /// That of the command which created it or last moved it, so that a repeat recognises its own success.
    pub token: u64,
    /// It goes with its last worker.
    pub is_temporary: bool,
    /// Its streams, oldest first, if it is temporary or its mode needs them.
    pub workers: Vec<Attachment>,
    /// The last few that it has had, where its letters are looked for after a loss.
    pub former_dead_letter_topics: Vec<String>,
    /// Oldest first.
    pub former_filters: Vec<FormerFilter>,
    /// `None` unless a client of SQS has created or changed it.
    pub sqs: Option<Arc<SqsRecord>>,
    /// Present while it is deleted and can be restored. One that has gone with its topic has none of its own.
    pub deletion: Option<Deletion>,
    /// How often it has been restored, so that a late repeat of a deletion does not undo that.
    pub restores: u32,
}

/// A filter that has been replaced, and still decides about the messages from before that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FormerFilter {
    /// What it was.
    pub filter: Filter,
    /// From where on the next one decides. It says nothing about a partition that is left out.
    pub ends: Offsets,
}

impl Subscription {
    /// One that has never been changed, and has no workers.
    pub fn new(key: SubscriptionKey, name: String, settings: SubscriptionSettings) -> Self {
        let (revision, token, is_temporary, workers, former_dead_letter_topics, sqs) = Default::default();
        let (former_filters, deletion, restores) = Default::default();
        Self {
            key,
            name,
            settings,
            revision,
            token,
            is_temporary,
            workers,
            former_dead_letter_topics,
            former_filters,
            sqs,
            deletion,
            restores,
        }
    }

    /// The filter that decides about the message at an offset.
    pub fn filter_at(&self, partition: PartitionId, offset: Offset) -> &Filter {
        let former = self.former_filters.iter().find(|it| it.ends.get(&partition).is_some_and(|end| offset < *end));
        former.map_or(&self.settings.filter, |it| &it.filter)
    }

    /// The offset from which on its present filter decides.
    pub fn filtered_otherwise_before(&self, partition: PartitionId) -> Offset {
        self.former_filters.iter().filter_map(|it| it.ends.get(&partition)).max().copied().unwrap_or_default()
    }
}

/// How far a subscription has come in a partition. Retention goes by it, and so does a queue that has no other state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Floor {
    /// Rises with every seek. What a queue has stored under a lower one no longer counts.
    pub generation: u64,
    /// All before it is settled. It lags behind the queue.
    pub offset: Offset,
}

/// All that a queue with nothing to do has to tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sleeper {
    /// What has become of its messages.
    pub tally: Tally,
    /// Whether some of those are still in a dead-letter topic.
    pub has_letters: bool,
}

/// The queues of one partition. One that has never counted anything is left out.
pub type Sleepers = Arc<BTreeMap<SubscriptionId, Sleeper>>;

impl Partition {
    /// Whether its queues had nothing to do when they last stored anything.
    pub fn were_queues_idle(&self) -> bool {
        self.upkeep.sleepers.is_some() || self.next_segment(LogKind::Queues).number == 0
    }
}

impl Catalog {
    /// Whether a partition's owner can leave its queues unloaded: they have settled all, and have nothing else to do.
    pub fn queues_may_sleep(&self, partition: &Partition) -> bool {
        let were_idle = partition.were_queues_idle();
        self.subscriptions_of(partition.topic).next().is_none() || (were_idle && self.is_settled(partition))
    }

    /// Whether a partition's messages are all sealed, and below the floor of every subscription.
    pub fn is_settled(&self, partition: &Partition) -> bool {
        let (mut subscriptions, end) = (self.subscriptions_of(partition.topic), self.sealed_end(partition));
        !self.is_open(partition.id, LogKind::Messages)
            && subscriptions.all(|subscription| self.floor(partition.id, subscription.key.1).offset >= end)
    }

    /// A subscription, by id, unless it is deleted.
    pub fn subscription(&self, key: SubscriptionKey) -> Option<&Arc<Subscription>> {
        self.kept_subscription(key).filter(|it| self.is_shown(it))
    }

    /// A subscription, by name.
    pub fn subscription_named(&self, topic: TopicId, name: &str) -> Option<&Arc<Subscription>> {
        self.subscriptions_of(topic).find(|subscription| subscription.name == name)
    }

    /// A topic's subscriptions, oldest first.
    pub fn subscriptions_of(&self, topic: TopicId) -> impl Iterator<Item = &Arc<Subscription>> {
        self.kept_subscriptions_of(topic).filter(|it| self.is_shown(it))
    }

    /// The subscriptions of all topics.
    pub fn subscriptions(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        self.subscriptions.values().filter(|it| self.is_shown(it))
    }

    /// The subscriptions that list any worker.
    pub(crate) fn subscriptions_with_workers(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        self.with_workers.iter().filter_map(|key| self.subscription(*key))
    }

    /// How many queues all subscriptions have together, deleted or not.
    pub fn queues(&self) -> usize {
        self.queues
    }

    /// A subscription's floor. One that is still at zero has no record.
    pub fn floor(&self, partition: PartitionId, subscription: SubscriptionId) -> Floor {
        self.floors.get(&(partition, subscription)).copied().unwrap_or_default()
    }

    /// The subscriptions that keep retention by age, or else compaction, from removing a partition's messages before `offset`.
    /// A deleted one does so until it is erased.
    pub fn holding_back(&self, partition: PartitionId, offset: Offset) -> impl Iterator<Item = &Arc<Subscription>> {
        let all =
            self.partition(partition).into_iter().flat_map(|partition| self.kept_subscriptions_of(partition.topic));
        // Compaction sets nothing aside.
        let is_compacted = self.settings_of(partition).is_some_and(|settings| settings.compact);
        let reached =
            move |id| if is_compacted { self.floor(partition, id).offset } else { self.passed(partition, id) };
        all.filter(move |it| it.settings.holds_retention && reached(it.key.1) < offset)
    }

    pub(super) fn put_subscription(&mut self, subscription: Arc<Subscription>) {
        let key = subscription.key;
        let indexes = [
            (&mut self.with_workers, !subscription.workers.is_empty()),
            (&mut self.with_moves, subscription.running_move().is_some()),
        ];
        for (index, belongs) in indexes {
            if belongs {
                index.insert(key)
            } else {
                index.remove(&key)
            };
        }
        let deletion = subscription.deletion;
        let old = self.subscriptions.insert(key, subscription);
        self.deletions.replace(Deleted::Subscription(key), old.as_ref().and_then(|old| old.deletion), deletion);
        if old.is_none() {
            self.queues += self.width(key.0);
        }
    }

    pub(super) fn remove_subscription(&mut self, key: SubscriptionKey) {
        self.with_workers.remove(&key);
        self.with_moves.remove(&key);
        if let Some(old) = self.subscriptions.remove(&key) {
            self.deletions.replace(Deleted::Subscription(key), old.deletion, None);
            self.queues -= self.width(key.0);
        }
    }

    /// Comes before a change that leaves a topic with so many partitions.
    pub(super) fn recount_queues(&mut self, topic: TopicId, partitions: usize) {
        let subscriptions = self.kept_subscriptions_of(topic).count();
        self.queues = self.queues + subscriptions * partitions - subscriptions * self.width(topic);
    }

    fn width(&self, topic: TopicId) -> usize {
        self.kept_topic(topic).map_or(0, |topic| topic.partitions.len())
    }
}
