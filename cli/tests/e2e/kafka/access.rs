//! Every request that the door offers, without a login, after a wrong one and with a token for other topics.

use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::share::Member;
use super::share::requests::{Seat, altering_offsets, deleting_offsets, describing_offsets, one};
use super::wire::{Wire, fetching, one_message, publishing, text};
use crate::harness::run;
use crate::security::{ADMIN, Secured, WRONG};

/// The connection, and the error code of its login.
fn log_in(secured: &Secured, token: &str) -> (Wire, i16) {
    let mut wire = Wire::to(secured.0.broker());
    assert_eq!(wire.call(1, &SaslHandshakeRequest::default().with_mechanism(text("PLAIN"))).error_code, 0);
    let login = SaslAuthenticateRequest::default().with_auth_bytes(format!("\0anyone\0{token}").into());
    let code = wire.call(1, &login).error_code;
    (wire, code)
}

/// Sends a request about `orders` or `billing`, and returns the answer as text unless the connection closes.
fn ask(wire: &mut Wire, key: ApiKey, version: i16, orders: &MetadataResponseTopic) -> Option<String> {
    let id = orders.topic_id;
    fn call<R: Request<Response: std::fmt::Debug>>(wire: &mut Wire, version: i16, request: R) -> Option<String> {
        let id = wire.send(version, &request);
        Some(format!("{:?}", wire.try_receive::<R::Response>(id, version)?))
    }
    /// A `$request` with one element in the list that `$with` sets.
    macro_rules! one {
        ($request:ty, $with:ident, $element:expr) => {
            <$request>::default().$with(vec![$element])
        };
    }
    let (orders, billing) = (|| text::<TopicName>("orders"), || text::<GroupId>("billing"));
    let mut seat = Seat { group: "billing".into(), member: "m".into(), topic: id, epoch: 0 };
    match key {
        ApiKey::ShareGroupHeartbeat => call(wire, version, seat.heartbeat(0, Some("orders"))),
        ApiKey::ShareFetch => call(wire, version, Seat { group: "mail".into(), ..seat }.fetch(1, &[])),
        ApiKey::ShareAcknowledge => call(wire, version, seat.acknowledge(&[one(0, 1)])),
        ApiKey::ShareGroupDescribe => call(wire, version, one!(ShareGroupDescribeRequest, with_group_ids, billing())),
        ApiKey::DescribeShareGroupOffsets => call(wire, version, describing_offsets("billing")),
        ApiKey::AlterShareGroupOffsets => call(wire, version, altering_offsets("mail", "orders", 1)),
        ApiKey::DeleteShareGroupOffsets => call(wire, version, deleting_offsets("billing", "orders")),
        ApiKey::ListConfigResources => call(wire, version, ListConfigResourcesRequest::default()),
        ApiKey::Produce => {
            let mut request = publishing("orders", one_message("forged"));
            request.topic_data[0].topic_id = id;
            call(wire, version, request)
        }
        ApiKey::Fetch => {
            let mut request = fetching("orders", &[0]);
            request.topics[0].topic_id = id;
            call(wire, version, request)
        }
        ApiKey::Metadata => {
            let topic = metadata_request::MetadataRequestTopic::default().with_name(Some(orders()));
            call(wire, version, MetadataRequest::default().with_topics(Some(vec![topic])))
        }
        ApiKey::ListOffsets => {
            let topic = one!(list_offsets_request::ListOffsetsTopic, with_partitions, Default::default());
            call(wire, version, one!(ListOffsetsRequest, with_topics, topic.with_name(orders())))
        }
        ApiKey::DeleteRecords => {
            let topic = one!(delete_records_request::DeleteRecordsTopic, with_partitions, Default::default());
            call(wire, version, one!(DeleteRecordsRequest, with_topics, topic.with_name(orders())))
        }
        ApiKey::CreateTopics => {
            let topic = create_topics_request::CreatableTopic::default().with_name(orders());
            call(wire, version, one!(CreateTopicsRequest, with_topics, topic))
        }
        ApiKey::DeleteTopics => call(
            wire,
            version,
            one!(
                DeleteTopicsRequest,
                with_topics,
                delete_topics_request::DeleteTopicState::default().with_topic_id(id)
            ),
        ),
        ApiKey::CreatePartitions => {
            let topic = create_partitions_request::CreatePartitionsTopic::default().with_name(orders()).with_count(2);
            call(wire, version, one!(CreatePartitionsRequest, with_topics, topic))
        }
        ApiKey::DescribeConfigs => {
            let topic = describe_configs_request::DescribeConfigsResource::default().with_resource_type(2);
            call(wire, version, one!(DescribeConfigsRequest, with_resources, topic.with_resource_name(text("orders"))))
        }
        ApiKey::AlterConfigs => {
            let topic = alter_configs_request::AlterConfigsResource::default().with_resource_type(2);
            call(wire, version, one!(AlterConfigsRequest, with_resources, topic.with_resource_name(text("orders"))))
        }
        ApiKey::IncrementalAlterConfigs => {
            let topic = incremental_alter_configs_request::AlterConfigsResource::default().with_resource_type(2);
            let topic = topic.with_resource_name(text("orders"));
            call(wire, version, one!(IncrementalAlterConfigsRequest, with_resources, topic))
        }
        ApiKey::FindCoordinator => {
            call(wire, version, one!(FindCoordinatorRequest, with_coordinator_keys, text("billing")))
        }
        ApiKey::JoinGroup => {
            let join = JoinGroupRequest::default().with_session_timeout_ms(6_000).with_protocol_type(text("consumer"));
            call(wire, version, join.with_group_id(billing()))
        }
        ApiKey::SyncGroup => call(wire, version, SyncGroupRequest::default().with_group_id(billing())),
        ApiKey::Heartbeat => call(wire, version, HeartbeatRequest::default().with_group_id(billing())),
        ApiKey::LeaveGroup => {
            call(wire, version, one!(LeaveGroupRequest, with_members, Default::default()).with_group_id(billing()))
        }
        ApiKey::OffsetCommit => {
            let topic = one!(offset_commit_request::OffsetCommitRequestTopic, with_partitions, Default::default());
            call(
                wire,
                version,
                one!(OffsetCommitRequest, with_topics, topic.with_topic_id(id)).with_group_id(text("new")),
            )
        }
        ApiKey::OffsetFetch => call(
            wire,
            version,
            one!(
                OffsetFetchRequest,
                with_groups,
                offset_fetch_request::OffsetFetchRequestGroup::default().with_group_id(billing())
            ),
        ),
        ApiKey::OffsetDelete => call(wire, version, OffsetDeleteRequest::default().with_group_id(billing())),
        ApiKey::DescribeGroups => call(wire, version, one!(DescribeGroupsRequest, with_groups, billing())),
        ApiKey::DeleteGroups => call(wire, version, one!(DeleteGroupsRequest, with_groups_names, billing())),
        ApiKey::ListGroups => call(wire, version, ListGroupsRequest::default()),
        ApiKey::InitProducerId => call(wire, version, InitProducerIdRequest::default().with_transactional_id(None)),
        ApiKey::OffsetForLeaderEpoch => {
            let topic =
                one!(offset_for_leader_epoch_request::OffsetForLeaderTopic, with_partitions, Default::default());
            call(wire, version, one!(OffsetForLeaderEpochRequest, with_topics, topic.with_topic(orders())))
        }
        ApiKey::ConsumerGroupHeartbeat => {
            call(wire, version, ConsumerGroupHeartbeatRequest::default().with_group_id(billing()))
        }
        ApiKey::ConsumerGroupDescribe => {
            call(wire, version, one!(ConsumerGroupDescribeRequest, with_group_ids, billing()))
        }
        ApiKey::DescribeTopicPartitions => {
            let topic = describe_topic_partitions_request::TopicRequest::default().with_name(orders());
            call(wire, version, one!(DescribeTopicPartitionsRequest, with_topics, topic))
        }
        ApiKey::DescribeProducers => {
            let topic = one!(describe_producers_request::TopicRequest, with_partition_indexes, 0);
            call(wire, version, one!(DescribeProducersRequest, with_topics, topic.with_name(orders())))
        }
        ApiKey::DescribeCluster => call(wire, version, DescribeClusterRequest::default()),
        ApiKey::DescribeLogDirs => call(wire, version, DescribeLogDirsRequest::default().with_topics(None)),
        ApiKey::ListPartitionReassignments => call(wire, version, ListPartitionReassignmentsRequest::default()),
        ApiKey::DescribeAcls => call(wire, version, DescribeAclsRequest::default()),
        ApiKey::DescribeClientQuotas => call(wire, version, DescribeClientQuotasRequest::default()),
        ApiKey::CreateAcls => call(wire, version, one!(CreateAclsRequest, with_creations, Default::default())),
        ApiKey::DeleteAcls => call(wire, version, one!(DeleteAclsRequest, with_filters, Default::default())),
        ApiKey::AlterClientQuotas => {
            call(wire, version, one!(AlterClientQuotasRequest, with_entries, Default::default()))
        }
        ApiKey::AddPartitionsToTxn => {
            let topic = one!(add_partitions_to_txn_request::AddPartitionsToTxnTopic, with_partitions, 0);
            let request = one!(AddPartitionsToTxnRequest, with_v3_and_below_topics, topic.with_name(orders()));
            call(wire, version, request.with_v3_and_below_transactional_id(text("billing")))
        }
        ApiKey::AddOffsetsToTxn => call(
            wire,
            version,
            AddOffsetsToTxnRequest::default().with_transactional_id(text("billing")).with_group_id(billing()),
        ),
        ApiKey::TxnOffsetCommit => {
            let topic =
                one!(txn_offset_commit_request::TxnOffsetCommitRequestTopic, with_partitions, Default::default());
            let request = one!(TxnOffsetCommitRequest, with_topics, topic.with_name(orders()));
            call(wire, version, request.with_transactional_id(text("billing")).with_group_id(billing()))
        }
        ApiKey::EndTxn => call(wire, version, EndTxnRequest::default().with_transactional_id(text("billing"))),
        ApiKey::ListTransactions => call(wire, version, ListTransactionsRequest::default()),
        ApiKey::DescribeTransactions => {
            call(wire, version, one!(DescribeTransactionsRequest, with_transactional_ids, text("billing")))
        }
        ApiKey::WriteTxnMarkers => {
            let topic = one!(write_txn_markers_request::WritableTxnMarkerTopic, with_partition_indexes, 0);
            let marker = one!(write_txn_markers_request::WritableTxnMarker, with_topics, topic.with_name(orders()));
            call(wire, version, one!(WriteTxnMarkersRequest, with_markers, marker))
        }
        _ => panic!("{key:?} has no request here; add one"),
    }
}

