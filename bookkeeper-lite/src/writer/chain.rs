//! The decisions of a log's writer: where each entry goes, when it is confirmed, and when a segment ends.
//!
//! Entries are confirmed in the order given, each exactly once, whichever segments they end up in. The rule that a
//! new owner relies on: **a segment gets its first entry only when every entry sent to earlier segments is either
//! confirmed or cut off by a seal that metadata has recorded.** Otherwise recovery could find one entry in two segments.
//!
//! There is no I/O here. `handle_*` takes input, [`Chain::advance`] decides, and `poll_*` gives output.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use tidelog_metadata::{Command, Seal};
use tidelog_proto::entry::{Contents, Entry};
use tidelog_proto::{EntryId, Epoch, LogKind, NodeId, Offset, SegmentId};
use tokio::time::Instant;

use super::quorum::Quorum;
use super::{Event, RollPolicy, Stopped};
use crate::client::{Ack, Stored};
use crate::placement::{Need, Placement, PlacementError};
use crate::seal::seal_through;
use crate::timing;

/// How often a segment with an ailing member looks for a better ensemble. It bounds the rolls that a flapping
/// bookie can cause.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// The pause after a failure to find an ensemble, or after a segment that confirmed nothing.
const OPEN_PAUSE: Duration = Duration::from_millis(100);

/// A segment that stays empty for this long ends. With nothing open, the next take-over needs no bookie.
const LONGEST_EMPTY: Duration = Duration::from_secs(2);

/// What the writer needs to know about bookies.
pub(super) trait Surroundings {
    fn place(&self, need: Need<'_>) -> Result<Placement, PlacementError>;

    fn is_healthy(&self, bookie: NodeId) -> bool;
}

/// The segment that is being written.
#[derive(Debug)]
struct Current {
    id: SegmentId,
    quorum: Quorum,
    /// What it would be sealed at now.
    confirmed: Seal,
    /// Sent and not confirmed, from `confirmed.end` on.
    in_flight: VecDeque<Entry>,
    written_bytes: u64,
    opened_at: Instant,
    /// When to look at its members' health.
    review_at: Option<Instant>,
    /// When to stop waiting for it to drain.
    abandon_at: Option<Instant>,
    /// It is due, and ends without a successor: a checkpoint can wait for one, and in a full cluster only the seal lets
    /// tiering and retention make room.
    is_last: bool,
}

/// The segment after the current one.
#[derive(Debug, PartialEq)]
enum Next {
    None,
    Registering,
    Registered(SegmentId, Vec<NodeId>),
}

#[derive(Debug)]
pub(super) struct Chain {
    epoch: Epoch,
    policy: RollPolicy,
    next_id: SegmentId,
    /// The offset after the last confirmed entry.
    confirmed_offset: Offset,
    /// Counts of entries since the writer started.
    confirmed_count: u64,
    flushed_count: u64,

    current: Option<Current>,
    next: Next,
    unsent: VecDeque<(Contents, Bytes)>,
    /// A segment that was left with unconfirmed entries, until its seal is recorded.
    abandoned: Option<SegmentId>,
    /// The bookies that have had no room for an entry since the last confirmation.
    full: Vec<NodeId>,
    pub(super) has_dead_letters: bool,
    /// Someone waits for a segment, though there is no entry yet.
    wanted: bool,
    closing: bool,
    no_opening_before: Option<Instant>,
    /// Since when entries have waited without any being confirmed.
    waiting_since: Option<Instant>,

