//! object_store's S3 client under a prefix, with one correction. It calls every 404 `NotFound`, and a caller that took
//! a missing bucket for a missing object would conclude that data is gone.

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::diagnosis::{Failure, Target};
use crate::failure::carry;

#[derive(Debug, derive_more::Display)]
#[display("{}", target.url)]
pub(super) struct Objects {
    store: PrefixStore<AmazonS3>,
    target: Arc<Target>,
}

impl Objects {
    pub(super) fn new(store: AmazonS3, prefix: Path, target: Arc<Target>) -> Self {
        Self { store: PrefixStore::new(store, prefix), target }
    }

    fn correction(&self) -> impl Fn(Error) -> Error + use<> {
        let target = self.target.clone();
        move |error| match error {
            Error::NotFound { .. } if !Failure::from(&error).is("NoSuchKey") => {
                carry(target.explain_object_error(&error))
            }
            error => error,
        }
    }
}

#[async_trait]
impl ObjectStore for Objects {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.store.put_opts(location, payload, options).await.map_err(self.correction())
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.store.put_multipart_opts(location, options).await.map_err(self.correction())
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let found = match self.store.get_opts(location, options.clone()).await {
            // Only the answer to a GET has a body that says what is missing or wrong.
            Err(error) if options.head && Failure::from(&error).lacks_detail() => {
                self.store.get_opts(location, options.with_head(false)).await
            }
            found => found,
        };
        found.map_err(self.correction())
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.store.delete_stream(locations).map_err(self.correction()).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list(prefix)
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list_with_offset(prefix, offset)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.store.copy_opts(from, to, options).await.map_err(self.correction())
    }
}
