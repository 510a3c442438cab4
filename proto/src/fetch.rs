//! Where a fetch starts, how much it may return, and what it answers.

use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use crate::batch::{Batch, Records};
use crate::units::{format_duration, format_size, quoted};
use crate::wire::batch::v1 as batch_v1;
use crate::wire::v1;
use crate::{Error, Offset, Result, StoredMessage, Timestamp, limits};

/// A place in a partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Position {
    /// The oldest message that is kept.
    #[default]
    Earliest,
    /// The next message to be published.
    Latest,
    /// This offset.
    Offset(Offset),
    /// The first message with this timestamp or a later one; the end if there is none.
    Time(Timestamp),
}

impl Position {
    /// Reads a protobuf `Edge` field.
    pub fn from_edge(number: i32) -> Result<Self> {
        match v1::Edge::try_from(number) {
            Ok(v1::Edge::Unspecified | v1::Edge::Earliest) => Ok(Self::Earliest),
            Ok(v1::Edge::Latest) => Ok(Self::Latest),
            Err(_) => Err(Error::invalid(format!("`edge` has no value {number}"))),
        }
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "earliest" => Ok(Self::Earliest),
            "latest" => Ok(Self::Latest),
            _ => text.parse().map(|offset| Self::Offset(Offset(offset))).or_else(|_| text.parse().map(Self::Time)),
        }
        .map_err(|_| {
            let wanted = "earliest, latest, an offset, or an RFC 3339 time such as 2026-01-31T12:00:00Z";
            Error::invalid(format!("{} is not a position: use {wanted}", quoted(text)))
        })
    }
}

impl From<Position> for batch_v1::fetch_request::From {
    fn from(position: Position) -> Self {
        match position {
            Position::Earliest => Self::Edge(v1::Edge::Earliest.into()),
            Position::Latest => Self::Edge(v1::Edge::Latest.into()),
            Position::Offset(offset) => Self::Offset(offset.0),
            Position::Time(time) => Self::Time(time.into()),
        }
    }
}

impl From<Position> for v1::Position {
    fn from(position: Position) -> Self {
        use v1::position::Position as Wire;
        let position = match position {
            Position::Earliest => Wire::Edge(v1::Edge::Earliest.into()),
            Position::Latest => Wire::Edge(v1::Edge::Latest.into()),
            Position::Offset(offset) => Wire::Offset(offset.0),
            Position::Time(time) => Wire::Time(time.into()),
        };
        Self { position: Some(position) }
    }
}

impl TryFrom<v1::Position> for Position {
    type Error = Error;

    fn try_from(wire: v1::Position) -> Result<Self> {
        use v1::position::Position as Wire;
        match wire.position {
            None => Ok(Self::Earliest),
            Some(Wire::Offset(offset)) => Ok(Self::Offset(Offset(offset))),
            Some(Wire::Time(time)) => Ok(Self::Time(time.into())),
            Some(Wire::Edge(edge)) => Self::from_edge(edge),
        }
    }
}

/// How much a fetch may return, and how long it may wait for its first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchLimits {
    /// No batch is added once there are this many messages.
    pub max_messages: usize,
    /// The answer stays under this, or holds a single batch.
    pub max_bytes: usize,
    /// Zero answers at once.
    pub wait: Duration,
}

impl Default for FetchLimits {
    fn default() -> Self {
        Self { max_messages: limits::REQUEST_MESSAGES, max_bytes: limits::DEFAULT_ANSWER_BYTES, wait: Duration::ZERO }
    }
}

impl FetchLimits {
    /// These limits, if a client may ask for them.
    pub fn checked(self) -> Result<Self> {
        Err(Error::invalid(if !(1..=limits::REQUEST_MESSAGES).contains(&self.max_messages) {
            format!("a fetch may ask for 1 to {} messages, not {}", limits::REQUEST_MESSAGES, self.max_messages)
        } else if !(1..=limits::REQUEST_BYTES).contains(&self.max_bytes) {
            format!("`max_bytes` must be 1 to {}", format_size(limits::REQUEST_BYTES as u64))
        } else if self.wait > limits::WAIT {
            format!("`wait` must be at most {}", format_duration(limits::WAIT))
        } else {
            return Ok(self);
        }))
    }
}

/// A batch and its place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredBatch {
    /// The offset of its first message.
    pub first_offset: Offset,
    /// The batch as it was published.
    pub batch: Batch,
}

impl StoredBatch {
    /// The offset after its last message.
    pub fn next_offset(&self) -> Offset {
        self.first_offset + u64::from(self.batch.offset_span())
    }

    /// Decompresses the batch and yields its messages from offset `from` on.
    pub fn messages(
        &self,
        partition: u32,
        from: Offset,
    ) -> Result<impl Iterator<Item = Result<StoredMessage>> + use<>> {
        self.messages_in(self.batch.records()?, partition, from)
    }

    /// The same from its `records`, which have been decompressed already.
    pub fn messages_in(
        &self,
        mut records: Records,
        partition: u32,
        from: Offset,
    ) -> Result<impl Iterator<Item = Result<StoredMessage>> + use<>> {
        let first_offset = self.first_offset;
        records.skip_to(from.0.saturating_sub(first_offset.0))?;
        Ok(records.map(move |record| {
            record.map(|(delta, message)| StoredMessage { partition, offset: first_offset + u64::from(delta), message })
        }))
    }
}

/// Consecutive confirmed batches of one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fetched {
    /// The offset that the requested position stands for. The first batch may begin before it.
    pub offset: Offset,
    /// The batches.
    pub batches: Vec<StoredBatch>,
    /// The partition's end when it was read. For a reader of what is committed, open transactions lie beyond it.
    pub end: Offset,
    /// While transactions are open: from the first offset of the oldest, the *stable offset*, to the end of the log.
    pub unstable: Option<Range<Offset>>,
}

impl Fetched {
    /// Where a reader of all these batches goes on.
    pub fn next_offset(&self) -> Offset {
        self.batches.last().map_or(self.offset, StoredBatch::next_offset)
    }

    /// The size of all the batches.
    pub fn size_bytes(&self) -> usize {
        self.batches.iter().map(|stored| stored.batch.size_bytes()).sum()
    }
}

impl From<Fetched> for batch_v1::FetchResponse {
    fn from(Fetched { offset, batches, end, unstable }: Fetched) -> Self {
        let batches = batches
            .into_iter()
            .map(|stored| batch_v1::StoredBatch { first_offset: stored.first_offset.0, batch: stored.batch.into() });
        let unstable = unstable.map(|offsets| batch_v1::Unstable { start: offsets.start.0, end: offsets.end.0 });
        Self { offset: offset.0, batches: batches.collect(), end: end.0, unstable, references: None }
    }
}

impl TryFrom<batch_v1::FetchResponse> for Fetched {
    type Error = Error;

    fn try_from(wire: batch_v1::FetchResponse) -> Result<Self> {
        let batches = wire.batches.into_iter().map(|stored| {
            Ok(StoredBatch { first_offset: Offset(stored.first_offset), batch: Batch::parse(stored.batch)? })
        });
        let unstable = wire.unstable.map(|offsets| Offset(offsets.start)..Offset(offsets.end));
        Ok(Self {
            offset: Offset(wire.offset),
            batches: batches.collect::<Result<_>>()?,
            end: Offset(wire.end),
            unstable,
        })
    }
}
