//! Subscriptions, for whichever front door asks. A subscription has a queue at the owner of each partition, and this
//! makes one of them all.

mod asking;
mod clearing;
mod inspecting;
mod managing;
mod receiving;
mod settling;

use std::sync::Arc;

use tidelog_metadata::{Catalog, Subscription, SubscriptionKey};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Result, check_name};

pub(crate) use self::asking::{ask, ask_all, measure_at, return_at, target, trim_at};
pub(crate) use self::clearing::{purge, redrive, seek};
pub(crate) use self::inspecting::{counts, describe, explain, list, peek};
pub(crate) use self::managing::{create, delete, dismiss_by_name, update};
pub(crate) use self::receiving::{Pulled, Wish, pull, receive, wait_for_offer};
pub(crate) use self::settling::{Checked, cancel, settle};
use crate::core::Core;

/// A subscription by its names. One that this broker does not know is looked up again, in a catalog that is current.
pub(crate) async fn find(core: &Core, topic: &str, name: &str) -> Result<Arc<Subscription>> {
    let (id, metadata) = (core.topic(topic).await?.id, core.metadata()?);
    if let Some(found) = metadata.catalog().subscription_named(id, name) {
        return Ok(found.clone());
    }
    check_name("subscription", name)?;
    let catalog = metadata.sync().await?;
    let found = catalog.topic_named(topic).and_then(|topic| catalog.subscription_named(topic.id, name));
    found.cloned().ok_or_else(|| Error::subscription_not_found(topic, name))
}

/// The same, after catching up with metadata if that answers.
async fn find_latest(core: &Core, topic: &str, name: &str) -> Result<Arc<Subscription>> {
    crate::admin::latest_catalog(core).await?;
    find(core, topic, name).await
}

/// A subscription as it is now.
pub(crate) fn current(catalog: &Catalog, key: SubscriptionKey) -> Result<&Arc<Subscription>> {
    catalog
        .subscription(key)
        .ok_or_else(|| Error::new(ErrorCode::SubscriptionNotFound, "the subscription has been deleted"))
}

/// A subscription without its counts.
pub(crate) fn outline(topic: &str, subscription: &Subscription) -> v1::Subscription {
    v1::Subscription {
        topic: topic.to_owned(),
        name: subscription.name.clone(),
        settings: Some(subscription.settings.clone().into()),
        temporary: subscription.is_temporary,
        ..Default::default()
    }
}
