//! Downloads the parts of objects and verifies them, for readers and for rewrites. No entry or index is returned that
//! has not passed its checksum.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use object_store::ObjectStoreExt;
use tidelog_metadata::{Catalog, Object, ObjectName, Seal, Segment, StoreLink};
use tidelog_node::bucket::{BucketError, Cache};
use tidelog_proto::entry::{Entry, EntryError};
use tidelog_proto::{ClusterId, Offset, SegmentId, Timestamp};
use tokio::sync::Semaphore;

use super::carrier;
use super::format::{self, BLOCK_BYTES, Block, Index, Unverified};
use crate::{Bookies, ReadLimits};

/// How much is being downloaded, and how much is being read from, at most. Together they bound the memory beside the
/// cache, however many readers there are.
const DOWNLOAD_BYTES: u64 = 24 * BLOCK_BYTES;
pub(super) const READ_BYTES: u64 = 16 * BLOCK_BYTES;

/// A smaller part counts as this much, which bounds the number of requests too.
const LEAST_BYTES: u64 = 1 << 20;

/// Reading ahead leaves this much of the downloads to readers that wait.
const SPARE_BYTES: u64 = 6 * BLOCK_BYTES;

/// How many blocks a pass over a whole object reads at once.
const BLOCKS_IN_FLIGHT: usize = 3;

/// A segment that is an object, and no manifest.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiered {
    pub cluster: ClusterId,
    pub name: ObjectName,
    pub seal: Seal,
    pub object: Object,
    carrier: Option<SegmentId>,
}

impl Tiered {
    pub(super) fn new(catalog: &Catalog, segment: &Segment) -> Option<Self> {
        let (cluster, name) = (catalog.counters().cluster, ObjectName::of(segment)?);
        let object = segment.object.filter(|it| it.manifest.is_none())?;
        Some(Self { cluster, name, seal: segment.seal?, object, carrier: segment.carrier() })
    }

    /// What is downloaded and cached for the sake of `bytes`. A small object is one part, which saves a request.
    fn part_with(&self, bytes: &Range<u64>) -> (String, Range<u64>) {
        let part = if self.object.size_bytes <= BLOCK_BYTES { 0..self.object.size_bytes } else { bytes.clone() };
        (format!("{}/{}/{}", self.cluster, self.name.path(), part.start), part)
    }
}

/// Gets and verifies the parts of objects.
#[derive(Clone)]
pub(super) struct Parts {
    pub(super) link: StoreLink,
    bookies: Bookies,
    pub(super) cache: Arc<dyn Cache>,
    downloads: Arc<Semaphore>,
}

impl Parts {
    pub(super) fn new(link: StoreLink, bookies: Bookies, cache: Arc<dyn Cache>) -> Self {
        Self { link, bookies, cache, downloads: Arc::new(Semaphore::new(DOWNLOAD_BYTES as usize)) }
    }

    pub(super) fn has_room_to_read_ahead(&self) -> bool {
        self.downloads.available_permits() >= SPARE_BYTES as usize
    }

    pub(super) async fn index(&self, tiered: &Tiered) -> Result<Index, BucketError> {
        let decode = |bytes: Bytes| match Index::decode(&bytes, tiered.name).map_err(|problem| problem.to_string())? {
            index if index.seal() == tiered.seal => Ok(index),
            _ => Err("it holds other offsets than the catalog says".to_owned()),
        };
        self.verified(tiered, tiered.object.index_at..tiered.object.size_bytes, decode).await
    }

    /// A block's entries, from the first that `reaches` what is sought.
    pub(super) async fn entries(
        &self,
        tiered: &Tiered,
        block: &Block,
        reaches: impl Fn(Offset, Timestamp) -> bool,
        limits: ReadLimits,
    ) -> Result<Vec<Entry>, BucketError> {
        let select = |bytes| select(bytes, tiered, block, &reaches, limits).map_err(|error| error.to_string());
        self.verified(tiered, block.bytes.clone(), select).await
    }

