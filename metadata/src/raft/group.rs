//! This node's place in the group, and what Raft knows of the other members.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant, RaftMetrics};
use tidelog_proto::{Error, ErrorCode, Result};

use super::{Applied, Incarnation, Log, Peer, Probation, Pulse, Raft, StoredMembership, Types};
use crate::timing;
use crate::{Catalog, Member, MetadataConfig};

const TRANSFER_PATIENCE: Duration = Duration::from_secs(1);

/// Who this node is.
pub(crate) struct Identity {
    pub config: MetadataConfig,
    pub incarnation: Incarnation,
    /// The cluster that the data directory named at the start, if any.
    pub stored_cluster: Option<u64>,
    pub applied: Arc<Applied>,
    pub log: Log,
    pub probation: Probation,
    pub pulse: Arc<Pulse>,
}

impl Identity {
    /// The cluster's id, or zero while this node does not know it.
    pub(crate) fn cluster(&self) -> u64 {
        self.stored_cluster.unwrap_or_else(|| self.applied.catalog().counters().cluster.0)
    }

    /// Refuses a request from another cluster.
    pub(crate) fn admit(&self, cluster: u64) -> Result<()> {
        let ours = self.cluster();
        if cluster == 0 || ours == 0 || cluster == ours {
            return Ok(());
        }
        let why = format!("it belongs to cluster {ours:016x}, not to {cluster:016x}; check the metadata addresses");
        Err(Error::new(ErrorCode::Conflict, why))
    }

    /// Founders are where this node's `peers` say, so that they can move. A member that joined is where it joined
    /// from, since `peers` may still describe the one it replaced.
    pub(crate) fn address_of<'a>(&'a self, peer: &'a Peer) -> &'a str {
        self.config.peers.get(&peer.id).filter(|_| !peer.joined).unwrap_or(&peer.address)
    }
}

/// A running member. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Group {
    pub raft: Raft,
    pub me: Arc<Identity>,
}

impl Group {
    /// The latest membership in this node's log. It is empty until the node is part of a group.
    pub(crate) fn membership(&self) -> Arc<StoredMembership> {
        self.raft.server_metrics().borrow_watched().membership_config.clone()
    }

    /// The members' addresses, by id.
    pub(crate) fn addresses(&self) -> BTreeMap<u64, String> {
        self.membership().nodes().map(|(_, peer)| (peer.id, self.me.address_of(peer).to_owned())).collect()
    }

    /// A catalog with everything committed before the call, if this node still leads.
    pub(crate) async fn read(&self) -> Result<Arc<Catalog>> {
        let cut_off = async {
            loop {
                let patience = self.me.pulse.allow(timing::LEASE);
                tokio::time::sleep(patience).await;
                if self.majority_silent_for() > patience {
                    break;
                }
            }
        };
        let is_current = tokio::select! {
            biased;
            proof = self.raft.ensure_linearizable(openraft::ReadPolicy::ReadIndex) => proof.is_ok(),
            () = cut_off => false,
        };
        let catalog = is_current.then(|| self.me.applied.catalog());
        catalog.ok_or_else(|| Error::unavailable("the leader cannot reach a majority, or was replaced"))
    }

    /// The members in order of id, as their leader sees them. This node must be that leader.
    pub(crate) fn members(&self) -> Vec<Member> {
        let state = self.metrics();
        let members = state.membership_config.nodes().map(|(&incarnation, peer)| Member {
            id: peer.id,
            address: self.me.address_of(peer).to_owned(),
            leader: incarnation == self.me.incarnation,
            up: incarnation == self.me.incarnation || self.answers(&state, incarnation),
            voter: state.membership_config.voter_ids().any(|voter| voter == incarnation),
            version: String::new(),
        });
        let mut members: Vec<_> = members.collect();
        members.sort_by_key(|member| member.id);
        members
    }

    /// How long ago a majority last answered this node as its leader.
    pub(crate) fn majority_silent_for(&self) -> Duration {
        let metrics = self.raft.metrics();
        let state = metrics.borrow_watched();
        if state.membership_config.voter_ids().eq([self.me.incarnation]) {
            return Duration::ZERO;
        }
        state.last_quorum_acked.as_ref().map_or(Duration::MAX, |acked| acked.elapsed())
    }

    /// Spares the others an election time-out, if this node leads.
    pub(crate) async fn transfer_leadership(&self) {
        let (me, state) = (self.me.incarnation, self.metrics());
        let Some(replicated) = &state.replication else { return };
        let others = state.membership_config.voter_ids().filter(|voter| *voter != me && self.answers(&state, *voter));
        let Some(successor) = others.max_by_key(|voter| replicated.get(voter)) else { return };
        if self.raft.trigger().transfer_leader(successor).await.is_ok() {
            let waiting = self.raft.wait(Some(self.me.pulse.allow_connecting(TRANSFER_PATIENCE)));
            drop(waiting.metrics(|state| state.current_leader.is_some_and(|leader| leader != me), "a successor").await);
        }
    }

    pub(crate) fn metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    fn answers(&self, state: &RaftMetrics<Types>, member: Incarnation) -> bool {
        let answered = state.heartbeat.as_ref().and_then(|heard| heard.get(&member)?.as_ref());
        answered.is_some_and(|at| at.elapsed() < self.me.pulse.allow(timing::SILENT_MEMBER))
    }
}
