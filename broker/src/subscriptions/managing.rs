//! Creating, changing, moving, emptying and deleting subscriptions.

use std::sync::Arc;

use tidelog_metadata::{Attachment, Command, Offsets, Outcome, Subscription, SubscriptionCommand, Topic};
use tidelog_proto::subscription::{
    OnExhausted, Overflow, SubscriptionChange, SubscriptionSettings, default_dead_letter_topic,
};
use tidelog_proto::wire::queue::v1::Nothing;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Offset, PartitionId, Position, Result, check_name};

use super::asking::{RETRY, ask_all};
use super::inspecting::counts;
use super::{describe, find, find_latest};
use crate::access::{Caller, Need, Use};
use crate::admin::latest_catalog;
use crate::core::Core;
use crate::positions::{Bounds, resolve, topic_with};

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
    check_reach(caller, topic, &settings.changed(topic, change.clone())?, change.dead_letter_topic.is_some())?;
    core.metadata()?.propose(SubscriptionCommand::Update { key, change: Box::new(change) }.into()).await?;
    describe(core, topic, name).await
}

pub(crate) async fn delete(core: &Core, topic: &str, name: &str) -> Result<()> {
    let key = find_latest(core, topic, name).await?.key;
    core.metadata()?.propose(SubscriptionCommand::Delete { key }.into()).await?;
    Ok(())
}

pub(crate) async fn seek(core: &Core, request: v1::SeekSubscriptionRequest) -> Result<()> {
    let subscription = find_latest(core, &request.topic, &request.subscription).await?;
    let topic = topic_with(core, &request.topic, request.offsets.keys().copied()).await?;
    let starts = match request.to {
        Some(to) if request.offsets.is_empty() => everywhere(core, &topic, to.try_into()?).await?,
        None if !request.offsets.is_empty() => {
            let bounds = Bounds::of(core, &topic).await;
            let check = |(number, offset): (u32, u64)| match bounds.check(core, number, Offset(offset)) {
                Ok(offset) => Ok((topic.partitions[number as usize], offset)),
                Err(error) => Err(error.within(format_args!("partition {number}"))),
            };
            request.offsets.into_iter().map(check).collect::<Result<_>>()?
        }
        _ => return Err(Error::invalid("say where to go on: either at a position, or at offsets by partition")),
    };
    restart(core, &subscription, starts).await
}

pub(crate) async fn redrive(core: &Core, topic: &str, name: &str) -> Result<u64> {
    clear_dead_letters(core, topic, name, Question::Redrive(Nothing {})).await
}

pub(crate) async fn purge(core: &Core, topic: &str, name: &str, dead_letters: bool) -> Result<u64> {
    if dead_letters {
        return clear_dead_letters(core, topic, name, Question::PurgeDeadLetters(Nothing {})).await;
    }
    let subscription = find_latest(core, topic, name).await?;
    let (before, _) = counts(core, &subscription).await?;
    restart(core, &subscription, everywhere(core, &core.topic(topic).await?, Position::Latest).await?).await?;
    Ok(before.backlog)
}

async fn everywhere(core: &Core, topic: &Arc<Topic>, at: Position) -> Result<Offsets> {
    let resolved = resolve(core, topic, (0..topic.settings.partitions).collect(), at).await?;
    Ok(resolved.into_iter().map(|(number, offset)| (topic.partitions[number as usize], offset)).collect())
}

/// Returns once every owner has started anew, so that none delivers by the old state afterwards.
async fn restart(core: &Core, subscription: &Subscription, starts: Offsets) -> Result<()> {
    let command = SubscriptionCommand::Seek { key: subscription.key, token: core.env().random.next_u64(), starts };
    core.metadata()?.propose(command.into()).await?;
    // The seek stands in any case: an owner that does not answer learns of it before it serves again.
    drop(counts(core, subscription).await);
    Ok(())
}

/// Has the queues let go of their dead letters. A dead-letter topic that is the subscription's alone drops them too.
async fn clear_dead_letters(core: &Core, topic: &str, name: &str, question: Question) -> Result<u64> {
    let subscription = find_latest(core, topic, name).await?;
    let own = own_letters(core, topic, &subscription).await;
    let cleared = ask_all(core, &subscription, question).await?.iter().map(|answer| answer.affected).sum();
    if let Some((partition, end)) = own
        && let Ok((_, needed)) = counts(core, &subscription).await
    {
        let start = Offset(needed.map_or(end, |it| it.min(end)));
        drop(core.metadata()?.propose(Command::MoveStart { partition, start }).await);
    }
    Ok(cleared)
}

/// The one partition of the default dead-letter topic and its end, if nobody else has letters there or waits for them.
async fn own_letters(core: &Core, topic: &str, subscription: &Subscription) -> Option<(PartitionId, u64)> {
    let (catalog, own) = (core.metadata().ok()?.catalog(), default_dead_letter_topic(topic, &subscription.name));
    let dead = catalog.topic_named(&own).filter(|dead| dead.partitions.len() == 1 && !dead.settings.compact)?;
    let users = catalog.subscriptions().filter(|it| it.settings.dead_letter_topic == own || it.key.0 == dead.id);
    users.map(|it| it.key).eq([subscription.key]).then_some(())?;
    let (partition, end) = (catalog.partition(dead.partitions[0])?, core.ends(dead).await.get(&0)?.0);
    let (counts, oldest) = counts(core, subscription).await.ok()?;
    let is_all = oldest <= Some(partition.start.0) && partition.start.0 + counts.dead_lettered >= end;
    is_all.then_some((partition.id, end))
}
