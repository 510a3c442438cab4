//! Steps that change and describe topics, their settings and the cluster.

use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::side::{Side, TOPIC};
use crate::kafka::wire::text;

/// Settings with values that Kafka takes, and then one that it does not. None makes a message go while the test runs.
const SETTINGS: [(&str, &[&str]); 17] = [
    ("cleanup.policy", &["delete", "compact", "compact,delete", "delete, compact", "shred"]),
    ("retention.ms", &["-1", "86400000", "9223372036854775807", "-2"]),
    ("retention.bytes", &["-1", "1073741824", "many"]),
    ("segment.bytes", &["52428800", "13"]),
    ("segment.ms", &["600000", "9223372036854775807", "0"]),
    ("delete.retention.ms", &["0", " 1000", "-1"]),
    ("min.compaction.lag.ms", &["0", "60000", "-1"]),
    ("max.compaction.lag.ms", &["600000", "9223372036854775807", "0"]),
    ("min.cleanable.dirty.ratio", &["0.01", "1.0", "1.5"]),
    ("message.timestamp.type", &["CreateTime", "LogAppendTime", "createtime"]),
    ("message.timestamp.before.max.ms", &["86400000", "9223372036854775807", "-1"]),
    ("message.timestamp.after.max.ms", &["60000", "-1"]),
    ("max.message.bytes", &["1000", "2000000", "2147483648"]),
    ("min.insync.replicas", &["1", "0"]),
    ("preallocate", &["false", "no"]),
    ("index.interval.bytes", &["8192", "-1"]),
    ("no.such.setting", &["1", "1"]),
];

fn setting(side: &mut Side) -> (StrBytes, Option<StrBytes>) {
    let (name, values) = side.pick(&SETTINGS);
    let (name, values) = side.mostly((name, values), &SETTINGS[..1]);
    let usual = side.pick(&values[..values.len() - 1]);
    (text(name), Some(text(side.mostly(usual, &values[values.len() - 1..]))))
}

pub(super) fn create(side: &mut Side) {
    let (version, partitions) = (side.version::<CreateTopicsRequest>(), side.pick(&[-1, 2, 2, 3]));
    let mut topic = create_topics_request::CreatableTopic::default().with_name(side.topic());
    match side.mostly(0, &[1, 2, 3]) {
        3 => {
            let assignment =
                create_topics_request::CreatableReplicaAssignment::default().with_broker_ids(vec![BrokerId(1)]);
            (topic.num_partitions, topic.replication_factor) = (side.pick(&[-1, -1, 2]), -1);
            topic.assignments =
                [0, side.pick(&[1, 1, 2])].map(|number| assignment.clone().with_partition_index(number)).into();
        }
        1 => (topic.num_partitions, topic.replication_factor) = (0, 1),
        2 => (topic.num_partitions, topic.replication_factor) = (1, side.pick(&[0, -2, 3])),
        _ => {
            (topic.num_partitions, topic.replication_factor) = (partitions, side.pick(&[-1, 1]));
            let settings = std::collections::BTreeMap::from_iter((0..side.pick(&[0, 1, 3])).map(|_| setting(side)));
            let config = |(name, value)| {
                create_topics_request::CreatableTopicConfig::default().with_name(name).with_value(value)
            };
            topic.configs = settings.into_iter().map(config).collect();
        }
    }
    let topics = vec![topic; side.mostly(1, &[2])];
    let request = CreateTopicsRequest::default().with_topics(topics).with_validate_only(side.one_in(8));
    side.change(version, &request);
}

pub(super) fn delete(side: &mut Side) {
    let (version, name) = (side.version::<DeleteTopicsRequest>(), side.topic());
    let (request, state) =
        (DeleteTopicsRequest::default().with_timeout_ms(30_000), delete_topics_request::DeleteTopicState::default());
    let request = match version {
        6.. if side.one_in(2) => request.with_topics(vec![state.with_topic_id(side.id(&name))]),
        6.. => request.with_topics(vec![state.with_name(Some(name))]),
        _ => request.with_topic_names(vec![name]),
    };
    side.change(version, &request);
}

