//! The `jsonl` format: each line is one JSON value. It is stored as its text, so no number or order of fields changes.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use tidelog_client::Message;
use tidelog_proto::units::quoted;

use super::BadLine;
use super::lines::Line;

pub(super) fn message(line: &Line, key_field: Option<&str>) -> Result<(u64, Message), BadLine> {
    let text = line.text()?;
    let value: &RawValue = serde_json::from_str(text).map_err(|error| line.bad(malformed(text, &error)))?;
    let mut message = Message::new(line.bytes.slice_ref(value.get().as_bytes()));
    if let Some(field) = key_field {
        message = message.with_key(key(value, field).map_err(|cause| line.bad(cause))?);
    }
    Ok((line.number, message))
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
    let key = fields.get(field).ok_or_else(|| format!("it has no field {} to take the key from", name()))?.get();
    match key.as_bytes().first() {
        Some(b'"') => serde_json::from_str(key).map_err(|_| format!("the field {} is not valid Unicode", name())),
        Some(b'{' | b'[' | b'n') => Err(format!("the field {} must be a string or a number to be the key", name())),
        _ => Ok(key.to_owned()),
    }
}
