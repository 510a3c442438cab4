//! Health checks: `/healthz`, `/readyz` and gRPC's. They are answered even when the node takes no more connections,
//! since a node that is merely busy must not be killed for it.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use futures::future::{BoxFuture, ready};
use http::StatusCode;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tidelog_env::Task;
use tidelog_env::network::Connection;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_health::ServingStatus;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::SERVICE_NAME;
use tonic_health::server::HealthReporter;
use tower::ServiceExt;

use crate::lifecycle::Lifecycle;

/// Anyone may call the health service, whose requests hold only the name of a service.
const REQUEST_BYTES: usize = 1 << 10;

/// How long a connection past the limit has for its one request, and again for the answer.
const PATIENCE: Duration = Duration::from_secs(1);

/// The name under which the health service knows the address that a node advertises.
pub(super) fn name_of(address: &str) -> String {
    format!("tidelog.node@{address}")
}

/// Succeeds if `channel` leads to the node that advertises `address`, whether or not that is ready.
pub async fn reach(channel: Channel, address: &str) -> tonic::Result<()> {
    match HealthClient::new(channel).check(HealthCheckRequest { service: name_of(address) }).await {
        Err(status) if status.code() == Code::NotFound => Err(Status::unavailable("another node answers there")),
        answer => answer.map(drop),
    }
}

/// The routes, which tell the truth for as long as the task lives.
pub(super) fn routes(mut services: Vec<String>, lifecycle: &Lifecycle) -> (Router, Task) {
    let ((reporter, service), lifecycle) = (tonic_health::server::health_reporter(), lifecycle.clone());
    services.push(SERVICE_NAME.to_owned());
    let reporting = tidelog_env::spawn(report(reporter, services, lifecycle.clone()));
    let router = Router::new()
        .route_service(&format!("/{SERVICE_NAME}/{{*method}}"), service.max_decoding_message_size(REQUEST_BYTES))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(move || ready(readiness(&lifecycle))));
    (router, reporting)
}

async fn report(health: HealthReporter, services: Vec<String>, lifecycle: Lifecycle) {
    let mut readiness = lifecycle.readiness();
    loop {
        let status = if *readiness.borrow_and_update() { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in &services {
            health.set_service_status(service, status).await;
        }
        if readiness.changed().await.is_err() {
            return;
        }
    }
}

fn readiness(lifecycle: &Lifecycle) -> (StatusCode, &'static str) {
    if lifecycle.is_ready() { (StatusCode::OK, "ready\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
}

/// Answers one request on a connection that is past a limit, and closes it. Any but a health check is told why.
pub(super) fn serve_only(probes: Router, connection: Box<dyn Connection>) -> BoxFuture<'static, ()> {
    let router = probes.fallback(async || (StatusCode::SERVICE_UNAVAILABLE, "this node has too many connections\n"));
    converse_once(router, connection)
}

// Boxed, because the compiler cannot prove the bare future `Send` for a connection that is a trait object.
fn converse_once(router: Router, connection: impl Connection) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let (asked, mut builder) = (CancellationToken::new(), auto::Builder::new(TokioExecutor::new()));
        builder.http2().max_concurrent_streams(1);
        let has_asked = asked.clone();
        let service = hyper::service::service_fn(move |request| {
            has_asked.cancel();
            router.clone().oneshot(request)
        });
        let mut serving = pin!(builder.serve_connection(TokioIo::new(connection), service));
        tokio::select! {
            _ = serving.as_mut() => return,
            _ = timeout(PATIENCE, asked.cancelled()) => serving.as_mut().graceful_shutdown(),
        }
        drop(timeout(PATIENCE, serving).await);
    })
}
