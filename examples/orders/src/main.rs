//! A shop, its billing and its mail, each of which may crash at any moment. `README.md` has the tour.

mod billing;
mod database;
mod mail;
mod shop;

use clap::{Parser, Subcommand};
use serde::{Deserialize, Serialize};
use tidelog_client::Client;
use tokio::signal::unix::{SignalKind, signal};

use crate::database::Database;

/// The topic of [`Placed`] events. Their key is the customer.
const TOPIC: &str = "orders";

/// An order has been placed.
#[derive(Serialize, Deserialize)]
struct Placed {
    order: i64,
    customer: i64,
    /// It is the customer's first, second, and so on.
    nth: i64,
    cents: i64,
}

#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    service: Service,
    /// The database, as a URL
    #[arg(long, env = "TIDELOG_POSTGRES", hide_env_values = true)]
    postgres: String,
    /// Brokers, each as HOST:PORT
    #[arg(long, env = "TIDELOG_SERVER", value_delimiter = ',', default_value = "127.0.0.1:7650")]
    server: Vec<String>,
}

#[derive(Subcommand)]
enum Service {
    /// Place orders, and roll every tenth back
    Shop(shop::Shop),
    /// Write one invoice for each order
    Billing {
        /// A name that this process keeps across restarts, so that after a crash it goes on at once
        #[arg(long)]
        instance: Option<String>,
    },
    /// Confirm each order by mail
    Mail,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Cli { service, postgres, server } = Cli::parse();
    let database = Database::new(postgres.parse()?);
    match service {
        Service::Shop(shop) => shop.run(&database).await,
        Service::Billing { instance } => billing::run(&Client::connect(server).await?, database, instance).await,
        Service::Mail => mail::run(&Client::connect(server).await?, database).await,
    }
}

/// Ends at SIGTERM.
async fn stopping() {
    signal(SignalKind::terminate()).expect("SIGTERM can be caught").recv().await;
}
