//! The answer to one fetch, on its way to the application.

use std::ops::Range;

use tidelog_proto::{Error, ErrorCode, Offset, Result, StoredBatch, StoredMessage};

use super::slots::Slot;

type Messages = Box<dyn Iterator<Item = Result<StoredMessage>> + Send + Sync>;

/// Which reader a chunk comes from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Source {
    /// The topic's place among those of a member.
    pub(crate) topic: usize,
    pub(crate) partition: u32,
    /// Tells apart the readers that a member has had.
    pub(crate) serial: u64,
}

pub(crate) struct Chunk {
    pub(crate) source: Source,
    /// The offsets to hand out. The batches may reach beyond them on both sides.
    pub(crate) offsets: Range<Offset>,
    /// Set if retention has removed these offsets before a group read them.
    pub(crate) missed: Option<Error>,
    batches: std::vec::IntoIter<StoredBatch>,
    /// What is left of the batch that is being handed out.
    messages: Messages,
    _slot: Slot,
}

impl Chunk {
    pub(super) fn new(source: Source, offsets: Range<Offset>, batches: Vec<StoredBatch>, _slot: Slot) -> Self {
        Self {
            source,
            offsets,
            missed: None,
            batches: batches.into_iter(),
            messages: Box::new(std::iter::empty()),
            _slot,
        }
    }

    pub(crate) fn next_message(&mut self) -> Result<Option<StoredMessage>> {
        let partition = self.source.partition;
        loop {
            if let Some(message) = self.messages.next().transpose().map_err(|error| damaged(partition, &error))? {
                return Ok(Some(message).filter(|message| message.offset < self.offsets.end));
            }
            let Some(batch) = self.batches.next() else { return Ok(None) };
            self.messages =
                Box::new(batch.messages(partition, self.offsets.start).map_err(|error| damaged(partition, &error))?);
        }
    }
}

pub(super) fn damaged(partition: u32, cause: &Error) -> Error {
    Error::new(ErrorCode::DataDamaged, format!("a batch of partition {partition} arrived damaged: {cause}"))
}
