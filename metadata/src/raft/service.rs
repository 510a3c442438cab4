//! Raft's calls from other members.

use std::fmt::Display;

use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest};
use tidelog_proto::{Error, Result};
use tokio::time::Instant;
use tonic::{Request, Response, Streaming};

use super::{Group, MESSAGE_BYTES, Types};
use crate::Catalog;
use crate::wire::pb::raft_server::{Raft, RaftServer};
use crate::wire::raft::{
    entry_from_wire, log_id_from_wire, log_id_to_wire, snapshot_from_wire, vote_from_wire, vote_to_wire,
};
use crate::wire::{pb, required};

pub(crate) fn serve(group: Group) -> RaftServer<Group> {
    RaftServer::new(group).max_decoding_message_size(MESSAGE_BYTES)
}

impl Group {
    fn check_target(&self, target: Option<pb::Target>) -> Result<()> {
        let target = required("target", target)?;
        self.me.admit(target.cluster)?;
        if target.incarnation != self.me.incarnation {
            return Err(Error::unavailable("the member that was at this address is gone, with its data directory"));
        }
        Ok(())
    }
}

fn on_probation() -> Error {
    Error::unavailable("it has restarted, and cannot rule out that it has promised otherwise")
}

fn failed(error: impl Display) -> Error {
    Error::unavailable(error.to_string())
}

#[tonic::async_trait]
impl Raft for Group {
    async fn greet(&self, _: Request<pb::GreetRequest>) -> tonic::Result<Response<pb::GreetResponse>> {
        // Metrics could still show no group just after a start, and a wiped founder must not be told that.
        let members = self.raft.with_raft_state(|state| {
            state.membership_state.effective().nodes().map(|(incarnation, _)| *incarnation).collect()
        });
        Ok(Response::new(pb::GreetResponse {
            id: self.me.config.id,
            incarnation: self.me.incarnation,
            cluster: self.me.cluster(),
            peer_ids: self.me.config.peers.keys().copied().collect(),
            join: self.me.config.join,
            members: members.await.map_err(failed)?,
            last: self.me.log.last().map(log_id_to_wire),
            vote: self.me.log.vote().map(vote_to_wire),
        }))
    }

    async fn append_entries(
        &self,
        request: Request<pb::AppendEntriesRequest>,
    ) -> tonic::Result<Response<pb::AppendEntriesResponse>> {
        let request = request.into_inner();
        self.check_target(request.target)?;
        let append = AppendEntriesRequest::<Types> {
            vote: vote_from_wire(request.vote)?,
            prev_log_id: request.previous.map(log_id_from_wire),
            entries: request.entries.into_iter().map(entry_from_wire).collect::<Result<_>>()?,
            leader_commit: request.committed.map(log_id_from_wire),
        };
        if !self.me.probation.may_follow(append.vote, Instant::now()) {
            return Err(on_probation().into());
        }
        let reached = append.entries.last().map(|entry| entry.log_id).or(append.prev_log_id);
        let committed = append.leader_commit;
        let answer = self.raft.append_entries(append).await.map_err(failed)?;
        if !matches!(answer, AppendEntriesResponse::HigherVote(_)) {
            self.me.pulse.handle_leader(Instant::now());
        }
        let (conflict, higher_vote) = match answer {
            AppendEntriesResponse::Success => {
                self.me.probation.handle_append(reached, committed, Instant::now());
                (false, None)
            }
            AppendEntriesResponse::Conflict => (true, None),
            AppendEntriesResponse::HigherVote(vote) => (false, Some(vote_to_wire(vote))),
            AppendEntriesResponse::PartialSuccess(_) => return Err(failed("only some entries were stored").into()),
        };
        Ok(Response::new(pb::AppendEntriesResponse { conflict, higher_vote }))
    }

    async fn request_vote(
        &self,
        request: Request<pb::RequestVoteRequest>,
    ) -> tonic::Result<Response<pb::RequestVoteResponse>> {
        let request = request.into_inner();
        self.check_target(request.target)?;
        let plea = VoteRequest {
            vote: vote_from_wire(request.vote)?,
            last_log_id: request.last.map(log_id_from_wire),
            // This has openraft pass over its own lease, which is far too long.
            leadership_transfer: request.transfer || !self.is_led(),
        };
        if !self.me.probation.may_elect(plea.last_log_id, Instant::now()) {
            return Err(on_probation().into());
        }
        let answer =
            if request.pre_vote { self.answer_pre_vote(&plea) } else { self.raft.vote(plea).await.map_err(failed)? };
        if answer.vote_granted && !request.pre_vote {
            self.me.pulse.handle_vote(Instant::now());
        }
        Ok(Response::new(pb::RequestVoteResponse {
            vote: Some(vote_to_wire(answer.vote)),
            granted: answer.vote_granted,
            last: answer.last_log_id.map(log_id_to_wire),
        }))
    }

    async fn install_snapshot(
        &self,
        request: Request<Streaming<pb::InstallSnapshotRequest>>,
    ) -> tonic::Result<Response<pb::InstallSnapshotResponse>> {
        let (mut requests, mut draft) = (request.into_inner(), Catalog::default());
        while let Some(request) = requests.message().await? {
            self.check_target(request.target)?;
            if let Some(snapshot) = snapshot_from_wire(&mut draft, required("piece", request.piece)?)? {
                let installed = self.raft.install_full_snapshot(vote_from_wire(request.vote)?, snapshot).await;
                let vote = Some(vote_to_wire(installed.map_err(failed)?.vote));
                return Ok(Response::new(pb::InstallSnapshotResponse { vote }));
            }
        }
        Err(Error::invalid("the snapshot ended before its last piece").into())
    }

    async fn transfer_leader(
        &self,
        request: Request<pb::TransferLeaderRequest>,
    ) -> tonic::Result<Response<pb::TransferLeaderResponse>> {
        let pb::TransferLeaderRequest { target, vote, successor, last } = request.into_inner();
        self.check_target(target)?;
        let transfer = TransferLeaderRequest::new(vote_from_wire(vote)?, successor, last.map(log_id_from_wire));
        self.raft.handle_transfer_leader(transfer).await.map_err(failed)?.map_err(failed)?;
        Ok(Response::new(pb::TransferLeaderResponse {}))
    }
}
