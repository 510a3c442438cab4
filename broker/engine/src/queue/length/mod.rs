//! A subscription's length limit, which holds for all its partitions together.
//!
//! No broker knows the whole length, so whoever needs it measures: it asks each owner for the part in its partitions.
//! [`room`] does that before messages are let in, and [`trimming`] after too many have been.

mod room;
mod trimming;

use std::collections::BTreeMap;

use futures::future::{BoxFuture, join_all};
use tidelog_metadata::Subscription;
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::{Error, NodeId, Result};
use tokio::time::{Instant, timeout, timeout_at};

pub(super) use self::room::Room;
pub(super) use self::trimming::{Ages, Trimming};
use crate::queue::hosts::Hosted;
use crate::queue::machine::Length;
use crate::queue::{Queues, target};
use crate::timing;

/// The owners' answers together. A partition that is changing owners or is out of reach has no part in them.
#[derive(Default)]
pub(super) struct Measured {
    length: u64,
    claimed: u64,
    /// By partition number, how far `length` has counted.
    ends: BTreeMap<u32, u64>,
    owners: u64,
    is_complete: bool,
}

impl Measured {
    /// For those who can wait until every partition is counted.
    pub(super) fn complete(self) -> Result<Self> {
        let silent = || Error::unavailable("a partition's owner does not tell how many messages it has");
        self.is_complete.then_some(self).ok_or_else(silent)
    }

    /// What is neither taken nor claimed of a subscription's limit.
    pub(super) fn room(&self, subscription: &Subscription) -> u64 {
        subscription.settings.max_length.saturating_sub(self.length + self.claimed)
    }
}

/// How to measure.
#[derive(Clone, Copy)]
pub(super) enum Measure<'a> {
    /// Counts all that brokers may let in without asking as claimed.
    Cautiously,
    /// Has them give that up.
    Exactly,
    /// Counts only what is before these offsets.
    Before(&'a BTreeMap<u32, u64>),
}

impl Queues {
    pub(super) async fn measure(&self, subscription: &Subscription, how: Measure<'_>) -> Result<Measured> {
        let catalog = self.router.catalog();
        let partitions = catalog.topic(subscription.key.0).map_or(&[][..], |topic| &topic.partitions);
        let mut requests = BTreeMap::<NodeId, wire::MeasureRequest>::new();
        for (number, owner) in (0..).zip(partitions).filter_map(|(at, id)| Some((at, catalog.partition(*id)?.owner?))) {
            let request = requests.entry(owner).or_default();
            (request.target, request.exactly) = (target(subscription), matches!(how, Measure::Exactly));
            request.partitions.push(number);
            if let Measure::Before(ends) = how {
                request.ends.insert(number, ends.get(&number).copied().unwrap_or_default());
            }
        }
        let mut measured = Measured { owners: requests.len().max(1) as u64, ..Measured::default() };
        let calls = requests.into_iter().filter_map(|(owner, request)| {
            Some(timeout(
                timing::QUEUE_PATIENCE + timing::SORT_PATIENCE,
                self.measure_at(catalog.node(owner)?, request),
            ))
        });
        for answer in join_all(calls.collect::<Vec<_>>()).await.into_iter().flatten().flatten() {
            measured.length += answer.length;
            measured.claimed += answer.claimed;
            measured.ends.extend(answer.ends);
        }
        measured.is_complete = measured.ends.len() == partitions.len();
        Ok(measured)
    }

    pub(crate) fn answer_measure(&self, request: wire::MeasureRequest) -> BoxFuture<'_, Result<wire::MeasureResponse>> {
        Box::pin(async move {
            let (subscription, catalog) = self.subscription_of(request.target).await?;
            let (started, (topic, id)) = (Instant::now(), subscription.key);
            // Claims before lengths, so that a message which is stored in between counts twice and is not missed.
            let room = &self.hub(subscription.key).room;
            // An exact measure leaves out the publishes under way, which may yet be refused.
            let claimed = if request.exactly {
                room.withdraw();
                0
            } else {
                room.claimed()
            };
            let part = async |number: u32| {
                let host = match self.hosted(*catalog.topic(topic)?.partitions.get(number as usize)?)? {
                    Hosted::Awake(host) => host,
                    Hosted::Asleep(asleep) => {
                        return Some((
                            number,
                            request.ends.get(&number).copied().unwrap_or(asleep.end),
                            Length::default(),
                        ));
                    }
                };
                let live = timeout_at(started + timing::QUEUE_PATIENCE, host.queue(id)).await.ok()?.ok()?;
                // Messages behind an open transaction take room too. Asked first, so that none is missed as that ends.
                let counts_waiting = subscription.settings.limits_publishes() && request.ends.is_empty();
                let waiting = host.partition.holdup().filter(|_| counts_waiting).map_or(0, |holdup| holdup.waiting);
                let end = request.ends.get(&number).copied().or_else(|| live.look(|queue, _| queue.taken_in()).ok())?;
                if request.exactly {
                    live.until(started + timing::SORT_PATIENCE, |queue| queue.is_sorted_to(end)).await.ok()?;
                }
                let length = live.look(|queue, _| queue.length_before(end)).ok()?;
                Some((number, end, Length { certain: length.certain + waiting, ..length }))
            };
            let mut answer = wire::MeasureResponse { claimed, ..Default::default() };
            let parts: Vec<_> = request.partitions.iter().map(|number| part(*number)).collect();
            for (number, end, length) in join_all(parts).await.into_iter().flatten() {
                answer.length += length.certain;
                answer.claimed += length.possible;
                answer.ends.insert(number, end);
            }
            Ok(answer)
        })
    }
}
