//! The requests of a share group's member, and what its answers have.

use std::collections::BTreeMap;

use bytes::Buf;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::share_fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::*;
use tidelog_proto::batch::Batch;
use uuid::Uuid;

use crate::kafka::wire::text;

pub(in crate::kafka) const ACCEPT: i8 = 1;
pub(in crate::kafka) const RELEASE: i8 = 2;
pub(in crate::kafka) const REJECT: i8 = 3;
pub(in crate::kafka) const RENEW: i8 = 4;

/// A first and a last offset, and the types of their acknowledgements.
pub(in crate::kafka) type Ack = (i64, i64, Vec<i8>);

/// A message's offset, delivery count and body.
pub(in crate::kafka) type Acquired = (i64, i16, String);

pub(in crate::kafka) fn one(offset: i64, kind: i8) -> Ack {
    (offset, offset, vec![kind])
}

/// A member that reads partition 0 of one topic, and the epoch of its session's next request.
#[derive(Clone)]
pub(in crate::kafka) struct Seat {
    pub(in crate::kafka) group: String,
    pub(in crate::kafka) member: String,
    pub(in crate::kafka) topic: Uuid,
    pub(in crate::kafka) epoch: i32,
}

impl Seat {
    pub(in crate::kafka) fn heartbeat(&self, epoch: i32, topic: Option<&str>) -> ShareGroupHeartbeatRequest {
        let request = ShareGroupHeartbeatRequest::default().with_group_id(text(&self.group));
        let request = request.with_member_id(text(&self.member)).with_member_epoch(epoch);
        request.with_subscribed_topic_names(topic.map(|name| vec![text(name)]))
    }

    pub(in crate::kafka) fn fetch(&mut self, max_records: i32, acks: &[Ack]) -> ShareFetchRequest {
        let batches = acks.iter().cloned().map(|(first, last, kinds)| {
            let batch = share_fetch_request::AcknowledgementBatch::default().with_acknowledge_types(kinds);
            batch.with_first_offset(first).with_last_offset(last)
        });
        let partition = FetchPartition::default().with_acknowledgement_batches(batches.collect());
        self.epoch += 1;
        ShareFetchRequest::default()
            .with_group_id(Some(text(&self.group)))
            .with_member_id(Some(text(&self.member)))
            .with_share_session_epoch(self.epoch - 1)
            .with_max_bytes(1 << 20)
            .with_max_records(max_records)
            .with_batch_size(max_records)
            .with_topics(vec![FetchTopic::default().with_topic_id(self.topic).with_partitions(vec![partition])])
    }

    pub(in crate::kafka) fn acknowledge(&mut self, acks: &[Ack]) -> ShareAcknowledgeRequest {
        use share_acknowledge_request::{AcknowledgePartition, AcknowledgeTopic, AcknowledgementBatch};
        let batches = acks.iter().cloned().map(|(first, last, kinds)| {
            AcknowledgementBatch::default()
                .with_first_offset(first)
                .with_last_offset(last)
                .with_acknowledge_types(kinds)
        });
        let partition = AcknowledgePartition::default().with_acknowledgement_batches(batches.collect());
        let topic = AcknowledgeTopic::default().with_topic_id(self.topic).with_partitions(vec![partition]);
        self.epoch += 1;
        ShareAcknowledgeRequest::default()
            .with_group_id(Some(text(&self.group)))
            .with_member_id(Some(text(&self.member)))
            .with_share_session_epoch(self.epoch - 1)
            .with_is_renew_ack(acks.iter().any(|(_, _, kinds)| kinds.contains(&RENEW)))
            .with_topics(Vec::from_iter((!acks.is_empty()).then_some(topic)))
    }
}

pub(in crate::kafka) fn setting(group: &str, settings: &[(&str, &str)]) -> IncrementalAlterConfigsRequest {
    let configs = settings
        .iter()
        .map(|(name, value)| AlterableConfig::default().with_name(text(name)).with_value(Some(text(value))));
    let resource = AlterConfigsResource::default().with_resource_type(32).with_resource_name(text(group));
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource.with_configs(configs.collect())])
}

pub(in crate::kafka) fn describing_offsets(group: &str) -> DescribeShareGroupOffsetsRequest {
    let asked = describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup::default();
    DescribeShareGroupOffsetsRequest::default().with_groups(vec![asked.with_group_id(text(group)).with_topics(None)])
}

pub(in crate::kafka) fn altering_offsets(group: &str, topic: &str, offset: i64) -> AlterShareGroupOffsetsRequest {
    use alter_share_group_offsets_request::{
        AlterShareGroupOffsetsRequestPartition, AlterShareGroupOffsetsRequestTopic,
    };
    let partitions = vec![AlterShareGroupOffsetsRequestPartition::default().with_start_offset(offset)];
    let topic = AlterShareGroupOffsetsRequestTopic::default().with_topic_name(text(topic)).with_partitions(partitions);
    AlterShareGroupOffsetsRequest::default().with_group_id(text(group)).with_topics(vec![topic])
}

pub(in crate::kafka) fn deleting_offsets(group: &str, topic: &str) -> DeleteShareGroupOffsetsRequest {
    let topic =
        delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic::default().with_topic_name(text(topic));
    DeleteShareGroupOffsetsRequest::default().with_group_id(text(group)).with_topics(vec![topic])
}

/// The body of each message in a partition's batches, which must be in order of offset.
pub(in crate::kafka) fn bodies(partition: &PartitionData) -> BTreeMap<i64, String> {
    let (mut rest, mut bodies) = (partition.records.clone().unwrap_or_default(), Vec::new());
    while !rest.is_empty() {
        let (first, length) = (rest.clone().get_i64(), rest.slice(8..).get_u32());
        let records = Batch::parse(rest.split_to(12 + length as usize)).unwrap().records().unwrap();
        for (delta, message) in records.map(Result::unwrap) {
            bodies.push((first + i64::from(delta), String::from_utf8_lossy(&message.body.unwrap()).into_owned()));
        }
    }
    assert!(bodies.is_sorted_by(|one, next| one.0 < next.0), "{bodies:?}");
    bodies.into_iter().collect()
}

pub(in crate::kafka) fn acquired(partition: &PartitionData) -> Vec<Acquired> {
    let (bodies, ranges) = (bodies(partition), partition.acquired_records.iter());
    let offsets = ranges.flat_map(|it| (it.first_offset..=it.last_offset).map(|offset| (offset, it.delivery_count)));
    offsets.map(|(offset, count)| (offset, count, bodies[&offset].clone())).collect()
}