#[test]
fn no_request_lets_a_missing_a_wrong_or_another_topics_token_through() {
    let secured = Secured::with_orders();
    let (other, before) = (secured.token("other --admin other*"), secured.state());
    let offered = Wire::to(secured.0.broker()).call(0, &ApiVersionsRequest::default()).api_keys;
    let mut offered: Vec<_> =
        offered.iter().map(|api| (ApiKey::try_from(api.api_key).unwrap(), api.max_version)).collect();
    offered.retain(|(key, _)| ![ApiKey::ApiVersions, ApiKey::SaslHandshake, ApiKey::SaslAuthenticate].contains(key));
    assert!(offered.len() > 20);
    let topics = log_in(&secured, ADMIN).0.call(13, &MetadataRequest::default().with_topics(None)).topics;
    let orders = topics.iter().find(|topic| topic.name == Some(text("orders"))).unwrap();
    let is_denied =
        |answer: &str| ["29", "30", "31", "53"].iter().any(|code| answer.contains(&format!("error_code: {code},")));

    for &(key, version) in &offered {
        assert_eq!(ask(&mut Wire::to(secured.0.broker()), key, version, orders), None, "{key:?}");
        let (mut refused, code) = log_in(&secured, WRONG);
        assert_eq!((code, ask(&mut refused, key, version, orders)), (58, None), "{key:?}");
        let answer = ask(&mut log_in(&secured, &other).0, key, version, orders).unwrap();
        match key {
            ApiKey::ListGroups
            | ApiKey::ListConfigResources
            | ApiKey::ListTransactions
            | ApiKey::InitProducerId
            | ApiKey::DescribeCluster
            | ApiKey::DescribeLogDirs
            | ApiKey::ListPartitionReassignments => {
                assert!(!answer.contains("billing") && !answer.contains("orders"))
            }
            // Nobody may.
            ApiKey::CreateAcls | ApiKey::DeleteAcls | ApiKey::AlterClientQuotas => {
                assert!(answer.contains("error_code: 44,"))
            }
            _ => assert!(is_denied(&answer), "{key:?}: {answer}"),
        }
    }
    let listed = log_in(&secured, &other).0.call(8, &MetadataRequest::default().with_topics(None));
    assert_eq!((listed.topics, secured.state()), (Vec::new(), before));
    for (key, version) in offered {
        assert!(!is_denied(&ask(&mut log_in(&secured, ADMIN).0, key, version, orders).unwrap()), "{key:?}");
    }
}

