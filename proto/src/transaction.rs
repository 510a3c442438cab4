//! What names a transaction, what it does, and what entries say about it.

use std::fmt;
use std::str::FromStr;

use crate::units::quoted;
use crate::wire::transaction::v1 as wire;
use crate::wire::v1;
use crate::{Error, ProducerId, Result, Submission, limits};

/// Begins the transactional ids that brokers make up. No client can choose one of those.
pub const UNNAMED: char = '~';

/// Names one transaction in the whole cluster, for good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransactionId {
    /// Whose it is.
    pub producer: ProducerId,
    /// Rises with each of that producer's transactions, from 1.
    pub number: u64,
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.producer, self.number)
    }
}

impl FromStr for TransactionId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (producer, number) = text.split_once('-')?;
            Some(Self { producer: ProducerId(producer.parse().ok()?), number: number.parse().ok()? })
        };
        let wrong =
            || Error::invalid(format!("{} is not the id of a transaction; take one from their list", quoted(text)));
        parse().ok_or_else(wrong)
    }
}

impl From<TransactionId> for wire::TransactionId {
    fn from(TransactionId { producer, number }: TransactionId) -> Self {
        Self { producer: producer.0, number }
    }
}

impl From<wire::TransactionId> for TransactionId {
    fn from(wire::TransactionId { producer, number }: wire::TransactionId) -> Self {
        Self { producer: ProducerId(producer), number }
    }
}

/// Checks a transactional id that a client has chosen.
pub fn check_transactional_id(name: &str) -> Result<()> {
    let most = limits::TRANSACTIONAL_ID_BYTES;
    if (1..=most).contains(&name.len()) && !name.contains(char::is_control) && !name.starts_with(UNNAMED) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{} is not a valid transactional id: use 1 to {most} bytes without control characters, and do not begin with {UNNAMED}",
        quoted(name)
    )))
}

/// What one step of a transaction does, whichever door it has come through.
#[derive(Debug, Default)]
pub struct Actions {
    /// Messages that are each valid, by the name of their topic.
    pub publish: Vec<(String, Submission)>,
    /// Receipts.
    pub ack: Vec<v1::Acknowledgement>,
    /// Offsets.
    pub commit: Vec<v1::OffsetCommit>,
}

impl Actions {
    /// How many publications, acknowledgements and commits it has.
    pub fn count(&self) -> usize {
        self.publish.len() + self.ack.len() + self.commit.len()
    }

    /// Fails unless all of it together is within the limits of a step.
    pub fn check_size(&self) -> Result<()> {
        Submission::check_together(self.publish.iter().map(|(_, submission)| submission))?;
        let sizes = [
            (self.count(), limits::STEP_ACTIONS, "publications, acknowledgements and commits"),
            (self.ack.iter().map(|it| it.receipts.len()).sum(), limits::DELIVERIES, "receipts"),
            (self.commit.iter().map(|it| it.offsets.len()).sum(), limits::COMMIT_OFFSETS, "offsets"),
        ];
        let over = sizes.into_iter().find(|(count, most, _)| count > most);
        over.map_or(Ok(()), |(_, most, what)| {
            Err(Error::too_large(format!("a step may have at most {most} {what}; split it")))
        })
    }
}

/// What an entry is to transactions. The numbers are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It is part of none.
    #[default]
    Outside = 0,
    /// A transaction's messages. In an object, that has been committed.
    Part = 1,
    /// In an object: the messages of one that has been aborted.
    Aborted = 2,
    /// The marker that commits one.
    Commit = 3,
    /// The marker that aborts one.
    Abort = 4,
    /// Offsets at which a mirror's source has no message. It has no batch, and is counted as so many markers.
    Gap = 5,
}

impl Role {
    pub(crate) const ALL: [Self; 6] = [Self::Outside, Self::Part, Self::Aborted, Self::Commit, Self::Abort, Self::Gap];

    /// Whether it takes offsets, and has never been a message. A transaction's marker takes one.
    pub fn is_marker(self) -> bool {
        matches!(self, Self::Commit | Self::Abort | Self::Gap)
    }

    /// Whether its offsets are known to have no message for a reader of what is committed.
    pub fn is_hidden(self) -> bool {
        self.is_marker() || self == Self::Aborted
    }
}

/// The fields that each entry's header has from its partition's first transaction on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TransactionFields {
    /// What the entry is.
    pub role: Role,
    /// The number of its producer's transaction, unless it is outside one.
    pub number: u64,
    /// The markers in the log before it. With the next field, two headers tell how many messages lie between them.
    pub markers_before: u64,
    /// In an object: the aborted messages in the log before it.
    pub aborted_before: u64,
}
