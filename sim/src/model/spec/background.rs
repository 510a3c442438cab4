//! What the product does unasked: it keeps queues to their limits, moves dead letters away and back, and removes
//! messages. When and in which order is its own choice, so the model takes from a snapshot what has happened, and
//! follows each move that the rules allow. A move that it cannot follow fails the comparison afterwards.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use tidelog_proto::routing::partition_for;
use tidelog_proto::{Message, TopicSettings, dead_letter};

use super::{Entry, Fate, Letter, Log, Model, Place, Queue, Stage, Topic, same};
use crate::model::snapshot::{Returned, SeenQueue, Snapshot};

/// More than a message takes on a bookie beside its own bytes.
const OVERHEAD_BYTES: u64 = 400;

impl Model {
    pub(crate) fn follow(&mut self, seen: &Snapshot) -> Result<()> {
        self.follow_new_topics(seen)?;
        while self.follow_overflow(seen)
            || self.follow_return(seen)?
            || self.follow_dead_letter(seen)?
            || self.follow_removals(seen)
        {}
        Ok(())
    }

    /// A dead-letter topic is created when it is first needed, and keeps what it gets.
    fn follow_new_topics(&mut self, seen: &Snapshot) -> Result<()> {
        let mut new = Vec::from_iter(seen.topics.iter().filter(|(name, _)| !self.topics.contains_key(*name)));
        new.sort_by_key(|(_, topic)| topic.description.id);
        for (name, topic) in new {
            let replicas = topic.description.settings.unwrap_or_default().replicas();
            let is_sender = |(source, _, queue): (&String, _, &Queue)| {
                queue.settings.dead_letter_topic == *name && self.topics[source].settings.replicas == replicas
            };
            ensure!(self.queues().any(is_sender), "topic {name} has come from nowhere");
            self.add_topic(
                name,
                topic.description.id,
                TopicSettings::default().with(dead_letter::topic_settings(replicas))?,
            )?;
        }
        Ok(())
    }

    /// Over its limit, a queue with `drop_oldest` lets go of the oldest message that no worker holds.
    fn follow_overflow(&mut self, seen: &Snapshot) -> bool {
        for (topic, name, queue) in
            self.topics.iter_mut().flat_map(|(at, it)| it.queues.iter_mut().map(move |(name, queue)| (at, name, queue)))
        {
            let (Some(seen_queue), oldest) = (seen.queue(topic, name), queue.next_to_overflow()) else { continue };
            let has_gone = |place: &&Place| seen_queue.find(**place).is_none_or(|(_, it)| it.state == "moving");
            let was_removed =
                |place: &&Place| place.1 < seen.topics[topic].description.partitions[place.0 as usize].start;
            if let Some(place) = oldest.iter().filter(has_gone).min_by_key(was_removed) {
                queue.totals.overflowed += 1;
                queue.dispose(*place, queue.settings.dead_letter_overflowed, "overflowed");
                return true;
            }
        }
        false
    }

