//! The SQS door, as far as its requests differ from the native ones. Each is translated, and judged by the native rule.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tidelog_proto::access::Right;
use tidelog_proto::routing::partition_for;
use tidelog_proto::subscription::{Mode, OnExhausted};
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{
    Error, ErrorCode, Message, Position, Receipt, StoredMessage, SubscriptionSettings, Timestamp, TopicSettings,
    duration_to_wire,
};

use super::workers::place_of;
use super::{Act, Answer, Model, Queue, accepted, refuse_if, same};
use crate::sqs::wire::{Refusal, items, sequence_of, text};

/// What a message says of its sender if that has the administrator's token.
const ADMINISTRATOR: &str = "(file)";

const PURGE_GAP: Duration = Duration::from_secs(60);
const RETENTION: Duration = Duration::from_secs(4 * 86_400);

/// Those of a topic and of its subscription.
pub(crate) type Names = (String, String);

/// What a subscription has only for the sake of SQS's clients.
#[derive(Clone, Default)]
pub(crate) struct SqsState {
    pub(crate) owns_topic: bool,
    /// All that it has given out.
    pub(crate) handles: Vec<String>,
    purged_at: Timestamp,
}

#[derive(Debug)]
pub(crate) struct Sent {
    pub(crate) body: String,
    pub(crate) group: Option<&'static str>,
    pub(crate) deduplication_id: Option<String>,
    pub(crate) delay_seconds: Option<u64>,
    /// The attribute `type`.
    pub(crate) kind: Option<&'static str>,
}

/// A change of visibility to so many `seconds`, or without them a deletion.
#[derive(Debug)]
pub(crate) struct SqsSettlement {
    pub(crate) names: Names,
    pub(crate) handles: Vec<String>,
    pub(crate) seconds: Option<u64>,
}

/// The answer to CreateQueue, with what the native API shows right after it.
#[derive(Debug)]
pub(crate) struct Created {
    pub(crate) url: String,
    pub(crate) topic_id: u64,
    pub(crate) from: Position,
}

impl Created {
    pub(crate) const SUBSCRIPTION: &str = "sqs";
}

/// The native refusal that one of SQS's stands for. Those that have none borrow a code that the door gives no other.
pub(crate) fn meaning(Refusal { code, message, .. }: Refusal) -> Error {
    let native = match code.trim_start_matches("AWS.SimpleQueueService.") {
        "NonExistentQueue" => ErrorCode::SubscriptionNotFound,
        "InvalidParameterValue" => ErrorCode::InvalidArgument,
        "UnsupportedOperation" => ErrorCode::Conflict,
        "InvalidClientTokenId" => ErrorCode::Unauthenticated,
        "AccessDenied" => ErrorCode::PermissionDenied,
        "OverLimit" => ErrorCode::SubscriptionFull,
        "QueueAlreadyExists" => ErrorCode::TopicExists,
        "ReceiptHandleIsInvalid" => ErrorCode::NotFound,
        "PurgeQueueInProgress" => ErrorCode::Overloaded,
        _ => ErrorCode::OutcomeUnknown,
    };
    Error::new(native, format!("{code}: {message}"))
}

impl Model {
    /// The name of a subscription as a queue, and whether that keeps order.
    pub(crate) fn as_sqs_queue(&self, (topic, name): &Names) -> (String, bool) {
        let is_fifo = self.queue(topic, name).is_ok_and(|queue| queue.settings.is_keyed());
        match name.as_str() {
            Created::SUBSCRIPTION => (topic.clone(), is_fifo),
            _ => (format!("{topic}--{name}{}", if is_fifo { ".fifo" } else { "" }), is_fifo),
        }
    }

    /// A queue that the caller may not see does not exist.
    fn find(&self, topic: &str, name: &str) -> Result<&Queue> {
        let found = self.require_for_queue(Right::Monitor, topic, name).and_then(|()| self.queue(topic, name));
        Ok(found.map_err(|_| Error::subscription_not_found(topic, name))?)
    }

