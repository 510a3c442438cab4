//! Work that many tasks ask for, and that one run does for all who asked before it began.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tidelog_proto::Result;
use tokio::sync::Mutex;

#[derive(Default)]
pub(super) struct SharedRun {
    begun: AtomicU64,
    /// The number of the last run that has succeeded.
    done: Mutex<u64>,
}

impl SharedRun {
    /// Returns once a run has succeeded that began after this call. `work` is dropped if that was another's.
    pub(super) async fn run(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let earlier = self.begun.load(SeqCst);
        let mut done = self.done.lock().await;
        if *done <= earlier {
            let number = self.begun.fetch_add(1, SeqCst) + 1;
            work.await?;
            *done = number;
        }
        Ok(())
    }
}
