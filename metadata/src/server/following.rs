//! The leader of a read-only cluster reads the snapshots that the store's owner writes.
//!
//! The owner deletes an object only some seconds after it has stored a snapshot without it. So a cluster that looks more
//! often than that never reads one that has gone.

use std::convert::Infallible;

use tidelog_node::bucket::BucketError;
use tidelog_proto::{Release, Timestamp};

use super::Node;
use super::leader::Leadership;
use crate::bucket::Snapshot;
use crate::control::Followed;
use crate::timing;

pub(super) async fn run(node: &Node, leadership: &Leadership) -> Infallible {
    let mut is_failing = false;
    loop {
        let found = newer(node).await;
        match (&found, std::mem::replace(&mut is_failing, found.is_err())) {
            (Err(error), false) => tracing::warn!(%error, "cannot follow the store's owner"),
            (Ok(_), true) => tracing::info!("following the store's owner again"),
            _ => {}
        }
        if let Ok(Some(followed)) = found {
            *leadership.followed.lock() = Some(followed);
            leadership.news.notify_one();
        }
        tokio::time::sleep(timing::READER_GRACE / 5).await;
    }
}

async fn newer(node: &Node) -> Result<Option<Followed>, BucketError> {
    let (bucket, own) = (node.store.bucket().await?, node.group.me.applied.catalog());
    let known = own.store().followed_version.map(|version| (own.store().recoveries, version));
    if Snapshot::newest_name(&*bucket).await? <= known && node.snapshots.lock().has_any() {
        return Ok(None);
    }
    let (newest, problems) = Snapshot::newest(&*bucket).await?;
    if let Some(Snapshot { taken_at, .. }) = &newest {
        node.snapshots.lock().follow(Timestamp::from(node.env.clock.now()).since(*taken_at));
    }
    let newest = newest.map(|Snapshot { catalog, .. }| Followed {
        snapshot: (catalog.store().recoveries, catalog.version()),
        catalog,
    });
    match newest.filter(|newest| Some(newest.snapshot) > known) {
        Some(newest) if newest.catalog.format() > Release::FORMAT => {
            Err(BucketError::Refused("the owner runs a later release; upgrade this cluster".to_owned()))
        }
        None if !problems.is_empty() => Err(BucketError::Damaged(problems.join("; "))),
        newest => Ok(newest),
    }
}
