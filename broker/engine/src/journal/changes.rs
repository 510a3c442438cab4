//! A journal that holds a machine's changes between its checkpoints: the format, writing it, and reading it back.
//!
//! ```text
//! 0  format version  u8  1
//! 1  kind            u8  0: changes; 1: a part of a checkpoint; 2: a checkpoint's last part
//! 2  records in protobuf, such as tidelog.state.v1.QueueRecords, or a part of that
//! ```
//!
//! An entry's offset is its number in the log. Its `latest_timestamp` is no time: it is the number, counted from 1, of
//! the first entry of the last checkpoint that is complete with it. So the last seal tells a new owner where to start.

use std::collections::VecDeque;
use std::time::Duration;

use bookkeeper_lite::{Bookies, ReadLimits, RollPolicy, last_seal};
use bytes::{Buf, Bytes};
use prost::Message;
use tidelog_metadata::Catalog;
use tidelog_proto::entry::{Contents, Entry, EntryHeader};
use tidelog_proto::{EntryId, Error, ErrorCode, LogKind, Offset, PartitionId, Result, Timestamp};

use super::{Journal, ReplayCost};
use crate::timing;

const VERSION: u8 = 1;
const CHANGES: u8 = 0;
const PART: u8 = 1;
const LAST_PART: u8 = 2;

const PART_BYTES: usize = 1 << 20;

/// Changes take one entry, which must fit in a call to a bookie. A checkpoint, which has parts, stands in for larger ones.
const CHANGES_BYTES: usize = 8 << 20;

/// A checkpoint is due when a new owner would have this much to replay, or twice the last checkpoint if that is more.
const DUE_BYTES: u64 = 128 << 10;

/// What replaying an entry, and reading a message again, cost in bytes that would take as long.
const ENTRY_COST_BYTES: u64 = 256;
const READ_BYTES_PER_COST: u64 = 256;

/// Small, because all before the newest checkpoint is dead weight.
const SEGMENT_BYTES: u64 = 1 << 20;

/// While a segment is open, its machines need no metadata.
const SEGMENT_AGE: Duration = Duration::from_secs(600);

/// Further changes wait, and share one entry.
const ENTRIES_IN_FLIGHT: usize = 2;

/// Where a log has got to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    pub(crate) next: Offset,
    /// As in `latest_timestamp`.
    checkpoint: i64,
    cost: ReplayCost,
    /// The next round is to be a checkpoint, however little there is to replay.
    pub(crate) wants_checkpoint: bool,
}

impl Position {
    /// Counts messages that a new owner would have to read again.
    pub(crate) fn add_read(&mut self, size_bytes: u64) {
        self.cost.replay_bytes += size_bytes / READ_BYTES_PER_COST;
    }

    /// A size that the log is surely under once it has been trimmed to a checkpoint.
    pub(crate) fn trimmed_bytes(&self) -> u64 {
        2 * self.cost.checkpoint_bytes + 4 * ENTRY_COST_BYTES
    }

    /// The next round's records, and whether they are a checkpoint. `poll` is told whether to give whole ones.
    fn gather<Records: Message>(&self, poll: impl Fn(bool) -> Records) -> (Records, bool) {
        if !self.wants_checkpoint && !self.cost.is_due(DUE_BYTES, 2) {
            let changes = poll(false);
            if changes.encoded_len() <= CHANGES_BYTES {
                return (changes, false);
            }
        }
        (poll(true), true)
    }

    /// The next entries of the log.
    fn encode(&mut self, records: impl Message, is_checkpoint: bool) -> Vec<(Contents, Bytes)> {
        let (encoded, first) = (records.encode_to_vec(), self.next);
        let size_bytes = encoded.len() as u64;
        let mut parts: Vec<_> =
            encoded.chunks(if is_checkpoint { PART_BYTES } else { usize::MAX }).map(|part| (PART, part)).collect();
        let last = parts.pop().map_or(&[][..], |(_, part)| part);
        parts.push((if is_checkpoint { LAST_PART } else { CHANGES }, last));
        self.cost.replay_bytes += ENTRY_COST_BYTES + size_bytes;
        self.wants_checkpoint &= !is_checkpoint;
        let entry = |(kind, part): (u8, &[u8])| {
            if kind == LAST_PART {
                self.checkpoint = first.0 as i64 + 1;
                self.cost = ReplayCost { checkpoint_bytes: size_bytes, replay_bytes: 0 };
            }
            let first_offset = self.next;
            self.next += 1;
            let latest_timestamp = Timestamp(self.checkpoint);
            (
                Contents { first_offset, next_offset: self.next, latest_timestamp, ..Contents::default() },
                [&[VERSION, kind], part].concat().into(),
            )
        };
        parts.into_iter().map(entry).collect()
    }
}

