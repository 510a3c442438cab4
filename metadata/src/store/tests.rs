use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use openraft::impls::leader_id_adv::LeaderId;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, Membership, StorageError};
use tidelog_env::Task;
use tidelog_env::disk::BLOCK_BYTES;
use tidelog_proto::NodeId;
use tidelog_test_disk::{Failure, MemoryDisk};

use super::*;
use crate::raft::{Entry, Log, LogId, Machine, Peer, Proposal, SnapshotMeta, StoredMembership, Types};
use crate::wire::pb;
use crate::wire::raft::entry_to_wire;
use crate::{Change, fixtures};

const DIR: &str = "/metadata";

const FIXTURES: [(&str, &[u8]); 3] = [
    (LOG, include_bytes!("../../fixtures/log-v1")),
    (VOTE, include_bytes!("../../fixtures/vote-v1")),
    (SNAPSHOT, include_bytes!("../../fixtures/snapshot-v1")),
];

fn empty_disk(seed: u64) -> MemoryDisk {
    let disk = MemoryDisk::new(seed);
    disk.create_dir(DIR.as_ref()).unwrap();
    disk
}

fn disk_with<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> MemoryDisk {
    let disk = empty_disk(0);
    files.into_iter().for_each(|(name, bytes)| disk::replace_file(&disk, DIR.as_ref(), name, bytes).unwrap());
    disk
}

fn reopen(disk: &MemoryDisk) -> Result<Stored, StoreError> {
    open(disk, DIR.as_ref(), false)
}

fn log_id(term: u64, index: u64) -> LogId {
    LogId::new(LeaderId { term, node_id: 0xa1 }, index)
}

fn proposal(id: LogId, changes: Vec<Change>) -> Entry {
    Entry { log_id: id, payload: EntryPayload::Normal(Proposal { base: id.index, changes: changes.into() }) }
}

/// A running log, with what keeps it writable.
type Running = ((Arc<()>, Task), Log, Machine);

fn start(disk: &MemoryDisk) -> Running {
    let (lock, stored) = (Arc::new(()), reopen(disk).unwrap());
    let env = Env { disk: Arc::new(disk.clone()), ..Env::real() };
    let files = Files { env, dir: DIR.into(), lock: Arc::<()>::downgrade(&lock) };
    let pulse = Arc::new(crate::raft::Pulse::new(tokio::time::Instant::now()));
    let (log, writing) = Log::start(files.clone(), stored.log_file, stored.log, stored.vote, pulse);
    ((lock, writing), log, Machine::new(files, stored.snapshot, Arc::default()))
}

struct OnFreshDisk;

impl StoreBuilder<Types, Log, Machine, (Arc<()>, Task)> for OnFreshDisk {
    async fn build(&self) -> Result<Running, StorageError<Types>> {
        Ok(start(&empty_disk(0)))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(OnFreshDisk).await.unwrap();
}

#[tokio::test]
async fn a_write_that_waits_behind_a_failed_one_is_told_so() {
    use openraft::storage::IOFlushed;
    use openraft::type_config::TypeConfigExt;

    let disk = empty_disk(0);
    let (_running, mut log, _) = start(&disk);
    disk.fail_next(tidelog_test_disk::Failure::Write, 1);
    let mut outcomes = Vec::new();
    for index in 0..2 {
        let (flushed, outcome) = Types::oneshot();
        log.append([proposal(log_id(1, index), Vec::new())], IOFlushed::signal(flushed)).await.unwrap();
        outcomes.push(outcome);
    }
    for outcome in outcomes {
        outcome.await.expect("it is answered").unwrap_err();
    }
}

/// What must be there after a crash.
#[derive(Clone, Debug, Default, PartialEq)]
struct Promised {
    vote: Option<Vote>,
    purged: Option<LogId>,
    entries: Vec<LogId>,
}

impl Promised {
    fn found_on(disk: &MemoryDisk) -> Self {
        let Stored { vote, log, .. } = reopen(disk).unwrap();
        Self { vote, purged: log.purged, entries: log.entries.values().map(|entry| entry.log_id).collect() }
    }

