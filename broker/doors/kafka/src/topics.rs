//! Creating, growing and deleting topics.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse, DeleteTopicsRequest,
    DeleteTopicsResponse,
};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_metadata::Topic;
use tidelog_proto::{Error, ErrorCode, SettingsChange, TopicId, check_name};
use uuid::Uuid;

use super::configs::edit::{self, Operation};
use super::refusal::{self, Refusal, Refused};
use super::view::{Named, View, topic_id};
use super::{Door, configs, text};

/// In the place of a number of partitions or replicas.
const DEFAULT: i32 = -1;

const CHANGES_AT_ONCE: usize = 64;

pub(super) async fn create(door: &Door, request: CreateTopicsRequest, version: i16) -> CreateTopicsResponse {
    let view = &door.current_view(Use::See).await;
    let results = once_each(&request.topics, |topic| &topic.name).into_iter().map(|topic| async move {
        let (name, created) = match topic {
            Ok(topic) => (&topic.name, create_one(door, view, topic, request.validate_only).await),
            Err(name) => (name, Err(named_twice())),
        };
        let result = CreatableTopicResult::default().with_error_code(refusal::code(&created));
        let result = result.with_name(name.clone()).with_error_message(refusal::message(&created));
        match created {
            Ok(topic) if version >= 5 => with_settings(door, result, &topic),
            _ => result,
        }
    });
    CreateTopicsResponse::default().with_topics(together(results.collect()).await)
}

/// Changes that are made at the same time share a proposal.
async fn together<F: Future>(changes: Vec<F>) -> Vec<F::Output> {
    stream::iter(changes).buffered(CHANGES_AT_ONCE).collect().await
}

/// A topic that is only validated has the id zero.
async fn create_one(door: &Door, view: &View<'_>, topic: &CreatableTopic, validate_only: bool) -> Refused<Topic> {
    let (name, service) = (topic.name.as_str(), &door.services.topics);
    door.caller.precheck(rules::CREATE_TOPIC.on(name))?;
    check_name("topic", name).map_err(|error| Refusal::new(ResponseError::InvalidTopicException, error))?;
    let exists = || Refusal::new(ResponseError::TopicAlreadyExists, format!("topic {name:?} already exists"));
    if view.is_current && view.topic(name).is_ok() {
        return Err(exists());
    }
    let (partitions, replicas) = numbers(topic)?;
    let given = |number: i32| (number != DEFAULT).then(|| number.try_into().unwrap_or(0));
    // A majority of an even number is no better off than one of the next.
    let replicas = given(replicas).map(|count| if count > 0 { count | 1 } else { count });
    let settings = service
        .defaults()
        .with(SettingsChange { replicas, ..SettingsChange::default() })
        .map_err(|error| Refusal::new(ResponseError::InvalidReplicationFactor, error))?
        .with(SettingsChange { partitions: given(partitions), ..SettingsChange::default() })
        .map_err(|error| Refusal::new(ResponseError::InvalidPartitions, error))?;
    let mut planned = Topic::new(TopicId(0), name.to_owned(), settings);
    let values = topic.configs.iter().map(|config| (config.name.as_str(), Operation::Set, config.value.as_deref()));
    let (change, kafka) = edit::plan(&planned, values)?;
    (planned.settings, planned.kafka_settings) = (settings.with(change)?, kafka.set.clone());
    if validate_only {
        return door
            .services
            .catalogs
            .current()
            .check_bookies(settings.replicas)
            .map(|()| planned)
            .map_err(Refusal::from);
    }
    let created = service.create_for_kafka(&door.caller, name, planned.settings.into(), kafka).await;
    let (topic, is_new) = created.map_err(unless_final)?;
    is_new.then(|| Topic::clone(&topic)).ok_or_else(exists)
}

/// The numbers of partitions and replicas. Only those count of an assignment, since no broker holds a copy.
fn numbers(topic: &CreatableTopic) -> Refused<(i32, i32)> {
    let given = (topic.num_partitions, topic.replication_factor.into());
    let Some(first) = topic.assignments.first() else { return Ok(given) };
    if given != (DEFAULT, DEFAULT) {
        return Err(Refusal::new(ResponseError::InvalidRequest, "give an assignment or numbers, not both"));
    }
    let alike = topic.assignments.iter().filter(|it| it.broker_ids.len() == first.broker_ids.len());
    let count = topic.assignments.len() as i32;
    if first.broker_ids.is_empty() || !BTreeSet::from_iter(alike.map(|it| it.partition_index)).into_iter().eq(0..count)
    {
        return Err(bad_assignment());
    }
    Ok((count, first.broker_ids.len() as i32))
}

