//! Takes messages from all of a subscription's owners, highest priority first.
//!
//! Waiting and taking are apart, so that a caller who gives up waiting loses nothing. Messages that were taken and do
//! not reach the caller are given back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tidelog_metadata::{Attachment, Subscription, SubscriptionKey};
use tidelog_proto::units::duration_within;
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, NodeId, Receipt, Result, duration_from_wire, duration_to_wire, limits};
use tokio::time::{Instant, timeout, timeout_at};

use twox_hash::XxHash3_128;

use super::Lookup::Known;
use super::settling::Checked;
use super::{Subscriptions, how_many};
use crate::access::{Caller, rules};
use crate::queue::{Queues, RETRY, current, owners, target, worker_to_wire};
use crate::timing;

/// Once one owner has made an offer, the others get this long to make a better one.
const OFFER_PATIENCE: Duration = Duration::from_millis(500);

/// Workers wait no longer than this for the length limit to drop what they would otherwise get.
pub(super) const TRIM_PATIENCE: Duration = Duration::from_millis(200);

/// Who wants messages, and how many.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wish {
    /// `None` for a single request.
    pub(crate) worker: Option<Attachment>,
    /// Whether it holds nothing.
    pub(crate) is_idle: bool,
    pub(crate) max_messages: usize,
    pub(crate) max_bytes: usize,
    pub(crate) takes_runs: bool,
    /// In place of the subscription's.
    pub(crate) visibility_timeout: Option<Duration>,
    pub(crate) several_per_key: bool,
    /// For a request that may be repeated: its takes have this token, and are never given back.
    pub(crate) token: Option<u64>,
}

impl Wish {
    /// A message that came again at once could be in one answer twice, so it is taken for a little longer.
    fn visibility_timeout_ms(&self) -> u64 {
        self.visibility_timeout.map_or(0, |it| it.max(*limits::VISIBILITY_TIMEOUT.start()).as_millis() as u64)
    }
}

#[derive(Default)]
pub(crate) struct Pulled {
    pub(crate) deliveries: Vec<v1::Delivery>,
    /// The one message must have the worker to itself.
    pub(crate) is_alone: bool,
    /// Whether there is more. If nothing was taken all the same, the worker must first hold less.
    pub(crate) has_more: bool,
    /// The tokens of the takes that have failed, and may have been carried out all the same.
    pub(crate) lost: Vec<u64>,
    /// Why an owner could not be asked, if nothing else was taken.
    pub(crate) failure: Option<Error>,
}

impl Subscriptions {
    /// Delivers what is ready, waiting for the first message as long as the request allows.
    pub async fn receive(&self, caller: &Caller, request: v1::ReceiveRequest) -> Result<Vec<v1::Delivery>> {
        let poll = async |it: Arc<_>| caller.until_revoked(self.long_poll(caller, &it, &request)).await?;
        self.on((caller, rules::RECEIVE), (&request.topic, &request.subscription), Known, poll).await
    }

    pub(crate) async fn long_poll(
        &self,
        caller: &Caller,
        subscription: &Subscription,
        request: &v1::ReceiveRequest,
    ) -> Result<Vec<v1::Delivery>> {
        let (wish, answer_by) = self.check_receive(subscription, request)?;
        let mut deliveries = self.poll_until(answer_by, caller, subscription, wish).await?;
        if let Some(brief) = wish.visibility_timeout.filter(|it| !limits::VISIBILITY_TIMEOUT.contains(it)) {
            let receipts = deliveries.iter().map(|it| it.receipt.clone()).collect();
            let (action, duration) = (v1::Action::Extend.into(), Some(duration_to_wire(brief)));
            let shortening = Checked::new(v1::Settlement { action, receipts, duration, ..Default::default() })?;
            // If that fails, they come again a moment later.
            drop(self.settle_checked(subscription, shortening).await);
        }
        // An earlier try under the same id may have asked for more.
        deliveries.truncate(wish.max_messages);
        Ok(deliveries)
    }

    async fn poll_until(
        &self,
        answer_by: Instant,
        caller: &Caller,
        subscription: &Subscription,
        wish: Wish,
    ) -> Result<Vec<v1::Delivery>> {
        let (mut backoff, mut may_have_taken) = (RETRY, true);
        loop {
            caller.memory.until_free().await;
            let repeated = if may_have_taken { self.repeat(subscription, wish).await? } else { Vec::new() };
            if !repeated.is_empty() {
                return Ok(repeated);
            }
            let Pulled { deliveries, failure, lost, .. } = self.pull(subscription.key, wish).await?;
            may_have_taken = !lost.is_empty();
            match failure {
                None if !deliveries.is_empty() || Instant::now() >= answer_by => return Ok(deliveries),
                None => drop(timeout_at(answer_by, self.wait_for_offer(subscription.key, None)).await),
                Some(error) if Instant::now() >= answer_by + timing::OWNER_PATIENCE => {
                    return Err(Error::unavailable(error.message));
                }
                Some(_) => backoff.pause(self.router.env()).await,
            }
        }
    }

