//! Holds all that the cluster shows against the model, and checks that nothing is left undone.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tidelog_proto::wire::v1;
use tidelog_proto::{Timestamp, duration_to_wire};

use super::{Fate, Log, Model, Place, Queue, Stage, Topic, same};
use crate::model::snapshot::{SeenQueue, SeenTopic, Snapshot};

impl Model {
    pub(crate) fn compare(&mut self, seen: &Snapshot) -> Result<()> {
        same("the topics", Vec::from_iter(seen.topics.keys()), self.topics.keys().collect())?;
        self.check_transactions("", &seen.transactions)?;
        for (name, topic) in &mut self.topics {
            topic.compare(&seen.topics[name], self.now).with_context(|| format!("topic {name}"))?;
        }
        for (name, topic) in &self.topics {
            for (log, described) in topic.logs.iter().zip(&seen.topics[name].description.partitions) {
                self.check_holdup(log, described.holdup.as_ref())
                    .with_context(|| format!("{described:?} of {name}"))?;
            }
        }
        for (topic, name, queue) in self.queues() {
            let leaving = queue.places(|job| job.is_leaving());
            ensure!(
                leaving.is_empty() || self.may_hold_letters(topic, queue),
                "{leaving:?} do not leave {name} of {topic}"
            );
        }
        same("the groups", Vec::from_iter(seen.groups.keys()), self.groups.keys().collect())?;
        seen.groups
            .values()
            .try_for_each(|group| self.compare_group(group).with_context(|| format!("group {}", group.name)))
    }

    /// Fails unless tiering, retention and compaction have caught up with a topic that has been offloaded.
    pub(crate) fn check_upkeep(&self, name: &str, ends: &[u64]) -> Result<()> {
        let topic = self.topic(name)?;
        // What has arrived since is in a segment of its own, which stays open. An open transaction keeps its segment too.
        let mut offloaded = topic.numbered_logs().zip(ends).filter(|((_, log), end)| log.next_offset() == **end);
        offloaded.try_for_each(|((it, log), _)| {
            topic.check_upkeep(it, log).with_context(|| format!("partition {it} of {name}"))
        })
    }

    fn compare_group(&self, seen: &v1::Group) -> Result<()> {
        let (group, topics) = (&self.groups[&seen.name], Vec::from_iter(self.topics_read(&seen.name)));
        let letters = self.group_letters(&seen.name).iter().map(|(.., letters)| letters.len() as u64).sum();
        same(
            "its topics, members and dead letters",
            (&seen.topics, seen.member_count, seen.dead_letters),
            (&topics, 0, letters),
        )?;
        let all = topics.iter().flat_map(|name| (0..self.topics[name].settings.partitions).map(move |it| (name, it)));
        same(
            "its partitions",
            Vec::from_iter(seen.partitions.iter().map(|it| (&it.topic, it.partition))),
            all.collect(),
        )?;
        for seen in &seen.partitions {
            let log = self.topics[&seen.topic].log(seen.partition)?;
            let committed = group.offsets.get(&(seen.topic.clone(), seen.partition)).copied();
            let from = committed.unwrap_or(log.start);
            let unread = Vec::from_iter(log.read(from.., Some(group.serial)).map(|(_, entry)| entry.stored_at));
            let due = v1::GroupPartition {
                committed: from,
                uncommitted: committed.is_none(),
                end: Some(log.end),
                lag: Some(unread.len() as u64),
                lag_time: Some(duration_to_wire(self.now.since(unread.first().copied().unwrap_or(self.now)))),
                member: String::new(),
                ..seen.clone()
            };
            same("a partition", seen, &due)?;
            log.check_missed(from..log.start, group.serial, seen.missed)?;
        }
        Ok(())
    }
}

impl Topic {
    fn compare(&mut self, seen: &SeenTopic, now: Timestamp) -> Result<()> {
        same(
            "its id and settings",
            (seen.description.id, seen.description.settings),
            (self.id, Some(self.settings.into())),
        )?;
        for (described, messages) in seen.description.partitions.iter().zip(&seen.logs) {
            let (partition, log) = (described.partition, &mut self.logs[described.partition as usize]);
            let next = messages.get(&log.end).filter(|_| described.end() > log.end);
            ensure!(next.is_none(), "partition {partition} has a message that must not be there: {next:?}");
            same(
                &format!("the offsets of partition {partition}"),
                (described.start, described.end),
                (log.start, Some(log.end)),
            )?;
            let due = || log.read(.., None);
            same(
                &format!("what partition {partition} has"),
                Vec::from_iter(messages.keys().copied()),
                due().map(|it| it.0).collect(),
            )?;
            due().try_for_each(|(offset, entry)| same("a message", &messages[&offset].message, &entry.message))?;
            same(
                &format!("how many messages partition {partition} has"),
                described.messages,
                Some(messages.len() as u64),
            )?;
            log.tiered_end = described.tiered_end;
        }
        same("its subscriptions", Vec::from_iter(seen.queues.keys()), self.queues.keys().collect())?;
        for (name, queue) in &mut self.queues {
            queue.compare(&seen.queues[name], now).with_context(|| format!("subscription {name}"))?;
        }
        Ok(())
    }

