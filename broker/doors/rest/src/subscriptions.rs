//! The routes for subscriptions.

use axum::Extension;
use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;
use serde::Serialize;
use serde_json::json;
use tidelog_broker_engine::access::Caller;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{StoredMessage, json};

use super::request::{Path, Query, SmallBody, flag, number, partition_number};
use super::{Answer, Rest, answer};

/// Topic and subscription.
type Names = Path<(String, String)>;

#[derive(Serialize)]
struct Messages<T> {
    messages: Vec<T>,
}

pub(super) async fn list(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(topic): Path<String>,
    query: Query,
) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(StatusCode::OK, &json::subscriptions(&rest.services()?.subscriptions.list(&caller, &topic).await?)))
}

pub(super) async fn describe(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, name)): Names,
    query: Query,
) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(
        StatusCode::OK,
        &json::subscription(&rest.services()?.subscriptions.describe(&caller, &topic, &name).await?),
    ))
}

pub(super) async fn create(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, name)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let change = json::parse_subscription(&body)?;
    let (subscription, created) = rest.services()?.subscriptions.create(&caller, (&topic, &name), change).await?;
    let status = if created { StatusCode::CREATED } else { StatusCode::OK };
    Ok(answer(status, &json::subscription(&subscription)))
}

pub(super) async fn update(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, name)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let change = json::parse_subscription(&body)?;
    Ok(answer(
        StatusCode::OK,
        &json::subscription(&rest.services()?.subscriptions.update(&caller, (&topic, &name), change).await?),
    ))
}

pub(super) async fn delete(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, name)): Names,
    query: Query,
) -> Answer {
    let [] = query.parameters([])?;
    rest.services()?.subscriptions.delete(&caller, &topic, &name).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn receive(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, subscription)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let request = v1::ReceiveRequest { topic, subscription, ..json::parse_receive(&body)? };
    let deliveries = rest.services()?.subscriptions.receive(&caller, request).await?.into_iter();
    let deliveries: Vec<_> =
        deliveries.map(|it| (StoredMessage::from(it.message.unwrap_or_default()), it.receipt, it.attempt)).collect();
    let messages = deliveries.iter().map(|(message, receipt, attempt)| json::delivery(message, receipt, *attempt));
    Ok(answer(StatusCode::OK, &Messages { messages: messages.collect() }))
}

/// `ACTION` is the number of an [`Action`].
pub(super) async fn settle<const ACTION: i32>(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, name)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let action = Action::try_from(ACTION).expect("the routes name actions that exist");
    let settlement = json::parse_settlement(action, &body)?;
    let stale = rest.services()?.subscriptions.settle(&caller, (&topic, &name), settlement).await?;
    Ok(if stale.is_empty() {
        StatusCode::NO_CONTENT.into_response()
    } else {
        answer(StatusCode::OK, &json!({ "stale": stale }))
    })
}

pub(super) async fn cancel(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, subscription)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let request = v1::CancelRequest { topic, subscription, ..json::parse_cancel(&body)? };
    Ok(answer(StatusCode::OK, &json!({ "cancelled": rest.services()?.subscriptions.cancel(&caller, request).await? })))
}

pub(super) async fn seek(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, subscription)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let request = v1::SeekSubscriptionRequest { topic, subscription, ..json::parse_subscription_seek(&body)? };
    let (is_dry_run, done) = (request.dry_run, rest.services()?.subscriptions.seek(&caller, request).await?);
    Ok(if is_dry_run {
        answer(StatusCode::OK, &json::seek_preview(&done))
    } else {
        StatusCode::NO_CONTENT.into_response()
    })
}

pub(super) async fn redrive(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, subscription)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let request = v1::RedriveSubscriptionRequest { topic, subscription, ..json::parse_subscription_redrive(&body)? };
    let done = rest.services()?.subscriptions.redrive(&caller, request).await?;
    Ok(answer(StatusCode::OK, &json::cleared("redriven", done.redriven, &done.bound)))
}

pub(super) async fn purge(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, subscription)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let request = v1::PurgeSubscriptionRequest { topic, subscription, ..json::parse_purge(&body)? };
    let done = rest.services()?.subscriptions.purge(&caller, request).await?;
    Ok(answer(StatusCode::OK, &json::cleared("purged", done.purged, &done.bound)))
}

pub(super) async fn peek(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path((topic, subscription)): Names,
    query: Query,
) -> Answer {
    let [max, blocked] = query.parameters(["max", "blocked"])?;
    let (max_messages, blocked) = (max.read(number)?.unwrap_or_default(), blocked.read(flag)?.unwrap_or_default());
    let request = v1::PeekRequest { topic, subscription, max_messages, blocked };
    let peeked = rest.services()?.subscriptions.peek(&caller, request).await?.into_iter();
    let peeked: Vec<_> = peeked
        .map(|it| (StoredMessage::from(it.message.unwrap_or_default()), it.explanation.unwrap_or_default()))
        .collect();
    Ok(answer(
        StatusCode::OK,
        &Messages { messages: peeked.iter().map(|(message, stands)| json::peeked(message, stands)).collect() },
    ))
}

pub(super) async fn explain(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(path): Path<(String, String, String, String)>,
    query: Query,
) -> Answer {
    let ([], (topic, subscription, partition, offset)) = (query.parameters([])?, path);
    let (partition, offset) =
        (partition_number(&partition)?, number(&offset).map_err(|error| error.within("the offset"))?);
    let explanation = rest
        .services()?
        .subscriptions
        .explain(&caller, v1::ExplainRequest { topic, subscription, partition, offset })
        .await?;
    Ok(answer(StatusCode::OK, &json::explanation(&explanation)))
}
