//! From the attributes that a caller sets to a change of a queue's settings and record.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use tidelog_broker_engine::services::sqs::Queue;
use tidelog_proto::limits;
use tidelog_proto::subscription::{Mode, OnExhausted, SubscriptionChange};

use super::*;

const POLICY_BYTES: usize = 20 << 10;
const KEY_BYTES: usize = 2 << 10;

const DEFAULT_RETENTION: Duration = Duration::from_secs(4 * 24 * 3600);

/// The subscription of a new queue, with these attributes' `change`. Its messages come again without limit or backoff.
pub(crate) fn new_settings(is_fifo: bool, change: SubscriptionChange) -> SubscriptionChange {
    SubscriptionChange {
        mode: Some(if is_fifo { Mode::Fifo } else { Mode::Shared }),
        fair: Some(true),
        backoff: Some(Duration::ZERO),
        ttl: change.ttl.or(Some(DEFAULT_RETENTION)),
        max_attempts: change.max_attempts.or(Some(0)),
        on_exhausted: change.on_exhausted.or(Some(OnExhausted::Drop)),
        ..change
    }
}

/// Fails if setting any of these attributes would change the queue.
pub(crate) fn check_same(call: &Call<'_>, queue: &Queue, asked: &BTreeMap<String, String>) -> Faulty<()> {
    let settings = &queue.subscription.settings;
    for (name, value) in asked {
        let (mut recorded, mut change) = (queue.record.attributes.clone(), SubscriptionChange::default());
        Edit::of(call, queue, &mut recorded).set(name, value, &mut change)?;
        if recorded != queue.record.attributes || settings.changed(&queue.topic.name, change)? != *settings {
            let why = format!("A queue already exists with the same name and a different value for attribute {name}");
            return Err(Code::QueueNameExists.saying(why));
        }
    }
    Ok(())
}

/// A queue that is being changed, or is about to be created.
pub(crate) struct Edit<'a> {
    pub(crate) call: &'a Call<'a>,
    pub(crate) name: &'a str,
    pub(crate) is_fifo: bool,
    pub(crate) recorded: &'a mut BTreeMap<String, String>,
}

impl<'a> Edit<'a> {
    pub(crate) fn of(call: &'a Call<'a>, queue: &'a Queue, recorded: &'a mut BTreeMap<String, String>) -> Self {
        Self { call, name: &queue.name, is_fifo: queue.is_fifo(), recorded }
    }

    /// Puts into the record what belongs there, and returns the rest.
    pub(crate) fn apply(mut self, asked: &BTreeMap<String, String>) -> Faulty<SubscriptionChange> {
        let mut change = SubscriptionChange::default();
        asked.iter().try_for_each(|(name, value)| self.set(name, value, &mut change))?;
        check_throughput(self.recorded)?;
        let names_key = asked.get(KMS_KEY).is_some_and(|key| !key.is_empty());
        match (names_key, asked.get(MANAGED_SSE).is_some_and(|it| it.eq_ignore_ascii_case("true"))) {
            (true, true) => {
                return Err(Code::InvalidAttributeName.saying(
                    "You can use one type of server-side encryption (SSE) at one time. You can either enable KMS SSE or \
                     SQS SSE.",
                ));
            }
            (true, false) => self.record(MANAGED_SSE, "false".to_owned()),
            (false, true) => self.record(KMS_KEY, String::new()),
            (false, false) => {}
        }
        Ok(change)
    }

    fn set(&mut self, name: &str, value: &str, change: &mut SubscriptionChange) -> Faulty<()> {
        let wrong = |reason: &str| wrong_value(name, reason);
        let number = |range: RangeInclusive<u32>| {
            let reason = || wrong(&format!("Must be between {} and {}", range.start(), range.end()));
            value.parse().ok().filter(|number| range.contains(number)).ok_or_else(reason)
        };
        let seconds = |range| number(range).map(|count: u32| Duration::from_secs(count.into()));
        let one_of = |choices: [&str; 2]| {
            let found = choices.into_iter().find(|choice| choice.eq_ignore_ascii_case(value));
            found.map(str::to_owned).ok_or_else(|| wrong(&format!("Must be {}", choices.join(" or "))))
        };
        let recorded = match name {
            SCOPE | THROUGHPUT if !self.is_fifo => {
                let why = format!("You can specify the {name} only when FifoQueue is set to true.");
                return Err(Code::InvalidAttributeName.saying(why));
            }
            FIFO_QUEUE | BY_CONTENT if !self.is_fifo => return Err(unknown(name)),
            FIFO_QUEUE if value.eq_ignore_ascii_case("true") => return Ok(()),
            FIFO_QUEUE => return Err(wrong("Modifying queue type is not supported")),
            VISIBILITY_TIMEOUT => {
                change.visibility_timeout = Some(seconds(VISIBILITY)?.max(*limits::VISIBILITY_TIMEOUT.start()));
                return Ok(());
            }
            RETENTION => return seconds(60..=1_209_600).map(|period| change.ttl = Some(period)),
            REDRIVE_POLICY => redrive::set_policy(self, value, change)?,
            DELAY_SECONDS => number(DELAY)?.to_string(),
            WAIT_SECONDS => number(WAIT)?.to_string(),
            MAXIMUM_SIZE => number(1_024..=MESSAGE_BYTES)?.to_string(),
            KMS_REUSE => number(60..=86_400)?.to_string(),
            BY_CONTENT | MANAGED_SSE => one_of(["true", "false"])?,
            SCOPE => one_of(["queue", BY_GROUP])?,
            THROUGHPUT => one_of(["perQueue", PER_GROUP])?,
            KMS_KEY if value.len() > KEY_BYTES => return Err(wrong("It is too long")),
            POLICY | REDRIVE_ALLOW_POLICY if value.len() > POLICY_BYTES => return Err(wrong("It is too long")),
            POLICY if !value.is_empty() && !serde_json::from_str(value).is_ok_and(|it: Value| it.is_object()) => {
                return Err(wrong("It is not a JSON object"));
            }
            REDRIVE_ALLOW_POLICY if !value.is_empty() => {
                redrive::check_allow_policy(value).map(|()| value.to_owned())?
            }
            KMS_KEY | POLICY | REDRIVE_ALLOW_POLICY => value.to_owned(),
            _ => return Err(unknown(name)),
        };
        self.record(name, recorded);
        Ok(())
    }

    fn record(&mut self, name: &str, value: String) {
        if value == default_of(name) {
            self.recorded.remove(name);
        } else {
            self.recorded.insert(name.to_owned(), value);
        }
    }
}

fn wrong_value(name: &str, reason: &str) -> Fault {
    Code::InvalidAttributeValue.saying(format!("Invalid value for the parameter {name}. Reason: {reason}."))
}

fn check_throughput(recorded: &BTreeMap<String, String>) -> Faulty<()> {
    let has = |name, value| recorded.get(name).is_some_and(|it| it == value);
    if has(THROUGHPUT, PER_GROUP) && !has(SCOPE, BY_GROUP) {
        return Err(wrong_value(THROUGHPUT, &format!("It can be {PER_GROUP} only if {SCOPE} is {BY_GROUP}")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_for_each_group_needs_deduplication_in_each_group() {
        let mut recorded = BTreeMap::from([(THROUGHPUT.to_owned(), PER_GROUP.to_owned())]);
        assert_eq!(check_throughput(&recorded).unwrap_err().code, Code::InvalidAttributeValue);
        recorded.insert(SCOPE.to_owned(), BY_GROUP.to_owned());
        assert_eq!(check_throughput(&recorded), Ok(()));
    }
}
