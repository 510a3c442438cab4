//! A partition's offsets: looking them up by edge, time or epoch, and deleting the messages before one.

use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};
use tidelog_broker_engine::access::Use;
use tidelog_broker_engine::services::topics::Truncation;
use tidelog_metadata::Partition;
use tidelog_proto::wire::batch::v1::Isolation;
use tidelog_proto::{ErrorCode, Offset, Timestamp, limits};

use super::Door;
use super::refusal::{self, Refusal, Refused};
use super::view::{NO_EPOCH, View, isolation};

/// In the place of a time, or of an offset.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const HIGHEST_TIMESTAMP: i64 = -3;
const EARLIEST_UNTIERED: i64 = -4;
const LATEST_TIERED: i64 = -5;
const NEXT_TO_BE_TIERED: i64 = -6;

/// In an answer: no offset, or no time.
const NONE: i64 = -1;

const PARTITIONS_AT_ONCE: usize = 64;

pub(super) async fn list(door: &Door, request: ListOffsetsRequest, version: i16) -> ListOffsetsResponse {
    // The start is the catalog's to tell, and another broker may just have moved it.
    let (view, mut topics) = (door.latest_view(Use::See).await, Vec::new());
    for topic in request.topics {
        let (view, name) = (&view, topic.name.as_str());
        let partitions = stream::iter(topic.partitions).map(|asked| async move {
            let answer = ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            match look_up(door, view, name, (&asked, isolation(request.isolation_level)), version).await {
                Ok((Some((offset, time)), epoch)) => answer
                    .with_offset(offset.0 as i64)
                    .with_timestamp(time.map_or(NONE, |time| time.0))
                    .with_leader_epoch(if version >= 4 { epoch } else { NO_EPOCH }),
                Ok((None, _)) => answer,
                Err(refusal) => answer.with_error_code(refusal.error.code()),
            }
        });
        let partitions = partitions.buffered(PARTITIONS_AT_ONCE).collect().await;
        topics.push(ListOffsetsTopicResponse::default().with_name(topic.name).with_partitions(partitions));
    }
    ListOffsetsResponse::default().with_topics(topics)
}

/// An offset, and the timestamp of its message if it was found by that.
type Found = Option<(Offset, Option<Timestamp>)>;

/// Also returns the leader epoch.
async fn look_up(
    door: &Door,
    view: &View<'_>,
    topic: &str,
    (asked, isolation): (&ListOffsetsPartition, Isolation),
    version: i16,
) -> Refused<(Found, i32)> {
    let since_version = match asked.timestamp {
        EARLIEST.. => 0,
        HIGHEST_TIMESTAMP => 7,
        EARLIEST_UNTIERED => 8,
        LATEST_TIERED => 9,
        NEXT_TO_BE_TIERED => 11,
        _ => i16::MAX,
    };
    if version < since_version {
        return Err(Refusal::new(ResponseError::UnsupportedVersion, "this version knows no such position"));
    }
    let (target, epoch) = view.target(topic, asked.partition_index, asked.current_leader_epoch, isolation)?;
    let (offsets, partition) =
        (door.services.reading.offsets(&door.caller, target).await?, view.partition(topic, asked.partition_index)?);
    let tiered_end = || Some(view.catalog.tiered_end(partition)).filter(|end| *end > partition.start);
    let offset = match asked.timestamp {
        EARLIEST => Some(partition.start),
        LATEST => Some(offsets.end().await?),
        EARLIEST_UNTIERED => tiered_end().or(Some(partition.start)),
        LATEST_TIERED => tiered_end().map(|end| Offset(end.0 - 1)),
        NEXT_TO_BE_TIERED => tiered_end(),
        time => {
            // How large the batch is that gets decompressed shows only then.
            let _memory = door.pools.lookups.take(limits::REQUEST_BYTES).await;
            let found = match time {
                HIGHEST_TIMESTAMP => Box::pin(offsets.latest_dated()).await?,
                _ => Box::pin(offsets.first_since(Timestamp(time))).await?,
            };
            return Ok((found, epoch));
        }
    };
    Ok((offset.map(|offset| (offset, None)), epoch))
}

/// A consumer asks this after a change of leader, to learn whether the log has been cut back. A confirmed message is never
/// taken back, so every epoch reaches to the partition's end.
pub(super) async fn ends_of_epochs(door: &Door, request: OffsetForLeaderEpochRequest) -> OffsetForLeaderEpochResponse {
    let asked = request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(|it| (topic.topic.as_str().into(), it.partition)));
    let (view, mut topics) = (door.view_of(Use::See, asked.collect()).await, Vec::new());
    for topic in request.topics {
        let (view, name) = (&view, topic.topic.as_str());
        let partitions = stream::iter(topic.partitions).map(|asked| async move {
            let found = async {
                let (target, epoch) =
                    view.target(name, asked.partition, asked.current_leader_epoch, Isolation::Everything)?;
                let end = door.services.reading.offsets(&door.caller, target).await?.end().await?;
                Ok((0..=epoch).contains(&asked.leader_epoch).then_some(end))
            };
            let (found, answer) = (found.await, EpochEndOffset::default().with_partition(asked.partition));
            match found {
                Ok(Some(end)) => answer.with_leader_epoch(asked.leader_epoch).with_end_offset(end.0 as i64),
                _ => answer.with_error_code(refusal::code(&found.map_err(Refusal::in_a_fetch))),
            }
        });
        let partitions = partitions.buffered(PARTITIONS_AT_ONCE).collect().await;
        topics.push(OffsetForLeaderTopicResult::default().with_topic(topic.topic).with_partitions(partitions));
    }
    OffsetForLeaderEpochResponse::default().with_topics(topics)
}

pub(super) async fn delete_before(door: &Door, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let (view, mut topics) = (door.latest_view(Use::See).await, Vec::new());
    for topic in request.topics {
        let (view, name) = (&view, topic.name.as_str());
        let admitted = &door.services.topics.truncation(&door.caller, name).await;
        let partitions = stream::iter(topic.partitions).map(|asked| async move {
            let start = match admitted {
                Ok(truncation) => {
                    move_start(truncation, view.partition(name, asked.partition_index), asked.offset).await
                }
                Err(error) => Err(error.clone().into()),
            };
            DeleteRecordsPartitionResult::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(refusal::code(&start))
                .with_low_watermark(start.map_or(NONE, |start| start.0 as i64))
        });
        let partitions = partitions.buffered(PARTITIONS_AT_ONCE).collect().await;
        topics.push(DeleteRecordsTopicResult::default().with_name(topic.name).with_partitions(partitions));
    }
    DeleteRecordsResponse::default().with_topics(topics)
}

/// Returns the start as it is afterwards.
async fn move_start(truncation: &Truncation, partition: Refused<&Partition>, offset: i64) -> Refused<Offset> {
    let start = truncation.delete_before(partition?.number, (offset != LATEST).then_some(Offset(offset as u64))).await;
    start.map_err(Refusal::naming(ErrorCode::Conflict, ResponseError::PolicyViolation))
}
