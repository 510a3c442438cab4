//! A subscription has a queue at the owner of each partition, and this service makes one of them all.

mod clearing;
mod inspecting;
mod managing;
mod receiving;
mod settling;
mod worker;

use std::sync::Arc;

use futures::future::BoxFuture;
use tidelog_metadata::{Catalog, Subscription};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Result, check_name};

use crate::queue::Queues;
use crate::routing::Router;

/// The service for subscriptions. Cheap to clone.
#[derive(Clone)]
pub struct Subscriptions {
    pub(super) router: Router,
    pub(super) queues: Queues,
}

impl Subscriptions {
    /// A subscription by its names. One that this broker does not know is looked up again, in a catalog that is current.
    async fn find(&self, topic: &str, name: &str) -> Result<Arc<Subscription>> {
        let (id, metadata) = (self.router.topic(topic).await?.id, self.router.metadata());
        if let Some(found) = metadata.catalog().subscription_named(id, name) {
            return Ok(found.clone());
        }
        check_name("subscription", name)?;
        let catalog = metadata.sync().await?;
        let found = catalog.topic_named(topic).and_then(|topic| catalog.subscription_named(topic.id, name));
        found.cloned().ok_or_else(|| Error::subscription_not_found(topic, name))
    }

    /// The same, after catching up with metadata if that answers.
    async fn find_latest(&self, topic: &str, name: &str) -> Result<Arc<Subscription>> {
        self.router.latest_catalog().await;
        self.find(topic, name).await
    }

    /// A broker that is behind may take names for those of a topic or subscription that has been deleted, and learn of that
    /// on the way. If they stand for another by now, the caller is told to try again, and not that there is none.
    async fn unless_replaced<T>(&self, topic: &str, name: Option<&str>, call: BoxFuture<'_, Result<T>>) -> Result<T> {
        let resolve = |catalog: &Catalog| {
            let topic = catalog.topic_named(topic)?.id;
            name.map_or(Some((topic, None)), |name| Some((topic, Some(catalog.subscription_named(topic, name)?.key))))
        };
        let before = resolve(&self.router.catalog());
        match call.await {
            Err(error) if matches!(error.code, ErrorCode::TopicNotFound | ErrorCode::SubscriptionNotFound) => {
                let is_replaced = resolve(&*self.router.latest_catalog().await).is_some_and(|now| Some(now) != before);
                let replaced = || Error::unavailable("it has been deleted and created again meanwhile; try again");
                Err(if is_replaced { replaced() } else { error })
            }
            outcome => outcome,
        }
    }
}

/// A subscription without its counts.
fn outline(topic: &str, subscription: &Subscription) -> v1::Subscription {
    v1::Subscription {
        topic: topic.to_owned(),
        name: subscription.name.clone(),
        settings: Some(subscription.settings.clone().into()),
        temporary: subscription.is_temporary,
        ..Default::default()
    }
}
