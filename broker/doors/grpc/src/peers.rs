//! The `Owners`, `Queues` and `Coordinators` services, through which brokers reach what the others own.

use tidelog_proto::bulk::{self, Senders};
use tidelog_proto::wire::coordinator::v1 as coordinator;
use tidelog_proto::wire::owner::v1 as owner;
use tidelog_proto::wire::queue::v1 as queue;
use tidelog_proto::wire::queue::v1::queues_server::{Queues, QueuesServer};
use tonic::{Request, Response, Status};

use super::{Answer, Grpc};

#[tonic::async_trait]
impl owner::owners_server::Owners for Grpc {
    async fn ask(&self, request: Request<owner::AskRequest>) -> Answer<owner::AskResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.peers(&caller)?.ask_partitions(request).await))
    }

    async fn publish_private(
        &self,
        request: Request<owner::PublishPrivateRequest>,
    ) -> Answer<owner::PublishPrivateResponse> {
        let (services, caller, request) = self.open(request)?;
        let published = services.peers(&caller)?.publish_private(request.publish.unwrap_or_default()).await?;
        Ok(Response::new(owner::PublishPrivateResponse { published: Some(published.into()) }))
    }
}

#[tonic::async_trait]
impl coordinator::coordinators_server::Coordinators for Grpc {
    async fn ask(&self, request: Request<coordinator::AskRequest>) -> Answer<coordinator::AskResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.peers(&caller)?.ask_coordinator(request).await?))
    }

    async fn mark(&self, request: Request<coordinator::MarkRequest>) -> Answer<coordinator::MarkResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.peers(&caller)?.mark(request).await))
    }
}

pub(super) fn queues_service(grpc: Grpc) -> bulk::Server<QueuesServer<Grpc>, Grpc> {
    bulk::Server::new(QueuesServer::new(grpc.clone()), grpc, Senders::Clients).unary(queue::TAKE, take)
}

async fn take(grpc: Grpc, request: Request<queue::TakeRequest>) -> Result<queue::TakeResponse, Status> {
    let (services, caller, request) = grpc.open(request)?;
    Ok(services.peers(&caller)?.take(request).await?)
}

#[tonic::async_trait]
impl Queues for Grpc {
    async fn ask(&self, request: Request<queue::AskRequest>) -> Answer<queue::AskResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.peers(&caller)?.ask_queues(request).await?))
    }

    async fn list_workers(&self, request: Request<queue::ListWorkersRequest>) -> Answer<queue::ListWorkersResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.peers(&caller)?.list_workers(request)))
    }

    async fn measure(&self, request: Request<queue::MeasureRequest>) -> Answer<queue::MeasureResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.peers(&caller)?.measure(request).await?))
    }

    async fn trim(&self, request: Request<queue::TrimRequest>) -> Answer<queue::TrimResponse> {
        let (services, caller, request) = self.open(request)?;
        services.peers(&caller)?.trim(request).await?;
        Ok(Response::new(queue::TrimResponse {}))
    }
}
