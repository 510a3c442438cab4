//! One node's way to the cluster's object store.

use std::sync::Arc;
use std::time::Duration;

use tidelog_env::Task;
use tidelog_node::bucket::{Bucket, BucketConfig, BucketError};
use tidelog_proto::{ClusterId, Error, ErrorCode};
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use super::Marker;
use crate::{Catalog, Command, MetadataClient, Refusal};

/// How long a starting node waits to hear whether the store is usable. One that is down must not keep it from serving.
pub(crate) const START_PATIENCE: Duration = Duration::from_secs(3);

const ATTACH_PAUSE: Duration = Duration::from_secs(2);

/// How often a node without a metadata leader looks whether its cluster has been recovered into another.
const ORPHAN_PAUSE: Duration = Duration::from_secs(2);

/// Opens the store that the catalog names, when it is first needed. Cheap to clone.
#[derive(Clone)]
pub struct StoreLink {
    config: BucketConfig,
    catalogs: watch::Receiver<Arc<Catalog>>,
    opened: Arc<OnceCell<Arc<dyn Bucket>>>,
    verified: Arc<OnceCell<()>>,
}

impl StoreLink {
    pub(crate) fn new(config: BucketConfig, catalogs: watch::Receiver<Arc<Catalog>>) -> Self {
        Self { config, catalogs, opened: Arc::default(), verified: Arc::default() }
    }

    /// Checks the store that this node names, if it names one. The task makes it the cluster's, if that has none.
    pub async fn start(config: BucketConfig, metadata: &MetadataClient) -> Result<(Self, Task), BucketError> {
        let link = Self::new(config, metadata.watch());
        link.check().await?;
        let (attaching, metadata) = (link.clone(), metadata.clone());
        let task = tidelog_env::spawn(async move {
            if let Some(command) = attaching.prepare().await
                && let Err(Refusal::Rejected(error)) = metadata.propose_until_decided(command).await
            {
                tracing::error!(%error, "this node's store is not used");
            }
        });
        Ok((link, task))
    }

    /// The cluster's store.
    pub async fn bucket(&self) -> Result<Arc<dyn Bucket>, BucketError> {
        let (bucket, cluster) = (self.unverified().await?, self.cluster());
        if !self.catalogs.borrow().store().is_read_only() {
            self.verified.get_or_try_init(|| Marker::verify(&*bucket, cluster)).await?;
        }
        Ok(bucket)
    }

    /// The cluster whose store it is.
    pub fn cluster(&self) -> ClusterId {
        self.catalogs.borrow().counters().cluster
    }

    /// The store that the catalog names, whoever's it is by now.
    pub(crate) async fn unverified(&self) -> Result<Arc<dyn Bucket>, BucketError> {
        let url = self.catalogs.borrow().store().url.clone();
        let is_read_only = self.catalogs.borrow().store().is_read_only();
        let open = || async { if is_read_only { self.open_for_reading(&url).await } else { self.open(&url).await } };
        self.opened.get_or_try_init(open).await.cloned()
    }

    /// Completes, with the reason, once this broker or bookie turns out to belong to a past of the cluster that has
    /// been given up. It must stop then: with open segments it would go on confirming messages that nobody will read.
    pub async fn until_superseded(&self, metadata: &MetadataClient) -> Error {
        tokio::select! {
            why = metadata.superseded() => why,
            why = self.until_recovered_elsewhere(metadata) => Error::new(ErrorCode::Conflict, why.to_string()),
        }
    }

    /// The metadata leader watches the store. Without one, as after the disaster that a recovery is for, each node does.
    async fn until_recovered_elsewhere(&self, metadata: &MetadataClient) -> BucketError {
        loop {
            metadata.out_of_touch().await;
            tokio::time::sleep(ORPHAN_PAUSE).await;
            if !metadata.is_in_touch()
                && !metadata.catalog().store().is_read_only()
                && let Ok(bucket) = self.unverified().await
                && let Ok(Some(marker)) = Marker::read(&*bucket).await
                && marker.cluster != metadata.catalog().counters().cluster
            {
                return marker.refusal(&*bucket);
            }
        }
    }

    /// Fails if the store that this node names is certainly unusable.
    pub(crate) async fn check(&self) -> Result<(), BucketError> {
        let Some(named) = &self.config.named else { return Ok(()) };
        let recorded = self.catalogs.borrow().store().url.clone();
        let usable = async {
            match recorded.as_str() {
                "" => self.claim(named).await,
                same if same == named => self.bucket().await.map(drop),
                _ => Err(BucketError::Refused(format!(
                    "the cluster's object store is {recorded}, and this node names {named}; correct --store"
                ))),
            }
        };
        match timeout(START_PATIENCE, usable).await {
            Ok(Err(BucketError::Unavailable(cause))) => tracing::warn!(cause, "the object store does not answer"),
            Err(_) => tracing::warn!(url = named, "the object store does not answer"),
            Ok(checked) => return checked,
        }
        Ok(())
    }

    /// If the cluster has no store and this node knows one: claims it, however long that takes, and returns the
    /// command that records it.
    pub(crate) async fn prepare(&self) -> Option<Command> {
        let url = self.config.wanted()?;
        while self.catalogs.borrow().store().url.is_empty() {
            match self.claim(url).await {
                Ok(()) => return Some(Command::SetStore { url: url.to_owned() }),
                Err(error) => tracing::warn!(%error, "cannot use the object store yet"),
            }
            tokio::time::sleep(ATTACH_PAUSE).await;
        }
        None
    }

    /// Opens a store without asking whose it is.
    pub(crate) async fn open(&self, url: &str) -> Result<Arc<dyn Bucket>, BucketError> {
        let bucket = self.open_for_reading(url).await?;
        bucket.check().await.map(|()| bucket)
    }

    /// The same without the check, which would create a missing bucket or refuse one that cannot be written.
    pub(crate) async fn open_for_reading(&self, url: &str) -> Result<Arc<dyn Bucket>, BucketError> {
        let stores = self.config.stores.as_ref().filter(|_| !url.is_empty());
        stores.ok_or_else(|| BucketError::Refused("there is no object store".to_owned()))?.open(url).await
    }

    async fn claim(&self, url: &str) -> Result<(), BucketError> {
        Marker::claim(&*self.open(url).await?, self.cluster()).await
    }
}
