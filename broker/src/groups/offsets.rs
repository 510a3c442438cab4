//! Offsets that are set from outside a group, and where a new group starts.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidelog_metadata::{GroupCommand, Offsets, Topic};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Offset, Position, Result, check_name, limits};

use super::redrive::sources;
use crate::access::{Caller, Need, Use};
use crate::admin::latest_catalog;
use crate::core::Core;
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

pub(crate) async fn seek(core: &Core, caller: &Caller, request: v1::SeekGroupRequest) -> Result<Vec<v1::Move>> {
    // A seek may bring a group to a topic that it has not read so far.
    if !request.topic.is_empty() {
        caller.require_for("seek group", Need::Topic(Use::Change("seek group"), &request.topic))?;
    }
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
