//! Reads the index of an object that no record tells of: for a recovery, and in the place of a damaged manifest.

use object_store::ObjectStoreExt;
use tidelog_metadata::ObjectName;
use tidelog_node::bucket::{Bucket, BucketError};

use super::format::{self, FOOTER_BYTES, Index, Unreadable};

pub(super) const READS_AT_ONCE: usize = 32;

/// No index is this large: it would take a million blocks.
const INDEX_BYTES: u64 = 32 << 20;

pub(super) async fn read_index(bucket: &dyn Bucket, name: ObjectName, size_bytes: u64) -> Result<Index, BucketError> {
    let path = &name.path();
    let cut_short = || bucket.damaged(path, &"it is cut short, or its footer is wrong");
    let last = |bytes: u64| async move {
        let start = size_bytes.checked_sub(bytes).filter(|_| bytes <= INDEX_BYTES).ok_or_else(cut_short)?;
        bucket.objects().get_range(path, start..size_bytes).await.map_err(|error| bucket.explain(error))
    };
    let index_bytes = format::index_bytes(&last(FOOTER_BYTES).await?).ok_or_else(cut_short)?;
    let index = Index::decode(&last(index_bytes).await?, name).map_err(|problem| match problem {
        // Leaving it out would have the new cluster delete it.
        Unreadable::Version(_) => BucketError::Refused(format!("cannot read {}/{path}: {problem}", bucket.url())),
        Unreadable::Damaged(_) => bucket.damaged(path, &problem),
    })?;
    if index.object().size_bytes == size_bytes { Ok(index) } else { Err(cut_short()) }
}
