//! The cluster's prefix of a bucket: whose it is, what is where, and how a node gets at it.
//!
//! ```text
//! cluster                                  the marker: which cluster all this belongs to
//! snapshots/<recoveries>-<version>         the last few catalogs
//! turns/<number>                           the last few turns: which history of that cluster may change anything
//! segments/<partition>/<segment>-<claim>   one tiered segment each; with `.manifest` or `.page<depth>`, a list of them
//! ```
//!
//! The marker is written before the catalog names the store, and no node reads, writes or deletes anything else until
//! it has found its own cluster there. Nothing is written or deleted before a turn has been taken for it.

pub(crate) mod keeper;
mod link;
mod manifest;
mod marker;
mod names;
mod snapshot;
mod sweep;
#[cfg(test)]
mod tests;
mod turns;

use bytes::Bytes;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use prost::Message;
use tidelog_node::bucket::{Bucket, BucketError};

pub(crate) use self::link::START_PATIENCE;
pub use self::link::StoreLink;
pub use self::manifest::{Listed, ReadManifests};
pub use self::marker::Marker;
pub use self::names::{ObjectKind, ObjectName};
pub use self::snapshot::Snapshot;
pub use self::turns::TakenTurn;
use crate::store::{Fault, frame};

async fn read(bucket: &dyn Bucket, path: &Path) -> Result<Bytes, BucketError> {
    let whole = async { bucket.objects().get(path).await?.bytes().await };
    whole.await.map_err(|error| bucket.explain(error))
}

/// The framed message at `position` of an object, and where it ends.
fn unframe<M: Message + Default>(
    bucket: &dyn Bucket,
    path: &Path,
    bytes: &[u8],
    position: usize,
) -> Result<(M, usize), BucketError> {
    let framed = frame::get(bytes, position).and_then(|found| found.ok_or_else(|| frame::bad_checksum(position)));
    framed.map_err(|fault| match fault {
        Fault::UnknownVersion(version) => BucketError::Refused(format!(
            "{}/{path} has format version {version}, and this release reads version {}",
            bucket.url(),
            frame::VERSION
        )),
        Fault::Damaged(how) => bucket.damaged(path, &how),
        Fault::Io(error) => bucket.damaged(path, &error),
    })
}
