//! Planned changes to the cluster's nodes: drain a broker, decommission a bookie, replace a metadata node.
//!
//! The checks here keep an operator from starting a move that could never finish. Safety does not rest on them: a
//! leaving node keeps its work until another has taken it, so two requests that slip past each other lose nothing.

use std::collections::BTreeMap;

use tidelog_metadata::{Catalog, Command, Node, NodeRole};
use tidelog_proto::units::quoted;
use tidelog_proto::{Error, ErrorCode, NodeId, Result};

use super::Cluster;
use crate::access::{Caller, rules};

/// The metadata nodes' addresses, by id.
type Members = BTreeMap<u64, String>;

impl Cluster {
    /// Starts, or calls off, the move of all work away from the node of `role` with the id or address `name`.
    pub async fn set_leaving(&self, caller: &Caller, role: NodeRole, name: &str, leaving: bool) -> Result<NodeId> {
        let rule = match (role, leaving) {
            (NodeRole::Broker, true) => rules::DRAIN_BROKER,
            (NodeRole::Broker, false) => rules::UNDO_DRAIN,
            (NodeRole::Bookie, true) => rules::DECOMMISSION_BOOKIE,
            (NodeRole::Bookie, false) => rules::UNDO_DECOMMISSION,
        };
        caller.admit(rule.on(name)).await?;
        let metadata = self.router.metadata();
        let catalog = metadata.sync().await?;
        let node = node_named(&catalog, &metadata.members(), role, name)?;
        match role {
            _ if !leaving => {}
            NodeRole::Broker => check_drain(&catalog, node)?,
            NodeRole::Bookie => check_decommission(&catalog, node)?,
        }
        metadata.propose(Command::SetLeaving { node: node.id, leaving }).await?;
        Ok(node.id)
    }

    /// Puts the metadata node `new_id` in the place of the member with the id or address `name`.
    pub async fn replace_metadata_node(
        &self,
        caller: &Caller,
        name: &str,
        new_id: u64,
        new_address: &str,
    ) -> Result<()> {
        caller.admit(rules::REPLACE_METADATA_NODE.on(name)).await?;
        let metadata = self.router.metadata();
        // Without a quorum this fails in seconds, where the replacement would wait for minutes.
        let catalog = metadata.sync().await?;
        let members = metadata.members();
        // An id that is not a member's is left to the leader, which knows whether it has just been replaced.
        let old_id = member_named(&members, name).or_else(|| name.parse().ok());
        let old_id = old_id.ok_or_else(|| no_such("metadata node", &catalog, &members, name))?;
        Ok(metadata.replace_member(old_id, new_id, new_address).await?)
    }
}

fn node_named<'a>(catalog: &'a Catalog, members: &Members, role: NodeRole, name: &str) -> Result<&'a Node> {
    let noun = match role {
        NodeRole::Broker => "broker",
        NodeRole::Bookie => "bookie",
    };
    match catalog.nodes(role).filter(|node| is_named(node, name)).collect::<Vec<_>>()[..] {
        [] => Err(no_such(noun, catalog, members, name)),
        [node] => Ok(node),
        ref several => {
            let ids: Vec<_> = several.iter().map(|node| node.id.to_string()).collect();
            let why = format!("several {noun}s are at {name}; name one by its id: {}", ids.join(", "));
            Err(Error::new(ErrorCode::Conflict, why))
        }
    }
}

fn is_named(node: &Node, name: &str) -> bool {
    !name.is_empty() && [&node.id.to_string(), &node.address, &node.client_address].iter().any(|own| *own == name)
}

fn member_named(members: &Members, name: &str) -> Option<u64> {
    members.iter().find(|(id, address)| id.to_string() == name || *address == name).map(|(id, _)| *id)
}

/// The error for a `name` that no `wanted` kind of node has.
fn no_such(wanted: &str, catalog: &Catalog, members: &Members, name: &str) -> Error {
    let is = |role| catalog.nodes(role).any(|node| is_named(node, name));
    let (found, operation) = if is(NodeRole::Broker) {
        ("broker", "drained")
    } else if is(NodeRole::Bookie) {
        ("bookie", "decommissioned")
    } else if member_named(members, name).is_some() {
        ("metadata node", "replaced")
    } else {
        let why = format!("no {wanted} has the id or address {}; `tidelog cluster status` lists them", quoted(name));
        return Error::new(ErrorCode::NotFound, why);
    };
    Error::invalid(format!("{name} is a {found}, not a {wanted}; a {found} is {operation}"))
}

fn others_that_take_work(catalog: &Catalog, node: &Node) -> usize {
    catalog.nodes(node.role).filter(|other| other.id != node.id && other.takes_work()).count()
}

fn check_drain(catalog: &Catalog, broker: &Node) -> Result<()> {
    if others_that_take_work(catalog, broker) == 0 {
        let why = format!("no other broker could take over from {}; start one, or undo its drain", broker.address);
        return Err(Error::new(ErrorCode::Conflict, why));
    }
    Ok(())
}

fn check_decommission(catalog: &Catalog, bookie: &Node) -> Result<()> {
    let (remaining, address) = (others_that_take_work(catalog, bookie), &bookie.address);
    if let Some(topic) = catalog.topics().chain(catalog.coordinators()).max_by_key(|topic| topic.settings.replicas)
        && topic.settings.replicas as usize > remaining
    {
        let (name, replicas) = (&topic.name, topic.settings.replicas);
        let why = format!(
            "topic {name:?} needs a bookie for each replica, so {replicas}, and without {address} only {remaining} \
             would take writes; add a bookie first"
        );
        return Err(Error::new(ErrorCode::NotEnoughBookies, why));
    }
    if !bookie.up
        && let Some(segment) = catalog.segments_on_bookies().find(|segment| segment.ensemble == [bookie.id])
        && let Some(topic) = catalog.partition(segment.id.partition).and_then(|record| catalog.kept_topic(record.topic))
    {
        let why = format!(
            "the bookie at {address} is down and has the only copy of part of topic {:?}; start it, or accept \
             the loss with `tidelog cluster reopen`",
            topic.name
        );
        return Err(Error::new(ErrorCode::Conflict, why));
    }
    Ok(())
}
