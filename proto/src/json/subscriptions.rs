//! Writes subscriptions and their messages.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::write::unless_empty;
use crate::subscription::{Condition, Filter, SubscriptionSettings};
use crate::units::format_duration;
use crate::wire::v1;
use crate::{Position, StoredMessage, Timestamp};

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
    let stuck_reason = unless_empty(&subscription.stuck_reason);
    SubscriptionJson {
        name: &subscription.name,
        topic: &subscription.topic,
        counts: subscription.counts.map(|counts| CountsJson {
            counts,
            stuck_reason,
            acked_per_second: subscription.acked_per_second,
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
            fair: settings.fair,
        }),
        temporary: subscription.temporary,
        workers: &subscription.workers,
    }
}

/// In a form that [`parse_filter`](super::parse_filter) reads back.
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

/// A message with its receipt and attempt, which the rest of its `delivery` has.
pub fn delivery<'a>(message: &'a StoredMessage, delivery: &'a v1::Delivery) -> impl Serialize + 'a {
    #[derive(Serialize)]
    struct DeliveryJson<'a, M> {
        receipt: &'a str,
        attempt: u32,
        first_delivered_at: Option<String>,
        #[serde(flatten)]
        message: M,
    }
    let first_delivered_at = delivery.first_delivered_at.map(|at| Timestamp::from(at).to_string());
    let (receipt, attempt) = (&delivery.receipt, delivery.attempt);
    DeliveryJson { receipt, attempt, first_delivered_at, message: super::message(message) }
}

/// The answer of a peek, whose messages are `shown` so.
pub fn peeked<'a, M: Serialize + 'a>(answer: &'a v1::PeekResponse, shown: Vec<M>) -> impl Serialize + 'a {
    #[derive(Serialize)]
    struct PageJson<'a, M> {
        messages: Vec<M>,
        #[serde(skip_serializing_if = "str::is_empty")]
        next_page_token: &'a str,
    }
    #[derive(Serialize)]
    struct PeekedJson<'a, M, E> {
        #[serde(skip_serializing_if = "str::is_empty")]
        topic: &'a str,
        #[serde(flatten)]
        message: M,
        #[serde(flatten)]
        explanation: Option<E>,
    }
    let messages = answer.messages.iter().zip(shown).map(|(it, message)| PeekedJson {
        topic: &it.topic,
        message,
        explanation: it.explanation.as_ref().map(explanation),
    });
    PageJson { messages: messages.collect(), next_page_token: &answer.next_page_token }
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
        transaction: unless_empty(&explanation.transaction),
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Subscription)]
pub(super) struct SubscriptionJson<'a> {
    name: &'a str,
    topic: &'a str,
    #[serde(flatten)]
    #[schema(ignore)]
    counts: Option<CountsJson<'a>>,
    #[serde(flatten)]
    #[schema(value_type = SettingsJson)]
    settings: Option<SettingsJson>,
    temporary: bool,
    /// Only if they were asked for, and there are any.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schema(required = false)]
    workers: &'a [v1::SubscriptionWorker],
}

#[derive(Serialize, ToSchema)]
#[schema(as = Counts)]
pub(super) struct CountsJson<'a> {
    #[serde(flatten)]
    #[schema(inline)]
    counts: v1::Counts,
    stuck_reason: Option<&'a str>,
    /// The mean of the last ten seconds.
    acked_per_second: f64,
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
    fair: bool,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Explanation)]
pub(super) struct ExplanationJson<'a> {
    /// One of `ready`, `delayed`, `in_flight`, `behind`, `waits_for_growth`, `blocked`, `moving`, `scanning`, `filtered`,
    /// `settled`, `removed`, `unpublished`, `waits_for_transaction`, `aborted` and `marker`. Or, in a peek,
    /// `dead_letter`.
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
    /// The open one that it waits for, or that has acked it.
    #[serde(skip_serializing_if = "Option::is_none")]
    transaction: Option<&'a str>,
}
