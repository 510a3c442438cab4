//! How a client gets into a secured cluster, and where it is.

use std::task::{Context, Poll};

use http::HeaderValue;
use http::header::AUTHORIZATION;
use tidelog_env::tls::Trust;
use tidelog_env::{Env, rpc};
use tidelog_proto::access::Secret;
use tidelog_proto::{Error, Result};
use tonic::body::Body;

/// By default a client uses no TLS and shows no token.
///
/// ```no_run
/// # use tidelog_client::{Client, ClientOptions, Trust};
/// # async fn connect() -> Result<(), Box<dyn std::error::Error>> {
/// let options = ClientOptions::default().tls(Trust::file("ca.crt")?).token(std::env::var("TIDELOG_TOKEN")?.parse()?);
/// let client = Client::connect_with(["broker-1:7650"], options).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct ClientOptions {
    trust: Option<Trust>,
    token: Option<Secret>,
    pub(crate) zone: String,
}

impl ClientOptions {
    /// Uses TLS, and believes the brokers whose certificates these authorities have signed.
    #[must_use]
    pub fn tls(self, trust: Trust) -> Self {
        Self { trust: Some(trust), ..self }
    }

    /// Shows this token with every call.
    #[must_use]
    pub fn token(self, token: Secret) -> Self {
        Self { token: Some(token), ..self }
    }

    /// Names the client's zone, as the nodes' `--zone` does theirs. Consumers and groups' members then read through a
    /// broker there, and messages without a key go to partitions that are owned there, if there are any.
    #[must_use]
    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: zone.into(), ..self }
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.trust.is_some()
    }

    pub(crate) fn channel(&self, env: &Env, address: &str) -> Result<Channel> {
        let env = self.trust.as_ref().map_or_else(|| env.clone(), |trust| env.with_client_tls(trust));
        let connection = rpc::channel(&env, address).map_err(|bad| Error::invalid(bad.to_string()))?;
        let authorization = self.token.as_ref().map(|token| {
            let mut value = HeaderValue::try_from(format!("Bearer {}", token.reveal())).expect("a token is printable");
            value.set_sensitive(true);
            value
        });
        Ok(Channel { connection, authorization })
    }
}

/// A connection whose calls carry the token.
#[derive(Clone)]
pub(crate) struct Channel {
    connection: Connection,
    authorization: Option<HeaderValue>,
}

type Connection = tonic::transport::Channel;
type Request = http::Request<Body>;

impl tower::Service<Request> for Channel {
    type Response = http::Response<Body>;
    type Error = tonic::transport::Error;
    type Future = <Connection as tower::Service<Request>>::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.connection.poll_ready(context)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        request.headers_mut().extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        self.connection.call(request)
    }
}