    /// After an offload, what may go must have gone, wherever that does not depend on where segments end.
    fn check_upkeep(&self, partition: u32, log: &Log) -> Result<()> {
        let untiered = log.entries.range(log.tiered_end..).next();
        ensure!(untiered.is_none(), "{untiered:?} is not tiered");
        let Some(oldest) = log.entries.keys().next() else { return Ok(()) };
        ensure!(!self.drops_as_settled((partition, *oldest)), "offset {oldest} is settled, and stays");
        if log.entries.keys().all(|offset| !self.is_held((partition, *offset))) {
            ensure!(self.settings.age_limit().is_none_or(|limit| limit.as_secs() > 5), "retention does not remove it");
            let replaced = log.read(.., None).find(|(offset, entry)| log.is_replaced(*offset, entry));
            let waits = self.settings.compaction_delay.as_secs() > 5 || self.settings.dirty_percent > 50;
            ensure!(!self.settings.compact || waits || replaced.is_none(), "compaction does not remove {replaced:?}");
        }
        Ok(())
    }
}

impl Log {
    /// A group is told of every message that it has missed. What else had those offsets is no longer known by then.
    pub(super) fn check_missed(&self, offsets: Range<u64>, reader: u64, missed: u64) -> Result<()> {
        let passed =
            self.passed.iter().filter(|(offset, entry)| offsets.contains(offset) && entry.is_for(Some(reader)));
        let due = passed.count() as u64..=offsets.end.saturating_sub(offsets.start).min(self.appended);
        ensure!(due.contains(&missed), "it has missed {due:?} messages among {offsets:?}, not {missed}");
        Ok(())
    }
}

impl Queue {
    fn compare(&mut self, seen: &SeenQueue, now: Timestamp) -> Result<()> {
        let v1::Subscription { settings, temporary, counts, stuck_reason, .. } = &seen.description;
        same("its settings", (settings, *temporary), (&Some(self.settings.clone().into()), self.is_temporary))?;
        let places = Vec::from_iter(seen.unsettled.iter().map(|(stored, _)| (stored.partition, stored.offset.0)));
        let mut sorted = places.clone();
        sorted.sort_unstable();
        same("its unsettled messages", sorted, self.places(|_| true))?;
        for (place, (stored, explanation)) in places.iter().zip(&seen.unsettled) {
            same("a message", &stored.message, &self.jobs[place].entry.message)?;
            self.check_explanation(*place, explanation, now)?;
        }
        self.check_order(&places, now)?;

        let counts = counts.unwrap_or_default();
        if std::mem::take(&mut self.has_lost_totals) {
            self.totals = counts;
        }
        same("its counts", counts, self.counts(now))?;
        same("whether it says why messages are stuck", !stuck_reason.is_empty(), counts.stuck > 0)?;
        ensure!(self.next_to_overflow().is_empty(), "it stays above its limit");
        ensure!(
            self.room() == 0 || self.letters.values().all(|fate| *fate == Fate::Dead),
            "letters have room, and do not return"
        );
        Ok(())
    }

    pub(super) fn check_explanation(&self, place: Place, seen: &v1::Explanation, now: Timestamp) -> Result<()> {
        let (state, until) = self.state_of(place, now);
        let seen_state = if seen.state == "waits_for_growth" { "behind" } else { &seen.state };
        let due = (state, until, self.jobs[&place].attempts);
        same(&format!("the state of {place:?}"), (seen_state, seen.until.map(Timestamp::from), seen.attempts), due)?;
        let is_acked = matches!(self.jobs[&place].stage, Stage::Acked { .. });
        same("whether it names a transaction", !seen.transaction.is_empty(), is_acked)?;
        let is_ahead = |offset| self.ahead_of(place).any(|(ahead, _)| *ahead == (place.0, offset));
        ensure!(seen.behind.is_none_or(is_ahead), "{place:?} does not wait for {:?}", seen.behind);
        Ok(())
    }

    /// A peek shows the ready messages first, by priority.
    pub(super) fn check_order(&self, shown: &[Place], now: Timestamp) -> Result<()> {
        let rank =
            |place: &Place| Reverse((self.state_of(*place, now).0 == "ready").then(|| self.jobs[place].priority()));
        let mut ranks = Vec::from_iter(self.jobs.keys().map(rank));
        ranks.sort_unstable();
        same(
            "the priorities of what a peek shows as ready",
            Vec::from_iter(shown.iter().map(rank)),
            ranks[..shown.len()].to_vec(),
        )
    }
}
