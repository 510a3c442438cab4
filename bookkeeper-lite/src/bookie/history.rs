//! Compares a bookie's disk with the catalog at each start, before the bookie answers for what it holds.
//!
//! Either may have been restored from a snapshot. A disk that went back has forgotten entries and fences, and must not
//! say that it never had them. A catalog that went back would give out the ids of segments that the disk holds already,
//! and the old entries would pass for the new ones.

use tidelog_metadata::{Catalog, MetadataClient};
use tidelog_proto::NodeId;

use super::BookieError;
use crate::store::Store;

/// Waits for a metadata leader, however long that takes. Afterwards the store may take appends and fences.
pub(super) async fn compare(id: NodeId, store: &Store, metadata: &MetadataClient) -> Result<(), BookieError> {
    let catalog = loop {
        if let Ok(catalog) = metadata.sync_progress(id).await {
            break catalog;
        }
    };
    if let Some(evidence) = unknown_to(&catalog, store) {
        return Err(BookieError::CatalogWentBack(evidence));
    }
    let recorded = catalog.progress_of(id);
    if store.progress() < recorded {
        tracing::error!(
            "the data directory is older than what this bookie has stored, as after a restore from a snapshot; its \
             copies are in doubt until they have been compared with the other bookies'"
        );
    }
    // A fence may be lost even where no loss of progress shows, since the catalog hears of progress a moment late.
    let epochs = catalog.partitions().map(|partition| (partition.id, partition.epoch)).collect();
    store.resume(recorded, epochs).await;
    Ok(())
}

/// Something that the store knows and an up-to-date catalog does not, which cannot be within one history.
fn unknown_to(catalog: &Catalog, store: &Store) -> Option<String> {
    if let Some(segment) = store.segments().into_iter().find(|id| !catalog.has_begun(*id)) {
        return Some(format!("holds segment {segment}, which the catalog has never opened"));
    }
    let deleted = store.deleted_partitions();
    let living = catalog.partitions().map(|partition| partition.id).find(|id| {
        deleted.get(deleted.partition_point(|range| range.end() < id)).is_some_and(|range| range.contains(id))
    });
    let unborn = deleted.last().map(|range| *range.end()).filter(|id| *id > catalog.counters().last_partition);
    living.or(unborn).map(|partition| format!("has deleted partition {partition}, and the catalog has not"))
}
