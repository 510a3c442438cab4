//! SendMessage and SendMessageBatch. A request's messages are one publish to the queue's topic.

use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tidelog_broker_doors::trace_headers;
use tidelog_broker_engine::services::publishing::{Outcome, Publish};
use tidelog_broker_engine::services::sqs::Queue;
use tidelog_proto::{Acks, Message, Submission};

use crate::attributes::{self, MESSAGE_BYTES};
use crate::batch::Entries;
use crate::fault::{Code, Fault, Faulty, required};
use crate::message::{self, Attributes, Typed};
use crate::protocol::{Map, Number, object, parameters};
use crate::{Call, batch, identifiers};

const TRACE_ATTRIBUTE: &str = "AWSTraceHeader";

/// Where a caller that X-Ray traces puts the same, for all messages of a request.
const TRACE_HEADER: &str = "x-amzn-trace-id";

/// A trace does not count toward a message's size, so it has a limit of its own.
const TRACE_BYTES: usize = 1 << 10;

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
    SendBatch { queue_url: Option<String>, entries: Entries<Sent> }
}

impl Sent {
    /// What counts toward the limits of a message and of a batch.
    fn size_bytes(&self) -> usize {
        let attributes = self.message_attributes.0.iter().map(|(name, typed)| name.len() + typed.size_bytes());
        self.message_body.as_ref().map_or(0, String::len) + attributes.sum::<usize>()
    }
}

/// A message that is valid, and what its sender is told of it beside its place.
struct Outgoing {
    message: Message,
    digests: Value,
}

pub(crate) async fn send(call: &Call<'_>, sent: Sent) -> Faulty<Value> {
    let queue = call.queue(sent.queue_url.as_deref()).await?;
    check_for_queue(&queue, &sent)?;
    check_size(&queue, &sent, "are invalid")?;
    publish(call, &queue, vec![prepare(call, &queue, sent)]).await?.remove(0)
}

