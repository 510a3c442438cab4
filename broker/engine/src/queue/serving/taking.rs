//! Delivers from one of a subscription's queues on this broker, or from all, highest priority first. Or tells what they offer.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::wire::v1;
use tidelog_proto::{PartitionId, Result, SubscriptionId, duration_from_wire, limits};
use tokio::time::{Instant, timeout_at};

use super::acquiring::Acquired;
use crate::partition::moved;
use crate::queue::host::Host;
use crate::queue::live::Live;
use crate::queue::machine::{Outlook, Queue, Taker};
use crate::queue::{Queues, worker_from_wire};
use crate::timing;

/// How long a call waits for reading that could only bring more than there is.
const FILL_PATIENCE: Duration = Duration::from_millis(20);

impl Queues {
    pub(crate) fn take(&self, request: wire::TakeRequest) -> BoxFuture<'_, Result<wire::TakeResponse>> {
        Box::pin(async move {
            let wait = request.wait.map_or(Ok(Duration::ZERO), |wait| duration_from_wire("wait", wait))?;
            let (answer_by, max_bytes) =
                (Instant::now() + wait.min(timing::OFFER_WAIT), request.max_bytes.min(limits::REQUEST_BYTES as u64));
            let taker = Taker {
                worker: request.worker.map(worker_from_wire),
                is_idle: request.is_idle,
                most: (request.max_messages as usize).min(limits::DELIVERIES),
                least_priority: request.least_priority.min(limits::PRIORITY.into()) as u8,
                token: request.token,
            };
            let (subscription, _) = self.subscription_of(request.target).await?;
            let hub = self.hub(subscription.key.1);
            loop {
                let mut called = std::pin::pin!(hub.offers.notified());
                called.as_mut().enable();
                let (subscription, catalog) = self.subscription_of(request.target).await?;
                let partitions = catalog.topic(subscription.key.0).map_or(&[][..], |topic| &topic.partitions);
                let hosts = partitions.iter().filter_map(|partition| self.host(&catalog, *partition));
                let mut queues = offering(hosts.collect(), subscription.key.1, &taker).await;
                let first = hub.next_turn() % queues.len().max(1);
                queues.rotate_left(first);
                let answer = Takings::new(taker, max_bytes as usize).fill(queues).await?;
                if answer.offer.is_some() && !wait.is_zero() {
                    hub.clone().call_again_soon();
                }
                if answer.offer.is_some()
                    || !answer.deliveries.is_empty()
                    || timeout_at(answer_by, called).await.is_err()
                {
                    return Ok(answer);
                }
            }
        })
    }

    /// Delivers from one partition that this broker owns, as soon as that has something, or nothing at `answer_by`.
    pub(crate) async fn take_in(
        &self,
        (partition, id): (PartitionId, SubscriptionId),
        (most, token): (usize, u64),
        answer_by: Instant,
    ) -> Result<Vec<v1::Delivery>> {
        let taker = Taker { worker: None, is_idle: true, most, least_priority: 0, token };
        loop {
            let host = self.host(&self.router.catalog(), partition).ok_or_else(moved)?;
            let queues = offering(vec![host.clone()], id, &taker).await;
            let taken = Takings::new(taker, limits::DEFAULT_ANSWER_BYTES).fill(queues).await?.deliveries;
            if !taken.is_empty() || Instant::now() >= answer_by {
                return Ok(taken);
            }
            // The hub wakes one waiter for any partition, so this one waits at its own queue.
            host.queue_now(id).ok_or_else(moved)?.until(answer_by, |queue| queue.offer(None).is_some()).await?;
        }
    }
}

