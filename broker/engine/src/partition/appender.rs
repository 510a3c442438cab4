//! A partition's write path: screen a batch, give it offsets, write it, and answer once it is confirmed.
//!
//! A batch is taken from the inbox only while a segment is open. From then on it is either confirmed at the offsets
//! that it was given, or refused because the bookies are full, or the partition is given up with its outcome unknown.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bookkeeper_lite::{Event, LogWriter, PlacementError, RollPolicy};
use bytes::Bytes;
use tidelog_proto::transaction::Role;

use tidelog_proto::batch::Batch;
use tidelog_proto::entry::{Contents, Entry};
use tidelog_proto::{Acks, Error, ErrorCode, LogKind, Offset, Published, Result, StoredBatch};
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use super::checkpoints::{Checkpoints, Need};
use super::inbox::{Answer, Request};
use super::load::Loaded;
use super::owner::{Ending, GIVE_UP_AFTER, Orders, Tenure};
use super::{Admission, Publish};
use crate::log_state::{LogState, Now, Offer, Share, Snapshot, Verdict};
use crate::timing;

/// How often a log state that nothing is published to gives back the memory of what has expired.
const TIDY_INTERVAL: Duration = Duration::from_secs(10);

/// An entry that has been given to the writer.
struct Unconfirmed {
    /// `None` where the entry only advances a sequence, or is a gap.
    batch: Option<Batch>,
    /// The entry's own publish, and duplicates of it or of earlier ones.
    waiting: Vec<Waiting>,
    /// The log state as of this entry, if a checkpoint was due.
    snapshot: Option<Snapshot>,
}

struct Waiting {
    /// Keeps its memory reserved.
    _publish: Arc<Publish>,
    /// Keeps its room claimed until the queues count its messages.
    _admission: Admission,
    /// `None` if its acks had it answered earlier.
    answer: Option<(Answer, Published)>,
}

pub(super) struct Appender<'a> {
    tenure: Tenure<'a>,
    log_state: LogState,
    share: Share,
    tidy: Pin<Box<Sleep>>,
    drowse: Pin<Box<Sleep>>,
    writer: LogWriter,
    checkpoints: Checkpoints,
    unconfirmed: VecDeque<Unconfirmed>,
    confirmed_count: u64,
    /// Publishes with `acks=one`, each with the count of entries that must be flushed somewhere.
    awaiting_one: VecDeque<(u64, Answer, Published)>,
    /// Set while publishes wait for a segment.
    refuse_at: Option<Instant>,
    unreachable_since: Option<Instant>,
    /// The log state holds entries that the bookies have refused. Nothing more is taken until it has been loaded again.
    is_ahead_of_log: bool,
}

impl<'a> Appender<'a> {
    pub(super) fn new(mut tenure: Tenure<'a>, end: Offset, loaded: Loaded, cover_from: Instant) -> Self {
        let (context, catalog) = (tenure.context, tenure.context.metadata.catalog());
        // After a refusal, the logs have moved on since the epoch began.
        let record = catalog.partition(tenure.record.id).filter(|now| now.epoch == tenure.record.epoch);
        let record = record.unwrap_or(tenure.record);
        let orders = *tenure.orders.borrow();
        tenure.orders.mark_changed();
        tenure.tail.send_modify(|tail| {
            let (tail, LogState { marks, transactions, .. }) =
                (tail.as_mut().expect("set after the take-over"), &loaded.log_state);
            (tail.marks, tail.transactions) = (Some(marks.clone()), transactions.clone());
        });
        Self {
            writer: LogWriter::new(&context.bookies, record, LogKind::Messages, end, roll_policy(orders)),
            checkpoints: Checkpoints::new(context, record, end, orders.settings, loaded.debt, cover_from),
            log_state: loaded.log_state,
            share: Share::new(&context.log_state_budget),
            tidy: Box::pin(sleep(Duration::ZERO)),
            drowse: Box::pin(sleep(timing::IDLE_BEFORE_SLEEP)),
            tenure,
            unconfirmed: VecDeque::new(),
            confirmed_count: 0,
            awaiting_one: VecDeque::new(),
            refuse_at: None,
            unreachable_since: None,
            is_ahead_of_log: false,
        }
    }

