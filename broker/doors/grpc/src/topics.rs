//! The `Topics` service.

use tidelog_proto::wire::v1;
use tonic::{Request, Response};

use super::{Answer, Grpc, next_page_token};

/// So many topics with the longest names still make an answer under 4 MiB.
const PAGE_TOPICS: usize = 10_000;

#[tonic::async_trait]
impl v1::topics_server::Topics for Grpc {
    async fn create_topic(&self, request: Request<v1::CreateTopicRequest>) -> Answer<v1::CreateTopicResponse> {
        let (services, caller, v1::CreateTopicRequest { name, settings }) = self.open(request)?;
        let (topic, created) = services.topics.create(&caller, &name, settings.unwrap_or_default().try_into()?).await?;
        Ok(Response::new(v1::CreateTopicResponse {
            topic: Some(services.topics.after_create(&topic, created).await),
            created,
        }))
    }

    async fn get_topic(&self, request: Request<v1::GetTopicRequest>) -> Answer<v1::GetTopicResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(v1::GetTopicResponse { topic: Some(services.topics.describe(&caller, request).await?) }))
    }

    async fn list_topics(&self, request: Request<v1::ListTopicsRequest>) -> Answer<v1::ListTopicsResponse> {
        let (services, caller, request) = self.open(request)?;
        let (topics, has_more) = services.topics.list(&caller, request.page_token, PAGE_TOPICS, false).await;
        let next_page_token = next_page_token(topics.last().map(|last| &last.name), has_more);
        Ok(Response::new(v1::ListTopicsResponse { topics, next_page_token }))
    }

    async fn update_topic(&self, request: Request<v1::UpdateTopicRequest>) -> Answer<v1::UpdateTopicResponse> {
        let (services, caller, v1::UpdateTopicRequest { name, settings }) = self.open(request)?;
        let topic = services.topics.update(&caller, &name, settings.unwrap_or_default().try_into()?).await?;
        Ok(Response::new(v1::UpdateTopicResponse { topic: Some(services.topics.with_ends(&topic).await) }))
    }

    async fn offload_topic(&self, request: Request<v1::OffloadTopicRequest>) -> Answer<v1::OffloadTopicResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(v1::OffloadTopicResponse {
            topic: Some(services.topics.offload(&caller, &request.name).await?),
        }))
    }

    async fn delete_topic(&self, request: Request<v1::DeleteTopicRequest>) -> Answer<v1::DeleteTopicResponse> {
        let (services, caller, request) = self.open(request)?;
        let deleted = services.deletions.delete_topic(&caller, &request.name, request.erase).await?;
        Ok(Response::new(v1::DeleteTopicResponse { deleted }))
    }

    async fn list_deleted(&self, request: Request<v1::ListDeletedRequest>) -> Answer<v1::ListDeletedResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.deletions.list(&caller, &request.topic).await))
    }

    async fn restore_topic(&self, request: Request<v1::RestoreTopicRequest>) -> Answer<v1::RestoreTopicResponse> {
        let (services, caller, request) = self.open(request)?;
        let topic = services.deletions.restore_topic(&caller, request).await?;
        Ok(Response::new(v1::RestoreTopicResponse { topic: Some(services.topics.with_ends(&topic).await) }))
    }

    async fn erase_topic(&self, request: Request<v1::EraseTopicRequest>) -> Answer<v1::EraseTopicResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(v1::EraseTopicResponse { erased: services.deletions.erase_topic(&caller, request).await? }))
    }
}
