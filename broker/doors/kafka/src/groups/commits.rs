//! OffsetCommit and TxnOffsetCommit. Any broker serves them: it is the metadata leader that fences a commit, by member and generation.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use kafka_protocol::ResponseError;

use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use tidelog_broker_engine::access::Use;
use tidelog_metadata::{Catalog, Committer, Note, Offsets};
use tidelog_proto::{ErrorCode, MemberId, Offset, PartitionId};

use super::{check_group, member_id, promptly, require, unless_final, unless_undecided};
use crate::refusal::{self, Refusal, Refused};
use crate::view::{Named, View};
use crate::{Door, brokers, transactions};

/// The notes of one commit together. With its offsets, that must fit one request to metadata.
const COMMIT_NOTES_BYTES: usize = 1 << 20;

/// From this version on, a commit adds itself to its transaction.
const FIRST_THAT_ADDS: i16 = 5;

/// And from this one on, its sender knows that a member's epoch may be stale.
const FIRST_WITH_EPOCHS: i16 = 6;

/// One offset of either request.
struct Asked<'a> {
    topic: Named<'a>,
    number: i32,
    offset: i64,
    leader_epoch: i32,
    text: Option<&'a str>,
}

/// Who sends either.
struct Sender<'a> {
    group: &'a str,
    member: &'a str,
    instance: Option<&'a str>,
    generation: i32,
}

/// The sender and the offsets of either request, whose fields have the same names.
macro_rules! parts_of {
    ($request:ident) => {{
        let (instance, generation) = ($request.group_instance_id.as_deref(), $request.generation_id_or_member_epoch);
        let asked = $request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|partition| Asked {
                topic: Named::of(&topic.name, topic.topic_id),
                number: partition.partition_index,
                offset: partition.committed_offset,
                leader_epoch: partition.committed_leader_epoch,
                text: partition.committed_metadata.as_deref(),
            })
        });
        (Sender { group: &$request.group_id, member: &$request.member_id, instance, generation }, asked.collect())
    }};
}

impl Sender<'_> {
    /// A consumer that picks its own partitions, or an administrator, commits as no member.
    fn as_member(&self) -> Option<(MemberId, i32)> {
        (self.generation >= 0).then(|| (member_id(self.member), self.generation))
    }
}

pub(crate) async fn commit(door: &Door, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let (sender, asked) = parts_of!(request);
    let notes = notes(door, asked).await;
    let committed = async {
        let Some(notes) = admit(door, &sender, &notes)? else { return Ok(()) };
        let committing = door.services.groups.commit_notes(&door.caller, sender.group, sender.as_member(), notes);
        promptly(committing).await.map_err(|error| match error.code {
            ErrorCode::MemberLost => Refusal::new(why_fenced(&door.services.catalogs.current(), &sender), error),
            ErrorCode::Conflict => Refusal::new(ResponseError::InvalidCommitOffsetSize, error),
            _ => unless_final(error),
        })
    };

    let mut codes = codes(&notes, committed.await);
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

pub(crate) async fn commit_in_transaction(
    door: &Door,
    request: TxnOffsetCommitRequest,
    version: i16,
) -> TxnOffsetCommitResponse {
    let (sender, asked) = parts_of!(request);
    let notes = notes(door, asked).await;
    let committed = async {
        let transaction =
            transactions::named(door, &request.transactional_id, request.producer_id, request.producer_epoch)?;
        let Some(notes) = admit(door, &sender, &notes)? else { return Ok(()) };
        let by =
            Committer { member: sender.as_member().map(|(member, _)| member), generation: Some(sender.generation) };
        let committing = door.services.transactions.commit_notes(
            &door.caller,
            (&transaction, version < FIRST_THAT_ADDS),
            (sender.group, by),
            notes,
        );
        committing.await.map_err(|error| match error.code {
            // A producer knows fewer of the fence's refusals than a consumer does.
            ErrorCode::MemberLost => match why_fenced(&door.services.catalogs.current(), &sender) {
                ResponseError::StaleMemberEpoch if version >= FIRST_WITH_EPOCHS => {
                    Refusal::new(ResponseError::StaleMemberEpoch, error)
                }
                ResponseError::StaleMemberEpoch | ResponseError::RebalanceInProgress => {
                    Refusal::new(ResponseError::IllegalGeneration, error)
                }
                why => Refusal::new(why, error),
            },
            _ => transactions::explain(error, false),
        })
    };

    let mut codes = codes(&notes, committed.await);
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(asked, code)| {
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(code)
        });
        TxnOffsetCommitResponseTopic::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
            .with_topic_id(topic.topic_id)
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

async fn notes(door: &Door, asked: Vec<Asked<'_>>) -> Vec<Refused<(PartitionId, Note)>> {
    let view = door.view_of(Use::Acknowledge, asked.iter().map(|asked| (asked.topic, asked.number)).collect()).await;
    limit_to_ends(door, asked.iter().map(|asked| note(&view, asked)).collect()).await
}

/// Each offset's own error, or else that of the commit.
fn codes<T>(notes: &[Refused<T>], committed: Refused<()>) -> impl Iterator<Item = i16> {
    notes.iter().map(move |note| if note.is_ok() { refusal::code(&committed) } else { refusal::code(note) })
}

fn note(view: &View, asked: &Asked) -> Refused<(PartitionId, Note)> {
    let partition = view.partition(asked.topic, asked.number).map_err(unless_undecided)?;
    let text = asked.text.unwrap_or_default();
    // A consumer that is told of an epoch waits for metadata that has it.
    let leader_epoch = asked.leader_epoch.min(brokers::leader_epoch(partition)).try_into().ok();
    match u64::try_from(asked.offset) {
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

/// The notes that are to be committed, if there are any.
fn admit(
    door: &Door,
    sender: &Sender,
    notes: &[Refused<(PartitionId, Note)>],
) -> Refused<Option<BTreeMap<PartitionId, Note>>> {
    require(door, Use::Acknowledge, sender.group)?;
    check_group(sender.group)?;
    let notes = BTreeMap::from_iter(notes.iter().flatten().cloned());
    if notes.values().map(|note| note.text.len()).sum::<usize>() > COMMIT_NOTES_BYTES {
        return Err(Refusal::new(ResponseError::InvalidCommitOffsetSize, "the commit has too much metadata"));
    }
    Ok(Some(notes).filter(|notes| !notes.is_empty()))
}

/// Kafka's name for a refusal by the fence. It tells a client whether it has lost its partitions, or must stop.
fn why_fenced(catalog: &Catalog, sender: &Sender) -> ResponseError {
    let Some(group) = catalog.group_named(sender.group).map(|group| group.id) else {
        return ResponseError::UnknownMemberId;
    };
    let member = catalog.member((group, member_id(sender.member)));
    if member.is_none() && catalog.member_as(group, sender.instance.unwrap_or_default()).is_some() {
        return ResponseError::FencedInstanceId;
    }
    let Some(roster) = catalog.roster(group) else {
        return match member.and_then(|member| member.terms.kafka.as_ref()) {
            Some(kafka) if kafka.is_classic => ResponseError::IllegalGeneration,
            Some(_) => ResponseError::StaleMemberEpoch,
            None => ResponseError::UnknownMemberId,
        };
    };
    match sender.generation.cmp(&roster.generation) {
        Ordering::Greater => ResponseError::RebalanceInProgress,
        _ if member.is_some() => ResponseError::IllegalGeneration,
        _ => ResponseError::UnknownMemberId,
    }
}
