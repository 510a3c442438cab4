//! Writes a partition's log state to its state log now and then.
//!
//! The message log is the truth. A checkpoint shortens the next take-over, and lets the segments that it covers leave
//! the bookies. So it is written after the entry that it covers has been confirmed, no publish waits for it, and a
//! crash in between costs only time.
//!
//! A segment with an open transaction is not covered, so all that is tiered or removed lies before the stable offset.

use std::time::Duration;

use bookkeeper_lite::{Event, RollPolicy, Stopped, log_end};
use tidelog_metadata::{MetadataClient, Partition};
use tidelog_proto::entry::{Contents, Entry, EntryHeader};
use tidelog_proto::{EntryId, LogKind, Offset, PartitionId, Timestamp, TopicSettings};
use tokio::time::{Instant, sleep_until, timeout};

use super::Context;
use super::owner::Ending;
use crate::journal::{Journal, ReplayCost};
use crate::log_state::{LogPosition, Page, Snapshot};

/// A checkpoint is due when a new owner would have this much to read: some 2,000 headers, or 8 segments.
const DUE_BYTES: u64 = 256 << 10;

/// What reading one more header, and one more segment, costs a new owner, in bytes that would take as long.
const ENTRY_COST_BYTES: u64 = 128;
const SEGMENT_COST_BYTES: u64 = 32 << 10;

/// A large log state is written less often, so that checkpoints add about an eighth to the bytes written, at most.
const DUE_PER_CHECKPOINT_BYTE: u64 = 8;

/// A seal gets a checkpoint no sooner than this after the last one, and later still if the log state is large.
const COVER_GAP: Duration = Duration::from_millis(200);
const COVER_BYTES_PER_SECOND: f64 = 4e6;

/// State segments are small, because all but the newest checkpoint in them is dead weight.
const STATE_SEGMENT_BYTES: u64 = 1 << 20;

/// And short-lived, because a take-over has to recover one that is open.
const STATE_SEGMENT_AGE: Duration = Duration::from_secs(2);

/// Publishes wait for a hand-over, so after this long the next owner is left to seal the state log.
const CLOSE_PATIENCE: Duration = Duration::from_millis(200);

/// How long the state log may take to be sealed when the partition is to stay. After that it is given up.
const SEAL_PATIENCE: Duration = Duration::from_secs(2);

/// After bookies have had no room for a checkpoint. A later one may be smaller, since ids and producers expire.
const REFUSAL_PAUSE: Duration = Duration::from_secs(2);

/// What a new owner would have to read on top of the last checkpoint.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Debt {
    pub(super) cost: ReplayCost,
    /// The last checkpoint needs earlier ones, or is a page itself.
    pub(super) holds_pages: bool,
}

impl Debt {
    /// Payloads that are not read count a little too: they spread the headers over a bookie's extents.
    pub(super) fn add_entry(&mut self, contents: &Contents, payload_bytes: usize) {
        self.cost.replay_bytes += ENTRY_COST_BYTES + payload_bytes as u64 / if contents.has_ids { 1 } else { 1024 };
    }

    pub(super) fn add_segment(&mut self) {
        self.cost.replay_bytes += SEGMENT_COST_BYTES;
    }
}

/// What the state log needs of the log state.
pub(super) enum Need {
    Snapshot,
    /// To be told that a checkpoint has become a page.
    Notice(Page),
}

pub(super) struct Checkpoints {
    partition: PartitionId,
    metadata: MetadataClient,
    journal: Journal,
    debt: Debt,
    /// The end of the confirmed entries, with the offset there.
    confirmed: (LogPosition, Offset),
    /// A snapshot has been taken, and its checkpoint is not confirmed yet.
    under_way: bool,
    /// The last checkpoint that was written covers the segments below this number.
    covered: u64,
    /// Unless a transaction was open in them: then the number of its first segment, and its first offset.
    held_back: Option<(u64, Offset)>,
    /// Of that checkpoint: the oldest segment with a page that it names, and its last id if it becomes a page itself.
    pages_from: Option<u64>,
    page_through: Option<(Offset, Timestamp)>,
    /// Its pages have expired, and take space until there is another checkpoint.
    is_outdated: bool,
    /// A sealed segment that waits for a checkpoint.
    uncovered: Option<u64>,
    rested_at: Instant,
}

impl Checkpoints {
    pub(super) fn new(
        context: &Context,
        record: &Partition,
        end: Offset,
        settings: TopicSettings,
        debt: Debt,
        cover_from: Instant,
    ) -> Self {
        let (state_end, policy) = (log_end(&context.metadata.catalog(), record, LogKind::State), roll_policy(settings));
        Self {
            journal: Journal::open(&context.bookies, &context.metadata, record, LogKind::State, state_end, policy),
            debt,
            confirmed: (LogPosition::start_of(record.next_segment(LogKind::Messages).number), end),
            under_way: false,
            covered: 0,
            held_back: None,
            partition: record.id,
            metadata: context.metadata.clone(),
            pages_from: None,
            page_through: None,
            is_outdated: false,
            uncovered: None,
            rested_at: cover_from,
        }
    }

    pub(super) fn review(&mut self, settings: TopicSettings, uncovered: Option<u64>) {
        self.journal.review(roll_policy(settings));
        self.uncovered = uncovered;
    }

    /// Whether no checkpoint is wanted or under way, and none will be until there are more messages.
    pub(super) fn is_idle(&self) -> bool {
        !self.under_way && !self.debt.holds_pages && self.uncovered.is_none() && self.journal.is_idle()
    }

    pub(super) fn holds_pages(&self) -> bool {
        self.debt.holds_pages && !self.is_outdated
    }

