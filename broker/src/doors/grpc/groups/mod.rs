//! The `Groups` service.

mod feed;
mod hello;
mod session;
mod unchecked;

use futures::stream::BoxStream;
use tidelog_proto::wire::v1;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status, Streaming};

use super::rules::{admit, caller};
use super::{Answer, Grpc, until_revoked};
use crate::groups;

/// So many groups with the longest names and a dozen topics each still make an answer under 4 MiB.
const PAGE_GROUPS: usize = 1_000;

#[tonic::async_trait]
impl v1::groups_server::Groups for Grpc {
    type JoinStream = BoxStream<'static, Result<v1::JoinResponse, Status>>;

    async fn join(&self, requests: Request<Streaming<v1::JoinRequest>>) -> Answer<Self::JoinStream> {
        let (caller, mut requests) = (caller(&requests), requests.into_inner());
        let session = hello::greet(&self.core, &caller, &mut requests).await?;
        let (events, mut outbox) = mpsc::channel(1);
        let task = tidelog_env::spawn(session.run(requests, events));
        let events = futures::stream::poll_fn(move |context| {
            let _lives_as_long_as_the_call = &task;
            outbox.poll_recv(context)
        });
        Ok(Response::new(until_revoked(caller, events)))
    }

    async fn list_groups(&self, request: Request<v1::ListGroupsRequest>) -> Answer<v1::ListGroupsResponse> {
        let (caller, request) = admit(request).await?;
        let (groups, has_more) = groups::list(&self.core, &caller, request.page_token, PAGE_GROUPS).await?;
        let next_page_token = groups.last().filter(|_| has_more).map(|last| last.name.clone()).unwrap_or_default();
        Ok(Response::new(v1::ListGroupsResponse { groups, next_page_token }))
    }

    async fn get_group(&self, request: Request<v1::GetGroupRequest>) -> Answer<v1::GetGroupResponse> {
        let (caller, v1::GetGroupRequest { name, topic }) = admit(request).await?;
        Ok(Response::new(v1::GetGroupResponse {
            group: Some(groups::describe(&self.core, &caller, &name, &topic).await?),
        }))
    }

    async fn commit_offsets(&self, request: Request<v1::CommitOffsetsRequest>) -> Answer<v1::CommitOffsetsResponse> {
        let v1::CommitOffsetsRequest { group, offsets } = admit(request).await?.1;
        groups::commit(&self.core, &group, &offsets).await?;
        Ok(Response::new(v1::CommitOffsetsResponse {}))
    }

    async fn seek_group(&self, request: Request<v1::SeekGroupRequest>) -> Answer<v1::SeekGroupResponse> {
        let (caller, request) = admit(request).await?;
        Ok(Response::new(v1::SeekGroupResponse { moves: groups::seek(&self.core, &caller, request).await? }))
    }

    async fn redrive_group(&self, request: Request<v1::RedriveGroupRequest>) -> Answer<v1::RedriveGroupResponse> {
        let (caller, request) = admit(request).await?;
        Ok(Response::new(groups::redrive(&self.core, &caller, request).await?))
    }

    async fn delete_group(&self, request: Request<v1::DeleteGroupRequest>) -> Answer<v1::DeleteGroupResponse> {
        groups::delete(&self.core, &admit(request).await?.1.name).await?;
        Ok(Response::new(v1::DeleteGroupResponse {}))
    }
}
