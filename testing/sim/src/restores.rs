//! Disks that go back in time: a bookie or a metadata node is started from a snapshot that was taken while it ran.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tidelog_env::disk::{self, Disk};
use tidelog_metadata::NodeRole;
use tidelog_test_disk::MemoryDisk;
use tokio::time::sleep;

use crate::cluster::{Cluster, until};
use crate::faults::Fault;
use crate::node::{Node, Role};

/// Every file of a disk at one instant.
pub(crate) struct DiskSnapshot(Vec<(PathBuf, Vec<u8>)>);

impl DiskSnapshot {
    /// `None` if the disk fails a read.
    pub(crate) fn take(node: &Node) -> Option<Self> {
        tracing::info!(node.host, "has a snapshot taken");
        let read = |(path, _): (PathBuf, u64)| Some((path.clone(), disk::read_file(&node.disk, &path).ok()?));
        node.disk.files().into_iter().map(read).collect::<Option<_>>().map(Self)
    }

    /// The disk is a new one, which has no faults.
    fn write_to(self, disk: &MemoryDisk) {
        use tidelog_test_disk::Failure::{Flush, Read, Write};
        disk.wipe();
        disk.set_capacity(1 << 40);
        [Read, Write, Flush].into_iter().for_each(|failure| disk.fail_next(failure, 0));
        for (path, bytes) in self.0 {
            let (dir, name) = path.parent().zip(path.file_name()).expect("a file is in a directory");
            let written =
                disk.create_dir(dir).and_then(|()| disk::replace_file(disk, dir, &name.to_string_lossy(), &bytes));
            written.expect("a disk without faults takes every write");
        }
    }
}

impl Cluster {
    /// Kills the node, and puts the snapshot in the place of its disk. It starts again when the fault ends.
    pub(crate) fn restore(&self, node: &Rc<Node>, snapshot: DiskSnapshot) -> Fault {
        let (down, node) = (self.kill(node), node.clone());
        tracing::info!(node.host, "is restored from its snapshot");
        self.errands.push(move |_| snapshot.write_to(&node.disk));
        down
    }

    /// How far the catalog knows a bookie to have written.
    pub(crate) async fn recorded_progress(&self, bookie: &Node) -> Option<u64> {
        let catalog = self.metadata.catalog();
        let id = catalog.nodes(NodeRole::Bookie).find(|node| node.address == bookie.address() && !node.lost)?.id;
        Some(self.metadata.sync_progress(id).await.ok()?.progress_of(id))
    }
}

/// A storm's strike on the one bookie that may lose data. The cluster promises to notice a restore once the catalog has
/// heard of a write that the snapshot lacks, so the strike waits for that, and passes if it does not come.
pub(crate) async fn strike_bookie(cluster: &Cluster, bookie: &Rc<Node>) -> Result<()> {
    let Some(snapshot) = DiskSnapshot::take(bookie).filter(|_| bookie.is_ready()) else { return Ok(()) };
    let Some(newest) = snapshot.newest_extent() else { return Ok(()) };
    sleep(cluster.dice.millis(200..=4000)).await;
    let recorded = cluster.recorded_progress(bookie).await.unwrap_or_default();
    if newest.is_before(recorded) {
        cluster.restore(bookie, snapshot).lasting(cluster.dice.millis(5..=2000)).await;
        until("the restored bookie is ready", async || bookie.is_ready()).await?;
        cluster.until_healthy().await?;
    }
    Ok(())
}

/// A storm's strike on one member of a metadata group. The simulation's own watcher of the catalog is a witness of
/// what the member forgets, as brokers and bookies are.
pub(crate) async fn strike_metadata_node(cluster: &Cluster) -> Result<()> {
    let node = cluster.dice.pick(&cluster.all(Role::Metadata));
    let Some(snapshot) = DiskSnapshot::take(&node).filter(|_| node.is_ready()) else { return Ok(()) };
    sleep(cluster.dice.millis(200..=4000)).await;
    cluster.restore(&node, snapshot).lasting(cluster.dice.millis(5..=2000)).await;
    sleep(Duration::from_millis(100)).await;
    cluster.until_healthy().await
}

/// The newest extent in a snapshot of a bookie.
struct NewestExtent {
    number: u64,
    /// Where the last block that is not all zeros ends. In a recycled file that is beyond what has been written.
    used_bytes: u64,
}

impl NewestExtent {
    /// Whether `progress` is certainly beyond all that the snapshot has.
    fn is_before(&self, progress: u64) -> bool {
        (self.number << 32) + self.used_bytes < progress
    }
}

impl DiskSnapshot {
    fn newest_extent(&self) -> Option<NewestExtent> {
        let extents = self.0.iter().filter_map(|(path, bytes)| {
            let (number, _) = path.file_name()?.to_str()?.strip_suffix(".extent")?.split_once('-')?;
            let used_bytes = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
            Some(NewestExtent {
                number: number.parse().ok()?,
                used_bytes: used_bytes.next_multiple_of(disk::BLOCK_BYTES) as u64,
            })
        });
        extents.max_by_key(|extent| extent.number)
    }
}
