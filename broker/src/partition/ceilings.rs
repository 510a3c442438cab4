//! How far a partition may grow before a subscription that refuses publishes is full.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tidelog_metadata::Catalog;
use tidelog_proto::{Error, ErrorCode, Offset, Result, SubscriptionId, TopicId};

/// Queues set them, and the appender keeps to them. Cheap to clone.
#[derive(Clone, Default)]
pub(crate) struct Ceilings(Arc<Mutex<BTreeMap<SubscriptionId, Offset>>>);

impl Ceilings {
    pub(crate) fn set(&self, subscription: SubscriptionId, ceiling: Option<Offset>) {
        match ceiling {
            Some(ceiling) => self.0.lock().insert(subscription, ceiling),
            None => self.0.lock().remove(&subscription),
        };
    }

    /// Whether the partition may grow to `end`.
    pub(super) fn check(&self, catalog: &Catalog, topic: TopicId, end: Offset) -> Result<()> {
        for subscription in catalog.subscriptions_of(topic).filter(|it| it.settings.limits_publishes()) {
            let (name, most) = (&subscription.name, subscription.settings.max_length);
            let loading = || Error::unavailable(format!("subscription {name:?} is counting its messages; try again"));
            if end > self.0.lock().get(&subscription.key.1).copied().ok_or_else(loading)? {
                let why =
                    format!("subscription {name:?} has no room for these messages under its `max_length` of {most}");
                return Err(Error::new(ErrorCode::SubscriptionFull, why));
            }
        }
        Ok(())
    }
}
