//! How an SQS message lies in a stored one.
//!
//! Its body is the body, its group the key, and each attribute a header. The rest is in headers whose names no attribute
//! can have. Its id is not stored: it follows from the message's first place, which a dead letter still tells.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use md5::{Digest, Md5};
use serde_json::Value;
use tidelog_metadata::Topic;
use tidelog_proto::{Header, Message, Offset, SubscriptionId, dead_letter};
use twox_hash::XxHash3_128;

use crate::fault::{Fault, Faulty, shown};
use crate::protocol::{Blob, Map, object, parameters, xml};

/// A JSON object with the types of the attributes that are not plain strings.
const TYPES: &str = "sqs:types";
pub(crate) const DEDUPLICATION_ID: &str = "sqs:deduplication-id";
pub(crate) const SENDER: &str = "sqs:sender";
pub(crate) const TRACE: &str = "sqs:trace";

/// The attribute that tells a receiver that a body is not SQS's kind of text, and so comes in Base64.
const ENCODING: &str = "tidelog-encoding";

const STRING: &str = "String";
const BINARY: &str = "Binary";

const ATTRIBUTES: usize = 10;
const NAME_CHARACTERS: usize = 256;

parameters! {
    /// The value of an attribute, as it is sent.
    Typed { data_type: String, string_value: Option<String>, binary_value: Option<Blob> }
}

impl Typed {
    pub(crate) fn size_bytes(&self) -> usize {
        let (text, binary) = (self.string_value.as_ref(), self.binary_value.as_ref());
        self.data_type.len() + text.map_or(0, String::len) + binary.map_or(0, |it| it.0.len())
    }
}

/// A message's attributes: by name, each one's type and value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Attributes(pub(crate) BTreeMap<String, (String, Bytes)>);

impl Attributes {
    pub(crate) fn sent(Map(sent): Map<Typed>) -> Faulty<Self> {
        if sent.len() > ATTRIBUTES {
            let why =
                format!("Number of message attributes [{}] exceeds the allowed maximum [{ATTRIBUTES}].", sent.len());
            return Err(Fault::invalid(why));
        }
        sent.into_iter().map(|(name, typed)| check(&name, typed).map(|it| (name, it))).collect::<Faulty<_>>().map(Self)
    }

    /// Those headers of a message from any door that can be attributes. Of a name that repeats, the last counts.
    pub(crate) fn of(message: &Message) -> Self {
        let types = header(message, TYPES).and_then(|json| serde_json::from_str::<BTreeMap<String, String>>(json).ok());
        let attribute = |Header { name, value }: &Header| {
            let value =
                value.clone().filter(|it| !it.is_empty() && is_name(name) && !dead_letter::is_own_header(name))?;
            let stated = types.as_ref().and_then(|types| types.get(name)).filter(|it| is_type(it));
            let kind = match (stated, text(&value)) {
                (Some(stated), text) if text.is_some() || stated.starts_with(BINARY) => stated,
                (_, Some(_)) => STRING,
                (_, None) => BINARY,
            };
            Some((name.clone(), (kind.to_owned(), value)))
        };
        Self(message.headers.iter().filter_map(attribute).collect())
    }

    /// A reserved header's name sets the field that it stands for, such as the priority.
    pub(crate) fn store_in(self, message: &mut Message) -> Faulty<()> {
        let typed = self.0.iter().filter(|(_, (kind, _))| kind != STRING);
        let types = serde_json::Map::from_iter(typed.map(|(name, (kind, _))| (name.clone(), kind.as_str().into())));
        self.0.into_iter().try_for_each(|(name, (_, value))| message.add_header(&name, Some(value)))?;
        if !types.is_empty() {
            message.add_header(TYPES, Some(Value::from(types).to_string().into()))?;
        }
        Ok(())
    }

    /// Null if there are none. Each name, type and value goes in after its length, in order of name.
    pub(crate) fn digest(&self) -> Value {
        if self.0.is_empty() {
            return Value::Null;
        }
        let mut digest = Md5::new();
        for (name, (kind, value)) in &self.0 {
            let transport = [if kind.starts_with(BINARY) { 2 } else { 1 }];
            for (before, part) in [(&[][..], name.as_bytes()), (&[], kind.as_bytes()), (&transport, value)] {
                [before, &(part.len() as u32).to_be_bytes(), part].into_iter().for_each(|bytes| digest.update(bytes));
            }
        }
        hex::encode(digest.finalize()).into()
    }

    pub(crate) fn into_value(self) -> Value {
        let typed = |kind: String, value: Bytes| match kind.starts_with(BINARY) {
            true => object([("BinaryValue", STANDARD.encode(value).into()), ("DataType", kind.into())]),
            false => object([("StringValue", text(&value).into()), ("DataType", kind.into())]),
        };
        self.0.into_iter().map(|(name, (kind, value))| (name, typed(kind, value))).collect()
    }

    /// A stored body as SQS can carry it.
    pub(crate) fn body(&mut self, stored: &[u8]) -> String {
        text(stored).map_or_else(
            || {
                self.0.insert(ENCODING.to_owned(), (STRING.to_owned(), "base64".into()));
                STANDARD.encode(stored)
            },
            str::to_owned,
        )
    }
}