/// The writing end of such a journal.
pub(crate) struct ChangeLog {
    pub(crate) journal: Journal,
    pub(crate) position: Position,
    /// For each entry, the last round that is confirmed with it.
    unconfirmed: VecDeque<Option<u64>>,
    /// The number of the first entry of the latest checkpoint, and that entry once it is confirmed.
    checkpoint_at: Option<Offset>,
    checkpoint: Option<EntryHeader>,
}

impl ChangeLog {
    pub(crate) fn new(journal: Journal, position: Position) -> Self {
        Self { journal, position, unconfirmed: VecDeque::new(), checkpoint_at: None, checkpoint: None }
    }

    /// How such a journal of this partition rolls.
    pub(crate) fn roll_policy(catalog: &Catalog, partition: PartitionId) -> Option<RollPolicy> {
        Some(RollPolicy {
            replicas: catalog.settings_of(partition)?.replicas as usize,
            segment_bytes: SEGMENT_BYTES,
            segment_age: SEGMENT_AGE,
            seal_before: catalog.partition(partition)?.upkeep.seal_queues_before,
            give_up_after: Some(timing::WRITER_PATIENCE),
        })
    }

    pub(crate) fn has_room(&self) -> bool {
        self.unconfirmed.len() < ENTRIES_IN_FLIGHT
    }

    /// Writes a round: the changes that `poll` gives, or whole records if it is told so. With `must_write`, that takes an
    /// entry even if there are none. Returns the round if it has nothing to wait for.
    pub(crate) fn write<Records: Message>(
        &mut self,
        round: u64,
        must_write: bool,
        poll: impl Fn(bool) -> Records,
    ) -> Option<u64> {
        assert!(self.unconfirmed.iter().flatten().all(|earlier| *earlier < round), "rounds are written in order");
        let (records, is_checkpoint) = self.position.gather(poll);
        if is_checkpoint || must_write || records.encoded_len() > 0 {
            self.checkpoint_at = is_checkpoint.then_some(self.position.next).or(self.checkpoint_at);
            for (contents, payload) in self.position.encode(records, is_checkpoint) {
                self.journal.append(contents, payload);
                self.unconfirmed.push_back(None);
            }
        }
        let Some(newest) = self.unconfirmed.back_mut() else { return Some(round) };
        *newest = Some(round);
        None
    }

    /// Trims the log if the entry completes a checkpoint. Returns the last round that is confirmed with it.
    pub(crate) fn handle_confirmed(&mut self, header: &EntryHeader) -> Option<u64> {
        if self.checkpoint_at == Some(header.contents.first_offset) {
            self.checkpoint = Some(header.clone());
        }
        let complete = u64::try_from(header.contents.latest_timestamp.0 - 1).ok().map(Offset);
        if let Some(first) = self.checkpoint.take_if(|first| Some(first.contents.first_offset) == complete) {
            self.journal.trim(&first, None, 0);
        }
        self.unconfirmed.pop_front().expect("only what has been written is confirmed")
    }
}

/// The records of a log that has been recovered, from its last checkpoint on, merged as protobuf does.
pub(crate) async fn load<Records: Message + Default>(
    bookies: &Bookies,
    catalog: &Catalog,
    partition: PartitionId,
    log: LogKind,
) -> Result<(Position, Records)> {
    let Some(last) = last_seal(catalog, partition, log) else { return Ok(Default::default()) };
    let mut replay =
        Replay::new(Position { next: last.next_offset, checkpoint: last.latest_timestamp.0, ..Position::default() });
    let sealed: Vec<_> = catalog.log(partition, log).filter_map(|segment| Some((segment, segment.seal?))).collect();
    for (segment, seal) in sealed {
        let entries = EntryId(replay.next.0.saturating_sub(seal.first_offset.0))..seal.end;
        let add = |entry: Entry| replay.add(entry.header.contents.first_offset, entry.payload);
        super::replay(bookies, segment, entries, ReadLimits::bytes(4 * PART_BYTES), add).await?;
    }
    Ok((replay.position, replay.records))
}

struct Replay<Records> {
    position: Position,
    next: Offset,
    /// The checkpoint's parts so far, until it is complete. Later parts are of one that never was.
    parts: Option<Vec<u8>>,
    records: Records,
}

impl<Records: Message + Default> Replay<Records> {
    fn new(position: Position) -> Self {
        let (next, parts) = (Offset(position.checkpoint.max(1) as u64 - 1), (position.checkpoint > 0).then(Vec::new));
        Self { position, next, parts, records: Records::default() }
    }

