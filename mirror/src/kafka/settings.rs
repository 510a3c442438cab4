//! The settings of a Kafka topic that decide which messages it keeps, and how they are dated.

use std::collections::BTreeMap;
use std::time::Duration;

use tidelog_proto::{SettingsChange, TopicSettings};

pub(super) fn from_kafka(values: &BTreeMap<&str, &str>) -> SettingsChange {
    let number = |name| values.get(name)?.parse::<i64>().ok();
    let time = |millis: i64| Duration::from_millis(millis.max(0) as u64).min(TopicSettings::LONGEST);
    // Kafka has -1 for no limit, and Tidelog zero.
    let limit = |name| number(name).map(|value| if value < 0 { 0 } else { value.max(1) });
    let has_policy = |policy| values.get("cleanup.policy").map(|all| all.split(',').any(|it| it.trim() == policy));
    let (compact, expires) = (has_policy("compact"), has_policy("delete") != Some(false));
    SettingsChange {
        retention: limit("retention.ms").map(|millis| if expires { time(millis) } else { Duration::ZERO }),
        retention_bytes: limit("retention.bytes").map(|bytes| if expires { bytes as u64 } else { 0 }),
        compact,
        expire_compacted: compact.map(|compact| compact && expires),
        tombstone_grace: number("delete.retention.ms").map(time),
        compaction_delay: number("min.compaction.lag.ms").map(time),
        append_time: values.get("message.timestamp.type").map(|kind| *kind == "LogAppendTime"),
        ..SettingsChange::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_keeps_messages_for_as_long_as_its_source() {
        let kept = |policy, millis| {
            let change = from_kafka(&[("cleanup.policy", policy), ("retention.ms", millis)].into());
            let settings = TopicSettings::default().with(change).unwrap();
            (settings.compact, settings.age_limit().map(|limit| limit.as_millis()))
        };
        assert_eq!(
            [kept("delete", "-1"), kept("delete", "0"), kept("", "5")],
            [(false, None), (false, Some(1)), (false, None)]
        );
        assert_eq!([kept("compact", "5"), kept("compact, delete", "5")], [(true, None), (true, Some(5))]);
    }
}