pub(super) fn grow(side: &mut Side) {
    let topic =
        create_partitions_request::CreatePartitionsTopic::default().with_name(side.topic()).with_assignments(None);
    let request = CreatePartitionsRequest::default().with_topics(vec![topic.with_count(side.pick(&[0, 2, 3, 4]))]);
    let (version, request) = (side.version::<CreatePartitionsRequest>(), request.with_validate_only(side.one_in(4)));
    side.change(version, &request.with_timeout_ms(30_000));
}

pub(super) fn alter(side: &mut Side) {
    let (topic, (name, value), validate_only) = (side.topic(), setting(side), side.one_in(8));
    if side.one_in(5) {
        let config = alter_configs_request::AlterableConfig::default().with_name(name).with_value(value);
        let resource =
            alter_configs_request::AlterConfigsResource::default().with_resource_type(TOPIC).with_configs(vec![config]);
        let request = AlterConfigsRequest::default().with_resources(vec![resource.with_resource_name(topic.0.clone())]);
        let version = side.version::<AlterConfigsRequest>();
        side.change(version, &request.with_validate_only(validate_only));
    } else {
        let config = incremental_alter_configs_request::AlterableConfig::default().with_name(name).with_value(value);
        let configs = vec![config.with_config_operation(side.pick(&[0, 0, 0, 1, 2, 3])); side.mostly(1, &[2])];
        let resource = incremental_alter_configs_request::AlterConfigsResource::default().with_resource_type(TOPIC);
        let resource = resource.with_resource_name(topic.0.clone()).with_configs(configs);
        let (version, request) =
            (side.version::<IncrementalAlterConfigsRequest>(), IncrementalAlterConfigsRequest::default());
        side.change(version, &request.with_resources(vec![resource]).with_validate_only(validate_only));
    }
    settings_of(side, topic);
}

pub(super) fn describe_settings(side: &mut Side) {
    let topic = side.topic();
    settings_of(side, topic);
}

fn settings_of(side: &mut Side, topic: TopicName) {
    let keys = side.one_in(4).then(|| vec![text("segment.ms"), text("no.such.setting")]);
    let resource = describe_configs_request::DescribeConfigsResource::default()
        .with_resource_type(TOPIC)
        .with_resource_name(topic.0);
    let version = side.version::<DescribeConfigsRequest>();
    side.call(version, &DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(keys)]));
}

pub(super) fn describe(side: &mut Side) {
    let names = std::collections::BTreeSet::from([side.topic(), side.topic()]);
    if side.one_in(3) {
        let topics =
            names.into_iter().map(|name| describe_topic_partitions_request::TopicRequest::default().with_name(name));
        let request = DescribeTopicPartitionsRequest::default().with_topics(topics.collect());
        let mut request = request.with_response_partition_limit(side.pick(&[1, 2, 2_000]));
        if let Some(next) = side.call(0, &request).next_cursor {
            let cursor = describe_topic_partitions_request::Cursor::default().with_topic_name(next.topic_name);
            request.cursor = Some(cursor.with_partition_index(next.partition_index));
            side.call(0, &request);
        }
        return;
    }
    // Earlier versions create what they ask for, and Kafka does that in the background.
    let version = side.version::<MetadataRequest>().max(4);
    let by_id = version >= 12 && side.one_in(3);
    let topics = names.into_iter().map(|name| match metadata_request::MetadataRequestTopic::default() {
        topic if by_id => topic.with_name(None).with_topic_id(side.id(&name)),
        topic => topic.with_name(Some(name)),
    });
    let request = MetadataRequest::default().with_topics(Some(topics.collect())).with_allow_auto_topic_creation(false);
    let request = request.with_include_topic_authorized_operations(version >= 8 && side.one_in(2));
    side.call(version, &request);
}

pub(super) fn describe_cluster(side: &mut Side) {
    let version = side.version::<DescribeClusterRequest>();
    let endpoint_type = if version > 0 { side.mostly(1, &[2]) } else { 1 };
    side.call(version, &DescribeClusterRequest::default().with_endpoint_type(endpoint_type));
    let version = side.version::<ApiVersionsRequest>();
    side.call(
        version,
        &ApiVersionsRequest::default().with_client_software_name(text("judge")).with_client_software_version(text("1")),
    );
    let any = DescribeAclsRequest::default().with_resource_type_filter(1).with_operation(1).with_permission_type(1);
    side.call(3, &any);
    side.call(1, &DescribeClientQuotasRequest::default());
    side.call(0, &ListPartitionReassignmentsRequest::default());
}
