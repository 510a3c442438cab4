//! The `Cluster` service.

use tidelog_proto::wire::v1;
use tonic::{Request, Response};

use super::{Answer, Grpc};
use crate::admin;

#[tonic::async_trait]
impl v1::cluster_server::Cluster for Grpc {
    async fn get_cluster(&self, _: Request<v1::GetClusterRequest>) -> Answer<v1::GetClusterResponse> {
        Ok(Response::new(admin::cluster(&self.core).await?))
    }
}
