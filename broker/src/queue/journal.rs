//! A partition's queue log: its format, reading it back, and the rounds in which it is written.
//!
//! ```text
//! 0  format version  u8  1
//! 1  kind            u8  0: changes; 1: a part of a checkpoint; 2: a checkpoint's last part
//! 2  tidelog.state.v1.QueueRecords in protobuf, or a part of that
//! ```
//!
//! An entry's offset is its number in the log. Its `latest_timestamp` is no time: it is the number, counted from 1, of
//! the first entry of the last checkpoint that is complete with it. So the last seal tells a new owner where to start.

use std::collections::BTreeSet;

use bookkeeper_lite::{ReadFrom, ReadLimits, last_seal};
use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use prost::Message;
use tidelog_proto::entry::Contents;
use tidelog_proto::wire::state::v1 as wire;
use tidelog_proto::{EntryId, Error, ErrorCode, LogKind, Offset, PartitionId, Result, SubscriptionId, Timestamp};
use tokio::sync::{Notify, watch};

use crate::partition::Context;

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

/// Where a queue log has got to.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Position {
    pub(super) next: Offset,
    /// As in `latest_timestamp`.
    checkpoint: i64,
    checkpoint_bytes: u64,
    debt_bytes: u64,
    /// The next round is to be a checkpoint, however little there is to replay.
    pub(super) wants_checkpoint: bool,
}

impl Position {
    /// Counts messages that a new owner would have to read again.
    pub(super) fn add_read(&mut self, size_bytes: u64) {
        self.debt_bytes += size_bytes / READ_BYTES_PER_COST;
    }

    /// A size that the log is surely under once it has been trimmed to a checkpoint.
    pub(super) fn trimmed_bytes(&self) -> u64 {
        2 * self.checkpoint_bytes + 4 * ENTRY_COST_BYTES
    }

    /// The next round's records, and whether they are a checkpoint. `poll` is told whether to give whole ones.
    pub(super) fn gather(&self, poll: impl Fn(bool) -> Vec<wire::QueueRecord>) -> (Vec<wire::QueueRecord>, bool) {
        if !self.wants_checkpoint && self.debt_bytes < DUE_BYTES.max(2 * self.checkpoint_bytes) {
            let changes = poll(false);
            if changes.iter().map(Message::encoded_len).sum::<usize>() <= CHANGES_BYTES {
                return (changes, false);
            }
        }
        (poll(true), true)
    }

