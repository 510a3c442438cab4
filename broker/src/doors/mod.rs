//! The front doors: gRPC, REST and Kafka, as thin translations onto the broker core.
//!
//! What they share lives here: the [`gate`] finds out who calls, [`uploads`] bounds the memory of requests that are
//! still arriving, [`publishing`] turns messages into batches, and [`fetching`] turns batches into messages. They hold
//! no state that a crash could lose.

mod console;
mod fetching;
mod gate;
mod grpc;
pub(crate) mod kafka;
mod publishing;
pub(crate) mod rest;
mod uploads;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tidelog_env::server::Server;
use tidelog_proto::units::quoted;
use tidelog_proto::{Error, ErrorCode};

pub(crate) use self::uploads::Uploads;
use crate::core::Core;

/// Work on more bytes than this would hold up the other calls of an async thread for over a millisecond.
const INLINE_BYTES: usize = 256 << 10;

/// Adds gRPC, REST and the console to a broker's port.
pub(crate) fn add(server: Server, core: &Core, uploads: &Uploads) -> Server {
    let routes = rest::routes(core, uploads).merge(console::routes()).fallback(unknown_route);
    let gate = axum::middleware::from_fn_with_state(core.clone(), gate::pass);
    grpc::add(server, core, uploads).http(routes).gate(|all| all.layer(gate))
}

async fn unknown_route(request: Request) -> Response {
    let path = quoted(request.uri().path());
    if grpc::is_call(request.headers()) {
        let error = Error::new(ErrorCode::MethodNotAllowed, format!("a broker has no gRPC method {path}"));
        return tonic::Status::from(error).into_http();
    }
    let message = format!("there is no route {path}; /v1/openapi.json describes the REST API");
    rest::Failure(Error::new(ErrorCode::NotFound, message)).into_response()
}

/// Runs `job` at once, or off the async threads if it has many bytes to go through.
async fn compute<T: Send + 'static>(core: &Core, work_bytes: usize, job: impl FnOnce() -> T + Send + 'static) -> T {
    if work_bytes <= INLINE_BYTES { job() } else { core.env().compute(job).await }
}
