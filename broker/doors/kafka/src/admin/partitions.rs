//! Partitions: who holds them, how large they are and who writes to them.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::describe_producers_response::{PartitionResponse, ProducerState, TopicResponse};
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::{
    DescribeLogDirsRequest, DescribeLogDirsResponse, DescribeProducersRequest, DescribeProducersResponse,
    DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, ListPartitionReassignmentsResponse,
};
use tidelog_broker_engine::access::Use;
use tidelog_metadata::Partition;
use tidelog_proto::wire::batch::v1::Target;
use tidelog_proto::wire::owner::v1::ActiveProducer;

use crate::brokers::{self, Placement, Placements};
use crate::metadata::{self, NOBODY, partitions_of};
use crate::refusal::{self, Refused};
use crate::view::{Named, topic_id};
use crate::{Door, operations, text};

/// The most partitions in one page, as in Kafka.
const PAGE: i32 = 2_000;

/// The most producers in one answer. Each partition gets an equal share.
const PRODUCERS: usize = 100_000;

pub(crate) async fn describe(door: &Door, request: DescribeTopicPartitionsRequest) -> DescribeTopicPartitionsResponse {
    let view = door.latest_view(Use::See).await;
    let (catalog, placements) = (&*view.catalog, Placements::new(&view.catalog));
    let names: BTreeSet<_> = match request.topics.is_empty() {
        true => door.caller.topics_in(catalog).map(|topic| topic.name.as_str()).collect(),
        false => request.topics.iter().map(|topic| topic.name.as_str()).collect(),
    };
    let from =
        request.cursor.as_ref().map_or(("", 0), |it| (it.topic_name.as_str(), it.partition_index.max(0) as usize));
    let (mut response, mut room) =
        (DescribeTopicPartitionsResponse::default(), request.response_partition_limit.clamp(1, PAGE) as usize);
    let cursor =
        |name: &str, number: usize| Cursor::default().with_topic_name(text(name)).with_partition_index(number as i32);
    for &name in names.range(from.0..) {
        if room == 0 {
            response.next_cursor.get_or_insert_with(|| cursor(name, 0));
            break;
        }
        let (found, first) = (metadata::find(&view, Named::Name(name)), if name == from.0 { from.1 } else { 0 });
        let mut described = DescribeTopicPartitionsResponseTopic::default()
            .with_name(Some(text(name)))
            .with_error_code(refusal::code(&found));
        if let Ok(topic) = found {
            response.next_cursor =
                (topic.settings.partitions as usize > first + room).then(|| cursor(name, first + room));
            let page = partitions_of(catalog, topic).skip(first).take(room);
            described.partitions =
                page.map(|it| describe_partition(it, placements.of(it, topic.settings.replicas))).collect();
            (described.topic_id, room) = (topic_id(catalog, topic.id), room - described.partitions.len());
        }
        response.topics.push(described.with_topic_authorized_operations(operations::on_topic(&door.caller, name)));
    }
    response
}

fn describe_partition(
    partition: &Partition,
    Placement { leader, replicas, in_sync }: Placement,
) -> DescribeTopicPartitionsResponsePartition {
    DescribeTopicPartitionsResponsePartition::default()
        .with_partition_index(partition.number as i32)
        .with_leader_id(leader.unwrap_or(NOBODY))
        .with_leader_epoch(brokers::leader_epoch(partition))
        .with_replica_nodes(replicas)
        .with_isr_nodes(in_sync)
        .with_eligible_leader_replicas(Some(Vec::new()))
        .with_last_known_elr(Some(Vec::new()))
}

/// A broker has no disk. It lists the partitions that it leads, so the sum over all brokers is the size of one copy.
pub(crate) fn log_dirs(door: &Door, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    let view = door.view(Use::See);
    let mut asked = BTreeMap::<_, BTreeSet<_>>::new();
    for topic in request.topics.iter().flatten() {
        asked.entry(topic.topic.as_str()).or_default().extend(&topic.partitions);
    }
    let topics = door.caller.topics_in(&view.catalog).filter_map(|topic| {
        let numbers = if request.topics.is_some() { Some(asked.get(topic.name.as_str())?) } else { None };
        let is_asked =
            |partition: &&Partition| numbers.is_none_or(|all: &BTreeSet<i32>| all.contains(&(partition.number as i32)));
        let led = partitions_of(&view.catalog, topic).filter(is_asked).filter(|it| view.check_leader(it).is_ok());
        let partitions = Vec::from_iter(led.map(|partition| {
            let size_bytes = door.services.topics.size_bytes(&view.catalog, partition);
            DescribeLogDirsPartition::default()
                .with_partition_index(partition.number as i32)
                .with_partition_size(size_bytes as i64)
        }));
        (!partitions.is_empty())
            .then(|| DescribeLogDirsTopic::default().with_name(text(&topic.name)).with_partitions(partitions))
    });
    let dir = DescribeLogDirsResult::default().with_log_dir("tidelog".into()).with_topics(topics.collect());
    DescribeLogDirsResponse::default().with_results(vec![dir])
}

pub(crate) async fn producers(door: &Door, request: DescribeProducersRequest) -> DescribeProducersResponse {
    let (view, mut topics) = (door.latest_view(Use::Read).await, Vec::new());
    let most = PRODUCERS / request.topics.iter().map(|topic| topic.partition_indexes.len()).sum::<usize>().max(1);
    for topic in request.topics {
        let mut partitions = Vec::new();
        for number in topic.partition_indexes {
            let asking = async {
                // Kafka's tools also ask those that they take for followers, so it need not be the leader.
                let partition = view.partition(topic.name.as_str(), number)?.number;
                let target = Target { topic: topic.name.to_string(), partition, ..Target::default() };
                Ok(door.services.reading.offsets(&door.caller, target).await?.producers(most as u32).await?)
            };
            let found: Refused<_> = asking.await;
            let answer =
                PartitionResponse::default().with_partition_index(number).with_error_code(refusal::code(&found));
            let answer = answer.with_error_message(refusal::message(&found));
            partitions.push(answer.with_active_producers(found.into_iter().flatten().map(describe_producer).collect()));
        }
        topics.push(TopicResponse::default().with_name(topic.name).with_partitions(partitions));
    }
    DescribeProducersResponse::default().with_topics(topics)
}

fn describe_producer(producer: ActiveProducer) -> ProducerState {
    ProducerState::default()
        .with_producer_id((producer.id as i64).into())
        .with_producer_epoch(producer.epoch as i32)
        .with_last_sequence(producer.last_sequence as i32)
        .with_last_timestamp(producer.seen_at)
        .with_coordinator_epoch(-1)
        .with_current_txn_start_offset(producer.open_from.map_or(-1, |offset| offset as i64))
}

/// No data moves with a partition, so none is ever under way.
pub(crate) fn reassignments() -> ListPartitionReassignmentsResponse {
    ListPartitionReassignmentsResponse::default().with_error_message(None)
}
