//! Every topic setting of Kafka 4, and what it means here.

use std::time::Duration;

use tidelog_metadata::{Topic, majority_of};
use tidelog_proto::{SettingsChange, TopicSettings, limits};

use super::values::{Kind, int, items, long};

pub(super) const POLICY: &str = "cleanup.policy";
pub(super) const RETENTIONS: [&str; 2] = ["retention.ms", "retention.bytes"];

const FOREVER: &str = "9223372036854775807";
const MESSAGE_BYTES: i64 = limits::MESSAGE_BYTES as i64;

pub(super) struct Config {
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    pub(super) meaning: Meaning,
}

pub(super) enum Meaning {
    /// It stands for some of Tidelog's settings. `set` is given a normalized value. A number above `most` is read back as that.
    Setting { show: fn(&TopicSettings) -> String, set: fn(&mut SettingsChange, &str), most: Option<i64> },
    /// A number for which Tidelog has one value. `honour` gives what is read back for another, unless it must be refused.
    Bound { show: fn(&TopicSettings) -> i64, honour: fn(i64, &TopicSettings) -> Option<i64> },
    /// It only tunes Kafka's own files or replicas, and has this default.
    Tuning(&'static str),
}

const fn setting(
    name: &'static str,
    kind: Kind,
    show: fn(&TopicSettings) -> String,
    set: fn(&mut SettingsChange, &str),
) -> Config {
    Config { name, kind, meaning: Meaning::Setting { show, set, most: None } }
}

const fn tuning(name: &'static str, kind: Kind, default: &'static str) -> Config {
    Config { name, kind, meaning: Meaning::Tuning(default) }
}

pub(super) const CONFIGS: &[Config] = &[
    setting(POLICY, Kind::List(&["compact", "delete"]), show_policy, set_policy),
    setting(
        RETENTIONS[0],
        long(-1),
        |it| show_limit(it.retention, "-1"),
        |change, value| change.retention = Some(time_limit(value)),
    ),
    setting(
        RETENTIONS[1],
        long(i64::MIN),
        |it| if it.retention_bytes == 0 { "-1".to_owned() } else { it.retention_bytes.to_string() },
        |change, value| change.retention_bytes = Some(number(value).try_into().map_or(0, |limit: u64| limit.max(1))),
    ),
    setting(
        "segment.bytes",
        int(*TopicSettings::SEGMENT_BYTES.start() as i64),
        |it| it.segment_bytes.to_string(),
        |change, value| change.segment_bytes = Some(number(value) as u64),
    ),
    setting(
        "segment.ms",
        long(1),
        |it| it.segment_age.as_millis().to_string(),
        |change, value| {
            change.segment_age =
                Some(time(value).clamp(*TopicSettings::SEGMENT_AGE.start(), *TopicSettings::SEGMENT_AGE.end()))
        },
    ),
    setting(
        "delete.retention.ms",
        long(0),
        |it| it.tombstone_grace.as_millis().to_string(),
        |change, value| change.tombstone_grace = Some(time(value)),
    ),
    setting(
        "min.compaction.lag.ms",
        long(0),
        |it| it.compaction_delay.as_millis().to_string(),
        |change, value| change.compaction_delay = Some(time(value)),
    ),
    setting(
        "max.compaction.lag.ms",
        long(1),
        |it| show_limit(it.compaction_deadline, FOREVER),
        |change, value| change.compaction_deadline = Some(time_limit(value)),
    ),
    setting(
        "min.cleanable.dirty.ratio",
        Kind::Ratio,
        |it| format!("{:?}", f64::from(it.dirty_percent) / 100.0),
        |change, value| change.dirty_percent = value.parse().ok().map(|ratio: f64| (100.0 * ratio).round() as u32),
    ),
    setting(
        "message.timestamp.type",
        Kind::Choice(&["CreateTime", "LogAppendTime"]),
        |it| if it.append_time { "LogAppendTime" } else { "CreateTime" }.to_owned(),
        |change, value| change.append_time = Some(value == "LogAppendTime"),
    ),
    setting(
        "message.timestamp.before.max.ms",
        long(0),
        |it| show_limit(it.max_timestamp_age, FOREVER),
        |change, value| change.max_timestamp_age = Some(time_limit(value)),
    ),
    setting(
        "message.timestamp.after.max.ms",
        long(0),
        |it| show_limit(it.max_timestamp_lead, FOREVER),
        |change, value| change.max_timestamp_lead = Some(time_limit(value)),
    ),
    // A client that sizes its messages by this one must learn the limit that holds.
    Config {
        name: "max.message.bytes",
        kind: int(0),
        meaning: Meaning::Setting {
            show: |it| it.max_message_bytes.to_string(),
            set: |change, value| change.max_message_bytes = Some(number(value).clamp(1, MESSAGE_BYTES) as u64),
            most: Some(MESSAGE_BYTES),
        },
    },
    // As in Kafka, no more copies are waited for than there are.
    Config {
        name: "min.insync.replicas",
        kind: int(1),
        meaning: Meaning::Bound {
            show: majority,
            honour: |asked, it| Some(asked.min(it.replicas.into())).filter(|asked| *asked <= majority(it)),
        },
    },
    Config {
        name: "max.decompressed.message.bytes",
        kind: Kind::Int(1..=i32::MAX as i64 - 8),
        meaning: Meaning::Bound {
            show: |_| MESSAGE_BYTES,
            honour: |asked, _| (asked >= MESSAGE_BYTES).then_some(MESSAGE_BYTES),
        },
    },
    tuning(
        "compression.type",
        Kind::Choice(&["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"]),
        "producer",
    ),
    tuning("compression.gzip.level", Kind::Int(-1..=9), "-1"),
    tuning("compression.lz4.level", Kind::Int(1..=17), "9"),
    tuning("compression.zstd.level", Kind::Int(-131_072..=22), "3"),
    tuning("errors.deadletterqueue.group.enable", Kind::Boolean, "false"),
    tuning("file.delete.delay.ms", long(0), "60000"),
    tuning("flush.messages", long(1), FOREVER),
    tuning("flush.ms", long(0), FOREVER),
    tuning("follower.replication.throttled.replicas", Kind::List(&[]), ""),
    tuning("index.interval.bytes", int(0), "4096"),
    tuning("leader.replication.throttled.replicas", Kind::List(&[]), ""),
    tuning("local.retention.bytes", long(-2), "-2"),
    tuning("local.retention.ms", long(-2), "-2"),
    tuning("preallocate", Kind::Boolean, "false"),
    tuning("remote.copy.lag.bytes", long(-1), "-1"),
    tuning("remote.copy.lag.ms", long(-1), "0"),
    tuning("remote.log.copy.disable", Kind::Boolean, "false"),
    tuning("remote.log.delete.on.disable", Kind::Boolean, "false"),
    tuning("remote.storage.enable", Kind::Boolean, "false"),
    tuning("segment.index.bytes", int(4), "10485760"),
    tuning("segment.jitter.ms", long(0), "0"),
    tuning("unclean.leader.election.enable", Kind::Boolean, "false"),
];

impl Config {
    pub(super) fn named(name: &str) -> Option<&'static Self> {
        CONFIGS.iter().find(|config| config.name == name)
    }

