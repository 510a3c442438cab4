//! Kafka's share groups. One is a subscription on each of its topics, and a record that lists those.
//!
//! Rights go by the group's name, also where its subscriptions have [another](subscription_name).

mod administering;
mod holding;

use std::sync::Arc;

use tidelog_metadata::{Catalog, Command, KafkaEdit, ShareEdit, Subscription, SubscriptionCommand, Topic};
use tidelog_proto::subscription::{OnExhausted, SubscriptionChange, SubscriptionSettings, default_dead_letter_topic};
use tidelog_proto::units::quoted;
use tidelog_proto::{Error, ErrorCode, Position, Result, check_group_name, check_name, limits};
use twox_hash::XxHash3_128;

pub use self::administering::Progress;
pub use self::holding::{Holder, Source};
use super::Subscriptions;
use super::managing::check_reach;
use crate::access::{Caller, Need, Use, rules};
use crate::queue::check_no_endless_ring;

/// Mere consumers create a topic's subscriptions only up to here, so they cannot use all of them up.
const CREATED_BY_CONSUMERS: usize = limits::SUBSCRIPTIONS / 2;

/// The service for share groups. Cheap to clone.
#[derive(Clone)]
pub struct ShareGroups {
    pub(crate) subscriptions: Subscriptions,
}

/// The name of a group's subscriptions: its own, if they can have that.
pub fn subscription_name(group: &str) -> String {
    if check_name("subscription", group).is_ok() { group.to_owned() } else { plain_name(group) }
}

/// A valid name that looks like `text`, and stands for no other.
fn plain_name(text: &str) -> String {
    let plain = text.chars().take(100).map(|it| if it.is_ascii_alphanumeric() || ".-".contains(it) { it } else { '_' });
    format!("{}-{:016x}", String::from_iter(plain), XxHash3_128::oneshot(text.as_bytes()) as u64)
}

