//! Reads the body of a publish: one message, or an array of them.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;

use super::read::{Field, Json};
use crate::message::too_many_headers;
use crate::units::{format_size, quoted};
use crate::{Error, Message, Result, Submission, Timestamp, limits};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

const FIELDS: [&str; 11] =
    ["key", "key_base64", "body", "body_base64", "headers", "id", "partition", "priority", "timestamp", "delay", "ttl"];

const A_MESSAGE: &str = r#"a message such as {"body": "hello"}"#;

/// What a publish asks for.
#[derive(Debug)]
pub struct PublishBody {
    /// At least one message.
    pub submission: Submission,
    /// Whether they came as an array, which is then also the shape of the answer.
    pub is_array: bool,
}

/// Reads and checks every message of a request that arrived at `now`. Keys and bodies share its memory where they can.
pub fn parse_publish(request: &Bytes, now: Timestamp) -> Result<PublishBody> {
    let document =
        Json::document(request)?.ok_or_else(|| Error::invalid(format!("the request is empty; send {A_MESSAGE}")))?;
    Ok(PublishBody { submission: read_messages(request, document, now)?, is_array: document.is_array() })
}

/// Reads one message, or an array of at least one.
pub(super) fn read_messages(request: &Bytes, document: Json<'_>, now: Timestamp) -> Result<Submission> {
    let (is_array, mut submission) = (document.is_array(), Submission::default());
    document.one_or_many(|value| {
        let index = submission.messages().len();
        let read = if value.is_object() { read_message(request, value, now) } else { Err(value.not(A_MESSAGE)) };
        read.and_then(|(message, partition)| submission.push(message, partition))
            .map_err(|error| if is_array { error.within(format_args!("message {index}")) } else { error })
    })?;
    if submission.messages().is_empty() {
        return Err(Error::invalid("the array is empty; send at least one message"));
    }
    Ok(submission)
}

fn read_message(request: &Bytes, object: Json<'_>, now: Timestamp) -> Result<(Message, Option<u32>)> {
    let [key, key_base64, body, body_base64, headers, id, partition, priority, timestamp, delay, ttl] =
        object.fields(FIELDS)?;
    let mut message = read_content(request, [key, key_base64, body, body_base64, headers, id, priority, timestamp])?;
    message.schedule(now, delay.read(Json::duration)?, ttl.read(Json::duration)?)?;
    Ok((message, partition.read(Json::count)?))
}

/// Reads the fields that a message has both when it is published and when it is read.
pub(super) fn read_content(request: &Bytes, fields: [Field<'_>; 8]) -> Result<Message> {
    let [key, key_base64, body, body_base64, headers, id, priority, timestamp] = fields;
    let binary_body = binary_instead_of(body, body_base64)?;
    if body.value.is_none() && binary_body.is_none() {
        return Err(Error::invalid("`body` is missing; a tombstone says \"body\": null"));
    }
    let mut message = Message {
        key: binary_instead_of(key, key_base64)?.or(key.read(|key| text_bytes(request, key))?),
        body: binary_body.or(body.read(|body| read_body(request, body))?),
        timestamp: timestamp.read(|time| time.text()?.parse())?,
        ..Message::default()
    };
    headers.read(|headers| read_headers(request, headers, &mut message))?;
    message.id = id.read(|id| id.text().map(Cow::into_owned))?.or(message.id);
    let priority = priority.read(Json::count::<u64>)?.map(|priority| priority.try_into().unwrap_or(u8::MAX));
    message.priority = priority.or(message.priority);
    Ok(message)
}

fn binary_instead_of(text: Field<'_>, binary: Field<'_>) -> Result<Option<Bytes>> {
    let bytes = binary.read(base64_bytes)?;
    if bytes.is_some() && text.value.is_some_and(|text| !text.is_null()) {
        return Err(Error::invalid(format!("give `{}` or `{}`, not both", text.name, binary.name)));
    }
    Ok(bytes)
}

fn read_body(request: &Bytes, body: Json<'_>) -> Result<Bytes> {
    if body.is_string() {
        return text_bytes(request, body);
    }
    if body.depth() > limits::JSON_DEPTH {
        let limit = limits::JSON_DEPTH;
        return Err(Error::invalid(format!("it is nested more than {limit} levels deep; send it as a string")));
    }
    Ok(request.slice_ref(body.0.as_bytes()))
}

fn read_headers(request: &Bytes, headers: Json<'_>, message: &mut Message) -> Result<()> {
    // An array repeats its name for each value, so a small request can stand for a huge message.
    let mut names_bytes = 0;
    headers.entries(|name, values| {
        values.one_or_many(|value| {
            names_bytes += name.len();
            if names_bytes > limits::MESSAGE_BYTES {
                let limit = format_size(limits::MESSAGE_BYTES as u64);
                return Err(Error::too_large(format!("the names alone are over a message's limit of {limit}")));
            }
            message.add_header(name, header_value(request, value).map_err(|error| error.within(quoted(name)))?)?;
            if message.headers.len() > limits::MESSAGE_HEADERS { Err(too_many_headers()) } else { Ok(()) }
        })
    })
}

fn header_value(request: &Bytes, value: Json<'_>) -> Result<Option<Bytes>> {
    if value.is_null() {
        Ok(None)
    } else if value.is_object() {
        let [base64] = value.fields(["base64"])?;
        base64.read(base64_bytes)?.map(Some).ok_or_else(|| Error::invalid("`base64` is missing"))
    } else {
        text_bytes(request, value).map(Some)
    }
}

fn text_bytes(request: &Bytes, string: Json<'_>) -> Result<Bytes> {
    Ok(match string.text()? {
        Cow::Borrowed(text) => request.slice_ref(text.as_bytes()),
        Cow::Owned(text) => text.into(),
    })
}

fn base64_bytes(string: Json<'_>) -> Result<Bytes> {
    let decoded = BASE64.decode(string.text()?.as_bytes());
    decoded.map(Bytes::from).map_err(|error| Error::invalid(format!("it is not standard base64: {error}")))
}
