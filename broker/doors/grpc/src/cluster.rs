//! The `Cluster` service.

use tidelog_metadata::NodeRole;
use tidelog_proto::wire::v1;
use tonic::{Request, Response};

use super::{Answer, Grpc};

#[tonic::async_trait]
impl v1::cluster_server::Cluster for Grpc {
    async fn get_cluster(&self, _: Request<v1::GetClusterRequest>) -> Answer<v1::GetClusterResponse> {
        Ok(Response::new(self.engine.services()?.cluster.describe().await))
    }

    async fn get_traffic(&self, request: Request<v1::GetTrafficRequest>) -> Answer<v1::GetTrafficResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.cluster.traffic(&caller, request.only_this_broker).await?))
    }

    async fn drain_broker(&self, request: Request<v1::DrainBrokerRequest>) -> Answer<v1::DrainBrokerResponse> {
        let (services, caller, v1::DrainBrokerRequest { broker, undo }) = self.open(request)?;
        let id = services.cluster.set_leaving(&caller, NodeRole::Broker, &broker, !undo).await?;
        Ok(Response::new(v1::DrainBrokerResponse { id: id.to_string() }))
    }

    async fn decommission_bookie(
        &self,
        request: Request<v1::DecommissionBookieRequest>,
    ) -> Answer<v1::DecommissionBookieResponse> {
        let (services, caller, v1::DecommissionBookieRequest { bookie, undo }) = self.open(request)?;
        let id = services.cluster.set_leaving(&caller, NodeRole::Bookie, &bookie, !undo).await?;
        Ok(Response::new(v1::DecommissionBookieResponse { id: id.to_string() }))
    }

    async fn reopen_topic(&self, request: Request<v1::ReopenTopicRequest>) -> Answer<v1::ReopenTopicResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.cluster.reopen(&caller, request).await?))
    }

    async fn replace_metadata_node(
        &self,
        request: Request<v1::ReplaceMetadataNodeRequest>,
    ) -> Answer<v1::ReplaceMetadataNodeResponse> {
        let (services, caller, v1::ReplaceMetadataNodeRequest { member, new_id, new_address }) = self.open(request)?;
        services.cluster.replace_metadata_node(&caller, &member, new_id, &new_address).await?;
        Ok(Response::new(v1::ReplaceMetadataNodeResponse {}))
    }
}