    /// Metadata must apply these in order, so the first stays until it has been answered.
    commands: VecDeque<Command>,
    sends: VecDeque<(NodeId, Entry)>,
    events: VecDeque<Event>,
    stopped: Option<Stopped>,
}

impl Chain {
    /// A writer whose first segment will be `next_id`, continuing at `next_offset`. Earlier segments are all sealed.
    pub(super) fn new(next_id: SegmentId, next_offset: Offset, epoch: Epoch, policy: RollPolicy) -> Self {
        Self {
            epoch,
            policy,
            next_id,
            confirmed_offset: next_offset,
            confirmed_count: 0,
            flushed_count: 0,
            current: None,
            next: Next::None,
            unsent: VecDeque::new(),
            abandoned: None,
            full: Vec::new(),
            has_dead_letters: false,
            wanted: false,
            closing: false,
            no_opening_before: None,
            waiting_since: None,
            commands: VecDeque::new(),
            sends: VecDeque::new(),
            events: VecDeque::new(),
            stopped: None,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        (self.current.is_none() && self.next == Next::None && self.abandoned.is_none() && !self.wanted)
            && (self.unsent.is_empty() && self.commands.is_empty() && self.events.is_empty())
    }

    pub(super) fn handle_append(&mut self, contents: Contents, payload: Bytes, now: Instant) {
        if self.is_drained() {
            self.full.clear();
        }
        self.waiting_since.get_or_insert(now);
        self.unsent.push_back((contents, payload));
    }

    pub(super) fn handle_wanted(&mut self) {
        self.wanted = true;
    }

    pub(super) fn handle_close(&mut self) {
        self.closing = true;
    }

    /// The policy, or the health of some bookie, has changed.
    pub(super) fn handle_review(&mut self, policy: RollPolicy, now: Instant) {
        self.policy = policy;
        if let Some(current) = &mut self.current {
            current.review_soon(now);
        }
    }

    pub(super) fn handle_ack(&mut self, ack: Ack, now: Instant) {
        if ack.stored == Stored::Fenced {
            self.stopped = Some(Stopped::Deposed);
        }
        // A segment that has ended stays as it was sealed, whatever its bookies still report.
        let Some(current) = self.current.as_mut().filter(|current| current.id == ack.segment) else { return };
        if ack.stored == Stored::NoRoom && !self.full.contains(&ack.bookie) {
            self.full.push(ack.bookie);
        }
        if ack.stored != Stored::Yes {
            current.quorum.handle_failed(ack.bookie);
            return current.review_soon(now);
        }
        current.quorum.handle_stored(ack.bookie, ack.entry);

        let flushed_count = self.confirmed_count + (current.quorum.flushed_anywhere() - current.confirmed.end);
        if flushed_count > self.flushed_count {
            self.flushed_count = flushed_count;
            self.events.push_back(Event::Flushed(flushed_count));
        }
        for _ in 0..current.quorum.confirmed() - current.confirmed.end {
            let entry = current.in_flight.pop_front().expect("only an entry that was sent is stored");
            assert_eq!(entry.header.entry, current.confirmed.end, "entries are confirmed in order");
            current.confirmed = seal_through(current.confirmed.first_offset, &entry.header);
            self.confirmed_offset = current.confirmed.next_offset;
            self.confirmed_count += 1;
            self.full.clear();
            self.waiting_since = (!current.in_flight.is_empty() || !self.unsent.is_empty()).then_some(now);
            self.events.push_back(Event::Confirmed(entry));
        }
    }

    /// Metadata has applied [`Chain::poll_command`].
    pub(super) fn handle_committed(&mut self) {
        match self.commands.pop_front() {
            Some(Command::OpenSegment { id, ensemble, .. }) => self.next = Next::Registered(id, ensemble),
            Some(Command::SealSegment { id, .. }) => drop(self.abandoned.take_if(|abandoned| *abandoned == id)),
            other => unreachable!("the writer did not propose {other:?}"),
        }
    }

    pub(super) fn handle_refused(&mut self, why: Stopped) {
        self.stopped.get_or_insert(why);
    }

    /// Acts on all input so far.
    pub(super) fn advance(&mut self, now: Instant, surroundings: &impl Surroundings) {
        if self.give_up_at().is_some_and(|at| now >= at) {
            self.stopped.get_or_insert(Stopped::Stuck);
        }
        if self.stopped.is_some() {
            return;
        }
        self.no_opening_before.take_if(|until| now >= *until);
        // Twice, because a closing writer also ends the segment that it has just switched to.
        for _ in 0..2 {
            self.end_current(now, surroundings);
            self.start_next(now);
        }
        self.send_unsent();
        self.register_next(now, surroundings);
        if self.closing && self.is_drained() && self.current.is_none() && self.commands.is_empty() {
            self.stopped = Some(Stopped::Closed);
        }
    }

    fn end_current(&mut self, now: Instant, surroundings: &impl Surroundings) {
        let (rolling, nothing_to_send) = (matches!(self.next, Next::Registered(..)), self.unsent.is_empty());
        let ended = self.current.take_if(|current| {
            current.is_last |= current.id.log == LogKind::State && current.is_due(self.policy, now);
            let idle = current.is_last || (current.written_bytes == 0 && current.is_due(self.policy, now));
            let done = rolling || (nothing_to_send && (self.closing || idle));
            if rolling && current.healthy(surroundings) < current.quorum.size() {
                current.abandon_at.get_or_insert(now + timing::DRAIN_PATIENCE);
            }
            let lost = !current.quorum.has_majority() || current.abandon_at.is_some_and(|at| now >= at);
            lost || (done && current.in_flight.is_empty())
        });
        let Some(Current { id, confirmed, in_flight, .. }) = ended else { return };
        self.commands.push_back(Command::SealSegment { id, epoch: self.epoch, seal: confirmed });
        if !in_flight.is_empty() {
            self.abandoned = Some(id);
            if confirmed.end == EntryId(0) {
                self.no_opening_before = Some(now + OPEN_PAUSE);
            }
        }
        for entry in in_flight.into_iter().rev() {
            self.unsent.push_front((entry.header.contents, entry.payload));
        }
    }

    fn start_next(&mut self, now: Instant) {
        let Next::Registered(id, ensemble) = &self.next else { return };
        if self.current.is_some() || self.abandoned.is_some() {
            return;
        }
        let is_opening = |command: &Command| matches!(command, Command::OpenSegment { .. });
        assert!(!self.commands.iter().any(is_opening), "a new owner would know every segment that has an entry");
        let offset = self.confirmed_offset;
        self.current = Some(Current {
            id: *id,
            quorum: Quorum::new(ensemble),
            confirmed: Seal { first_offset: offset, next_offset: offset, ..Seal::default() },
            in_flight: VecDeque::new(),
            written_bytes: 0,
            opened_at: now,
            review_at: Some(now + REVIEW_INTERVAL),
            abandon_at: None,
            is_last: false,
        });
        self.next = Next::None;
        self.wanted = false;
        self.events.push_back(Event::Writable);
    }

    fn send_unsent(&mut self) {
        // Once the next segment is registered, the current one only drains.
        let Some(current) = self.current.as_mut().filter(|_| !matches!(self.next, Next::Registered(..))) else {
            return;
        };
        for (contents, payload) in self.unsent.drain(..) {
            let before = current.in_flight.back().map_or(self.confirmed_offset, |it| it.header.contents.next_offset);
            assert!(current.id.log == LogKind::State || contents.first_offset == before, "offsets have no gaps");
            let place = current.confirmed.end + current.in_flight.len() as u64;
            let entry = Entry::new(current.id, place, current.written_bytes, contents, payload);
            current.written_bytes += entry.size_bytes() as u64;
            self.sends.extend(current.quorum.followers().map(|bookie| (bookie, entry.clone())));
            current.in_flight.push_back(entry);
        }
    }

    fn register_next(&mut self, now: Instant, surroundings: &impl Surroundings) {
        if self.next != Next::None || self.no_opening_before.is_some() {
            return;
        }
        // A new ensemble is worth a roll only if more of its members are healthy than this.
        let healthy_now = match &mut self.current {
            None if self.unsent.is_empty() && (!self.wanted || self.closing) => return,
            None => None,
            Some(current) if self.closing || current.is_last => return,
            Some(current) if current.is_due(self.policy, now) => None,
            Some(current) => match current.review(now, surroundings) {
                Some(healthy) => Some(healthy),
                None => return,
            },
        };
        let may_use_reserve = self.next_id.log != LogKind::Messages || self.has_dead_letters;
        let full = if self.is_drained() { &[] } else { &self.full[..] };
        match surroundings.place(Need { replicas: self.policy.replicas, may_use_reserve, full }) {
            Ok(placement) if healthy_now.is_none_or(|healthy| placement.healthy > healthy) => {
                let Placement { ensemble, .. } = placement;
                self.commands.push_back(Command::OpenSegment { id: self.next_id, epoch: self.epoch, ensemble });
                self.next_id.number += 1;
                self.next = Next::Registering;
            }
            Ok(_) => {}
            Err(PlacementError::Full) if self.may_refuse() => self.refuse_unsent(),
            Err(error) => {
                self.full.clear();
                self.no_opening_before = Some(now + OPEN_PAUSE);
                if let Some(current) = &mut self.current {
                    current.is_last = healthy_now.is_none() && error != PlacementError::Unreachable;
                } else {
                    self.wanted = false;
                    self.events.push_back(Event::Unwritable(error));
                }
            }
        }
    }

    /// Queues run ahead of their log, and cannot take anything back.
    fn may_refuse(&self) -> bool {
        self.current.is_none() && !self.unsent.is_empty() && self.next_id.log != LogKind::Queues
    }

    /// Some bookie may hold these entries. Until the seal that cuts them off is recorded, a new owner could find them.
    fn refuse_unsent(&mut self) {
        if self.abandoned.is_none() {
            self.unsent.clear();
            (self.flushed_count, self.waiting_since, self.wanted) = (self.confirmed_count, None, false);
            self.events.push_back(Event::Refused);
        }
    }

    fn give_up_at(&self) -> Option<Instant> {
        Some(self.waiting_since? + self.policy.give_up_after?)
    }

    fn is_drained(&self) -> bool {
        self.waiting_since.is_none()
    }

    /// Whether an entry given now would be on its way to a majority without waiting for metadata.
    pub(super) fn is_writable(&self) -> bool {
        self.current.as_ref().is_some_and(|current| current.quorum.has_majority()) && self.stopped.is_none()
    }

    pub(super) fn has_open_entries(&self) -> bool {
        self.current.as_ref().is_some_and(|current| current.written_bytes > 0)
    }

    pub(super) fn poll_send(&mut self) -> Option<(NodeId, Entry)> {
        self.sends.pop_front()
    }

    /// The command to propose, again and again, until it is committed or refused.
    pub(super) fn poll_command(&self) -> Option<&Command> {
        self.commands.front()
    }

    /// What was confirmed before the writer stopped is told first.
    pub(super) fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front().or_else(|| self.stopped.clone().map(Event::Stopped))
    }