pub(crate) async fn send_batch(call: &Call<'_>, SendBatch { queue_url, entries }: SendBatch) -> Faulty<Value> {
    let queue = call.queue(queue_url.as_deref()).await?;
    let (entries, ids) = entries.checked("SendMessageBatch", |entry| entry.id.take())?;
    let checked = entries.iter().try_for_each(|entry| check_for_queue(&queue, entry));
    checked.map_err(|fault| Fault::invalid(fault.message))?;
    let size_bytes: usize = entries.iter().map(Sent::size_bytes).sum();
    if size_bytes > MESSAGE_BYTES as usize {
        let why =
            format!("Batch requests cannot be longer than {MESSAGE_BYTES} bytes. You have sent {size_bytes} bytes.");
        return Err(Code::BatchRequestTooLong.saying(why));
    }
    let outgoing =
        |entry| check_size(&queue, &entry, "cannot be validated").and_then(|()| prepare(call, &queue, entry));
    batch::result(ids, publish(call, &queue, entries.into_iter().map(outgoing).collect()).await?)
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

fn check_size(queue: &Queue, sent: &Sent, verdict: &str) -> Faulty<()> {
    match attributes::message_bytes(queue) {
        most if sent.size_bytes() <= most as usize => Ok(()),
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
    let group = identifiers::punctuated("MessageGroupId", sent.message_group_id)?;
    let given_id = identifiers::punctuated("MessageDeduplicationId", sent.message_deduplication_id)?;
    let delay = sent.delay_seconds.filter(|_| !queue.is_fifo()).map(|it| it.within("DelaySeconds", attributes::DELAY));
    let delay = delay.transpose()?.unwrap_or_else(|| attributes::delay(queue));
    let (own, system) = (Attributes::sent(sent.message_attributes)?, Attributes::sent(sent.message_system_attributes)?);
    let trace = trace_of(&system, &call.head.headers)?;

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
    let trace = trace.into_iter().map(|value| (message::TRACE, value));
    let sender = call.caller.token().map(|token| (message::SENDER, token.name.clone().into()));
    let message = trace.chain(sender).fold(message, |message, (name, value)| message.with_header(name, value));
    Ok(Outgoing { message, digests })
}

/// A message's own trace, which is the only system attribute that can be sent, or else that of its request.
fn trace_of(Attributes(system): &Attributes, request: &HeaderMap) -> Faulty<Option<Bytes>> {
    let is_trace = |value: &[u8]| value.len() <= TRACE_BYTES && message::text(value).is_some_and(|it| !it.is_empty());
    if let Some((name, _)) = system.iter().find(|(name, (_, value))| *name != TRACE_ATTRIBUTE || !is_trace(value)) {
        let reason = format!("Only {TRACE_ATTRIBUTE} can be sent, with a text of at most {TRACE_BYTES} bytes");
        return Err(Fault::invalid_value("MessageSystemAttributes", name, reason));
    }
    let inherited = request.get(TRACE_HEADER).map(|value| value.as_bytes()).filter(|value| is_trace(value));
    Ok(system.get(TRACE_ATTRIBUTE).map(|(_, value)| value.clone()).or_else(|| inherited.map(Bytes::copy_from_slice)))
}

/// The id that the partition stores once. A narrower scope makes it its group's own. A purge makes every id new, but not
/// on a topic that is there for other readers, who would get a repeated send twice.
fn stored_id(queue: &Queue, group: &str, id: &str) -> String {
    let purged_at = if queue.record.owns_topic { queue.record.purged_at.0 } else { 0 };
    match (purged_at, if attributes::deduplicates_by_group(queue) { group } else { "" }) {
        (0, "") => id.to_owned(),
        (purged_at, group) => hex::encode(Sha256::digest(format!("{purged_at} {group} {id}"))),
    }
}

/// Stores the messages that are valid. Returns an outcome for each of all.
async fn publish(call: &Call<'_>, queue: &Queue, outgoing: Vec<Faulty<Outgoing>>) -> Faulty<Vec<Faulty<Value>>> {
    let mut submission = Submission::default();
    let mut submit = |Outgoing { message, digests }| Ok(submission.push(message, None).map(|()| digests)?);
    let results: Vec<Faulty<Value>> = outgoing.into_iter().map(|it| it.and_then(&mut submit)).collect();
    if results.iter().all(Result::is_err) {
        return Ok(results);
    }
    submission.inherit(&trace_headers(&call.head.headers));
    call.caller.pace_bytes(submission.size_bytes(), false).await?;
    let publish = Publish {
        topic: queue.topic.name.clone(),
        submission,
        acks: Acks::Majority,
        producer: None,
        zone: String::new(),
    };
    let outcomes = call.services.publishing.prepare(&call.caller, publish).await?.store(None).await?;
    let placed = |mut result: Value, Outcome { partition, place }| {
        let offset = place?.expect("a confirmed message has a place").offset;
        result["MessageId"] = message::id(&queue.topic, queue.subscription.key.1, partition, offset);
        if queue.is_fifo() {
            result["SequenceNumber"] = message::sequence_number(offset);
        }
        Ok(result)
    };
    let mut outcomes = outcomes.into_iter();
    let mut outcome = || outcomes.next().expect("each message has an outcome");
    Ok(results.into_iter().map(|result| placed(result?, outcome())).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_message_has_its_own_trace_or_else_that_of_its_request() {
        let trace = |name: Option<&str>, own: &str, of_request: &str| {
            let system = name.map(|name| (name.to_owned(), ("String".to_owned(), own.to_owned().into())));
            let request = HeaderMap::from_iter([(TRACE_HEADER.parse().unwrap(), of_request.parse().unwrap())]);
            trace_of(&Attributes(system.into_iter().collect()), &request).map_err(|fault| fault.code)
        };
        let (long, refused) = ("x".repeat(TRACE_BYTES + 1), Err(Code::InvalidParameterValueException));
        assert_eq!(trace(Some(TRACE_ATTRIBUTE), "Root=1", "Root=2"), Ok(Some("Root=1".into())));
        assert_eq!(trace(None, "", "Root=2"), Ok(Some("Root=2".into())));
        assert_eq!(trace(None, "", &long), Ok(None));
        assert_eq!(trace(Some(TRACE_ATTRIBUTE), &long, ""), refused);
        assert_eq!(trace(Some("SenderId"), "me", ""), refused);
    }

    #[test]
    fn a_size_counts_the_body_and_the_names_types_and_decoded_values_of_attributes() {
        let sent = json!({
            "MessageBody": "é",
            "MessageGroupId": "group",
            "MessageAttributes": {"a": {"DataType": "Binary", "BinaryValue": "R0lG"}},
            "MessageSystemAttributes": {TRACE_ATTRIBUTE: {"DataType": "String", "StringValue": "Root=1"}},
        });
        assert_eq!(serde_json::from_value::<Sent>(sent).unwrap().size_bytes(), 2 + 1 + 6 + 3);
    }
}
