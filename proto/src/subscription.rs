//! The settings of subscriptions. The fields are described in `subscriptions.proto`.

#![expect(missing_docs, reason = "described once, in the API reference")]

use std::time::Duration;

use prost::Message as _;

use crate::units::{duration_within, quoted};
use crate::wire::v1;
pub use crate::wire::v1::{Condition, Filter, Mode, OnExhausted, Overflow};
use crate::{Error, ErrorCode, Message, Position, Result, check_name, duration_from_wire, duration_to_wire, limits};

const FILTER_BYTES: usize = 4 << 10;
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
const LONGEST_TTL: Duration = Duration::from_secs(36_500 * 24 * 3600);

/// How a subscription delivers. No choice is `Unspecified`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubscriptionSettings {
    pub mode: Mode,
    pub from: Position,
    pub visibility_timeout: Duration,
    /// Zero means no limit, as it does for `ttl` and `max_length`.
    pub max_attempts: u32,
    pub backoff: Duration,
    pub on_exhausted: OnExhausted,
    pub dead_letter_topic: String,
    pub filter: Filter,
    pub ttl: Duration,
    pub max_length: u64,
    pub overflow: Overflow,
    pub dead_letter_expired: bool,
    pub dead_letter_overflowed: bool,
    pub at_most_once: bool,
    pub holds_retention: bool,
    pub fair: bool,
}

/// The settings that a request names. The others keep their default or current value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SubscriptionChange {
    pub mode: Option<Mode>,
    pub from: Option<Position>,
    pub visibility_timeout: Option<Duration>,
    pub max_attempts: Option<u32>,
    pub backoff: Option<Duration>,
    pub on_exhausted: Option<OnExhausted>,
    pub dead_letter_topic: Option<String>,
    pub filter: Option<Filter>,
    pub ttl: Option<Duration>,
    pub max_length: Option<u64>,
    pub overflow: Option<Overflow>,
    pub dead_letter_expired: Option<bool>,
    pub dead_letter_overflowed: Option<bool>,
    pub at_most_once: Option<bool>,
    pub holds_retention: Option<bool>,
    pub fair: Option<bool>,
}

// Protobuf's generator leaves this out for messages with maps, and nothing in a filter is a float.
impl Eq for Filter {}

/// Where a subscription's dead letters go unless it says otherwise.
pub fn default_dead_letter_topic(topic: &str, subscription: &str) -> String {
    format!("{topic}.{subscription}.dlq")
}

impl SubscriptionSettings {
    /// The defaults for the subscription `name` of `topic`.
    pub fn new(topic: &str, name: &str) -> Self {
        Self {
            mode: Mode::Shared,
            from: Position::Earliest,
            visibility_timeout: Duration::from_secs(30),
            max_attempts: 5,
            backoff: Duration::from_secs(1),
            on_exhausted: OnExhausted::DeadLetter,
            dead_letter_topic: default_dead_letter_topic(topic, name),
            filter: Filter::default(),
            ttl: Duration::ZERO,
            max_length: 0,
            overflow: Overflow::DropOldest,
            dead_letter_expired: false,
            dead_letter_overflowed: false,
            at_most_once: false,
            holds_retention: true,
            fair: false,
        }
    }

    /// These settings overridden by `change`, if the result is valid for a subscription of `topic`.
    pub fn with(self, topic: &str, change: SubscriptionChange) -> Result<Self> {
        let settings = self.overridden(change);
        duration_within("visibility_timeout", settings.visibility_timeout, limits::VISIBILITY_TIMEOUT)?;
        duration_within("backoff", settings.backoff, Duration::ZERO..=limits::DELAY)?;
        duration_within("ttl", settings.ttl, Duration::ZERO..=LONGEST_TTL)?;
        check_name("topic", &settings.dead_letter_topic).map_err(|error| error.within("`dead_letter_topic`"))?;
        Err(Error::invalid(if settings.dead_letter_topic == topic {
            "`dead_letter_topic` must be another topic than the subscription's own".to_owned()
        } else if settings.on_exhausted == OnExhausted::BlockKey && settings.mode == Mode::Shared {
            "`on_exhausted` can be block_key only in a mode that keeps keys in order, such as fifo".to_owned()
        } else if settings.filter.encoded_len() > FILTER_BYTES {
            format!("`filter` must have at most {FILTER_BYTES} bytes")
        } else {
            return Ok(settings);
        }))
    }

    /// An existing subscription's settings after `change`, if the result is valid and it can get there.
    pub fn changed(&self, topic: &str, change: SubscriptionChange) -> Result<Self> {
        let changed = self.clone().with(topic, change)?;
        let fixed = [
            ("mode", changed.mode == self.mode),
            ("from", changed.from == self.from),
            ("at_most_once", changed.at_most_once == self.at_most_once),
            ("fair", changed.fair == self.fair),
        ];
        match fixed.into_iter().find(|(_, is_same)| !is_same) {
            Some(("from", _)) => Err(Error::new(ErrorCode::Conflict, "`from` cannot be changed; seek instead")),
            Some((name, _)) => {
                Err(Error::new(ErrorCode::Conflict, format!("`{name}` cannot be changed; create another subscription")))
            }
            None => Ok(changed),
        }
    }

