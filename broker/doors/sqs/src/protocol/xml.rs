//! The query protocol's answers. A list or a map has no element of its own: each item stands by itself.

use quick_xml::escape::escape;
use serde_json::{Map, Value, json};
use uuid::Uuid;

const NAMESPACE: &str = "http://queue.amazonaws.com/doc/2012-11-05/";

/// Whether XML can hold a character at all. That is also what SQS allows in a message.
pub(crate) fn is_allowed(character: char) -> bool {
    matches!(character, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}

/// The whole answer to a request that names no action.
pub(super) const UNKNOWN_OPERATION: &str = "<UnknownOperationException/>";

pub(crate) fn result(action: &str, result: &Value, request_id: Uuid) -> String {
    let mut document = Document { action, text: String::new() };
    if !result.is_null() {
        document.element(&format!("{action}Result"), result);
    }
    document.element("ResponseMetadata", &json!({ "RequestId": request_id.to_string() }));
    document.within(&format!("{action}Response"))
}

pub(super) fn error(error: &Value, request_id: Uuid) -> String {
    let mut document = Document { action: "", text: String::new() };
    document.element("Error", error);
    document.element("RequestId", &request_id.to_string().into());
    document.within("ErrorResponse")
}

/// The entries of a result's member, if that is a map.
pub(super) fn entries(name: &str, member: &Value) -> Option<impl Iterator<Item = Value>> {
    let key = match name {
        "Attributes" | "MessageAttributes" => "Name",
        "Tags" => "Key",
        _ => return None,
    };
    Some(member.as_object()?.iter().map(move |(its, value)| json!({ key: its, "Value": value })))
}

struct Document<'a> {
    action: &'a str,
    text: String,
}

impl Document<'_> {
    fn within(self, root: &str) -> String {
        format!("<?xml version=\"1.0\"?><{root} xmlns=\"{NAMESPACE}\">{}</{root}>", self.text)
    }

    fn element(&mut self, name: &str, value: &Value) {
        if value.as_object().is_some_and(Map::is_empty) {
            return self.text.extend(["<", name, "/>"]);
        }
        self.text.extend(["<", name, ">"]);
        match value {
            Value::Object(members) => members.iter().for_each(|(name, value)| self.member(name, value)),
            // A parser would make a line feed of a bare carriage return.
            Value::String(text) => {
                self.text.push_str(&escape(text).replace('\r', "&#xD;").replace(|it| !is_allowed(it), "\u{fffd}"));
            }
            other => self.text.push_str(&other.to_string()),
        }
        self.text.extend(["</", name, ">"]);
    }

    /// Names of elements come from the door alone. What callers name is text in an entry of a map.
    fn member(&mut self, name: &str, value: &Value) {
        let item = match name {
            "Attributes" | "MessageAttributes" | "Tags" | "Messages" => name.trim_end_matches('s').to_owned(),
            "QueueUrls" | "queueUrls" => "QueueUrl".to_owned(),
            "Successful" | "Results" => format!("{}ResultEntry", self.action),
            "Failed" => "BatchResultErrorEntry".to_owned(),
            _ => return self.element(name, value),
        };
        value.as_array().into_iter().flatten().for_each(|value| self.element(&item, value));
        entries(name, value).into_iter().flatten().for_each(|entry| self.element(&item, &entry));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_result_is_an_empty_element() {
        assert!(result("ReceiveMessage", &json!({}), Uuid::nil()).contains("><ReceiveMessageResult/><"));
    }

    #[test]
    fn what_callers_have_written_stays_text() {
        let tags = json!({"Tags": {"<a>": "]]>&\r\n\u{0}"}});
        let written = result("ListQueueTags", &tags, Uuid::nil());
        let expected = "<Tag><Key>&lt;a&gt;</Key><Value>]]&gt;&amp;&#xD;\n\u{fffd}</Value></Tag></ListQueueTagsResult>";
        assert!(written.contains(expected), "{written}");
    }
}
