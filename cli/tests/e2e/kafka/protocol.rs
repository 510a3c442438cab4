//! What the protocol promises, and no stock client can be made to show.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse, FetchRequest, FetchResponse, MetadataRequest};
use serde_json::json;
use tidelog_proto::Message;
use tidelog_proto::batch::Compression;

use super::messages;
use super::wire::{Wire, batch, fetching, in_sequence, one_message, outcome, publishing};
use crate::harness::{Cluster, wait_until};

/// The bytes of batches that each partition has got.
fn sizes(response: &FetchResponse) -> Vec<usize> {
    response.responses[0].partitions.iter().map(|partition| partition.records.as_ref().unwrap().len()).collect()
}

#[test]
fn a_version_from_the_future_is_told_which_to_use_and_the_connection_goes_on() {
    let cluster = Cluster::dev();
    let mut wire = Wire::to(cluster.broker());
    wire.send_bytes(&[0, 0, 0, 11, 0, 18, 0, 99, 0, 0, 0, 5, 0xff, 0xff, 0]);
    let refused: ApiVersionsResponse = wire.receive(5, 0);
    assert_eq!(refused.error_code, ResponseError::UnsupportedVersion.code());
    assert_eq!(wire.call(3, &ApiVersionsRequest::default()).api_keys, refused.api_keys);

    cluster.create_topic("orders", "{}");
    let mut listed = |version, topics| wire.call(version, &MetadataRequest::default().with_topics(topics)).topics.len();
    assert_eq!([listed(8, None), listed(8, Some(vec![])), listed(0, Some(vec![]))], [1, 0, 1]);
}

#[test]
fn pipelined_publishes_are_stored_and_answered_in_order_and_acks_0_is_not_answered() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", "{}");
    let mut wire = Wire::to(cluster.broker());
    let sent = (0..300).map(|number: i64| {
        let acks = [-1, 1, 0][number as usize % 3];
        (number, acks, wire.send(8, &publishing("orders", one_message(number.to_string())).with_acks(acks)))
    });
    for (number, _, id) in sent.collect::<Vec<_>>().into_iter().filter(|(_, acks, _)| *acks != 0) {
        assert_eq!(outcome(&wire.receive(id, 8)), (0, number));
    }

    // Nor is it lost when its producer leaves at once.
    (300..400).for_each(|number| _ = wire.send(8, &publishing("orders", one_message(number.to_string())).with_acks(0)));
    drop(wire);
    wait_until("all to be confirmed", || messages(&cluster, "orders", 0).len() == 400);
    assert!((0..).zip(messages(&cluster, "orders", 0)).all(|(number, read)| read["body"] == json!(number.to_string())));

    let mut wire = Wire::to(cluster.broker());
    wire.send(8, &publishing("missing", one_message("lost")).with_acks(0));
    assert_eq!(wire.next_frame(), None);
}

#[test]
fn a_resend_is_stored_once_by_its_sequence_and_not_by_its_id() {
    let cluster = Cluster::start(1, 1, 2);
    cluster.create_topic("orders", json!({"replicas": 1}));
    let (owner, other) = (cluster.owner("orders", 0), cluster.non_owner("orders", 0));
    let refused = |error: ResponseError| (error.code(), -1);
    assert_eq!(Wire::to(other).publish("orders", in_sequence(0)), refused(ResponseError::NotLeaderOrFollower));
    let mut wire = Wire::to(owner);
    assert_eq!([0, 1, 0].map(|sequence| wire.publish("orders", in_sequence(sequence))), [(0, 0), (0, 1), (0, 0)]);

    // A batch behind one that failed is to be sent again. Only a gap that is the producer's own is called one.
    let (gap, resend) = (refused(ResponseError::OutOfOrderSequenceNumber), refused(ResponseError::NotLeaderOrFollower));
    assert_eq!([5, 6, 6].map(|sequence| wire.publish("orders", in_sequence(sequence))), [gap, resend, gap]);

    owner.kill();
    let mut wire = Wire::to(other);
    wait_until("the take-over", || wire.publish("orders", in_sequence(1)) == (0, 1));
    let with_id = batch(&[Message::new("paid").with_id("m-1")], Compression::None);
    assert_eq!([(); 2].map(|()| wire.publish("orders", with_id.clone())), [(0, 2), (0, 3)]);
    assert_eq!(messages(&cluster, "orders", 0).len(), 4);
}

#[test]
fn a_fetch_keeps_to_its_sizes_but_always_gets_one_batch() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", json!({"partitions": 3}));
    for partition in [0, 0, 1, 1, 2] {
        let message = json!({"partition": partition, "body": "x".repeat(10_000)});
        cluster.broker().post("/v1/topics/orders/messages", message).json(201);
    }
    let mut wire = Wire::to(cluster.broker());
    let mut batches = |request: FetchRequest| -> Vec<_> {
        let response = wire.call(11, &request);
        let ends = response.responses[0].partitions.iter().map(|read| (read.high_watermark, read.last_stable_offset));
        assert_eq!(ends.collect::<Vec<_>>(), [(2, 2), (2, 2), (1, 1)]);
        sizes(&response).iter().map(|size_bytes| size_bytes / 10_000).collect()
    };
    assert_eq!(batches(fetching("orders", &[0, 0, 0])), [2, 2, 1]);
    assert_eq!(batches(fetching("orders", &[0, 0, 0]).with_max_bytes(35_000)), [2, 1, 0]);
    assert_eq!(batches(fetching("orders", &[2, 0, 0]).with_max_bytes(1)), [0, 1, 0]);
    let mut small = fetching("orders", &[0, 1, 1]);
    small.topics[0].partitions[0].partition_max_bytes = 1;
    assert_eq!(batches(small), [1, 1, 0]);

    let response = wire.call(4, &fetching("orders", &[3, -1, 0, 0]));
    let codes: Vec<_> = response.responses[0].partitions.iter().map(|read| read.error_code).collect();
    assert_eq!(codes, [1, 1, 0, ResponseError::UnknownTopicOrPartition.code()]);
}

#[test]
fn a_fetch_waits_for_any_of_its_partitions_until_it_has_enough() {
    let cluster = Cluster::dev();
    cluster.create_topic("orders", json!({"partitions": 3}));
    let mut wire = Wire::to(cluster.broker());
    let waiting = fetching("orders", &[0, 0, 0]).with_min_bytes(15_000);
    assert_eq!(sizes(&wire.call(11, &waiting.clone().with_max_wait_ms(50))), [0, 0, 0]);

    let id = wire.send(11, &waiting.with_max_wait_ms(20_000));
    for partition in [2, 1] {
        let message = json!({"partition": partition, "body": "x".repeat(10_000)});
        cluster.broker().post("/v1/topics/orders/messages", message).json(201);
    }
    assert!(matches!(sizes(&wire.receive(id, 11))[..], [0, (10_000..), (10_000..)]));
}
