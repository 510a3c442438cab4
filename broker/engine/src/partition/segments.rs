//! Finds the segment that holds an offset or a time, and reads it from bookies or the object store. Any broker can do
//! that, once it has been told how far the open segments are confirmed.

use std::sync::Arc;

use bookkeeper_lite::{ReadFrom, ReadLimits};
use tidelog_metadata::{Catalog, Seal, Segment};
use tidelog_proto::entry::Entry;
use tidelog_proto::{LogKind, PartitionId, Result, SegmentId};

use super::{Context, READ_BYTES, store_failure};

/// The segment that holds what is sought, or the manifest that lists it, as one catalog shows it.
pub(super) struct Found {
    pub(super) catalog: Arc<Catalog>,
    pub(super) segment: Segment,
    /// The extent of its confirmed part.
    pub(super) seal: Seal,
}

impl Context {
    /// The first segment whose confirmed part `reaches` what is sought. `recent` must have been taken before this call:
    /// an owner lets go of a segment there only after the catalog has its seal.
    pub(super) fn find(
        &self,
        id: PartitionId,
        recent: &[(SegmentId, Seal)],
        reaches: impl Fn(&Seal) -> bool,
    ) -> Option<Found> {
        let catalog = self.metadata.catalog();
        let (segment, seal) = match catalog.first_sealed(id, LogKind::Messages, &reaches) {
            Some(sealed) => (sealed, sealed.seal?),
            None => {
                let mut reaching = recent.iter().filter(|(_, confirmed)| reaches(confirmed));
                reaching.find_map(|(id, confirmed)| Some((catalog.segment(*id)?, *confirmed)))?
            }
        };
        Some(Found { segment: segment.clone(), seal, catalog })
    }

    /// Goes from a manifest to its first segment that `reaches` what is sought, and returns the size of its later ones.
    pub(super) async fn narrow(&self, found: &mut Found, reaches: &(dyn Fn(&Seal) -> bool + Sync)) -> Result<u64> {
        if found.segment.manifest().is_none() {
            return Ok(0);
        }
        let (segment, later_bytes) = self.objects.locate(&found.segment, reaches).await.map_err(store_failure)?;
        (found.seal, found.segment) = (segment.seal.expect("what is tiered is sealed"), segment);
        Ok(later_bytes)
    }

    pub(super) async fn read_found(&self, found: &Found, from: ReadFrom, limits: ReadLimits) -> Result<Vec<Entry>> {
        let (Found { catalog, segment, seal }, metrics) = (found, &self.metrics);
        let (entries, read_bytes) = if segment.object.is_some() {
            let read = self.objects.read(catalog, segment, from, limits).await;
            let read_bytes = if segment.is_tiered() { &metrics.tiered_read_bytes } else { &metrics.bookie_read_bytes };
            (read.map_err(store_failure)?, read_bytes)
        } else {
            // A read gives a whole entry, whatever its limits.
            let entry_bytes = (seal.size_bytes / seal.end.0.max(1)) as usize;
            let _memory = self.read_bytes.acquire_many(limits.max_bytes.max(entry_bytes).min(READ_BYTES) as u32).await;
            (self.read_bookies(segment, seal, from, limits).await?, &metrics.bookie_read_bytes)
        };
        read_bytes.inc_by(entries.iter().map(Entry::size_bytes).sum::<usize>() as u64);
        Ok(entries)
    }

    async fn read_bookies(
        &self,
        segment: &Segment,
        seal: &Seal,
        from: ReadFrom,
        limits: ReadLimits,
    ) -> Result<Vec<Entry>> {
        let (id, source) = (segment.id, Arc::new((self.bookies.clone(), segment.clone())));
        let read = move |from, end, limits| {
            let source = source.clone();
            async move {
                match &*source {
                    (bookies, open @ Segment { seal: None, .. }) => {
                        bookies.read_confirmed(open, from, end, limits).await
                    }
                    (bookies, sealed) => bookies.read_entries(sealed, from, end, limits).await,
                }
            }
        };
        let ReadFrom::Offset(offset) = from else { return Ok(read(from, seal.end, limits).await?) };
        // What is sought may lie in a hole before the segment.
        Ok(self.read_ahead.read((id, offset.max(seal.first_offset)), seal.end, limits, read).await?)
    }
}
