//! Writes one log of one partition for one epoch: a chain of segments, each replicated to its ensemble.
//!
//! [`chain`] decides; this file sends, proposes and keeps the time. The writer has no task of its own: its owner
//! polls [`LogWriter::next_event`]. Dropping it is like a crash, and the next owner's recovery seals what it left.

mod chain;
mod quorum;
#[cfg(test)]
mod tests;

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use tidelog_metadata::{Partition, Refusal};
use tidelog_proto::entry::{Contents, Entry};
use tidelog_proto::{Epoch, LogKind, NodeId, Offset};
use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep};

use self::chain::{Chain, Surroundings};
pub(crate) use self::quorum::Quorum;
use crate::client::{Ack, AckSender, Bookies, Origin};
use crate::placement::{Need, Placement, PlacementError};

/// How a log is cut into segments, and how long its writer tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RollPolicy {
    /// The size of each ensemble. A segment with a smaller one rolls now.
    pub replicas: usize,
    /// A segment rolls once it has this size. It goes on growing until the next one is registered.
    pub segment_bytes: u64,
    /// A segment rolls at this age. One that is empty ends sooner, and has no successor.
    pub segment_age: Duration,
    /// A segment with a lower number rolls now.
    pub seal_before: u64,
    /// A writer that has entries and confirms none for this long stops. With `None` it goes on trying.
    pub give_up_after: Option<Duration>,
}

/// What a writer reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A segment is open.
    Writable,
    /// A segment was wanted, and none can be opened for now.
    Unwritable(PlacementError),
    /// The first this many entries given to the writer have each been flushed by at least one bookie.
    Flushed(u64),
    /// A majority has flushed the oldest unconfirmed entry.
    Confirmed(Entry),
    /// The bookies have no room. Every entry that was given and not confirmed is dropped, and will never be read. The
    /// log goes on after the last confirmed one. A queue log never does this, but goes on trying.
    Refused,
    /// The writer does nothing more. Entries that it has not confirmed may or may not survive.
    Stopped(Stopped),
}

/// Why a writer has stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stopped {
    /// After [`LogWriter::close`]: every entry is confirmed, and every segment sealed.
    #[error("it is being handed over")]
    Closed,
    /// A bookie or the metadata service knows of a newer epoch.
    #[error("it has a newer owner")]
    Deposed,
    /// Entries have waited for as long as the policy allows.
    #[error("no majority of bookies confirms its writes")]
    Stuck,
    /// The metadata service refused a segment change.
    #[error("a segment change was refused: {0}")]
    Refused(tidelog_proto::Error),
}

impl From<Refusal> for Stopped {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Deposed => Self::Deposed,
            Refusal::Rejected(error) => Self::Refused(error),
        }
    }
}

/// The writer of one log.
pub struct LogWriter {
    chain: Chain,
    bookies: Bookies,
    epoch: Epoch,
    ack_sender: AckSender,
    acks: mpsc::UnboundedReceiver<Ack>,
    proposal: Option<BoxFuture<'static, Result<(), Refusal>>>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl LogWriter {
    /// Continues a log of `partition` at `next_offset`. The caller owns the partition and has recovered it.
    pub fn new(
        bookies: &Bookies,
        partition: &Partition,
        log: LogKind,
        next_offset: Offset,
        policy: RollPolicy,
    ) -> Self {
        let (ack_sender, acks) = mpsc::unbounded_channel();
        Self {
            chain: Chain::new(partition.next_segment(log), next_offset, partition.epoch, policy),
            bookies: bookies.clone(),
            epoch: partition.epoch,
            ack_sender,
            acks,
            proposal: None,
            timer: None,
        }
    }

    /// Whether an entry would go out without waiting for a new segment.
    pub fn is_writable(&self) -> bool {
        self.chain.is_writable()
    }

    /// Whether its segment has any entry. One that has none is soon removed, without an event.
    pub fn has_open_entries(&self) -> bool {
        self.chain.has_open_entries()
    }

    /// Whether the log is sealed, and nothing is under way. Another writer may then go on under the same epoch.
    pub fn is_idle(&self) -> bool {
        self.chain.is_idle()
    }

    /// Asks for a segment without giving an entry. [`Event::Writable`] or [`Event::Unwritable`] follows.
    pub fn open(&mut self) {
        self.chain.handle_wanted();
    }

    /// Says whether the segments and entries from now on are for dead letters, which read-only bookies still take.
    pub fn set_dead_letters(&mut self, has_dead_letters: bool) {
        self.chain.has_dead_letters = has_dead_letters;
    }

    /// Adds an entry to the log. The caller bounds how many are unconfirmed.
    pub fn append(&mut self, contents: Contents, payload: Bytes) {
        self.chain.handle_append(contents, payload, Instant::now());
    }

    /// Takes a changed policy, and looks again at the health of the ensemble.
    pub fn review(&mut self, policy: RollPolicy) {
        self.chain.handle_review(policy, Instant::now());
    }

    /// Finishes the entries given so far and seals the log. [`Event::Stopped`] follows.
    pub fn close(&mut self) {
        self.chain.handle_close();
    }

    /// Does the writer's work until there is something to report. Safe to cancel.
    pub async fn next_event(&mut self) -> Event {
        std::future::poll_fn(|context| self.poll_event(context)).await
    }

    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        loop {
            let now = Instant::now();
            while let Poll::Ready(Some(ack)) = self.acks.poll_recv(context) {
                self.chain.handle_ack(ack, now);
            }
            self.chain.advance(now, &self.bookies);
            let origin = Origin::Owner { epoch: self.epoch, has_dead_letters: self.chain.has_dead_letters };
            while let Some((bookie, entry)) = self.chain.poll_send() {
                self.bookies.append(bookie, entry, origin, &self.ack_sender);
            }
            if let Some(event) = self.chain.poll_event() {
                return Poll::Ready(event);
            }
            if self.poll_proposal(context).is_pending() && self.poll_timer(context).is_pending() {
                return Poll::Pending;
            }
        }
    }

    fn poll_proposal(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let Some(command) = self.chain.poll_command() else { return Poll::Pending };
        let proposal = self.proposal.get_or_insert_with(|| {
            let (bookies, command) = (self.bookies.clone(), command.clone());
            async move { bookies.metadata().propose_until_decided(command).await.map(drop) }.boxed()
        });
        match std::task::ready!(proposal.poll_unpin(context)) {
            Ok(()) => self.chain.handle_committed(),
            Err(refusal) => self.chain.handle_refused(refusal.into()),
        }
        self.proposal = None;
        Poll::Ready(())
    }

    /// A timer that is too early does no harm, so it is moved only forward. That spares the busy path any timer work.
    fn poll_timer(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let Some(deadline) = self.chain.poll_deadline() else { return Poll::Pending };
        self.timer.take_if(|timer| deadline < timer.deadline());
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
        timer.poll_unpin(context).map(|()| self.timer = None)
    }
}

impl Surroundings for Bookies {
    fn place(&self, need: Need<'_>) -> Result<Placement, PlacementError> {
        Bookies::place(self, need)
    }

    fn is_healthy(&self, bookie: NodeId) -> bool {
        Bookies::is_healthy(self, bookie)
    }
}
