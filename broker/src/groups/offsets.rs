//! Offsets that are set from outside a group, and where a new group starts.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use tidelog_metadata::{GroupCommand, Offsets, Topic};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Offset, Position, Result, check_name, limits};

use crate::admin::latest_catalog;
use crate::core::Core;
use crate::partition::Reader;
use crate::positions::{Bounds, resolve, topic_with};

pub(crate) async fn commit(core: &Core, group: &str, offsets: &[v1::PartitionOffset]) -> Result<()> {
    check_name("group", group)?;
    if offsets.is_empty() {
        return Err(Error::invalid("`offsets` is empty; name at least one partition"));
    }
    let mut by_topic = BTreeMap::<_, BTreeMap<_, _>>::new();
    for v1::PartitionOffset { topic, partition, offset } in offsets {
        by_topic.entry(topic).or_default().insert(*partition, Offset(*offset));
    }
    let mut checked = Offsets::new();
    for (name, wanted) in by_topic {
        let topic = topic_with(core, name, wanted.keys().copied()).await?;
        let bounds = Bounds::of(core, &topic).await;
        for (number, offset) in wanted {
            bounds.check_not_past_end(core, number, offset)?;
            checked.insert(topic.partitions[number as usize], offset);
        }
    }
    set(core, group, checked).await
}

/// Each of `offsets`, or its partition's end if that is lower. One whose partition's owner does not answer is left out.
pub(crate) async fn limit_to_ends(core: &Core, offsets: Offsets) -> Offsets {
    let Ok(catalog) = core.metadata().map(|metadata| metadata.catalog()) else { return Offsets::new() };
    let mut by_topic = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (partition, offset) in offsets.into_iter().filter_map(|(id, offset)| Some((catalog.partition(id)?, offset))) {
        by_topic.entry(partition.topic).or_default().insert(partition.number, offset);
    }
    let topics = by_topic.into_iter().filter_map(|(id, offsets)| Some((catalog.topic(id)?, offsets)));
    let limited = topics.map(|(topic, offsets)| async move {
        let limited = core.limit_to_ends(topic, offsets).await.into_iter();
        limited.map(|(number, offset)| (topic.partitions[number as usize], offset)).collect::<Vec<_>>()
    });
    join_all(limited.collect::<Vec<_>>()).await.into_iter().flatten().collect()
}

/// Where a group starts in those partitions of `topics` in which it has no offset. The leader knows the earliest.
pub(crate) async fn starting_offsets(
    core: &Core,
    group: &str,
    topics: &[Arc<Topic>],
    from: Position,
) -> Result<Offsets> {
    let mut offsets = Offsets::new();
    if from == Position::Earliest {
        return Ok(offsets);
    }
    let catalog = latest_catalog(core).await?;
    let (reader, group) = (Reader::of_group(group), catalog.group_named(group));
    for topic in topics {
        let is_new =
            |number: &u32| group.is_none_or(|g| catalog.committed(g.id, topic.partitions[*number as usize]).is_none());
        let resolved =
            resolve(core, topic, (0..topic.settings.partitions).filter(is_new).collect(), from, reader).await?;
        offsets.extend(resolved.into_iter().map(|(number, offset)| (topic.partitions[number as usize], offset)));
    }
    Ok(offsets)
}

pub(super) async fn set(core: &Core, group: &str, offsets: Offsets) -> Result<()> {
    if offsets.len() > limits::COMMIT_OFFSETS {
        return Err(Error::too_large(format!(
            "at most {} offsets are set at once; name a topic",
            limits::COMMIT_OFFSETS
        )));
    }
    core.metadata()?.propose(GroupCommand::SetOffsets { group: group.to_owned(), offsets }.into()).await?;
    Ok(())
}
