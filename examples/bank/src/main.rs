//! A teller books transfers. Each is a message of the queue `transfers/tellers`, and becomes two postings in `ledger`.
//!
//! Both postings and the ack are one transaction. So however a teller or a node dies, no money is made or lost.

use std::num::NonZeroUsize;

use clap::Parser;
use serde::Deserialize;
use tidelog_client::{Actions, Client, Job, Message, Outcome, WorkerOptions};

const AT_ONCE: NonZeroUsize = NonZeroUsize::new(8).unwrap();

#[derive(Parser)]
struct Arguments {
    /// The addresses of brokers
    #[arg(default_value = "127.0.0.1:7650")]
    servers: Vec<String>,
}

#[derive(Deserialize)]
struct Transfer {
    id: u64,
    from: String,
    to: String,
    cents: u32,
}

async fn book(job: Job) -> Result<Actions, Outcome> {
    let Transfer { id, from, to, cents } = serde_json::from_slice(&job.message.body.unwrap_or_default())
        .map_err(|error| Outcome::reject(error.to_string()))?;
    let posting = |account: String, cents: i64| {
        Message::new(serde_json::json!({"transfer": id, "cents": cents}).to_string()).with_key(account)
    };
    Ok(Actions::default().publish("ledger", [posting(from, -i64::from(cents)), posting(to, cents.into())]))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::connect(Arguments::parse().servers).await?;
    let worker = client.queue("transfers", "tellers")?.worker(WorkerOptions::default()).await?;
    let told_to_stop = async { drop(tokio::signal::ctrl_c().await) };
    Ok(worker.run_in_transactions(AT_ONCE, book, told_to_stop).await?)
}
