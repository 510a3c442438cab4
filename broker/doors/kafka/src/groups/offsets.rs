//! A group's committed offsets, which are the ones that native members, REST and `tidelog group` see.
//!
//! Any broker serves these requests. It is the metadata leader that fences a commit, by member and generation.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::offset_fetch_response::{OffsetFetchResponsePartition, OffsetFetchResponseTopic};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse, OffsetFetchRequest,
    OffsetFetchResponse, TopicName,
};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_metadata::{Catalog, Note, Offsets};
use tidelog_proto::{ErrorCode, GroupId, Offset, PartitionId};

use super::{check_group, member_id, precheck, promptly, require, unless_final};
use crate::refusal::{self, Refusal, Refused};
use crate::view::View;
use crate::{Door, text};

/// The notes of one commit together. With its offsets, that must fit one request to metadata.
const COMMIT_NOTES_BYTES: usize = 1 << 20;

pub(crate) async fn commit(door: &Door, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let asked: Vec<_> = request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(|asked| (topic.name.as_str(), asked)))
        .collect();
    let view = door
        .view_of(Use::Acknowledge, asked.iter().map(|(topic, asked)| (*topic, asked.partition_index)).collect())
        .await;
    let notes: Vec<_> = asked.into_iter().map(|(topic, asked)| note(&view, topic, asked)).collect();
    let notes = limit_to_ends(door, notes).await;
    let committed = propose_commit(door, &request, notes.iter().flatten().cloned().collect()).await;

    let mut codes = notes.iter().map(|note| if note.is_ok() { refusal::code(&committed) } else { refusal::code(note) });
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(asked, code)| {
            OffsetCommitResponsePartition::default().with_partition_index(asked.partition_index).with_error_code(code)
        });
        OffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

fn note(view: &View, topic: &str, asked: &OffsetCommitRequestPartition) -> Refused<(PartitionId, Note)> {
    let partition = view.partition(topic, asked.partition_index).map_err(|refusal| match refusal.error {
        ResponseError::LeaderNotAvailable => Refusal { error: ResponseError::CoordinatorLoadInProgress, ..refusal },
        _ => refusal,
    })?;
    let text = asked.committed_metadata.as_deref().unwrap_or_default();
    match u64::try_from(asked.committed_offset) {
        Err(_) => Err(Refusal::new(ResponseError::OffsetOutOfRange, "the offset is negative")),
        Ok(_) if text.len() > Note::MOST_BYTES => Err(Refusal::new(ResponseError::OffsetMetadataTooLarge, "")),
        Ok(offset) => Ok((partition.id, Note { offset: Offset(offset), text: text.into() })),
    }
}

/// A commit past its partition's end would skip the messages that are yet to be published up to there. Kafka takes it,
/// and its clients have no error for it but a fatal one. So it is taken too, as a commit of the end.
async fn limit_to_ends(door: &Door, notes: Vec<Refused<(PartitionId, Note)>>) -> Vec<Refused<(PartitionId, Note)>> {
    let mut highest = Offsets::new();
    for (id, note) in notes.iter().flatten() {
        highest.entry(*id).and_modify(|offset| *offset = note.offset.max(*offset)).or_insert(note.offset);
    }
    let limits = door.services.groups.limit_to_ends(highest).await;
    let limit = |(id, note): (PartitionId, Note)| match limits.get(&id) {
        Some(limit) => Ok((id, Note { offset: note.offset.min(*limit), ..note })),
        None => Err(Refusal::new(ResponseError::CoordinatorLoadInProgress, "the partition's owner does not answer")),
    };
    notes.into_iter().map(|note| note.and_then(limit)).collect()
}

async fn propose_commit(door: &Door, request: &OffsetCommitRequest, notes: BTreeMap<PartitionId, Note>) -> Refused<()> {
    require(door, Use::Acknowledge, &request.group_id)?;
    check_group(&request.group_id)?;
    if notes.values().map(|note| note.text.len()).sum::<usize>() > COMMIT_NOTES_BYTES {
        return Err(Refusal::new(ResponseError::InvalidCommitOffsetSize, "the commit has too much metadata"));
    }
    if notes.is_empty() {
        return Ok(());
    }
    // A consumer that picks its own partitions, or an administrator, commits as no member.
    let generation = request.generation_id_or_member_epoch;
    let by = (generation >= 0).then(|| (member_id(&request.member_id), generation));
    let committing = door.services.groups.commit_notes(&door.caller, &request.group_id, by, notes);
    promptly(committing).await.map_err(|error| match error {
        error if error.code == ErrorCode::MemberLost => {
            Refusal::new(why_fenced(&door.services.catalogs.current(), request), error)
        }
        error if error.code == ErrorCode::Conflict => Refusal::new(ResponseError::InvalidCommitOffsetSize, error),
        error => unless_final(error),
    })
}

