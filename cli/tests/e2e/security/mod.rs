//! Tokens, TLS, and the limits that keep clients from hurting each other.

mod exposure;
mod limits;
mod logins;
mod rights;
mod signatures;
pub(crate) mod tls;
mod transactions;
mod walk;

use std::fmt::Display;
use std::process::Command;

use serde_json::json;
use tidelog_client::{Client, ClientOptions};

use crate::harness::{Cluster, Reply, request_with, run};
use crate::steps::cli;

pub(crate) const ADMIN: &str = "the-first-admin-token-of-this-test";

/// It has the form of a token that a broker has made.
pub(crate) const WRONG: &str = "tidelog_0000000000000000000000000000000000000000000";

/// `tidelog dev` with tokens and no TLS, so that plain tools can talk to it.
pub(crate) struct Secured(pub(crate) Cluster);

impl Secured {
    pub(crate) fn start() -> Self {
        let cluster = Cluster::plan_dev();
        let file = cluster.sandbox.write("admin.token", format!("{ADMIN}\n"));
        let key = cluster.sandbox.write("signing.key", "the-signing-key-of-this-test\n");
        Self(
            cluster
                .with_flag("dev", "--admin-token-file", &file)
                .with_flag("dev", "--signing-key-file", &key)
                .started(),
        )
    }

    /// With the topic `orders`, which has a message, the group `billing` and the subscription `mail`.
    pub(crate) fn with_orders() -> Self {
        let secured = Self::start();
        secured.send(ADMIN, "POST /v1/topics/orders/messages", json!({"key": "order-7", "body": "paid"})).json(201);
        secured.send(ADMIN, "PUT /v1/topics/orders/partitions/0/offsets/billing", json!({"committed": 0})).json(204);
        secured.send(ADMIN, "PUT /v1/topics/orders/subscriptions/mail", "").json(201);
        secured
    }

    pub(crate) fn address(&self) -> &str {
        &self.0.broker().address
    }

    /// `request` is a method and a path. An empty token is none.
    #[track_caller]
    pub(crate) fn send(&self, token: &str, request: &str, body: impl Display) -> Reply {
        let ((method, path), bearer) = (request.split_once(' ').unwrap(), format!("Bearer {token}"));
        let headers = &[("authorization", bearer.as_str())][..usize::from(!token.is_empty())];
        request_with(self.address(), method, path, headers, body.to_string().as_bytes()).unwrap()
    }

    pub(crate) fn cli(&self, token: &str, arguments: &str) -> Command {
        let mut command = cli(&self.0, arguments);
        command.env("TIDELOG_TOKEN", token);
        command
    }

    /// Makes a token from a name and flags, and returns its secret.
    #[track_caller]
    pub(crate) fn token(&self, arguments: &str) -> String {
        run(&mut self.cli(ADMIN, &format!("token create {arguments}"))).success().text().trim().to_owned()
    }

    async fn client(&self, token: &str) -> Client {
        Client::connect_with([self.address()], ClientOptions::default().token(token.parse().unwrap())).await.unwrap()
    }

    /// All that there is to know about what [`Secured::with_orders`] has made.
    pub(crate) fn state(&self) -> [String; 4] {
        let paths = ["topics/orders", "groups", "topics/orders/subscriptions/mail/peek", "tokens"];
        paths.map(|path| {
            let mut state = self.send(ADMIN, &format!("GET /v1/{path}"), "").json(200);
            // Rates change by themselves.
            state.as_object_mut().unwrap().retain(|name, _| !name.ends_with("_per_second"));
            state.to_string()
        })
    }
}
