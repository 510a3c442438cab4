//! Reads requests about subscriptions, and writes subscriptions and their messages.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::read::Json;
use super::values::{choice, fields, list, position, texts};
use super::write::unless_empty;
use crate::subscription::{Condition, Filter, SubscriptionChange, SubscriptionSettings};
use crate::units::format_duration;
use crate::wire::v1::{self, Action};
use crate::{Error, Position, Result, StoredMessage, Timestamp, duration_from_wire, duration_to_wire, limits};

/// The settings that a request body names.
pub fn parse_subscription(body: &[u8]) -> Result<SubscriptionChange> {
    #[rustfmt::skip]
    let [
        mode, from, visibility_timeout, max_attempts, backoff, on_exhausted, dead_letter_topic, wanted, ttl, max_length,
        overflow, dead_letter_expired, dead_letter_overflowed, at_most_once, holds_retention,
    ] = fields(body, [
        "mode", "from", "visibility_timeout", "max_attempts", "backoff", "on_exhausted", "dead_letter_topic", "filter",
        "ttl", "max_length", "overflow", "dead_letter_expired", "dead_letter_overflowed", "at_most_once",
        "holds_retention",
    ])?;
    Ok(SubscriptionChange {
        mode: mode.read(choice)?,
        from: from.read(position)?,
        visibility_timeout: visibility_timeout.read(Json::duration)?,
        max_attempts: max_attempts.read(Json::count)?,
        backoff: backoff.read(Json::duration)?,
        on_exhausted: on_exhausted.read(choice)?,
        dead_letter_topic: dead_letter_topic.read(Json::text)?.map(Into::into),
        filter: wanted.read(filter)?,
        ttl: ttl.read(Json::duration)?,
        max_length: max_length.read(Json::count)?,
        overflow: overflow.read(choice)?,
        dead_letter_expired: dead_letter_expired.read(Json::flag)?,
        dead_letter_overflowed: dead_letter_overflowed.read(Json::flag)?,
        at_most_once: at_most_once.read(Json::flag)?,
        holds_retention: holds_retention.read(Json::flag)?,
    })
}

/// A filter such as `{"key": {"prefix": "eu-"}, "headers": {"type": ["paid", "refunded"]}}`.
pub fn parse_filter(text: &str) -> Result<Filter> {
    filter(Json::document(text.as_bytes())?.unwrap_or(Json("{}")))
}

fn filter(value: Json<'_>) -> Result<Filter> {
    let ([key, headers], mut conditions) = (value.fields(["key", "headers"])?, BTreeMap::new());
    headers.read(|headers| {
        headers.entries(|name, value| match conditions.insert(name.to_owned(), condition(value)?) {
            Some(_) => Err(Error::invalid("a header's name appears twice")),
            None => Ok(()),
        })
    })?;
    Ok(Filter { key: key.read(condition)?, headers: conditions })
}

fn condition(value: Json<'_>) -> Result<Condition> {
    // No value would be "any value" once it is stored.
    let some = |value| {
        Some(texts(value)?).filter(|texts| !texts.is_empty()).ok_or_else(|| Error::invalid("name at least one value"))
    };
    if !value.is_object() {
        return Ok(Condition { equals: some(value)?, ..Condition::default() });
    }
    let [equals, prefix, not] = value.fields(["equals", "prefix", "not"])?;
    Ok(Condition {
        equals: equals.read(some)?.unwrap_or_default(),
        prefixes: prefix.read(some)?.unwrap_or_default(),
        negate: not.read(Json::flag)?.unwrap_or_default(),
    })
}

/// `{"max": 10, "wait": "5s"}`, without the names of topic and subscription.
pub fn parse_receive(body: &[u8]) -> Result<v1::ReceiveRequest> {
    let [max, wait] = fields(body, ["max", "wait"])?;
    let max_messages = max.read(Json::count)?;
    if max_messages == Some(0) {
        return Err(Error::invalid(format!("`max` must be 1 to {}", limits::DELIVERIES)));
    }
    let wait = wait.read(Json::duration)?.map(duration_to_wire);
    Ok(v1::ReceiveRequest { max_messages: max_messages.unwrap_or_default(), wait, ..Default::default() })
}

