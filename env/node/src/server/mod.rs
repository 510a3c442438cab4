//! A role's one port: its own routes, plus `/healthz`, `/readyz`, `/metrics` and the gRPC health service.

mod admission;
mod pool;
mod probes;
mod usage;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::response::IntoResponse;
use axum::routing::get;
use futures::future::{BoxFuture, Either, ready};
use http::Version;
use http::header::CONTENT_TYPE;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use prometheus_client::encoding::text;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;
use tidelog_env::network::{Connection, Listener, Peer};
use tidelog_env::rpc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::server::NamedService;

use tower::{Service, ServiceExt};

use self::admission::Callers;
pub use self::admission::{Admission, Limits, Remote};
use self::pool::Pool;
pub use self::probes::reach;
use self::usage::Usage;
pub use self::usage::{AnswerMemory, Held};
use crate::lifecycle::Lifecycle;

/// How long calls under way may take to finish once the server closes.
const CLOSE_GRACE: Duration = Duration::from_millis(500);

/// How much longer it waits for writes, whose callers could not tell what became of them.
const WRITE_GRACE: Duration = Duration::from_secs(5);

/// How long the head of an HTTP/1.1 request may take to arrive, and so also how long its connection may be idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);

/// How many calls one connection may have under way.
const STREAMS: u32 = 16_384;

/// What a role serves.
pub struct Server {
    router: Router,
    /// The names that the health service knows.
    services: Vec<String>,
    lifecycle: Lifecycle,
    admission: Admission,
    writes: TaskTracker,
    /// The metrics that every role has.
    common: Arc<Mutex<Registry>>,
}

impl Server {
    /// A server with the routes that every role has.
    pub fn new(lifecycle: &Lifecycle, metrics: Registry) -> Self {
        Self::serving(Callers::Nodes, lifecycle, Limits::default(), metrics, || ready(()))
    }

