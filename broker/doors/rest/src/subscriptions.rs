//! The routes for subscriptions.

use axum::extract::State;
use http::StatusCode;
use serde::Serialize;
use serde_json::json;
use tidelog_proto::json::Decoded;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{StoredMessage, json};

use super::request::{Call, Path, Posted, Query, flag, number, partition_number};
use super::{Answer, Rest, answer, no_content, ok};

/// Topic and subscription.
type Names = Path<(String, String)>;

#[derive(Serialize)]
struct Messages<T> {
    messages: Vec<T>,
}

pub(super) async fn list(Call(services, caller): Call, Path(topic): Path<String>) -> Answer {
    ok(&json::subscriptions(&services.subscriptions.list(&caller, &topic).await?))
}

pub(super) async fn describe(Call(services, caller): Call, Path((topic, name)): Names, query: Query) -> Answer {
    let [workers] = query.parameters(["workers"])?;
    let request = v1::GetSubscriptionRequest { topic, name, with_workers: workers.read(flag)?.unwrap_or_default() };
    ok(&json::subscription(&services.subscriptions.describe(&caller, request).await?))
}

pub(super) async fn create(Posted { services, caller, topic, subscription, body }: Posted) -> Answer {
    let change = json::parse_subscription(&body)?;
    let (subscription, created) = services.subscriptions.create(&caller, (&topic, &subscription), change).await?;
    let status = if created { StatusCode::CREATED } else { StatusCode::OK };
    Ok(answer(status, &json::subscription(&subscription)))
}

pub(super) async fn update(Posted { services, caller, topic, subscription, body }: Posted) -> Answer {
    let change = json::parse_subscription(&body)?;
    ok(&json::subscription(&services.subscriptions.update(&caller, (&topic, &subscription), change).await?))
}

pub(super) async fn receive(Posted { services, caller, topic, subscription, body }: Posted) -> Answer {
    let request = v1::ReceiveRequest { topic, subscription, ..json::parse_receive(&body)? };
    let deliveries = services.subscriptions.receive(&caller, request).await?.into_iter();
    let deliveries: Vec<_> =
        deliveries.map(|mut it| (StoredMessage::from(it.message.take().unwrap_or_default()), it)).collect();
    let messages = deliveries.iter().map(|(message, delivery)| json::delivery(message, delivery));
    ok(&Messages { messages: messages.collect() })
}

/// `ACTION` is the number of an [`Action`].
pub(super) async fn settle<const ACTION: i32>(
    Posted { services, caller, topic, subscription, body }: Posted,
) -> Answer {
    let action = Action::try_from(ACTION).expect("the routes name actions that exist");
    let settlement = json::parse_settlement(action, &body)?;
    let stale = services.subscriptions.settle(&caller, (&topic, &subscription), settlement).await?;
    if stale.is_empty() { no_content() } else { ok(&json!({ "stale": stale })) }
}

pub(super) async fn cancel(Posted { services, caller, topic, subscription, body }: Posted) -> Answer {
    let request = v1::CancelRequest { topic, subscription, ..json::parse_cancel(&body)? };
    ok(&json!({ "cancelled": services.subscriptions.cancel(&caller, request).await? }))
}

pub(super) async fn seek(Posted { services, caller, topic, subscription, body }: Posted) -> Answer {
    let request = v1::SeekSubscriptionRequest { topic, subscription, ..json::parse_subscription_seek(&body)? };
    let (is_dry_run, done) = (request.dry_run, services.subscriptions.seek(&caller, request).await?);
    if is_dry_run { ok(&json::seek_preview(&done)) } else { no_content() }
}

pub(super) async fn redrive(Posted { services, caller, topic, subscription, body }: Posted) -> Answer {
    let request = v1::RedriveSubscriptionRequest { topic, subscription, ..json::parse_subscription_redrive(&body)? };
    let done = services.subscriptions.redrive(&caller, request).await?;
    let mut answer = json::cleared("redriven", done.redriven, &done.bound);
    if !done.rest.is_empty() {
        answer["rest"] = done.rest.into();
    }
    ok(&answer)
}

pub(super) async fn purge(Posted { services, caller, topic, subscription, body }: Posted) -> Answer {
    let request = v1::PurgeSubscriptionRequest { topic, subscription, ..json::parse_purge(&body)? };
    let done = services.subscriptions.purge(&caller, request).await?;
    ok(&json::cleared("purged", done.purged, &done.bound))
}

pub(super) async fn peek(
    State(rest): State<Rest>,
    Call(services, caller): Call,
    Path((topic, subscription)): Names,
    query: Query,
) -> Answer {
    let [max, blocked, dead_letters, page_token, decode] =
        query.parameters(["max", "blocked", "dead_letters", "page_token", "decode"])?;
    let decodes = decode.read(flag)?.unwrap_or_default();
    let request = v1::PeekRequest {
        topic,
        subscription,
        max_messages: max.read(number)?.unwrap_or_default(),
        blocked: blocked.read(flag)?.unwrap_or_default(),
        dead_letters: dead_letters.read(flag)?.unwrap_or_default(),
        page_token: page_token.value.unwrap_or_default(),
    };
    let mut answer = services.subscriptions.peek(&caller, request).await?;
    let messages =
        Vec::from_iter(answer.messages.iter_mut().map(|it| StoredMessage::from(it.message.take().unwrap_or_default())));
    let decoded = if decodes { rest.decode(&messages).await } else { vec![Decoded::default(); messages.len()] };
    ok(&json::peeked(
        &answer,
        messages.iter().zip(&decoded).map(|(stored, it)| it.beside(json::message(stored))).collect(),
    ))
}

pub(super) async fn explain(
    Call(services, caller): Call,
    Path(path): Path<(String, String, String, String)>,
) -> Answer {
    let (topic, subscription, partition, offset) = path;
    let (partition, offset) =
        (partition_number(&partition)?, number(&offset).map_err(|error| error.within("the offset"))?);
    let explanation =
        services.subscriptions.explain(&caller, v1::ExplainRequest { topic, subscription, partition, offset }).await?;
    ok(&json::explanation(&explanation))
}
