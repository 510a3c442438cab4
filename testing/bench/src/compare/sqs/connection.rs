//! Unsigned calls in SQS's JSON protocol, on one HTTP/1.1 connection that is kept alive.

use std::time::Duration;

use anyhow::{Context, ensure};
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;

/// A server that says nothing for this long has failed the run.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Connection {
    server: String,
    sender: SendRequest<Full<Bytes>>,
}

impl Connection {
    pub(super) async fn open(server: &str) -> anyhow::Result<Self> {
        let socket = std::net::TcpStream::connect(server).with_context(|| format!("cannot connect to {server}"))?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let (sender, driver) = http1::handshake(TokioIo::new(TcpStream::from_std(socket)?)).await?;
        // If it fails, so does the next call.
        tokio::spawn(driver);
        Ok(Self { server: server.to_owned(), sender })
    }

    /// Nothing is tried again, and any status but 200 is an error.
    pub(super) async fn call<T: DeserializeOwned>(
        &mut self,
        action: &str,
        parameters: &impl Serialize,
    ) -> anyhow::Result<T> {
        let request = Request::post("/")
            .header(HOST, &self.server)
            .header(CONTENT_TYPE, "application/x-amz-json-1.0")
            .header("x-amz-target", format!("AmazonSQS.{action}"))
            .body(Full::from(serde_json::to_vec(parameters)?))?;
        let exchange = async {
            self.sender.ready().await?;
            let (head, body) = self.sender.send_request(request).await?.into_parts();
            let body = body.collect().await?.to_bytes();
            ensure!(head.status == 200, "{}: {}", head.status, String::from_utf8_lossy(&body));
            // The answer to an action without a result may be empty.
            Ok(serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })?)
        };
        let answer = tokio::time::timeout(PATIENCE, exchange).await.context("no answer has come").flatten();
        answer.with_context(|| format!("{action} has failed"))
    }
}
