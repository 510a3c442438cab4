//! Moves a group, and tells how many messages that skips or repeats.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidelog_metadata::{Catalog, Offsets, Topic};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Offset, Result, check_group_name};

use super::Groups;
use crate::access::{Caller, Need, Use, rules};
use crate::group_topics::sources;
use crate::partition::Reader;

/// Where a group is to go on in some partitions of one topic, by number.
type Target = (Arc<Topic>, Vec<(u32, Offset)>);

impl Groups {
    /// Moves a group, or in a dry run only tells what that would do.
    pub async fn seek(&self, caller: &Caller, request: v1::SeekGroupRequest) -> Result<Vec<v1::Move>> {
        caller.admit(rules::SEEK_GROUP.on(&request.group)).await?;
        // A seek may bring a group to a topic that it has not read so far.
        let named = request.moves.iter().map(|shown| &shown.topic).chain([&request.topic]);
        for topic in named.filter(|topic| !topic.is_empty()) {
            caller.require_for("seek group", Need::Topic(Use::Change("seek group"), topic))?;
        }
        let targets = match request.moves.is_empty() {
            true => self.by_position(&request).await?,
            false => self.as_shown(&request).await?,
        };
        let catalog = self.with_offsets_of(&request.group).await?;
        request.moves.iter().try_for_each(|shown| check_unmoved(&catalog, &request.group, shown))?;
        if !request.dry_run {
            let offsets = targets.iter().flat_map(|(topic, offsets)| {
                offsets.iter().map(|(number, offset)| (topic.partitions[*number as usize], *offset))
            });
            self.set(&request.group, offsets.collect::<Offsets>()).await?;
        }
        let mut moves = Vec::new();
        for target in &targets {
            moves.extend(self.describe_moves(&catalog, &request.group, target).await);
        }
        Ok(moves)
    }

    async fn by_position(&self, request: &v1::SeekGroupRequest) -> Result<Vec<Target>> {
        let to =
            request.to.ok_or_else(|| Error::invalid("`to` is missing; say where the group is to go on"))?.try_into()?;
        check_group_name(&request.group)?;
        let topics = if request.topic.is_empty() {
            if !request.partitions.is_empty() {
                return Err(Error::invalid("`partitions` needs a `topic`"));
            }
            let (group, catalog) = self.named(&request.group).await?;
            let dead = sources(&catalog, &group);
            let read = catalog
                .topics_of(group.id)
                .into_iter()
                .filter(|topic| dead.iter().all(|(_, dead)| dead.id != topic.id));
            read.cloned().collect()
        } else {
            self.router.current_catalog().await?;
            vec![self.router.topic_with(&request.topic, request.partitions.iter().copied()).await?]
        };
        let mut targets = Vec::new();
        for topic in topics {
            let all = request.partitions.is_empty().then_some(0..topic.settings.partitions);
            let numbers = all.into_iter().flatten().chain(request.partitions.iter().copied()).collect();
            let offsets = self.router.resolve(&topic, numbers, to, Reader::of_group(&request.group)).await?;
            targets.push((topic, offsets));
        }
        Ok(targets)
    }

    /// The places that a dry run has shown, whatever has been published since.
    async fn as_shown(&self, request: &v1::SeekGroupRequest) -> Result<Vec<Target>> {
        if request.to.is_some() || !request.topic.is_empty() || !request.partitions.is_empty() {
            return Err(Error::invalid(
                "`moves` says where the group is to go on; leave out `to`, `topic` and `partitions`",
            ));
        }
        check_group_name(&request.group)?;
        self.router.current_catalog().await?;
        let mut by_topic = BTreeMap::<_, BTreeMap<_, _>>::new();
        for v1::Move { topic, partition, to, .. } in &request.moves {
            if by_topic.entry(topic).or_default().insert(*partition, Offset(*to)).is_some() {
                return Err(Error::invalid(format!("`moves` has partition {partition} of topic {topic:?} twice")));
            }
        }
        let mut targets = Vec::new();
        for (name, offsets) in by_topic {
            let topic = self.router.topic_with(name, offsets.keys().copied()).await?;
            let bounds = self.router.bounds(&topic).await;
            offsets.iter().try_for_each(|(number, offset)| bounds.check_not_past_end(*number, *offset))?;
            targets.push((topic, offsets.into_iter().collect()));
        }
        Ok(targets)
    }

    /// `catalog` shows the group as it was before.
    async fn describe_moves(&self, catalog: &Catalog, group: &str, (topic, offsets): &Target) -> Vec<v1::Move> {
        let (id, mut moves, mut spans) = (catalog.group_named(group).map(|group| group.id), Vec::new(), Vec::new());
        for &(number, to) in offsets {
            let partition = topic.partitions[number as usize];
            let start = catalog.partition(partition).map(|partition| partition.start).unwrap_or_default();
            let from = id.and_then(|id| catalog.committed(id, partition));
            // Without an offset, a group has all before it that the partition keeps.
            let (old, new) = (from.unwrap_or_default().max(start), to.max(start));
            spans.extend([(number, old..new), (number, new..old)]);
            let (topic, from) = (topic.name.clone(), from.map(|from| from.0));
            moves.push(v1::Move { topic, partition: number, from, to: to.0, ..v1::Move::default() });
        }
        let counts = self.router.count_messages(topic, Reader::of_group(group), &spans).await;
        for (moved, [skipped, repeated]) in moves.iter_mut().zip(counts.as_chunks().0) {
            (moved.skipped, moved.repeated) = (*skipped, *repeated);
        }
        moves
    }
}

/// A group that is at `to` already may have been moved by an earlier try of the same request.
fn check_unmoved(catalog: &Catalog, group: &str, shown: &v1::Move) -> Result<()> {
    let v1::Move { topic, partition, from, to, .. } = shown;
    let id = catalog.topic_named(topic).and_then(|topic| topic.partitions.get(*partition as usize));
    let now = id.zip(catalog.group_named(group)).and_then(|(id, group)| catalog.committed(group.id, *id));
    if [*from, Some(*to)].contains(&now.map(|now| now.0)) {
        return Ok(());
    }
    let why =
        format!("the group has moved in partition {partition} of topic {topic:?} since the dry run; make a new one");
    Err(Error::new(ErrorCode::Conflict, why))
}
