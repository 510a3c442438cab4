//! Transactions: publishes, acks and commits of offsets that all happen, or none.

mod actions;

use std::time::Duration;

use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Message, Offset, Result, duration_to_wire, limits};

pub use self::actions::Actions;
use crate::call::{call, present};
use crate::{Client, Delivered, Job, Queue, Transactions};

/// How a [`Transactor`] is set up.
#[derive(Clone, Debug)]
#[must_use]
pub struct TransactorOptions {
    name: String,
    timeout: Duration,
}

impl Default for TransactorOptions {
    fn default() -> Self {
        Self { name: String::new(), timeout: limits::DEFAULT_TRANSACTION_TIMEOUT }
    }
}

impl TransactorOptions {
    /// A transactional id, as in Kafka. Whoever has had it is fenced, and what that has left open is aborted at once.
    /// Without one, the open transaction of a process that dies holds readers up until its timeout.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// How long a transaction may be open, from its first step. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

impl Client {
    /// Does all of `actions`, or none, in one call. Returns where the messages are, in the order in which they were added.
    ///
    /// After any error but [`ErrorCode::OutcomeUnknown`], nothing has been done. A transaction that acks is safe to repeat
    /// even then, since only one try can find its jobs unsettled.
    pub async fn transact(&self, actions: Actions) -> Result<Vec<Delivered>> {
        let request = v1::TransactRequest { actions: Some(actions.0) };
        Ok(delivered(call!(self, write, transactions.transact(request))?.published))
    }

    /// A producer of transactions that take several steps.
    pub async fn transactor(&self, TransactorOptions { name, timeout }: TransactorOptions) -> Result<Transactor> {
        let request = v1::BeginRequest { name, timeout: Some(duration_to_wire(timeout)) };
        let current = present(call!(self, repeatable_write, transactions.begin(request))?.transaction)?;
        Ok(Transactor { client: self.clone(), current, state: State::Unused })
    }

    /// The oldest 1,000 transactions that are not over: all of them, or those in one topic.
    pub async fn transactions(&self, topic: Option<&str>) -> Result<Transactions> {
        let request = v1::ListTransactionsRequest { topic: topic.unwrap_or_default().to_owned() };
        call!(self, read, transactions.list_transactions(request))
    }

    /// Aborts somebody else's transaction, by its id in that list.
    pub async fn abort_transaction(&self, id: &str) -> Result<()> {
        call!(self, write, transactions.force_abort(v1::ForceAbortRequest { id: id.to_owned() })).map(drop)
    }
}

/// Makes transactions, one after another.
///
/// ```no_run
/// # use tidelog_client::{Client, Message, TransactorOptions};
/// # async fn example(client: Client) -> tidelog_client::Result<()> {
/// let mut transactor = client.transactor(TransactorOptions::default().name("checkout")).await?;
/// let mut transaction = transactor.begin().await?;
/// transaction.publish("orders", [Message::new("placed").with_key("order-7")]).await?;
/// transaction.publish("payments", [Message::new("due").with_key("order-7")]).await?;
/// transaction.commit().await
/// # }
/// ```
#[derive(Debug)]
pub struct Transactor {
    client: Client,
    current: v1::Transaction,
    state: State,
}

/// What is known of the current transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Unused,
    /// All its steps have been answered.
    Open,
    /// It is to be aborted, or may be already.
    Doomed,
    /// Its commit has not been answered.
    Committing,
    Fenced,
}

