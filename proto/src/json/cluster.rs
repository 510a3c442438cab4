//! Reads requests about the cluster, and writes its state.

use serde::Serialize;
use utoipa::ToSchema;

use super::read::Json;
use super::write::unless_empty;
use crate::wire::v1;
use crate::{Error, Result};

/// The id and the address of the metadata node that takes a member's place.
pub fn parse_replacement(body: &[u8]) -> Result<(u64, String)> {
    let incomplete = || Error::invalid(r#"name the new node, as in {"id": 4, "address": "HOST:PORT"}"#);
    let [id, address] = Json::document(body)?.ok_or_else(incomplete)?.fields(["id", "address"])?;
    let (id, address) = id.read(Json::count)?.zip(address.read(Json::text)?).ok_or_else(incomplete)?;
    Ok((id, address.into_owned()))
}

/// The cluster and its nodes.
pub fn cluster(cluster: &v1::GetClusterResponse) -> impl Serialize + '_ {
    ClusterJson {
        id: &cluster.id,
        healthy: cluster.problems.is_empty(),
        problems: &cluster.problems,
        topics: cluster.topics,
        partitions: cluster.partitions,
        missing_copies: cluster.missing_copies,
        unwritable_topics: cluster.unwritable_topics,
        format: cluster.format,
        store: cluster.store.as_ref().map(|store| {
            let &v1::Store { ref url, objects, tiered_bytes, lag_segments, lag_bytes, .. } = store;
            StoreJson { url, objects, tiered_bytes, lag_segments, lag_bytes }
        }),
        nodes: cluster.nodes.iter().map(node).collect(),
    }
}

/// What brokers have served.
pub fn traffic(traffic: &v1::GetTrafficResponse) -> impl Serialize + '_ {
    let brokers = traffic.brokers.iter().map(|broker| {
        let &v1::Traffic { ref id, ref address, published_messages, published_bytes, read_bytes, ref latency_counts } =
            broker;
        BrokerTraffic { id, address, published_messages, published_bytes, read_bytes, latency_counts }
    });
    TrafficJson { latency_bounds_seconds: &traffic.latency_bounds_seconds, brokers: brokers.collect() }
}

/// What a topic has lost, and whether it has been reopened.
pub fn reopening(answer: &v1::ReopenTopicResponse) -> impl Serialize + '_ {
    let losses = answer
        .losses
        .iter()
        .map(|loss| serde_json::json!({ "partition": loss.partition, "start": loss.start, "end": loss.end }));
    serde_json::json!({ "losses": Vec::from_iter(losses), "statement": answer.statement, "reopened": answer.reopened })
}

#[derive(Serialize, ToSchema)]
#[schema(as = Cluster)]
pub(super) struct ClusterJson<'a> {
    id: &'a str,
    healthy: bool,
    problems: &'a [String],
    topics: u32,
    partitions: u32,
    missing_copies: u64,
    /// The topics that take no publishes, because too many bookies are down or full.
    unwritable_topics: u32,
    format: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    store: Option<StoreJson<'a>>,
    nodes: Vec<NodeJson<'a>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Store)]
pub(super) struct StoreJson<'a> {
    url: &'a str,
    objects: u64,
    tiered_bytes: u64,
    lag_segments: u64,
    lag_bytes: u64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Node)]
pub(super) struct NodeJson<'a> {
    id: &'a str,
    role: &'static str,
    address: &'a str,
    state: &'a str,
    version: Option<&'a str>,
    safe_to_restart: bool,
    #[serde(flatten)]
    details: RoleDetails<'a>,
}

/// A bookie has the fields up to `free_bytes`, and a broker `zone` and those after it.
#[derive(Serialize, ToSchema)]
#[schema(as = NodeDetails)]
struct RoleDetails<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    zone: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    segments: Option<u64>,
    /// Null while the bookie does not report.
    #[serde(skip_serializing_if = "Option::is_none")]
    used_bytes: Option<Option<u64>>,
    /// Null while the bookie does not report.
    #[serde(skip_serializing_if = "Option::is_none")]
    free_bytes: Option<Option<u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    client_address: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    partitions: Option<u32>,
}

impl v1::Role {
    /// As REST, metrics and the command line have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Metadata => "metadata",
            Self::Bookie => "bookie",
            Self::Broker => "broker",
        }
    }
}

fn node(node: &v1::Node) -> NodeJson<'_> {
    let (is_bookie, is_broker) = (node.role() == v1::Role::Bookie, node.role() == v1::Role::Broker);
    let space = |size_bytes| is_bookie.then_some((!node.space_unknown).then_some(size_bytes));
    NodeJson {
        id: &node.id,
        role: node.role().name(),
        address: &node.address,
        state: &node.state,
        version: unless_empty(&node.version),
        safe_to_restart: node.safe_to_restart,
        details: RoleDetails {
            zone: (is_bookie || is_broker).then_some(&node.zone),
            segments: is_bookie.then_some(node.segments),
            used_bytes: space(node.used_bytes),
            free_bytes: space(node.free_bytes),
            client_address: is_broker.then_some(&node.client_address),
            partitions: is_broker.then_some(node.partitions),
        },
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Traffic)]
pub(super) struct TrafficJson<'a> {
    latency_bounds_seconds: &'a [f64],
    brokers: Vec<BrokerTraffic<'a>>,
}

/// Totals since the broker started.
#[derive(Serialize, ToSchema)]
struct BrokerTraffic<'a> {
    id: &'a str,
    address: &'a str,
    published_messages: u64,
    published_bytes: u64,
    read_bytes: u64,
    /// For each bound, the batches that took up to that long and longer than the bound before; then the slower ones.
    latency_counts: &'a [u64],
}
