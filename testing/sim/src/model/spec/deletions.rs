//! What is deleted is gone to every other operation, and comes back as it was.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use tidelog_proto::ErrorCode;
use tidelog_proto::access::Right;
use tidelog_proto::wire::v1;

use super::queue::Fate;
use super::{Answer, Model, Place, Queue, Topic, accepted, refuse_if, same};

#[derive(Clone)]
pub(super) struct DeletedTopic {
    name: String,
    topic: Topic,
    /// By group and partition.
    offsets: BTreeMap<(String, u32), u64>,
    /// The dead letters that subscriptions of other topics have there, by their serials.
    letters: Vec<(u64, Place, Fate)>,
}

#[derive(Clone)]
pub(super) struct DeletedQueue {
    topic: String,
    name: String,
    id: u64,
    queue: Queue,
}

impl Model {
    pub(crate) fn deleted_topics(&self) -> Vec<(String, u64)> {
        self.deleted_topics.iter().map(|it| (it.name.clone(), it.topic.id)).collect()
    }

    pub(crate) fn delete_topic(
        &mut self,
        request: &v1::DeleteTopicRequest,
        answer: &Answer<v1::DeleteTopicResponse>,
    ) -> Result<()> {
        self.take_topic(&request.name, request.erase)?;
        let kept = (!request.erase).then(|| self.deleted_topics.last().map(|it| it.topic.id)).flatten();
        same("what is kept", accepted(answer)?.deleted.as_ref().map(|it| it.id), kept)
    }

    pub(super) fn take_topic(&mut self, name: &str, erase: bool) -> Result<()> {
        self.require(Right::Admin, name)?;
        self.topic(name)?;
        let (mut topic, mut offsets, mut letters) =
            (self.topics.remove(name).context("it is there")?, BTreeMap::new(), Vec::new());
        topic.queues.retain(|_, queue| !queue.is_temporary);
        for (group, it) in &mut self.groups {
            let its = it.offsets.extract_if(.., |(topic, _), _| topic == name);
            offsets.extend(its.map(|((_, partition), offset)| ((group.clone(), partition), offset)));
        }
        for queue in self.queues_mut() {
            queue.preview.iter_mut().for_each(|preview| preview.letters.retain(|(topic, _)| topic != name));
            let its = queue.letters.extract_if(.., |(topic, _), _| topic == name);
            letters.extend(its.map(|((_, place), fate)| (queue.serial, place, fate)));
        }
        let deleted = DeletedTopic { name: name.to_owned(), topic, offsets, letters };
        if erase {
            self.forget(&deleted)
        } else {
            self.deleted_topics.push(deleted)
        }
        Ok(())
    }

    fn forget(&mut self, erased: &DeletedTopic) {
        for queue in self.queues_mut() {
            queue.totals.removed += erased.letters.iter().filter(|(sender, ..)| *sender == queue.serial).count() as u64;
        }
    }

    pub(crate) fn erase_topic(
        &mut self,
        request: &v1::EraseTopicRequest,
        answer: &Answer<v1::EraseTopicResponse>,
    ) -> Result<()> {
        self.require(Right::Admin, &request.name)?;
        let erased = Vec::from_iter(
            self.deleted_topics.extract_if(.., |it| it.name == request.name && [0, it.topic.id].contains(&request.id)),
        );
        refuse_if(erased.is_empty(), ErrorCode::TopicNotFound)?;
        erased.iter().for_each(|it| self.forget(it));
        let mut ids = Vec::from_iter(erased.iter().map(|it| it.topic.id));
        ids.sort_unstable();
        same("what is erased", accepted(answer)?.erased.iter().map(|it| it.id).collect(), ids)
    }

