//! A bookie's side of tiering: one attempt at each claim that the catalog gives it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidelog_env::Env;
use tidelog_metadata::{Catalog, Claim, Command, MetadataClient, Object, ObjectName, Seal, Segment, StoreLink, Work};
use tidelog_node::bucket::NoCache;
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::metadata::v1 as pb;
use tidelog_proto::{NodeId, Offset, PartitionId, Release, SegmentId};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::carrier::CarrierWriter;
use super::format::Index;
use super::multipart::Upload;
use super::parts::Parts;
use super::writer::{ObjectWriter, Sink, Written};
use super::{Failure, aside, checkpoint, compaction, manifests, multipart, rewrite, upload};
use crate::Bookies;
use crate::store::Store;

/// What all of a bookie's objects may take while they are being written.
const WRITING_BYTES: u64 = 4 * multipart::MEMORY_BYTES;

/// The catalog may change thousands of times a second, and nothing here is that urgent.
const CATALOG_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Worker {
    pub(super) env: Env,
    pub(super) metadata: MetadataClient,
    pub(super) store: Store,
    pub(super) bookies: Bookies,
    pub(super) link: StoreLink,
    pub(super) parts: Parts,
    writing_bytes: Semaphore,
}

impl Worker {
    pub(crate) fn new(env: &Env, metadata: &MetadataClient, store: &Store, link: StoreLink, bookies: Bookies) -> Self {
        Self {
            env: env.clone(),
            metadata: metadata.clone(),
            store: store.clone(),
            parts: Parts::new(link.clone(), bookies.clone(), Arc::new(NoCache)),
            bookies,
            link,
            writing_bytes: Semaphore::new(WRITING_BYTES as usize),
        }
    }

    pub(crate) async fn run(self, id: NodeId) {
        // A claim from before a restart may have an object already, and its name must not be written twice.
        let tried_before = loop {
            if let Ok(catalog) = self.metadata.sync().await {
                break catalog.store().last_claim;
            }
        };
        let (mut catalogs, this) = (self.metadata.watch(), Arc::new(self));
        let mut attempts = BTreeMap::new();
        catalogs.mark_changed();
        while catalogs.changed().await.is_ok() {
            let catalog = catalogs.borrow_and_update().clone();
            attempts.retain(|claim, _| catalog.claim(*claim).is_some());
            for claim in catalog.claims().filter(|claim| claim.bookie == id && catalog.is_cleared(claim)) {
                let attempt = || tidelog_env::spawn(this.clone().attempt(claim.clone(), claim.id > tried_before));
                attempts.entry(claim.id).or_insert_with(attempt);
            }
            drop(catalog);
            tokio::time::sleep(CATALOG_PAUSE).await;
        }
    }

    async fn attempt(self: Arc<Self>, claim: Claim, is_fresh: bool) {
        let done = match claim.work {
            _ if !is_fresh => Err(Failure::Restarted),
            Work::Upload => upload::run(&self, &claim).await.map(|()| Offset(0)),
            Work::Merge => rewrite::merge(&self, &claim).await.map(|()| Offset(0)),
            Work::Transfer => rewrite::transfer(&self, &claim).await.map(|()| Offset(0)),
            Work::Archive => manifests::archive(&self, &claim).await.map(|()| Offset(0)),
            Work::Recall => manifests::recall(&self, &claim).await.map(|()| Offset(0)),
            Work::SetAside => aside::run(&self, &claim).await.map(|()| Offset(0)),
            Work::Compact => compaction::run(&self, &claim).await,
        };
        // All but a compaction end with their result, and a claim may have been revoked meanwhile.
        if self.metadata.catalog().claim(claim.id).is_some() {
            let result = done.map_err(|failure| failure.to_string());
            if let Err(cause) = &result {
                tracing::warn!(cause, work = ?claim.work, partition = %claim.partition, "tiering will be tried again");
            }
            drop(self.metadata.propose_until_decided(Command::EndClaim { claim: claim.id, result }).await);
        }
    }

