//! The commands that talk to a running cluster. Data goes to standard output, and all else to standard error.

mod bench;
mod caution;
mod cluster;
mod consume;
mod deletions;
mod disaster;
mod group;
mod operations;
mod produce;
mod subscription;
mod token;
mod topic;
mod transaction;
mod work;

use std::time::Duration;

use clap::{Args, Subcommand};
use futures::StreamExt;
use tidelog_client::{Acks, Client, Compression, ProducerOptions};
use tidelog_client::{Position, Timestamp};
use tidelog_env::Env;
use tidelog_proto::units::parse_duration;
use tidelog_proto::{check_group_name, check_name};

#[cfg(test)]
pub(crate) use self::work::MESSAGE_VARIABLES;
use crate::credentials::Credentials;
use crate::server::{DEFAULT_LISTEN, parse_address};

const CALLS_AT_ONCE: usize = 16;

#[derive(Subcommand)]
pub(crate) enum ClientCommand {
    /// Create, inspect, change, delete and restore topics
    #[command(after_help = topic::EXAMPLES)]
    Topic(Actions<topic::Action>),
    /// Publish a file or standard input, one message a line
    Produce(produce::Produce),
    /// Print a topic's messages, one body a line
    Consume(consume::Consume),
    /// Inspect, move, redrive and delete consumer groups
    #[command(after_help = group::EXAMPLES)]
    Group(Actions<group::Action>),
    /// Create, inspect, move, redrive and delete subscriptions, which are work queues on a topic
    #[command(after_help = subscription::EXAMPLES)]
    Subscription(Actions<subscription::Action>),
    /// Run a command for each message of a subscription
    Work(work::Work),
    /// List open transactions, and abort one
    #[command(after_help = transaction::EXAMPLES)]
    Transaction(Actions<transaction::Action>),
    /// Inspect the cluster, and drain, decommission or replace its nodes
    #[command(after_help = cluster::EXAMPLES)]
    Cluster(Actions<cluster::Action>),
    /// Create, list and revoke the tokens of a secured cluster
    #[command(after_help = token::EXAMPLES)]
    Token(Actions<token::Action>),
    /// Measure the throughput and latency of publishing, and the speed of a queue
    Bench(bench::Bench),
}

impl ClientCommand {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Topic(command) => command.run().await,
            Self::Produce(command) => command.run().await,
            Self::Consume(command) => command.run().await,
            Self::Group(command) => command.run().await,
            Self::Subscription(command) => command.run().await,
            Self::Work(command) => command.run().await,
            Self::Transaction(command) => command.run().await,
            Self::Cluster(command) => command.run().await,
            Self::Token(command) => command.run().await,
            Self::Bench(command) => command.run().await,
        }
    }
}

// A command that has commands of its own.
#[derive(Args)]
pub(crate) struct Actions<A: Subcommand> {
    #[command(subcommand)]
    action: A,
    #[command(flatten)]
    common: Common,
}

// The flags that every client command has.
#[derive(Args)]
struct Common {
    /// Brokers to contact; one that answers is enough
    #[arg(long, global = true, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_address)]
    #[arg(default_value = DEFAULT_LISTEN, display_order = 100)]
    server: Vec<String>,
    /// Print JSON
    #[arg(long, global = true, display_order = 101)]
    json: bool,
    /// The zone that this runs in; messages are read there, and those without a key are published there
    #[arg(long, global = true, value_name = "ZONE", display_order = 101)]
    client_zone: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
}

impl Common {
    async fn connect(&self) -> anyhow::Result<Client> {
        let options = self.credentials.options()?.zone(self.client_zone.clone().unwrap_or_default());
        Ok(Client::connect_with(&self.server, options).await?)
    }
}

// The flags of the commands that publish.
#[derive(Args)]
struct Publishing {
    /// When a message counts as published: flushed on a majority of its bookies, on one, or merely accepted
    #[arg(long, value_name = "majority|one|none", default_value = "majority")]
    acks: Acks,
    /// How batches are compressed
    #[arg(long, value_name = "none|lz4|zstd", default_value = "none")]
    compression: Compression,
}

impl Publishing {
    fn options(&self) -> ProducerOptions {
        ProducerOptions::default().acks(self.acks).compression(self.compression)
    }
}

/// What descriptions show for this process as a member or a worker.
fn process_label(command: &str) -> String {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    format!("tidelog {command}, process {} on {host}", std::process::id())
}

fn topic_name(text: &str) -> tidelog_proto::Result<String> {
    check_name("topic", text).map(|()| text.to_owned())
}

/// As the brokers read one, or a time before now, such as `-15m`.
fn position(text: &str) -> tidelog_proto::Result<Position> {
    let Some(ago) = text.strip_prefix('-') else { return text.parse() };
    let (now, ago) = (Timestamp::from(Env::real().clock.now()), parse_duration(ago)?.as_millis());
    Ok(Position::Time(Timestamp(now.0.saturating_sub(ago.try_into().unwrap_or(i64::MAX)).max(0))))
}

/// A duration, or `forever`, which is zero to the brokers.
pub(crate) fn retention(text: &str) -> tidelog_proto::Result<Duration> {
    if text == "forever" { Ok(Duration::ZERO) } else { parse_duration(text) }
}

/// Asks about each row of a list, some at a time. One that has gone meanwhile, or may not be looked at, gives `None`.
async fn describe_each<'a, Row, T, F>(rows: &'a [Row], describe: impl Fn(&'a Row) -> F) -> Vec<Option<T>>
where
    F: Future<Output = tidelog_proto::Result<T>>,
{
    futures::stream::iter(rows).map(describe).buffered(CALLS_AT_ONCE).map(Result::ok).collect().await
}

fn group_name(text: &str) -> tidelog_proto::Result<String> {
    check_group_name(text).map(|()| text.to_owned())
}
