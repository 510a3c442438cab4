//! Checks that a cluster which nobody uses comes to rest: it writes to no disk, and so to no Raft log, and to no store.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep};

use crate::cluster::Cluster;

/// Longer than any write is put off: a floor by a minute, and a snapshot likewise.
pub(crate) const LONG_REST: Duration = Duration::from_secs(65);

/// How long the cluster may take to finish what was under way or put off, one after the other.
const PATIENCE: Duration = Duration::from_secs(200);

const POLL: Duration = Duration::from_millis(250);

impl Cluster {
    /// Waits until nothing has been written for the length of a `rest`. No client may be at work.
    pub(crate) async fn until_idle(&self, rest: Duration) -> Result<()> {
        let (give_up_at, mut quiet_since) = (Instant::now() + PATIENCE, Instant::now());
        let (mut writes, mut catalog) = (self.writes().await, self.metadata.catalog());
        while quiet_since.elapsed() < rest {
            sleep(POLL).await;
            let earlier = std::mem::replace(&mut writes, self.writes().await);
            let restless: Vec<_> = writes.keys().filter(|place| writes[*place] != earlier[*place]).collect();
            if !restless.is_empty() {
                quiet_since = Instant::now();
                let before = std::mem::replace(&mut catalog, self.metadata.catalog());
                let changes: Vec<_> = catalog.changes_since(&before).take(5).collect();
                ensure!(quiet_since < give_up_at, "the idle cluster still writes to {restless:?}, with {changes:?}");
            }
        }
        Ok(())
    }

    /// For each disk and for the store, numbers that change with every write.
    async fn writes(&self) -> BTreeMap<&str, Vec<String>> {
        let disks = self.nodes.iter().map(|node| (node.host.as_str(), vec![node.disk.writes().to_string()]));
        disks.chain([("the store", self.store.versions().await)]).collect()
    }
}
