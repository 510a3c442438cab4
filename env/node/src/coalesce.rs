//! Turns many concurrent calls into few batched ones.
//!
//! Callers stay plain async code that asks for one thing. Whatever arrives while a batch is under way forms the next
//! batch, so a lone call waits for nothing and ten thousand calls cost a handful of round trips.

use tokio::sync::{mpsc, oneshot};

/// Creates the two ends. At most `max_batch` calls form a batch, and as many again wait in the queue.
pub fn channel<Q, A>(max_batch: usize) -> (Caller<Q, A>, Batches<Q, A>) {
    let (queue, calls) = mpsc::channel(max_batch);
    (Caller { queue }, Batches { calls, max_batch })
}

/// The end that asks.
pub struct Caller<Q, A> {
    queue: mpsc::Sender<(Q, oneshot::Sender<A>)>,
}

impl<Q, A> Clone for Caller<Q, A> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone() }
    }
}

impl<Q, A> Caller<Q, A> {
    /// Asks, and returns `None` if the batch was dropped without an answer.
    pub async fn call(&self, question: Q) -> Option<A> {
        let (answer, answered) = oneshot::channel();
        self.queue.send((question, answer)).await.ok()?;
        answered.await.ok()
    }
}

/// The end that serves.
pub struct Batches<Q, A> {
    calls: mpsc::Receiver<(Q, oneshot::Sender<A>)>,
    max_batch: usize,
}

impl<Q, A> Batches<Q, A> {
    /// The next batch, without the calls that were given up, or `None` once every caller is gone.
    pub async fn next(&mut self) -> Option<(Vec<Q>, Answers<A>)> {
        let mut calls = Vec::new();
        while calls.is_empty() {
            if self.calls.recv_many(&mut calls, self.max_batch).await == 0 {
                return None;
            }
            calls.retain(|(_, answer)| !answer.is_closed());
        }
        let (questions, answers) = calls.into_iter().unzip();
        Some((questions, Answers(answers)))
    }
}

/// Where the answers of one batch go.
pub struct Answers<A>(Vec<oneshot::Sender<A>>);

impl<A> Answers<A> {
    /// Answers the calls in the order of their questions.
    pub fn send(self, answers: impl IntoIterator<Item = A>) {
        for (caller, answer) in self.0.into_iter().zip(answers) {
            drop(caller.send(answer));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn concurrent_calls_share_a_batch_and_get_their_own_answers() {
        let (caller, mut batches) = channel::<u32, u32>(8);
        let calls = futures::future::join_all((0..3).map(|number| caller.call(number)));
        let server = async {
            let (questions, answers) = batches.next().await.unwrap();
            answers.send(questions.iter().map(|number| number * 10));
        };
        let (answers, ()) = futures::join!(calls, server);
        assert_eq!(answers, [Some(0), Some(10), Some(20)]);
    }
}
