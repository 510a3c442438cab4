//! A read-only cluster: its topics and segments are those of the cluster that owns its object store.
//!
//! It takes over what is tiered, and nothing of the owner's nodes. Groups and subscriptions start as the owner had them,
//! and are its own from then on. It grants no claim and removes nothing, so it has no cause to change the store.

use std::sync::Arc;

use tidelog_proto::subscription::OnExhausted;
use tidelog_proto::{LogKind, Offset, PartitionId, SubscriptionSettings, TopicSettings};

use super::groups::GroupManager;
use super::{assignment, deletions};
use crate::{
    Catalog, Change, Command, Counters, Floor, NodeRole, Partition, Refusal, Store, Subscription, SubscriptionCommand,
    Topic, Upkeep,
};

/// What the owner has in the store.
pub(crate) struct Followed {
    pub catalog: Catalog,
    /// The recoveries and the version of the snapshot that this comes from.
    pub snapshot: (u32, u64),
}

/// Refuses what would change a topic or its messages. Subscriptions have nowhere to put dead letters, and drop them.
pub(super) fn admit(catalog: &Catalog, command: &mut Command) -> Result<(), Refusal> {
    let writes = match command {
        _ if !catalog.store().is_read_only() => false,
        Command::OpenSegment { id, .. } => id.log == LogKind::Messages,
        Command::Subscription(SubscriptionCommand::Create { settings, .. }) => {
            drop_letters(settings);
            false
        }
        Command::Subscription(
            SubscriptionCommand::Update { change, .. } | SubscriptionCommand::Revise { change, .. },
        ) => {
            change.on_exhausted == Some(OnExhausted::DeadLetter)
                || [change.dead_letter_expired, change.dead_letter_overflowed].contains(&Some(true))
        }
        Command::CreateTopic { .. }
        | Command::UpdateTopic { .. }
        | Command::DeleteTopic { .. }
        | Command::RestoreTopic { .. }
        | Command::BeginMirror { .. }
        | Command::SealNow { .. }
        | Command::MoveStart { .. } => true,
        _ => false,
    };
    if writes { Ok(catalog.store().check_writable()?) } else { Ok(()) }
}

fn drop_letters(settings: &mut SubscriptionSettings) {
    if !matches!(settings.on_exhausted, OnExhausted::BlockKey) {
        settings.on_exhausted = OnExhausted::Drop;
    }
    (settings.dead_letter_expired, settings.dead_letter_overflowed) = (false, false);
}

/// Fills an empty catalog. Groups and subscriptions go on where the owner's were, or at the end of what is tiered.
pub(crate) fn found(draft: &mut Catalog, followed: &Followed) {
    follow(draft, &mut GroupManager::default(), followed);
    let (source, own) = (&followed.catalog, draft.clone());
    let within = |id: PartitionId, offset: Offset| Some(offset.min(own.sealed_end(own.partition(id)?)));
    for group in source.groups() {
        draft.apply(Change::Group(group.clone()));
        let offsets = source.offsets_of(group.id).filter_map(|(id, offset)| Some((id, within(id, offset)?)));
        offsets.for_each(|(id, offset)| draft.apply(Change::Offset((group.id, id), offset)));
    }
    for subscription in source.subscriptions() {
        let (mut subscription, (topic, id)) = (Subscription::clone(subscription), subscription.key);
        drop_letters(&mut subscription.settings);
        subscription.sqs.iter_mut().for_each(|record| Arc::make_mut(record).moves.clear());
        for &partition in own.topic(topic).into_iter().flat_map(|topic| &topic.partitions) {
            let offset = within(partition, source.floor(partition, id).offset).filter(|offset| offset.0 > 0);
            offset
                .into_iter()
                .for_each(|offset| draft.apply(Change::Floor((partition, id), Floor { generation: 0, offset })));
        }
        draft.apply(Change::Subscription(Arc::new(subscription)));
    }
    let Counters { last_group, last_subscription, .. } = source.counters();
    draft.apply(Change::Counters(Counters { last_group, last_subscription, ..draft.counters() }));
}

