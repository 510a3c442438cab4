//! The `Owners` service, through which brokers reach each other's partitions.

use tidelog_proto::Acks;
use tidelog_proto::batch::Batch;
use tidelog_proto::wire::owner::v1 as wire;
use tonic::{Request, Response};

use super::rules::admit;
use super::{Answer, Grpc};
use crate::core::Turn;

#[tonic::async_trait]
impl wire::owners_server::Owners for Grpc {
    async fn ask(&self, request: Request<wire::AskRequest>) -> Answer<wire::AskResponse> {
        Ok(Response::new(self.core.answer_as_owner(admit(request).await?.1).await?))
    }

    async fn publish_private(
        &self,
        request: Request<wire::PublishPrivateRequest>,
    ) -> Answer<wire::PublishPrivateResponse> {
        let publish = admit(request).await?.1.publish.unwrap_or_default();
        let batch = Batch::parse(publish.batch)?;
        let route = self.core.route(publish.target.unwrap_or_default()).await?.returning();
        let memory = self.core.reserve(batch.size_bytes()).await?;
        let published = self.core.publish(&route, batch, Acks::Majority, memory, Turn::default()).await?;
        Ok(Response::new(wire::PublishPrivateResponse { published: Some(published.into()) }))
    }
}
