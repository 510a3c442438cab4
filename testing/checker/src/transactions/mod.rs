//! What the clients of transactions were told, and whether the logs agree with it.
//!
//! A transaction *writes* messages, and may *consume* inputs by committing their offsets or acking them. Readers are
//! checked as they go. What needs every outcome is left to the [`verdict`].

#[cfg(test)]
mod tests;
mod verdict;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use bytes::Bytes;

pub use self::verdict::{FinalLog, Outcomes};
use crate::Tag;

const BODY_BYTES: usize = 200;

/// A broken promise about transactions. A transaction's number is the `writer` of its messages.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Anomaly {
    #[error("{0} was read, and its transaction was aborted or its step refused")]
    AbortedRead(Tag),
    #[error("{0} was read before its commit was asked for")]
    IntermediateRead(Tag),
    #[error("transaction {0} was said to be aborted, and is committed")]
    CommittedThoughAborted(u32),
    #[error("{seen} is committed, and {missing} is not")]
    Torn { seen: Tag, missing: Tag },
    #[error("{0} was committed, and is lost")]
    Lost(Tag),
    #[error("{tag} is at the offsets {first} and {second}")]
    Doubled { tag: Tag, first: u64, second: u64 },
    #[error("offset {offset} of {log} holds a body that nobody sent there")]
    Invented { log: Log, offset: u64 },
    #[error("a reader passed over {0}")]
    Skipped(Tag),
    #[error("{input} was consumed by the committed transactions {by:?}")]
    NotConsumedOnce { input: Input, by: Vec<u32> },
    #[error("the stable offset of {log} sticks at {offset}")]
    Stuck { log: Log, offset: u64 },
}

/// A partition that transactions write to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Log {
    /// Its topic.
    pub topic: &'static str,
    /// Its number there.
    pub partition: u32,
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partition {} of {}", self.partition, self.topic)
    }
}

/// A message that exactly one transaction is to consume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Input {
    /// Its topic.
    pub topic: &'static str,
    /// Tells it from the others there.
    pub number: u64,
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "input {} of {}", self.number, self.topic)
    }
}

/// The record of the transactions of one run.
#[derive(Default)]
pub struct TransactionHistory {
    transactions: Vec<Transaction>,
    /// Each input, and the transactions that have tried to consume it.
    inputs: BTreeMap<Input, Vec<u32>>,
    pages: Vec<Page>,
}

#[derive(Default)]
struct Transaction {
    state: State,
    writes: Vec<Write>,
}

/// What its client knows.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    InDoubt,
    Committed,
    Aborted,
}

struct Write {
    log: Log,
    /// Only in a compacted topic.
    key: Option<u8>,
    offset: Option<u64>,
    is_refused: bool,
    is_read: bool,
}

/// One answer to a reader: the offsets that it covered, and those of them that had a message.
struct Page {
    log: Log,
    covered: Range<u64>,
    shown: Vec<u64>,
}

impl TransactionHistory {
    /// Returns the number of a new transaction.
    pub fn begin(&mut self) -> u32 {
        self.transactions.push(Transaction::default());
        self.transactions.len() as u32 - 1
    }

    /// The next message of a transaction, and its body. It has a `key` if its topic is compacted.
    pub fn write(&mut self, transaction: u32, log: Log, key: Option<u8>) -> (Tag, Bytes) {
        let writes = &mut self.transactions[transaction as usize].writes;
        let tag = Tag { writer: transaction, number: writes.len() as u32 };
        writes.push(Write { log, key, offset: None, is_refused: false, is_read: false });
        (tag, tag.body(BODY_BYTES))
    }

    /// A message was confirmed at this offset.
    pub fn stored(&mut self, tag: Tag, offset: u64) -> Result<(), Anomaly> {
        match *self.write_of(tag).offset.get_or_insert(offset) {
            first if first == offset => Ok(()),
            first => Err(Anomaly::Doubled { tag, first, second: offset }),
        }
    }

    /// A message's step is said to have changed nothing.
    pub fn refused(&mut self, tag: Tag) {
        self.write_of(tag).is_refused = true;
    }

    /// An input exists.
    pub fn offer(&mut self, input: Input) {
        self.inputs.entry(input).or_default();
    }

    /// A transaction commits an input's offset, or acks it.
    pub fn consume(&mut self, transaction: u32, input: Input) {
        self.inputs.entry(input).or_default().push(transaction);
    }

    /// A commit is about to be asked for.
    pub fn committing(&mut self, transaction: u32) {
        let state = &mut self.transactions[transaction as usize].state;
        if *state == State::Open {
            *state = State::InDoubt;
        }
    }

    /// A commit was confirmed.
    pub fn committed(&mut self, transaction: u32) -> Result<(), Anomaly> {
        match std::mem::replace(&mut self.transactions[transaction as usize].state, State::Committed) {
            State::Aborted => Err(Anomaly::CommittedThoughAborted(transaction)),
            _ => Ok(()),
        }
    }

    /// An answer has said that a transaction is not committed, and never will be.
    pub fn aborted(&mut self, transaction: u32) -> Result<(), Anomaly> {
        let Transaction { state, writes } = &mut self.transactions[transaction as usize];
        match std::mem::replace(state, State::Aborted) == State::Committed || writes.iter().any(|it| it.is_read) {
            true => Err(Anomaly::CommittedThoughAborted(transaction)),
            false => Ok(()),
        }
    }

    /// A reader or a worker was given a message.
    pub fn read(&mut self, log: Log, offset: u64, body: &[u8]) -> Result<Tag, Anomaly> {
        let tag = self.recognise(log, offset, body)?;
        match (self.transactions[tag.writer as usize].state, self.write_of(tag).is_refused) {
            (State::Aborted, _) | (_, true) => return Err(Anomaly::AbortedRead(tag)),
            (State::Open, _) => return Err(Anomaly::IntermediateRead(tag)),
            _ => self.write_of(tag).is_read = true,
        }
        self.stored(tag, offset).map(|()| tag)
    }

    /// A reader was given these messages, each with its offset, as all that there are among the `covered` offsets.
    pub fn page(&mut self, log: Log, covered: Range<u64>, messages: &[(u64, Bytes)]) -> Result<(), Anomaly> {
        messages.iter().try_for_each(|(offset, body)| self.read(log, *offset, body).map(drop))?;
        self.uncommitted_page(log, covered, messages)
    }

    /// The same for a reader that is also given the messages of open and aborted transactions.
    pub fn uncommitted_page(
        &mut self,
        log: Log,
        covered: Range<u64>,
        messages: &[(u64, Bytes)],
    ) -> Result<(), Anomaly> {
        messages.iter().try_for_each(|(offset, body)| self.recognise(log, *offset, body).map(drop))?;
        if !covered.is_empty() {
            self.pages.push(Page { log, covered, shown: messages.iter().map(|(offset, _)| *offset).collect() });
        }
        Ok(())
    }

    fn recognise(&self, log: Log, offset: u64, body: &[u8]) -> Result<Tag, Anomaly> {
        let sent = |tag: &Tag| Some(self.transactions.get(tag.writer as usize)?.writes.get(tag.number as usize)?.log);
        Tag::of(body).filter(|tag| sent(tag) == Some(log)).ok_or(Anomaly::Invented { log, offset })
    }

    fn write_of(&mut self, tag: Tag) -> &mut Write {
        &mut self.transactions[tag.writer as usize].writes[tag.number as usize]
    }
}
