//! Settings by Kafka's names. Each that a client sets is honoured, only read back or refused, and never ignored.

pub(super) mod edit;
pub(super) mod group;
mod table;
mod values;

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult as Entry, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, BrokerId, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, ListConfigResourcesRequest,
    ListConfigResourcesResponse, alter_configs_response, incremental_alter_configs_response,
};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_broker_engine::services::subscriptions::sharing::ShareGroups;
use tidelog_metadata::Topic;
use tidelog_proto::{ErrorCode, check_group_name};

use self::edit::Operation;
use self::table::{CONFIGS, Config};
use self::values::{Kind, int};
use super::groups;
use super::refusal::{self, Refusal, Refused};
use super::view::{Named, View};
use super::{Door, brokers, metadata, text, topics};

/// Kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

/// Where a value comes from.
const SET_FOR_TOPIC: i8 = 1;
const SET_FOR_BROKER: i8 = 4;
const DEFAULT: i8 = 5;
const SET_FOR_GROUP: i8 = 8;

/// The broker's settings that are the defaults of a topic's.
const TOPIC_DEFAULTS: [(&str, &str); 10] = [
    ("compression.type", "compression.type"),
    ("log.cleaner.delete.retention.ms", "delete.retention.ms"),
    ("log.cleanup.policy", "cleanup.policy"),
    ("log.message.timestamp.type", "message.timestamp.type"),
    ("log.retention.bytes", "retention.bytes"),
    ("log.retention.ms", "retention.ms"),
    ("log.roll.ms", "segment.ms"),
    ("log.segment.bytes", "segment.bytes"),
    ("message.max.bytes", "max.message.bytes"),
    ("min.insync.replicas", "min.insync.replicas"),
];

fn entry(name: &'static str, kind: &Kind, value: impl ToString, source: i8) -> Entry {
    let entry = Entry::default().with_name(name.into()).with_value(Some(text(value)));
    entry.with_config_source(source).with_config_type(kind.code()).with_documentation(None)
}

/// All settings of a topic.
pub(super) fn of_topic(topic: &Topic) -> impl Iterator<Item = Entry> {
    CONFIGS.iter().map(|config| {
        let value = config.value(topic);
        let is_set = config.written(topic).is_some() || value != config.default(&topic.settings);
        entry(config.name, &config.kind, value, if is_set { SET_FOR_TOPIC } else { DEFAULT })
    })
}

fn of_broker(door: &Door) -> Vec<Entry> {
    let (topics, defaults) = (&door.services.topics, door.services.topics.defaults());
    let own = [
        entry("auto.create.topics.enable", &Kind::Boolean, topics.creates_on_publish, SET_FOR_BROKER),
        entry("default.replication.factor", &int(1), defaults.replicas, SET_FOR_BROKER),
        entry("delete.topic.enable", &Kind::Boolean, true, DEFAULT),
        entry("num.partitions", &int(1), defaults.partitions, SET_FOR_BROKER),
    ];
    let for_topics = TOPIC_DEFAULTS.iter().filter_map(|(name, of_topic)| {
        Config::named(of_topic).map(|config| entry(name, &config.kind, config.derived(&defaults), DEFAULT))
    });
    own.into_iter().chain(for_topics).map(|entry| entry.with_read_only(true)).collect()
}

/// ListConfigResources. Its first version asks only for subscriptions to clients' metrics, of which there are none.
pub(super) async fn list(
    door: &Door,
    request: &ListConfigResourcesRequest,
    version: i16,
) -> ListConfigResourcesResponse {
    let (kinds, response) = (&request.resource_types, ListConfigResourcesResponse::default());
    if kinds.iter().any(|kind| ![TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP].contains(kind)) {
        return response.with_error_code(ResponseError::UnsupportedVersion.code());
    }
    let catalog = door.latest_view(Use::See).await.catalog;
    let groups = catalog
        .share_groups()
        .filter(|(name, group)| !group.settings.is_empty() && ShareGroups::is_visible(&door.caller, &catalog, name));
    let all = (door.caller.topics_in(&catalog).map(|topic| (TOPIC, text(&topic.name))))
        .chain(brokers::all(&catalog).into_iter().map(|broker| (BROKER, text(BrokerId::from(broker.id).0))))
        .chain(groups.map(|(name, _)| (GROUP, text(name))));
    let asked =
        [TOPIC, BROKER, GROUP].into_iter().filter(|kind| version > 0 && (kinds.is_empty() || kinds.contains(kind)));
    let asked = Vec::from_iter(asked);
    let listed = all.filter(|(kind, _)| asked.contains(kind));
    response.with_config_resources(
        listed
            .map(|(kind, name)| ConfigResource::default().with_resource_type(kind).with_resource_name(name))
            .collect(),
    )
}

