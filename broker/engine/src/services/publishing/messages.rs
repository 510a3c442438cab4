//! Turns the messages of one request into a batch for each partition, and the batches' answers into one per message.
//!
//! Whatever can refuse a request does so in [`Publishing::prepare`], before anything is stored and before a missing topic is
//! created. After that only storage can fail, for each partition on its own. A batch that its owner refuses because the
//! topic has grown is routed again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::{BoxFuture, join_all};
use tidelog_metadata::Topic;
use tidelog_proto::batch::{Batch, BatchBuilder, Compression, ProducerStamp};
use tidelog_proto::routing::partition_for;
use tidelog_proto::wire::v1;
use tidelog_proto::{
    Acks, Error, ErrorCode, Offset, PartitionId, Placed, Published, Result, Submission, Timestamp, TopicId,
    TopicSettings, limits,
};
use tokio::sync::oneshot;

use super::{Publishing, compute};
use crate::access::{Caller, rules};
use crate::partition::{Reservation, Turn, Turns};
use crate::routing::Route;

/// About what a record adds to its message.
const RECORD_OVERHEAD_BYTES: usize = 16;

/// Encoding a message takes about as long as copying this many bytes.
const MESSAGE_WORK_BYTES: usize = 128;

/// A request whose messages are each valid.
pub struct Publish {
    /// The name of the topic.
    pub topic: String,
    /// The messages.
    pub submission: Submission,
    /// When to answer.
    pub acks: Acks,
    /// With the number of partitions that the producer routes by, or zero.
    pub producer: Option<(ProducerStamp, u32)>,
    /// The publisher's zone, or empty.
    pub zone: String,
}

/// What became of one message.
pub struct Outcome {
    /// Where it went.
    pub partition: u32,
    /// There is no place under [`Acks::None`].
    pub place: Result<Option<Placed>>,
}

impl Outcome {
    /// Where it is stored, if that is known.
    pub fn offset(&self) -> Option<Offset> {
        Some(self.place.as_ref().ok()?.as_ref()?.offset)
    }

    /// Whether it had been stored before.
    pub fn is_duplicate(&self) -> bool {
        matches!(self.place, Ok(Some(Placed { duplicate: true, .. })))
    }
}

/// A request that is routed and has its publish memory.
pub struct Prepared {
    publishing: Arc<Publishing>,
    topic: Arc<Topic>,
    acks: Acks,
    partitions: Vec<u32>,
    /// Whether each message went by its key or id. Empty if the request cannot be routed again.
    is_routed: Vec<bool>,
    batches: Vec<(u32, Route, Batch, Reservation)>,
    transaction: Option<Box<v1::Transaction>>,
}

/// Keeps the requests of one stream in order: within each partition, and for each key while the topic grows.
#[derive(Default)]
pub struct Line {
    turns: Turns,
    /// The partitions that each topic had for the stream's latest request to it.
    counts: BTreeMap<TopicId, u32>,
    /// Closed once all requests so far have ended.
    all_ended: Option<oneshot::Receiver<()>>,
}

impl Line {
    /// Holds back the first request that is routed by a new number of partitions, until earlier ones have been too.
    pub async fn admit(&mut self, Prepared { topic, .. }: &Prepared) {
        let count = topic.settings.partitions;
        if self.counts.insert(topic.id, count).is_some_and(|earlier| earlier != count) {
            after(&mut self.all_ended).await;
        }
    }
}

async fn after(earlier: &mut Option<oneshot::Receiver<()>>) {
    if let Some(ended) = earlier.take() {
        drop(ended.await);
    }
}

impl Publishing {
    /// Checks a request against its topic, batches it, and waits for publish memory.
    pub async fn prepare(self: &Arc<Self>, caller: &Caller, publish: Publish) -> Result<Prepared> {
        caller.require(rules::PUBLISH.on(&publish.topic))?;
        self.prepare_admitted(publish).await
    }

