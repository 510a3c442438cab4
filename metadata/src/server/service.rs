//! The calls of brokers, bookies and operators.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use tidelog_node::server;
use tidelog_proto::{Error, NodeId, Release, Result};
use tokio::time::Instant;
use tonic::{Request, Response, Streaming};

use super::leader::Leadership;
use super::{Node, releases, replace, streams};
use crate::wire::pb::metadata_server::{Metadata, MetadataServer};
use crate::wire::raft::{log_id_from_wire, log_id_to_wire};
use crate::wire::{MESSAGE_BYTES, Wire, channel, pb, verdict_to_wire, within};
use crate::{Change, Command, Status, timing};

pub(super) fn serve(node: Arc<Node>) -> MetadataServer<Node> {
    MetadataServer::from_arc(node).max_decoding_message_size(MESSAGE_BYTES)
}

impl Node {
    fn leadership_for(&self, cluster: u64) -> Result<Arc<Leadership>> {
        self.group.me.admit(cluster)?;
        self.leadership.borrow().clone().ok_or_else(|| Error::unavailable("it is not the leader"))
    }
}

#[tonic::async_trait]
impl Metadata for Node {
    async fn locate(&self, request: Request<pb::LocateRequest>) -> tonic::Result<Response<pb::LocateResponse>> {
        let (pb::LocateRequest { cluster, release, seen }, me) = (request.into_inner(), &self.group.me);
        me.admit(cluster)?;
        Release::from_wire(release, "release")?.check_reads(me.applied.catalog().format())?;
        seen.into_iter().for_each(|seen| me.probation.handle_entry(log_id_from_wire(seen), Instant::now()));
        let superseded = self.superseded.borrow().as_ref().map(ToString::to_string).unwrap_or_default();
        let (leading, release) = (self.leadership.borrow().is_some(), me.config.release.clone().to_wire());
        Ok(Response::new(pb::LocateResponse { leading, members: self.group.addresses(), release, superseded }))
    }

    async fn reach(&self, request: Request<pb::ReachRequest>) -> tonic::Result<Response<pb::ReachResponse>> {
        let pb::ReachRequest { cluster, address } = request.into_inner();
        self.group.me.admit(cluster)?;
        let reached = within(timing::VOTE_CALL, server::reach(channel(&self.env, &address)?, &address)).await;
        Ok(Response::new(pb::ReachResponse { failure: reached.err().map(|error| error.message) }))
    }

    async fn propose(&self, request: Request<pb::ProposeRequest>) -> tonic::Result<Response<pb::ProposeResponse>> {
        let pb::ProposeRequest { cluster, commands } = request.into_inner();
        let leadership = self.leadership_for(cluster)?;
        // A malformed command is refused alone, since the others in its request come from other callers.
        let mut valid = Vec::new();
        let parse = |command| Command::try_from(command).map(|command| valid.push(command)).err();
        let malformed: Vec<_> = commands.into_iter().map(parse).collect();
        let decided = if valid.is_empty() {
            self.group.read().await.map(|_| Vec::new())?
        } else {
            leadership.decide(valid).await?.0
        };
        let mut decided = decided.into_iter();
        let verdicts = malformed.into_iter().filter_map(|error| match error {
            Some(error) => Some(Err(error.into())),
            None => decided.next(),
        });
        let (applied, verdicts) = (&self.group.me.applied, verdicts.map(verdict_to_wire).collect());
        let (version, committed) = (applied.followed().version(), applied.last().map(log_id_to_wire));
        Ok(Response::new(pb::ProposeResponse { version, verdicts, committed }))
    }

    async fn read(&self, request: Request<pb::ReadRequest>) -> tonic::Result<Response<pb::ReadResponse>> {
        let pb::ReadRequest { cluster, groups, bookies } = request.into_inner();
        self.leadership_for(cluster)?;
        let catalog = self.group.read().await?;
        let commits =
            groups.iter().filter_map(|name| catalog.group_named(name)).flat_map(|it| catalog.unannounced(it.id));
        let progress = bookies.into_iter().map(NodeId).map(|id| Change::Progress(id, catalog.progress_of(id)));
        let changes = commits.chain(progress).map(Into::into).collect();
        Ok(Response::new(pb::ReadResponse { version: self.group.me.applied.followed().version(), changes }))
    }

    type WatchStream = BoxStream<'static, tonic::Result<pb::WatchResponse>>;

    async fn watch(&self, request: Request<pb::WatchRequest>) -> tonic::Result<Response<Self::WatchStream>> {
        let pb::WatchRequest { cluster, version, seen, as_bookie } = request.into_inner();
        let leadership = self.leadership_for(cluster)?;
        let lacks_it = || seen.is_some_and(|seen| !self.group.me.log.may_have(log_id_from_wire(seen)));
        // A leader that has been replaced unawares lacks it too, and fails this read.
        if lacks_it() && self.group.read().await.map(|_| lacks_it())? {
            let last_word = pb::WatchResponse { went_back: true, ..Default::default() };
            return Ok(Response::new(futures::stream::iter([Ok(last_word)]).boxed()));
        }
        Ok(Response::new(streams::watch(self.group.clone(), &leadership, version, as_bookie)?))
    }

    type HeartbeatStream = BoxStream<'static, tonic::Result<pb::HeartbeatResponse>>;

    async fn heartbeat(
        &self,
        request: Request<Streaming<pb::HeartbeatRequest>>,
    ) -> tonic::Result<Response<Self::HeartbeatStream>> {
        let mut beats = request.into_inner();
        let first = beats.message().await?.ok_or_else(|| Error::invalid("the stream holds no heartbeat"))?;
        let format = self.group.me.applied.catalog().format();
        Ok(Response::new(streams::heartbeats(self.leadership_for(first.cluster)?, format, first, beats)?))
    }

    async fn get_status(
        &self,
        request: Request<pb::GetStatusRequest>,
    ) -> tonic::Result<Response<pb::GetStatusResponse>> {
        let leadership = self.leadership_for(request.get_ref().cluster)?;
        self.group.read().await?;
        let reports = leadership.liveness.lock().reports();
        let snapshots = self.snapshots.lock().report();
        Ok(Response::new(Status { members: releases::members(self).await, reports, snapshots }.into()))
    }

    async fn replace_metadata_node(
        &self,
        request: Request<pb::ReplaceMetadataNodeRequest>,
    ) -> tonic::Result<Response<pb::ReplaceMetadataNodeResponse>> {
        let request = request.into_inner();
        let leadership = self.leadership_for(request.cluster)?;
        let _replacing = leadership.replacing.lock().await;
        replace::run(&self.env, &self.group, request).await?;
        Ok(Response::new(pb::ReplaceMetadataNodeResponse {}))
    }
}
