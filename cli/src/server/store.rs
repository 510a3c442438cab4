//! The flags for the object store, and for a broker's cache of it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use bookkeeper_lite::rehearse;
use clap::Args;
use tidelog_env::Env;
use tidelog_metadata::{Examine, Store};
use tidelog_node::bucket::{Bucket, BucketConfig, BucketError, Buckets, Cache};
use tidelog_proto::units::parse_size;
use tidelog_stores::{CacheConfig, DiskCache, HybridCache, Stores, canonical_url, folder_url};

#[derive(Args)]
pub(crate) struct StoreArg {
    /// The object store that sealed segments go to: s3://BUCKET/PREFIX or file:///PATH [default: the cluster's]
    #[arg(long, value_name = "URL", value_parser = canonical_url)]
    pub(crate) store: Option<String>,
}

impl StoreArg {
    pub(super) fn config(&self) -> BucketConfig {
        BucketConfig { named: self.store.clone(), fallback: None, stores: Some(Arc::new(Stores::new())) }
    }

    /// For `dev`: a missing bucket is created, and without one the store is `folder`.
    pub(super) fn config_with_folder(&self, folder: &Path) -> anyhow::Result<BucketConfig> {
        let stores = WithFolder { stores: Stores::creating(), folder: folder_url(&std::path::absolute(folder)?)? };
        Ok(BucketConfig {
            fallback: Some(Store::OWN_FOLDER.to_owned()),
            stores: Some(Arc::new(stores)),
            ..self.config()
        })
    }

    /// Creates the bucket if it is missing.
    pub(crate) async fn create(&self) -> Result<(), BucketError> {
        let Some(url) = &self.store else { return Ok(()) };
        match Stores::creating().open(url).await?.check().await {
            // The nodes wait for it, and say so.
            Err(BucketError::Unavailable(_)) => Ok(()),
            checked => checked,
        }
    }
}

#[derive(Args)]
pub(crate) struct ReadOnlyArg {
    /// Serve what another cluster has tiered to --store, and change nothing there
    #[arg(long, requires = "store")]
    pub(crate) read_only: bool,
}

impl ReadOnlyArg {
    pub(super) fn examine(&self) -> Option<Examine> {
        self.read_only.then_some(rehearse)
    }
}

#[derive(Debug)]
struct WithFolder {
    stores: Stores,
    folder: String,
}

#[async_trait::async_trait]
impl Buckets for WithFolder {
    async fn open(&self, url: &str) -> Result<Arc<dyn Bucket>, BucketError> {
        self.stores.open(if url == Store::OWN_FOLDER { &self.folder } else { url }).await
    }
}

#[derive(Args)]
pub(super) struct CacheArgs {
    /// The memory that keeps tiered messages which have been read, or are about to be
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "128MiB")]
    cache_memory: u64,
    /// A directory of its own that keeps more of them [default: none]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most disk space to fill in --cache-dir
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "4GiB")]
    cache_size: u64,
}

impl CacheArgs {
    pub(super) async fn open(&self) -> anyhow::Result<Arc<dyn Cache>> {
        let disk = self.cache_dir.clone().map(|dir| DiskCache { dir, size_bytes: self.cache_size });
        let config = CacheConfig { memory_bytes: usize::try_from(self.cache_memory).unwrap_or(usize::MAX), disk };
        Ok(Arc::new(HybridCache::open(&Env::real(), config).await.context("cannot open the cache")?))
    }
}
