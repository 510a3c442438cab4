//! Topics that are copies of others. Their messages come by the ordinary way, and the catalog says only whether a topic
//! takes copies or publishes. Each change of that starts a new epoch, so no owner stores both.

use std::sync::Arc;

use tidelog_proto::{Error, ErrorCode, LogKind, Offset, PartitionId, Release, TopicId, TopicSettings};

use super::{assignment, conflict, topic_deleted, topics};
use crate::{Catalog, Change, KafkaEdit, Mirror, Refusal, Topic};

const SOURCE_BYTES: usize = 512;

/// Every broker holds them, and passes over them in each count.
const HOLES: usize = 10_000;

pub(super) fn begin(draft: &mut Catalog, name: String, settings: TopicSettings, source: String) -> Result<(), Refusal> {
    if draft.format() < Release::FORMAT_2 {
        return Err(conflict("a mirror has to wait until every node of the cluster has been upgraded".to_owned()));
    }
    if !(1..=SOURCE_BYTES).contains(&source.len()) {
        return Err(Error::invalid(format!("`source` must have 1 to {SOURCE_BYTES} bytes")).into());
    }
    if draft.topic_named(&name).is_none() {
        topics::create(draft, name.clone(), (settings, KafkaEdit::default()), 0)?;
    }
    let topic = draft.topic_named(&name).ok_or_else(topic_deleted)?.clone();
    let is_used =
        |id: &PartitionId| draft.partition(*id).is_some_and(|it| it.next_segment(LogKind::Messages).number > 0);
    let taken = |why: String| Err(Error::new(ErrorCode::TopicExists, format!("topic {name:?} {why}")).into());
    match &topic.mirror {
        Some(mirror) if mirror.source == source => Ok(()),
        Some(mirror) => taken(format!(
            "has been copied from {}, and not from {source}; copy under a --prefix, and keep this one by a cut-over with --source-is-lost",
            mirror.source
        )),
        None if topic.partitions.iter().any(is_used) => {
            taken("has had messages of its own; delete it first".to_owned())
        }
        None => {
            put(draft, &topic, Mirror { source, has_ended: false });
            Ok(())
        }
    }
}

pub(super) fn end(draft: &mut Catalog, id: TopicId) -> Result<(), Refusal> {
    let topic = draft.topic(id).ok_or_else(topic_deleted)?.clone();
    if let Some(source) = topic.mirror_of() {
        put(draft, &topic, Mirror { source: source.to_owned(), has_ended: true });
    }
    Ok(())
}

fn put(draft: &mut Catalog, topic: &Topic, mirror: Mirror) {
    topic.partitions.iter().for_each(|id| assignment::begin_epoch(draft, *id));
    draft.apply(Change::Topic(Arc::new(Topic { mirror: Some(mirror), ..topic.clone() })));
}

pub(super) fn skip(
    draft: &mut Catalog,
    id: PartitionId,
    from: Offset,
    to: Offset,
    is_start: bool,
) -> Result<(), Refusal> {
    let mut partition = draft.partition(id).ok_or_else(topic_deleted)?.clone();
    if draft.topic(partition.topic).ok_or_else(topic_deleted)?.mirror_of().is_none() {
        return Err(conflict("the topic is no mirror".to_owned()));
    }
    let end = draft.sealed_end(&partition);
    if end >= to {
        return Ok(());
    }
    if draft.is_open(id, LogKind::Messages) {
        return Err(Error::unavailable("the partition's open segment has to be sealed first; try again").into());
    }
    if end < from {
        return Err(conflict(format!("the partition ends at offset {end}, and not at {from}")));
    }
    let is_empty = draft.log(id, LogKind::Messages).next().is_none();
    let base = partition.base();
    partition.upkeep.holes.retain(|hole| hole.end > base);
    match &mut partition.upkeep.holes[..] {
        _ if is_start && is_empty => (partition.start, partition.upkeep.hidden) = (to, 0),
        [.., last] if last.end == end => last.end = to,
        holes if holes.len() >= HOLES => return Err(conflict(format!("a partition has at most {HOLES} long gaps"))),
        _ => partition.upkeep.holes.push(end..to),
    }
    draft.apply(Change::Partition(partition));
    assignment::begin_epoch(draft, id);
    Ok(())
}
