//! `tidelog relay`: publishes a PostgreSQL outbox, and sets one up, shows it and releases its rows.

use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use tidelog_env::Env;
use tidelog_node::lifecycle::Lifecycle;
use tidelog_proto::units::{format_duration, format_size, parse_duration};
use tidelog_relay::{BodyType, Config, Database, Layout, Mode, Name, Operator, Status};

use crate::credentials::Credentials;
use crate::exit::{Usage, note};
use crate::output::{cell, counted, facts, print, print_json, titled_table};
use crate::process::{STOP_DEADLINE, Signals};
use crate::server::{DEFAULT_LISTEN, SecurityArgs, listen_as, parse_address};

const EXAMPLES: &str = "\
Examples:
  tidelog relay init --postgres postgres://shop@db/shop
  tidelog relay --postgres postgres://shop@db/shop --server broker-1:7650
  tidelog relay status --postgres postgres://shop@db/shop";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct RelayArgs {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    outbox: OutboxArgs,
    /// Brokers to contact; one that answers is enough
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_address)]
    #[arg(default_value = DEFAULT_LISTEN)]
    server: Vec<String>,
    /// Where to serve /healthz, /readyz and /metrics [default: nowhere]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    metrics_listen: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
    /// How often to look for rows without being told of any
    #[arg(long, value_name = "DURATION", value_parser = poll_interval, default_value = "500ms")]
    poll_interval: Duration,
    /// How long PostgreSQL may be out of reach at the start; once it has answered, it is waited for without end
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "3s")]
    wait: Duration,
    #[command(flatten)]
    security: SecurityArgs,
}

#[derive(Subcommand)]
enum Action {
    /// Create the outbox, unless it exists, and what the relay needs beside it
    Init {
        /// Print the SQL, and connect to nothing
        #[arg(long)]
        print: bool,
        /// The type of the body in a new outbox
        #[arg(long, value_name = "TYPE", value_parser = body_type(), default_value = "text")]
        body_type: BodyType,
    },
    /// Show what waits to be published and what is set aside; exits with 1 if a row is refused
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Have the relay try refused rows again, and then the rows behind them
    Retry {
        /// The rows' ids
        #[arg(value_name = "ID", required_unless_present = "all", allow_negative_numbers = true)]
        ids: Vec<i64>,
        /// Every refused row
        #[arg(long, conflicts_with = "ids")]
        all: bool,
    },
    /// Delete refused rows for good, so that the rows behind them are published
    Discard {
        /// The rows' ids
        #[arg(value_name = "ID", required = true, allow_negative_numbers = true)]
        ids: Vec<i64>,
    },
}

// The flags that the relay and its subcommands share.
#[derive(Args)]
struct OutboxArgs {
    /// The database, as postgres://USER:PASSWORD@HOST:PORT/DATABASE; PG* variables fill in what it leaves out
    // A value from a variable or a file becomes the default, and may hold a password.
    #[arg(long, global = true, value_name = "URL", default_value = "", hide_default_value = true)]
    postgres: String,
    /// How new rows are found: by polling, woken by NOTIFY, or by change data capture from logical replication
    #[arg(long, global = true, value_parser = mode(), default_value = "poll")]
    mode: Mode,
    /// The outbox, as TABLE or SCHEMA.TABLE, in its exact case and without SQL's quoting
    #[arg(long, global = true, value_name = "NAME", default_value = "tidelog_outbox")]
    table: String,
    /// Its schema, with which a dot in --table is part of the name [default: by the search path]
    #[arg(long, global = true, value_name = "NAME")]
    schema: Option<Name>,
    /// The column with a row's id: a unique integer that rises
    #[arg(long, global = true, value_name = "NAME", default_value = "id")]
    id_column: Name,
    /// The column with the topic
    #[arg(long, global = true, value_name = "NAME", default_value = "topic")]
    topic_column: Name,
    /// The column with the key
    #[arg(long, global = true, value_name = "NAME", default_value = "key")]
    key_column: Name,
    /// The column with the body
    #[arg(long, global = true, value_name = "NAME", default_value = "body")]
    body_column: Name,
    /// The column with the headers, as a JSON object [default: headers, if there is one]
    #[arg(long, global = true, value_name = "NAME")]
    headers_column: Option<Name>,
}