    /// Whether the order of each key's messages is kept.
    pub fn is_keyed(&self) -> bool {
        self.mode != Mode::Shared
    }

    /// Whether it has to tell its messages' keys apart.
    pub fn looks_at_keys(&self) -> bool {
        self.is_keyed() || self.fair
    }

    /// Whether each key has one worker, so that the workers must be known.
    pub fn needs_stream(&self) -> bool {
        matches!(self.mode, Mode::KeyShared | Mode::Exclusive)
    }

    /// Whether anything can go to its dead-letter topic.
    pub fn has_dead_letters(&self) -> bool {
        !matches!(self.on_exhausted, OnExhausted::Drop | OnExhausted::BlockKey)
            || self.dead_letter_expired
            || self.dead_letter_overflowed
    }

    /// Whether it refuses publishes when it is full.
    pub fn limits_publishes(&self) -> bool {
        self.max_length > 0 && self.overflow == Overflow::Reject
    }

    /// How long a message waits after a nack of its attempt with this number.
    pub fn backoff_after(&self, attempt: u32) -> Duration {
        self.backoff.saturating_mul(1 << attempt.saturating_sub(1).min(30)).min(LONGEST_BACKOFF.max(self.backoff))
    }

    fn overridden(self, change: SubscriptionChange) -> Self {
        Self {
            mode: change.mode.filter(|it| *it != Mode::Unspecified).unwrap_or(self.mode),
            from: change.from.unwrap_or(self.from),
            visibility_timeout: change.visibility_timeout.unwrap_or(self.visibility_timeout),
            max_attempts: change.max_attempts.unwrap_or(self.max_attempts),
            backoff: change.backoff.unwrap_or(self.backoff),
            on_exhausted: change.on_exhausted.filter(|it| *it != OnExhausted::Unspecified).unwrap_or(self.on_exhausted),
            dead_letter_topic: change.dead_letter_topic.unwrap_or(self.dead_letter_topic),
            filter: change.filter.unwrap_or(self.filter),
            ttl: change.ttl.unwrap_or(self.ttl),
            max_length: change.max_length.unwrap_or(self.max_length),
            overflow: change.overflow.filter(|it| *it != Overflow::Unspecified).unwrap_or(self.overflow),
            dead_letter_expired: change.dead_letter_expired.unwrap_or(self.dead_letter_expired),
            dead_letter_overflowed: change.dead_letter_overflowed.unwrap_or(self.dead_letter_overflowed),
            at_most_once: change.at_most_once.unwrap_or(self.at_most_once),
            holds_retention: change.holds_retention.unwrap_or(self.holds_retention),
            fair: change.fair.unwrap_or(self.fair),
        }
    }
}

impl Filter {
    /// Whether it lets every message pass.
    pub fn is_empty(&self) -> bool {
        self.key.is_none() && self.headers.is_empty()
    }

    pub fn passes(&self, message: &Message) -> bool {
        let values_of = |name: &str| {
            let named = message.headers.iter().filter(|header| header.name == name);
            named.map(|header| header.value.as_deref().unwrap_or_default()).collect::<Vec<_>>()
        };
        self.key.as_ref().is_none_or(|condition| condition.passes(message.key.as_deref().as_slice()))
            && self.headers.iter().all(|(name, condition)| condition.passes(&values_of(name)))
    }
}

impl Condition {
    fn passes(&self, values: &[&[u8]]) -> bool {
        let fits = |value: &&[u8]| {
            (self.equals.is_empty() && self.prefixes.is_empty())
                || self.equals.iter().any(|text| text.as_bytes() == *value)
                || self.prefixes.iter().any(|prefix| value.starts_with(prefix.as_bytes()))
        };
        values.iter().any(fits) != self.negate
    }
}

/// Gives a protobuf enum the names that REST and the command line use.
macro_rules! named {
    ($($kind:ident: $($variant:ident = $name:literal),*;)*) => {$(
        impl $kind {
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* Self::Unspecified => "unspecified" }
            }
        }

        impl std::str::FromStr for $kind {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(Error::invalid(format!("{} is none of {}", quoted(text), [$($name),*].join(", ")))),
                }
            }
        }
    )*};
}

named! {
    Mode: Shared = "shared", Fifo = "fifo", KeyShared = "key_shared", Exclusive = "exclusive";
    OnExhausted: DeadLetter = "dead_letter", BlockKey = "block_key", Drop = "drop";
    Overflow: DropOldest = "drop_oldest", Reject = "reject";
}