    /// The log state has no pages. If the last checkpoint has, another is written.
    pub(super) fn release_pages(&mut self) {
        self.is_outdated |= self.debt.holds_pages && !self.under_way;
    }

    /// Counts an entry that is being written, and tells whether to take a snapshot as of it.
    pub(super) fn is_due_after(&mut self, contents: &Contents, payload_bytes: usize, fills_a_page: bool) -> bool {
        self.debt.add_entry(contents, payload_bytes);

        let due = !self.under_way && (fills_a_page || self.debt.cost.is_due(DUE_BYTES, DUE_PER_CHECKPOINT_BYTE));
        if due {
            (self.under_way, self.debt.cost.replay_bytes) = (true, 0);
        }
        due
    }

    /// An entry of the message log has been confirmed, with the snapshot that was taken as of it, if one was.
    pub(super) fn handle_confirmed(&mut self, header: &EntryHeader, snapshot: Option<Snapshot>) {
        if header.entry == EntryId(0) {
            self.debt.add_segment();
        }
        self.confirmed =
            (LogPosition { segment: header.segment.number, entry: header.entry + 1 }, header.contents.next_offset);
        snapshot.into_iter().for_each(|snapshot| self.write(snapshot));
    }

    /// A marker has been confirmed. If the last checkpoint was held back by its transaction, another covers more.
    pub(super) fn handle_stable(&mut self, stable: Offset) {
        if let Some((number, _)) = self.held_back.take_if(|(_, first)| *first < stable) {
            self.covered = self.covered.min(number);
        }
    }

    /// The number of the segment that has this offset, or of an earlier one.
    fn segment_with(&self, offset: Offset) -> u64 {
        let catalog = self.metadata.catalog();
        let sealed = catalog.first_sealed(self.partition, LogKind::Messages, |seal| seal.next_offset > offset);
        let open = || catalog.log(self.partition, LogKind::Messages).rev().take_while(|it| it.seal.is_none()).last();
        sealed.or_else(open).map_or(0, |segment| segment.id.number)
    }

    /// Writes a snapshot of the log state as of the last confirmed entry.
    pub(super) fn write(&mut self, snapshot: Snapshot) {
        let (position, offset) = self.confirmed;
        // A segment is sealed at its last confirmed entry, so this covers the whole of it.
        let position = position.max(LogPosition::start_of(self.uncovered.map_or(0, |number| number + 1)));
        (self.pages_from, self.page_through, self.is_outdated) = (snapshot.pages_from(), snapshot.page_through, false);
        self.held_back = snapshot.unstable_from.map(|first| (self.segment_with(first), first));
        let checkpoint = snapshot.encode(position);
        (self.covered, self.debt.cost.checkpoint_bytes) = (position.segment, checkpoint.len() as u64);
        self.rested_at =
            Instant::now() + COVER_GAP + Duration::from_secs_f64(checkpoint.len() as f64 / COVER_BYTES_PER_SECOND);
        self.journal.append(Contents { first_offset: offset, next_offset: offset, ..Contents::default() }, checkpoint);
    }

    /// Drives the state log until it needs something of the log state, or the writer stops. Safe to cancel.
    pub(super) async fn run(&mut self) -> Result<Need, Stopped> {
        loop {
            let is_wanted = !self.under_way && (self.is_outdated || self.uncovered >= Some(self.covered));
            let rested_at = self.rested_at;
            tokio::select! {
                biased;
                event = self.journal.next_event() => match event {
                    Event::Confirmed(Entry { header, .. }) => {
                        self.under_way = false;
                        let covered = self.held_back.map_or(self.covered, |(number, _)| number.min(self.covered));
                        self.journal.trim(&header, self.pages_from, covered);
                        self.debt.holds_pages = self.pages_from.is_some() || self.page_through.is_some();
                        if let Some(last) = self.page_through.take() {
                            let at = LogPosition { segment: header.segment.number, entry: header.entry };
                            return Ok(Need::Notice(Page { at, last }));
                        }
                    }
                    Event::Refused => {
                        (self.under_way, self.covered, self.rested_at) = (false, 0, Instant::now() + REFUSAL_PAUSE);
                    }
                    Event::Stopped(stopped) => return Err(stopped),
                    Event::Writable | Event::Unwritable(_) | Event::Flushed(_) => {}
                },
                () = async { sleep_until(rested_at).await }, if is_wanted => {
                    (self.under_way, self.debt.cost.replay_bytes) = (true, 0);
                    return Ok(Need::Snapshot);
                }
            }
        }
    }

    /// Seals the state log, so that the next owner has nothing to recover.
    pub(super) async fn close(self) -> Ending {
        self.stop_within(CLOSE_PATIENCE).await.map_or(Ending::HandedOver, Ending::from)
    }

    /// Seals the state log, so that this owner can load the log state again.
    pub(super) async fn seal(self) -> Result<(), Ending> {
        match self.stop_within(SEAL_PATIENCE).await {
            Some(Stopped::Closed) => Ok(()),
            Some(stopped) => Err(stopped.into()),
            None => Err(Ending::Failed("its state log cannot be sealed".to_owned())),
        }
    }

    async fn stop_within(mut self, patience: Duration) -> Option<Stopped> {
        (self.uncovered, self.page_through, self.is_outdated) = (None, None, false);
        self.journal.close();
        timeout(patience, self.run()).await.ok().and_then(Result::err)
    }
}

fn roll_policy(settings: TopicSettings) -> RollPolicy {
    RollPolicy {
        replicas: settings.replicas as usize,
        segment_bytes: STATE_SEGMENT_BYTES,
        segment_age: STATE_SEGMENT_AGE,
        seal_before: 0,
        // A checkpoint that waits, for metadata or for disk space, must not cost the partition its owner.
        give_up_after: None,
    }
}
