//! The cluster as a whole: what it says of itself, changes to its nodes, and disasters.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::ops::Range;

use anyhow::{Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::wire::v1;
use tidelog_proto::{ErrorCode, Timestamp};

use super::{Answer, Fate, Model, Place, Queue, accepted, refuse_if, same};

/// What an operator is told after every bookie has lost its disk. Partitions go by their topic's name and their number.
#[derive(Debug, Default)]
pub(crate) struct Aftermath {
    pub(crate) lost: Vec<((String, u32), Range<u64>)>,
    /// Where those partitions go on that do so after a jump.
    pub(crate) ends: BTreeMap<(String, u32), u64>,
    /// By topic and subscription, the oldest message of each partition that it was last known not to have settled.
    pub(crate) floors: BTreeMap<(String, String), Vec<Place>>,
    /// The same for the messages before those that it was known to have deferred.
    pub(crate) deferred: BTreeMap<(String, String), Vec<Place>>,
    /// The metadata nodes' disks were lost too, and the catalog comes from the bucket.
    pub(crate) is_recovery: bool,
}

impl Model {
    pub(crate) fn get_cluster(
        &mut self,
        _: &v1::GetClusterRequest,
        answer: &Answer<v1::GetClusterResponse>,
    ) -> Result<()> {
        let seen = accepted(answer)?;
        let partitions = self.topics.values().map(|topic| topic.settings.partitions).sum();
        same("topics and partitions", (seen.topics as usize, seen.partitions), (self.topics.len(), partitions))?;
        same("the brokers' partitions", seen.nodes.iter().map(|node| node.partitions).sum(), partitions)?;
        same("whether there is a store", seen.store.is_some(), self.shape.has_store)
    }

    pub(crate) fn get_traffic(
        &mut self,
        request: &v1::GetTrafficRequest,
        answer: &Answer<v1::GetTrafficResponse>,
    ) -> Result<()> {
        self.require_for_cluster(Right::Monitor)?;
        let brokers = &accepted(answer)?.brokers;
        same("the brokers", brokers.len() as u64, if request.only_this_broker { 1 } else { self.shape.brokers })?;
        match self.traffic.filter(|_| brokers.len() as u64 == self.shape.brokers) {
            Some(messages) => {
                same("the published messages", brokers.iter().map(|it| it.published_messages).sum(), messages)
            }
            None => Ok(()),
        }
    }

    /// A restart changes nothing else that anybody is promised.
    pub(crate) fn restart(&mut self, is_of_all_nodes: bool) {
        self.traffic = is_of_all_nodes.then_some(0);
        self.forget_turns();
    }

    /// No other broker is being drained.
    pub(crate) fn drain(
        &mut self,
        request: &v1::DrainBrokerRequest,
        answer: &Answer<v1::DrainBrokerResponse>,
    ) -> Result<()> {
        self.require_for_cluster(Right::Admin)?;
        refuse_if(!request.undo && self.shape.brokers == 1, ErrorCode::Conflict)?;
        accepted(answer).map(drop)
    }

    /// No other bookie is being decommissioned.
    pub(crate) fn decommission(
        &mut self,
        request: &v1::DecommissionBookieRequest,
        answer: &Answer<v1::DecommissionBookieResponse>,
    ) -> Result<()> {
        self.require_for_cluster(Right::Admin)?;
        let needs_all = self.topics.values().any(|topic| u64::from(topic.settings.replicas) == self.shape.bookies);
        refuse_if(!request.undo && (needs_all || self.has_coordinators), ErrorCode::NotEnoughBookies)?;
        accepted(answer).map(drop)
    }

    pub(crate) fn replace_metadata_node(
        &mut self,
        _: &v1::ReplaceMetadataNodeRequest,
        answer: &Answer<v1::ReplaceMetadataNodeResponse>,
    ) -> Result<()> {
        self.require_for_cluster(Right::Admin)?;
        accepted(answer).map(drop)
    }

    /// While no disk has been lost, there is nothing to reopen.
    pub(crate) fn reopen_sound_topic(
        &mut self,
        request: &v1::ReopenTopicRequest,
        answer: &Answer<v1::ReopenTopicResponse>,
    ) -> Result<()> {
        self.require_for_cluster(Right::Admin)?;
        self.topic(&request.topic)?;
        same("the losses", &accepted(answer)?.losses, &Vec::new())
    }

    /// Exactly what was stated is lost, and none of that had been tiered. No offset is given out twice. A subscription
    /// skips nothing that is left and keeps its dead letters, but may get again what it had settled.
    pub(crate) fn survive(&mut self, aftermath: &Aftermath) -> Result<()> {
        for ((topic, partition), offsets) in &aftermath.lost {
            let log = self.topic(topic)?.log(*partition)?;
            let lost = Vec::from_iter(log.entries.range(offsets.clone()).map(|(offset, _)| *offset));
            ensure!(lost.iter().all(|offset| *offset >= log.tiered_end), "{topic} has lost {lost:?}, though tiered");
            lost.into_iter().for_each(|offset| self.remove(topic, (*partition, offset)));
            self.topic_mut(topic)?.logs[*partition as usize].hidden.retain(|offset, _| !offsets.contains(offset));
            let passed =
                self.topic_mut(topic)?.logs[*partition as usize].passed.extract_if(offsets.clone(), |_, _| true);
            Vec::from_iter(passed).into_iter().for_each(|(offset, _)| self.remove(topic, (*partition, offset)));
        }
        for ((topic, partition), end) in &aftermath.ends {
            let log = &mut self.topic_mut(topic)?.logs[*partition as usize];
            ensure!(*end >= log.end, "partition {partition} of {topic} goes on at {end}, and had got to {}", log.end);
            log.end = *end;
        }
        for ((topic, name), floors) in &aftermath.floors {
            let found = self.letters_ever_of(self.queue(topic, name)?);
            let (logs, queue) = (self.topic(topic)?.logs.clone(), self.queue_mut(topic, name)?);
            let unsettled = queue.places(|_| true);
            floors.iter().for_each(|floor| queue.start_at(*floor, &logs[floor.0 as usize]));
            for place in &aftermath.deferred[&(topic.clone(), name.clone())] {
                let log = &logs[place.0 as usize];
                log.entries
                    .get(&place.1)
                    .or(log.passed.get(&place.1))
                    .into_iter()
                    .for_each(|it| queue.take_in(*place, it));
            }
            ensure!(
                unsettled.iter().all(|it| queue.jobs.contains_key(it)),
                "{name} of {topic} skips some of {unsettled:?}"
            );
            queue.letters.values_mut().for_each(|fate| *fate = Fate::Dead);
            queue.letters.extend(found);
            (queue.has_lost_totals, queue.preview) = (true, None);
        }
        for topic in self.topics.values_mut() {
            let is_known = |(partition, offset): Place| {
                let log = &topic.logs[partition as usize];
                log.entries.contains_key(&offset) || offset < log.tiered_end.max(log.start)
            };
            topic.ids.retain(|_, (place, _)| is_known(*place));
            topic.ids.values_mut().for_each(|(_, until)| *until = Timestamp(0));
        }
        self.tokens.retain(|_, _| !aftermath.is_recovery);
        self.producers.clear();
        self.has_coordinators &= !aftermath.is_recovery;
        self.traffic = None;
        self.forget_turns();
        self.keep_time();
        Ok(())
    }

    /// A queue's letters in any topic, also those that it has purged or redriven.
    fn letters_ever_of(&self, queue: &Queue) -> Vec<((String, Place), Fate)> {
        let (logs, mut found) =
            (self.topics.iter().flat_map(|(name, it)| repeat(name).zip(it.numbered_logs())), Vec::new());
        for (name, (partition, log)) in logs {
            let own = log.read(.., None).filter(|(_, entry)| entry.is_letter_of(queue));
            found.extend(own.map(|(offset, _)| ((name.clone(), (partition, offset)), Fate::Dead)));
        }
        found
    }
}
