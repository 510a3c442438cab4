//! A folder as a store. An object is a file at its path, and several processes may share the folder.

mod files;
mod objects;

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use async_trait::async_trait;
use object_store::ObjectStore;
use tidelog_node::bucket::{Bucket, BucketError, OpenUpload};

use self::objects::Folder;
use crate::failure::{cause, cut_short, exists_already, not_found, root_cause};

#[derive(Debug)]
pub(crate) struct FolderBucket {
    url: String,
    folder: Folder,
    create: bool,
}

impl FolderBucket {
    pub(crate) fn new(url: &str, root: PathBuf, create: bool) -> Self {
        Self { url: url.to_owned(), folder: Folder::new(url, root), create }
    }
}

#[async_trait]
impl Bucket for FolderBucket {
    fn url(&self) -> &str {
        &self.url
    }

    fn objects(&self) -> &dyn ObjectStore {
        &self.folder
    }

    async fn check(&self) -> Result<(), BucketError> {
        if self.create {
            self.folder.create().await.map_err(|error| self.explain(error))?;
        }
        self.folder.run(files::check_access).await.map_err(|error| self.explain(error))
    }

    async fn open_uploads(&self) -> Result<Vec<OpenUpload>, BucketError> {
        self.folder.run(files::open_uploads).await.map_err(|error| self.explain(error))
    }

    async fn abort(&self, upload: &OpenUpload) -> Result<(), BucketError> {
        let upload = upload.clone();
        self.folder.run(move |root| files::abort(root, &upload)).await.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: object_store::Error) -> BucketError {
        let url = &self.url;
        if let Some(explained) = cause::<BucketError>(&error) {
            return explained.clone();
        }
        let why = root_cause(&error);
        match (&error, cause::<io::Error>(&error).map(io::Error::kind)) {
            (object_store::Error::NotFound { path, .. }, _) => not_found(url, path),
            (object_store::Error::AlreadyExists { path, .. }, _) => exists_already(url, path),
            (_, Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)) => BucketError::Refused(format!(
                "cannot use the store {url}: {why}; let the user that runs Tidelog read and write the folder"
            )),
            (_, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) => BucketError::Unavailable(format!(
                "the disk of the store {url} is full; free space, or shorten retention"
            )),
            (_, Some(ErrorKind::NotADirectory | ErrorKind::AlreadyExists | ErrorKind::InvalidFilename)) => {
                BucketError::Refused(format!("cannot use the store {url}: {why}; name a folder of its own"))
            }
            (_, Some(ErrorKind::InvalidInput)) => BucketError::Refused(format!("cannot use the store {url}: {why}")),
            (_, Some(ErrorKind::UnexpectedEof)) => cut_short(url),
            (_, Some(_)) => BucketError::Unavailable(format!("the store {url} failed: {why}; check its disk")),
            // object_store keeps the type of this error private.
            (_, None) if why.starts_with("Wanted range") => cut_short(url),
            (_, None) => BucketError::Refused(format!("cannot use the store {url}: {why}")),
        }
    }
}
