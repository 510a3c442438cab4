//! The one task that writes the append stream, with group commit: what arrives during a flush forms the next one.
//!
//! Commands take effect in the order of the queue, and none is answered before all that it rests on is flushed. A
//! command that is dropped unanswered may or may not have taken effect. A full disk drops the batch, and any other
//! failure ends the task.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tidelog_env::disk::{AlignedBuf, File};
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::bookie::v1::AppendResult;
use tidelog_proto::{Epoch, PartitionId};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::Instant;

use super::batch::Batch;
use super::files;
use super::flush::{FlushHeader, RECORD_HEADER_BYTES, Record};
use super::state::State;
use super::{Fence, Fenced, Shared, Source, StoreError};

/// A larger flush gains no throughput, and keeps its first writers waiting.
const FLUSH_BYTES: u64 = 4 << 20;

/// How long the stream must be quiet before a marker is written. Until then, rot in the last flush looks like a tear.
const MARKER_DELAY: Duration = Duration::from_millis(50);

pub(super) enum Command {
    Append { entries: Vec<(Entry, Source)>, answer: oneshot::Sender<Vec<AppendResult>>, memory: OwnedSemaphorePermit },
    Fence { fences: Vec<Fence>, answer: oneshot::Sender<Vec<Fenced>> },
    Chore { chore: Chore, done: oneshot::Sender<()> },
}

/// Work that runs between two flushes.
pub(super) enum Chore {
    /// Changes what the manifest holds, and saves it.
    Amend(Box<dyn FnOnce(&mut State) + Send>),
    /// See [`Store::resume`](super::Store::resume).
    Resume { recorded: u64, epochs: Vec<(PartitionId, Epoch)> },
    /// Recycles or removes the extents without live entries.
    Reclaim,
    /// Closes the open extent before it is full, so that its space can be won back.
    CloseExtent,
    /// Rebuilds a closed extent's index.
    Reindex(u64),
    /// Records that all is flushed, without waiting for the stream to be quiet.
    Mark,
}

/// An answer that waits for the flush.
enum Waiting {
    Append { results: Vec<AppendResult>, answer: oneshot::Sender<Vec<AppendResult>>, _memory: OwnedSemaphorePermit },
    Fence { fences: Vec<Fence>, answer: oneshot::Sender<Vec<Fenced>> },
}

pub(super) struct Writer {
    pub shared: Arc<Shared>,
    /// The open extent.
    pub file: Option<Arc<dyn File>>,
    pub generation: u64,
    /// The manifest lacks something that flushes and answers would rest on, such as the generation.
    pub manifest_is_stale: bool,
    serial: u32,
    buffer: Option<AlignedBuf>,
    batch: Batch,
    waiting: Vec<Waiting>,
    /// When the last flush ended, if nothing on disk says so yet.
    unmarked_since: Option<Instant>,
}

impl Writer {
    pub(super) fn new(shared: Arc<Shared>, file: Option<Arc<dyn File>>) -> Self {
        Self {
            generation: shared.env.random.next_u64(),
            shared,
            file,
            manifest_is_stale: true,
            serial: 0,
            buffer: None,
            batch: Batch::default(),
            waiting: Vec::new(),
            unmarked_since: None,
        }
    }

    /// Returns only with a failure, or when no handle is left.
    pub(super) async fn run(mut self, mut commands: mpsc::Receiver<Command>) -> Result<(), StoreError> {
        loop {
            let next = match self.unmarked_since {
                Some(since) => tokio::time::timeout_at(since + MARKER_DELAY, commands.recv()).await,
                None => Ok(commands.recv().await),
            };
            let result = match next {
                Ok(Some(first)) => self.serve(first, &mut commands).await,
                Ok(None) => return Ok(()),
                Err(_) => self.mark().await.map_err(StoreError::from),
            };
            self.survive_full_disk(result).await?;
        }
    }

    pub(super) async fn survive_full_disk(&mut self, result: Result<(), StoreError>) -> Result<(), StoreError> {
        match result {
            Err(StoreError::Io(error)) if files::is_full(&error) => {
                self.batch = Batch::default();
                self.waiting.clear();
                Ok(self.give_up_ballast().await?)
            }
            other => other,
        }
    }

    async fn serve(&mut self, first: Command, commands: &mut mpsc::Receiver<Command>) -> Result<(), StoreError> {
        self.accept(first).await?;
        // Only what is queued already, so that commands without records cannot put the flush off for ever.
        for _ in 0..commands.len() {
            if self.batch.record_bytes >= FLUSH_BYTES {
                break;
            }
            let Ok(command) = commands.try_recv() else { break };
            self.accept(command).await?;
        }
        Ok(self.commit().await?)
    }

