//! The audited workload, on a thread of its own, for code that is not async.

use std::time::Duration;

use tidelog_checker::{AuditError, History, Load, Tally, Workload, WriterKind};
use tidelog_client::ClientOptions;
use tidelog_env::Env;
use tokio::runtime::{Builder, Runtime};

use crate::{Cluster, wait_until};

/// Clients at work on one topic. Dropping it ends them.
pub struct Traffic {
    workload: Workload,
    runtime: Runtime,
}

impl Traffic {
    /// A light load for a topic: one idempotent producer, with a hundred small messages a second.
    pub fn light(cluster: &Cluster, topic: &str) -> Load {
        Load {
            servers: cluster.servers(),
            topic: topic.to_owned(),
            writers: vec![WriterKind::Idempotent],
            interval: Duration::from_millis(10),
            burst: 1,
            body_bytes: 20..=200,
            call_timeout: Duration::from_secs(3),
        }
    }

    /// Starts the clients, and waits for their first confirmations.
    #[track_caller]
    pub fn start(load: Load) -> Self {
        Self::start_with(load, ClientOptions::default())
    }

    /// The same on a secured cluster.
    #[track_caller]
    pub fn start_with(load: Load, options: ClientOptions) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let workload =
            runtime.block_on(Workload::start_with(&Env::real(), load, options)).expect("the clients cannot connect");
        let traffic = Self { workload, runtime };
        traffic.wait_for_progress();
        traffic
    }

    /// What has happened so far.
    pub fn history(&self) -> &History {
        self.workload.history()
    }

    /// Waits until twenty more messages are confirmed.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let goal = self.history().tally().confirmed + 20;
        wait_until("more confirmations", || self.history().tally().confirmed >= goal);
    }

    /// Stops sending, reads the whole topic afresh, and judges.
    pub fn finish(self) -> Result<Tally, AuditError> {
        self.runtime.block_on(self.workload.finish())
    }
}
