//! One worker's stream. Its credit is kept here, for all partitions together.
//!
//! The stream's task outlives the call, because what the worker held must be given back however the call ends.

mod credit;
mod lost;
mod settlements;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, TryStreamExt};
use tidelog_metadata::{Attachment, Subscription, SubscriptionCommand, SubscriptionKey};
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::work_request::Request;
use tidelog_proto::wire::v1::work_response::Event;
use tidelog_proto::{Error, Receipt, Result, check_label, limits};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use self::credit::Credit;
use self::lost::Lost;
use self::settlements::Settlements;
use crate::access::{Caller, rules};
use crate::queue::{Presence, Verdict, current, worker_to_wire};
use crate::services::subscriptions::receiving::{Pulled, Wish};
use crate::services::subscriptions::settling::Checked;
use crate::services::subscriptions::{Subscriptions, outline};

const OPEN_TIMEOUT: Duration = Duration::from_secs(10);

/// How often the stream looks at its subscription, and for credit that has come back by itself.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// The pause after a failure, and after finding only messages that the worker has no room for.
const PAUSE: Duration = Duration::from_millis(20);

type Requests = BoxStream<'static, Result<v1::WorkRequest>>;
type Events = mpsc::Sender<Result<v1::WorkResponse>>;

impl Subscriptions {
    /// Serves a worker, until its requests end or the stream of answers is dropped.
    pub async fn work(
        &self,
        caller: Caller,
        mut requests: Requests,
    ) -> Result<BoxStream<'static, Result<v1::WorkResponse>>> {
        let first = timeout(OPEN_TIMEOUT, requests.try_next()).await.unwrap_or(Ok(None))?;
        let Some(Request::Open(open)) = first.and_then(|first| first.request) else {
            return Err(Error::invalid("the stream must begin with an `open`"));
        };
        caller.admit(rules::SETTLE.on_subscription(&open.topic, &open.subscription)).await?;
        check_label(&open.label)?;
        let (credit, service) = (Credit::new(open.credit, Instant::now())?, self.clone());
        let worker = Attachment { broker: self.router.id(), token: self.router.env().random.next_u64() };
        let (events, outbox) = mpsc::channel(1);
        let answers = caller.clone().stream_until_revoked(ReceiverStream::new(outbox));
        tokio::spawn(async move {
            let mut stream = match Stream::open(service.clone(), caller, &open, worker, credit).await {
                Ok(stream) => stream,
                Err(error) => {
                    let may_be_listed = open.temporary.is_some() && error.code.is_transient();
                    drop(events.send(Err(error)).await);
                    if may_be_listed {
                        service.dismiss_by_name((&open.topic, &open.subscription), worker).await;
                    }
                    return;
                }
            };
            let (found, at_opening) = (stream.subscription.clone(), service.clone().exists(stream.subscription.key));
            let existed = tidelog_env::spawn(at_opening);
            let mut ending = stream.converse(&open.topic, requests, &events).await;
            stream.close().await;
            // A deletion ends its workers, whatever takes the name. One that came after it is told to open again.
            if ending.as_ref().is_err_and(|error| !error.code.is_transient()) && !existed.await.unwrap_or_default() {
                ending = service.unless_replaced(ending, &open.topic, &found).await;
            }
            if let Err(error) = ending {
                drop(events.send(Err(error)).await);
            }
        });
        Ok(answers)
    }

    async fn exists(self, key: SubscriptionKey) -> bool {
        self.router.current_catalog().await.is_ok_and(|now| now.subscription(key).is_some())
    }
}

/// The step that a stream is at in getting messages.
enum Supply {
    /// It is worth pulling as soon as there is credit.
    Offered,
    Waiting(BoxFuture<'static, ()>),
    /// A task, because other workers wait for it, and this one may have stopped reading.
    Pulling(AbortOnDropHandle<Result<Pulled>>),
}

struct Stream {
    service: Subscriptions,
    caller: Caller,
    subscription: Arc<Subscription>,
    worker: Attachment,
    presence: Presence,
    credit: Credit,
    takes_runs: bool,
    lost: Lost,
    supply: Supply,
    settling: Settlements,
    /// The partitions that it has had messages of.
    partitions: BTreeSet<u32>,
}

impl Stream {
    async fn open(
        service: Subscriptions,
        caller: Caller,
        open: &v1::Open,
        worker: Attachment,
        credit: Credit,
    ) -> Result<Self> {
        let names = (open.topic.as_str(), open.subscription.as_str());
        let subscription = match open.temporary.clone() {
            Some(settings) => service.create_for(&caller, names, settings.try_into()?, (Some(worker), None)).await?.0,
            None => service.find(names.0, names.1).await?,
        };
        let presence = service.queues.enrol(subscription.key, worker, &open.label);
        presence.set_credit(credit.max_messages());
        let (lost, settling, partitions) = Default::default();
        Ok(Self {
            service,
            caller,
            subscription,
            worker,
            presence,
            credit,
            takes_runs: open.takes_runs,
            lost,
            supply: Supply::Offered,
            settling,
            partitions,
        })
    }

