//! The catalog as a door may use it: to read, and not to change.

use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, MetadataClient};
use tidelog_proto::{Error, Result};
use tokio::sync::watch;

/// Long enough for metadata to elect a leader.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

/// The successive versions of the catalog. Cheap to clone.
#[derive(Clone)]
pub struct Catalogs(pub(crate) MetadataClient);

impl Catalogs {
    /// The last one that this broker has seen.
    pub fn current(&self) -> Arc<Catalog> {
        self.0.catalog()
    }

    /// One with every change that was made before this call.
    pub async fn sync(&self) -> Result<Arc<Catalog>> {
        Ok(self.0.sync().await?)
    }

    /// The same, with a group's latest offsets. In any other they may be old.
    pub async fn sync_group(&self, name: &str) -> Result<Arc<Catalog>> {
        Ok(self.0.sync_groups(vec![name.to_owned()]).await?)
    }

    /// Each new one.
    pub fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.0.watch()
    }
}

/// The latest catalog, or the last one seen while metadata is out of reach.
pub(crate) async fn latest(metadata: &MetadataClient) -> Arc<Catalog> {
    drop(tokio::time::timeout(CATCH_UP_TIMEOUT, metadata.sync()).await);
    metadata.catalog()
}

pub(crate) fn not_connected() -> Error {
    Error::unavailable("the broker is waiting for the metadata service; try again")
}
