//! The brokers that a client knows, whether each can be reached, and calls that any of them can answer.
//!
//! A broker whose connection fails is out of reach until it answers again. It is probed only while someone wants to
//! use it, so an idle client is silent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tidelog_env::backoff::Backoff;
use tidelog_env::{Env, Task};
use tidelog_proto::wire::batch::v1::FetchRequest;
use tidelog_proto::wire::batch::v1::batches_client::BatchesClient;
use tidelog_proto::wire::mirror::v1::mirrors_client::MirrorsClient;
use tidelog_proto::wire::v1::cluster_client::ClusterClient;
use tidelog_proto::wire::v1::groups_client::GroupsClient;
use tidelog_proto::wire::v1::messages_client::MessagesClient;
use tidelog_proto::wire::v1::subscriptions_client::SubscriptionsClient;
use tidelog_proto::wire::v1::tokens_client::TokensClient;
use tidelog_proto::wire::v1::topics_client::TopicsClient;
use tidelog_proto::wire::v1::transactions_client::TransactionsClient;
use tidelog_proto::wire::v1::{GetClusterResponse, Role};
use tidelog_proto::{Error, ErrorCode, Result, limits};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Code, Response, Status};

use crate::aside::Aside;
use crate::options::{Channel, ClientOptions};

/// How long the first contact is tried. Enough for a broker that was started a moment before the client.
const CONNECT_TIME: Duration = Duration::from_secs(3);

/// How long a call that any broker can answer is tried. Longer than a broker waits for metadata, so its reason arrives.
pub(crate) const CALL_TIME: Duration = Duration::from_secs(15);

/// How long a broker has to itself for a question that it answers from memory. After that the next one is asked too.
pub(crate) const HEAD_START: Duration = Duration::from_millis(50);

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Past this many, brokers that were learned and are out of reach are forgotten.
const KNOWN_BROKERS: usize = 256;

/// The pauses between tries. A take-over after a crash needs about 20 ms, so the first are short.
pub(crate) const RETRIES: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(500));

/// The connection to one broker.
pub(crate) struct Broker {
    pub(crate) address: Arc<str>,
    channel: Channel,
    reachable: Arc<AtomicBool>,
    probe: Mutex<Option<Task>>,
}

impl Broker {
    fn new(env: &Env, address: &str, options: &ClientOptions) -> Result<Arc<Self>> {
        let channel = options.channel(env, address)?;
        Ok(Arc::new(Self { address: address.into(), channel, reachable: Arc::new(true.into()), probe: None.into() }))
    }

    pub(crate) fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub(crate) fn topics(&self) -> TopicsClient<Channel> {
        TopicsClient::new(self.channel.clone()).max_decoding_message_size(limits::FRAME_BYTES)
    }

    pub(crate) fn messages(&self) -> MessagesClient<Channel> {
        MessagesClient::new(self.channel.clone()).max_decoding_message_size(limits::FRAME_BYTES)
    }

    pub(crate) fn groups(&self) -> GroupsClient<Channel> {
        GroupsClient::new(self.channel.clone()).max_decoding_message_size(limits::FRAME_BYTES)
    }

    pub(crate) fn subscriptions(&self) -> SubscriptionsClient<Channel> {
        SubscriptionsClient::new(self.channel.clone()).max_decoding_message_size(limits::FRAME_BYTES)
    }

    pub(crate) fn transactions(&self) -> TransactionsClient<Channel> {
        TransactionsClient::new(self.channel.clone()).max_decoding_message_size(limits::FRAME_BYTES)
    }

    pub(crate) fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel.clone())
    }

    pub(crate) fn tokens(&self) -> TokensClient<Channel> {
        TokensClient::new(self.channel.clone())
    }

    pub(crate) fn mirrors(&self) -> MirrorsClient<Channel> {
        MirrorsClient::new(self.channel.clone()).max_decoding_message_size(limits::FRAME_BYTES)
    }

    pub(crate) fn batches(&self) -> BatchesClient<Channel> {
        BatchesClient::new(self.channel.clone()).max_decoding_message_size(limits::FRAME_BYTES)
    }

    pub(crate) fn mark_unreachable(&self) {
        self.reachable.store(false, Relaxed);
    }

    /// Whether the broker answered when last tried. If not, this sees to it that it is tried again.
    pub(crate) fn is_reachable(&self) -> bool {
        if self.reachable.load(Relaxed) {
            return true;
        }
        let mut probe = self.probe.lock();
        if probe.as_ref().is_none_or(Task::is_finished) {
            let (batches, reachable) = (self.batches(), self.reachable.clone());
            *probe = Some(tidelog_env::spawn(async move {
                match timeout(CONNECT_TIME, ping(batches)).await {
                    Ok(answer) if answer.as_ref().err().is_none_or(is_final) => reachable.store(true, Relaxed),
                    _ => tokio::time::sleep(PROBE_INTERVAL).await,
                }
            }));
        }
        false
    }

    /// Unwraps the answer to a call, and notes what it says about the connection.
    pub(crate) fn answered<T>(&self, answer: Result<Response<T>, Status>, to_error: fn(&Status) -> Error) -> Result<T> {
        self.reachable.store(answer.as_ref().err().is_none_or(is_from_broker), Relaxed);
        answer.map(Response::into_inner).map_err(|status| match status.code() {
            _ if is_from_broker(&status) => to_error(&status),
            Code::Unimplemented => Error::unavailable("what listens there is not a broker").within(&self.address),
            _ => to_error(&status).within(&self.address),
        })
    }
}