    pub(crate) fn restore_topic(
        &mut self,
        request: &v1::RestoreTopicRequest,
        answer: &Answer<v1::RestoreTopicResponse>,
    ) -> Result<()> {
        self.require(Right::Admin, &request.name)?;
        let mut found = Vec::from_iter(
            self.deleted_topics.extract_if(.., |it| it.name == request.name && [0, it.topic.id].contains(&request.id)),
        );
        refuse_if(found.len() > 1, ErrorCode::Conflict)?;
        let DeletedTopic { name, topic, offsets, letters } = found.pop().context("only what is deleted is restored")?;
        same("its id", accepted(answer)?.topic.as_ref().map(|it| it.id), Some(topic.id))?;
        for ((group, partition), offset) in offsets {
            self.groups.entry(group).and_modify(|it| _ = it.offsets.insert((name.clone(), partition), offset));
        }
        for queue in self.queues_mut() {
            let its = letters.iter().filter(|(sender, ..)| *sender == queue.serial);
            queue.letters.extend(its.map(|(_, place, fate)| ((name.clone(), *place), *fate)));
            queue.preview = None;
        }
        self.topics.insert(name, topic);
        self.forget_turns();
        Ok(())
    }

    pub(crate) fn list_deleted(
        &mut self,
        request: &v1::ListDeletedRequest,
        answer: &Answer<v1::ListDeletedResponse>,
    ) -> Result<()> {
        let topics = self.deleted_topics.iter().filter(|it| self.require(Right::Monitor, &it.name).is_ok());
        let queue =
            self.deleted_queue.iter().filter(|it| self.require_for_queue(Right::Monitor, &it.topic, &it.name).is_ok());
        let all = topics.map(|it| (&*it.name, "", it.topic.id)).chain(queue.map(|it| (&*it.topic, &*it.name, it.id)));
        let mut due = Vec::from_iter(all.filter(|(topic, ..)| ["", topic].contains(&&*request.topic)));
        let mut listed =
            Vec::from_iter(accepted(answer)?.deleted.iter().map(|it| (&*it.topic, &*it.subscription, it.id)));
        due.sort_unstable();
        listed.sort_unstable();
        same("what is deleted", listed, due)
    }

    pub(crate) fn delete_subscription(
        &mut self,
        v1::DeleteSubscriptionRequest { topic, name, erase }: &v1::DeleteSubscriptionRequest,
        answer: &Answer<v1::DeleteSubscriptionResponse>,
    ) -> Result<()> {
        let id = answer.as_ref().ok().and_then(|it| it.deleted.as_ref()).map(|it| it.id);
        self.take_queue((topic, name), (!erase).then(|| id.unwrap_or_default()))?;
        accepted(answer)?;
        same("whether it is kept", id.is_some(), self.deleted_queue.is_some())
    }

    /// It is kept under `id` if there is one, unless it is temporary.
    pub(super) fn take_queue(&mut self, (topic, name): (&str, &str), id: Option<u64>) -> Result<()> {
        self.require_for_queue(Right::Admin, topic, name)?;
        self.queue(topic, name)?;
        let queue = self.topic_mut(topic)?.queues.remove(name).filter(|queue| !queue.is_temporary);
        self.deleted_queue =
            queue.zip(id).map(|(queue, id)| DeletedQueue { topic: topic.to_owned(), name: name.to_owned(), id, queue });
        Ok(())
    }

    pub(crate) fn erase_subscription(
        &mut self,
        request: &v1::EraseSubscriptionRequest,
        answer: &Answer<v1::EraseSubscriptionResponse>,
    ) -> Result<()> {
        self.topic(&request.topic)?;
        let erased = self.deleted_queue.take().map(|it| it.name);
        refuse_if(erased.is_none(), ErrorCode::SubscriptionNotFound)?;
        same(
            "what is erased",
            accepted(answer)?.erased.iter().map(|it| it.subscription.clone()).collect(),
            Vec::from_iter(erased),
        )
    }

    pub(crate) fn restore_subscription(
        &mut self,
        _: &v1::RestoreSubscriptionRequest,
        answer: &Answer<v1::RestoreSubscriptionResponse>,
    ) -> Result<()> {
        let DeletedQueue { topic, name, queue, .. } =
            self.deleted_queue.take().context("only what is deleted is restored")?;
        same("its name", accepted(answer)?.subscription.as_ref().map(|it| &it.name), Some(&name))?;
        self.topic_mut(&topic)?.queues.insert(name, queue);
        self.forget_turns();
        Ok(())
    }
}
