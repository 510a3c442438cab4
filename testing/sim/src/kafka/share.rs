//! The requests of a share group's member that reads one topic.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use kafka_protocol::messages::share_acknowledge_request::{
    self as acknowledge, AcknowledgePartition, AcknowledgeTopic,
};
use kafka_protocol::messages::share_fetch_request::{self as fetch, FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::{ShareAcknowledgeRequest, ShareFetchRequest, ShareGroupHeartbeatRequest};
use kafka_protocol::records::{Record, RecordBatchDecoder, TimestampType};
use uuid::Uuid;

use super::wire::text;

pub(crate) const HEARTBEAT_VERSION: i16 = 1;

/// That of fetches and acknowledgements from which on they can renew.
pub(crate) const VERSION: i16 = 2;

/// In the place of a member's epoch, or of a session's.
pub(crate) const FIRST: i32 = 0;
pub(crate) const LAST: i32 = -1;

/// What a member says of a message, with Kafka's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accept = 1,
    Release = 2,
    Reject = 3,
    Renew = 4,
}

/// By partition and offset.
pub(crate) type Verdicts = BTreeMap<(u32, u64), Verdict>;

#[derive(Debug)]
pub(crate) struct Acquired {
    pub(crate) place: (u32, u64),
    pub(crate) count: u32,
    pub(crate) record: Record,
}

pub(crate) struct Sharer {
    pub(crate) group: String,
    pub(crate) member: String,
    pub(crate) topic_id: Uuid,
}

impl Sharer {
    pub(crate) fn heartbeat(&self, epoch: i32, topic: &str) -> ShareGroupHeartbeatRequest {
        ShareGroupHeartbeatRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(text(&self.member))
            .with_member_epoch(epoch)
            .with_subscribed_topic_names((epoch == FIRST).then(|| vec![text(topic)]))
    }

    /// Changes a session's partitions from `before` to `after`. It asks for no messages yet.
    pub(crate) fn fetch(
        &self,
        epoch: i32,
        [before, after]: [&BTreeSet<u32>; 2],
        verdicts: &Verdicts,
    ) -> ShareFetchRequest {
        let mut named = stretches(verdicts);
        after.difference(before).for_each(|partition| _ = named.entry(*partition).or_default());
        let batch = |(first, last, types)| {
            fetch::AcknowledgementBatch::default()
                .with_first_offset(first)
                .with_last_offset(last)
                .with_acknowledge_types(types)
        };
        let partitions = named.into_iter().map(|(partition, stretches)| {
            let batches = stretches.into_iter().map(batch).collect();
            FetchPartition::default().with_partition_index(partition as i32).with_acknowledgement_batches(batches)
        });
        let forgotten = before.difference(after).map(|partition| *partition as i32).collect();
        ShareFetchRequest::default()
            .with_group_id(Some(text(&self.group)))
            .with_member_id(Some(text(&self.member)))
            .with_share_session_epoch(epoch)
            .with_max_bytes(0)
            .with_is_renew_ack(renews(verdicts))
            .with_topics(vec![FetchTopic::default().with_topic_id(self.topic_id).with_partitions(partitions.collect())])
            .with_forgotten_topics_data(vec![
                ForgottenTopic::default().with_topic_id(self.topic_id).with_partitions(forgotten),
            ])
    }

    pub(crate) fn acknowledge(&self, epoch: i32, verdicts: &Verdicts) -> ShareAcknowledgeRequest {
        let batch = |(first, last, types)| {
            acknowledge::AcknowledgementBatch::default()
                .with_first_offset(first)
                .with_last_offset(last)
                .with_acknowledge_types(types)
        };
        let partitions = stretches(verdicts).into_iter().map(|(partition, stretches)| {
            let batches = stretches.into_iter().map(batch).collect();
            AcknowledgePartition::default().with_partition_index(partition as i32).with_acknowledgement_batches(batches)
        });
        ShareAcknowledgeRequest::default()
            .with_group_id(Some(text(&self.group)))
            .with_member_id(Some(text(&self.member)))
            .with_share_session_epoch(epoch)
            .with_is_renew_ack(renews(verdicts))
            .with_topics(vec![
                AcknowledgeTopic::default().with_topic_id(self.topic_id).with_partitions(partitions.collect()),
            ])
    }
}

fn renews(verdicts: &Verdicts) -> bool {
    verdicts.values().any(|verdict| *verdict == Verdict::Renew)
}

/// By partition, each run of offsets with its first, its last, and one type for all or one for each.
fn stretches(verdicts: &Verdicts) -> BTreeMap<u32, Vec<(i64, i64, Vec<i8>)>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for run in
        Vec::from_iter(verdicts).chunk_by(|((partition, offset), _), (next, _)| (*partition, offset + 1) == **next)
    {
        let (&(partition, first), verdict) = run[0];
        let told = if run.iter().all(|(_, its)| *its == verdict) { &run[..1] } else { run };
        let types = told.iter().map(|(_, verdict)| **verdict as i8).collect();
        all.entry(partition).or_default().push((first as i64, (first + run.len() as u64 - 1) as i64, types));
    }
    all
}

/// In a batch with an append time, clients take that for each record's. The decoder does not.
fn records_of(mut batches: Bytes) -> Result<Vec<Record>> {
    const LATEST_TIMESTAMP_AT: usize = 35;
    let mut all = Vec::new();
    while !batches.is_empty() {
        let start = batches.clone();
        for mut record in RecordBatchDecoder::decode(&mut batches)?.records {
            if record.timestamp_type == TimestampType::LogAppend {
                record.timestamp = start.slice(LATEST_TIMESTAMP_AT..).get_i64();
            }
            all.push(record);
        }
    }
    Ok(all)
}

/// The messages that one partition's answer gives its member. Its batches may have others too.
pub(crate) fn acquired(answer: &PartitionData) -> Result<Vec<Acquired>> {
    let (mut records, mut all) = (records_of(answer.records.clone().unwrap_or_default())?.into_iter(), Vec::new());
    for range in &answer.acquired_records {
        ensure!(range.delivery_count > 0 && range.first_offset <= range.last_offset, "{range:?} is acquired");
        for offset in range.first_offset..=range.last_offset {
            let record = records.find(|record| record.offset == offset);
            let record =
                record.with_context(|| format!("offset {offset} is acquired, and does not come in its turn"))?;
            let place = (answer.partition_index as u32, offset as u64);
            all.push(Acquired { place, count: range.delivery_count as u32, record });
        }
    }
    Ok(all)
}
