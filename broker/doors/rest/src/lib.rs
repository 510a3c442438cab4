//! The REST door, which `docs/rest.md` describes. Every answer that has a body is JSON, errors included.

mod decoding;
mod deletions;
mod groups;
mod messages;
mod openapi;
mod operations;
mod request;
mod route;
mod routes;
mod subscriptions;
mod tokens;
mod topics;
mod transactions;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Method, StatusCode};
use serde::Serialize;
use tidelog_broker_doors::Uploads;
use tidelog_broker_engine::Engine;
use tidelog_broker_engine::services::Services;
use tidelog_proto::{Error, ErrorCode, json};
use tidelog_schemas::Registry;

pub use self::openapi::description;

/// What every handler needs.
#[derive(Clone)]
struct Rest {
    engine: Arc<Engine>,
    uploads: Uploads,
    registry: Option<Arc<Registry>>,
}

impl Rest {
    fn services(&self) -> tidelog_proto::Result<&Arc<Services>> {
        self.engine.services()
    }
}

type Answer = Result<Response, Failure>;

/// Every route. A request must come with a [`Caller`](tidelog_broker_engine::access::Caller) among its extensions.
pub fn routes(engine: &Arc<Engine>, uploads: &Uploads, registry: Option<Arc<Registry>>) -> Router {
    let router = routes::all().into_iter().fold(Router::new(), |router, route| route.add_to(router, uploads));
    router.method_not_allowed_fallback(wrong_method).with_state(Rest {
        engine: engine.clone(),
        uploads: uploads.clone(),
        registry,
    })
}

/// Answers a request whose body has not been read.
pub fn refuse(request: Request, error: Error) -> Response {
    let (head, body) = request.into_parts();
    tidelog_broker_doors::leave_unread(&head.headers, body);
    Failure(error).into_response()
}

async fn wrong_method(method: Method) -> Failure {
    let message = format!("this route does not take {method}; the Allow header lists what it takes");
    Failure(Error::new(ErrorCode::MethodNotAllowed, message))
}

/// Ends in a newline, for the sake of whoever reads it in a terminal.
fn answer(status: StatusCode, body: &impl Serialize) -> Response {
    let mut text = serde_json::to_vec(body).expect("answers have only string keys");
    text.push(b'\n');
    (status, [(CONTENT_TYPE, HeaderValue::from_static("application/json"))], text).into_response()
}

fn ok(body: &impl Serialize) -> Answer {
    Ok(answer(StatusCode::OK, body))
}

fn no_content() -> Answer {
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// An error on its way to a REST client.
pub struct Failure(pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        #[derive(Serialize)]
        struct Body<T> {
            error: T,
        }

        let status = StatusCode::from_u16(self.0.code.http_status()).expect("every code has a valid status");
        let mut response = answer(status, &Body { error: json::error(&self.0) });
        // Some HTTP clients resend on their own when they see this header, and a write in doubt is not safe to resend.
        let may_pass = self.0.code.is_transient() || self.0.code == ErrorCode::SubscriptionFull;
        if may_pass && self.0.code != ErrorCode::OutcomeUnknown {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(1));
        }
        if self.0.code == ErrorCode::Unauthenticated {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_that_certainly_did_nothing_is_told_when_to_retry() {
        let answer = |code| {
            let response = Failure(Error::new(code, "why")).into_response();
            (response.status().as_u16(), response.headers().contains_key(RETRY_AFTER))
        };
        let codes = [ErrorCode::Overloaded, ErrorCode::Unavailable, ErrorCode::OutcomeUnknown, ErrorCode::TooLarge];
        assert_eq!(codes.map(answer), [(429, true), (503, true), (503, false), (413, false)]);
    }
}
