//! A broker's main port, which gRPC, REST, the SQS API and the console share behind one [`gate`].

use std::sync::Arc;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tidelog_broker_doors::Uploads;
use tidelog_broker_engine::Engine;
use tidelog_broker_grpc as grpc;
use tidelog_broker_rest as rest;
use tidelog_node::server::Server;
use tidelog_proto::units::quoted;
use tidelog_proto::{Error, ErrorCode};
use tidelog_schemas::Registry;

use crate::{console, gate};

/// Adds them to a broker's port.
pub(crate) fn add(server: Server, engine: &Arc<Engine>, uploads: &Uploads, schemas: Option<Arc<Registry>>) -> Server {
    let routes = rest::routes(engine, uploads, schemas).merge(console::routes()).fallback(unknown_route);
    let gate = axum::middleware::from_fn_with_state((engine.clone(), uploads.clone()), gate::pass);
    grpc::add(server, engine, uploads).http(routes).gate(|all| all.layer(gate))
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
