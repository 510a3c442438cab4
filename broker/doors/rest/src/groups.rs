//! The routes for groups and their offsets.

use axum::Extension;
use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::json;
use tidelog_broker_engine::access::Caller;
use tidelog_proto::json;
use tidelog_proto::wire::v1;

use super::request::{Path, Query, SmallBody, partition_number};
use super::{Answer, Rest, answer};

/// Topic, partition and group.
type OffsetPath = Path<(String, String, String)>;

pub(super) async fn list(State(rest): State<Rest>, caller: Extension<Caller>, query: Query) -> Answer {
    let (after, most) = query.page()?;
    let (groups, _) = rest.services()?.groups.list(&caller, after, most).await;
    Ok(answer(StatusCode::OK, &json::groups(&groups)))
}

pub(super) async fn describe(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
) -> Answer {
    let [topic] = query.parameters(["topic"])?;
    let group = rest.services()?.groups.describe(&caller, &name, &topic.value.unwrap_or_default()).await?;
    Ok(answer(StatusCode::OK, &json::group(&group)))
}

pub(super) async fn delete(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
) -> Answer {
    let [] = query.parameters([])?;
    rest.services()?.groups.delete(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn seek(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let request = json::parse_group_seek(name, &body)?;
    Ok(answer(StatusCode::OK, &json::moves(&rest.services()?.groups.seek(&caller, request).await?)))
}

pub(super) async fn redrive(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(group): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let until = json::parse_group_redrive(&body)?;
    let redriven = rest.services()?.groups.redrive_all(&caller, &group, until).await?;
    Ok(answer(StatusCode::OK, &json!({ "redriven": redriven })))
}

pub(super) async fn offset(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, partition, group)): OffsetPath,
    query: Query,
) -> Answer {
    let [] = query.parameters([])?;
    let found = rest.services()?.groups.offset(&caller, &group, &topic, partition_number(&partition)?).await?;
    Ok(answer(StatusCode::OK, &json::group_partition(&found)))
}

pub(super) async fn commit(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, partition, group)): OffsetPath,
    SmallBody(body): SmallBody,
) -> Answer {
    let offset = json::parse_commit(&body)?;
    let partition = partition_number(&partition)?;
    rest.services()?.groups.commit(&caller, &group, &[v1::PartitionOffset { topic, partition, offset }]).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
