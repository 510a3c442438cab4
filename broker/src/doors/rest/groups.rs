//! The routes for groups and their offsets.

use axum::Extension;
use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::json;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, json};

use super::request::{Path, Query, SmallBody, partition_number};
use super::{Answer, Rest, answer};
use crate::access::Caller;
use crate::groups;
use crate::positions::topic_with;

/// Topic, partition and group.
type OffsetPath = Path<(String, String, String)>;

pub(super) async fn list(State(rest): State<Rest>, caller: Extension<Caller>, query: Query) -> Answer {
    let (after, most) = query.page()?;
    let (groups, _) = groups::list(&rest.core, &caller, after, most).await?;
    Ok(answer(StatusCode::OK, &json::groups(&groups)))
}

pub(super) async fn describe(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
) -> Answer {
    let [topic] = query.parameters(["topic"])?;
    let group = groups::describe(&rest.core, &caller, &name, &topic.value.unwrap_or_default()).await?;
    Ok(answer(StatusCode::OK, &json::group(&group)))
}

pub(super) async fn delete(State(rest): State<Rest>, Path(name): Path<String>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    groups::delete(&rest.core, &name).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn seek(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let request = json::parse_group_seek(name, &body)?;
    Ok(answer(StatusCode::OK, &json::moves(&groups::seek(&rest.core, &caller, request).await?)))
}

pub(super) async fn redrive(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(group): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let (mut redriven, mut until) = match json::parse_group_redrive(&body)? {
        // No letters were counted. To the redrive itself, no ends would stand for all.
        Some(until) if until.is_empty() => return Ok(answer(StatusCode::OK, &json!({ "redriven": 0 }))),
        until => (0, until.unwrap_or_default()),
    };
    loop {
        let step = groups::redrive(&rest.core, &caller, v1::RedriveGroupRequest { group: group.clone(), until }).await;
        let step = step.map_err(|error| if redriven > 0 { error.after_change() } else { error })?;
        (redriven, until) = (redriven + step.redriven, step.until);
        if until.is_empty() {
            return Ok(answer(StatusCode::OK, &json!({ "redriven": redriven })));
        }
    }
}

pub(super) async fn offset(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, partition, group)): OffsetPath,
    query: Query,
) -> Answer {
    let [] = query.parameters([])?;
    let (core, partition) = (&rest.core, partition_number(&partition)?);
    topic_with(core, &topic, [partition]).await?;
    let described = groups::describe(core, &caller, &group, &topic).await?;
    let found = described.partitions.iter().find(|found| found.partition == partition && !found.uncommitted);
    let none = || format!("group {group:?} has no offset in partition {partition} of {topic:?}");
    let found = found.ok_or_else(|| Error::new(ErrorCode::NotFound, none()))?;
    Ok(answer(StatusCode::OK, &json::group_partition(found)))
}

pub(super) async fn commit(
    State(rest): State<Rest>,
    Path((topic, partition, group)): OffsetPath,
    SmallBody(body): SmallBody,
) -> Answer {
    let offset = json::parse_commit(&body)?;
    let partition = partition_number(&partition)?;
    groups::commit(&rest.core, &group, &[v1::PartitionOffset { topic, partition, offset }]).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
