//! DeleteMessage and ChangeMessageVisibility, which are an ack and an extension, and their batches.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::try_join_all;
use serde_json::Value;
use tidelog_broker_engine::services::sqs::Queue;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{Receipt, duration_to_wire};

use crate::batch::Entries;
use crate::fault::{Code, Fault, Faulty, required, shown};
use crate::protocol::{Number, object, parameters};
use crate::{Call, attributes, batch};

parameters! {
    /// A request for one message, or an entry of a batch.
    Held { queue_url: Option<String>, id: Option<String>, receipt_handle: Option<String>, visibility_timeout: Option<Number> }
    HeldBatch { queue_url: Option<String>, entries: Entries<Held> }
}

/// A late receipt counts by its offset alone, so a handle also says which queue it is from: not another of that name.
pub(crate) fn handle(queue: &Queue, receipt: &str) -> String {
    format!("{:016x}-{receipt}", queue.topic.creation_token ^ queue.subscription.key.1.0)
}

fn receipt_in(queue: &Queue, text: &str) -> Faulty<String> {
    let receipt = text.split_once('-').and_then(|(_, receipt)| receipt.parse::<Receipt>().ok());
    receipt.map(|it| it.to_string()).filter(|receipt| handle(queue, receipt) == text).ok_or_else(|| {
        let why = format!("The input receipt handle \"{}\" is not a valid receipt handle.", shown(text));
        Code::ReceiptHandleIsInvalid.saying(why)
    })
}

pub(crate) async fn delete(call: &Call<'_>, held: Held) -> Faulty<Value> {
    settle_one(call, Action::Ack, held).await
}

pub(crate) async fn change_visibility(call: &Call<'_>, held: Held) -> Faulty<Value> {
    settle_one(call, Action::Extend, held).await
}

pub(crate) async fn delete_batch(call: &Call<'_>, held: HeldBatch) -> Faulty<Value> {
    settle_batch(call, ("DeleteMessageBatch", Action::Ack), held).await
}

pub(crate) async fn change_visibility_batch(call: &Call<'_>, held: HeldBatch) -> Faulty<Value> {
    settle_batch(call, ("ChangeMessageVisibilityBatch", Action::Extend), held).await
}

async fn settle_one(call: &Call<'_>, action: Action, held: Held) -> Faulty<Value> {
    let queue = call.queue(held.queue_url.as_deref()).await?;
    settle(call, &queue, action, vec![held]).await?.remove(0).map(|_| Value::Null)
}

async fn settle_batch(call: &Call<'_>, (name, action): (&str, Action), held: HeldBatch) -> Faulty<Value> {
    let queue = call.queue(held.queue_url.as_deref()).await?;
    let (entries, ids) = held.entries.checked(name, |entry| entry.id.take())?;
    batch::result(ids, settle(call, &queue, action, entries).await?)
}

/// An outcome for each entry. Those with the same timeout are one settlement.
async fn settle(call: &Call<'_>, queue: &Queue, action: Action, entries: Vec<Held>) -> Faulty<Vec<Faulty<Value>>> {
    let check = |Held { receipt_handle, visibility_timeout, .. }| {
        let receipt = receipt_in(queue, &required("ReceiptHandle", receipt_handle)?)?;
        let timeout = || visibility_timeout.ok_or_else(|| Fault::missing("VisibilityTimeout"));
        let seconds =
            (action == Action::Extend).then(|| timeout()?.within("VisibilityTimeout", attributes::VISIBILITY));
        Ok((receipt, seconds.transpose()?))
    };
    let checked: Vec<Faulty<_>> = entries.into_iter().map(check).collect();
    let timeouts = BTreeSet::from_iter(checked.iter().flatten().map(|(_, seconds)| *seconds));
    let settling = timeouts.into_iter().map(|seconds| {
        let alike = checked.iter().flatten().filter(|(_, its)| *its == seconds);
        let settlement = v1::Settlement {
            action: action.into(),
            receipts: alike.map(|(receipt, _)| receipt.clone()).collect(),
            duration: seconds.map(|it| duration_to_wire(Duration::from_secs(it.into()))),
            even_if_late: !queue.is_fifo(),
            ..Default::default()
        };
        call.services.sqs.settle(&call.caller, queue, settlement)
    });
    let stale = try_join_all(Vec::from_iter(settling)).await?.concat();

    let outcome = |(receipt, _): (String, _)| {
        let reason = match (stale.contains(&receipt), action, queue.is_fifo()) {
            // In a standard queue, only a message that has left it makes a receipt stale.
            (false, ..) | (_, Action::Ack, false) => return Ok(object([])),
            (_, _, true) => "The receipt handle has expired",
            (_, _, false) => "Message does not exist or is not available for visibility timeout change",
        };
        Err(Fault::invalid_value("ReceiptHandle", handle(queue, &receipt), reason))
    };
    Ok(checked.into_iter().map(|entry| entry.and_then(outcome)).collect())
}
