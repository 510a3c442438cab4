//! Drops a subscription's oldest messages, of whichever partitions, while it is over its length limit.
//!
//! Two brokers that did so at once would drop the excess twice, so it is the job of the first partition's owner. The others
//! call on it when their queues have grown, and before they show or deliver messages.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tidelog_metadata::{Catalog, Subscription};
use tidelog_proto::subscription::Overflow;
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::{Offset, Result, Timestamp};
use tokio::time::{sleep, timeout};

use super::Measure;
use crate::offset_set::{self, OffsetSet, decode, encode};
use crate::partition::moved;
use crate::queue::live::{Live, RETRY};
use crate::queue::shared_run::SharedRun;
use crate::queue::{Queues, target};

/// While messages keep coming, a broker calls for a trim this often.
const CALL_GAP: Duration = Duration::from_millis(50);

/// The most batches whose age one partition tells at a time.
const STRETCHES: usize = 256;

#[derive(Default)]
pub(crate) struct Trimming {
    calls: SharedRun,
    trims: SharedRun,
}

/// When a queue's oldest batches were stored, by the offset at which each ends. It spares reading them for each trim.
#[derive(Default)]
pub(crate) struct Ages(Mutex<BTreeMap<u64, (u64, Timestamp)>>);

/// With one partition, the queue sees to it by itself.
fn needs_trimming(catalog: &Catalog, Subscription { key, settings, .. }: &Subscription) -> bool {
    settings.max_length > 0
        && settings.overflow == Overflow::DropOldest
        && catalog.topic(key.0).is_some_and(|topic| topic.partitions.len() > 1)
}

impl Queues {
    /// Waits until what was over the limit has been dropped, but no longer than `patience`.
    pub(crate) async fn have_trimmed(&self, catalog: &Catalog, subscription: &Subscription, patience: Duration) {
        if needs_trimming(catalog, subscription) {
            drop(timeout(patience, self.call_for_trim(subscription).boxed()).await);
        }
    }

    async fn call_for_trim(&self, subscription: &Subscription) -> Result<()> {
        let catalog = self.router.catalog();
        let first = catalog.topic(subscription.key.0).and_then(|topic| catalog.partition(topic.partitions[0]));
        let owner = first.and_then(|first| catalog.node(first.owner?)).ok_or_else(moved)?;
        self.trim_at(owner, wire::TrimRequest { target: target(subscription) }).await
    }

    pub(crate) fn trim(&self, request: wire::TrimRequest) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let hub = self.hub(self.subscription_of(request.target).await?.0.key);
            let work = async {
                loop {
                    let (subscription, catalog) = self.subscription_of(request.target).await?;
                    if !needs_trimming(&catalog, &subscription) || self.trim_some(&subscription).boxed().await? == 0 {
                        return Ok(());
                    }
                }
            };
            hub.trimming.trims.run(work).await
        })
    }

    /// Tells how many messages it has dropped.
    async fn trim_some(&self, subscription: &Subscription) -> Result<u64> {
        let (most, first) = (subscription.settings.max_length, self.measure(subscription, Measure::Exactly).await?);
        if first.length <= most {
            return Ok(0);
        }
        // Partitions answer at different moments. What was there for the first measure and is still there for the second has
        // been there all at once.
        let second = self.measure(subscription, Measure::Before(&first.ends)).await?;
        let Some(excess @ 1..) = second.length.checked_sub(most) else { return Ok(0) };
        let answers =
            self.ask(subscription, second.ends.keys().map(|number| (*number, Question::Oldest(excess)))).await?;
        let oldest = answers.into_iter().filter_map(|(number, answer)| Some((number, answer.oldest?))).collect();
        let sheds = choose(&oldest, excess)?.into_iter().map(|(number, offsets)| {
            (number, Question::Shed(wire::Shed { generation: oldest[&number].generation, offsets: encode(&offsets) }))
        });
        Ok(self.ask(subscription, sheds.collect::<Vec<_>>()).await?.values().map(|answer| answer.affected).sum())
    }
}

/// Up to `excess` of the oldest messages, as far as no partition can have older ones that it has not told of.
fn choose(oldest: &BTreeMap<u32, wire::Oldest>, mut excess: u64) -> Result<BTreeMap<u32, OffsetSet>> {
    let cut_short = oldest.values().filter(|it| it.has_more).filter_map(|it| it.stretches.last());
    let horizon = cut_short.map(|stretch| stretch.stored_at).min().unwrap_or(i64::MAX);
    let mut all: Vec<_> =
        oldest.iter().flat_map(|(number, it)| it.stretches.iter().map(move |stretch| (*number, stretch))).collect();
    all.sort_by_key(|(_, stretch)| stretch.stored_at);
    let mut chosen = BTreeMap::<_, OffsetSet>::new();
    for (number, stretch) in all.into_iter().take_while(|(_, stretch)| stretch.stored_at <= horizon) {
        let offsets = decode(&stretch.offsets)?;
        let taken = offset_set::before(&offsets, offsets.select(excess).unwrap_or(u64::MAX));
        excess -= taken.len();
        *chosen.entry(number).or_default() |= taken;
        if excess == 0 {
            break;
        }
    }
    Ok(chosen)
}

