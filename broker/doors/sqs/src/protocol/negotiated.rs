//! The query protocol's answers for a caller that asks for JSON by `Accept`. They are nested as those in XML are.

use serde_json::{Value, json};
use uuid::Uuid;

use super::xml;

pub(super) fn result(action: &str, result: &Value, request_id: Uuid) -> String {
    let mut response = json!({ "ResponseMetadata": { "RequestId": request_id.to_string() } });
    if !result.is_null() {
        response[format!("{action}Result")] = reshaped(result);
    }
    json!({ format!("{action}Response"): response }).to_string()
}

pub(super) fn error(error: &Value, request_id: Uuid) -> String {
    json!({ "Error": error, "RequestId": request_id.to_string() }).to_string()
}

/// A map becomes a list of entries, and two lists have names of their own.
fn reshaped(value: &Value) -> Value {
    let member = |(name, value): (&String, &Value)| {
        let renamed = match name.as_str() {
            "Messages" => "messages",
            "QueueUrls" => "queueUrls",
            same => same,
        };
        (renamed.to_owned(), xml::entries(name, value).map_or_else(|| reshaped(value), Iterator::collect))
    };
    match value {
        Value::Object(members) => members.iter().map(member).collect(),
        Value::Array(items) => items.iter().map(reshaped).collect(),
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_is_a_list_of_entries_whatever_callers_have_named_them() {
        let received = json!({"Messages": [{"MessageAttributes": {"Messages": {"DataType": "String"}}}]});
        let answer: Value = serde_json::from_str(&result("A", &received, Uuid::nil())).unwrap();
        let attributes = json!([{"Name": "Messages", "Value": {"DataType": "String"}}]);
        assert_eq!(answer["AResponse"]["AResult"], json!({"messages": [{"MessageAttributes": attributes}]}));
    }
}
