//! Watches one HTTP connection for two ways of holding a node's resources for nothing: making no calls, and asking
//! for answers without reading them.
//!
//! An answer counts as unsent from when its messages are read until the connection lets go of its bytes. A consumer may leave
//! answers unread while it works, unless that costs others.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::pool::Pool;

/// While memory is short, a connection has to take a quarter of its unsent answers in each period.
const DRAIN_PERIOD: Duration = Duration::from_secs(2);

/// A connection that has this much unsent is cut at once.
const MOST_BYTES: usize = 512 << 20;

/// A part of an answer this small costs less than its call does.
const FREE_BYTES: usize = 4 << 10;

/// A connection that has yet to make a call is given no longer than this.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// How many gRPC health checks one connection may have under way.
const PROBES: usize = 16;

pub(super) struct Usage {
    calls: Mutex<Calls>,
    unsent_bytes: AtomicUsize,
    sent_bytes: AtomicU64,
    pool: Arc<Pool>,
    has_unsent: Notify,
    has_too_much: Notify,
}

#[derive(Clone, Copy, Default)]
struct Calls {
    under_way: usize,
    probes: usize,
    last_ended_at: Option<Instant>,
}

impl Usage {
    pub(super) fn new(pool: Arc<Pool>) -> Arc<Self> {
        let (calls, unsent_bytes, sent_bytes, has_unsent, has_too_much) = Default::default();
        Arc::new(Self { calls, unsent_bytes, sent_bytes, pool, has_unsent, has_too_much })
    }

    pub(super) fn begin_call(self: &Arc<Self>) -> Call {
        self.calls.lock().under_way += 1;
        Call { usage: self.clone(), is_probe: false }
    }

    /// A health check needs no token, so there may be only a few, and one that never ends is no sign of life.
    pub(super) fn begin_probe(self: &Arc<Self>) -> Option<Call> {
        let mut calls = self.calls.lock();
        (calls.probes < PROBES).then(|| {
            calls.probes += 1;
            Call { usage: self.clone(), is_probe: true }
        })
    }

    /// Completes once no call has been under way for `idle_timeout`.
    pub(super) async fn idle(&self, idle_timeout: Duration) {
        sleep(idle_timeout.min(FIRST_CALL_TIMEOUT)).await;
        loop {
            let calls = *self.calls.lock();
            match (calls.under_way, calls.last_ended_at) {
                (0, Some(ended_at)) if ended_at.elapsed() < idle_timeout => sleep_until(ended_at + idle_timeout).await,
                (0, _) => return,
                _ => sleep(idle_timeout).await,
            }
        }
    }

    /// Completes once the connection keeps memory that others need.
    pub(super) async fn stalled(&self) {
        loop {
            while self.unsent_bytes.load(Relaxed) == 0 {
                self.has_unsent.notified().await;
            }
            let (unsent_bytes, sent_before) = (self.unsent_bytes.load(Relaxed) as u64, self.sent_bytes.load(Relaxed));
            let has_too_much = timeout(DRAIN_PERIOD, self.has_too_much.notified()).await.is_ok();
            let is_slow = self.sent_bytes.load(Relaxed) - sent_before < unsent_bytes / 4;
            if has_too_much || (is_slow && self.pool.is_short()) {
                return;
            }
        }
    }

    fn count(self: &Arc<Self>, bytes: Bytes) -> Bytes {
        if bytes.len() <= FREE_BYTES {
            return bytes;
        }
        let mut held = self.memory().hold_nothing();
        held.resize(bytes.len());
        Bytes::from_owner(Counted { bytes, held })
    }

    pub(super) fn memory(self: &Arc<Self>) -> AnswerMemory {
        AnswerMemory(Some(self.clone()))
    }
}

/// A connection's way to the memory that answers share. Each request has one. The default is without a bound.
#[derive(Clone, Default)]
pub struct AnswerMemory(Option<Arc<Usage>>);

impl AnswerMemory {
    /// A share that is empty so far.
    pub fn hold_nothing(&self) -> Held {
        Held { usage: self.0.clone(), size_bytes: 0 }
    }

    /// Waits until the pool is not used up, for an answer that cannot be made a second time.
    pub async fn until_free(&self) {
        if let Some(usage) = self.0.as_ref().filter(|usage| usage.pool.is_short()) {
            Box::pin(usage.pool.take(0)).await;
        }
    }
}

/// Memory for an answer that is on its way. It counts as its connection's until this is dropped.
#[derive(Default)]
pub struct Held {
    usage: Option<Arc<Usage>>,
    size_bytes: usize,
}

impl Held {
    /// Tells whether there was room at once.
    pub fn try_resize(&mut self, size_bytes: usize) -> bool {
        let Some(usage) = &self.usage else { return true };
        let size_bytes = if size_bytes <= FREE_BYTES { 0 } else { size_bytes };
        match size_bytes.checked_sub(self.size_bytes) {
            None | Some(0) => self.give_back(self.size_bytes - size_bytes),
            Some(more) if usage.pool.try_take(more) => self.note_taken(more),
            Some(_) => return false,
        }
        true
    }

    /// Gives up what it has, since two that did not could wait for each other, and waits for this much. Safe to cancel.
    pub async fn wait_for(&mut self, size_bytes: usize) {
        self.give_back(self.size_bytes);
        if let Some(usage) = &self.usage {
            usage.pool.take(size_bytes).await;
            self.note_taken(size_bytes);
        }
    }

    /// For memory that is taken already, whether there is room or not.
    fn resize(&mut self, size_bytes: usize) {
        let Some(usage) = &self.usage else { return };
        match size_bytes.checked_sub(self.size_bytes) {
            None | Some(0) => self.give_back(self.size_bytes - size_bytes),
            Some(more) => {
                usage.pool.overdraw(more);
                self.note_taken(more);
            }
        }
    }

