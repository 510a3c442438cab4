//! From what a Kafka client asks of a topic's settings to a change of them.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use tidelog_metadata::{KafkaEdit, Topic};
use tidelog_proto::SettingsChange;
use tidelog_proto::units::quoted;

use super::table::{Config, POLICY, RETENTIONS};
use super::values::{Kind, items};
use crate::refusal::{Refusal, Refused};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Set,
    Delete,
    Append,
    Subtract,
}

impl Operation {
    pub(super) fn of_code(code: i8) -> Refused<Self> {
        let known = [Self::Set, Self::Delete, Self::Append, Self::Subtract].get(code as usize).copied();
        known.ok_or_else(|| Refusal::new(ResponseError::InvalidRequest, format!("there is no operation {code}")))
    }
}

/// The change that does all this to a topic, if it can take that. Of two operations on one name, the later counts.
pub(crate) fn plan<'a>(
    topic: &Topic,
    asked: impl IntoIterator<Item = (&'a str, Operation, Option<&'a str>)>,
) -> Refused<(SettingsChange, KafkaEdit)> {
    let mut values = BTreeMap::new();
    for (name, operation, value) in asked {
        match Config::named(name) {
            Some(config) => drop(values.insert(config.name, (config, new_value(topic, config, operation, value)?))),
            None if operation == Operation::Delete => {}
            None => return Err(invalid(format!("Kafka 4 has no topic setting {}", quoted(name)))),
        }
    }
    // A retention that was not in effect comes into effect only if it is named. One that a Kafka client has set is meant.
    if values.contains_key(POLICY) {
        for config in RETENTIONS.into_iter().filter_map(Config::named) {
            if let Some(written) = config.written(topic) {
                values.entry(config.name).or_insert((config, Some(written.to_owned())));
            }
        }
    }

    let (mut change, mut kafka) = (SettingsChange::default(), KafkaEdit::default());
    // The policy goes last, since an empty one overrules any retention.
    let policy = values.remove(POLICY);
    for (config, value) in values.into_values().chain(policy) {
        let (name, is_set) = (config.name.to_owned(), value.is_some());
        let value = value.unwrap_or_else(|| config.default(&topic.settings));
        let fixed = || invalid(format!("`{name}` is {} here, and cannot be {value}", config.derived(&topic.settings)));
        let read_back = config.apply(value.clone(), &topic.settings, &mut change).ok_or_else(fixed)?;
        if is_set {
            kafka.set.insert(name, read_back);
        } else {
            kafka.removed.insert(name);
        }
    }
    topic.settings.changed(change).map(|_| (change, kafka)).map_err(|error| invalid(error.message))
}

/// `None` stands for the default.
fn new_value(topic: &Topic, config: &Config, operation: Operation, value: Option<&str>) -> Refused<Option<String>> {
    let normalize =
        |value: &str| config.kind.normalize(value).map_err(|why| invalid(format!("`{}` {why}", config.name)));
    let value = match (operation, value) {
        (Operation::Delete, _) => return Ok(None),
        (_, None) => return Err(invalid(format!("`{}` needs a value", config.name))),
        (Operation::Set, Some(value)) => return normalize(value).map(Some),
        (_, Some(_)) if !matches!(config.kind, Kind::List(_)) => {
            return Err(invalid(format!("`{}` is no list", config.name)));
        }
        // Any item may be taken away, but not any number of them.
        (_, Some(value)) => Kind::List(&[]).normalize(value).map_err(invalid)?,
    };
    let present = config.value(topic);
    let list = match operation {
        Operation::Append => format!("{present},{value}"),
        _ => Vec::from_iter(items(&present).into_iter().filter(|item| !items(&value).contains(item))).join(","),
    };
    normalize(&list).map(Some)
}

fn invalid(why: String) -> Refusal {
    Refusal::new(ResponseError::InvalidConfig, why)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tidelog_proto::{TopicId, TopicSettings};

    use super::Operation::*;
    use super::*;
    use crate::configs::table::CONFIGS;

    /// A new topic after each of these operations in turn.
    fn after(operations: &[(&str, Operation, &str)]) -> Refused<Topic> {
        let mut topic = Topic::new(TopicId(1), "orders".into(), TopicSettings::default());
        for (name, operation, value) in operations {
            let (change, kafka) = plan(&topic, [(*name, *operation, Some(*value))])?;
            topic.settings = topic.settings.changed(change).unwrap();
            kafka.apply(&mut topic.kafka_settings);
        }
        Ok(topic)
    }

    fn shown(topic: &Topic, name: &str) -> String {
        Config::named(name).unwrap().value(topic)
    }

    #[test]
    fn whatever_is_shown_can_be_set_and_changes_nothing() {
        for config in CONFIGS {
            let default = config.default(&TopicSettings::default());
            let topic = after(&[(config.name, Set, &default)]).unwrap();
            assert_eq!((topic.settings, config.written(&topic)), (TopicSettings::default(), Some(&*default)));
        }
    }

    #[test]
    fn zero_retention_keeps_nothing_and_minus_one_keeps_all() {
        let with = |name, value| after(&[(name, Set, value)]).unwrap().settings;
        assert_eq!(with("retention.ms", "0").age_limit(), Some(Duration::from_millis(1)));
        assert_eq!(with("retention.bytes", "0").size_limit(), Some(1));
        for forever in ["-1", "9223372036854775807"] {
            assert_eq!(with("retention.ms", forever).age_limit(), None);
        }
    }

    #[test]
    fn a_policy_that_gains_delete_applies_a_retention_that_was_set_and_no_other() {
        let (compact, delete) = ((POLICY, Set, "compact"), (POLICY, Append, "delete"));
        let both = after(&[compact, ("retention.ms", Set, "5000"), delete]).unwrap();
        assert_eq!((both.settings.compact, both.settings.age_limit()), (true, Some(Duration::from_secs(5))));
        assert_eq!(shown(&both, POLICY), "compact,delete");
        assert_eq!(after(&[compact, delete]).unwrap().settings.age_limit(), None);
        let neither = after(&[("retention.ms", Set, "5000"), (POLICY, Subtract, "delete")]).unwrap();
        assert_eq!((neither.settings.age_limit(), shown(&neither, POLICY)), (None, String::new()));
    }

    #[test]
    fn a_value_is_read_back_as_written_until_another_door_changes_it() {
        let mut topic = after(&[("segment.ms", Set, " 100 ")]).unwrap();
        assert_eq!((topic.settings.segment_age.as_secs(), shown(&topic, "segment.ms")), (1, "100".into()));
        topic.settings.segment_age = Duration::from_secs(60);
        assert_eq!(shown(&topic, "segment.ms"), "60000");
    }

    #[test]
    fn what_would_not_be_honoured_is_refused() {
        let refused = [
            (POLICY, Set, "compact,shred", "a list of compact and delete"),
            ("min.insync.replicas", Set, "3", "is 2 here"),
            ("max.decompressed.message.bytes", Set, "1000", "is 8388608 here"),
            ("retention.ms", Set, "-2", "must be -1 to"),
            ("retention.ms", Append, "1", "no list"),
            ("segment.bytes", Set, "10", "4096"),
            ("min.cleanable.dirty.ratio", Set, "NaN", "0 to 1"),
            ("flush", Set, "1", "no topic setting \"flush\""),
        ];
        for (name, operation, value, cause) in refused {
            assert!(after(&[(name, operation, value)]).unwrap_err().message.contains(cause), "{name}");
        }
    }
}
