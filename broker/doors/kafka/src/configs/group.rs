//! A group's settings. Those of a share group can be changed, also before it exists.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use kafka_protocol::ResponseError;
use tidelog_metadata::{Catalog, KafkaEdit};
use tidelog_proto::subscription::{OnExhausted, SubscriptionChange};
use tidelog_proto::units::quoted;
use tidelog_proto::{Position, Timestamp, check_name, limits};

use super::edit::Operation;
use super::values::{Kind, int};
use super::{Asked, DEFAULT, Entry, SET_FOR_GROUP, entry};
use crate::groups::assigned;
use crate::refusal::{Refusal, Refused};

const RESET: &str = "share.auto.offset.reset";
const LOCK: &str = "share.record.lock.duration.ms";
const DELIVERIES: &str = "share.delivery.count.limit";
const RENEWAL: &str = "share.renew.acknowledge.enable";
const HEARTBEAT: &str = "share.heartbeat.interval.ms";
const SESSION: &str = "share.session.timeout.ms";
const DEAD_LETTERS: &str = "errors.deadletterqueue.topic.name";

struct Config {
    name: &'static str,
    kind: Kind,
    default: &'static str,
    /// Why it can have no other value, if that is so.
    fixed: Option<&'static str>,
}

const fn free(name: &'static str, kind: Kind, default: &'static str) -> Config {
    Config { name, kind, default, fixed: None }
}

const fn fixed(name: &'static str, kind: Kind, default: &'static str, why: &'static str) -> Config {
    Config { name, kind, default, fixed: Some(why) }
}

const fn time(range: std::ops::RangeInclusive<Duration>) -> Kind {
    Kind::Int(range.start().as_millis() as i64..=range.end().as_millis() as i64)
}

static CONFIGS: [Config; 12] = [
    free(
        RESET,
        Kind::Text(|it| start(it, Timestamp(0)).is_some(), "earliest, latest or like by_duration:PT1H"),
        "latest",
    ),
    free(LOCK, time(limits::VISIBILITY_TIMEOUT), "30000"),
    free(DELIVERIES, Kind::Int(1..=i16::MAX as i64), "5"),
    free(RENEWAL, Kind::Boolean, "true"),
    free(HEARTBEAT, int(100), "5000"),
    free(SESSION, time(limits::SESSION_TIMEOUT), "45000"),
    free(DEAD_LETTERS, Kind::Text(|it| it.is_empty() || check_name("topic", it).is_ok(), "a topic's name"), ""),
    fixed("errors.deadletterqueue.copy.record.enable", Kind::Boolean, "true", "a dead letter is the whole message"),
    fixed(
        "share.isolation.level",
        Kind::Choice(&["read_committed", "read_uncommitted"]),
        "read_committed",
        "a subscription delivers only what is committed",
    ),
    fixed("share.partition.max.record.locks", int(1), "100000", "subscriptions have a limit of their own"),
    fixed("share.assignment.interval.ms", int(0), "0", "every member has every partition at once"),
    fixed("share.assignor.offload.enable", Kind::Boolean, "false", "there is no assignor to run"),
];

fn named(name: &str) -> Option<&'static Config> {
    CONFIGS.iter().find(|config| config.name == name)
}

/// Where a value of `share.auto.offset.reset` starts a group, if it is valid.
fn start(reset: &str, now: Timestamp) -> Option<Position> {
    let duration = match reset {
        "earliest" => return Some(Position::Earliest),
        "latest" => return Some(Position::Latest),
        _ => reset.strip_prefix("by_duration:").filter(|it| it.starts_with(['P', 'p']) && it.len() < 64)?,
    };
    let duration = duration.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    Some(Position::Time(Timestamp(now.0.saturating_sub(duration.as_millis().try_into().ok()?).max(0))))
}

/// What has been set for one group.
pub(crate) struct Settings(BTreeMap<String, String>);

impl Settings {
    pub(crate) fn of(catalog: &Catalog, group: &str) -> Self {
        Self(catalog.share_group(group).map(|group| group.settings.clone()).unwrap_or_default())
    }

    pub(crate) fn heartbeat_interval(&self) -> Duration {
        self.duration(HEARTBEAT)
    }

    pub(crate) fn session_timeout(&self) -> Duration {
        self.duration(SESSION)
    }

    pub(crate) fn lock_duration(&self) -> Duration {
        self.duration(LOCK)
    }

    pub(crate) fn allows_renewal(&self) -> bool {
        self.value(RENEWAL) == "true"
    }

    /// For a subscription that the group creates.
    pub(crate) fn for_new_subscription(&self, now: Timestamp) -> SubscriptionChange {
        SubscriptionChange { from: start(self.value(RESET), now), ..self.for_subscription(|_| true) }
    }

