//! How a node comes to be in a group.
//!
//! Nodes with empty directories greet each other. The one with the lowest id founds the group once every peer has
//! answered that it knows none, and records their incarnations. Only one node founds, so there is only one first entry;
//! and all must answer, so a founder that lost its disk hears of the group that it left.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use tidelog_env::Env;
use tidelog_env::backoff::Backoff;
use tokio::time::Instant;

use super::RunError;
use crate::raft::{Group, Identity, Incarnation, Peer, StoredMembership, greet};
use crate::wire::pb;

const GREET_AGAIN: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(250));
const COMPLAIN_AFTER: Duration = Duration::from_secs(3);

/// Returns once this node knows its group.
pub(super) async fn enter_group(env: &Env, group: &Group) -> Result<(), RunError> {
    let stored = group.raft.with_raft_state(|state| {
        let effective = state.membership_state.effective();
        StoredMembership::new(*effective.log_id(), effective.membership().clone())
    });
    let stored = stored.await.map_err(RunError::raft)?;
    if stored.nodes().next().is_some() {
        return resume(group, &stored).await;
    }
    let waiting = group.raft.wait(None);
    let added = waiting.metrics(|state| state.membership_config.nodes().next().is_some(), "a group");
    if group.me.config.join {
        tracing::info!("waiting for `tidelog cluster replace-metadata` to add this node");
        return added.await.map(drop).map_err(RunError::raft);
    }
    tokio::select! {
        biased;
        added = added => added.map(drop).map_err(RunError::raft),
        founded = found(env, group) => founded,
    }
}

async fn resume(group: &Group, stored: &StoredMembership) -> Result<(), RunError> {
    let Identity { config, incarnation, .. } = &*group.me;
    if let Some(recorded) = stored.get_node(incarnation).filter(|recorded| recorded.id != config.id) {
        return Err(RunError::OtherMember { found: recorded.id, wanted: config.id });
    }
    let size = stored.get_joint_config().first().map_or(0, |voters| voters.len());
    if size != config.peers.len() && !config.join {
        let listed = config.peers.len();
        return Err(RunError::BadPeers(format!("it lists {listed} nodes, and the group was formed with {size}")));
    }
    if stored.voter_ids().eq([*incarnation]) {
        group.raft.trigger().elect(false).await.map_err(RunError::raft)?;
    }
    Ok(())
}

/// Greets the peers until this node has founded the group. Any other node goes on until the founder reaches it.
async fn found(env: &Env, group: &Group) -> Result<(), RunError> {
    let (me, mut backoff) = (&*group.me, GREET_AGAIN);
    let others: Vec<_> = me.config.peers.iter().filter(|(id, _)| **id != me.config.id).collect();
    let mut complain_at = Some(Instant::now() + COMPLAIN_AFTER);
    loop {
        let greetings = join_all(others.iter().map(|(_, address)| greet(env, address))).await;
        let (mut incarnations, mut absent) = (BTreeMap::from([(me.config.id, me.incarnation)]), Vec::new());
        for (&(&id, address), greeting) in others.iter().zip(greetings) {
            match greeting {
                Ok(greeting) if is_founding(me, id, &greeting)? => drop(incarnations.insert(id, greeting.incarnation)),
                Ok(_) => absent.push(format!("{id} at {address} is not founding one")),
                Err(error) => absent.push(format!("{id} at {address}: {error}")),
            }
        }
        if absent.is_empty() && me.config.peers.keys().next() == Some(&me.config.id) {
            return group.raft.initialize(founders(me, &incarnations)).await.map_err(RunError::raft);
        }
        if !absent.is_empty() && complain_at.take_if(|at| *at <= Instant::now()).is_some() {
            tracing::warn!("a metadata group forms once all its nodes have started ({})", absent.join("; "));
        }
        backoff.pause(env).await;
    }
}

/// Whether the peer `id` is ready to form a group with this node. Fails if it shows that this node never can be in one.
fn is_founding(me: &Identity, id: u64, greeting: &pb::GreetResponse) -> Result<bool, RunError> {
    let address = &me.config.peers[&id];
    if !greeting.members.is_empty() && !greeting.members.contains(&me.incarnation) {
        return Err(RunError::NotAMember { id: me.config.id });
    }
    if !greeting.members.is_empty() || greeting.join {
        return Ok(false);
    }
    if greeting.id != id {
        return Err(RunError::BadPeers(format!("it has node {id} at {address}, where node {} answers", greeting.id)));
    }
    if !me.config.peers.keys().eq(&greeting.peer_ids) {
        let (ours, theirs) = (me.config.peers.keys(), &greeting.peer_ids);
        return Err(RunError::BadPeers(format!("it lists the nodes {ours:?}, and that of node {id} lists {theirs:?}")));
    }
    Ok(true)
}

fn founders(me: &Identity, incarnations: &BTreeMap<u64, Incarnation>) -> BTreeMap<Incarnation, Peer> {
    let peers = me.config.peers.iter();
    peers.map(|(&id, address)| (incarnations[&id], Peer { id, address: address.clone(), joined: false })).collect()
}