impl Transactor {
    /// The next transaction. It first ends the one before, if that was dropped or its end has not been answered.
    pub async fn begin(&mut self) -> Result<Transaction<'_>> {
        if self.state == State::Committing {
            match self.end(true).await {
                Err(_) if self.state == State::Doomed => {}
                ended => ended?,
            }
        }
        if matches!(self.state, State::Open | State::Doomed) {
            self.end(false).await?;
        }
        match self.state {
            State::Fenced => Err(Error::new(
                ErrorCode::ProducerFenced,
                "another producer has taken the transactional id; stop this one",
            )),
            _ => Ok(Transaction(self)),
        }
    }

    async fn end(&mut self, is_commit: bool) -> Result<()> {
        let (client, transaction) = (&self.client, Some(self.current.clone()));
        self.state = if is_commit { State::Committing } else { State::Doomed };
        let next = match is_commit {
            true => call!(
                client,
                repeatable_write,
                transactions.commit_transaction(v1::CommitTransactionRequest { transaction })
            )
            .map(|it| it.next),
            false => call!(
                client,
                repeatable_write,
                transactions.abort_transaction(v1::AbortTransactionRequest { transaction })
            )
            .map(|it| it.next),
        };
        match next {
            Ok(Some(next)) => (self.current, self.state) = (next, State::Unused),
            Ok(None) => self.state = State::Fenced,
            Err(error) => {
                // A commit that has certainly not happened must not happen later.
                if error.code != ErrorCode::OutcomeUnknown {
                    self.state = State::Doomed;
                }
                return Err(error);
            }
        }
        Ok(())
    }
}

/// An open transaction. Dropping it aborts it in the background.
///
/// A step that fails has changed nothing, unless its outcome is unknown or it was cancelled. Then only an abort is left.
#[derive(Debug)]
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction<'a>(&'a mut Transactor);

impl Transaction<'_> {
    /// Publishes messages, and returns where they are.
    pub async fn publish(
        &mut self,
        topic: &str,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Delivered>> {
        self.step(Actions::default().publish(topic, messages)).await
    }

    /// Acks a job. From now on the transaction holds it, whatever its visibility timeout.
    pub async fn ack(&mut self, queue: &Queue, job: &Job) -> Result<()> {
        self.step(Actions::default().ack(queue, job)).await.map(drop)
    }

    /// Sets a group's offset in a partition that none of its members holds.
    pub async fn commit_offset(&mut self, group: &str, topic: &str, partition: u32, next: Offset) -> Result<()> {
        self.step(Actions::default().commit_offset(group, topic, partition, next)).await.map(drop)
    }

    /// Does any of those in one call.
    pub async fn step(&mut self, actions: Actions) -> Result<Vec<Delivered>> {
        self.check_not_doomed()?;
        let request = v1::StepRequest { transaction: Some(self.0.current.clone()), actions: Some(actions.0) };
        self.0.state = State::Doomed;
        let answer = call!(self.0.client, write, transactions.step(request));
        if !answer.as_ref().is_err_and(|error| error.code == ErrorCode::OutcomeUnknown) {
            self.0.state = State::Open;
        }
        Ok(delivered(answer?.published))
    }

    /// Commits. After [`ErrorCode::OutcomeUnknown`], the next [`Transactor::begin`] goes on trying. After any other error
    /// the transaction is not committed, and never will be.
    pub async fn commit(self) -> Result<()> {
        self.check_not_doomed()?;
        self.0.end(true).await
    }

    /// Aborts. Each job that it has acked has had an attempt, and comes again.
    pub async fn abort(self) -> Result<()> {
        self.0.end(false).await
    }

    fn check_not_doomed(&self) -> Result<()> {
        match self.0.state {
            State::Doomed => Err(Error::new(
                ErrorCode::TransactionAborted,
                "a step may or may not have been done, so the transaction can only be aborted",
            )),
            _ => Ok(()),
        }
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if let (State::Open | State::Doomed, Ok(runtime)) = (self.0.state, tokio::runtime::Handle::try_current()) {
            let mut copy =
                Transactor { client: self.0.client.clone(), current: self.0.current.clone(), state: self.0.state };
            runtime.spawn(async move { copy.end(false).await });
        }
    }
}

fn delivered(published: Vec<v1::PublishResponse>) -> Vec<Delivered> {
    let results = published.into_iter().flat_map(|it| it.results);
    results
        .map(|it| Delivered { partition: it.partition, offset: it.offset.map(Offset), duplicate: it.duplicate })
        .collect()
}
