//! Creating, growing and deleting topics.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse, DeleteTopicsRequest,
    DeleteTopicsResponse,
};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_proto::{Error, ErrorCode, SettingsChange, check_name};

use super::refusal::{self, Refusal, Refused};
use super::{Door, configs};

/// In the place of a number of partitions or replicas.
const DEFAULT: i32 = -1;

pub(super) async fn create(door: &Door, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let mut results = Vec::new();
    for topic in request.topics {
        let created = create_one(door, &topic, request.validate_only).await;
        let result = CreatableTopicResult::default().with_name(topic.name);
        results.push(result.with_error_code(refusal::code(&created)).with_error_message(refusal::message(&created)));
    }
    CreateTopicsResponse::default().with_topics(results)
}

async fn create_one(door: &Door, topic: &CreatableTopic, validate_only: bool) -> Refused<()> {
    let name = topic.name.as_str();
    door.caller.precheck(rules::CREATE_TOPIC.on(name))?;
    check_name("topic", name).map_err(|error| Refusal::new(ResponseError::InvalidTopicException, error))?;
    if !topic.assignments.is_empty() {
        return Err(no_assignments());
    }
    let given = |number: i32| (number != DEFAULT).then(|| number.try_into().unwrap_or(0));
    let settings = door
        .services
        .topics
        .defaults()
        .with(SettingsChange { partitions: given(topic.num_partitions), ..SettingsChange::default() })
        .map_err(|error| Refusal::new(ResponseError::InvalidPartitions, error))?
        .with(SettingsChange { replicas: given(topic.replication_factor.into()), ..SettingsChange::default() })
        .map_err(|error| Refusal::new(ResponseError::InvalidReplicationFactor, error))?;
    let values = topic.configs.iter().map(|config| (config.name.as_str(), config.value.as_deref()));
    let change = configs::change(settings, settings.into(), values)?;

    let is_new = match validate_only {
        true => door.latest_view(Use::See).await.topic(name).is_err(),
        false => door.services.topics.create(&door.caller, name, change).await.map_err(unless_final)?.1,
    };
    let exists = || Refusal::new(ResponseError::TopicAlreadyExists, format!("topic {name:?} already exists"));
    is_new.then_some(()).ok_or_else(exists)
}

pub(super) async fn grow(door: &Door, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let mut results = Vec::new();
    for topic in request.topics {
        let grown = grow_one(door, &topic, request.validate_only).await;
        let result = CreatePartitionsTopicResult::default().with_name(topic.name);
        results.push(result.with_error_code(refusal::code(&grown)).with_error_message(refusal::message(&grown)));
    }
    CreatePartitionsResponse::default().with_results(results)
}

async fn grow_one(door: &Door, topic: &CreatePartitionsTopic, validate_only: bool) -> Refused<()> {
    door.caller.precheck(rules::ALTER_TOPIC.on(&topic.name))?;
    let settings = door.latest_view(Use::See).await.topic(&topic.name)?.settings;
    if topic.assignments.as_ref().is_some_and(|assignments| !assignments.is_empty()) {
        return Err(no_assignments());
    }
    let change = SettingsChange { partitions: Some(topic.count.try_into().unwrap_or(0)), ..SettingsChange::default() };
    if settings.changed(change).map_err(|error| Refusal::new(ResponseError::InvalidPartitions, error))? == settings {
        let why = format!("the topic has {} partitions already", settings.partitions);
        return Err(Refusal::new(ResponseError::InvalidPartitions, why));
    }
    if !validate_only {
        door.services.topics.update(&door.caller, &topic.name, change).await.map_err(unless_final)?;
    }
    Ok(())
}

pub(super) async fn delete(door: &Door, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let mut results = Vec::new();
    for name in request.topic_names {
        let deleted = delete_one(door, &name).await;
        results.push(DeletableTopicResult::default().with_name(Some(name)).with_error_code(refusal::code(&deleted)));
    }
    DeleteTopicsResponse::default().with_responses(results)
}

async fn delete_one(door: &Door, name: &str) -> Refused<()> {
    door.caller.precheck(rules::DELETE_TOPIC.on(name))?;
    door.services.topics.delete(&door.caller, name).await.map_err(|error| match error.code {
        ErrorCode::InvalidArgument => Refusal::new(ResponseError::InvalidTopicException, error),
        _ => unless_final(error),
    })
}

/// An administrator has no leader to look up, and is told of a time-out where a producer would be sent to do that.
pub(super) fn unless_final(error: Error) -> Refusal {
    Refusal::naming(ErrorCode::Unavailable, ResponseError::RequestTimedOut)(error)
}

fn no_assignments() -> Refusal {
    Refusal::new(ResponseError::InvalidReplicaAssignment, "Tidelog places partitions itself; leave the assignment out")
}
