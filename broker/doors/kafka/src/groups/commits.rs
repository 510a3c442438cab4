//! OffsetCommit. Any broker serves it: it is the metadata leader that fences a commit, by member and generation.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};
use tidelog_broker_engine::access::Use;
use tidelog_metadata::{Catalog, Note, Offsets};
use tidelog_proto::{ErrorCode, Offset, PartitionId};

use super::{check_group, member_id, promptly, require, unless_final};
use crate::refusal::{self, Refusal, Refused};
use crate::view::{Named, View};
use crate::{Door, brokers};

/// The notes of one commit together. With its offsets, that must fit one request to metadata.
const COMMIT_NOTES_BYTES: usize = 1 << 20;

pub(crate) async fn commit(door: &Door, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let asked: Vec<_> = request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(|asked| (Named::of(&topic.name, topic.topic_id), asked)))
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
        OffsetCommitResponseTopic::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
            .with_topic_id(topic.topic_id)
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

fn note(view: &View, topic: Named, asked: &OffsetCommitRequestPartition) -> Refused<(PartitionId, Note)> {
    let partition = view.partition(topic, asked.partition_index).map_err(|refusal| match refusal.error {
        ResponseError::LeaderNotAvailable => Refusal { error: ResponseError::CoordinatorLoadInProgress, ..refusal },
        _ => refusal,
    })?;
    let text = asked.committed_metadata.as_deref().unwrap_or_default();
    // A consumer that is told of an epoch waits for metadata that has it.
    let leader_epoch = asked.committed_leader_epoch.min(brokers::leader_epoch(partition)).try_into().ok();
    match u64::try_from(asked.committed_offset) {
        Err(_) => Err(Refusal::new(ResponseError::OffsetOutOfRange, "the offset is negative")),
        Ok(_) if text.len() > Note::MOST_BYTES => Err(Refusal::new(ResponseError::OffsetMetadataTooLarge, "")),
        Ok(offset) => Ok((partition.id, Note { offset: Offset(offset), text: text.into(), leader_epoch })),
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
    let Some(group) = catalog.group_named(&request.group_id).map(|group| group.id) else {
        return ResponseError::UnknownMemberId;
    };
    let member = catalog.member((group, member_id(&request.member_id)));
    if member.is_none() && catalog.member_as(group, request.group_instance_id.as_deref().unwrap_or_default()).is_some()
    {
        return ResponseError::FencedInstanceId;
    }
    let Some(roster) = catalog.roster(group) else {
        return match member.and_then(|member| member.terms.kafka.as_ref()) {
            Some(kafka) if kafka.is_classic => ResponseError::IllegalGeneration,
            Some(_) => ResponseError::StaleMemberEpoch,
            None => ResponseError::UnknownMemberId,
        };
    };
    match request.generation_id_or_member_epoch.cmp(&roster.generation) {
        Ordering::Greater => ResponseError::RebalanceInProgress,
        _ if member.is_some() => ResponseError::IllegalGeneration,
        _ => ResponseError::UnknownMemberId,
    }
}