fn check(name: &str, Typed { data_type: kind, string_value, binary_value }: Typed) -> Faulty<(String, Bytes)> {
    let wrong = |why: &str| Err(Fault::invalid(format!("Message (user) attribute '{}' {why}.", shown(name))));
    let base = kind.split('.').next().unwrap_or_default();
    let value = if base == BINARY { binary_value.map(|it| it.0) } else { string_value.map(String::into_bytes) };
    match value.filter(|value| !value.is_empty()) {
        _ if !is_name(name) => wrong(
            "has an invalid name: use up to 256 letters, digits, hyphens, underscores and single periods between them, \
             and do not begin with 'AWS.' or 'Amazon.'",
        ),
        _ if dead_letter::is_own_header(name) => wrong("has a name that is reserved for dead letters"),
        _ if !is_type(&kind) => wrong("has an invalid type: it must be String, Number or Binary, and may add '.LABEL'"),
        None => wrong(&format!("must contain a non-empty value of type '{base}'")),
        Some(value) if base != BINARY && text(&value).is_none() => wrong("contains an invalid character"),
        Some(value) if base == "Number" && !text(&value).is_some_and(is_number) => wrong("must be a number"),
        Some(value) => Ok((kind, value.into())),
    }
}

fn is_name(name: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && part.chars().all(|it| it.is_alphanumeric() || "-_".contains(it));
    let is_reserved = |(first, _): (&str, &str)| ["aws", "amazon"].iter().any(|it| first.eq_ignore_ascii_case(it));
    name.chars().count() <= NAME_CHARACTERS
        && name.split('.').all(is_part)
        && !name.split_once('.').is_some_and(is_reserved)
}

fn is_type(kind: &str) -> bool {
    matches!(kind.split('.').next(), Some(STRING | BINARY | "Number"))
        && kind.chars().count() <= NAME_CHARACTERS
        && kind.chars().all(xml::is_allowed)
}

fn is_number(text: &str) -> bool {
    text.parse().is_ok_and(f64::is_finite)
}

/// The text in some bytes, if SQS allows all its characters.
pub(crate) fn text(bytes: &[u8]) -> Option<&str> {
    let is_printable = bytes.iter().fold(true, |all, byte| all & (b' '..0x80).contains(byte));
    str::from_utf8(bytes).ok().filter(|text| is_printable || text.chars().all(xml::is_allowed))
}

pub(crate) fn header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    text(message.headers.iter().rfind(|header| header.name == name)?.value.as_deref()?)
}

pub(crate) fn digest_of(body: &[u8]) -> Value {
    hex::encode(Md5::digest(body)).into()
}

/// The id of the message at a place of a subscription. A topic's token tells it from any other of its name.
pub(crate) fn id(topic: &Topic, subscription: SubscriptionId, partition: u32, offset: Offset) -> Value {
    let place = [subscription.0, partition.into(), offset.0].map(u64::to_le_bytes);
    let hash = XxHash3_128::oneshot_with_seed(topic.creation_token, place.as_flattened());
    uuid::Builder::from_random_bytes(hash.to_le_bytes()).into_uuid().to_string().into()
}

/// Of one length, so that they also compare as text.
pub(crate) fn sequence_number(offset: Offset) -> Value {
    (10_u128.pow(19) + u128::from(offset.0)).to_string().into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn attributes_come_back_as_they_were_sent() {
        let sent = json!({
            "plain": {"DataType": "String", "StringValue": "é\r"},
            "price": {"DataType": "Number.euro", "StringValue": "1.50"},
            "logo": {"DataType": "Binary.gif", "BinaryValue": "R0lG"},
        });
        let (attributes, mut message) =
            (Attributes::sent(serde_json::from_value(sent.clone()).unwrap()).unwrap(), Message::new(""));
        attributes.clone().store_in(&mut message).unwrap();
        assert_eq!(Attributes::of(&message), attributes);
        assert_eq!(attributes.into_value(), sent);
    }

    #[test]
    fn a_sender_cannot_pass_a_message_off_as_a_dead_letter() {
        let sent = json!({"tidelog-dead-topic": {"DataType": "String", "StringValue": "other"}});
        assert!(Attributes::sent(serde_json::from_value(sent).unwrap()).unwrap_err().message.contains("reserved"));
    }

    #[test]
    fn another_doors_message_becomes_one_that_sqs_could_have_carried() {
        let message = Message::new("")
            .with_header("text", "old")
            .with_header("text", "new")
            .with_header("bytes", &b"\xff"[..])
            .with_header("no name", "1")
            .with_header("empty", "")
            .with_header(TYPES, r#"{"bytes": "Number", "text": "Other"}"#);
        let mut attributes = Attributes::of(&message);
        assert_eq!(attributes.body(b"\0"), "AA==");
        let expected = json!({
            "text": {"DataType": "String", "StringValue": "new"},
            "bytes": {"DataType": "Binary", "BinaryValue": "/w=="},
            ENCODING: {"DataType": "String", "StringValue": "base64"},
        });
        assert_eq!(attributes.into_value(), expected);
    }
}
