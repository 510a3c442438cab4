//! A runtime for helpers that are async inside, so that sync and async tests can use them alike.

use tokio::runtime::{Builder, Handle, Runtime};

/// Dropping it ends its tasks.
pub(crate) struct Background(Option<Runtime>);

impl Background {
    pub(crate) fn new() -> Self {
        Self(Some(Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()))
    }

    pub(crate) fn handle(&self) -> &Handle {
        self.0.as_ref().unwrap().handle()
    }

    /// Waits on another thread, since this one may belong to a runtime.
    pub(crate) fn wait<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        let finished = std::thread::scope(|scope| scope.spawn(|| self.handle().block_on(future)).join());
        finished.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown_background();
    }
}
