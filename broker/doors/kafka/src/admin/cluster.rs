//! What the cluster is, and what it speaks.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, BrokerId, DescribeClusterRequest, DescribeClusterResponse,
};
use tidelog_broker_engine::access::Use;

use crate::brokers::{self, with_address};
use crate::request::Header;
use crate::{Door, operations, text};

/// With their levels: groups may use the consumer protocol, there are share groups, and transactions may use KIP-890.
const FEATURES: [(&str, i16); 3] = [("group.version", 1), ("share.version", 1), ("transaction.version", 2)];

/// The kind of endpoint that brokers are.
const BROKERS: i8 = 1;

/// The answer, and the header that it goes under.
pub(crate) fn api_versions(door: &Door, header: Header, request: &ApiVersionsRequest) -> (Header, ApiVersionsResponse) {
    // The address has passed to another broker since the client heard of it.
    let is_misrouted = request.cluster_id.as_ref().is_some_and(|meant| {
        meant.as_str() != door.services.catalogs.current().counters().cluster.to_string()
            || BrokerId(request.node_id) != BrokerId::from(door.id)
    });
    if is_misrouted {
        return (header, ApiVersionsResponse::default().with_error_code(ResponseError::RebootstrapRequired.code()));
    }
    let (header, response) = header.api_versions();
    let supported = FEATURES.map(|(name, level)| {
        SupportedFeatureKey::default().with_name(name.into()).with_min_version(level).with_max_version(level)
    });
    let finalized = FEATURES.map(|(name, level)| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    });
    let response = response.with_supported_features(supported.into()).with_finalized_features_epoch(0);
    (header, response.with_finalized_features(finalized.into()))
}

pub(crate) async fn describe(door: &Door, request: &DescribeClusterRequest) -> DescribeClusterResponse {
    if request.endpoint_type != BROKERS {
        let response = DescribeClusterResponse::default().with_error_code(ResponseError::MismatchedEndpointType.code());
        return response.with_error_message(Some(text("only brokers speak Kafka's protocol")));
    }
    let catalog = door.latest_view(Use::See).await.catalog;
    let brokers = brokers::all(&catalog);
    let listed =
        brokers.iter().map(|it| with_address!(DescribeClusterBroker::default().with_broker_id(it.id.into()), it));
    let allowed = request.include_cluster_authorized_operations.then(|| operations::on_cluster(&door.caller));
    DescribeClusterResponse::default()
        .with_cluster_id(text(catalog.counters().cluster))
        .with_controller_id(brokers::controller(door, &brokers))
        .with_brokers(listed.collect())
        .with_cluster_authorized_operations(allowed.unwrap_or(operations::NOT_ASKED))
}
