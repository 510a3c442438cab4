//! The object that says whose a prefix is.

use futures::TryStreamExt;
use object_store::PutMode;
use object_store::path::Path;
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::ClusterId;

use super::ObjectName;
use crate::store::frame;
use crate::wire::pb;

const PATH: &str = "cluster";

/// Whose a prefix is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    /// The one cluster that may use it.
    pub cluster: ClusterId,
    /// That cluster has yet to form, from the newest snapshot.
    pub recovered: bool,
}

impl Marker {
    /// The bucket's marker, if it has one.
    pub async fn read(bucket: &dyn Bucket) -> Result<Option<Self>, BucketError> {
        let path = Path::from(PATH);
        let bytes = match super::read(bucket, &path).await {
            Err(BucketError::NotFound(_)) => return Ok(None),
            read => read?,
        };
        let (pb::Marker { cluster, recovered }, _) = super::unframe(bucket, &path, &bytes, 0)?;
        Ok(Some(Self { cluster: ClusterId(cluster), recovered }))
    }

    /// Replaces the bucket's marker.
    pub async fn write(self, bucket: &dyn Bucket) -> Result<(), BucketError> {
        self.put(bucket, PutMode::Overwrite).await.map_err(|error| bucket.explain(error))
    }

    /// Makes the prefix `cluster`'s, unless it is another's. Safe to repeat, and to race.
    pub(super) async fn claim(bucket: &dyn Bucket, cluster: ClusterId) -> Result<(), BucketError> {
        // Segments without a marker are somebody's too, and the sweep would delete them.
        if Self::read(bucket).await?.is_none() && ObjectName::list(bucket, None).try_next().await?.is_none() {
            match (Self { cluster, recovered: false }).put(bucket, PutMode::Create).await {
                Ok(()) | Err(object_store::Error::AlreadyExists { .. }) => {}
                Err(error) => return Err(bucket.explain(error)),
            }
        }
        Self::verify(bucket, cluster).await
    }

    /// Makes sure that the prefix is `cluster`'s.
    pub(super) async fn verify(bucket: &dyn Bucket, cluster: ClusterId) -> Result<(), BucketError> {
        let marker = Self::expect(bucket).await?;
        if marker.cluster == cluster { Ok(()) } else { Err(marker.refusal(bucket)) }
    }

    /// The marker of a prefix that must have one.
    pub(crate) async fn expect(bucket: &dyn Bucket) -> Result<Self, BucketError> {
        Self::read(bucket).await?.ok_or_else(|| {
            BucketError::Refused(format!(
                "{} lacks the object \"{PATH}\", which says whose it is; check --store and AWS_ENDPOINT_URL, and that \
                 nothing else deletes objects there",
                bucket.url()
            ))
        })
    }

    pub(crate) fn refusal(self, bucket: &dyn Bucket) -> BucketError {
        let (url, cluster) = (bucket.url(), self.cluster);
        BucketError::Refused(if self.recovered {
            format!(
                "{url} belongs to another cluster, {cluster}, which has been recovered and has yet to form; start \
                 its metadata nodes with empty directories and --store {url}"
            )
        } else {
            format!(
                "{url} belongs to another cluster, {cluster}; give --store a prefix of its own, or add --read-only, or, if that cluster is \
                 lost for good, run: tidelog cluster recover --store {url}"
            )
        })
    }

    async fn put(self, bucket: &dyn Bucket, mode: PutMode) -> object_store::Result<()> {
        let mut bytes = Vec::new();
        frame::put(&mut bytes, &pb::Marker { cluster: self.cluster.0, recovered: self.recovered });
        bucket.objects().put_opts(&PATH.into(), bytes.into(), mode.into()).await.map(drop)
    }
}