fn is_from_broker(status: &Status) -> bool {
    !status.details().is_empty()
}

fn is_final(status: &Status) -> bool {
    !Error::from_read(status).code.is_transient()
}

/// A fetch that names no partition, which a broker refuses at once, without asking any other node.
pub(crate) async fn ping(mut batches: BatchesClient<Channel>) -> Result<Response<()>, Status> {
    match batches.fetch(FetchRequest::default()).await {
        Err(status) => match Error::from_read(&status).code {
            ErrorCode::Unavailable | ErrorCode::Unauthenticated | ErrorCode::PermissionDenied => Err(status),
            _ => Ok(Response::new(())),
        },
        Ok(_) => Ok(Response::new(())),
    }
}

/// All brokers that the client has heard of. Never empty.
pub(crate) struct Brokers {
    pub(crate) env: Env,
    pub(crate) aside: Aside,
    pub(crate) options: ClientOptions,
    servers: Vec<Arc<str>>,
    known: Mutex<BTreeMap<Arc<str>, Arc<Broker>>>,
    turn: AtomicUsize,
    /// When the cluster last listed its brokers.
    listed_at: Mutex<Option<Instant>>,
}

impl Brokers {
    pub(crate) fn new(env: &Env, servers: impl IntoIterator<Item: AsRef<str>>, options: ClientOptions) -> Result<Self> {
        let mut known = BTreeMap::new();
        for server in servers {
            let broker = Broker::new(env, server.as_ref(), &options)?;
            known.insert(broker.address.clone(), broker);
        }
        if known.is_empty() {
            return Err(Error::invalid("name at least one broker as HOST:PORT, such as 127.0.0.1:7650"));
        }
        Ok(Self {
            env: env.clone(),
            aside: Aside::default(),
            options,
            servers: known.keys().cloned().collect(),
            known: known.into(),
            turn: 0.into(),
            listed_at: None.into(),
        })
    }

    /// The addresses that the client was given.
    pub(crate) fn servers(&self) -> &[Arc<str>] {
        &self.servers
    }

    pub(crate) async fn first_contact(&self) -> Result<()> {
        let reached = self.retry(CONNECT_TIME, ErrorCode::is_transient, || self.reach()).await;
        reached.map(drop).map_err(|error| {
            if !error.code.is_transient() {
                return error;
            }
            let (servers, tls) = (self.servers.join(", "), if self.options.has_tls() { "with" } else { "without" });
            let advice =
                format!("check the address, that one runs, and whether it speaks TLS: this client is {tls} TLS");
            Error::unavailable(format!("no broker answers at {servers} ({error}); {advice}"))
        })
    }

    /// The broker at `address`, or `None` if that is not an address.
    pub(crate) fn learn(&self, address: &str) -> Option<Arc<Broker>> {
        let mut known = self.known.lock();
        if let Some(broker) = known.get(address) {
            return Some(broker.clone());
        }
        if known.len() >= KNOWN_BROKERS {
            known.retain(|address, broker| broker.reachable.load(Relaxed) || self.servers.contains(address));
        }
        let broker = Broker::new(&self.env, address, &self.options).ok()?;
        known.insert(broker.address.clone(), broker.clone());
        Some(broker)
    }

    pub(crate) fn learn_all(&self, cluster: &GetClusterResponse) {
        for node in cluster.nodes.iter().filter(|node| node.role() == Role::Broker && node.state == "up") {
            self.learn(&node.client_address);
        }
        *self.listed_at.lock() = Some(Instant::now());
    }

    /// Learns of the brokers that `other` knows.
    pub(crate) fn learn_from(&self, other: &Self) {
        let addresses: Vec<_> = other.known.lock().keys().cloned().collect();
        addresses.iter().for_each(|address| drop(self.learn(address)));
    }

    pub(crate) fn were_listed_within(&self, time: Duration) -> bool {
        self.listed_at.lock().is_some_and(|at| at.elapsed() < time)
    }

    /// Where to send a call for a partition: to its `owner` if that can be reached, or else to a broker that will
    /// forward it. The choice is the same from call to call, so that calls stay in order.
    pub(crate) fn gateway(&self, owner: Option<&Arc<Broker>>) -> (Arc<Broker>, bool) {
        if let Some(owner) = owner.filter(|owner| owner.is_reachable()) {
            return (owner.clone(), true);
        }
        let known = self.known.lock();
        let forwarder = known.values().find(|broker| broker.is_reachable());
        let any = || known.values().nth(self.turn.fetch_add(1, Relaxed) % known.len());
        (forwarder.or_else(any).expect("a client knows at least one broker").clone(), false)
    }

