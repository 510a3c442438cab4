//! The stream of appends to one bookie, shared by all of a broker's segments.
//!
//! Sending never waits. A bookie that is down, stalled or too far behind gets failures in place of entries, so that
//! it cannot slow a producer; the segment's writer then leaves it behind with the prefix that it has.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use futures::Stream;
use parking_lot::Mutex;
use tidelog_env::backoff::Backoff;
use tidelog_env::{Env, Task};
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::bookie::v1 as wire;
use tidelog_proto::{EntryId, Epoch, NodeId, SegmentId};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, timeout};
use tonic::Status;

use super::Endpoint;
use crate::timing;

/// How far a bookie may fall behind. It exceeds a broker's publish memory, so that the bookies of the quickest
/// majority, whose answers free that memory, never reach it.
const BEHIND_BYTES: usize = 96 << 20;

/// What an unanswered entry costs beside its bytes.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// A request takes all entries that are waiting, until it has this size.
const REQUEST_BYTES: usize = 512 << 10;

const RECONNECT: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));

/// Who sends an entry.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    /// The partition's owner.
    Owner { epoch: Epoch, has_dead_letters: bool },
    /// A new owner that copies the end of a segment, or a bookie that writes a carrier. No fence stops either.
    Copy,
}

/// What became of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stored {
    /// It is flushed, with every earlier entry of its segment.
    Yes,
    /// The partition has a newer owner.
    Fenced,
    /// The bookie has no room for it.
    NoRoom,
    /// It was refused for another reason, or not answered. The bookie may have it or not.
    Unknown,
}

/// One bookie's answer for one entry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ack {
    pub(crate) bookie: NodeId,
    pub(crate) segment: SegmentId,
    pub(crate) entry: EntryId,
    pub(crate) stored: Stored,
}

/// Holds at most one ack for each entry sent, and those are bounded.
pub(crate) type AckSender = mpsc::UnboundedSender<Ack>;

impl Ack {
    pub(super) fn send(acks: &AckSender, bookie: NodeId, entry: &Entry, stored: Stored) {
        // A writer that has gone needs no answer.
        let _ = acks.send(Self { bookie, segment: entry.header.segment, entry: entry.header.entry, stored });
    }
}

/// Answers its sender when dropped, so no path can forget to.
struct Receipt {
    ack: Ack,
    acks: AckSender,
    size_bytes: usize,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let _ = self.acks.send(self.ack);
    }
}

/// One life of the stream.
struct Exchange {
    outgoing: mpsc::UnboundedSender<wire::Append>,
    unanswered: VecDeque<Receipt>,
    unanswered_bytes: usize,
    /// When the bookie last answered, or began to owe an answer.
    heard_at: Instant,
}

/// `None` while the bookie cannot be reached.
type Shared = Arc<Mutex<Option<Exchange>>>;

pub(super) struct Link {
    bookie: NodeId,
    exchange: Shared,
    _task: Task,
}

impl Link {
    /// The first exchange takes entries before it has connected. Later ones prove the bookie reachable first.
    pub(super) fn open(env: &Env, endpoint: &Endpoint) -> Self {
        let (first, outgoing) = Exchange::new();
        let exchange = Arc::new(Mutex::new(Some(first)));
        let task = tidelog_env::spawn(stay_connected(env.clone(), endpoint.clone(), exchange.clone(), outgoing));
        Self { bookie: NodeId(endpoint.target.bookie), exchange, _task: task }
    }

    pub(super) fn send(&self, entry: Entry, origin: Origin, acks: &AckSender) {
        let mut exchange = self.exchange.lock();
        let Some(exchange) = exchange.as_mut().filter(|exchange| exchange.unanswered_bytes < BEHIND_BYTES) else {
            return Ack::send(acks, self.bookie, &entry, Stored::Unknown);
        };
        if exchange.unanswered.is_empty() {
            exchange.heard_at = Instant::now();
        }
        let header = &entry.header;
        let ack = Ack { bookie: self.bookie, segment: header.segment, entry: header.entry, stored: Stored::Unknown };
        let size_bytes = entry.size_bytes() + ENTRY_OVERHEAD_BYTES;
        exchange.unanswered.push_back(Receipt { ack, acks: acks.clone(), size_bytes });
        exchange.unanswered_bytes += size_bytes;
        // If the stream has just broken, the end of the exchange answers the receipt.
        let (epoch, has_dead_letters) = match origin {
            Origin::Owner { epoch, has_dead_letters } => (Some(epoch.0), has_dead_letters),
            Origin::Copy => (None, false),
        };
        let _ = exchange.outgoing.send(wire::Append { entry: Some(entry.into()), epoch, has_dead_letters });
    }

