//! Topic names and settings.

use std::time::Duration;

use crate::units::{format_duration, format_size, quoted};
use crate::wire::v1;
use crate::{Error, ErrorCode, Result, duration_from_wire, duration_to_wire, limits};

const SEGMENT_BYTES: std::ops::RangeInclusive<u64> = (4 << 10)..=(4 << 30);
const SEGMENT_AGE: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(365 * 24 * 3600);
const LONGEST_RETENTION: Duration = Duration::from_secs(36_500 * 24 * 3600);

/// Checks the name of a `kind` of thing, such as a topic.
pub fn check_name(kind: &str, name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=limits::NAME_BYTES).contains(&name.len()) && name.bytes().all(allowed) && name != "." && name != ".." {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{} is not a valid {kind} name: use 1 to {} of A-Z a-z 0-9 . _ - (but not \".\" or \"..\")",
        quoted(name),
        limits::NAME_BYTES
    )))
}

/// How a topic is stored. The fields are described in `topics.proto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "described once, in the API reference")]
pub struct TopicSettings {
    pub partitions: u32,
    pub replicas: u32,
    /// Zero means forever.
    pub retention: Duration,
    /// Zero means no limit.
    pub retention_bytes: u64,
    pub compact: bool,
    pub segment_bytes: u64,
    pub segment_age: Duration,
    pub tombstone_grace: Duration,
    pub drop_settled: bool,
}

impl Default for TopicSettings {
    fn default() -> Self {
        Self {
            partitions: 1,
            replicas: 3,
            retention: Duration::from_secs(7 * 24 * 3600),
            retention_bytes: 0,
            compact: false,
            segment_bytes: 256 << 20,
            segment_age: Duration::from_secs(3600),
            tombstone_grace: Duration::from_secs(24 * 3600),
            drop_settled: false,
        }
    }
}

/// The settings that a request names. The others keep their default or current value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "described once, in the API reference")]
pub struct SettingsChange {
    pub partitions: Option<u32>,
    pub replicas: Option<u32>,
    pub retention: Option<Duration>,
    pub retention_bytes: Option<u64>,
    pub compact: Option<bool>,
    pub segment_bytes: Option<u64>,
    pub segment_age: Option<Duration>,
    pub tombstone_grace: Option<Duration>,
    pub drop_settled: Option<bool>,
}

impl TopicSettings {
    /// These defaults overridden by `change`, if the result is valid.
    pub fn with(self, change: SettingsChange) -> Result<Self> {
        let settings = Self {
            partitions: change.partitions.unwrap_or(self.partitions),
            replicas: change.replicas.unwrap_or(self.replicas),
            retention: change.retention.unwrap_or(self.retention),
            retention_bytes: change.retention_bytes.unwrap_or(self.retention_bytes),
            compact: change.compact.unwrap_or(self.compact),
            segment_bytes: change.segment_bytes.unwrap_or(self.segment_bytes),
            segment_age: change.segment_age.unwrap_or(self.segment_age),
            tombstone_grace: change.tombstone_grace.unwrap_or(self.tombstone_grace),
            drop_settled: change.drop_settled.unwrap_or(self.drop_settled),
        };
        settings.problem().map_or(Ok(settings), |problem| Err(Error::invalid(problem)))
    }

    /// An existing topic's settings after `change`, if the result is valid and the topic can get there.
    pub fn changed(self, change: SettingsChange) -> Result<Self> {
        // Ending compaction must not bring back a retention that was not shown.
        let changed = if change.compact == Some(false) { self.in_effect() } else { self }.with(change)?;
        let conflict = if changed.partitions < self.partitions {
            format!("the topic has {} partitions, and their number can only grow", self.partitions)
        } else if changed.partitions > self.partitions && (self.compact || changed.compact) {
            "a compacted topic cannot grow, because a tombstone would miss its key's old partition".to_owned()
        } else {
            return Ok(changed);
        };
        Err(Error::new(ErrorCode::Conflict, conflict))
    }

    /// The settings as they apply, and so as the native doors show them: a compacted topic has neither kind of retention.
    #[must_use]
    pub fn in_effect(self) -> Self {
        Self {
            retention: self.age_limit().unwrap_or_default(),
            retention_bytes: self.size_limit().unwrap_or(0),
            ..self
        }
    }

    /// How long a message is kept at least, if there is a limit. A compacted topic has none.
    pub fn age_limit(&self) -> Option<Duration> {
        Some(self.retention).filter(|limit| !limit.is_zero() && !self.compact)
    }

    /// How many of its newest bytes a partition keeps, if there is a limit. A compacted topic has none.
    pub fn size_limit(&self) -> Option<u64> {
        Some(self.retention_bytes).filter(|&limit| limit > 0 && !self.compact)
    }

    /// The age at which a segment is sealed. Retention removes whole segments, so none stays open for longer than that.
    pub fn roll_age(&self) -> Duration {
        self.age_limit().map_or(self.segment_age, |limit| limit.clamp(*SEGMENT_AGE.start(), self.segment_age))
    }

    /// The size at which a segment is sealed: small enough that a partition stays near its size limit.
    pub fn roll_bytes(&self) -> u64 {
        self.size_limit()
            .map_or(self.segment_bytes, |limit| (limit / 4).clamp(*SEGMENT_BYTES.start(), self.segment_bytes))
    }

