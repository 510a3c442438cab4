//! Answers brokers' calls to a subscription's queues, for the partitions that this broker owns.

mod clearing;
mod questions;
mod taking;

use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Subscription};
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::{Error, Result, SubscriptionId, TopicId};
use tokio::time::timeout;

pub(crate) use self::questions::{answer, verdict_of};
pub(crate) use self::taking::take;
use crate::core::Core;
use crate::subscriptions::current;

/// How long a call waits for a queue to be restored, or to read what it needs to answer well.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// The subscription, at the caller's revision or a later one, and the catalog that it is from.
pub(super) async fn find(core: &Core, target: Option<wire::Target>) -> Result<(Arc<Subscription>, Arc<Catalog>)> {
    let wire::Target { topic, subscription, revision } = target.unwrap_or_default();
    let (key, mut catalogs) = ((TopicId(topic), SubscriptionId(subscription)), core.metadata()?.watch());
    let is_current = |catalog: &Arc<Catalog>| match catalog.subscription(key) {
        Some(found) => found.revision >= revision,
        None => catalog.counters().last_subscription >= key.1,
    };
    let behind = || Error::unavailable("the partition's owner has not heard of the subscription yet; try again");
    let catalog =
        timeout(PATIENCE, catalogs.wait_for(is_current)).await.map_err(|_| behind())?.map_err(|_| behind())?.clone();
    Ok((current(&catalog, key)?.clone(), catalog))
}