impl RelayArgs {
    pub(crate) async fn run(mut self) -> anyhow::Result<()> {
        let (env, layout, mode) = (&Env::real(), self.outbox.layout()?, self.outbox.mode);
        let Some(action) = self.action.take() else { return self.relay(env, layout).await };
        let operator = async || anyhow::Ok(Operator::open(env, &self.outbox.database()?, &layout).await?);
        match action {
            Action::Init { print: true, body_type } => print(tidelog_relay::init_sql(&layout, mode, body_type))?,
            Action::Init { print: false, body_type } => {
                let table = tidelog_relay::init(env, &self.outbox.database()?, &layout, mode, body_type).await?;
                note(format_args!("The outbox {table} is ready."));
            }
            Action::Status { json } => show(&operator().await?.status().await?, json)?,
            Action::Retry { ids, all } => {
                let rows = operator().await?.retry((!all).then_some(&ids)).await?;
                note(format_args!("The relay will try {} again.", counted(rows, "row")));
            }
            Action::Discard { ids } => {
                note(format_args!("Discarded {}.", counted(operator().await?.discard(&ids).await?, "row")));
            }
        }
        Ok(())
    }

    async fn relay(self, env: &Env, layout: Layout) -> anyhow::Result<()> {
        let Self { outbox, server: servers, poll_interval, wait, .. } = self;
        let (database, client) = (outbox.database()?, self.credentials.options()?);
        let config = Config { database, layout, mode: outbox.mode, servers, client, poll_interval, wait };
        let listener = match &self.metrics_listen {
            Some(address) => {
                let listener = listen_as(&self.security.env().await?, address, "--metrics-listen").await?;
                self.security.check(listener.address())?;
                Some(listener)
            }
            None => None,
        };
        let (mut signals, lifecycle) = (Signals::catch()?, Lifecycle::default());
        let mut relay = std::pin::pin!(tidelog_relay::run(env, &config, listener, &lifecycle));
        tokio::select! {
            ended = &mut relay => return Ok(ended?),
            () = signals.next() => lifecycle.stop(),
        }
        let stop = tokio::time::timeout(STOP_DEADLINE, relay);
        signals.unless_repeated(async { Ok(stop.await.context("gave up on the last round; no row is lost")??) }).await
    }
}

impl OutboxArgs {
    fn database(&self) -> Result<Database, Usage> {
        Database::parse(&self.postgres, &|name| std::env::var(name).ok()).map_err(|error| Usage(error.to_string()))
    }

    fn layout(&self) -> Result<Layout, Usage> {
        let name = |text: &str| text.parse().map_err(|why| Usage(format!("--table is wrong: {why}")));
        let (schema, table) = match (&self.schema, self.table.split_once('.')) {
            (None, Some((schema, table))) => (Some(name(schema)?), name(table)?),
            (schema, _) => (schema.clone(), name(&self.table)?),
        };
        let [id, topic, key, body] =
            [&self.id_column, &self.topic_column, &self.key_column, &self.body_column].map(Name::clone);
        Ok(Layout { schema, table, id, topic, key, body, headers: self.headers_column.clone() })
    }
}

fn show(status: &Status, json: bool) -> anyhow::Result<()> {
    if json {
        print_json(status)?;
    } else {
        let slot = status
            .slot
            .as_ref()
            .map(|slot| format!("{}, keeps {} of log", slot.name, format_size(slot.retained_bytes)));
        let summary = [
            ("table", status.table.clone()),
            ("outbox id", status.outbox_id.clone()),
            ("relay", status.relay_backend.map_or("none is running".into(), |pid| format!("server process {pid}"))),
            ("slot", cell(slot)),
            ("pending rows", status.pending_rows.to_string()),
            ("refused rows", status.refused_rows.to_string()),
            ("rows behind them", status.waiting_rows.to_string()),
        ];
        print(facts(summary))?;
        if !status.refused.is_empty() {
            let rows = status.refused.iter();
            let rows = rows
                .map(|row| [row.id.to_string(), cell(row.topic.as_ref()), cell(row.key.as_ref()), row.reason.clone()]);
            print(format_args!("\n{}", titled_table(["ID", "TOPIC", "KEY", "REASON"], rows)))?;
        }
    }
    ensure!(
        status.refused_rows == 0,
        "{} cannot be published; fix the cause and run `tidelog relay retry`, or run `tidelog relay discard`",
        counted(status.refused_rows.unsigned_abs(), "row")
    );
    Ok(())
}

fn mode() -> impl TypedValueParser<Value = Mode> {
    one_of(&[("poll", Mode::Poll), ("cdc", Mode::Cdc)])
}

fn body_type() -> impl TypedValueParser<Value = BodyType> {
    one_of(&[
        ("text", BodyType::Text),
        ("json", BodyType::Json),
        ("jsonb", BodyType::Jsonb),
        ("bytea", BodyType::Bytea),
    ])
}

fn one_of<T: Copy + Send + Sync>(choices: &'static [(&str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name))
        .map(|given| choices.iter().find(|(name, _)| *name == given).expect("clap has checked it").1)
}

fn poll_interval(text: &str) -> anyhow::Result<Duration> {
    let (interval, longest) = (parse_duration(text)?, Config::LONGEST_POLL_INTERVAL);
    ensure!((Duration::from_millis(1)..=longest).contains(&interval), "it must be 1ms to {}", format_duration(longest));
    Ok(interval)
}
