//! Writes the state of the cluster.

use serde::Serialize;
use utoipa::ToSchema;

use super::write::unless_empty;
use crate::wire::v1;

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
        store: cluster.store.as_ref(),
        nodes: cluster.nodes.iter().map(node).collect(),
    }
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
    store: Option<&'a v1::Store>,
    nodes: Vec<NodeJson<'a>>,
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
