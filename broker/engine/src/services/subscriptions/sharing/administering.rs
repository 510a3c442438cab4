//! What Kafka's tools do with a share group. A change goes subscription by subscription, and is safe to repeat.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidelog_metadata::{KafkaEdit, ShareEdit, SubscriptionCommand, Topic};
use tidelog_proto::access::Pattern;
use tidelog_proto::subscription::SubscriptionChange;
use tidelog_proto::wire::queue::v1::Nothing;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Offset, Result};

use super::ShareGroups;
use crate::access::rules::Rule;
use crate::access::{Caller, Use, rules};

/// How far a group has come in a partition.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// All before it is settled.
    pub floor: Offset,
    /// How many messages are not.
    pub backlog: u64,
}

impl ShareGroups {
    /// By partition number. It is empty if the group has no subscription on the topic.
    pub async fn progress(&self, caller: &Caller, group: &str, topic: &Topic) -> Result<Vec<Progress>> {
        caller.admit(rules::SEE_SUBSCRIPTION.on_subscription(&topic.name, group)).await?;
        let catalog = self.subscriptions.router.catalog();
        let Some(subscription) = Self::subscription(&catalog, group, topic) else { return Ok(Vec::new()) };
        let answers = self.subscriptions.queues.ask_all(subscription, Question::Count(Nothing {})).await?;
        // A queue that sleeps has left its floor in the catalog.
        let catalog = self.subscriptions.router.catalog();
        let progress = answers.iter().zip(&topic.partitions).map(|(answer, id)| Progress {
            floor: Offset(answer.floor).max(catalog.floor(*id, subscription.key.1).offset),
            backlog: answer.counts.as_ref().map_or(0, |counts| counts.backlog),
        });
        Ok(progress.collect())
    }

    /// Starts the group anew at `offsets`, which are by partition. It [enters](Self::enter) the topic if need be.
    pub async fn seek(
        &self,
        caller: &Caller,
        (group, topic): (&str, &Arc<Topic>),
        offsets: BTreeMap<u32, u64>,
        settings: &SubscriptionChange,
    ) -> Result<()> {
        caller.admit(rules::SEEK_SUBSCRIPTION.on_subscription(&topic.name, group)).await?;
        self.enter(caller, group, std::slice::from_ref(topic), settings).await?;
        let found = Self::subscription(&self.subscriptions.router.catalog(), group, topic).cloned();
        let subscription = found.ok_or_else(|| Error::subscription_not_found(&topic.name, group))?;
        let (topic, offsets) = (topic.name.clone(), offsets.into_iter().collect());
        let request = v1::SeekSubscriptionRequest { topic, offsets, ..Default::default() };
        Box::pin(self.subscriptions.seek_found(subscription, &request)).await.map(drop)
    }

    /// Ends the group's use of a topic, and tells whether it had a subscription there. One that it has created is
    /// deleted. Any other may have more workers, and keeps its messages.
    pub async fn leave(&self, caller: &Caller, group: &str, topic: &Topic) -> Result<bool> {
        caller.admit(rules::DELETE_SUBSCRIPTION.on_subscription(&topic.name, group)).await?;
        let catalog = self.subscriptions.router.catalog();
        let Some(found) = catalog.subscriptions_shared_by(group).find(|it| it.key.0 == topic.id) else {
            return Ok(false);
        };
        match catalog.share_group(group).is_some_and(|it| it.created.contains(&found.key)) {
            true => self.propose(SubscriptionCommand::Erase { key: found.key }.into()).await?,
            false => {
                let dropping = ShareEdit { dropped: vec![found.key], ..ShareEdit::default() };
                self.edit(group, None, dropping, KafkaEdit::default()).await?;
            }
        }
        Ok(true)
    }

    /// Deletes the group with the subscriptions that it has created. Its settings stay, as in Kafka.
    pub async fn delete(&self, caller: &Caller, group: &str) -> Result<()> {
        for topic in self.admit(caller, rules::DELETE_GROUP, group).await? {
            self.leave(caller, group, &topic).await?;
        }
        self.edit(group, Some(false), ShareEdit::default(), KafkaEdit::default()).await
    }

    /// Records settings for a group that need not exist, and makes `change` in the subscriptions that it has.
    pub async fn configure(
        &self,
        caller: &Caller,
        group: &str,
        (settings, change): (KafkaEdit, SubscriptionChange),
        dry_run: bool,
    ) -> Result<()> {
        let topics = self.admit(caller, rules::ALTER_GROUP, group).await?;
        self.subscriptions.router.require_format_2("a share group")?;
        // It would also get messages of any topic that the group reads later.
        if change.dead_letter_topic.is_some() {
            let allowed = caller.precheck(rules::ALTER_TOPIC.on(Pattern::EVERYTHING));
            allowed.map_err(|error| error.within("a group's dead-letter topic"))?;
        }
        let (catalog, mut commands) = (self.subscriptions.router.catalog(), Vec::new());
        for topic in topics.iter().filter(|_| change != SubscriptionChange::default()) {
            if let Some(subscription) = Self::subscription(&catalog, group, topic) {
                self.subscriptions.check_change(caller, &topic.name, subscription, &change)?;
                let (key, change) = (subscription.key, Box::new(change.clone()));
                commands.push(SubscriptionCommand::Update { key, change, ends: BTreeMap::new() });
            }
        }
        if dry_run {
            return Ok(());
        }
        self.edit(group, None, ShareEdit::default(), settings).await?;
        for command in commands {
            self.propose(command.into()).await?;
        }
        Ok(())
    }

    /// Admits a change of the whole group, and returns the topics that it was admitted for.
    async fn admit(&self, caller: &Caller, rule: Rule, group: &str) -> Result<Vec<Arc<Topic>>> {
        caller.admit(rule.on(group)).await?;
        let catalog = self.subscriptions.router.current_catalog().await?;
        self.require(caller, rule.on(group).purpose().unwrap_or(Use::See), group)?;
        Ok(catalog.topics_shared_by(group).cloned().collect())
    }
}
