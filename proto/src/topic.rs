//! A topic's settings.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::units::{format_duration, format_size};
use crate::wire::v1;
use crate::{Error, ErrorCode, Result, Timestamp, duration_from_wire, duration_to_wire, limits};

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);

/// The value of one setting.
trait Setting: Copy {
    type Wire;

    fn to_wire(self) -> Self::Wire;
    fn from_wire(name: &str, wire: Self::Wire) -> Result<Self>;
    fn show(self) -> String;
}

macro_rules! kinds_of_setting {
    ($($kind:ty as $wire:ty: $to_wire:expr, $from_wire:expr, $show:expr;)*) => {$(
        impl Setting for $kind {
            type Wire = $wire;

            fn to_wire(self) -> $wire {
                $to_wire(self)
            }

            fn from_wire(name: &str, wire: $wire) -> Result<Self> {
                $from_wire(name, wire)
            }

            fn show(self) -> String {
                $show(self)
            }
        }
    )*};
}

kinds_of_setting! {
    bool as bool: |it| it, |_, wire| Ok(wire), |it: bool| it.to_string();
    u32 as u32: |it| it, |_, wire| Ok(wire), |it: u32| it.to_string();
    u64 as u64: |it| it, |_, wire| Ok(wire), format_size;
    Duration as prost_types::Duration: duration_to_wire, duration_from_wire, format_duration;
}

