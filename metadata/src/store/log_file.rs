//! The `log` file: two marks, then one frame for each write. Every frame starts on a 4 KiB block of its own, so that
//! a torn write cannot harm an earlier one.
//!
//! ```text
//! 0                4096             8192
//! | frame: LogMark | frame: LogMark | frame: LogWrite | frame: LogWrite | ...
//! ```
//!
//! A mark says how far the file was flushed before it was written. Each write, and a pause in writing, replaces the
//! older mark, so a crash tears at most one. A bad frame past the later mark is a torn write and is dropped; one before
//! it is damage. Rot in a last write that no mark covers yet looks like a torn write.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use tidelog_env::disk::{self, Access, BLOCK_BYTES, Disk, File};

use super::{Fault, LOG, frame};
use crate::raft::{Entry, LogId};
use crate::wire::pb;
use crate::wire::raft::{entry_from_wire, entry_to_wire, log_id_from_wire, log_id_to_wire};

const FIRST_WRITE: usize = 2 * BLOCK_BYTES;

/// What the file stands for.
#[derive(Clone, Debug, Default)]
pub(crate) struct LogContents {
    pub purged: Option<LogId>,
    /// By index.
    pub entries: BTreeMap<u64, Entry>,
    /// May lag behind; it only saves waiting for a leader to say so.
    pub committed: Option<LogId>,
}

impl LogContents {
    pub(crate) fn last(&self) -> Option<LogId> {
        self.entries.values().next_back().map(|entry| entry.log_id).or(self.purged)
    }

    fn replay(&mut self, write: pb::LogWrite) -> Result<(), Fault> {
        self.purged = write.purged.map(log_id_from_wire).or(self.purged);
        if let Some(index) = write.truncate_from {
            self.entries.split_off(&index);
        }
        for entry in write.entries {
            let entry = entry_from_wire(entry)?;
            self.entries.insert(entry.log_id.index, entry);
        }
        Ok(())
    }
}

/// The open file. All of it is flushed between calls; after a call has failed it must not be used again.
pub(crate) struct LogFile {
    file: Arc<dyn File>,
    end: usize,
    /// Which mark is replaced next.
    older_mark: usize,
}

impl LogFile {
    /// Atomically replaces the file with one that holds just `contents`.
    pub(crate) fn replace(disk: &dyn Disk, dir: &Path, contents: &LogContents) -> io::Result<Self> {
        let entries = contents.entries.values().map(entry_to_wire).collect();
        let write = blocks(&pb::LogWrite { purged: contents.purged.map(log_id_to_wire), truncate_from: None, entries });
        let end = FIRST_WRITE + write.len();
        let mark = mark(end, contents.committed);
        disk::replace_file(disk, dir, LOG, &[&mark[..], &mark, &write].concat())?;
        Ok(Self { file: disk.open(&dir.join(LOG), Access::Buffered)?, end, older_mark: 0 })
    }

    /// Opens the file that holds `bytes`, and cuts off a torn write.
    pub(super) fn recover(disk: &dyn Disk, dir: &Path, bytes: &[u8]) -> Result<(Self, LogContents), Fault> {
        let marks = [frame::get::<pb::LogMark>(bytes, 0)?, frame::get(bytes, BLOCK_BYTES)?];
        let intact = marks.into_iter().enumerate().filter_map(|(place, mark)| Some((place, mark?.0)));
        let (later, mark) = intact.max_by_key(|(_, mark)| mark.flushed_bytes).ok_or_else(|| frame::bad_checksum(0))?;

        let (mut contents, mut end) = (LogContents::default(), FIRST_WRITE);
        while let Some((write, frame_end)) = frame::get(bytes, end)? {
            contents.replay(write)?;
            end = frame_end.next_multiple_of(BLOCK_BYTES);
        }
        if (end as u64) < mark.flushed_bytes {
            return Err(frame::bad_checksum(end));
        }
        // The mark may have reached the disk without the entry that it calls committed.
        let is_here = |id: &LogId| contents.entries.get(&id.index).is_some_and(|entry| entry.log_id == *id);
        contents.committed = mark.committed.map(log_id_from_wire).filter(is_here);

        let file = disk.open(&dir.join(LOG), Access::Buffered)?;
        file.resize(end as u64)?;
        // A killed process may have left writes that can be read and are not flushed, and Raft will count on them.
        file.flush()?;
        Ok((Self { file, end, older_mark: 1 - later }, contents))
    }

    pub(crate) fn append(&mut self, write: &pb::LogWrite, committed: Option<LogId>) -> io::Result<()> {
        let bytes = blocks(write);
        self.file.write_at(&bytes, self.end as u64)?;
        // The mark shares this write's flush, so it must not cover this write yet.
        self.mark(committed)?;
        self.end += bytes.len();
        Ok(())
    }

    /// Records that every finished write is flushed.
    pub(crate) fn mark(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.file.write_at(&mark(self.end, committed), (self.older_mark * BLOCK_BYTES) as u64)?;
        self.older_mark = 1 - self.older_mark;
        self.file.flush()
    }
}

fn mark(flushed_bytes: usize, committed: Option<LogId>) -> Vec<u8> {
    blocks(&pb::LogMark { flushed_bytes: flushed_bytes as u64, committed: committed.map(log_id_to_wire) })
}

fn blocks(message: &impl prost::Message) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::put(&mut bytes, message);
    bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
    bytes
}
