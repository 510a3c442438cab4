//! Tells clients where things are: brokers, the leaders of partitions, and the coordinators of groups.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, FindCoordinatorRequest, FindCoordinatorResponse, MetadataRequest, MetadataResponse, TopicName,
};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_metadata::{Catalog, Partition};

use super::brokers::{self, Broker};
use super::refusal::{self, Refusal, Refused};
use super::view::View;
use super::{Door, groups, text};

/// What FindCoordinator asks about, unless it is a transaction.
const GROUP: i8 = 0;

pub(super) async fn describe(door: &Door, request: MetadataRequest, version: i16) -> MetadataResponse {
    // Version 0 has no null, and means all topics by none.
    let asked = request.topics.filter(|topics| version > 0 || !topics.is_empty());
    let asked: Option<BTreeSet<_>> = asked.map(|topics| topics.into_iter().filter_map(|topic| topic.name).collect());
    let mut view = door.latest_view(Use::See).await;
    if request.allow_auto_topic_creation && door.services.topics.creates_on_publish {
        for name in asked.iter().flatten() {
            if view.topic(name).is_err_and(|refusal| refusal.error == ResponseError::UnknownTopicOrPartition)
                && door.caller.may(rules::PUBLISH.on(name))
            {
                drop(door.services.topics.for_publishing(&door.caller, name).await);
                view.catalog = door.services.catalogs.current();
            }
        }
    }

    let names = asked.unwrap_or_else(|| door.caller.topics_in(&view.catalog).map(|topic| text(&topic.name)).collect());
    let brokers = brokers::all(&view.catalog);
    MetadataResponse::default()
        .with_cluster_id(Some(text(view.catalog.counters().cluster)))
        // Any broker serves any administrative request.
        .with_controller_id(brokers.first().map_or(door.id, |broker| broker.id).into())
        .with_brokers(brokers.iter().map(describe_broker).collect())
        .with_topics(names.into_iter().map(|name| describe_topic(&view, name)).collect())
}

fn describe_broker(broker: &Broker) -> MetadataResponseBroker {
    let (host, port) = broker.host_and_port();
    let rack = Some(&broker.node.zone).filter(|zone| !zone.is_empty()).map(text);
    MetadataResponseBroker::default()
        .with_node_id(broker.id.into())
        .with_host(text(host))
        .with_port(port)
        .with_rack(rack)
}

fn describe_topic(view: &View, name: TopicName) -> MetadataResponseTopic {
    let topic = view.topic(&name);
    let ids = topic.iter().flat_map(|topic| topic.partitions.iter().take(topic.settings.partitions as usize));
    let partitions = ids.filter_map(|id| view.catalog.partition(*id));
    MetadataResponseTopic::default()
        .with_error_code(refusal::code(&topic))
        .with_partitions(partitions.map(|partition| describe_partition(&view.catalog, partition)).collect())
        .with_name(Some(name))
}

/// Copies are on bookies, which clients never see, so the leader is listed as the only replica. It has no epoch either:
/// clients use that to detect a log that was cut back, and a confirmed message is never taken back.
fn describe_partition(catalog: &Catalog, partition: &Partition) -> MetadataResponsePartition {
    let described = MetadataResponsePartition::default().with_partition_index(partition.number as i32);
    match brokers::leader(catalog, partition).map(|leader| BrokerId::from(leader.id)) {
        Some(leader) => described.with_leader_id(leader).with_replica_nodes(vec![leader]).with_isr_nodes(vec![leader]),
        None => described.with_leader_id(BrokerId(-1)).with_error_code(ResponseError::LeaderNotAvailable.code()),
    }
}

pub(super) fn find_coordinator(door: &Door, request: &FindCoordinatorRequest) -> FindCoordinatorResponse {
    let catalog = door.services.catalogs.current();
    let found = coordinator(door, &catalog, request);
    let response = FindCoordinatorResponse::default()
        .with_error_code(refusal::code(&found))
        .with_error_message(refusal::message(&found));
    let Ok(broker) = found else { return response.with_node_id(BrokerId(-1)).with_port(-1) };
    let (host, port) = broker.host_and_port();
    response.with_node_id(broker.id.into()).with_host(text(host)).with_port(port)
}

fn coordinator<'a>(door: &Door, catalog: &'a Catalog, request: &FindCoordinatorRequest) -> Refused<Broker<'a>> {
    if request.key_type != GROUP {
        return Err(Refusal::no_transactions());
    }
    groups::require(door, Use::See, &request.key)?;
    groups::check_group(&request.key)?;
    let nobody = || Refusal::new(ResponseError::CoordinatorNotAvailable, "no broker with a Kafka port is up");
    brokers::coordinator(catalog, &request.key).ok_or_else(nobody)
}