/// Brings topics and segments up to date. The first look has more than its snapshot, so nothing is taken back for
/// being newer than this one.
pub(super) fn follow(
    draft: &mut Catalog,
    groups: &mut GroupManager,
    Followed { catalog: source, snapshot }: &Followed,
) {
    let (before, given_out) = (draft.clone(), source.counters());
    for gone in before.kept_topics().filter(|it| it.id <= given_out.last_topic && source.kept_topic(it.id).is_none()) {
        groups.handle_deletion(draft, gone.id);
        deletions::erase_topic(draft, gone.id);
    }
    let replicas = replicas(draft);
    for topic in source.kept_topics() {
        let known = before.kept_topic(topic.id);
        let width = known.map_or(0, |known| known.partitions.len());
        if width > topic.partitions.len() {
            continue;
        }
        topic
            .partitions
            .iter()
            .filter_map(|id| source.partition(*id))
            .for_each(|it| follow_partition(draft, source, it));
        let settings = TopicSettings { replicas, ..topic.settings };
        let topic = Topic {
            settings,
            growing_from: Vec::new(),
            former_partitions: Vec::new(),
            mirror: None,
            ..Topic::clone(topic)
        };
        let id = topic.id;
        if known.is_some_and(|known| known.deletion.is_some() != topic.deletion.is_some()) {
            groups.handle_deletion(draft, id);
            deletions::put_topic(draft, topic);
        } else if known.is_none_or(|known| **known != topic) {
            draft.apply(Change::Topic(Arc::new(topic)));
        }
        if known.is_some() {
            groups.handle_growth(draft, id, width);
        }
    }
    let own = draft.counters();
    let (last_topic, last_partition) =
        (own.last_topic.max(given_out.last_topic), own.last_partition.max(given_out.last_partition));
    draft.apply(Change::Counters(Counters { last_topic, last_partition, ..own }));
    draft.apply(Change::Store(Store {
        recoveries: snapshot.0,
        followed_version: Some(snapshot.1),
        ..draft.store().clone()
    }));
}

fn follow_partition(draft: &mut Catalog, source: &Catalog, theirs: &Partition) {
    let (id, before) = (theirs.id, draft.clone());
    let mut tiered = Vec::from_iter(source.log(id, LogKind::Messages).take_while(|segment| segment.is_tiered()));
    let end =
        tiered.last().and_then(|segment| segment.seal).map_or(theirs.start, |seal| seal.next_offset.max(theirs.start));
    let known = before.partition(id).filter(|known| (known.topic, known.number) == (theirs.topic, theirs.number));
    let known_end = known.map(|known| before.sealed_end(known));
    if known_end > Some(end) {
        return;
    }
    if end == theirs.start {
        tiered.clear();
    }
    let is_theirs = |number| tiered.binary_search_by_key(&number, |segment| segment.id.number).is_ok();
    let gone = before.log(id, LogKind::Messages).filter(|segment| !is_theirs(segment.id.number));
    gone.for_each(|segment| draft.apply(Change::SegmentRemoved(segment.id)));
    let new = tiered.iter().filter(|segment| before.segment(segment.id) != Some(**segment));
    new.for_each(|segment| draft.apply(Change::Segment((*segment).clone())));

    let mut own = before.partition(id).cloned().unwrap_or_else(|| Partition::new(id, theirs.topic, theirs.number));
    let covered = tiered.last().map_or(own.upkeep.covered, |segment| segment.id.number + 1);
    (own.topic, own.number, own.start) = (theirs.topic, theirs.number, theirs.start);
    own.next_segments[LogKind::Messages as usize] = covered;
    own.upkeep = Upkeep {
        covered,
        compacted_to: theirs.upkeep.compacted_to.min(end),
        holes: theirs.upkeep.holes.iter().filter(|hole| hole.end <= end).cloned().collect(),
        hidden: if tiered.is_empty() { 0 } else { theirs.upkeep.hidden },
        ..own.upkeep
    };
    if before.partition(id).is_none() {
        return assignment::hand_over(draft, own);
    }
    if before.partition(id) != Some(&own) {
        draft.apply(Change::Partition(own));
    }
    // An owner learns the end when it takes a partition over.
    if known_end != Some(end) {
        assignment::renew(draft, id);
    }
}

/// Only the state of queues is on its bookies, with as many copies as those allow.
fn replicas(catalog: &Catalog) -> u32 {
    if catalog.nodes(NodeRole::Bookie).filter(|bookie| !bookie.leaving).count() >= 3 { 3 } else { 1 }
}

pub(super) fn fit_replicas(draft: &mut Catalog) {
    let (before, replicas) = (draft.clone(), replicas(draft));
    for topic in before.kept_topics().filter(|topic| topic.settings.replicas != replicas) {
        let settings = TopicSettings { replicas, ..topic.settings };
        draft.apply(Change::Topic(Arc::new(Topic { settings, ..Topic::clone(topic) })));
    }
}