impl From<SubscriptionChange> for v1::SubscriptionSettings {
    fn from(change: SubscriptionChange) -> Self {
        Self {
            mode: change.mode.map(Into::into),
            from: change.from.map(Into::into),
            visibility_timeout: change.visibility_timeout.map(duration_to_wire),
            max_attempts: change.max_attempts,
            backoff: change.backoff.map(duration_to_wire),
            on_exhausted: change.on_exhausted.map(Into::into),
            dead_letter_topic: change.dead_letter_topic,
            filter: change.filter,
            ttl: change.ttl.map(duration_to_wire),
            max_length: change.max_length,
            overflow: change.overflow.map(Into::into),
            dead_letter_expired: change.dead_letter_expired,
            dead_letter_overflowed: change.dead_letter_overflowed,
            at_most_once: change.at_most_once,
            holds_retention: change.holds_retention,
            fair: change.fair,
        }
    }
}

impl TryFrom<v1::SubscriptionSettings> for SubscriptionChange {
    type Error = Error;

    fn try_from(wire: v1::SubscriptionSettings) -> Result<Self> {
        fn choice<T: TryFrom<i32>>(name: &str, number: Option<i32>) -> Result<Option<T>> {
            number
                .map(|it| T::try_from(it).map_err(|_| Error::invalid(format!("`{name}` has no value {it}"))))
                .transpose()
        }
        let duration = |name, wire: Option<_>| wire.map(|wire| duration_from_wire(name, wire)).transpose();
        Ok(Self {
            mode: choice("mode", wire.mode)?,
            from: wire.from.map(TryInto::try_into).transpose()?,
            visibility_timeout: duration("visibility_timeout", wire.visibility_timeout)?,
            max_attempts: wire.max_attempts,
            backoff: duration("backoff", wire.backoff)?,
            on_exhausted: choice("on_exhausted", wire.on_exhausted)?,
            dead_letter_topic: wire.dead_letter_topic,
            filter: wire.filter,
            ttl: duration("ttl", wire.ttl)?,
            max_length: wire.max_length,
            overflow: choice("overflow", wire.overflow)?,
            dead_letter_expired: wire.dead_letter_expired,
            dead_letter_overflowed: wire.dead_letter_overflowed,
            at_most_once: wire.at_most_once,
            holds_retention: wire.holds_retention,
            fair: wire.fair,
        })
    }
}

impl From<SubscriptionSettings> for v1::SubscriptionSettings {
    fn from(settings: SubscriptionSettings) -> Self {
        Self::from(SubscriptionChange {
            mode: Some(settings.mode),
            from: Some(settings.from),
            visibility_timeout: Some(settings.visibility_timeout),
            max_attempts: Some(settings.max_attempts),
            backoff: Some(settings.backoff),
            on_exhausted: Some(settings.on_exhausted),
            dead_letter_topic: Some(settings.dead_letter_topic),
            filter: Some(settings.filter).filter(|filter| !filter.is_empty()),
            ttl: Some(settings.ttl),
            max_length: Some(settings.max_length),
            overflow: Some(settings.overflow),
            dead_letter_expired: Some(settings.dead_letter_expired),
            dead_letter_overflowed: Some(settings.dead_letter_overflowed),
            at_most_once: Some(settings.at_most_once),
            holds_retention: Some(settings.holds_retention),
            fair: settings.fair.then_some(true),
        })
    }
}

/// For settings that a broker has checked.
impl TryFrom<v1::SubscriptionSettings> for SubscriptionSettings {
    type Error = Error;

    fn try_from(wire: v1::SubscriptionSettings) -> Result<Self> {
        Ok(Self::new("", "").overridden(wire.try_into()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::parse_filter;

    #[test]
    fn a_filter_passes_what_meets_all_its_conditions() {
        let message = Message::new("").with_key("eu-7").with_header("type", "paid").with_header("type", "gift");
        let passes = |filter: &str| parse_filter(filter).unwrap().passes(&message);
        let good =
            [r#"{"key": {"prefix": "eu-"}}"#, r#"{"headers": {"type": ["x", "gift"], "test": {"not": true}}}"#, "{}"];
        let bad = [
            r#"{"key": "eu-"}"#,
            r#"{"key": "eu-7", "headers": {"test": {}}}"#,
            r#"{"headers": {"type": {"equals": "paid", "not": true}}}"#,
        ];
        assert_eq!((good.map(passes), bad.map(passes)), ([true; 3], [false; 3]));
        assert!(parse_filter(r#"{"key": []}"#).is_err());
    }

    #[test]
    fn the_backoff_doubles_up_to_five_minutes() {
        let settings = SubscriptionSettings::new("t", "s");
        assert_eq!(
            [1, 2, 9, 10, u32::MAX].map(|attempt| settings.backoff_after(attempt).as_secs()),
            [1, 2, 256, 300, 300]
        );
    }
}
