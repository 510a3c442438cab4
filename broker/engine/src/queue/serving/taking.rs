//! Delivers from some of a subscription's queues on this broker, or from all, highest priority first. Or tells what they offer.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::{Result, duration_from_wire, limits};
use tokio::time::{Instant, timeout_at};

use super::acquiring::Acquired;
use super::offering::{Shortlist, offering};
use super::visibility_from_wire;

use crate::queue::live::Live;
use crate::queue::machine::Taker;
use crate::queue::{Queues, worker_from_wire};
use crate::timing;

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
                visibility_timeout: visibility_from_wire(request.visibility_timeout_ms),
                several_per_key: request.several_per_key,
            };
            let (subscription, _) = self.subscription_of(request.target).await?;
            let (hub, give_up_at) = (self.hub(subscription.key), Instant::now() + timing::QUEUE_PATIENCE);
            let mut was_called = false;
            loop {
                let mut called = std::pin::pin!(hub.offers.notified());
                called.as_mut().enable();
                let (subscription, _) = self.subscription_of(request.target).await?;
                let Shortlist { hosts, left_out, has_others } =
                    self.shortlist(&self.hub(subscription.key), subscription.key.1, &taker, &request.partitions);
                let queues = offering(hosts, subscription.key.1, &taker).await;
                let least_priority = taker.least_priority.max(left_out.unwrap_or(0));
                let mut answer =
                    Takings::new(Taker { least_priority, ..taker }, max_bytes as usize, request.takes_runs)
                        .fill(queues)
                        .await?;
                let left_out = left_out.map(u32::from).filter(|left_out| Some(*left_out) > answer.offer);
                // Other takes have emptied the listed queues first.
                if left_out.is_some() && answer.deliveries.is_empty() && Instant::now() < give_up_at {
                    tokio::task::yield_now().await;
                    continue;
                }
                answer.offer = left_out.or(answer.offer);
                // A waiter that names its partitions may have been woken in the place of another.
                if !wait.is_zero() && (answer.offer.is_some() || (has_others && was_called)) {
                    hub.clone().call_again_soon();
                }
                if answer.offer.is_some()
                    || !answer.deliveries.is_empty()
                    || timeout_at(answer_by, called).await.is_err()
                {
                    return Ok(answer);
                }
                was_called = true;
            }
        })
    }
}

/// An answer while it is being filled.
struct Takings {
    /// With what is left of its limit.
    taker: Taker,
    max_bytes: usize,
    takes_runs: bool,
    answer: wire::TakeResponse,
}

impl Takings {
    fn new(taker: Taker, max_bytes: usize, takes_runs: bool) -> Self {
        Self { taker, max_bytes, takes_runs, answer: wire::TakeResponse::default() }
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
                live.hub.agenda.lock().handle_served(live.host.slot);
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
        let Acquired { deliveries, count, size_bytes, is_alone, has_moved_on } =
            live.acquire(taker, self.max_bytes, self.takes_runs).await?;
        self.max_bytes = self.max_bytes.saturating_sub(size_bytes);
        self.taker.most -= count;
        self.taker.is_idle &= deliveries.is_empty();
        self.answer.is_alone = is_alone;
        self.answer.deliveries.extend(deliveries);
        Ok(has_moved_on)
    }
}
