//! Catalogs in the bucket. Each is a run of framed `CatalogPiece`s.

use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use tidelog_env::Env;
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::Timestamp;

use crate::Catalog;
use crate::store::frame;
use crate::wire::{in_pieces, pb};

const FOLDER: &str = "snapshots";

/// The older ones are there in case the newest is damaged.
const KEPT: usize = 3;

/// A catalog as of some time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// What the metadata service knew.
    pub catalog: Catalog,
    /// When.
    pub taken_at: Timestamp,
}

impl Snapshot {
    /// The newest one that is sound, and what is wrong with each that is newer.
    pub async fn newest(bucket: &dyn Bucket) -> Result<(Option<Self>, Vec<String>), BucketError> {
        let mut problems = Vec::new();
        for name in list(bucket).await?.into_iter().rev() {
            match super::read(bucket, &path(name)).await.and_then(|bytes| Self::decode(bucket, name, &bytes)) {
                Err(BucketError::Damaged(problem)) => problems.push(problem),
                read => return Ok((Some(read?), problems)),
            }
        }
        Ok((None, problems))
    }

    /// The recoveries and the version that the newest one is named after, whether or not it is sound.
    pub async fn newest_name(bucket: &dyn Bucket) -> Result<Option<(u32, u64)>, BucketError> {
        Ok(list(bucket).await?.pop())
    }

    /// Stores it, deletes those that are no longer kept, and returns its size.
    pub async fn write(self, env: &Env, bucket: &dyn Bucket) -> Result<usize, BucketError> {
        let target = path((self.catalog.store().recoveries, self.catalog.version()));
        let bytes = env.compute(move || self.encode()).await;
        let size_bytes = bytes.len();
        bucket.objects().put(&target, bytes.into()).await.map_err(|error| bucket.explain(error))?;
        for old in list(bucket).await?.into_iter().rev().skip(KEPT) {
            bucket.delete(&path(old)).await?;
        }
        Ok(size_bytes)
    }

    fn encode(&self) -> Vec<u8> {
        let (mut bytes, nothing) = (Vec::new(), Catalog::default());
        for (changes, last) in in_pieces(self.catalog.changes_since(&nothing)) {
            frame::put(&mut bytes, &pb::CatalogPiece { changes, last, taken_at: self.taken_at.0 });
        }
        bytes
    }

    fn decode(bucket: &dyn Bucket, name: (u32, u64), bytes: &[u8]) -> Result<Self, BucketError> {
        let (path, mut catalog, mut position) = (&path(name), Catalog::default(), 0);
        catalog.version = name.1;
        loop {
            let piece: pb::CatalogPiece;
            (piece, position) = super::unframe(bucket, path, bytes, position)?;
            for change in piece.changes {
                catalog.apply(change.try_into().map_err(|error| bucket.damaged(path, &error))?);
            }
            if piece.last {
                return Ok(Self { catalog, taken_at: Timestamp(piece.taken_at) });
            }
        }
    }
}

/// Versions start again after a recovery, so the number of recoveries comes first.
fn path((recoveries, version): (u32, u64)) -> Path {
    format!("{FOLDER}/{recoveries:04}-{version:016}").into()
}

/// Oldest first.
async fn list(bucket: &dyn Bucket) -> Result<Vec<(u32, u64)>, BucketError> {
    let parse = |found: &Path| {
        let (recoveries, version) = found.filename()?.split_once('-')?;
        Some((recoveries.parse().ok()?, version.parse().ok()?)).filter(|name| path(*name) == *found)
    };
    let listed = bucket.objects().list(Some(&FOLDER.into())).try_filter_map(async |found| Ok(parse(&found.location)));
    let mut names: Vec<_> = listed.try_collect().await.map_err(|error| bucket.explain(error))?;
    names.sort_unstable();
    Ok(names)
}