pub(super) async fn describe(door: &Door, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let view = door.latest_view(Use::See).await;
    let results = request.resources.into_iter().map(|resource| {
        let described = describe_one(door, &view, &resource);
        let result = DescribeConfigsResult::default().with_error_code(refusal::code(&described));
        let (result, mut entries) =
            (result.with_error_message(refusal::message(&described)), described.unwrap_or_default());
        if let Some(names) = resource.configuration_keys.filter(|names| !names.is_empty()) {
            entries.retain(|entry| names.contains(&entry.name));
        }
        // A value's first synonym is itself, and tools show it from there.
        for entry in entries.iter_mut().filter(|_| request.include_synonyms) {
            let itself =
                DescribeConfigsSynonym::default().with_name(entry.name.clone()).with_value(entry.value.clone());
            entry.synonyms.push(itself.with_source(entry.config_source));
        }
        result
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
            .with_configs(entries)
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

fn describe_one(door: &Door, view: &View, resource: &DescribeConfigsResource) -> Refused<Vec<Entry>> {
    let name = resource.resource_name.as_str();
    match resource.resource_type {
        TOPIC => Ok(of_topic(metadata::find(view, Named::Name(name))?).collect()),
        // No name stands for what has been set for all brokers while they run.
        BROKER if name.is_empty() => Ok(Vec::new()),
        BROKER => Ok(of_broker(door)),
        GROUP => {
            groups::share::require(door, Use::See, name).map(|()| group::Settings::of(&view.catalog, name).entries())
        }
        _ => Err(Refusal::new(ResponseError::InvalidRequest, "only topics, brokers and groups have settings")),
    }
}

/// AlterConfigs: what it does not name goes back to its default.
pub(super) async fn replace(door: &Door, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let mut results = Vec::new();
    for resource in request.resources {
        let named =
            resource.configs.iter().map(|config| Ok((config.name.as_str(), Operation::Set, config.value.as_deref())));
        let names: Vec<_> = match resource.resource_type {
            GROUP => group::names().collect(),
            _ => CONFIGS.iter().map(|config| config.name).collect(),
        };
        let others = names.into_iter().map(|name| (name, Operation::Delete, None));
        let asked = unambiguous(named).map(|named| others.chain(named).collect());
        let done = apply(door, (resource.resource_type, &resource.resource_name), asked, request.validate_only).await;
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
        let named = resource.configs.iter().map(|config| {
            Ok((config.name.as_str(), Operation::of_code(config.config_operation)?, config.value.as_deref()))
        });
        let done =
            apply(door, (resource.resource_type, &resource.resource_name), unambiguous(named), request.validate_only)
                .await;
        let result = incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(refusal::code(&done))
            .with_error_message(refusal::message(&done));
        results.push(result.with_resource_type(resource.resource_type).with_resource_name(resource.resource_name));
    }
    IncrementalAlterConfigsResponse::default().with_responses(results)
}

type Asked<'a> = (&'a str, Operation, Option<&'a str>);

fn unambiguous<'a>(asked: impl Iterator<Item = Refused<Asked<'a>>>) -> Refused<Vec<Asked<'a>>> {
    let (asked, mut names) = (asked.collect::<Refused<Vec<_>>>()?, BTreeSet::new());
    if asked
        .iter()
        .all(|(name, operation, value)| names.insert(*name) && (value.is_some() || *operation == Operation::Delete))
    {
        return Ok(asked);
    }
    Err(Refusal::new(ResponseError::InvalidRequest, "a setting is named twice, or has no value"))
}

async fn apply(
    door: &Door,
    (kind, name): (i8, &str),
    asked: Refused<Vec<Asked<'_>>>,
    validate_only: bool,
) -> Refused<()> {
    match kind {
        TOPIC => {}
        GROUP => return apply_to_group(door, name, asked, validate_only).await,
        _ => {
            return Err(Refusal::new(
                ResponseError::InvalidRequest,
                "only the settings of topics and groups can be changed",
            ));
        }
    }
    door.caller.precheck(rules::ALTER_TOPIC.on(name))?;
    let asked = asked?;
    let (change, kafka) = edit::plan(metadata::find(&door.current_view(Use::See).await, Named::Name(name))?, asked)?;
    if !validate_only {
        door.services.topics.update_for_kafka(&door.caller, name, change, kafka).await.map_err(topics::unless_final)?;
    }
    Ok(())
}

async fn apply_to_group(door: &Door, name: &str, asked: Refused<Vec<Asked<'_>>>, validate_only: bool) -> Refused<()> {
    groups::precheck(door, rules::ALTER_GROUP, name)?;
    check_group_name(name)?;
    let plan = group::Settings::of(&door.current_view(Use::See).await.catalog, name).plan(asked?)?;
    let configured = door.services.share_groups.configure(&door.caller, name, plan, validate_only).await;
    configured.map_err(|error| match error.code {
        ErrorCode::PermissionDenied => Refusal::new(ResponseError::GroupAuthorizationFailed, error),
        _ => topics::unless_final(error),
    })
}
