//! Writers and a reader on one topic, and the final read that judges them.

use std::ops::RangeInclusive;
use std::time::Duration;

use tidelog_client::{Client, ClientOptions, ConsumerOptions};
use tidelog_env::backoff::Backoff;
use tidelog_env::{Env, Task};
use tidelog_proto::{Error, ErrorCode, Result};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::history::Cursor;
use crate::writers::Writer;
use crate::{History, Tally, Violation};

/// How long a step of the workload is tried through transient errors.
const PATIENCE: Duration = Duration::from_secs(120);

const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));

/// How a writer publishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriterKind {
    /// The Rust client as it comes: pipelined, with producer sequences, over all partitions in turn.
    Idempotent,
    /// The Rust client with `acks=one`. Its messages may be lost, and are never stored twice.
    AcksOne,
    /// One plain gRPC call at a time to a random broker, resent under the same message id.
    ById,
    /// The same without an id, resent only after an error that says that nothing was stored.
    Plain,
}

/// What a workload does. The topic exists, and is empty and used by nobody else.
#[derive(Clone, Debug)]
pub struct Load {
    /// The brokers.
    pub servers: Vec<String>,
    /// The topic.
    pub topic: String,
    /// One writer for each.
    pub writers: Vec<WriterKind>,
    /// The time between a writer's bursts.
    pub interval: Duration,
    /// The messages in a burst of a pipelining writer. The others send one.
    pub burst: usize,
    /// The sizes of bodies.
    pub body_bytes: RangeInclusive<usize>,
    /// How long a writer that sends one message at a time waits for an answer.
    pub call_timeout: Duration,
}

/// Why a run has failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AuditError {
    /// The cluster broke a promise.
    #[error(transparent)]
    Violation(#[from] Violation),
    /// The cluster did not serve a client.
    #[error("the cluster does not serve")]
    Unserved(#[from] Error),
}

/// What the tasks of a workload share.
#[derive(Clone)]
pub(crate) struct Run {
    pub(crate) env: Env,
    pub(crate) load: Load,
    pub(crate) history: History,
    pub(crate) stop: CancellationToken,
}

/// A running workload. Dropping it ends its clients.
pub struct Workload {
    run: Run,
    client: Client,
    writers: Vec<Task<Result<()>>>,
    reader: Task<Result<Cursor>>,
}

impl Workload {
    /// Starts the writers, and a reader that follows them from the beginning.
    pub async fn start(env: &Env, load: Load) -> Result<Self> {
        Self::start_with(env, load, ClientOptions::default()).await
    }

    /// The same on a secured cluster, for writers that use the Rust client.
    pub async fn start_with(env: &Env, load: Load, options: ClientOptions) -> Result<Self> {
        let run = Run { env: env.clone(), load, history: History::default(), stop: CancellationToken::new() };
        let client = run.patiently(|| Client::connect_in(env, &run.load.servers, options.clone())).await?;
        let writers = run.load.writers.iter().map(|&kind| {
            tidelog_env::spawn(
                Writer { run: run.clone(), number: run.history.add_writer(), kind }.write(client.clone()),
            )
        });
        let reader = tidelog_env::spawn(run.clone().read(client.clone(), false));
        Ok(Self { writers: writers.collect(), reader, client, run })
    }

    /// What has happened so far.
    pub fn history(&self) -> &History {
        &self.run.history
    }

    /// Stops sending, and waits for every outcome.
    pub async fn stop_writers(&mut self) -> Result<()> {
        self.run.stop.cancel();
        for writer in self.writers.drain(..) {
            writer.await.expect("a writer does not panic")?;
        }
        Ok(())
    }

    /// Stops the writers, reads the whole topic afresh, and judges.
    pub async fn finish(mut self) -> Result<Tally, AuditError> {
        let stopped = self.stop_writers().await;
        let Self { run, client, reader, .. } = self;
        let read = async {
            stopped?;
            if reader.is_finished() {
                reader.await.expect("a reader does not panic")?;
            }
            run.clone().read(client, true).await
        };
        match read.await {
            Ok(cursor) => Ok(run.history.verdict(&cursor)?),
            // A loss often shows as an error too, and the violation says more.
            Err(error) => Err(run.history.violation().map_or(error.into(), Into::into)),
        }
    }
}

impl Run {
    /// Reads from offset 0. A reader that runs out of patience is followed by one that goes on where it stopped.
    async fn read(self, client: Client, until_end: bool) -> Result<Cursor> {
        let mut cursor = Cursor::default();
        loop {
            let options = || ConsumerOptions::default().resume(cursor.offsets()).until_end(until_end);
            let mut consumer = self.patiently(|| client.consumer(&self.load.topic, options())).await?;
            let error = loop {
                match consumer.next().await {
                    Ok(Some(stored)) => self.history.read(&mut cursor, &stored),
                    Ok(None) => return Ok(cursor),
                    Err(error) => break error,
                }
            };
            // A disk's passing read error looks like damage. If it does not pass, the last read fails.
            if until_end || !(error.code.is_transient() || error.code == ErrorCode::DataDamaged) {
                return Err(error);
            }
            RETRY.clone().pause(&self.env).await;
        }
    }

    pub(crate) async fn patiently<T, F: Future<Output = Result<T>>>(&self, step: impl Fn() -> F) -> Result<T> {
        let (give_up_at, mut backoff) = (Instant::now() + PATIENCE, RETRY);
        loop {
            match step().await {
                Err(error) if error.code.is_transient() && Instant::now() < give_up_at => {
                    backoff.pause(&self.env).await
                }
                outcome => return outcome,
            }
        }
    }
}
