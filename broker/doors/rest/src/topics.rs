//! The routes for topics.

use axum::Extension;
use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;
use serde::Serialize;
use tidelog_broker_engine::access::Caller;
use tidelog_proto::json;
use tidelog_proto::wire::v1;

use super::request::{Path, Query, SmallBody, flag};
use super::{Answer, Rest, answer};

pub(super) async fn list(State(rest): State<Rest>, caller: Extension<Caller>, query: Query) -> Answer {
    #[derive(Serialize)]
    struct Listing<T> {
        topics: Vec<T>,
    }

    let (after, most) = query.page()?;
    let (topics, _) = rest.services()?.topics.list(&caller, after, most, true).await;
    let listing = move || answer(StatusCode::OK, &Listing { topics: topics.iter().map(json::topic).collect() });
    Ok(rest.engine.env.compute(listing).await)
}

pub(super) async fn describe(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
) -> Answer {
    let [hot_keys] = query.parameters(["hot_keys"])?;
    let request =
        v1::GetTopicRequest { name, with_hot_keys: hot_keys.read(flag)?.unwrap_or_default(), ..Default::default() };
    let topic = rest.services()?.topics.describe(&caller, request).await?;
    Ok(answer(StatusCode::OK, &json::topic(&topic)))
}

pub(super) async fn create(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let (topic, created) = rest.services()?.topics.create(&caller, &name, json::parse_settings(&body)?).await?;
    let status = if created { StatusCode::CREATED } else { StatusCode::OK };
    Ok(answer(status, &json::topic(&rest.services()?.topics.after_create(&topic, created).await)))
}

pub(super) async fn update(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let topic = rest.services()?.topics.update(&caller, &name, json::parse_settings(&body)?).await?;
    Ok(answer(StatusCode::OK, &json::topic(&rest.services()?.topics.with_ends(&topic).await)))
}

pub(super) async fn delete(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
) -> Answer {
    let [] = query.parameters([])?;
    rest.services()?.topics.delete(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn offload(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(StatusCode::ACCEPTED, &json::topic(&rest.services()?.topics.offload(&caller, &name).await?)))
}
