//! A simulated object store, which can be slow, down, or lose its answers, and a cache to put in front of it.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use parking_lot::Mutex;
use tidelog_metadata::{Listed, Manifest, ObjectName, ReadManifests, Segment};
use tidelog_node::bucket::{Bucket, BucketError, Buckets, Cache, Download, OpenUpload};
use tokio::time::sleep;

use crate::dice::Dice;

pub(crate) const URL: &str = "s3://simulated";

/// How the store behaves for now. Faults overlap, so each is a count.
#[derive(Default)]
pub(crate) struct Weather {
    /// Every request is answered with 503.
    pub(crate) down: u32,
    /// One request in three fails: before it has taken effect, or after.
    pub(crate) flaky: u32,
    /// Every request takes about a second.
    pub(crate) slow: u32,
    /// A listing of uploads, with which each sweep begins, takes an hour.
    pub(crate) stuck_sweeps: u32,
    is_spoilt: bool,
}

/// Clones share it.
#[derive(Clone)]
pub(crate) struct SimulatedStore {
    objects: Arc<InMemory>,
    uploads: Arc<Mutex<BTreeMap<u64, Path>>>,
    pub(crate) weather: Arc<Mutex<Weather>>,
    dice: Dice,
}

impl SimulatedStore {
    pub(crate) fn new(dice: Dice) -> Self {
        Self { objects: Arc::default(), uploads: Arc::default(), weather: Arc::default(), dice }
    }

    /// The segments' objects, whatever the weather.
    pub(crate) async fn segments(&self) -> Vec<ObjectName> {
        self.objects.list(None).filter_map(async |found| ObjectName::parse(&found.ok()?.location)).collect().await
    }

    /// Deletes an object, or puts rubbish in its place. From then on, the store does not vouch for what it holds.
    pub(crate) async fn spoil(&self, name: ObjectName) -> Result<()> {
        self.weather.lock().is_spoilt = true;
        match self.dice.one_in(2) {
            true => self.objects.delete(&name.path()).await,
            false => self.objects.put(&name.path(), "rubbish".into()).await.map(drop),
        }
    }

    pub(crate) fn is_spoilt(&self) -> bool {
        self.weather.lock().is_spoilt
    }

    /// The objects that hold or list a segment's messages, whatever the weather.
    pub(crate) async fn objects_of(&self, segment: &Segment) -> Result<Vec<ObjectName>, BucketError> {
        let Listed { segments, lists } = self.listed(segment, 0, usize::MAX).await?;
        Ok(segments.iter().chain(&lists).filter_map(ObjectName::of).collect())
    }

    /// The name and version of every object, whatever the weather.
    pub(crate) async fn versions(&self) -> Vec<String> {
        let version = |found: ObjectMeta| format!("{} {:?}", found.location, found.e_tag);
        self.objects.list(None).filter_map(async |found| found.ok().map(version)).collect().await
    }

    pub(crate) fn has_open_uploads(&self) -> bool {
        !self.uploads.lock().is_empty()
    }

    async fn request<T>(&self, effect: impl Future<Output = Result<T>>) -> Result<T> {
        let (latency, is_down, is_flaky) = {
            let weather = self.weather.lock();
            (self.dice.millis(if weather.slow > 0 { 300..=700 } else { 2..=20 }), weather.down > 0, weather.flaky > 0)
        };
        let failure = |what: &str| Err(Error::Generic { store: "simulated", source: what.into() });
        sleep(latency).await;
        if is_down || (is_flaky && self.dice.one_in(6)) {
            // The real client retries for a while before it gives up.
            sleep(Duration::from_secs(1)).await;
            return failure("503 Service Unavailable");
        }
        let outcome = effect.await;
        sleep(latency).await;
        if is_flaky && self.dice.one_in(5) { failure("the answer was lost") } else { outcome }
    }
}

#[async_trait]
impl ReadManifests for SimulatedStore {
    async fn records(&self, list: &Segment) -> Result<Vec<Segment>, BucketError> {
        let path = ObjectName::of(list).expect("a manifest is an object").path();
        let stored = async { self.objects.get(&path).await?.bytes().await };
        Manifest::decode(self, list, &stored.await.map_err(|error| self.explain(error))?)
    }
}

