//! Deleting, restoring and erasing.
//!
//! A deleted topic may lie about for the rest of a sequence. What is restored comes back within its step, and a deleted
//! subscription does not outlast that: the storms have those that are away for longer.

use anyhow::Result;
use tidelog_proto::wire::v1;

use super::topics::NAMES;
use crate::model::{Model, Sequence};

impl Sequence {
    pub(super) async fn delete_topic(&mut self) -> Result<()> {
        let name = self.dice.pick(&Vec::from_iter(self.model.topics.keys().cloned()));
        let request = v1::DeleteTopicRequest { name, erase: self.dice.one_in(2) };
        drop(self.call("Topics/DeleteTopic", request, Model::delete_topic).await);
        Ok(())
    }

    pub(super) async fn delete_subscription(&mut self) -> Result<()> {
        let Some((topic, name)) = self.any_queue(|_| true) else { return Ok(()) };
        let request =
            v1::DeleteSubscriptionRequest { topic: topic.clone(), name: name.clone(), erase: self.dice.one_in(2) };
        let answer = self.call("Subscriptions/DeleteSubscription", request, Model::delete_subscription).await;
        let id = answer.ok().and_then(|it| it.deleted).map_or(0, |it| it.id);
        self.erase_subscription((topic, name), id).await
    }

    pub(super) async fn list_deleted(&mut self) -> Result<()> {
        let request = v1::ListDeletedRequest { topic: self.maybe(2, &NAMES).unwrap_or_default().to_owned() };
        drop(self.call("Topics/ListDeleted", request, Model::list_deleted).await);
        Ok(())
    }

    pub(super) async fn erase_topic(&mut self) -> Result<()> {
        let (name, id) = self.maybe(1, &self.model.deleted_topics()).unwrap_or((NAMES[0].to_owned(), 1));
        let request = v1::EraseTopicRequest { name, id: self.dice.pick(&[0, id]) };
        drop(self.call("Topics/EraseTopic", request, Model::erase_topic).await);
        Ok(())
    }

    pub(super) async fn erase_all(&mut self) -> Result<()> {
        let caller = self.caller.take();
        for (name, id) in self.model.deleted_topics() {
            self.call("Topics/EraseTopic", v1::EraseTopicRequest { name, id }, Model::erase_topic).await?;
        }
        self.caller = caller;
        Ok(())
    }

    /// Follows each deletion of a subscription, and is refused if that has kept nothing.
    pub(super) async fn erase_subscription(&mut self, (topic, name): (String, String), id: u64) -> Result<()> {
        self.caller = None;
        let request = v1::EraseSubscriptionRequest { topic, name, id: self.dice.pick(&[0, id]) };
        drop(self.call("Subscriptions/EraseSubscription", request, Model::erase_subscription).await);
        Ok(())
    }

    /// Without its id, the restoration is refused if an earlier topic of that name is deleted too.
    pub(super) async fn delete_and_restore_topic(&mut self) -> Result<()> {
        let name = self.any_topic();
        if !self.model.transactions.is_empty() {
            return Ok(());
        }
        let request = v1::DeleteTopicRequest { name: name.clone(), erase: false };
        let Ok(v1::DeleteTopicResponse { deleted: Some(deleted) }) =
            self.call("Topics/DeleteTopic", request, Model::delete_topic).await
        else {
            return Ok(());
        };
        self.list_deleted().await?;
        let request = v1::RestoreTopicRequest {
            new_name: self.maybe(2, std::slice::from_ref(&name)).unwrap_or_default(),
            name,
            id: 0,
        };
        if self.dice.one_in(2) || self.call("Topics/RestoreTopic", request.clone(), Model::restore_topic).await.is_err()
        {
            self.caller = None;
            self.call(
                "Topics/RestoreTopic",
                v1::RestoreTopicRequest { id: deleted.id, ..request },
                Model::restore_topic,
            )
            .await?;
        }
        Ok(())
    }

    pub(super) async fn delete_and_restore_subscription(&mut self) -> Result<()> {
        let Some((topic, name)) = self.any_queue(|_| true).filter(|_| self.model.transactions.is_empty()) else {
            return Ok(());
        };
        let request = v1::DeleteSubscriptionRequest { topic: topic.clone(), name: name.clone(), erase: false };
        let deleted = self.call("Subscriptions/DeleteSubscription", request, Model::delete_subscription).await;
        let Ok(v1::DeleteSubscriptionResponse { deleted: Some(deleted) }) = deleted else { return Ok(()) };
        self.list_deleted().await?;
        self.caller = None;
        let (id, new_name) =
            (self.dice.pick(&[0, deleted.id]), self.maybe(2, std::slice::from_ref(&name)).unwrap_or_default());
        let request = v1::RestoreSubscriptionRequest { topic, name, id, new_name };
        self.call("Subscriptions/RestoreSubscription", request, Model::restore_subscription).await?;
        Ok(())
    }
}