    /// The same with other limits, and with metrics that `refresh` brings up to date when they are asked for.
    pub fn for_clients<Refreshed: Future<Output = ()> + Send + 'static>(
        lifecycle: &Lifecycle,
        limits: Limits,
        metrics: Registry,
        refresh: impl Fn() -> Refreshed + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::serving(Callers::Clients, lifecycle, limits, metrics, refresh)
    }

    fn serving<Refreshed: Future<Output = ()> + Send + 'static>(
        callers: Callers,
        lifecycle: &Lifecycle,
        limits: Limits,
        metrics: Registry,
        refresh: impl Fn() -> Refreshed + Clone + Send + Sync + 'static,
    ) -> Self {
        let mut common = Registry::with_prefix("tidelog");
        common.register("build", "The release", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
        let admission = Admission::new(callers, limits, &mut common);
        let (metrics, common) = (Arc::new(metrics), Arc::new(Mutex::new(common)));
        let shown = common.clone();
        let scrape = move || async move {
            refresh().await;
            exposition([&shown.lock(), &metrics])
        };
        let router = Router::new().route("/metrics", get(scrape));
        Self {
            router,
            services: vec![String::new()],
            lifecycle: lifecycle.clone(),
            admission,
            writes: TaskTracker::new(),
            common,
        }
    }

    /// Has it own up to the address that it advertises, when another node tries to [`reach`] it there.
    pub fn known_as(mut self, address: &str) -> Self {
        self.services.push(probes::name_of(address));
        self
    }

    /// What counts its connections, for a further port to share.
    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Has the server, when it closes, wait for the calls that hold a token of `writes`.
    pub fn finishing(self, writes: &TaskTracker) -> Self {
        Self { writes: writes.clone(), ..self }
    }

    /// Adds a gRPC service for other nodes. Where the port has TLS, nobody else reaches it.
    pub fn grpc<S>(self, service: S) -> Self
    where
        S: Service<Request, Response = http::Response<tonic::body::Body>, Error = Infallible> + NamedService,
        S: Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        let for_nodes = tower::service_fn(move |request: Request| match request.extensions().get() {
            // A browser speaks HTTP/2 only over TLS, so no web page reaches an open node either.
            Some(Remote { peer: Peer::Node | Peer::Unverified, .. }) if request.version() == Version::HTTP_2 => {
                Either::Left(service.clone().oneshot(request))
            }
            _ => {
                let refusal = tonic::Status::permission_denied("only a node of the cluster may call this service");
                Either::Right(ready(Ok(refusal.into_http())))
            }
        });
        self.route(S::NAME, for_nodes)
    }

    /// Adds a gRPC service that anyone reaches, as far as a [`Server::gate`] lets them.
    pub fn public_grpc<S>(self, service: S) -> Self
    where
        S: Service<Request, Response: IntoResponse, Error = Infallible> + NamedService + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        self.route(S::NAME, service)
    }

    fn route<S>(mut self, name: &'static str, service: S) -> Self
    where
        S: Service<Request, Response: IntoResponse, Error = Infallible> + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        self.router = self.router.route_service(&format!("/{name}/{{*method}}"), service);
        self.services.push(name.to_owned());
        self
    }

    /// Adds plain HTTP routes.
    pub fn http(mut self, routes: Router) -> Self {
        self.router = self.router.merge(routes);
        self
    }

    /// Wraps `/metrics` and all that has been added so far. Health checks stay outside.
    pub fn gate(self, wrap: impl FnOnce(Router) -> Router) -> Self {
        Self { router: wrap(self.router), ..self }
    }

    /// Serves HTTP/1.1 and HTTP/2 until `close` completes, then lets calls under way finish for a moment.
    /// Dropping the future cuts every connection at once.
    pub async fn serve(self, listener: Box<dyn Listener>, close: impl Future<Output = ()>) {
        let Self { router, services, lifecycle, admission, writes, common } = self;
        let (probes, _health) = probes::routes(services, &lifecycle);
        let _expiry = listener.certificate_expiry().map(|expiry| show_expiry(expiry, &mut common.lock()));
        let router = router.merge(probes.clone());

        let (closing, mut connections) = (CancellationToken::new(), JoinSet::new());
        let port = Port { router, admission: admission.clone(), pool: Arc::default(), closing: closing.clone() };
        let converse = move |connection, remote| port.clone().converse(connection, remote);
        let turn_away = move |connection| probes::serve_only(probes.clone(), connection);
        tokio::select! {
            () = close => {}
            never = admission.accept_all(&*listener, &mut connections, converse, turn_away) => match never {},
        }
        drop(listener);
        closing.cancel();
        writes.close();
        let (give_up_at, mut all_ended) = (Instant::now() + WRITE_GRACE, pin!(connections.join_all()));
        loop {
            drop(timeout_at(give_up_at, writes.wait()).await);
            // A call that was still on its way in begins its write meanwhile.
            if timeout(CLOSE_GRACE, &mut all_ended).await.is_ok() || writes.is_empty() || Instant::now() >= give_up_at {
                return;
            }
        }
    }
}

/// What all connections share.
#[derive(Clone)]
struct Port {
    router: Router,
    admission: Admission,
    pool: Arc<Pool>,
    closing: CancellationToken,
}

