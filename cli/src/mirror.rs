//! `tidelog mirror`: copies topics from another Tidelog or from a Kafka.

use std::path::PathBuf;

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use clap::{Args, Subcommand};
use tidelog_client::{Client, ClientOptions, Trust};
use tidelog_env::Env;
use tidelog_mirror::{CutOver, KafkaOptions, Login, Metrics, Mirror, Selection, Source, State, Status};
use tidelog_node::lifecycle::Lifecycle;
use tidelog_node::server::Server;
use tidelog_proto::access::Pattern;
use tidelog_proto::{Error, ErrorCode};

use crate::credentials::{Credentials, read_secret, read_token, trust};
use crate::exit::{Usage, note};
use crate::output::{cell, print, print_json, titled_table};
use crate::process::Signals;
use crate::server::{DEFAULT_LISTEN, SecurityArgs, listen_as, parse_address};

const EXAMPLES: &str = "\
Examples:
  tidelog mirror --from-kafka kafka-1:9092 --topics 'orders,payments.*' --server broker-1:7650
  tidelog mirror status --from east-1:7650 --topics '*' --server west-1:7650
  tidelog mirror cut-over --config /etc/tidelog/mirror.toml
  tidelog mirror cut-over --source-is-lost --topics '*' --server west-1:7650";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct MirrorArgs {
    #[command(subcommand)]
    action: Option<Action>,
    /// The topics to copy: names, or prefixes such as 'orders.*'
    #[arg(long, global = true, value_name = "NAME,...", value_delimiter = ',')]
    topics: Vec<Pattern>,
    /// Goes in front of each copy's name
    #[arg(long, global = true, value_name = "TEXT", value_parser = prefix)]
    prefix: Option<String>,
    /// Brokers of the cluster to copy to
    #[arg(long, global = true, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_address)]
    #[arg(default_value = DEFAULT_LISTEN)]
    server: Vec<String>,
    #[command(flatten)]
    credentials: Credentials,
    /// Where to serve /healthz, /readyz and /metrics [default: nowhere]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    metrics_listen: Option<String>,
    #[command(flatten)]
    security: SecurityArgs,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(Subcommand)]
