//! The model in a few lines for each topic, for the report of a failure.

use std::fmt::{Display, Formatter, Result};

use super::{Entry, Model, Queue};

impl Display for Model {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for (name, topic) in &self.topics {
            writeln!(f, "topic {name}{}", if topic.settings.compact { ", compacted" } else { "" })?;
            for (partition, log) in topic.numbered_logs() {
                write!(f, "  partition {partition}, {}..{}, tiered to {}:", log.start, log.end, log.tiered_end)?;
                log.entries.iter().try_for_each(|(offset, entry)| write!(f, " {offset}={entry}"))?;
                log.waiting
                    .iter()
                    .try_for_each(|(offset, it)| write!(f, " {offset}={} in {:?}", it.entry, it.part_of))?;
                log.hidden.iter().try_for_each(|(offset, it)| write!(f, " {offset} {}", it.state))?;
                writeln!(f)?;
            }
            for (name, Queue { serial, settings, jobs, letters, .. }) in &topic.queues {
                write!(f, "  subscription {name} #{serial}, {:?}, to {}:", settings.mode, settings.dead_letter_topic)?;
                let state = |place| topic.queues[name].state_of(place, self.now).0;
                jobs.keys().try_for_each(|place| write!(f, " {}:{} {}", place.0, place.1, state(*place)))?;
                writeln!(f, "; letters {letters:?}")?;
            }
        }
        self.transactions.iter().try_for_each(|(name, open)| writeln!(f, "transaction {name}: {open:?}"))?;
        self.groups.iter().try_for_each(|(name, it)| writeln!(f, "group {name} #{}: {:?}", it.serial, it.offsets))
    }
}

/// Its key, the number of partitions at its time, and whom it is for or from.
impl Display for Entry {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}/{}", String::from_utf8_lossy(self.message.key.as_deref().unwrap_or(b"-")), self.partitions)?;
        self.audience.iter().try_for_each(|serial| write!(f, "(for #{serial})"))?;
        self.letter.iter().try_for_each(|letter| write!(f, "(from #{})", letter.sender))
    }
}
