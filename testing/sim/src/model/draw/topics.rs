//! Topics, and what is published to them and fetched.

use std::time::Duration;

use anyhow::{Result, ensure};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::fetch_request::From;
use tidelog_proto::wire::v1::publish_stream_response::Outcome;
use tidelog_proto::{Position, Timestamp, duration_to_wire};
use tokio::time::{Instant, sleep};

use crate::door::next;
use crate::model::coverage::DELETE_RECORDS;
use crate::model::{LOOK_GAP, Model, PATIENCE, Sequence};

/// The third is there for subscriptions to share, and the last is one's own dead-letter topic.
pub(super) const NAMES: [&str; 4] = ["a", "b", "dead", "a.x.dlq"];

pub(super) const KEYS: [&str; 5] = ["eu-1", "eu-2", "us-1", "us-2", "us-3"];

const YEAR_2099: Timestamp = Timestamp(4_070_908_800_000);

impl Sequence {
    /// Each setting is there once in `odds` times, and the drastic ones less often.
    fn topic_settings(&self, odds: u64) -> v1::TopicSettings {
        v1::TopicSettings {
            partitions: self.maybe(4 * odds, &[1, 2, 3]),
            replicas: self.maybe(2 * odds, &[1, 3]),
            retention: self.maybe_seconds(odds, &[0, 1, 3, 3_600]),
            retention_bytes: self.maybe(2 * odds, &[0, 1, 600]),
            compact: self.maybe(odds, &[true, false]),
            segment_bytes: self.maybe(odds, &[4 << 10, 1 << 20]),
            segment_age: self.maybe_seconds(odds, &[1, 3_600]),
            tombstone_grace: self.maybe_seconds(odds, &[0, 2, 3_600]),
            drop_settled: self.maybe(odds, &[true, false]),
            expire_compacted: self.maybe(odds, &[true, false]),
            compaction_delay: self.maybe_seconds(2 * odds, &[0, 2, 3_600]),
            compaction_deadline: self.maybe_seconds(2 * odds, &[0, 3_600]),
            dirty_percent: self.maybe(2 * odds, &[0, 50, 100]),
            append_time: self.maybe(2 * odds, &[true, false]),
            max_timestamp_age: self.maybe_seconds(2 * odds, &[0, 5]),
            max_timestamp_lead: self.maybe_seconds(2 * odds, &[0, 5]),
            max_message_bytes: self.maybe(2 * odds, &[2_000, 8 << 20]),
        }
    }

    pub(super) async fn create_topic(&mut self) -> Result<()> {
        let name = self.maybe(2, &NAMES).unwrap_or(NAMES[0]).to_owned();
        let partitions = self.maybe(1, &[1, 1, 2, 3]);
        let replicas = self.maybe(if self.machine.shape.bookies > 1 { 2 } else { 30 }, &[3]).or(Some(1));
        let settings = Some(v1::TopicSettings { partitions, replicas, ..self.topic_settings(4) });
        drop(self.call("Topics/CreateTopic", v1::CreateTopicRequest { name, settings }, Model::create_topic).await);
        Ok(())
    }

    pub(super) async fn update_topic(&mut self) -> Result<()> {
        let request = v1::UpdateTopicRequest { name: self.any_topic(), settings: Some(self.topic_settings(5)) };
        drop(self.call("Topics/UpdateTopic", request, Model::update_topic).await);
        Ok(())
    }

    pub(super) async fn grow_topic(&mut self) -> Result<()> {
        let name = self.any_topic();
        let now = self.model.topics.get(&name).map_or(1, |topic| topic.settings.partitions);
        let partitions = Some((now + self.dice.pick(&[1, 1, 2])).min(5));
        let settings = Some(v1::TopicSettings { partitions, ..Default::default() });
        drop(self.call("Topics/UpdateTopic", v1::UpdateTopicRequest { name, settings }, Model::update_topic).await);
        Ok(())
    }

    /// Half of the time, the next steps run while the topic is being tiered and compacted.
    pub(super) async fn offload_topic(&mut self) -> Result<()> {
        self.offload(self.any_topic()).await
    }

