//! A partition's offsets: looking them up by edge or time, and deleting the messages before one.

use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse};
use tidelog_metadata::Command;
use tidelog_proto::{Error, FetchLimits, Offset, Position, Timestamp, limits};

use super::Door;
use super::refusal::{self, Refusal, Refused};
use super::view::View;
use crate::access::Use;
use crate::core::Route;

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
    let mut route = view.route_for_reading(topic, number).await?;
    route.trust_timestamps = true;
    match time {
        EARLIEST => Ok((view.partition(topic, number)?.start.0 as i64, NONE)),
        LATEST => Ok((end(door, &route).await?.0 as i64, NONE)),
        0.. => Box::pin(first_since(door, &route, Timestamp(time))).await,
        _ => Err(Refusal::new(ResponseError::UnsupportedVersion, "look up by a time, earliest or latest")),
    }
}

async fn end(door: &Door, route: &Route) -> Refused<Offset> {
    Ok(door.core.fetch(route, Position::Latest, FetchLimits::default()).await?.end)
}

async fn first_since(door: &Door, route: &Route, time: Timestamp) -> Refused<(i64, i64)> {
    // One batch is decompressed, and how large it is shows only then.
    let _memory = door.pools.lookups.take(limits::REQUEST_BYTES).await;
    let limits = FetchLimits { max_messages: 1, max_bytes: 1, ..FetchLimits::default() };
    let mut from = Position::Time(time);
    loop {
        let fetched = door.core.fetch(route, from, limits).await?;
        from = Position::Offset(fetched.next_offset());
        let Some(stored) = fetched.batches.into_iter().next() else { return Ok((NONE, NONE)) };
        let first = door.core.env().compute(move || stored.messages(0, fetched.offset)?.next().transpose());
        // Compaction may have left nothing of the batch from there on.
        if let Some(first) = first.await? {
            return Ok((first.offset.0 as i64, first.message.timestamp.map_or(NONE, |time| time.0)));
        }
    }
}

pub(super) async fn delete_before(door: &Door, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let (view, mut topics) = (door.latest_view(Use::See).await, Vec::new());
    for topic in request.topics {
        let (view, name) = (&view, topic.name.as_str());
        let admitted = &door.admit_change("delete records", name).await;
        let partitions = stream::iter(topic.partitions).map(|asked| async move {
            let start = match admitted {
                Ok(()) => move_start(door, view, name, asked.partition_index, asked.offset).await,
                Err(refusal) => Err(refusal.clone()),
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
async fn move_start(door: &Door, view: &View<'_>, topic: &str, number: i32, offset: i64) -> Refused<Offset> {
    let (record, topic) = (view.partition(topic, number)?, view.topic(topic)?);
    if topic.settings.compact {
        return Err(Refusal::new(ResponseError::PolicyViolation, "a compacted topic keeps each key's last message"));
    }
    // Metadata does not know the end. An offset that is confirmed now stays so, whoever owns the partition next.
    let end = end(door, &door.core.route_to(topic, record.number).await?).await?;
    let start = if offset == LATEST { end } else { Offset(offset as u64) };
    if start > end {
        return Err(Error::offset_out_of_range(start, record.start..end).into());
    }
    door.metadata.propose(Command::MoveStart { partition: record.id, start }).await.map_err(Error::from)?;
    Ok(door.metadata.catalog().partition(record.id).map_or(start, |record| record.start))
}
