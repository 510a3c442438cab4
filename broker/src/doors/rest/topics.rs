//! The routes for topics.

use axum::Extension;
use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;
use serde::Serialize;
use tidelog_proto::json;

use super::request::{Path, Query, SmallBody, flag};
use super::{Answer, Rest, answer};
use crate::access::{Caller, Need, Use};
use crate::admin;

pub(super) async fn list(State(rest): State<Rest>, caller: Extension<Caller>, query: Query) -> Answer {
    #[derive(Serialize)]
    struct Listing<T> {
        topics: Vec<T>,
    }

    let (after, most) = query.page()?;
    let catalog = admin::latest_catalog(&rest.core).await?;
    let listing = move || {
        let page = admin::topics_for(&catalog, &caller).skip_while(|topic| topic.name <= after).take(most);
        let topics: Vec<_> = page.map(|topic| admin::describe_topic(&catalog, topic, &Default::default())).collect();
        answer(StatusCode::OK, &Listing { topics: topics.iter().map(json::topic).collect() })
    };
    Ok(rest.core.env().compute(listing).await)
}

pub(super) async fn describe(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
) -> Answer {
    let [hot_keys] = query.parameters(["hot_keys"])?;
    let topic = match hot_keys.read(flag)? {
        Some(true) => {
            caller.require(Need::Topic(Use::Read, &name))?;
            admin::topic_with_hot_keys(&rest.core, &name).await?
        }
        _ => admin::topic_named(&rest.core, &name).await?,
    };
    Ok(answer(StatusCode::OK, &json::topic(&topic)))
}

pub(super) async fn create(State(rest): State<Rest>, Path(name): Path<String>, SmallBody(body): SmallBody) -> Answer {
    let (topic, created) = rest.core.create_topic(&name, json::parse_settings(&body)?).await?;
    let status = if created { StatusCode::CREATED } else { StatusCode::OK };
    Ok(answer(status, &json::topic(&admin::topic_after_create(&rest.core, &topic, created).await?)))
}

pub(super) async fn update(State(rest): State<Rest>, Path(name): Path<String>, SmallBody(body): SmallBody) -> Answer {
    let topic = rest.core.update_topic(&name, json::parse_settings(&body)?).await?;
    Ok(answer(StatusCode::OK, &json::topic(&admin::topic_with_ends(&rest.core, &topic).await?)))
}

pub(super) async fn delete(State(rest): State<Rest>, Path(name): Path<String>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    rest.core.delete_topic(&name).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn offload(State(rest): State<Rest>, Path(name): Path<String>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(StatusCode::ACCEPTED, &json::topic(&admin::offload(&rest.core, &name).await?)))
}