    /// Gives a partition so many segments that some of them go into a manifest.
    pub(super) async fn pile_up(&mut self) -> Result<()> {
        let name = self.any_topic();
        let settings = Some(v1::TopicSettings { segment_bytes: Some(4 << 10), ..Default::default() });
        drop(
            self.call(
                "Topics/UpdateTopic",
                v1::UpdateTopicRequest { name: name.clone(), settings },
                Model::update_topic,
            )
            .await,
        );
        for _ in 0..self.dice.between(10..=14) {
            let (key, body) = (Some(KEYS[0].into()), Some(format!("{:-<4200}", self.memory.messages + 1).into()));
            let messages = vec![v1::Message { key, body, id: None, ..self.any_message(true) }];
            let request = v1::PublishRequest { topic: name.clone(), messages, ..Default::default() };
            drop(self.call("Messages/Publish", request, Model::publish).await);
        }
        self.offload(name).await
    }

    /// Seals a topic, and does nothing for so long that its partitions and settled queues fall asleep.
    pub(super) async fn lull(&mut self) -> Result<()> {
        self.offload_topic().await?;
        self.pass(Duration::from_millis(self.dice.between(9_000..=16_000))).await?;
        self.come_to_rest().await
    }

    async fn offload(&mut self, name: String) -> Result<()> {
        let request = v1::OffloadTopicRequest { name: name.clone() };
        let offloaded = self.call("Topics/OffloadTopic", request, Model::offload_topic).await;
        let Some(topic) = offloaded.ok().and_then(|it| it.topic).filter(|_| self.dice.one_in(2)) else { return Ok(()) };
        let (ends, deadline) = (Vec::from_iter(topic.partitions.iter().map(|it| it.end())), Instant::now() + PATIENCE);
        self.come_to_rest().await?;
        while let Err(undone) = self.model.check_upkeep(&name, &ends) {
            ensure!(Instant::now() < deadline, undone);
            sleep(LOOK_GAP / 2).await;
            self.come_to_rest().await?;
        }
        Ok(())
    }

    pub(super) async fn delete_records(&mut self) -> Result<()> {
        let topic = self.any_topic();
        let (partition, before) = self.any_place(&topic);
        if self.model.topics.get(&topic).is_some_and(|it| partition < it.settings.partitions) {
            let answer = self.door().delete_records(&topic, partition, before).await;
            self.record(
                DELETE_RECORDS,
                (topic, partition, before),
                answer,
                |model, (topic, partition, before), answer| model.delete_records(topic, *partition, *before, answer),
            );
        }
        Ok(())
    }

    /// Each has a body of its own, but for a tombstone. An id always comes with the same key.
    pub(super) fn any_message(&mut self, needs_key: bool) -> v1::Message {
        self.memory.messages += 1;
        let id = self.maybe(5, &[0, 1, 2, 3, 4, 5]).filter(|id| !needs_key || *id < KEYS.len());
        let key = match id {
            Some(id) => KEYS.get(id).copied(),
            None => Some(self.dice.pick(&KEYS)).filter(|_| needs_key || !self.dice.one_in(4)),
        };
        let padding = self.maybe(25, &[3_000]).unwrap_or(0);
        let kind = self.maybe(2, &[Some("paid"), Some("sent"), None]);
        v1::Message {
            key: key.map(Into::into),
            body: (key.is_none() || !self.dice.one_in(12))
                .then(|| format!("{:-<padding$}", self.memory.messages).into()),
            headers: Vec::from_iter(kind.map(|kind| v1::Header { name: "type".into(), value: kind.map(Into::into) })),
            // They look like the ids that the product gives its own messages.
            id: id.map(|id| format!("1:2:0:{id}")),
            partition: None,
            timestamp: self.maybe(10, &[Timestamp(self.model.now.0 - 10_000), YEAR_2099]).map(Into::into),
            priority: self.maybe(5, &[0, 3, 9]),
            delay: self.maybe_seconds(7, &[1, 3, 3_600]),
            ttl: self.maybe_seconds(8, &[1, 3, 3_600]),
        }
    }