impl Live {
    /// Calls for a trim whenever the queue has grown or its settings have changed.
    pub(crate) async fn keep_to_length(&self) -> Result<Infallible> {
        let (queues, mut seen, mut backoff) = (&self.host.queues, None, RETRY);
        loop {
            let (news, subscription) = self
                .chore(|queue, it| {
                    let news = Some((queue.taken_in(), it.subscription.revision));
                    (news != seen && needs_trimming(it.catalog, it.subscription))
                        .then(|| (news, it.subscription.clone()))
                })
                .await?;
            let call = async {
                queues.call_for_trim(&subscription).boxed().await?;
                sleep(CALL_GAP).await;
                Ok(())
            };
            match self.hub.trimming.calls.run(call).await {
                Ok(()) => (seen, backoff) = (news, RETRY),
                Err(_) => backoff.pause(queues.router.env()).await,
            }
        }
    }

    /// When the `most` oldest messages that no worker holds were stored, or the first of them.
    pub(crate) async fn oldest(&self, most: u64) -> Result<wire::Oldest> {
        let (generation, mut idle) = self.look(|queue, _| (queue.floor().generation, queue.oldest_idle(most)))?;
        self.ages.0.lock().retain(|end, _| Some(*end) > idle.min() && !idle.is_empty());
        let (mut stretches, mut stored_at, mut has_read_afar) = (Vec::new(), Timestamp(i64::MIN), false);
        while let Some(first) = idle.min().filter(|_| stretches.len() < STRETCHES) {
            let (end, at) = match self.ages.of(first) {
                Some(known) => known,
                None if has_read_afar => break,
                None => {
                    has_read_afar = self.learn_ages(first).await?;
                    self.ages.of(first).ok_or_else(moved)?
                }
            };
            // Whatever the clock has done, a partition's messages go in order.
            stored_at = stored_at.max(at);
            stretches.push(wire::Stretch { stored_at: stored_at.0, offsets: encode(&offset_set::before(&idle, end)) });
            idle.remove_range(..end);
        }
        Ok(wire::Oldest { generation, stretches, has_more: !idle.is_empty() })
    }

    /// Reads the batches from the one with `offset` on, and tells whether that took a bookie or the store.
    async fn learn_ages(&self, offset: u64) -> Result<bool> {
        let (batches, reached) = self.host.partition.read_logged(Offset(offset), 0).await?;
        let (mut ages, mut first) = (self.ages.0.lock(), offset);
        for batch in batches.iter().take(STRETCHES) {
            let end = batch.stored.next_offset().0;
            ages.insert(end, (std::mem::replace(&mut first, end), batch.appended_at));
        }
        if batches.is_empty() {
            ages.insert(reached.0.max(offset + 1), (offset, Timestamp::default()));
        }
        Ok(batches.iter().any(|batch| !batch.is_cached))
    }
}

impl Ages {
    /// The end of the batch that has `offset`, and when it was stored.
    fn of(&self, offset: u64) -> Option<(u64, Timestamp)> {
        let ages = self.0.lock();
        let (end, (first, stored_at)) = ages.range(offset + 1..).next()?;
        (*first <= offset).then_some((*end, *stored_at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn oldest(stretches: &[(i64, std::ops::Range<u64>)], has_more: bool) -> wire::Oldest {
        let stretch = |(stored_at, offsets): &(i64, std::ops::Range<u64>)| wire::Stretch {
            stored_at: *stored_at,
            offsets: encode(&offset_set::of_range(offsets.clone())),
        };
        wire::Oldest { generation: 0, stretches: stretches.iter().map(stretch).collect(), has_more }
    }

    #[test]
    fn the_oldest_of_all_partitions_go_and_none_that_an_untold_one_may_precede() {
        let chosen = |has_more, excess| {
            let told = [(0, oldest(&[(1, 0..2), (5, 2..9)], false)), (1, oldest(&[(3, 7..9)], has_more))];
            Vec::from_iter(choose(&told.into(), excess).unwrap().values().map(|set| Vec::from_iter(set.iter())))
        };
        assert_eq!(chosen(false, 3), [vec![0, 1], vec![7]]);
        assert_eq!(chosen(false, 5), [vec![0, 1, 2], vec![7, 8]]);
        assert_eq!(chosen(true, 5), [vec![0, 1], vec![7, 8]]);
    }
}