    /// What the settings whose names are `wanted` mean to a subscription that exists.
    fn for_subscription(&self, wanted: impl Fn(&str) -> bool) -> SubscriptionChange {
        let target = wanted(DEAD_LETTERS).then(|| self.value(DEAD_LETTERS));
        SubscriptionChange {
            visibility_timeout: wanted(LOCK).then(|| self.lock_duration()),
            max_attempts: self.value(DELIVERIES).parse().ok().filter(|_| wanted(DELIVERIES)),
            on_exhausted: target.map(|it| if it.is_empty() { OnExhausted::Drop } else { OnExhausted::DeadLetter }),
            dead_letter_topic: target.filter(|it| !it.is_empty()).map(str::to_owned),
            ..SubscriptionChange::default()
        }
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        let of_consumers = [
            ("consumer.heartbeat.interval.ms", assigned::HEARTBEAT_INTERVAL),
            ("consumer.session.timeout.ms", assigned::SESSION_TIMEOUT),
        ];
        let of_consumers =
            of_consumers.map(|(name, time)| entry(name, &int(1), time.as_millis(), DEFAULT).with_read_only(true));
        let shared = CONFIGS.iter().map(|Config { name, kind, .. }| {
            entry(name, kind, self.value(name), if self.0.contains_key(*name) { SET_FOR_GROUP } else { DEFAULT })
        });
        of_consumers.into_iter().chain(shared).collect()
    }

    /// The edit of the group's record that does all this, and the change of its subscriptions. Of two operations on one
    /// name, the later counts.
    pub(super) fn plan(self, asked: Vec<Asked>) -> Refused<(KafkaEdit, SubscriptionChange)> {
        let (mut edit, invalid) = (KafkaEdit::default(), |why| Refusal::new(ResponseError::InvalidConfig, why));
        for (name, (operation, value)) in BTreeMap::from_iter(asked.into_iter().map(|it| (it.0, (it.1, it.2)))) {
            let config = match (operation, named(name)) {
                // What the group has never set is left as its subscriptions have it.
                (Operation::Delete, _) => {
                    edit.removed.extend(self.0.contains_key(name).then(|| name.to_owned()));
                    continue;
                }
                (Operation::Set, Some(config)) => config,
                (_, Some(_)) => return Err(invalid(format!("`{name}` is no list"))),
                (_, None) => return Err(invalid(format!("{} is no setting of a share group", quoted(name)))),
            };
            let value =
                config.kind.normalize(value.unwrap_or_default()).map_err(|why| invalid(format!("`{name}` {why}")))?;
            if let Some(why) = config.fixed.filter(|_| value != config.default) {
                return Err(invalid(format!("`{name}` is {} here, and cannot be {value}: {why}", config.default)));
            }
            edit.set.insert(name.to_owned(), value);
        }
        let kept = self.0.into_iter().filter(|(name, _)| !edit.removed.contains(name));
        let after = Self(kept.chain(edit.set.clone()).collect());
        if after.session_timeout() <= after.heartbeat_interval() {
            return Err(invalid(format!("`{SESSION}` must be more than `{HEARTBEAT}`")));
        }
        let change = after.for_subscription(|name| edit.set.contains_key(name) || edit.removed.contains(name));
        Ok((edit, change))
    }

    fn value(&self, name: &str) -> &str {
        self.0.get(name).map(String::as_str).or(named(name).map(|config| config.default)).unwrap_or_default()
    }

    fn duration(&self, name: &str) -> Duration {
        Duration::from_millis(self.value(name).parse().unwrap_or_default())
    }
}

/// The names of those that can be set.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    CONFIGS.iter().map(|config| config.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_starts_a_duration_ago_and_never_before_time_began() {
        let start = |duration: &str| start(&format!("by_duration:{duration}"), Timestamp(100_000_000));
        let expected = [13_598_500, 0].map(|millis| Some(Position::Time(Timestamp(millis))));
        assert_eq!([start("P1DT1.5S"), start("P7000000D")], expected);
        assert_eq!(["", "1h", "-PT1H", "P1Y", "P99999999999999999999D"].map(start), [None; 5]);
    }

    #[test]
    fn only_what_is_set_or_was_set_changes_a_subscription() {
        let settings = Settings([(LOCK.to_owned(), "900".to_owned())].into());
        let asked =
            names().map(|name| (name, Operation::Delete, None)).chain([(DELIVERIES, Operation::Set, Some("2"))]);
        let (visibility_timeout, max_attempts) = (Some(Duration::from_secs(30)), Some(2));
        let expected = SubscriptionChange { visibility_timeout, max_attempts, ..Default::default() };
        assert_eq!(settings.plan(asked.collect()).unwrap().1, expected);
    }
}
