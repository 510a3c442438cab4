//! The `Groups` service.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tidelog_proto::wire::v1;
use tonic::{Request, Response, Status, Streaming};

use super::{Answer, Grpc, incoming, next_page_token};

/// So many groups with the longest names and a dozen topics each still make an answer under 4 MiB.
const PAGE_GROUPS: usize = 1_000;

#[tonic::async_trait]
impl v1::groups_server::Groups for Grpc {
    type JoinStream = BoxStream<'static, Result<v1::JoinResponse, Status>>;

    async fn join(&self, requests: Request<Streaming<v1::JoinRequest>>) -> Answer<Self::JoinStream> {
        let (services, caller, requests) = self.open(requests)?;
        Ok(Response::new(services.groups.join(caller, incoming(requests)).await?.err_into().boxed()))
    }

    async fn list_groups(&self, request: Request<v1::ListGroupsRequest>) -> Answer<v1::ListGroupsResponse> {
        let (services, caller, request) = self.open(request)?;
        let (groups, has_more) = services.groups.list(&caller, request.page_token, PAGE_GROUPS).await;
        let next_page_token = next_page_token(groups.last().map(|last| &last.name), has_more);
        Ok(Response::new(v1::ListGroupsResponse { groups, next_page_token }))
    }

    async fn get_group(&self, request: Request<v1::GetGroupRequest>) -> Answer<v1::GetGroupResponse> {
        let (services, caller, v1::GetGroupRequest { name, topic }) = self.open(request)?;
        Ok(Response::new(v1::GetGroupResponse { group: Some(services.groups.describe(&caller, &name, &topic).await?) }))
    }

    async fn commit_offsets(&self, request: Request<v1::CommitOffsetsRequest>) -> Answer<v1::CommitOffsetsResponse> {
        let (services, caller, v1::CommitOffsetsRequest { group, offsets }) = self.open(request)?;
        services.groups.commit(&caller, &group, &offsets).await?;
        Ok(Response::new(v1::CommitOffsetsResponse {}))
    }

    async fn seek_group(&self, request: Request<v1::SeekGroupRequest>) -> Answer<v1::SeekGroupResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(v1::SeekGroupResponse { moves: services.groups.seek(&caller, request).await? }))
    }

    async fn redrive_group(&self, request: Request<v1::RedriveGroupRequest>) -> Answer<v1::RedriveGroupResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.groups.redrive(&caller, request).await?))
    }

    async fn delete_group(&self, request: Request<v1::DeleteGroupRequest>) -> Answer<v1::DeleteGroupResponse> {
        let (services, caller, request) = self.open(request)?;
        services.groups.delete(&caller, &request.name).await?;
        Ok(Response::new(v1::DeleteGroupResponse {}))
    }
}
