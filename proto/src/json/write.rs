//! Writes messages and errors. Fields come in the order in which people want to read them.

use std::collections::BTreeMap;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use crate::{Error, Header, StoredMessage, Timestamp};

/// A message as it is read. Bytes that are not UTF-8 travel as base64.
pub fn message(stored: &StoredMessage) -> impl Serialize + '_ {
    MessageJson(stored, HeaderOrder::ByName)
}

/// What goes under `"error"` in an answer: `code`, `message`, and for an offset out of range `start` and `end`.
pub fn error(error: &Error) -> impl Serialize + '_ {
    let (start, end) = error.offsets.as_ref().map(|offsets| (offsets.start.0, offsets.end.0)).unzip();
    ErrorJson { code: error.code.name(), message: &error.message, start, end }
}

pub(crate) fn null_if_empty<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    unless_empty(text).serialize(serializer)
}

pub(crate) fn seconds<S: Serializer>(time: &Option<prost_types::Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    time.and_then(|time| Some(crate::duration_from_wire("", time).ok()?.as_secs_f64())).serialize(serializer)
}

pub(super) fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HeaderOrder {
    ByName,
    AsStored,
}

pub(super) struct MessageJson<'a>(pub(super) &'a StoredMessage, pub(super) HeaderOrder);

impl Serialize for MessageJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let StoredMessage { partition, offset, message } = self.0;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("partition", partition)?;
        map.serialize_entry("offset", &offset.0)?;
        time_entry(&mut map, "timestamp", message.timestamp)?;
        if let Some(key) = &message.key {
            bytes_entry(&mut map, ["key", "key_base64"], key)?;
        }
        match &message.body {
            Some(body) => bytes_entry(&mut map, ["body", "body_base64"], body)?,
            None => map.serialize_entry("body", &())?,
        }
        let headers = HeadersJson::new(&message.headers, self.1);
        map.serialize_entry("headers", &headers)?;
        let names = message.headers.iter().map(|header| header.name.as_str());
        if self.1 == HeaderOrder::AsStored && !headers.names().eq(names.clone()) {
            map.serialize_entry("header_order", &names.collect::<Vec<_>>())?;
        }
        if let Some(id) = &message.id {
            map.serialize_entry("id", id)?;
        }
        if let Some(priority) = &message.priority {
            map.serialize_entry("priority", priority)?;
        }
        time_entry(&mut map, "deliver_at", message.deliver_at)?;
        time_entry(&mut map, "expires_at", message.expires_at)?;
        map.end()
    }
}

fn time_entry<M: SerializeMap>(map: &mut M, name: &str, time: Option<Timestamp>) -> Result<(), M::Error> {
    time.map_or(Ok(()), |time| map.serialize_entry(name, &format_args!("{time}")))
}

pub(super) fn bytes_entry<M: SerializeMap>(
    map: &mut M,
    [text, binary]: [&str; 2],
    bytes: &[u8],
) -> Result<(), M::Error> {
    match str::from_utf8(bytes) {
        Ok(string) => map.serialize_entry(text, string),
        Err(_) => map.serialize_entry(binary, &format_args!("{}", Base64Display::new(bytes, &STANDARD))),
    }
}

/// An object, where a repeated name has an array of its values.
struct HeadersJson<'a>(Vec<(&'a str, Vec<Option<HeaderValueJson<'a>>>)>);

impl<'a> HeadersJson<'a> {
    fn new(headers: &'a [Header], order: HeaderOrder) -> Self {
        let (mut places, mut entries) = (BTreeMap::new(), Vec::new());
        for Header { name, value } in headers {
            let place = *places.entry(name).or_insert_with(|| {
                entries.push((name.as_str(), Vec::new()));
                entries.len() - 1
            });
            entries[place].1.push(value.as_deref().map(HeaderValueJson));
        }
        if order == HeaderOrder::ByName {
            entries.sort_by_key(|(name, _)| *name);
        }
        Self(entries)
    }

    /// The name of each value, in the order in which they are written.
    fn names(&self) -> impl Iterator<Item = &'a str> {
        self.0.iter().flat_map(|(name, values)| std::iter::repeat_n(*name, values.len()))
    }
}

impl Serialize for HeadersJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.0.len()))?;
        for (name, values) in &self.0 {
            match values.as_slice() {
                [only] => map.serialize_entry(name, only)?,
                several => map.serialize_entry(name, several)?,
            }
        }
        map.end()
    }
}

struct HeaderValueJson<'a>(&'a [u8]);

impl Serialize for HeaderValueJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(self.0) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => serializer.collect_map([("base64", Base64Display::new(self.0, &STANDARD).to_string())]),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Error)]
pub(super) struct ErrorJson<'a> {
    code: &'static str,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    start: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    end: Option<u64>,
}
