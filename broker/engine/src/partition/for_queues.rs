//! What a partition's queues need of it.

use std::sync::Weak;

use bookkeeper_lite::{ReadFrom, ReadLimits};
use tidelog_metadata::{Catalog, Seal};
use tidelog_proto::entry::{Contents, Entry};
use tidelog_proto::wire::batch::v1::Isolation;
use tidelog_proto::{Epoch, Offset, PartitionId, Result, StoredBatch, Timestamp};

use super::reader::stored_batch;
use super::{OwnedPartition, Watcher, moved, store_failure};
use crate::log_state::{Marks, Transactions};

const READ_BYTES: usize = 1 << 20;

/// A batch with what its entry's header says about it.
pub(crate) struct Logged {
    pub(crate) stored: StoredBatch,
    pub(crate) appended_at: Timestamp,
    pub(crate) is_private: bool,
    /// Whether reading it again costs nothing.
    pub(crate) is_cached: bool,
}

impl OwnedPartition {
    pub(crate) fn tenure(&self) -> (PartitionId, Epoch) {
        (self.id, self.epoch)
    }

    /// Has the marks loaded, and kept up from then on.
    pub(crate) fn want_marks(&self) {
        self.without_queues.cancel();
    }

    /// Shows the stable offset, and the marks and transactions up to there, if they are known.
    pub(crate) fn with_marks<T>(&self, look: impl FnOnce(Offset, &Marks, &Transactions) -> T) -> Option<T> {
        self.tail.borrow().as_ref().and_then(|tail| Some(look(tail.stable(), tail.marks.as_ref()?, &tail.transactions)))
    }

    /// The partition must have been taken over.
    pub(crate) fn add_watcher(&self, watcher: Weak<dyn Watcher>) {
        let tail = self.tail.borrow();
        let mut watchers = tail.as_ref().expect("a queue starts after the take-over").watchers.lock();
        watchers.retain(|it| it.strong_count() > 0);
        watchers.push(watcher);
    }

    /// Waits until the marks are known and the stable offset has reached `end`. Fails once the partition has been given up.
    pub(crate) async fn reaches(&self, end: Offset) -> Result<()> {
        let is_there =
            |tail: &Option<super::Tail>| tail.as_ref().is_some_and(|tail| tail.marks.is_some() && tail.stable() >= end);
        self.tail.clone().wait_for(is_there).await.map(drop).map_err(|_| moved())
    }

    /// When the first message from `offset` on was stored.
    pub(crate) async fn stored_at(&self, offset: Offset) -> Result<Option<Timestamp>> {
        if self.context.metadata.catalog().partition(self.id).is_some_and(|record| offset < record.start) {
            return Ok(self.read_logged(offset, 1).await?.0.first().map(|batch| batch.appended_at));
        }
        Ok(self.backlog_for(offset, None).await?.map(|(since, _)| since))
    }

    /// Some batches from the one that holds `offset`, enough for `span` offsets if they are small, and the offset up to
    /// which there are no others. `offset` must be stable. Markers and aborted messages are left out.
    pub(crate) async fn read_logged(&self, offset: Offset, span: usize) -> Result<(Vec<Logged>, Offset)> {
        let catalog = self.context.metadata.catalog();
        let (record, mut found) = (catalog.partition(self.id).ok_or_else(moved)?, None);
        let next_kept = record.next_deferred(offset).map_or(record.start, |next| next.min(record.start));
        if offset < next_kept {
            return Ok((Vec::new(), next_kept));
        }
        let sight = self.sight(Isolation::Unspecified).await?;
        if offset >= catalog.compactable_end(record).max(sight.cached_from()) {
            self.context.cache.read((self.id, self.epoch), offset, |stored, appended_at| {
                found = Some(Logged { stored, appended_at, is_private: false, is_cached: true });
                false
            });
        }
        if let Some(found) = found {
            let reached = found.stored.next_offset();
            return Ok((Vec::from_iter(sight.shows_cached(&found.stored).then_some(found)), reached));
        }
        let limits = ReadLimits { max_bytes: READ_BYTES, max_messages: span };
        let Some((seal, entries)) = Box::pin(self.read_entries_or_set_aside(offset, limits)).await? else {
            let hole = record.upkeep.holes.iter().find(|hole| hole.contains(&offset));
            // A deferred message may have been lost before it was set aside.
            let lost_to = hole.map(|hole| hole.end).or(Some(record.base()).filter(|base| offset < *base));
            return Ok((Vec::new(), lost_to.ok_or_else(moved)?));
        };
        let reached = entries.last().map_or(seal.next_offset, |last| last.header.contents.next_offset).min(sight.end);
        let mut batches = Vec::new();
        for entry in entries
            .into_iter()
            .filter(|it| it.header.contents.first_offset < reached && sight.shows_entry(&it.header.contents))
        {
            let Contents { appended_at, is_private, .. } = entry.header.contents;
            batches.extend(stored_batch(entry)?.map(|stored| Logged {
                stored,
                appended_at,
                is_private,
                is_cached: false,
            }));
        }
        Ok((batches, reached))
    }

    async fn read_entries_or_set_aside(
        &self,
        offset: Offset,
        limits: ReadLimits,
    ) -> Result<Option<(Seal, Vec<Entry>)>> {
        let (from, reaches) = (ReadFrom::Offset(offset), |seal: &Seal| seal.next_offset > offset);
        let set_aside = |catalog: &Catalog| {
            catalog.set_aside(self.id).iter().find(|it| it.seal.as_ref().is_some_and(reaches)).cloned()
        };
        loop {
            let catalog = self.context.metadata.catalog();
            if let Some(segment) = set_aside(&catalog) {
                let entries = self.context.objects.read(&catalog, &segment, from, limits).await;
                return Ok(segment.seal.zip(Some(entries.map_err(store_failure)?)));
            }
            drop(catalog);
            let read = self.read_entries(reaches, from, limits).await;
            // Had the message been set aside meanwhile, the read would have passed it over.
            if set_aside(&self.context.metadata.catalog()).is_none() {
                return read;
            }
        }
    }
}