    pub(crate) fn send_through_sqs(
        &mut self,
        ((topic, name), all): &(Names, Vec<Sent>),
        answer: &Answer<Vec<Answer<Value>>>,
    ) -> Result<()> {
        let (queue, known) = (self.find(topic, name)?, self.topic(topic)?);
        let (is_fifo, partitions) = (queue.settings.is_keyed(), known.settings.partitions);
        let messages = Vec::from_iter(all.iter().map(|sent| self.as_published(sent, queue)));
        let (mut next, mut results) = (Vec::from_iter(known.logs.iter().map(|log| log.next_offset())), Vec::new());
        for (sent, outcome) in all.iter().zip(answer.iter().flatten()) {
            let routed = sent.group.and_then(|group| partition_for(&Message::default().with_key(group), partitions));
            let mut result = v1::PublishResult { partition: routed.unwrap_or(0), ..Default::default() };
            match (outcome, &mut next[result.partition as usize]) {
                (Ok(told), next) => {
                    let offset = if is_fifo { sequence_of(told)? } else { *next };
                    (result.offset, result.duplicate) = (Some(offset), offset < *next);
                    *next += u64::from(!result.duplicate);
                }
                (Err(refusal), _) => result.error = Some(refusal.clone().into()),
            }
            results.push(result);
        }
        let request = v1::PublishRequest { topic: topic.clone(), messages, ..Default::default() };
        self.publish(&request, &answer.clone().map(|_| v1::PublishResponse { results: results.clone() }))?;
        let queue = self.queue_mut(topic, name)?;
        for (result, outcome) in results.iter().zip(accepted(answer)?) {
            if let (Some(job), Ok(told)) = (queue.jobs.get_mut(&(result.partition, result.offset())), outcome) {
                let id = text(&told["MessageId"]);
                same("the id of a message", &id, job.message_id.get_or_insert_with(|| id.clone()))?;
            }
        }
        Ok(())
    }

    fn as_published(&self, sent: &Sent, queue: &Queue) -> v1::Message {
        let sender = self.caller.as_ref().map_or(ADMINISTRATOR, |secret| &self.tokens[secret].name);
        let id = sent.deduplication_id.as_deref();
        let header = |(name, value): (&str, Option<&str>)| {
            Some(v1::Header { name: name.to_owned(), value: Some(value?.to_owned().into()) })
        };
        // A purge makes every id new, on a topic that was made for the queue.
        let stored = |id: &str| match (queue.sqs.purged_at.0, queue.sqs.owns_topic) {
            (0, _) | (_, false) => id.to_owned(),
            (purged_at, true) => hex::encode(Sha256::digest(format!("{purged_at}  {id}"))),
        };
        let headers = [("type", sent.kind), ("sqs:deduplication-id", id), ("sqs:sender", Some(sender))];
        v1::Message {
            key: sent.group.map(Into::into),
            body: Some(sent.body.clone().into()),
            headers: headers.into_iter().filter_map(header).collect(),
            id: id.map(stored),
            delay: sent.delay_seconds.map(Duration::from_secs).map(duration_to_wire),
            ..Default::default()
        }
    }

    pub(crate) fn receive_through_sqs(&mut self, request: &v1::ReceiveRequest, answer: &Answer<Value>) -> Result<()> {
        self.find(&request.topic, &request.subscription)?;
        let queue = self.queue_mut(&request.topic, &request.subscription)?;
        let shown = answer.iter().flat_map(|result| items(&result["Messages"]));
        let deliveries =
            shown.map(|it| queue.as_delivery(it).with_context(|| it.to_string())).collect::<Result<_>>()?;
        self.receive(request, &answer.clone().map(|_| v1::ReceiveResponse { deliveries }))
    }

