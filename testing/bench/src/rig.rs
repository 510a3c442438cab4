//! A cluster whose nodes each have a network namespace, so that any link can be cut.

use std::time::Duration;

use anyhow::{bail, ensure};
use serde_json::Value;
use tidelog_checker::History;
use tidelog_harness::{CLIENT_ADDRESS, Cluster, Network, Node, wait_until};
use tokio::time::Instant;

pub(crate) const NODES_OF_A_ROLE: usize = 3;

pub(crate) const TOPIC: &str = "bench";

/// Far longer than any pause that a run is meant to measure.
const SETTLE_PATIENCE: Duration = Duration::from_secs(180);

/// Each look at the cluster costs a pass over all segments.
const SETTLE_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Rig {
    pub(crate) cluster: Cluster,
    pub(crate) network: Network,
}

impl Rig {
    pub(crate) fn start() -> Self {
        Self::start_with(|cluster| cluster)
    }

    pub(crate) fn start_with(prepare: impl FnOnce(Cluster) -> Cluster) -> Self {
        let (network, cluster) = Network::plan(NODES_OF_A_ROLE, NODES_OF_A_ROLE, NODES_OF_A_ROLE);
        Self { cluster: prepare(cluster).started(), network }
    }

    /// The address of every node, and last that of the clients.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = &str> {
        self.cluster.nodes().map(|node| node.address.as_str()).chain([CLIENT_ADDRESS])
    }

    /// Waits until every broker is up with its share of the partitions, and the cluster reports no problem.
    pub(crate) fn settle(&self) -> anyhow::Result<()> {
        self.cluster.nodes().for_each(Node::wait_ready);
        let deadline = Instant::now() + SETTLE_PATIENCE;
        loop {
            let status = self.cluster.status();
            if is_settled(&status) {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "the cluster has not healed after {SETTLE_PATIENCE:?}: {status:#}");
            std::thread::sleep(SETTLE_INTERVAL);
        }
    }
}

pub(crate) fn is_settled(status: &Value) -> bool {
    let nodes = status["nodes"].as_array().into_iter().flatten();
    let brokers = nodes.filter(|node| node["role"] == "broker" && node["state"] == "up");
    let mut shares: Vec<_> = brokers.filter_map(|broker| broker["partitions"].as_u64()).collect();
    shares.sort_unstable();
    status["healthy"] == true && shares.len() == NODES_OF_A_ROLE && shares[NODES_OF_A_ROLE - 1] <= shares[0] + 1
}

/// Waits until each of a topic's `partitions` has confirmed another message, which ends any pause that it is in.
pub(crate) fn wait_for_every_partition(history: &History, partitions: usize) {
    let since = Instant::now();
    wait_until("every partition to confirm again", || history.partitions_confirmed_since(since) == partitions);
}

/// Fails if a node that nobody has ended is not running.
pub(crate) fn check_running(node: &Node) -> anyhow::Result<()> {
    if node.is_running() {
        return Ok(());
    }
    let ended = node.process().wait();
    let mut last_words: Vec<_> = ended.stderr.lines().rev().take(5).collect();
    last_words.reverse();
    bail!("{node} has ended by itself ({}):\n{}", ended.status, last_words.join("\n"))
}