impl ShareGroups {
    /// The subscription that serves a group on a topic, whether or not the group has begun to use it.
    pub fn subscription<'a>(catalog: &'a Catalog, group: &str, topic: &Topic) -> Option<&'a Arc<Subscription>> {
        catalog.subscription_named(topic.id, &subscription_name(group))
    }

    /// Fails unless the caller has the right for `purpose` on the group, and on every topic that it reads.
    pub fn require(&self, caller: &Caller, purpose: Use, group: &str) -> Result<()> {
        caller.precheck(Need::Group(purpose, group))?;
        // Which topic it is would tell of what the token may not see.
        let lacking = |error: Error| {
            let (right, group) = (purpose.right().name(), quoted(group));
            Error::new(error.code, format!("the token lacks the {right} right on a topic that group {group} reads"))
        };
        let catalog = self.subscriptions.router.catalog();
        let mut topics = catalog.topics_shared_by(group);
        topics.try_for_each(|topic| caller.precheck(Need::Topic(purpose, &topic.name))).map_err(lacking)
    }

    /// Whether a listing shows the group.
    pub fn is_visible(caller: &Caller, catalog: &Catalog, group: &str) -> bool {
        let mut topics = catalog.topics_shared_by(group);
        caller.may(rules::SEE_GROUP.on(group)) && topics.all(|topic| caller.may(rules::SEE_TOPIC.on(&topic.name)))
    }

    /// Makes sure that the group exists and reads these topics. A subscription that has to be created gets `settings`.
    ///
    /// It does not ask metadata if there is nothing to do, so members can join while that is down.
    pub async fn enter(
        &self,
        caller: &Caller,
        group: &str,
        topics: &[Arc<Topic>],
        settings: &SubscriptionChange,
    ) -> Result<()> {
        self.require(caller, Use::Acknowledge, group)?;
        topics.iter().try_for_each(|topic| caller.require(rules::SETTLE.on_subscription(&topic.name, group)))?;
        let (router, catalog) = (&self.subscriptions.router, self.subscriptions.router.catalog());
        let used = catalog.share_group(group).map_or(&[][..], |record| &record.subscriptions);
        let is_used = |topic: &&Arc<Topic>| {
            Self::subscription(&catalog, group, topic).is_some_and(|it| used.binary_search(&it.key).is_ok())
        };
        let new = Vec::from_iter(topics.iter().filter(|topic| !is_used(topic)));
        if new.is_empty() && catalog.has_share_group(group) {
            return Ok(());
        }
        check_group_name(group)?;
        router.require_format_2("a share group")?;
        if catalog.subscriptions_shared_by(group).count() + new.len() > limits::MEMBER_TOPICS {
            return Err(Error::invalid(format!("a share group reads at most {} topics", limits::MEMBER_TOPICS)));
        }
        // One at a time, so that a caller who gives up and tries again gets further each time.
        for topic in &new {
            let (subscription, is_own) = match Self::subscription(&catalog, group, topic) {
                Some(found) => (found.clone(), false),
                None => self.create(caller, group, topic, settings.clone()).await?,
            };
            check_mode(&subscription)?;
            let (added, created) = (vec![subscription.key], Vec::from_iter(is_own.then_some(subscription.key)));
            self.edit(group, Some(true), ShareEdit { added, created, ..ShareEdit::default() }, KafkaEdit::default())
                .await?;
        }
        if new.is_empty() {
            self.edit(group, Some(true), ShareEdit::default(), KafkaEdit::default()).await
        } else {
            Ok(())
        }
    }

    /// It has Kafka's defaults, under which it holds nothing back. That is why any consumer may create it. It comes with
    /// whether this call has created it.
    async fn create(
        &self,
        caller: &Caller,
        group: &str,
        topic: &Arc<Topic>,
        change: SubscriptionChange,
    ) -> Result<(Arc<Subscription>, bool)> {
        let (router, name) = (&self.subscriptions.router, subscription_name(group));
        let (catalog, dead_letters) = (router.catalog(), default_dead_letter_topic(&topic.name, &name));
        // Under `drop_settled`, every subscription has a say in what is deleted.
        if topic.settings.drop_settled || catalog.subscriptions_of(topic.id).count() >= CREATED_BY_CONSUMERS {
            caller.admit(rules::CREATE_SUBSCRIPTION.on_subscription(&topic.name, group)).await?;
        }
        let defaults = SubscriptionSettings {
            from: Position::Latest,
            on_exhausted: OnExhausted::Drop,
            holds_retention: false,
            dead_letter_topic: subscription_name(&dead_letters),
            ..SubscriptionSettings::new(&topic.name, &name)
        };
        let settings = Box::new(defaults.with(&topic.name, change)?);
        check_reach(caller, &topic.name, &settings, false)?;
        check_no_endless_ring(&catalog, &topic.name, &settings)?;
        let starts = self.subscriptions.everywhere(topic, settings.from).await?;
        let (token, worker, sqs) = (router.env().random.next_u64(), None, None);
        let command =
            SubscriptionCommand::Create { topic: topic.id, name: name.clone(), settings, token, starts, worker, sqs };
        let outcome = router.metadata().propose(command.into()).await.map_err(Error::from);
        // Another may have come first, with other settings, which then hold.
        match (self.subscriptions.find(&topic.name, &name).await, outcome) {
            (Err(_), Err(error)) => Err(error),
            (found, _) => found.map(|found| (found.clone(), found.token == token)),
        }
    }

    async fn edit(
        &self,
        group: &str,
        exists: Option<bool>,
        subscriptions: ShareEdit,
        settings: KafkaEdit,
    ) -> Result<()> {
        self.propose(Command::EditShareGroup { name: group.to_owned(), exists, subscriptions, settings }).await
    }

    async fn propose(&self, command: Command) -> Result<()> {
        Ok(self.subscriptions.router.metadata().propose(command).await.map(drop)?)
    }
}

/// A member has a session at each broker, and none of those can be the one worker that a key belongs to.
fn check_mode(subscription: &Subscription) -> Result<()> {
    if !subscription.settings.needs_stream() {
        return Ok(());
    }
    let (name, mode) = (&subscription.name, subscription.settings.mode.name());
    let why = format!("subscription {name:?} is in {mode} mode, and a share group needs one in shared or fifo mode");
    Err(Error::new(ErrorCode::Conflict, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_group_has_a_name_for_its_subscriptions_that_never_changes() {
        assert_eq!(subscription_name("mail.v2"), "mail.v2");
        assert_eq!(subscription_name("eu/mail: é"), "eu_mail___-37fe1b92ddd9d855");
        assert_ne!(subscription_name("a/b"), subscription_name("a b"));
        assert_eq!(check_name("subscription", &subscription_name(&"é".repeat(124))), Ok(()));
    }
}
