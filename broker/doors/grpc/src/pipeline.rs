//! Serves a stream of publishes: admits its requests one by one, and stores many at once.
//!
//! Each stream has one task, which never waits for the client to read an answer. So a publish that holds memory
//! always runs to its end, also while the next request waits for that memory. A client that is slow to read only
//! stops further requests from being admitted.

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::{Semaphore, mpsc};
use tonic::Status;

/// How many messages of one stream may be unanswered. Publish memory bounds their bytes, and this their answers.
const UNANSWERED_MESSAGES: usize = 1 << 18;

/// A request counts as at least this many messages, which allows 2,048 unanswered requests.
const LEAST_MESSAGES: usize = 128;

/// What one kind of stream does with its requests.
pub(super) trait Publisher: Send + 'static {
    type Request: Send;
    type Answer: Send + 'static;

    /// Whether answers keep the order of their requests.
    const IN_ORDER: bool;

    /// Does all that must happen in order of arrival. The next request is not read before this completes.
    fn admit(&mut self, request: Self::Request) -> impl Future<Output = Admitted<Self::Answer>> + Send;
}

/// A request that has its memory and its turn, or its refusal.
pub(super) struct Admitted<Answer> {
    pub(super) messages: usize,
    pub(super) answer: BoxFuture<'static, Answer>,
}

/// The answers to `requests`. If reading them fails, that error follows the answers to all that were read.
pub(super) fn serve<P: Publisher>(
    publisher: P,
    requests: impl Stream<Item = Result<P::Request, Status>> + Send + Unpin + 'static,
) -> BoxStream<'static, Result<P::Answer, Status>> {
    let credit = Arc::new(Semaphore::new(UNANSWERED_MESSAGES));
    // Bounded by the credit, which an answer gives back only as it leaves.
    let (answers, mut outbox) = mpsc::unbounded_channel();
    let admitted = admit_all(publisher, requests, credit.clone());
    let task = tidelog_env::spawn(async move {
        let mut answering = if P::IN_ORDER {
            admitted.buffered(usize::MAX).boxed()
        } else {
            admitted.buffer_unordered(usize::MAX).boxed()
        };
        let mut failure = None;
        while let Some(answer) = answering.next().await {
            match answer {
                Ok(answer) => drop(answers.send(Ok(answer))),
                Err(status) => failure = Some(status),
            }
        }
        if let Some(status) = failure {
            drop(answers.send(Err(status)));
        }
    });
    Box::pin(futures::stream::poll_fn(move |context| {
        let _lives_as_long_as_the_call = &task;
        outbox.poll_recv(context).map_ok(|(answer, cost)| {
            credit.add_permits(cost);
            answer
        })
    }))
}

/// An answer, and the credit that its request has cost.
type Answering<Answer> = BoxFuture<'static, Result<(Answer, usize), Status>>;

fn admit_all<P: Publisher>(
    publisher: P,
    requests: impl Stream<Item = Result<P::Request, Status>> + Send + Unpin + 'static,
    credit: Arc<Semaphore>,
) -> BoxStream<'static, Answering<P::Answer>> {
    Box::pin(futures::stream::unfold(Some((publisher, requests, credit, 0)), |state| async move {
        let (mut publisher, mut requests, credit, owed) = state?;
        // A request is paid for before the next is read, so that nothing is held while the stream waits for credit.
        credit.acquire_many(owed as u32).await.ok()?.forget();
        Some(match requests.next().await? {
            Ok(request) => {
                let Admitted { messages, answer } = publisher.admit(request).await;
                let cost = messages.clamp(LEAST_MESSAGES, UNANSWERED_MESSAGES);
                (answer.map(move |answer| Ok((answer, cost))).boxed(), Some((publisher, requests, credit, cost)))
            }
            Err(status) => (std::future::ready(Err(status)).boxed(), None),
        })
    }))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::sleep;

    use super::*;

    /// Answers a request for `n` with `n`, after holding one unit of memory for `n` milliseconds.
    struct Sleeper<const IN_ORDER: bool>(Arc<Semaphore>);

    impl<const IN_ORDER: bool> Publisher for Sleeper<IN_ORDER> {
        type Request = u64;
        type Answer = u64;
        const IN_ORDER: bool = IN_ORDER;

        async fn admit(&mut self, millis: u64) -> Admitted<u64> {
            let memory = self.0.clone().acquire_owned().await.unwrap();
            let answer = sleep(Duration::from_millis(millis)).map(move |()| (millis, memory).0);
            Admitted { messages: 1, answer: answer.boxed() }
        }
    }

    async fn answers<const IN_ORDER: bool>(memory: usize) -> Vec<Option<u64>> {
        let requests = futures::stream::iter([Ok(30), Ok(10), Ok(20), Err(Status::unknown("unreadable")), Ok(1)]);
        serve(Sleeper::<IN_ORDER>(Arc::new(Semaphore::new(memory))), requests).map(Result::ok).collect().await
    }

    #[tokio::test(start_paused = true)]
    async fn every_request_that_was_read_is_answered_before_the_stream_fails() {
        assert_eq!(answers::<true>(9).await, [Some(30), Some(10), Some(20), None]);
        assert_eq!(answers::<false>(9).await, [Some(10), Some(20), Some(30), None]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_waits_for_memory_lets_those_that_hold_it_finish() {
        assert_eq!(answers::<false>(1).await, [Some(30), Some(10), Some(20), None]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_reads_no_answers_holds_no_memory_and_is_read_no_further() {
        let (memory, read) = (Arc::new(Semaphore::new(100)), Arc::new(Semaphore::new(0)));
        let count = read.clone();
        let requests = futures::stream::repeat(Ok(1)).inspect(move |_| count.add_permits(1));
        let _unread = serve(Sleeper::<false>(memory.clone()), requests);
        sleep(Duration::from_secs(60)).await;
        assert_eq!(memory.available_permits(), 100);
        assert_eq!(read.available_permits(), UNANSWERED_MESSAGES / LEAST_MESSAGES + 1);
    }
}
