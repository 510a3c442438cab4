//! Serves reads of tiered segments, a block at a time, through a cache and with [`ReadAhead`].

use std::sync::Arc;

use futures::TryStreamExt;
use tidelog_metadata::{Catalog, ReadManifests, Seal, Segment, StoreLink};
use tidelog_node::bucket::{BucketError, Cache};
use tidelog_proto::entry::Entry;
use tidelog_proto::{Offset, Timestamp};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::counting::CountedBlocks;
use super::parts::{Parts, READ_BYTES, Tiered, weight};
use super::read_ahead::ReadAhead;
use crate::timing;
use crate::{Bookies, ReadFrom, ReadLimits};

/// Reads tiered segments. Cheap to clone.
#[derive(Clone)]
pub struct ObjectReader {
    pub(super) parts: Parts,
    pub(super) reads: Arc<Semaphore>,
    pub(super) counted: Arc<CountedBlocks>,
    read_ahead: Arc<ReadAhead>,
}

impl ObjectReader {
    /// A reader of the cluster's objects, be they in its store or on its bookies.
    pub fn new(link: StoreLink, bookies: Bookies, cache: Arc<dyn Cache>) -> Self {
        let read_ahead = Arc::new(ReadAhead::new(cache.memory_bytes()));
        let reads = Arc::new(Semaphore::new(READ_BYTES as usize));
        Self { parts: Parts::new(link, bookies, cache), reads, counted: Arc::default(), read_ahead }
    }

    /// The first of the segments that `segment` stands for which `reaches` what is sought, and the size of those after it.
    /// Only a manifest stands for others than itself. All else here takes none.
    pub async fn locate(
        &self,
        segment: &Segment,
        reaches: &(dyn Fn(&Seal) -> bool + Sync),
    ) -> Result<(Segment, u64), BucketError> {
        in_time(self.parts.locate(segment, reaches)).await
    }

    /// All the segments that `segment` stands for.
    pub async fn listed(&self, segment: &Segment) -> Result<Vec<Segment>, BucketError> {
        Ok(self.parts.listed(segment, 0, usize::MAX).await?.segments)
    }

    /// Consecutive entries of one block of a tiered segment. There are none if compaction has left none from there on.
    pub async fn read(
        &self,
        catalog: &Arc<Catalog>,
        segment: &Segment,
        from: ReadFrom,
        limits: ReadLimits,
    ) -> Result<Vec<Entry>, BucketError> {
        let tiered = Tiered::new(catalog, segment).expect("it has been located");
        let reaches = move |next_offset: Offset, latest: Timestamp| match from {
            ReadFrom::Offset(offset) => next_offset > offset,
            ReadFrom::Time(time) => latest >= time,
            ReadFrom::Entry(_) => unreachable!("a rewrite renumbers entries, so nobody asks for one by number"),
        };
        let read = async {
            let index = self.parts.index(&tiered).await?;
            let Some(block) = index.blocks().find(|block| reaches(block.offsets.end, block.latest_timestamp)) else {
                return Ok(Vec::new());
            };
            let _memory = self.reads.acquire_many(weight(&block.bytes)).await;
            if self.parts.has_room_to_read_ahead() {
                self.read_ahead.handle_read(&self.parts, catalog, &tiered, &index, &block);
            }
            self.parts.entries(&tiered, &block, reaches, limits).await
        };
        in_time(read).await
    }

    /// Reads a whole tiered segment, only to see whether it can be read.
    pub async fn verify(&self, catalog: &Catalog, segment: &Segment) -> Result<(), BucketError> {
        let Some(tiered) = Tiered::new(catalog, segment) else { return Ok(()) };
        self.parts.blocks(&tiered, Offset(0)).await?.try_for_each(async |_| Ok(())).await?;
        self.parts.checkpoint(&tiered).await.map(drop)
    }

    /// The checkpoint that was stored with a tiered segment, if one was.
    pub async fn checkpoint(&self, catalog: &Catalog, segment: &Segment) -> Result<Option<Entry>, BucketError> {
        let Some(tiered) = Tiered::new(catalog, segment) else { return Ok(None) };
        self.parts.checkpoint(&tiered).await
    }
}

async fn in_time<T>(read: impl Future<Output = Result<T, BucketError>>) -> Result<T, BucketError> {
    let slow = |_| BucketError::Unavailable("the object store does not answer in time".to_owned());
    timeout(timing::OBJECT_PATIENCE, read).await.map_err(slow)?
}