    /// Its value for a topic with these settings, if no Kafka client has set it.
    pub(super) fn derived(&self, settings: &TopicSettings) -> String {
        match self.meaning {
            Meaning::Setting { show, .. } => show(settings),
            Meaning::Bound { show, .. } => show(settings).to_string(),
            Meaning::Tuning(default) => default.to_owned(),
        }
    }

    pub(super) fn default(&self, &TopicSettings { replicas, .. }: &TopicSettings) -> String {
        self.derived(&TopicSettings { replicas, ..TopicSettings::default() })
    }

    /// The value that a Kafka client has set, unless a change through another door has overruled it.
    pub(super) fn written<'a>(&self, topic: &'a Topic) -> Option<&'a str> {
        let value = topic.kafka_settings.get(self.name)?.as_str();
        let holds = match self.meaning {
            Meaning::Setting { set, .. } => {
                let mut change = SettingsChange::default();
                set(&mut change, value);
                topic.settings.with(change) == Ok(topic.settings)
            }
            Meaning::Bound { honour, .. } => honour(number(value), &topic.settings) == Some(number(value)),
            Meaning::Tuning(_) => true,
        };
        holds.then_some(value)
    }

    pub(super) fn value(&self, topic: &Topic) -> String {
        self.written(topic).map_or_else(|| self.derived(&topic.settings), str::to_owned)
    }

    /// Puts a normalized value into a change. Returns what is to be read back, unless it cannot be honoured.
    pub(super) fn apply(&self, value: String, settings: &TopicSettings, change: &mut SettingsChange) -> Option<String> {
        match self.meaning {
            Meaning::Setting { set, most, .. } => {
                set(change, &value);
                Some(most.map(|most| number(&value).min(most).to_string()).unwrap_or(value))
            }
            Meaning::Bound { honour, .. } => honour(number(&value), settings).map(|value| value.to_string()),
            Meaning::Tuning(_) => Some(value),
        }
    }
}

fn show_policy(settings: &TopicSettings) -> String {
    let policies = [settings.compact.then_some("compact"), settings.expires().then_some("delete")];
    Vec::from_iter(policies.into_iter().flatten()).join(",")
}

/// A topic without any policy keeps everything.
fn set_policy(change: &mut SettingsChange, value: &str) {
    let [compacts, deletes] = ["compact", "delete"].map(|policy| items(value).contains(&policy));
    (change.compact, change.expire_compacted) = (Some(compacts), Some(compacts && deletes));
    if !compacts && !deletes {
        (change.retention, change.retention_bytes) = (Some(Duration::ZERO), Some(0));
    }
}

fn majority(settings: &TopicSettings) -> i64 {
    majority_of(settings.replicas as usize) as i64
}

fn number(value: &str) -> i64 {
    value.parse().unwrap_or_default()
}

fn time(value: &str) -> Duration {
    Duration::from_millis(number(value) as u64).min(TopicSettings::LONGEST)
}

/// "No limit" is -1 or a huge number in Kafka, and 0 here. So Kafka's 0 becomes the smallest limit that there is.
fn time_limit(value: &str) -> Duration {
    Some(time(value).max(Duration::from_millis(1))).filter(|limit| *limit < TopicSettings::LONGEST).unwrap_or_default()
}

fn show_limit(limit: Duration, none: &str) -> String {
    if limit.is_zero() { none.to_owned() } else { limit.as_millis().to_string() }
}
