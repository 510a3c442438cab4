//! Steps that publish, read and look offsets up.

use bytes::{Buf, Bytes};
use kafka_protocol::messages::*;
use tidelog_env::Env;
use tidelog_proto::batch::{Batch, BatchBuilder, Compression, ProducerStamp};
use tidelog_proto::{Message, ProducerId, Sequence, Timestamp};

use super::side::Side;
use crate::kafka::wire::{outcome, publishing};

const HOUR: i64 = 3_600_000;

/// Some hours ago, and the same for both sides.
pub(super) fn lately() -> i64 {
    static LATELY: std::sync::OnceLock<i64> = std::sync::OnceLock::new();
    *LATELY.get_or_init(|| Timestamp::from(Env::real().clock.now()).0 - 5 * HOUR)
}

pub(super) fn produce(side: &mut Side) {
    let (version, topic, partition) = (side.version::<ProduceRequest>(), side.topic(), side.partition());
    let (mut builder, count) = (BatchBuilder::default(), side.pick(&[1, 1, 3]));
    let fault = side.pick(&["keyless", "large", "old", "ahead", "damaged", "acks", "gap", "resend"]);
    let fault = side.pick(&["", "", fault]);
    for _ in 0..count {
        let mut message = Message::new(if fault == "large" {
            Vec::from_iter((0..3_000u32).map(|n| ((n * n) >> 3) as u8))
        } else {
            vec![7; 20]
        });
        message.key = (fault != "keyless").then(|| side.pick(&["eu", "us"]).into());
        let shift = if fault == "old" {
            -100 * HOUR
        } else if fault == "ahead" {
            5 * HOUR + HOUR / 2
        } else {
            0
        };
        builder.push(&message, Timestamp(lately() + shift + side.pick(&[0, 10, 20, 30])));
    }
    let key = (side.id(&topic), partition, side.pick(&[1, 2]));
    let next = side.sequences.get(&key).copied().unwrap_or(0);
    let sequence = Sequence(if fault == "gap" && next > 0 { next + 5 } else { next });
    let stamp = side.one_in(2).then_some(ProducerStamp { id: ProducerId(key.2), epoch: 0, sequence });
    // Zstandard came with version 7.
    let codec = side.pick(&Compression::ALL[..if version >= 7 { 5 } else { 4 }]);
    let mut records =
        Bytes::from(builder.finish(if fault == "large" { Compression::None } else { codec }, stamp)).to_vec();
    *records.last_mut().unwrap() ^= u8::from(fault == "damaged");

    let acks = if fault == "acks" {
        2
    } else if stamp.is_some() {
        -1
    } else {
        side.pick(&[-1, -1, 1])
    };
    let mut request = publishing(&topic, records).with_acks(acks).with_timeout_ms(30_000);
    (request.topic_data[0].topic_id, request.topic_data[0].partition_data[0].index) = (key.0, partition);
    for _ in 0..if fault == "resend" && stamp.is_some() { 2 } else { 1 } {
        let mut response = side.aside(version, &request);
        let time = &mut response.responses[0].partition_responses[0].log_append_time_ms;
        *time = (*time).min(lately());
        if outcome(&response).0 == 0 && stamp.is_some() {
            side.sequences.insert(key, next + count);
        }
        side.note(version, &(fault, stamp, &topic, partition), &response);
    }
    // What `acks=1` has answered may not be readable yet. All before a confirmed batch is.
    if acks == 1 {
        let sure = Message::new("").with_key("sure");
        let mut builder = BatchBuilder::default();
        builder.push(&sure, Timestamp(lately()));
        request.topic_data[0].partition_data[0].records = Some(builder.finish(Compression::None, None).into());
        side.aside(version, &request.with_acks(-1));
    }
}

/// Batches as text, without the times that a broker has given them.
fn describe(mut records: Bytes) -> Bytes {
    let mut described = String::new();
    while !records.is_empty() {
        let mut header = records.clone();
        let (offset, length, epoch) = (header.get_i64(), header.get_u32() as usize, header.get_i32());
        let is_append_time = records[22] & 8 != 0;
        let batch = Batch::parse(records.split_to(12 + length)).unwrap();
        described +=
            &format!("{offset} {} {is_append_time} {:?} {:?}:", epoch >= 0, batch.producer(), batch.compression());
        for (delta, message) in batch.records().unwrap().map(Result::unwrap) {
            let time = message.timestamp.filter(|_| !is_append_time).map(|time| time.0 - lately());
            described += &format!(" {delta} {time:?} {:?} {:?};", message.key, message.body.map(|body| body.len()));
        }
    }
    described.into()
}

fn call_fetch(side: &mut Side, version: i16, request: &FetchRequest) -> i32 {
    let mut response = side.aside(version, request);
    for partition in response.responses.iter_mut().flat_map(|topic| &mut topic.partitions) {
        partition.records = partition.records.take().map(describe);
    }
    let session = response.session_id;
    side.note(version, request, &response.with_session_id(session.signum()));
    session
}

