//! Keeps a worker's stream, through whichever broker answers.

use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::bulk::Incoming;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::work_request::Request;
use tidelog_proto::wire::v1::work_response::Event;
use tidelog_proto::{Error, Result, SubscriptionSettings};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Shared;
use super::holdings::Phase;
use crate::brokers::{Broker, Brokers, CALL_TIME, RETRIES, after, no_answer, ping};
use crate::call::present;
use crate::routes::Routes;

const EXTENSIONS_PER_TIMEOUT: u32 = 3;

/// How long a new worker looks for an owner before it takes any broker.
const OWNER_PATIENCE: Duration = Duration::from_millis(500);

/// Runs until the worker has closed or failed. `known` is the application's view of the brokers.
pub(super) async fn run(shared: Arc<Shared>, brokers: Arc<Brokers>, known: Arc<Brokers>) {
    let (mut backoff, mut give_up_at) = (RETRIES, after(CALL_TIME));
    brokers.learn_from(&known);
    let mut preferred = timeout(OWNER_PATIENCE, an_owner(&brokers, &shared.names.0)).await.ok().flatten();
    let ending = loop {
        brokers.learn_from(&known);
        let ended = match timeout(CALL_TIME, Stream::open(&shared, &brokers, preferred.take())).await {
            Ok(Ok(stream)) => {
                let ended = stream.keep().await;
                (backoff, give_up_at) = (RETRIES, after(shared.options.retry_timeout));
                ended
            }
            Ok(Err(error)) => Err(error),
            Err(_) => Err(no_answer(CALL_TIME)),
        };
        match ended {
            Err(error) if error.code.is_transient() && Instant::now() < give_up_at => {
                shared.update(|holdings| holdings.handle_stream_ended());
                backoff.pause(&brokers.env).await;
            }
            ended => break ended,
        }
    };
    shared.update(|holdings| holdings.ending = Some(ending));
}

/// The owner of one of the topic's partitions, if it answers. Any other broker would have to pass every message on.
async fn an_owner(brokers: &Arc<Brokers>, topic: &str) -> Option<Arc<Broker>> {
    let routes = Routes::open(brokers, topic, false).await.ok()?;
    let owner = routes.route(brokers.env.random.next_u64() as u32 % routes.partitions()).broker;
    ping(owner.batches()).await.ok().map(|_| owner)
}

struct Stream<'a> {
    shared: &'a Shared,
    broker: Arc<Broker>,
    /// It needs no bound, as the holdings lets few settlements go unanswered. `None` once the stream is half closed.
    requests: Option<mpsc::UnboundedSender<v1::WorkRequest>>,
    events: Incoming<v1::WorkResponse>,
    settings: SubscriptionSettings,
    /// Once the credit is withdrawn: the goal after which no message comes.
    last_message: Option<u64>,
}

impl<'a> Stream<'a> {
    async fn open(shared: &'a Shared, brokers: &Brokers, preferred: Option<Arc<Broker>>) -> Result<Self> {
        let broker = if let Some(broker) = preferred { broker } else { brokers.reach().await? };
        let (options, (topic, subscription)) = (&shared.options, shared.names.clone());
        let messages = if shared.holdings.lock().phase > Phase::Working { 0 } else { options.prefetch };
        let credit = Some(v1::Credit { messages, bytes: options.prefetch_bytes });
        let open = v1::Open {
            topic,
            subscription,
            credit,
            temporary: options.temporary.clone().map(Into::into),
            takes_runs: true,
            label: options.label.clone(),
        };
        let (requests, outbox) = mpsc::unbounded_channel();
        drop(requests.send(v1::WorkRequest { request: Some(Request::Open(open)) }));
        let answer = v1::WORK.open(broker.channel(), UnboundedReceiverStream::new(outbox)).await;
        let mut events = broker.answered(answer, Error::from_read)?;
        let Some(Event::Opened(opened)) = next_event(&broker, &mut events).await? else {
            return Err(Error::unavailable("the stream ended before it was open"));
        };
        let settings = SubscriptionSettings::try_from(present(opened.settings)?)?;
        shared.update(|holdings| {
            (holdings.phase, holdings.is_at_most_once) = (holdings.phase.max(Phase::Working), settings.at_most_once)
        });
        Ok(Self { shared, broker, requests: Some(requests), events, settings, last_message: None })
    }

    /// Ends well only once the worker has closed.
    async fn keep(mut self) -> Result<()> {
        let period = self.settings.visibility_timeout / EXTENSIONS_PER_TIMEOUT;
        let mut extensions = interval_at(Instant::now(), period);
        extensions.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.speak();
            tokio::select! {
                biased;
                now = extensions.tick() => self.shared.holdings.lock().extend(now.checked_sub(self.shared.options.processing_timeout)),
                () = self.shared.to_send.notified() => {}
                event = next_event(&self.broker, &mut self.events) => match event? {
                    Some(Event::Received(it)) => self.shared.tell(|holdings| holdings.handle_received(it.deliveries, Instant::now()))?,
                    Some(Event::Settled(it)) => self.shared.tell(|holdings| holdings.handle_settled(&it.stale)),
                    Some(Event::Opened(_)) => {}
                    None if self.requests.is_none() => return Ok(()),
                    None => return Err(Error::unavailable("the broker ended the stream")),
                },
            }
        }
    }

    /// Says all that there is to say.
    fn speak(&mut self) {
        let (Some(requests), mut holdings) = (&self.requests, self.shared.holdings.lock()) else { return };
        let send = |request| drop(requests.send(v1::WorkRequest { request: Some(request) }));
        if holdings.phase > Phase::Working && self.last_message.is_none() {
            send(Request::Credit(v1::Credit::default()));
            self.last_message = Some(holdings.queue_barrier());
        }
        let is_stopped = self.last_message.is_some_and(|goal| holdings.has_reached(goal));
        if is_stopped && holdings.phase == Phase::Stopping {
            holdings.phase = Phase::Stopped;
            self.shared.changed.notify_waiters();
        }
        if holdings.phase > Phase::Working {
            holdings.put_back_all();
        }
        std::iter::from_fn(|| holdings.poll_settlement()).for_each(|settlement| send(Request::Settle(settlement)));
        if is_stopped && holdings.phase == Phase::Closing && holdings.has_reached(holdings.goal()) {
            self.requests = None;
        }
    }
}

/// The next event of a kind that this release knows, or `None` at the end. Safe to cancel.
async fn next_event(broker: &Broker, events: &mut Incoming<v1::WorkResponse>) -> Result<Option<Event>> {
    loop {
        match broker.answered(events.message().await.map(tonic::Response::new), Error::from_read)? {
            Some(v1::WorkResponse { event: None }) => {}
            response => return Ok(response.and_then(|it| it.event)),
        }
    }
}
