//! Raft's calls to other members. Each link has a connection of its own, so heartbeats never wait behind entries.

use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::{OptionalSend, RaftNetworkFactory, RaftNetworkV2};
use tidelog_env::Env;
use tidelog_proto::{Error, Result};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;

use super::{Identity, Incarnation, Peer, Snapshot, Types, Vote, changes_in};
use crate::wire::raft::{
    entry_to_wire, log_id_from_wire, log_id_to_wire, snapshot_to_wire, vote_from_wire, vote_to_wire,
};
use crate::wire::{channel, pb, within};
use crate::{Catalog, timing};

type Stub = pb::raft_client::RaftClient<Channel>;

const TIMEOUT_PER_CHANGE: Duration = Duration::from_micros(50);

/// How long a member may take over one piece of a snapshot, and over storing the whole.
const PIECE_TIMEOUT: Duration = Duration::from_secs(5);
const INSTALL_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection that was cut may look open for a long time, so one that has failed for this long is replaced.
const RECONNECT_AFTER: Duration = Duration::from_millis(500);

/// Asks the node at `address` who it is.
pub(crate) async fn greet(env: &Env, address: &str) -> Result<pb::GreetResponse> {
    let mut node = Stub::new(channel(env, address)?);
    Ok(within(timing::RAFT_CALL, node.greet(pb::GreetRequest {})).await?.into_inner())
}

#[derive(Clone)]
pub(crate) struct Network {
    pub env: Env,
    pub me: Arc<Identity>,
}

impl Network {
    pub(super) fn link(&self, incarnation: Incarnation, peer: &Peer) -> Link {
        let address = self.me.address_of(peer).to_owned();
        Link { network: self.clone(), incarnation, address, stub: None, unanswered_since: None }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, incarnation: Incarnation, peer: &Peer) -> Link {
        self.link(incarnation, peer)
    }
}

pub(crate) struct Link {
    network: Network,
    incarnation: Incarnation,
    address: String,
    stub: Option<Stub>,
    /// Set before a call, because Raft may drop the call and not wait for it to fail.
    unanswered_since: Option<Instant>,
}

impl Link {
    fn target(&self) -> Option<pb::Target> {
        Some(pb::Target { cluster: self.network.me.cluster(), incarnation: self.incarnation })
    }

    async fn call<T, F: Future<Output = Result<T>>>(&mut self, call: impl FnOnce(Stub) -> F) -> Result<T> {
        if self.unanswered_since.take_if(|since| since.elapsed() > RECONNECT_AFTER).is_some() {
            self.stub = None;
        }
        self.unanswered_since.get_or_insert_with(Instant::now);

        let stub = match self.stub.take() {
            Some(stub) => stub,
            None => Stub::new(channel(&self.network.env, &self.address)?),
        };
        let answer = call(self.stub.insert(stub).clone()).await?;
        self.unanswered_since = None;
        Ok(answer)
    }

    pub(super) async fn request_vote(
        &mut self,
        plea: VoteRequest<Types>,
        pre_vote: bool,
    ) -> Result<VoteResponse<Types>> {
        if !self.network.me.probation.may_elect(plea.last_log_id, Instant::now()) {
            return Err(Error::unavailable("it is not asked, since this member may have forgotten entries"));
        }
        let request = pb::RequestVoteRequest {
            target: self.target(),
            vote: Some(vote_to_wire(plea.vote)),
            last: plea.last_log_id.map(log_id_to_wire),
            pre_vote,
            transfer: plea.leadership_transfer,
        };
        let answer = self.call(|mut stub| async move {
            let answer = within(timing::VOTE_CALL, stub.request_vote(request)).await?.into_inner();
            Ok(VoteResponse::new(vote_from_wire(answer.vote)?, answer.last.map(log_id_from_wire), answer.granted))
        });
        let (asked_at, answer) = (Instant::now(), answer.await?);
        self.network.me.pulse.handle_first_call(asked_at.elapsed());
        Ok(answer)
    }
}

fn unreachable(error: Error) -> Unreachable<Types> {
    Unreachable::new(&error)
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Arc<Catalog>;

    async fn append_entries(
        &mut self,
        append: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let is_beat = append.entries.is_empty();
        let changes: usize = append.entries.iter().map(changes_in).sum();
        let limit = timing::RAFT_CALL + TIMEOUT_PER_CHANGE.mul_f64(changes as f64);
        let request = pb::AppendEntriesRequest {
            target: self.target(),
            vote: Some(vote_to_wire(append.vote)),
            previous: append.prev_log_id.map(log_id_to_wire),
            entries: append.entries.iter().map(entry_to_wire).collect(),
            committed: append.leader_commit.map(log_id_to_wire),
        };
        let answer = self.call(|mut stub| async move {
            Ok(match within(limit, stub.append_entries(request)).await?.into_inner() {
                pb::AppendEntriesResponse { conflict: true, .. } => AppendEntriesResponse::Conflict,
                pb::AppendEntriesResponse { higher_vote: None, .. } => AppendEntriesResponse::Success,
                answer => AppendEntriesResponse::HigherVote(vote_from_wire(answer.higher_vote)?),
            })
        });
        let (asked_at, answer) = (Instant::now(), answer.await.map_err(unreachable)?);
        if is_beat {
            self.network.me.pulse.handle_beat(asked_at.elapsed());
        }
        Ok(answer)
    }

    async fn vote(&mut self, plea: VoteRequest<Types>, _: RPCOption) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.request_vote(plea, false).await.map_err(unreachable)?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + OptionalSend + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let envelope =
            pb::InstallSnapshotRequest { target: self.target(), vote: Some(vote_to_wire(vote)), piece: None };
        tokio::select! {
            closed = cancel => Err(closed.into()),
            answer = self.call(|stub| send_snapshot(stub, envelope, snapshot)) => Ok(SnapshotResponse::new(answer.map_err(unreachable)?)),
        }
    }

    async fn transfer_leader(
        &mut self,
        transfer: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = pb::TransferLeaderRequest {
            target: self.target(),
            vote: Some(vote_to_wire(*transfer.from_leader())),
            successor: *transfer.to_node_id(),
            last: transfer.last_log_id().copied().map(log_id_to_wire),
        };
        self.call(|mut stub| async move { within(timing::RAFT_CALL, stub.transfer_leader(request)).await })
            .await
            .map_err(unreachable)?;
        Ok(Ok(()))
    }
}

async fn send_snapshot(mut stub: Stub, envelope: pb::InstallSnapshotRequest, snapshot: Snapshot) -> Result<Vote> {
    let (pieces, stream) = mpsc::channel(1);
    let feed_then_wait = async move {
        let nothing = Catalog::default();
        for piece in snapshot_to_wire(&snapshot, &nothing) {
            let request = pb::InstallSnapshotRequest { piece: Some(piece), ..envelope.clone() };
            if timeout(PIECE_TIMEOUT, pieces.send(request)).await.is_err() {
                return;
            }
        }
        drop(pieces);
        tokio::time::sleep(INSTALL_TIMEOUT).await;
    };
    tokio::select! {
        answer = stub.install_snapshot(ReceiverStream::new(stream)) => {
            vote_from_wire(answer.map_err(|status| Error::from_read(&status))?.into_inner().vote)
        }
        () = feed_then_wait => Err(Error::unavailable("it does not take the snapshot")),
    }
}