    fn note_taken(&mut self, size_bytes: usize) {
        let Some(usage) = &self.usage else { return };
        self.size_bytes += size_bytes;
        match usage.unsent_bytes.fetch_add(size_bytes, Relaxed) {
            0 => usage.has_unsent.notify_one(),
            MOST_BYTES.. => usage.has_too_much.notify_one(),
            _ => {}
        }
    }

    fn give_back(&mut self, size_bytes: usize) {
        let Some(usage) = self.usage.as_ref().filter(|_| size_bytes > 0) else { return };
        self.size_bytes -= size_bytes;
        usage.pool.give_back(size_bytes);
        usage.unsent_bytes.fetch_sub(size_bytes, Relaxed);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.give_back(self.size_bytes);
    }
}

/// A call that is under way, until this is dropped.
pub(super) struct Call {
    usage: Arc<Usage>,
    is_probe: bool,
}

impl Call {
    /// The body with which the call ends.
    pub(super) fn answer(self, body: Body) -> Answer {
        let mut answer = Answer { first: None, body, rest: self.usage.memory().hold_nothing(), call: self };
        // HTTP/2 asks for no part of a body while the client's window is shut, and the memory is taken all the same.
        if !answer.body.is_end_stream()
            && let Poll::Ready(first) = Pin::new(&mut answer).poll_frame(&mut Context::from_waker(Waker::noop()))
        {
            answer.first = Some(first);
        }
        answer
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut calls = self.usage.calls.lock();
        *if self.is_probe { &mut calls.probes } else { &mut calls.under_way } -= 1;
        calls.last_ended_at = Some(Instant::now());
    }
}

type Polled = Option<Result<Frame<Bytes>, axum::Error>>;

pub(super) struct Answer {
    first: Option<Polled>,
    body: Body,
    /// For what the body has ready, and has not been asked for.
    rest: Held,
    call: Call,
}

impl HttpBody for Answer {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Polled> {
        if let Some(first) = self.first.take() {
            return Poll::Ready(first);
        }
        let Self { body, rest, call, .. } = &mut *self;
        let polled = Pin::new(&mut *body).poll_frame(context);
        rest.resize(body.size_hint().lower() as usize);
        polled.map_ok(|frame| frame.map_data(|bytes| call.usage.count(bytes)))
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let first = self.first.iter().flatten().flatten().find_map(Frame::data_ref).map_or(0, Bytes::len);
        self.body.size_hint().exact().map(|rest| SizeHint::with_exact(first as u64 + rest)).unwrap_or_default()
    }
}

struct Counted {
    bytes: Bytes,
    held: Held,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.held.usage.iter().for_each(|usage| _ = usage.sent_bytes.fetch_add(self.bytes.len() as u64, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn unread(usage: &Arc<Usage>, mebibytes: usize) -> Vec<Answer> {
        let bytes = Bytes::from(vec![0; 1 << 20]);
        (0..mebibytes).map(|_| usage.begin_call().answer(bytes.clone().into())).collect()
    }

    async fn time_until(event: impl Future<Output = ()>) -> Option<Duration> {
        let start = Instant::now();
        timeout(HOUR, event).await.ok().map(|()| start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn unread_answers_cost_a_connection_only_while_memory_is_short() {
        for (mebibytes, cut_after) in [(200, None), (300, Some(DRAIN_PERIOD)), (600, Some(Duration::ZERO))] {
            let usage = Usage::new(Arc::default());
            let answers = unread(&usage, mebibytes);
            assert_eq!(time_until(usage.stalled()).await, cut_after);
            drop(answers);
            assert!(usage.memory().hold_nothing().try_resize(256 << 20), "all has been given back");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_waits_its_turn_for_memory_and_has_a_connection_cut_that_only_holds_some() {
        let pool = Arc::<Pool>::default();
        let [holder, reader] = [pool.clone(), pool].map(Usage::new);
        let [mut held, mut first, mut second] = [&holder, &reader, &reader].map(|it| it.memory().hold_nothing());
        assert!(held.try_resize(250 << 20) && !first.try_resize(8 << 20));
        assert_eq!(time_until(holder.stalled()).await, None);

        let mut waiting = Box::pin(first.wait_for(8 << 20));
        assert_eq!(time_until(&mut waiting).await, None);
        assert!(!second.try_resize(1 << 20) && second.try_resize(FREE_BYTES), "only the smallest pass the line");
        assert_eq!(time_until(holder.stalled()).await, Some(DRAIN_PERIOD));
        drop(held);
        assert_eq!(time_until(waiting).await, Some(Duration::ZERO));
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_reads_is_not_blamed_for_another() {
        let port = Arc::<Pool>::default();
        let (_stalled, usage) = (unread(&Usage::new(port.clone()), 300), Usage::new(port));
        let reading = async {
            loop {
                let _answers = unread(&usage, 4);
                sleep(DRAIN_PERIOD * 3 / 4).await;
            }
        };
        assert_eq!(
            time_until(async {
                tokio::select! { () = usage.stalled() => {}, () = reading => {} }
            })
            .await,
            None
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_idle_only_after_its_last_call_has_ended() {
        let (usage, limit) = (Usage::new(Arc::default()), Duration::from_secs(600));
        assert_eq!(time_until(usage.idle(limit)).await, Some(FIRST_CALL_TIMEOUT));
        let call = usage.begin_call();
        assert_eq!(time_until(usage.idle(limit)).await, None);
        drop(call);
        let probes: Vec<_> = (0..1_000).filter_map(|_| usage.begin_probe()).collect();
        assert_eq!(probes.len(), PROBES);
        assert_eq!(time_until(usage.idle(limit)).await, Some(limit));
    }
}
