//! The schemas of the OpenAPI description.
//!
//! Requests and most answers derive theirs from the type that reads or writes them. Messages are read and written by
//! hand, to keep their exact bytes, and the types here describe those.

#![expect(dead_code, reason = "these types only describe")]

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use utoipa::openapi::Components;
use utoipa::{OpenApi, ToSchema};

use super::requests::*;
use super::values::Duration;
use super::{cluster, groups, subscriptions, tokens, topics, transactions, write};
use crate::wire::v1;

/// Every schema, by the name that routes know it by.
pub fn all() -> Components {
    #[derive(OpenApi)]
    #[openapi(components(schemas(
        TopicChange,
        Publish,
        Commit,
        GroupSeek,
        GroupRedrive,
        SubscriptionChange,
        Receive,
        Ack,
        Nack,
        Reject,
        Extend,
        Release,
        Cancel,
        SubscriptionSeek,
        SeekPreview,
        SubscriptionRedrive,
        Purge,
        Restoration,
        Erasure,
        Replacement,
        TokenRequest,
        Rotation,
        Failure,
        topics::TopicJson,
        Topics,
        Published,
        Fetched,
        groups::GroupJson,
        Groups,
        Moves,
        subscriptions::SubscriptionJson,
        CountedSubscription,
        Subscriptions,
        Deliveries,
        Peeked,
        Stale,
        Cancelled,
        Redriven,
        Purged,
        cluster::ClusterJson,
        v1::GetTrafficResponse,
        NodeId,
        v1::ReopenTopicResponse,
        tokens::NewToken,
        tokens::Tokens,
        super::deletions::Deletions,
        tokens::Caller,
        tokens::AccessKey,
        Actions,
        Transacted,
        transactions::Transactions,
    )))]
    struct All;

    All::openapi().components.unwrap_or_default()
}

/// A message to publish. It has `body` or `body_base64`.
#[derive(ToSchema)]
#[serde(deny_unknown_fields)]
struct NewMessage {
    key: Option<String>,
    key_base64: Option<String>,
    /// A string is stored as UTF-8, `null` is a tombstone, and anything else is stored as its JSON text.
    body: Option<Value>,
    body_base64: Option<String>,
    headers: Option<BTreeMap<String, HeaderValues>>,
    /// An id is stored once within five minutes.
    id: Option<String>,
    partition: Option<u32>,
    #[schema(maximum = 9)]
    priority: Option<u8>,
    #[schema(format = DateTime)]
    timestamp: Option<String>,
    delay: Option<Duration>,
    ttl: Option<Duration>,
}

/// An array repeats the header.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum HeaderValues {
    One(Option<HeaderValue>),
    Many(Vec<Option<HeaderValue>>),
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum HeaderValue {
    Text(String),
    Binary { base64: String },
}

#[derive(ToSchema)]
#[serde(untagged)]
enum Publish {
    One(Box<NewMessage>),
    Many(Vec<NewMessage>),
}

/// An array for an array.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Published {
    One(Place),
    Many(Vec<Place>),
}

/// What a transaction does: all of it, or none.
#[derive(ToSchema)]
#[serde(deny_unknown_fields)]
struct Actions {
    publish: Option<Vec<Publication>>,
    ack: Option<Vec<Acknowledgement>>,
    commit: Option<Vec<OffsetCommit>>,
}

#[derive(ToSchema)]
#[serde(deny_unknown_fields)]
struct Publication {
    topic: String,
    messages: Vec<NewMessage>,
}

#[derive(ToSchema)]
#[serde(deny_unknown_fields)]
struct Acknowledgement {
    topic: String,
    subscription: String,
    receipts: Vec<String>,
}

/// No member of the group may hold these partitions.
#[derive(ToSchema)]
#[serde(deny_unknown_fields)]
struct OffsetCommit {
    group: String,
    offsets: Vec<v1::PartitionOffset>,
}

