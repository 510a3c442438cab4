//! Offsets that are set from outside a group, and where a new group starts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tidelog_metadata::{GroupCommand, Offsets, Topic};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Offset, Position, Result, check_name, limits};

use super::redrive::sources;
use crate::admin::latest_catalog;
use crate::core::Core;

const LOOKUPS_AT_ONCE: usize = 16;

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
            // One before the start is let through: the group has missed messages, and is told so when it reads.
            let kept = bounds.kept(core, number)?;
            if offset > kept.end {
                return Err(Error::offset_out_of_range(offset, kept).within(format_args!("partition {number}")));
            }
            checked.insert(topic.partitions[number as usize], offset);
        }
    }
    set(core, group, checked).await
}

pub(crate) async fn seek(core: &Core, request: v1::SeekGroupRequest) -> Result<Vec<v1::Move>> {
    let to =
        request.to.ok_or_else(|| Error::invalid("`to` is missing; say where the group is to go on"))?.try_into()?;
    check_name("group", &request.group)?;
    let topics = if request.topic.is_empty() {
        if !request.partitions.is_empty() {
            return Err(Error::invalid("`partitions` needs a `topic`"));
        }
        let (group, catalog) = super::named(core, &request.group).await?;
        let dead = sources(&catalog, &group);
        let read =
            catalog.topics_of(group.id).into_iter().filter(|topic| dead.iter().all(|(_, dead)| dead.id != topic.id));
        read.cloned().collect()
    } else {
        latest_catalog(core).await?;
        vec![topic_with(core, &request.topic, request.partitions.iter().copied()).await?]
    };

    let (mut offsets, mut moves, catalog) = (Offsets::new(), Vec::new(), core.metadata()?.catalog());
    let group = catalog.group_named(&request.group);
    for topic in topics {
        let all = request.partitions.is_empty().then_some(0..topic.settings.partitions);
        let numbers = all.into_iter().flatten().chain(request.partitions.iter().copied()).collect();
        for (partition, offset) in resolve(core, &topic, numbers, to).await? {
            let id = topic.partitions[partition as usize];
            let from = group.and_then(|group| catalog.committed(group.id, id)).map(|from| from.0);
            moves.push(v1::Move { topic: topic.name.clone(), partition, from, to: offset.0 });
            offsets.insert(id, offset);
        }
    }
    if !request.dry_run {
        set(core, &request.group, offsets).await?;
    }
    Ok(moves)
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
    let group = catalog.group_named(group);
    for topic in topics {
        let is_new =
            |number: &u32| group.is_none_or(|g| catalog.committed(g.id, topic.partitions[*number as usize]).is_none());
        let resolved = resolve(core, topic, (0..topic.settings.partitions).filter(is_new).collect(), from).await?;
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

/// The topic called `name`, if it has all these partitions.
async fn topic_with(core: &Core, name: &str, partitions: impl Iterator<Item = u32>) -> Result<Arc<Topic>> {
    Ok(core.route_to(&core.topic(name).await?, partitions.max().unwrap_or(0)).await?.topic)
}

/// The offset that a position stands for in each of some partitions.
async fn resolve(core: &Core, topic: &Arc<Topic>, numbers: BTreeSet<u32>, at: Position) -> Result<Vec<(u32, Offset)>> {
    let bounds = match at {
        Position::Latest | Position::Offset(_) if !numbers.is_empty() => Bounds::of(core, topic).await,
        _ => Bounds { topic, ends: BTreeMap::new() },
    };
    let one = async |number| match at {
        Position::Earliest => bounds.start(core, number),
        Position::Latest => Ok(bounds.kept(core, number)?.end),
        Position::Offset(offset) => match bounds.kept(core, number)? {
            kept if (kept.start..=kept.end).contains(&offset) => Ok(offset),
            kept => Err(Error::offset_out_of_range(offset, kept)),
        },
        Position::Time(_) => core.locate(&core.route_to(topic, number).await?, at).await,
    };
    let lookups = numbers.into_iter().map(|number| {
        let (offset, name) = (one(number), &topic.name);
        async move { Ok((number, offset.await.map_err(|e| e.within(format_args!("partition {number} of {name:?}")))?)) }
    });
    stream::iter(lookups.collect::<Vec<_>>()).buffered(LOOKUPS_AT_ONCE).try_collect().await
}

/// Where a topic's partitions start and end.
struct Bounds<'a> {
    topic: &'a Topic,
    ends: BTreeMap<u32, Offset>,
}

impl<'a> Bounds<'a> {
    async fn of(core: &Core, topic: &'a Topic) -> Self {
        Self { topic, ends: core.ends(topic).await }
    }

    fn start(&self, core: &Core, number: u32) -> Result<Offset> {
        let catalog = core.metadata()?.catalog();
        let partition = catalog.partition(self.topic.partitions[number as usize]);
        Ok(partition.ok_or_else(|| Error::topic_not_found(&self.topic.name))?.start)
    }

    fn kept(&self, core: &Core, number: u32) -> Result<std::ops::Range<Offset>> {
        let silent = || Error::unavailable("the partition's owner does not answer; try again");
        Ok(self.start(core, number)?..*self.ends.get(&number).ok_or_else(silent)?)
    }
}