    /// The next entries of the log.
    pub(super) fn encode(&mut self, queues: Vec<wire::QueueRecord>, is_checkpoint: bool) -> Vec<(Contents, Bytes)> {
        let (encoded, first) = (wire::QueueRecords { queues }.encode_to_vec(), self.next);
        let size_bytes = encoded.len() as u64;
        let mut parts: Vec<_> =
            encoded.chunks(if is_checkpoint { PART_BYTES } else { usize::MAX }).map(|part| (PART, part)).collect();
        let last = parts.pop().map_or(&[][..], |(_, part)| part);
        parts.push((if is_checkpoint { LAST_PART } else { CHANGES }, last));
        self.debt_bytes += ENTRY_COST_BYTES + size_bytes;
        self.wants_checkpoint &= !is_checkpoint;
        let entry = |(kind, part): (u8, &[u8])| {
            if kind == LAST_PART {
                (self.checkpoint, self.checkpoint_bytes, self.debt_bytes) = (first.0 as i64 + 1, size_bytes, 0);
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

/// The first entry of the last checkpoint that is complete with this entry.
pub(super) fn checkpoint_start(contents: &Contents) -> Option<Offset> {
    u64::try_from(contents.latest_timestamp.0 - 1).ok().map(Offset)
}

/// The records of a log that has been recovered, from its last checkpoint on.
pub(super) async fn load(context: &Context, partition: PartitionId) -> Result<(Position, Vec<wire::QueueRecord>)> {
    let catalog = context.metadata.catalog();
    let Some(last) = last_seal(&catalog, partition, LogKind::Queues) else { return Ok(Default::default()) };
    let mut replay =
        Replay::new(Position { next: last.next_offset, checkpoint: last.latest_timestamp.0, ..Position::default() });
    let sealed: Vec<_> =
        catalog.log(partition, LogKind::Queues).filter_map(|segment| Some((segment, segment.seal?))).collect();
    for (segment, seal) in sealed {
        let mut next = EntryId(replay.next.0.saturating_sub(seal.first_offset.0));
        while next < seal.end {
            for entry in context
                .bookies
                .read_entries(segment, ReadFrom::Entry(next), seal.end, ReadLimits::bytes(4 * PART_BYTES))
                .await?
            {
                replay.add(entry.header.contents.first_offset, entry.payload)?;
                next += 1;
            }
        }
    }
    Ok((replay.position, replay.records))
}

struct Replay {
    position: Position,
    next: Offset,
    /// The checkpoint's parts so far, until it is complete. Later parts are of one that never was.
    parts: Option<Vec<u8>>,
    records: Vec<wire::QueueRecord>,
}

impl Replay {
    fn new(position: Position) -> Self {
        let (next, parts) = (Offset(position.checkpoint.max(1) as u64 - 1), (position.checkpoint > 0).then(Vec::new));
        Self { position, next, parts, records: Vec::new() }
    }

    fn add(&mut self, number: Offset, mut payload: Bytes) -> Result<()> {
        let unreadable =
            |why: String| Error::new(ErrorCode::DataDamaged, format!("the queue log is unreadable: {why}"));
        if std::mem::replace(&mut self.next, number + 1) != number {
            // After an accepted loss, what is left says nothing reliable. The queues start from their floors.
            (self.parts, self.records) = Default::default();
        }
        let encoded = match (payload.try_get_u8().ok(), payload.try_get_u8().ok(), &mut self.parts) {
            (Some(VERSION), Some(CHANGES), _) => {
                self.position.debt_bytes += ENTRY_COST_BYTES + payload.len() as u64;
                payload
            }
            (Some(VERSION), Some(kind @ (PART | LAST_PART)), Some(parts)) => {
                parts.extend_from_slice(&payload);
                self.position.checkpoint_bytes = parts.len() as u64;
                self.parts.take_if(|_| kind == LAST_PART).unwrap_or_default().into()
            }
            (Some(VERSION), Some(PART | LAST_PART), None) => Bytes::new(),
            (Some(VERSION), kind, _) => return Err(unreadable(format!("an entry is of the kind {kind:?}"))),
            (version, ..) => {
                let version = version.unwrap_or_default();
                return Err(unreadable(format!("it has format version {version}, and this release reads {VERSION}")));
            }
        };
        self.records.extend(wire::QueueRecords::decode(encoded).map_err(|error| unreadable(error.to_string()))?.queues);
        Ok(())
    }
}

impl super::Queues {
    /// Replays `bytes` as one entry's payload, as its records alone, and as a run of short entries.
    pub(crate) fn replay_for_fuzzing(bytes: &Bytes) {
        let whole = [bytes.clone(), [&[VERSION, CHANGES], &bytes[..]].concat().into()];
        for checkpoint in [0, 1] {
            let mut replay = Replay::new(Position { checkpoint, ..Position::default() });
            let payloads = whole.iter().cloned().chain(bytes.chunks(64).map(|piece| bytes.slice_ref(piece)));
            (0..).map(Offset).zip(payloads).for_each(|(number, payload)| drop(replay.add(number, payload)));
            for record in replay.records.into_iter().chain(wire::QueueRecord::decode(bytes.clone())) {
                let sets = record.tried.iter().map(|row| &row.offsets).chain([&record.settled]);
                sets.for_each(|set| drop(crate::offset_set::decode(set)));
            }
        }
    }
}

/// What queues ask of their host: that what they have changed be stored. All who ask while a write is under way share
/// the next round.
#[derive(Default)]
pub(super) struct Rounds {
    open: Mutex<Round>,
    pub(super) asked: Notify,
    confirmed: watch::Sender<Confirmed>,
}

#[derive(Clone, Copy, Default)]
struct Confirmed {
    rounds: u64,
    is_over: bool,
}

#[derive(Default)]
pub(super) struct Round {
    pub(super) number: u64,
    pub(super) queues: BTreeSet<SubscriptionId>,
    /// Something is to be written even without a change, to prove that this broker still owns the partition.
    pub(super) must_write: bool,
    pub(super) read_bytes: u64,
}

impl Rounds {
    /// Has a queue's changes so far stored, and returns the round to wait for.
    pub(super) fn ask(&self, queue: SubscriptionId, must_write: bool) -> u64 {
        let mut open = self.open.lock();
        open.queues.insert(queue);
        open.must_write |= must_write;
        self.asked.notify_one();
        open.number
    }

    pub(super) fn note_read(&self, size_bytes: usize) {
        self.open.lock().read_bytes += size_bytes as u64;
        self.asked.notify_one();
    }

    pub(super) async fn confirmed(&self, round: u64) -> Result<()> {
        let mut confirmed = self.confirmed.subscribe();
        match confirmed.wait_for(|confirmed| confirmed.rounds > round || confirmed.is_over).await {
            Ok(confirmed) if confirmed.rounds > round => Ok(()),
            _ => Err(Error::outcome_unknown("the broker lost the partition before a majority had answered")),
        }
    }

    /// Closes the open round, and returns it.
    pub(super) fn close(&self) -> Round {
        let mut open = self.open.lock();
        let next = Round { number: open.number + 1, ..Round::default() };
        std::mem::replace(&mut open, next)
    }

    pub(super) fn confirm(&self, round: u64) {
        self.confirmed.send_modify(|confirmed| confirmed.rounds = round + 1);
    }

    pub(super) fn end(&self) {
        self.confirmed.send_modify(|confirmed| confirmed.is_over = true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(subscription: u64, size_bytes: usize) -> Vec<wire::QueueRecord> {
        vec![wire::QueueRecord { subscription, settled: vec![1; size_bytes].into(), ..Default::default() }]
    }

    fn replayed(log: &[(Contents, Bytes)]) -> Result<Vec<u64>> {
        let mut replay =
            Replay::new(Position { checkpoint: log.last().unwrap().0.latest_timestamp.0, ..Position::default() });
        let first = replay.next;
        for (contents, payload) in log.iter().filter(|(contents, _)| contents.first_offset >= first) {
            replay.add(contents.first_offset, payload.clone())?;
        }
        Ok(replay.records.iter().map(|record| record.subscription).collect())
    }

    /// Five entries: changes, a checkpoint in two parts, changes, and a part of a checkpoint that was never completed.
    #[test]
    fn version_1_keeps_opening() {
        let (mut stored, mut log) = (Bytes::from_static(include_bytes!("../../fixtures/queue-log-v1.bin")), Vec::new());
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
