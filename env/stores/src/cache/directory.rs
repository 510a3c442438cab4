//! The cache's directory: locked and marked like any data directory, and emptied of what an earlier process left.

use std::path::{Path, PathBuf};

use tidelog_env::Env;
use tidelog_env::disk::Disk;
use tidelog_node::data_dir::{DataDir, Problem};

use super::{CacheError, DiskCache, MIN_DISK_BYTES};

/// What the files are called, before their numbers. Every release must know the files of every other for a cache's.
const FILE_PREFIX: &str = "foyer-storage-direct-fs-";

/// The mark, and what a file system keeps at its mount point.
const EXPECTED: [&str; 2] = ["identity", "lost+found"];

pub(super) async fn open(env: &Env, cache: &DiskCache) -> Result<DataDir, CacheError> {
    let DiskCache { dir, size_bytes } = cache.clone();
    if size_bytes < MIN_DISK_BYTES {
        return Err(CacheError::TooSmall(size_bytes));
    }
    let unusable = |problem| CacheError::Directory { dir: cache.dir.clone(), problem };
    let lock = DataDir::open(env, &dir, "broker").await.map_err(|error| unusable(error.problem))?;
    let inspect = move |disk: &dyn Disk| {
        empty(disk, &dir)?;
        Ok(disk.available_bytes(&dir)?)
    };
    match env.on_disk(inspect).await.map_err(unusable)? {
        free_bytes if free_bytes < size_bytes => {
            Err(CacheError::TooLarge { dir: cache.dir.clone(), size_bytes, free_bytes })
        }
        _ => Ok(lock),
    }
}

pub(super) fn file_path(dir: &Path, number: u32) -> PathBuf {
    dir.join(format!("{FILE_PREFIX}{number:08}"))
}

fn empty(disk: &dyn Disk, dir: &Path) -> Result<(), Problem> {
    let is_ours = |name: &String| name.strip_prefix(FILE_PREFIX).is_some_and(|number| number.parse::<u32>().is_ok());
    let (ours, others): (Vec<_>, Vec<_>) = disk.list(dir)?.into_iter().partition(is_ours);
    match others.into_iter().find(|name| !EXPECTED.contains(&name.as_str())) {
        Some(foreign) => Err(Problem::Foreign(foreign)),
        None => Ok(ours.iter().try_for_each(|name| disk.remove(&dir.join(name)))?),
    }
}
