//! Runs an application's handler.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;

/// Calls a handler once, and turns its error or its panic into a reason.
pub(crate) async fn attempt<Work, E>(handler: impl FnOnce() -> Work) -> Result<(), String>
where
    Work: Future<Output = Result<(), E>>,
    E: Display,
{
    guarded(async { handler().await.map_err(|error| format!("{error:#}")) }).await?
}

/// Turns a panic of `work` into a reason.
pub(crate) async fn guarded<T>(work: impl Future<Output = T>) -> Result<T, String> {
    AssertUnwindSafe(work).catch_unwind().await.map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
        format!("the handler panicked: {}", text.unwrap_or("no message"))
    })
}
