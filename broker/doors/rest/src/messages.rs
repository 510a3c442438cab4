//! The routes for publishing and fetching.

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use http::StatusCode;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use tidelog_broker_doors::trace_headers;
use tidelog_broker_engine::access::Caller;
use tidelog_broker_engine::services::publishing::{Outcome, Publish, compute};
use tidelog_broker_engine::services::reading::{DEFAULT_MESSAGES, Start};
use tidelog_proto::json::{self, PublishBody};
use tidelog_proto::units::{parse_duration, parse_size};
use tidelog_proto::{Acks, Error, FetchLimits, Position, Result, StoredMessage, Timestamp, limits};

use super::request::{Path, Query, flag, number, partition_number, read_body};
use super::{Answer, Rest, answer};

pub(super) async fn publish(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(topic): Path<String>,
    query: Query,
    body: Request,
) -> Answer {
    let inherited = trace_headers(body.headers());
    let (body, room) = read_body(&rest.uploads, body, limits::REQUEST_BYTES).await?;
    caller.count_bytes(body.len());
    let [acks, zone] = query.parameters(["acks", "zone"])?;
    let acks = acks.value.map_or(Ok(Acks::default()), |acks| acks.parse())?;
    let (env, now) = (&rest.engine.env, rest.engine.env.clock.now().into());
    let PublishBody { mut submission, is_array } =
        compute(env, body.len(), move || json::parse_publish(&body, now)).await?;
    submission.inherit(&inherited);
    let prepared = rest
        .services()?
        .publishing
        .prepare(&caller, Publish { topic, submission, acks, producer: None, zone: zone.value.unwrap_or_default() })
        .await?;
    drop(room);
    Ok(published(&prepared.store(None).await?, acks, is_array))
}

/// Where each message is.
pub(super) fn places(outcomes: &[Outcome]) -> Vec<impl Serialize> {
    #[derive(Serialize)]
    struct Published<E> {
        partition: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        offset: Option<u64>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        duplicate: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<E>,
    }

    let results = outcomes.iter().map(|outcome| Published {
        partition: outcome.partition,
        offset: outcome.offset().map(|offset| offset.0),
        duplicate: outcome.is_duplicate(),
        error: outcome.place.as_ref().err().map(json::error),
    });
    results.collect()
}

fn published(outcomes: &[Outcome], acks: Acks, is_array: bool) -> Response {
    let status = match acks {
        _ if outcomes.iter().any(|outcome| outcome.place.is_err()) => StatusCode::MULTI_STATUS,
        Acks::None => StatusCode::ACCEPTED,
        Acks::One | Acks::Majority => StatusCode::CREATED,
    };
    match places(outcomes).as_slice() {
        [only] if !is_array => answer(status, only),
        results => answer(status, &results),
    }
}

pub(super) async fn fetch(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(path): Path<(String, String)>,
    query: Query,
) -> Answer {
    #[derive(Serialize)]
    struct Fetched<M> {
        messages: Vec<M>,
        next_offset: u64,
        end: u64,
    }

    let place = (path.0.as_str(), partition_number(&path.1)?);
    let (start, limits, group, decodes) = read_fetch_query(query)?;
    let mut cursor = rest.services()?.reading.cursor(&caller, place, group, start, limits).await?;
    if decodes && rest.registry.is_some() {
        let keep = |it: &StoredMessage| (StoredMessage { message: it.message.clone().detached(), ..*it }, encode(it).1);
        let page = cursor.page(keep).await?;
        let decoded = rest.decode(&page.messages).await;
        let messages =
            page.messages.iter().zip(&decoded).map(|(stored, it)| it.beside(json::message(stored))).collect();
        return Ok(answer(StatusCode::OK, &Fetched { messages, next_offset: page.next_offset.0, end: page.end.0 }));
    }
    let page = cursor.page(encode).await?;
    Ok(answer(StatusCode::OK, &Fetched { messages: page.messages, next_offset: page.next_offset.0, end: page.end.0 }))
}

fn read_fetch_query(query: Query) -> Result<(Start, FetchLimits, String, bool)> {
    let [offset, time, last, max, max_bytes, wait, group, decode] =
        query.parameters(["offset", "time", "last", "max", "max_bytes", "wait", "group", "decode"])?;
    let from = match (offset.read(str::parse)?, time.read(parse_time)?, last.read(number)?) {
        (Some(_), Some(_), _) => return Err(Error::invalid("give `offset` or `time`, not both")),
        (offset, time, None) => Start::At(offset.or(time.map(Position::Time)).unwrap_or_default()),
        (None, None, Some(count)) => Start::Last(count),
        _ => return Err(Error::invalid("give `last` in place of `offset` or `time`, not with them")),
    };
    let max_bytes = max_bytes.read(parse_size)?.map(|size| size.try_into().unwrap_or(usize::MAX));
    let limits = FetchLimits {
        max_messages: max.read(number)?.unwrap_or(DEFAULT_MESSAGES),
        max_bytes: max_bytes.unwrap_or(limits::DEFAULT_ANSWER_BYTES),
        wait: wait.read(parse_duration)?.unwrap_or_default(),
    };
    Ok((from, limits.checked()?, group.value.unwrap_or_default(), decode.read(flag)?.unwrap_or_default()))
}

/// Unless it was escaped, the `+` before a time's UTC offset arrives as a space.
fn parse_time(text: &str) -> Result<Timestamp> {
    text.parse().or_else(|error| text.replace(' ', "+").parse().map_err(|_| error))
}

/// A message, and what it adds to the size of an answer.
fn encode(stored: &StoredMessage) -> (Box<RawValue>, usize) {
    let text = to_raw_value(&json::message(stored)).expect("a message has only string keys");
    let size_bytes = text.get().len() + ",".len();
    (text, size_bytes)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tidelog_proto::{Offset, Placed};

    use super::*;

    #[tokio::test]
    async fn when_storage_fails_for_some_messages_each_has_its_result() {
        let stored = Outcome { partition: 0, place: Ok(Some(Placed { offset: Offset(4), duplicate: false })) };
        let failed = Outcome { partition: 1, place: Err(Error::unavailable("why")) };
        let response = published(&[stored, failed], Acks::Majority, true);
        assert_eq!(response.status(), 207);
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
        assert_eq!(
            serde_json::from_slice::<Value>(&body).unwrap(),
            json!([{"partition": 0, "offset": 4}, {"partition": 1, "error": {"code": "unavailable", "message": "why"}}])
        );
    }
}
