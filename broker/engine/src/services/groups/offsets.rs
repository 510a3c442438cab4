//! Offsets that are set from outside a group, and where a new group starts.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use tidelog_metadata::{Catalog, GroupCommand, Offsets, Topic};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Offset, Position, Result, check_group_name, limits};

use super::Groups;
use crate::access::{Caller, rules};
use crate::partition::Reader;

impl Groups {
    /// Sets offsets from outside the group.
    pub async fn commit(&self, caller: &Caller, group: &str, offsets: &[v1::PartitionOffset]) -> Result<()> {
        caller.admit(rules::COMMIT.on(group)).await?;
        offsets.iter().try_for_each(|it| caller.require(rules::COMMIT_IN_TOPIC.on(&it.topic)))?;
        check_group_name(group)?;
        if offsets.is_empty() {
            return Err(Error::invalid("`offsets` is empty; name at least one partition"));
        }
        let mut by_topic = BTreeMap::<_, BTreeMap<_, _>>::new();
        for v1::PartitionOffset { topic, partition, offset } in offsets {
            by_topic.entry(topic).or_default().insert(*partition, Offset(*offset));
        }
        // A name may have passed to another topic.
        self.router.current_catalog().await?;
        let mut checked = Offsets::new();
        for (name, wanted) in by_topic {
            let topic = self.router.topic_with(name, wanted.keys().copied()).await?;
            let bounds = self.router.bounds(&topic).await;
            for (number, offset) in wanted {
                bounds.check_not_past_end(number, offset)?;
                checked.insert(topic.partitions[number as usize], offset);
            }
        }
        self.set(group, checked).await
    }

    /// Each of `offsets`, or its partition's end if that is lower. One whose partition's owner does not answer is left out.
    pub async fn limit_to_ends(&self, offsets: Offsets) -> Offsets {
        let catalog = self.router.catalog();
        let mut by_topic = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (partition, offset) in offsets.into_iter().filter_map(|(id, offset)| Some((catalog.partition(id)?, offset)))
        {
            by_topic.entry(partition.topic).or_default().insert(partition.number, offset);
        }
        let topics = by_topic.into_iter().filter_map(|(id, offsets)| Some((catalog.topic(id)?, offsets)));
        let limited = topics.map(|(topic, offsets)| async move {
            let limited = self.router.limit_to_ends(topic, offsets).await.into_iter();
            limited.map(|(number, offset)| (topic.partitions[number as usize], offset)).collect::<Vec<_>>()
        });
        join_all(limited.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    /// Where a group starts in those partitions of `topics` in which it has no offset. The leader knows the earliest.
    pub(crate) async fn starting_offsets(
        &self,
        catalog: &Catalog,
        group: &str,
        topics: &[Arc<Topic>],
        from: Position,
    ) -> Result<Offsets> {
        let mut offsets = Offsets::new();
        if from == Position::Earliest {
            return Ok(offsets);
        }
        let (reader, group) = (Reader::of_group(group), catalog.group_named(group));
        for topic in topics {
            let is_new = |number: &u32| {
                group.is_none_or(|g| catalog.committed(g.id, topic.partitions[*number as usize]).is_none())
            };
            let numbers = (0..topic.settings.partitions).filter(is_new).collect();
            let resolved = self.router.resolve(topic, numbers, from, reader).await?;
            offsets.extend(resolved.into_iter().map(|(number, offset)| (topic.partitions[number as usize], offset)));
        }
        Ok(offsets)
    }

    pub(super) async fn set(&self, group: &str, offsets: Offsets) -> Result<()> {
        if offsets.len() > limits::COMMIT_OFFSETS {
            return Err(Error::too_large(format!(
                "at most {} offsets are set at once; name a topic",
                limits::COMMIT_OFFSETS
            )));
        }
        self.router.metadata().propose(GroupCommand::SetOffsets { group: group.to_owned(), offsets }.into()).await?;
        Ok(())
    }
}
