//! Kafka's groups beside native ones, and through the death of brokers.

use std::process::Command;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use kafka_protocol::messages::{
    FindCoordinatorRequest, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, OffsetCommitRequest,
    OffsetDeleteRequest, SyncGroupRequest,
};
use serde_json::{Value, json};

use super::wire::{Wire, text};
use super::{kcat, messages, produce, python};
use crate::harness::{Cluster, Node, Process, in_repository, run, tool, wait_for, wait_until};

const GROUP: &str = "billing";

fn described(cluster: &Cluster) -> Value {
    serde_json::from_str(&cluster.broker().get("/v1/groups/billing").text).unwrap()
}

fn member_count(cluster: &Cluster) -> usize {
    described(cluster)["members"].as_array().map_or(0, Vec::len)
}

fn coordinator(cluster: &Cluster) -> &Node {
    wait_for("a coordinator", || {
        let found = Wire::to(cluster.broker()).call(2, &FindCoordinatorRequest::default().with_key(text(GROUP)));
        let address = format!("{}:{}", found.host, found.port);
        cluster.brokers.iter().find(|broker| broker.kafka == address && broker.is_running())
    })
}

/// Joins and syncs as the group's only member.
fn join(wire: &mut Wire, member: &str, session_timeout_ms: i32) -> JoinGroupResponse {
    let request = JoinGroupRequest::default()
        .with_group_id(text(GROUP))
        .with_member_id(text(member))
        .with_session_timeout_ms(session_timeout_ms)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("range"))]);
    let joined = wire.call(3, &request);
    let sync = SyncGroupRequest::default().with_group_id(text(GROUP)).with_member_id(joined.member_id.clone());
    assert_eq!(wire.call(2, &sync.with_generation_id(joined.generation_id)).error_code == 0, joined.error_code == 0);
    joined
}

fn commit(broker: &Node, member: &JoinGroupResponse) -> Option<ResponseError> {
    let partitions = vec![OffsetCommitRequestPartition::default().with_committed_offset(0)];
    let request = OffsetCommitRequest::default()
        .with_group_id(text(GROUP))
        .with_member_id(member.member_id.clone())
        .with_generation_id_or_member_epoch(member.generation_id)
        .with_topics(vec![OffsetCommitRequestTopic::default().with_name(text("orders")).with_partitions(partitions)]);
    ResponseError::try_from_code(Wire::to(broker).call(7, &request).topics[0].partitions[0].error_code)
}

#[test]
fn kcat_and_native_members_take_turns_on_the_same_offsets_and_never_mix() {
    let cluster = Cluster::dev();
    let as_kcat = |flags: &str| kcat(&cluster, &format!("-G {GROUP} -X auto.offset.reset=earliest {flags} orders"));
    let natively = |flags: &[&str]| {
        let mut command = cluster.cli(&["consume", "orders", "--group", GROUP]);
        command.args(flags);
        command
    };
    // `dev` creates the topic.
    produce(&cluster, "-t orders", "a\nb\n");
    assert_eq!(run(&mut as_kcat("-e")).success().text(), "a\nb\n");
    produce(&cluster, "-t orders", "c\n");
    assert_eq!(run(&mut natively(&["--until-end"])).success().text(), "c\n");
    produce(&cluster, "-t orders", "d\n");

    let mut member = Process::start(&mut as_kcat("-u -X client.id=invoices"));
    assert_eq!(member.wait_for_stdout("\n"), "d\n");
    assert!(run(&mut cluster.cli(&["group", "describe", GROUP])).success().text().contains("invoices"));
    run(&mut natively(&[])).failure(1, &["Kafka and native members"]);
    member.signal(rustix::process::Signal::INT);
    member.wait().success();

    let _native = Process::start(&mut natively(&[]));
    wait_until("the native member", || member_count(&cluster) == 1);
    let refused = join(&mut Wire::to(cluster.broker()), "", 600_000);
    assert_eq!(refused.error_code, ResponseError::InconsistentGroupProtocol.code());
}

