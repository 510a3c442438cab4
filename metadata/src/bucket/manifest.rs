//! Manifests: the lists in which the bucket keeps a partition's history, so that the catalog need not.
//!
//! In the catalog, a manifest looks like one large tiered segment: it has the number of its newest segment, and a seal
//! that spans them all. Its object holds their records. Once there are many, runs of them move into pages, and runs of
//! pages into deeper pages. A page is listed just as a manifest is in the catalog, so one kind of object serves for both.
//!
//! No object ever changes. Adding segments writes a new manifest, which keeps the old one's pages. Taking the oldest ones
//! out writes nothing: the record in the catalog says where the live part begins.

use async_trait::async_trait;
use bytes::Bytes;
use object_store::PutMode;
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::{ClaimId, EntryId};

use super::ObjectName;
use crate::store::frame;
use crate::wire::{Wire, pb};
use crate::{Manifest, Object, Seal, Segment};

/// A page of so many records has 8 KB. Two reads then find one of 16,000 segments, and three one of two million.
const PAGE_RECORDS: usize = 128;

/// What a manifest lists.
#[derive(Debug, Default)]
pub struct Listed {
    /// Oldest first.
    pub segments: Vec<Segment>,
    /// The manifest itself, and the pages that those segments are on.
    pub lists: Vec<Segment>,
}

/// A way to read manifests: straight from the bucket, or through a cache.
#[async_trait]
pub trait ReadManifests: Sync {
    /// The live records of one manifest or page, oldest first. There is at least one.
    async fn records(&self, list: &Segment) -> Result<Vec<Segment>, BucketError>;

    /// Up to `most` of a manifest's segments, from the number `from` on. Any other segment stands for itself.
    async fn listed(&self, manifest: &Segment, from: u64, most: usize) -> Result<Listed, BucketError> {
        let (mut listed, mut unread) = (Listed::default(), vec![manifest.clone()]);
        while listed.segments.len() < most
            && let Some(next) = unread.pop()
        {
            if next.manifest().is_none() {
                listed.segments.push(next);
                continue;
            }
            unread.extend(self.records(&next).await?.into_iter().rev().take_while(|it| it.id.number >= from));
            listed.lists.push(next);
        }
        Ok(listed)
    }

    /// The first segment of a manifest for which `reaches` holds, or else its last, and the size of those after it.
    async fn locate(
        &self,
        manifest: &Segment,
        reaches: &(dyn for<'a> Fn(&'a Seal) -> bool + Sync),
    ) -> Result<(Segment, u64), BucketError> {
        let (mut found, mut later_bytes) = (manifest.clone(), 0);
        while found.manifest().is_some() {
            let mut records = self.records(&found).await?;
            let place = records.iter().position(|it| reaches(&seal(it))).unwrap_or(records.len() - 1);
            later_bytes += records.drain(place + 1..).map(|later| seal(&later).size_bytes).sum::<u64>();
            found = records.swap_remove(place);
        }
        Ok((found, later_bytes))
    }
}

#[async_trait]
impl ReadManifests for &dyn Bucket {
    async fn records(&self, list: &Segment) -> Result<Vec<Segment>, BucketError> {
        Manifest::decode(*self, list, &super::read(*self, &name(list).path()).await?)
    }
}

impl Manifest {
    /// Writes a manifest of `run`, and returns its record. The segments are tiered and follow each other without a hole.
    /// The first may be a manifest itself.
    pub async fn write(
        bucket: &dyn Bucket,
        reader: &dyn ReadManifests,
        run: &[Segment],
        claim: ClaimId,
    ) -> Result<Segment, BucketError> {
        let mut records = match run {
            [first, rest @ ..] if first.manifest().is_some() => [&reader.records(first).await?, rest].concat(),
            _ => run.to_vec(),
        };
        let is_page = |records: &[Segment]| records.iter().all(|it| depth(it) == depth(&records[0]));
        while let Some(at) = records.windows(PAGE_RECORDS).position(is_page) {
            let page = summary(&records[at..][..PAGE_RECORDS], claim, depth(&records[at]) + 1);
            let moved: Vec<_> = records.splice(at..at + PAGE_RECORDS, [page.clone()]).collect();
            put(bucket, &page, moved).await?;
        }
        let manifest = summary(run, claim, 0);
        put(bucket, &manifest, records).await.map(|()| manifest)
    }

