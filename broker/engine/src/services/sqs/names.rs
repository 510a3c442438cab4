//! Every subscription is a queue, and this is what it is called.
//!
//! | subscription | queue |
//! |---|---|
//! | `sqs`, of the topic `orders` | `orders` |
//! | `mail`, of the same | `orders--mail` |
//! | either, in a mode that keeps order | the same, ending in `.fifo` |
//!
//! Should two have one name, it is the older one's. So a name never passes to another subscription while its own exists.

use std::sync::Arc;

use tidelog_metadata::{Catalog, SqsRecord, Subscription, Topic};

/// The subscription that has its topic's name.
pub(super) const OWN: &str = "sqs";

const SEPARATOR: &str = "--";

/// Ends the name of a queue that keeps order.
pub const FIFO: &str = ".fifo";

/// A subscription as an SQS queue.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "their types say it")]
pub struct Queue {
    pub name: String,
    pub topic: Arc<Topic>,
    pub subscription: Arc<Subscription>,
    /// An empty one if the subscription has none.
    pub record: Arc<SqsRecord>,
}

impl Queue {
    /// The queue with this name.
    pub fn named(catalog: &Catalog, name: &str) -> Option<Self> {
        if name.len() > 2 * tidelog_proto::limits::NAME_BYTES + SEPARATOR.len() + FIFO.len() {
            return None;
        }
        let readings = [Some(name), name.strip_suffix(FIFO)].into_iter().flatten().flat_map(|name| {
            let splits =
                (0..name.len()).filter_map(|at| Some((name.get(..at)?, name.get(at..)?.strip_prefix(SEPARATOR)?)));
            splits.chain([(name, OWN)])
        });
        let found = readings.filter_map(|(topic, its)| catalog.subscription_named(catalog.topic_named(topic)?.id, its));
        let queues = found.filter_map(|subscription| Self::of(catalog, subscription));
        queues.filter(|queue| queue.name == name).min_by_key(|queue| queue.subscription.key.1)
    }

    /// A subscription under the name that it would have.
    pub fn of(catalog: &Catalog, subscription: &Arc<Subscription>) -> Option<Self> {
        let topic = catalog.topic(subscription.key.0)?.clone();
        let mut name = match &*subscription.name {
            OWN => topic.name.clone(),
            other => format!("{}{SEPARATOR}{other}", topic.name),
        };
        if subscription.settings.is_keyed() && !name.ends_with(FIFO) {
            name.push_str(FIFO);
        }
        let record = subscription.sqs.clone().unwrap_or_default();
        Some(Self { name, topic, subscription: subscription.clone(), record })
    }

    /// Whether it keeps each group's order.
    pub fn is_fifo(&self) -> bool {
        self.subscription.settings.is_keyed()
    }

    /// Whether its dead letters go to this queue's topic.
    pub fn gives_up_to(&self, dead: &Self) -> bool {
        let settings = &self.subscription.settings;
        settings.has_dead_letters() && settings.dead_letter_topic == dead.topic.name
    }
}

#[cfg(test)]
mod tests {
    use tidelog_metadata::Change;
    use tidelog_proto::subscription::{Mode, SubscriptionSettings};
    use tidelog_proto::{SubscriptionId, TopicId, TopicSettings};

    use super::*;

    #[test]
    fn each_subscription_has_one_name_and_the_older_keeps_a_shared_one() {
        let all = [
            ("orders", "sqs", Mode::Shared, "orders"),
            ("orders", "mail", Mode::Fifo, "orders--mail.fifo"),
            ("jobs.fifo", "sqs", Mode::Fifo, "jobs.fifo"),
            ("a-", "b--c", Mode::Shared, "a---b--c"),
            ("a---b", "c", Mode::Shared, "a---b--c"),
        ];
        let mut catalog = Catalog::default();
        for (id, (topic, name, mode, _)) in (1..).zip(all) {
            let topic = catalog
                .topic_named(topic)
                .cloned()
                .unwrap_or_else(|| Arc::new(Topic::new(TopicId(id), topic.to_owned(), TopicSettings::default())));
            let settings = SubscriptionSettings { mode, ..SubscriptionSettings::new(&topic.name, name) };
            let subscription = Subscription::new((topic.id, SubscriptionId(id)), name.to_owned(), settings);
            catalog.apply(Change::Topic(topic));
            catalog.apply(Change::Subscription(Arc::new(subscription)));
        }
        let id_of = |name| Queue::named(&catalog, name).map(|queue| queue.subscription.key.1.0);
        assert_eq!(all.map(|(.., name)| id_of(name)), [1, 2, 3, 4, 4].map(Some));
        assert_eq!(["orders--sqs", "orders--mail", "orders.fifo", "jobs", "--", "é--é"].map(id_of), [None; 6]);
    }
}
