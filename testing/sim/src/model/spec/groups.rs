//! Groups: their offsets, one member at a time, and their dead letters.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::routing::partition_for;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Message, Position, dead_letter};

use super::{Answer, Entry, Group, Model, accepted, refuse_if, same};

/// What the only member of a group has seen between joining and leaving.
#[derive(Debug, Default)]
pub(crate) struct Membership {
    pub(crate) assigned: Vec<v1::PartitionOffset>,
    /// The error with which a commit past a partition's end was answered, before the first poll.
    pub(crate) overshoot: Option<String>,
    pub(crate) missed: Vec<v1::Missed>,
    /// It has committed each of them.
    pub(crate) pages: Vec<v1::Polled>,
}

/// A topic, a partition of a group's dead-letter topic for it, and the letters there with their offsets.
type Letters = (String, (String, u32), Vec<(u64, Message)>);

impl Model {
    /// Its offsets in its own dead-letter topics only say how far those have been redriven.
    pub(crate) fn topics_read(&self, name: &str) -> BTreeSet<String> {
        let all =
            BTreeSet::from_iter(self.groups.get(name).iter().flat_map(|it| it.offsets.keys()).map(|it| it.0.clone()));
        let dead = Vec::from_iter(all.iter().filter_map(|topic| dead_letter::group_topic(topic, name).ok()));
        all.into_iter().filter(|topic| !dead.contains(topic)).collect()
    }

    fn group(&self, name: &str) -> Result<&Group> {
        Ok(self.groups.get(name).ok_or_else(|| Error::group_not_found(name))?)
    }

    pub(super) fn group_or_new(&mut self, name: &str) -> &mut Group {
        let serial = self.next_serial();
        self.groups.entry(name.to_owned()).or_insert(Group { serial, offsets: BTreeMap::new() })
    }

    pub(crate) fn join(&mut self, hello: &v1::Hello, answer: &Answer<Membership>) -> Result<()> {
        let name = &hello.topics[0];
        self.require_for_group(Right::Consume, &hello.group)?;
        self.require(Right::Consume, name)?;
        let (mut topic, from) = (self.topic(name)?.clone(), hello.from.unwrap_or_default().try_into()?);
        let (Group { serial, offsets }, mut positions) = (self.group_or_new(&hello.group), Vec::new());
        for (partition, log) in topic.numbered_logs() {
            let committed = offsets.get(&(name.clone(), partition)).copied();
            positions.push(committed.map_or_else(|| log.resolve(from, Some(*serial)), Ok)?);
        }
        let Membership { assigned, overshoot, missed, pages } = accepted(answer)?;
        same("how many partitions it holds", assigned.len(), positions.len())?;
        for v1::PartitionOffset { partition, offset, .. } in assigned {
            let due = std::mem::replace(&mut positions[*partition as usize], *offset);
            ensure!(
                topic.log(*partition)?.is_same_position(due, *offset, Some(*serial)),
                "partition {partition} must start at {due}"
            );
        }
        ensure!(overshoot.as_ref().is_none_or(|code| code == "offset_out_of_range"), "a commit went past the end");

        let at_first = positions.clone();
        for v1::Polled { messages, next_offset } in pages {
            let v1::PartitionOffset { partition, offset, .. } = next_offset.clone().unwrap_or_default();
            let from = positions[partition as usize];
            let told = missed
                .iter()
                .find(|it| it.from.as_ref().is_some_and(|at| (at.partition, at.offset) == (partition, from)));
            if told.is_some() && offset <= topic.log(partition)?.coming_start {
                topic.logs[partition as usize].pass_to(offset);
            }
            let log = topic.log(partition)?;
            log.check_missed(from..offset, *serial, told.map_or(0, |missed| missed.count))?;
            log.check_page(from..offset, Some(*serial), messages)?;
            // A group that has been moved past a growth goes on from there.
            let must_wait = |entry: &Entry| {
                let boundary = log.growths.get(&entry.partitions).copied().unwrap_or(0);
                entry.message.key.is_some() && at_first[partition as usize] <= boundary.max(log.start)
            };
            for (_, entry) in log.read(from..offset, Some(*serial)).filter(|(_, entry)| must_wait(entry)) {
                let others = topic.numbered_logs().filter(|(other, _)| *other != partition);
                let mut unread = others.flat_map(|(other, log)| log.read(positions[other as usize].., Some(*serial)));
                let overtaken =
                    unread.find(|(_, it)| it.message.key == entry.message.key && it.partitions < entry.partitions);
                ensure!(overtaken.is_none(), "{entry:?} came before {overtaken:?}, from before a growth");
            }
            positions[partition as usize] = offset;
        }
        offsets.extend((0..).zip(positions).map(|(partition, offset)| ((name.clone(), partition), offset)));
        Ok(())
    }

