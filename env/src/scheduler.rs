//! Threads beside the async runtime. A simulation runs the same work on its one thread.

use std::io;

use futures::future::BoxFuture;

use crate::Job;

/// Keeps urgent and heavy work out of the way of the data path.
pub trait Scheduler: Send + Sync + 'static {
    /// Runs `task` to its end where no other work can delay it. Heartbeats run here, so that a busy node does not
    /// look dead. The task makes its own connections, and needs its own way to be told to stop.
    fn isolate(&self, name: &str, task: BoxFuture<'static, ()>) -> io::Result<()>;

    /// Runs a long computation; see [`Env::compute`](crate::Env::compute).
    fn compute(&self, job: Job) -> BoxFuture<'static, ()>;
}

/// Operating-system threads.
pub struct Threads;

impl Scheduler for Threads {
    fn isolate(&self, name: &str, task: BoxFuture<'static, ()>) -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name(name.to_owned()).spawn(move || runtime.block_on(task))?;
        Ok(())
    }

    fn compute(&self, job: Job) -> BoxFuture<'static, ()> {
        on_blocking_thread(job)
    }
}

#[expect(clippy::disallowed_methods, reason = "this is the seam")]
pub(crate) fn on_blocking_thread(job: Job) -> BoxFuture<'static, ()> {
    let running = tokio::task::spawn_blocking(job);
    Box::pin(async move {
        if let Err(error) = running.await
            && error.is_panic()
        {
            std::panic::resume_unwind(error.into_panic());
        }
    })
}