/// The queues that have something for the taker, with their offers, once they know what has been published so far.
async fn offering(hosts: Vec<Arc<Host>>, id: SubscriptionId, taker: &Taker) -> Vec<(Arc<Live>, u8)> {
    let (started, mut queues, mut loading) = (Instant::now(), Vec::new(), Vec::new());
    for host in hosts {
        match host.queue_now(id) {
            Some(live) => queues.push(live),
            None => loading.push(host),
        }
    }
    // A partition that is slow to come back holds the others up only if they have nothing.
    let offers_of = |queues: &[Arc<Live>]| {
        let offer = |live: &Arc<Live>| Some((live.clone(), live.look(|queue, _| queue.offer(taker.worker)).ok()??));
        queues.iter().filter_map(offer).collect::<Vec<_>>()
    };
    let patience = |offers: &[_]| if offers.is_empty() { timing::QUEUE_PATIENCE } else { FILL_PATIENCE };
    if !loading.is_empty() {
        let deadline = started + patience(&offers_of(&queues));
        let loaded = join_all(loading.iter().map(|host| timeout_at(deadline, host.queue(id)))).await;
        queues.extend(loaded.into_iter().flatten().flatten());
    }

    let outlook = |live: &Arc<Live>| live.look(|queue, _| (queue.taken_in(), queue.outlook(queue.taken_in()))).ok();
    let unclear = queues.iter().filter_map(|live| Some((live, outlook(live).filter(|it| it.1 != Outlook::Clear)?.0)));
    let unclear: Vec<_> = unclear.collect();
    if unclear.is_empty() {
        return offers_of(&queues);
    }
    let has_offers = !offers_of(&queues).is_empty();
    let informed = unclear.into_iter().map(async |(live, end)| {
        let is_usable = |queue: &mut Queue| match queue.outlook(end) {
            Outlook::Clear => true,
            Outlook::MayAdd => has_offers || queue.offer(taker.worker).is_some(),
            Outlook::MayOvertake => false,
        };
        live.until(started + timing::QUEUE_PATIENCE, is_usable).await.ok()?;
        let is_enough =
            |queue: &mut Queue| queue.outlook(end) == Outlook::Clear || queue.choose(taker).len() >= taker.most;
        live.until(started + FILL_PATIENCE, is_enough).await.ok()?;
        live.look(|queue, _| queue.outlook(end) == Outlook::MayOvertake).ok()?.then(|| live.clone())
    });
    let undecided: Vec<_> = join_all(informed.collect::<Vec<_>>()).await.into_iter().flatten().collect();
    queues.retain(|live| undecided.iter().all(|other| !Arc::ptr_eq(live, other)));
    offers_of(&queues)
}

/// An answer while it is being filled.
struct Takings {
    /// With what is left of its limit.
    taker: Taker,
    max_bytes: usize,
    answer: wire::TakeResponse,
}

impl Takings {
    fn new(taker: Taker, max_bytes: usize) -> Self {
        Self { taker, max_bytes, answer: wire::TakeResponse::default() }
    }

    async fn fill(mut self, mut queues: Vec<(Arc<Live>, u8)>) -> Result<wire::TakeResponse> {
        let (mut used, mut left, mut failure) = (Vec::new(), None, None);
        while self.taker.most > 0 && !self.answer.is_alone {
            queues.sort_by_key(|(_, offer)| std::cmp::Reverse(*offer));
            let Some((live, offer)) = queues.first().filter(|(_, offer)| *offer >= self.taker.least_priority).cloned()
            else {
                break;
            };
            let least_priority = queues.get(1).map_or(0, |(_, next)| *next).max(self.taker.least_priority);
            let before = self.answer.deliveries.len();
            let progress = self.take_from(&live, Taker { least_priority, ..self.taker }).await;
            if self.answer.deliveries.len() > before {
                used.push(live.clone());
            }
            match (progress, live.look(|queue, _| queue.offer(self.taker.worker)).ok().flatten()) {
                (Ok(true), Some(next)) => queues[0].1 = next,
                // What is next does not fit or must go alone, and nothing of a lower priority may pass it.
                (Ok(false), Some(_)) => {
                    (left, self.taker.least_priority) = (left.max(Some(offer)), offer);
                    queues.remove(0);
                }
                (progress, _) => {
                    failure = failure.or(progress.err());
                    queues.remove(0);
                }
            }
        }
        // A deposed owner may not know it yet, so nothing leaves before the bookies have it.
        let stored = join_all(used.iter().map(|live| live.stored(false)).collect::<Vec<_>>()).await;
        stored.into_iter().collect::<Result<()>>()?;
        self.answer.offer = queues.iter().map(|(_, offer)| *offer).chain(left).max().map(Into::into);
        failure
            .filter(|_| self.answer.deliveries.is_empty() && self.answer.offer.is_none())
            .map_or(Ok(self.answer), Err)
    }

    /// Tells whether that has got the queue any further.
    async fn take_from(&mut self, live: &Live, taker: Taker) -> Result<bool> {
        let Acquired { deliveries, size_bytes, is_alone, has_moved_on } = live.acquire(taker, self.max_bytes).await?;
        self.max_bytes = self.max_bytes.saturating_sub(size_bytes);
        self.taker.most -= deliveries.len();
        self.taker.is_idle &= deliveries.is_empty();
        self.answer.is_alone = is_alone;
        self.answer.deliveries.extend(deliveries);
        Ok(has_moved_on)
    }
}