    async fn prepare_admitted(self: &Arc<Self>, publish: Publish) -> Result<Prepared> {
        let publish = Arc::new(publish);
        let topic = match self.find_topic(&publish).await {
            Err(error) if error.code == ErrorCode::TopicNotFound && self.topics.creates_on_publish => {
                // A rehearsal, so that a request that would be refused leaves no topic behind.
                self.batch(&publish, self.topics.defaults(), 0).await?;
                self.topics.find_or_create(&publish.topic).await?
            }
            found => found?,
        };
        let named_count = publish.producer.map(|(_, count)| count);
        if named_count > Some(topic.settings.partitions) {
            let why = format!("the producer's `partitions` is above the topic's {}", topic.settings.partitions);
            return Err(Error::invalid(why));
        }
        let count = named_count.filter(|count| *count > 0).unwrap_or(topic.settings.partitions);
        let settings = TopicSettings { partitions: count, ..topic.settings };
        let batched = self.batch(&publish, settings, self.spare_partition(&topic, &publish) % count).await?;
        let messages = publish.submission.messages().iter();
        let mut is_routed: Vec<_> =
            messages.map(|(m, asked)| asked.is_none() && (m.key.is_some() || m.id.is_some())).collect();
        // A producer's resend must go where the original did, so only the producer can route again.
        let routed_by = if named_count == Some(0) && !is_routed.contains(&true) { 0 } else { count };
        is_routed.retain(|_| named_count.is_none());
        let acks = publish.acks;
        drop(publish);

        let mut reservation = self.router.reserve(batched.batches.values().map(Batch::size_bytes).sum()).await?;
        let mut batches = Vec::with_capacity(batched.batches.len());
        for (partition, batch) in batched.batches {
            let share = reservation.split(batch.size_bytes());
            let mut route = self.router.route_to(&topic, partition).await?;
            route.routed_by = routed_by;
            batches.push((partition, route, batch, share));
        }
        Ok(Prepared {
            publishing: self.clone(),
            topic,
            acks,
            partitions: batched.partitions,
            is_routed,
            batches,
            transaction: None,
        })
    }

    async fn find_topic(&self, publish: &Publish) -> Result<Arc<Topic>> {
        let topic = self.router.topic(&publish.topic).await?;
        let count = topic.settings.partitions;
        if publish.submission.messages().iter().all(|(_, partition)| *partition < Some(count))
            && publish.producer.is_none_or(|(_, routed_by)| routed_by <= count)
        {
            return Ok(topic);
        }
        // The topic may just have grown, through another broker.
        self.router.latest_catalog().await;
        self.router.topic(&publish.topic).await
    }

    /// Where the messages go that any partition may take. Only a request that has some moves the round-robin on.
    fn spare_partition(&self, topic: &Topic, publish: &Publish) -> u32 {
        let mut messages = publish.submission.messages().iter();
        let has_some =
            messages.any(|(message, asked)| asked.is_none() && message.key.is_none() && message.id.is_none());
        if !has_some {
            return 0;
        }
        let turn = self.round_robin.fetch_add(1, Relaxed);
        let near = if publish.zone.is_empty() { Vec::new() } else { self.owned_in(&publish.zone, topic) };
        if near.is_empty() { turn % topic.settings.partitions } else { near[turn as usize % near.len()] }
    }

    fn owned_in(&self, zone: &str, topic: &Topic) -> Vec<u32> {
        let catalog = self.router.catalog();
        let partitions = topic.partitions.iter().filter_map(|id| catalog.partition(*id));
        let near =
            partitions.filter(|it| it.owner.and_then(|id| catalog.node(id)).is_some_and(|owner| owner.zone == zone));
        near.map(|partition| partition.number).collect()
    }

    async fn batch(&self, publish: &Arc<Publish>, settings: TopicSettings, spare: u32) -> Result<Batched> {
        let work_bytes = publish.submission.size_bytes() + publish.submission.messages().len() * MESSAGE_WORK_BYTES;
        let (publish, now) = (publish.clone(), self.router.now());
        compute(self.router.env(), work_bytes, move || publish.batch(&settings, spare, now)).await
    }
}

impl Prepared {
    /// The partitions that its batches go to.
    pub(crate) fn partition_ids(&self) -> impl Iterator<Item = PartitionId> {
        self.batches.iter().map(|(_, route, ..)| route.partition_id())
    }

    /// The same messages, as part of a transaction.
    pub(crate) fn within(self, transaction: Option<Box<v1::Transaction>>) -> Self {
        Self { transaction, ..self }
    }

