//! What the workloads need of a broker, and each broker's client made to fit.

mod jetstream;
mod quorum;
mod streams;
mod tidelog;
mod unconfirmed;

use std::sync::Arc;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use clap::ValueEnum;
use futures::future::BoxFuture;

use crate::Cli;

const COPIES: usize = 3;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum SystemName {
    Tidelog,
    Quorum,
    Streams,
    Jetstream,
}

impl SystemName {
    /// A client for the topic, queue or stream that `cli` names, which need not exist yet.
    pub(crate) async fn connect(self, cli: &Cli) -> anyhow::Result<Arc<dyn System>> {
        let (servers, name) = (cli.servers.clone(), cli.name.clone());
        ensure!(cli.partitions == 1 || matches!(self, Self::Tidelog), "this system has no partitions");
        Ok(match self {
            Self::Tidelog => Arc::new(tidelog::Tidelog::connect(cli).await?),
            Self::Quorum => Arc::new(quorum::Quorum { server: servers[0].clone(), name }),
            Self::Streams => Arc::new(streams::Streams { servers, name }),
            Self::Jetstream => Arc::new(jetstream::JetStream::connect(servers, name).await?),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Purpose {
    /// Readers leave no trace, where the broker allows that.
    Log,
    /// A worker acks each message.
    Queue,
}

/// All in messages. Each system's are the best that were found for it, by trying the flags of the same names.
#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    pub(crate) batch: u64,
    pub(crate) window: u64,
    pub(crate) prefetch: u16,
}

/// Ends well once the broker has confirmed all messages of a batch.
pub(crate) type Confirmation = BoxFuture<'static, anyhow::Result<()>>;

/// Is shown each body that is read.
pub(crate) type Visitor<'a> = &'a mut (dyn FnMut(&[u8]) -> anyhow::Result<()> + Send);

/// One topic, one queue or one stream.
#[async_trait]
pub(crate) trait System: Send + Sync {
    fn tuning(&self, body_bytes: u64) -> Tuning;

    /// Creates it with three copies, and returns the address of the server that leads it.
    async fn create(&self, purpose: Purpose) -> anyhow::Result<String>;

    async fn delete(&self) -> anyhow::Result<()>;

    async fn publisher(&self) -> anyhow::Result<Box<dyn Publisher>>;

    /// Reads from the first message on.
    async fn reader(&self, purpose: Purpose, prefetch: u16) -> anyhow::Result<Box<dyn Reader>>;
}

#[async_trait]
pub(crate) trait Publisher: Send {
    async fn send(&mut self, bodies: Vec<Bytes>) -> anyhow::Result<Confirmation>;
}

#[async_trait]
pub(crate) trait Reader: Send {
    /// Waits for at least one message. It is safe to cancel while it waits.
    async fn read_some(&mut self, visit: Visitor<'_>) -> anyhow::Result<()>;

    /// Waits until the broker has stored all acks, where it can tell.
    async fn finish(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}

fn host_and_port(server: &str) -> anyhow::Result<(&str, u16)> {
    let parsed = server.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    parsed.with_context(|| format!("{server:?} is not HOST:PORT"))
}
