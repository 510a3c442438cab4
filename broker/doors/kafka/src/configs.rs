//! Kafka's names for a topic's settings. One that Tidelog would not honour is refused, and never ignored.

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{DescribeConfigsResourceResult, DescribeConfigsResult};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_metadata::majority_of;
use tidelog_proto::units::quoted;
use tidelog_proto::{SettingsChange, TopicSettings, limits};

use super::refusal::{self, Refusal, Refused};
use super::view::View;
use super::{Door, text, topics};

/// Kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;

/// Where a value comes from.
const SET_FOR_TOPIC: i8 = 1;
const SET_FOR_BROKER: i8 = 4;
const DEFAULT: i8 = 5;

/// What an incremental change does.
const SET: i8 = 0;
const DELETE: i8 = 1;

struct Config {
    name: &'static str,
    show: fn(&TopicSettings) -> String,
    access: Access,
}

enum Access {
    /// The values that it takes, in words, and what puts one of them into a change.
    Settable(&'static str, fn(&mut SettingsChange, &str) -> Option<()>),
    /// It may be set only to the value that it has.
    Fixed,
    /// It may be set to a number that the value satisfies.
    AtLeast,
}

const CONFIGS: &[Config] = &[
    Config {
        name: "cleanup.policy",
        show: |settings| if settings.compact { "compact" } else { "delete" }.to_owned(),
        access: Access::Settable("delete or compact, not both", |change, value| {
            put(&mut change.compact, ["delete", "compact"].contains(&value).then(|| value == "compact"))
        }),
    },
    Config {
        name: "retention.ms",
        show: |settings| show_limit(settings.retention.as_millis() as u64),
        access: Access::Settable("milliseconds, or -1", |change, value| {
            // Kafka's users also write "forever" as the largest number there is.
            let forever = |millis| if millis == i64::MAX as u64 { 0 } else { millis };
            put(&mut change.retention, read_limit(value).map(forever).map(Duration::from_millis))
        }),
    },
    Config {
        name: "retention.bytes",
        show: |settings| show_limit(settings.retention_bytes),
        access: Access::Settable("bytes, or -1", |change, value| put(&mut change.retention_bytes, read_limit(value))),
    },
    Config {
        name: "segment.bytes",
        show: |settings| settings.segment_bytes.to_string(),
        access: Access::Settable("bytes", |change, value| put(&mut change.segment_bytes, value.parse().ok())),
    },
    Config {
        name: "segment.ms",
        show: |settings| settings.segment_age.as_millis().to_string(),
        access: Access::Settable("milliseconds", |change, value| put(&mut change.segment_age, read_millis(value))),
    },
    Config {
        name: "delete.retention.ms",
        show: |settings| settings.tombstone_grace.as_millis().to_string(),
        access: Access::Settable("milliseconds", |change, value| put(&mut change.tombstone_grace, read_millis(value))),
    },
    Config {
        name: "min.insync.replicas",
        show: |settings| majority_of(settings.replicas as usize).to_string(),
        access: Access::AtLeast,
    },
    Config { name: "max.message.bytes", show: |_| limits::MESSAGE_BYTES.to_string(), access: Access::AtLeast },
    Config { name: "compression.type", show: |_| "producer".to_owned(), access: Access::Fixed },
    Config { name: "message.timestamp.type", show: |_| "CreateTime".to_owned(), access: Access::Fixed },
    Config { name: "unclean.leader.election.enable", show: |_| "false".to_owned(), access: Access::Fixed },
];

fn put<T>(field: &mut Option<T>, value: Option<T>) -> Option<()> {
    *field = Some(value?);
    Some(())
}

/// "No limit" is -1 in Kafka and 0 here, so Kafka's 0 becomes the smallest limit that there is.
fn read_limit(value: &str) -> Option<u64> {
    if value == "-1" { Some(0) } else { value.parse().ok().map(|limit: u64| limit.max(1)) }
}

fn show_limit(limit: u64) -> String {
    if limit == 0 { "-1".to_owned() } else { limit.to_string() }
}

fn read_millis(value: &str) -> Option<Duration> {
    value.parse().ok().map(Duration::from_millis)
}

/// `change` with `values` on top, if a topic with `settings` can take that. No value stands for the default.
pub(super) fn change<'a>(
    settings: TopicSettings,
    mut change: SettingsChange,
    values: impl Iterator<Item = (&'a str, Option<&'a str>)>,
) -> Refused<SettingsChange> {
    let invalid = |why: String| Refusal::new(ResponseError::InvalidConfig, why);
    for (name, value) in values {
        let config = CONFIGS.iter().find(|config| config.name == name).ok_or_else(|| {
            let known: Vec<_> = CONFIGS.iter().map(|config| config.name).collect();
            invalid(format!("Tidelog has no setting {}; it has {}", quoted(name), known.join(", ")))
        })?;
        let (default, present) = ((config.show)(&defaults(settings)), (config.show)(&settings));
        let value = value.map_or(&*default, str::trim);
        let number = |text: &str| text.parse::<u64>().ok();
        let wanted = match config.access {
            Access::Settable(wanted, set) => set(&mut change, value).is_none().then(|| wanted.to_owned()),
            Access::Fixed => (value != present).then_some(present),
            Access::AtLeast if number(value).is_some_and(|asked| Some(asked) <= number(&present)) => None,
            Access::AtLeast => Some(format!("at most {present}")),
        };
        if let Some(wanted) = wanted {
            return Err(invalid(format!("`{name}` must be {wanted}; it is given as {}", quoted(value))));
        }
    }
    settings.changed(change).map(|_| change).map_err(|error| invalid(error.message))
}

