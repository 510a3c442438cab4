//! A subscription has a queue at the owner of each partition, and this service makes one of them all.

mod clearing;
mod inspecting;
mod letters;
mod managing;
mod receiving;
mod roster;
mod settling;
pub mod sharing;
mod worker;

use std::sync::Arc;

use futures::FutureExt;
use tidelog_metadata::{Catalog, Subscription};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Result, check_name};

pub(super) use self::managing::check_reach;
pub(super) use self::receiving::Wish;
pub(super) use self::settling::Checked;
use crate::access::Caller;
use crate::access::rules::Rule;
use crate::queue::Queues;
use crate::routing::Router;

const DEFAULT_MESSAGES: usize = 10;

/// The service for subscriptions. Cheap to clone.
#[derive(Clone)]
pub struct Subscriptions {
    pub(super) router: Router,
    pub(super) queues: Queues,
}

impl Subscriptions {
    /// A subscription by its names. One that this broker does not know is looked up again, in a catalog that is current.
    pub(super) async fn find(&self, topic: &str, name: &str) -> Result<Arc<Subscription>> {
        let (id, metadata) = (self.router.topic(topic).await?.id, self.router.metadata());
        if let Some(found) = metadata.catalog().subscription_named(id, name) {
            return Ok(found.clone());
        }
        check_name("subscription", name)?;
        let catalog = metadata.sync().await?;
        let found = catalog.topic_named(topic).and_then(|topic| catalog.subscription_named(topic.id, name));
        found.cloned().ok_or_else(|| Error::subscription_not_found(topic, name))
    }

    /// The way in for a call on one subscription: admits the caller by `rule`, looks the names up, and makes the call.
    async fn on<T, F: Future<Output = Result<T>> + Send>(
        &self,
        (caller, rule): (&Caller, Rule),
        (topic, name): (&str, &str),
        lookup: Lookup,
        call: impl FnOnce(Arc<Subscription>) -> F,
    ) -> Result<T> {
        caller.admit(rule.on_subscription(topic, name)).await?;
        if lookup == Lookup::Latest {
            self.router.latest_catalog().await;
        }
        let found = self.find(topic, name).await?;
        self.unless_replaced(call(found.clone()).boxed().await, topic, &found).await
    }

    /// See [`Router::unless_replaced`].
    async fn unless_replaced<T>(&self, outcome: Result<T>, topic: &str, found: &Subscription) -> Result<T> {
        let is_replaced = |now: &Catalog| {
            let named = now.topic_named(topic).and_then(|topic| now.subscription_named(topic.id, &found.name));
            named.is_some_and(|named| named.key != found.key)
        };
        self.router.unless_replaced(outcome, is_replaced).await
    }
}

/// Which catalog a call finds its subscription in.
#[derive(PartialEq)]
enum Lookup {
    /// The one at hand, so that messages never wait for metadata.
    Known,
    /// The latest, if metadata answers.
    Latest,
}

/// The `max_messages` of a request, in which zero stands for the default.
fn how_many(request: &str, asked: u32, most: usize) -> Result<usize> {
    match asked as usize {
        0 => Ok(DEFAULT_MESSAGES),
        asked if asked <= most => Ok(asked),
        _ => Err(Error::invalid(format!("{request} may ask for 1 to {most} messages, not {asked}"))),
    }
}

/// A subscription without its counts.
pub(super) fn outline(topic: &str, subscription: &Subscription) -> v1::Subscription {
    v1::Subscription {
        topic: topic.to_owned(),
        name: subscription.name.clone(),
        settings: Some(subscription.settings.clone().into()),
        temporary: subscription.is_temporary,
        ..Default::default()
    }
}