fn wanted(side: &mut Side, topic: &TopicName, partitions: &[i32]) -> fetch_request::FetchTopic {
    let partitions = partitions.iter().map(|partition| {
        let (usual, asked) =
            (side.pick(&[0, 0, 1, 3]), fetch_request::FetchPartition::default().with_partition(*partition));
        asked
            .with_fetch_offset(side.mostly(usual, &[-1, 1_000]))
            .with_current_leader_epoch(side.leader_epoch(topic, *partition))
            .with_partition_max_bytes(1 << 20)
    });
    fetch_request::FetchTopic::default()
        .with_partitions(partitions.collect())
        .with_topic(topic.clone())
        .with_topic_id(side.id(topic))
}

pub(super) fn fetch(side: &mut Side) {
    let (version, topic, partition) = (side.version::<FetchRequest>(), side.topic(), side.partition());
    let request = FetchRequest::default().with_topics(vec![wanted(side, &topic, &[partition, 2])]);
    let request = request.with_isolation_level(side.pick(&[0, 1]));
    call_fetch(side, version, &request);
}

pub(super) fn fetch_in_a_session(side: &mut Side) {
    let (version, topic) = (side.version::<FetchRequest>().max(7), side.topic());
    let opening = FetchRequest::default().with_session_epoch(0).with_topics(vec![wanted(side, &topic, &[0, 1])]);
    let session = FetchRequest::default().with_session_id(call_fetch(side, version, &opening));
    for epoch in 1..5 {
        let mut request = session.clone().with_session_epoch(side.mostly(epoch, &[9]));
        let (partition, forgotten) =
            (side.pick(&[0, 1, 2]), fetch_request::ForgottenTopic::default().with_topic_id(side.id(&topic)));
        match side.pick(&["nothing", "move", "move", "forget", "publish"]) {
            "move" => request.topics.push(wanted(side, &topic, &[partition])),
            "forget" => {
                request.forgotten_topics_data.push(forgotten.with_topic(topic.clone()).with_partitions(vec![partition]))
            }
            "publish" => produce(side),
            _ => {}
        }
        call_fetch(side, version, &request);
    }
    call_fetch(side, version, &session);
    call_fetch(side, version, &session.with_session_epoch(5));
}

pub(super) fn list_offsets(side: &mut Side) {
    let (name, partition) = (side.topic(), side.partition());
    let (version, time) = (side.version::<ListOffsetsRequest>(), lately() + side.pick(&[0, 5, 20, 31, 9 * HOUR]));
    let asked = list_offsets_request::ListOffsetsPartition::default().with_partition_index(partition);
    let asked = asked
        .with_timestamp(side.pick(&[-1, -2, -3, -3, -4, -5, -6, -9, time, time, time]))
        .with_current_leader_epoch(side.leader_epoch(&name, partition));
    let topic = list_offsets_request::ListOffsetsTopic::default().with_name(name).with_partitions(vec![asked]);
    let request =
        ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic]).with_timeout_ms(30_000);
    let mut response = side.aside(version, &request);
    let found = &mut response.topics[0].partitions[0];
    // Only Tidelog has a bucket, and it tiers at times of its own.
    if (-6..=-4).contains(&request.topics[0].partitions[0].timestamp) {
        (found.offset, found.leader_epoch) = (0, 0);
    }
    // Which of two messages has the later time of appending depends on the machine.
    if found.timestamp > lately() + 4 * HOUR {
        (found.timestamp, found.offset) = (0, 0);
    }
    side.note(version, &request, &response);
}

pub(super) fn delete_records(side: &mut Side) {
    let asked = delete_records_request::DeleteRecordsPartition::default().with_partition_index(side.partition());
    let asked = asked.with_offset(side.pick(&[0, 1, 2, -1, -2, 1_000]));
    let topic =
        delete_records_request::DeleteRecordsTopic::default().with_name(side.topic()).with_partitions(vec![asked]);
    let version = side.version::<DeleteRecordsRequest>();
    side.call(version, &DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000));
}

pub(super) fn describe_partition(side: &mut Side) {
    let (name, partition) = (side.topic(), side.partition());
    let asked = offset_for_leader_epoch_request::OffsetForLeaderPartition::default().with_partition(partition);
    let asked = asked
        .with_leader_epoch(side.mostly(0, &[-1, 50]))
        .with_current_leader_epoch(side.leader_epoch(&name, partition));
    let topic = offset_for_leader_epoch_request::OffsetForLeaderTopic::default()
        .with_topic(name.clone())
        .with_partitions(vec![asked]);
    let version = side.version::<OffsetForLeaderEpochRequest>();
    side.call(version, &OffsetForLeaderEpochRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic]));

    let topic = describe_producers_request::TopicRequest::default()
        .with_name(name.clone())
        .with_partition_indexes(vec![partition]);
    side.call(0, &DescribeProducersRequest::default().with_topics(vec![topic]));
    let topic =
        describe_log_dirs_request::DescribableLogDirTopic::default().with_topic(name).with_partitions(vec![partition]);
    let version = side.version::<DescribeLogDirsRequest>();
    side.call(version, &DescribeLogDirsRequest::default().with_topics(Some(vec![topic])));
    let version = side.version::<InitProducerIdRequest>();
    side.call(version, &InitProducerIdRequest::default().with_transactional_id(None));
}
