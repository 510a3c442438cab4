//! Every request to the main port passes here first. It goes on with a [`Caller`] among its extensions, or not at all.
//! One for the SQS API goes to that door, since its signature can be checked only once its body has been read.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;
use http_body_util::BodyExt;
use tidelog_broker_doors::Uploads;
use tidelog_broker_engine::Engine;
use tidelog_broker_engine::access::{Caller, rules};
use tidelog_broker_grpc as grpc;
use tidelog_broker_rest as rest;
use tidelog_broker_sqs as sqs;
use tidelog_node::server::Remote;
use tidelog_proto::access::Secret;
use tidelog_proto::units::quoted;
use tidelog_proto::{Error, ErrorCode, Result};

use crate::{Access, BrokerConfig, console};

pub(super) async fn pass(
    State((engine, uploads)): State<(Arc<Engine>, Uploads)>,
    request: Request,
    next: Next,
) -> Response {
    let (mut head, body) = request.into_parts();
    if sqs::is_call(&head) {
        return match check_origin(&engine, &head, false) {
            Ok(()) => Box::pin(sqs::serve(&engine, &uploads, head, body)).await,
            Err(error) => sqs::refuse(&engine, &head, body, error),
        };
    }
    let caller = match caller(&engine, &head).await {
        Ok(Some(caller)) => caller,
        Ok(None) => return next.run(Request::from_parts(head, body)).await,
        Err(error) if grpc::is_call(&head.headers) => return tonic::Status::from(error).into_http(),
        Err(error) => return rest::refuse(Request::from_parts(head, body), error),
    };
    let metered = caller.token().is_some_and(|token| token.settings.max_bytes > 0).then(|| caller.clone());
    head.extensions.insert(caller);
    let response = next.run(Request::from_parts(head, body)).await;
    let Some(caller) = metered else { return response };
    response.map(|body| {
        Body::new(body.inspect_frame(move |frame| _ = frame.data_ref().map(|data| caller.count_bytes(data.len()))))
    })
}

/// `None` for the console's own files, which hold no data.
async fn caller(engine @ Engine { authenticator, .. }: &Engine, head: &Parts) -> Result<Option<Caller>> {
    let is_console = console::serves(head.uri.path());
    check_origin(engine, head, is_console)?;
    if is_console {
        return Ok(None);
    }
    let remote = head.extensions.get::<Remote>().expect("the server tells of every request");
    let mut caller = match authenticator.without_token(remote) {
        Some(caller) => caller,
        None if head.headers.contains_key(AUTHORIZATION) => authenticator.with_token(remote, bearer(head)).await?,
        None => match authenticator.with_certificate(remote).await {
            Some(certified) => certified?,
            None => authenticator.with_token(remote, bearer(head)).await?,
        },
    };
    caller.memory = head.extensions.get().cloned().expect("the server gives one to every request");
    caller.pace_request(false).await?;
    if head.uri.path() == "/metrics" {
        caller.require(rules::MONITOR.on(""))?;
    }
    Ok(Some(caller))
}

fn bearer(head: &Parts) -> Result<Secret> {
    let given = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    match given {
        Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => secret.parse(),
        _ => Err(Error::invalid("this broker needs a token: send `Authorization: Bearer TOKEN`, or set TIDELOG_TOKEN")),
    }
}

/// A browser lends its place in the network and its certificate to any page that it shows. No page has a token.
fn check_origin(Engine { config, authenticator, .. }: &Engine, head: &Parts, is_console: bool) -> Result<()> {
    let header = |name: &str| head.headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    let called = head.uri.authority().map(Authority::as_str).or_else(|| header(HOST.as_str()));
    let is_own = |origin: &str| origin.split_once("://").map(|(_, authority)| authority) == called;
    // A page may link to the console. Its images and scripts send no `Origin`.
    let is_from_elsewhere = !is_console && matches!(header("sec-fetch-site"), Some("cross-site" | "same-site"));
    let has_certificate = head.extensions.get::<Remote>().is_some_and(|remote| remote.certificate.is_some());
    let why = match (&config.access, called) {
        (Access::Tokens(_), _) if !has_certificate || head.headers.contains_key(AUTHORIZATION) => return Ok(()),
        (Access::Loopback, Some(called)) if !is_this_host(config, called) => {
            format!("is not called {}; use localhost, or name that host in --advertise-client", quoted(called))
        }
        _ if is_from_elsewhere || !header(ORIGIN.as_str()).is_none_or(is_own) => {
            "serves no web page of another origin".to_owned()
        }
        _ => return Ok(()),
    };
    authenticator.count_refusal("foreign");
    let since = if matches!(config.access, Access::Tokens(_)) { "was shown no token" } else { "checks no tokens" };
    Err(Error::new(ErrorCode::PermissionDenied, format!("this broker {since}, and {why}")))
}

fn is_this_host(config: &BrokerConfig, called: &str) -> bool {
    let host_of = |address: &str| Some(address.parse::<Authority>().ok()?.host().to_ascii_lowercase());
    host_of(called).is_some_and(|host| {
        host == "localhost"
            || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
            || [&config.advertise, &config.advertise_client].iter().any(|own| host_of(own).as_ref() == Some(&host))
    })
}
