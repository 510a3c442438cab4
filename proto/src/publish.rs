//! What a publish waits for, and what it answers.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::units::quoted;
use crate::wire::batch::v1 as batch_v1;
use crate::wire::v1;
use crate::{Error, Offset, Result, Timestamp};

/// When a publish is answered. Whichever is chosen, consumers see only what a majority has flushed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Acks {
    /// Once a majority of bookies has flushed the message. Only this is a confirmation.
    #[default]
    Majority,
    /// Once one bookie has flushed it. The offset is provisional.
    One,
    /// Once the owner has accepted it. There is no offset.
    None,
}

impl Acks {
    /// Reads a protobuf enum field.
    pub fn from_wire(number: i32) -> Result<Self> {
        match v1::Acks::try_from(number) {
            Ok(v1::Acks::Unspecified | v1::Acks::Majority) => Ok(Self::Majority),
            Ok(v1::Acks::One) => Ok(Self::One),
            Ok(v1::Acks::None) => Ok(Self::None),
            Err(_) => Err(Error::invalid(format!("`acks` has no value {number}"))),
        }
    }

    /// The value of a protobuf enum field.
    pub fn to_wire(self) -> i32 {
        i32::from(match self {
            Self::Majority => v1::Acks::Majority,
            Self::One => v1::Acks::One,
            Self::None => v1::Acks::None,
        })
    }
}

impl FromStr for Acks {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "majority" => Ok(Self::Majority),
            "one" => Ok(Self::One),
            "none" => Ok(Self::None),
            _ => Err(Error::invalid(format!("`acks` must be majority, one or none, not {}", quoted(text)))),
        }
    }
}

/// Where the messages of a published batch are. Under [`Acks::None`] it is not to be shown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Published {
    /// The messages that `duplicates` does not list have consecutive offsets from here.
    pub first_offset: Offset,
    /// The indexes, in order, of messages whose id had been stored before, and the offsets of their originals.
    pub duplicates: Vec<(u32, Offset)>,
    /// By index, the partitions of those originals that were routed elsewhere before the topic grew.
    pub elsewhere: BTreeMap<u32, u32>,
    /// Whether the whole batch had been stored before.
    pub resent: bool,
    /// The time that the messages have been dated with, if the topic does that and this publish has stored them.
    pub append_time: Option<Timestamp>,
}

/// Where one published message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placed {
    /// Its offset.
    pub offset: Offset,
    /// Whether it had been stored before.
    pub duplicate: bool,
}

impl Published {
    /// The partition of the message at `index` in a batch that was sent to partition `sent_to`.
    pub fn partition(&self, index: u32, sent_to: u32) -> u32 {
        self.elsewhere.get(&index).copied().unwrap_or(sent_to)
    }

    /// Where the message at `index` in the batch is.
    pub fn place(&self, index: u32) -> Placed {
        match self.duplicates.binary_search_by_key(&index, |(index, _)| *index) {
            Ok(found) => Placed { offset: self.duplicates[found].1, duplicate: true },
            Err(skipped) => {
                let stored_before = u64::from(index).saturating_sub(skipped as u64);
                Placed { offset: self.first_offset + stored_before, duplicate: self.resent }
            }
        }
    }
}

impl From<Published> for batch_v1::PublishResponse {
    fn from(Published { first_offset, duplicates, elsewhere, resent, append_time }: Published) -> Self {
        let duplicates = duplicates.into_iter().map(|(index, offset)| batch_v1::Duplicate {
            index,
            offset: offset.0,
            partition: elsewhere.get(&index).copied(),
        });
        Self {
            first_offset: first_offset.0,
            duplicates: duplicates.collect(),
            resent,
            append_time: append_time.map(|time| time.0),
        }
    }
}

impl From<batch_v1::PublishResponse> for Published {
    fn from(wire: batch_v1::PublishResponse) -> Self {
        let elsewhere = wire.duplicates.iter().filter_map(|it| Some((it.index, it.partition?))).collect();
        let duplicates = wire.duplicates.into_iter().map(|duplicate| (duplicate.index, Offset(duplicate.offset)));
        Self {
            first_offset: Offset(wire.first_offset),
            duplicates: duplicates.collect(),
            elsewhere,
            resent: wire.resent,
            append_time: wire.append_time.map(Timestamp),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duplicates_take_no_offset_from_the_batch() {
        let published = Published {
            first_offset: Offset(10),
            duplicates: vec![(0, Offset(3)), (2, Offset(10))],
            ..Published::default()
        };
        let places = [0, 1, 2, 3].map(|index| published.place(index)).map(|at| (at.offset.0, at.duplicate));
        assert_eq!(places, [(3, true), (10, false), (10, true), (11, false)]);
    }
}
