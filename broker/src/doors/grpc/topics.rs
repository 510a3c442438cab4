//! The `Topics` service.

use tidelog_proto::wire::v1;
use tonic::{Request, Response};

use super::rules::admit;
use super::{Answer, Grpc};
use crate::admin;

/// So many topics with the longest names still make an answer under 4 MiB.
const PAGE_TOPICS: usize = 10_000;

#[tonic::async_trait]
impl v1::topics_server::Topics for Grpc {
    async fn create_topic(&self, request: Request<v1::CreateTopicRequest>) -> Answer<v1::CreateTopicResponse> {
        let v1::CreateTopicRequest { name, settings } = admit(request).await?.1;
        let (topic, created) = self.core.create_topic(&name, settings.unwrap_or_default().try_into()?).await?;
        let topic = admin::topic_after_create(&self.core, &topic, created).await?;
        Ok(Response::new(v1::CreateTopicResponse { topic: Some(topic), created }))
    }

    async fn get_topic(&self, request: Request<v1::GetTopicRequest>) -> Answer<v1::GetTopicResponse> {
        let v1::GetTopicRequest { name, without_ends, for_publishing, with_hot_keys } = admit(request).await?.1;
        let core = &self.core;
        let found = if for_publishing { core.topic_for_publishing(&name).await } else { core.topic(&name).await }?;
        // A client that only routes must not wait for metadata.
        let topic = if with_hot_keys {
            admin::topic_with_hot_keys(core, &name).await?
        } else if without_ends {
            admin::describe_topic(&core.metadata()?.catalog(), &found, &Default::default())
        } else {
            admin::topic_named(core, &name).await?
        };
        Ok(Response::new(v1::GetTopicResponse { topic: Some(topic) }))
    }

    async fn list_topics(&self, request: Request<v1::ListTopicsRequest>) -> Answer<v1::ListTopicsResponse> {
        let (caller, v1::ListTopicsRequest { page_token: after }) = admit(request).await?;
        let catalog = admin::latest_catalog(&self.core).await?;
        let mut rest = admin::topics_for(&catalog, &caller).skip_while(|topic| topic.name <= after);
        let topics: Vec<_> = rest.by_ref().take(PAGE_TOPICS).map(|topic| admin::outline_topic(topic)).collect();
        let next_page_token = rest.next().and(topics.last()).map(|last| last.name.clone()).unwrap_or_default();
        Ok(Response::new(v1::ListTopicsResponse { topics, next_page_token }))
    }

    async fn update_topic(&self, request: Request<v1::UpdateTopicRequest>) -> Answer<v1::UpdateTopicResponse> {
        let v1::UpdateTopicRequest { name, settings } = admit(request).await?.1;
        let topic = self.core.update_topic(&name, settings.unwrap_or_default().try_into()?).await?;
        Ok(Response::new(v1::UpdateTopicResponse { topic: Some(admin::topic_with_ends(&self.core, &topic).await?) }))
    }

    async fn offload_topic(&self, request: Request<v1::OffloadTopicRequest>) -> Answer<v1::OffloadTopicResponse> {
        let topic = admin::offload(&self.core, &admit(request).await?.1.name).await?;
        Ok(Response::new(v1::OffloadTopicResponse { topic: Some(topic) }))
    }

    async fn delete_topic(&self, request: Request<v1::DeleteTopicRequest>) -> Answer<v1::DeleteTopicResponse> {
        self.core.delete_topic(&admit(request).await?.1.name).await?;
        Ok(Response::new(v1::DeleteTopicResponse {}))
    }
}
