//! Creating, changing and deleting subscriptions.

use std::sync::Arc;

use tidelog_metadata::{Attachment, Offsets, Outcome, Subscription, SubscriptionCommand, Topic};
use tidelog_proto::subscription::{OnExhausted, Overflow, SubscriptionChange, SubscriptionSettings};
use tidelog_proto::wire::v1;
use tidelog_proto::{Position, Result, check_name};

use super::asking::RETRY;
use super::inspecting::with_counts;
use super::{current, find, find_latest, outline};
use crate::access::{Caller, Need, Use};
use crate::admin::latest_catalog;
use crate::core::Core;
use crate::partition::Reader;
use crate::positions::resolve;
use crate::queue::check_no_endless_ring;

/// Creates a subscription, and tells whether this call did that. With a `worker` it is temporary.
pub(crate) async fn create(
    core: &Core,
    caller: &Caller,
    (topic, name): (&str, &str),
    change: SubscriptionChange,
    worker: Option<Attachment>,
) -> Result<(Arc<Subscription>, bool)> {
    check_name("subscription", name)?;
    let mut defaults = SubscriptionSettings::new(topic, name);
    if worker.is_some() {
        (defaults.from, defaults.on_exhausted) = (Position::Latest, OnExhausted::Drop);
    }
    let catalog = latest_catalog(core).await?;
    let found = core.topic(topic).await?;
    let names_target = change.dead_letter_topic.is_some();
    let settings = Box::new(defaults.with(topic, change)?);
    check_reach(caller, topic, &settings, names_target)?;
    if catalog.subscription_named(found.id, name).is_none() {
        check_no_endless_ring(&catalog, topic, &settings)?;
    }
    // Any consumer may open a temporary subscription, and its dead-letter topic would be created for it.
    if worker.is_some() && settings.has_dead_letters() && catalog.topic_named(&settings.dead_letter_topic).is_none() {
        caller.require(Need::Topic(Use::Change("create topic"), &settings.dead_letter_topic))?;
    }
    let starts = match catalog.subscription_named(found.id, name) {
        None if settings.from != Position::Earliest => everywhere(core, &found, settings.from).await?,
        _ => Offsets::new(),
    };
    let token = core.env().random.next_u64();
    let command =
        SubscriptionCommand::Create { topic: found.id, name: name.to_owned(), settings, token, starts, worker };
    let outcome = core.metadata()?.propose(command.into()).await?;
    Ok((find(core, topic, name).await?, outcome == Outcome::Done))
}

/// A subscription acts for whoever sets it up, so it gets no further than they would. A target is checked as soon as it
/// is named, since another change may put it to use at any moment.
fn check_reach(caller: &Caller, topic: &str, settings: &SubscriptionSettings, names_target: bool) -> Result<()> {
    if names_target || settings.has_dead_letters() {
        let allowed =
            caller.require_for("set dead-letter topic", Need::Topic(Use::Publish, &settings.dead_letter_topic));
        allowed.map_err(|error| error.within("`dead_letter_topic`"))?;
    }
    if settings.overflow == Overflow::Reject {
        let allowed = caller.require(Need::Topic(Use::Change("refuse publishes"), topic));
        allowed.map_err(|error| error.within("`overflow`"))?;
    }
    Ok(())
}

/// Takes back a [`create`] for `worker` whose outcome is not known.
pub(crate) async fn dismiss_by_name(core: &Core, (topic, name): (&str, &str), worker: Attachment) {
    let (Ok(metadata), mut backoff) = (core.metadata(), RETRY) else { return };
    while metadata.sync().await.is_err() {
        backoff.pause(core.env()).await;
    }
    if let Ok(subscription) = find(core, topic, name).await {
        drop(
            metadata.propose_until_decided(SubscriptionCommand::Dismiss { key: subscription.key, worker }.into()).await,
        );
    }
}

pub(crate) async fn update(
    core: &Core,
    caller: &Caller,
    (topic, name): (&str, &str),
    change: SubscriptionChange,
) -> Result<v1::Subscription> {
    let Subscription { key, ref settings, .. } = *find_latest(core, topic, name).await?;
    let (metadata, wanted) = (core.metadata()?, settings.changed(topic, change.clone())?);
    check_reach(caller, topic, &wanted, change.dead_letter_topic.is_some())?;
    check_no_endless_ring(&metadata.catalog(), topic, &wanted)?;
    metadata.propose(SubscriptionCommand::Update { key, change: Box::new(change) }.into()).await?;
    let changed = current(&metadata.catalog(), key)?.clone();
    // The change has been made, so it must not be answered with an error because some partition cannot be counted.
    Ok(with_counts(core, topic, &changed).await.unwrap_or_else(|_| outline(topic, &changed)))
}

pub(crate) async fn delete(core: &Core, topic: &str, name: &str) -> Result<()> {
    let key = find_latest(core, topic, name).await?.key;
    core.metadata()?.propose(SubscriptionCommand::Delete { key }.into()).await?;
    Ok(())
}

async fn everywhere(core: &Core, topic: &Arc<Topic>, at: Position) -> Result<Offsets> {
    let resolved = resolve(core, topic, (0..topic.settings.partitions).collect(), at, Reader::ANYONE).await?;
    Ok(resolved.into_iter().map(|(number, offset)| (topic.partitions[number as usize], offset)).collect())
}