impl Port {
    // Boxed, because the compiler cannot prove the bare future `Send` for a connection that is a trait object.
    fn converse(self, connection: impl Connection, remote: Remote) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let Self { router, admission, pool, closing } = self;
            let (usage, builder) = (Usage::new(pool), http_settings());
            let (calls, is_watched) = (usage.clone(), remote.peer != Peer::Node);
            let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(remote.clone());
                request.extensions_mut().insert(calls.memory());
                let is_probe = request.uri().path().starts_with("/grpc.health.");
                let call = if is_probe { calls.begin_probe() } else { Some(calls.begin_call()) };
                let answering = router.clone().oneshot(request);
                async move {
                    let call = call.ok_or("a connection has too many health checks under way")?;
                    let Ok(response) = answering.await;
                    Ok::<_, &str>(response.map(|body| call.answer(body)))
                }
            });
            let mut serving = pin!(builder.serve_connection(TokioIo::new(connection), service));
            // In a task of its own, so that the connection's many wake-ups do not poll its timers.
            let idle_timeout = admission.limits().idle_timeout;
            let mut verdict = tidelog_env::spawn(async move {
                tokio::select! {
                    () = closing.cancelled() => None,
                    () = usage.idle(idle_timeout), if is_watched => Some("idle"),
                    () = usage.stalled(), if is_watched => Some("unread"),
                }
            });
            let ended = tokio::select! {
                ended = serving.as_mut() => ended,
                cut_for = &mut verdict => {
                    serving.as_mut().graceful_shutdown();
                    if let Ok(Some(reason)) = cut_for {
                        admission.count_cut(reason);
                        timeout(CLOSE_GRACE, serving).await.unwrap_or(Ok(()))
                    } else {
                        // A server that closes has one deadline for all its connections.
                        serving.await
                    }
                }
            };
            if let Err(error) = ended {
                tracing::debug!(%error, "a connection broke");
            }
        })
    }
}

fn http_settings() -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    builder
        .http2()
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .initial_stream_window_size(rpc::STREAM_WINDOW_BYTES)
        .initial_connection_window_size(rpc::CONNECTION_WINDOW_BYTES)
        .max_frame_size(rpc::FRAME_BYTES)
        .max_concurrent_streams(STREAMS)
        // A caller that gives up on many calls while this node is busy must not lose its connection for it.
        .max_pending_accept_reset_streams(STREAMS as usize)
        .keep_alive_interval(rpc::PING_INTERVAL)
        .keep_alive_timeout(rpc::PING_TIMEOUT);
    builder
}

fn show_expiry(mut expiry: tokio::sync::watch::Receiver<i64>, registry: &mut Registry) -> tidelog_env::Task {
    let (gauge, help) = (<Gauge>::default(), "When the first of this node's certificates expires");
    registry.register("certificate_expiry_timestamp_seconds", help, gauge.clone());
    expiry.mark_changed();
    tidelog_env::spawn(async move {
        while expiry.changed().await.is_ok() {
            gauge.set(*expiry.borrow());
        }
    })
}

fn exposition(registries: [&Registry; 2]) -> impl IntoResponse + use<> {
    let mut page = String::new();
    let written = registries.into_iter().try_for_each(|registry| text::encode_registry(&mut page, registry));
    written.and_then(|()| text::encode_eof(&mut page)).expect("writing to a string cannot fail");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], page)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use tidelog_env::Env;

    /// Closes a server as soon as a call has reached it, and returns what the caller gets.
    async fn answer_to_a_slow_write(begins_late: bool) -> String {
        let (writes, called) = (TaskTracker::new(), CancellationToken::new());
        let (tracked, calls) = (writes.clone(), called.clone());
        let write = async move || {
            calls.cancel();
            if begins_late {
                tracked.wait().await;
            }
            let _under_way = tracked.token();
            tokio::time::sleep(2 * CLOSE_GRACE).await;
            "stored"
        };
        let server = Server::new(&Lifecycle::default(), Registry::default())
            .http(Router::new().route("/write", get(write)))
            .finishing(&writes);
        let network = Env::real().network;
        let listener = network.listen("127.0.0.1:0").await.unwrap();
        let mut client = network.connect(&listener.address().to_string()).await.unwrap();
        client.write_all(b"GET /write HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();

        server.serve(listener, called.cancelled()).await;
        let mut answer = String::new();
        client.read_to_string(&mut answer).await.unwrap();
        answer
    }

    #[tokio::test]
    async fn a_server_that_closes_answers_a_slow_write_first() {
        let answer = answer_to_a_slow_write(false).await;
        assert!(answer.ends_with("stored"), "{answer:?}");
    }

    #[tokio::test]
    async fn a_write_that_begins_just_after_the_close_is_answered_too() {
        let answer = answer_to_a_slow_write(true).await;
        assert!(answer.ends_with("stored"), "{answer:?}");
    }
}
