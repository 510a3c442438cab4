//! Calls to one bookie that all partitions share: what is asked while one is under way goes into the next.

use std::time::Duration;

use tidelog_env::Task;
use tidelog_node::coalesce::{self, Caller};
use tidelog_proto::Error;
use tonic::Status;

/// A bookie that takes longer holds up the calls behind this one, and others can answer those.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// One kind of call, which takes many questions and gives an answer to each.
pub(super) struct Batched<Q, A> {
    calls: Caller<Q, Result<A, Error>>,
    _task: Task,
}

impl<Q: Send + 'static, A: Send + 'static> Batched<Q, A> {
    pub(super) fn start<F>(max_questions: usize, call: impl Fn(Vec<Q>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Vec<A>, Status>> + Send,
    {
        let (calls, mut batches) = coalesce::channel(max_questions);
        let task = tidelog_env::spawn(async move {
            while let Some((questions, answers)) = batches.next().await {
                match tokio::time::timeout(CALL_TIMEOUT, call(questions)).await {
                    Ok(Ok(results)) => answers.send(results.into_iter().map(Ok)),
                    Ok(Err(status)) => answers.send(std::iter::repeat(Error::from_read(&status)).map(Err)),
                    Err(_) => {}
                }
            }
        });
        Self { calls, _task: task }
    }

    pub(super) async fn ask(&self, question: Q) -> Result<A, Error> {
        self.calls.call(question).await.unwrap_or_else(|| Err(Error::unavailable("it does not answer")))
    }
}