    /// Whether the catalog has a list of this subscription's workers.
    fn is_listed(&self) -> bool {
        self.subscription.is_temporary || self.subscription.settings.needs_stream()
    }

    async fn converse(&mut self, topic: &str, mut requests: Requests, events: &Events) -> Result<()> {
        if self.is_listed() {
            let enlist = SubscriptionCommand::Enlist { key: self.subscription.key, worker: self.worker };
            self.service.router.metadata().propose(enlist.into()).await.map_err(Error::from)?;
        }
        let (mut event, mut is_open) = (Some(Event::Opened(outline(topic, &self.subscription))), true);
        let mut looks = tokio::time::interval(LOOK_INTERVAL);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while event.is_some() || is_open || !self.settling.is_empty() || self.supply.is_pulling() {
            if is_open && event.is_none() {
                self.pull_if_possible();
            }
            // A worker that is stopping can be sure that no message follows the answer to its next settlement.
            let may_answer = event.is_none() && !(self.credit.is_stopped() && self.supply.is_pulling());
            tokio::select! {
                biased;
                () = events.closed() => break,
                Ok(room) = events.reserve(), if event.is_some() => room.send(Ok(v1::WorkResponse { event: event.take() })),
                Some(stale) = self.settling.next(), if may_answer => event = Some(Event::Settled(v1::SettleResponse { stale: stale? })),
                pulled = self.supply.next(), if event.is_none() => event = self.handle_pulled(pulled)?,
                _ = looks.tick() => self.look()?,
                request = requests.try_next(), if is_open && self.settling.has_room() => match request? {
                    Some(request) => self.handle_request(request.request)?,
                    // What is settled as it is taken would be lost, and so is still sent.
                    None if self.subscription.settings.at_most_once => is_open = false,
                    None => {
                        is_open = false;
                        self.stop_pulling().await;
                    }
                },
            }
        }
        Ok(())
    }

    fn pull_if_possible(&mut self) {
        if let (Supply::Offered, Some((max_messages, max_bytes, is_idle))) = (&self.supply, self.credit.room()) {
            let rest = self.caller.count_bytes(0);
            if !rest.is_zero() {
                self.supply = Supply::Waiting(sleep(rest).boxed());
                return;
            }
            let (service, key) = (self.service.clone(), self.subscription.key);
            let wish = Wish {
                worker: Some(self.worker),
                is_idle,
                max_messages,
                max_bytes,
                takes_runs: self.takes_runs,
                ..Wish::default()
            };
            let memory = self.caller.memory.clone();
            let pull = async move {
                memory.until_free().await;
                service.pull(key, wish).await
            };
            self.supply = Supply::Pulling(AbortOnDropHandle::new(tokio::spawn(pull)));
        }
    }

    fn handle_pulled(&mut self, pulled: Option<Result<Pulled>>) -> Result<Option<Event>> {
        let (service, key, worker) = (self.service.clone(), self.subscription.key, Some(self.worker));
        let Some(Pulled { mut deliveries, is_alone, has_more, lost, failure }) = pulled.transpose()? else {
            // What is on offer may be what this worker has just let time out.
            self.expire();
            return Ok(None);
        };
        let until = Instant::now() + self.subscription.settings.visibility_timeout;
        // A take that is not answered may also be carried out late.
        self.lost.withhold(lost, &mut deliveries, until + limits::ANSWER_TIME);
        self.supply = match (has_more || failure.is_some(), deliveries.is_empty()) {
            (true, false) => Supply::Offered,
            (true, true) => Supply::Waiting(sleep(PAUSE).boxed()),
            (false, _) => Supply::Waiting(async move { service.wait_for_offer(key, worker).await }.boxed()),
        };
        if deliveries.is_empty() {
            return Ok(None);
        }
        for delivery in &deliveries {
            let first: Receipt = delivery.receipt.parse()?;
            self.credit.handle_delivered(first, delivery.count(), prost::Message::encoded_len(delivery), until);
            self.partitions.insert(first.partition);
        }
        self.credit.handle_answer(is_alone);
        Ok(Some(Event::Received(v1::ReceiveResponse { deliveries })))
    }

