//! The bodies of requests. One declaration reads each, and describes it for OpenAPI.

use std::collections::BTreeMap;

use serde::Deserialize;
use utoipa::ToSchema;

use super::deserializer::{parse, parse_needing};
use super::tokens::Grant;
use super::values::{Choice, Condition, Duration, Position, Positions, Size};
use crate::subscription::{self, Mode, OnExhausted, Overflow};
use crate::wire::v1::{self, Action};
use crate::{Error, Result, SettingsChange, Timestamp, duration_to_wire, limits};

macro_rules! requests {
    ($($(#[$doc:meta])* $name:ident { $($fields:tt)* })*) => {
        $($(#[$doc])* #[derive(Deserialize, ToSchema)] #[serde(deny_unknown_fields)] pub(super) struct $name { $($fields)* })*
    };
}

requests! {
    /// The settings of a topic.
    TopicChange {
        #[schema(minimum = 1, maximum = 10_000)]
        partitions: Option<u32>,
        /// 1, 3 or 5.
        #[schema(minimum = 1, maximum = 5)]
        replicas: Option<u32>,
        retention: Option<Duration>,
        retention_bytes: Option<Size>,
        compact: Option<bool>,
        segment_bytes: Option<Size>,
        segment_age: Option<Duration>,
        tombstone_grace: Option<Duration>,
        drop_settled: Option<bool>,
        expire_compacted: Option<bool>,
        compaction_delay: Option<Duration>,
        compaction_deadline: Option<Duration>,
        #[schema(maximum = 100)]
        dirty_percent: Option<u32>,
        append_time: Option<bool>,
        max_timestamp_age: Option<Duration>,
        max_timestamp_lead: Option<Duration>,
        max_message_bytes: Option<Size>,
    }
    Restoration {
        /// Needed if several that are deleted have had the name.
        id: Option<u64>,
        /// The name that it is to have, in place of its old one.
        new_name: Option<String>,
    }
    Erasure {
        /// Without it, all that are deleted and have had the name.
        id: Option<u64>,
    }
    Commit {
        /// The next offset to read.
        committed: u64,
    }
    /// It has `to` or `moves`.
    GroupSeek {
        to: Option<Position>,
        topic: Option<String>,
        partitions: Option<Vec<u32>>,
        dry_run: Option<bool>,
        /// The answer of a dry run, to do exactly that.
        moves: Option<Vec<v1::Move>>,
    }
    GroupRedrive {
        /// The group's `dead_letter_ends`, to redrive only the letters that were counted.
        until: Option<Vec<v1::PartitionOffset>>,
    }
    /// The settings of a subscription.
    SubscriptionChange {
        #[schema(value_type = Option<String>, pattern = "^(shared|fifo|key_shared|exclusive)$")]
        mode: Option<Choice<Mode>>,
        from: Option<Position>,
        visibility_timeout: Option<Duration>,
        max_attempts: Option<u32>,
        backoff: Option<Duration>,
        #[schema(value_type = Option<String>, pattern = "^(dead_letter|block_key|drop)$")]
        on_exhausted: Option<Choice<OnExhausted>>,
        dead_letter_topic: Option<String>,
        filter: Option<Filter>,
        ttl: Option<Duration>,
        max_length: Option<u64>,
        #[schema(value_type = Option<String>, pattern = "^(drop_oldest|reject)$")]
        overflow: Option<Choice<Overflow>>,
        dead_letter_expired: Option<bool>,
        dead_letter_overflowed: Option<bool>,
        at_most_once: Option<bool>,
        holds_retention: Option<bool>,
        fair: Option<bool>,
    }
    Filter { key: Option<Condition>, headers: Option<BTreeMap<String, Condition>>, }
    Receive {
        #[schema(minimum = 1, maximum = 10_000)]
        max: Option<u32>,
        wait: Option<Duration>,
        /// For these messages, in place of the subscription's.
        visibility_timeout: Option<Duration>,
        /// In `fifo` mode, lets the answer have several messages of a key.
        several_per_key: Option<bool>,
        /// A receive with the same id gets the messages that are still in flight from this one.
        id: Option<String>,
    }
    Ack { receipts: Vec<String>, cumulative: Option<bool>, even_if_late: Option<bool>, }
    Nack { receipts: Vec<String>, delay: Option<Duration>, reason: Option<String>, }
    Reject { receipts: Vec<String>, reason: Option<String>, }
    Extend { receipts: Vec<String>, visibility_timeout: Option<Duration>, even_if_late: Option<bool>, }
    Release { receipts: Vec<String>, }
    Cancel { partition: u32, offsets: Vec<u64>, }
    SubscriptionSeek { to: Positions, dry_run: Option<bool>, }
    /// With the `bound` that a dry run has answered with, no more is done than that has counted.
    SubscriptionRedrive {
        dry_run: Option<bool>,
        bound: Option<String>,
        /// Only letters whose reason contains this text.
        reason: Option<String>,
        key: Option<String>,
        /// Only those that became dead letters at this time or later.
        #[schema(format = DateTime)]
        since: Option<String>,
        /// And before this one.
        #[schema(format = DateTime)]
        until: Option<String>,
        /// Only so many: the oldest.
        #[schema(minimum = 1, maximum = 1_000_000)]
        count: Option<u32>,
        /// Only those at these places in a dead-letter topic.
        letters: Option<Vec<v1::PartitionOffset>>,
    }
    /// With the `bound` that a dry run has answered with, no more is done than that has counted.
    Purge { dead_letters: Option<bool>, dry_run: Option<bool>, bound: Option<String>, }
    /// The metadata node that takes a member's place.
    Replacement {
        id: u64,
        address: String,
    }
    TokenRequest {
        name: String,
        grants: Vec<Grant>,
        /// If there are any, it may use only the groups and subscriptions with these names or prefixes.
        consumers: Option<Vec<String>>,
        /// The transactional ids that it may use: names or prefixes.
        transactional_ids: Option<Vec<String>>,
        /// A second, at each broker.
        max_requests: Option<u64>,
        max_bytes: Option<Size>,
        /// How long it is valid from its creation, and again from each rotation.
        lifetime: Option<Duration>,
        /// Each is `NAME=VALUE`. Whoever shows an OIDC token with one of them has these rights, and there is no secret.
        claims: Option<Vec<String>>,
        /// The same for a client certificate with one of these names.
        certificates: Option<Vec<String>>,
    }
    Rotation {
        /// How long the present secret still works. The default is an hour.
        overlap: Option<Duration>,
    }
}

/// Checks that a body is blank or an empty object.
pub fn parse_nothing(body: &[u8]) -> Result<()> {
    #[derive(Deserialize)]
    struct Nothing {}

    parse(body).map(|Nothing {}| ())
}

/// The settings of a topic that a body names. A blank body names none, and neither does a field that is `null`.
pub fn parse_settings(body: &[u8]) -> Result<SettingsChange> {
    let it: TopicChange = parse(body)?;
    Ok(SettingsChange {
        partitions: it.partitions,
        replicas: it.replicas,
        retention: it.retention.map(|it| it.0),
        retention_bytes: it.retention_bytes.map(|it| it.0),
        compact: it.compact,
        segment_bytes: it.segment_bytes.map(|it| it.0),
        segment_age: it.segment_age.map(|it| it.0),
        tombstone_grace: it.tombstone_grace.map(|it| it.0),
        drop_settled: it.drop_settled,
        expire_compacted: it.expire_compacted,
        compaction_delay: it.compaction_delay.map(|it| it.0),
        compaction_deadline: it.compaction_deadline.map(|it| it.0),
        dirty_percent: it.dirty_percent,
        append_time: it.append_time,
        max_timestamp_age: it.max_timestamp_age.map(|it| it.0),
        max_timestamp_lead: it.max_timestamp_lead.map(|it| it.0),
        max_message_bytes: it.max_message_bytes.map(|it| it.0),
    })
}

/// The id and the new name of what is to be restored. They are zero and empty if the body has none.
pub fn parse_restoration(body: &[u8]) -> Result<(u64, String)> {
    parse(body).map(|Restoration { id, new_name }| (id.unwrap_or_default(), new_name.unwrap_or_default()))
}

/// The id of what is to be erased, or zero.
pub fn parse_erasure(body: &[u8]) -> Result<u64> {
    parse(body).map(|Erasure { id }| id.unwrap_or_default())
}

/// The offset in `{"committed": 6}`.
pub fn parse_commit(body: &[u8]) -> Result<u64> {
    parse_needing(body, r#"name the next offset to read, as in {"committed": 6}"#).map(|Commit { committed }| committed)
}

/// Where `group` is to go on.
pub fn parse_group_seek(group: String, body: &[u8]) -> Result<v1::SeekGroupRequest> {
    let GroupSeek { to, topic, partitions, dry_run, moves } =
        parse_needing(body, "a move has a `topic`, a `partition` and a `to`")?;
    let (to, moves) = (to.map(|to| to.0.into()), moves.unwrap_or_default());
    if to.is_none() && moves.is_empty() {
        return Err(Error::invalid(r#"say where the group is to go on, as in {"to": "earliest"}"#));
    }
    if partitions.as_ref().is_some_and(Vec::is_empty) {
        return Err(Error::invalid("`partitions` is empty; name some, or leave it out to move all"));
    }
    let (topic, partitions) = (topic.unwrap_or_default(), partitions.unwrap_or_default());
    Ok(v1::SeekGroupRequest { group, to, topic, partitions, dry_run: dry_run == Some(true), moves })
}

/// Up to where a group's dead letters are to be redriven. `None` stands for all of them.
pub fn parse_group_redrive(body: &[u8]) -> Result<Option<Vec<v1::PartitionOffset>>> {
    parse_needing(body, "an end has a `topic`, a `partition` and an `offset`").map(|GroupRedrive { until }| until)
}

/// The settings of a subscription that a body names.
pub fn parse_subscription(body: &[u8]) -> Result<subscription::SubscriptionChange> {
    let it: SubscriptionChange = parse(body)?;
    Ok(subscription::SubscriptionChange {
        mode: it.mode.map(|it| it.0),
        from: it.from.map(|it| it.0),
        visibility_timeout: it.visibility_timeout.map(|it| it.0),
        max_attempts: it.max_attempts,
        backoff: it.backoff.map(|it| it.0),
        on_exhausted: it.on_exhausted.map(|it| it.0),
        dead_letter_topic: it.dead_letter_topic,
        ttl: it.ttl.map(|it| it.0),
        max_length: it.max_length,
        overflow: it.overflow.map(|it| it.0),
        dead_letter_expired: it.dead_letter_expired,
        dead_letter_overflowed: it.dead_letter_overflowed,
        at_most_once: it.at_most_once,
        holds_retention: it.holds_retention,
        fair: it.fair,
        filter: it.filter.map(Filter::into_domain),
    })
}

/// A filter such as `{"key": {"prefix": "eu-"}, "headers": {"type": ["paid", "refunded"]}}`.
pub fn parse_filter(text: &str) -> Result<subscription::Filter> {
    parse(text.as_bytes()).map(Filter::into_domain)
}

impl Filter {
    fn into_domain(self) -> subscription::Filter {
        let headers = self.headers.into_iter().flatten().map(|(name, condition)| (name, condition.0));
        subscription::Filter { key: self.key.map(|condition| condition.0), headers: headers.collect() }
    }
}

/// `{"max": 10, "wait": "5s"}`, without the names of topic and subscription.
pub fn parse_receive(body: &[u8]) -> Result<v1::ReceiveRequest> {
    let Receive { max, wait, visibility_timeout, several_per_key, id } = parse(body)?;
    if max == Some(0) {
        return Err(Error::invalid(format!("`max` must be 1 to {}", limits::DELIVERIES)));
    }
    Ok(v1::ReceiveRequest {
        max_messages: max.unwrap_or_default(),
        wait: wait.map(|it| duration_to_wire(it.0)),
        visibility_timeout: visibility_timeout.map(|it| duration_to_wire(it.0)),
        several_per_key: several_per_key == Some(true),
        id: id.unwrap_or_default(),
        ..Default::default()
    })
}

/// `{"receipts": [...]}`, and what else `action` takes.
pub fn parse_settlement(action: Action, body: &[u8]) -> Result<v1::Settlement> {
    let hint = r#"name the deliveries, as in {"receipts": ["..."]}"#;
    let of = |receipts, duration: Option<Duration>, reason: Option<String>| v1::Settlement {
        action: action.into(),
        receipts,
        duration: duration.map(|it| duration_to_wire(it.0)),
        reason: reason.unwrap_or_default(),
        ..Default::default()
    };
    match action {
        Action::Ack => parse_needing(body, hint).map(|it: Ack| v1::Settlement {
            cumulative: it.cumulative == Some(true),
            even_if_late: it.even_if_late == Some(true),
            ..of(it.receipts, None, None)
        }),
        Action::Nack => parse_needing(body, hint).map(|it: Nack| of(it.receipts, it.delay, it.reason)),
        Action::Reject => parse_needing(body, hint).map(|it: Reject| of(it.receipts, None, it.reason)),
        Action::Extend => parse_needing(body, hint).map(|it: Extend| v1::Settlement {
            even_if_late: it.even_if_late == Some(true),
            ..of(it.receipts, it.visibility_timeout, None)
        }),
        Action::Release | Action::Unspecified => {
            parse_needing(body, hint).map(|it: Release| of(it.receipts, None, None))
        }
    }
}

/// `{"to": ...}`: a position, or an object of offsets by partition. Without the names of topic and subscription.
pub fn parse_subscription_seek(body: &[u8]) -> Result<v1::SeekSubscriptionRequest> {
    let SubscriptionSeek { to: Positions((to, offsets)), dry_run } =
        parse_needing(body, "say where to go on: either at a position, or at offsets by partition")?;
    Ok(v1::SeekSubscriptionRequest {
        to: to.map(Into::into),
        offsets,
        dry_run: dry_run == Some(true),
        ..Default::default()
    })
}

/// `{"partition": 0, "offsets": [7]}`, without the names of topic and subscription.
pub fn parse_cancel(body: &[u8]) -> Result<v1::CancelRequest> {
    let Cancel { partition, offsets } =
        parse_needing(body, r#"name the messages, as in {"partition": 0, "offsets": [7]}"#)?;
    Ok(v1::CancelRequest { partition, offsets, ..Default::default() })
}

/// `{"dead_letters": true, "dry_run": true, "bound": "..."}`, without the names of topic and subscription.
pub fn parse_purge(body: &[u8]) -> Result<v1::PurgeSubscriptionRequest> {
    let Purge { dead_letters, dry_run, bound } = parse(body)?;
    let (dead_letters, dry_run) = (dead_letters == Some(true), dry_run == Some(true));
    Ok(v1::PurgeSubscriptionRequest { dead_letters, dry_run, bound: some_bound(bound)?, ..Default::default() })
}

/// `{"dry_run": true, "bound": "..."}` and any choice, without the names of topic and subscription.
pub fn parse_subscription_redrive(body: &[u8]) -> Result<v1::RedriveSubscriptionRequest> {
    let SubscriptionRedrive { dry_run, bound, reason, key, since, until, count, letters } =
        parse_needing(body, "a letter has a `topic`, a `partition` and an `offset`")?;
    // Each of these would stand for no condition, and so for everything.
    let void = [
        ("reason", reason.as_deref() == Some("")),
        ("count", count == Some(0)),
        ("letters", letters.as_ref().is_some_and(Vec::is_empty)),
    ];
    if let Some((name, _)) = void.into_iter().find(|(_, is_void)| *is_void) {
        return Err(Error::invalid(format!("`{name}` chooses nothing; leave it out to redrive all")));
    }
    let time = |name: &str, text: Option<String>| {
        text.map(|text| text.parse().map(Timestamp::into)).transpose().map_err(|error: Error| error.within(name))
    };
    let choice = v1::RedriveChoice {
        reason: reason.unwrap_or_default(),
        key: key.map(Into::into),
        since: time("`since`", since)?,
        until: time("`until`", until)?,
        count: count.unwrap_or_default(),
        letters: letters.unwrap_or_default(),
    };
    Ok(v1::RedriveSubscriptionRequest {
        dry_run: dry_run == Some(true),
        bound: some_bound(bound)?,
        choice: Some(choice),
        ..Default::default()
    })
}

/// An empty one would stand for none, and so for everything.
fn some_bound(bound: Option<String>) -> Result<String> {
    if bound.as_deref() == Some("") {
        return Err(Error::invalid("`bound`: it is empty; send the one that a dry run has answered with"));
    }
    Ok(bound.unwrap_or_default())
}

/// The id and the address of the metadata node that takes a member's place.
pub fn parse_replacement(body: &[u8]) -> Result<(u64, String)> {
    let hint = r#"name the new node, as in {"id": 4, "address": "HOST:PORT"}"#;
    parse_needing(body, hint).map(|Replacement { id, address }| (id, address))
}

/// `{"name": "shop", "grants": [{"right": "produce", "topics": "orders"}]}`, with any limits.
pub fn parse_token(body: &[u8]) -> Result<v1::CreateTokenRequest> {
    let hint = r#"a token has a `name` and `grants`, and a grant has both fields of {"right": "consume", "topics": "orders.*"}"#;
    let TokenRequest {
        name,
        grants,
        consumers,
        transactional_ids,
        max_requests,
        max_bytes,
        lifetime,
        claims,
        certificates,
    } = parse_needing(body, hint)?;
    let grant = |Grant { right, topics }| {
        let right: v1::Right = right.parse().map_err(|error: Error| error.within("`grants`: `right`"))?;
        Ok(v1::Grant { right: right.into(), topics })
    };
    let settings = v1::TokenSettings {
        grants: grants.into_iter().map(grant).collect::<Result<_>>()?,
        consumers: consumers.unwrap_or_default(),
        transactional_ids: transactional_ids.unwrap_or_default(),
        max_requests: max_requests.unwrap_or_default(),
        max_bytes: max_bytes.map_or(0, |size| size.0),
        lifetime: lifetime.map(|it| duration_to_wire(it.0)),
        claims: claims.unwrap_or_default(),
        certificates: certificates.unwrap_or_default(),
    };
    Ok(v1::CreateTokenRequest { name, settings: Some(settings) })
}

/// `{"overlap": "1h"}`, or nothing. The caller fills the name in.
pub fn parse_rotation(body: &[u8]) -> Result<v1::RotateTokenRequest> {
    let Rotation { overlap } = parse(body)?;
    Ok(v1::RotateTokenRequest { overlap: overlap.map(|it| duration_to_wire(it.0)), ..Default::default() })
}
