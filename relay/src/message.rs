//! The message that a row stands for.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::value::RawValue;
use tidelog_proto::limits::MESSAGE_BYTES;
use tidelog_proto::units::format_size;
use tidelog_proto::{Error, Message, Result, check_name};

use crate::outbox::{Fields, Row};

/// A message, and the topic that it is for.
#[derive(Clone, Debug)]
pub(crate) struct Letter {
    pub(crate) topic: String,
    pub(crate) message: Message,
}

impl Letter {
    /// Fails with the reason for which no broker would take the row.
    pub(crate) fn of(row: &Row) -> Result<Self> {
        if let Some(flaw) = &row.text_flaw {
            return Err(Error::invalid(flaw.clone()));
        }
        let Some(Fields { topic, key, body, headers }) = &row.fields else {
            let limit = format_size(MESSAGE_BYTES as u64);
            return Err(Error::too_large(format!("the row has {} bytes; the limit is {limit}", row.size_bytes)));
        };
        let topic = String::from_utf8_lossy(topic.as_deref().unwrap_or_default()).into_owned();
        check_name("topic", &topic)?;
        let mut message = Message::default();
        (message.key, message.body) = (key.clone(), body.clone());
        if let Some(headers) = headers {
            add_headers(&mut message, headers)?;
        }
        if message.id.replace(format!("{}:{}", row.stamp, row.id)).is_some() {
            return Err(Error::invalid("the header `tidelog-id` is the relay's to set; use another name"));
        }
        message.check()?;
        Ok(Self { topic, message })
    }
}

/// A string is a header's value, `null` is none, and anything else travels as its JSON.
pub(crate) fn add_headers(message: &mut Message, json: &[u8]) -> Result<()> {
    // Not the parser's own words, which may quote all of the text.
    let unfit = |_| Error::invalid("the headers must be a JSON object, with Unicode text in its strings");
    let headers: Option<BTreeMap<String, &RawValue>> = serde_json::from_slice(json).map_err(unfit)?;
    for (name, value) in headers.into_iter().flatten() {
        let value = match value.get() {
            "null" => None,
            string if string.starts_with('"') => Some(serde_json::from_str(string).map_err(unfit)?),
            other => Some(other.to_owned()),
        };
        message.add_header(&name, value.map(Bytes::from))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn letter(topic: Option<&'static str>, headers: &'static str) -> Result<Letter> {
        let fields = Fields { topic: topic.map(Bytes::from), headers: Some(headers.into()), ..Fields::default() };
        let (stamp, fields) = ("box".into(), Some(fields));
        Letter::of(&Row {
            handle: 1,
            id: 7,
            stamp,
            key: None,
            is_behind: false,
            size_bytes: 0,
            fields,
            text_flaw: None,
        })
    }

    #[test]
    fn headers_keep_their_text_and_reserved_ones_set_their_fields() {
        let headers = r#"{"a": "x\ny", "b": null, "c": 1.50, "tidelog-priority": 9}"#;
        let message = letter(Some("orders"), headers).unwrap().message;
        let values: Vec<_> = message.headers.iter().map(|header| header.value.clone()).collect();
        assert_eq!(values, [Some("x\ny".into()), None, Some("1.50".into())]);
        assert_eq!((message.priority, message.id.as_deref()), (Some(9), Some("box:7")));
    }

    #[test]
    fn a_row_that_no_broker_would_take_has_a_reason() {
        for (topic, headers, reason) in [
            (None, "{}", "topic"),
            (Some("two words"), "{}", "topic"),
            (Some("orders"), "[1]", "JSON object"),
            (Some("orders"), r#"{"a": "\ud800"}"#, "Unicode"),
            (Some("orders"), r#"{"tidelog-id": "mine"}"#, "tidelog-id"),
            (Some("orders"), r#"{"tidelog-priority": 10}"#, "0 to 9"),
        ] {
            assert!(letter(topic, headers).unwrap_err().message.contains(reason), "{topic:?} {headers}");
        }
    }
}
