//! Publishing and fetching.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::routing::partition_for;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::fetch_request::From;
use tidelog_proto::{ErrorCode, Message, Offset, Position, StoredMessage, Timestamp, TopicSettings};

use super::{Answer, Log, Model, Queue, Topic, accepted, refuse_if, same};

const ID_WINDOW: Duration = Duration::from_secs(300);
const PRODUCER_WINDOW: Duration = Duration::from_secs(7 * 86_400);

impl Topic {
    fn check_bounds(&self, messages: &[Message], now: Timestamp) -> Result<()> {
        let TopicSettings { max_message_bytes, append_time, max_timestamp_age, max_timestamp_lead, .. } = self.settings;
        refuse_if(messages.iter().any(|it| it.size_bytes() as u64 > max_message_bytes), ErrorCode::TooLarge)?;
        let exceeds = |by: Duration, most: Duration| !append_time && !most.is_zero() && by > most;
        let is_off = |time: Timestamp| {
            exceeds(now.since(time), max_timestamp_age) || exceeds(time.since(now), max_timestamp_lead)
        };
        refuse_if(messages.iter().filter_map(|message| message.timestamp).any(is_off), ErrorCode::InvalidTimestamp)
    }
}

impl Model {
    /// The messages as readers must get them, and the partition of each that calls for one.
    pub(super) fn vet_messages(&self, request: &v1::PublishRequest) -> Result<(Vec<Message>, Vec<Option<u32>>)> {
        self.require(Right::Produce, &request.topic)?;
        let (now, topic) = (self.now, self.topic(&request.topic)?);
        let messages = request.messages.iter().map(|sent| as_stored(sent, now)).collect::<Result<Vec<_>>>()?;
        let mut routes = Vec::new();
        for (sent, message) in request.messages.iter().zip(&messages) {
            if request.producer.is_none() {
                topic.check_bounds(std::slice::from_ref(message), now)?;
            }
            refuse_if(topic.settings.compact && message.key.is_none(), ErrorCode::InvalidArgument)?;
            sent.partition.map(|partition| topic.log(partition)).transpose()?;
            routes.push(sent.partition.or(partition_for(message, topic.settings.partitions)));
        }
        Ok((messages, routes))
    }

