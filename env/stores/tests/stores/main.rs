//! The stores against the real things: a folder, and MinIO.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking, and so do its helpers")]

mod folder;
mod s3;
mod suite;

use tidelog_node::bucket::BucketError;

/// Asserts that waiting will not help, and that the error has each of `words`.
#[track_caller]
fn assert_refused(error: &BucketError, words: &[&str]) {
    assert!(matches!(error, BucketError::Refused(why) if words.iter().all(|word| why.contains(word))), "{error:?}");
}