    pub(crate) fn settle_through_sqs(
        &mut self,
        SqsSettlement { names: (topic, name), handles, seconds }: &SqsSettlement,
        answer: &Answer<Vec<Answer<Value>>>,
    ) -> Result<()> {
        let given = &self.find(topic, name)?.sqs.handles;
        let receipts = Vec::from_iter(handles.iter().map(|it| given.contains(it).then(|| receipt_in(it))));
        if receipts.iter().any(Option::is_some) {
            self.require_for_queue(Right::Consume, topic, name)?;
        }
        let (now, queue) = (self.now, self.queue_mut(topic, name)?);
        let settlement = v1::Settlement {
            action: if seconds.is_some() { Action::Extend } else { Action::Ack }.into(),
            receipts: receipts.iter().flatten().map(|it| (*it).to_owned()).collect(),
            duration: seconds.map(Duration::from_secs).map(duration_to_wire),
            even_if_late: !queue.settings.is_keyed(),
            ..Default::default()
        };
        let stale = queue.settle(&settlement, now)?;
        for (number, receipt) in receipts.into_iter().enumerate() {
            let seen = answer.as_ref().and_then(|all| all[number].as_ref()).err().map(|refusal| refusal.code);
            let due = match receipt {
                None => Some(ErrorCode::NotFound),
                Some(receipt) if stale.iter().all(|it| it != receipt) => None,
                Some(_) if seconds.is_some() => Some(ErrorCode::InvalidArgument),
                Some(_) if settlement.even_if_late => None,
                // A deletion that has counted may be repeated, and for a while only is it known which one that was.
                Some(receipt) if seen.is_none() && !queue.jobs.contains_key(&place_of(&receipt.parse()?)) => None,
                Some(_) => Some(ErrorCode::InvalidArgument),
            };
            if let Some(code) = due.filter(|_| answer.is_err() && handles.len() == 1) {
                return refuse_if(true, code);
            }
            same(&format!("the refusal of entry {number}"), seen, due)?;
        }
        accepted(answer).map(drop)
    }

    pub(crate) fn count_through_sqs(&mut self, (topic, name): &Names, answer: &Answer<[String; 3]>) -> Result<()> {
        let counts = self.find(topic, name)?.counts(self.now);
        let due = [counts.ready + counts.behind, counts.in_flight, counts.delayed];
        same("the counts", accepted(answer)?, &due.map(|count| count.to_string()))
    }

