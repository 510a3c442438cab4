//! Writes a partition's ledger to its state log now and then, and loads it for a new owner.
//!
//! A checkpoint only shortens the next take-over: the message log is the truth. So it is written after the entry
//! that it covers has been confirmed, no publish waits for it, and a crash in between costs only time.

use std::time::Duration;

use bookkeeper_lite::{Event, LogWriter, ReadFrom, ReadLimits, RollPolicy, Stopped, last_seal};
use tidelog_env::Task;
use tidelog_metadata::{Catalog, Command, MetadataClient, Partition, Segment};
use tidelog_proto::batch::Batch;
use tidelog_proto::entry::{Contents, Entry, EntryHeader};
use tidelog_proto::{EntryId, Epoch, Error, ErrorCode, LogKind, PartitionId, Result, SegmentId, TopicSettings};

use tokio::time::timeout;

use super::Context;
use super::owner::Ending;
use crate::ledger::{Ledger, LogPosition, Offer, Snapshot};

/// A checkpoint is due when a new owner would have this much to read: some 2,000 headers, or 8 segments.
const DUE_BYTES: u64 = 256 << 10;

/// What reading one more header, and one more segment, costs a new owner, in bytes that would take as long.
const ENTRY_COST_BYTES: u64 = 128;
const SEGMENT_COST_BYTES: u64 = 32 << 10;

/// A large ledger is written less often, so that checkpoints add about an eighth to the bytes written, at most.
const DUE_PER_CHECKPOINT_BYTE: u64 = 8;

/// State segments are small, because all but the newest checkpoint in them is dead weight.
const STATE_SEGMENT_BYTES: u64 = 1 << 20;

/// Publishes wait for a hand-over, so after this long the next owner is left to seal the state log.
const CLOSE_PATIENCE: Duration = Duration::from_millis(200);

const REPLAY_LIMITS: ReadLimits = ReadLimits::bytes(1 << 20);

/// What a new owner would have to read on top of the last checkpoint.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Debt {
    replay_bytes: u64,
    checkpoint_bytes: u64,
}

impl Debt {
    /// Payloads that are not read count a little too: they spread the headers over a bookie's extents.
    fn add_entry(&mut self, contents: &Contents, payload_bytes: usize) {
        self.replay_bytes += ENTRY_COST_BYTES + payload_bytes as u64 / if contents.has_ids { 1 } else { 1024 };
    }
}

pub(super) struct Checkpoints {
    writer: LogWriter,
    metadata: MetadataClient,
    epoch: Epoch,
    debt: Debt,
    /// A snapshot has been taken, and its checkpoint is not confirmed yet.
    under_way: bool,
    trimming: Option<Task>,
}

impl Checkpoints {
    pub(super) fn new(context: &Context, record: &Partition, settings: TopicSettings, debt: Debt) -> Self {
        let covered = last_seal(&context.metadata.catalog(), record.id, LogKind::State);
        let covered = covered.map_or(record.start, |seal| seal.next_offset);
        Self {
            writer: LogWriter::new(&context.bookies, record, LogKind::State, covered, roll_policy(settings)),
            metadata: context.metadata.clone(),
            epoch: record.epoch,
            debt,
            under_way: false,
            trimming: None,
        }
    }

    pub(super) fn review(&mut self, settings: TopicSettings) {
        self.writer.review(roll_policy(settings));
    }

    /// Counts an entry that is being written, and tells whether to take a snapshot as of it.
    pub(super) fn is_due_after(&mut self, contents: &Contents, payload_bytes: usize) -> bool {
        self.debt.add_entry(contents, payload_bytes);
        let due = !self.under_way
            && self.debt.replay_bytes >= DUE_BYTES.max(DUE_PER_CHECKPOINT_BYTE * self.debt.checkpoint_bytes);
        if due {
            (self.under_way, self.debt.replay_bytes) = (true, 0);
        }
        due
    }

    /// An entry of the message log has been confirmed, with the snapshot that was taken as of it, if one was.
    pub(super) fn handle_confirmed(&mut self, header: &EntryHeader, snapshot: Option<Snapshot>) {
        if header.entry == EntryId(0) {
            self.debt.replay_bytes += SEGMENT_COST_BYTES;
        }
        let Some(snapshot) = snapshot else { return };
        let checkpoint = snapshot.encode(LogPosition { segment: header.segment.number, entry: header.entry + 1 });
        self.debt.checkpoint_bytes = checkpoint.len() as u64;
        let Contents { next_offset, latest_timestamp, appended_at, .. } = header.contents;
        let contents =
            Contents { first_offset: next_offset, next_offset, latest_timestamp, appended_at, ..Contents::default() };
        self.writer.append(contents, checkpoint);
    }

    /// Drives the state log until its writer stops. Safe to cancel.
    pub(super) async fn run(&mut self) -> Stopped {
        loop {
            match self.writer.next_event().await {
                Event::Confirmed(checkpoint) => {
                    self.under_way = false;
                    self.trim_before(checkpoint.header.segment);
                }
                Event::Stopped(stopped) => return stopped,
                Event::Writable | Event::Unwritable(_) | Event::Flushed(_) => {}
            }
        }
    }