    fn add(&mut self, number: Offset, mut payload: Bytes) -> Result<()> {
        let unreadable =
            |why: String| Error::new(ErrorCode::DataDamaged, format!("a partition's journal is unreadable: {why}"));
        if std::mem::replace(&mut self.next, number + 1) != number {
            // After an accepted loss, what is left says nothing reliable. The machines start anew.
            (self.parts, self.records) = Default::default();
        }
        let encoded = match (payload.try_get_u8().ok(), payload.try_get_u8().ok(), &mut self.parts) {
            (Some(VERSION), Some(CHANGES), _) => {
                self.position.cost.replay_bytes += ENTRY_COST_BYTES + payload.len() as u64;
                payload
            }
            (Some(VERSION), Some(kind @ (PART | LAST_PART)), Some(parts)) => {
                parts.extend_from_slice(&payload);
                self.position.cost.checkpoint_bytes = parts.len() as u64;
                self.parts.take_if(|_| kind == LAST_PART).unwrap_or_default().into()
            }
            (Some(VERSION), Some(PART | LAST_PART), None) => Bytes::new(),
            (Some(VERSION), kind, _) => return Err(unreadable(format!("an entry is of the kind {kind:?}"))),
            (version, ..) => {
                let version = version.unwrap_or_default();
                return Err(unreadable(format!("it has format version {version}, and this release reads {VERSION}")));
            }
        };
        self.records.merge(encoded).map_err(|error| unreadable(error.to_string()))
    }
}

/// What replaying `bytes` gives: as one entry's payload, as its records alone, and as a run of short entries.
pub(crate) fn replay_for_fuzzing<Records: Message + Default>(bytes: &Bytes) -> [Records; 2] {
    let whole = [bytes.clone(), [&[VERSION, CHANGES], &bytes[..]].concat().into()];
    [0, 1].map(|checkpoint| {
        let mut replay = Replay::new(Position { checkpoint, ..Position::default() });
        let payloads = whole.iter().cloned().chain(bytes.chunks(64).map(|piece| bytes.slice_ref(piece)));
        (0..).map(Offset).zip(payloads).for_each(|(number, payload)| drop(replay.add(number, payload)));
        replay.records
    })
}

#[cfg(test)]
mod tests {
    use tidelog_proto::wire::state::v1::{QueueRecord, QueueRecords};

    use super::*;

    fn record(subscription: u64, size_bytes: usize) -> QueueRecords {
        QueueRecords {
            queues: vec![QueueRecord { subscription, settled: vec![1; size_bytes].into(), ..Default::default() }],
        }
    }

    fn replayed(log: &[(Contents, Bytes)]) -> Result<Vec<u64>> {
        let mut replay = Replay::<QueueRecords>::new(Position {
            checkpoint: log.last().unwrap().0.latest_timestamp.0,
            ..Position::default()
        });
        let first = replay.next;
        for (contents, payload) in log.iter().filter(|(contents, _)| contents.first_offset >= first) {
            replay.add(contents.first_offset, payload.clone())?;
        }
        Ok(replay.records.queues.iter().map(|record| record.subscription).collect())
    }

    /// Five entries: changes, a checkpoint in two parts, changes, and a part of a checkpoint that was never completed.
    #[test]
    fn version_1_keeps_opening() {
        let (mut stored, mut log) =
            (Bytes::from_static(include_bytes!("../../../fixtures/queue-log-v1.bin")), Vec::new());
        while !stored.is_empty() {
            let header = tidelog_proto::entry::EntryHeader::parse(&stored).unwrap();
            stored.advance(header.encoded().len());
            log.push((header.contents, stored.split_to(header.payload_bytes())));
        }
        assert_eq!([2, 3, 5].map(|entries| replayed(&log[..entries]).unwrap()), [vec![1], vec![2], vec![2, 3]]);
    }

    #[test]
    fn changes_too_large_for_one_entry_are_stored_as_a_checkpoint() {
        let write = |size_bytes| {
            let mut position = Position::default();
            let (records, is_checkpoint) = position.gather(|is_whole| record(1 + u64::from(is_whole), size_bytes));
            let log = position.encode(records, is_checkpoint);
            (log.len(), replayed(&log).unwrap())
        };
        assert_eq!([write(2 * PART_BYTES), write(CHANGES_BYTES)], [(1, vec![1]), (9, vec![2])]);
    }

    #[test]
    fn a_checkpoint_counts_only_once_its_last_part_is_there() {
        let mut position = Position::default();
        let rounds = [(1, 0, false), (2, 2 * PART_BYTES, true), (3, 0, false), (4, 2 * PART_BYTES, true)];
        let mut log: Vec<_> =
            rounds.into_iter().flat_map(|(id, size, is_whole)| position.encode(record(id, size), is_whole)).collect();
        assert_eq!(
            [2, 5, 7, 8].map(|entries| replayed(&log[..entries]).unwrap()),
            [vec![1], vec![2, 3], vec![2, 3], vec![4]]
        );

        // A new owner goes on after one that was cut short.
        log.truncate(7);
        log.extend(Position { next: Offset(7), checkpoint: 2, ..Position::default() }.encode(record(5, 0), false));
        assert_eq!(replayed(&log).unwrap(), [2, 3, 5]);
        log[7].1 = Bytes::from_static(&[9, CHANGES]);
        assert!(replayed(&log).unwrap_err().message.contains("format version 9"));
    }
}
