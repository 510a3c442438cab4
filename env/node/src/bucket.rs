//! The object store, and the cache in front of it. `tidelog-stores` has the real ones.

use std::fmt::{Debug, Display};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

/// Why the object store did not do as asked. Each says the cause, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BucketError {
    /// The bucket is there, and the object is not.
    #[error("{0}")]
    NotFound(String),
    /// An object is not as it was written.
    #[error("{0}")]
    Damaged(String),
    /// Waiting will not help: the bucket is missing, the credentials are wrong, or the prefix is another cluster's.
    #[error("{0}")]
    Refused(String),
    /// The store is down or slow. A write may have happened.
    #[error("{0}")]
    Unavailable(String),
}

/// What a node is told about the object store. By default it has no way to any.
#[derive(Clone, Debug, Default)]
pub struct BucketConfig {
    /// The store that the node names. It refuses to start if the cluster has another.
    pub named: Option<String>,
    /// The store to use if neither the node nor the cluster names one.
    pub fallback: Option<String>,
    /// Opens whichever it is.
    pub stores: Option<Arc<dyn Buckets>>,
}

impl BucketConfig {
    /// The store that this node would give a cluster that has none.
    pub fn wanted(&self) -> Option<&str> {
        self.named.as_deref().or(self.fallback.as_deref())
    }
}

/// Opens object stores by URL.
#[async_trait]
pub trait Buckets: Debug + Send + Sync {
    /// The store at `url`. It is not contacted yet, so this fails only for a bad URL or bad settings.
    async fn open(&self, url: &str) -> Result<Arc<dyn Bucket>, BucketError>;
}

/// One prefix of a bucket, or one folder. Every path is relative to it, and every call ends by itself in bounded time.
#[async_trait]
pub trait Bucket: Debug + Send + Sync {
    /// The URL that it was opened with.
    fn url(&self) -> &str;

    /// Its objects. A finished write is durable, and a failed call has been retried with backoff already.
    fn objects(&self) -> &dyn ObjectStore;

    /// Makes sure that the bucket exists and accepts our credentials. One that is to be created if missing is created.
    async fn check(&self) -> Result<(), BucketError>;

    /// The multipart uploads that have been started, and neither completed nor aborted.
    async fn open_uploads(&self) -> Result<Vec<OpenUpload>, BucketError>;

    /// Discards an upload's parts. Done if it is gone already.
    async fn abort(&self, upload: &OpenUpload) -> Result<(), BucketError>;

    /// What a failure of [`Self::objects`] means.
    fn explain(&self, error: object_store::Error) -> BucketError;

    /// Deletes an object. Done if it is gone already.
    async fn delete(&self, path: &Path) -> Result<(), BucketError> {
        match self.objects().delete(path).await.map_err(|error| self.explain(error)) {
            Err(BucketError::NotFound(_)) => Ok(()),
            deleted => deleted,
        }
    }

    /// Says that an object is damaged, and how.
    fn damaged(&self, path: &Path, how: &dyn Display) -> BucketError {
        BucketError::Damaged(format!("the object {}/{path} is damaged: {how}", self.url()))
    }
}

/// An unfinished multipart upload, which takes up space and is not in any listing of objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenUpload {
    /// The object that it would become.
    pub path: Path,
    /// The store's name for it.
    pub id: String,
}

/// A store in memory, for tests. It never fails, and an unfinished upload leaves nothing in it.
#[derive(Debug, Default)]
pub struct MemoryBucket(InMemory);

#[async_trait]
impl Bucket for MemoryBucket {
    fn url(&self) -> &str {
        "memory:"
    }

    fn objects(&self) -> &dyn ObjectStore {
        &self.0
    }

    async fn check(&self) -> Result<(), BucketError> {
        Ok(())
    }

    async fn open_uploads(&self) -> Result<Vec<OpenUpload>, BucketError> {
        Ok(Vec::new())
    }

    async fn abort(&self, _: &OpenUpload) -> Result<(), BucketError> {
        Ok(())
    }

    fn explain(&self, error: object_store::Error) -> BucketError {
        match error {
            object_store::Error::NotFound { .. } => BucketError::NotFound(error.to_string()),
            _ => BucketError::Refused(error.to_string()),
        }
    }
}

/// A read from the object store.
pub type Download = BoxFuture<'static, Result<Bytes, BucketError>>;

/// Keeps parts of objects near. Objects never change, so a part that is kept is never stale.
#[async_trait]
pub trait Cache: Debug + Send + Sync {
    /// The part called `key`, from `download` unless it is kept. Concurrent calls for one key share one download,
    /// which goes on when they are dropped. A failure is not kept.
    async fn get(&self, key: String, download: Download) -> Result<Bytes, BucketError>;

    /// Forgets a part that has turned out to be damaged.
    fn remove(&self, key: &str);

    /// How much it keeps in memory, which bounds how far it pays to read ahead.
    fn memory_bytes(&self) -> usize;
}

/// A cache that keeps nothing.
#[derive(Debug)]
pub struct NoCache;

#[async_trait]
impl Cache for NoCache {
    async fn get(&self, _: String, download: Download) -> Result<Bytes, BucketError> {
        download.await
    }

    fn remove(&self, _: &str) {}

    fn memory_bytes(&self) -> usize {
        0
    }
}
