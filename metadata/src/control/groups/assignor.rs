//! Shares a group's partitions out: evenly, and moving as few as that allows.
//!
//! A plan starts from what each member has. A partition that the plan moves is only revoked; it is given out by a later
//! plan, once its member has let go. Until then every plan counts it for the member that has the fewest, so that no
//! second partition is revoked for the same need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidelog_proto::{GroupId, PartitionId, TopicId};

use super::{offsets, ranges};
use crate::{Catalog, Change, GroupMember};

/// A member's place in the list that the plan is for.
type Slot = usize;

struct Plan<'a> {
    members: &'a [Arc<GroupMember>],
    loads: Vec<usize>,
    /// For each topic, the members that read it, with their loads, least loaded first.
    readers: BTreeMap<TopicId, BTreeSet<(usize, Slot)>>,
    /// What a member has comes before what the plan adds, and moves are taken from the back.
    shares: BTreeMap<(Slot, TopicId), Vec<PartitionId>>,
}

/// The partitions that each member is to have in the end.
pub(super) type Shares = Vec<BTreeSet<PartitionId>>;

pub(super) fn assign(draft: &mut Catalog, group: GroupId) {
    let members: Vec<_> = draft.members_of(group).cloned().collect();
    let revoked: BTreeSet<_> = members.iter().flat_map(|member| member.revoked.keys().copied()).collect();
    let assigned: BTreeSet<_> = members.iter().flat_map(|member| member.assigned.iter().copied()).collect();
    let shares = match draft.assigns_ranges(group) {
        true => ranges::shares(draft, &members),
        false => even_shares(draft, &members, &assigned, &revoked),
    };
    for (member, mut share) in members.iter().zip(shares) {
        let is_taken = |id| assigned.contains(&id) || revoked.contains(&id) || waits_for_offset(draft, member, id);
        share.retain(|id| member.assigned.contains(id) || !is_taken(*id));
        if share != member.assigned {
            let mut changed = GroupMember { assignment: member.assignment + 1, ..GroupMember::clone(member) };
            changed.revoked.extend(member.assigned.difference(&share).map(|id| (*id, changed.assignment)));
            share.difference(&member.assigned).for_each(|given| offsets::announce(draft, group, *given));
            changed.assigned = share;
            draft.apply(Change::Member(Arc::new(changed)));
        }
    }
}

/// A native member is told where to start, so it gets a partition only once the offset there is decided. A Kafka member asks.
pub(super) fn waits_for_offset(catalog: &Catalog, member: &GroupMember, partition: PartitionId) -> bool {
    member.terms.kafka.is_none() && catalog.is_pending(member.key.0, partition)
}

fn even_shares(
    catalog: &Catalog,
    members: &[Arc<GroupMember>],
    assigned: &BTreeSet<PartitionId>,
    revoked: &BTreeSet<PartitionId>,
) -> Shares {
    let mut plan = Plan::from_holdings(catalog, members);
    let mut topics: Vec<_> = plan.readers.keys().filter_map(|id| catalog.topic(*id)).collect();
    // A topic with few readers leaves little choice, so it goes first.
    topics.sort_by_key(|topic| plan.readers[&topic.id].len());
    for is_revoked in [false, true] {
        for topic in &topics {
            let unassigned = topic.partitions.iter().filter(|id| !assigned.contains(id));
            unassigned.filter(|id| revoked.contains(id) == is_revoked).for_each(|id| plan.give(topic.id, *id));
        }
    }
    // One move for each topic in turn, so that each is spread by itself too. Taking from any but the most loaded would
    // call for a second move later, so that is the last resort.
    let mut round = |from_any| topics.iter().filter(|topic| plan.move_one(topic.id, from_any)).count() > 0;
    while round(false) || round(true) {}

    let share = |(slot, member): (Slot, &Arc<GroupMember>)| {
        member.terms.topics.iter().filter_map(|topic| plan.shares.get(&(slot, *topic))).flatten().copied().collect()
    };
    members.iter().enumerate().map(share).collect()
}

impl<'a> Plan<'a> {
    fn from_holdings(catalog: &Catalog, members: &'a [Arc<GroupMember>]) -> Self {
        let loads = members.iter().map(|member| member.assigned.len()).collect();
        let mut plan = Self { members, loads, readers: BTreeMap::new(), shares: BTreeMap::new() };
        for (slot, member) in members.iter().enumerate() {
            for topic in &member.terms.topics {
                plan.readers.entry(*topic).or_default().insert((plan.loads[slot], slot));
            }
            for partition in member.assigned.iter().filter_map(|id| catalog.partition(*id)) {
                plan.shares.entry((slot, partition.topic)).or_default().push(partition.id);
            }
        }
        plan
    }

    /// Adds a partition to the share of its topic's least loaded reader.
    fn give(&mut self, topic: TopicId, partition: PartitionId) {
        let &(load, slot) = self.readers[&topic].first().expect("a topic is listed for its readers");
        self.shares.entry((slot, topic)).or_default().push(partition);
        self.set_load(slot, load + 1);
    }

    /// Moves a partition of `topic` to its least loaded reader, if that makes loads more even.
    fn move_one(&mut self, topic: TopicId, from_any: bool) -> bool {
        let readers = &self.readers[&topic];
        let [least, most] = [readers.first(), readers.last()].map(|reader| reader.map_or(0, |(load, _)| *load));
        let mut givers = readers.iter().rev().take_while(|(load, _)| *load > least + 1 && (from_any || *load == most));
        let taken = givers.find_map(|&(load, slot)| Some((load, slot, self.shares.get_mut(&(slot, topic))?.pop()?)));
        let Some((load, slot, partition)) = taken else { return false };
        self.set_load(slot, load - 1);
        self.give(topic, partition);
        true
    }

    fn set_load(&mut self, slot: Slot, load: usize) {
        let before = std::mem::replace(&mut self.loads[slot], load);
        for topic in &self.members[slot].terms.topics {
            let readers = self.readers.get_mut(topic).expect("a topic is listed for its readers");
            readers.remove(&(before, slot));
            readers.insert((load, slot));
        }
    }
}
