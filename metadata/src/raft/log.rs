//! Raft's log and vote: read from memory, and written by one task in the order that Raft asked for.
//!
//! A slow flush delays its own entries only, not Raft's heartbeats. After a failed write nothing more is written, and
//! Raft stops the node.

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Duration;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, OptionalSend, RaftLogReader};
use parking_lot::Mutex;
use tidelog_env::Task;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::{Entry, LogId, Pulse, Types, Vote, changes_in};
use crate::store::{self, Files, LogContents, LogFile};
use crate::wire::pb;
use crate::wire::raft::entry_to_wire;

/// A pause in writing after which the last write is marked as flushed.
const MARK_AFTER: Duration = Duration::from_millis(200);

/// Bounds a replication call, which still carries at least one entry.
const CHANGES_PER_CALL: usize = 20_000;

const QUEUED_WRITES: usize = 16;

/// A handle on the log. Clones are the same log.
#[derive(Clone)]
pub(crate) struct Log {
    contents: Arc<Mutex<LogContents>>,
    vote: Arc<Mutex<Option<Vote>>>,
    writes: mpsc::Sender<(Write, Done)>,
}

enum Write {
    Append(pb::LogWrite),
    Replace(LogContents),
    Vote(Vote),
    Mark,
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

impl Log {
    /// The log can be written for as long as the task lives.
    pub(crate) fn start(
        files: Files,
        file: LogFile,
        contents: LogContents,
        vote: Option<Vote>,
        pulse: Arc<Pulse>,
    ) -> (Self, Task) {
        let (writes, queue) = mpsc::channel(QUEUED_WRITES);
        let contents = Arc::new(Mutex::new(contents));
        let writing = tidelog_env::spawn(write_in_order(files, file, contents.clone(), queue, pulse));
        (Self { contents, vote: Arc::new(Mutex::new(vote)), writes }, writing)
    }

    pub(crate) fn last(&self) -> Option<LogId> {
        self.contents.lock().last()
    }

    pub(crate) fn vote(&self) -> Option<Vote> {
        *self.vote.lock()
    }

    /// Whether this entry is in the log, or may have been before it was purged.
    pub(crate) fn may_have(&self, id: LogId) -> bool {
        let contents = self.contents.lock();
        match contents.purged.filter(|purged| id.index <= purged.index) {
            Some(purged) => id <= purged,
            None => contents.entries.get(&id.index).is_some_and(|entry| entry.log_id == id),
        }
    }

    async fn submit(&self, write: Write, done: Done) -> io::Result<()> {
        self.writes.send((write, done)).await.map_err(|_| stopped())
    }

    async fn write(&self, write: Write) -> io::Result<()> {
        let (done, flushed) = oneshot::channel();
        self.submit(write, Box::new(|result| drop(done.send(result)))).await?;
        flushed.await.map_err(|_| stopped())?
    }
}

fn stopped() -> io::Error {
    io::Error::other("an earlier write to the log failed")
}

async fn write_in_order(
    files: Files,
    mut file: LogFile,
    contents: Arc<Mutex<LogContents>>,
    mut queue: mpsc::Receiver<(Write, Done)>,
    pulse: Arc<Pulse>,
) {
    let mut marked = false;
    loop {
        let (write, done) = tokio::select! {
            biased;
            next = queue.recv() => match next {
                Some((write, done)) => (write, Some(done)),
                None => return,
            },
            () = tokio::time::sleep(MARK_AFTER), if !marked => (Write::Mark, None),
        };
        marked = matches!(write, Write::Mark);
        let (committed, started) = (contents.lock().committed, Instant::now());
        let written = files.write(move |disk, dir| match write {
            Write::Append(write) => file.append(&write, committed).map(|()| file),
            Write::Replace(contents) => LogFile::replace(disk, dir, &contents),
            Write::Vote(vote) => store::write_vote(disk, dir, vote).map(|()| file),
            Write::Mark => file.mark(committed).map(|()| file),
        });
        match (written.await, done) {
            (Ok(usable), done) => {
                file = usable;
                pulse.handle_flush(started.elapsed());
                done.into_iter().for_each(|done| done(Ok(())));
            }
            (Err(error), Some(done)) => break done(Err(error)),
            (Err(error), None) => break tracing::error!(%error, "cannot write to the metadata log"),
        }
    }
    // Raft would wait for ever on a write that is dropped. An error stops it, and so ends the process.
    queue.close();
    while let Some((_, done)) = queue.recv().await {
        done(Err(stopped()));
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + OptionalSend>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let contents = self.contents.lock();
        let from_start = contents.entries.range((range.start_bound().cloned(), std::ops::Bound::Unbounded));
        Ok(from_start.take_while(|(index, _)| range.contains(*index)).map(|(_, entry)| entry.clone()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let mut entries = self.try_get_log_entries(start..end).await?;
        let mut changes = 0;
        entries.retain(|entry| {
            let fits = changes < CHANGES_PER_CALL;
            changes += changes_in(entry);
            fits
        });
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(*self.vote.lock())
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let contents = self.contents.lock();
        Ok(LogState { last_purged_log_id: contents.purged, last_log_id: contents.last() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.write(Write::Vote(*vote)).await?;
        *self.vote.lock() = Some(*vote);
        Ok(())
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.contents.lock().committed = committed;
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.contents.lock().committed)
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + OptionalSend,
        I::IntoIter: OptionalSend,
    {
        let mut write = pb::LogWrite::default();
        for entry in entries {
            write.entries.push(entry_to_wire(&entry));
            self.contents.lock().entries.insert(entry.log_id.index, entry);
        }
        self.submit(Write::Append(write), Box::new(|result| flushed.io_completed(result))).await
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let first_removed = last.next_index();
        self.contents.lock().entries.split_off(&first_removed);
        self.write(Write::Append(pb::LogWrite { truncate_from: Some(first_removed), ..Default::default() })).await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let kept = {
            let mut contents = self.contents.lock();
            contents.entries = contents.entries.split_off(&(last.index + 1));
            contents.purged = Some(last);
            contents.clone()
        };
        self.write(Write::Replace(kept)).await
    }
}
