//! How far a partition is confirmed: what its task tells its readers.

use std::sync::{Arc, Weak};

use bookkeeper_lite::seal_through;
use parking_lot::Mutex;
use tidelog_metadata::{Catalog, Seal};
use tidelog_proto::entry::EntryHeader;
use tidelog_proto::{Offset, SegmentId};
use tokio::sync::mpsc;

use super::LogStateJob;
use crate::log_state::{Marks, Transactions};
use crate::metrics::Meter;

/// Is told of stable messages before their producer is. Whoever can wait for a turn follows the [`Tail`] instead.
pub(crate) trait Watcher: Send + Sync {
    /// It must be quick, and must not use the partition.
    fn handle_messages(&self, end: Offset);
}

#[derive(Debug)]
pub(super) struct Tail {
    /// The offset after the last confirmed message.
    pub(super) end: Offset,
    /// The confirmed part of each segment whose seal the catalog may not show yet, oldest first.
    pub(super) recent: Vec<(SegmentId, Seal)>,
    /// `None` until the log state has been loaded.
    pub(super) marks: Option<Marks>,
    /// A partition that has had any is not read before its log state has been loaded.
    pub(super) transactions: Transactions,
    /// What has been published of late.
    pub(super) messages: Meter,
    pub(super) bytes: Meter,
    pub(super) watchers: Mutex<Vec<Weak<dyn Watcher>>>,
    /// The way to the log state, which only the task has.
    pub(super) log_state_jobs: mpsc::Sender<LogStateJob>,
}

impl Tail {
    /// The offset before which every transaction has its marker. Readers of what is committed stop there.
    pub(super) fn stable(&self) -> Offset {
        self.transactions.unstable_from().unwrap_or(self.end)
    }

    pub(super) fn handle_confirmed(&mut self, header: &EntryHeader, catalog: impl FnOnce() -> Arc<Catalog>) {
        assert_eq!(header.contents.first_offset, self.end, "readers see a log without gaps");
        match self.recent.last_mut() {
            Some((id, seal)) if *id == header.segment => *seal = seal_through(seal.first_offset, header),
            _ => {
                let catalog = catalog();
                self.recent.retain(|(id, _)| catalog.segment(*id).is_some_and(|segment| segment.seal.is_none()));
                self.recent.push((header.segment, seal_through(self.end, header)));
            }
        }
        self.marks.iter_mut().for_each(|marks| marks.record(&header.contents));
        let before = self.stable();
        self.transactions.record(&header.contents);
        self.end = header.contents.next_offset;
        let stable = self.stable();
        if stable != before {
            self.watchers.get_mut().iter().filter_map(Weak::upgrade).for_each(|it| it.handle_messages(stable));
        }
    }
}
