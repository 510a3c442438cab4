//! A queue with a log, a clock and a journal in memory.

use std::sync::Arc;

use tidelog_metadata::{Attachment, Floor};
use tidelog_proto::entry::Contents;
use tidelog_proto::subscription::SubscriptionSettings;
use tidelog_proto::wire::state::v1::QueueRecord;
use tidelog_proto::{Epoch, NodeId, Offset, SubscriptionId, Timestamp, TopicId};

use super::super::{Capacity, Delivered, Facts, Log, Moved, Place, Queue, Taker, Terms, Transfer};
use crate::log_state::Marks;

pub(super) const HOME: Place = (TopicId(1), 0);
pub(super) const DEAD_LETTERS: Place = (TopicId(2), 0);

pub(super) struct Rig {
    pub(super) queue: Queue,
    pub(super) now: Timestamp,
    pub(super) workers: Vec<Attachment>,
    pub(super) records: Vec<QueueRecord>,
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) holes: Vec<std::ops::Range<u64>>,
    /// What is at an offset, if it is meant for this queue.
    pub(super) log: Box<dyn Fn(u64) -> Option<Facts>>,
    /// How many messages have been read.
    pub(super) reads: usize,
    pub(super) terms: Terms,
    marks: Marks,
    tokens: u64,
    moved: u64,
}

pub(super) fn worker(token: u64) -> Attachment {
    Attachment { broker: NodeId(1), token }
}

impl Rig {
    pub(super) fn new(
        settings: SubscriptionSettings,
        capacity: Capacity,
        log: impl Fn(u64) -> Option<Facts> + 'static,
    ) -> Self {
        let terms = Terms {
            settings: Arc::new(settings),
            place: HOME,
            losses: 0,
            filtered_otherwise_before: 0,
            has_format_2: true,
            is_compacted: false,
            capacity,
        };
        let (queue, now, log) = (Queue::new(terms.clone(), Floor::default()), Timestamp(1_000_000), Box::new(log));
        let (workers, records, start, end, holes, reads, marks, tokens, moved) = Default::default();
        Self { queue, now, workers, records, start, end, holes, log, reads, terms, marks, tokens, moved }
    }

    /// Makes the next messages of the log known. Its first stands for all in whether they are urgent or timed.
    pub(super) fn append(&mut self, count: u64) {
        let first = (self.log)(self.end).unwrap_or_default();
        self.marks.record(&Contents {
            first_offset: Offset(self.end),
            next_offset: Offset(self.end + count),
            is_urgent: first.priority > 0,
            is_timed: first.due_at.or(first.expires_at).is_some(),
            ..Default::default()
        });
        self.end += count;
    }

    /// Tells the queue how things are, and reads all that it wants.
    pub(super) fn catch_up(&mut self) {
        self.handle_floor(self.queue.floor());
        self.queue.advance(self.now);
        self.queue.handle_company(&self.workers, Vec::new(), |_| true, self.now);
        self.queue.outlook(self.end);
        loop {
            while self.queue.poll_deadline().is_some_and(|at| at <= self.now) {
                self.queue.advance(self.now);
            }
            let Some(wanted) = self.queue.poll_wanted() else { return };
            let facts = self.read(&wanted.offsets);
            self.queue.handle_read(&wanted, wanted.offsets.len(), &facts, self.now);
        }
    }

    pub(super) fn handle_floor(&mut self, floor: Floor) {
        self.queue.handle_log(
            Log {
                start: self.start,
                end: self.end,
                holes: &self.holes,
                marks: &self.marks,
                transactions: &Default::default(),
                deferral: None,
            },
            floor,
        );
    }

    pub(super) fn alter(&mut self, settings: SubscriptionSettings) {
        self.terms.settings = Arc::new(settings);
        self.queue.handle_terms(self.terms.clone(), &self.marks);
    }

    pub(super) fn taker(&mut self, worker: Option<Attachment>, most: usize) -> Taker {
        self.tokens += 1;
        Taker { worker, is_idle: true, most, token: self.tokens, ..Taker::default() }
    }

    pub(super) fn take(&mut self, taker: &Taker) -> Vec<Delivered> {
        let mut chosen = self.queue.choose(taker);
        chosen.sort_unstable();
        let facts = self.read(&chosen);
        self.queue.handle_delivery(taker, &chosen, &facts, self.now)
    }

    pub(super) fn finish_moves(&mut self) {
        let next = |queue: &Queue| {
            Some((HOME, queue.condemned(3)))
                .filter(|(_, it)| !it.is_empty())
                .or(queue.returning_from(Default::default(), 3))
        };
        while let Some((from, offsets)) = next(&self.queue) {
            let (to, first) = (if from == HOME { DEAD_LETTERS } else { HOME }, self.moved);
            self.moved += offsets.len() as u64;
            let transfer = Transfer { from, to, offsets: offsets.into_iter().collect(), routed_by: 0 };
            assert!(self.queue.handle_transfer_begun(transfer, Epoch(1), 7));
            self.queue.handle_transfer_ended(Moved::To(first..self.moved), self.now);
        }
    }

    pub(super) fn store(&mut self, is_whole: bool) {
        if is_whole {
            self.records.clear();
        }
        if is_whole || self.queue.has_changes() {
            self.records.push(self.queue.poll_record(SubscriptionId(1), is_whole));
        }
    }

    /// Replaces the queue with what a successor makes of its records and its floor.
    pub(super) fn take_over(&mut self) {
        self.store(false);
        let floor = self.queue.floor();
        self.restore();
        self.handle_floor(floor);
    }

    pub(super) fn restore(&mut self) {
        let log = Log {
            start: self.start,
            end: self.end,
            holes: &self.holes,
            marks: &self.marks,
            transactions: &Default::default(),
            deferral: None,
        };
        self.queue = Queue::restore(&self.terms, self.records.clone(), log).unwrap().unwrap();
    }

    pub(super) fn read(&mut self, offsets: &[u64]) -> Vec<Facts> {
        self.reads += offsets.len();
        offsets.iter().filter_map(|offset| (self.log)(*offset)).collect()
    }
}
