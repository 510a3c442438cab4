//! The way of a [`BucketError`] through object_store's errors, and what else those tell of their causes.

use std::error::Error;

use tidelog_node::bucket::BucketError;

/// Wraps an error that is explained already, for a call that must return object_store's.
pub(crate) fn carry(error: BucketError) -> object_store::Error {
    object_store::Error::Generic { store: "store", source: Box::new(error) }
}

/// The first `T` among an error and its causes.
pub(crate) fn cause<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    chain(error).find_map(|cause| cause.downcast_ref())
}

/// What the innermost cause says. The layers around "Connection refused" add nothing that helps.
pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    chain(error).last().unwrap_or(error).to_string()
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

pub(crate) fn not_found(url: &str, path: &str) -> BucketError {
    BucketError::NotFound(format!("the store {url} has no object {path}"))
}

pub(crate) fn exists_already(url: &str, path: &str) -> BucketError {
    BucketError::Refused(format!("the store {url} has an object {path} already"))
}

/// Readers ask only for ranges that were written, so a range past the end is damage.
pub(crate) fn cut_short(url: &str) -> BucketError {
    BucketError::Damaged(format!("an object in the store {url} is shorter than it was written"))
}

pub(crate) fn upload_gone(url: &str) -> BucketError {
    BucketError::Unavailable(format!("an upload to the store {url} has been aborted; start it again"))
}