enum Action {
    /// Show how far each copy is behind
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Copy the last messages and offsets, and have the copies take publishes; stop the source's clients first
    CutOver {
        /// Do not ask the source. The copies lack what had not been copied, and groups may read a few messages again
        #[arg(long)]
        source_is_lost: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
#[command(next_help_heading = "Source")]
struct SourceArgs {
    /// Brokers of the Tidelog to copy from
    #[arg(long, global = true, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_address)]
    from: Vec<String>,
    /// Brokers of the Kafka to copy from
    #[arg(long, global = true, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_address)]
    from_kafka: Vec<String>,
    /// Use TLS there, and believe the system's authorities
    #[arg(long, global = true)]
    from_tls: bool,
    /// Use TLS there, and believe the authorities in this PEM file
    #[arg(long, global = true, value_name = "FILE")]
    from_tls_ca: Option<PathBuf>,
    /// Show the client certificate in this PEM file there
    #[arg(long, global = true, value_name = "FILE")]
    from_tls_cert: Option<PathBuf>,
    /// Its key [default: in --from-tls-cert]
    #[arg(long, global = true, value_name = "FILE")]
    from_tls_key: Option<PathBuf>,
    /// A file with a token of that Tidelog
    #[arg(long, global = true, value_name = "FILE")]
    from_token_file: Option<PathBuf>,
    /// Log in to that Kafka as this user
    #[arg(long, global = true, value_name = "NAME")]
    from_user: Option<String>,
    /// A file with that user's password
    #[arg(long, global = true, value_name = "FILE")]
    from_password_file: Option<PathBuf>,
    /// How that user logs in
    #[arg(long, global = true, value_name = "NAME", default_value = "SCRAM-SHA-512", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]))]
    from_mechanism: String,
}

fn prefix(text: &str) -> tidelog_proto::Result<String> {
    tidelog_proto::check_name("topic", &format!("{text}x")).map(|()| text.to_owned())
}

impl SourceArgs {
    async fn open(self, env: &Env) -> anyhow::Result<Source> {
        let trust: Option<Trust> =
            trust("--from-tls", self.from_tls, [&self.from_tls_ca, &self.from_tls_cert, &self.from_tls_key])?;
        let wrong = |why: &str| Err(Usage(why.to_owned()).into());
        match (self.from.is_empty(), self.from_kafka.is_empty(), self.from_user, self.from_password_file) {
            (true, true, ..) | (false, false, ..) => wrong("name the source, with either --from or --from-kafka"),
            (false, _, None, None) => {
                let token = self.from_token_file.as_deref().map(read_token).transpose();
                let token = token.map_err(|problem| Usage(format!("--from-token-file {problem}")))?;
                let options = token.into_iter().fold(ClientOptions::default(), ClientOptions::token);
                let client =
                    Client::connect_with(&self.from, trust.into_iter().fold(options, ClientOptions::tls)).await;
                let explain = |error: Error| match error.code {
                    ErrorCode::Unauthenticated => {
                        Error::new(error.code, "the source wants a token that it knows, in --from-token-file")
                    }
                    _ => error.within("the source"),
                };
                Ok(Source::tidelog(client.map_err(explain)?))
            }
            (false, ..) => wrong("--from-user is for a Kafka; a Tidelog takes --from-token-file"),
            _ if self.from_token_file.is_some() => {
                wrong("--from-token-file is for a Tidelog; a Kafka takes --from-user")
            }
            (_, _, None, None) => Ok(Source::kafka(env, KafkaOptions { servers: self.from_kafka, trust, login: None })),
            (_, _, Some(user), Some(file)) => {
                let password =
                    read_secret(&file).map_err(|problem| Usage(format!("--from-password-file {problem}")))?;
                let password = password.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned();
                let login = Some(Login { mechanism: self.from_mechanism.to_uppercase(), user, password });
                Ok(Source::kafka(env, KafkaOptions { servers: self.from_kafka, trust, login }))
            }
            _ => wrong("--from-user and --from-password-file go together"),
        }
    }
}

impl MirrorArgs {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        if self.topics.is_empty() {
            return Err(Usage("name the topics, as in --topics orders or --topics '*'".to_owned()).into());
        }
        let (env, selection) =
            (&Env::real(), Selection { topics: self.topics, prefix: self.prefix.unwrap_or_default() });
        let target = async || anyhow::Ok(Client::connect_with(&self.server, self.credentials.options()?).await?);
        if let Some(Action::CutOver { source_is_lost: true, json }) = self.action {
            return print_cut_over(&tidelog_mirror::fail_over(&target().await?, &selection).await?, json);
        }
        let (source, metrics) = (self.source.open(env).await?, Metrics::default());
        let mirror = Mirror::new(env, source, target().await?, selection, metrics.clone()).await?;
        match self.action {
            Some(Action::Status { json }) => print_status(&mirror.status().await?, json),
            Some(Action::CutOver { json, .. }) => print_cut_over(&mirror.cut_over().await?, json),
            None => {
                let lifecycle = Lifecycle::default();
                let mut _server = None;
                if let Some(address) = &self.metrics_listen {
                    let listener = listen_as(&self.security.env().await?, address, "--metrics-listen").await?;
                    self.security.check(listener.address())?;
                    let server = Server::new(&lifecycle, metrics.registry());
                    _server = Some(tidelog_env::spawn(server.serve(listener, std::future::pending())));
                }
                lifecycle.set_ready(true);
                let mut signals = Signals::catch()?;
                // It has nothing to save: the copies' ends are where the next one goes on.
                tokio::select! {
                    ended = mirror.run() => ended.context("cannot begin to copy"),
                    () = signals.next() => Ok(()),
                }
            }
        }
    }
}

fn print_status(topics: &[Status], json: bool) -> anyhow::Result<()> {
    if json {
        return print_json(&std::collections::BTreeMap::from([("topics", topics)]));
    }
    let rows = topics.iter().map(|it| {
        let state = match it.state {
            State::NotBegun => "not begun",
            State::Mirror => "mirror",
            State::Writable => "takes publishes",
            State::OtherSource => "mirror of another topic",
            State::SourceDeleted => "mirror of a deleted topic",
        };
        [it.topic.clone(), state.to_owned(), it.partitions.to_string(), cell(it.lag)]
    });
    print(titled_table(["TOPIC", "STATE", "PARTITIONS", "OFFSETS BEHIND"], rows))
}

fn print_cut_over(done: &CutOver, json: bool) -> anyhow::Result<()> {
    if json {
        return print_json(done);
    }
    if done.topics.is_empty() {
        note("none of these topics is a mirror");
    } else {
        note("subscriptions and share groups are not copied; create them here");
    }
    done.topics.iter().try_for_each(|topic| print(format_args!("topic {topic} takes publishes")))?;
    done.groups.iter().try_for_each(|group| print(format_args!("group {group:?} goes on where it was")))?;
    done.groups_left_alone
        .iter()
        .try_for_each(|group| print(format_args!("group {group:?} has moved already, and keeps its offsets")))
}
