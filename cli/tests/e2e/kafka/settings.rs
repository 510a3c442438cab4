//! What is set through Kafka's door holds at every door.

use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{CreateTopicsRequest, MetadataRequest};
use serde_json::json;

use super::wire::{Wire, in_sequence, one_message, publishing, text};
use super::{consume, kcat, messages, produce};
use crate::harness::{Cluster, run, wait_until};

fn create(cluster: &Cluster, replicas: i16, configs: &[(&str, &str)]) {
    let configs = configs
        .iter()
        .map(|(name, value)| CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value))));
    let topic =
        CreatableTopic::default().with_name(text("orders")).with_num_partitions(1).with_replication_factor(replicas);
    let request = CreateTopicsRequest::default().with_topics(vec![topic.with_configs(configs.collect())]);
    assert_eq!(Wire::to(cluster.broker()).call(7, &request).topics[0].error_code, 0);
}

#[test]
fn the_time_of_appending_is_told_to_the_producer_and_to_every_reader() {
    let cluster = Cluster::dev();
    create(&cluster, 1, &[("message.timestamp.type", "LogAppendTime")]);
    let answer = Wire::to(cluster.broker()).call(12, &publishing("orders", one_message("dated 1970")));
    let time = answer.responses[0].partition_responses[0].log_append_time_ms;
    assert!(time > 1_700_000_000_000);
    assert_eq!(consume(&cluster, "-t orders -f %T"), time.to_string());
    assert_eq!(messages(&cluster, "orders", 0)[0]["timestamp"], json!(tidelog_proto::Timestamp(time).to_string()));
}

#[test]
fn bounds_on_size_and_time_hold_for_rest_too() {
    let cluster = Cluster::dev();
    create(&cluster, 1, &[("max.message.bytes", "100"), ("message.timestamp.after.max.ms", "60000")]);
    let refusal = |message, status| {
        cluster.broker().post("/v1/topics/orders/messages", message).json(status)["error"]["code"].take()
    };
    assert_eq!(refusal(json!({"body": "x".repeat(101)}), 413), "too_large");
    assert_eq!(refusal(json!({"body": "", "timestamp": "2099-01-01T00:00:00Z"}), 400), "invalid_timestamp");
    assert_eq!(messages(&cluster, "orders", 0).len(), 0);
}

#[test]
fn a_topic_that_is_compacted_and_deleted_loses_old_values_first_and_all_in_the_end() {
    let cluster = Cluster::dev();
    create(
        &cluster,
        1,
        &[("cleanup.policy", "compact,delete"), ("retention.ms", "3600000"), ("max.compaction.lag.ms", "100")],
    );
    produce(&cluster, "-t orders -K:", "k:old\nk:new\n");
    wait_until("compaction", || consume(&cluster, "-t orders") == "new\n");
    run(&mut cluster.cli(&["topic", "alter", "orders", "--retention", "1s"])).success();
    wait_until("retention", || consume(&cluster, "-t orders").is_empty());
}

#[test]
fn a_partition_shows_as_many_replicas_as_it_has_copies_and_as_many_in_sync_as_bookies_are_up() {
    let cluster = Cluster::start(1, 3, 2);
    create(&cluster, 2, &[]);
    let shown = || {
        let mut described = Wire::to(cluster.broker()).call(13, &MetadataRequest::default().with_topics(None));
        let partition = described.topics.remove(0).partitions.remove(0);
        assert_eq!(partition.isr_nodes[0], partition.leader_id);
        (partition.replica_nodes.len(), partition.isr_nodes.len())
    };
    assert_eq!(shown(), (3, 3));
    cluster.bookies[0].kill();
    wait_until("a copy to be missed", || shown() == (3, 2));
}

#[test]
fn a_broker_can_be_told_to_create_topics_on_first_use() {
    let cluster = Cluster::plan(1, 3, 1).with_flag("broker", "--default-partitions", "4");
    let cluster = cluster.with_variables(vec![("TIDELOG_CREATE_TOPICS", "true".to_owned())]).started();
    let asked = vec![MetadataRequestTopic::default().with_name(Some(text("new")))];
    let described = Wire::to(cluster.broker()).call(13, &MetadataRequest::default().with_topics(Some(asked)));
    assert_eq!(described.topics[0].partitions.len(), 4);
    cluster.broker().post("/v1/topics/other/messages", json!({"body": "a", "partition": 3})).json(201);
}

#[test]
fn an_idempotent_producer_goes_on_in_a_topic_that_is_created_again() {
    let cluster = Cluster::dev();
    let mut wire = Wire::to(cluster.broker());
    create(&cluster, 1, &[]);
    assert_eq!(wire.publish("orders", in_sequence(0)), (0, 0));
    run(&mut cluster.cli(&["topic", "delete", "orders"])).success();
    create(&cluster, 1, &[]);
    // Only a resend shows that no earlier batch is under way.
    assert_eq!(
        [1, 2, 1, 2].map(|sequence| wire.publish("orders", in_sequence(sequence))),
        [(6, -1), (6, -1), (0, 0), (0, 1)]
    );
}

#[test]
fn a_groups_name_stays_text_at_every_door() {
    let (cluster, name) = (Cluster::dev(), r#"eu/"a\b", @c: d?"#);
    create(&cluster, 1, &[]);
    produce(&cluster, "-t orders", "paid\n");
    run(kcat(&cluster, "-e -q -X auto.offset.reset=earliest -G").args([name, "orders"])).success();
    let described = cluster.broker().get("/v1/groups/eu%2F%22a%5Cb%22%2C%20%40c%3A%20d%3F").json(200);
    assert_eq!((&described["name"], &described["partitions"][0]["committed"]), (&json!(name), &json!(1)));
    let series = r#"tidelog_group_members{group="eu/\"a\\b\", @c: d?"} "#;
    wait_until("its gauge", || cluster.broker().get("/metrics").text.contains(series));
    run(&mut cluster.cli(&["group", "delete", name])).success();
}