    /// When [`Chain::advance`] has something to do without further input.
    pub(super) fn poll_deadline(&self) -> Option<Instant> {
        let may_roll = self.next == Next::None && self.no_opening_before.is_none() && !self.closing;
        let current = self.current.as_ref().filter(|current| may_roll && !current.is_last);
        let aged_at = current.map(|current| current.aged_at(self.policy));
        let abandon_at = self.current.as_ref().and_then(|current| current.abandon_at);
        [aged_at, current.and_then(|current| current.review_at), abandon_at, self.no_opening_before, self.give_up_at()]
            .into_iter()
            .flatten()
            .min()
    }
}

impl Current {
    fn is_due(&self, policy: RollPolicy, now: Instant) -> bool {
        self.written_bytes >= policy.segment_bytes
            || now >= self.aged_at(policy)
            || self.id.number < policy.seal_before
            || self.quorum.size() < policy.replicas
    }

    fn aged_at(&self, policy: RollPolicy) -> Instant {
        self.opened_at
            + if self.written_bytes == 0 { policy.segment_age.min(LONGEST_EMPTY) } else { policy.segment_age }
    }

    fn review_soon(&mut self, now: Instant) {
        self.review_at.get_or_insert(now);
    }

    fn healthy(&self, surroundings: &impl Surroundings) -> usize {
        self.quorum.followers().filter(|bookie| surroundings.is_healthy(*bookie)).count()
    }

    /// If a review is due and finds a member ailing, the number of healthy ones.
    fn review(&mut self, now: Instant, surroundings: &impl Surroundings) -> Option<usize> {
        self.review_at.take_if(|due| now >= *due)?;
        let healthy = self.healthy(surroundings);
        (healthy < self.quorum.size()).then(|| {
            self.review_at = Some(now + REVIEW_INTERVAL);
            healthy
        })
    }
}
