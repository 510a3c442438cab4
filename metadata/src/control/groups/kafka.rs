//! Groups whose members are Kafka clients. Under the classic protocol they assign partitions themselves, and the leader
//! only records the result. Under the consumer protocol they are members like any other, which choose where they start.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidelog_proto::units::format_size;
use tidelog_proto::{Error, ErrorCode, GroupId, MemberId, PartitionId, Release};

use super::{conflict, find_or_create, members, offsets};
use crate::{Attachment, Catalog, Change, GroupMember, KafkaCommand, MemberKey, Note, Refusal, Roster, Terms};

/// Every broker holds the rosters, and every metadata node the notes too.
const CLUSTER_BYTES: usize = 256 << 20;

/// Returns the group if its partitions are to be assigned anew.
pub(super) fn carry_out(draft: &mut Catalog, command: KafkaCommand) -> Result<Option<GroupId>, Refusal> {
    let (mut attempt, mut unsettled) = (draft.clone(), None);
    match command {
        KafkaCommand::Record { group, replaces, roster, holdings } => {
            record(&mut attempt, &group, replaces, roster, holdings)?
        }
        KafkaCommand::Enrol { group, member, terms, attachment, is_joining } => {
            let key = (find_or_create(&mut attempt, &group)?, member);
            enrol(&mut attempt, key, terms, attachment, is_joining)?;
            unsettled = Some(key.0);
        }
        KafkaCommand::Convert { group, replaces, terms } => {
            convert(&mut attempt, group, replaces, terms)?;
            unsettled = Some(group);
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
    Ok(unsettled)
}

fn enrol(
    draft: &mut Catalog,
    key: MemberKey,
    mut terms: Terms,
    attachment: Attachment,
    is_joining: bool,
) -> Result<(), Refusal> {
    terms.topics.retain(|topic| draft.topic(*topic).is_some());
    let is_open_to_it = draft.members_of(key.0).next().is_none_or(|member| member.terms.kafka.is_some());
    if !is_open_to_it {
        return Err(Error::unavailable("the group has just got members of another kind").into());
    }
    if let Some(known) = draft.member(key) {
        let terms = Terms { instance: known.terms.instance.clone(), ..terms };
        draft.apply(Change::Member(Arc::new(GroupMember {
            terms,
            attachment: Some(attachment),
            ..GroupMember::clone(known)
        })));
        return Ok(());
    }
    if !is_joining {
        return Err(Error::member_lost().into());
    }
    // A classic member stops without a word, and is fenced by the next with its instance.
    let is_classic = |terms: &Terms| terms.kafka.as_ref().is_some_and(|kafka| kafka.is_classic);
    let former = draft.member_as(key.0, &terms.instance);
    if former.is_some_and(|former| former.attachment.is_some() && !is_classic(&former.terms) && !is_classic(&terms)) {
        return Err(conflict(format!("instance {:?} has not left the group", terms.instance)));
    }
    members::join(draft, key, former.map(|former| former.key.1), terms, attachment)
}

/// A member's generation becomes the number of its assignment, so its commits go on passing the fence.
fn convert(
    draft: &mut Catalog,
    group: GroupId,
    replaces: u64,
    terms: BTreeMap<MemberId, Terms>,
) -> Result<(), Refusal> {
    let Some(roster) = draft.roster(group) else { return Ok(()) };
    if roster.token != replaces || !roster.seats.keys().eq(terms.keys()) {
        return Err(superseded());
    }
    let assignment = roster.generation.max(1) as u64;
    draft.apply(Change::Roster(group, None));
    for (id, mut terms) in terms {
        terms.topics.retain(|topic| draft.topic(*topic).is_some());
        let seated = GroupMember::clone(draft.member((group, id)).ok_or_else(Error::member_lost)?);
        draft.apply(Change::Member(Arc::new(GroupMember { terms, assignment, ..seated })));
    }
    Ok(())
}

fn superseded() -> Refusal {
    conflict("another broker has coordinated the group meanwhile".to_owned())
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
        return Err(superseded());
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
            kafka: None,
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

/// As in Kafka, an offset may go back.
fn commit(
    draft: &mut Catalog,
    name: &str,
    by: Option<(MemberId, i32)>,
    notes: BTreeMap<PartitionId, Note>,
) -> Result<(), Refusal> {
    let group = find_or_create(draft, name)?;
    match by {
        Some((member, generation)) if may_commit(draft, (group, member), generation, &notes) => {}
        Some(_) => return Err(Error::member_lost().into()),
        None => offsets::check_free(draft, group, |id| notes.contains_key(id))
            .map_err(|held| Error::new(ErrorCode::MemberLost, held.to_string()))?,
    }
    for (partition, mut note) in notes {
        // Before that format, every note is sent to every node.
        note.leader_epoch = note.leader_epoch.filter(|_| draft.format() >= Release::FORMAT_2);
        let (offset, note) = (note.offset, Some(note).filter(Note::says_more));
        let is_new = draft.committed(group, partition) != Some(offset) || draft.note(group, partition) != note.as_ref();
        // The topic may just have been deleted, and its offsets with it.
        if is_new && draft.partition(partition).is_some() {
            offsets::add(draft, group, partition, offset)?;
            draft.apply(Change::Note((group, partition), note));
        }
    }
    Ok(())
}

pub(super) fn may_commit(
    catalog: &Catalog,
    key: MemberKey,
    generation: i32,
    notes: &BTreeMap<PartitionId, Note>,
) -> bool {
    // A member of a roster may commit anywhere: one that gives a partition up cooperatively does so after the assignment
    // that takes it away. A later generation is one that has no assignments yet, so the member still holds what it did.
    if let Some(roster) = catalog.roster(key.0) {
        return roster.seats.contains_key(&key.1) && generation >= roster.generation;
    }
    let Some(member) = catalog.member(key).filter(|member| member.terms.kafka.is_some()) else { return false };
    let is_foreign = |partition: &PartitionId| notes.contains_key(partition) && !member.holds(*partition);
    let holds_all = !notes.keys().any(is_foreign);
    match (generation as u64).cmp(&member.assignment) {
        Ordering::Less => holds_all,
        Ordering::Equal => holds_all || offsets::check_free(catalog, key.0, is_foreign).is_ok(),
        Ordering::Greater => false,
    }
}

/// A Kafka member neither sees redriven messages nor waits for a growth, so a group has one kind at a time.
pub(super) fn mixed(name: &str) -> Refusal {
    conflict(format!(
        "group {name:?} cannot have Kafka and native members at once; stop those that it has, or name another"
    ))
}
