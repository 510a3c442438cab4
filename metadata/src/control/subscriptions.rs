//! Creating, changing, moving and erasing subscriptions, and the lists of their workers.

use std::sync::Arc;

use tidelog_proto::subscription::SubscriptionChange;
use tidelog_proto::{
    Error, ErrorCode, LogKind, Offset, PartitionId, Release, SubscriptionId, Timestamp, TopicId, check_name, limits,
};

use super::assignment::is_up;
use super::storage::aside;
use super::{conflict, deletions, owned, topic_deleted};
use crate::catalog::Deleted;
use crate::wire::Verdict;
use crate::{
    Catalog, Change, Counters, Floor, FormerFilter, Offsets, Outcome, Refusal, Subscription, SubscriptionCommand,
    SubscriptionKey, Topic,
};

/// Every broker holds a floor for each queue that has had a message.
const CLUSTER_QUEUES: usize = 1_000_000;

/// Each key is weighed against every worker.
const WORKERS: usize = 1_000;

const FORMER_DEAD_LETTER_TOPICS: usize = 16;
const FORMER_FILTERS: usize = 16;

pub(super) fn carry_out(draft: &mut Catalog, command: SubscriptionCommand, now: Timestamp) -> Verdict {
    match command {
        SubscriptionCommand::Create { topic, name, settings, token, starts, worker, sqs } => {
            let key = (topic, SubscriptionId(draft.counters().last_subscription.0 + 1));
            let (is_temporary, workers) = (worker.is_some(), worker.into_iter().collect());
            let new = Subscription { token, is_temporary, workers, sqs, ..Subscription::new(key, name, *settings) };
            return create(draft, new, &starts);
        }
        SubscriptionCommand::Update { key, change, ends } => {
            let mut subscription = find(draft, key)?;
            if change.filter.as_ref().is_some_and(|filter| *filter != subscription.settings.filter) {
                retire_filter(draft, &mut subscription, ends)?;
            }
            update(draft, subscription, *change)?;
        }
        SubscriptionCommand::Revise { key, change, replaces, sqs } => {
            let subscription = find(draft, key)?;
            match subscription.sqs.as_ref().map_or(0, |present| present.token) {
                token if token == sqs.token => {}
                token if token == replaces => update(draft, Subscription { sqs: Some(sqs), ..subscription }, *change)?,
                _ => return Err(conflict("the queue has been changed meanwhile".to_owned())),
            }
        }
        SubscriptionCommand::Erase { key } => erase(draft, key),
        SubscriptionCommand::Delete { key, restores, at, keep } => {
            deletions::delete_subscription(draft, (key, restores), deletions::terms(draft, at, keep, now));
        }
        SubscriptionCommand::Restore { key, restores, name } => {
            deletions::restore_subscription(draft, (key, restores), name)?
        }
        SubscriptionCommand::Seek { key, token, starts } => {
            let mut subscription = find(draft, key)?;
            if subscription.token != token {
                subscription.former_filters.retain_mut(|former| {
                    former.ends.retain(|partition, _| !starts.contains_key(partition));
                    !former.ends.is_empty()
                });
                for (partition, offset) in starts {
                    let generation = draft.floor(partition, key.1).generation + 1;
                    draft.apply(Change::Floor((partition, key.1), Floor { generation, offset }));
                    aside::rewind(draft, partition, key.1);
                }
                aside::revoke(draft, key.0);
                put(draft, Subscription { token, ..subscription });
            }
        }
        SubscriptionCommand::RaiseFloor { partition, subscription, floor } => {
            if is_current(draft, partition, subscription, floor.generation) {
                if draft.floor(partition, subscription).offset < floor.offset {
                    draft.apply(Change::Floor((partition, subscription), floor));
                }
                aside::overtake(draft, partition, subscription, floor.offset);
            }
        }
        SubscriptionCommand::Defer { partition, subscription, generation, deferral } => {
            if is_current(draft, partition, subscription, generation) {
                aside::defer(draft, partition, subscription, deferral);
            }
        }
        SubscriptionCommand::Enlist { key, worker } => {
            let mut subscription = find(draft, key)?;
            if !subscription.workers.contains(&worker) {
                if subscription.workers.len() >= WORKERS {
                    return Err(conflict(format!("such a subscription has at most {WORKERS} workers")));
                }
                subscription.workers.push(worker);
                put(draft, subscription);
            }
        }
        SubscriptionCommand::Dismiss { key, worker } => {
            if let Ok(mut subscription) = find(draft, key) {
                subscription.workers.retain(|other| *other != worker);
                put(draft, subscription);
            }
        }
        SubscriptionCommand::Sleep { partition: id, epoch, next_segment, sleepers } => {
            let mut partition = owned(draft, id, epoch)?;
            if partition.next_segment(LogKind::Queues).number == next_segment && !draft.is_open(id, LogKind::Queues) {
                partition.upkeep.sleepers = Some(sleepers);
                draft.apply(Change::Partition(partition));
            }
        }
    }
    Ok(Outcome::Done)
}

/// Whether a queue exists, and has not been moved since this generation.
fn is_current(catalog: &Catalog, partition: PartitionId, subscription: SubscriptionId, generation: u64) -> bool {
    let exists =
        catalog.partition(partition).is_some_and(|it| catalog.subscription((it.topic, subscription)).is_some());
    exists && catalog.floor(partition, subscription).generation == generation
}

/// A stream does not outlive its broker.
pub(super) fn dismiss_orphans(draft: &mut Catalog) {
    let before = draft.clone();
    let listing = before.subscriptions_with_workers();
    for subscription in listing.filter(|it| it.workers.iter().any(|worker| !is_up(&before, worker.broker))) {
        let mut subscription = Subscription::clone(subscription);
        subscription.workers.retain(|worker| is_up(&before, worker.broker));
        put(draft, subscription);
    }
}