    /// Seals the state log, so that the next owner has nothing to recover.
    pub(super) async fn close(mut self) -> Ending {
        self.writer.close();
        timeout(CLOSE_PATIENCE, self.run()).await.map_or(Ending::HandedOver, Ending::from)
    }

    /// Older state segments may go once a checkpoint in `keep` is confirmed. If this fails, the next one does it.
    fn trim_before(&mut self, keep: SegmentId) {
        if self.metadata.catalog().log(keep.partition, keep.log).next().is_some_and(|oldest| oldest.id < keep) {
            let (metadata, command) = (self.metadata.clone(), Command::TrimState { keep, epoch: self.epoch });
            self.trimming = Some(tidelog_env::spawn(async move { drop(metadata.propose(command).await) }));
        }
    }
}

fn roll_policy(settings: TopicSettings) -> RollPolicy {
    RollPolicy {
        replicas: settings.replicas as usize,
        segment_bytes: STATE_SEGMENT_BYTES,
        segment_age: settings.segment_age,
        // A checkpoint that waits, for metadata or for disk space, must not cost the partition its owner.
        give_up_after: None,
    }
}

/// A ledger as of the end of the message log.
#[derive(Default)]
pub(super) struct Loaded {
    pub(super) ledger: Ledger,
    pub(super) debt: Debt,
}

/// Reads the last checkpoint and the entry headers after it. Both logs have been recovered, so all is sealed.
pub(super) async fn load(context: &Context, partition: PartitionId) -> Result<Loaded> {
    let catalog = context.metadata.catalog();
    let (mut loaded, mut from) = (Loaded::default(), LogPosition::default());
    if let Some(checkpoint) = last_checkpoint(context, &catalog, partition).await? {
        (loaded.ledger, from) = Ledger::decode(&checkpoint.payload)?;
        loaded.debt.checkpoint_bytes = checkpoint.payload.len() as u64;
    }
    let first = SegmentId { partition, log: LogKind::Messages, number: from.segment };
    for segment in catalog.log_from(first).collect::<Vec<_>>() {
        loaded.replay(context, segment, if segment.id == first { from.entry } else { EntryId(0) }).await?;
    }
    match last_seal(&catalog, partition, LogKind::Messages) {
        Some(seal) => loaded.ledger.continue_at(seal.next_offset, seal.latest_timestamp),
        None => loaded
            .ledger
            .continue_at(catalog.partition(partition).map(|p| p.start).unwrap_or_default(), Default::default()),
    }
    Ok(loaded)
}

async fn last_checkpoint(context: &Context, catalog: &Catalog, partition: PartitionId) -> Result<Option<Entry>> {
    let Some(segment @ Segment { seal: Some(seal), .. }) = catalog.log(partition, LogKind::State).next_back() else {
        return Ok(None);
    };
    let last = ReadFrom::Entry(EntryId(seal.end.0 - 1));
    match context.bookies.read_entries(segment, last, seal.end, ReadLimits::ONE).await.map_err(Error::from) {
        Err(error) if error.code == ErrorCode::DataDamaged => {
            tracing::warn!(%error, "the checkpoint is damaged, so the whole log is replayed");
            Ok(None)
        }
        read => Ok(read?.pop()),
    }
}

impl Loaded {
    async fn replay(&mut self, context: &Context, segment: &Segment, mut next: EntryId) -> Result<()> {
        let end = segment.seal.map(|seal| seal.end).unwrap_or_default();
        self.debt.replay_bytes += SEGMENT_COST_BYTES;
        while next < end {
            let headers = context.bookies.read_headers(segment, ReadFrom::Entry(next), end, REPLAY_LIMITS).await?;
            let page = next;
            next += headers.len() as u64;
            // Ids are in the payloads. One read from the first entry with ids to the last beats one for each run of them.
            let first = headers.iter().position(|header| header.contents.has_ids).unwrap_or(headers.len());
            let after = headers.iter().rposition(|header| header.contents.has_ids).map_or(first, |last| last + 1);
            headers[..first].iter().for_each(|header| self.record(header, &Offer::default()));
            self.replay_ids(context, segment, page + first as u64, page + after as u64).await?;
            headers[after..].iter().for_each(|header| self.record(header, &Offer::default()));
        }
        Ok(())
    }

    async fn replay_ids(
        &mut self,
        context: &Context,
        segment: &Segment,
        mut next: EntryId,
        end: EntryId,
    ) -> Result<()> {
        while next < end {
            for entry in context.bookies.read_entries(segment, ReadFrom::Entry(next), end, REPLAY_LIMITS).await? {
                let has_ids = entry.header.contents.has_ids;
                let stored = if has_ids { Offer::of_stored(&Batch::parse(entry.payload)?)? } else { Offer::default() };
                self.record(&entry.header, &stored);
                self.ledger.forget(entry.header.contents.appended_at, context.ledger_capacity());
                next += 1;
            }
        }
        Ok(())
    }

    fn record(&mut self, header: &EntryHeader, stored: &Offer) {
        self.ledger.record(&header.contents, stored);
        self.debt.add_entry(&header.contents, header.payload_bytes());
    }
}
