//! The REST door, which `docs/rest.md` describes. Every answer that has a body is JSON, errors included.

mod groups;
mod messages;
mod operations;
mod request;
mod subscriptions;
mod topics;

use axum::Router;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Method, StatusCode};
use serde::Serialize;
use tidelog_proto::wire::v1::Action;
use tidelog_proto::{Error, ErrorCode, json};

use self::request::Query;
use super::uploads::Uploads;
use crate::admin;
use crate::core::Core;

/// What every handler needs.
#[derive(Clone)]
struct Rest {
    core: Core,
    uploads: Uploads,
}

type Answer = Result<Response, Failure>;

pub(super) fn routes(core: &Core, uploads: &Uploads) -> Router {
    Router::new()
        .route("/v1/cluster", get(cluster))
        .route("/v1/cluster/brokers/{broker}/drain", put(operations::drain).delete(operations::drain))
        .route(
            "/v1/cluster/bookies/{bookie}/decommission",
            put(operations::decommission).delete(operations::decommission),
        )
        .route("/v1/cluster/metadata/{member}/replace", post(operations::replace_metadata_node))
        .route("/v1/cluster/topics/{topic}/reopen", post(operations::reopen))
        .route("/v1/groups", get(groups::list))
        .route("/v1/groups/{group}", get(groups::describe).delete(groups::delete))
        .route("/v1/groups/{group}/seek", post(groups::seek))
        .route("/v1/groups/{group}/redrive", post(groups::redrive))
        .route("/v1/topics", get(topics::list))
        .route(
            "/v1/topics/{topic}",
            get(topics::describe).put(topics::create).patch(topics::update).delete(topics::delete),
        )
        .route("/v1/topics/{topic}/offload", post(topics::offload))
        .route("/v1/topics/{topic}/messages", post(messages::publish))
        .route("/v1/topics/{topic}/partitions/{partition}/messages", get(messages::fetch))
        .route("/v1/topics/{topic}/partitions/{partition}/offsets/{group}", get(groups::offset).put(groups::commit))
        .route("/v1/topics/{topic}/subscriptions", get(subscriptions::list))
        .merge(subscription_routes())
        .method_not_allowed_fallback(wrong_method)
        .with_state(Rest { core: core.clone(), uploads: uploads.clone() })
}

fn subscription_routes() -> Router<Rest> {
    use subscriptions::*;

    let routes = [
        ("", get(describe).put(create).patch(update).delete(delete)),
        ("/receive", post(receive)),
        ("/ack", post(settle::<{ Action::Ack as i32 }>)),
        ("/nack", post(settle::<{ Action::Nack as i32 }>)),
        ("/reject", post(settle::<{ Action::Reject as i32 }>)),
        ("/extend", post(settle::<{ Action::Extend as i32 }>)),
        ("/release", post(settle::<{ Action::Release as i32 }>)),
        ("/cancel", post(cancel)),
        ("/seek", post(seek)),
        ("/redrive", post(redrive)),
        ("/purge", post(purge)),
        ("/peek", get(peek)),
        ("/partitions/{partition}/messages/{offset}", get(explain)),
    ];
    let path = |rest| format!("/v1/topics/{{topic}}/subscriptions/{{subscription}}{rest}");
    routes.into_iter().fold(Router::new(), |router, (rest, methods)| router.route(&path(rest), methods))
}

async fn cluster(State(rest): State<Rest>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(StatusCode::OK, &json::cluster(&admin::cluster(&rest.core).await?)))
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

/// An error on its way to a REST client.
pub(super) struct Failure(pub(super) Error);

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