/// Refuses if there is no room for the queues that a topic's subscriptions get in `added` more partitions.
pub(super) fn check_growth(draft: &mut Catalog, topic: &Topic, added: u32) -> Result<(), Refusal> {
    match draft.kept_subscriptions_of(topic.id).count() * added as usize {
        0 => Ok(()),
        queues => make_room(draft, queues),
    }
}

fn make_room(draft: &mut Catalog, added: usize) -> Result<(), Refusal> {
    let has_room = |catalog: &Catalog| catalog.queues() + added <= CLUSTER_QUEUES;
    deletions::make_room(draft, |_| true, has_room);
    if has_room(draft) {
        return Ok(());
    }
    Err(conflict(format!("the subscriptions of a cluster cover at most {CLUSTER_QUEUES} partitions in all")))
}

fn create(draft: &mut Catalog, subscription: Subscription, starts: &Offsets) -> Verdict {
    check_name("subscription", &subscription.name)?;
    let (topic, id) = (topic(draft, subscription.key.0)?, subscription.key.1);
    match draft.subscription_named(topic.id, &subscription.name) {
        Some(found) if found.token == subscription.token => return Ok(Outcome::Done),
        Some(_) if subscription.is_temporary => return Ok(Outcome::Existed),
        Some(found) if found.settings == subscription.settings && !found.is_temporary => return Ok(Outcome::Existed),
        Some(found) => return Err(conflict(format!("subscription {:?} exists with other settings", found.name))),
        None => {}
    }
    let has_room = |catalog: &Catalog| catalog.kept_subscriptions_of(topic.id).count() < limits::SUBSCRIPTIONS;
    deletions::make_room(draft, |what| matches!(what, Deleted::Subscription(key) if key.0 == topic.id), has_room);
    if !has_room(draft) {
        return Err(conflict(format!("a topic has at most {} subscriptions", limits::SUBSCRIPTIONS)));
    }
    make_room(draft, topic.partitions.len())?;
    draft.apply(Change::Counters(Counters { last_subscription: id, ..draft.counters() }));
    for &partition in &topic.partitions {
        let offset =
            starts.get(&partition).copied().or(draft.partition(partition).map(|it| it.start)).unwrap_or_default();
        if offset.0 > 0 {
            draft.apply(Change::Floor((partition, id), Floor { generation: 0, offset }));
        }
    }
    draft.apply(Change::Subscription(Arc::new(subscription)));
    aside::revoke(draft, topic.id);
    Ok(Outcome::Done)
}

fn update(draft: &mut Catalog, mut subscription: Subscription, change: SubscriptionChange) -> Result<(), Refusal> {
    let topic = topic(draft, subscription.key.0)?;
    let settings = subscription.settings.changed(&topic.name, change)?;
    let before = std::mem::replace(&mut subscription.settings, settings).dead_letter_topic;
    if before != subscription.settings.dead_letter_topic && draft.format() >= Release::FORMAT_2 {
        let former = &mut subscription.former_dead_letter_topics;
        former.retain(|name| *name != before && draft.topic_named(name).is_some());
        former.insert(0, before);
        former.truncate(FORMER_DEAD_LETTER_TOPICS);
    }
    put(draft, subscription);
    aside::revoke(draft, topic.id);
    Ok(())
}

/// Leaves the messages before `ends` to the present filter, which is about to be replaced.
fn retire_filter(catalog: &Catalog, subscription: &mut Subscription, mut ends: Offsets) -> Result<(), Refusal> {
    if ends.is_empty() {
        return Err(conflict("`filter` has been changed meanwhile; try again".to_owned()));
    }
    ends.retain(|partition, end| subscription.filtered_otherwise_before(*partition) < *end);
    if ends.is_empty() {
        return Ok(());
    }
    let (id, former) = (subscription.key.1, &mut subscription.former_filters);
    if former.len() >= FORMER_FILTERS {
        if former[0].ends.iter().any(|(partition, end)| catalog.floor(*partition, id).offset < *end) {
            return Err(conflict(format!(
                "messages from before the last {FORMER_FILTERS} changes of `filter` are not settled yet; wait for that, or purge them"
            )));
        }
        former.remove(0);
    }
    former.push(FormerFilter { filter: subscription.settings.filter.clone(), ends });
    Ok(())
}

pub(super) fn erase(draft: &mut Catalog, key: SubscriptionKey) {
    let partitions = draft.kept_topic(key.0).map(|topic| topic.partitions.clone()).unwrap_or_default();
    for partition in partitions {
        draft.apply(Change::FloorRemoved((partition, key.1)));
        aside::overtake(draft, partition, key.1, Offset(u64::MAX));
    }
    draft.apply(Change::SubscriptionRemoved(key));
}

/// Stores a subscription under its next revision, if it differs.
fn put(draft: &mut Catalog, subscription: Subscription) {
    if subscription.is_temporary && subscription.workers.is_empty() {
        erase(draft, subscription.key);
    } else if draft.subscription(subscription.key).is_none_or(|known| **known != subscription) {
        draft.apply(Change::Subscription(Arc::new(Subscription {
            revision: subscription.revision + 1,
            ..subscription
        })));
    }
}

fn find(catalog: &Catalog, key: SubscriptionKey) -> Result<Subscription, Refusal> {
    let deleted = || Error::new(ErrorCode::SubscriptionNotFound, "the subscription has been deleted");
    Ok(Subscription::clone(catalog.subscription(key).ok_or_else(deleted)?))
}

fn topic(catalog: &Catalog, id: TopicId) -> Result<Arc<Topic>, Error> {
    catalog.topic(id).cloned().ok_or_else(topic_deleted)
}
