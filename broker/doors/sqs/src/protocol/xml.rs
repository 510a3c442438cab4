//! The query protocol's answers. A list or a map has no element of its own: each item stands by itself.

use quick_xml::escape::escape;
use serde_json::{Value, json};
use uuid::Uuid;

const NAMESPACE: &str = "http://queue.amazonaws.com/doc/2012-11-05/";

/// Whether XML can hold a character at all. That is also what SQS allows in a message.
pub(crate) fn is_allowed(character: char) -> bool {
    matches!(character, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}

pub(crate) fn result(action: &str, result: &Value, request_id: Uuid) -> String {
    let mut document = Document { action, text: String::new() };
    if !result.is_null() {
        document.element(&format!("{action}Result"), result);
    }
    document.element("ResponseMetadata", &json!({ "RequestId": request_id.to_string() }));
    document.within(&format!("{action}Response"))
}

pub(super) fn error(party: &str, code: &str, message: &str, request_id: Uuid) -> String {
    let mut document = Document { action: "", text: String::new() };
    document.element("Error", &json!({ "Type": party, "Code": code, "Message": message }));
    document.element("RequestId", &request_id.to_string().into());
    document.within("ErrorResponse")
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
        let (item, key) = match name {
            "Attributes" => ("Attribute".to_owned(), "Name"),
            "MessageAttributes" => ("MessageAttribute".to_owned(), "Name"),
            "Tags" => ("Tag".to_owned(), "Key"),
            "Messages" => ("Message".to_owned(), ""),
            "QueueUrls" | "queueUrls" => ("QueueUrl".to_owned(), ""),
            "Successful" | "Results" => (format!("{}ResultEntry", self.action), ""),
            "Failed" => ("BatchResultErrorEntry".to_owned(), ""),
            _ => return self.element(name, value),
        };
        value.as_array().into_iter().flatten().for_each(|value| self.element(&item, value));
        for (its, value) in value.as_object().into_iter().flatten() {
            self.element(&item, &json!({ key: its, "Value": value }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_callers_have_written_stays_text() {
        let tags = json!({"Tags": {"<a>": "]]>&\r\n\u{0}"}});
        let written = result("ListQueueTags", &tags, Uuid::nil());
        let expected = "<Tag><Key>&lt;a&gt;</Key><Value>]]&gt;&amp;&#xD;\n\u{fffd}</Value></Tag></ListQueueTagsResult>";
        assert!(written.contains(expected), "{written}");
    }
}
