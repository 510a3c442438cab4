//! The `Subscriptions` service.

use futures::{StreamExt, TryStreamExt};
use tidelog_proto::bulk::{self, Incoming, Senders};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::subscriptions_server::{Subscriptions, SubscriptionsServer};
use tonic::{Request, Response};

use super::{Answer, Answers, Grpc, incoming};

pub(super) fn service(grpc: Grpc) -> bulk::Server<SubscriptionsServer<Grpc>, Grpc> {
    bulk::Server::new(SubscriptionsServer::new(grpc.clone()), grpc, Senders::Clients).streaming(v1::WORK, work)
}

async fn work(grpc: Grpc, requests: Request<Incoming<v1::WorkRequest>>) -> Answers<v1::WorkResponse> {
    let (services, caller, requests) = grpc.open(requests)?;
    Ok(services.subscriptions.work(caller, incoming(requests)).await?.err_into().boxed())
}

#[tonic::async_trait]
impl Subscriptions for Grpc {
    async fn create_subscription(
        &self,
        request: Request<v1::CreateSubscriptionRequest>,
    ) -> Answer<v1::CreateSubscriptionResponse> {
        let (services, caller, v1::CreateSubscriptionRequest { topic, name, settings }) = self.open(request)?;
        let change = settings.unwrap_or_default().try_into()?;
        let (subscription, created) = services.subscriptions.create(&caller, (&topic, &name), change).await?;
        Ok(Response::new(v1::CreateSubscriptionResponse { subscription: Some(subscription), created }))
    }

    async fn get_subscription(
        &self,
        request: Request<v1::GetSubscriptionRequest>,
    ) -> Answer<v1::GetSubscriptionResponse> {
        let (services, caller, request) = self.open(request)?;
        let subscription = Some(services.subscriptions.describe(&caller, request).await?);
        Ok(Response::new(v1::GetSubscriptionResponse { subscription }))
    }

    async fn list_subscriptions(
        &self,
        request: Request<v1::ListSubscriptionsRequest>,
    ) -> Answer<v1::ListSubscriptionsResponse> {
        let (services, caller, request) = self.open(request)?;
        let subscriptions = services.subscriptions.list(&caller, &request.topic).await?;
        Ok(Response::new(v1::ListSubscriptionsResponse { subscriptions }))
    }

    async fn update_subscription(
        &self,
        request: Request<v1::UpdateSubscriptionRequest>,
    ) -> Answer<v1::UpdateSubscriptionResponse> {
        let (services, caller, v1::UpdateSubscriptionRequest { topic, name, settings }) = self.open(request)?;
        let change = settings.unwrap_or_default().try_into()?;
        let subscription = Some(services.subscriptions.update(&caller, (&topic, &name), change).await?);
        Ok(Response::new(v1::UpdateSubscriptionResponse { subscription }))
    }

    async fn delete_subscription(
        &self,
        request: Request<v1::DeleteSubscriptionRequest>,
    ) -> Answer<v1::DeleteSubscriptionResponse> {
        let (services, caller, request) = self.open(request)?;
        let deleted = services.deletions.delete_subscription(&caller, request).await?;
        Ok(Response::new(v1::DeleteSubscriptionResponse { deleted }))
    }

    async fn restore_subscription(
        &self,
        request: Request<v1::RestoreSubscriptionRequest>,
    ) -> Answer<v1::RestoreSubscriptionResponse> {
        let (services, caller, request) = self.open(request)?;
        let subscription = Some(services.deletions.restore_subscription(&caller, request).await?);
        Ok(Response::new(v1::RestoreSubscriptionResponse { subscription }))
    }

    async fn erase_subscription(
        &self,
        request: Request<v1::EraseSubscriptionRequest>,
    ) -> Answer<v1::EraseSubscriptionResponse> {
        let (services, caller, request) = self.open(request)?;
        let erased = services.deletions.erase_subscription(&caller, request).await?;
        Ok(Response::new(v1::EraseSubscriptionResponse { erased }))
    }

    async fn receive(&self, request: Request<v1::ReceiveRequest>) -> Answer<v1::ReceiveResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(v1::ReceiveResponse { deliveries: services.subscriptions.receive(&caller, request).await? }))
    }

    async fn settle(&self, request: Request<v1::SettleRequest>) -> Answer<v1::SettleResponse> {
        let (services, caller, v1::SettleRequest { topic, subscription, settlement }) = self.open(request)?;
        let stale =
            services.subscriptions.settle(&caller, (&topic, &subscription), settlement.unwrap_or_default()).await?;
        Ok(Response::new(v1::SettleResponse { stale }))
    }

    async fn peek(&self, request: Request<v1::PeekRequest>) -> Answer<v1::PeekResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.subscriptions.peek(&caller, request).await?))
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Answer<v1::ExplainResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(v1::ExplainResponse {
            explanation: Some(services.subscriptions.explain(&caller, request).await?),
        }))
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Answer<v1::CancelResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(v1::CancelResponse { cancelled: services.subscriptions.cancel(&caller, request).await? }))
    }

    async fn seek_subscription(
        &self,
        request: Request<v1::SeekSubscriptionRequest>,
    ) -> Answer<v1::SeekSubscriptionResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.subscriptions.seek(&caller, request).await?))
    }

    async fn redrive_subscription(
        &self,
        request: Request<v1::RedriveSubscriptionRequest>,
    ) -> Answer<v1::RedriveSubscriptionResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.subscriptions.redrive(&caller, request).await?))
    }

    async fn purge_subscription(
        &self,
        request: Request<v1::PurgeSubscriptionRequest>,
    ) -> Answer<v1::PurgeSubscriptionResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.subscriptions.purge(&caller, request).await?))
    }
}
