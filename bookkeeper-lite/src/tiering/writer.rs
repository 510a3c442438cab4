//! Lays entries out as one object, and sends that to the bucket or to bookies.

use tidelog_metadata::Segment;
use tidelog_node::bucket::BucketError;
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::metadata::v1 as pb;

use super::carrier::CarrierWriter;
use super::counting::messages_at;
use super::format::{self, BLOCK_BYTES, Index};
use super::multipart::Upload;

/// Where an object's bytes go.
#[expect(clippy::large_enum_variant, reason = "there is one for each object")]
pub(super) enum Sink {
    Bucket(Upload),
    Bookies(CarrierWriter),
}

/// An object that is stored, and has yet to be recorded.
pub(super) struct Written {
    pub index: Index,
    /// Present if it is on bookies.
    pub carrier: Option<Segment>,
}

pub(super) struct ObjectWriter {
    sink: Sink,
    blocks: Vec<pb::Block>,
    counts_messages: bool,
}

impl ObjectWriter {
    /// If it `counts_messages`, the index says how many each block has.
    pub(super) async fn start(sink: Sink, counts_messages: bool) -> Result<Self, BucketError> {
        let mut writer = Self { sink, blocks: Vec::new(), counts_messages };
        writer.write(&format::header()).await.map(|()| writer)
    }

    pub(super) async fn push(&mut self, entry: &Entry) -> Result<(), BucketError> {
        let (entry_bytes, contents) = (entry.size_bytes() as u64, entry.header.contents);
        let growing = self.blocks.pop_if(|block| block.size_bytes + entry_bytes <= BLOCK_BYTES);
        let messages = growing.map_or(self.counts_messages.then_some(0), |block| block.messages);
        let messages = messages.and_then(|earlier| match contents.is_private || contents.role().is_hidden() {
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

    /// Completes the object, and returns once it is known to be stored.
    pub(super) async fn finish(mut self, mut index: Index, checkpoint: Option<Entry>) -> Result<Written, BucketError> {
        index.0.blocks = std::mem::take(&mut self.blocks);
        if let Some(checkpoint) = checkpoint {
            index.0.checkpoint_bytes = checkpoint.size_bytes() as u64;
            self.write_entry(&checkpoint).await?;
        }
        let encoded = index.encode();
        self.write(&encoded).await?;
        let carrier = match self.sink {
            Sink::Bucket(upload) => upload.finish(index.object().index_at, &encoded).await.map(|()| None),
            Sink::Bookies(carrier) => carrier.finish().await.map(Some),
        };
        Ok(Written { index, carrier: carrier? })
    }

    async fn write_entry(&mut self, entry: &Entry) -> Result<(), BucketError> {
        self.write(entry.header.encoded()).await?;
        self.write(&entry.payload).await
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), BucketError> {
        match &mut self.sink {
            Sink::Bucket(upload) => upload.write(bytes).await,
            Sink::Bookies(carrier) => carrier.write(bytes).await,
        }
    }
}