    /// What an earlier try of a request with an id has taken, as far as it is still in flight.
    async fn repeat(&self, subscription: &Subscription, wish: Wish) -> Result<Vec<v1::Delivery>> {
        let Some(token) = wish.token else { return Ok(Vec::new()) };
        let question = Question::Repeat(wire::Repeat { token, visibility_timeout_ms: wish.visibility_timeout_ms() });
        let answers = self.queues.ask_all(subscription, question).await?;
        let all = Vec::from_iter(answers.into_iter().flat_map(|it| it.repeated_deliveries).take(limits::DELIVERIES));
        all.iter().try_for_each(v1::Delivery::verify).map(|()| all)
    }

    /// What a request asks for, and when to answer without any messages.
    fn check_receive(&self, subscription: &Subscription, request: &v1::ReceiveRequest) -> Result<(Wish, Instant)> {
        let duration = |name, wire: Option<_>, most| {
            wire.map(|wire| duration_within(name, duration_from_wire(name, wire)?, Duration::ZERO..=most)).transpose()
        };
        let answer_by = Instant::now() + duration("wait", request.wait, limits::WAIT)?.unwrap_or_default();
        let (id, seed) = (request.id.as_bytes(), subscription.key.1.0);
        let wish = Wish {
            is_idle: true,
            max_messages: how_many("a receive", request.max_messages, limits::DELIVERIES)?,
            max_bytes: limits::DEFAULT_ANSWER_BYTES,
            visibility_timeout: duration(
                "visibility_timeout",
                request.visibility_timeout,
                *limits::VISIBILITY_TIMEOUT.end(),
            )?,
            several_per_key: request.several_per_key,
            token: (!id.is_empty()).then(|| XxHash3_128::oneshot_with_seed(seed, id) as u64),
            ..Wish::default()
        };
        if id.len() > limits::ID_BYTES {
            return Err(Error::invalid(format!("`id` must have at most {} bytes", limits::ID_BYTES)));
        }
        if wish.visibility_timeout.is_some() || wish.token.is_some() {
            self.router.require_format_2("a receive with a timeout or an id of its own")?;
        }
        if subscription.settings.needs_stream() {
            let mode = subscription.settings.mode.name();
            let why = format!("a subscription in {mode} mode gives its messages to streams: use gRPC's Work");
            return Err(Error::new(ErrorCode::Conflict, why));
        }
        Ok((wish, answer_by))
    }

    /// Completes when it is worth pulling. Safe to cancel.
    pub(crate) async fn wait_for_offer(&self, key: SubscriptionKey, worker: Option<Attachment>) {
        let offered = async || {
            let catalog = self.router.catalog();
            let request = wire::TakeRequest {
                wait: Some(duration_to_wire(timing::LOOK_AGAIN)),
                ..asking(current(&catalog, key)?, worker)
            };
            let mut answers: FuturesUnordered<_> =
                owners(&catalog, key.0).into_iter().map(|owner| self.queues.take_at(owner, request.clone())).collect();
            while let Some(answer) = answers.next().await {
                if answer?.offer.is_some() {
                    return Ok(true);
                }
            }
            Ok::<_, Error>(false)
        };
        let mut backoff = RETRY;
        loop {
            let started = Instant::now();
            match timeout(3 * timing::LOOK_AGAIN, offered()).await {
                Ok(Ok(true)) => return,
                Ok(Err(error)) if !error.code.is_transient() => return,
                _ if started.elapsed() < timing::LOOK_AGAIN / 2 => backoff.pause(self.router.env()).await,
                _ => backoff.reset(),
            }
        }
    }

