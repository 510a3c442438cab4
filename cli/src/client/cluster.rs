//! `tidelog cluster`.

use anyhow::ensure;
use clap::Subcommand;
use tidelog_client::{Cluster, Node, Role};
use tidelog_proto::json;
use tidelog_proto::units::format_size;

use super::disaster::Disaster;
use super::operations::Operation;
use super::{Actions, Common};
use crate::output::{cell, counted, print, print_json, text_cell, titled_table};

pub(super) const EXAMPLES: &str = "\
Examples:
  tidelog cluster status
  tidelog cluster status --json --server broker-1:7650,broker-2:7650
  tidelog cluster drain broker-2:7650
  tidelog cluster decommission bookie-4:7640
  tidelog cluster replace-metadata 3 4=metadata-4:7630
  tidelog cluster recover --store s3://logs/production";

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Show the nodes, missing copies, tiering lag and which nodes are safe to restart; exits with 1 when the cluster is degraded
    Status,
    #[command(flatten)]
    Operation(Operation),
    #[command(flatten)]
    Disaster(Disaster),
}

impl Actions<Action> {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self.action {
            Action::Status => status(&self.common).await,
            Action::Operation(operation) => operation.run(&self.common).await,
            Action::Disaster(disaster) => disaster.run(&self.common).await,
        }
    }
}

async fn status(common: &Common) -> anyhow::Result<()> {
    let cluster = common.connect().await?.cluster().await?;
    let printed = if common.json { print_json(&json::cluster(&cluster)) } else { print(describe(&cluster)) };
    // A script that reads only the first line still needs the true exit status.
    ensure!(cluster.problems.is_empty(), "the cluster is degraded: {}", cluster.problems.join("; "));
    printed
}

fn describe(cluster: &Cluster) -> String {
    let health = if cluster.problems.is_empty() { "healthy" } else { "degraded" };
    let (topics, partitions) = (counted(cluster.topics, "topic"), counted(cluster.partitions, "partition"));
    let titles = ["ROLE", "ID", "ADDRESS", "ZONE", "STATE", "VERSION", "SAFE TO RESTART", "HOLDS"];
    let nodes = titled_table(titles, cluster.nodes.iter().map(row));
    let Cluster { id, missing_copies, format, .. } = cluster;
    let store = cluster.store.as_ref().map_or_else(String::new, |store| {
        let (held, objects) = (format_size(store.tiered_bytes), counted(store.objects, "object"));
        let (lag, segments) = (format_size(store.lag_bytes), counted(store.lag_segments, "segment"));
        let snapshot = store.snapshot_age_seconds.map_or("none yet".to_owned(), |age| format!("{age} s old"));
        match store.read_only {
            true => format!("read-only: {} holds {held} in {objects}, its owner's snapshot: {snapshot}\n", store.url),
            false => format!(
                "{} holds {held} in {objects}, tiering lag: {lag} in {segments}, snapshot: {snapshot}\n",
                store.url
            ),
        }
    });
    let summary = format!("{topics}, {partitions}, missing copies: {missing_copies}, data format: {format}");
    format!("cluster {id} is {health}: {summary}\n{store}\n{nodes}")
}

fn row(node: &Node) -> [String; 8] {
    let holds = match node.role() {
        Role::Unspecified | Role::Metadata => None,
        Role::Bookie if node.space_unknown => Some(format!("{}, space unknown", counted(node.segments, "segment"))),
        Role::Bookie => {
            let (used, free) = (format_size(node.used_bytes), format_size(node.free_bytes));
            Some(format!("{}, {used}, {free} free", counted(node.segments, "segment")))
        }
        Role::Broker => Some(counted(node.partitions, "partition")),
    };
    let safe = if node.safe_to_restart { "yes" } else { "no" };
    [
        node.role().name().to_owned(),
        node.id.clone(),
        node.address.clone(),
        text_cell(&node.zone),
        node.state.clone(),
        text_cell(&node.version),
        safe.to_owned(),
        cell(holds),
    ]
}
