//! The `Mirrors` service.

use tidelog_proto::wire::mirror::v1 as wire;
use tonic::{Request, Response};

use crate::{Answer, Grpc};

#[tonic::async_trait]
impl wire::mirrors_server::Mirrors for Grpc {
    async fn begin_mirror(&self, request: Request<wire::BeginMirrorRequest>) -> Answer<wire::BeginMirrorResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(wire::BeginMirrorResponse {
            topic: Some(services.topics.begin_mirror(&caller, request).await?),
        }))
    }

    async fn skip_offsets(&self, request: Request<wire::SkipOffsetsRequest>) -> Answer<wire::SkipOffsetsResponse> {
        let (services, caller, request) = self.open(request)?;
        services.topics.skip_offsets(&caller, request).await?;
        Ok(Response::new(wire::SkipOffsetsResponse {}))
    }

    async fn end_mirror(&self, request: Request<wire::EndMirrorRequest>) -> Answer<wire::EndMirrorResponse> {
        let (services, caller, request) = self.open(request)?;
        services.topics.end_mirror(&caller, &request.name).await?;
        Ok(Response::new(wire::EndMirrorResponse {}))
    }
}
