//! Completes the growth of topics.
//!
//! Each old partition is handed over, to its own owner if that can go on. The epoch that follows takes no batch that was
//! routed by the old number of partitions, and none by the new number before the growth is complete. That is when the
//! old epochs' segments are all sealed, so in every partition their end lies between the two kinds of batch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidelog_proto::limits::ID_WINDOW;
use tidelog_proto::{Epoch, LogKind, Release, TopicId};
use tokio::time::Instant;

use super::assignment::{self};
use crate::{Catalog, Change, Growth, Partition, Topic};

/// The leader's memory of which topics are growing, or have grown lately.
#[derive(Default)]
pub(super) struct GrowthTracker {
    growing: Option<BTreeSet<TopicId>>,
    /// When each topic that has former numbers of partitions last grew, or when this leader began.
    grown_at: BTreeMap<TopicId, Instant>,
}

impl GrowthTracker {
    pub(super) fn notice(&mut self, topic: TopicId) {
        self.growing.iter_mut().for_each(|growing| _ = growing.insert(topic));
    }

    pub(super) fn run(&mut self, draft: &mut Catalog, now: Instant) {
        let growing = self.growing.get_or_insert_with(|| {
            let grown = draft.kept_topics().filter(|topic| !topic.former_partitions.is_empty());
            self.grown_at = grown.map(|topic| (topic.id, now)).collect();
            draft.kept_topics().map(|topic| topic.id).collect()
        });
        growing.retain(|id| match draft.kept_topic(*id).filter(|topic| topic.is_growing()).cloned() {
            Some(topic) => {
                self.grown_at.insert(*id, now);
                !advance(draft, &topic)
            }
            None => false,
        });
        for (id, _) in self.grown_at.extract_if(.., |_, grown_at| now > *grown_at + ID_WINDOW) {
            if let Some(topic) = draft.kept_topic(id).filter(|topic| !topic.former_partitions.is_empty()) {
                draft.apply(Change::Topic(Arc::new(Topic { former_partitions: Vec::new(), ..Topic::clone(topic) })));
            }
        }
    }
}

/// Tells whether the growth is complete.
fn advance(draft: &mut Catalog, topic: &Topic) -> bool {
    let old = || topic.partitions.iter().zip(&topic.growing_from);
    for (id, epoch) in old() {
        if draft.partition(*id).is_some_and(|now| now.epoch == *epoch) {
            assignment::renew(draft, *id);
        }
    }
    let end = |(id, epoch): (_, &Epoch)| {
        let partition = draft.partition(id).filter(|now| now.epoch > *epoch)?;
        let mut open = draft.log(id, LogKind::Messages).rev().take_while(|segment| segment.seal.is_none());
        open.all(|segment| segment.epoch > *epoch).then(|| draft.sealed_end(partition))
    };
    let Some(ends) = old().map(|(id, epoch)| end((*id, epoch))).collect() else { return false };
    let mut grown = Topic { growing_from: Vec::new(), ..topic.clone() };
    grown.growths.push(Growth { ends });
    if draft.format() >= Release::FORMAT_2 {
        grown.former_partitions.push(topic.growing_from.len() as u32);
    }
    forget_overtaken(draft, &mut grown);
    draft.apply(Change::Topic(Arc::new(grown)));
    true
}

/// Drops the oldest growths, as long as no message from before them is kept.
pub(super) fn forget_overtaken(catalog: &Catalog, topic: &mut Topic) {
    let is_overtaken = |growth: &&Growth| {
        let mut old = topic.partitions.iter().zip(&growth.ends);
        let has_any = |it: &Partition, end| it.keeps(it.start..end) || it.deferred().any(|range| range.start < end);
        old.all(|(id, end)| catalog.partition(*id).is_none_or(|partition| !has_any(partition, *end)))
    };
    let overtaken = topic.growths.iter().take_while(is_overtaken).count();
    topic.growths.drain(..overtaken);
}
