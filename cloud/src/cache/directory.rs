//! The cache's directory: locked and marked like any data directory, and emptied of what an earlier process left.

use std::io;
use std::path::Path;
use std::sync::Arc;

use foyer::{Device, DeviceBuilder, FsDeviceBuilder};
use tidelog_env::Env;
use tidelog_env::data_dir::{DataDir, Problem};
use tidelog_env::disk::{Access, Disk};

use super::{CacheError, DiskCache};

/// What foyer calls its files, before their numbers.
const FILE_PREFIX: &str = "foyer-storage-direct-fs-";

/// The mark, and what a file system keeps at its mount point.
const EXPECTED: [&str; 2] = ["identity", "lost+found"];

pub(super) async fn open(cache: &DiskCache) -> Result<(DataDir, Arc<dyn Device>), CacheError> {
    let (env, DiskCache { dir, size_bytes }) = (Env::real(), cache.clone());
    let unusable = |problem| CacheError::Directory { dir: cache.dir.clone(), problem };
    let lock = DataDir::open(&env, &dir, "broker").await.map_err(|error| unusable(error.problem))?;
    let inspect = move |disk: &dyn Disk| {
        empty(disk, &dir)?;
        Ok((disk.available_bytes(&dir)?, has_direct_io(disk, &dir)?))
    };
    let (free_bytes, direct) = env.on_disk(inspect).await.map_err(unusable)?;
    let capacity = usize::try_from(size_bytes).ok().filter(|_| size_bytes <= free_bytes);
    let capacity = capacity.ok_or_else(|| CacheError::TooLarge { dir: cache.dir.clone(), size_bytes, free_bytes })?;

    let device = FsDeviceBuilder::new(&cache.dir).with_capacity(capacity);
    // The page cache would be a second cache in memory, with no bound, whose write-back stalls the flushes of others.
    #[cfg(target_os = "linux")]
    let device = device.with_direct(direct);
    Ok((lock, device.build()?))
}

fn empty(disk: &dyn Disk, dir: &Path) -> Result<(), Problem> {
    let is_ours = |name: &String| name.strip_prefix(FILE_PREFIX).is_some_and(|number| number.parse::<u32>().is_ok());
    let (ours, others): (Vec<_>, Vec<_>) = disk.list(dir)?.into_iter().partition(is_ours);
    match others.into_iter().find(|name| !EXPECTED.contains(&name.as_str())) {
        Some(foreign) => Err(Problem::Foreign(foreign)),
        None => Ok(ours.iter().try_for_each(|name| disk.remove(&dir.join(name)))?),
    }
}

/// Tries it on what is about to be the first file.
fn has_direct_io(disk: &dyn Disk, dir: &Path) -> io::Result<bool> {
    Ok(disk.create(&dir.join(format!("{FILE_PREFIX}00000000")), Access::Direct)?.is_direct())
}
