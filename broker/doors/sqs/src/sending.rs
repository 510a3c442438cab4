//! SendMessage and SendMessageBatch. A request's messages are one publish to the queue's topic.

use std::time::Duration;

use serde_json::Value;
use sha2::{Digest, Sha256};
use tidelog_broker_doors::trace_headers;
use tidelog_broker_engine::services::publishing::{Outcome, Publish};
use tidelog_broker_engine::services::sqs::Queue;
use tidelog_proto::{Acks, Message, Submission};

use crate::attributes::{self, MESSAGE_BYTES};
use crate::fault::{Code, Fault, Faulty, required};
use crate::message::{self, Attributes, Typed};
use crate::protocol::{List, Map, Number, object, parameters};
use crate::{Call, batch};

const TRACE_ATTRIBUTE: &str = "AWSTraceHeader";

parameters! {
    /// A request for one message, or an entry of a batch.
    Sent {
        queue_url: Option<String>,
        id: Option<String>,
        message_body: Option<String>,
        delay_seconds: Option<Number>,
        message_attributes: Map<Typed>,
        message_system_attributes: Map<Typed>,
        message_group_id: Option<String>,
        message_deduplication_id: Option<String>,
    }
    SendBatch { queue_url: Option<String>, entries: List<Sent> }
}

/// A message that is valid, and what its sender is told of it beside its place.
struct Outgoing {
    message: Message,
    digests: Value,
    size_bytes: usize,
}

pub(crate) async fn send(call: &Call<'_>, sent: Sent) -> Faulty<Value> {
    let queue = call.queue(sent.queue_url.as_deref()).await?;
    check_for_queue(&queue, &sent)?;
    let outgoing = within_limit(&queue, prepare(call, &queue, sent)?, "are invalid")?;
    publish(call, &queue, vec![outgoing]).await?.remove(0)
}

pub(crate) async fn send_batch(
    call: &Call<'_>,
    SendBatch { queue_url, entries: List(mut entries) }: SendBatch,
) -> Faulty<Value> {
    let queue = call.queue(queue_url.as_deref()).await?;
    let ids = batch::ids("SendMessageBatch", entries.iter_mut().map(|entry| entry.id.take()))?;
    let checked = entries.iter().try_for_each(|entry| check_for_queue(&queue, entry));
    checked.map_err(|fault| Fault::invalid(fault.message))?;
    let prepared = Vec::from_iter(entries.into_iter().map(|entry| prepare(call, &queue, entry)));
    let size_bytes: usize = prepared.iter().flatten().map(|outgoing| outgoing.size_bytes).sum();
    if size_bytes > MESSAGE_BYTES as usize {
        let why =
            format!("Batch requests cannot be longer than {MESSAGE_BYTES} bytes. You have sent {size_bytes} bytes.");
        return Err(Code::BatchRequestTooLong.saying(why));
    }

    let mut good = Vec::new();
    let verdicts = prepared.into_iter().map(|it| Ok(good.push(within_limit(&queue, it?, "cannot be validated")?)));
    let verdicts: Vec<Faulty<()>> = verdicts.collect();
    let mut stored = publish(call, &queue, good).await?.into_iter();
    let outcomes = verdicts.into_iter().map(|it| it.and_then(|()| stored.next().expect("each message has an outcome")));
    Ok(batch::result(ids, outcomes.collect()))
}

/// What a message must have, and must not, in its kind of queue.
fn check_for_queue(queue: &Queue, sent: &Sent) -> Faulty<()> {
    let misplaced = "The request include parameter that is not valid for this queue type";
    match (queue.is_fifo(), &sent.message_deduplication_id, sent.delay_seconds) {
        (false, Some(id), _) => Err(Fault::invalid_value("MessageDeduplicationId", id, misplaced)),
        (false, ..) => Ok(()),
        (_, _, Some(Number(delay))) if delay != 0 => Err(Fault::invalid_value("DelaySeconds", delay, misplaced)),
        _ if sent.message_group_id.is_none() => Err(Fault::missing("MessageGroupId")),
        (_, None, _) if !attributes::deduplicates_by_content(queue) => Err(Fault::invalid(
            "The queue should either have ContentBasedDeduplication enabled or MessageDeduplicationId provided explicitly",
        )),
        _ => Ok(()),
    }
}

fn within_limit(queue: &Queue, outgoing: Outgoing, verdict: &str) -> Faulty<Outgoing> {
    match attributes::message_bytes(queue) {
        most if outgoing.size_bytes <= most as usize => Ok(outgoing),
        most => Err(Fault::invalid(format!(
            "One or more parameters {verdict}. Reason: Message must be shorter than {most} bytes."
        ))),
    }
}

