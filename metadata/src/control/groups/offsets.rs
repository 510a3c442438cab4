//! Committed offsets. While a member holds a partition, only that member changes its offset, and only upwards.

use std::collections::BTreeSet;

use tidelog_proto::{Error, ErrorCode, GroupId, Offset, PartitionId, Release, TopicId};

use crate::control::{conflict, topic_deleted};
use crate::{Catalog, Change, MemberKey, Offsets, Refusal, Topic};

const CLUSTER_OFFSETS: usize = 2_000_000;

/// Gives a group an offset in every partition of `topics`. From then on, whatever it has not read counts as lag, and
/// as missed if retention takes it.
pub(super) fn start(
    draft: &mut Catalog,
    group: GroupId,
    topics: &BTreeSet<TopicId>,
    wanted: &Offsets,
) -> Result<(), Refusal> {
    let before = draft.clone();
    for topic in topics {
        let partitions = before.topic(*topic).ok_or_else(topic_deleted)?.partitions.iter();
        let unstarted = partitions.filter(|id| before.committed(group, **id).is_none());
        for partition in unstarted.filter_map(|id| before.partition(*id)) {
            add(draft, group, partition.id, wanted.get(&partition.id).copied().unwrap_or(partition.start))?;
        }
    }
    Ok(())
}

pub(super) fn check_held<'a>(
    catalog: &Catalog,
    key: MemberKey,
    mut partitions: impl Iterator<Item = &'a PartitionId>,
) -> Result<(), Refusal> {
    let member = catalog.member(key).ok_or_else(Error::member_lost)?;
    let Some(id) = partitions.find(|id| !member.holds(**id)) else { return Ok(()) };
    Err(Error::new(ErrorCode::MemberLost, format!("the member does not hold {}", describe(catalog, *id)?)).into())
}

pub(super) fn commit(draft: &mut Catalog, key: MemberKey, offsets: Offsets) -> Result<(), Refusal> {
    check_held(draft, key, offsets.keys())?;
    for (partition, offset) in offsets {
        if draft.committed(key.0, partition) < Some(offset) {
            put(draft, key.0, partition, offset);
        }
    }
    Ok(())
}

pub(super) fn set(draft: &mut Catalog, group: GroupId, offsets: &Offsets) -> Result<(), Refusal> {
    check_free(draft, group, |id| offsets.contains_key(id))?;
    if offsets.keys().any(|id| draft.is_pending(group, *id)) {
        return Err(super::transactions::has_pending_offsets());
    }
    for (partition, offset) in offsets {
        draft.partition(*partition).ok_or_else(topic_deleted)?;
        add(draft, group, *partition, *offset)?;
    }
    Ok(())
}

/// Refuses if a member holds a partition that `is_meant`.
pub(super) fn check_free(
    catalog: &Catalog,
    group: GroupId,
    is_meant: impl Fn(&PartitionId) -> bool,
) -> Result<(), Refusal> {
    for member in catalog.members_of(group) {
        if let Some(id) = member.held().find(&is_meant) {
            let wait =
                if member.terms.instance.is_empty() { "" } else { ", and wait for a static one's session to time out" };
            let (partition, member) = (describe(catalog, id)?, member.key.1);
            return Err(conflict(format!("member {member} holds {partition}; stop the group's members first{wait}")));
        }
    }
    Ok(())
}

pub(super) fn add(draft: &mut Catalog, group: GroupId, partition: PartitionId, offset: Offset) -> Result<(), Refusal> {
    check_room(draft, draft.committed(group, partition).is_none().into())?;
    put(draft, group, partition, offset);
    Ok(())
}

pub(super) fn check_room(catalog: &Catalog, added: usize) -> Result<(), Refusal> {
    if added <= CLUSTER_OFFSETS.saturating_sub(catalog.offset_count()) {
        return Ok(());
    }
    Err(conflict(format!("a cluster holds at most {CLUSTER_OFFSETS} offsets; delete groups that are unused")))
}

/// Stores an offset, and announces it only if brokers go by it.
pub(super) fn put(draft: &mut Catalog, group: GroupId, partition: PartitionId, offset: Offset) {
    let key = (group, partition);
    if draft.committed(group, partition) == Some(offset) {
        return;
    }
    if draft.note(group, partition).is_some_and(|note| note.offset != offset) {
        draft.apply(Change::Note(key, None));
    }
    let announced = draft.announced(group, partition).filter(|_| draft.format() >= Release::FORMAT_2);
    draft.apply(Change::Commit(key, Some(offset)));
    if announced.is_none_or(|announced| draft.growth_depends_on(partition, announced.min(offset))) {
        announce(draft, group, partition);
    }
}

/// Has every broker told of a group's offset.
pub(super) fn announce(draft: &mut Catalog, group: GroupId, partition: PartitionId) {
    if let Some(offset) = draft.committed(group, partition) {
        draft.apply(Change::Offset((group, partition), offset));
        draft.apply(Change::Commit((group, partition), None));
    }
}

/// Refuses if there is no room for the offsets that a topic's groups get in `added` more partitions.
pub(in crate::control) fn check_growth(catalog: &Catalog, topic: &Topic, added: u32) -> Result<(), Refusal> {
    if added == 0 {
        return Ok(());
    }
    let (groups, present) = (groups_in(catalog, &topic.partitions).count(), catalog.offset_count());
    if groups * added as usize <= CLUSTER_OFFSETS.saturating_sub(present) {
        return Ok(());
    }
    Err(conflict(format!(
        "each of the topic's {groups} groups needs an offset in {added} more partitions, but a cluster holds at most \
         {CLUSTER_OFFSETS} offsets and this one has {present}; delete groups that are unused"
    )))
}

/// The groups that have an offset in any of `partitions`, which are in order.
pub(super) fn groups_in(catalog: &Catalog, partitions: &[PartitionId]) -> impl Iterator<Item = GroupId> {
    let has_any = |group: &GroupId| catalog.offsets_of(*group).any(|(id, _)| partitions.binary_search(&id).is_ok());
    catalog.groups().map(|group| group.id).filter(has_any)
}

fn describe(catalog: &Catalog, id: PartitionId) -> Result<String, Error> {
    let partition = catalog.partition(id).ok_or_else(topic_deleted)?;
    let topic = catalog.topic(partition.topic).ok_or_else(topic_deleted)?;
    Ok(format!("partition {} of topic {:?}", partition.number, topic.name))
}
