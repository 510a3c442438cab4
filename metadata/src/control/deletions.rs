//! Deleting, restoring and erasing topics and subscriptions: see `catalog/deletions.rs`.
//!
//! What is deleted never stands in the way of what is not. It is erased early if a limit of the catalog calls for that, or if
//! it lies on bookies of which so many are full that publishing has stopped.

use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::{Error, ErrorCode, LogKind, PartitionId, Release, Timestamp, TopicId, check_name, limits};

use super::groups::{self, GroupManager};
use super::{assignment, conflict, subscriptions};
use crate::catalog::Deleted;
use crate::{Catalog, Change, Deletion, Node, NodeRole, Refusal, Segment, Store, Subscription, SubscriptionKey, Topic};

/// Bounds what one round erases. A topic takes a pass over all groups' offsets.
const ERASURES_AT_ONCE: usize = 10;

/// The record of a deletion, or `None` if nothing is to be kept.
pub(super) fn terms(catalog: &Catalog, at: Timestamp, keep: Duration, now: Timestamp) -> Option<Deletion> {
    (!keep.is_zero() && catalog.format() >= Release::FORMAT_2).then(|| Deletion { at, keep, ends_at: now.plus(keep) })
}

pub(super) fn delete_topic(
    draft: &mut Catalog,
    groups: &mut GroupManager,
    (id, restores): (TopicId, u32),
    deletion: Option<Deletion>,
) {
    let Some(topic) = draft.kept_topic(id).filter(|topic| topic.restores <= restores).cloned() else { return };
    groups.handle_deletion(draft, id);
    match deletion {
        None => erase_topic(draft, id),
        Some(_) if topic.deletion.is_some() => {}
        Some(_) => put_topic(draft, Topic { deletion, ..Topic::clone(&topic) }),
    }
}

pub(super) fn restore_topic(draft: &mut Catalog, (id, restores): (TopicId, u32), name: String) -> Result<(), Refusal> {
    check_name("topic", &name)?;
    let erased = || Error::new(ErrorCode::TopicNotFound, "the topic has been erased");
    let topic = draft.kept_topic(id).ok_or_else(erased)?;
    if topic.restores > restores || topic.deletion.is_none() {
        return Ok(());
    }
    if draft.topic_named(&name).is_some() {
        let why = format!("there is a topic {name:?} again; restore the deleted one under another name");
        return Err(Error::new(ErrorCode::TopicExists, why).into());
    }
    put_topic(draft, Topic { name, deletion: None, restores: restores + 1, ..Topic::clone(topic) });
    Ok(())
}

/// Stores a topic that has been deleted or restored, and ends all that its owners and workers have under way.
pub(super) fn put_topic(draft: &mut Catalog, topic: Topic) {
    for subscription in draft.clone().kept_subscriptions_of(topic.id) {
        put_subscription(draft, Subscription::clone(subscription));
    }
    topic.partitions.iter().for_each(|id| assignment::begin_epoch(draft, *id));
    draft.apply(Change::Topic(Arc::new(topic)));
}

pub(super) fn delete_subscription(
    draft: &mut Catalog,
    (key, restores): (SubscriptionKey, u32),
    deletion: Option<Deletion>,
) {
    let Some(found) = draft.kept_subscription(key).filter(|it| it.restores <= restores) else { return };
    match deletion {
        None => subscriptions::erase(draft, key),
        Some(_) if found.deletion.is_some() => {}
        Some(_) => put_subscription(draft, Subscription { deletion, ..Subscription::clone(found) }),
    }
}

pub(super) fn restore_subscription(
    draft: &mut Catalog,
    (key, restores): (SubscriptionKey, u32),
    name: String,
) -> Result<(), Refusal> {
    check_name("subscription", &name)?;
    let topic = draft.topic(key.0).ok_or_else(super::topic_deleted)?.clone();
    let erased = || Error::new(ErrorCode::SubscriptionNotFound, "the subscription has been erased");
    let found = draft.kept_subscription(key).ok_or_else(erased)?;
    if found.restores > restores || found.deletion.is_none() {
        return Ok(());
    }
    if draft.subscription_named(key.0, &name).is_some() {
        return Err(conflict(format!(
            "there is a subscription {name:?} again; restore the deleted one under another name"
        )));
    }
    put_subscription(
        draft,
        Subscription { name, deletion: None, restores: restores + 1, ..Subscription::clone(found) },
    );
    // Its queues start afresh from what they have stored, whatever the deletion has cut short.
    topic.partitions.iter().for_each(|id| assignment::renew(draft, *id));
    Ok(())
}

