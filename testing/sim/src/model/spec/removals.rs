//! What retention and compaction may remove. The model follows each removal that a snapshot shows and the rules allow.

use std::collections::BTreeMap;

use super::{Entry, Log, Model, Place, Topic};
use crate::model::snapshot::{Returned, Snapshot};

/// More than a message takes on a bookie beside its own bytes.
const OVERHEAD_BYTES: u64 = 400;

impl Model {
    /// Removes those messages that have gone and were allowed to, and tells whether there were any.
    pub(crate) fn follow_removals(&mut self, seen: &Snapshot) -> bool {
        let extents = |model: &Self| {
            Vec::from_iter(model.topics.values().flat_map(|it| &it.logs).map(|log| (log.start, log.entries.len())))
        };
        let before = extents(self);
        self.note_spent_letters();
        for (name, seen_topic) in &seen.topics {
            for (described, seen_log) in seen_topic.description.partitions.iter().zip(&seen_topic.logs) {
                let partition = described.partition;
                let same_topic = self.topics.get(name).filter(|topic| topic.id == seen_topic.description.id);
                let Some((topic, log)) = same_topic.and_then(|topic| Some((topic, topic.log(partition).ok()?))) else {
                    continue;
                };
                let mut passed = log.entries.range(..described.start);
                let needed = passed.find(|(offset, entry)| !self.may_cut(name, (partition, **offset), entry, seen));
                let start = needed.map_or(described.start.min(log.end), |(offset, _)| *offset);
                let missing = log.entries.range(described.start..).filter(|(offset, entry)| match entry.audience {
                    Some(_) => seen.gone.contains(&(name.clone(), (partition, **offset))),
                    None => !seen_log.contains_key(offset),
                });
                let compacted = missing.filter(|(offset, entry)| topic.may_compact((partition, **offset), entry, seen));
                for offset in Vec::from_iter(compacted.map(|(offset, _)| *offset)) {
                    self.remove(name, (partition, offset));
                }
                self.move_start(name, partition, start);
            }
        }
        extents(self) != before
    }

    /// Marks the messages that will be gone by the end of the step.
    pub(crate) fn foresee_removals(&mut self, seen: &Snapshot) {
        let mut later = self.clone();
        later.follow_removals(seen);
        for (topic, later) in self.topics.values_mut().zip(later.topics.values()) {
            topic.logs.iter_mut().zip(&later.logs).for_each(|(log, later)| log.coming_start = later.start);
        }
        for (queue, later) in self.queues_mut().zip(later.queues_mut()) {
            queue.jobs.iter_mut().for_each(|(place, job)| job.is_vanishing = !later.jobs.contains_key(place));
        }
    }

    /// The redriven messages that compaction may come to remove.
    pub(crate) fn compactable_returns(&self) -> Vec<Returned> {
        let mut found = Vec::new();
        for (name, topic) in self.topics.iter().filter(|(_, topic)| topic.settings.compact) {
            for (partition, log) in topic.numbered_logs() {
                for (offset, entry) in log.entries.iter().filter(|(_, entry)| entry.audience.is_some()) {
                    let group = self.groups.iter().find(|(_, group)| entry.is_for(Some(group.serial)));
                    let may_go = entry.message.body.is_none() || log.is_replaced(*offset, entry);
                    found.extend(may_go.then(|| (name.clone(), (partition, *offset), group.map(|it| it.0.clone()))));
                }
            }
        }
        found
    }

    /// They stay spent if their subscription is deleted before it has cleared them away.
    fn note_spent_letters(&mut self) {
        let senders = BTreeMap::from_iter(self.queues().map(|(.., queue)| (queue.serial, queue.letters.clone())));
        for (name, topic) in &mut self.topics {
            for (partition, Log { entries, spent, .. }) in (0..).zip(&mut topic.logs) {
                for (offset, entry) in entries {
                    match entry.letter.as_ref().and_then(|letter| senders.get(&letter.sender)) {
                        Some(kept) if kept.contains_key(&(name.clone(), (partition, *offset))) => spent.remove(offset),
                        Some(_) => spent.insert(*offset),
                        None => continue,
                    };
                }
            }
        }
    }

    /// Whether a partition's start may move past a message.
    fn may_cut(&self, name: &str, place: Place, entry: &Entry, seen: &Snapshot) -> bool {
        let topic = &self.topics[name];
        let later = topic.logs[place.0 as usize].entries.range(place.1 + 1..);
        let later_bytes: u64 = later.map(|(_, entry)| entry.message.size_bytes() as u64 + OVERHEAD_BYTES).sum();
        let is_surplus = topic.settings.size_limit().is_some_and(|limit| later_bytes >= limit);
        let is_old = topic.settings.age_limit().is_some_and(|limit| entry.stored_at_uptime + limit <= seen.uptime);
        // A purge and a redrive may clear a subscription's own letters away, once nobody has a use for them.
        let is_spent = topic.queues.is_empty() && topic.logs[place.0 as usize].spent.contains(&place.1);
        is_surplus || (is_old && !topic.is_held(place)) || topic.drops_as_settled(place) || is_spent
    }
}

impl Topic {
    pub(super) fn is_held(&self, place: Place) -> bool {
        self.queues.values().any(|queue| queue.settings.holds_retention && queue.jobs.contains_key(&place))
    }

    /// A temporary subscription can keep a message, but only a durable one can give it up.
    pub(super) fn drops_as_settled(&self, place: Place) -> bool {
        let has_durable = self.queues.values().any(|queue| !queue.is_temporary);
        self.settings.drop_settled && has_durable && self.queues.values().all(|queue| !queue.jobs.contains_key(&place))
    }

    fn may_compact(&self, place: Place, entry: &Entry, seen: &Snapshot) -> bool {
        let is_past_grace =
            entry.message.body.is_none() && entry.stored_at_uptime + self.settings.tombstone_grace <= seen.uptime;
        let may_go = is_past_grace || self.logs[place.0 as usize].is_replaced(place.1, entry);
        self.settings.compact && entry.message.key.is_some() && may_go && !self.is_held(place)
    }
}

impl Log {
    /// Whether its key has a later value for every reader.
    pub(super) fn is_replaced(&self, offset: u64, entry: &Entry) -> bool {
        entry.message.key.is_some() && self.read(offset + 1.., None).any(|(_, it)| it.message.key == entry.message.key)
    }
}