    pub(crate) fn commit_offsets(
        &mut self,
        request: &v1::CommitOffsetsRequest,
        answer: &Answer<v1::CommitOffsetsResponse>,
    ) -> Result<()> {
        self.require_for_group(Right::Consume, &request.group)?;
        for v1::PartitionOffset { topic, partition, offset } in &request.offsets {
            self.require(Right::Consume, topic)?;
            refuse_if(*offset > self.topic(topic)?.log(*partition)?.end, ErrorCode::OffsetOutOfRange)?;
            self.check_not_pending(&request.group, &(topic.clone(), *partition))?;
            self.group_or_new(&request.group).offsets.insert((topic.clone(), *partition), *offset);
        }
        accepted(answer).map(drop)
    }

    pub(crate) fn seek_group(
        &mut self,
        request: &v1::SeekGroupRequest,
        answer: &Answer<v1::SeekGroupResponse>,
    ) -> Result<()> {
        self.require_for_group(Right::Admin, &request.group)?;
        let topics = match request.topic.is_empty() {
            true => self.group(&request.group).map(|_| self.topics_read(&request.group))?,
            false => self.require(Right::Admin, &request.topic).map(|()| [request.topic.clone()].into())?,
        };
        let (to, mut moves): (Position, _) = (request.to.unwrap_or_default().try_into()?, BTreeMap::new());
        let reader = self.groups.get(&request.group).map(|group| group.serial);
        for name in topics {
            let topic = self.topic(&name)?;
            let all = Vec::from_iter(0..topic.settings.partitions);
            for partition in if request.partitions.is_empty() { &all } else { &request.partitions } {
                moves.insert((name.clone(), *partition), topic.log(*partition)?.resolve(to, reader)?);
            }
        }
        moves.keys().filter(|_| !request.dry_run).try_for_each(|key| self.check_not_pending(&request.group, key))?;
        same("how many partitions move", accepted(answer)?.moves.len(), moves.len())?;
        for seen in &accepted(answer)?.moves {
            let (key, log) = ((seen.topic.clone(), seen.partition), self.topic(&seen.topic)?.log(seen.partition)?);
            let group = self.groups.get(&request.group);
            let from = group.and_then(|group| group.offsets.get(&key)).copied();
            let due = moves.insert(key, seen.to).context("another partition moves")?;
            ensure!(
                seen.from == from && log.is_same_position(seen.to, due, reader),
                "{seen:?} must be from {from:?} to {due}"
            );
            let count = |offsets: Range<u64>| Some(log.read(offsets, reader).count() as u64);
            let from = from.unwrap_or(0);
            same("skipped and repeated", (seen.skipped, seen.repeated), (count(from..seen.to), count(seen.to..from)))?;
        }
        if !request.dry_run {
            self.group_or_new(&request.group).offsets.extend(moves);
        }
        Ok(())
    }

    /// A seek that makes the moves of a dry run, unless the group has moved since.
    pub(crate) fn confirm_group_seek(
        &mut self,
        request: &v1::SeekGroupRequest,
        answer: &Answer<v1::SeekGroupResponse>,
    ) -> Result<()> {
        self.require_for_group(Right::Admin, &request.group)?;
        for v1::Move { topic, partition, from, to, .. } in &request.moves {
            self.require(Right::Admin, topic)?;
            self.check_not_pending(&request.group, &(topic.clone(), *partition))?;
            let was = self.group_or_new(&request.group).offsets.insert((topic.clone(), *partition), *to);
            refuse_if(was != *from && was != Some(*to), ErrorCode::Conflict)?;
        }
        accepted(answer).map(drop)
    }