    fn handle_request(&mut self, request: Option<Request>) -> Result<()> {
        self.credit.handle_sign_of_life(Instant::now());
        match request
            .ok_or_else(|| Error::invalid("a request is empty, or of a kind that this release does not know"))?
        {
            Request::Open(_) => return Err(Error::invalid("only a stream's first request may be an `open`")),
            Request::Credit(limits) => {
                self.credit.handle_limits(limits)?;
                self.presence.set_credit(self.credit.max_messages());
            }
            Request::Settle(settlement) => {
                let (mut checked, subscription) = (Checked::new(settlement)?, &self.subscription);
                // An owner would also take in what it has given out and this stream has never got.
                if matches!(checked.verdict, Verdict::Ack { is_cumulative: true }) {
                    checked.spell_out(checked.receipts.iter().flat_map(|it| self.credit.take_before(*it)).collect());
                }
                self.credit.handle_verdict(
                    &checked.verdict,
                    &checked.receipts,
                    subscription.settings.visibility_timeout,
                    Instant::now(),
                );
                self.settling.start(&self.service, subscription, checked);
            }
        }
        Ok(())
    }

    fn expire(&mut self) {
        self.lost.expire(Instant::now());
        self.credit.expire(self.subscription.settings.visibility_timeout, Instant::now());
    }

    fn look(&mut self) -> Result<()> {
        self.expire();
        self.subscription = current(&self.service.router.catalog(), self.subscription.key)?.clone();
        if self.is_listed() && !self.subscription.workers.contains(&self.worker) {
            return Err(Error::unavailable("the worker's broker was taken for dead; open another stream"));
        }
        Ok(())
    }

    /// Gives back what has been taken and not sent.
    async fn stop_pulling(&mut self) {
        let Supply::Pulling(pulling) = std::mem::replace(&mut self.supply, Supply::Offered) else { return };
        pulling.abort();
        if let Ok(Ok(Pulled { deliveries, .. })) = pulling.await {
            let (counts, receipts) =
                deliveries.into_iter().map(|delivery| (delivery.count(), delivery.receipt)).unzip();
            let release = v1::Settlement { action: v1::Action::Release.into(), receipts, counts, ..Default::default() };
            drop(async { self.service.settle_checked(&self.subscription, Checked::new(release)?).await }.await);
        }
    }

    async fn close(mut self) {
        self.stop_pulling().await;
        // What a worker has said before it went counts, though it does not hear the answer.
        while self.settling.next().await.is_some() {}
        let gone = Question::DropWorker(worker_to_wire(self.worker));
        let questions: Vec<_> = self.partitions.iter().map(|partition| (*partition, gone.clone())).collect();
        // If this fails, the visibility timeout does the same.
        drop(self.service.queues.ask(&self.subscription, questions).await);
        if self.is_listed() {
            let metadata = self.service.router.metadata().clone();
            let dismiss = SubscriptionCommand::Dismiss { key: self.subscription.key, worker: self.worker };
            tokio::spawn(async move { metadata.propose_until_decided(dismiss.into()).await });
        }
    }
}

fn stopping() -> Error {
    Error::unavailable("the broker is stopping")
}

impl Supply {
    fn is_pulling(&self) -> bool {
        matches!(self, Self::Pulling(_))
    }

    /// What a pull has brought, or `None` at the end of a wait. Safe to cancel.
    async fn next(&mut self) -> Option<Result<Pulled>> {
        let pulled = match self {
            Self::Offered => std::future::pending().await,
            Self::Waiting(waiting) => waiting.map(|()| None).await,
            Self::Pulling(pulling) => Some(pulling.await.unwrap_or_else(|_| Err(stopping()))),
        };
        // What has completed must not be polled again.
        *self = Self::Offered;
        pulled
    }
}
