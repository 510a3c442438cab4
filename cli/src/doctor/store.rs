//! Makes each kind of request that tiering makes, under a prefix of its own, and removes what it wrote.

use std::sync::Arc;

use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutMode};
use tidelog_env::Env;
use tidelog_node::bucket::{Bucket, BucketError, Buckets, OpenUpload};
use tidelog_stores::Stores;
use tokio::time::Instant;

use super::Finding;

const CONTENT: &str = "written by tidelog doctor";

/// The least that S3 takes as a part that is not the last.
const PART_BYTES: usize = 5 << 20;

pub(super) async fn examine(env: &Env, url: &str) -> Vec<Finding> {
    let mut checks = Checks::default();
    let opening = async {
        let bucket = Stores::new().open(url).await?;
        bucket.check().await.map(|()| bucket)
    };
    if let Some(bucket) = checks.run("store access", opening).await {
        let probe = Probe { bucket, prefix: format!("doctor/{:016x}", env.random.next_u64()).into() };
        if checks.run("store write", probe.write()).await.is_some() {
            checks.run("store ranged read", probe.read()).await;
            checks.run("store list", probe.list()).await;
            checks.run("store multipart upload", probe.upload()).await;
            checks.run("store abort upload", probe.abort()).await;
        }
        checks.run("store delete", probe.clean_up()).await;
    }
    checks.0
}

#[derive(Default)]
struct Checks(Vec<Finding>);

impl Checks {
    async fn run<T>(&mut self, check: &str, requests: impl Future<Output = Result<T, BucketError>>) -> Option<T> {
        let started = Instant::now();
        let outcome = requests.await;
        self.0.push(match outcome.as_ref().map_err(ToString::to_string) {
            Ok(_) => Finding::ok(check, format!("{:.1?}", started.elapsed())),
            // A store's error is its cause, a semicolon, and the remedy.
            Err(error) => match error.rsplit_once("; ") {
                Some((cause, remedy)) => Finding::failed(check, cause, remedy),
                None => Finding::failed(check, error, "look in the log of the store's server"),
            },
        });
        outcome.ok()
    }
}

struct Probe {
    bucket: Arc<dyn Bucket>,
    prefix: Path,
}

impl Probe {
    fn path(&self, name: &str) -> Path {
        self.prefix.clone().join(name)
    }

    async fn call<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<T, BucketError> {
        request.await.map_err(|error| self.bucket.explain(error))
    }

    async fn write(&self) -> Result<(), BucketError> {
        let path = self.path("small");
        let create = || self.bucket.objects().put_opts(&path, CONTENT.into(), PutMode::Create.into());
        self.call(create()).await?;
        match create().await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
            Err(error) => Err(self.bucket.explain(error)),
            Ok(_) => Err(unlike_s3("it overwrote an object in spite of If-None-Match")),
        }
    }

    async fn read(&self) -> Result<(), BucketError> {
        let read = self.call(self.bucket.objects().get_range(&self.path("small"), 3..10)).await?;
        require(read == CONTENT[3..10], "a range came back with other bytes")
    }

    async fn list(&self) -> Result<(), BucketError> {
        let listing = self.bucket.objects().list(Some(&self.prefix)).map_ok(|object| object.location);
        let listed: Vec<_> = self.call(listing.try_collect()).await?;
        require(listed == [self.path("small")], "a listing lacks an object that was just written")
    }

    async fn upload(&self) -> Result<(), BucketError> {
        let (objects, path) = (self.bucket.objects(), self.path("large"));
        let requests = async {
            let mut upload = objects.put_multipart(&path).await?;
            upload.put_part(vec![b'a'; PART_BYTES].into()).await?;
            upload.put_part("b".into()).await?;
            upload.complete().await?;
            objects.get_range(&path, PART_BYTES as u64 - 1..PART_BYTES as u64 + 1).await
        };
        require(self.call(requests).await? == "ab", "the parts of an upload were joined wrongly")
    }

    async fn abort(&self) -> Result<(), BucketError> {
        let path = self.path("abandoned");
        let mut upload = self.call(self.bucket.objects().put_multipart(&path)).await?;
        let swept = async {
            let open = self.open_uploads().await?;
            require(open.iter().any(|upload| upload.path == path), "an open upload is not listed")?;
            self.abort_all(open).await?;
            require(self.open_uploads().await?.is_empty(), "an aborted upload is still listed")
        };
        let swept = swept.await;
        if swept.is_err() {
            // This way needs no listing. The first failure is the one to report.
            drop(upload.abort().await);
        }
        swept
    }

    async fn clean_up(&self) -> Result<(), BucketError> {
        for path in [self.path("small"), self.path("large")] {
            self.call(self.bucket.objects().delete(&path)).await?;
            match self.call(self.bucket.objects().head(&path)).await {
                Err(BucketError::NotFound(_)) => {}
                Err(error) => return Err(error),
                Ok(_) => return Err(unlike_s3("a deleted object is still there")),
            }
        }
        Ok(())
    }

    async fn open_uploads(&self) -> Result<Vec<OpenUpload>, BucketError> {
        let mut uploads = self.bucket.open_uploads().await?;
        uploads.retain(|upload| upload.path.prefix_matches(&self.prefix));
        Ok(uploads)
    }

    /// Also one that a failed [`Self::upload`] has left.
    async fn abort_all(&self, uploads: Vec<OpenUpload>) -> Result<(), BucketError> {
        for upload in uploads {
            self.bucket.abort(&upload).await?;
        }
        Ok(())
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), BucketError> {
    if holds { Ok(()) } else { Err(unlike_s3(otherwise)) }
}

fn unlike_s3(how: &str) -> BucketError {
    BucketError::Refused(format!("the store does not behave as S3 does: {how}; upgrade its server, or use another"))
}
