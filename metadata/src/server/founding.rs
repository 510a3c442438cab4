//! A cluster's first catalog: an empty one, or the one that `cluster recover` has left in the object store.

use tidelog_env::bucket::BucketError;
use tidelog_proto::ClusterId;

use super::Node;
use crate::bucket::{Marker, Snapshot};
use crate::{Catalog, Change, Counters, Store};

/// If this node names a store, that must answer: a cluster that formed without asking could not take its data back.
pub(super) async fn first_catalog(node: &Node) -> Result<Catalog, BucketError> {
    if let Some(url) = node.group.me.config.store.wanted() {
        let bucket = node.store.open(url).await?;
        if let Some(marker) = Marker::read(&*bucket).await? {
            let recovered = if marker.recovered { Snapshot::newest(&*bucket).await?.0 } else { None };
            let recovered = recovered.filter(|snapshot| snapshot.catalog.counters().cluster == marker.cluster);
            let mut catalog = recovered.ok_or_else(|| Marker { recovered: false, ..marker }.refusal(&*bucket))?.catalog;
            // Before the catalog is used: if it could be taken twice, its offsets would be given out twice.
            Marker { recovered: false, ..marker }.write(&*bucket).await?;
            catalog.apply(Change::Store(Store { url: url.to_owned(), ..catalog.store().clone() }));
            tracing::info!(topics = catalog.topics().count(), "starting from the recovered catalog");
            return Ok(catalog);
        }
    }
    let mut catalog = Catalog::default();
    let cluster = ClusterId(node.env.random.next_u64().max(1));
    catalog.apply(Change::Counters(Counters { cluster, ..Counters::default() }));
    Ok(catalog)
}