fn with_settings(door: &Door, result: CreatableTopicResult, topic: &Topic) -> CreatableTopicResult {
    let configs = configs::of_topic(topic).map(|entry| {
        CreatableTopicConfigs::default()
            .with_name(entry.name)
            .with_value(entry.value)
            .with_config_source(entry.config_source)
    });
    let id = Some(topic.id).filter(|id| id.0 != 0).map(|id| topic_id(&door.services.catalogs.current(), id));
    result
        .with_topic_id(id.unwrap_or_default())
        .with_num_partitions(topic.settings.partitions as i32)
        .with_replication_factor(topic.settings.replicas as i16)
        .with_configs(Some(configs.collect()))
}

/// Each element of a request, or else the name that several of them have.
fn once_each<'a, T, N: Ord>(all: &'a [T], name: impl Fn(&'a T) -> N) -> Vec<Result<&'a T, N>> {
    let mut by_name = BTreeMap::new();
    for element in all {
        by_name.entry(name(element)).and_modify(|only| *only = None).or_insert(Some(element));
    }
    by_name.into_iter().map(|(name, only)| only.ok_or(name)).collect()
}

fn named_twice() -> Refusal {
    Refusal::new(ResponseError::InvalidRequest, "the request names the topic twice")
}

pub(super) async fn grow(door: &Door, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let mut results = Vec::new();
    for topic in once_each(&request.topics, |topic| &topic.name) {
        let (name, grown) = match topic {
            Ok(topic) => (&topic.name, grow_one(door, topic, request.validate_only).await),
            Err(name) => (name, Err(named_twice())),
        };
        let result = CreatePartitionsTopicResult::default().with_name(name.clone());
        results.push(result.with_error_code(refusal::code(&grown)).with_error_message(refusal::message(&grown)));
    }
    CreatePartitionsResponse::default().with_results(results)
}

async fn grow_one(door: &Door, topic: &CreatePartitionsTopic, validate_only: bool) -> Refused<()> {
    door.caller.precheck(rules::ALTER_TOPIC.on(&topic.name))?;
    let settings = door.current_view(Use::See).await.topic(topic.name.as_str())?.settings;
    let change = SettingsChange { partitions: Some(topic.count.try_into().unwrap_or(0)), ..SettingsChange::default() };
    if settings.changed(change).map_err(|error| Refusal::new(ResponseError::InvalidPartitions, error))? == settings {
        let why = format!("the topic has {} partitions already", settings.partitions);
        return Err(Refusal::new(ResponseError::InvalidPartitions, why));
    }
    let added = (topic.count as u32 - settings.partitions) as usize;
    if topic.assignments.as_ref().is_some_and(|assignments| ![0, added].contains(&assignments.len())) {
        return Err(bad_assignment());
    }
    if !validate_only {
        door.services.topics.update(&door.caller, &topic.name, change).await.map_err(unless_final)?;
    }
    Ok(())
}

pub(super) async fn delete(door: &Door, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let since_6 =
        request.topics.iter().map(|it| Named::of(it.name.as_ref().map_or("", |name| name.as_str()), it.topic_id));
    let asked: Vec<_> = request.topic_names.iter().map(|name| Named::Name(name)).chain(since_6).collect();
    let view = &door.current_view(Use::See).await;
    let results = once_each(&asked, |named| *named).into_iter().map(|named| async move {
        let (named, deleted) = match named {
            Ok(named) => (*named, delete_one(door, view, *named).await),
            Err(named) => (named, Err(named_twice())),
        };
        let result = DeletableTopicResult::default().with_error_code(refusal::code(&deleted));
        let result = result.with_error_message(refusal::message(&deleted));
        match (deleted, named) {
            (Ok((name, id)), _) => result.with_name(Some(text(name))).with_topic_id(id),
            (Err(_), Named::Name(name)) => result.with_name(Some(text(name))),
            (Err(_), Named::Id(id)) => result.with_name(None).with_topic_id(id),
        }
    });
    DeleteTopicsResponse::default().with_responses(together(results.collect()).await)
}

async fn delete_one(door: &Door, view: &View<'_>, named: Named<'_>) -> Refused<(String, Uuid)> {
    if let Named::Name(name) = named {
        door.caller.precheck(rules::DELETE_TOPIC.on(name))?;
    }
    let topic = view.topic(named)?;
    door.services.deletions.delete_exactly(&door.caller, topic).await.map_err(unless_final)?;
    Ok((topic.name.clone(), topic_id(&view.catalog, topic.id)))
}

/// An administrator has no leader to look up, and is told of a time-out where a producer would be sent to do that.
pub(super) fn unless_final(error: Error) -> Refusal {
    Refusal::naming(ErrorCode::Unavailable, ResponseError::RequestTimedOut)(error)
}

fn bad_assignment() -> Refusal {
    Refusal::new(ResponseError::InvalidReplicaAssignment, "an assignment must give each new partition as many replicas")
}
