//! A prefix of an S3 bucket. Objects go through object_store, and the AWS SDK does what that lacks: it finds
//! credentials, checks and creates the bucket, and lists and aborts uploads.

mod credentials;
mod diagnosis;
mod objects;
mod settings;
mod transport;

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_s3::Client;
use aws_sdk_s3::types::{BucketLocationConstraint, CreateBucketConfiguration};
use object_store::ObjectStore;
use object_store::path::Path;
use tidelog_node::bucket::{Bucket, BucketError, OpenUpload};

use self::diagnosis::{Failure, Target};
use self::objects::Objects;
pub use self::settings::S3Access;
use self::settings::{DEFAULT_REGION, Settings};

/// Bounds a listing of uploads, at a thousand to the page. The rest show once these have been aborted.
const MAX_UPLOAD_PAGES: usize = 100;

#[derive(Debug)]
pub(crate) struct S3Bucket {
    target: Arc<Target>,
    /// Empty, or with a slash at the end.
    key_prefix: String,
    objects: Objects,
    sdk: Client,
    create: bool,
}

impl S3Bucket {
    pub(crate) async fn open(
        url: &str,
        bucket: String,
        prefix: Path,
        access: Option<&S3Access>,
        create: bool,
    ) -> Result<Self, BucketError> {
        let settings = match access {
            Some(access) => Settings::given(access)?,
            None => Settings::from_environment().await?,
        };
        let (store, sdk) = (settings.object_store(&bucket).await?, settings.sdk_client());
        let key_prefix = prefix.parts().map(|part| format!("{}/", part.as_ref())).collect();
        let Settings { endpoint, region, keys, .. } = settings;
        let target = Arc::new(Target { url: url.to_owned(), bucket, endpoint, region, keys });
        Ok(Self { objects: Objects::new(store, prefix, target.clone()), target, key_prefix, sdk, create })
    }

    async fn create_bucket(&self) -> Result<(), Failure> {
        let Target { bucket, region, .. } = &*self.target;
        // S3 refuses to be told its default region.
        let place = (region != DEFAULT_REGION).then(|| {
            CreateBucketConfiguration::builder().location_constraint(BucketLocationConstraint::from(&**region)).build()
        });
        let created = self.sdk.create_bucket().bucket(bucket).set_create_bucket_configuration(place).send().await;
        created.map(drop).or_else(|error| Failure::from(error).unless("BucketAlreadyOwnedByYou"))
    }

    /// Our uploads, among those that the server lists for `asked_prefix`.
    async fn list_uploads(&self, asked_prefix: &str) -> Result<Vec<OpenUpload>, Failure> {
        let mut request = self.sdk.list_multipart_uploads().bucket(&self.target.bucket).prefix(asked_prefix);
        let mut uploads = Vec::new();
        for _ in 0..MAX_UPLOAD_PAGES {
            let page = request.clone().send().await?;
            uploads.extend(page.uploads().iter().filter_map(|upload| {
                let path = Path::parse(upload.key()?.strip_prefix(&self.key_prefix)?).ok()?;
                Some(OpenUpload { path, id: upload.upload_id()?.to_owned() })
            }));
            if page.is_truncated != Some(true) {
                break;
            }
            request = request.set_key_marker(page.next_key_marker).set_upload_id_marker(page.next_upload_id_marker);
        }
        Ok(uploads)
    }

    /// MinIO's way. It takes a prefix for one whole key, and without one it lists the uploads of all its buckets,
    /// but only those begun since it started. Older ones are left to its own expiry.
    async fn list_uploads_by_key(&self) -> Result<Vec<OpenUpload>, Failure> {
        let anywhere = self.list_uploads("").await.or_else(|failure| failure.unless("AccessDenied"))?;
        let mut uploads = Vec::new();
        for path in anywhere.into_iter().map(|upload| upload.path).collect::<BTreeSet<_>>() {
            let here = self.list_uploads(&format!("{}{path}", self.key_prefix)).await?;
            uploads.extend(here.into_iter().filter(|upload| upload.path == path));
        }
        Ok(uploads)
    }
}

#[async_trait]
impl Bucket for S3Bucket {
    fn url(&self) -> &str {
        &self.target.url
    }

    fn objects(&self) -> &dyn ObjectStore {
        &self.objects
    }

    /// Lists, because the answer to a HEAD has no body to name a cause, and a policy may allow this prefix only.
    async fn check(&self) -> Result<(), BucketError> {
        let list = self.sdk.list_objects_v2().bucket(&self.target.bucket).prefix(&self.key_prefix).max_keys(1);
        let checked = match list.send().await.map_err(Failure::from) {
            Err(failure) if self.create && failure.is("NoSuchBucket") => self.create_bucket().await,
            listed => listed.map(drop),
        };
        checked.map_err(|failure| self.target.explain(failure))
    }

    async fn open_uploads(&self) -> Result<Vec<OpenUpload>, BucketError> {
        let may_be_minio = self.target.endpoint.is_some();
        let listed = match self.list_uploads(&self.key_prefix).await {
            Ok(uploads) if may_be_minio && (uploads.is_empty() || self.key_prefix.is_empty()) => {
                self.list_uploads_by_key().await
            }
            listed => listed,
        };
        listed.map_err(|failure| self.target.explain(failure))
    }

    async fn abort(&self, upload: &OpenUpload) -> Result<(), BucketError> {
        let key = format!("{}{}", self.key_prefix, upload.path);
        let abort = self.sdk.abort_multipart_upload().bucket(&self.target.bucket).key(key).upload_id(&upload.id);
        let aborted = abort.send().await.map(drop).or_else(|error| Failure::from(error).unless("NoSuchUpload"));
        aborted.map_err(|failure| self.target.explain(failure))
    }

    fn explain(&self, error: object_store::Error) -> BucketError {
        self.target.explain_object_error(&error)
    }
}