/// Makes all that has to name every setting from one list of them, with their defaults.
macro_rules! settings {
    ($($name:ident: $kind:ty = $default:expr,)*) => {
        /// How a topic is stored. The fields are described in `topics.proto`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(missing_docs, reason = "described once, in the API reference")]
        pub struct TopicSettings {
            $(pub $name: $kind,)*
        }

        /// The settings that a request names. The others keep their default or current value.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[expect(missing_docs, reason = "described once, in the API reference")]
        pub struct SettingsChange {
            $(pub $name: Option<$kind>,)*
        }

        impl Default for TopicSettings {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl TopicSettings {
            /// These defaults overridden by `change`, if the result is valid.
            pub fn with(self, change: SettingsChange) -> Result<Self> {
                let settings = Self { $($name: change.$name.unwrap_or(self.$name),)* };
                settings.problem().map_or(Ok(settings), |problem| Err(Error::invalid(problem)))
            }

            /// The settings in which `other` differs: the name of each, its value here and its value there.
            pub fn differences(&self, other: &Self) -> Vec<(&'static str, String, String)> {
                let all = [$((self.$name != other.$name).then(|| (stringify!($name), self.$name.show(), other.$name.show())),)*];
                all.into_iter().flatten().collect()
            }
        }

        impl From<TopicSettings> for SettingsChange {
            fn from(settings: TopicSettings) -> Self {
                Self { $($name: Some(settings.$name),)* }
            }
        }

        impl From<SettingsChange> for v1::TopicSettings {
            fn from(change: SettingsChange) -> Self {
                Self { $($name: change.$name.map(Setting::to_wire),)* }
            }
        }

        impl TryFrom<v1::TopicSettings> for SettingsChange {
            type Error = Error;

            fn try_from(wire: v1::TopicSettings) -> Result<Self> {
                Ok(Self { $($name: wire.$name.map(|it| Setting::from_wire(stringify!($name), it)).transpose()?,)* })
            }
        }
    };
}

settings! {
    partitions: u32 = 1,
    replicas: u32 = 3,
    retention: Duration = 7 * DAY,
    retention_bytes: u64 = 0,
    compact: bool = false,
    segment_bytes: u64 = 256 << 20,
    segment_age: Duration = HOUR,
    tombstone_grace: Duration = DAY,
    drop_settled: bool = false,
    expire_compacted: bool = false,
    compaction_delay: Duration = Duration::ZERO,
    compaction_deadline: Duration = Duration::ZERO,
    dirty_percent: u32 = 50,
    append_time: bool = false,
    max_timestamp_age: Duration = Duration::ZERO,
    max_timestamp_lead: Duration = Duration::ZERO,
    max_message_bytes: u64 = limits::MESSAGE_BYTES as u64,
}

impl TopicSettings {
    /// What `segment_bytes` may be.
    pub const SEGMENT_BYTES: RangeInclusive<u64> = (4 << 10)..=(4 << 30);

    /// What `segment_age` may be.
    pub const SEGMENT_AGE: RangeInclusive<Duration> = Duration::from_secs(1)..=DAY.saturating_mul(365);

    /// The limit of every other duration.
    pub const LONGEST: Duration = DAY.saturating_mul(36_500);

    /// An existing topic's settings after `change`, if the result is valid and the topic can get there.
    pub fn changed(self, change: SettingsChange) -> Result<Self> {
        // Neither may bring back a retention that was not shown.
        let starts_retention = change.compact == Some(false) || change.expire_compacted == Some(true);
        let changed = if starts_retention { self.in_effect() } else { self }.with(change)?;
        if changed.partitions < self.partitions {
            let why = format!("the topic has {} partitions, and their number can only grow", self.partitions);
            return Err(Error::new(ErrorCode::Conflict, why));
        }
        Ok(changed)
    }

    /// Whether the first release knows all that these ask for. It would drop the other settings.
    pub fn fit_format_1(&self) -> bool {
        Self::default().with(self.in_format_1()) == Ok(*self)
    }

    /// The stored form, which has the later settings only if one of them is in use.
    pub fn to_stored(self) -> v1::TopicSettings {
        if self.fit_format_1() { self.in_format_1().into() } else { self.into() }
    }

    /// Those that the first release has.
    pub fn in_format_1(self) -> SettingsChange {
        let SettingsChange { partitions, replicas, retention, retention_bytes, compact, segment_bytes, .. } =
            self.into();
        let SettingsChange { segment_age, tombstone_grace, drop_settled, .. } = self.into();
        let first =
            SettingsChange { partitions, replicas, retention, retention_bytes, compact, ..SettingsChange::default() };
        SettingsChange { segment_bytes, segment_age, tombstone_grace, drop_settled, ..first }
    }

    /// Whether retention applies, and the oldest messages may be deleted.
    pub fn expires(&self) -> bool {
        !self.compact || self.expire_compacted
    }

    /// The settings as they apply, and so as the native doors show them.
    #[must_use]
    pub fn in_effect(self) -> Self {
        Self {
            retention: self.age_limit().unwrap_or_default(),
            retention_bytes: self.size_limit().unwrap_or(0),
            ..self
        }
    }

    /// How long a message is kept at least, if there is a limit.
    pub fn age_limit(&self) -> Option<Duration> {
        Some(self.retention).filter(|limit| !limit.is_zero() && self.expires())
    }

    /// How many of its newest bytes a partition keeps, if there is a limit.
    pub fn size_limit(&self) -> Option<u64> {
        Some(self.retention_bytes).filter(|&limit| limit > 0 && self.expires())
    }

    /// The age at which a segment is sealed. Retention and compaction take only sealed ones, so none stays open for longer
    /// than they may wait.
    pub fn roll_age(&self) -> Duration {
        let limits = [self.age_limit(), self.compacts_within()].into_iter().flatten();
        limits.fold(self.segment_age, Duration::min).max(*Self::SEGMENT_AGE.start())
    }

    /// The size at which a segment is sealed: small enough that a partition stays near its size limit.
    pub fn roll_bytes(&self) -> u64 {
        self.size_limit()
            .map_or(self.segment_bytes, |limit| (limit / 4).clamp(*Self::SEGMENT_BYTES.start(), self.segment_bytes))
    }

    /// How soon a message is due for compaction however little is new, if there is a deadline.
    pub fn compacts_within(&self) -> Option<Duration> {
        Some(self.compaction_deadline).filter(|deadline| self.compact && !deadline.is_zero())
    }

    /// Refuses a message of this size if the topic takes none so large.
    pub fn check_size(&self, size_bytes: usize) -> Result<()> {
        if size_bytes as u64 <= self.max_message_bytes {
            return Ok(());
        }
        let most = self.max_message_bytes;
        Err(Error::too_large(format!("it has {size_bytes} bytes, and the topic's `max_message_bytes` is {most}")))
    }

    /// Refuses a producer's timestamp that is too far from `now`.
    pub fn check_timestamp(&self, timestamp: Timestamp, now: Timestamp) -> Result<()> {
        let bounds = [
            (now.since(timestamp), "old", "max_timestamp_age", self.max_timestamp_age),
            (timestamp.since(now), "ahead", "max_timestamp_lead", self.max_timestamp_lead),
        ];
        let broken = bounds.into_iter().find(|(by, .., most)| !self.append_time && !most.is_zero() && by > most);
        let Some((by, way, name, most)) = broken else { return Ok(()) };
        let (by, most) = (format_duration(by), format_duration(most));
        let why = format!("the timestamp {} is {by} {way}, and the topic's `{name}` is {most}", timestamp.0);
        Err(Error::new(ErrorCode::InvalidTimestamp, why))
    }

    fn problem(&self) -> Option<String> {
        let durations = [
            ("tombstone_grace", self.tombstone_grace),
            ("compaction_delay", self.compaction_delay),
            ("compaction_deadline", self.compaction_deadline),
            ("max_timestamp_age", self.max_timestamp_age),
            ("max_timestamp_lead", self.max_timestamp_lead),
        ];
        Some(if !(1..=limits::PARTITIONS).contains(&self.partitions) {
            format!("`partitions` must be 1 to {}, not {}", limits::PARTITIONS, self.partitions)
        } else if ![1, 3, 5].contains(&self.replicas) {
            format!("`replicas` must be 1, 3 or 5, not {}", self.replicas)
        } else if self.retention > Self::LONGEST {
            format!("`retention` must be at most {}; 0s keeps messages forever", format_duration(Self::LONGEST))
        } else if self.drop_settled && self.compact {
            "`drop_settled` does not go with `compact`, which keeps each key's last value".to_owned()
        } else if let Some((name, _)) = durations.iter().find(|(_, duration)| *duration > Self::LONGEST) {
            format!("`{name}` must be at most {}", format_duration(Self::LONGEST))
        } else if !self.compaction_deadline.is_zero() && self.compaction_deadline < self.compaction_delay {
            "`compaction_deadline` must not be shorter than `compaction_delay`".to_owned()
        } else if self.dirty_percent > 100 {
            format!("`dirty_percent` must be 0 to 100, not {}", self.dirty_percent)
        } else if !(1..=limits::MESSAGE_BYTES as u64).contains(&self.max_message_bytes) {
            format!("`max_message_bytes` must be 1 to {}, not {}", limits::MESSAGE_BYTES, self.max_message_bytes)
        } else if !Self::SEGMENT_BYTES.contains(&self.segment_bytes) {
            let [least, most] = [*Self::SEGMENT_BYTES.start(), *Self::SEGMENT_BYTES.end()].map(format_size);
            format!("`segment_bytes` must be {least} to {most}, not {}", format_size(self.segment_bytes))
        } else if !Self::SEGMENT_AGE.contains(&self.segment_age) {
            let [least, most] = [*Self::SEGMENT_AGE.start(), *Self::SEGMENT_AGE.end()].map(format_duration);
            format!("`segment_age` must be {least} to {most}, not {}", format_duration(self.segment_age))
        } else {
            return None;
        })
    }
}

impl From<TopicSettings> for v1::TopicSettings {
    fn from(settings: TopicSettings) -> Self {
        SettingsChange::from(settings).into()
    }
}

impl TryFrom<v1::TopicSettings> for TopicSettings {
    type Error = Error;

    fn try_from(wire: v1::TopicSettings) -> Result<Self> {
        Self::default().with(wire.try_into()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compacted_topic_has_no_retention_and_gets_none_back_unasked() {
        let compacted = TopicSettings { compact: true, retention_bytes: 1 << 30, ..TopicSettings::default() };
        let limits = |settings: TopicSettings| (settings.retention.as_secs(), settings.retention_bytes);
        assert_eq!(limits(compacted.in_effect()), (0, 0));
        let plain = SettingsChange { compact: Some(false), ..SettingsChange::default() };
        assert_eq!(limits(compacted.changed(plain).unwrap()), (0, 0));
        let named = SettingsChange { retention: Some(Duration::from_secs(60)), ..plain };
        assert_eq!(limits(compacted.changed(named).unwrap()), (60, 0));
        let expiring = SettingsChange { expire_compacted: Some(true), ..SettingsChange::default() };
        assert_eq!(limits(compacted.changed(expiring).unwrap()), (0, 0));
        assert_eq!(limits(compacted.with(expiring).unwrap().in_effect()), (604_800, 1 << 30));
    }

    #[test]
    fn partitions_only_grow() {
        let partitions = |count| SettingsChange { partitions: Some(count), ..SettingsChange::default() };
        let three = TopicSettings::default().with(partitions(3)).unwrap();
        assert_eq!(three.changed(partitions(8)).unwrap().partitions, 8);
        assert_eq!(three.changed(partitions(2)).unwrap_err().code, ErrorCode::Conflict);
        assert_eq!(three.changed(partitions(10_001)).unwrap_err().code, ErrorCode::InvalidArgument);
    }

    #[test]
    fn a_timestamp_may_lie_on_its_bound_and_counts_for_nothing_under_append_time() {
        let (max_timestamp_age, max_timestamp_lead) = (Duration::from_millis(10), Duration::from_millis(5));
        let bounded = TopicSettings { max_timestamp_age, max_timestamp_lead, ..TopicSettings::default() };
        let taken =
            |it: TopicSettings| [89, 90, 105, 106].map(|at| it.check_timestamp(Timestamp(at), Timestamp(100)).is_ok());
        assert_eq!(taken(bounded), [false, true, true, false]);
        assert_eq!(taken(TopicSettings { append_time: true, ..bounded }), [true; 4]);
        assert_eq!(taken(TopicSettings::default()), [true; 4]);
    }
}