    /// Stores the batches, in the place in its stream that it takes now. Fails only if storing fails for all of them.
    pub fn store(mut self, mut line: Option<&mut Line>) -> BoxFuture<'static, Result<Vec<Outcome>>> {
        let storing =
            join_all(std::mem::take(&mut self.batches).into_iter().map(|(partition, mut route, batch, memory)| {
                route.transaction = self.transaction.clone();
                let turn = line.as_mut().map_or_else(Turn::default, |line| line.turns.next_in(route.partition_id()));
                let (publishing, acks) = (self.publishing.clone(), self.acks);
                async move {
                    let answer = publishing.publish(&route, batch.clone(), acks, memory, turn).await;
                    let is_displaced = answer.as_ref().is_err_and(|error| error.code == ErrorCode::TopicGrew);
                    ((partition, answer), is_displaced.then_some((partition, batch)))
                }
            }));
        let (ended, all_ended) = oneshot::channel();
        let mut earlier = line.and_then(|line| line.all_ended.replace(all_ended));
        Box::pin(async move {
            let (answers, displaced): (_, Vec<_>) = storing.await.into_iter().unzip();
            let mut outcomes = outcomes(&self.partitions, &answers, self.acks);
            after(&mut earlier).await;
            let displaced: BTreeMap<_, _> = displaced.into_iter().flatten().collect();
            if !displaced.is_empty() && !self.is_routed.is_empty() {
                self.route_again(displaced, &mut outcomes).await;
            }
            drop(ended);
            self.publishing.router.unless_topic_replaced(unless_all_failed(outcomes), &self.topic).await
        })
    }

    /// Publishes the messages of the `displaced` batches anew, and replaces their outcomes.
    async fn route_again(&self, displaced: BTreeMap<u32, Batch>, outcomes: &mut [Outcome]) {
        let indexes = || (0..self.partitions.len()).filter(|index| displaced.contains_key(&self.partitions[*index]));
        let stored = async {
            let records = displaced.iter().map(|(partition, batch)| Ok((*partition, batch.records()?)));
            let (mut records, mut submission) = (records.collect::<Result<BTreeMap<_, _>>>()?, Submission::default());
            for index in indexes() {
                let partition = self.partitions[index];
                let next = records.get_mut(&partition).and_then(Iterator::next);
                let (_, message) = next.expect("a batch has a message for each that was routed to it")?;
                submission.push(message, (!self.is_routed[index]).then_some(partition))?;
            }
            let (topic, count) = (self.topic.name.clone(), self.topic.settings.partitions);
            self.publishing.router.topic_that(&topic, |now| now.settings.partitions > count).await?;
            let publish = Publish { topic, submission, acks: self.acks, producer: None, zone: String::new() };
            self.publishing.prepare_admitted(publish).await?.within(self.transaction.clone()).store(None).await
        };
        match stored.await {
            Ok(again) => indexes().zip(again).for_each(|(index, outcome)| outcomes[index] = outcome),
            Err(error) => indexes().for_each(|index| outcomes[index].place = Err(error.clone())),
        }
    }
}

struct Batched {
    /// The partition of each message.
    partitions: Vec<u32>,
    batches: BTreeMap<u32, Batch>,
}

impl Publish {
    fn batch(&self, settings: &TopicSettings, spare: u32, now: Timestamp) -> Result<Batched> {
        let partitions = self.route(settings, spare, now)?;
        let messages = || self.submission.messages().iter().map(|(message, _)| message).zip(&partitions);
        let mut sizes = BTreeMap::<u32, usize>::new();
        for (message, partition) in messages() {
            *sizes.entry(*partition).or_default() += message.size_bytes() + RECORD_OVERHEAD_BYTES;
        }
        if self.producer.is_some() && sizes.len() > 1 {
            return Err(Error::invalid("with a `producer`, all messages of a request must go to one partition"));
        }
        let mut builders = BTreeMap::new();
        for (message, partition) in messages() {
            let builder = builders.entry(*partition).or_insert_with(|| BatchBuilder::with_capacity(sizes[partition]));
            builder.push(message, now);
        }
        if builders.values().any(|builder| builder.size_bytes() > limits::REQUEST_BYTES) {
            return Err(Error::request_too_large(limits::REQUEST_BYTES));
        }
        let finish = |(partition, builder): (_, BatchBuilder)| {
            (partition, builder.finish(Compression::None, self.producer.map(|(stamp, _)| stamp)))
        };
        Ok(Batched { partitions, batches: builders.into_iter().map(finish).collect() })
    }

    fn route(&self, settings: &TopicSettings, spare: u32, now: Timestamp) -> Result<Vec<u32>> {
        let routed = self.submission.messages().iter().enumerate().map(|(index, (message, asked))| {
            let at_index = |error: Error| error.within(format_args!("message {index}"));
            // Only the partition knows whether a producer's batch has been stored before.
            if self.producer.is_none() {
                settings.check_size(message.size_bytes()).map_err(at_index)?;
                settings.check_timestamp(message.timestamp.unwrap_or(now), now).map_err(at_index)?;
            }
            let error = match asked.or_else(|| partition_for(message, settings.partitions)) {
                _ if settings.compact && message.key.is_none() => {
                    Error::invalid(format!("topic {:?} is compacted, so every message needs a key", self.topic))
                }
                Some(partition) if partition >= settings.partitions => {
                    Error::partition_not_found(&self.topic, partition, settings.partitions)
                }
                None if self.producer.is_some() && settings.partitions > 1 => {
                    Error::invalid("with a `producer`, set `partition`, so that a resend goes where the original did")
                }
                partition => return Ok(partition.unwrap_or(spare)),
            };
            Err(at_index(error))
        });
        routed.collect()
    }
}

