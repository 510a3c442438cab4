//! Answers brokers' calls to a subscription's queues, for the partitions that this broker owns.

mod acquiring;
mod clearing;
mod offering;
mod questions;
mod taking;

use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Subscription, SubscriptionKey};
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::{Error, Result, SubscriptionId, TopicId, limits};
use tokio::time::timeout;

pub(crate) use self::questions::verdict_of;
use crate::queue::{Queues, current};
use crate::timing;

impl Queues {
    /// The subscription, at the caller's revision or a later one, and the catalog that it is from.
    pub(super) async fn subscription_of(
        &self,
        target: Option<wire::Target>,
    ) -> Result<(Arc<Subscription>, Arc<Catalog>)> {
        let (key, catalog) = self.catalog_for(target).await?;
        Ok((current(&catalog, key)?.clone(), catalog))
    }

    /// A catalog that has the caller's revision of the subscription, or a later one.
    async fn catalog_for(&self, target: Option<wire::Target>) -> Result<(SubscriptionKey, Arc<Catalog>)> {
        let wire::Target { topic, subscription, revision } = target.unwrap_or_default();
        let (key, mut catalogs) = ((TopicId(topic), SubscriptionId(subscription)), self.router.metadata().watch());
        let is_current = |catalog: &Arc<Catalog>| match catalog.kept_subscription(key) {
            Some(found) => found.revision >= revision,
            None => catalog.counters().last_subscription >= key.1,
        };
        let behind = || Error::unavailable("the partition's owner has not heard of the subscription yet; try again");
        let catalog = timeout(timing::QUEUE_PATIENCE, catalogs.wait_for(is_current))
            .await
            .map_err(|_| behind())?
            .map_err(|_| behind())?
            .clone();
        Ok((key, catalog))
    }
}

/// Zero stands for the subscription's.
fn visibility_from_wire(millis: u64) -> Option<Duration> {
    let (least, most) = limits::VISIBILITY_TIMEOUT.into_inner();
    (millis > 0).then(|| Duration::from_millis(millis).clamp(least, most))
}