fn prepare(call: &Call<'_>, queue: &Queue, sent: Sent) -> Faulty<Outgoing> {
    let body = required("MessageBody", sent.message_body)?;
    if message::text(body.as_bytes()).is_none() {
        let why = "Invalid characters found. Valid unicode characters are #x9 | #xA | #xD | #x20 to #xD7FF | #xE000 to \
                   #xFFFD | #x10000 to #x10FFFF";
        return Err(Code::InvalidMessageContents.saying(why));
    }
    let group = sent.message_group_id.map(|id| identifier("MessageGroupId", id)).transpose()?;
    let given_id = sent.message_deduplication_id.map(|id| identifier("MessageDeduplicationId", id)).transpose()?;
    let delay = sent.delay_seconds.filter(|_| !queue.is_fifo()).map(|it| it.within("DelaySeconds", attributes::DELAY));
    let delay = delay.transpose()?.unwrap_or_else(|| attributes::delay(queue));
    let (own, system) = (Attributes::sent(sent.message_attributes)?, Attributes::sent(sent.message_system_attributes)?);
    if let Some(name) = system.0.keys().find(|name| *name != TRACE_ATTRIBUTE) {
        return Err(Fault::invalid_value(
            "MessageSystemAttributes",
            name,
            format!("Only {TRACE_ATTRIBUTE} can be sent"),
        ));
    }

    let size_bytes = body.len() + own.size_bytes();
    let digests = object([
        ("MD5OfMessageBody", message::digest_of(body.as_bytes())),
        ("MD5OfMessageAttributes", own.digest()),
        ("MD5OfMessageSystemAttributes", system.digest()),
    ]);
    let id = queue.is_fifo().then(|| given_id.unwrap_or_else(|| hex::encode(Sha256::digest(&body))));
    let mut message = Message::new(body);
    own.store_in(&mut message)?;
    if let Some(id) = id {
        message.id = Some(stored_id(queue, group.as_deref().unwrap_or_default(), &id));
        message = message.with_header(message::DEDUPLICATION_ID, id);
    }
    message.key = group.map(Into::into);
    message.schedule(call.now, (delay > 0).then(|| Duration::from_secs(delay.into())), None)?;
    let trace = system.0.into_values().map(|(_, value)| (message::TRACE, value));
    let sender = call.caller.token().map(|token| (message::SENDER, token.name.clone().into()));
    let message = trace.chain(sender).fold(message, |message, (name, value)| message.with_header(name, value));
    message.check()?;
    Ok(Outgoing { message, digests, size_bytes })
}

fn identifier(parameter: &str, id: String) -> Faulty<String> {
    if (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Ok(id);
    }
    let reason = format!("{parameter} can only include alphanumeric and punctuation characters. 1 to 128 in length");
    Err(Fault::invalid_value(parameter, id, reason))
}

/// The id that the partition stores once. A purge makes every id new, and a narrower scope makes it its group's own.
fn stored_id(queue: &Queue, group: &str, id: &str) -> String {
    match (queue.record.purged_at.0, if attributes::deduplicates_by_group(queue) { group } else { "" }) {
        (0, "") => id.to_owned(),
        (purged_at, group) => hex::encode(Sha256::digest(format!("{purged_at} {group} {id}"))),
    }
}

async fn publish(call: &Call<'_>, queue: &Queue, outgoing: Vec<Outgoing>) -> Faulty<Vec<Faulty<Value>>> {
    let (mut submission, mut results) = (Submission::default(), Vec::new());
    for Outgoing { message, digests, .. } in outgoing {
        submission.push(message, None)?;
        results.push(digests);
    }
    if results.is_empty() {
        return Ok(Vec::new());
    }
    submission.inherit(&trace_headers(&call.head.headers));
    call.caller.pace_bytes(submission.size_bytes(), false).await?;
    let publish = Publish { topic: queue.topic.name.clone(), submission, acks: Acks::Majority, producer: None };
    let outcomes = call.services.publishing.prepare(&call.caller, publish).await?.store(None).await?;
    let placed = |(mut result, Outcome { partition, place }): (Value, Outcome)| {
        let offset = place?.expect("a confirmed message has a place").offset;
        result["MessageId"] = message::id(&queue.topic, queue.subscription.key.1, partition, offset);
        if queue.is_fifo() {
            result["SequenceNumber"] = message::sequence_number(offset);
        }
        Ok(result)
    };
    Ok(results.into_iter().zip(outcomes).map(placed).collect())
}
