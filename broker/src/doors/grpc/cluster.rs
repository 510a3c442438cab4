//! The `Cluster` service.

use tidelog_metadata::NodeRole;
use tidelog_proto::wire::v1;
use tonic::{Request, Response};

use super::rules::admit;
use super::{Answer, Grpc};
use crate::admin::{self, operations, reopen, traffic};

#[tonic::async_trait]
impl v1::cluster_server::Cluster for Grpc {
    async fn get_cluster(&self, request: Request<v1::GetClusterRequest>) -> Answer<v1::GetClusterResponse> {
        admit(request).await?;
        Ok(Response::new(admin::cluster(&self.core).await?))
    }

    async fn get_traffic(&self, request: Request<v1::GetTrafficRequest>) -> Answer<v1::GetTrafficResponse> {
        Ok(Response::new(traffic::traffic(&self.core, admit(request).await?.1.only_this_broker).await?))
    }

    async fn drain_broker(&self, request: Request<v1::DrainBrokerRequest>) -> Answer<v1::DrainBrokerResponse> {
        let v1::DrainBrokerRequest { broker, undo } = admit(request).await?.1;
        let id = operations::set_leaving(&self.core, NodeRole::Broker, &broker, !undo).await?;
        Ok(Response::new(v1::DrainBrokerResponse { id: id.to_string() }))
    }

    async fn decommission_bookie(
        &self,
        request: Request<v1::DecommissionBookieRequest>,
    ) -> Answer<v1::DecommissionBookieResponse> {
        let v1::DecommissionBookieRequest { bookie, undo } = admit(request).await?.1;
        let id = operations::set_leaving(&self.core, NodeRole::Bookie, &bookie, !undo).await?;
        Ok(Response::new(v1::DecommissionBookieResponse { id: id.to_string() }))
    }

    async fn reopen_topic(&self, request: Request<v1::ReopenTopicRequest>) -> Answer<v1::ReopenTopicResponse> {
        Ok(Response::new(reopen::reopen(&self.core, admit(request).await?.1).await?))
    }

    async fn replace_metadata_node(
        &self,
        request: Request<v1::ReplaceMetadataNodeRequest>,
    ) -> Answer<v1::ReplaceMetadataNodeResponse> {
        let v1::ReplaceMetadataNodeRequest { member, new_id, new_address } = admit(request).await?.1;
        operations::replace_metadata_node(&self.core, &member, new_id, &new_address).await?;
        Ok(Response::new(v1::ReplaceMetadataNodeResponse {}))
    }
}