    /// The object of a manifest or page that has these records.
    pub fn encode(list: &Segment, records: Vec<Segment>) -> Bytes {
        let mut bytes = Vec::new();
        frame::put(&mut bytes, &pb::ManifestRecords { claim: name(list).claim.0, records: records.to_wire() });
        bytes.into()
    }

    /// The live records in the object of a manifest or page, if they are all that `list` stands for.
    pub fn decode(bucket: &dyn Bucket, list: &Segment, bytes: &[u8]) -> Result<Vec<Segment>, BucketError> {
        let path = name(list).path();
        let (pb::ManifestRecords { claim, records }, _) = super::unframe(bucket, &path, bytes, 0)?;
        let mut records: Vec<Segment> = Wire::from_wire(records, "records").map_err(|it| bucket.damaged(&path, &it))?;
        let Self { first_segment, page_depth, .. } = list.manifest().unwrap_or_default();
        records.retain(|record| record.id.number >= first_segment);
        if let Some(Segment { seal: Some(own), object: Some(Object { manifest: Some(page), .. }), .. }) =
            records.first_mut()
        {
            page.first_segment = page.first_segment.max(first_segment);
            own.first_offset = own.first_offset.max(seal(list).first_offset);
        }
        let deepest = page_depth.checked_sub(1).unwrap_or(u32::MAX);
        let fits = |it: &Segment| it.manifest().is_none_or(|page| (1..=deepest).contains(&page.page_depth));
        if claim != name(list).claim.0 || !records.iter().all(fits) || !list.is_made_of(&records) {
            return Err(bucket.damaged(&path, &"it lists other segments than the catalog says"));
        }
        Ok(records)
    }
}

async fn put(bucket: &dyn Bucket, list: &Segment, records: Vec<Segment>) -> Result<(), BucketError> {
    let (path, bytes) = (name(list).path(), Manifest::encode(list, records));
    match bucket.objects().put_opts(&path, bytes.clone().into(), PutMode::Create.into()).await {
        // The store's client may have repeated the request. Reading back tells whose it is.
        Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => {}
        Err(error) => return Err(bucket.explain(error)),
    }
    if super::read(bucket, &path).await? != bytes {
        return Err(bucket.damaged(&path, &"it does not read back as it was written"));
    }
    Ok(())
}

/// The one record that stands for `run`.
fn summary(run: &[Segment], claim: ClaimId, page_depth: u32) -> Segment {
    let (oldest, newest) = (&run[0], &run[run.len() - 1]);
    let sum = |part: fn(&Segment) -> u64| run.iter().map(part).sum();
    let first_segment = oldest.manifest().map_or(oldest.id.number, |manifest| manifest.first_segment);
    let manifest = Some(Manifest { first_segment, objects: sum(Segment::objects), page_depth });
    let (first_offset, size_bytes) = (seal(oldest).first_offset, sum(|it| seal(it).size_bytes));
    let object = Object { claim, size_bytes: sum(Segment::tiered_bytes), manifest, ..Object::default() };
    let seal = Seal { end: EntryId(1), first_offset, size_bytes, ..seal(newest) };
    Segment { seal: Some(seal), object: Some(object), ..newest.clone() }
}

fn name(list: &Segment) -> ObjectName {
    ObjectName::of(list).expect("a manifest is an object")
}

fn seal(record: &Segment) -> Seal {
    record.seal.expect("what is tiered is sealed")
}

fn depth(record: &Segment) -> u32 {
    record.manifest().map_or(0, |page| page.page_depth)
}