    /// Waits for the memory to write an object of about this size.
    pub(super) async fn room_for(&self, size_bytes: u64) -> Option<SemaphorePermit<'_>> {
        self.writing_bytes.acquire_many(size_bytes.min(multipart::MEMORY_BYTES) as u32).await.ok()
    }

    /// Starts the object for the segment `id`. It has this `place` among those of its claim.
    pub(super) async fn start(&self, claim: &Claim, id: SegmentId, place: usize) -> Result<ObjectWriter, Failure> {
        let sink = if claim.is_for_bookies {
            let replicas = self.metadata.catalog().settings_of(claim.partition).ok_or(Failure::Gone)?.replicas;
            Sink::Bookies(CarrierWriter::new(&self.bookies, claim.carrier(place), replicas as usize)?)
        } else {
            Sink::Bucket(Upload::new(self.link.bucket().await?, ObjectName::new(id, claim.id)))
        };
        Ok(ObjectWriter::start(sink, self.counts_messages(claim)).await?)
    }

    /// Whether a claim's objects are to have counts of their messages, because offsets will not tell.
    fn counts_messages(&self, claim: &Claim) -> bool {
        let catalog = self.metadata.catalog();
        let was_compacted = catalog.partition(claim.partition).is_some_and(|it| it.upkeep.compacted_to.0 > 0);
        let is_compacted = catalog.settings_of(claim.partition).is_some_and(|settings| settings.compact);
        catalog.format() >= Release::FORMAT_2 && (is_compacted || was_compacted)
    }

    /// Has a finished object recorded in the place of the segments that it stands for.
    pub(super) async fn record(&self, Written { index, carrier }: Written) -> Result<(), Failure> {
        let object = Object { carrier: carrier.as_ref().map(|it| it.id.number), ..index.object() };
        let (partition, first, last) = (PartitionId(index.0.partition), index.0.first_segment, index.0.segment);
        let (claim, seal) = (object.claim, index.seal());
        self.propose(Command::StoreObject { claim, partition, first, last, seal, object, carrier }).await
    }

    /// The segments that a claim is on.
    pub(super) fn claimed(&self, claim: &Claim) -> Vec<Segment> {
        let catalog = self.metadata.catalog();
        let segments = catalog.log_from(claim.segment(*claim.segments.start()));
        segments.take_while(|segment| claim.segments.contains(&segment.id.number)).cloned().collect()
    }

    /// The copy of a checkpoint that goes with a segment of this size.
    pub(super) fn copy_of(&self, checkpoint: Option<Entry>, seal: Seal) -> Option<Entry> {
        match self.metadata.catalog().format() >= Release::FORMAT_2 {
            true => checkpoint.map(|stored| checkpoint::in_proportion(stored, seal.size_bytes)),
            false => checkpoint,
        }
    }

    pub(super) async fn propose(&self, command: Command) -> Result<(), Failure> {
        Ok(self.metadata.propose_until_decided(command).await.map(drop)?)
    }
}

/// An index, still without its blocks, for an object that stands for the segments from `first` to `last`.
pub(super) fn describe(catalog: &Catalog, claim: &Claim, first: u64, last: u64, seal: Seal) -> Result<Index, Failure> {
    let partition = catalog.partition(claim.partition).ok_or(Failure::Gone)?;
    let topic = catalog.kept_topic(partition.topic).ok_or(Failure::Gone)?;
    Ok(Index(pb::ObjectIndex {
        cluster: catalog.counters().cluster.0,
        topic: topic.id.0,
        topic_name: topic.name.clone(),
        settings: Some(topic.settings.to_stored()),
        catalog_version: catalog.version(),
        partition: partition.id.0,
        partition_number: partition.number,
        first_segment: first,
        segment: last,
        claim: claim.id.0,
        seal: Some(seal.into()),
        is_set_aside: claim.work == Work::SetAside,
        ..pb::ObjectIndex::default()
    }))
}
