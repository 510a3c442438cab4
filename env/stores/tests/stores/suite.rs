//! What every store promises, tested on each kind.

use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::{join_all, try_join_all};
use object_store::path::Path;
use object_store::{GetOptions, GetRange, ObjectStoreExt, PutMode};
use tidelog_harness::{Minio, Sandbox};
use tidelog_node::bucket::{Bucket, BucketError, Buckets};
use tidelog_stores::{Stores, folder_url};

use crate::assert_refused;

/// S3's least size of a part that is not the last.
const PART_BYTES: usize = 5 << 20;

macro_rules! on_each_kind {
    ($($promise:ident),* $(,)?) => {
        mod in_a_folder {
            $(#[tokio::test] async fn $promise() { super::$promise(super::Place::folder()).await })*
        }
        mod in_minio {
            $(#[tokio::test] async fn $promise() { super::$promise(super::Place::minio()).await })*
        }
    };
}

on_each_kind!(
    objects_are_written_read_listed_and_deleted,
    of_racing_creations_one_wins,
    an_upload_is_open_until_it_is_whole,
    an_abandoned_upload_is_aborted_by_another_process,
    neighbours_see_nothing_of_each_other,
    a_missing_store_is_never_a_missing_object,
    a_range_past_the_end_is_damage,
);

/// Room for stores, none of which exists yet.
enum Place {
    Folder(Sandbox),
    Minio(Minio),
}

impl Place {
    fn folder() -> Self {
        Self::Folder(Sandbox::new())
    }

    fn minio() -> Self {
        Self::Minio(Minio::start())
    }

    async fn open(&self, stores: Stores, name: &str) -> Arc<dyn Bucket> {
        let name = format!("a b/100% é/{name}");
        let opened = match self {
            Self::Folder(sandbox) => {
                stores.open(&folder_url(sandbox.path(&format!("#1/{name}")).as_ref()).unwrap()).await
            }
            Self::Minio(minio) => stores.with_access(minio.access()).open(&format!("s3://logs/{name}")).await,
        };
        opened.unwrap()
    }

    async fn create(&self, name: &str) -> Arc<dyn Bucket> {
        let bucket = self.open(Stores::creating(), name).await;
        bucket.check().await.unwrap();
        bucket
    }
}

async fn listed(bucket: &dyn Bucket, prefix: &str) -> Vec<String> {
    let listing = bucket.objects().list(Some(&prefix.into())).map_ok(|object| object.location.into());
    let mut paths: Vec<String> = listing.try_collect().await.unwrap();
    paths.sort();
    paths
}

async fn read(bucket: &dyn Bucket, path: &Path) -> Result<Bytes, BucketError> {
    async { bucket.objects().get(path).await?.bytes().await }.await.map_err(|error| bucket.explain(error))
}

/// How each kind of call fails.
pub(crate) async fn failures(bucket: &dyn Bucket) -> Vec<BucketError> {
    let (objects, path) = (bucket.objects(), Path::from("a/b"));
    let (head, get, put, multipart, list, delete, check, uploads) = tokio::join!(
        objects.head(&path),
        objects.get_range(&path, 0..1),
        objects.put(&path, "content".into()),
        objects.put_multipart(&path),
        objects.list(None).try_collect::<Vec<_>>(),
        objects.delete(&path),
        bucket.check(),
        bucket.open_uploads(),
    );
    let errors = [head.err(), get.err(), put.err(), multipart.err(), list.err(), delete.err()].map(Option::unwrap);
    assert!(!errors.iter().any(|error| matches!(error, object_store::Error::NotFound { .. })), "{errors:?}");
    errors.into_iter().map(|error| bucket.explain(error)).chain([check.unwrap_err(), uploads.unwrap_err()]).collect()
}

async fn objects_are_written_read_listed_and_deleted(place: Place) {
    let bucket = &*place.create("store").await;
    let (objects, path) = (bucket.objects(), Path::from("a/b/1"));
    for (name, content) in [("a/b/1", "old"), ("a/b/1", "0123456789"), ("a/2", ""), ("ab", "beside")] {
        objects.put(&name.into(), content.into()).await.unwrap();
    }
    assert_eq!(objects.head(&path).await.unwrap().size, 10);
    assert_eq!(objects.get_range(&path, 2..5).await.unwrap(), "234");
    let tail = objects.get_opts(&path, GetOptions::new().with_range(Some(GetRange::Suffix(3)))).await.unwrap();
    assert_eq!(tail.bytes().await.unwrap(), "789");
    assert_eq!(read(bucket, &"a/2".into()).await.unwrap(), "");
    assert_eq!(listed(bucket, "").await, ["a/2", "a/b/1", "ab"]);
    assert_eq!(listed(bucket, "a").await, ["a/2", "a/b/1"]);

    for _ in 0..2 {
        objects.delete(&path).await.unwrap();
    }
    assert_eq!(objects.list_with_delimiter(Some(&"a".into())).await.unwrap().common_prefixes, []);
    assert!(matches!(read(bucket, &path).await, Err(BucketError::NotFound(why)) if why.contains("a/b/1")));
    assert!(matches!(bucket.explain(objects.head(&path).await.unwrap_err()), BucketError::NotFound(_)));
}

async fn of_racing_creations_one_wins(place: Place) {
    let (bucket, path) = (&*place.create("store").await, &Path::from("owner/mark"));
    let create = |writer: u8| bucket.objects().put_opts(path, vec![writer].into(), PutMode::Create.into());
    let outcomes = join_all((0..8).map(create)).await;
    let winner = read(bucket, path).await.unwrap()[0];
    for (writer, outcome) in (0..).zip(outcomes) {
        match outcome {
            Ok(_) => assert_eq!(writer, winner),
            Err(error) => assert!(writer != winner && matches!(error, object_store::Error::AlreadyExists { .. })),
        }
    }
    assert_refused(&bucket.explain(create(9).await.unwrap_err()), &["owner/mark already"]);
    assert_eq!(bucket.open_uploads().await.unwrap(), []);
}

async fn an_upload_is_open_until_it_is_whole(place: Place) {
    let (bucket, path) = (&*place.create("store").await, Path::from("a/large"));
    let parts = [vec![1; PART_BYTES], vec![2; PART_BYTES], vec![3; 10]];
    let mut upload = bucket.objects().put_multipart(&path).await.unwrap();
    let writes: Vec<_> = parts.iter().map(|part| upload.put_part(part.clone().into())).collect();
    try_join_all(writes.into_iter().rev()).await.unwrap();
    assert_eq!(
        bucket.open_uploads().await.unwrap().into_iter().map(|open| open.path).collect::<Vec<_>>(),
        std::slice::from_ref(&path)
    );
    assert!(listed(bucket, "").await.is_empty());

    upload.complete().await.unwrap();
    assert!(read(bucket, &path).await.unwrap() == parts.concat());
    assert_eq!(bucket.open_uploads().await.unwrap(), []);

    let mut holed = bucket.objects().put_multipart(&path).await.unwrap();
    drop(holed.put_part(parts[0].clone().into()));
    holed.put_part("last".into()).await.unwrap();
    holed.complete().await.unwrap_err();
    holed.abort().await.unwrap();
    assert_eq!(bucket.open_uploads().await.unwrap(), []);
}

async fn an_abandoned_upload_is_aborted_by_another_process(place: Place) {
    let (writer, sweeper) = (&*place.create("store").await, &*place.create("store").await);
    let mut upload = writer.objects().put_multipart(&"a/b/c".into()).await.unwrap();
    upload.put_part("part".into()).await.unwrap();
    let [open] = &sweeper.open_uploads().await.unwrap()[..] else { panic!("one upload is open") };
    for _ in 0..2 {
        sweeper.abort(open).await.unwrap();
    }
    assert_eq!(sweeper.open_uploads().await.unwrap(), []);

    let too_late = writer.explain(upload.complete().await.unwrap_err());
    assert!(matches!(&too_late, BucketError::Unavailable(why) if why.contains("aborted")), "{too_late:?}");
    let left = sweeper.objects().list_with_delimiter(None).await.unwrap();
    assert!(left.objects.is_empty() && left.common_prefixes.is_empty(), "{left:?}");
}

async fn neighbours_see_nothing_of_each_other(place: Place) {
    let (ours, theirs) = (&*place.create("store").await, &*place.create("store-2").await);
    theirs.objects().put(&"whole".into(), "theirs".into()).await.unwrap();
    drop(theirs.objects().put_multipart(&"open".into()).await.unwrap());
    assert_eq!((listed(theirs, "").await.len(), theirs.open_uploads().await.unwrap().len()), (1, 1));
    assert_eq!((listed(ours, "").await.len(), ours.open_uploads().await.unwrap().len()), (0, 0));
}

async fn a_missing_store_is_never_a_missing_object(place: Place) {
    let bucket = &*place.open(Stores::new(), "store").await;
    for failure in failures(bucket).await {
        assert_refused(&failure, &[bucket.url(), "does not exist", "create"]);
    }
    place.create("store").await;
    bucket.check().await.unwrap();
}

async fn a_range_past_the_end_is_damage(place: Place) {
    let (bucket, path) = (&*place.create("store").await, Path::from("short"));
    bucket.objects().put(&path, "short".into()).await.unwrap();
    let error = bucket.explain(bucket.objects().get_range(&path, 100..200).await.unwrap_err());
    assert!(matches!(error, BucketError::Damaged(_)), "{error:?}");
}
