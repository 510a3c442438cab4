//! Creating, finding, listing, purging and deleting queues.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tidelog_broker_engine::services::sqs::{FIFO, Queue};
use tidelog_metadata::SqsRecord;

use crate::attributes::{self, Edit, FIFO_QUEUE};
use crate::fault::{Code, Fault, Faulty, required};
use crate::protocol::{Map, Number, object, parameters};
use crate::{Call, identifiers, tags};

const NAME_BYTES: usize = 80;
const LISTED: u32 = 1_000;
const PURGE_GAP: Duration = Duration::from_secs(60);

parameters! {
    Create {
        queue_name: Option<String>,
        attributes: Map<String>,
        #[serde(alias = "tags")]
        tags: Map<String>,
    }
    Named { queue_name: Option<String> }
    /// A request that has no other parameter.
    Addressed { queue_url: Option<String> }
    Listing { queue_url: Option<String>, queue_name_prefix: Option<String>, max_results: Option<Number>, next_token: Option<String> }
}

pub(crate) async fn create(
    call: &Call<'_>,
    Create { queue_name, attributes: Map(asked), tags }: Create,
) -> Faulty<Value> {
    let (name, sqs) = (required("QueueName", queue_name)?, &call.services.sqs);
    let is_fifo = asked.get(FIFO_QUEUE).is_some_and(|it| it.eq_ignore_ascii_case("true"));
    let existing = Queue::named(&*sqs.catch_up().await, &name).filter(|queue| queue.is_seen_by(&call.caller));
    let queue = match existing.filter(|queue| queue.is_fifo() == is_fifo) {
        Some(queue) => queue,
        None => {
            check_name(&name, is_fifo)?;
            let mut record = SqsRecord::default();
            tags::put(&mut record.tags, &tags.0)?;
            let change = Edit { call, name: &name, is_fifo, recorded: &mut record.attributes }.apply(&asked)?;
            sqs.create(&call.caller, &name, attributes::new_settings(is_fifo, change), record).await?
        }
    };
    attributes::check_same(call, &queue, &asked)?;
    Ok(object([("QueueUrl", call.addresses.url(&name).into())]))
}

fn check_name(name: &str, is_fifo: bool) -> Faulty<()> {
    let stem = if is_fifo { name.strip_suffix(FIFO) } else { Some(name) };
    match stem.is_some_and(identifiers::is_plain) && name.len() <= NAME_BYTES {
        true => Ok(()),
        false if is_fifo => Err(Fault::invalid(
            "The name of a FIFO queue can only include alphanumeric characters, hyphens, or underscores, must end with \
             .fifo suffix and be 1 to 80 in length.",
        )),
        false => {
            Err(Fault::invalid("Can only include alphanumeric characters, hyphens, or underscores. 1 to 80 in length"))
        }
    }
}

pub(crate) async fn url(call: &Call<'_>, Named { queue_name }: Named) -> Faulty<Value> {
    call.services.sqs.catch_up().await;
    let queue = call.services.sqs.find(&call.caller, &required("QueueName", queue_name)?).await?;
    Ok(object([("QueueUrl", call.addresses.url(&queue.name).into())]))
}

pub(crate) async fn list(call: &Call<'_>, listing: Listing) -> Faulty<Value> {
    let prefix = listing.queue_name_prefix.as_deref().unwrap_or_default();
    let (urls, next) = page(call, &listing, |queue| queue.name.starts_with(prefix)).await?;
    Ok(object([("QueueUrls", urls.into()), ("NextToken", next.into())]))
}

pub(crate) async fn list_sources(call: &Call<'_>, listing: Listing) -> Faulty<Value> {
    let dead = call.latest_queue(listing.queue_url.as_deref()).await?;
    let (urls, next) = page(call, &listing, |queue| queue.gives_up_to(&dead)).await?;
    let mut result = object([("NextToken", next.into())]);
    result["queueUrls"] = json!(urls);
    Ok(result)
}

/// The URLs of some of the `wanted` queues, and the token for the rest. As at AWS, only who sets a maximum gets one.
async fn page(
    call: &Call<'_>,
    listing: &Listing,
    wanted: impl Fn(&Queue) -> bool,
) -> Faulty<(Vec<String>, Option<String>)> {
    let most = listing.max_results.map(|it| it.within("MaxResults", 1..=LISTED)).transpose()?;
    let after = STANDARD.decode(listing.next_token.as_deref().unwrap_or_default());
    let after = after.map_err(|_| Fault::invalid("Invalid NextToken value."))?;
    let all = call.services.sqs.list(&call.caller).await;
    let mut rest = all.iter().filter(|queue| wanted(queue) && *queue.name.as_bytes() > *after);
    let names = Vec::from_iter(rest.by_ref().take(most.unwrap_or(LISTED) as usize).map(|queue| &queue.name));
    let next = names.last().filter(|_| most.is_some() && rest.next().is_some()).map(|last| STANDARD.encode(last));
    Ok((names.into_iter().map(|name| call.addresses.url(name)).collect(), next))
}

pub(crate) async fn purge(call: &Call<'_>, Addressed { queue_url }: Addressed) -> Faulty<Value> {
    let queue = call.latest_queue(queue_url.as_deref()).await?;
    if call.now.0.abs_diff(queue.record.purged_at.0) < PURGE_GAP.as_millis() as u64 {
        let why = format!("Only one PurgeQueue operation on {} is allowed every 60 seconds.", queue.name);
        return Err(Code::PurgeQueueInProgress.saying(why));
    }
    call.services.sqs.purge(&call.caller, &queue).await?;
    Ok(Value::Null)
}

pub(crate) async fn delete(call: &Call<'_>, Addressed { queue_url }: Addressed) -> Faulty<Value> {
    let queue = call.latest_queue(queue_url.as_deref()).await?;
    call.services.sqs.delete(&call.caller, &queue).await?;
    Ok(Value::Null)
}