fn defaults(TopicSettings { partitions, replicas, .. }: TopicSettings) -> TopicSettings {
    TopicSettings { partitions, replicas, ..TopicSettings::default() }
}

pub(super) async fn describe(door: &Door, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let view = door.latest_view(Use::See).await;
    let results = request.resources.into_iter().map(|resource| {
        let configs = describe_one(door, &view, &resource);
        DescribeConfigsResult::default()
            .with_error_code(refusal::code(&configs))
            .with_error_message(refusal::message(&configs))
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
            .with_configs(configs.unwrap_or_default())
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

fn describe_one(
    door: &Door,
    view: &View,
    resource: &DescribeConfigsResource,
) -> Refused<Vec<DescribeConfigsResourceResult>> {
    let entry = |name: &'static str, value: String, source, read_only| {
        let entry = DescribeConfigsResourceResult::default().with_name(name.into()).with_value(Some(text(value)));
        entry.with_config_source(source).with_read_only(read_only)
    };
    let mut entries: Vec<_> = match resource.resource_type {
        TOPIC => {
            let settings = view.topic(&resource.resource_name)?.settings;
            let entries = CONFIGS.iter().map(|config| {
                let value = (config.show)(&settings);
                let source = if value == (config.show)(&defaults(settings)) { DEFAULT } else { SET_FOR_TOPIC };
                entry(config.name, value, source, !matches!(config.access, Access::Settable(..)))
            });
            entries.collect()
        }
        BROKER => [
            ("auto.create.topics.enable", door.services.topics.creates_on_publish.to_string()),
            ("default.replication.factor", door.services.topics.default_replicas.to_string()),
            ("num.partitions", TopicSettings::default().partitions.to_string()),
            ("message.max.bytes", limits::MESSAGE_BYTES.to_string()),
        ]
        .map(|(name, value)| entry(name, value, SET_FOR_BROKER, true))
        .into(),
        _ => return Err(Refusal::new(ResponseError::InvalidRequest, "only topics and brokers have settings")),
    };
    if let Some(names) = resource.configuration_keys.as_ref().filter(|names| !names.is_empty()) {
        entries.retain(|entry| names.contains(&entry.name));
    }
    Ok(entries)
}

/// AlterConfigs: what it does not name goes back to its default.
pub(super) async fn replace(door: &Door, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let mut results = Vec::new();
    for resource in request.resources {
        let named = resource.configs.iter().map(|config| (config.name.as_str(), config.value.as_deref()));
        let values = CONFIGS.iter().map(|config| (config.name, None)).chain(named).collect();
        let done =
            apply(door, (resource.resource_type, &resource.resource_name), Ok(values), request.validate_only).await;
        let result = alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(refusal::code(&done))
            .with_error_message(refusal::message(&done));
        results.push(result.with_resource_type(resource.resource_type).with_resource_name(resource.resource_name));
    }
    AlterConfigsResponse::default().with_responses(results)
}

/// IncrementalAlterConfigs: what it does not name stays.
pub(super) async fn alter(door: &Door, request: IncrementalAlterConfigsRequest) -> IncrementalAlterConfigsResponse {
    let mut results = Vec::new();
    for resource in request.resources {
        let values = resource.configs.iter().map(|config| match (config.config_operation, config.value.as_deref()) {
            (SET, Some(value)) => Ok((config.name.as_str(), Some(value))),
            (DELETE, _) => Ok((config.name.as_str(), None)),
            _ => Err(Refusal::new(ResponseError::InvalidConfig, "no setting is a list; set a value, or delete it")),
        });
        let values = values.collect();
        let done = apply(door, (resource.resource_type, &resource.resource_name), values, request.validate_only).await;
        let result = incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(refusal::code(&done))
            .with_error_message(refusal::message(&done));
        results.push(result.with_resource_type(resource.resource_type).with_resource_name(resource.resource_name));
    }
    IncrementalAlterConfigsResponse::default().with_responses(results)
}

async fn apply(
    door: &Door,
    (kind, name): (i8, &str),
    values: Refused<Vec<(&str, Option<&str>)>>,
    validate_only: bool,
) -> Refused<()> {
    if kind != TOPIC {
        return Err(Refusal::new(ResponseError::InvalidRequest, "only a topic's settings can be changed"));
    }
    door.caller.precheck(rules::ALTER_TOPIC.on(name))?;
    let settings = door.latest_view(Use::See).await.topic(name)?.settings;
    let change = change(settings, SettingsChange::default(), values?.into_iter())?;
    if !validate_only {
        door.services.topics.update(&door.caller, name, change).await.map_err(topics::unless_final)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Refused<TopicSettings> {
        let settings = TopicSettings::default();
        let change = change(settings, SettingsChange::default(), [(name, Some(value))].into_iter())?;
        Ok(settings.with(change).unwrap())
    }

    #[test]
    fn whatever_is_shown_can_be_set() {
        for config in CONFIGS {
            assert_eq!(with(config.name, &(config.show)(&TopicSettings::default())), Ok(TopicSettings::default()));
        }
    }

    #[test]
    fn zero_retention_keeps_nothing_and_minus_one_keeps_all() {
        assert_eq!(with("retention.ms", "0").unwrap().age_limit(), Some(Duration::from_millis(1)));
        assert_eq!(with("retention.bytes", "0").unwrap().size_limit(), Some(1));
        for forever in [-1, i64::MAX] {
            assert_eq!(with("retention.ms", &forever.to_string()).unwrap().age_limit(), None);
        }
    }

    #[test]
    fn what_would_not_be_honoured_is_refused() {
        let refused = [
            ("cleanup.policy", "compact,delete", "not both"),
            ("min.insync.replicas", "3", "at most 2"),
            ("message.timestamp.type", "LogAppendTime", "must be CreateTime"),
            ("retention.ms", "-2", "milliseconds"),
            ("segment.bytes", "10", "4 KiB"),
            ("flush.ms", "1", "no setting \"flush.ms\""),
        ];
        for (name, value, cause) in refused {
            assert!(with(name, value).unwrap_err().message.contains(cause), "{name}");
        }
    }
}
