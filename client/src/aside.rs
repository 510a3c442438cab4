//! A thread beside the application's runtime, for what must go on while a handler blocks that: heartbeats and commits.
//!
//! A client has one at most, with connections of its own. It ends once the client is gone and its tasks have ended.

use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tidelog_proto::{Error, ErrorCode, Result};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::brokers::Brokers;

type Job = Box<dyn FnOnce(Arc<Brokers>) -> BoxFuture<'static, ()> + Send>;

/// The way to the thread, once it has been started.
#[derive(Default)]
pub(crate) struct Aside(Mutex<Option<mpsc::UnboundedSender<Job>>>);

impl Brokers {
    /// Runs a task to its end on the thread, and gives it the brokers as they are reached from there.
    pub(crate) fn spawn_aside<Work: Future<Output = ()> + Send + 'static>(
        &self,
        task: impl FnOnce(Arc<Brokers>) -> Work + Send + 'static,
    ) -> Result<()> {
        let mut aside = self.aside.0.lock();
        let jobs = match &mut *aside {
            Some(jobs) => jobs,
            unstarted => unstarted.insert(self.start_aside()?),
        };
        drop(jobs.send(Box::new(|brokers| Box::pin(task(brokers)))));
        Ok(())
    }

    fn start_aside(&self) -> Result<mpsc::UnboundedSender<Job>> {
        let (jobs, mut queue) = mpsc::unbounded_channel::<Job>();
        let (env, servers, options) = (self.env.clone(), self.servers().to_vec(), self.options.clone());
        let run = async move {
            let brokers = Arc::new(Brokers::new(&env, servers, options).expect("the addresses were checked before"));
            let mut tasks = JoinSet::new();
            while let Some(job) = queue.recv().await {
                while tasks.try_join_next().is_some() {}
                tasks.spawn(job(brokers.clone()));
            }
            tasks.join_all().await;
        };
        let started = self.env.scheduler.isolate("tidelog-client", Box::pin(run));
        started
            .map(|()| jobs)
            .map_err(|error| Error::new(ErrorCode::Internal, format!("cannot start a thread: {error}")))
    }
}