    /// Whether the bookie is connected and has room for a new segment's worth of work.
    pub(super) fn is_keeping_up(&self) -> bool {
        self.exchange.lock().as_ref().is_some_and(|exchange| exchange.unanswered_bytes < BEHIND_BYTES * 3 / 4)
    }
}

impl Exchange {
    fn new() -> (Self, mpsc::UnboundedReceiver<wire::Append>) {
        let (outgoing, appends) = mpsc::unbounded_channel();
        (Self { outgoing, unanswered: VecDeque::new(), unanswered_bytes: 0, heard_at: Instant::now() }, appends)
    }

    fn handle_response(&mut self, response: &wire::AppendResponse) -> Result<(), Status> {
        self.heard_at = Instant::now();
        for result in response.results() {
            let mut receipt = self.unanswered.pop_front().ok_or_else(|| Status::internal("an answer too many"))?;
            self.unanswered_bytes -= receipt.size_bytes;
            receipt.ack.stored = match result {
                wire::AppendResult::Stored => Stored::Yes,
                wire::AppendResult::Fenced => Stored::Fenced,
                wire::AppendResult::ReadOnly => Stored::NoRoom,
                _ => Stored::Unknown,
            };
        }
        Ok(())
    }

    fn is_stalled(&self) -> bool {
        !self.unanswered.is_empty() && self.heard_at.elapsed() > timing::BOOKIE_STALL
    }
}

async fn stay_connected(env: Env, endpoint: Endpoint, shared: Shared, first: mpsc::UnboundedReceiver<wire::Append>) {
    let (mut pending, mut outgoing) = (None, first);
    let mut backoff = RECONNECT;
    loop {
        let Err(cause) = converse(&env, &endpoint, &shared, pending, outgoing).await;
        if shared.lock().take().is_some() {
            tracing::warn!(bookie = %endpoint.address, cause = cause.message(), "lost the connection to a bookie");
            backoff.reset();
        }
        backoff.pause(&env).await;
        let (exchange, appends) = Exchange::new();
        (pending, outgoing) = (Some(exchange), appends);
    }
}

/// Runs one exchange until it breaks. A `pending` exchange is put to use once the bookie has answered.
async fn converse(
    env: &Env,
    endpoint: &Endpoint,
    shared: &Shared,
    pending: Option<Exchange>,
    outgoing: mpsc::UnboundedReceiver<wire::Append>,
) -> Result<Infallible, Status> {
    let channel = endpoint.connect(env).ok_or_else(|| Status::unavailable("its address is malformed"))?;
    let greeting = async {
        let mut responses = wire::APPEND.open(channel, requests(endpoint.target, outgoing)).await?.into_inner();
        responses.message().await?.ok_or_else(closed).map(|_| responses)
    };
    let mut responses = timeout(timing::BOOKIE_STALL, greeting).await.map_err(|_| stalled())??;
    if pending.is_some() {
        *shared.lock() = pending;
    }

    let mut checks = tokio::time::interval(timing::BOOKIE_STALL / 4);
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            response = responses.message() => {
                let response = response?.ok_or_else(closed)?;
                shared.lock().as_mut().ok_or_else(closed)?.handle_response(&response)?;
            }
            _ = checks.tick() => if shared.lock().as_ref().is_some_and(Exchange::is_stalled) {
                return Err(stalled());
            },
        }
    }
}

/// An empty request, whose answer shows that the right bookie is there, and then whatever is waiting.
fn requests(
    target: wire::Target,
    mut outgoing: mpsc::UnboundedReceiver<wire::Append>,
) -> impl Stream<Item = wire::AppendRequest> {
    let mut greeted = false;
    futures::stream::poll_fn(move |context| {
        let mut request = wire::AppendRequest { target: Some(target), appends: Vec::new() };
        if std::mem::replace(&mut greeted, true) {
            let Some(first) = ready!(outgoing.poll_recv(context)) else { return Poll::Ready(None) };
            let mut size_bytes = 0;
            for append in std::iter::once(first).chain(std::iter::from_fn(|| outgoing.try_recv().ok())) {
                size_bytes += append.entry.as_ref().map_or(0, |entry| entry.header.len() + entry.payload.len());
                request.appends.push(append);
                if size_bytes >= REQUEST_BYTES {
                    break;
                }
            }
        }
        Poll::Ready(Some(request))
    })
}

fn closed() -> Status {
    Status::unavailable("it closed the stream")
}

fn stalled() -> Status {
    Status::deadline_exceeded("it does not answer")
}
