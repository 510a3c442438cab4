//! SQS's two protocols. The JSON protocol's shapes are the door's own. The older query protocol sends a [`form`], which
//! is brought into those shapes, and is answered in [`xml`] that is made from them.

mod fields;
pub(crate) mod form;
pub(crate) mod xml;

use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tidelog_broker_engine::Engine;
use uuid::Uuid;

pub(crate) use self::fields::parameters;
pub(crate) use self::fields::{Blob, List, Map, Number};
use crate::addresses;
use crate::fault::{Code, Fault, Faulty, required, shown};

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Json,
    Query,
}

/// The parameters of an action.
pub(crate) enum Parameters<'a> {
    Json(&'a [u8]),
    Form(Value),
}

impl Protocol {
    pub(crate) fn of(head: &Parts) -> Self {
        if head.headers.contains_key(TARGET) { Self::Json } else { Self::Query }
    }

    /// A request's action, and its parameters.
    pub(crate) fn read<'a>(self, head: &Parts, body: &'a [u8]) -> Faulty<(String, Parameters<'a>)> {
        if self == Self::Json {
            let target = String::from_utf8_lossy(head.headers[TARGET].as_bytes());
            let action = target.strip_prefix("AmazonSQS.").unwrap_or(&target).to_owned();
            return Ok((action, Parameters::Json(if body.is_empty() { b"{}" } else { body })));
        }
        let form = form::read([head.uri.query().unwrap_or_default().as_bytes(), body])?;
        Ok((required("Action", form["Action"].as_str().map(str::to_owned))?, Parameters::Form(form)))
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

/// How one request is answered.
#[derive(Clone, Copy)]
pub(crate) struct Reply {
    protocol: Protocol,
    request_id: Uuid,
}

impl Reply {
    pub(crate) fn to(head: &Parts, engine: &Engine) -> Self {
        let random = &engine.env.random;
        Self { protocol: Protocol::of(head), request_id: Uuid::from_u64_pair(random.next_u64(), random.next_u64()) }
    }

    pub(crate) fn result(self, action: &str, result: Value) -> Response {
        let body = match self.protocol {
            Protocol::Json if result.is_null() => "{}".into(),
            Protocol::Json => serde_json::to_vec(&result).expect("a value is JSON"),
            Protocol::Query => xml::result(action, &result, self.request_id).into(),
        };
        self.response(StatusCode::OK, body)
    }

    pub(crate) fn fault(self, Fault { code, message }: &Fault) -> Response {
        let party = if code.status().is_client_error() { "Sender" } else { "Receiver" };
        if self.protocol == Protocol::Query {
            let message = match code {
                Code::QueueDoesNotExist => "The specified queue does not exist for this wsdl version.",
                _ => message,
            };
            return self.response(code.status(), xml::error(party, code.query_name(), message, self.request_id).into());
        }
        let body = json!({ "__type": format!("com.amazonaws.sqs#{}", code.name()), "message": message });
        let old_code = [("x-amzn-query-error", format!("{};{party}", code.query_name()))];
        (old_code, self.response(code.status(), body.to_string().into())).into_response()
    }

    fn response(self, status: StatusCode, body: Vec<u8>) -> Response {
        let kind = if self.protocol == Protocol::Json { "application/x-amz-json-1.0" } else { "text/xml" };
        (status, [(CONTENT_TYPE, kind)], [("x-amzn-requestid", self.request_id.to_string())], body).into_response()
    }
}
