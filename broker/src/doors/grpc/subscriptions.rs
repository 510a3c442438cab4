//! The `Subscriptions` service, and the `Queues` service through which brokers reach each other's queues.

use futures::stream::BoxStream;
use tidelog_proto::wire::queue::v1 as queue_v1;
use tidelog_proto::wire::v1;
use tonic::{Request, Response, Status, Streaming};

use super::rules::{admit, caller};
use super::{Answer, Grpc, work};
use crate::queue;
use crate::subscriptions::{self, Checked};

#[tonic::async_trait]
impl v1::subscriptions_server::Subscriptions for Grpc {
    type WorkStream = BoxStream<'static, Result<v1::WorkResponse, Status>>;

    async fn create_subscription(
        &self,
        request: Request<v1::CreateSubscriptionRequest>,
    ) -> Answer<v1::CreateSubscriptionResponse> {
        let (caller, v1::CreateSubscriptionRequest { topic, name, settings }) = admit(request).await?;
        let change = settings.unwrap_or_default().try_into()?;
        let (subscription, created) = subscriptions::create(&self.core, &caller, (&topic, &name), change, None).await?;
        Ok(Response::new(v1::CreateSubscriptionResponse {
            subscription: Some(subscriptions::outline(&topic, &subscription)),
            created,
        }))
    }

    async fn get_subscription(
        &self,
        request: Request<v1::GetSubscriptionRequest>,
    ) -> Answer<v1::GetSubscriptionResponse> {
        let v1::GetSubscriptionRequest { topic, name } = admit(request).await?.1;
        Ok(Response::new(v1::GetSubscriptionResponse {
            subscription: Some(subscriptions::describe(&self.core, &topic, &name).await?),
        }))
    }

    async fn list_subscriptions(
        &self,
        request: Request<v1::ListSubscriptionsRequest>,
    ) -> Answer<v1::ListSubscriptionsResponse> {
        let (caller, request) = admit(request).await?;
        let subscriptions = subscriptions::list(&self.core, &caller, &request.topic).await?;
        Ok(Response::new(v1::ListSubscriptionsResponse { subscriptions }))
    }

    async fn update_subscription(
        &self,
        request: Request<v1::UpdateSubscriptionRequest>,
    ) -> Answer<v1::UpdateSubscriptionResponse> {
        let (caller, v1::UpdateSubscriptionRequest { topic, name, settings }) = admit(request).await?;
        let subscription =
            subscriptions::update(&self.core, &caller, (&topic, &name), settings.unwrap_or_default().try_into()?)
                .await?;
        Ok(Response::new(v1::UpdateSubscriptionResponse { subscription: Some(subscription) }))
    }

    async fn delete_subscription(
        &self,
        request: Request<v1::DeleteSubscriptionRequest>,
    ) -> Answer<v1::DeleteSubscriptionResponse> {
        let v1::DeleteSubscriptionRequest { topic, name } = admit(request).await?.1;
        subscriptions::delete(&self.core, &topic, &name).await?;
        Ok(Response::new(v1::DeleteSubscriptionResponse {}))
    }

    async fn receive(&self, request: Request<v1::ReceiveRequest>) -> Answer<v1::ReceiveResponse> {
        let (caller, request) = admit(request).await?;
        let deliveries = caller.until_revoked(subscriptions::receive(&self.core, request)).await??;
        Ok(Response::new(v1::ReceiveResponse { deliveries }))
    }

    async fn settle(&self, request: Request<v1::SettleRequest>) -> Answer<v1::SettleResponse> {
        let v1::SettleRequest { topic, subscription, settlement } = admit(request).await?.1;
        let checked = Checked::new(settlement.unwrap_or_default())?;
        let subscription = subscriptions::find(&self.core, &topic, &subscription).await?;
        Ok(Response::new(v1::SettleResponse {
            stale: subscriptions::settle(&self.core, &subscription, checked).await?,
        }))
    }

    async fn work(&self, requests: Request<Streaming<v1::WorkRequest>>) -> Answer<Self::WorkStream> {
        Ok(Response::new(work::serve(&self.core, caller(&requests), requests.into_inner()).await?))
    }

    async fn peek(&self, request: Request<v1::PeekRequest>) -> Answer<v1::PeekResponse> {
        Ok(Response::new(v1::PeekResponse {
            messages: subscriptions::peek(&self.core, admit(request).await?.1).await?,
        }))
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Answer<v1::ExplainResponse> {
        Ok(Response::new(v1::ExplainResponse {
            explanation: Some(subscriptions::explain(&self.core, admit(request).await?.1).await?),
        }))
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Answer<v1::CancelResponse> {
        Ok(Response::new(v1::CancelResponse {
            cancelled: subscriptions::cancel(&self.core, admit(request).await?.1).await?,
        }))
    }

    async fn seek_subscription(
        &self,
        request: Request<v1::SeekSubscriptionRequest>,
    ) -> Answer<v1::SeekSubscriptionResponse> {
        Ok(Response::new(subscriptions::seek(&self.core, admit(request).await?.1).await?))
    }

    async fn redrive_subscription(
        &self,
        request: Request<v1::RedriveSubscriptionRequest>,
    ) -> Answer<v1::RedriveSubscriptionResponse> {
        Ok(Response::new(subscriptions::redrive(&self.core, admit(request).await?.1).await?))
    }

    async fn purge_subscription(
        &self,
        request: Request<v1::PurgeSubscriptionRequest>,
    ) -> Answer<v1::PurgeSubscriptionResponse> {
        Ok(Response::new(subscriptions::purge(&self.core, admit(request).await?.1).await?))
    }
}

#[tonic::async_trait]
impl queue_v1::queues_server::Queues for Grpc {
    async fn take(&self, request: Request<queue_v1::TakeRequest>) -> Answer<queue_v1::TakeResponse> {
        Ok(Response::new(queue::take(&self.core, admit(request).await?.1).await?))
    }

    async fn ask(&self, request: Request<queue_v1::AskRequest>) -> Answer<queue_v1::AskResponse> {
        Ok(Response::new(queue::answer(&self.core, admit(request).await?.1).await?))
    }

    async fn measure(&self, request: Request<queue_v1::MeasureRequest>) -> Answer<queue_v1::MeasureResponse> {
        Ok(Response::new(queue::answer_measure(&self.core, admit(request).await?.1).await?))
    }

    async fn trim(&self, request: Request<queue_v1::TrimRequest>) -> Answer<queue_v1::TrimResponse> {
        queue::trim(&self.core, admit(request).await?.1).await?;
        Ok(Response::new(queue_v1::TrimResponse {}))
    }

    async fn r#return(&self, request: Request<queue_v1::ReturnRequest>) -> Answer<queue_v1::ReturnResponse> {
        let published = queue::store_returning(&self.core, admit(request).await?.1).await?;
        Ok(Response::new(queue_v1::ReturnResponse { published: Some(published.into()) }))
    }
}
