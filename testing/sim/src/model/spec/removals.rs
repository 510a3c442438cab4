//! What retention and compaction may remove. The model follows each removal that a snapshot shows and the rules allow.

use std::collections::BTreeMap;

use tidelog_proto::routing::partition_for;

use super::{Entry, Log, Model, Place, Topic};
use crate::model::snapshot::{Returned, Snapshot};

/// More than a message takes on a bookie beside its own bytes.
const OVERHEAD_BYTES: u64 = 400;

impl Model {
    /// Removes those messages that have gone and were allowed to, and tells whether there were any.
    pub(crate) fn follow_removals(&mut self, seen: &Snapshot) -> bool {
        let extents = |model: &Self| {
            let logs = model.topics.values().flat_map(|it| &it.logs).map(|log| (log.start, log.entries.len()));
            (Vec::from_iter(logs), model.queues().map(|(.., queue)| queue.jobs.len()).sum::<usize>())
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
                let (compacted, spared) =
                    (Vec::from_iter(compacted.map(|(offset, _)| *offset)), self.spared(name, (partition, start), seen));
                compacted.into_iter().for_each(|offset| self.remove(name, (partition, offset)));
                let before = self.topics[name].queues.clone();
                self.move_start(name, partition, start);
                for (of, place) in spared {
                    let queue = self.queue_mut(name, &of).expect("it has the job");
                    queue.jobs.insert(place, before[&of].jobs[&place].clone());
                    queue.totals.removed -= 1;
                }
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
        let is_old = topic.settings.age_limit().is_some_and(|limit| entry.stored_at_uptime + limit <= seen.uptime);
        // A purge and a redrive may clear a subscription's own letters away, once nobody has a use for them.
        let is_spent = topic.queues.is_empty() && topic.logs[place.0 as usize].spent.contains(&place.1);
        let mut waiting = topic.queues.iter().filter(|(_, queue)| queue.jobs.contains_key(&place));
        let is_released = topic.drops_settled() && waiting.all(|(of, _)| self.is_spared(name, of, place, seen));
        let mut holding =
            topic.queues.iter().filter(|(_, it)| it.settings.holds_retention && it.jobs.contains_key(&place));
        let has_expired = is_old && holding.all(|(of, _)| self.is_spared(name, of, place, seen));
        topic.is_surplus(place) || has_expired || is_released || is_spent
    }

    /// The jobs before a partition's new start that stay, each with its subscription's name.
    fn spared(&self, topic: &str, (partition, start): Place, seen: &Snapshot) -> Vec<(String, Place)> {
        let queues = self.topics[topic].queues.iter();
        let passed = queues
            .flat_map(|(name, it)| it.jobs.range((partition, 0)..(partition, start)).map(move |job| (name, *job.0)));
        passed
            .filter(|(name, place)| self.is_spared(topic, name, *place, seen))
            .map(|(name, place)| (name.clone(), place))
            .collect()
    }

    /// A message that is delayed for long is kept for its subscription alone. Only a limit on size takes it from that.
    fn is_spared(&self, name: &str, of: &str, place: Place, seen: &Snapshot) -> bool {
        let topic = &self.topics[name];
        let (queue, log) = (&topic.queues[of], &topic.logs[place.0 as usize]);
        let is_owed = match place.1 < log.start {
            true => topic.settings.size_limit().is_none(),
            false => queue.settings.holds_retention && !topic.is_surplus(place),
        };
        let is_seen = seen.queue(name, of).is_some_and(|it| it.find(place).is_some());
        self.shape.has_store && queue.jobs[&place].entry.is_delayed_for_long() && (is_owed || is_seen)
    }
}

impl Topic {
    pub(super) fn is_held(&self, place: Place) -> bool {
        self.queues.values().any(|queue| queue.settings.holds_retention && queue.jobs.contains_key(&place))
    }

    pub(super) fn drops_as_settled(&self, place: Place) -> bool {
        self.drops_settled() && self.queues.values().all(|queue| !queue.jobs.contains_key(&place))
    }

    /// A temporary subscription can keep a message, but only a durable one can give it up.
    fn drops_settled(&self) -> bool {
        self.settings.drop_settled && self.queues.values().any(|queue| !queue.is_temporary)
    }

    fn is_surplus(&self, place: Place) -> bool {
        let Log { entries, waiting, hidden, .. } = &self.logs[place.0 as usize];
        let later = entries.range(place.1 + 1..).map(|(_, entry)| entry).chain(waiting.values().map(|it| &it.entry));
        let hidden = hidden.range(place.1 + 1..).map(|(_, it)| it.size_bytes);
        let sizes = later.map(|entry| entry.message.size_bytes()).chain(hidden);
        let later_bytes: u64 = sizes.map(|size| size as u64 + OVERHEAD_BYTES).sum();
        self.settings.size_limit().is_some_and(|limit| later_bytes >= limit)
    }

    fn may_compact(&self, place: Place, entry: &Entry, seen: &Snapshot) -> bool {
        let is_past_grace =
            entry.message.body.is_none() && entry.stored_at_uptime + self.settings.tombstone_grace <= seen.uptime;
        let is_ripe = entry.stored_at_uptime + self.settings.compaction_delay <= seen.uptime;
        let may_go = (is_past_grace && !self.shadows_a_value(place, entry))
            || self.logs[place.0 as usize].is_replaced(place.1, entry);
        self.settings.compact && entry.message.key.is_some() && is_ripe && may_go && !self.is_held(place)
    }

    /// Whether a growth has left a value of its key behind in another partition, which would come back without it.
    fn shadows_a_value(&self, (partition, _): Place, tombstone: &Entry) -> bool {
        let others = self.numbered_logs().filter(|(number, _)| *number != partition);
        others.flat_map(|(number, log)| log.read(.., None).map(move |(_, entry)| (number, entry))).any(
            |(number, it)| {
                let was_routed =
                    partition_for(&it.message, it.partitions) == Some(number) && it.partitions < tombstone.partitions;
                was_routed && it.message.key == tombstone.message.key && it.message.body.is_some()
            },
        )
    }
}

impl Log {
    /// Whether its key has a later value for every reader.
    pub(super) fn is_replaced(&self, offset: u64, entry: &Entry) -> bool {
        entry.message.key.is_some() && self.read(offset + 1.., None).any(|(_, it)| it.message.key == entry.message.key)
    }
}