    /// With a visibility timeout of so many `seconds`, if any.
    pub(crate) fn create_queue(
        &mut self,
        &(topic, seconds): &(&'static str, Option<u64>),
        answer: &Answer<Created>,
    ) -> Result<()> {
        let (name, timeout) = (Created::SUBSCRIPTION, seconds.map(Duration::from_secs));
        if let Ok(queue) = self.find(topic, name) {
            refuse_if(timeout.is_some_and(|it| it != queue.settings.visibility_timeout), ErrorCode::TopicExists)?;
            return accepted(answer).map(drop);
        }
        self.require_for_queue(Right::Admin, topic, name)?;
        let Created { url, topic_id, from } = accepted(answer)?;
        ensure!(url.ends_with(&format!("/{topic}")), "its URL is {url}");
        let takes_letters =
            self.queues().any(|(.., it)| it.settings.has_dead_letters() && it.settings.dead_letter_topic == topic);
        // A topic that an earlier try may have left is taken for the queue's own, or not.
        let owns_topic = self.topics.get(topic).is_none_or(|it| {
            let is_unused = it.queues.is_empty() && it.logs.iter().all(|log| log.next_offset() == 0);
            *from == Position::Earliest && is_unused && !takes_letters
        });
        if !self.topics.contains_key(topic) {
            let replicas = self.shape.bookies.min(3) as u32;
            let settings = TopicSettings { partitions: 1, replicas, drop_settled: true, ..TopicSettings::default() };
            self.add_topic(topic, *topic_id, settings.in_effect())?;
        }
        let defaults = SubscriptionSettings::new(topic, name);
        let settings = SubscriptionSettings {
            mode: if topic.ends_with(".fifo") { Mode::Fifo } else { Mode::Shared },
            from: if owns_topic || takes_letters { Position::Earliest } else { Position::Latest },
            visibility_timeout: timeout.unwrap_or(defaults.visibility_timeout),
            max_attempts: 0,
            backoff: Duration::ZERO,
            on_exhausted: OnExhausted::Drop,
            ttl: RETENTION,
            fair: true,
            ..defaults
        };
        self.add_queue(topic, name, settings, false)?;
        self.queue_mut(topic, name)?.sqs.owns_topic = owns_topic;
        Ok(())
    }

    pub(crate) fn purge_queue(&mut self, (topic, name): &Names, answer: &Answer<Value>) -> Result<()> {
        let (now, queue) = (self.now, self.find(topic, name)?);
        refuse_if(now.since(queue.sqs.purged_at) < PURGE_GAP, ErrorCode::Overloaded)?;
        let purged = queue.scope(Act::PurgeBacklog, "").count();
        let request =
            v1::PurgeSubscriptionRequest { topic: topic.clone(), subscription: name.clone(), ..Default::default() };
        self.purge(&request, &answer.clone().map(|_| v1::PurgeSubscriptionResponse { purged, ..Default::default() }))?;
        self.queue_mut(topic, name)?.sqs.purged_at = now;
        Ok(())
    }

    /// Its topic goes too, if that was made for it and has no other subscription.
    pub(crate) fn delete_queue(&mut self, (topic, name): &Names, answer: &Answer<Value>) -> Result<()> {
        let takes_topic = self.find(topic, name)?.sqs.owns_topic && self.topic(topic)?.queues.len() == 1;
        self.require_for_queue(Right::Admin, topic, name)?;
        if takes_topic { self.take_topic(topic, false) } else { self.take_queue((topic, name), Some(0)) }?;
        accepted(answer).map(drop)
    }
}

impl Queue {
    /// The delivery that a received message stands for, if it shows what is stored.
    fn as_delivery(&mut self, shown: &Value) -> Result<v1::Delivery> {
        let (handle, attributes) = (text(&shown["ReceiptHandle"]), &shown["Attributes"]);
        let receipt: Receipt = receipt_in(&handle).parse().ok().context("its handle has no receipt")?;
        let job = self.jobs.get_mut(&place_of(&receipt)).context("it is not in the backlog")?;
        let message = job.entry.message.clone();
        let as_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let values = message.headers.iter().filter_map(|it| Some((it.name.as_str(), as_text(it.value.as_deref()?))));
        let headers = BTreeMap::from_iter(values);
        let seen = [&shown["Body"], &shown["MessageAttributes"]["type"]["StringValue"], &attributes["MessageGroupId"]];
        let body = message.body.as_deref().map(as_text).unwrap_or_default();
        let due = json!([body, headers.get("type"), message.key.as_deref().map(as_text)]);
        same("its body, attribute and group", json!(seen), due)?;
        let time = |name: &str| text(&attributes[name]).parse().map(Timestamp);
        same("when it was sent", Some(time("SentTimestamp")?), message.timestamp)?;
        let sequence = self.settings.is_keyed().then_some(receipt.offset.0);
        same("its sequence number", sequence_of(attributes).ok(), sequence)?;

        // A dead letter counts on from where it was, and has the id that it had there.
        let deaths = ["tidelog-dead-attempts", "tidelog-dead-earlier-attempts"].map(|name| headers.get(name));
        let before = deaths.iter().flatten().map(|attempts| attempts.parse::<u32>()).sum::<Result<u32, _>>()?;
        let count: u32 = text(&attributes["ApproximateReceiveCount"]).parse()?;
        if deaths[0].is_none() {
            let id = text(&shown["MessageId"]);
            same("its id", &id, job.message_id.get_or_insert_with(|| id.clone()))?;
        }
        self.sqs.handles.push(handle);
        let Receipt { partition, offset, .. } = receipt;
        Ok(v1::Delivery {
            message: Some(StoredMessage { partition, offset, message }.into()),
            receipt: receipt.to_string(),
            attempt: count.saturating_sub(before),
            first_delivered_at: Some(time("ApproximateFirstReceiveTimestamp")?.into()),
            ..Default::default()
        })
    }
}

/// A handle names its queue, and then has a native receipt.
fn receipt_in(handle: &str) -> &str {
    handle.split_once('-').map_or("", |(_, receipt)| receipt)
}