/// `{"receipts": [...]}`, and what else `action` takes.
pub fn parse_settlement(action: Action, body: &[u8]) -> Result<v1::Settlement> {
    let (receipts, duration, reason, cumulative) = match action {
        Action::Ack => fields(body, ["receipts", "cumulative"]).map(|[all, flag]| (all, None, None, Some(flag))),
        Action::Nack => {
            fields(body, ["receipts", "delay", "reason"]).map(|[all, delay, why]| (all, Some(delay), Some(why), None))
        }
        Action::Reject => fields(body, ["receipts", "reason"]).map(|[all, why]| (all, None, Some(why), None)),
        Action::Extend => {
            fields(body, ["receipts", "visibility_timeout"]).map(|[all, time]| (all, Some(time), None, None))
        }
        Action::Release | Action::Unspecified => fields(body, ["receipts"]).map(|[all]| (all, None, None, None)),
    }?;
    let missing = || Error::invalid(r#"name the deliveries, as in {"receipts": ["..."]}"#);
    Ok(v1::Settlement {
        action: action.into(),
        receipts: receipts.read(texts)?.ok_or_else(missing)?,
        duration: duration.map_or(Ok(None), |field| field.read(Json::duration))?.map(duration_to_wire),
        reason: reason.map_or(Ok(None), |field| field.read(Json::text))?.unwrap_or_default().into_owned(),
        cumulative: cumulative.map_or(Ok(None), |field| field.read(Json::flag))?.unwrap_or_default(),
    })
}

/// `{"to": ...}`: a position, or an object of offsets by partition. Without the names of topic and subscription.
pub fn parse_subscription_seek(body: &[u8]) -> Result<v1::SeekSubscriptionRequest> {
    let [to, dry_run] = fields(body, ["to", "dry_run"])?;
    let dry_run = dry_run.read(Json::flag)?.unwrap_or_default();
    let mut request = v1::SeekSubscriptionRequest { dry_run, ..Default::default() };
    to.read(|to| match to.is_object() {
        true => to.entries(|partition, offset| {
            request
                .offsets
                .insert(Json(partition).count().map_err(|error| error.within("a partition"))?, offset.count()?);
            Ok(())
        }),
        false => position(to).map(|to| request.to = Some(to.into())),
    })?;
    Ok(request)
}

/// `{"partition": 0, "offsets": [7]}`, without the names of topic and subscription.
pub fn parse_cancel(body: &[u8]) -> Result<v1::CancelRequest> {
    let [partition, offsets] = fields(body, ["partition", "offsets"])?;
    let missing = || Error::invalid(r#"name the messages, as in {"partition": 0, "offsets": [7]}"#);
    let (partition, offsets) =
        partition.read(Json::count)?.zip(offsets.read(|all| list(all, Json::count))?).ok_or_else(missing)?;
    Ok(v1::CancelRequest { partition, offsets, ..Default::default() })
}

/// `{"dead_letters": true, "dry_run": true, "bound": "..."}`, without the names of topic and subscription.
pub fn parse_purge(body: &[u8]) -> Result<v1::PurgeSubscriptionRequest> {
    let [dead_letters, dry_run, bound] = fields(body, ["dead_letters", "dry_run", "bound"])?;
    Ok(v1::PurgeSubscriptionRequest {
        dead_letters: dead_letters.read(Json::flag)?.unwrap_or_default(),
        dry_run: dry_run.read(Json::flag)?.unwrap_or_default(),
        bound: bound.read(some_bound)?.unwrap_or_default(),
        ..Default::default()
    })
}

/// `{"dry_run": true, "bound": "..."}`, without the names of topic and subscription.
pub fn parse_subscription_redrive(body: &[u8]) -> Result<v1::RedriveSubscriptionRequest> {
    let [dry_run, bound] = fields(body, ["dry_run", "bound"])?;
    Ok(v1::RedriveSubscriptionRequest {
        dry_run: dry_run.read(Json::flag)?.unwrap_or_default(),
        bound: bound.read(some_bound)?.unwrap_or_default(),
        ..Default::default()
    })
}

/// An empty one would stand for none, and so for everything.
fn some_bound(value: Json<'_>) -> Result<String> {
    let text = Some(value.text()?.into_owned()).filter(|text| !text.is_empty());
    text.ok_or_else(|| Error::invalid("it is empty; send the one that a dry run has answered with"))
}

/// How many messages were `done` away with, as in `{"purged": 3}`, and the bound if it was a dry run.
pub fn cleared(done: &str, count: u64, bound: &str) -> Value {
    Value::from_iter([(done, json!(count))].into_iter().chain(unless_empty(bound).map(|bound| ("bound", json!(bound)))))
}

/// What a subscription's seek would do.
pub fn seek_preview(preview: &v1::SeekSubscriptionResponse) -> Value {
    json!({ "skipped": preview.skipped, "repeated": preview.repeated, "to": preview.offsets })
}

/// Subscriptions without their counts.
pub fn subscriptions(subscriptions: &[v1::Subscription]) -> impl Serialize + '_ {
    BTreeMap::from([("subscriptions", subscriptions.iter().map(subscription).collect::<Vec<_>>())])
}

/// A subscription, its counts if it has them, and its settings.
pub fn subscription(subscription: &v1::Subscription) -> impl Serialize + '_ {
    let settings = subscription.settings.clone().and_then(|wire| SubscriptionSettings::try_from(wire).ok());
    SubscriptionJson {
        name: &subscription.name,
        topic: &subscription.topic,
        counts: subscription.counts.map(|counts| CountsJson {
            backlog: counts.backlog,
            ready: counts.ready,
            behind: counts.behind,
            in_flight: counts.in_flight,
            delayed: counts.delayed,
            blocked: counts.blocked,
            moving: counts.moving,
            stuck: counts.stuck,
            stuck_reason: unless_empty(&subscription.stuck_reason).map(str::to_owned),
            dead_lettered: counts.dead_lettered,
            oldest_age_seconds: counts
                .oldest_age
                .and_then(|age| duration_from_wire("", age).ok())
                .map(|age| age.as_secs_f64()),
            scanning: counts.scanning,
            acked: counts.acked,
            expired: counts.expired,
            overflowed: counts.overflowed,
            dropped: counts.dropped,
            removed: counts.removed,
            purged: counts.purged,
        }),
        settings: settings.map(|settings| SettingsJson {
            mode: settings.mode.name(),
            from: match settings.from {
                Position::Earliest => "earliest".into(),
                Position::Latest => "latest".into(),
                Position::Offset(offset) => offset.0.into(),
                Position::Time(time) => time.to_string().into(),
            },
            visibility_timeout: format_duration(settings.visibility_timeout),
            max_attempts: settings.max_attempts,
            backoff: format_duration(settings.backoff),
            on_exhausted: settings.on_exhausted.name(),
            dead_letter_topic: settings.dead_letter_topic,
            filter: (!settings.filter.is_empty()).then(|| filter_value(&settings.filter)),
            ttl: format_duration(settings.ttl),
            max_length: settings.max_length,
            overflow: settings.overflow.name(),
            dead_letter_expired: settings.dead_letter_expired,
            dead_letter_overflowed: settings.dead_letter_overflowed,
            at_most_once: settings.at_most_once,
            holds_retention: settings.holds_retention,
        }),
        temporary: subscription.temporary,
    }
}