    pub(crate) fn publish(&mut self, request: &v1::PublishRequest, answer: &Answer<v1::PublishResponse>) -> Result<()> {
        let (mut messages, routes) = self.vet_messages(request)?;
        let (now, id_clock, topic) = (self.now, self.id_clock(), self.topic(&request.topic)?);
        let producer = request.producer.map(|producer| ((producer.id, routes[0].unwrap_or(0)), producer.sequence));
        if let Some((key, sequence)) = producer {
            let (last, first_offset, count) = topic.producers.get(&key).copied().unwrap_or_default();
            let may_be_forgotten = topic.heard_at.get(&key).is_some_and(|at| at.plus(PRODUCER_WINDOW) <= now);
            let is_unknown = answer.as_ref().is_err_and(|error| error.code == ErrorCode::UnknownProducer);
            refuse_if(may_be_forgotten && is_unknown, ErrorCode::UnknownProducer)?;
            let is_stored_again = answer.as_ref().is_ok_and(|it| it.results.iter().all(|result| !result.duplicate));
            let starts_anew = may_be_forgotten && sequence == 0 && is_stored_again;
            if count > 0 && sequence == last && !starts_anew {
                let offsets = accepted(answer)?.results.iter().map(|result| (result.offset(), result.duplicate));
                let first_time = (first_offset..).take(count as usize).map(|offset| (offset, true));
                return same("the offsets of a resent batch", Vec::from_iter(offsets), first_time.collect());
            }
            refuse_if(sequence != last + count && !starts_anew, ErrorCode::OutOfOrderSequence)?;
            topic.check_bounds(&messages, now)?;
        }
        messages.iter_mut().filter(|_| topic.settings.append_time).for_each(|message| message.timestamp = Some(now));

        // The messages that have no route go together, to a partition of the product's choice.
        let batches = |spare| {
            let mut batches = BTreeMap::<u32, Vec<usize>>::new();
            routes
                .iter()
                .enumerate()
                .for_each(|(index, to)| batches.entry(to.unwrap_or(spare)).or_default().push(index));
            batches
        };
        let fits = |topic: &Topic, batch: &[usize], is_cautious| {
            topic.has_room(batch.iter().map(|index| &messages[*index]), id_clock, is_cautious)
        };
        let is_full = |spare| batches(spare).values().all(|batch| !fits(topic, batch, true));
        refuse_if(answer.is_err() && (0..topic.settings.partitions).any(is_full), ErrorCode::SubscriptionFull)?;
        let results = &accepted(answer)?.results;
        same("the number of results", results.len(), messages.len())?;
        let spare = routes.iter().position(Option::is_none).map_or(0, |index| results[index].partition);
        let is_stored = |(_, batch): &(u32, Vec<usize>)| batch.iter().all(|index| results[*index].error.is_none());
        let (stored, refused): (Vec<_>, Vec<_>) = batches(spare).into_iter().partition(is_stored);

        // Batches that are under way at different brokers may each take the same room.
        let at_first = (self.shape.brokers > 1).then(|| topic.clone());
        for (partition, batch) in stored {
            let topic = self.topic_mut(&request.topic)?;
            let fresh = Vec::from_iter(batch.iter().filter(|index| !results[**index].duplicate).copied());
            let has_room = fits(at_first.as_ref().unwrap_or(topic), &fresh, false);
            ensure!(has_room, "partition {partition} took more than a length limit allows");
            let first_offset = topic.log(partition)?.next_offset();
            topic.producers.extend(producer.map(|(key, sequence)| (key, (sequence, first_offset, batch.len() as u32))));
            topic.heard_at.extend(producer.map(|(key, _)| (key, now)));
            for index in batch {
                let stored = self.store(request, partition, messages[index].clone(), &results[index]);
                stored.with_context(|| format!("message {index}"))?;
            }
        }
        for (partition, batch) in refused {
            let codes = batch.iter().map(|index| results[*index].error.as_ref().map(|error| error.code.as_str()));
            same("the errors of a batch", BTreeSet::from_iter(codes), [Some("subscription_full")].into())?;
            ensure!(
                !fits(self.topic(&request.topic)?, &batch, true),
                "partition {partition} refused a batch that fits"
            );
        }
        Ok(())
    }

    /// Here the wall clock moves only while no time passes. The window for ids may count either.
    fn id_clock(&self) -> Timestamp {
        self.now.plus(self.uptime)
    }

    /// Stores one message, unless its id has been stored lately. Beyond the window, the product may know it or not.
    fn store(
        &mut self,
        request: &v1::PublishRequest,
        partition: u32,
        message: Message,
        result: &v1::PublishResult,
    ) -> Result<()> {
        let (now, topic) = (self.id_clock(), self.topic_mut(&request.topic)?);
        let earlier = message.id.as_ref().and_then(|id| topic.ids.get(id));
        let first = earlier.filter(|(_, until)| now < *until || result.duplicate).map(|(place, _)| *place);
        let place = first.unwrap_or((partition, topic.log(partition)?.next_offset()));
        let offset = (request.acks() != v1::Acks::None).then_some(place.1);
        same("its place", (result.partition, result.offset, result.duplicate), (place.0, offset, first.is_some()))?;
        if first.is_none() {
            topic.ids.extend(message.id.clone().map(|id| (id, (place, now.plus(ID_WINDOW)))));
            self.append(&request.topic, partition, message, None, None);
        }
        Ok(())
    }

