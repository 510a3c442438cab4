//! Groups whose members are Kafka clients. Those assign partitions themselves, so the leader only records the result,
//! and fences commits by it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidelog_proto::units::format_size;
use tidelog_proto::{Error, ErrorCode, GroupId, MemberId, PartitionId};

use super::{conflict, find_or_create, members, offsets};
use crate::{Attachment, Catalog, Change, GroupMember, KafkaCommand, Note, Refusal, Roster, Terms};

/// Every broker holds the rosters, and every metadata node the notes too.
const CLUSTER_BYTES: usize = 256 << 20;

pub(in crate::control) fn carry_out(draft: &mut Catalog, command: KafkaCommand) -> Result<(), Refusal> {
    let mut attempt = draft.clone();
    match command {
        KafkaCommand::Record { group, replaces, roster, holdings } => {
            record(&mut attempt, &group, replaces, roster, holdings)?
        }
        KafkaCommand::Commit { group, by, notes } => commit(&mut attempt, &group, by, notes)?,
        KafkaCommand::DeleteOffsets { group, partitions } => {
            offsets::check_free(draft, group, |id| partitions.contains(id))?;
            partitions.into_iter().for_each(|id| attempt.apply(Change::OffsetRemoved((group, id))));
        }
    }
    if attempt.kafka_bytes() > draft.kafka_bytes().max(CLUSTER_BYTES) {
        let limit = format_size(CLUSTER_BYTES as u64);
        return Err(conflict(format!("a cluster holds at most {limit} of Kafka's subscriptions and offset metadata")));
    }
    *draft = attempt;
    Ok(())
}

fn record(
    draft: &mut Catalog,
    name: &str,
    replaces: u64,
    roster: Arc<Roster>,
    mut holdings: BTreeMap<MemberId, BTreeSet<PartitionId>>,
) -> Result<(), Refusal> {
    let token = draft.group_named(name).and_then(|group| draft.roster(group.id)).map_or(0, |roster| roster.token);
    if token == roster.token {
        return Ok(());
    }
    if token != replaces {
        return Err(conflict("another broker has coordinated the group meanwhile".to_owned()));
    }
    let group = find_or_create(draft, name)?;
    if token == 0 && draft.members_of(group).next().is_some() {
        return Err(mixed(name));
    }
    disband(draft, group);
    if roster.seats.is_empty() {
        return Ok(());
    }

    members::check_room(draft, roster.seats.len())?;
    let mut taken = BTreeSet::new();
    for (id, seat) in &roster.seats {
        let mut assigned = holdings.remove(id).unwrap_or_default();
        // An assignor is the client's code, and may give a partition out twice. It is shown with the first.
        assigned.retain(|partition| draft.partition(*partition).is_some() && taken.insert(*partition));
        let terms = Terms {
            instance: seat.instance.clone(),
            label: seat.client.clone(),
            topics: assigned.iter().filter_map(|partition| Some(draft.partition(*partition)?.topic)).collect(),
            session_timeout: seat.session_timeout,
            processing_timeout: seat.rebalance_timeout,
        };
        let attachment = Some(Attachment { broker: roster.coordinator, token: 0 });
        let member = GroupMember { key: (group, *id), terms, attachment, assigned, ..GroupMember::default() };
        draft.apply(Change::Member(Arc::new(member)));
    }
    draft.apply(Change::Roster(group, Some(roster)));
    Ok(())
}

/// Removes a group's roster and members.
pub(super) fn disband(draft: &mut Catalog, group: GroupId) {
    let before = draft.clone();
    before.members_of(group).for_each(|member| draft.apply(Change::MemberRemoved(member.key)));
    draft.apply(Change::Roster(group, None));
}

/// As in Kafka, a member may commit in any partition, and may go back. One that gives a partition up cooperatively
/// commits there after the assignment that takes it away, and before the one that gives it to another.
fn commit(
    draft: &mut Catalog,
    name: &str,
    by: Option<(MemberId, i32)>,
    notes: BTreeMap<PartitionId, Note>,
) -> Result<(), Refusal> {
    let group = find_or_create(draft, name)?;
    match by {
        // A later generation is one that has no assignments yet, so the member still holds what it did.
        Some((member, generation)) => {
            let is_current = |roster: &&Roster| roster.seats.contains_key(&member) && generation >= roster.generation;
            draft.roster(group).filter(is_current).ok_or_else(Error::member_lost)?;
        }
        None => offsets::check_free(draft, group, |id| notes.contains_key(id))
            .map_err(|held| Error::new(ErrorCode::MemberLost, held.to_string()))?,
    }
    for (partition, note) in notes {
        let text = draft.note(group, partition).map_or("", |old| &old.text);
        let is_new = draft.committed(group, partition) != Some(note.offset) || text != &*note.text;
        // The topic may just have been deleted, and its offsets with it.
        if is_new && draft.partition(partition).is_some() {
            offsets::add(draft, group, partition, note.offset)?;
            draft.apply(Change::Note((group, partition), Some(note).filter(|note| !note.text.is_empty())));
        }
    }
    Ok(())
}

/// Each kind of member has its own way to share partitions out, so a group has one kind at a time.
pub(super) fn mixed(name: &str) -> Refusal {
    conflict(format!(
        "group {name:?} cannot have Kafka and native members at once; stop those that it has, or name another"
    ))
}
