//! The disk, at the level of files, so that a simulation runs the real recovery code.
//!
//! The crash model is POSIX's: a write is durable after [`File::flush`], and a new name, a rename or a removal after
//! [`Disk::flush_dir`]. Until then a crash may keep any subset of the sectors written.

mod aligned;
mod os;

use std::any::Any;
use std::io;
use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;

pub use self::aligned::{AlignedBuf, BLOCK_BYTES};
pub use self::os::OsDisk;
use crate::Job;

/// Whether a file's bytes pass through the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Through the page cache.
    Buffered,
    /// Past the page cache where the file system can, else through it. Positions, lengths and buffers must be
    /// multiples of [`BLOCK_BYTES`] either way.
    Direct,
}

/// A file system. Every call but [`Disk::run`] blocks.
pub trait Disk: Send + Sync + 'static {
    /// Runs a job of blocking calls; see [`Env::on_disk`](crate::Env::on_disk).
    fn run(&self, job: Job) -> BoxFuture<'static, ()>;

    /// Durably creates a directory and its missing parents.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;

    /// The names in a directory, sorted.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;

    /// Creates a file, or empties an existing one.
    fn create(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>>;

    /// Opens an existing file for reading and writing.
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>>;

    /// Atomically renames a file within its directory, replacing any file of the new name.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Removes a file. Open handles keep working.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Makes the directory's names durable.
    fn flush_dir(&self, dir: &Path) -> io::Result<()>;

    /// Locks a directory until the guard is dropped or the process ends. Fails with `WouldBlock` if it is locked.
    fn lock(&self, dir: &Path) -> io::Result<Box<dyn Any + Send + Sync>>;

    /// The bytes that can still be written to the file system of `dir`.
    fn available_bytes(&self, dir: &Path) -> io::Result<u64>;
}

/// An open file. Every call blocks.
pub trait File: Send + Sync + 'static {
    /// The file's length.
    fn size_bytes(&self) -> io::Result<u64>;

    /// Fills `buffer` from `position`, or fails with `UnexpectedEof`.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;

    /// Writes all of `bytes` at `position`, growing the file if need be.
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()>;

    /// Cuts the file to `size_bytes`, or grows it with zeros.
    fn resize(&self, size_bytes: u64) -> io::Result<()>;

    /// Makes the file's content and length durable. After a failure, what the disk holds is unknown, even if a
    /// later flush succeeds.
    fn flush(&self) -> io::Result<()>;

    /// Whether the file really bypasses the page cache.
    fn is_direct(&self) -> bool;
}

/// Reads a whole file.
pub fn read_file(disk: &dyn Disk, path: &Path) -> io::Result<Vec<u8>> {
    let file = disk.open(path, Access::Buffered)?;
    let mut bytes = vec![0; usize::try_from(file.size_bytes()?).map_err(io::Error::other)?];
    file.read_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// The ending of the file that [`replace_file`] writes first. A crash may leave one behind.
pub const UNFINISHED_SUFFIX: &str = ".new";

/// Durably replaces `dir/name`: after a crash it holds the old bytes or the new ones, never a mix.
pub fn replace_file(disk: &dyn Disk, dir: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let unfinished = dir.join(format!("{name}{UNFINISHED_SUFFIX}"));
    let file = disk.create(&unfinished, Access::Buffered)?;
    file.write_at(bytes, 0)?;
    // Renaming before this flush could leave the final name on an empty file.
    file.flush()?;
    disk.rename(&unfinished, &dir.join(name))?;
    disk.flush_dir(dir)
}
