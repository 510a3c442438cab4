//! What a Tidelog node or client runs on.
//!
//! Everything that a seeded simulation must replace sits behind one of the traits gathered in [`Env`]: the network,
//! the disk, the wall clock, randomness and threads. Monotonic time is `tokio::time`, which a simulation controls
//! already. What only nodes build on those seams is in `tidelog-node`.

pub mod backoff;
pub mod clock;
pub mod disk;
pub mod network;
pub mod random;
pub mod rpc;
pub mod scheduler;
pub mod tls;

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::clock::{Clock, SystemClock};
use crate::disk::{Disk, OsDisk};
use crate::network::{Network, TcpNetwork};
use crate::random::{Random, SystemRandom};
use crate::scheduler::{Scheduler, Threads};

/// A task that ends when this handle is dropped.
pub type Task<T = ()> = tokio_util::task::AbortOnDropHandle<T>;

/// Starts a task that lives as long as the returned handle. A panic in any task ends the process.
pub fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> Task<T> {
    Task::new(tokio::spawn(task))
}

/// The outside world, as one node sees it. Cheap to clone.
#[derive(Clone)]
pub struct Env {
    /// Listens and connects.
    pub network: Arc<dyn Network>,
    /// Files. Its calls block, so make them inside [`Env::on_disk`].
    pub disk: Arc<dyn Disk>,
    /// The wall clock. No safety decision rests on it.
    pub clock: Arc<dyn Clock>,
    /// Ids and jitter.
    pub random: Arc<dyn Random>,
    /// Threads beside the async runtime.
    pub scheduler: Arc<dyn Scheduler>,
}

impl Env {
    /// The operating system's network, disk, clock, randomness and threads.
    pub fn real() -> Self {
        Self {
            network: Arc::new(TcpNetwork),
            disk: Arc::new(OsDisk),
            clock: Arc::new(SystemClock),
            random: Arc::new(SystemRandom),
            scheduler: Arc::new(Threads),
        }
    }

    /// Runs blocking file calls off the async threads.
    ///
    /// The job does I/O and nothing else that others can see: a simulated crash may undo any suffix of its calls
    /// until this future completes, so answer requests and publish results only afterwards.
    pub async fn on_disk<T: Send + 'static>(&self, job: impl FnOnce(&dyn Disk) -> T + Send + 'static) -> T {
        let disk = self.disk.clone();
        offload(|job| self.disk.run(job), move || job(&*disk)).await
    }

    /// Runs a long computation, such as decompressing a large batch, off the async threads.
    pub async fn compute<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        offload(|job| self.scheduler.compute(job), job).await
    }
}

/// Blocking work, with its result already routed elsewhere.
pub type Job = Box<dyn FnOnce() + Send>;

async fn offload<T: Send + 'static, Done: Future<Output = ()>>(
    run: impl FnOnce(Job) -> Done,
    job: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (result, finished) = oneshot::channel();
    run(Box::new(move || drop(result.send(job())))).await;
    match finished.await {
        Ok(value) => value,
        // The runtime is shutting down and dropped the job; it is about to drop the caller too.
        Err(_) => std::future::pending().await,
    }
}