    /// Every entry of an object that ends after `from`, a block at a time.
    pub(super) async fn blocks<'a>(
        &'a self,
        tiered: &'a Tiered,
        from: Offset,
    ) -> Result<BoxStream<'a, Result<Vec<Entry>, BucketError>>, BucketError> {
        let blocks: Vec<_> = self.index(tiered).await?.blocks().filter(|block| block.offsets.end > from).collect();
        let reads = stream::iter(blocks).map(move |block| async move {
            let (mut entries, mut reached) = (Vec::new(), from);
            // A read stops short at damage, and the next one reports it.
            while reached < block.offsets.end {
                let limits = ReadLimits::bytes(usize::MAX);
                entries.extend(self.entries(tiered, &block, move |next, _| next > reached, limits).await?);
                reached = entries.last().map_or(block.offsets.end, |last: &Entry| last.header.contents.next_offset);
            }
            Ok(entries)
        });
        Ok(reads.buffered(BLOCKS_IN_FLIGHT).boxed())
    }

    pub(super) async fn checkpoint(&self, tiered: &Tiered) -> Result<Option<Entry>, BucketError> {
        let place = self.index(tiered).await?.checkpoint();
        if place.is_empty() {
            return Ok(None);
        }
        let first = |bytes| format::entries(bytes).next().map(|entry| entry?.detached()?.verify()).transpose();
        self.verified(tiered, place, |bytes| first(bytes).map_err(|error| error.to_string())).await
    }

    /// Gets `bytes` of an object, unverified.
    pub(super) async fn get(&self, tiered: &Tiered, bytes: &Range<u64>) -> Result<Bytes, BucketError> {
        let (key, part) = tiered.part_with(bytes);
        let (this, source, wanted) = (self.clone(), *tiered, part.clone());
        let download = async move { this.download(source, wanted).await };
        let got = self.cache.get(key, download.boxed()).await?;
        let within = |position: u64| (position.saturating_sub(part.start) as usize).min(got.len());
        Ok(got.slice(within(bytes.start)..within(bytes.end)))
    }

    async fn download(&self, tiered: Tiered, bytes: Range<u64>) -> Result<Bytes, BucketError> {
        let _memory = self.downloads.acquire_many(weight(&bytes)).await;
        if let Some(id) = tiered.carrier {
            return carrier::read(&self.bookies, id, bytes).await;
        }
        let (bucket, path) = (self.link.bucket().await?, tiered.name.path());
        let got = bucket.objects().get_range(&path, bytes.clone()).await.map_err(|error| bucket.explain(error))?;
        if got.len() as u64 != bytes.end - bytes.start {
            return Err(bucket.damaged(&path, &"it is cut short"));
        }
        Ok(got)
    }

    /// What `parse` makes of `bytes`. The fault may be the cache's or the network's, so it gets a second try.
    async fn verified<T>(
        &self,
        tiered: &Tiered,
        bytes: Range<u64>,
        parse: impl Fn(Bytes) -> Result<T, String>,
    ) -> Result<T, BucketError> {
        let mut problem = String::new();
        for _ in 0..2 {
            match parse(self.get(tiered, &bytes).await?) {
                Ok(parsed) => return Ok(parsed),
                Err(found) => problem = found,
            }
            self.cache.remove(&tiered.part_with(&bytes).0);
        }
        Err(match tiered.carrier {
            Some(id) => BucketError::Damaged(format!("the object in segment {id} is damaged: {problem}")),
            None => self.link.bucket().await?.damaged(&tiered.name.path(), &problem),
        })
    }
}

/// What a part counts as among the downloads, or among the reads.
pub(super) fn weight(part: &Range<u64>) -> u32 {
    (part.end - part.start).clamp(LEAST_BYTES, READ_BYTES) as u32
}

fn select(
    bytes: Bytes,
    tiered: &Tiered,
    block: &Block,
    reaches: impl Fn(Offset, Timestamp) -> bool,
    limits: ReadLimits,
) -> Result<Vec<Entry>, EntryError> {
    let (block_bytes, mut size_bytes, mut messages) = (bytes.len(), 0, 0);
    let (mut chosen, mut previous) = (Vec::new(), None);
    for entry in format::entries(bytes) {
        // What lies before a damaged header is sound. The read that starts there reports it.
        let entry = match entry {
            Err(_) if !chosen.is_empty() => break,
            entry => entry?,
        };
        let (header, contents) = (&entry.0, entry.0.contents);
        let follows = previous.replace(header.entry).is_none_or(|previous| previous + 1 == header.entry);
        let is_within = block.offsets.start <= contents.first_offset && contents.next_offset <= block.offsets.end;
        if header.segment != tiered.name.segment || !follows || !is_within {
            return Err(EntryError::DamagedHeader);
        }
        if chosen.is_empty() && !reaches(contents.next_offset, contents.latest_timestamp) {
            continue;
        }
        size_bytes += header.encoded().len() + header.payload_bytes();
        let has_enough = limits.max_messages > 0 && messages >= limits.max_messages as u64;
        if !chosen.is_empty() && (size_bytes > limits.max_bytes || has_enough) {
            break;
        }
        messages += contents.next_offset.0.saturating_sub(contents.first_offset.0);
        chosen.push(entry);
    }

    // A small answer must not keep its whole block alive for as long as a slow client takes.
    let is_small = size_bytes < block_bytes / 4;
    let verify = |entry: Unverified| if is_small { entry.detached()?.verify() } else { entry.verify() };
    let mut verified = chosen.into_iter().map(verify);
    let first = verified.next().ok_or(EntryError::DamagedHeader)??;
    Ok(std::iter::once(first).chain(verified.map_while(Result::ok)).collect())
}
