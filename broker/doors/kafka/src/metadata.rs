//! Tells clients where things are: brokers, the leaders of partitions, and the coordinators of groups and transactions.

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, FindCoordinatorRequest, FindCoordinatorResponse, MetadataRequest, MetadataResponse,
};
use kafka_protocol::protocol::StrBytes;
use tidelog_broker_engine::access::{Use, rules};
use tidelog_broker_engine::services::transactions::Transactions;
use tidelog_metadata::{Catalog, Partition, Topic};
use tidelog_proto::check_name;

use super::brokers::{self, Broker, Placement, Placements, with_address};
use super::refusal::{self, Refusal, Refused};
use super::view::{Named, View, topic_id};
use super::{Door, groups, operations, text, transactions};

/// What FindCoordinator asks about.
const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;

pub(super) const NOBODY: BrokerId = BrokerId(-1);

pub(super) async fn describe(door: &Door, request: MetadataRequest, version: i16) -> MetadataResponse {
    // Version 0 has no null, and means all topics by none.
    let asked = request.topics.as_ref().filter(|topics| version > 0 || !topics.is_empty());
    let asked: Option<BTreeSet<_>> = asked.map(|topics| {
        topics.iter().map(|it| Named::of(it.name.as_ref().map_or("", |name| name.as_str()), it.topic_id)).collect()
    });
    let mut view = door.latest_view(Use::See).await;
    if request.allow_auto_topic_creation && door.services.topics.creates_on_publish {
        for named in asked.iter().flatten() {
            if let Named::Name(name) = *named
                && refusal::is(&find(&view, *named), ResponseError::UnknownTopicOrPartition)
                && door.caller.may(rules::PUBLISH.on(name))
            {
                drop(door.services.topics.for_publishing(&door.caller, name).await);
                view.catalog = door.services.catalogs.current();
            }
        }
    }

    let (catalog, placements) = (&*view.catalog, Placements::new(&view.catalog));
    let asked = asked.unwrap_or_else(|| door.caller.topics_in(catalog).map(|topic| Named::Name(&topic.name)).collect());
    let topics = asked.into_iter().map(|named| {
        let described = match (find(&view, named), named) {
            (Ok(topic), _) => describe_topic(catalog, &placements, topic),
            (refused, Named::Name(name)) => refused_topic(&refused).with_name(Some(text(name))),
            // Before version 12, a name must not be null.
            (refused, Named::Id(id)) => {
                refused_topic(&refused).with_name((version < 12).then(|| text(""))).with_topic_id(id)
            }
        };
        let name = described.name.as_ref().filter(|_| request.include_topic_authorized_operations);
        let allowed = name.map_or(operations::NOT_ASKED, |name| operations::on_topic(&door.caller, name));
        described.with_topic_authorized_operations(allowed)
    });
    let brokers = &placements.brokers;
    let listed =
        brokers.iter().map(|it| with_address!(MetadataResponseBroker::default().with_node_id(it.id.into()), it));
    let allowed = request.include_cluster_authorized_operations.then(|| operations::on_cluster(&door.caller));
    MetadataResponse::default()
        .with_cluster_id(Some(text(catalog.counters().cluster)))
        .with_controller_id(brokers::controller(door, brokers))
        .with_brokers(listed.collect())
        .with_topics(topics.collect())
        .with_cluster_authorized_operations(allowed.unwrap_or(operations::NOT_ASKED))
}

/// Only a description tells a name that no topic can have from one that none has.
pub(super) fn find<'a>(view: &'a View, named: Named) -> Refused<&'a Arc<Topic>> {
    let found = view.topic(named);
    if let (Named::Name(name), Err(refusal)) = (named, &found)
        && refusal.error != ResponseError::TopicAuthorizationFailed
    {
        check_name("topic", name).map_err(|error| Refusal::new(ResponseError::InvalidTopicException, error))?;
    }
    found
}

/// A topic's partitions, in order of number.
pub(super) fn partitions_of<'a>(catalog: &'a Catalog, topic: &'a Topic) -> impl Iterator<Item = &'a Partition> {
    topic.partitions.iter().take(topic.settings.partitions as usize).filter_map(|id| catalog.partition(*id))
}

fn refused_topic(refused: &Refused<&Arc<Topic>>) -> MetadataResponseTopic {
    MetadataResponseTopic::default().with_error_code(refusal::code(refused))
}

fn describe_topic(catalog: &Catalog, placements: &Placements, topic: &Topic) -> MetadataResponseTopic {
    let partitions = partitions_of(catalog, topic).map(|partition| {
        let Placement { leader, replicas, in_sync } = placements.of(partition, topic.settings.replicas);
        MetadataResponsePartition::default()
            .with_partition_index(partition.number as i32)
            .with_error_code(leader.map_or(ResponseError::LeaderNotAvailable.code(), |_| 0))
            .with_leader_id(leader.unwrap_or(NOBODY))
            .with_leader_epoch(brokers::leader_epoch(partition))
            .with_replica_nodes(replicas)
            .with_isr_nodes(in_sync)
    });
    MetadataResponseTopic::default()
        .with_name(Some(text(&topic.name)))
        .with_topic_id(topic_id(catalog, topic.id))
        .with_partitions(partitions.collect())
}

pub(super) async fn find_coordinators(
    door: &Door,
    request: FindCoordinatorRequest,
    version: i16,
) -> FindCoordinatorResponse {
    if request.key_type == TRANSACTION {
        // A client stays with the broker that it is told, so that should be the right one from the start.
        drop(
            door.services
                .transactions
                .set_up(&door.caller, request.coordinator_keys.first().unwrap_or(&request.key))
                .await,
        );
    }
    let catalog = door.services.catalogs.current();
    let look_up = |key: StrBytes| {
        let found = coordinator(door, &catalog, request.key_type, &key);
        let answer =
            Coordinator::default().with_error_code(refusal::code(&found)).with_error_message(refusal::message(&found));
        match found {
            Ok(broker) => {
                answer.with_key(key).with_node_id(broker.id.into()).with_host(broker.host()).with_port(broker.port())
            }
            Err(_) => answer.with_key(key).with_node_id(NOBODY).with_port(-1),
        }
    };
    if version >= 4 {
        return FindCoordinatorResponse::default()
            .with_coordinators(request.coordinator_keys.into_iter().map(look_up).collect());
    }
    let Coordinator { node_id, host, port, error_code, error_message, .. } = look_up(request.key);
    let response = FindCoordinatorResponse::default().with_error_code(error_code).with_error_message(error_message);
    response.with_node_id(node_id).with_host(host).with_port(port)
}

/// A name that no group can have gets a coordinator too, which refuses it: clients expect that error from there.
fn coordinator<'a>(door: &Door, catalog: &'a Catalog, kind: i8, name: &str) -> Refused<Broker<'a>> {
    let partition = match kind {
        GROUP => groups::require(door, Use::See, name).map(|()| None)?,
        TRANSACTION => {
            transactions::require(door, Use::See, name).map(|()| Transactions::coordinator(catalog, name))?
        }
        _ => return Err(Refusal::new(ResponseError::InvalidRequest, "only groups and transactions have coordinators")),
    };
    let nobody = || Refusal::new(ResponseError::CoordinatorNotAvailable, "no broker with a Kafka port is up");
    partition.map_or_else(|| brokers::coordinator(catalog, name), |it| brokers::leader(catalog, it)).ok_or_else(nobody)
}