#[test]
fn any_broker_fences_a_commit_and_a_dead_member_expires_under_a_new_coordinator() {
    let cluster = Cluster::start(1, 1, 3);
    cluster.create_topic("orders", json!({"replicas": 1}));
    let first = coordinator(&cluster);
    let other = cluster.brokers.iter().find(|broker| broker.address != first.address).unwrap();
    assert_eq!(join(&mut Wire::to(other), "", 600_000).error_code, ResponseError::NotCoordinator.code());
    let earlier = join(&mut Wire::to(first), "", 600_000);
    let later = join(&mut Wire::to(first), &earlier.member_id, 600_000);
    assert_eq!([commit(other, &earlier), commit(other, &later)], [Some(ResponseError::IllegalGeneration), None]);

    join(&mut Wire::to(first), &later.member_id, 2_000);
    first.kill();
    wait_until("the member to expire", || member_count(&cluster) == 0);
    assert_eq!(commit(other, &later), Some(ResponseError::UnknownMemberId));

    let partitions = vec![OffsetDeleteRequestPartition::default()];
    let topics = vec![OffsetDeleteRequestTopic::default().with_name(text("orders")).with_partitions(partitions)];
    let offset = || other.get("/v1/topics/orders/partitions/0/offsets/billing").status;
    assert_eq!(offset(), 200);
    let deleted =
        Wire::to(other).call(0, &OffsetDeleteRequest::default().with_group_id(text(GROUP)).with_topics(topics));
    assert_eq!((deleted.error_code, offset()), (0, 404));
}

#[test]
fn while_metadata_is_down_a_member_stays_and_its_commit_is_to_be_tried_again() {
    let cluster = Cluster::start(1, 1, 1);
    cluster.create_topic("orders", json!({"replicas": 1}));
    let mut wire = Wire::to(cluster.broker());
    let member = join(&mut wire, "", 600_000);
    cluster.metadata[0].kill();
    assert_eq!(commit(cluster.broker(), &member), Some(ResponseError::CoordinatorLoadInProgress));
    let heartbeat = HeartbeatRequest::default().with_group_id(text(GROUP)).with_member_id(member.member_id.clone());
    assert_eq!(wire.call(3, &heartbeat.with_generation_id(member.generation_id)).error_code, 0);
    cluster.metadata[0].restart();
    wait_until("the commit", || commit(cluster.broker(), &member).is_none());
}

#[test]
fn an_idempotent_producer_and_a_group_of_three_lose_repeat_and_reorder_nothing_while_brokers_are_killed() {
    let cluster = Cluster::start(1, 3, 3);
    cluster.create_topic("orders", json!({"partitions": 6}));
    let mut clients = Process::start(&mut python(&cluster, "through_failures", "run"));
    // It prints a line whenever every partition has got further, for the producer and for the group.
    let mut wait_for_progress = || {
        let seen = clients.stdout().lines().count();
        wait_until("the clients to get on", || !clients.is_running() || clients.stdout().lines().count() > seen + 1);
    };
    wait_for_progress();
    for round in 0..6 {
        let victim = if round % 2 == 0 { coordinator(&cluster) } else { cluster.owner("orders", round) };
        victim.kill();
        wait_for_progress();
        victim.restart();
        wait_for_progress();
    }
    drop(clients.stdin());
    let sent: u64 = clients.wait().success().text().lines().last().unwrap().parse().unwrap();

    for partition in 0..6 {
        let stored =
            messages(&cluster, "orders", partition).into_iter().map(|read| read["body"].as_str().unwrap().parse());
        assert!(stored.eq((0..sent).map(Ok::<u64, _>)), "partition {partition}");
    }
    let partitions = described(&cluster)["partitions"].take();
    assert!((0..6).all(|number| partitions[number]["committed"] == sent), "{partitions}");
}

#[test]
fn the_python_example_publishes_and_consumes() {
    let cluster = Cluster::dev();
    let mut example = Command::new(tool("python"));
    example.arg(in_repository("examples/python/kafka_clients.py")).args(["--bootstrap", &cluster.bootstrap()]);
    assert!(run(&mut example).success().text().starts_with("partition 0 offset 0: placed\n"));
    assert!(run(&mut example).success().text().ends_with("partition 0 offset 5: shipped\n"));
}
