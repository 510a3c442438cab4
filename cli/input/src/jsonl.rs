//! The `jsonl` format: each line is one JSON value. It is stored as its text, so no number or order of fields changes.
//! And the `messages` format, in which that value describes a whole message.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use tidelog_proto::units::quoted;
use tidelog_proto::{Message, json};

use super::lines::Line;
use super::{BadLine, names};

pub(super) fn message(line: &Line, key_field: Option<&str>) -> Result<Message, BadLine> {
    let text = line.text()?;
    let value: &RawValue = serde_json::from_str(text).map_err(|error| line.bad(malformed(text, &error)))?;
    let mut message = Message::new(line.bytes.slice_ref(value.get().as_bytes()));
    if let Some(field) = key_field {
        message = message.with_key(key(value, field).map_err(|cause| line.bad(cause))?);
    }
    Ok(message)
}

/// The message on a line that `consume --json` has printed, and the partition that it names.
pub(super) fn exported(line: &Line) -> Result<(Message, Option<u32>), BadLine> {
    let text = line.text()?;
    json::parse_exported(&line.bytes.slice_ref(text.as_bytes())).map_err(|refusal| {
        match serde_json::from_str::<&RawValue>(text) {
            Err(error) => line.bad(malformed(text, &error)),
            Ok(_) => line.bad(format_args!("it is not a message as `consume --json` prints it: {}", refusal.message)),
        }
    })
}

fn malformed(text: &str, error: &serde_json::Error) -> String {
    // The parser sees one line, so its own line number would mislead.
    let described = error.to_string();
    let problem = described.rsplit_once(" at line ").map_or(&*described, |(problem, _)| problem);
    let (column, rest) = (error.column(), &text[text.floor_char_boundary(error.column().saturating_sub(1))..]);
    match text.trim() {
        "[" => "it opens an array that spans lines; `jq -c '.[]'` writes each element on a line".to_owned(),
        _ if error.is_eof() => format!("it is not valid JSON: {problem}; `jq -c .` writes each value on one line"),
        _ => format!("it is not valid JSON: {problem} at column {column}, near {}", quoted(rest)),
    }
}

/// A string's contents, or a number or boolean as it is written.
fn key(value: &RawValue, field: &str) -> Result<String, String> {
    let name = || quoted(field);
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(value.get())
        .map_err(|_| format!("it is not a JSON object, so it has no field {} to take the key from", name()))?;
    let key = names::find(fields.keys().map(String::as_str), field)?.and_then(|place| fields.values().nth(place));
    let key = key.ok_or_else(|| format!("it has no field {} to take the key from", name()))?.get();
    match key.as_bytes().first() {
        Some(b'"') => serde_json::from_str(key).map_err(|_| format!("the field {} is not valid Unicode", name())),
        Some(b'{' | b'[' | b'n') => Err(format!("the field {} must be a string or a number to be the key", name())),
        _ => Ok(key.to_owned()),
    }
}
