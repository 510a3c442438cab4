//! The SQS door, which `docs/sqs.md` describes.
//!
//! A request in either [`protocol`] has its [`signature`] checked, and becomes a [`Call`] of one of the [`actions`]. Those
//! translate for the engine's services. Errors have the codes and, where callers look at them, the words that AWS gives.

mod actions;
mod addresses;
mod attributes;
mod batch;
mod fault;
#[doc(hidden)]
pub mod fuzzing;
mod identifiers;
mod message;
mod moves;
mod permissions;
mod protocol;
mod queues;
mod receiving;
mod sending;
mod settling;
mod signature;
mod tags;

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::response::Response;
use http::request::Parts;
use tidelog_broker_doors::{Uploads, leave_unread, read_body};
use tidelog_broker_engine::Engine;
use tidelog_broker_engine::access::Caller;
use tidelog_broker_engine::services::Services;
use tidelog_broker_engine::services::sqs::Queue;
use tidelog_node::server::Remote;
use tidelog_proto::{Error, Timestamp};

pub use self::actions::NAMES as ACTIONS;
use self::addresses::Addresses;
use self::fault::{Fault, Faulty};
use self::protocol::Reply;
pub use self::protocol::is_call;
use self::signature::Claim;

/// Room for the largest batch, with each of its characters escaped. Some SDKs write six bytes of JSON for a `"` or a `<`.
const REQUEST_BYTES: usize = 7 * attributes::MESSAGE_BYTES as usize;

/// What an action needs beside its parameters.
struct Call<'a> {
    services: &'a Arc<Services>,
    caller: Caller,
    head: &'a Parts,
    addresses: Addresses<'a>,
    now: Timestamp,
}

impl Call<'_> {
    /// The queue that a request names, or else the one that it was sent to.
    async fn queue(&self, url: Option<&str>) -> Faulty<Queue> {
        let name = url.map(addresses::name_in_url).or_else(|| addresses::name_in_path(self.head.uri.path()));
        Ok(self.services.sqs.find(&self.caller, name.ok_or_else(|| Fault::missing("QueueUrl"))?).await?)
    }

    /// The same, with all that has been done to it through other brokers.
    async fn latest_queue(&self, url: Option<&str>) -> Faulty<Queue> {
        self.services.sqs.catch_up().await;
        self.queue(url).await
    }
}

/// Answers a request for which [`is_call`] holds.
pub async fn serve(engine: &Engine, uploads: &Uploads, head: Parts, body: Body) -> Response {
    let reply = Reply::to(&head, engine);
    carry_out(engine, uploads, &head, body, reply).await.unwrap_or_else(|fault| reply.fault(&fault))
}

/// Answers such a request without reading its body.
pub fn refuse(engine: &Engine, head: &Parts, body: Body, error: Error) -> Response {
    leave_unread(&head.headers, body);
    Reply::to(head, engine).fault(&error.into())
}

async fn carry_out(engine: &Engine, uploads: &Uploads, head: &Parts, body: Body, reply: Reply) -> Faulty<Response> {
    let remote = head.extensions.get::<Remote>().expect("the server tells of every request");
    let now = Timestamp::from(engine.env.clock.now());
    let claim = match Claim::of(&engine.authenticator, remote, head, now).await {
        Ok(claim) => claim,
        Err(fault) => {
            leave_unread(&head.headers, body);
            return Err(fault);
        }
    };
    let (body, _room) = read_body(uploads, (&head.headers, body), REQUEST_BYTES, std::future::pending()).await?;
    let mut caller = claim.verify(head, &body)?;
    caller.memory = head.extensions.get().cloned().expect("the server gives one to every request");
    caller.pace_request(false).await?;

    let (action, parameters) = protocol::read(head, &body)?;
    let call = Call { services: engine.services()?, caller, head, addresses: Addresses::of(head, remote), now };
    let response = reply.result(&action, &actions::perform(&call, &action, parameters).await?);
    call.caller.count_bytes(response.body().size_hint().lower() as usize);
    Ok(response)
}
