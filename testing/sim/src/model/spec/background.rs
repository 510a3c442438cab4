//! What the product does unasked: it keeps queues to their limits, moves dead letters away and back, and removes
//! messages. When and in which order is its own choice, so the model takes from a snapshot what has happened, and
//! follows each move that the rules allow. A move that it cannot follow fails the comparison afterwards.

use anyhow::{Context, Result, bail, ensure};
use tidelog_proto::routing::partition_for;
use tidelog_proto::{Message, TopicSettings, dead_letter};

use super::{Fate, Letter, Model, Place, Queue, Stage, same};
use crate::model::snapshot::{SeenQueue, Snapshot};

impl Model {
    pub(crate) fn follow(&mut self, seen: &Snapshot) -> Result<()> {
        self.follow_transactions(seen);
        self.follow_new_topics(seen)?;
        self.queues_mut().for_each(|queue| queue.claimed = 0);
        while self.follow_overflow(seen)
            || self.follow_return(seen)?
            || self.follow_dead_letter(seen)?
            || self.follow_removals(seen)
            || self.follow_unseen_move(seen)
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
        self.queues_mut().for_each(|queue| queue.claimed = queue.claimed.max(queue.room()));
        for (topic, name, queue) in Vec::from_iter(self.queues().filter(|(.., queue)| queue.claimed > 0)) {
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
                // Of two that are alike, it is the one that has been cleared away.
                let is_kept = |((dead, place), _): &(&(String, Place), &Fate)| seen.message(dead, *place).is_some();
                let (letter, _) = queue.letters.iter().filter(is_it).min_by_key(is_kept).with_context(unknown)?;
                let (topic, name, letter, serial) = (topic.clone(), name.clone(), letter.clone(), queue.serial);
                self.queue_mut(&topic, &name)?.take_back(&letter);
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
            let has_room = !self.topics[&target].settings.compact
                && self.topics[&target].has_room([letter].into_iter(), now, false);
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
            let record = queue.bury((partition, offset), message, place);
            self.append(&target, place.0, letter.clone(), None, Some(record));
            return Ok(true);
        }
        Ok(false)
    }

    /// A letter may arrive and be settled or removed before anybody has looked. Then only its partition's end tells of it.
    fn follow_unseen_move(&mut self, seen: &Snapshot) -> bool {
        let logs =
            self.topics.iter().flat_map(|(name, it)| it.numbered_logs().map(move |(number, log)| (name, number, log)));
        let is_unseen = |(name, place): &(String, Place)| {
            let Some(topic) = seen.topics.get(name).filter(|it| it.description.id == self.topics[name].id) else {
                return false;
            };
            topic.description.partitions.get(place.0 as usize).is_some_and(|it| it.end() > place.1)
                && seen.message(name, *place).is_none()
                && topic.queues.values().all(|queue| queue.find(*place).is_none())
        };
        let unseen =
            Vec::from_iter(logs.map(|(name, number, log)| (name.clone(), (number, log.end))).filter(is_unseen));
        unseen.into_iter().any(|(topic, place)| {
            let has_gone = place.1 < seen.topics[&topic].description.partitions[place.0 as usize].start;
            self.assume_return(&topic, place.0).is_some()
                || (has_gone && self.assume_dead_letter(&topic, place, seen).is_some())
        })
    }

    fn assume_return(&mut self, topic: &str, partition: u32) -> Option<()> {
        let (partitions, queues) = (self.topics[topic].settings.partitions, &self.topics[topic].queues);
        let (name, place, letter) =
            queues.iter().filter(|(_, queue)| queue.claimed > 0).find_map(|(name, queue)| {
                queue.letters.iter().filter(|(_, fate)| **fate == Fate::Returning).find_map(
                    |(at @ (dead, place), _)| {
                        let letter = self.topics[dead].logs[place.0 as usize].entries[&place.1].letter.clone()?;
                        let fits = letter.origin.or(partition_for(&letter.message, partitions)) == Some(partition);
                        fits.then(|| (name.clone(), at.clone(), letter))
                    },
                )
            })?;
        self.queue_mut(topic, &name).ok()?.take_back(&place);
        let mut message = letter.message;
        message.timestamp = Some(self.now);
        self.append(topic, partition, message, Some(letter.sender), None);
        Some(())
    }

    /// It is one of the leaving messages that are neither in their queue nor in the dead-letter topic any more.
    fn assume_dead_letter(&mut self, target: &str, place: Place, seen: &Snapshot) -> Option<()> {
        let (topic, now) = (&self.topics[target], self.now);
        let new = seen.topics[target].logs.iter().zip(&topic.logs).flat_map(|(seen, log)| seen.range(log.end..));
        let origin =
            |letter: &Message| Some((dead_letter::origin_partition(letter)?, dead_letter::origin_offset(letter)?.0));
        let visible = Vec::from_iter(new.filter_map(|(_, stored)| origin(&stored.message)));
        let senders = self.queues().filter(|(.., queue)| queue.settings.dead_letter_topic == target);
        let (from, name, source) = Vec::from_iter(senders).into_iter().find_map(|(from, name, queue)| {
            let is_missing =
                |at: &Place| !visible.contains(at) && seen.queue(from, name).is_some_and(|it| it.find(*at).is_none());
            let goes_there = |at: &Place| at.0 % topic.settings.partitions == place.0;
            let source = queue.places(|job| job.is_leaving()).into_iter().filter(goes_there).find(is_missing)?;
            Some((from.clone(), name.clone(), source))
        })?;
        let queue = self.queue_mut(&from, &name).ok()?;
        let mut message = queue.jobs[&source].entry.message.clone();
        (message.timestamp, message.deliver_at, message.expires_at) = (Some(now), None, None);
        let letter = queue.bury(source, message.clone(), place);
        self.append(target, place.0, message, None, Some(letter));
        Some(())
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
    fn take_back(&mut self, letter: &(String, Place)) {
        self.letters.remove(letter);
        self.claimed -= 1;
    }

    /// Has the message at `source` become the dead letter at `place`, which stands for `message`.
    fn bury(&mut self, source: Place, message: Message, place: Place) -> Letter {
        let entry = self.jobs.remove(&source).expect("it was leaving").entry;
        let was_routed =
            entry.message.key.is_some() && partition_for(&entry.message, entry.partitions) == Some(source.0);
        self.letters.insert((self.settings.dead_letter_topic.clone(), place), Fate::Dead);
        Letter { sender: self.serial, message, origin: (!was_routed).then_some(source.0) }
    }

    /// The messages that are as old as the oldest that no worker holds, if one has to go.
    pub(super) fn next_to_overflow(&self) -> Vec<Place> {
        let is_over = self.length() > self.limit() && !self.settings.limits_publishes();
        let idle = self.places(|job| is_over && !job.is_in_flight() && !job.is_leaving());
        let oldest = idle.iter().map(|place| self.jobs[place].entry.stored_at).min();
        idle.into_iter().filter(|place| Some(self.jobs[place].entry.stored_at) == oldest).collect()
    }
}

impl Snapshot {
    pub(super) fn queue(&self, topic: &str, name: &str) -> Option<&SeenQueue> {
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