#[test]
fn an_old_client_logs_in_too_and_a_revocation_closes_its_connection() {
    let secured = Secured::with_orders();
    let (credentials, mut wire) =
        (format!("\0\0{}", secured.token("reader --consume orders")), Wire::to(secured.0.broker()));
    assert_eq!(wire.call(0, &SaslHandshakeRequest::default().with_mechanism(text("GSSAPI"))).error_code, 33);
    assert_eq!(wire.call(0, &SaslHandshakeRequest::default().with_mechanism(text("PLAIN"))).error_code, 0);
    wire.send_bytes(&[&(credentials.len() as u32).to_be_bytes(), credentials.as_bytes()].concat());
    assert_eq!(wire.next_frame().unwrap(), "");
    assert_eq!(wire.call(11, &fetching("orders", &[0])).responses[0].partitions[0].high_watermark, 1);
    assert_eq!(wire.publish("orders", one_message("forged")).0, 29);

    wire.send(11, &fetching("orders", &[1]).with_max_wait_ms(30_000).with_min_bytes(1));
    run(&mut secured.cli(ADMIN, "token revoke reader")).success();
    assert_eq!(wire.next_frame(), None);
}

#[test]
fn a_member_can_neither_ask_for_nor_assign_another_topic() {
    let secured = Secured::with_orders();
    let mut wire = log_in(&secured, &secured.token("other --consume other")).0;
    let protocol = join_group_request::JoinGroupRequestProtocol::default().with_name(text("range"));
    let subscription = protocol.with_metadata(b"\0\0\0\0\0\x01\0\x06orders\0\0\0\0"[..].into());
    let join = JoinGroupRequest::default().with_session_timeout_ms(6_000).with_protocol_type(text("consumer"));
    assert_eq!(wire.call(5, &join.with_group_id(text("own")).with_protocols(vec![subscription])).error_code, 30);
    let assignment = b"\0\0\0\0\0\x01\0\x06orders\0\0\0\x01\0\0\0\0\0\0\0\0"[..].into();
    let assignment = sync_group_request::SyncGroupRequestAssignment::default().with_assignment(assignment);
    let sync = SyncGroupRequest::default().with_group_id(text("own")).with_assignments(vec![assignment]);
    assert_eq!(wire.call(3, &sync).error_code, 30);
}