    /// Takes what there is. It fails only if it has got nothing, and trying again is of no use.
    pub(crate) async fn pull(&self, key: SubscriptionKey, mut wish: Wish) -> Result<Pulled> {
        let catalog = self.router.catalog();
        let subscription = current(&catalog, key)?;
        self.queues.have_trimmed(&catalog, subscription, TRIM_PATIENCE).await;
        let request = wire::TakeRequest {
            takes_runs: wish.takes_runs,
            visibility_timeout_ms: wish.visibility_timeout_ms(),
            several_per_key: wish.several_per_key,
            ..asking(subscription, wish.worker)
        };
        let owners = owners(&catalog, key.0);
        let (mut offers, mut failure) = (Vec::new(), None);
        if owners.len() == 1 {
            offers.extend(owners.into_iter().map(|owner| (0, owner)));
        } else {
            let mut answers: FuturesUnordered<_> =
                owners.into_iter().map(async |it| (self.queues.take_at(it, request.clone()).await, it)).collect();
            let mut deadline = Instant::now() + 4 * timing::OWNER_PATIENCE;
            while let Ok(Some((answer, owner))) = timeout_at(deadline, answers.next()).await {
                match answer {
                    Ok(answer) => offers.extend(answer.offer.map(|offer| (offer, owner))),
                    Err(error) => failure = Some(error),
                }
                deadline = if offers.is_empty() { deadline } else { deadline.min(Instant::now() + OFFER_PATIENCE) };
            }
            // Owners with equal offers take turns.
            let first = self.router.env().random.next_u64() as usize % offers.len().max(1);
            offers.rotate_left(first);
        }

        // All takes at one owner share a token, since that is what a cumulative ack goes by.
        let (mut pulled, mut taken) = (Pulled::default(), BTreeMap::<NodeId, Undo>::new());
        while wish.max_messages > 0 && !pulled.is_alone && !offers.is_empty() {
            offers.sort_by_key(|(offer, _)| std::cmp::Reverse(*offer));
            let (offer, owner) = offers.remove(0);
            let (max_messages, max_bytes, is_idle) = (wish.max_messages as u32, wish.max_bytes as u64, wish.is_idle);
            let least_priority = offers.first().map_or(0, |(next, _)| *next);
            let undo = || Undo::new(&self.queues, subscription, self.router.env().random.next_u64());
            let token = wish.token.unwrap_or_else(|| taken.entry(owner.id).or_insert_with(undo).token);
            let take = wire::TakeRequest { max_messages, max_bytes, is_idle, least_priority, token, ..request.clone() };
            match self.queues.take_at(owner, take).await {
                Ok(answer) => {
                    let size_bytes: usize =
                        answer.deliveries.iter().map(|it| prost::encoding::message::encoded_len(1, it)).sum();
                    wish.max_messages =
                        wish.max_messages.saturating_sub(answer.deliveries.iter().map(|it| it.count() as usize).sum());
                    (wish.max_bytes, pulled.is_alone) = (wish.max_bytes.saturating_sub(size_bytes), answer.is_alone);
                    wish.is_idle &= answer.deliveries.is_empty();
                    pulled.deliveries.extend(answer.deliveries);
                    match answer.offer {
                        Some(next) if next < offer.min(least_priority) => offers.push((next, owner)),
                        // What it has next does not fit, and nothing of a lower priority may pass it.
                        Some(next) => {
                            offers.retain(|(other, _)| *other >= next);
                            pulled.has_more = true;
                        }
                        None => {}
                    }
                }
                Err(error) => {
                    if taken.remove(&owner.id).is_some() {
                        pulled.deliveries.retain(|it| it.receipt.parse().is_ok_and(|it: Receipt| it.token != token));
                    }
                    pulled.lost.push(token);
                    failure = Some(error);
                }
            }
        }
        taken.values_mut().for_each(|undo| undo.at = None);
        let topic = catalog.topic(key.0).map_or("", |topic| &topic.name);
        pulled.deliveries.iter().for_each(|it| _ = crate::traces::note_delivery(topic, &subscription.name, it));
        pulled.has_more |= !offers.is_empty();
        pulled.failure = failure.filter(|_| pulled.deliveries.is_empty() && !pulled.has_more);
        pulled.failure.take_if(|error| !error.code.is_transient()).map_or(Ok(pulled), Err)
    }
}

/// A request that takes nothing.
pub(super) fn asking(subscription: &Subscription, worker: Option<Attachment>) -> wire::TakeRequest {
    wire::TakeRequest { target: target(subscription), worker: worker.map(worker_to_wire), ..Default::default() }
}

/// Gives back what was taken under a token, unless `at` is emptied first. If that fails, the visibility timeout does it.
struct Undo {
    token: u64,
    at: Option<(Queues, Arc<Subscription>)>,
}

impl Undo {
    fn new(queues: &Queues, subscription: &Arc<Subscription>, token: u64) -> Self {
        Self { token, at: Some((queues.clone(), subscription.clone())) }
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        let token = self.token;
        if let Some(((queues, subscription), runtime)) = self.at.take().zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(async move { drop(queues.ask_all(&subscription, Question::Undo(token)).await) });
        }
    }
}