    pub(crate) fn fetch(&mut self, request: &v1::FetchRequest, answer: &Answer<v1::FetchResponse>) -> Result<()> {
        self.require(Right::Consume, &request.topic)?;
        let log = self.topic(&request.topic)?.log(request.partition)?;
        let reader = self.groups.get(&request.group).map(|group| group.serial);
        let position = match request.from {
            Some(From::Offset(offset)) => Position::Offset(Offset(offset)),
            Some(From::Time(time)) => Position::Time(time.into()),
            Some(From::Edge(edge)) => Position::from_edge(edge)?,
            Some(From::Last(count)) => {
                let offsets = Vec::from_iter(log.read(.., reader).map(|(offset, _)| offset));
                let first = offsets.len().checked_sub(count as usize);
                Position::Offset(Offset(first.map_or(log.start, |first| offsets.get(first).map_or(log.end, |it| *it))))
            }
            None => Position::Earliest,
        };
        if let Position::Offset(Offset(offset)) = position
            && (log.end + 1..=log.next_offset()).contains(&offset)
        {
            let nothing_yet = v1::FetchResponse { messages: Vec::new(), next_offset: offset, end: offset };
            return same("the page behind an open transaction", accepted(answer)?, &nothing_yet);
        }
        let from = log.resolve(position, reader)?;
        let v1::FetchResponse { messages, next_offset, end } = accepted(answer)?;
        same("the end", *end, log.end)?;
        ensure!(request.max_messages == 0 || messages.len() <= request.max_messages as usize, "the page is too long");
        ensure!(*next_offset > from || log.is_same_position(*next_offset, log.end, reader), "it stays at {from}");
        log.check_page(from..*next_offset, reader, messages)
    }
}

impl Topic {
    /// Whether no subscription with `overflow: reject` would get past its limit by this batch and what waits for a
    /// transaction. If it `is_cautious`, it counts the latter whatever a filter will make of it.
    pub(super) fn has_room<'a>(
        &self,
        batch: impl Iterator<Item = &'a Message>,
        now: Timestamp,
        is_cautious: bool,
    ) -> bool {
        let mut ids = BTreeSet::new();
        let is_known = |id: &String| self.ids.get(id).is_some_and(|(_, until)| now < *until);
        let fresh: Vec<_> =
            batch.filter(|it| it.id.as_ref().is_none_or(|id| !is_known(id) && ids.insert(id))).collect();
        let mut limiting = self.queues.values().filter(|queue| queue.settings.limits_publishes());
        limiting.all(|queue| {
            fresh.iter().filter(|it| queue.passes_filter(it)).count() as u64 <= self.room_in(queue, is_cautious)
        })
    }

    /// How many more messages every subscription is sure to take.
    pub(crate) fn room(&self) -> u64 {
        let limiting = self.queues.values().filter(|queue| queue.settings.limits_publishes());
        limiting.map(|queue| self.room_in(queue, true)).min().unwrap_or(u64::MAX)
    }

    fn room_in(&self, queue: &Queue, is_cautious: bool) -> u64 {
        let waiting = self
            .numbered_logs()
            .flat_map(|(partition, log)| log.waiting.iter().map(move |(offset, it)| ((partition, *offset), it)));
        queue.room().saturating_sub(
            waiting.filter(|(place, it)| is_cautious || queue.was_meant(*place, &it.entry)).count() as u64,
        )
    }
}

impl Log {
    /// Fails unless a page has exactly the messages among `offsets` that are for its reader.
    pub(super) fn check_page(
        &self,
        offsets: std::ops::Range<u64>,
        reader: Option<u64>,
        page: &[v1::StoredMessage],
    ) -> Result<()> {
        ensure!(offsets.end <= self.end, "the page goes on to {}, past the end", offsets.end);
        let seen = page.iter().map(|wire| (wire.offset, StoredMessage::from(wire.clone()).message));
        let due = self.read(offsets, reader).map(|(offset, entry)| (offset, entry.message.clone()));
        same("the page", Vec::from_iter(seen), due.collect())
    }
}

/// A published message as readers must get it.
fn as_stored(sent: &v1::Message, now: Timestamp) -> Result<Message> {
    let [delay, ttl] = [sent.delay, sent.ttl].map(|it| it.map(Duration::try_from).transpose());
    let mut message = Message::default();
    sent.headers.iter().try_for_each(|header| message.add_header(&header.name, header.value.clone()))?;
    (message.key, message.body, message.id) = (sent.key.clone(), sent.body.clone(), sent.id.clone());
    message.priority = sent.priority.map(|priority| priority as u8);
    message.timestamp = Some(sent.timestamp.map_or(now, Timestamp::from));
    message.deliver_at = delay?.map(|delay| now.plus(delay));
    message.expires_at = ttl?.map(|ttl| message.deliver_at.unwrap_or(now).plus(ttl));
    Ok(message)
}