    /// Changes itself first, and then the log, as Raft would.
    async fn step(&mut self, log: &mut Log, disk: &MemoryDisk, dice: u64) {
        let term = self.vote.map_or(0, |vote| vote.leader_id.term);
        let middle = self.entries.get(self.entries.len() / 2).copied();
        match (dice % 8, middle) {
            (choice, _) if choice == 0 || term == 0 => {
                log.save_vote(self.vote.insert(Vote::new(term + 1, 0xa1))).await.unwrap();
            }
            (1, Some(kept)) => {
                self.entries.retain(|id| id.index <= kept.index);
                log.truncate_after(Some(kept)).await.unwrap();
            }
            (2, Some(purged)) => {
                let meta = SnapshotMeta { last_log_id: Some(purged), ..SnapshotMeta::default() };
                write_snapshot(disk, DIR.as_ref(), &Snapshot { meta, snapshot: Arc::default() }).unwrap();
                self.entries.retain(|id| id.index > purged.index);
                self.purged = Some(purged);
                log.purge(purged).await.unwrap();
            }
            _ => {
                let id = log_id(term, self.entries.last().or(self.purged.as_ref()).map_or(0, |last| last.index + 1));
                self.entries.push(id);
                // Up to three blocks, so that a write can be torn in the middle.
                let entry = proposal(id, vec![Change::NodeRemoved(NodeId(dice)); dice as usize % 1000]);
                log.blocking_append([entry]).await.unwrap();
            }
        }
    }
}

#[tokio::test]
async fn a_power_cut_keeps_every_finished_write_and_all_or_none_of_the_last() {
    let mut outcomes = BTreeSet::new();
    for seed in 0..40u64 {
        let (disk, mut promised) = (empty_disk(seed), Promised::default());
        let mut dice = (1..).map(|roll: u64| (seed << 32 | roll).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40);
        for life in 0..8 {
            let (running, mut log, _) = start(&disk);
            disk.set_latency(Duration::ZERO..=Duration::ZERO);
            for dice in dice.by_ref().take(life % 4) {
                promised.step(&mut log, &disk, dice).await;
            }
            let mut attempted = promised.clone();
            disk.set_latency(Duration::from_secs(3600)..=Duration::from_secs(3600));
            tokio::select! {
                biased;
                () = attempted.step(&mut log, &disk, dice.next().unwrap()) => panic!("the disk answered too soon"),
                () = async { for _ in 0..4 { tokio::task::yield_now().await } } => {}
            }
            drop(running);
            // What a killed process left unflushed is flushed before Raft can count on it.
            let seen = (life % 2 == 0).then(|| {
                disk.crash_process();
                disk.flush_dir(DIR.as_ref()).unwrap();
                Promised::found_on(&disk)
            });
            disk.crash();
            let found = Promised::found_on(&disk);
            assert!(found == promised || found == attempted, "seed {seed}: {found:?}, not {promised:?}");
            assert!(seen.is_none_or(|seen| seen == found), "seed {seed}");
            outcomes.insert(found == attempted);
            promised = found;
        }
    }
    assert_eq!(outcomes.len(), 2, "the cuts lose some last writes and keep others");
}

#[tokio::test]
async fn nothing_is_written_after_a_failed_flush() {
    let disk = empty_disk(0);
    let (_running, mut log, _) = start(&disk);
    disk.fail_next(Failure::Flush, 1);
    assert!(log.blocking_append([proposal(log_id(1, 0), Vec::new())]).await.is_err());
    assert!(log.save_vote(&Vote::new(1, 0xa1)).await.is_err());
}

/// What the fixtures hold: the log's entries after a snapshot at index 4, and that snapshot. One member is replacing
/// another, and a third has only begun to learn.
fn fixture_contents() -> ([Entry; 3], Snapshot) {
    let peer = |id: u64| (0xa0 + id, Peer { id, address: format!("metadata-{id}:7630"), joined: id > 1 });
    let voters = vec![BTreeSet::from([0xa1]), BTreeSet::from([0xa2])];
    let membership = Membership::new(voters, BTreeMap::from([1, 2, 3].map(peer))).unwrap();
    let entries = [
        Entry { log_id: log_id(2, 5), payload: EntryPayload::Blank },
        Entry { log_id: log_id(2, 6), payload: EntryPayload::Membership(membership.clone()) },
        proposal(log_id(2, 7), [fixtures::records(), fixtures::removals()].concat()),
    ];
    let mut catalog = fixtures::catalog();
    catalog.version = 3;
    let last_membership = StoredMembership::new(Some(log_id(1, 2)), membership);
    let meta = SnapshotMeta { last_log_id: Some(log_id(1, 4)), last_membership };
    (entries, Snapshot { meta, snapshot: Arc::new(catalog) })
}

#[test]
fn version_1_is_what_we_write() {
    let (disk, dir, (entries, snapshot)) = (empty_disk(0), Path::new(DIR), fixture_contents());
    // Entries of the term before, which reach further and are cut off.
    let stale = (5..9).map(|index| (index, Entry { log_id: log_id(1, index), payload: EntryPayload::Blank }));
    let contents = LogContents { purged: Some(log_id(1, 4)), entries: stale.collect(), committed: None };
    let mut log = LogFile::replace(&disk, dir, &contents).unwrap();
    let entries = entries.iter().map(entry_to_wire).collect();
    log.append(&pb::LogWrite { purged: None, truncate_from: Some(5), entries }, None).unwrap();
    // Both marks cover the last write, so either can be done without.
    (0..2).for_each(|_| log.mark(Some(log_id(2, 6))).unwrap());
    write_vote(&disk, dir, Vote::new_committed(2, 0xa1)).unwrap();
    write_snapshot(&disk, dir, &snapshot).unwrap();
    let written = FIXTURES.map(|(name, _)| disk::read_file(&disk, &dir.join(name)).unwrap().to_vec());
    assert_eq!(written, FIXTURES.map(|(_, stored)| stored));
}

#[test]
fn version_1_keeps_opening() {
    let (stored, (entries, snapshot)) = (reopen(&disk_with(FIXTURES)).unwrap(), fixture_contents());
    assert_eq!(stored.vote, Some(Vote::new_committed(2, 0xa1)));
    assert_eq!((stored.log.purged, stored.log.committed), (Some(log_id(1, 4)), Some(log_id(2, 6))));
    assert!(stored.log.entries.values().eq(&entries));
    let found = stored.snapshot.unwrap();
    assert_eq!((found.meta, found.snapshot), (snapshot.meta, snapshot.snapshot));
}

#[test]
fn an_unknown_version_is_refused_by_name() {
    let mut newer = Vec::new();
    frame::put_as(2, &mut newer, b"anything");
    for (name, _) in FIXTURES {
        let refused = reopen(&disk_with(FIXTURES.into_iter().chain([(name, &newer[..])]))).err().unwrap();
        assert!(
            matches!(&refused, StoreError::UnknownVersion { file, version: 2 } if file.ends_with(name)),
            "{refused}"
        );
    }
}

fn is_damaged(disk: &MemoryDisk, name: &str) -> bool {
    matches!(reopen(disk), Err(StoreError::Damaged { file, .. }) if file.ends_with(name))
}

#[test]
fn a_flipped_bit_is_damage_or_changes_nothing() {
    let (entries, _) = fixture_contents();
    for (name, bytes) in FIXTURES {
        for position in (0..bytes.len()).filter(|at| name != LOG || at % BLOCK_BYTES < 400 || bytes[*at] != 0) {
            let disk = disk_with(FIXTURES);
            disk.flip_bit(&Path::new(DIR).join(name), position as u64 * 8 + position as u64 % 8).unwrap();
            // Padding, and one of the log's two marks, can be done without.
            let is_whole = || name == LOG && reopen(&disk).is_ok_and(|stored| stored.log.entries.values().eq(&entries));
            assert!(is_damaged(&disk, name) || is_whole(), "{name} at {position}");
        }
    }
}

#[test]
fn a_file_that_is_cut_short_or_missing_is_damage() {
    for (name, bytes) in FIXTURES {
        for size_bytes in [0, 5, bytes.len() / 2, bytes.len() * 3 / 4] {
            let disk = disk_with(FIXTURES.into_iter().chain([(name, &bytes[..size_bytes])]));
            assert!(is_damaged(&disk, name), "{name} of {size_bytes} bytes");
        }
        assert!(is_damaged(&disk_with(FIXTURES.into_iter().filter(|(other, _)| *other != name)), name), "{name}");
    }
    assert!(matches!(open(&empty_disk(0), DIR.as_ref(), true), Err(StoreError::Damaged { .. })));
}
