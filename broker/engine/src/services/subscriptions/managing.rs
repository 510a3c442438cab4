//! Creating and changing subscriptions.

use std::sync::Arc;

use tidelog_metadata::{Attachment, Offsets, Outcome, SqsRecord, Subscription, SubscriptionCommand, Topic};
use tidelog_proto::subscription::{OnExhausted, Overflow, SubscriptionChange, SubscriptionSettings};
use tidelog_proto::wire::v1;
use tidelog_proto::{Position, Result, check_name};

use super::Lookup::Latest;
use super::{Subscriptions, outline};
use crate::access::{Caller, Need, Use, rules};
use crate::partition::Reader;
use crate::queue::{RETRY, check_no_endless_ring, current};

impl Subscriptions {
    /// Creates a subscription, and tells whether this call did that.
    pub async fn create(
        &self,
        caller: &Caller,
        (topic, name): (&str, &str),
        change: SubscriptionChange,
    ) -> Result<(v1::Subscription, bool)> {
        caller.admit(rules::CREATE_SUBSCRIPTION.on_subscription(topic, name)).await?;
        let (subscription, created) = self.create_for(caller, (topic, name), change, (None, None)).await?;
        Ok((outline(topic, &subscription), created))
    }

    /// With a `worker` it is temporary.
    pub(crate) async fn create_for(
        &self,
        caller: &Caller,
        (topic, name): (&str, &str),
        change: SubscriptionChange,
        (worker, sqs): (Option<Attachment>, Option<Arc<SqsRecord>>),
    ) -> Result<(Arc<Subscription>, bool)> {
        check_name("subscription", name)?;
        let mut defaults = SubscriptionSettings::new(topic, name);
        if worker.is_some() {
            (defaults.from, defaults.on_exhausted) = (Position::Latest, OnExhausted::Drop);
        }
        let (found, catalog) = (self.router.current_topic(topic).await?, self.router.catalog());
        let names_target = change.dead_letter_topic.is_some();
        let settings = Box::new(defaults.with(topic, change)?);
        check_reach(caller, topic, &settings, names_target)?;
        if settings.fair {
            self.router.require_format_2("a fair subscription")?;
        }
        if catalog.subscription_named(found.id, name).is_none() {
            check_no_endless_ring(&catalog, topic, &settings)?;
        }
        // Any consumer may open a temporary subscription, and its dead-letter topic would be created for it.
        if worker.is_some() && settings.has_dead_letters() && catalog.topic_named(&settings.dead_letter_topic).is_none()
        {
            caller.require(rules::CREATE_TOPIC.on(&settings.dead_letter_topic))?;
        }
        let starts = match catalog.subscription_named(found.id, name) {
            None if settings.from != Position::Earliest => self.everywhere(&found, settings.from).await?,
            _ => Offsets::new(),
        };
        let token = self.router.env().random.next_u64();
        let command = SubscriptionCommand::Create {
            topic: found.id,
            name: name.to_owned(),
            settings,
            token,
            starts,
            worker,
            sqs,
        };
        let outcome = self.router.metadata().propose(command.into()).await?;
        Ok((self.find(topic, name).await?, outcome == Outcome::Done))
    }

    /// Takes back a creation for `worker` whose outcome is not known.
    pub(crate) async fn dismiss_by_name(&self, (topic, name): (&str, &str), worker: Attachment) {
        let (metadata, mut backoff) = (self.router.metadata(), RETRY);
        while metadata.sync().await.is_err() {
            backoff.pause(self.router.env()).await;
        }
        if let Ok(subscription) = self.find(topic, name).await {
            drop(
                metadata
                    .propose_until_decided(SubscriptionCommand::Dismiss { key: subscription.key, worker }.into())
                    .await,
            );
        }
    }

    /// Changes its settings.
    pub async fn update(
        &self,
        caller: &Caller,
        (topic, name): (&str, &str),
        change: SubscriptionChange,
    ) -> Result<v1::Subscription> {
        let update = async |it: Arc<Subscription>| {
            let (metadata, key) = (self.router.metadata(), it.key);
            self.check_change(caller, topic, &it, &change)?;
            let mut ends = Offsets::new();
            if change.filter.as_ref().is_some_and(|filter| *filter != it.settings.filter) {
                self.router.require_format_2("a change of `filter`")?;
                ends = self.router.confirmed_ends(&*self.router.topic(topic).await?).await?;
            }
            metadata.propose(SubscriptionCommand::Update { key, change: Box::new(change), ends }.into()).await?;
            let changed = current(&metadata.catalog(), key)?.clone();
            // The change has been made, so it must not be answered with an error because some partition cannot be counted.
            Ok(self.with_counts(topic, &changed).await.unwrap_or_else(|_| outline(topic, &changed)))
        };
        self.on((caller, rules::ALTER_SUBSCRIPTION), (topic, name), Latest, update).await
    }

    /// Refuses the settings that a creation would, while the topic need not exist yet.
    pub(crate) fn check_new(
        &self,
        caller: &Caller,
        (topic, name): (&str, &str),
        change: &SubscriptionChange,
    ) -> Result<()> {
        let wanted = SubscriptionSettings::new(topic, name).with(topic, change.clone())?;
        check_reach(caller, topic, &wanted, change.dead_letter_topic.is_some())
    }

    /// Fails unless a change is valid, and gets the subscription no further than its caller would.
    pub(crate) fn check_change(
        &self,
        caller: &Caller,
        topic: &str,
        subscription: &Subscription,
        change: &SubscriptionChange,
    ) -> Result<()> {
        let wanted = subscription.settings.changed(topic, change.clone())?;
        check_reach(caller, topic, &wanted, change.dead_letter_topic.is_some())?;
        check_no_endless_ring(&self.router.catalog(), topic, &wanted)
    }

    pub(super) async fn everywhere(&self, topic: &Arc<Topic>, at: Position) -> Result<Offsets> {
        let resolved = self.router.resolve(topic, (0..topic.settings.partitions).collect(), at, Reader::ANYONE).await?;
        Ok(resolved.into_iter().map(|(number, offset)| (topic.partitions[number as usize], offset)).collect())
    }
}

/// A subscription acts for whoever sets it up, so it gets no further than they would. A target is checked as soon as it
/// is named, since another change may put it to use at any moment.
pub(crate) fn check_reach(
    caller: &Caller,
    topic: &str,
    settings: &SubscriptionSettings,
    names_target: bool,
) -> Result<()> {
    if names_target || settings.has_dead_letters() {
        let allowed = caller.require_for("set dead-letter topic", rules::PUBLISH.on(&settings.dead_letter_topic));
        allowed.map_err(|error| error.within("`dead_letter_topic`"))?;
    }
    if settings.overflow == Overflow::Reject {
        let allowed = caller.require_for("refuse publishes", Need::Topic(Use::Change("refuse publishes"), topic));
        allowed.map_err(|error| error.within("`overflow`"))?;
    }
    Ok(())
}
