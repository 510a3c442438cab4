//! Counts the folder of an object store against the store's disk limit.
//!
//! Tiering copies a segment there before its entries go from here. So room is kept for a second copy of every live entry,
//! and the two together stay under the limit at all times.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tidelog_env::disk::{Access, Disk};
use tokio::time::sleep;

use super::Store;
use super::flush::BLOCK;

const TICK: Duration = Duration::from_millis(500);

impl Store {
    /// Keeps the count up to date, if there is a folder and a limit.
    pub(super) async fn follow_shared_dir(&self) -> io::Result<()> {
        while self.shared_dir().is_some() {
            sleep(TICK).await;
            self.measure_shared_dir().await?;
        }
        Ok(())
    }

    pub(super) async fn measure_shared_dir(&self) -> io::Result<()> {
        let Some(dir) = self.shared_dir() else { return Ok(()) };
        // In this order, an entry that is tiered or written meanwhile is counted twice, and never missed.
        let (live_bytes, counted_before) = {
            let state = self.shared.state.lock();
            (state.live_bytes(), state.shared_bytes)
        };
        let found_bytes = self.shared.env.on_disk(move |disk| size_of_dir(disk, &dir)).await;
        {
            let mut state = self.shared.state.lock();
            let written_bytes = state.shared_bytes.unwrap_or(0) - counted_before.unwrap_or(0);
            // A cluster whose store is elsewhere has no such folder.
            state.shared_bytes = found_bytes.map(|found_bytes| found_bytes + live_bytes + written_bytes);
        }
        self.measure().await
    }

    fn shared_dir(&self) -> Option<PathBuf> {
        self.shared.config.max_disk_bytes.and(self.shared.config.shared_dir.clone())
    }
}

/// `None` if it is no directory. Files come and go during the walk, and one that has gone counts as empty.
fn size_of_dir(disk: &dyn Disk, dir: &Path) -> Option<u64> {
    let size_of_file = |path: &Path| disk.open(path, Access::Buffered).and_then(|file| file.size_bytes()).unwrap_or(0);
    let size_of =
        |path: PathBuf| size_of_dir(disk, &path).unwrap_or_else(|| size_of_file(&path).next_multiple_of(BLOCK));
    Some(disk.list(dir).ok()?.into_iter().map(|name| size_of(dir.join(name))).sum())
}
