//! Sends an object's bytes to the bucket, in bounded memory: in one request if it is small, and otherwise in parts.

use std::collections::VecDeque;
use std::sync::Arc;

use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStoreExt, PutMode};
use tidelog_env::Task;
use tidelog_metadata::ObjectName;
use tidelog_node::bucket::{Bucket, BucketError};

const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 2;

/// The most memory that one upload takes.
pub(super) const MEMORY_BYTES: u64 = (PART_BYTES * (PARTS_IN_FLIGHT + 1)) as u64;

pub(super) struct Upload {
    bucket: Arc<dyn Bucket>,
    path: Path,
    unsent: Vec<u8>,
    upload: Option<Box<dyn MultipartUpload>>,
    parts: VecDeque<Task<object_store::Result<()>>>,
}

impl Upload {
    /// If it is dropped half-way, the sweep aborts it.
    pub(super) fn new(bucket: Arc<dyn Bucket>, name: ObjectName) -> Self {
        Self { bucket, path: name.path(), unsent: Vec::new(), upload: None, parts: VecDeque::new() }
    }

    pub(super) async fn write(&mut self, bytes: &[u8]) -> Result<(), BucketError> {
        self.fill_parts(bytes).await.map_err(|error| self.bucket.explain(error))
    }

    /// Completes the object, and makes sure that it ends with `index` from `index_at` on. A part that is missing, short
    /// or doubled would move that.
    pub(super) async fn finish(mut self, index_at: u64, index: &[u8]) -> Result<(), BucketError> {
        self.complete().await.map_err(|error| self.bucket.explain(error))?;
        let Self { bucket, path, .. } = self;
        let stored = bucket.objects().get_range(&path, index_at..index_at + index.len() as u64 + 1).await;
        if stored.map_err(|error| bucket.explain(error))? != index {
            return Err(bucket.damaged(&path, &"it does not read back as it was written"));
        }
        Ok(())
    }

    /// All parts but the last have one size, which some stores insist on.
    async fn fill_parts(&mut self, mut bytes: &[u8]) -> object_store::Result<()> {
        while self.unsent.len() + bytes.len() > PART_BYTES {
            let fitting;
            (fitting, bytes) = bytes.split_at(PART_BYTES - self.unsent.len());
            self.unsent.extend_from_slice(fitting);
            self.send_part().await?;
            self.unsent.reserve_exact(PART_BYTES);
        }
        self.unsent.extend_from_slice(bytes);
        Ok(())
    }

    async fn send_part(&mut self) -> object_store::Result<()> {
        self.await_parts(PARTS_IN_FLIGHT - 1).await?;
        let upload = match &mut self.upload {
            Some(upload) => upload,
            none => none.insert(self.bucket.objects().put_multipart(&self.path).await?),
        };
        self.parts.push_back(tidelog_env::spawn(upload.put_part(std::mem::take(&mut self.unsent).into())));
        Ok(())
    }

    async fn await_parts(&mut self, leaving: usize) -> object_store::Result<()> {
        while self.parts.len() > leaving
            && let Some(part) = self.parts.pop_front()
        {
            part.await.map_err(|source| object_store::Error::JoinError { source })??;
        }
        Ok(())
    }

    async fn complete(&mut self) -> object_store::Result<()> {
        if self.upload.is_some() {
            self.send_part().await?;
            self.await_parts(0).await?;
        }
        match &mut self.upload {
            Some(upload) => upload.complete().await.map(drop),
            None => {
                let whole = std::mem::take(&mut self.unsent).into();
                match self.bucket.objects().put_opts(&self.path, whole, PutMode::Create.into()).await {
                    // The store's client may have repeated the request. Reading the index back tells whose it is.
                    Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
                    put => put.map(drop),
                }
            }
        }
    }
}
