//! Raft's state machine: the catalog in memory, and its latest snapshot on disk.
//!
//! Applying uses no clock and no randomness. A crash loses what came after the snapshot, and the log brings it back.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, OptionalSend, RaftSnapshotBuilder};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{LogId, Proposal, Snapshot, SnapshotMeta, StoredMembership, Types};
use crate::store::{self, Files};
use crate::{Catalog, Change};

// Recent catalogs are kept, within both bounds, so that a watcher which changes servers is sent only a difference.
const HISTORY_CATALOGS: usize = 256;
const HISTORY_CHANGES: usize = 20_000;

/// Raft counts entries toward a snapshot, but the log is in memory and one entry can be large. So a snapshot is also
/// due after this many changes, plus half as many as it would hold.
const SNAPSHOT_AFTER_CHANGES: usize = 50_000;

/// What has been applied, for the rest of the node to read.
#[derive(Default)]
pub(crate) struct Applied {
    latest: watch::Sender<Arc<Catalog>>,
    /// The part that brokers and bookies follow. It has the version of the last catalog in which that changed.
    followed: watch::Sender<Arc<Catalog>>,
    /// Earlier such parts, oldest first, each with the number of changes that ended it.
    history: Mutex<VecDeque<(Arc<Catalog>, usize)>>,
    /// The last entry. It is set before the catalog that it makes is published.
    last: Mutex<Option<LogId>>,
    pub snapshot_due: Notify,
}

impl Applied {
    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.latest.borrow().clone()
    }

    pub(crate) fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.latest.subscribe()
    }

    pub(crate) fn followed(&self) -> Arc<Catalog> {
        self.followed.borrow().clone()
    }

    pub(crate) fn follow(&self) -> watch::Receiver<Arc<Catalog>> {
        self.followed.subscribe()
    }

    /// A committed entry, at or after the one that made any catalog that has been read so far.
    pub(crate) fn last(&self) -> Option<LogId> {
        *self.last.lock()
    }

    /// What was followed as of `version`, if that is recent.
    pub(crate) fn followed_at(&self, version: u64) -> Option<Arc<Catalog>> {
        let (history, latest) = (self.history.lock(), self.followed());
        history.iter().map(|(catalog, _)| catalog).chain([&latest]).rfind(|catalog| catalog.version <= version).cloned()
    }

    /// Whoever reads the new catalog finds what is followed no older.
    fn publish(&self, catalog: Catalog, changes: &[Change]) {
        if let followed @ 1.. = changes.iter().filter(|change| change.is_followed(catalog.format())).count() {
            self.publish_followed(catalog.followed(), followed);
        }
        self.latest.send_replace(Arc::new(catalog));
    }

    fn publish_followed(&self, catalog: Catalog, changes: usize) {
        let mut history = self.history.lock();
        history.push_back((self.followed.send_replace(Arc::new(catalog)), changes));
        // The catalog just before the latest stays, however large the step.
        while history.len() > HISTORY_CATALOGS
            || (history.len() > 1 && history.iter().map(|(_, changes)| changes).sum::<usize>() > HISTORY_CHANGES)
        {
            history.pop_front();
        }
    }

    fn restore(&self, catalog: Arc<Catalog>, last: Option<LogId>) {
        *self.last.lock() = last;
        let mut history = self.history.lock();
        history.clear();
        self.followed.send_replace(Arc::new(catalog.followed()));
        self.latest.send_replace(catalog);
    }
}

pub(crate) struct Machine {
    applied: Arc<Applied>,
    position: SnapshotMeta,
    changes_since_snapshot: usize,
    snapshots: Arc<Snapshots>,
}

/// The `snapshot` file, and what it holds.
struct Snapshots {
    files: Files,
    stored: Mutex<Option<Snapshot>>,
    /// A snapshot may arrive from the leader while an older one is being written.
    writing: tokio::sync::Mutex<()>,
}

impl Snapshots {
    async fn store(&self, snapshot: Snapshot) -> io::Result<()> {
        let _writing = self.writing.lock().await;
        if self.stored.lock().as_ref().is_some_and(|stored| stored.meta.last_log_id > snapshot.meta.last_log_id) {
            return Ok(());
        }
        let written = self.files.write(|disk, dir| store::write_snapshot(disk, dir, &snapshot).map(|()| snapshot));
        let snapshot = written.await?;
        *self.stored.lock() = Some(snapshot);
        Ok(())
    }
}

impl Machine {
    pub(crate) fn new(files: Files, snapshot: Option<Snapshot>, applied: Arc<Applied>) -> Self {
        let mut position = SnapshotMeta::default();
        if let Some(Snapshot { meta, snapshot: catalog }) = snapshot.clone() {
            applied.restore(catalog, meta.last_log_id);
            position = meta;
        }
        let snapshots = Snapshots { files, stored: Mutex::new(snapshot), writing: tokio::sync::Mutex::new(()) };
        Self { applied, position, changes_since_snapshot: 0, snapshots: Arc::new(snapshots) }
    }

    fn change(&mut self, Proposal { base, changes }: Proposal) -> bool {
        let mut catalog = Catalog::clone(&self.applied.catalog());
        if catalog.version != base {
            return false;
        }
        changes.iter().for_each(|change| catalog.apply(change.clone()));
        catalog.version += 1;
        self.changes_since_snapshot += changes.len();
        let records: usize = catalog.sizes().iter().map(|(_, count)| count).sum();
        if self.changes_since_snapshot > SNAPSHOT_AFTER_CHANGES + records / 2 {
            self.applied.snapshot_due.notify_one();
        }
        self.applied.publish(catalog, &changes);
        true
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Arc<Catalog>;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.position.last_log_id, self.position.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + OptionalSend,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.position.last_log_id = Some(entry.log_id);
            *self.applied.last.lock() = Some(entry.log_id);
            let took_effect = match entry.payload {
                EntryPayload::Blank => true,
                EntryPayload::Normal(proposal) => self.change(proposal),
                EntryPayload::Membership(membership) => {
                    self.position.last_membership = StoredMembership::new(Some(entry.log_id), membership);
                    true
                }
            };
            if let Some(responder) = responder {
                responder.send(took_effect);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        self.changes_since_snapshot = 0;
        let snapshot = Snapshot { meta: self.position.clone(), snapshot: self.applied.catalog() };
        SnapshotBuilder { snapshot, snapshots: self.snapshots.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, catalog: Arc<Catalog>) -> io::Result<()> {
        self.snapshots.store(Snapshot { meta: meta.clone(), snapshot: catalog.clone() }).await?;
        self.applied.restore(catalog, meta.last_log_id);
        self.position = meta.clone();
        self.changes_since_snapshot = 0;
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.snapshots.stored.lock().clone())
    }
}

/// A snapshot that is yet to be written. Applying goes on meanwhile.
pub(crate) struct SnapshotBuilder {
    snapshot: Snapshot,
    snapshots: Arc<Snapshots>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Arc<Catalog>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.snapshots.store(self.snapshot.clone()).await?;
        Ok(self.snapshot.clone())
    }
}
