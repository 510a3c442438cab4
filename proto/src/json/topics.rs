//! Writes topics.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use super::write::bytes_entry;
use crate::units::format_duration;
use crate::wire::v1;
use crate::{Result, duration_from_wire};

/// A topic, its settings and the partitions that it lists.
pub fn topic(topic: &v1::Topic) -> impl Serialize + '_ {
    let settings = topic.settings.unwrap_or_default();
    let duration = |wire: Option<_>| duration_from_wire("", wire?).ok().map(format_duration);
    let is_surveyed = is_surveyed(topic);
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
        expire_compacted: settings.expire_compacted,
        compaction_delay: duration(settings.compaction_delay),
        compaction_deadline: duration(settings.compaction_deadline),
        dirty_percent: settings.dirty_percent,
        append_time: settings.append_time,
        max_timestamp_age: duration(settings.max_timestamp_age),
        max_timestamp_lead: duration(settings.max_timestamp_lead),
        max_message_bytes: settings.max_message_bytes,
        mirror_of: &topic.mirror_of,
        messages: message_count(topic),
        messages_per_second: is_surveyed.then_some(topic.messages_per_second),
        bytes_per_second: is_surveyed.then_some(topic.bytes_per_second),
        skew: skew(topic),
        partitions: &topic.partitions,
        hot_keys: topic.hot_keys.iter().map(HotKeyJson).collect(),
    }
}

/// Whether the owners of all its partitions have answered, so that its rates are whole.
pub fn is_surveyed(topic: &v1::Topic) -> bool {
    !topic.partitions.is_empty() && topic.partitions.iter().all(|partition| partition.end.is_some())
}

/// How many messages a topic keeps, if it lists its partitions and all have been counted.
pub fn message_count(topic: &v1::Topic) -> Option<u64> {
    let counts = topic.partitions.iter().map(|partition| partition.messages);
    counts.sum::<Option<_>>().filter(|_| !topic.partitions.is_empty())
}

/// How many times the mean number of messages the fullest partition keeps, if all have been counted and it keeps any.
pub fn skew(topic: &v1::Topic) -> Option<f64> {
    let sizes: Vec<u64> = topic.partitions.iter().map(|partition| partition.messages).collect::<Option<_>>()?;
    let most = *sizes.iter().max().filter(|most| **most > 0)?;
    Some((most as f64 * sizes.len() as f64 / sizes.iter().sum::<u64>() as f64 * 100.0).round() / 100.0)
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
    expire_compacted: Option<bool>,
    compaction_delay: Option<String>,
    compaction_deadline: Option<String>,
    dirty_percent: Option<u32>,
    append_time: Option<bool>,
    max_timestamp_age: Option<String>,
    max_timestamp_lead: Option<String>,
    max_message_bytes: Option<u64>,
    /// Its source, while it is a mirror and takes no publishes.
    #[serde(skip_serializing_if = "str::is_empty")]
    #[schema(required = false)]
    mirror_of: &'a str,
    /// Null in a listing, and while a partition cannot be counted.
    messages: Option<u64>,
    /// What has been published, as the mean of the last ten seconds. Null in a listing, and while an owner does not answer.
    messages_per_second: Option<f64>,
    /// The same, as it is stored.
    bytes_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    skew: Option<f64>,
    partitions: &'a [v1::Partition],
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
