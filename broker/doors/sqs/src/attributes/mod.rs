//! A queue's attributes. Some are settings of its subscription, which every door shows. The others are in its record,
//! unless they have their default.

mod editing;
mod redrive;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::Value;
use tidelog_broker_engine::services::sqs::Queue;
use tidelog_proto::{Timestamp, limits};

pub(crate) use self::editing::{Edit, check_same, new_settings};
use crate::Call;
use crate::fault::{Code, Fault, Faulty, shown};
use crate::protocol::{List, Map, object, parameters};

pub(crate) const MESSAGE_BYTES: u32 = 1 << 20;

/// In seconds.
pub(crate) const VISIBILITY: RangeInclusive<u32> = 0..=43_200;
pub(crate) const DELAY: RangeInclusive<u32> = 0..=900;
pub(crate) const WAIT: RangeInclusive<u32> = 0..=20;

pub(crate) const POLICY: &str = "Policy";
pub(crate) const FIFO_QUEUE: &str = "FifoQueue";
const VISIBILITY_TIMEOUT: &str = "VisibilityTimeout";
const RETENTION: &str = "MessageRetentionPeriod";
const REDRIVE_POLICY: &str = "RedrivePolicy";
const REDRIVE_ALLOW_POLICY: &str = "RedriveAllowPolicy";
const DELAY_SECONDS: &str = "DelaySeconds";
const MAXIMUM_SIZE: &str = "MaximumMessageSize";
const WAIT_SECONDS: &str = "ReceiveMessageWaitTimeSeconds";
const BY_CONTENT: &str = "ContentBasedDeduplication";
const SCOPE: &str = "DeduplicationScope";
const THROUGHPUT: &str = "FifoThroughputLimit";
const MANAGED_SSE: &str = "SqsManagedSseEnabled";
const KMS_KEY: &str = "KmsMasterKeyId";
const KMS_REUSE: &str = "KmsDataKeyReusePeriodSeconds";

const BY_GROUP: &str = "messageGroup";
const PER_GROUP: &str = "perMessageGroupId";

/// Those in the record. One whose value is empty is not shown.
const DEFAULTS: [(&str, &str); 11] = [
    (DELAY_SECONDS, "0"),
    (MAXIMUM_SIZE, "1048576"),
    (WAIT_SECONDS, "0"),
    (POLICY, ""),
    (REDRIVE_ALLOW_POLICY, ""),
    (MANAGED_SSE, "true"),
    (KMS_KEY, ""),
    (KMS_REUSE, "300"),
    (BY_CONTENT, "false"),
    (SCOPE, "queue"),
    (THROUGHPUT, "perQueue"),
];

const ONLY_FIFO: [&str; 4] = [FIFO_QUEUE, BY_CONTENT, SCOPE, THROUGHPUT];

/// These take asking the queue's owners.
const COUNTS: [&str; 3] =
    ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible", "ApproximateNumberOfMessagesDelayed"];

fn default_of(name: &str) -> &'static str {
    DEFAULTS.iter().find(|(its, _)| *its == name).map_or("", |(_, value)| value)
}

fn recorded<'a>(queue: &'a Queue, name: &str) -> &'a str {
    queue.record.attributes.get(name).map_or_else(|| default_of(name), String::as_str)
}

pub(crate) fn delay(queue: &Queue) -> u32 {
    recorded(queue, DELAY_SECONDS).parse().unwrap_or_default()
}

pub(crate) fn wait(queue: &Queue) -> u32 {
    recorded(queue, WAIT_SECONDS).parse().unwrap_or_default()
}

pub(crate) fn message_bytes(queue: &Queue) -> u32 {
    recorded(queue, MAXIMUM_SIZE).parse().unwrap_or(MESSAGE_BYTES)
}

pub(crate) fn deduplicates_by_content(queue: &Queue) -> bool {
    recorded(queue, BY_CONTENT) == "true"
}

/// Whether each group has ids of its own.
pub(crate) fn deduplicates_by_group(queue: &Queue) -> bool {
    recorded(queue, SCOPE) == BY_GROUP
}

/// A subscription's shortest visibility timeout stands for none.
pub(crate) fn is_visible_at_once(queue: &Queue) -> bool {
    queue.subscription.settings.visibility_timeout == *limits::VISIBILITY_TIMEOUT.start()
}

fn unknown(name: &str) -> Fault {
    Code::InvalidAttributeName.saying(format!("Unknown Attribute {}.", shown(name)))
}

parameters! {
    Get { queue_url: Option<String>, attribute_names: List<String> }
    Set { queue_url: Option<String>, attributes: Map<String> }
}

pub(crate) async fn get(call: &Call<'_>, Get { queue_url, attribute_names: List(names) }: Get) -> Faulty<Value> {
    let queue = call.latest_queue(queue_url.as_deref()).await?;
    let mut all = describe(call, &queue);
    if let Some(name) =
        names.iter().find(|it| *it != "All" && !all.contains_key(it.as_str()) && !COUNTS.contains(&it.as_str()))
    {
        return Err(unknown(name));
    }
    let is_wanted = |name: &str| names.iter().any(|it| it == "All" || it == name);
    if COUNTS.into_iter().any(is_wanted) {
        let counts = call.services.sqs.counts(&call.caller, &queue).await?;
        let values = [counts.ready + counts.behind, counts.in_flight, counts.delayed];
        all.extend(COUNTS.into_iter().zip(values.map(|count| count.to_string())));
    }
    Ok(object([("Attributes", all.into_iter().filter(|(name, value)| is_wanted(name) && !value.is_empty()).collect())]))
}

/// All attributes but the counts. One that the queue does not have is empty.
fn describe(call: &Call<'_>, queue: &Queue) -> BTreeMap<&'static str, String> {
    let (settings, record) = (&queue.subscription.settings, &queue.record);
    let mut all = BTreeMap::from(DEFAULTS.map(|(name, _)| (name, recorded(queue, name).to_owned())));
    let retention = (!settings.ttl.is_zero()).then(|| settings.ttl.as_secs().to_string());
    // Only this API records the times, so a subscription that was made another way has none.
    let seconds = |at: Timestamp| if at.0 == 0 { String::new() } else { (at.0 / 1_000).to_string() };
    all.extend([
        ("QueueArn", call.addresses.arn(&queue.name)),
        ("CreatedTimestamp", seconds(record.created_at)),
        ("LastModifiedTimestamp", seconds(record.modified_at)),
        (VISIBILITY_TIMEOUT, settings.visibility_timeout.as_secs().to_string()),
        (RETENTION, retention.unwrap_or_default()),
        (REDRIVE_POLICY, redrive::shown_policy(call, queue).unwrap_or_default()),
        (FIFO_QUEUE, "true".to_owned()),
    ]);

    all.extend(recorded(queue, KMS_KEY).is_empty().then(|| (KMS_REUSE, String::new())));
    all.extend(ONLY_FIFO.into_iter().filter(|_| !queue.is_fifo()).map(|name| (name, String::new())));
    all
}

pub(crate) async fn set(call: &Call<'_>, Set { queue_url, attributes: Map(asked) }: Set) -> Faulty<Value> {
    let queue = call.latest_queue(queue_url.as_deref()).await?;
    if asked.is_empty() {
        return Err(Fault::missing("Attribute.Name"));
    }
    let revising = call.services.sqs.revise(&call.caller, &queue, |queue, record| {
        record.modified_at = call.now;
        Edit::of(call, queue, &mut record.attributes).apply(&asked)
    });
    revising.await.map(|()| Value::Null)
}