fn unless_all_failed(outcomes: Vec<Outcome>) -> Result<Vec<Outcome>> {
    if outcomes.iter().all(|outcome| outcome.place.is_err()) {
        // Any other error would promise that nothing was stored.
        let errors = outcomes.iter().filter_map(|outcome| outcome.place.as_ref().err());
        if let Some(error) = errors.min_by_key(|error| error.code != ErrorCode::OutcomeUnknown) {
            return Err(error.clone());
        }
    }
    Ok(outcomes)
}

fn outcomes(partitions: &[u32], answers: &BTreeMap<u32, Result<Published>>, acks: Acks) -> Vec<Outcome> {
    let mut next_index = BTreeMap::<u32, u32>::new();
    let outcomes = partitions.iter().map(|&partition| {
        let index = next_index.entry(partition).or_default();
        let place = answers[&partition].as_ref().map(|published| (acks != Acks::None).then(|| published.place(*index)));
        let partition = answers[&partition].as_ref().map_or(partition, |it| it.partition(*index, partition));
        *index += 1;
        Outcome { partition, place: place.map_err(Error::clone) }
    });
    outcomes.collect()
}

#[cfg(test)]
mod tests {
    use tidelog_proto::{Message, ProducerId, Sequence};

    use super::*;

    const STAMP: ProducerStamp = ProducerStamp { id: ProducerId(7), epoch: 0, sequence: Sequence(0) };

    fn batch(messages: &[(Message, Option<u32>)], compact: bool, producer: Option<ProducerStamp>) -> Result<Batched> {
        let mut submission = Submission::default();
        messages.iter().try_for_each(|(message, partition)| submission.push(message.clone(), *partition))?;
        let publish = Publish {
            zone: String::new(),
            topic: "orders".to_owned(),
            submission,
            acks: Acks::Majority,
            producer: producer.map(|stamp| (stamp, 0)),
        };
        publish.batch(&TopicSettings { partitions: 12, compact, ..TopicSettings::default() }, 9, Timestamp(1))
    }

    fn stored_at(offset: u64) -> Result<Published> {
        Ok(Published { first_offset: Offset(offset), ..Published::default() })
    }

    #[test]
    fn a_message_goes_by_partition_then_key_then_id_and_the_rest_go_together() {
        let (plain, keyed) = (Message::new("a"), Message::new("b").with_key("kafka"));
        let by_id = Message::new("c").with_id("1234");
        let messages = [(plain.clone(), None), (keyed.clone(), Some(2)), (keyed, None), (by_id, None), (plain, None)];
        let batched = batch(&messages, false, None).unwrap();
        assert_eq!(batched.partitions, [9, 2, 4, 0, 9]);
        assert_eq!(batched.batches.values().map(Batch::message_count).collect::<Vec<_>>(), [1, 1, 1, 2]);
    }

    #[test]
    fn one_message_that_does_not_fit_its_topic_refuses_all() {
        let keyed = |partition| (Message::new("a").with_key("k"), Some(partition));
        let refusals = [
            (batch(&[keyed(0), keyed(12)], false, None), "message 1: topic \"orders\" has partitions 0 to 11"),
            (batch(&[keyed(0), (Message::new("a"), Some(0))], true, None), "message 1: topic \"orders\" is compacted"),
            (batch(&[keyed(0), keyed(1)], false, Some(STAMP)), "must go to one partition"),
            (batch(&[(Message::new("a"), None)], false, Some(STAMP)), "set `partition`"),
            (batch(&vec![(Message::new(vec![0; limits::MESSAGE_BYTES]), None); 4], false, None), "limit of 32 MiB"),
        ];
        for (refused, cause) in refusals {
            assert!(refused.err().unwrap().message.contains(cause), "{cause}");
        }
    }

    #[test]
    fn each_message_learns_its_own_offset_or_its_partitions_error() {
        let answers = BTreeMap::from([(0, stored_at(10)), (1, Err(Error::unavailable("no"))), (2, stored_at(20))]);
        let outcomes = outcomes(&[2, 0, 1, 2], &answers, Acks::Majority);
        let offsets = outcomes.into_iter().map(|outcome| outcome.offset().map(|offset| offset.0));
        assert_eq!(offsets.collect::<Vec<_>>(), [Some(20), Some(10), None, Some(21)]);
    }

    #[test]
    fn a_request_that_fails_as_a_whole_does_not_hide_a_write_in_doubt() {
        let answers = BTreeMap::from([(0, Err(Error::unavailable("no"))), (1, Err(Error::outcome_unknown("maybe")))]);
        assert_eq!(
            unless_all_failed(outcomes(&[0, 1], &answers, Acks::Majority)).err().unwrap().code,
            ErrorCode::OutcomeUnknown
        );
    }
}
