//! Serves a fetch in the reader's zone, without its messages crossing into that zone again.
//!
//! The owner still decides what the reader gets: where it starts, how far it may go, and what is hidden. But it answers a
//! broker of another zone with references, and that broker takes the bytes from its cache, from the bookie of its own zone,
//! or from the object store. A batch is used only if it has the offset and the checksum that the owner has named.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bookkeeper_lite::{ReadFrom, ReadLimits};
use parking_lot::Mutex;
use tidelog_metadata::Seal;
use tidelog_proto::entry::HEADER_BYTES;
use tidelog_proto::wire::batch::v1::{ConfirmedPart, References};
use tidelog_proto::{EntryId, Epoch, LogKind, Offset, PartitionId, SegmentId, StoredBatch};

use super::reader::stored_batch;
use super::tail_cache::KEPT_FOR;
use super::{Context, OwnedPartition};

/// Readers within about this much of the end take turns. One that is further behind would hold them up for nothing.
const TAIL_BYTES: u64 = 16 << 20;

/// The partitions whose newest batches are being fetched. Their other readers wait for that, and find them in the cache.
#[derive(Default)]
pub(super) struct Resolving(Mutex<BTreeMap<PartitionId, Weak<tokio::sync::Mutex<()>>>>);

impl Resolving {
    fn of(&self, id: PartitionId) -> Arc<tokio::sync::Mutex<()>> {
        let mut all = self.0.lock();
        all.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turn = Arc::default();
            all.retain(|_, turn| turn.strong_count() > 0);
            all.insert(id, Arc::downgrade(&turn));
            turn
        })
    }
}

impl OwnedPartition {
    /// For batches that it has just served.
    pub(crate) fn references(&self, batches: &[StoredBatch]) -> References {
        let recent = self.recent().into_iter().map(|(id, seal)| ConfirmedPart {
            segment: id.number,
            end_entry: seal.end.0,
            first_offset: seal.first_offset.0,
            next_offset: seal.next_offset.0,
            size_bytes: seal.size_bytes,
        });
        References {
            first_offsets: batches.iter().map(|it| it.first_offset.0).collect(),
            checksums: batches.iter().map(|it| it.batch.checksum()).collect(),
            size_bytes: batches.iter().map(|it| it.batch.size_bytes() as u64).sum(),
            recent: recent.collect(),
        }
    }
}

impl Context {
    /// The batches that the owner of `epoch` refers to, as far as they are found. One is not if it is in a segment that
    /// this broker has not heard of, has been compacted since, or is a dead letter that the owner has unwrapped.
    pub(crate) async fn resolve(
        &self,
        source @ (id, _): (PartitionId, Epoch),
        references: References,
    ) -> Vec<StoredBatch> {
        let wanted = Vec::from_iter(references.first_offsets.into_iter().map(Offset).zip(references.checksums));
        let recent = Vec::from_iter(references.recent.into_iter().map(|part| confirmed(id, part)));
        let is_at_tail = wanted.first().zip(recent.last()).is_some_and(|((first, _), (_, newest))| {
            let message_bytes = newest.size_bytes / (newest.next_offset - newest.first_offset).max(1);
            newest.next_offset.0.saturating_sub(first.0).saturating_mul(message_bytes) <= TAIL_BYTES
        });
        let turn = is_at_tail.then(|| self.resolving.of(id));
        let _turn = futures::future::OptionFuture::from(turn.as_ref().map(|turn| turn.lock())).await;

        let (mut batches, mut left_bytes) = (Vec::with_capacity(wanted.len()), references.size_bytes as usize);
        while let Some(&(offset, _)) = wanted.get(batches.len()) {
            let (before, max_bytes) = (batches.len(), left_bytes + (wanted.len() - batches.len()) * 2 * HEADER_BYTES);
            let mut take = |stored: StoredBatch| {
                let is_next = wanted.get(batches.len()) == Some(&(stored.first_offset, stored.batch.checksum()));
                if is_next {
                    left_bytes = left_bytes.saturating_sub(stored.batch.size_bytes());
                    batches.push(stored);
                }
                is_next
            };
            let mut is_cached = false;
            self.cache.read(source, offset, |stored, _| {
                let is_next = take(stored);
                is_cached |= is_next;
                is_next
            });
            if !is_cached {
                self.read_nearby(source, &recent, offset, max_bytes)
                    .await
                    .into_iter()
                    .for_each(|stored| _ = take(stored));
            }
            if batches.len() == before {
                break;
            }
        }
        batches
    }

    /// Some batches from `offset` on, or none if they cannot be read. The owner is asked for them then, and tells why.
    async fn read_nearby(
        &self,
        source: (PartitionId, Epoch),
        recent: &[(SegmentId, Seal)],
        offset: Offset,
        max_bytes: usize,
    ) -> Vec<StoredBatch> {
        let reaches = move |seal: &Seal| seal.next_offset > offset;
        let Some(mut found) = self.find(source.0, recent, reaches) else { return Vec::new() };
        let read = async {
            self.narrow(&mut found, &reaches).await?;
            self.read_found(&found, ReadFrom::Offset(offset), ReadLimits::bytes(max_bytes)).await
        };
        let entries = read.await.unwrap_or_default().into_iter().filter(|entry| !entry.header.contents.is_private);
        let batches = entries.filter_map(|entry| {
            let (appended_at, stored) = (entry.header.contents.appended_at, stored_batch(entry).ok()??);
            if self.now().since(appended_at) < KEPT_FOR {
                self.cache.share(source, stored.clone(), appended_at);
            }
            Some(stored)
        });
        batches.collect()
    }
}

fn confirmed(partition: PartitionId, part: ConfirmedPart) -> (SegmentId, Seal) {
    let (first_offset, next_offset) = (Offset(part.first_offset), Offset(part.next_offset));
    let seal = Seal {
        end: EntryId(part.end_entry),
        first_offset,
        next_offset,
        size_bytes: part.size_bytes,
        ..Seal::default()
    };
    (SegmentId { partition, log: LogKind::Messages, number: part.segment }, seal)
}
