//! A message, and the reserved headers that carry its id, priority, delivery time and expiry in a stored batch.

use std::time::Duration;

use bytes::Bytes;

use crate::units::{format_duration, format_size};
use crate::wire::v1;
use crate::{Error, Offset, Result, Timestamp, dead_letter, limits};

const ID: &str = "tidelog-id";
const PRIORITY: &str = "tidelog-priority";
const DELIVER_AT: &str = "tidelog-deliver-at";
const EXPIRES_AT: &str = "tidelog-expires-at";

/// A name and a value that travel with a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// Names may repeat.
    pub name: String,
    /// `None` is not the same as empty.
    pub value: Option<Bytes>,
}

impl Header {
    pub(crate) fn size_bytes(&self) -> usize {
        self.name.len() + self.value.as_ref().map_or(0, Bytes::len)
    }
}

/// What producers publish and consumers read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Messages of one key go to one partition.
    pub key: Option<Bytes>,
    /// `None` makes the message a tombstone.
    pub body: Option<Bytes>,
    /// In order, without the reserved ones.
    pub headers: Vec<Header>,
    /// Defaults to the time of publishing, and is always set in a message that was read.
    pub timestamp: Option<Timestamp>,
    /// A partition stores an id once within five minutes.
    pub id: Option<String>,
    /// For work queues: 0 to 9, 9 first.
    pub priority: Option<u8>,
    /// For work queues: when the message is due.
    pub deliver_at: Option<Timestamp>,
    /// For work queues: when the message is no longer worth delivering.
    pub expires_at: Option<Timestamp>,
}

/// A message and its place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredMessage {
    /// The partition's number in its topic.
    pub partition: u32,
    /// The message's place in the partition.
    pub offset: Offset,
    /// The message.
    pub message: Message,
}