#[test]
fn a_tokens_rights_and_rate_are_shown_as_acls_and_a_quota() {
    let secured = Secured::with_orders();
    secured.token("billing --consume eu.* --produce bills --consumer billing:* --max-bytes 1MiB");
    let mut wire = log_in(&secured, ADMIN).0;
    let mut found = |name: Option<&str>| {
        let any = DescribeAclsRequest::default()
            .with_resource_type_filter(1)
            .with_pattern_type_filter(2)
            .with_host_filter(None);
        let filter = any.with_principal_filter(Some(text("User:billing"))).with_operation(3).with_permission_type(1);
        let resources = wire.call(3, &filter.with_resource_name_filter(name.map(text))).resources;
        Vec::from_iter(
            resources.iter().map(|it| format!("{} {} {}", it.resource_type, it.resource_name, it.pattern_type)),
        )
    };
    assert_eq!(found(None), ["2 eu. 4", "3 billing: 4"]);
    assert_eq!([found(Some("eu.orders")).len(), found(Some("bills")).len()], [1, 0]);
    let entries = wire.call(1, &DescribeClientQuotasRequest::default()).entries.unwrap();
    assert_eq!((entries.len(), entries[0].values[0].value), (1, 1_048_576.0));
}

#[test]
fn a_consumer_may_begin_a_share_group_and_gets_no_further_by_it() {
    let secured = Secured::with_orders();
    let member = |token: &str, group| Member::new(log_in(&secured, token).0, group, "m", "orders");
    let reader = secured.token("reader --consume orders --consumer eu/*");
    let (keeper, other) = (secured.token("keeper --admin orders"), secured.token("other --admin other"));
    let (reset, dead_letters) = ("share.auto.offset.reset", "errors.deadletterqueue.topic.name");
    assert_eq!(member(&reader, "eu/1").set(reset, "earliest"), 30);
    assert_eq!([reset, dead_letters].map(|name| member(&keeper, "eu/1").set(name, "earliest")), [0, 30]);
    assert_eq!(member(&reader, "mail").join("orders"), 30);
    let mut own = member(&reader, "eu/1");
    assert_eq!((own.join("orders"), own.fetch(1, &[])), (0, vec!["paid/1".to_owned()]));
    let deleting = DeleteGroupsRequest::default().with_groups_names(vec![text("eu/1")]);
    assert_eq!(own.wire.call(2, &deleting).results[0].error_code, 30);
    assert_eq!(own.wire.call(0, &altering_offsets("eu/1", "orders", 0)).error_code, 30);

    let mut outsider = Member::new(log_in(&secured, ADMIN).0, "eu/1", "m", "orders");
    outsider.wire = log_in(&secured, &other).0;
    assert_eq!([outsider.set(reset, "latest"), outsider.join("other")], [30; 2]);
    assert_eq!(outsider.wire.call(2, &deleting).results[0].error_code, 30);
    assert_eq!(outsider.wire.call(1, &describing_offsets("eu/1")).groups[0].error_code, 30);
    assert_eq!(outsider.wire.call(5, &ListGroupsRequest::default()).groups, []);

    // It could publish through dead letters, and have a say in what `drop_settled` deletes.
    assert_eq!(member(ADMIN, "eu/2").set(dead_letters, "failed"), 0);
    assert_eq!(member(&reader, "eu/2").join("orders"), 29);
    secured.send(ADMIN, "PATCH /v1/topics/orders", r#"{"drop_settled": true}"#).json(200);
    assert_eq!([&reader, &keeper, &reader].map(|token| member(token, "eu/3").join("orders")), [29, 0, 0]);
}
