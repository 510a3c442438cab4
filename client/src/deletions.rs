//! Calls that delete topics and subscriptions, and restore or erase them.

use tidelog_proto::wire::v1::{self, Deleted, Subscription, Topic};
use tidelog_proto::{Result, check_name};

use crate::Client;
use crate::call::{call, present};

/// Which of the deleted topics or subscriptions with one name is to be restored, and how.
#[derive(Clone, Debug, Default)]
pub struct RestoreOptions {
    id: u64,
    new_name: String,
}

impl RestoreOptions {
    /// The one with this [`Deleted::id`]. That is needed if several have had the name.
    #[must_use]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Gives it another name, as it needs if its own has been taken.
    #[must_use]
    pub fn new_name(self, name: impl Into<String>) -> Self {
        Self { new_name: name.into(), ..self }
    }
}

/// None of the changes is repeated after [`OutcomeUnknown`](crate::ErrorCode::OutcomeUnknown), because the name may
/// stand for another by then.
impl Client {
    /// Deletes a topic with its messages and subscriptions. It can be restored for a time, a day by default.
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        self.remove_topic(name, false).await.map(drop)
    }

    /// Like [`Client::delete_topic`]. Unless the topic is to be erased at once, this tells how long it is kept.
    pub async fn remove_topic(&self, name: &str, erase: bool) -> Result<Option<Deleted>> {
        check_name("topic", name)?;
        let request = v1::DeleteTopicRequest { name: name.to_owned(), erase };
        Ok(call!(self, write, topics.delete_topic(request))?.deleted)
    }

    /// The same for a subscription.
    pub async fn remove_subscription(&self, topic: &str, name: &str, erase: bool) -> Result<Option<Deleted>> {
        let request = v1::DeleteSubscriptionRequest { topic: topic.to_owned(), name: name.to_owned(), erase };
        Ok(call!(self, write, subscriptions.delete_subscription(request))?.deleted)
    }

    /// The topics and subscriptions that can be restored, the latest first: all, or those under one topic's name.
    pub async fn deleted(&self, topic: Option<&str>) -> Result<v1::ListDeletedResponse> {
        let request = v1::ListDeletedRequest { topic: topic.unwrap_or_default().to_owned() };
        call!(self, read, topics.list_deleted(request))
    }

    /// Brings a deleted topic back, with its messages, subscriptions and groups' offsets.
    pub async fn restore_topic(&self, name: &str, RestoreOptions { id, new_name }: RestoreOptions) -> Result<Topic> {
        let request = v1::RestoreTopicRequest { name: name.to_owned(), id, new_name };
        present(call!(self, write, topics.restore_topic(request))?.topic)
    }

    /// Brings a deleted subscription back, with the state of its messages and those that have been published since.
    pub async fn restore_subscription(&self, topic: &str, name: &str, options: RestoreOptions) -> Result<Subscription> {
        let RestoreOptions { id, new_name } = options;
        let request = v1::RestoreSubscriptionRequest { topic: topic.to_owned(), name: name.to_owned(), id, new_name };
        present(call!(self, write, subscriptions.restore_subscription(request))?.subscription)
    }

    /// Erases the deleted topics with this name for good, or the one of them with this id.
    pub async fn erase_topic(&self, name: &str, id: Option<u64>) -> Result<Vec<Deleted>> {
        let request = v1::EraseTopicRequest { name: name.to_owned(), id: id.unwrap_or_default() };
        Ok(call!(self, write, topics.erase_topic(request))?.erased)
    }

    /// The same for subscriptions.
    pub async fn erase_subscription(&self, topic: &str, name: &str, id: Option<u64>) -> Result<Vec<Deleted>> {
        let request =
            v1::EraseSubscriptionRequest { topic: topic.to_owned(), name: name.to_owned(), id: id.unwrap_or_default() };
        Ok(call!(self, write, subscriptions.erase_subscription(request))?.erased)
    }
}
