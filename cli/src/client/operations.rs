//! `tidelog cluster drain`, `decommission` and `replace-metadata`.
//!
//! The cluster does the work. A command only starts it and watches, so it can be interrupted and run again.

use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use serde_json::json;
use tidelog_client::{Client, Node, Role};

use super::Common;
use crate::output::{counted, print, print_json, progress};
use crate::server::parse_address;

/// The pause between looks at the cluster starts short, since a drain takes moments, and grows, since each look costs
/// a pass over all segments.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub(crate) enum Operation {
    /// Move a broker's partitions to the other brokers, and wait until it owns none
    Drain {
        /// The broker's id or address
        broker: String,
        #[command(flatten)]
        manner: Manner,
    },
    /// Make a bookie's copies again on the other bookies, and wait until it can be stopped; it may be dead
    Decommission {
        /// The bookie's id or address
        bookie: String,
        #[command(flatten)]
        manner: Manner,
    },
    /// Put a metadata node that was started with --join in the place of a member
    ReplaceMetadata {
        /// The member's id or address
        #[arg(value_name = "OLD_ID")]
        member: String,
        /// The new node, which may have the member's id and address
        #[arg(value_name = "NEW_ID=HOST:PORT", value_parser = newcomer)]
        newcomer: (u64, String),
    },
}

#[derive(Args)]
pub(crate) struct Manner {
    /// Call it off, so that the node is given work again
    #[arg(long)]
    undo: bool,
    /// Start it and return; `tidelog cluster status` shows what is left
    #[arg(long, conflicts_with = "undo")]
    no_wait: bool,
}

fn newcomer(text: &str) -> Result<(u64, String), String> {
    let parts = text.split_once('=').and_then(|(id, address)| Some((id.trim().parse().ok()?, address)));
    let (id, address) = parts.ok_or("expected a number and an address, such as 4=10.0.0.4:7630")?;
    Ok((id, parse_address(address)?))
}

impl Operation {
    pub(super) async fn run(self, common: &Common) -> anyhow::Result<()> {
        let client = common.connect().await?;
        let (id, state, sentence) = match self {
            Self::Drain { broker, manner } if manner.undo => {
                (client.undo_drain(&broker).await?, "undone", format!("broker {broker} may own partitions again"))
            }
            Self::Drain { broker, manner } if manner.no_wait => {
                (client.drain_broker(&broker).await?, "started", format!("broker {broker} is being drained"))
            }
            Self::Drain { broker, .. } => {
                let id = client.drain_broker(&broker).await?;
                wait_until_empty(&client, &id, "partition", |node| node.partitions.into()).await?;
                (id, "done", format!("broker {broker} owns no partition, and can be stopped"))
            }
            Self::Decommission { bookie, manner } if manner.undo => {
                (client.undo_decommission(&bookie).await?, "undone", format!("bookie {bookie} may take segments again"))
            }
            Self::Decommission { bookie, manner } if manner.no_wait => {
                let id = client.decommission_bookie(&bookie).await?;
                (id, "started", format!("bookie {bookie} is being decommissioned"))
            }
            Self::Decommission { bookie, .. } => {
                let id = client.decommission_bookie(&bookie).await?;
                wait_until_empty(&client, &id, "segment", |node| node.segments).await?;
                (id, "done", format!("bookie {bookie} is in no ensemble, and can be stopped and its data removed"))
            }
            Self::ReplaceMetadata { member, newcomer: (id, address) } => {
                client.replace_metadata_node(&member, id, &address).await?;
                (id.to_string(), "done", format!("metadata node {id} at {address} has replaced node {member}"))
            }
        };
        if common.json { print_json(&json!({ "id": id, "state": state })) } else { print(sentence) }
    }
}

/// Waits until the leaving node `id` `holds` nothing, or is no longer listed, which also means that.
async fn wait_until_empty(client: &Client, id: &str, noun: &str, holds: fn(&Node) -> u64) -> anyhow::Result<()> {
    let (bar, mut pause) = (progress(None, "{msg}"), FIRST_PAUSE);
    loop {
        let cluster = client.cluster().await.context("cannot follow the move, which goes on; run this again")?;
        // Without a leader, the answer may be older than the request.
        if cluster.nodes.iter().any(|node| node.state == "leader") {
            let Some(node) = cluster.nodes.iter().find(|node| node.id == id && holds(node) > 0) else { return Ok(()) };
            let left = counted(holds(node), noun);
            ensure!(!["up", "read_only"].contains(&&*node.state), "the move was undone, with {left} left");
            let has_heir = cluster.nodes.iter().any(|other| other.role == node.role && other.state == "up");
            ensure!(has_heir || node.role() != Role::Broker, "no other broker is up any more, with {left} left");
            bar.set_message(format!("{left} left"));
        } else {
            bar.set_message("waiting for a metadata leader");
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
