//! The routes for topics.

use axum::extract::State;
use http::StatusCode;
use serde::Serialize;
use tidelog_proto::json;
use tidelog_proto::wire::v1;

use super::request::{Call, Path, Query, SmallBody, flag};
use super::{Answer, Rest, answer, ok};

pub(super) async fn list(State(rest): State<Rest>, Call(services, caller): Call, query: Query) -> Answer {
    #[derive(Serialize)]
    struct Listing<T> {
        topics: Vec<T>,
    }

    let (after, most) = query.page()?;
    let (topics, _) = services.topics.list(&caller, after, most, true).await;
    let listing = move || answer(StatusCode::OK, &Listing { topics: topics.iter().map(json::topic).collect() });
    Ok(rest.engine.env.compute(listing).await)
}

pub(super) async fn describe(Call(services, caller): Call, Path(name): Path<String>, query: Query) -> Answer {
    let [hot_keys] = query.parameters(["hot_keys"])?;
    let request =
        v1::GetTopicRequest { name, with_hot_keys: hot_keys.read(flag)?.unwrap_or_default(), ..Default::default() };
    let topic = services.topics.describe(&caller, request).await?;
    ok(&json::topic(&topic))
}

pub(super) async fn create(
    Call(services, caller): Call,
    Path(name): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let (topic, created) = services.topics.create(&caller, &name, json::parse_settings(&body)?).await?;
    let status = if created { StatusCode::CREATED } else { StatusCode::OK };
    Ok(answer(status, &json::topic(&services.topics.after_create(&topic, created).await)))
}

pub(super) async fn update(
    Call(services, caller): Call,
    Path(name): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let topic = services.topics.update(&caller, &name, json::parse_settings(&body)?).await?;
    ok(&json::topic(&services.topics.with_ends(&topic).await))
}

pub(super) async fn offload(Call(services, caller): Call, Path(name): Path<String>) -> Answer {
    Ok(answer(StatusCode::ACCEPTED, &json::topic(&services.topics.offload(&caller, &name).await?)))
}