impl Message {
    /// A message with just a body.
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self { body: Some(body.into()), ..Self::default() }
    }

    /// A message that says that `key` has been deleted.
    pub fn tombstone(key: impl Into<Bytes>) -> Self {
        Self::default().with_key(key)
    }

    /// Sets the key.
    #[must_use]
    pub fn with_key(self, key: impl Into<Bytes>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Sets the id.
    #[must_use]
    pub fn with_id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Adds a header.
    #[must_use]
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.headers.push(Header { name: name.into(), value: Some(value.into()) });
        self
    }

    /// Adds a header from the outside. A reserved one sets the field that it stands for, if its value is fit to.
    pub fn add_header(&mut self, name: &str, value: Option<Bytes>) -> Result<()> {
        let unfit = |wanted: &str| Error::invalid(format!("the header `{name}` must be {wanted}"));
        let text = || value.as_deref().and_then(|bytes| str::from_utf8(bytes).ok());
        let time = || match text().and_then(|text| text.parse().ok()) {
            Some(millis) => Timestamp(millis).checked(),
            None => Err(unfit("a time in Unix milliseconds")),
        };
        match name {
            ID => self.id = Some(text().ok_or_else(|| unfit("UTF-8 text"))?.to_owned()),
            PRIORITY => self.priority = Some(text().and_then(|text| text.parse().ok()).ok_or_else(|| unfit("0 to 9"))?),
            DELIVER_AT => self.deliver_at = Some(time()?),
            EXPIRES_AT => self.expires_at = Some(time()?),
            _ => self.headers.push(Header { name: name.to_owned(), value }),
        }
        Ok(())
    }

    /// Makes the message due `delay` after `now`, and lets it expire `ttl` after it is due.
    pub fn schedule(&mut self, now: Timestamp, delay: Option<Duration>, ttl: Option<Duration>) -> Result<()> {
        if delay.is_some_and(|delay| delay > limits::DELAY) {
            return Err(Error::invalid(format!("`delay` must be at most {}", format_duration(limits::DELAY))));
        }
        if let Some(delay) = delay {
            self.deliver_at = Some(now.plus(delay));
        }
        if let Some(ttl) = ttl {
            self.expires_at = Some(self.deliver_at.unwrap_or(now).plus(ttl).checked().map_err(|e| e.within("`ttl`"))?);
        }
        Ok(())
    }

    /// What counts toward [`limits::MESSAGE_BYTES`]: the key, the body and the headers.
    pub fn size_bytes(&self) -> usize {
        let size = |bytes: &Option<Bytes>| bytes.as_ref().map_or(0, Bytes::len);
        size(&self.key) + size(&self.body) + self.headers.iter().map(Header::size_bytes).sum::<usize>()
    }

    /// The same in memory of its own. One that was read keeps its whole batch alive.
    #[must_use]
    pub fn detached(mut self) -> Self {
        let values = self.headers.iter_mut().map(|header| &mut header.value);
        for bytes in [&mut self.key, &mut self.body].into_iter().chain(values).flatten() {
            *bytes = Bytes::copy_from_slice(bytes);
        }
        self
    }

    /// Checks the message against the limits.
    pub fn check(&self) -> Result<()> {
        let (spared_headers, spared_bytes) = dead_letter::spared(self);
        if self.size_bytes() - spared_bytes > limits::MESSAGE_BYTES {
            let limit = format_size(limits::MESSAGE_BYTES as u64);
            return Err(Error::too_large(format!("the message has {} bytes; the limit is {limit}", self.size_bytes())));
        }
        if self.headers.len() - spared_headers > limits::MESSAGE_HEADERS {
            return Err(too_many_headers());
        }
        if self.id.as_ref().is_some_and(|id| !(1..=limits::ID_BYTES).contains(&id.len())) {
            return Err(Error::invalid(format!("`id` must have 1 to {} bytes", limits::ID_BYTES)));
        }
        if self.priority.is_some_and(|priority| priority > limits::PRIORITY) {
            return Err(Error::invalid(format!("`priority` must be 0 to {}", limits::PRIORITY)));
        }
        if let Some(header) = self.headers.iter().find(|header| RESERVED.contains(&header.name.as_str())) {
            return Err(Error::invalid(format!("the header `{}` is reserved; set the message's field", header.name)));
        }
        [self.timestamp, self.deliver_at, self.expires_at].into_iter().flatten().try_for_each(|t| t.checked().map(drop))
    }

    /// The reserved headers for the fields that are set.
    pub(crate) fn reserved_headers(&self) -> Vec<(&'static str, String)> {
        let values = [
            self.id.clone(),
            self.priority.map(|priority| priority.to_string()),
            self.deliver_at.map(|time| time.0.to_string()),
            self.expires_at.map(|time| time.0.to_string()),
        ];
        RESERVED.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Its id, its priority and its times travel as reserved headers, which keeps the times as they are.
impl From<Message> for v1::Message {
    fn from(message: Message) -> Self {
        let reserved =
            message.reserved_headers().into_iter().map(|(name, value)| (name.to_owned(), Some(value.into())));
        let Message { key, body, headers, timestamp, .. } = message;
        let headers = headers.into_iter().map(|Header { name, value }| (name, value)).chain(reserved);
        let headers = headers.map(|(name, value)| v1::Header { name, value }).collect();
        Self { key, body, headers, timestamp: timestamp.map(Into::into), ..Self::default() }
    }
}

impl From<StoredMessage> for v1::StoredMessage {
    fn from(StoredMessage { partition, offset, message }: StoredMessage) -> Self {
        Self {
            partition,
            offset: offset.0,
            timestamp: message.timestamp.map(Into::into),
            key: message.key,
            body: message.body,
            headers: message.headers.into_iter().map(|Header { name, value }| v1::Header { name, value }).collect(),
            id: message.id,
            priority: message.priority.map(Into::into),
            deliver_at: message.deliver_at.map(Into::into),
            expires_at: message.expires_at.map(Into::into),
        }
    }
}

impl From<v1::StoredMessage> for StoredMessage {
    fn from(wire: v1::StoredMessage) -> Self {
        let message = Message {
            key: wire.key,
            body: wire.body,
            headers: wire.headers.into_iter().map(|v1::Header { name, value }| Header { name, value }).collect(),
            timestamp: wire.timestamp.map(Into::into),
            id: wire.id,
            priority: wire.priority.and_then(|priority| priority.try_into().ok()),
            deliver_at: wire.deliver_at.map(Into::into),
            expires_at: wire.expires_at.map(Into::into),
        };
        Self { partition: wire.partition, offset: Offset(wire.offset), message }
    }
}

pub(crate) const RESERVED: [&str; 4] = [ID, PRIORITY, DELIVER_AT, EXPIRES_AT];

pub(crate) fn too_many_headers() -> Error {
    Error::too_large(format!("a message may have at most {} headers", limits::MESSAGE_HEADERS))
}