/// Kafka's name for a refusal by the fence. It tells a client whether it has lost its partitions, or must stop.
fn why_fenced(catalog: &Catalog, request: &OffsetCommitRequest) -> ResponseError {
    let Some(roster) = catalog.group_named(&request.group_id).and_then(|group| catalog.roster(group.id)) else {
        return ResponseError::UnknownMemberId;
    };
    let instance = request.group_instance_id.as_deref().filter(|instance| !instance.is_empty());
    let is_seated = roster.seats.contains_key(&member_id(&request.member_id));
    match request.generation_id_or_member_epoch.cmp(&roster.generation) {
        _ if !is_seated && roster.seats.values().any(|seat| Some(&*seat.instance) == instance) => {
            ResponseError::FencedInstanceId
        }
        Ordering::Greater => ResponseError::RebalanceInProgress,
        _ if is_seated => ResponseError::IllegalGeneration,
        _ => ResponseError::UnknownMemberId,
    }
}

pub(crate) async fn fetch(door: &Door, request: OffsetFetchRequest, version: i16) -> OffsetFetchResponse {
    // A partition's new holder must see its last holder's last commit, so a catalog that may be stale will not do.
    let catalog = promptly(door.services.catalogs.sync_group(&request.group_id)).await.map_err(unless_final);
    let catalog = require(door, Use::See, &request.group_id).and(catalog);
    let group = catalog.as_deref().ok().and_then(|catalog| Some((catalog, catalog.group_named(&request.group_id)?.id)));
    let mut asked = BTreeMap::<TopicName, BTreeSet<i32>>::new();
    match (request.topics, group) {
        (Some(topics), _) => {
            topics.into_iter().for_each(|it| asked.entry(it.name).or_default().extend(it.partition_indexes))
        }
        (None, Some((catalog, group))) => {
            for partition in catalog.offsets_of(group).filter_map(|(id, _)| catalog.partition(id)) {
                let name = catalog.topic(partition.topic).map(|topic| text(&topic.name));
                asked.entry(name.unwrap_or_default()).or_default().insert(partition.number as i32);
            }
        }
        (None, None) => {}
    }

    let topics = asked.into_iter().map(|(name, numbers)| {
        let partitions = numbers.into_iter().map(|number| {
            let found = group.and_then(|(catalog, group)| committed(catalog, group, &name, number));
            OffsetFetchResponsePartition::default()
                .with_partition_index(number)
                .with_error_code(refusal::code(&catalog))
                .with_committed_offset(found.map_or(-1, |(offset, _)| offset.0 as i64))
                .with_metadata(Some(text(found.map_or("", |(_, text)| text))))
        });
        OffsetFetchResponseTopic::default().with_partitions(partitions.collect()).with_name(name)
    });
    let code = if version >= 2 { refusal::code(&catalog) } else { 0 };
    OffsetFetchResponse::default().with_topics(topics.collect()).with_error_code(code)
}

fn committed<'a>(catalog: &'a Catalog, group: GroupId, topic: &str, number: i32) -> Option<(Offset, &'a str)> {
    let partition = *catalog.topic_named(topic)?.partitions.get(number as usize)?;
    Some((catalog.committed(group, partition)?, catalog.note(group, partition).map_or("", |note| &note.text)))
}

pub(crate) async fn delete(door: &Door, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let view = door.latest_view(Use::See).await;
    let admitted = precheck(door, rules::DELETE_OFFSETS, &request.group_id);
    let group = match admitted.and_then(|()| super::admin::existing(&view, &request.group_id)) {
        Ok(group) => group,
        Err(refusal) => return OffsetDeleteResponse::default().with_error_code(refusal.error.code()),
    };
    let read: BTreeSet<_> = view.catalog.members_of(group.id).flat_map(|member| &member.terms.topics).collect();
    let mut partitions = BTreeSet::new();
    let topics = request.topics.into_iter().map(|topic| {
        let answers = topic.partitions.iter().map(|asked| {
            let found = view.partition(&topic.name, asked.partition_index).and_then(|found| {
                match read.contains(&found.topic) {
                    true => Err(Refusal::new(ResponseError::GroupSubscribedToTopic, "a member reads the topic")),
                    false => Ok(partitions.insert(found.id)),
                }
            });
            let answer = OffsetDeleteResponsePartition::default().with_partition_index(asked.partition_index);
            answer.with_error_code(refusal::code(&found))
        });
        OffsetDeleteResponseTopic::default().with_partitions(answers.collect()).with_name(topic.name)
    });
    let response = OffsetDeleteResponse::default().with_topics(topics.collect());
    let deleted = door.services.groups.delete_offsets(&door.caller, group, partitions).await;
    response.with_error_code(refusal::code(&deleted.map_err(super::admin::unless_in_use)))
}
