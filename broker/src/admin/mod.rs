//! Describes topics and the cluster, for whichever front door asks.
//!
//! A description first catches up with metadata, so that a change made through one broker shows through every other.
//! It does not depend on that: while metadata is out of reach, it tells what this broker last knew.

mod cluster;
mod hot_keys;
pub(crate) mod operations;
pub(crate) mod reopen;
#[cfg(test)]
mod tests;
pub(crate) mod tokens;
pub(crate) mod traffic;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Command, Seal, Topic};
use tidelog_proto::wire::batch::v1::GetEndsResponse;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, LogKind, Offset, PartitionId, Result};

use crate::access::{Caller, Need, Use};
use crate::core::Core;
use crate::partition::Reader;

/// Long enough for metadata to elect a leader.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

/// The latest catalog, or else the last one seen.
pub(crate) async fn latest_catalog(core: &Core) -> Result<Arc<Catalog>> {
    let metadata = core.metadata()?;
    drop(tokio::time::timeout(CATCH_UP_TIMEOUT, metadata.sync()).await);
    Ok(metadata.catalog())
}

/// The topic of this name, with the ends of its partitions.
pub(crate) async fn topic_named(core: &Core, name: &str) -> Result<v1::Topic> {
    latest_catalog(core).await?;
    topic_with_ends(core, &*core.topic(name).await?).await
}

/// The same, with its hottest keys.
pub(crate) async fn topic_with_hot_keys(core: &Core, name: &str) -> Result<v1::Topic> {
    let described = topic_named(core, name).await?;
    Ok(v1::Topic { hot_keys: hot_keys::find(core, &core.topic(name).await?, &described.partitions).await, ..described })
}

/// A topic, with the ends and the numbers of messages that its owners tell.
pub(crate) async fn topic_with_ends(core: &Core, topic: &Topic) -> Result<v1::Topic> {
    let survey = core.survey(topic, "", BTreeMap::new()).await;
    let catalog = core.metadata()?.catalog();
    let mut described = describe_topic(&catalog, topic, &survey);
    let kept = described.partitions.iter().map(|it| (it.partition, Offset(it.start)..Offset(it.end())));
    let counts = core.count_messages(topic, Reader::ANYONE, &kept.collect::<Vec<_>>()).await;
    for ((partition, id), count) in described.partitions.iter_mut().zip(&topic.partitions).zip(counts) {
        partition.messages = partition.end.and(count);
        let overdue = match topic.settings.age_limit() {
            Some(limit) => {
                let oldest = catalog.log(*id, LogKind::Messages).next().and_then(|segment| segment.seal);
                oldest.filter(|seal| seal.appended_at.plus(limit) <= core.now())
            }
            None if topic.settings.compact => oldest_uncompacted(&catalog, *id),
            None => None,
        };
        let holders = overdue.into_iter().flat_map(|seal| catalog.holding_back(*id, seal.next_offset));
        partition.held_by = holders.map(|subscription| subscription.name.clone()).collect();
    }
    Ok(described)
}

/// The first segment that is tiered and waits to be compacted.
fn oldest_uncompacted(catalog: &Catalog, id: PartitionId) -> Option<Seal> {
    let compacted_to = catalog.partition(id)?.upkeep.compacted_to;
    let oldest = catalog.first_sealed(id, LogKind::Messages, |seal| seal.next_offset > compacted_to)?;
    oldest.object.and(oldest.seal)
}

/// A topic that a request asked to create. If it was `created`, it is empty, and no owner needs to be asked.
pub(crate) async fn topic_after_create(core: &Core, topic: &Topic, created: bool) -> Result<v1::Topic> {
    if !created {
        return topic_with_ends(core, topic).await;
    }
    let ends = (0..topic.settings.partitions).map(|partition| (partition, 0)).collect();
    Ok(describe_topic(&core.metadata()?.catalog(), topic, &GetEndsResponse { ends, ..Default::default() }))
}

/// Has all that a topic holds sealed, and so tiered. Returns the topic with the ends that tiering will reach.
pub(crate) async fn offload(core: &Core, name: &str) -> Result<v1::Topic> {
    let topic = topic_named(core, name).await?;
    if core.metadata()?.catalog().store().url.is_empty() {
        return Err(Error::new(ErrorCode::Conflict, "the cluster has no object store; restart a node with --store"));
    }
    core.metadata()?.propose(Command::SealNow { topic: tidelog_proto::TopicId(topic.id) }).await?;
    Ok(topic)
}

/// A topic and its settings, without its partitions.
pub(crate) fn outline_topic(topic: &Topic) -> v1::Topic {
    v1::Topic {
        name: topic.name.clone(),
        id: topic.id.0,
        settings: Some(topic.settings.in_effect().into()),
        partitions: Vec::new(),
        hot_keys: Vec::new(),
    }
}

/// The topics that a caller may see, in order of name.
pub(crate) fn topics_for<'a>(catalog: &'a Catalog, caller: &Caller) -> impl Iterator<Item = &'a Arc<Topic>> {
    catalog.topics().filter(|topic| caller.may(Need::Topic(Use::See, &topic.name)))
}

/// A topic and its partitions, with as much as their owners have told in a `survey`.
pub(crate) fn describe_topic(catalog: &Catalog, topic: &Topic, survey: &GetEndsResponse) -> v1::Topic {
    let partitions = topic.partitions.iter().filter_map(|id| catalog.partition(*id)).map(|partition| {
        let owner = partition.owner.and_then(|owner| catalog.node(owner));
        let (mut bookie_bytes, mut tiered_bytes) = (survey.open_bytes.get(&partition.number).copied().unwrap_or(0), 0);
        for segment in catalog.log(partition.id, LogKind::Messages) {
            match segment.object {
                Some(object) => tiered_bytes += object.size_bytes,
                None => bookie_bytes += segment.seal.map_or(0, |seal| seal.size_bytes),
            }
        }
        v1::Partition {
            bookie_bytes,
            tiered_bytes,
            partition: partition.number,
            owner: owner.map(|owner| owner.client_address.clone()).unwrap_or_default(),
            epoch: partition.epoch.0,
            start: partition.start.0,
            held_by: Vec::new(),
            end: survey.ends.get(&partition.number).copied(),
            messages: (survey.ends.get(&partition.number) == Some(&partition.start.0)).then_some(0),
            tiered_end: if catalog.store().url.is_empty() {
                partition.start.0
            } else {
                catalog.tiered_end(partition).0
            },
        }
    });
    v1::Topic { partitions: partitions.collect(), ..outline_topic(topic) }
}

/// The cluster's nodes and problems.
pub(crate) async fn cluster(core: &Core) -> Result<v1::GetClusterResponse> {
    let metadata = core.metadata()?;
    let (catalog, status) = tokio::join!(latest_catalog(core), metadata.status());
    let (catalog, members) = (catalog?, metadata.members());
    // It looks at every segment.
    Ok(core.env().compute(move || cluster::describe(&catalog, status.ok().as_ref(), &members)).await)
}
