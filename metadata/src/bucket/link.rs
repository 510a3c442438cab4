//! One node's way to the cluster's object store.

use std::sync::Arc;
use std::time::Duration;

use tidelog_env::Task;
use tidelog_env::bucket::{Bucket, BucketConfig, BucketError};
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use super::Marker;
use crate::{Catalog, Command, MetadataClient, Refusal};

/// How long a starting node waits to hear whether the store is usable. One that is down must not keep it from serving.
const START_PATIENCE: Duration = Duration::from_secs(3);

const ATTACH_PAUSE: Duration = Duration::from_secs(2);

/// Opens the store that the catalog names, when it is first needed. Cheap to clone.
#[derive(Clone)]
pub struct StoreLink {
    config: BucketConfig,
    catalogs: watch::Receiver<Arc<Catalog>>,
    bucket: Arc<OnceCell<Arc<dyn Bucket>>>,
}

impl StoreLink {
    pub(crate) fn new(config: BucketConfig, catalogs: watch::Receiver<Arc<Catalog>>) -> Self {
        Self { config, catalogs, bucket: Arc::default() }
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
        let catalog = self.catalogs.borrow().clone();
        let open = async || {
            let bucket = self.open(&catalog.store().url).await?;
            Marker::verify(&*bucket, catalog.counters().cluster).await.map(|()| bucket)
        };
        self.bucket.get_or_try_init(open).await.cloned()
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
        let stores = self.config.stores.as_ref().filter(|_| !url.is_empty());
        let bucket =
            stores.ok_or_else(|| BucketError::Refused("there is no object store".to_owned()))?.open(url).await?;
        bucket.check().await.map(|()| bucket)
    }

    async fn claim(&self, url: &str) -> Result<(), BucketError> {
        let cluster = self.catalogs.borrow().counters().cluster;
        Marker::claim(&*self.open(url).await?, cluster).await
    }
}