    async fn accept(&mut self, command: Command) -> Result<(), StoreError> {
        match command {
            Command::Append { entries, answer, memory } => {
                let mut results = Vec::with_capacity(entries.len());
                for (entry, source) in entries {
                    let settled = self.batch.settle(&self.shared.state.lock(), &entry, source);
                    if settled.is_none() {
                        self.stage(Record::Entry(entry)).await?;
                    }
                    results.push(settled.unwrap_or(AppendResult::Stored));
                }
                self.waiting.push(Waiting::Append { results, answer, _memory: memory });
            }
            Command::Fence { fences, answer } => {
                for fence in &fences {
                    if fence.epoch > self.batch.fence(&self.shared.state.lock(), fence.partition) {
                        self.stage(Record::Fence(fence.partition, fence.epoch)).await?;
                    }
                }
                self.waiting.push(Waiting::Fence { fences, answer });
            }
            Command::Chore { chore, done } => {
                self.commit().await?;
                match chore {
                    Chore::Amend(change) => self.amend(change).await?,
                    Chore::Resume { recorded, epochs } => self.resume(recorded, epochs).await?,
                    Chore::Reclaim => self.reclaim().await?,
                    Chore::CloseExtent => self.switch_extents(0).await?,
                    Chore::Reindex(extent) => self.reindex(extent).await?,
                    Chore::Mark => self.mark().await?,
                }
                done.send(()).ok();
            }
        }
        Ok(())
    }

    async fn stage(&mut self, record: Record) -> io::Result<()> {
        if !self.batch.has_room_for(&self.shared.state.lock(), &record) {
            self.commit().await?;
            self.switch_extents(record.size_bytes()).await?;
        }
        self.batch.push(&self.shared.state.lock(), record);
        Ok(())
    }

    /// The manifest says where the closed extent ends, so that needs no marker.
    pub(super) async fn switch_extents(&mut self, record_bytes: u64) -> io::Result<()> {
        self.open_extent(record_bytes).await?;
        self.unmarked_since = None;
        Ok(())
    }

    async fn commit(&mut self) -> io::Result<()> {
        if self.manifest_is_stale && !(self.batch.records.is_empty() && self.waiting.is_empty()) {
            self.save_manifest().await?;
        }
        // Flush, then answer: the other way round, a power cut would take back what an owner has confirmed.
        if !self.batch.records.is_empty() {
            self.flush().await?;
            self.unmarked_since = Some(Instant::now());
        }
        for waiting in self.waiting.drain(..) {
            match waiting {
                Waiting::Append { results, answer, .. } => drop(answer.send(results)),
                Waiting::Fence { fences, answer } => {
                    let state = self.shared.state.lock();
                    let holds = |fence: &Fence| state.fences.of(fence.partition) >= fence.epoch;
                    assert!(fences.iter().all(holds), "a fence is on disk before it is answered");
                    let report = |fence: Fence| Fenced {
                        epoch: state.fences.of(fence.partition),
                        holdings: fence.segments.iter().map(|segment| state.holding(*segment)).collect(),
                    };
                    drop(answer.send(fences.into_iter().map(report).collect()));
                }
            }
        }
        Ok(())
    }

    async fn mark(&mut self) -> io::Result<()> {
        if self.unmarked_since.take().is_some() {
            self.flush().await?;
        }
        Ok(())
    }

    /// Writes and flushes the batch, and then makes it visible.
    async fn flush(&mut self) -> io::Result<()> {
        let Batch { records, record_bytes, .. } = std::mem::take(&mut self.batch);
        let open = self.shared.state.lock().open_extent().map(|extent| (extent.id, extent.end));
        let ((extent, position), file) = open.zip(self.file.clone()).expect("records are staged for an open extent");
        self.serial = self.serial.wrapping_add(1);
        let header = FlushHeader::new(extent, position, record_bytes, self.generation, self.serial);
        let buffer_bytes = self.shared.config.extent_bytes.min(FLUSH_BYTES) as usize;
        let mut buffer = self.buffer.take().unwrap_or_else(|| AlignedBuf::to_overwrite(buffer_bytes));

        let started = Instant::now();
        let job = move |_: &_| {
            header.write(&records, &*file, &mut buffer)?;
            files::flush(&*file).map(|()| (records, buffer))
        };
        let (records, buffer) = self.shared.env.on_disk(job).await?;
        self.buffer = Some(buffer);
        self.shared.metrics.count_flush(header.end() - position, started.elapsed());
        self.publish(extent.number, &header, &records);
        Ok(())
    }

    fn publish(&self, extent: u64, header: &FlushHeader, records: &[Record]) {
        let mut state = self.shared.state.lock();
        let (mut position, index_bytes) = (header.first_record(), state.index.size_bytes());
        for record in records {
            match record {
                Record::Entry(entry) => state.add_entry(extent, position + RECORD_HEADER_BYTES, &entry.header),
                Record::Fence(partition, epoch) => state.fences.raise(*partition, *epoch),
            }
            position += record.size_bytes();
        }
        assert!(position <= header.end(), "the index points only at what has been flushed");
        state.extent_mut(extent).end = header.end();
        self.shared.progressed.notify_one();
        let was_writable = state.space.is_writable();
        let size_bytes = header.end() - header.position + state.index.size_bytes() - index_bytes;
        state.shared_bytes = state.shared_bytes.map(|shared_bytes| shared_bytes + header.record_bytes);
        let shared_bytes = state.shared_bytes.map_or(0, |_| header.record_bytes);
        state.space.consume(size_bytes, shared_bytes);
        if was_writable != state.space.is_writable() {
            self.shared.changed.notify_one();
        }
        if !state.space.is_writable() {
            self.shared.upkeep.notify_one();
        }
    }
}
