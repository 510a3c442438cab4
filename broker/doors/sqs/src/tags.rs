//! A queue's tags, which are kept and read back.

use std::collections::BTreeMap;

use serde_json::Value;
use tidelog_proto::subscription::SubscriptionChange;

use crate::Call;
use crate::fault::{Fault, Faulty};
use crate::protocol::{List, Map, object, parameters};
use crate::queues::Addressed;

const TAGS: usize = 50;
const KEY_CHARACTERS: usize = 128;
const VALUE_CHARACTERS: usize = 256;

parameters! {
    Add { queue_url: Option<String>, tags: Map<String> }
    Remove { queue_url: Option<String>, tag_keys: List<String> }
}

pub(crate) fn put(tags: &mut BTreeMap<String, String>, more: &BTreeMap<String, String>) -> Faulty<()> {
    for (key, value) in more {
        if !(1..=KEY_CHARACTERS).contains(&key.chars().count()) || value.chars().count() > VALUE_CHARACTERS {
            let reason = format!("A key has 1 to {KEY_CHARACTERS} characters, and a value at most {VALUE_CHARACTERS}");
            return Err(Fault::invalid_value("Tags", key, reason));
        }
        tags.insert(key.clone(), value.clone());
    }
    if tags.len() <= TAGS { Ok(()) } else { Err(Fault::invalid(format!("Too many tags: a queue has at most {TAGS}."))) }
}

pub(crate) async fn list(call: &Call<'_>, Addressed { queue_url }: Addressed) -> Faulty<Value> {
    let queue = call.latest_queue(queue_url.as_deref()).await?;
    Ok(object([("Tags", queue.record.tags.clone().into_iter().collect())]))
}

pub(crate) async fn add(call: &Call<'_>, Add { queue_url, tags: Map(more) }: Add) -> Faulty<Value> {
    edit(call, queue_url, |tags| if more.is_empty() { Err(Fault::missing("Tags")) } else { put(tags, &more) }).await
}

pub(crate) async fn remove(call: &Call<'_>, Remove { queue_url, tag_keys: List(keys) }: Remove) -> Faulty<Value> {
    edit(call, queue_url, |tags| {
        tags.retain(|key, _| !keys.contains(key));
        if keys.is_empty() { Err(Fault::missing("TagKeys")) } else { Ok(()) }
    })
    .await
}

async fn edit(
    call: &Call<'_>,
    queue_url: Option<String>,
    edit: impl Fn(&mut BTreeMap<String, String>) -> Faulty<()>,
) -> Faulty<Value> {
    let (queue, sqs) = (call.latest_queue(queue_url.as_deref()).await?, &call.services.sqs);
    sqs.revise(&call.caller, &queue, |_, record| edit(&mut record.tags).map(|()| SubscriptionChange::default()))
        .await?;
    Ok(Value::Null)
}
