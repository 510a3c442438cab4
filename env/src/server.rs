//! A role's one port: its own routes, plus `/healthz`, `/readyz`, `/metrics` and the gRPC health service.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use futures::future::BoxFuture;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use prometheus_client::registry::Registry;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::server::NamedService;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::lifecycle::Lifecycle;
use crate::network::{Connection, Listener};
use crate::rpc;

/// How long calls under way may take to finish once the server closes.
const CLOSE_GRACE: Duration = Duration::from_millis(500);

/// A failed accept, for example for lack of file descriptors, would otherwise be retried in a busy loop.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// What a role serves.
pub struct Server {
    router: Router,
    services: Vec<&'static str>,
    lifecycle: Lifecycle,
}

impl Server {
    /// A server with the routes that every role has.
    pub fn new(lifecycle: &Lifecycle, metrics: Registry) -> Self {
        let (metrics, state) = (Arc::new(metrics), lifecycle.clone());
        let router = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(move || std::future::ready(readiness(&state))))
            .route("/metrics", get(move || std::future::ready(exposition(&metrics))));
        Self { router, services: vec![""], lifecycle: lifecycle.clone() }
    }

    /// Adds a gRPC service.
    pub fn grpc<S>(mut self, service: S) -> Self
    where
        S: tower::Service<axum::extract::Request, Error = std::convert::Infallible> + NamedService,
        S: Clone + Send + Sync + 'static,
        S::Response: axum::response::IntoResponse,
        S::Future: Send + 'static,
    {
        self.router = self.router.route_service(&format!("/{}/{{*method}}", S::NAME), service);
        self.services.push(S::NAME);
        self
    }

    /// Adds plain HTTP routes.
    pub fn http(mut self, routes: Router) -> Self {
        self.router = self.router.merge(routes);
        self
    }

    /// Serves HTTP/1.1 and HTTP/2 until `close` completes, then lets calls under way finish for a moment.
    /// Dropping the future cuts every connection at once.
    pub async fn serve(self, listener: Box<dyn Listener>, close: impl Future<Output = ()>) {
        let (health, health_service) = tonic_health::server::health_reporter();
        let Self { router, services, lifecycle } = self.grpc(health_service);
        let _health = crate::spawn(report_health(health, services, lifecycle));

        let closing = CancellationToken::new();
        let mut connections = JoinSet::new();
        let mut close = std::pin::pin!(close);
        loop {
            tokio::select! {
                () = &mut close => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok(connection) => drop(connections.spawn(converse(connection, router.clone(), closing.clone()))),
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
        drop(listener);
        closing.cancel();
        drop(tokio::time::timeout(CLOSE_GRACE, connections.join_all()).await);
    }
}

// Boxed, because the compiler cannot prove the bare future `Send` for a connection that is a trait object.
fn converse(connection: impl Connection, router: Router, closing: CancellationToken) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new());
        builder
            .http2()
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .initial_stream_window_size(rpc::STREAM_WINDOW_BYTES)
            .initial_connection_window_size(rpc::CONNECTION_WINDOW_BYTES)
            .max_frame_size(rpc::FRAME_BYTES)
            .max_concurrent_streams(16_384)
            .keep_alive_interval(rpc::PING_INTERVAL)
            .keep_alive_timeout(rpc::PING_TIMEOUT);
        let mut serving =
            std::pin::pin!(builder.serve_connection(TokioIo::new(connection), TowerToHyperService::new(router)));
        let ended = match closing.run_until_cancelled(serving.as_mut()).await {
            Some(ended) => ended,
            None => {
                serving.as_mut().graceful_shutdown();
                serving.await
            }
        };
        if let Err(error) = ended {
            tracing::debug!(%error, "a connection broke");
        }
    })
}

async fn report_health(health: HealthReporter, services: Vec<&'static str>, lifecycle: Lifecycle) {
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

fn exposition(metrics: &Registry) -> impl axum::response::IntoResponse + use<> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, metrics).expect("writing to a string cannot fail");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
