//! Turns positions into offsets, in many partitions at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tidelog_metadata::Topic;
use tidelog_proto::{Error, Offset, Position, Result};

use super::Router;
use crate::partition::Reader;

const LOOKUPS_AT_ONCE: usize = 16;

impl Router {
    /// The topic called `name`, if it has all these partitions.
    pub(crate) async fn topic_with(&self, name: &str, partitions: impl IntoIterator<Item = u32>) -> Result<Arc<Topic>> {
        Ok(self.route_to(&self.topic(name).await?, partitions.into_iter().max().unwrap_or(0)).await?.topic)
    }

    /// The offset that a position stands for in each of some partitions. What was redriven to `reader` has a time too.
    pub(crate) async fn resolve(
        &self,
        topic: &Arc<Topic>,
        numbers: BTreeSet<u32>,
        at: Position,
        reader: Reader<'_>,
    ) -> Result<Vec<(u32, Offset)>> {
        let bounds = match at {
            Position::Latest | Position::Offset(_) if !numbers.is_empty() => self.bounds(topic).await,
            _ => Bounds { router: self, topic, ends: BTreeMap::new() },
        };
        let one = async |number| match at {
            Position::Earliest => bounds.start(number),
            Position::Latest => Ok(bounds.kept(number)?.end),
            Position::Offset(offset) => bounds.check(number, offset),
            Position::Time(_) => self.locate(&self.route_to(topic, number).await?.for_reader(reader), at).await,
        };
        let lookups =
            numbers.into_iter().map(|number| {
                let (offset, name) = (one(number), &topic.name);
                async move {
                    Ok((number, offset.await.map_err(|e| e.within(format_args!("partition {number} of {name:?}")))?))
                }
            });
        stream::iter(lookups.collect::<Vec<_>>()).buffered(LOOKUPS_AT_ONCE).try_collect().await
    }

    pub(crate) async fn bounds<'a>(&'a self, topic: &'a Topic) -> Bounds<'a> {
        Bounds { router: self, topic, ends: self.ends(topic).await }
    }
}

/// Where a topic's partitions start and end.
pub(crate) struct Bounds<'a> {
    router: &'a Router,
    topic: &'a Topic,
    ends: BTreeMap<u32, Offset>,
}

impl Bounds<'_> {
    fn start(&self, number: u32) -> Result<Offset> {
        let catalog = self.router.catalog();
        let partition = catalog.partition(self.topic.partitions[number as usize]);
        Ok(partition.ok_or_else(|| super::deleted(&self.topic.name))?.start)
    }

    /// `offset`, if a reader can go on from there.
    pub(crate) fn check(&self, number: u32, offset: Offset) -> Result<Offset> {
        match self.kept(number)? {
            kept if (kept.start..=kept.end).contains(&offset) => Ok(offset),
            kept => Err(Error::offset_out_of_range(offset, kept)),
        }
    }

    /// An offset before the start is let through: its reader has missed messages, and is told so when it reads.
    pub(crate) fn check_not_past_end(&self, number: u32, offset: Offset) -> Result<()> {
        match self.kept(number)? {
            kept if offset <= kept.end => Ok(()),
            kept => Err(Error::offset_out_of_range(offset, kept).within(format_args!("partition {number}"))),
        }
    }

    pub(crate) fn kept(&self, number: u32) -> Result<std::ops::Range<Offset>> {
        let silent = || Error::unavailable("the partition's owner does not answer; try again");
        Ok(self.start(number)?..*self.ends.get(&number).ok_or_else(silent)?)
    }
}