    pub(super) async fn publish(&mut self) -> Result<()> {
        let topic = self.any_topic();
        let settings = self.model.topics.get(&topic).map(|topic| topic.settings).unwrap_or_default();
        let needs_key = (settings.compact && !self.dice.one_in(20)) || topic.contains(".group");
        let mut messages = Vec::from_iter((0..self.dice.pick(&[1, 1, 2, 3, 6])).map(|_| self.any_message(needs_key)));
        self.drop_undecided_ids(&topic, &mut messages, None);
        let (partition, mut producer) = (self.any_place(&topic).0, None);
        if !needs_key && self.dice.one_in(6) {
            messages.iter_mut().for_each(|it| (it.key, it.id, it.partition) = (None, None, Some(partition)));
            let id = self.memory.disasters + 1;
            let last = self.model.topics.get(&topic).and_then(|topic| topic.producers.get(&(id, partition)));
            let sequence = match last.map(|(sequence, _, count)| (*sequence, *count)) {
                Some((sequence, count)) if self.dice.one_in(3) => {
                    messages.resize(count as usize, messages[0].clone());
                    sequence
                }
                Some((sequence, count)) => sequence + count + u32::from(self.dice.one_in(10)),
                None => 0,
            };
            producer =
                self.maybe(1, &[0, settings.partitions]).map(|partitions| v1::Producer { id, sequence, partitions });
        }
        let acks = self.maybe(5, &[v1::Acks::Majority, v1::Acks::One, v1::Acks::None]).filter(|_| producer.is_none());
        // Without an answer from the owner, nothing tells which of them were repeats.
        messages.iter_mut().for_each(|message| message.id = message.id.take().filter(|_| acks != Some(v1::Acks::None)));
        let request = v1::PublishRequest {
            topic,
            messages,
            acks: acks.unwrap_or_default().into(),
            producer,
            zone: self.any_zone(),
        };
        if !self.dice.one_in(6) {
            drop(self.call("Messages/Publish", request, Model::publish).await);
            return Ok(());
        }
        let (method, streamed) =
            ("Messages/PublishStream", v1::PublishStreamRequest { publish: Some(request.clone()) });
        self.api.note(method, &streamed, &mut self.drawn);
        let answer =
            self.door().call(method, streamed).await.and_then(|it: v1::PublishStreamResponse| match it.outcome {
                Some(Outcome::Error(error)) => Err(error.into()),
                Some(Outcome::Published(published)) => Ok(published),
                None => Ok(Default::default()),
            });
        self.record(method, request, answer, Model::publish);
        Ok(())
    }

    pub(super) async fn fetch(&mut self) -> Result<()> {
        let topic = self.any_topic();
        let (partition, offset) = self.any_place(&topic);
        let from = match self.any_position(&topic) {
            Position::Earliest => From::Edge(v1::Edge::Earliest.into()),
            Position::Latest => From::Edge(v1::Edge::Latest.into()),
            Position::Time(time) => From::Time(time.into()),
            Position::Offset(_) if self.dice.one_in(2) => From::Last(self.dice.between(1..=5)),
            Position::Offset(_) => From::Offset(offset),
        };
        // A group's fetch may wait at a growth, and tells of a gap in its own way. Its members show both.
        let is_plain = self.model.topics.get(&topic).is_some_and(|it| it.logs.len() == 1 && offset >= it.logs[0].start);
        let groups = Vec::from_iter(self.model.groups.keys().filter(|_| is_plain && self.caller.is_none()).cloned());
        let request = v1::FetchRequest {
            topic,
            partition,
            from: Some(from),
            max_messages: self.dice.pick(&[0, 1, 3]),
            max_bytes: self.maybe(4, &[1, 4_000]).unwrap_or(0),
            wait: self.maybe(4, &[duration_to_wire(Duration::from_millis(5))]),
            group: self.maybe(2, &groups).unwrap_or_default(),
        };
        if self.dice.one_in(3) {
            let (method, first) = ("Messages/FetchStream", v1::FetchStreamRequest { fetch: Some(request.clone()) });
            self.api.note(method, &first, &mut self.drawn);
            let page =
                async { next(&mut self.door().stream(method, futures::stream::iter([first])).await?).await }.await;
            let page =
                page.map(|page: Option<v1::FetchStreamResponse>| page.and_then(|it| it.fetched).unwrap_or_default());
            self.record(method, request, page, Model::fetch);
        } else {
            drop(self.call("Messages/Fetch", request, Model::fetch).await);
        }
        Ok(())
    }
}
