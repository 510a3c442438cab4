//! Replaces a member online: the newcomer learns, catches up, and takes the old member's vote in a joint change.
//!
//! Each step starts from what the membership shows, so a repeat carries on where a crash or an election cut it off.
//! The newcomer may have the old member's id and address, because Raft tells the two apart by incarnation.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use openraft::ChangeMembers;
use tidelog_env::Env;
use tidelog_env::rpc::check_address;
use tidelog_proto::{Error, ErrorCode, Result};

use crate::raft::{Group, Incarnation, Peer, StoredMembership, greet};
use crate::wire::pb;

const CATCH_UP_PATIENCE: Duration = Duration::from_secs(60);

pub(super) async fn run(env: &Env, group: &Group, request: pb::ReplaceMetadataNodeRequest) -> Result<()> {
    let pb::ReplaceMetadataNodeRequest { old_id, new_id, new_address, .. } = request;
    let newcomer = Peer { id: new_id, address: new_address, joined: true };
    let incarnation = meet(env, group, &newcomer).await?;
    group.read().await?;
    finish_joint_change(group).await?;
    let membership = group.membership();
    let Some(voters) = voters_after(&membership, old_id, (incarnation, new_id))? else { return Ok(()) };

    let abandoned: BTreeSet<_> = membership.membership().learner_ids().filter(|id| *id != incarnation).collect();
    if !abandoned.is_empty() {
        group.raft.change_membership(ChangeMembers::RemoveNodes(abandoned), false).await.map_err(cut_off)?;
    }
    let added = group.raft.add_learner(incarnation, newcomer, false).await.map_err(cut_off)?.log_id;
    let waiting = group.raft.wait(Some(CATCH_UP_PATIENCE));
    let caught_up = waiting.metrics(
        |state| state.replication.as_ref().is_some_and(|replicated| replicated.get(&incarnation) >= Some(&Some(added))),
        "the newcomer's log",
    );
    caught_up.await.map_err(|_| cut_off(format!("node {new_id} has not caught up")))?;
    group.raft.change_membership(ChangeMembers::ReplaceAllVoters(voters), false).await.map_err(cut_off)?;
    tracing::info!("metadata node {new_id} has replaced node {old_id}");
    Ok(())
}

/// The newcomer's incarnation, if it is who the operator says and waits to join.
async fn meet(env: &Env, group: &Group, Peer { id, address, .. }: &Peer) -> Result<Incarnation> {
    check_address(address).map_err(|bad| Error::invalid(bad.to_string()))?;
    let advice = "start it there with --join on an empty data directory";
    let greeting = greet(env, address).await;
    let greeting = greeting.map_err(|error| conflict(format!("node {id} is not at {address} ({error}); {advice}")))?;
    if greeting.id != *id {
        return Err(conflict(format!("the metadata node at {address} has id {}, not {id}", greeting.id)));
    }
    let is_member = group.membership().get_node(&greeting.incarnation).is_some();
    if !is_member && (!greeting.join || group.me.admit(greeting.cluster).is_err()) {
        return Err(conflict(format!("node {id} at {address} is not waiting to join this cluster; {advice}")));
    }
    Ok(greeting.incarnation)
}

async fn finish_joint_change(group: &Group) -> Result<()> {
    if let [_, goal] = &group.membership().get_joint_config()[..] {
        group.raft.change_membership(ChangeMembers::ReplaceAllVoters(goal.clone()), false).await.map_err(cut_off)?;
    }
    Ok(())
}

/// The voters once the newcomer has replaced `old_id`, or `None` if it has already.
fn voters_after(
    membership: &StoredMembership,
    old_id: u64,
    (newcomer, new_id): (Incarnation, u64),
) -> Result<Option<BTreeSet<Incarnation>>> {
    let mut voters: BTreeSet<_> = membership.voter_ids().collect();
    let other_with_id = |id| {
        let has_id = |voter: &Incarnation| membership.get_node(voter).is_some_and(|peer| peer.id == id);
        voters.iter().copied().filter(|voter| *voter != newcomer).find(has_id)
    };
    let has_joined = voters.contains(&newcomer) && membership.get_node(&newcomer).is_some_and(|peer| peer.joined);
    match other_with_id(old_id) {
        None if has_joined => Ok(None),
        _ if voters.contains(&newcomer) || (new_id != old_id && other_with_id(new_id).is_some()) => {
            Err(conflict(format!("node {new_id} is a member of the metadata group already")))
        }
        None => Err(Error::new(ErrorCode::NotFound, format!("the metadata group has no node {old_id}"))),
        Some(old) => {
            voters.remove(&old);
            voters.insert(newcomer);
            Ok(Some(voters))
        }
    }
}

fn conflict(why: String) -> Error {
    Error::new(ErrorCode::Conflict, why)
}

fn cut_off(why: impl Display) -> Error {
    Error::outcome_unknown(format!("the replacement is unfinished: {why}"))
}
