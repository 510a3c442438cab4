//! A queue's dead letters in their topic: moving them there and back, finding them after a loss, and clearing them away.

mod eras;
mod mover;
mod outward;
mod rings;
mod search;
mod tidying;
mod way_back;

use std::sync::Arc;

use tidelog_metadata::{Catalog, Partition, Topic};
use tidelog_proto::wire::batch::v1::Isolation;
use tidelog_proto::{Offset, Result, StoredMessage, TopicId};

pub(crate) use self::eras::past_eras;
pub(super) use self::eras::{Progress, Slowest};
pub(crate) use self::rings::check_no_endless_ring;

use super::Queues;
use super::live::{Live, compaction};
use super::machine::{Kept, Place};

fn partition_at(catalog: &Catalog, (topic, number): Place) -> Option<&Partition> {
    catalog.partition(*catalog.kept_topic(topic)?.partitions.get(number as usize)?)
}

/// What a partition keeps, or `None` if its topic has been erased.
pub(super) fn kept(catalog: &Catalog, place @ (topic, _): Place) -> Option<Kept> {
    let Some(partition) = partition_at(catalog, place) else {
        // An earlier owner may have known of the partition before this broker does.
        let is_erased = catalog.kept_topic(topic).is_none() && topic <= catalog.counters().last_topic;
        return (!is_erased).then(|| Kept { start: 0, holes: Vec::new() });
    };
    Some(Kept { start: partition.start.0, holes: super::live::holes(partition) })
}

impl Live {
    /// Has the queue forget the letters that have gone from their topics, and pass over those in deleted ones.
    pub(super) fn forget_gone_letters(&self) -> Result<()> {
        self.look(|queue, it| {
            queue.handle_deleted_topics(|topic| it.catalog.is_deleted(topic));
            queue.handle_kept(|place| kept(it.catalog, place));
        })
    }

    /// The same for those that compaction has removed, which only reading them shows.
    pub(super) async fn forget_compacted_letters(&self) -> Result<()> {
        let latest = |catalog: &Catalog, place: Place| {
            let partition = partition_at(catalog, place)?;
            (partition.upkeep.compacted_to > partition.start).then(|| compaction(catalog, partition))
        };
        while let Some((place, compaction, mut gone)) =
            self.look(|queue, it| queue.unchecked_letters(|place| latest(it.catalog, place)))?
        {
            let offsets = Vec::from_iter(&gone);
            let mut rest = &offsets[..];
            while !rest.is_empty() {
                let (count, letters) = self.host.queues.read_dead(place, rest).await?;
                letters.iter().for_each(|letter| _ = gone.remove(letter.offset.0));
                rest = &rest[count..];
            }
            self.change(|queue, _| queue.handle_letters_checked(place, compaction, gone))?;
        }
        Ok(())
    }
}

impl Queues {
    /// The letters at the first few of `offsets`, and how many of those they cover. Some may have gone.
    pub(crate) async fn read_dead(&self, from: Place, offsets: &[u64]) -> Result<(usize, Vec<StoredMessage>)> {
        let Some(dead) = self.topic(from.0).await? else { return Ok((offsets.len(), Vec::new())) };
        let is_wanted = |_: &_, letter: &StoredMessage| offsets.binary_search(&letter.offset.0).is_ok();
        // A letter that lies behind somebody's open transaction has not gone.
        let first = (Offset(offsets[0]), Isolation::Everything);
        let (letters, reached) = self.router.read_letters((&dead, from.1), first, is_wanted).await?;
        Ok((offsets.partition_point(|offset| *offset < reached.0).max(1), letters))
    }

    /// A topic that another broker may have known of before this one does. `None` if it has been deleted.
    async fn topic(&self, id: TopicId) -> Result<Option<Arc<Topic>>> {
        let metadata = self.router.metadata();
        match metadata.catalog().topic(id) {
            Some(topic) => Ok(Some(topic.clone())),
            None => Ok(metadata.sync().await?.topic(id).cloned()),
        }
    }
}
