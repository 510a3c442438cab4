//! One route: its handler, the rule that guards it, and what the OpenAPI description says of it. None can be had
//! without the others.

use std::collections::BTreeMap;

use axum::handler::Handler;
use axum::middleware::{Next, from_fn};
use axum::routing::{MethodRouter, on};
use axum::{Extension, Router};
use http::Method;
use tidelog_broker_doors::Uploads;
use tidelog_broker_engine::access::rules::Rule;
use tidelog_broker_engine::access::{Caller, Need, Use};

use super::request::{Path, Query, without_fields};
use super::{Failure, Rest, refuse};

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

    pub(super) fn add_to(self, router: Router<Rest>, uploads: &Uploads) -> Router<Rest> {
        let (rule, takes_query, uploads) = (self.rule, !self.query.is_empty(), uploads.clone());
        // Whoever sends `dry_run` to a route that would not look at it must not have the real thing done.
        let refuses_fields = self.body.is_none() && self.method != Method::GET;
        let guard = move |Extension(caller), Path(names), query: Query, request, next: Next| {
            let uploads = uploads.clone();
            async move {
                let no_query = || if takes_query { Ok(()) } else { query.parameters([]).map(drop) };
                if let Err(error) = precheck(rule, caller, names).await.and_then(|()| no_query()) {
                    return Ok(refuse(request, error));
                }
                let request = if refuses_fields { without_fields(&uploads, request).await? } else { request };
                Ok::<_, Failure>(next.run(request).await)
            }
        };
        router.route(&self.path, self.handler.route_layer(from_fn(guard)))
    }
}

/// Refuses, before its body is read, a request that its service would refuse. The names come from the path.
async fn precheck(rule: Rule, caller: Caller, names: BTreeMap<String, String>) -> tidelog_proto::Result<()> {
    let need = match rule {
        Rule::Token | Rule::Cluster(_) => rule.on(names.values().next().map_or("", String::as_str)),
        Rule::Topic(_) => rule.on(&names["topic"]),
        Rule::Subscription(_) => rule.on_subscription(&names["topic"], &names["subscription"]),
        // The path has a transaction, and only its coordinator knows the transactional id.
        Rule::Transaction(_) => Need::Token,
        Rule::Group(_) => rule.on(&names["group"]),
    };
    caller.precheck(need)?;
    if need.purpose() == Some(Use::Publish) { caller.pace_bytes(0, false).await } else { Ok(()) }
}