/// In a form that [`parse_filter`] reads back.
fn filter_value(filter: &Filter) -> Value {
    let object = |fields: Vec<(&str, Option<Value>)>| {
        Value::from_iter(fields.into_iter().filter_map(|(name, value)| Some((name, value?))))
    };
    let some = |texts: &[String]| (!texts.is_empty()).then(|| json!(texts));
    let condition = |it: &Condition| {
        object(vec![
            ("equals", some(&it.equals)),
            ("prefix", some(&it.prefixes)),
            ("not", it.negate.then_some(true.into())),
        ])
    };
    let headers = Value::from_iter(filter.headers.iter().map(|(name, it)| (name.as_str(), condition(it))));
    object(vec![
        ("key", filter.key.as_ref().map(condition)),
        ("headers", (!filter.headers.is_empty()).then_some(headers)),
    ])
}

/// A message with its receipt and attempt.
pub fn delivery<'a>(message: &'a StoredMessage, receipt: &'a str, attempt: u32) -> impl Serialize + 'a {
    #[derive(Serialize)]
    struct DeliveryJson<'a, M> {
        receipt: &'a str,
        attempt: u32,
        #[serde(flatten)]
        message: M,
    }
    DeliveryJson { receipt, attempt, message: super::message(message) }
}

/// A message with where it stands.
pub fn peeked<'a>(message: &'a StoredMessage, stands: &'a v1::Explanation) -> impl Serialize + 'a {
    #[derive(Serialize)]
    struct PeekedJson<M, E> {
        #[serde(flatten)]
        message: M,
        #[serde(flatten)]
        explanation: E,
    }
    PeekedJson { message: super::message(message), explanation: explanation(stands) }
}

/// Where a message stands.
pub fn explanation(explanation: &v1::Explanation) -> impl Serialize + '_ {
    ExplanationJson {
        state: &explanation.state,
        explanation: &explanation.text,
        attempts: (!explanation.attempts_unknown).then_some(explanation.attempts),
        until: explanation.until.map(|until| Timestamp::from(until).to_string()),
        worker: unless_empty(&explanation.worker),
        behind: explanation.behind,
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Subscription)]
pub(super) struct SubscriptionJson<'a> {
    name: &'a str,
    topic: &'a str,
    #[serde(flatten)]
    #[schema(ignore)]
    counts: Option<CountsJson>,
    #[serde(flatten)]
    #[schema(value_type = SettingsJson)]
    settings: Option<SettingsJson>,
    temporary: bool,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Counts)]
pub(super) struct CountsJson {
    backlog: u64,
    ready: u64,
    behind: u64,
    in_flight: u64,
    delayed: u64,
    blocked: u64,
    moving: u64,
    stuck: u64,
    stuck_reason: Option<String>,
    dead_lettered: u64,
    oldest_age_seconds: Option<f64>,
    scanning: bool,
    acked: u64,
    expired: u64,
    overflowed: u64,
    dropped: u64,
    removed: u64,
    purged: u64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = SubscriptionSettings)]
pub(super) struct SettingsJson {
    mode: &'static str,
    from: Value,
    visibility_timeout: String,
    max_attempts: u32,
    backoff: String,
    on_exhausted: &'static str,
    dead_letter_topic: String,
    filter: Option<Value>,
    ttl: String,
    max_length: u64,
    overflow: &'static str,
    dead_letter_expired: bool,
    dead_letter_overflowed: bool,
    at_most_once: bool,
    holds_retention: bool,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Explanation)]
pub(super) struct ExplanationJson<'a> {
    state: &'a str,
    explanation: &'a str,
    /// Null once the message has left the queue.
    attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    until: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    worker: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    behind: Option<u64>,
}
