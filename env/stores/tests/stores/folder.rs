//! What only a folder can get wrong.

use futures::future::try_join_all;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use tidelog_node::bucket::{Buckets, OpenUpload};
use tidelog_stores::{Stores, folder_url};

use crate::assert_refused;
use crate::suite::failures;

#[tokio::test]
async fn writers_and_deleters_share_directories_and_leave_none() {
    let root = tempfile::tempdir().unwrap();
    let bucket = Stores::new().open(&folder_url(root.path()).unwrap()).await.unwrap();
    let churn = async |writer: u32| {
        let path = Path::from(format!("a/b/c/{writer}"));
        for _ in 0..50 {
            bucket.objects().put(&path, "content".into()).await?;
            bucket.objects().delete(&path).await?;
        }
        object_store::Result::<()>::Ok(())
    };
    try_join_all((0..4).map(churn)).await.unwrap();
    assert_eq!(root.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_folder_that_vanishes_is_not_made_anew_by_a_write() {
    let parent = tempfile::tempdir().unwrap();
    let root = parent.path().join("store");
    let bucket = Stores::creating().open(&folder_url(&root).unwrap()).await.unwrap();
    bucket.check().await.unwrap();
    std::fs::remove_dir(&root).unwrap();
    let error = bucket.objects().put(&"a/b".into(), "content".into()).await.unwrap_err();
    assert_refused(&bucket.explain(error), &["does not exist"]);
    assert!(!root.exists());
}

#[tokio::test]
async fn a_file_is_no_store() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bucket = Stores::creating().open(&folder_url(file.path()).unwrap()).await.unwrap();
    for failure in failures(&*bucket).await {
        assert_refused(&failure, &["name a folder"]);
    }
}

#[tokio::test]
async fn objects_and_staging_files_cannot_pass_for_each_other() {
    let root = tempfile::tempdir().unwrap();
    let bucket = Stores::new().open(&folder_url(root.path()).unwrap()).await.unwrap();
    let error = bucket.objects().put(&Path::parse("a#1").unwrap(), "content".into()).await.unwrap_err();
    assert_refused(&bucket.explain(error), &["cannot be called"]);
    let error = bucket.abort(&OpenUpload { path: "a".into(), id: "b".into() }).await.unwrap_err();
    assert_refused(&error, &["not the id of an upload"]);
}