macro_rules! answers {
    ($($(#[$doc:meta])* $name:ident { $($fields:tt)* })*) => {
        $($(#[$doc])* #[derive(Serialize, ToSchema)] pub(super) struct $name { $($fields)* })*
    };
}

answers! {
    Failure { error: write::ErrorJson<'static>, }
    Topics { topics: Vec<topics::TopicJson<'static>>, }
    HotKey { key: Option<String>, key_base64: Option<String>, partition: u32, share: f64, }
    Place { partition: u32, offset: Option<u64>, duplicate: Option<bool>, error: Option<write::ErrorJson<'static>>, }
    /// A key or body that is not UTF-8 comes as base64.
    Message {
        partition: u32,
        offset: u64,
        timestamp: String,
        key: Option<String>,
        key_base64: Option<String>,
        body: Option<String>,
        body_base64: Option<String>,
        headers: BTreeMap<String, HeaderValues>,
        id: Option<String>,
        priority: Option<u8>,
        deliver_at: Option<String>,
        expires_at: Option<String>,
        /// If that was asked for, the broker has a schema registry, and the message names a schema.
        decoded: Option<super::Decoded>,
    }
    Fetched { messages: Vec<Message>, next_offset: u64, end: u64, }
    Groups { groups: Vec<groups::OutlineJson<'static>>, }
    Moves { moves: Vec<v1::Move>, }
    CountedSubscription {
        #[serde(flatten)]
        subscription: subscriptions::SubscriptionJson<'static>,
        #[serde(flatten)]
        counts: subscriptions::CountsJson<'static>,
    }
    Subscriptions { subscriptions: Vec<subscriptions::SubscriptionJson<'static>>, }
    Delivery {
        receipt: String,
        attempt: u32,
        first_delivered_at: Option<String>,
        #[serde(flatten)]
        message: Message,
    }
    Deliveries { messages: Vec<Delivery>, }
    ExplainedMessage {
        /// Of a dead letter: the topic that it is in.
        topic: Option<String>,
        #[serde(flatten)]
        message: Message,
        #[serde(flatten)]
        explanation: subscriptions::ExplanationJson<'static>,
    }
    Peeked { messages: Vec<ExplainedMessage>,
        /// If there are older dead letters.
        next_page_token: Option<String>, }
    /// The receipts that no longer held their message.
    Stale { stale: Vec<String>, }
    Cancelled { cancelled: u64, }
    /// A seek to `to` does just this. `repeated` is null if there are too many to count in time.
    SeekPreview { skipped: u64, repeated: Option<u64>, to: BTreeMap<String, u64>, }
    Redriven { redriven: u64, bound: Option<String>,
        /// After a dry run that chooses: a bound of those that it has left.
        rest: Option<String>, }
    Purged { purged: u64, bound: Option<String>, }
    NodeId { id: String, }
    /// For each publication, where its messages are.
    Transacted { published: Vec<Vec<Place>>, }
}

#[cfg(test)]
mod tests {
    use super::super::*;
    use crate::wire::v1::Action;

    #[test]
    fn each_request_is_described_with_the_fields_that_its_reader_takes() {
        let body = br#"{"no such field at all": 1}"#;
        let settlement = |action| parse_settlement(action, body).err();
        let actions = |request: &'static str| parse_actions(&request.into(), crate::Timestamp(0)).err();
        let refusals = [
            ("Actions", actions(r#"{"no such field at all": 1}"#)),
            ("Publication", actions(r#"{"publish": [{"no such field at all": 1}]}"#)),
            ("Acknowledgement", actions(r#"{"ack": [{"no such field at all": 1}]}"#)),
            ("OffsetCommit", actions(r#"{"commit": [{"no such field at all": 1}]}"#)),
            ("TopicChange", parse_settings(body).err()),
            ("NewMessage", parse_publish(&body[..].into(), crate::Timestamp(0)).err()),
            ("Commit", parse_commit(body).err()),
            ("GroupSeek", parse_group_seek(String::new(), body).err()),
            ("GroupRedrive", parse_group_redrive(body).err()),
            ("SubscriptionChange", parse_subscription(body).err()),
            ("Filter", parse_filter(str::from_utf8(body).unwrap()).err()),
            ("Receive", parse_receive(body).err()),
            ("Ack", settlement(Action::Ack)),
            ("Nack", settlement(Action::Nack)),
            ("Reject", settlement(Action::Reject)),
            ("Extend", settlement(Action::Extend)),
            ("Release", settlement(Action::Release)),
            ("Cancel", parse_cancel(body).err()),
            ("SubscriptionSeek", parse_subscription_seek(body).err()),
            ("SubscriptionRedrive", parse_subscription_redrive(body).err()),
            ("Purge", parse_purge(body).err()),
            ("Restoration", parse_restoration(body).err()),
            ("Erasure", parse_erasure(body).err()),
            ("Replacement", parse_replacement(body).err()),
            ("TokenRequest", parse_token(body).err()),
            ("Rotation", parse_rotation(body).err()),
        ];
        let schemas = serde_json::to_value(super::all().schemas).unwrap();
        let requests = schemas.as_object().unwrap().values().filter(|schema| schema["additionalProperties"] == false);
        assert_eq!(requests.count(), refusals.len());
        for (name, refusal) in refusals {
            let message = refusal.unwrap().message;
            let mut taken: Vec<_> = message.split_once("the known ones are ").unwrap().1.split(", ").collect();
            taken.sort_unstable();
            let mut described: Vec<_> = schemas[name]["properties"].as_object().unwrap().keys().collect();
            described.sort_unstable();
            assert_eq!(described, taken, "{name}");
        }
    }
}
