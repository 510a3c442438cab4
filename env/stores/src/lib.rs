//! Object stores, and the cache in front of them: the real things behind [`tidelog_node::bucket`].
//!
//! [`Stores`] opens `s3://bucket/prefix` and `file:///path`, which behave alike: a finished write is durable, an
//! unfinished one is an open upload, deleting what is gone succeeds, and a store that is missing is never taken for an
//! object that is. [`HybridCache`] keeps what was read from them in memory and on disk.

mod cache;
mod failure;
mod folder;
mod location;
mod s3;

use std::sync::Arc;

use async_trait::async_trait;
use tidelog_node::bucket::{Bucket, BucketError, Buckets};

pub use crate::cache::{CacheConfig, CacheError, DiskCache, HybridCache};
use crate::folder::FolderBucket;
use crate::location::Location;
pub use crate::location::{canonical_url, folder_url};
pub use crate::s3::S3Access;
use crate::s3::S3Bucket;

/// Opens buckets of S3 and of whatever speaks its protocol, and folders.
#[derive(Clone, Debug, Default)]
pub struct Stores {
    create: bool,
    access: Option<S3Access>,
}

impl Stores {
    /// Stores that must exist already. S3's settings come from the `AWS_*` variables and the profiles.
    pub fn new() -> Self {
        Self::default()
    }

    /// Like [`Stores::new`], but [`Bucket::check`] creates a bucket or a folder that is missing.
    pub fn creating() -> Self {
        Self { create: true, access: None }
    }

    /// Reaches S3 with `access`, whatever the variables and profiles say.
    #[must_use]
    pub fn with_access(self, access: S3Access) -> Self {
        Self { access: Some(access), ..self }
    }
}

#[async_trait]
impl Buckets for Stores {
    async fn open(&self, url: &str) -> Result<Arc<dyn Bucket>, BucketError> {
        Ok(match Location::parse(url)? {
            Location::Folder(root) => Arc::new(FolderBucket::new(url, root, self.create)),
            Location::S3 { bucket, prefix } => {
                Arc::new(S3Bucket::open(url, bucket, prefix, self.access.as_ref(), self.create).await?)
            }
        })
    }
}
