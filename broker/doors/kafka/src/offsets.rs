//! A partition's offsets: looking them up by edge or time, and deleting the messages before one.

use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse};
use tidelog_broker_engine::access::Use;
use tidelog_broker_engine::services::topics::Truncation;
use tidelog_metadata::Partition;
use tidelog_proto::{ErrorCode, Offset, Timestamp, limits};

use super::Door;
use super::refusal::{self, Refusal, Refused};
use super::view::View;

/// In the place of a time, or of an offset.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;

/// In an answer: no offset, or no time.
const NONE: i64 = -1;

const PARTITIONS_AT_ONCE: usize = 64;

pub(super) async fn list(door: &Door, request: ListOffsetsRequest) -> ListOffsetsResponse {
    // The start is the catalog's to tell, and another broker may just have moved it.
    let (view, mut topics) = (door.latest_view(Use::See).await, Vec::new());
    for topic in request.topics {
        let (view, name) = (&view, topic.name.as_str());
        let partitions = stream::iter(topic.partitions).map(|asked| async move {
            let found = look_up(door, view, name, asked.partition_index, asked.timestamp).await;
            let (offset, timestamp) = found.clone().unwrap_or((NONE, NONE));
            ListOffsetsPartitionResponse::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(refusal::code(&found))
                .with_offset(offset)
                .with_timestamp(timestamp)
        });
        let partitions = partitions.buffered(PARTITIONS_AT_ONCE).collect().await;
        topics.push(ListOffsetsTopicResponse::default().with_name(topic.name).with_partitions(partitions));
    }
    ListOffsetsResponse::default().with_topics(topics)
}

/// An offset, and the timestamp of its message if it was found by that.
async fn look_up(door: &Door, view: &View<'_>, topic: &str, number: i32, time: i64) -> Refused<(i64, i64)> {
    let offsets = door.services.reading.offsets(&door.caller, view.target(topic, number)?).await?;
    match time {
        EARLIEST => Ok((view.partition(topic, number)?.start.0 as i64, NONE)),
        LATEST => Ok((offsets.end().await?.0 as i64, NONE)),
        0.. => {
            // How large the batch is that gets decompressed shows only then.
            let _memory = door.pools.lookups.take(limits::REQUEST_BYTES).await;
            let found = Box::pin(offsets.first_since(Timestamp(time))).await?;
            Ok(found.map_or((NONE, NONE), |(offset, time)| (offset.0 as i64, time.map_or(NONE, |time| time.0))))
        }
        _ => Err(Refusal::new(ResponseError::UnsupportedVersion, "look up by a time, earliest or latest")),
    }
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