    /// A letter that was redriven comes to the end of its key's partition once there is room, for its own queue alone.
    fn follow_return(&mut self, seen: &Snapshot) -> Result<bool> {
        for (topic, name, queue) in Vec::from_iter(self.queues().filter(|(.., queue)| queue.room() > 0)) {
            for (partition, log) in (0..).zip(&self.topics[topic].logs) {
                let is_public = seen.message(topic, (partition, log.end)).is_some();
                let arrived =
                    seen.queue(topic, name).and_then(|it| it.find((partition, log.end))).filter(|_| !is_public);
                let Some((arrived, _)) = arrived else { continue };
                let mut message = arrived.message.clone();
                same("when a letter has returned", message.timestamp.take(), Some(self.now))?;
                let by_key = partition_for(&message, self.topics[topic].settings.partitions);
                let is_it = |((dead, (number, offset)), fate): &(&(String, Place), &Fate)| {
                    let letter = self.topics[dead].logs[*number as usize].entries[offset].letter.as_ref();
                    let fits = |it: &Letter| it.message == message && it.origin.or(by_key) == Some(partition);
                    **fate == Fate::Returning && letter.is_some_and(fits)
                };
                let unknown = || format!("{name} of {topic} got {arrived:?}, and no such letter was to come there");
                let (letter, _) = queue.letters.iter().find(is_it).with_context(unknown)?;
                let (topic, name, letter, serial) = (topic.clone(), name.clone(), letter.clone(), queue.serial);
                self.queue_mut(&topic, &name)?.letters.remove(&letter);
                self.append(&topic, partition, arrived.message.clone(), Some(serial), None);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Any other message that nobody has published is the dead letter of one that was leaving its queue.
    fn follow_dead_letter(&mut self, seen: &Snapshot) -> Result<bool> {
        let ends = self
            .topics
            .iter()
            .flat_map(|(name, it)| it.numbered_logs().map(|(partition, log)| (name.clone(), (partition, log.end))));
        for (target, place) in Vec::from_iter(ends) {
            let Some(letter) = seen.message(&target, place) else { continue };
            let header = |name: &str| {
                let found = letter.headers.iter().find(|header| header.name == format!("tidelog-dead-{name}"));
                String::from_utf8_lossy(found.and_then(|header| header.value.as_deref()).unwrap_or_default())
                    .into_owned()
            };
            let (topic, name, now) = (header("topic"), header("reader"), self.now);
            let (Ok(partition), Ok(offset)) = (header("partition").parse(), header("offset").parse()) else {
                bail!("{target} has {letter:?} at {place:?}, which nobody has published");
            };
            let has_room =
                !self.topics[&target].settings.compact && self.topics[&target].has_room([letter].into_iter(), now);
            let Ok(queue) = self.queue_mut(&topic, &name) else { continue };
            let leaving = queue.jobs.get(&(partition, offset)).filter(|_| has_room);
            let Some((job, Stage::Leaving { reason })) = leaving.map(|job| (job, &job.stage)) else { continue };

            let reason = if job.note.is_empty() { (*reason).to_owned() } else { format!("{reason}: {}", job.note) };
            same("a letter's topic", &target, &queue.settings.dead_letter_topic)?;
            same(
                "a letter's attempts and reason",
                (header("attempts"), header("reason")),
                (job.attempts.to_string(), reason),
            )?;
            same(
                "a letter's times",
                (letter.timestamp, letter.deliver_at, letter.expires_at),
                (Some(now), None, None),
            )?;
            let (message, original) = (dead_letter::revived(letter), &job.entry.message);
            same("a letter's content", content(&message), content(original))?;
            ensure!(message.id == original.id, "{letter:?} has lost the id {:?}", original.id);
            let was_routed = original.key.is_some() && partition_for(original, job.entry.partitions) == Some(partition);
            let record = Letter { sender: queue.serial, message, origin: (!was_routed).then_some(partition) };
            queue.jobs.remove(&(partition, offset));
            queue.letters.insert((target.clone(), place), Fate::Dead);
            self.append(&target, place.0, letter.clone(), None, Some(record));
            return Ok(true);
        }
        Ok(false)
    }

    /// Removes those messages that have gone and were allowed to, and tells whether there were any.
    pub(crate) fn follow_removals(&mut self, seen: &Snapshot) -> bool {
        let count =
            |model: &Self| model.topics.values().flat_map(|it| &it.logs).map(|log| log.entries.len()).sum::<usize>();
        let before = count(self);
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
        count(self) < before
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

    /// Whether a queue's dead letters have a reason to stay where they are.
    pub(super) fn may_hold_letters(&self, topic: &str, queue: &Queue) -> bool {
        let Some(target) = self.topics.get(&queue.settings.dead_letter_topic) else { return false };
        let passes_on = |_: &str, _: &str, it: &Queue| {
            let it = &it.settings;
            (it.dead_letter_overflowed && it.max_length > 0) || (it.dead_letter_expired && !it.ttl.is_zero())
        };
        let refuses = |other: &Queue| {
            let leads_back =
                passes_on("", "", other) && self.leads(&other.settings.dead_letter_topic, topic, passes_on);
            other.room() == 0 && (other.settings.limits_publishes() || leads_back)
        };
        target.settings.compact || target.queues.values().any(refuses)
    }
}

impl Queue {
    /// The messages that are as old as the oldest that no worker holds, if one has to go.
    pub(super) fn next_to_overflow(&self) -> Vec<Place> {
        let is_over = self.length() > self.limit() && !self.settings.limits_publishes();
        let idle = self.places(|job| is_over && !job.is_in_flight() && !job.is_leaving());
        let oldest = idle.iter().map(|place| self.jobs[place].entry.stored_at).min();
        idle.into_iter().filter(|place| Some(self.jobs[place].entry.stored_at) == oldest).collect()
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

impl Snapshot {
    fn queue(&self, topic: &str, name: &str) -> Option<&SeenQueue> {
        self.topics.get(topic)?.queues.get(name)
    }

    fn message(&self, topic: &str, (partition, offset): Place) -> Option<&Message> {
        Some(&self.topics.get(topic)?.logs.get(partition as usize)?.get(&offset)?.message)
    }
}

/// What a message keeps as a dead letter.
fn content(message: &Message) -> impl PartialEq + std::fmt::Debug {
    let own_headers = message.headers.iter().filter(|header| !header.name.starts_with("tidelog-dead-"));
    (&message.key, &message.body, message.priority, Vec::from_iter(own_headers))
}
