//! Writes one object, in bounded memory: in one request if it is small, and otherwise in parts.

use std::collections::VecDeque;

use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStoreExt, PutMode};
use tidelog_env::Task;
use tidelog_metadata::ObjectName;
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::metadata::v1 as pb;

use super::counting::messages_at;
use super::format::{self, BLOCK_BYTES, Index};

const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 2;

/// The most memory that one writer takes.
pub(super) const MEMORY_BYTES: u64 = (PART_BYTES * (PARTS_IN_FLIGHT + 1)) as u64;

pub(super) struct ObjectWriter<'a> {
    bucket: &'a dyn Bucket,
    path: Path,
    blocks: Vec<pb::Block>,
    counts_messages: bool,
    unsent: Vec<u8>,
    upload: Option<Box<dyn MultipartUpload>>,
    parts: VecDeque<Task<object_store::Result<()>>>,
}

impl<'a> ObjectWriter<'a> {
    /// If it is dropped half-way, the sweep aborts the upload.
    pub(super) fn new(bucket: &'a dyn Bucket, name: ObjectName) -> Self {
        let (path, unsent) = (name.path(), format::header());
        Self { bucket, path, blocks: Vec::new(), counts_messages: false, unsent, upload: None, parts: VecDeque::new() }
    }

    /// Whether the index is to say how many messages each block has.
    pub(super) fn counting(self, counts_messages: bool) -> Self {
        Self { counts_messages, ..self }
    }

    pub(super) async fn push(&mut self, entry: &Entry) -> Result<(), BucketError> {
        let (entry_bytes, contents) = (entry.size_bytes() as u64, entry.header.contents);
        let growing = self.blocks.pop_if(|block| block.size_bytes + entry_bytes <= BLOCK_BYTES);
        let messages = growing.map_or(self.counts_messages.then_some(0), |block| block.messages);
        let messages = messages.and_then(|earlier| match contents.is_private {
            true => Some(earlier),
            false => Some(earlier + messages_at(entry, &(contents.first_offset..contents.next_offset)).ok()?),
        });
        self.blocks.push(pb::Block {
            messages,
            size_bytes: growing.map_or(0, |block| block.size_bytes) + entry_bytes,
            next_offset: contents.next_offset.0,
            latest_timestamp: contents.latest_timestamp.0,
        });
        self.write_entry(entry).await
    }

    /// Completes the object, and returns its index once the store is known to hold it.
    pub(super) async fn finish(mut self, mut index: Index, checkpoint: Option<Entry>) -> Result<Index, BucketError> {
        index.0.blocks = std::mem::take(&mut self.blocks);
        if let Some(checkpoint) = checkpoint {
            index.0.checkpoint_bytes = checkpoint.size_bytes() as u64;
            self.write_entry(&checkpoint).await?;
        }
        let (bucket, encoded) = (self.bucket, index.encode());
        self.write(&encoded).await.map_err(|error| bucket.explain(error))?;
        self.complete().await.map_err(|error| bucket.explain(error))?;

        // A part that is missing, short or doubled would move the index.
        let object = index.object();
        let stored = bucket.objects().get_range(&self.path, object.index_at..object.size_bytes + 1).await;
        if stored.map_err(|error| bucket.explain(error))? != encoded {
            return Err(bucket.damaged(&self.path, &"it does not read back as it was written"));
        }
        Ok(index)
    }

    async fn write_entry(&mut self, entry: &Entry) -> Result<(), BucketError> {
        for bytes in [entry.header.encoded(), &entry.payload] {
            self.write(bytes).await.map_err(|error| self.bucket.explain(error))?;
        }
        Ok(())
    }

    /// All parts but the last have one size, which some stores insist on.
    async fn write(&mut self, mut bytes: &[u8]) -> object_store::Result<()> {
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
