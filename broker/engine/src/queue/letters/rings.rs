//! Subscriptions whose dead letters go round from topic to topic without a worker's doing.
//!
//! A ring with a length limit in it comes to rest, because letters wait for room there and push nothing out. A ring of
//! expiries alone would not, and is refused.

use std::collections::BTreeSet;

use tidelog_metadata::{Catalog, Subscription};
use tidelog_proto::subscription::{Overflow, SubscriptionSettings};
use tidelog_proto::{Error, ErrorCode, Result};

fn passes_expired_on(settings: &SubscriptionSettings) -> bool {
    settings.dead_letter_expired && !settings.ttl.is_zero()
}

fn passes_overflow_on(settings: &SubscriptionSettings) -> bool {
    settings.dead_letter_overflowed && settings.max_length > 0 && settings.overflow == Overflow::DropOldest
}

/// Fails if a subscription of `topic` with these settings would close a ring of expiries.
pub(crate) fn check_no_endless_ring(catalog: &Catalog, topic: &str, settings: &SubscriptionSettings) -> Result<()> {
    let dead = &settings.dead_letter_topic;
    if passes_expired_on(settings) && leads_to(catalog, dead, topic, passes_expired_on) {
        let why = format!(
            "what expires in topic {dead:?} comes back to topic {topic:?}, so with `ttl` and `dead_letter_expired` a \
             message would go round for ever; name another `dead_letter_topic`"
        );
        return Err(Error::new(ErrorCode::Conflict, why));
    }
    Ok(())
}

/// Whether what `own`'s letters push out of `other` would come round to it, and go on.
pub(super) fn overflows_back(catalog: &Catalog, other: &Subscription, own: &Subscription) -> bool {
    let passes_on = |settings: &SubscriptionSettings| passes_expired_on(settings) || passes_overflow_on(settings);
    let comes_round = |topic: &str| leads_to(catalog, &other.settings.dead_letter_topic, topic, passes_on);
    passes_overflow_on(&other.settings)
        && passes_on(&own.settings)
        && catalog.topic(own.key.0).is_some_and(|topic| comes_round(&topic.name))
}

/// Whether a message can get from one topic to another through subscriptions that `pass` it on.
fn leads_to(catalog: &Catalog, from: &str, to: &str, passes: impl Fn(&SubscriptionSettings) -> bool) -> bool {
    let (mut open, mut seen) = (vec![from], BTreeSet::new());
    while let Some(name) = open.pop() {
        if let Some(topic) = seen.insert(name).then(|| catalog.topic_named(name)).flatten() {
            let passing = catalog.subscriptions_of(topic.id).filter(|it| passes(&it.settings));
            open.extend(passing.map(|it| it.settings.dead_letter_topic.as_str()));
        }
    }
    seen.contains(to)
}
