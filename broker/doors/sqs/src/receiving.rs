//! ReceiveMessage.

use std::time::Duration;

use serde_json::Value;
use tidelog_broker_engine::services::sqs::Queue;
use tidelog_metadata::Catalog;
use tidelog_proto::dead_letter::{self, Origin};
use tidelog_proto::wire::v1;
use tidelog_proto::{StoredMessage, Timestamp, duration_to_wire};

use crate::fault::Faulty;
use crate::message::{self, Attributes};
use crate::protocol::{List, Number, object, parameters};
use crate::{Call, attributes, identifiers, settling};

/// The sender of a message that has come without a token, or through another door.
const UNKNOWN_SENDER: &str = "unknown";

parameters! {
    Receive {
        queue_url: Option<String>,
        max_number_of_messages: Option<Number>,
        wait_time_seconds: Option<Number>,
        visibility_timeout: Option<Number>,
        receive_request_attempt_id: Option<String>,
        attribute_names: List<String>,
        message_system_attribute_names: List<String>,
        message_attribute_names: List<String>,
    }
}

pub(crate) async fn receive(call: &Call<'_>, mut asked: Receive) -> Faulty<Value> {
    let queue = call.queue(asked.queue_url.as_deref()).await?;
    let within = |number: Option<Number>, name, range| number.map(|it| it.within(name, range)).transpose();
    let seconds = |count: u32| duration_to_wire(Duration::from_secs(count.into()));
    let wait = within(asked.wait_time_seconds, "WaitTimeSeconds", attributes::WAIT)?;
    let visibility = within(asked.visibility_timeout, "VisibilityTimeout", attributes::VISIBILITY)?;
    let attempt_id = asked.receive_request_attempt_id.take().filter(|id| queue.is_fifo() && !id.is_empty());
    let request = v1::ReceiveRequest {
        max_messages: within(asked.max_number_of_messages, "MaxNumberOfMessages", 1..=10)?.unwrap_or(1),
        wait: Some(seconds(wait.unwrap_or_else(|| attributes::wait(&queue)))),
        visibility_timeout: visibility.or(attributes::is_visible_at_once(&queue).then_some(0)).map(seconds),
        several_per_key: true,
        id: identifiers::punctuated("ReceiveRequestAttemptId", attempt_id)?.unwrap_or_default(),
        ..Default::default()
    };
    let deliveries = call.services.sqs.receive(&call.caller, &queue, &request).await?;

    asked.attribute_names.0.append(&mut asked.message_system_attribute_names.0);
    let showing = Showing { call, catalog: &call.services.catalogs.current(), queue: &queue, asked: &asked };
    Ok(object([("Messages", deliveries.into_iter().map(|delivery| showing.message(delivery)).collect())]))
}

struct Showing<'a> {
    call: &'a Call<'a>,
    catalog: &'a Catalog,
    queue: &'a Queue,
    asked: &'a Receive,
}

impl Showing<'_> {
    fn message(&self, mut delivery: v1::Delivery) -> Value {
        let stored = StoredMessage::from(delivery.message.take().unwrap_or_default());
        let died_at = Origin::of(&stored.message);
        let died_before = died_at.as_ref().and_then(|_| Origin::of(&dead_letter::revived(&stored.message)));
        let id = match died_before.as_ref().or(died_at.as_ref()) {
            Some(first) => {
                let topic = self.catalog.topic_named(&first.topic).unwrap_or(&self.queue.topic);
                message::id(topic, first.subscription, first.partition, first.offset)
            }
            None => message::id(&self.queue.topic, self.queue.subscription.key.1, stored.partition, stored.offset),
        };

        let wanted = &self.asked.message_attribute_names.0;
        let mut attributes = if wanted.is_empty() { Attributes::default() } else { Attributes::of(&stored.message) };
        let body = attributes.body(stored.message.body.as_deref().unwrap_or_default());
        attributes.0.retain(|name, _| wanted.iter().any(|pattern| matches(pattern, name)));
        object([
            ("MessageId", id),
            ("ReceiptHandle", settling::handle(self.queue, &delivery.receipt).into()),
            ("MD5OfBody", message::digest_of(body.as_bytes())),
            ("Body", body.into()),
            ("Attributes", self.system_attributes(&stored, &delivery, [died_at, died_before])),
            ("MD5OfMessageAttributes", attributes.digest()),
            ("MessageAttributes", attributes.into_value()),
        ])
    }

    /// `deaths` are where a dead letter has come from, the latest first.
    fn system_attributes(&self, stored: &StoredMessage, delivery: &v1::Delivery, deaths: [Option<Origin>; 2]) -> Value {
        let (StoredMessage { message, offset, .. }, wanted) = (stored, &self.asked.attribute_names.0);
        if wanted.is_empty() {
            return Value::Null;
        }
        let millis = |time: Option<Timestamp>| time.unwrap_or(self.call.now).0.to_string().into();
        let attempts = deaths.iter().flatten().fold(delivery.attempt, |sum, death| sum.saturating_add(death.attempts));
        let source = deaths[0].as_ref().and_then(|death| {
            let key = (self.catalog.topic_named(&death.topic)?.id, death.subscription);
            Some(self.call.addresses.arn(&Queue::of(self.catalog, self.catalog.subscription(key)?)?.name))
        });
        let deduplication_id = message::header(message, message::DEDUPLICATION_ID).or(message.id.as_deref());
        let if_fifo = |value: Value| if self.queue.is_fifo() { value } else { Value::Null };
        let all = [
            ("SenderId", message::header(message, message::SENDER).unwrap_or(UNKNOWN_SENDER).into()),
            ("SentTimestamp", millis(message.timestamp)),
            ("ApproximateReceiveCount", attempts.to_string().into()),
            ("ApproximateFirstReceiveTimestamp", millis(delivery.first_delivered_at.map(Into::into))),
            ("MessageGroupId", message.key.as_deref().map(|key| Attributes::default().body(key)).into()),
            ("MessageDeduplicationId", if_fifo(deduplication_id.into())),
            ("SequenceNumber", if_fifo(message::sequence_number(*offset))),
            ("AWSTraceHeader", message::header(message, message::TRACE).into()),
            ("DeadLetterQueueSourceArn", source.into()),
        ];
        let is_wanted = |name: &str| wanted.iter().any(|it| it == "All" || it == name);
        object(all.map(|(name, value)| (name, if is_wanted(name) { value } else { Value::Null })))
    }
}

/// A pattern is a name, a prefix followed by `.*`, or stands for all.
fn matches(pattern: &str, name: &str) -> bool {
    ["All", "*", name].contains(&pattern) || pattern.strip_suffix(".*").is_some_and(|prefix| name.starts_with(prefix))
}
