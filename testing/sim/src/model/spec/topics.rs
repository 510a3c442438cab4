//! Topics and their settings.

use anyhow::{Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::wire::v1;
use tidelog_proto::{ErrorCode, TopicSettings};

use super::{Answer, Log, Model, Topic, accepted, refuse_if, same};

impl Model {
    pub(crate) fn create_topic(
        &mut self,
        request: &v1::CreateTopicRequest,
        answer: &Answer<v1::CreateTopicResponse>,
    ) -> Result<()> {
        self.require(Right::Admin, &request.name)?;
        let settings = TopicSettings::default().with(request.settings.unwrap_or_default().try_into()?)?.in_effect();
        if let Some(topic) = self.topics.get(&request.name) {
            refuse_if(topic.settings != settings, ErrorCode::TopicExists)?;
            return same("created", accepted(answer)?.created, false);
        }
        refuse_if(u64::from(settings.replicas) > self.shape.bookies, ErrorCode::NotEnoughBookies)?;
        same("created", accepted(answer)?.created, true)?;
        self.add_topic(&request.name, accepted(answer)?.topic.as_ref().map_or(0, |topic| topic.id), settings)
    }

    pub(super) fn add_topic(&mut self, name: &str, id: u64, settings: TopicSettings) -> Result<()> {
        ensure!(id > self.last_topic_id, "topic {name} has the id {id}, which is not new");
        self.last_topic_id = id;
        let (logs, (queues, ids, producers, heard_at)) =
            (vec![Log::default(); settings.partitions as usize], Default::default());
        self.topics.insert(name.to_owned(), Topic { id, settings, logs, queues, ids, producers, heard_at });
        Ok(())
    }

    pub(crate) fn update_topic(
        &mut self,
        request: &v1::UpdateTopicRequest,
        answer: &Answer<v1::UpdateTopicResponse>,
    ) -> Result<()> {
        self.require(Right::Admin, &request.name)?;
        let (bookies, topic) = (self.shape.bookies, self.topic_mut(&request.name)?);
        let (before, after) =
            (topic.settings, topic.settings.changed(request.settings.unwrap_or_default().try_into()?)?.in_effect());
        refuse_if(u64::from(after.replicas) > bookies, ErrorCode::NotEnoughBookies)?;
        let described = accepted(answer)?.topic.as_ref();
        same("the settings", described.and_then(|topic| topic.settings), Some(after.into()))?;
        topic.settings = after;
        if after.partitions > before.partitions {
            topic.logs.iter_mut().for_each(|log| _ = log.growths.insert(after.partitions, log.next_offset()));
        }
        topic.logs.resize(after.partitions as usize, Log::default());
        for group in self.groups.values_mut().filter(|it| it.offsets.keys().any(|(topic, _)| *topic == request.name)) {
            group.offsets.extend((before.partitions..after.partitions).map(|new| ((request.name.clone(), new), 0)));
        }
        // A growth opens the old partitions anew.
        if after.partitions > before.partitions {
            self.forget_turns();
        }
        Ok(())
    }

    pub(crate) fn offload_topic(
        &mut self,
        request: &v1::OffloadTopicRequest,
        answer: &Answer<v1::OffloadTopicResponse>,
    ) -> Result<()> {
        self.require(Right::Admin, &request.name)?;
        let topic = self.topic(&request.name)?;
        refuse_if(!self.shape.has_store, ErrorCode::Conflict)?;
        let ends = accepted(answer)?.topic.iter().flat_map(|topic| &topic.partitions).map(|partition| partition.end());
        same("the ends", Vec::from_iter(ends), topic.logs.iter().map(|log| log.end).collect())
    }

    /// The comparison after each step checks a plain description. This is about its options.
    pub(crate) fn get_topic(
        &mut self,
        request: &v1::GetTopicRequest,
        answer: &Answer<v1::GetTopicResponse>,
    ) -> Result<()> {
        let rights =
            [(true, Right::Monitor), (request.for_publishing, Right::Produce), (request.with_hot_keys, Right::Consume)];
        rights
            .into_iter()
            .filter(|(applies, _)| *applies)
            .try_for_each(|(_, right)| self.require(right, &request.name))?;
        let (topic, seen) = (self.topic(&request.name)?, accepted(answer)?.topic.clone().unwrap_or_default());
        same("the settings", seen.settings, Some(topic.settings.into()))?;
        for hot in &seen.hot_keys {
            let with_key =
                topic.log(hot.partition)?.read(.., None).filter(|(_, it)| it.message.key == Some(hot.key.clone()));
            ensure!(with_key.count() > 1 && hot.share > 0.0 && hot.share <= 1.0, "{hot:?} is not a hot key");
        }
        Ok(())
    }

    pub(crate) fn list_topics(
        &mut self,
        _: &v1::ListTopicsRequest,
        answer: &Answer<v1::ListTopicsResponse>,
    ) -> Result<()> {
        let visible = self.topics.keys().filter(|name| self.require(Right::Monitor, name).is_ok());
        same("the topics", accepted(answer)?.topics.iter().map(|topic| &topic.name).collect(), Vec::from_iter(visible))
    }

    /// Kafka's DeleteRecords. It waits for no subscription.
    pub(crate) fn delete_records(
        &mut self,
        topic: &str,
        partition: u32,
        before: u64,
        answer: &Answer<u64>,
    ) -> Result<()> {
        self.require(Right::Admin, topic)?;
        let (settings, log) = (self.topic(topic)?.settings, self.topic(topic)?.log(partition)?);
        refuse_if(!settings.expires(), ErrorCode::Conflict)?;
        refuse_if(before > log.end, ErrorCode::OffsetOutOfRange)?;
        ensure!(*accepted(answer)? >= before.max(log.start), "the partition starts at {answer:?}");
        self.move_start(topic, partition, before);
        Ok(())
    }
}