    /// The group's dead letters that have not been redriven.
    pub(super) fn group_letters(&self, name: &str) -> Vec<Letters> {
        let mut found = Vec::new();
        let offsets = self.groups.get(name).into_iter().flat_map(|group| group.offsets.keys());
        // A dead-letter topic can have been read like any other, and then has letters of its own.
        for topic in BTreeSet::from_iter(offsets.map(|(topic, _)| topic.clone())) {
            let dead = dead_letter::group_topic(&topic, name).unwrap_or_default();
            for (partition, log) in self.topics.get(&dead).iter().flat_map(|dead| dead.numbered_logs()) {
                let from = self.groups[name].offsets.get(&(dead.clone(), partition)).copied().unwrap_or(0);
                let letters = log.read(from.., None).map(|(offset, entry)| (offset, entry.message.clone()));
                found.push((topic.clone(), (dead.clone(), partition), letters.collect()));
            }
        }
        found
    }

    /// The letters go to the end of their topic again, where only this group gets them.
    pub(crate) fn redrive_group(
        &mut self,
        request: &v1::RedriveGroupRequest,
        answer: &Answer<v1::RedriveGroupResponse>,
    ) -> Result<()> {
        self.require_for_group(Right::Admin, &request.group)?;
        let (serial, mut redriven) = (self.group(&request.group)?.serial, 0);
        for (topic, (dead, partition), mut letters) in self.group_letters(&request.group) {
            self.require(Right::Consume, &dead)?;
            let named = request.until.iter().find(|it| (&it.topic, it.partition) == (&dead, partition));
            let end = if request.until.is_empty() {
                self.topic(&dead)?.log(partition)?.end
            } else {
                named.map_or(0, |it| it.offset)
            };
            let committed = self.groups[&request.group].offsets.get(&(dead.clone(), partition)).copied();
            let reached = committed.unwrap_or(0).max(self.topic(&dead)?.log(partition)?.start);
            letters.retain(|(offset, _)| *offset < end);
            for (_, letter) in &letters {
                let mut message = dead_letter::revived(letter);
                message.timestamp = Some(self.now);
                let to = partition_for(&message, self.topic(&topic)?.settings.partitions).context("each has a key")?;
                self.append(&topic, to, message, Some(serial), None);
                redriven += 1;
            }
            if reached < end {
                self.group_or_new(&request.group).offsets.insert((dead, partition), end);
            }
        }
        same("redriven", accepted(answer)?.redriven, redriven)
    }

    pub(crate) fn delete_group(
        &mut self,
        request: &v1::DeleteGroupRequest,
        answer: &Answer<v1::DeleteGroupResponse>,
    ) -> Result<()> {
        self.require_for_group(Right::Admin, &request.name)?;
        refuse_if(
            self.transactions.values().any(|open| open.offsets.contains_key(&request.name)),
            ErrorCode::Conflict,
        )?;
        self.groups.remove(&request.name).ok_or_else(|| Error::group_not_found(&request.name))?;
        accepted(answer).map(drop)
    }

    pub(crate) fn get_group(
        &mut self,
        request: &v1::GetGroupRequest,
        answer: &Answer<v1::GetGroupResponse>,
    ) -> Result<()> {
        self.require_for_group(Right::Monitor, &request.name)?;
        self.group(&request.name)?;
        let mut partitions = accepted(answer)?.group.iter().flat_map(|group| &group.partitions);
        ensure!(partitions.all(|partition| partition.topic == request.topic), "it shows another topic");
        Ok(())
    }

    pub(crate) fn list_groups(
        &mut self,
        _: &v1::ListGroupsRequest,
        answer: &Answer<v1::ListGroupsResponse>,
    ) -> Result<()> {
        let visible = self.groups.keys().filter(|name| self.require_for_group(Right::Monitor, name).is_ok());
        same("the groups", accepted(answer)?.groups.iter().map(|group| &group.name).collect(), Vec::from_iter(visible))
    }
}
