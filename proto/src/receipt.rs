//! The name of one delivery of one message.

use std::fmt;
use std::str::FromStr;

use crate::units::quoted;
use crate::{Error, Offset, Result};

/// What a worker settles a message by. Clients are told no more than that it is text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Receipt {
    /// The message's partition.
    pub partition: u32,
    /// Its offset.
    pub offset: Offset,
    /// Random, and shared by the messages that were delivered together.
    pub token: u64,
}

impl Receipt {
    /// That of the message which has been delivered together with this one, so many offsets later.
    #[must_use]
    pub fn after(self, count: u32) -> Self {
        Self { offset: Offset(self.offset.0.saturating_add(count.into())), ..self }
    }

    /// This one and those after it, `count` in all.
    pub fn onward(self, count: u32) -> impl Iterator<Item = Self> {
        (0..count).map(move |step| self.after(step))
    }
}

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{:x}", self.partition, self.offset.0, self.token)
    }
}

impl FromStr for Receipt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            // As an array, the pattern is compared byte by byte, which is quicker than a search in so short a text.
            let (partition, rest) = text.split_once(['-'])?;
            let (offset, token) = rest.split_once(['-'])?;
            let token = u64::from_str_radix(token, 16).ok()?;
            Some(Self { partition: partition.parse().ok()?, offset: Offset(offset.parse().ok()?), token })
        };
        parse().ok_or_else(|| Error::invalid(format!("{} is not a receipt; send it as it was received", quoted(text))))
    }
}