    fn problem(&self) -> Option<String> {
        Some(if !(1..=limits::PARTITIONS).contains(&self.partitions) {
            format!("`partitions` must be 1 to {}, not {}", limits::PARTITIONS, self.partitions)
        } else if ![1, 3, 5].contains(&self.replicas) {
            format!("`replicas` must be 1, 3 or 5, not {}", self.replicas)
        } else if self.retention > LONGEST_RETENTION {
            format!("`retention` must be at most {}; 0s keeps messages forever", format_duration(LONGEST_RETENTION))
        } else if self.drop_settled && self.compact {
            "`drop_settled` does not go with `compact`, which keeps each key's last value".to_owned()
        } else if self.tombstone_grace > LONGEST_RETENTION {
            format!("`tombstone_grace` must be at most {}", format_duration(LONGEST_RETENTION))
        } else if !SEGMENT_BYTES.contains(&self.segment_bytes) {
            let [least, most] = [*SEGMENT_BYTES.start(), *SEGMENT_BYTES.end()].map(format_size);
            format!("`segment_bytes` must be {least} to {most}, not {}", format_size(self.segment_bytes))
        } else if !SEGMENT_AGE.contains(&self.segment_age) {
            let [least, most] = [*SEGMENT_AGE.start(), *SEGMENT_AGE.end()].map(format_duration);
            format!("`segment_age` must be {least} to {most}, not {}", format_duration(self.segment_age))
        } else {
            return None;
        })
    }
}

impl From<TopicSettings> for SettingsChange {
    fn from(settings: TopicSettings) -> Self {
        Self {
            partitions: Some(settings.partitions),
            replicas: Some(settings.replicas),
            retention: Some(settings.retention),
            retention_bytes: Some(settings.retention_bytes),
            compact: Some(settings.compact),
            segment_bytes: Some(settings.segment_bytes),
            segment_age: Some(settings.segment_age),
            tombstone_grace: Some(settings.tombstone_grace),
            drop_settled: Some(settings.drop_settled),
        }
    }
}

impl From<SettingsChange> for v1::TopicSettings {
    fn from(change: SettingsChange) -> Self {
        Self {
            partitions: change.partitions,
            replicas: change.replicas,
            retention: change.retention.map(duration_to_wire),
            retention_bytes: change.retention_bytes,
            compact: change.compact,
            segment_bytes: change.segment_bytes,
            segment_age: change.segment_age.map(duration_to_wire),
            tombstone_grace: change.tombstone_grace.map(duration_to_wire),
            drop_settled: change.drop_settled,
        }
    }
}

impl TryFrom<v1::TopicSettings> for SettingsChange {
    type Error = Error;

    fn try_from(wire: v1::TopicSettings) -> Result<Self> {
        Ok(Self {
            partitions: wire.partitions,
            replicas: wire.replicas,
            retention: wire.retention.map(|duration| duration_from_wire("retention", duration)).transpose()?,
            retention_bytes: wire.retention_bytes,
            compact: wire.compact,
            segment_bytes: wire.segment_bytes,
            segment_age: wire.segment_age.map(|duration| duration_from_wire("segment_age", duration)).transpose()?,
            drop_settled: wire.drop_settled,
            tombstone_grace: wire
                .tombstone_grace
                .map(|grace| duration_from_wire("tombstone_grace", grace))
                .transpose()?,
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
    fn names_are_safe_in_paths_and_urls() {
        for good in ["orders", "A.b_c-9", "...", &"x".repeat(249)] {
            assert_eq!(check_name("topic", good), Ok(()));
        }
        for bad in ["", ".", "..", "a/b", "a b", "café", "a\n", &"x".repeat(250)] {
            assert_eq!(check_name("topic", bad).unwrap_err().code, ErrorCode::InvalidArgument, "{bad}");
        }
    }

    #[test]
    fn a_compacted_topic_has_no_retention_and_gets_none_back_unasked() {
        let compacted = TopicSettings { compact: true, retention_bytes: 1 << 30, ..TopicSettings::default() };
        let limits = |settings: TopicSettings| (settings.retention.as_secs(), settings.retention_bytes);
        assert_eq!(limits(compacted.in_effect()), (0, 0));
        let plain = SettingsChange { compact: Some(false), ..SettingsChange::default() };
        assert_eq!(limits(compacted.changed(plain).unwrap()), (0, 0));
        let named = SettingsChange { retention: Some(Duration::from_secs(60)), ..plain };
        assert_eq!(limits(compacted.changed(named).unwrap()), (60, 0));
    }

    #[test]
    fn partitions_only_grow_and_never_under_compaction() {
        let partitions = |count| SettingsChange { partitions: Some(count), ..SettingsChange::default() };
        let three = TopicSettings::default().with(partitions(3)).unwrap();
        assert_eq!(three.changed(partitions(8)).unwrap().partitions, 8);
        assert_eq!(three.changed(partitions(2)).unwrap_err().code, ErrorCode::Conflict);
        assert_eq!(three.changed(partitions(10_001)).unwrap_err().code, ErrorCode::InvalidArgument);
        let compacted = TopicSettings { compact: true, ..three };
        assert_eq!(compacted.changed(partitions(4)).unwrap_err().code, ErrorCode::Conflict);
    }
}
