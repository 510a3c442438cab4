//! A member's files: `log`, `vote` and `snapshot`, each made of [`frame`]s.
//!
//! `vote` and `snapshot` are replaced atomically, so any fault in them is damage. Only the end of `log` can be torn.
//! A member that finds damage does not start: it may have forgotten a promise, so it must not vote again.
//!
//! ```text
//! vote      | frame: Vote |
//! snapshot  | frame: SnapshotPiece | ... | frame: SnapshotPiece with the head |
//! ```

pub(crate) mod frame;
mod log_file;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use tidelog_env::Env;
use tidelog_env::disk::{self, Disk};

pub(crate) use self::log_file::{LogContents, LogFile};
use crate::Catalog;
use crate::raft::{Snapshot, Vote};
use crate::wire::raft::{snapshot_from_wire, snapshot_to_wire, vote_from_wire, vote_to_wire};

const LOG: &str = "log";
const VOTE: &str = "vote";
const SNAPSHOT: &str = "snapshot";

/// What an operator does about a member that has lost data.
pub(crate) const HOW_TO_REPLACE: &str = "replace this node: start it with --join on an empty data directory, then run \
                                         `tidelog cluster replace-metadata`";

/// Why a member's files cannot be used.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum StoreError {
    #[error("{file} is damaged ({what}); {HOW_TO_REPLACE}")]
    Damaged { file: PathBuf, what: String },
    #[error("{file} has format version {version}, and this release reads version {}", frame::VERSION)]
    UnknownVersion { file: PathBuf, version: u32 },
    #[error("cannot use {file}: {cause}")]
    Io { file: PathBuf, cause: io::Error },
}

/// A [`StoreError`] that does not know its file yet.
#[derive(Debug)]
pub(crate) enum Fault {
    Damaged(String),
    UnknownVersion(u32),
    Io(io::Error),
}

impl Fault {
    fn in_file(self, file: PathBuf) -> StoreError {
        match self {
            Self::Damaged(what) => StoreError::Damaged { file, what },
            Self::UnknownVersion(version) => StoreError::UnknownVersion { file, version },
            Self::Io(cause) => StoreError::Io { file, cause },
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<tidelog_proto::Error> for Fault {
    fn from(error: tidelog_proto::Error) -> Self {
        Self::Damaged(error.message)
    }
}

/// The way to a member's directory.
#[derive(Clone)]
pub(crate) struct Files {
    pub env: Env,
    pub dir: PathBuf,
    /// The directory's lock. Raft's tasks outlive their node by a moment, and must not write once it is gone.
    pub lock: Weak<dyn Any + Send + Sync>,
}

impl Files {
    /// Runs blocking calls on the directory, which stays locked meanwhile.
    pub(crate) async fn write<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Disk, &Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (dir, lock) = (self.dir.clone(), self.lock.clone());
        let locked_job = move |disk: &dyn Disk| {
            let _lock = lock.upgrade().ok_or_else(|| io::Error::other("the node has stopped"))?;
            job(disk, &dir).map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", dir.display())))
        };
        self.env.on_disk(locked_job).await
    }
}

/// All that a member's files hold.
pub(crate) struct Stored {
    pub log_file: LogFile,
    pub log: LogContents,
    pub vote: Option<Vote>,
    pub snapshot: Option<Snapshot>,
}

/// Reads a member's files, creating the log unless the directory is known to have been `used`.
pub(crate) fn open(disk: &dyn Disk, dir: &Path, used: bool) -> Result<Stored, StoreError> {
    let vote = read(disk, dir, VOTE, decode_vote)?;
    let snapshot = read(disk, dir, SNAPSHOT, decode_snapshot)?;
    let damaged = |name: &str, what: &str| Fault::Damaged(what.to_owned()).in_file(dir.join(name));
    let (log_file, log) = match read(disk, dir, LOG, |bytes| LogFile::recover(disk, dir, bytes))? {
        Some(recovered) => recovered,
        None if used || vote.is_some() || snapshot.is_some() => return Err(damaged(LOG, "it is missing")),
        None => {
            let created = LogFile::replace(disk, dir, &LogContents::default());
            (created.map_err(|error| Fault::Io(error).in_file(dir.join(LOG)))?, LogContents::default())
        }
    };
    // The founding entry is the only one that is written before a vote.
    if vote.is_none() && log.last().is_some_and(|last| last.index > 0) {
        return Err(damaged(VOTE, "it is missing"));
    }
    if log.purged > snapshot.as_ref().and_then(|snapshot| snapshot.meta.last_log_id) {
        return Err(damaged(SNAPSHOT, "it is missing, or older than the log"));
    }
    Ok(Stored { log_file, log, vote, snapshot })
}

fn read<T>(
    disk: &dyn Disk,
    dir: &Path,
    name: &str,
    decode: impl FnOnce(&[u8]) -> Result<T, Fault>,
) -> Result<Option<T>, StoreError> {
    let file = dir.join(name);
    match disk::read_file(disk, &file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map_err(Fault::Io).and_then(|bytes| decode(&bytes)).map(Some).map_err(|fault| fault.in_file(file)),
    }
}

pub(crate) fn write_vote(disk: &dyn Disk, dir: &Path, vote: Vote) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::put(&mut bytes, &vote_to_wire(vote));
    disk::replace_file(disk, dir, VOTE, &bytes)
}

fn decode_vote(bytes: &[u8]) -> Result<Vote, Fault> {
    let (vote, _) = frame::get(bytes, 0)?.ok_or_else(|| frame::bad_checksum(0))?;
    Ok(vote_from_wire(Some(vote))?)
}

pub(crate) fn write_snapshot(disk: &dyn Disk, dir: &Path, snapshot: &Snapshot) -> io::Result<()> {
    let mut bytes = Vec::new();
    snapshot_to_wire(snapshot, &Catalog::default()).for_each(|piece| frame::put(&mut bytes, &piece));
    disk::replace_file(disk, dir, SNAPSHOT, &bytes)
}

fn decode_snapshot(bytes: &[u8]) -> Result<Snapshot, Fault> {
    let (mut draft, mut position) = (Catalog::default(), 0);
    loop {
        let (piece, end) = frame::get(bytes, position)?.ok_or_else(|| frame::bad_checksum(position))?;
        if let Some(snapshot) = snapshot_from_wire(&mut draft, piece)? {
            return Ok(snapshot);
        }
        position = end;
    }
}
