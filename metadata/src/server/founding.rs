//! A cluster's first catalog: an empty one, the one that `cluster recover` has left in the object store, or a view of
//! another cluster's store.

use std::time::Duration;

use tidelog_node::bucket::BucketError;
use tidelog_proto::{ClusterId, Release};

use super::{Node, releases, tenure};
use crate::bucket::{Marker, Snapshot};
use crate::control::{Followed, found_read_only};
use crate::{Catalog, Change, Counters, Store};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// If this node names a store, that must answer: a cluster that formed without asking could not take its data back.
pub(super) async fn first_catalog(node: &Node) -> Result<Catalog, BucketError> {
    let format = releases::founders_format(node).await;
    let config = &node.group.me.config;
    if config.read_only.is_none()
        && let Some(url) = config.store.wanted()
        && let Some(mut catalog) = patiently(|| recovered_catalog(node, url)).await?
    {
        catalog.apply(Change::Counters(Counters { format: format.max(catalog.format()), ..catalog.counters() }));
        let mut store = Store { url: url.to_owned(), ..catalog.store().clone() };
        if catalog.format() >= Release::FORMAT_2 {
            store.turn = store.turn.next(&node.env);
        }
        catalog.apply(Change::Store(store));
        tracing::info!(topics = catalog.topics().count(), "starting from the recovered catalog");
        return Ok(catalog);
    }
    let mut catalog = Catalog::default();
    let cluster = ClusterId(node.env.random.next_u64().max(1));
    catalog.apply(Change::Counters(Counters { cluster, format, ..Counters::default() }));
    if let Some((examine, url)) = config.read_only.zip(config.store.wanted()) {
        let followed = patiently(|| async {
            let bucket = node.store.open_for_reading(url).await?;
            let snapshot = Snapshot::newest_name(&*bucket).await?.unwrap_or_default();
            Ok(Followed { catalog: examine(node.env.clone(), bucket).await?, snapshot })
        });
        catalog.apply(Change::Store(Store { url: url.to_owned(), ..Store::default() }));
        found_read_only(&mut catalog, &followed.await?);
        tracing::info!(url, topics = catalog.topics().count(), "starting read-only");
    }
    Ok(catalog)
}

/// Marks a recovered catalog as taken, before anything is decided on it. If another cluster could start from it too,
/// its offsets would be given out twice. Of two that form at once, only one gets the turn.
pub(super) async fn mark_taken(node: &Node) -> Result<(), BucketError> {
    let catalog = node.group.me.applied.catalog();
    if catalog.version() > 1 || catalog.store().recoveries == 0 || catalog.store().is_read_only() {
        return Ok(());
    }
    let turn = catalog.store().turn;
    if turn.number > 0 {
        patiently(|| tenure::take(node, turn)).await?;
    }
    let marker = Marker { cluster: catalog.counters().cluster, recovered: false };
    patiently(|| async { marker.write(&*node.store.bucket().await?).await }).await
}

async fn recovered_catalog(node: &Node, url: &str) -> Result<Option<Catalog>, BucketError> {
    let bucket = node.store.open(url).await?;
    let Some(marker) = Marker::read(&*bucket).await? else { return Ok(None) };
    let recovered = if marker.recovered { Snapshot::newest(&*bucket).await?.0 } else { None };
    let recovered = recovered.filter(|snapshot| snapshot.catalog.counters().cluster == marker.cluster);
    Ok(Some(recovered.ok_or_else(|| Marker { recovered: false, ..marker }.refusal(&*bucket))?.catalog))
}

async fn patiently<T, F: Future<Output = Result<T, BucketError>>>(step: impl Fn() -> F) -> Result<T, BucketError> {
    loop {
        match step().await {
            Err(BucketError::Unavailable(cause)) => tracing::warn!(cause, "a new cluster waits for its object store"),
            done => return done,
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}
