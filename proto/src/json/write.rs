//! Writes messages, topics and errors. Fields come in the order in which people want to read them.

use std::collections::BTreeMap;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use super::groups::unless_empty;
use crate::units::format_duration;
use crate::wire::v1;
use crate::{Error, Header, StoredMessage, Timestamp, duration_from_wire};

/// A message as it is read. Bytes that are not UTF-8 travel as base64.
pub fn message(stored: &StoredMessage) -> impl Serialize + '_ {
    MessageJson(stored)
}

/// A topic, its settings and the partitions that it lists.
pub fn topic(topic: &v1::Topic) -> impl Serialize + '_ {
    let settings = topic.settings.unwrap_or_default();
    let duration = |wire: Option<_>| duration_from_wire("", wire?).ok().map(format_duration);
    let partitions = topic.partitions.iter().map(|partition| {
        let &v1::Partition {
            partition,
            ref owner,
            epoch,
            start,
            end,
            tiered_end,
            ref held_by,
            bookie_bytes,
            tiered_bytes,
        } = partition;
        let owner = unless_empty(owner);
        PartitionJson { partition, owner, epoch, start, end, tiered_end, bookie_bytes, tiered_bytes, held_by }
    });
    TopicJson {
        name: &topic.name,
        id: topic.id,
        partition_count: settings.partitions,
        replicas: settings.replicas,
        retention: duration(settings.retention),
        retention_bytes: settings.retention_bytes,
        compact: settings.compact,
        segment_bytes: settings.segment_bytes,
        segment_age: duration(settings.segment_age),
        tombstone_grace: duration(settings.tombstone_grace),
        drop_settled: settings.drop_settled,
        skew: skew(topic),
        partitions: partitions.collect(),
        hot_keys: topic.hot_keys.iter().map(HotKeyJson).collect(),
    }
}

/// How many times the mean number of messages the fullest partition keeps, if all ends are known and it keeps any.
pub fn skew(topic: &v1::Topic) -> Option<f64> {
    let sizes = topic.partitions.iter().map(|partition| Some(partition.end?.saturating_sub(partition.start)));
    let sizes: Vec<u64> = sizes.collect::<Option<_>>()?;
    let most = *sizes.iter().max().filter(|most| **most > 0)?;
    Some((most as f64 * sizes.len() as f64 / sizes.iter().sum::<u64>() as f64 * 100.0).round() / 100.0)
}

/// What goes under `"error"` in an answer: `code`, `message`, and for an offset out of range `start` and `end`.
pub fn error(error: &Error) -> impl Serialize + '_ {
    let (start, end) = error.offsets.as_ref().map(|offsets| (offsets.start.0, offsets.end.0)).unzip();
    ErrorJson { code: error.code.name(), message: &error.message, start, end }
}

struct MessageJson<'a>(&'a StoredMessage);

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
        map.serialize_entry("headers", &HeadersJson(&message.headers))?;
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

fn bytes_entry<M: SerializeMap>(map: &mut M, [text, binary]: [&str; 2], bytes: &[u8]) -> Result<(), M::Error> {
    match str::from_utf8(bytes) {
        Ok(string) => map.serialize_entry(text, string),
        Err(_) => map.serialize_entry(binary, &format_args!("{}", Base64Display::new(bytes, &STANDARD))),
    }
}

/// An object in order of name, where a repeated name has an array of its values.
struct HeadersJson<'a>(&'a [Header]);

impl Serialize for HeadersJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for header in self.0 {
            by_name.entry(&header.name).or_default().push(header.value.as_deref().map(HeaderValueJson));
        }
        let mut map = serializer.serialize_map(Some(by_name.len()))?;
        for (name, values) in by_name {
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
#[schema(as = Topic)]
pub(super) struct TopicJson<'a> {
    name: &'a str,
    id: u64,
    partition_count: Option<u32>,
    replicas: Option<u32>,
    retention: Option<String>,
    retention_bytes: Option<u64>,
    compact: Option<bool>,
    segment_bytes: Option<u64>,
    segment_age: Option<String>,
    tombstone_grace: Option<String>,
    drop_settled: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    skew: Option<f64>,
    partitions: Vec<PartitionJson<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<super::schemas::HotKey>)]
    hot_keys: Vec<HotKeyJson<'a>>,
}

struct HotKeyJson<'a>(&'a v1::HotKey);

impl Serialize for HotKeyJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        bytes_entry(&mut map, ["key", "key_base64"], &self.0.key)?;
        map.serialize_entry("partition", &self.0.partition)?;
        map.serialize_entry("share", &((self.0.share * 1e4).round() / 1e4))?;
        map.end()
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Partition)]
pub(super) struct PartitionJson<'a> {
    partition: u32,
    owner: Option<&'a str>,
    epoch: u64,
    start: u64,
    end: Option<u64>,
    tiered_end: u64,
    bookie_bytes: u64,
    tiered_bytes: u64,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    held_by: &'a [String],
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
