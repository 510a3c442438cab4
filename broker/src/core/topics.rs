//! Looking up, creating, changing and deleting topics.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tidelog_metadata::{Catalog, Command, Outcome, Topic};
use tidelog_proto::{Error, ErrorCode, LogKind, PartitionId, Result, SettingsChange, TopicSettings, check_name};
use tokio::time::timeout;

use super::Core;

/// How long a request waits to learn whether a topic that this broker does not know has just been created.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(2);

/// How long a deletion waits for its fences. Bookies that miss them fence the partitions when they hear of it.
const FENCE_PATIENCE: Duration = Duration::from_secs(1);

/// How long a change of settings waits until new messages are stored as it says. That comes about regardless.
const CHANGE_PATIENCE: Duration = Duration::from_secs(3);

impl Core {
    /// The topic called `name`.
    pub(crate) async fn topic(&self, name: &str) -> Result<Arc<Topic>> {
        self.topic_that(name, |_| true).await
    }

    /// The topic called `name`, looked up a second time, in a catalog that is sure to be current, unless it `fits`.
    pub(crate) async fn topic_that(&self, name: &str, fits: impl Fn(&Topic) -> bool) -> Result<Arc<Topic>> {
        if let Some(topic) = self.metadata()?.catalog().topic_named(name).filter(|topic| fits(topic)) {
            return Ok(topic.clone());
        }
        check_name("topic", name)?;
        let current = timeout(LOOKUP_PATIENCE, self.metadata()?.sync()).await.map_err(|_| {
            Error::unavailable(format!(
                "cannot look up topic {name:?}: the metadata service does not answer; try again"
            ))
        })?;
        named(&*current?, name)
    }

    /// The topic called `name`, created first if it is missing and this broker does that.
    pub(crate) async fn topic_for_publishing(&self, name: &str) -> Result<Arc<Topic>> {
        match self.topic(name).await {
            Err(error) if error.code == ErrorCode::TopicNotFound && self.config().create_topics => {
                match self.create_topic(name, SettingsChange::default()).await {
                    Err(error) if error.code == ErrorCode::TopicExists => self.topic(name).await,
                    created => Ok(created?.0),
                }
            }
            found => found,
        }
    }

    /// Creates a topic, and tells whether this call did that or it was there already.
    pub(crate) async fn create_topic(&self, name: &str, change: SettingsChange) -> Result<(Arc<Topic>, bool)> {
        check_name("topic", name)?;
        let settings =
            TopicSettings { replicas: self.config().default_replicas, ..TopicSettings::default() }.with(change)?;
        let command = Command::CreateTopic { name: name.to_owned(), settings, token: self.env().random.next_u64() };
        let outcome = self.metadata()?.propose(command).await?;
        Ok((named(&self.metadata()?.catalog(), name)?, outcome == Outcome::Done))
    }

    pub(crate) async fn update_topic(&self, name: &str, change: SettingsChange) -> Result<Arc<Topic>> {
        let topic = self.topic_that(name, |_| false).await?.id;
        self.metadata()?.propose(Command::UpdateTopic { topic, change }).await?;
        let mut catalogs = self.metadata()?.watch();
        let is_in_effect = |catalog: &Arc<Catalog>| {
            catalog.topic(topic).is_none_or(|topic| {
                !topic.is_growing() && (change.replicas.is_none() || !writes_too_few_copies(catalog, topic))
            })
        };
        drop(timeout(CHANGE_PATIENCE, catalogs.wait_for(is_in_effect)).await);
        named(&self.metadata()?.catalog(), name)
    }

    pub(crate) async fn delete_topic(&self, name: &str) -> Result<()> {
        let topic = self.topic_that(name, |_| false).await?;
        let context = self.partitions()?.context();
        let before = context.metadata.catalog();
        context.metadata.propose(Command::DeleteTopic { topic: topic.id }).await?;

        // Fencing before the proposal would leave a topic that nobody can write, should the proposal fail.
        let newest = topic.partitions.iter().filter_map(|id| before.log(*id, LogKind::Messages).next_back());
        let fences = newest.filter(|segment| segment.seal.is_none()).map(|open| context.bookies.fence_deleted(open));
        drop(timeout(FENCE_PATIENCE, join_all(fences.collect::<Vec<_>>())).await);
        Ok(())
    }
}

fn writes_too_few_copies(catalog: &Catalog, topic: &Topic) -> bool {
    let open =
        |id: &PartitionId| catalog.log(*id, LogKind::Messages).rev().take_while(|segment| segment.seal.is_none());
    topic.partitions.iter().flat_map(open).any(|segment| catalog.members_wanted(segment) > 0)
}

fn named(catalog: &Catalog, name: &str) -> Result<Arc<Topic>> {
    catalog.topic_named(name).cloned().ok_or_else(|| Error::topic_not_found(name))
}
