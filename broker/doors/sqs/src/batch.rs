//! What the three actions on batches share: their entries' ids, and a result for each entry.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::fault::{Code, Fault, Faulty, required};
use crate::protocol::object;

const ENTRIES: usize = 10;

/// Whether a text is fit to be an entry's id, a permission's label or the first part of a queue's name.
pub(crate) fn is_identifier(text: &str) -> bool {
    (1..=80).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// The ids of a batch of this `action`, if they are good.
pub(crate) fn ids(action: &str, ids: impl ExactSizeIterator<Item = Option<String>>) -> Faulty<Vec<String>> {
    match ids.len() {
        0 => {
            let why = format!("There should be at least one {action}RequestEntry in the request.");
            return Err(Code::EmptyBatchRequest.saying(why));
        }
        count if count > ENTRIES => {
            let why = format!("Maximum number of entries per request are {ENTRIES}. You have sent {count}.");
            return Err(Code::TooManyEntriesInBatchRequest.saying(why));
        }
        _ => {}
    }
    let mut seen = BTreeSet::new();
    let check = |id: Option<String>| match id {
        Some(id) if !is_identifier(&id) => Err(Code::InvalidBatchEntryId.saying(
            "A batch entry id can only contain alphanumeric characters, hyphens and underscores. It can be at most 80 \
             letters long.",
        )),
        Some(id) if !seen.insert(id.clone()) => {
            Err(Code::BatchEntryIdsNotDistinct.saying(format!("Id {id} repeated.")))
        }
        id => required("Id", id),
    };
    ids.map(check).collect()
}

/// The result of a batch, from an object or a fault for each entry.
pub(crate) fn result(ids: Vec<String>, outcomes: Vec<Faulty<Value>>) -> Value {
    let (mut successful, mut failed) = (Vec::new(), Vec::new());
    for (id, outcome) in ids.into_iter().zip(outcomes) {
        match outcome {
            Ok(mut entry) => {
                entry["Id"] = id.into();
                successful.push(entry);
            }
            Err(Fault { code, message }) => failed.push(object([
                ("Id", id.into()),
                ("SenderFault", code.is_senders().into()),
                ("Code", code.query_name().into()),
                ("Message", message.into()),
            ])),
        }
    }
    object([("Successful", successful.into()), ("Failed", failed.into())])
}
