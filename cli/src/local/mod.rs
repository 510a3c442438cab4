//! `tidelog local`: a cluster on this machine, with a process for each node.

mod child;
mod cluster;
mod layout;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use serde_json::json;

pub(crate) use self::child::{Child, Role};
pub(crate) use self::cluster::{LocalCluster, Plan};
use crate::outlet::STDERR;
use crate::output::titled_table;
use crate::process::Signals;
use crate::schema_registry::RegistryArgs;
use crate::server::{
    DEFAULT_LISTEN, DataDirArg, KafkaArgs, NewTopicsArgs, OidcArgs, READY, ReadOnlyArg, SecurityArgs, StoreArg,
    announce, parse_address,
};

const MAX_NODES_OF_A_ROLE: u64 = 32;

const SLOW_START: Duration = Duration::from_secs(20);

const EXAMPLES: &str = "\
Examples:
  tidelog local
  tidelog local --bookies 5 --kafka-listen 127.0.0.1:9092 --store file:///tmp/tidelog-store
  tidelog local --tls-dir certs/localhost --admin-token-file admin.token";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct LocalArgs {
    /// How many brokers
    #[arg(long, value_name = "N", default_value = "3", value_parser = node_count())]
    brokers: usize,
    /// How many bookies; a topic needs one for each replica [default: 3, or as many as the data directory has]
    #[arg(long, value_name = "N", value_parser = node_count())]
    bookies: Option<usize>,
    /// How many metadata nodes: 1, 3 or 5 [default: 3, or as many as the data directory has]
    #[arg(long, value_name = "N", value_parser = parse_metadata_nodes)]
    metadata_nodes: Option<usize>,
    /// The first broker's address; the others take the ports after it, or any free ones if the port is 0
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_LISTEN, value_parser = parse_address)]
    listen: String,
    #[command(flatten)]
    kafka: KafkaArgs,
    #[command(flatten)]
    new_topics: NewTopicsArgs,
    #[command(flatten)]
    data_dir: DataDirArg,
    #[command(flatten)]
    store: StoreArg,
    #[command(flatten)]
    read_only: ReadOnlyArg,
    /// Print the nodes as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    security: SecurityArgs,
    /// Give the token in this file every right; needs --tls-dir
    #[arg(long, value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
    /// Give each token an access key for the SQS API, by the secret in this file
    #[arg(long, value_name = "FILE")]
    signing_key_file: Option<PathBuf>,
    #[command(flatten)]
    oidc: OidcArgs,
    #[command(flatten)]
    registry: RegistryArgs,
}

impl LocalArgs {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let Self {
            brokers,
            bookies,
            metadata_nodes,
            listen,
            kafka,
            new_topics,
            data_dir,
            store,
            read_only: ReadOnlyArg { read_only },
            json,
            security,
            admin_token_file,
            signing_key_file,
            oidc,
            registry,
        } = self;
        security.check_tokens(admin_token_file.as_deref())?;
        registry.open()?;
        if !read_only {
            store.create().await?;
        }
        let mut signals = Signals::catch()?;
        let plan = Plan {
            metadata_nodes,
            bookies,
            brokers,
            listen,
            kafka,
            new_topics,
            data_dir: data_dir.path,
            store: store.store,
            read_only,
            security,
            admin_token_file,
            signing_key_file,
            oidc,
            registry,
        };
        let mut cluster = LocalCluster::start(&plan).await?;
        let served = tokio::select! {
            served = serve(&mut cluster, json) => served,
            () = signals.next() => Ok(()),
        };
        if served.is_err() {
            cluster.kill().await;
            return served;
        }
        signals.unless_repeated(cluster.stop()).await
    }
}

/// Returns only if the cluster cannot start, or has no node left.
async fn serve(cluster: &mut LocalCluster, json: bool) -> anyhow::Result<()> {
    let logs = cluster.dir().display().to_string();
    let complain = async {
        tokio::time::sleep(SLOW_START).await;
        STDERR
            .line(format_args!("warning: the nodes are not all ready after {SLOW_START:?}; their logs are in {logs}"));
        std::future::pending().await
    };
    tokio::select! {
        ready = cluster.ready() => ready?,
        () = complain => {}
    }
    announce(if json { as_json(cluster) } else { as_text(cluster) });
    while let Some(ending) = cluster.next_ending().await {
        STDERR.line(format_args!("warning: {ending}"));
    }
    anyhow::bail!("every node has ended")
}

fn as_json(cluster: &LocalCluster) -> String {
    let describe = |child: &Child| {
        json!({
            "name": child.name,
            "role": child.role.command(),
            "address": child.address,
            "pid": child.pid,
            "log": child.log.to_string_lossy(),
        })
    };
    let nodes: Vec<_> = cluster.children().iter().map(describe).collect();
    json!({ "server": cluster.server(), "kafka": cluster.kafka(), "nodes": nodes }).to_string()
}

fn as_text(cluster: &LocalCluster) -> String {
    let row = |Child { name, address, pid, log, .. }: &Child| {
        [name.clone(), address.clone(), pid.to_string(), log.display().to_string()]
    };
    let nodes = titled_table(["NODE", "ADDRESS", "PID", "LOG"], cluster.children().iter().map(row));
    let kafka = cluster.kafka().map(|addresses| format!("\nKafka clients connect to {addresses}.")).unwrap_or_default();
    let server = cluster.server();
    format!("{nodes}\n\ntidelog local{READY}{server}. Try:\n  tidelog cluster status --server {server}{kafka}")
}

fn node_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_NODES_OF_A_ROLE)
}

fn parse_metadata_nodes(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|count| [1, 3, 5].contains(count)).ok_or("expected 1, 3 or 5")
}
