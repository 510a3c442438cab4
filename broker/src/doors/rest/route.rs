//! One route: its handler, the rule that guards it, and what the OpenAPI description says of it. None can be had
//! without the others.

use std::collections::BTreeMap;

use axum::extract::Request;
use axum::handler::Handler;
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, on};
use axum::{Extension, Router};
use http::Method;

use super::request::Path;
use super::{Failure, Rest, refuse};
use crate::access::{Caller, Need, Use};

/// What a route needs of its caller. The names come from its path.
#[derive(Clone, Copy)]
pub(super) enum Rule {
    Token,
    Topic(Use),
    Subscription(Use),
    Group(Use),
    /// On a topic and on a group.
    Offset(Use),
    Cluster(Use),
    /// The handler asks for this once it has read from the body what the call is about.
    ClusterByBody(Use),
}

/// A query parameter's name, its JSON type and its meaning.
pub(super) type Parameter = (&'static str, &'static str, &'static str);

pub(super) struct Route {
    pub(super) method: Method,
    pub(super) path: String,
    pub(super) rule: Rule,
    /// In the imperative. Its words are also the operation's id.
    pub(super) summary: &'static str,
    pub(super) query: &'static [Parameter],
    /// The name of the body's schema, and whether a body is required.
    pub(super) body: Option<(&'static str, bool)>,
    /// Each status of success, with the name of its schema if it has a body.
    pub(super) answers: BTreeMap<u16, Option<&'static str>>,
    handler: MethodRouter<Rest>,
}

impl Route {
    /// `request` is a method and a path.
    pub(super) fn new<T: 'static>(
        summary: &'static str,
        request: &str,
        rule: Rule,
        handler: impl Handler<T, Rest>,
    ) -> Self {
        let (method, path) = request.split_once(' ').expect("a route has a method and a path");
        let method: Method = method.parse().expect("a route's method is HTTP's");
        let handler = on(method.clone().try_into().expect("a route's method is HTTP's"), handler);
        Self { method, path: path.to_owned(), rule, summary, query: &[], body: None, answers: BTreeMap::new(), handler }
    }

    pub(super) fn query(self, query: &'static [Parameter]) -> Self {
        Self { query, ..self }
    }

    pub(super) fn takes(self, schema: &'static str) -> Self {
        Self { body: Some((schema, true)), ..self }
    }

    pub(super) fn may_take(self, schema: &'static str) -> Self {
        Self { body: Some((schema, false)), ..self }
    }

    pub(super) fn gives<const N: usize>(mut self, statuses: [u16; N], schema: &'static str) -> Self {
        self.answers.extend(statuses.map(|status| (status, Some(schema))));
        self
    }

    pub(super) fn gives_nothing(mut self) -> Self {
        self.answers.insert(204, None);
        self
    }

    pub(super) fn add_to(self, router: Router<Rest>) -> Router<Rest> {
        let rule = self.rule;
        let guard = move |Extension(caller), Path(names), request, next| guard(rule, caller, names, request, next);
        router.route(&self.path, self.handler.route_layer(from_fn(guard)))
    }
}

async fn guard(rule: Rule, caller: Caller, names: BTreeMap<String, String>, request: Request, next: Next) -> Response {
    let name = |variable: &str| names[variable].as_str();
    let admitted = match rule {
        Rule::Token => caller.admit(Need::Token).await,
        Rule::Topic(done) => caller.admit(Need::Topic(done, name("topic"))).await,
        Rule::Subscription(done) => caller.admit(Need::Subscription(done, name("topic"), name("subscription"))).await,
        Rule::Group(done) => caller.admit(Need::Group(done, name("group"))).await,
        Rule::Offset(done) => caller
            .admit(Need::Topic(done, name("topic")))
            .await
            .and_then(|()| caller.require(Need::Group(done, name("group")))),
        Rule::ClusterByBody(done) if caller.may(Need::Cluster(done, "")) => Ok(()),
        Rule::Cluster(done) | Rule::ClusterByBody(done) => {
            caller.admit(Need::Cluster(done, names.values().next().map_or("", String::as_str))).await
        }
    };
    let paced = match (admitted, rule.purpose()) {
        (Ok(()), Some(Use::Publish | Use::Read)) => caller.pace_bytes(0, false).await,
        (admitted, _) => admitted,
    };
    match paced {
        Err(error) => refuse(request, error),
        Ok(()) if rule.purpose() == Some(Use::Read) => {
            caller.until_revoked(next.run(request)).await.map_err(Failure).into_response()
        }
        Ok(()) => next.run(request).await,
    }
}

impl Rule {
    pub(super) fn purpose(self) -> Option<Use> {
        match self {
            Self::Token => None,
            Self::Topic(done) | Self::Subscription(done) | Self::Group(done) | Self::Offset(done) => Some(done),
            Self::Cluster(done) | Self::ClusterByBody(done) => Some(done),
        }
    }
}
