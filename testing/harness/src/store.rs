//! A store as a test looks into it: from the side, past any proxy, and without a runtime.

use std::sync::Arc;

use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use tidelog_node::bucket::{Bucket, Buckets};
use tidelog_stores::{Stores, folder_url};

use crate::Sandbox;
use crate::background::Background;

/// A prefix of a bucket, or a folder. Paths are relative to it.
pub struct Store {
    bucket: Arc<dyn Bucket>,
    background: Background,
}

impl Store {
    /// A new folder in the sandbox.
    pub fn folder(sandbox: &Sandbox) -> Self {
        Self::create(&Stores::creating(), &folder_url(sandbox.path("store").as_ref()).unwrap())
    }

    pub(crate) fn create(stores: &Stores, url: &str) -> Self {
        let background = Background::new();
        let bucket = background.wait(stores.open(url)).unwrap();
        background.wait(bucket.check()).unwrap();
        Self { bucket, background }
    }

    /// What `--store` takes.
    pub fn url(&self) -> &str {
        self.bucket.url()
    }

    /// The path and the size of every object, in the order of their paths.
    pub fn objects(&self) -> Vec<(String, u64)> {
        let listing = self.bucket.objects().list(None).map_ok(|object| (object.location.into(), object.size));
        let mut objects: Vec<_> = self.background.wait(listing.try_collect()).unwrap();
        objects.sort();
        objects
    }

    /// The objects that are being uploaded in parts, or were when their writer died.
    pub fn open_uploads(&self) -> Vec<String> {
        let uploads = self.background.wait(self.bucket.open_uploads()).unwrap();
        uploads.into_iter().map(|upload| upload.path.into()).collect()
    }

    /// A whole object.
    pub fn read(&self, path: &str) -> Vec<u8> {
        let read = async { self.bucket.objects().get(&Path::parse(path)?).await?.bytes().await };
        self.background.wait(read).unwrap().into()
    }

    /// Creates or overwrites an object.
    pub fn write(&self, path: &str, content: impl Into<Vec<u8>>) {
        self.background.wait(self.bucket.objects().put(&Path::parse(path).unwrap(), content.into().into())).unwrap();
    }

    /// Deletes an object.
    pub fn delete(&self, path: &str) {
        self.background.wait(self.bucket.objects().delete(&Path::parse(path).unwrap())).unwrap();
    }

    /// Starts an upload and leaves it open, as a writer that dies does.
    pub fn abandon_upload(&self, path: &str) {
        let upload =
            async { self.bucket.objects().put_multipart(&Path::parse(path)?).await?.put_part("part".into()).await };
        self.background.wait(upload).unwrap();
    }
}
