//! A folder as an [`ObjectStore`].
//!
//! Reads and listings are `LocalFileSystem`'s. That alone would take a missing folder for an empty one, make it anew on
//! a write, and wait for ever on a dead network mount, so every call starts with a look at the folder and has a
//! deadline.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path as ObjectPath;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use tidelog_env::Env;
use tidelog_node::bucket::BucketError;

use super::files::{self, Existing, Staged};
use crate::failure::{carry, upload_gone};

/// Enough to flush a whole segment to a slow disk.
const DEADLINE: Duration = Duration::from_secs(60);

/// The most that a read holds at a time. A block of an object comes in one piece, and so is never copied.
const CHUNK_BYTES: u64 = 8 << 20;

#[derive(Clone, Debug, derive_more::Display)]
#[display("{url}")]
pub(super) struct Folder {
    url: Arc<str>,
    root: Arc<Path>,
}

impl Folder {
    pub(super) fn new(url: &str, root: PathBuf) -> Self {
        Self { url: url.into(), root: root.into() }
    }

    pub(super) async fn create(&self) -> Result<()> {
        let root = self.root.clone();
        self.in_time(Env::real().on_disk(move |disk| disk.create_dir(&root).map_err(failed))).await
    }

    /// Runs blocking calls on the folder, if it is there.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { url, root } = self.clone();
        let checked = move |_: &_| match root.metadata() {
            Ok(found) if found.is_dir() => job(&root).map_err(failed),
            Ok(_) => Err(failed(ErrorKind::NotADirectory.into())),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(carry(BucketError::Refused(format!(
                "the folder of the store {url} does not exist; create or mount {}, or correct --store",
                root.display()
            )))),
            Err(error) => Err(failed(error)),
        };
        self.in_time(Env::real().on_disk(checked)).await
    }

    async fn reader(&self) -> Result<LocalFileSystem> {
        self.run(|root| Ok(LocalFileSystem::new_with_prefix(root))).await?
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(DEADLINE, call).await.unwrap_or_else(|_| {
            let problem = format!("the store {} did not answer within {DEADLINE:?}; check its disk", self.url);
            Err(carry(BucketError::Unavailable(problem)))
        })
    }

    /// `items`, with a deadline for each.
    fn each_in_time<T: Send + 'static>(&self, items: BoxStream<'static, Result<T>>) -> BoxStream<'static, Result<T>> {
        let next = |(folder, mut items): (Self, BoxStream<'static, Result<T>>)| async move {
            Ok(folder.in_time(items.try_next()).await?.map(|item| (item, (folder, items))))
        };
        stream::try_unfold((self.clone(), items), next).boxed()
    }
}

#[async_trait]
impl ObjectStore for Folder {
    async fn put_opts(&self, location: &ObjectPath, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let existing = match options.mode {
            PutMode::Overwrite => Existing::Replace,
            PutMode::Create => Existing::Keep,
            PutMode::Update(_) => {
                return Err(Error::NotImplemented {
                    operation: "`PutMode::Update`".into(),
                    implementer: self.to_string(),
                });
            }
        };
        let object = location.clone();
        let put = self.run(move |root| {
            let staged = Staged::create(root, &object)?;
            let published = staged.write_at(&payload, 0).and_then(|()| staged.publish(root, existing));
            // What cannot be discarded stays an open upload.
            Ok(published.inspect_err(|_| drop(staged.discard(root))))
        });
        written(self, location, put.await?)
    }

    async fn put_multipart_opts(
        &self,
        location: &ObjectPath,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let object = location.clone();
        let staged = Arc::new(self.run(move |root| Staged::create(root, &object)).await?);
        Ok(Box::new(Upload { folder: self.clone(), location: location.clone(), staged, size_bytes: 0 }))
    }

    async fn get_opts(&self, location: &ObjectPath, options: GetOptions) -> Result<GetResult> {
        let mut found = match self.in_time(self.reader().await?.get_opts(location, options)).await {
            Err(Error::NotFound { source, .. }) => return Err(Error::NotFound { path: location.to_string(), source }),
            found => found?,
        };
        if let GetResultPayload::File(file, _) = found.payload {
            let (folder, file, range) = (self.clone(), Arc::new(file), found.range.clone());
            let chunks = stream::iter(range.clone().step_by(CHUNK_BYTES as usize)).then(move |start| {
                let (folder, file, size_bytes) = (folder.clone(), file.clone(), CHUNK_BYTES.min(range.end - start));
                async move { folder.run(move |_| files::read_at(&file, start, size_bytes as usize)).await }
            });
            found.payload = GetResultPayload::Stream(chunks.boxed());
        }
        Ok(found)
    }

    fn delete_stream(&self, objects: BoxStream<'static, Result<ObjectPath>>) -> BoxStream<'static, Result<ObjectPath>> {
        let folder = self.clone();
        let delete = move |object: ObjectPath| {
            let folder = folder.clone();
            async move { folder.run(move |root| files::delete(root, &object).map(|()| object)).await }
        };
        objects.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&ObjectPath>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (folder, prefix) = (self.clone(), prefix.cloned());
        let listing = async move { Ok(folder.each_in_time(folder.reader().await?.list(prefix.as_ref()))) };
        listing.try_flatten_stream().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&ObjectPath>) -> Result<ListResult> {
        self.in_time(self.reader().await?.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &ObjectPath, to: &ObjectPath, options: CopyOptions) -> Result<()> {
        self.in_time(self.reader().await?.with_fsync(true).copy_opts(from, to, options)).await
    }
}

/// As with S3, one that is dropped stays open until somebody aborts it.
#[derive(Debug)]
struct Upload {
    folder: Folder,
    location: ObjectPath,
    staged: Arc<Staged>,
    /// Of all the parts that were handed in, written or not.
    size_bytes: u64,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        let (folder, staged, position) = (self.folder.clone(), self.staged.clone(), self.size_bytes);
        self.size_bytes += part.content_length() as u64;
        async move { folder.run(move |_| staged.write_at(&part, position)).await }.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        // A part that failed, or was never awaited, would be a run of zeros.
        if self.staged.written_bytes() != self.size_bytes {
            let problem = format!("a part of {} is not written; start the upload again", self.location);
            return Err(carry(BucketError::Unavailable(problem)));
        }
        let staged = self.staged.clone();
        let published = self.folder.run(move |root| Ok(staged.publish(root, Existing::Replace))).await?;
        written(&self.folder, &self.location, published)
    }

    async fn abort(&mut self) -> Result<()> {
        let staged = self.staged.clone();
        self.folder.run(move |root| staged.discard(root)).await
    }
}

/// The outcome of [`Staged::publish`], in object_store's terms.
fn written(folder: &Folder, location: &ObjectPath, published: io::Result<()>) -> Result<PutResult> {
    match published {
        Ok(()) => Ok(PutResult { e_tag: None, version: None, extensions: Default::default() }),
        Err(error) => Err(match error.kind() {
            ErrorKind::AlreadyExists => Error::AlreadyExists { path: location.to_string(), source: error.into() },
            ErrorKind::NotFound => carry(upload_gone(&folder.url)),
            _ => failed(error),
        }),
    }
}

fn failed(error: io::Error) -> Error {
    Error::Generic { store: "folder", source: error.into() }
}