    /// Asks one broker after another, each once, without waiting longer than `head_start` for any before asking the
    /// next as well. The first answer that is not "try again" counts. `suspect` is asked late.
    pub(crate) async fn ask_any<T, Call: Future<Output = Result<Response<T>, Status>>>(
        &self,
        head_start: Duration,
        suspect: Option<&str>,
        call: impl Fn(Arc<Broker>) -> Call,
    ) -> Result<T> {
        let mut waiting = self.in_turn(suspect).into_iter();
        let mut calls = FuturesUnordered::new();
        let mut failure = None;
        loop {
            if let Some(broker) = waiting.next() {
                let answer = call(broker.clone());
                calls.push(async move { broker.answered(answer.await, Error::from_read) });
            }
            let answer = match waiting.len() {
                0 => Ok(calls.next().await),
                _ => timeout(head_start, calls.next()).await,
            };
            match answer {
                Ok(Some(Err(error))) if error.code.is_transient() => drop(failure.get_or_insert(error)),
                Ok(Some(answer)) => return answer,
                Ok(None) => return Err(failure.expect("every call has failed")),
                Err(_) => {}
            }
        }
    }

    /// Makes a call that only reads, and repeats it while the answer is "try again".
    pub(crate) async fn read<T, Call: Future<Output = Result<Response<T>, Status>>>(
        &self,
        head_start: Duration,
        call: impl Fn(Arc<Broker>) -> Call,
    ) -> Result<T> {
        self.retry(CALL_TIME, ErrorCode::is_transient, || self.ask_any(head_start, None, &call)).await
    }

    /// Makes a call that changes something, through one broker at a time that has just shown itself alive.
    /// Unless it is `safe_to_repeat`, it is repeated only when it certainly did nothing.
    pub(crate) async fn write<T, Call: Future<Output = Result<Response<T>, Status>>>(
        &self,
        safe_to_repeat: bool,
        call: impl Fn(Arc<Broker>) -> Call,
    ) -> Result<T> {
        let in_doubt = AtomicBool::new(false);
        let attempt = || async {
            let broker = self.reach().await?;
            let earlier_doubt = in_doubt.swap(true, Relaxed);
            let answer = broker.answered(call(broker.clone()).await, Error::from_write);
            let unknown = matches!(&answer, Err(error) if error.code == ErrorCode::OutcomeUnknown);
            in_doubt.store(earlier_doubt || unknown, Relaxed);
            answer
        };
        let repeats = |code: ErrorCode| code.is_transient() && (safe_to_repeat || code != ErrorCode::OutcomeUnknown);
        self.retry(CALL_TIME, repeats, attempt).await.map_err(|error| {
            let is_unheard = matches!(error.code, ErrorCode::Unauthenticated | ErrorCode::PermissionDenied);
            let is_too_late = matches!(
                error.code,
                ErrorCode::ProducerFenced | ErrorCode::TransactionEnded | ErrorCode::TransactionNotFound
            );
            if (error.code.is_transient() || is_unheard || is_too_late) && in_doubt.load(Relaxed) {
                return Error::outcome_unknown(format!("the change may or may not have been made: {error}"));
            }
            error
        })
    }

    /// A broker that has just answered. Calls take turns.
    pub(crate) async fn reach(&self) -> Result<Arc<Broker>> {
        let call = |broker: Arc<Broker>| async { Ok(ping(broker.batches()).await?.map(|()| broker)) };
        self.ask_any(HEAD_START, None, call).await
    }

    /// Repeats `attempt` for up to `time` while it fails with a code that `repeats`.
    pub(crate) async fn retry<T, Attempt: Future<Output = Result<T>>>(
        &self,
        time: Duration,
        repeats: impl Fn(ErrorCode) -> bool,
        attempt: impl Fn() -> Attempt,
    ) -> Result<T> {
        let (deadline, mut backoff) = (after(time), RETRIES);
        let mut failure = None;
        while let Ok(answer) = timeout_at(deadline, attempt()).await {
            match answer {
                Err(error) if repeats(error.code) => failure = Some(error),
                answer => return answer,
            }
            if timeout_at(deadline, backoff.pause(&self.env)).await.is_err() {
                break;
            }
        }
        Err(failure.unwrap_or_else(|| no_answer(time)))
    }

    /// Takes turns, so that no broker's stale view is the only one seen.
    fn in_turn(&self, suspect: Option<&str>) -> Vec<Arc<Broker>> {
        let mut brokers: Vec<_> = self.known.lock().values().cloned().collect();
        let first = self.turn.fetch_add(1, Relaxed) % brokers.len();
        brokers.rotate_left(first);
        brokers.sort_by_cached_key(|broker| (!broker.reachable.load(Relaxed), suspect == Some(&*broker.address)));
        brokers
    }
}

/// The instant `time` from now, where a time too long to add stands for never.
pub(crate) fn after(time: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    Instant::now() + time.min(CENTURY)
}

pub(crate) fn no_answer(time: Duration) -> Error {
    Error::unavailable(format!("no answer within {}", tidelog_proto::units::format_duration(time)))
}
