//! The journal of a state machine: a log on the bookies that only a partition's present owner can write.
//!
//! A checkpoint holds the machine's whole state. A new owner reads the last one and replays what came after it, and all
//! before it is trimmed. The next is written when that replay would take too long: see [`ReplayCost`].
//!
//! A machine whose changes are stored elsewhere writes only checkpoints, as the log state does with the message log. Any
//! other, such as the queues, keeps them in a [`ChangeLog`], and has callers wait for them in [`Rounds`].

mod changes;
mod rounds;

use std::ops::Range;

use bookkeeper_lite::{Bookies, Event, LogWriter, ReadFrom, ReadLimits, RollPolicy};
use bytes::Bytes;
use tidelog_env::Task;
use tidelog_metadata::{Command, MetadataClient, Partition, Segment};
use tidelog_proto::entry::{Contents, Entry, EntryHeader};
use tidelog_proto::{EntryId, Epoch, LogKind, Offset, Result};

pub(crate) use self::changes::{ChangeLog, load, replay_for_fuzzing};
pub(crate) use self::rounds::Rounds;

/// What a new owner would have to read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReplayCost {
    pub(crate) checkpoint_bytes: u64,
    /// On top of that. Work other than reading counts as the bytes that would take as long.
    pub(crate) replay_bytes: u64,
}

impl ReplayCost {
    /// Whether to write a checkpoint. A large one is written less often, so that it adds one part in `ratio` at most.
    pub(crate) fn is_due(&self, least_bytes: u64, ratio: u64) -> bool {
        self.replay_bytes >= least_bytes.max(ratio * self.checkpoint_bytes)
    }
}

/// The writing end of a journal, for one epoch.
pub(crate) struct Journal {
    writer: LogWriter,
    metadata: MetadataClient,
    epoch: Epoch,
    trimming: Option<Task>,
}

impl Journal {
    /// Goes on at the `end` of a log that has been recovered.
    pub(crate) fn open(
        bookies: &Bookies,
        metadata: &MetadataClient,
        record: &Partition,
        log: LogKind,
        end: Offset,
        policy: RollPolicy,
    ) -> Self {
        let writer = LogWriter::new(bookies, record, log, end, policy);
        Self { writer, metadata: metadata.clone(), epoch: record.epoch, trimming: None }
    }

    pub(crate) fn review(&mut self, policy: RollPolicy) {
        self.writer.review(policy);
    }

    pub(crate) fn append(&mut self, contents: Contents, payload: Bytes) {
        self.writer.append(contents, payload);
    }

    /// Drives the log. Safe to cancel.
    pub(crate) async fn next_event(&mut self) -> Event {
        self.writer.next_event().await
    }

    /// Whether the log is sealed, and metadata has been told of its last checkpoint.
    pub(crate) fn is_idle(&self) -> bool {
        self.writer.is_idle() && self.trimming.as_ref().is_none_or(|task| task.is_finished())
    }

    /// Seals the log once all is confirmed, so that the next owner has nothing to recover.
    pub(crate) fn close(&mut self) {
        self.writer.close();
    }

    /// Tells metadata of a confirmed checkpoint that begins with the entry `first`, if that frees anything: the journal's
    /// segments before it, unless it needs those from `keep_from` on, or the message segments below `covered`.
    pub(crate) fn trim(&mut self, first: &EntryHeader, keep_from: Option<u64>, covered: u64) {
        let (catalog, &EntryHeader { segment, entry, .. }) = (self.metadata.catalog(), first);
        let covers_more = catalog.partition(segment.partition).is_some_and(|found| found.upkeep.covered < covered);
        let oldest = catalog.log(segment.partition, segment.log).next();
        if covers_more || oldest.is_some_and(|oldest| oldest.id.number < keep_from.unwrap_or(segment.number)) {
            let command = Command::RecordCheckpoint { segment, entry, covered, keep_from, epoch: self.epoch };
            let metadata = self.metadata.clone();
            self.trimming =
                Some(tidelog_env::spawn(async move { drop(metadata.propose_until_decided(command).await) }));
        }
    }
}

/// Gives `each` some entries of a sealed segment, in order.
pub(crate) async fn replay(
    bookies: &Bookies,
    segment: &Segment,
    Range { start: mut next, end }: Range<EntryId>,
    limits: ReadLimits,
    mut each: impl FnMut(Entry) -> Result<()>,
) -> Result<()> {
    while next < end {
        for entry in bookies.read_entries(segment, ReadFrom::Entry(next), end, limits).await? {
            assert_eq!(entry.header.entry, next, "a sealed segment has no gaps");
            each(entry)?;
            next += 1;
        }
    }
    Ok(())
}