    /// Gives the tenure back, with both logs sealed, if the log state has to be loaded again.
    pub(super) async fn run(mut self) -> Result<Tenure<'a>, Ending> {
        loop {
            let refuse_at = self.refuse_at;
            let step = tokio::select! {
                biased;
                // Before the writer, so that all batches that have arrived go out together.
                () = self.tenure.inbox.arrival(), if refuse_at.is_none() && !self.is_ahead_of_log => {
                    self.handle_arrival();
                    Ok(())
                }
                event = self.writer.next_event() => self.handle_event(event),
                need = self.checkpoints.run(), if !self.is_ahead_of_log => {
                    need.map(|need| self.handle_need(need)).map_err(Ending::from)
                }
                Ok(()) = self.tenure.orders.changed() => {
                    self.handle_orders();
                    Ok(())
                }
                () = async { sleep_until(refuse_at.unwrap_or_else(Instant::now)).await }, if refuse_at.is_some() => {
                    self.refuse_waiting("the metadata service does not answer");
                    Ok(())
                }
                Some(job) = self.tenure.log_state_jobs.recv(), if !self.is_ahead_of_log => {
                    self.forget();
                    job(&mut self.log_state);
                    Ok(())
                }
                () = &mut self.tidy, if self.log_state.may_shrink() || self.checkpoints.holds_pages() => {
                    self.handle_tidy();
                    Ok(())
                }
                () = &mut self.drowse, if !self.writer.has_open_entries() => self.handle_drowse(),
            };
            match step {
                Ok(()) => {}
                Err(Ending::HandedOver) if self.is_ahead_of_log => {
                    return self.checkpoints.seal().await.map(|()| self.tenure);
                }
                Err(Ending::HandedOver) => return Err(self.checkpoints.close().await),
                Err(ending) => return Err(ending),
            }
        }
    }

    fn handle_orders(&mut self) {
        let orders = *self.tenure.orders.borrow();
        self.writer.review(roll_policy(orders));
        self.checkpoints.review(orders.settings, orders.uncovered);
        if orders.hand_over {
            self.tenure.inbox.close();
            self.writer.close();
        }
    }

    fn handle_drowse(&mut self) -> Result<(), Ending> {
        self.drowse.as_mut().reset(Instant::now() + timing::IDLE_BEFORE_SLEEP);
        // Ids are stored with the time of the wall clock, which may jump.
        let (remembered_ids, _) = self.log_state.size();
        let is_idle =
            self.writer.is_idle() && self.checkpoints.is_idle() && !self.is_ahead_of_log && remembered_ids == 0;
        if is_idle { self.tenure.sleep_if_unused() } else { Ok(()) }
    }

    fn handle_need(&mut self, need: Need) {
        match need {
            Need::Snapshot => self.take_checkpoint(),
            Need::Notice(page) => self.log_state.handle_page(page),
        }
    }

    fn handle_tidy(&mut self) {
        self.tidy.as_mut().reset(Instant::now() + TIDY_INTERVAL);
        self.forget();
        if !self.log_state.has_pages() {
            self.checkpoints.release_pages();
        }
    }

    /// Has the log state forget what has expired, and returns the time.
    fn forget(&mut self) -> Now {
        let now = self.tenure.context.log_state_time();
        self.log_state.forget(now.steady, self.share.shortage());
        self.share.resize(self.log_state.size());
        now
    }

    /// Has the log state and the tail forget what they know of messages that retention or tiering has passed.
    fn forget_passed(&mut self) {
        let catalog = self.tenure.context.metadata.catalog();
        let Some(record) = catalog.partition(self.tenure.record.id) else { return };
        let passed = catalog.objects_end(record).min(self.log_state.ids_from());
        let LogState { marks, private, transactions, .. } = &mut self.log_state;
        marks.forget_before(record.start);
        private.forget_before(record.start);
        transactions.forget(passed);
        self.tenure.tail.send_modify(|tail| {
            let tail = tail.as_mut().expect("set after the take-over");
            tail.marks = Some(marks.clone());
            tail.transactions.forget(passed);
        });
    }

    /// Takes a snapshot as of the newest entry. It is written once that is confirmed.
    fn take_checkpoint(&mut self) {
        self.forget_passed();
        let now = self.forget();
        let snapshot = self.log_state.snapshot(now);
        match self.unconfirmed.back_mut() {
            Some(newest) => newest.snapshot = Some(snapshot),
            None => self.checkpoints.write(snapshot),
        }
    }

    fn handle_arrival(&mut self) {
        let (catalog, replicas) =
            (self.tenure.context.metadata.catalog(), self.tenure.orders.borrow().settings.replicas);
        while let Some(publish) = self.tenure.inbox.peek() {
            let has_room =
                publish.uses_reserve || !catalog.is_too_full_for(replicas, publish.batch.size_bytes() as u64);
            if has_room {
                self.writer.set_dead_letters(publish.uses_reserve);
            }
            if has_room && !self.writer.is_writable() {
                self.writer.open();
                self.refuse_at = Some(Instant::now() + timing::OPEN_PATIENCE);
                return;
            }
            match self.tenure.inbox.take() {
                Some(request) if has_room => self.accept(request),
                refused => {
                    refused.into_iter().for_each(|request| drop(request.answer.send(Err(Error::cluster_full()))))
                }
            }
        }
    }

    /// The bookies had less room than the catalog said. A log state cannot take entries back, so the logs are sealed.
    fn handle_refused(&mut self) {
        let waiting = self.unconfirmed.drain(..).flat_map(|entry| entry.waiting).filter_map(|waiting| waiting.answer);
        let answers = waiting.map(|(answer, _)| answer).chain(self.awaiting_one.drain(..).map(|(_, answer, _)| answer));
        answers.for_each(|answer| drop(answer.send(Err(Error::cluster_full()))));
        (self.is_ahead_of_log, self.refuse_at) = (true, None);
        self.writer.close();
    }

    fn refuse_waiting(&mut self, cause: impl std::fmt::Display) {
        self.refuse_at = None;
        self.tenure.inbox.refuse_all(&Error::unavailable(format!("no segment can be opened: {cause}; try again")));
    }

    fn accept(&mut self, Request { publish, admission, answer }: Request) {
        let published = match self.write_if_fresh(&publish, &admission) {
            Ok(published) => published,
            Err(error) => {
                // What is in the way may have gone since the last checkpoint, and a refusal causes no further one.
                if error.code == ErrorCode::Overloaded && publish.offer.transaction.is_some() {
                    self.forget_passed();
                }
                return drop(answer.send(Err(error)));
            }
        };
        publish.go_ahead.give();

        let written_count = self.confirmed_count + self.unconfirmed.len() as u64;
        let Some(newest) = self.unconfirmed.back_mut() else { return drop(answer.send(Ok(published))) };
        let mut on_confirmation = None;
        match publish.acks {
            Acks::None => drop(answer.send(Ok(published))),
            Acks::One if published.duplicates.is_empty() => {
                self.awaiting_one.push_back((written_count, answer, published))
            }
            // A duplicate is answered only once its original is confirmed, which is no later than the newest entry.
            Acks::One | Acks::Majority => on_confirmation = Some((answer, published)),
        }
        newest.waiting.push(Waiting { _publish: publish, _admission: admission, answer: on_confirmation });
    }

    fn write_if_fresh(&mut self, publish: &Publish, admission: &Admission) -> Result<Published> {
        assert!(!self.is_ahead_of_log, "duplicates are judged by what the log holds");
        let now = self.forget();
        if let Some(gap) = self.log_state.gap_before(&publish.offer, now.wall) {
            self.write(gap, &Offer::default(), None, now);
        }
        let mut published = match self.log_state.screen(&publish.offer, publish.elsewhere.get())? {
            Verdict::Known(published) => return Ok(published),
            Verdict::Fresh(published) => published,
        };
        let transactions = self.log_state.transaction_fields(&publish.offer, publish.joined.get().copied())?;
        // Only now, so that a batch that was stored before the topic grew is never told to go elsewhere too.
        let orders = *self.tenure.orders.borrow();
        orders.check_routing(publish.routed_by)?;
        // A dead letter or a copy was taken once, and stays as it was. A marker is no message.
        if !publish.uses_reserve && !publish.offer.is_private && publish.offer.placement.is_none() {
            publish.offer.check(&orders.settings, now.wall)?;
            published.append_time = orders.settings.append_time.then_some(now.wall);
        }
        self.log_state.check_room(&publish.offer, published.duplicates.len(), self.share.shortage())?;
        admission.check(&published)?;

        let filtered;
        let (batch, kept) = if published.duplicates.is_empty() {
            (Some(publish.batch.clone()), &publish.offer)
        } else {
            let batch = publish.batch.retain(|index| !published.place(index).duplicate)?;
            filtered =
                batch.as_ref().map_or(Ok(Offer::default()), |it| Offer::of_stored(it, publish.offer.is_private))?;
            (batch, &filtered)
        };
        let dated = published.append_time.map(|time| kept.dated(time));
        let batch = batch.map(|batch| published.append_time.into_iter().fold(batch, Batch::appended_at));
        let contents = Contents {
            transactions,
            ..self.log_state.contents(&publish.offer, dated.as_ref().unwrap_or(kept), now.wall)
        };
        assert_eq!(contents.first_offset, published.first_offset, "a batch is stored where its answer says");
        assert_eq!(kept.count as usize + published.duplicates.len(), publish.offer.count as usize, "none is left out");
        self.write(contents, kept, batch, now);
        Ok(published)
    }

    fn write(&mut self, contents: Contents, kept: &Offer, batch: Option<Batch>, now: Now) {
        let payload = batch.clone().map_or_else(Bytes::new, Bytes::from);
        self.log_state.record(&contents, kept, now.steady);
        self.share.resize(self.log_state.size());
        let is_due = self.checkpoints.is_due_after(&contents, payload.len(), self.log_state.fills_a_page());
        if is_due && contents.transactions.is_some() {
            self.forget_passed();
        }
        let snapshot = is_due.then(|| self.log_state.snapshot(now));
        self.writer.append(contents, payload);
        self.unconfirmed.push_back(Unconfirmed { batch, waiting: Vec::with_capacity(1), snapshot });
    }

    fn handle_event(&mut self, event: Event) -> Result<(), Ending> {
        match event {
            Event::Writable => (self.refuse_at, self.unreachable_since) = (None, None),
            Event::Unwritable(PlacementError::Full) => {
                (self.refuse_at, self.unreachable_since) = (None, None);
                self.tenure.inbox.refuse_all(&Error::cluster_full());
            }
            Event::Unwritable(cause) => {
                self.refuse_waiting(cause);
                if cause != PlacementError::Unreachable {
                    self.unreachable_since = None;
                } else if self.unreachable_since.get_or_insert_with(Instant::now).elapsed() >= GIVE_UP_AFTER {
                    return Err(Ending::Failed(cause.to_string()));
                }
            }
            Event::Flushed(count) => {
                while let Some((_, answer, published)) = self.awaiting_one.pop_front_if(|(needed, ..)| *needed <= count)
                {
                    drop(answer.send(Ok(published)));
                }
            }
            Event::Confirmed(entry) => self.handle_confirmed(&entry),
            Event::Refused => self.handle_refused(),
            Event::Stopped(stopped) => return Err(stopped.into()),
        }
        Ok(())
    }

    /// Readers are shown the entry before its producer is answered, so that it can read what it has written.
    fn handle_confirmed(&mut self, entry: &Entry) {
        let Tenure { context, record, tail, .. } = &self.tenure;
        let Unconfirmed { batch, waiting, snapshot } = self.unconfirmed.pop_front().expect("it was written");
        self.confirmed_count += 1;
        let Contents { first_offset, next_offset, appended_at, is_private, .. } = entry.header.contents;
        let count = batch.as_ref().map_or(0, Batch::message_count);
        let is_theirs = next_offset - first_offset == u64::from(count) || entry.header.contents.role() == Role::Gap;
        assert!(is_theirs, "the entry is the one that these publishes wait for");
        let published = batch.as_ref().filter(|it| !it.is_marker() && !is_private).map(Batch::size_bytes);
        if let Some(batch) = batch {
            context.metrics.confirmed_messages.inc_by(if batch.is_marker() { 0 } else { count.into() });
            context.metrics.confirmed_bytes.inc_by(batch.size_bytes() as u64);
            if !is_private {
                context.cache.insert((record.id, record.epoch), StoredBatch { first_offset, batch }, appended_at);
            }
        }
        tail.send_modify(|tail| {
            let tail = tail.as_mut().expect("set after the take-over");
            tail.handle_confirmed(&entry.header, || context.metadata.catalog());
            if let Some(size_bytes) = published {
                tail.messages.add(appended_at, count.into());
                tail.bytes.add(appended_at, size_bytes as u64);
            }
        });
        for (answer, published) in waiting.into_iter().filter_map(|waiting| waiting.answer) {
            drop(answer.send(Ok(published)));
        }
        if entry.header.contents.role().is_marker() {
            self.checkpoints.handle_stable(tail.borrow().as_ref().expect("set after the take-over").stable());
        }
        self.checkpoints.handle_confirmed(&entry.header, snapshot);
    }
}

fn roll_policy(Orders { settings, segment_bytes, seal_before, .. }: Orders) -> RollPolicy {
    RollPolicy {
        replicas: settings.replicas as usize,
        segment_bytes,
        segment_age: settings.roll_age(),
        seal_before,
        give_up_after: Some(timing::WRITER_PATIENCE),
    }
}
