//! Creates, changes and describes topics.

pub(super) mod describe;
mod hot_keys;
mod mirroring;

use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Command, KafkaEdit, Partition, Segment, Topic};
use tidelog_proto::wire::v1;
use tidelog_proto::{
    Error, ErrorCode, FetchLimits, LogKind, Offset, PartitionId, Position, Result, SettingsChange, TopicSettings,
    check_name,
};
use tokio::time::timeout;

use crate::access::{Caller, rules};
use crate::routing::Router;

/// How long a change of settings waits until new messages are stored as it says. That comes about regardless.
const CHANGE_PATIENCE: Duration = Duration::from_secs(3);

/// The service for topics. Cheap to clone.
#[derive(Clone)]
pub struct Topics {
    pub(super) router: Router,
    /// The replicas of a topic that is created without naming a number.
    pub default_replicas: u32,
    /// Its partitions.
    pub default_partitions: u32,
    /// Whether publishing to a missing topic creates it.
    pub creates_on_publish: bool,
}

impl Topics {
    /// Creates a topic, and tells whether this call did that or it was there already.
    pub async fn create(&self, caller: &Caller, name: &str, change: SettingsChange) -> Result<(Arc<Topic>, bool)> {
        self.create_for_kafka(caller, name, change, KafkaEdit::default()).await
    }

    /// The same, with the settings as a Kafka client has written them.
    pub async fn create_for_kafka(
        &self,
        caller: &Caller,
        name: &str,
        change: SettingsChange,
        kafka: KafkaEdit,
    ) -> Result<(Arc<Topic>, bool)> {
        caller.admit(rules::CREATE_TOPIC.on(name)).await?;
        check_name("topic", name)?;
        self.router.create_topic_with(name, self.defaults().with(change)?, kafka).await
    }

    /// The topic called `name`, created first if it is missing and this broker does that for publishers.
    pub async fn for_publishing(&self, caller: &Caller, name: &str) -> Result<Arc<Topic>> {
        caller.require(rules::PUBLISH.on(name))?;
        self.find_or_create(name).await
    }

    pub(super) async fn find_or_create(&self, name: &str) -> Result<Arc<Topic>> {
        match self.router.topic(name).await {
            Err(error) if error.code == ErrorCode::TopicNotFound && self.creates_on_publish => {
                match self.router.create_topic(name, self.defaults()).await {
                    Err(error) if error.code == ErrorCode::TopicExists => self.router.topic(name).await,
                    created => Ok(created?.0),
                }
            }
            found => found,
        }
    }

    /// The settings of a topic that is created without any.
    pub fn defaults(&self) -> TopicSettings {
        TopicSettings {
            partitions: self.default_partitions,
            replicas: self.default_replicas,
            ..TopicSettings::default()
        }
    }

    /// Changes settings, and waits a while for them to take effect.
    pub async fn update(&self, caller: &Caller, name: &str, change: SettingsChange) -> Result<Arc<Topic>> {
        self.update_for_kafka(caller, name, change, KafkaEdit::default()).await
    }

    /// The same, with the settings as a Kafka client has written them.
    pub async fn update_for_kafka(
        &self,
        caller: &Caller,
        name: &str,
        change: SettingsChange,
        kafka: KafkaEdit,
    ) -> Result<Arc<Topic>> {
        caller.admit(rules::ALTER_TOPIC.on(name)).await?;
        let Topic { id: topic, settings, .. } = *self.router.current_topic(name).await?;
        let changed = settings.changed(change)?;
        if !changed.fit_format_1() {
            self.router.require_format_2("such a setting")?;
        }
        self.router.metadata().propose(Command::UpdateTopic { topic, change, kafka }).await?;
        let mut catalogs = self.router.metadata().watch();
        let is_in_effect = |catalog: &Arc<Catalog>| {
            catalog.topic(topic).is_none_or(|topic| {
                !topic.is_growing() && (change.replicas.is_none() || !writes_too_few_copies(catalog, topic))
            })
        };
        drop(timeout(CHANGE_PATIENCE, catalogs.wait_for(is_in_effect)).await);
        self.router.catalog().topic_named(name).cloned().ok_or_else(|| Error::topic_not_found(name))
    }

    /// Has all that a topic holds sealed, and so tiered. Returns the topic with the ends that tiering will reach.
    pub async fn offload(&self, caller: &Caller, name: &str) -> Result<v1::Topic> {
        caller.admit(rules::OFFLOAD_TOPIC.on(name)).await?;
        let topic = self.with_ends(&*self.router.current_topic(name).await?).await;
        if self.router.catalog().store().url.is_empty() {
            return Err(Error::new(
                ErrorCode::Conflict,
                "the cluster has no object store; restart a node with --store",
            ));
        }
        self.router.metadata().propose(Command::SealNow { topic: tidelog_proto::TopicId(topic.id) }).await?;
        Ok(topic)
    }

    /// The size of one copy of a partition's messages. Only its owner knows that of the open segment.
    pub fn size_bytes(&self, catalog: &Catalog, partition: &Partition) -> u64 {
        let size_bytes = |segment: &Segment| match segment.seal {
            Some(seal) => Some(seal.size_bytes),
            None => self.router.owned(partition)?.confirmed_bytes(segment.id),
        };
        catalog.log(partition.id, LogKind::Messages).filter_map(size_bytes).sum()
    }

    /// Admits a caller once, to delete the oldest messages in any of a topic's partitions.
    pub async fn truncation(&self, caller: &Caller, name: &str) -> Result<Truncation> {
        caller.admit(rules::DELETE_RECORDS.on(name)).await?;
        Ok(Truncation { router: self.router.clone(), topic: name.to_owned() })
    }
}

/// The right to delete a topic's oldest messages.
pub struct Truncation {
    router: Router,
    topic: String,
}

impl Truncation {
    /// Deletes a partition's messages before an offset, or all of them. Returns its start as it is afterwards.
    pub async fn delete_before(&self, partition: u32, offset: Option<Offset>) -> Result<Offset> {
        let Self { router, topic } = self;
        let route = router.route_to(&router.current_topic(topic).await?, partition).await?;
        if !route.topic.settings.expires() {
            return Err(Error::new(ErrorCode::Conflict, "a compacted topic keeps each key's last message"));
        }
        // Metadata does not know the end. An offset that is confirmed now stays so, whoever owns the partition next.
        let end = router.fetch(&route, Position::Latest, FetchLimits::default()).await?.end;
        let (start, partition) = (offset.unwrap_or(end), route.partition_id());
        let current_start = || router.catalog().partition(partition).map(|record| record.start);
        if start > end {
            return Err(Error::offset_out_of_range(start, current_start().unwrap_or_default()..end));
        }
        router.metadata().propose(Command::MoveStart { partition, start }).await?;
        Ok(current_start().unwrap_or(start))
    }
}

fn writes_too_few_copies(catalog: &Catalog, topic: &Topic) -> bool {
    let open =
        |id: &PartitionId| catalog.log(*id, LogKind::Messages).rev().take_while(|segment| segment.seal.is_none());
    topic.partitions.iter().flat_map(open).any(|segment| catalog.members_wanted(segment) > 0)
}
