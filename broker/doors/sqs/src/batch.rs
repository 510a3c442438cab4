//! What the three actions on batches share: their entries' ids, and a result for each entry.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, SeqAccess, Visitor};
use serde_json::Value;

use crate::fault::{Code, Fault, Faulty, required};
use crate::identifiers::is_plain;
use crate::protocol::object;

const ENTRIES: usize = 10;

/// The entries of a batch. Those that are too many are only counted.
#[derive(Debug, Default)]
pub(crate) struct Entries<T> {
    kept: Vec<T>,
    surplus: usize,
}

impl<T> Entries<T> {
    /// The entries of a batch of this `action` and their ids, if the batch as a whole is good.
    pub(crate) fn checked(
        mut self,
        action: &str,
        id_of: fn(&mut T) -> Option<String>,
    ) -> Faulty<(Vec<T>, Vec<String>)> {
        if self.kept.is_empty() {
            let why = format!("There should be at least one {action}RequestEntry in the request.");
            return Err(Code::EmptyBatchRequest.saying(why));
        }
        if self.surplus > 0 {
            let count = ENTRIES + self.surplus;
            let why = format!("Maximum number of entries per request are {ENTRIES}. You have sent {count}.");
            return Err(Code::TooManyEntriesInBatchRequest.saying(why));
        }
        let mut seen = BTreeSet::new();
        let check = |id: Option<String>| match id {
            Some(id) if !is_plain(&id) => Err(Code::InvalidBatchEntryId.saying(
                "A batch entry id can only contain alphanumeric characters, hyphens and underscores. It can be at most \
                 80 letters long.",
            )),
            Some(id) if !seen.insert(id.clone()) => {
                Err(Code::BatchEntryIdsNotDistinct.saying(format!("Id {id} repeated.")))
            }
            id => required("Id", id),
        };
        let ids = self.kept.iter_mut().map(id_of).map(check).collect::<Faulty<_>>()?;
        Ok((self.kept, ids))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self { kept: Vec::new(), surplus: 0 })
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Entries<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_unit<E: Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<Self, A::Error> {
        while self.kept.len() < ENTRIES {
            let Some(entry) = elements.next_element()? else { return Ok(self) };
            self.kept.push(entry);
        }
        while elements.next_element::<IgnoredAny>()?.is_some() {
            self.surplus += 1;
        }
        Ok(self)
    }
}

/// The result of a batch, from an object or a fault for each entry.
///
/// SDKs repeat requests and never entries. So a batch of which the broker has failed to do anything fails as a whole.
pub(crate) fn result(ids: Vec<String>, outcomes: Vec<Faulty<Value>>) -> Faulty<Value> {
    let faults = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    // An outcome that is unknown must not be told as one that has done nothing.
    let own = faults.filter(|it| !it.code.is_senders()).max_by_key(|it| it.code == Code::InternalFailure);
    if let Some(fault) = own.filter(|_| outcomes.iter().all(Result::is_err)) {
        return Err(fault.clone());
    }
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
    Ok(object([("Successful", successful.into()), ("Failed", failed.into())]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_batch_of_any_length_is_told_how_many_entries_it_has() {
        let check = |count: usize| {
            let text = json!(Vec::from_iter((0..count).map(|id| id.to_string()))).to_string();
            serde_json::from_str::<Entries<Option<String>>>(&text).unwrap().checked("A", Option::take)
        };
        assert_eq!(check(0).unwrap_err().code, Code::EmptyBatchRequest);
        assert_eq!(check(10).unwrap().1.len(), 10);
        for count in [11, 5_000] {
            let Fault { code, message } = check(count).unwrap_err();
            assert_eq!(code, Code::TooManyEntriesInBatchRequest);
            assert!(message.ends_with(&format!("You have sent {count}.")), "{message}");
        }
    }

    #[test]
    fn a_batch_fails_whole_only_if_the_broker_has_failed_and_no_entry_is_done() {
        let of = |codes: [Option<Code>; 2]| {
            let outcomes = codes.map(|code| code.map_or(Ok(object([])), |it| Err(it.saying(""))));
            result(vec!["a".into(), "b".into()], outcomes.into()).map_err(|fault| fault.code)
        };
        let (wrong, away, unknown) = (Code::InvalidMessageContents, Code::ServiceUnavailable, Code::InternalFailure);
        assert_eq!(of([None, None]), Ok(json!({"Successful": [{"Id": "a"}, {"Id": "b"}]})));
        assert_eq!(of([None, Some(away)]).unwrap()["Failed"][0]["SenderFault"], false);
        assert_eq!(of([Some(wrong), Some(wrong)]).unwrap()["Failed"][1]["SenderFault"], true);
        assert_eq!(of([Some(wrong), Some(away)]), Err(away));
        assert_eq!(of([Some(unknown), Some(away)]), Err(unknown));
    }
}
