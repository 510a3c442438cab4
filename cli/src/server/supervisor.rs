//! Runs roles until a signal stops them or one of them fails.
//!
//! Roles start in order and stop in the reverse order, so each has what it rests on for as long as it runs. Every way
//! out but the graceful one is a crash, which all roles survive.

use anyhow::{Context, anyhow};
use futures::future::BoxFuture;
use tidelog_node::lifecycle::Lifecycle;
use tokio::task::JoinSet;

use crate::process::{STOP_DEADLINE, Signals};

/// What the line holds that a server prints once it serves.
pub(crate) const READY: &str = " is ready on ";

/// A role that is yet to start.
pub(super) struct Role {
    name: &'static str,
    lifecycle: Lifecycle,
    run: BoxFuture<'static, anyhow::Result<()>>,
}

impl Role {
    pub(super) fn new<Run, Error>(name: &'static str, run: impl FnOnce(Lifecycle) -> Run) -> Self
    where
        Run: Future<Output = Result<(), Error>> + Send + 'static,
        Error: Into<anyhow::Error>,
    {
        let lifecycle = Lifecycle::default();
        let run = run(lifecycle.clone());
        Self { name, lifecycle, run: Box::pin(async move { run.await.map_err(Into::into) }) }
    }
}

/// Runs `roles`, each once the one before it is ready, and calls `on_ready` when all are.
pub(super) async fn supervise(roles: Vec<Role>, on_ready: impl FnOnce()) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let mut running = Running::default();
    tokio::select! {
        failure = running.serve(roles, on_ready) => return Err(failure),
        () = signals.next() => {}
    }
    let stop = tokio::time::timeout(STOP_DEADLINE, running.stop());
    let overdue = || format!("gave up on a graceful stop after {STOP_DEADLINE:?}; nothing that was confirmed is lost");
    signals.unless_repeated(async { stop.await.with_context(overdue)? }).await
}

#[derive(Default)]
struct Running {
    lifecycles: Vec<Lifecycle>,
    tasks: JoinSet<(&'static str, anyhow::Result<()>)>,
}

impl Running {
    /// Returns only if a role ends, which none may do unasked.
    async fn serve(&mut self, roles: Vec<Role>, on_ready: impl FnOnce()) -> anyhow::Error {
        for Role { name, lifecycle, run } in roles {
            self.lifecycles.push(lifecycle.clone());
            self.tasks.spawn(async move { (name, run.await) });
            tokio::select! {
                () = lifecycle.ready() => {}
                failure = self.failure() => return failure,
            }
        }
        on_ready();
        self.failure().await
    }

    async fn failure(&mut self) -> anyhow::Error {
        let (name, result) = self.next_to_end().await;
        result.err().unwrap_or_else(|| anyhow!("the {name} stopped unasked"))
    }

    async fn stop(&mut self) -> anyhow::Result<()> {
        while let Some(lifecycle) = self.lifecycles.pop() {
            lifecycle.stop();
            self.next_to_end().await.1?;
        }
        Ok(())
    }

    async fn next_to_end(&mut self) -> (&'static str, anyhow::Result<()>) {
        self.tasks.join_next().await.expect("a role is running").expect("a panic ends the process")
    }
}