/// Without its workers, so a temporary one goes for good.
fn put_subscription(draft: &mut Catalog, subscription: Subscription) {
    let revision = subscription.revision + 1;
    match subscription.is_temporary {
        true => subscriptions::erase(draft, subscription.key),
        false => {
            draft.apply(Change::Subscription(Arc::new(Subscription { revision, workers: Vec::new(), ..subscription })))
        }
    }
}

/// Erases what has had its time, and what takes room on a majority of bookies that are full.
pub(super) fn erase_due(draft: &mut Catalog, now: Timestamp) {
    let before = draft.clone();
    // Where tiering frees nothing, a bookie can stay just short of full for good.
    let is_tight = |bookie: &Node| is_one_disk(&before) && bookie.free_bytes < limits::MESSAGE_BYTES as u64;
    let is_any_full = before.nodes(NodeRole::Bookie).any(|bookie| bookie.up && (!bookie.writable || is_tight(bookie)));
    let due = before.deleted().take_while(|(ends_at, _)| is_any_full || *ends_at <= now);
    let due = due.filter(|(ends_at, what)| *ends_at <= now || fills_a_bookie(&before, *what)).map(|(_, what)| what);
    // The topics of a read-only cluster go when its store's owner erases them.
    let own = due.filter(|what| !before.store().is_read_only() || matches!(what, Deleted::Subscription(_)));
    own.take(ERASURES_AT_ONCE).for_each(|what| erase(draft, what));
}

/// Erases what is deleted and `counts`, oldest first, until there is room.
pub(super) fn make_room(draft: &mut Catalog, counts: impl Fn(Deleted) -> bool, has_room: impl Fn(&Catalog) -> bool) {
    let mut trial = draft.clone();
    for (_, what) in draft.deleted().filter(|(_, what)| counts(*what)) {
        if has_room(&trial) {
            break;
        }
        erase(&mut trial, what);
    }
    if has_room(&trial) {
        *draft = trial;
    }
}

fn partitions_of(catalog: &Catalog, what: Deleted) -> &[PartitionId] {
    let (Deleted::Topic(id) | Deleted::Subscription((id, _))) = what;
    catalog.kept_topic(id).map_or(&[], |topic| &topic.partitions)
}

/// The store of `tidelog dev` takes its room from the bookie.
fn is_one_disk(catalog: &Catalog) -> bool {
    catalog.store().url == Store::OWN_FOLDER
}

fn fills_a_bookie(catalog: &Catalog, what: Deleted) -> bool {
    let is_on_full = |segment: &Segment| {
        is_one_disk(catalog)
            || catalog.as_on_bookies(segment).is_some_and(|it| catalog.full_members(it).count() > it.ensemble.len() / 2)
    };
    partitions_of(catalog, what).iter().any(|&id| {
        let mut segments = catalog.log(id, LogKind::Messages);
        let Deleted::Subscription(key) = what else { return segments.any(is_on_full) };
        let Some(seal) = segments.next().filter(|oldest| is_on_full(oldest)).and_then(|oldest| oldest.seal) else {
            return false;
        };
        match catalog.settings_of(id).is_some_and(|settings| settings.drop_settled) {
            true => catalog.passed(id, key.1) < seal.next_offset,
            false => catalog.holding_back(id, seal.next_offset).any(|it| it.key == key),
        }
    })
}

fn erase(draft: &mut Catalog, what: Deleted) {
    match what {
        Deleted::Topic(id) => erase_topic(draft, id),
        Deleted::Subscription(key) => subscriptions::erase(draft, key),
    }
}

/// No group's member may read it any more.
pub(super) fn erase_topic(draft: &mut Catalog, id: TopicId) {
    let before = draft.clone();
    let Some(topic) = before.kept_topic(id) else { return };
    groups::remove_offsets(draft, id);
    before.kept_subscriptions_of(id).for_each(|subscription| subscriptions::erase(draft, subscription.key));
    for &partition in &topic.partitions {
        for segment in LogKind::ALL.into_iter().flat_map(|log| before.log(partition, log)) {
            draft.apply(Change::SegmentRemoved(segment.id));
        }
        draft.apply(Change::PartitionRemoved(partition));
    }
    draft.apply(Change::TopicRemoved(id));
}
