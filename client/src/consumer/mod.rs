//! Reading.
//!
//! The `supervisor` task runs one `reader` for each partition. They share a few `slots`, so memory does not grow with
//! the number of partitions. Batches stay as they were stored until their turn comes, so at most one is decompressed
//! at a time.

mod backlog;
mod chunk;
mod reader;
mod slots;
mod supervisor;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use tidelog_env::Task;
use tidelog_proto::{Error, Offset, Position, Result, StoredMessage};
use tokio::sync::mpsc;

pub(crate) use self::chunk::{Chunk, Source};
pub(crate) use self::reader::Readers;
use self::supervisor::Supervisor;
pub(crate) use self::supervisor::watch_topic;
use crate::Client;

/// What a [`Consumer`] reads.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsumerOptions {
    from: Position,
    resume: BTreeMap<u32, Offset>,
    partitions: Option<BTreeSet<u32>>,
    until_end: bool,
    prefetch_bytes: usize,
    retry_timeout: Duration,
    /// The group on whose behalf it reads, or empty.
    pub(crate) group: String,
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        Self {
            from: Position::Earliest,
            resume: BTreeMap::new(),
            partitions: None,
            until_end: false,
            prefetch_bytes: 32 << 20,
            retry_timeout: Duration::from_secs(120),
            group: String::new(),
        }
    }
}

impl ConsumerOptions {
    /// Where each partition is read from. The default is [`Position::Earliest`].
    pub fn from(self, from: Position) -> Self {
        Self { from, ..self }
    }

    /// The next offsets to read, by partition. They take precedence over [`ConsumerOptions::from`].
    pub fn resume(self, offsets: impl IntoIterator<Item = (u32, Offset)>) -> Self {
        Self { resume: offsets.into_iter().collect(), ..self }
    }

    /// Reads these partitions only. By default all are read, also those that the topic gains later.
    pub fn partitions(self, partitions: impl IntoIterator<Item = u32>) -> Self {
        Self { partitions: Some(partitions.into_iter().collect()), ..self }
    }

    /// Reads on behalf of a group whose offsets the caller [commits itself](Client::commit_offsets). The consumer then
    /// gets the group's redriven messages too, waits at a growth of the topic until the group has committed up to it,
    /// and fails with [`ErrorCode::MessagesMissed`](crate::ErrorCode::MessagesMissed) where retention has overtaken it.
    pub fn for_group(self, group: impl Into<String>) -> Self {
        Self { group: group.into(), ..self }
    }

    /// Whether to stop at the ends that the partitions have at the start. By default the consumer waits for more.
    pub fn until_end(self, until_end: bool) -> Self {
        Self { until_end, ..self }
    }

    /// How much is fetched ahead of the application. The default is 32 MiB. An answer holds at least one whole batch,
    /// and at most 68 answers are held.
    pub fn prefetch_bytes(self, prefetch_bytes: usize) -> Self {
        Self { prefetch_bytes, ..self }
    }

    /// How long a partition may be out of reach before the consumer fails. The default is two minutes.
    pub fn retry_timeout(self, retry_timeout: Duration) -> Self {
        Self { retry_timeout, ..self }
    }
}

/// Reads confirmed messages of one topic: those of a partition in order, without gap or repeat, through take-overs.
pub struct Consumer {
    topic: String,
    chunks: mpsc::UnboundedReceiver<Result<Chunk>>,
    /// The answer that is being handed out.
    current: Option<Chunk>,
    failure: Option<Error>,
    total: Option<u64>,
    _supervisor: Task,
}

impl Consumer {
    pub(crate) async fn start(client: &Client, topic: &str, options: ConsumerOptions) -> Result<Self> {
        // The slots bound this channel.
        let (sink, chunks) = mpsc::unbounded_channel();
        let (supervisor, total) = Supervisor::open(client, topic, options, sink).await?;
        let _supervisor = tidelog_env::spawn(supervisor.run());
        Ok(Self { topic: topic.to_owned(), chunks, current: None, failure: None, total, _supervisor })
    }

    /// Waits for the next message. `None` comes only with [`ConsumerOptions::until_end`]. An error is final.
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<StoredMessage>> {
        loop {
            if let Some(message) = self.try_next()? {
                return Ok(Some(message));
            }
            match self.chunks.recv().await {
                Some(chunk) => self.begin(chunk),
                None => return Ok(None),
            }
        }
    }

    /// The next message if it has been fetched already. `None` is a good moment to flush what the last ones produced.
    pub fn try_next(&mut self) -> Result<Option<StoredMessage>> {
        loop {
            if let Some(failure) = &self.failure {
                return Err(failure.clone());
            }
            match self.next_of_chunk() {
                Ok(Some(message)) => return Ok(Some(message)),
                Ok(None) => match self.chunks.try_recv() {
                    Ok(chunk) => self.begin(chunk),
                    Err(_) => return Ok(None),
                },
                Err(error) => self.failure = Some(error),
            }
        }
    }

    /// How many offsets there are to read in all, if the consumer stops at the end and does not start from a time.
    pub fn total(&self) -> Option<u64> {
        self.total
    }

    fn begin(&mut self, chunk: Result<Chunk>) {
        match chunk {
            Ok(chunk) => self.current = Some(chunk),
            Err(error) => self.failure = Some(error),
        }
    }

    fn next_of_chunk(&mut self) -> Result<Option<StoredMessage>> {
        let message = self.current.as_mut().map_or(Ok(None), Chunk::next_message)?;
        self.current.take_if(|_| message.is_none());
        Ok(message)
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("topic", &self.topic).finish_non_exhaustive()
    }
}
