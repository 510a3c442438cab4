//! Sends commands, or linearizable reads, in batches with one in flight.
//!
//! Each call has its own deadline. A batch that fails is sent again without the calls that ran out of time, and with
//! those that came meanwhile.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tidelog_env::Task;
use tidelog_proto::Error;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::{Doubt, RETRY, View};
use crate::wire::{Verdict, pb, verdict_from_wire};
use crate::{Command, MetadataError, Outcome};

const PATIENCE: Duration = Duration::from_secs(5);

/// How long after its answer the catalog may take to show a command's effect.
const CATCH_UP: Duration = Duration::from_secs(2);

const BATCH_COMMANDS: usize = 8192;

/// No command is added to a request of this size. The largest has about as much again.
const REQUEST_BYTES: usize = 4 << 20;

/// The queue of one sending task.
#[derive(Clone)]
pub(super) struct Lane {
    queue: mpsc::Sender<Call>,
}

struct Call {
    /// `None` for a read.
    command: Option<pb::Command>,
    deadline: Instant,
    doubt: Doubt,
    /// The verdict, and the version of a catalog that shows it.
    answer: oneshot::Sender<Result<(Verdict, u64), MetadataError>>,
}

impl Lane {
    pub(super) fn start(view: Arc<View>) -> (Self, Task) {
        let (queue, calls) = mpsc::channel(BATCH_COMMANDS);
        (Self { queue }, tidelog_env::spawn(send_batches(view, calls)))
    }

    pub(super) async fn call(&self, view: &View, command: Option<Command>) -> Result<Outcome, MetadataError> {
        let deadline = Instant::now() + PATIENCE;
        let (answer, answered) = oneshot::channel();
        let call = Call { command: command.map(Into::into), deadline, doubt: Doubt::default(), answer };
        if !matches!(timeout_at(deadline, self.queue.send(call)).await, Ok(Ok(()))) {
            return Err(MetadataError::Unavailable("too many calls are waiting for it".to_owned()));
        }
        let stopped = |_| MetadataError::OutcomeUnknown("this node is stopping".to_owned());
        let (verdict, version) = answered.await.map_err(stopped)??;
        timeout_at(deadline.max(Instant::now() + CATCH_UP), view.catalog_at(version))
            .await
            .map_err(|_| MetadataError::OutcomeUnknown("the leader was lost before its catalog arrived".to_owned()))?;
        Ok(verdict?)
    }
}

async fn send_batches(view: Arc<View>, mut calls: mpsc::Receiver<Call>) {
    let (mut batch, mut backoff) = (Vec::new(), RETRY);
    while !batch.is_empty() || calls.recv_many(&mut batch, BATCH_COMMANDS).await > 0 {
        let room = BATCH_COMMANDS - batch.len();
        batch.extend(std::iter::from_fn(|| calls.try_recv().ok()).take(room));
        batch.retain(|call| !call.answer.is_closed());
        // The latest one: when deadlines are spread out, the earliest is always too near for any answer.
        let Some(deadline) = batch.iter().map(|call| call.deadline).max() else { continue };
        let sent = fitting(&batch);
        match send(&view, &batch[..sent], deadline).await {
            Ok((verdicts, version)) => {
                let mut verdicts = verdicts.into_iter();
                for call in batch.drain(..sent) {
                    let verdict = call.command.and_then(|_| verdicts.next()).unwrap_or(Ok(Outcome::Done));
                    drop(call.answer.send(Ok((verdict, version))));
                }
                backoff.reset();
            }
            Err(error) => {
                batch[..sent].iter_mut().for_each(|call| call.doubt.note(&error));
                backoff.pause(&view.env).await;
                let now = Instant::now();
                for call in batch.extract_if(.., |call| call.deadline <= now) {
                    drop(call.answer.send(Err(call.doubt.give_up(&error))));
                }
            }
        }
    }
}

/// How many of the calls go into one request.
fn fitting(batch: &[Call]) -> usize {
    let mut size_bytes = 0;
    let has_room = |call: &&Call| {
        let before = size_bytes;
        size_bytes += call.command.as_ref().map_or(0, Message::encoded_len);
        before < REQUEST_BYTES
    };
    batch.iter().take_while(has_room).count()
}

async fn send(view: &View, batch: &[Call], deadline: Instant) -> Result<(Vec<Verdict>, u64), Error> {
    let commands: Vec<_> = batch.iter().filter_map(|call| call.command.clone()).collect();
    let count = commands.len();
    let request = pb::ProposeRequest { cluster: view.cluster(), commands };
    let answer = view.attempt(deadline, |mut leader| async move { leader.propose(request).await }).await?;
    view.witness(answer.committed);
    if answer.verdicts.len() != count {
        return Err(Error::outcome_unknown(format!("{count} commands got {} verdicts", answer.verdicts.len())));
    }
    Ok((answer.verdicts.into_iter().map(verdict_from_wire).collect::<Result<_, _>>()?, answer.version))
}
