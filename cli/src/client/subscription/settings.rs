//! A subscription's settings, as flags and as text.

use std::time::Duration;

use clap::Args;
use tidelog_client::subscription::{Filter, Mode, OnExhausted, Overflow};
use tidelog_client::{Position, SubscriptionChange, SubscriptionSettings};
use tidelog_proto::json::parse_filter;
use tidelog_proto::units::{format_duration, parse_duration};

use crate::client::{position, topic_name};

// What a subscription keeps for life.
#[derive(Args, Default)]
pub(crate) struct Fixed {
    /// Which worker gets a message: any; any, one of a key at a time; one for each key; or one for all [default: shared]
    #[arg(long, value_name = "shared|fifo|key_shared|exclusive")]
    mode: Option<Mode>,
    /// Where it starts in each partition; a time is RFC 3339, or before now as in -15m [default: earliest]
    #[arg(long, value_name = "earliest|latest|OFFSET|TIME", value_parser = position, allow_hyphen_values = true)]
    from: Option<Position>,

    /// Settle each message as it is delivered, so that a crash loses it in place of repeating it
    #[arg(long)]
    at_most_once: bool,
    /// Have keys take turns, so that one with a long backlog delays no other
    #[arg(long)]
    fair: bool,
}

#[derive(Args)]
pub(crate) struct Alterable {
    /// How long a worker has a message before it is delivered again. A new subscription has 30s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    visibility_timeout: Option<Duration>,
    /// How often a message is delivered at most; 0 sets no limit. A new subscription has 5
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// The wait after a first nack, which then doubles. A new subscription has 1s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    backoff: Option<Duration>,
    /// What becomes of a message that is rejected or out of attempts. A new subscription has dead_letter
    #[arg(long, value_name = "dead_letter|block_key|drop")]
    on_exhausted: Option<OnExhausted>,
    /// Where dead letters go. A new subscription has TOPIC.SUBSCRIPTION.dlq
    #[arg(long, value_name = "TOPIC", value_parser = topic_name)]
    dead_letter_topic: Option<String>,
    /// Which messages it gets, such as '{"key": {"prefix": "eu-"}, "headers": {"type": ["paid", "refunded"]}}', or '{}'
    /// for all. A change holds for what is published from then on
    #[arg(long, value_name = "JSON", value_parser = parse_filter)]
    filter: Option<Filter>,
    /// How long after it is due a message may be delivered; 0s, as in a new subscription, sets no limit
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// The most unsettled messages; 0, as in a new subscription, sets no limit
    #[arg(long, value_name = "N")]
    max_length: Option<u64>,
    /// What happens at that limit. A new subscription has drop_oldest
    #[arg(long, value_name = "drop_oldest|reject")]
    overflow: Option<Overflow>,
    /// Make dead letters of expired messages
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    dead_letter_expired: Option<bool>,
    /// Make dead letters of those that the length limit drops
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    dead_letter_overflowed: Option<bool>,
    /// Have retention by age spare what is not settled, as it does for a new subscription
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    holds_retention: Option<bool>,
}

impl Alterable {
    pub(super) fn change(self, fixed: Fixed) -> SubscriptionChange {
        SubscriptionChange {
            mode: fixed.mode,
            from: fixed.from,
            filter: self.filter,
            at_most_once: fixed.at_most_once.then_some(true),
            fair: fixed.fair.then_some(true),
            visibility_timeout: self.visibility_timeout,
            max_attempts: self.max_attempts,
            backoff: self.backoff,
            on_exhausted: self.on_exhausted,
            dead_letter_topic: self.dead_letter_topic,
            ttl: self.ttl,
            max_length: self.max_length,
            overflow: self.overflow,
            dead_letter_expired: self.dead_letter_expired,
            dead_letter_overflowed: self.dead_letter_overflowed,
            holds_retention: self.holds_retention,
        }
    }
}

/// The settings that have an effect, by name. `filter` is the filter's JSON.
pub(super) fn rows(settings: &SubscriptionSettings, filter: &serde_json::Value) -> Vec<(&'static str, String)> {
    let fate = |is_kept| if is_kept { ", into dead letters" } else { "" };
    let attempts = match settings.max_attempts {
        _ if settings.at_most_once => "at most once".to_owned(),
        0 => "no limit".to_owned(),
        most => format!("{most}, then {}", settings.on_exhausted.name()),
    };
    let length =
        format!("{}, then {}{}", settings.max_length, settings.overflow.name(), fate(settings.dead_letter_overflowed));
    let rows = [
        (true, "mode", settings.mode.name().to_owned()),
        (settings.fair, "fair", "keys take turns".to_owned()),
        (!settings.filter.is_empty(), "filter", filter.to_string()),
        (true, "visibility timeout", format_duration(settings.visibility_timeout)),
        (true, "attempts", attempts),
        (true, "backoff", format_duration(settings.backoff)),
        (true, "dead-letter topic", settings.dead_letter_topic.clone()),
        (!settings.ttl.is_zero(), "time to live", format_duration(settings.ttl) + fate(settings.dead_letter_expired)),
        (settings.max_length > 0, "length limit", length),
        (!settings.holds_retention, "retention", "does not wait for it".to_owned()),
    ];
    rows.into_iter().filter_map(|(applies, name, value)| applies.then_some((name, value))).collect()
}
