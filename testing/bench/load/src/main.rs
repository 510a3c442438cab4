//! `tidelog-load`: runs one workload on one broker, and prints its figures as JSON. `tidelog-bench compare` drives it.
//!
//! The workloads know nothing of any broker, and the `systems` nothing of any workload. So all are measured alike.

mod bodies;
mod systems;
mod workloads;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
use humantime::parse_duration;
use serde_json::{Value, json};

use crate::bodies::Bodies;
use crate::systems::{Purpose, SystemName};
use crate::workloads::Load;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Cli {
    system: SystemName,
    /// Every node's HOST:PORT. A client that cannot find the leader by itself uses the first
    #[arg(long, value_delimiter = ',', required = true)]
    servers: Vec<String>,
    /// Of the topic, queue or stream
    #[arg(long)]
    name: String,
    /// The size of each body
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(16..=65_536))]
    body_bytes: u32,
    /// Of the topic; only Tidelog's may have more than one
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    partitions: u32,
    /// Use TLS with Tidelog, and believe this authority
    #[arg(long, requires = "token")]
    tls_ca: Option<PathBuf>,
    /// The token to show then
    #[arg(long)]
    token: Option<String>,
    /// How long to publish
    #[arg(long, value_parser = parse_duration, default_value = "10s")]
    duration: Duration,
    /// How many messages are handed to the client at once [default: the system's best]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    batch: Option<u64>,
    /// How many messages may be unconfirmed [default: the system's best]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    window: Option<u64>,
    /// How many messages a consumer may hold unacked [default: the system's best]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    prefetch: Option<u16>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create it with three copies, and tell which of the servers leads it
    Create { purpose: Purpose },
    /// Delete it
    Delete,
    /// Publish as fast as it confirms
    Publish,
    /// Read from the start, and check that these many messages are all there
    Read { messages: u64 },
    /// The same as a queue's worker, who acks each message
    Drain { messages: u64 },
    /// Publish as fast as it confirms, while a consumer follows
    Together,
    /// Publish one message at a time
    OneInFlight,
    /// Publish at a fixed rate, and time each message until a consumer has it
    Paced { per_second: u64 },
    /// Publish slowly through a failure, and find the longest gap between confirmations
    Pause,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    // As a task, it runs on the threads that the clients' own tasks wake.
    println!("{}", tokio::spawn(run(Cli::parse())).await??);
    Ok(())
}

async fn run(cli: Cli) -> anyhow::Result<Value> {
    let system = cli.system.connect(&cli).await?;
    let mut tuning = system.tuning(cli.body_bytes.into());
    tuning.batch = cli.batch.unwrap_or(tuning.batch);
    tuning.window = cli.window.unwrap_or(tuning.window);
    tuning.prefetch = cli.prefetch.unwrap_or(tuning.prefetch);
    let load = Load {
        system,
        tuning,
        bodies: Bodies::new(cli.body_bytes as usize),
        duration: cli.duration,
        is_ordered: cli.partitions == 1,
    };
    Ok(match cli.command {
        Command::Create { purpose } => json!({ "leader": load.system.create(purpose).await? }),
        Command::Delete => json!(load.system.delete().await?),
        Command::Publish => json!(load.publish().await?),
        Command::Read { messages } => json!(load.read_back(Purpose::Log, messages).await?),
        Command::Drain { messages } => json!(load.read_back(Purpose::Queue, messages).await?),
        Command::Together => json!(load.together().await?),
        Command::OneInFlight => json!(load.one_in_flight().await?),
        Command::Paced { per_second } => json!(load.paced(per_second).await?),
        Command::Pause => json!(load.pause().await?),
    })
}
