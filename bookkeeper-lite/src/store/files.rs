//! The names of a store's files, and the small operations on them that several parts share.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tidelog_env::disk::{Disk, File};

/// Space that is set aside, and given up when the file system fills, so that fences and deletions still work.
pub(super) const BALLAST: &str = "ballast";

/// The ending of a file that waits to become an extent.
pub(super) const SPARE_SUFFIX: &str = ".spare";

/// Names an extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ExtentId {
    /// Counts up in the order of writing.
    pub number: u64,
    /// Random, and covered by the extent's checksums. So neither what a recycled file held before nor a payload that
    /// imitates a flush is ever taken for one.
    pub salt: u64,
}

impl ExtentId {
    pub(super) fn file_name(self) -> String {
        format!("{:012}-{:016x}.extent", self.number, self.salt)
    }

    pub(super) fn index_name(self) -> String {
        format!("{:012}-{:016x}.index", self.number, self.salt)
    }

    pub(super) fn path(self, dir: &Path) -> PathBuf {
        dir.join(self.file_name())
    }

    pub(super) fn from_file_name(name: &str) -> Option<Self> {
        let (number, salt) = name.strip_suffix(".extent")?.split_once('-')?;
        Some(Self { number: number.parse().ok()?, salt: u64::from_str_radix(salt, 16).ok()? })
    }
}

/// Turns "no such file" into `None`.
pub(super) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(super) fn remove(disk: &dyn Disk, path: &Path) -> io::Result<()> {
    if_present(disk.remove(path)).map(drop)
}

/// Flushes an extent. Even for lack of space, a failure leaves its content unknown and must not look like one to retry.
pub(super) fn flush(file: &dyn File) -> io::Result<()> {
    file.flush().map_err(|error| io::Error::other(format!("a flush failed: {error}")))
}

pub(super) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// The CRC-32C of the concatenation of `parts`.
pub(super) fn checksum(parts: &[&[u8]]) -> u32 {
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize() as u32
}

/// `bytes` without its last four, if those are the checksum of `seed` and the rest.
pub(super) fn verified<'a>(seed: &[u8], bytes: &'a [u8]) -> Option<&'a [u8]> {
    let (covered, stored) = bytes.split_last_chunk()?;
    (checksum(&[seed, covered]) == u32::from_le_bytes(*stored)).then_some(covered)
}

/// Ends `bytes[start..]` with the checksum that [`verified`] expects.
pub(super) fn append_checksum(seed: &[u8], bytes: &mut Vec<u8>, start: usize) {
    let sum = checksum(&[seed, &bytes[start..]]);
    bytes.extend(sum.to_le_bytes());
}
