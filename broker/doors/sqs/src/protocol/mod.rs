//! SQS's two protocols. The JSON protocol's shapes are the door's own. The older query protocol sends a [`form`], which
//! is brought into those shapes, and is answered in [`xml`] that is made from them, or in [`negotiated`] JSON.

mod fields;
pub(crate) mod form;
mod negotiated;
pub(crate) mod xml;

use axum::response::{IntoResponse, Response};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::request::Parts;
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tidelog_broker_engine::Engine;
use uuid::Uuid;

pub(crate) use self::fields::parameters;
pub(crate) use self::fields::{Blob, List, Map, Number};
use crate::addresses;
use crate::fault::{Code, Fault, Faulty, shown};

/// Names the action in the JSON protocol.
pub(crate) const TARGET: &str = "x-amz-target";

/// Whether a request to a broker's main port is for this door.
pub fn is_call(head: &Parts) -> bool {
    let names_action = || head.uri.query().is_some_and(|query| query.split('&').any(|it| it.starts_with("Action=")));
    match head.uri.path() {
        "/" => head.method == Method::POST || names_action(),
        path => addresses::name_in_path(path).is_some(),
    }
}

/// The parameters of an action.
pub(crate) enum Parameters<'a> {
    Json(&'a [u8]),
    Form(Value),
}

/// A request's action, and its parameters.
pub(crate) fn read<'a>(head: &Parts, body: &'a [u8]) -> Faulty<(String, Parameters<'a>)> {
    if let Some(target) = head.headers.get(TARGET) {
        let target = String::from_utf8_lossy(target.as_bytes());
        let action = target.strip_prefix("AmazonSQS.").unwrap_or(&target).to_owned();
        return Ok((action, Parameters::Json(if body.is_empty() { b"{}" } else { body })));
    }
    let form = form::read([head.uri.query().unwrap_or_default().as_bytes(), body])?;
    match form["Action"].as_str() {
        None => Err(Code::UnknownOperationException.saying("The request names no action.")),
        // A queue's URL is no endpoint for these.
        Some(action @ ("CreateQueue" | "ListQueues")) if head.uri.path() != "/" => Err(Fault::invalid_action(action)),
        Some(action) => Ok((action.to_owned(), Parameters::Form(form))),
    }
}

impl Parameters<'_> {
    pub(crate) fn read<T: DeserializeOwned>(self) -> Faulty<T> {
        let (read, code) = match self {
            Self::Json(text) => (serde_json::from_slice(text), Code::SerializationException),
            Self::Form(form) => (serde_json::from_value(form), Code::InvalidParameterValueException),
        };
        read.map_err(|error| code.saying(format!("The request is malformed: {}", shown(&error.to_string()))))
    }
}

/// An object of a result. As at AWS, it leaves out what is null or an empty collection.
pub(crate) fn object<const N: usize>(members: [(&str, Value); N]) -> Value {
    let is_there = |(_, value): &(&str, Value)| match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
        _ => true,
    };
    Value::from_iter(members.into_iter().filter(is_there))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Json,
    Xml,
    Negotiated,
}

impl Format {
    fn of(head: &Parts) -> Self {
        match head.headers.get(ACCEPT) {
            _ if head.headers.contains_key(TARGET) => Self::Json,
            Some(accepted) if accepted.as_bytes().starts_with(b"application/json") => Self::Negotiated,
            _ => Self::Xml,
        }
    }

    fn content_type(self) -> &'static str {
        match self {
            Self::Json => "application/x-amz-json-1.0",
            Self::Xml => "text/xml",
            Self::Negotiated => "application/json",
        }
    }
}

/// How one request is answered.
#[derive(Clone, Copy)]
pub(crate) struct Reply {
    format: Format,
    request_id: Uuid,
}

impl Reply {
    pub(crate) fn to(head: &Parts, engine: &Engine) -> Self {
        let random = &engine.env.random;
        Self { format: Format::of(head), request_id: Uuid::from_u64_pair(random.next_u64(), random.next_u64()) }
    }

    pub(crate) fn result(self, action: &str, result: &Value) -> Response {
        let body = match self.format {
            Format::Json if result.is_null() => "{}".to_owned(),
            Format::Json => serde_json::to_string(result).expect("a value is JSON"),
            Format::Xml => xml::result(action, result, self.request_id),
            Format::Negotiated => negotiated::result(action, result, self.request_id),
        };
        self.response(StatusCode::OK, body)
    }

    pub(crate) fn fault(self, Fault { code, message }: &Fault) -> Response {
        let (status, party) = (code.status(), if code.status().is_client_error() { "Sender" } else { "Receiver" });
        let query_error = || {
            let message = match code {
                Code::QueueDoesNotExist => "The specified queue does not exist for this wsdl version.",
                _ => message,
            };
            json!({ "Type": party, "Code": code.query_name(), "Message": message })
        };
        match self.format {
            Format::Json => {
                let body = json!({ "__type": format!("com.amazonaws.sqs#{}", code.name()), "message": message });
                let old_code = [("x-amzn-query-error", format!("{};{party}", code.query_name()))];
                (old_code, self.response(status, body.to_string())).into_response()
            }
            _ if *code == Code::UnknownOperationException => {
                Self { format: Format::Xml, ..self }.response(status, xml::UNKNOWN_OPERATION.to_owned())
            }
            Format::Xml => self.response(status, xml::error(&query_error(), self.request_id)),
            Format::Negotiated => self.response(status, negotiated::error(&query_error(), self.request_id)),
        }
    }

    fn response(self, status: StatusCode, body: String) -> Response {
        let request_id = [("x-amzn-requestid", self.request_id.to_string())];
        (status, [(CONTENT_TYPE, self.format.content_type())], request_id, body).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_form_must_name_an_action_that_its_endpoint_has() {
        let action = |uri: &str| {
            let head = http::Request::get(uri).body(()).unwrap().into_parts().0;
            read(&head, b"").map(|(action, _)| action).map_err(|fault| fault.code)
        };
        assert_eq!(action("/?Action=ListQueues").as_deref(), Ok("ListQueues"));
        assert_eq!(action("/000000000000/jobs?Action=GetQueueUrl").as_deref(), Ok("GetQueueUrl"));
        assert_eq!(action("/000000000000/jobs?Action=ListQueues"), Err(Code::InvalidAction));
        assert_eq!(action("/000000000000/jobs"), Err(Code::UnknownOperationException));
    }
}
