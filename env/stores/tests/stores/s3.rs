//! What only S3 can get wrong: keys, regions and the network.

use std::sync::Arc;
use std::time::Duration;

use object_store::ObjectStoreExt;
use tidelog_harness::{Minio, ProxyMode, Sandbox, StoreProxy};
use tidelog_node::bucket::{Bucket, BucketError, Buckets};
use tidelog_stores::{S3Access, Stores};

use crate::assert_refused;
use crate::suite::failures;

async fn open(access: S3Access, url: &str) -> Result<Arc<dyn Bucket>, BucketError> {
    Stores::new().with_access(access).open(url).await
}

async fn until(condition: impl Fn() -> bool) {
    let polling = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(90), polling).await.unwrap();
}

#[tokio::test]
async fn each_wrong_setting_is_named_by_every_call() {
    let minio = Minio::start_process();
    let (store, right) = (minio.store(), || minio.access());
    for (access, remedy) in [
        (S3Access { access_key_id: "stranger".into(), ..right() }, "correct AWS_ACCESS_KEY_ID"),
        (S3Access { access_key_id: "two\nlines".into(), ..right() }, "white space"),
        (S3Access { secret_access_key: "wrong".into(), ..right() }, "correct AWS_SECRET_ACCESS_KEY"),
        (S3Access { region: "eu-west-1".into(), ..right() }, "set AWS_REGION=us-east-1"),
    ] {
        for failure in failures(&*open(access, store.url()).await.unwrap()).await {
            assert_refused(&failure, &[remedy]);
        }
    }
    for endpoint in ["", "127.0.0.1:9000", "ftp://127.0.0.1", "http://127.0.0.1/a b", "http://key@127.0.0.1"] {
        let opened = open(S3Access { endpoint: endpoint.into(), ..right() }, store.url()).await;
        assert_refused(&opened.unwrap_err(), &["correct AWS_ENDPOINT_URL"]);
    }
    let opened = open(S3Access { region: "eu west".into(), ..right() }, store.url()).await;
    assert_refused(&opened.unwrap_err(), &["correct AWS_REGION"]);
}

#[tokio::test]
async fn every_call_gives_up_on_a_server_that_is_down() {
    let (minio, sandbox) = (Minio::start(), Sandbox::new());
    let proxy = StoreProxy::start(&minio);
    proxy.set(ProxyMode::Unavailable);
    let gives_up = async |access: S3Access, cause: &str| {
        let endpoint = access.endpoint.clone();
        for failure in failures(&*open(access, "s3://logs").await.unwrap()).await {
            let is_named = |why: &str| why.contains(&endpoint) && why.contains(cause);
            assert!(matches!(&failure, BucketError::Unavailable(why) if is_named(why)), "{failure:?}");
        }
    };
    let nobody_at = |scheme| S3Access { endpoint: format!("{scheme}://{}", sandbox.address()), ..minio.access() };
    tokio::join!(
        gives_up(proxy.access(), "503"),
        gives_up(nobody_at("http"), "Connection refused"),
        gives_up(nobody_at("https"), "Connection refused"),
    );
}

#[tokio::test]
async fn a_short_outage_is_ridden_out() {
    let minio = Minio::start();
    let (store, proxy) = (minio.store(), StoreProxy::start(&minio));
    let (bucket, path) = (open(proxy.access(), store.url()).await.unwrap(), "a".into());
    proxy.set(ProxyMode::Unavailable);
    let (put, ()) = tokio::join!(bucket.objects().put(&path, vec![7; 1 << 20].into()), async {
        until(|| proxy.refused() >= 2).await;
        proxy.set(ProxyMode::Delay(Duration::from_millis(30)));
    });
    put.unwrap();
    assert!(store.read("a") == vec![7; 1 << 20]);
    assert_eq!(proxy.requests(), proxy.refused() + 1);
}

#[tokio::test]
async fn an_upload_whose_part_is_held_stays_open_and_then_goes_on() {
    let minio = Minio::start();
    let (store, other_bucket, proxy) = (minio.store(), minio.store(), StoreProxy::start(&minio));
    let bucket = open(proxy.access(), store.url()).await.unwrap();
    proxy.set(ProxyMode::HoldParts);
    let mut upload = bucket.objects().put_multipart(&"a".into()).await.unwrap();
    let (part, ()) = tokio::join!(upload.put_part("part".into()), async {
        until(|| proxy.held_parts() == 1).await;
        assert_eq!(store.open_uploads(), ["a"]);
        assert!(other_bucket.open_uploads().is_empty());
        proxy.set(ProxyMode::Pass);
    });
    part.unwrap();
    upload.complete().await.unwrap();
    assert_eq!(store.objects(), [("a".to_owned(), 4)]);
}