impl fmt::Debug for SimulatedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(URL)
    }
}

impl fmt::Display for SimulatedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(URL)
    }
}

#[async_trait]
impl Buckets for SimulatedStore {
    async fn open(&self, _: &str) -> Result<Arc<dyn Bucket>, BucketError> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Bucket for SimulatedStore {
    fn url(&self) -> &str {
        URL
    }

    fn objects(&self) -> &dyn ObjectStore {
        self
    }

    async fn check(&self) -> Result<(), BucketError> {
        self.request(async { Ok(()) }).await.map_err(|error| self.explain(error))
    }

    async fn open_uploads(&self) -> Result<Vec<OpenUpload>, BucketError> {
        if self.weather.lock().stuck_sweeps > 0 {
            sleep(Duration::from_secs(3600)).await;
        }
        let open = |(id, path): (&u64, &Path)| OpenUpload { path: path.clone(), id: id.to_string() };
        self.request(async { Ok(self.uploads.lock().iter().map(open).collect()) }).await.map_err(|e| self.explain(e))
    }

    async fn abort(&self, upload: &OpenUpload) -> Result<(), BucketError> {
        let abort = async {
            self.uploads.lock().retain(|id, _| id.to_string() != upload.id);
            Ok(())
        };
        self.request(abort).await.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> BucketError {
        match error {
            Error::NotFound { .. } => BucketError::NotFound(error.to_string()),
            _ => BucketError::Unavailable(error.to_string()),
        }
    }
}

#[async_trait]
impl ObjectStore for SimulatedStore {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.request(self.objects.put_opts(location, payload, options)).await
    }

    async fn put_multipart_opts(&self, location: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.request(async {
            let id = self.dice.between(0..=u64::MAX - 1);
            self.uploads.lock().insert(id, location.clone());
            Ok(Box::new(Upload { store: self.clone(), id, parts: Vec::new() }) as _)
        })
        .await
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.request(self.objects.get_opts(location, options)).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let delete = move |path| {
            let this = this.clone();
            async move { this.request(this.objects.delete(&path)).await.map(|()| path) }
        };
        locations.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (this, prefix) = (self.clone(), prefix.cloned());
        let listed = async move { this.request(async { Ok(this.objects.list(prefix.as_ref())) }).await };
        stream::once(listed).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.request(self.objects.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.request(self.objects.copy_opts(from, to, options)).await
    }
}

#[derive(Debug)]
struct Upload {
    store: SimulatedStore,
    id: u64,
    parts: Vec<PutPayload>,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        self.parts.push(part);
        let store = self.store.clone();
        async move { store.request(async { Ok(()) }).await }.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let complete = async {
            let path = self.store.uploads.lock().remove(&self.id);
            let path = path.ok_or(Error::Generic { store: "simulated", source: "the upload was aborted".into() })?;
            self.store.objects.put(&path, self.parts.drain(..).flatten().collect()).await
        };
        self.store.request(complete).await
    }

    async fn abort(&mut self) -> Result<()> {
        self.store.uploads.lock().remove(&self.id);
        Ok(())
    }
}

/// Keeps the last few parts, and claims to be large so that brokers read ahead.
#[derive(Debug, Default)]
pub(crate) struct SmallCache(Mutex<VecDeque<(String, Bytes)>>);

#[async_trait]
impl Cache for SmallCache {
    async fn get(&self, key: String, download: Download) -> Result<Bytes, BucketError> {
        if let Some((_, bytes)) = self.0.lock().iter().find(|(kept, _)| *kept == key) {
            return Ok(bytes.clone());
        }
        let keep = |bytes: &Bytes| {
            let mut kept = self.0.lock();
            kept.push_front((key, bytes.clone()));
            kept.truncate(8);
        };
        download.inspect_ok(keep).await
    }

    fn remove(&self, key: &str) {
        self.0.lock().retain(|(kept, _)| kept != key);
    }

    fn memory_bytes(&self) -> usize {
        24 << 20
    }
}
