//! `tidelog metadata`, `tidelog bookie` and `tidelog broker`: one role in one process.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use bookkeeper_lite::bookie::{self, BookieConfig, DEFAULT_EXTENT_BYTES, DEFAULT_REPAIR_BYTES_PER_SECOND};
use clap::Args;
use tidelog_broker::{
    Access, BrokerConfig, DEFAULT_KEEP_DELETED, DEFAULT_REMEMBERED_IDS, DEFAULT_TAIL_CACHE_BYTES, KafkaPort,
};
use tidelog_env::Env;
use tidelog_env::network::Listener;
use tidelog_metadata::MetadataConfig;
use tidelog_node::bucket::BucketConfig;
use tidelog_proto::Release;
use tidelog_proto::units::{format_size, parse_size};
use tidelog_schemas::Registry;

use super::NewTopicsArgs;
use super::address::{advertised, listen, parse_address, parse_reachable, with_real_port};
use super::security::{ClientsArgs, SecurityArgs};
use super::store::{CacheArgs, ReadOnlyArg, StoreArg};
use super::supervisor::{READY, Role, supervise};
use super::traces::TracesArg;
use super::{DEFAULT_LISTEN, DataDirArg, KafkaArgs, announce};
use crate::exit::Usage;
use crate::process;
use crate::schema_registry::RegistryArgs;

const DEFAULT_REPLICAS: u32 = 3;

const ZONE_BYTES: usize = 64;

const METADATA_EXAMPLES: &str = "\
Examples:
  tidelog metadata --id 1 --peers 1=a:7630,2=b:7630,3=c:7630 --data-dir /data/metadata --tls-dir certs/a
  tidelog metadata --config /etc/tidelog/metadata.toml";

const BOOKIE_EXAMPLES: &str = "\
Examples:
  tidelog bookie --metadata a:7630,b:7630,c:7630 --listen a:7640 --data-dir /data/bookie --zone rack-1 --tls-dir certs/a
  tidelog bookie --config /etc/tidelog/bookie.toml --max-disk 500GiB";

const BROKER_EXAMPLES: &str = "\
Examples:
  tidelog broker --metadata a:7630,b:7630,c:7630 --listen a:7650 --tls-dir certs/a --admin-token-file admin.token
  tidelog broker --config /etc/tidelog/broker.toml --kafka-listen a:9092";

#[derive(Args)]
#[command(after_help = METADATA_EXAMPLES)]
pub(crate) struct MetadataArgs {
    /// This node's number in --peers
    #[arg(long, value_name = "N", value_parser = parse_id)]
    id: u64,
    /// Every metadata node, this one included, at the address where the others reach it
    #[arg(long, value_name = "N=HOST:PORT,...", required = true, value_delimiter = ',', value_parser = parse_peer)]
    peers: Vec<(u64, String)>,
    /// The address to serve on [default: this node's in --peers]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    listen: Option<String>,
    #[command(flatten)]
    data_dir: DataDirArg,
    /// Wait to be added to a running cluster in the place of another node, and never found a cluster
    #[arg(long)]
    join: bool,
    #[command(flatten)]
    store: StoreArg,
    #[command(flatten)]
    read_only: ReadOnlyArg,
    #[command(flatten)]
    security: SecurityArgs,
}

impl MetadataArgs {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let env = self.security.env().await?;
        let mut peers = self.checked_peers()?;
        let own = peers[&self.id].clone();
        let listener = listen(&env, self.listen.as_ref().unwrap_or(&own)).await?;
        let bound = listener.address();
        self.security.check(bound)?;
        peers.insert(self.id, with_real_port(&own, bound));
        let config = MetadataConfig {
            id: self.id,
            peers,
            data_dir: self.data_dir.path,
            join: self.join,
            store: self.store.config(),
            read_only: self.read_only.examine(),
            release: Release::current(),
        };
        run_alone("metadata", bound, metadata_role(env, config, listener)).await
    }

    fn checked_peers(&self) -> Result<BTreeMap<u64, String>, Usage> {
        let mut peers = BTreeMap::new();
        for (id, address) in &self.peers {
            if peers.values().any(|taken| taken == address) {
                return Err(Usage(format!("--peers names {address} twice; each node needs an address of its own")));
            }
            if peers.insert(*id, address.clone()).is_some() {
                return Err(Usage(format!("--peers names node {id} twice; each node needs a number of its own")));
            }
        }
        if !peers.contains_key(&self.id) {
            return Err(Usage(format!("--peers must include this node: add {}=HOST:PORT, or correct --id", self.id)));
        }
        Ok(peers)
    }
}

/// How a bookie or a broker takes its place in a cluster.
#[derive(Args)]
pub(super) struct MemberArgs {
    /// The metadata nodes
    #[arg(long, value_name = "HOST:PORT,...", required = true, value_delimiter = ',', value_parser = parse_address)]
    metadata: Vec<String>,
    /// The address where other nodes reach this one [default: --listen, which then cannot be a wildcard]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_reachable)]
    advertise: Option<String>,
    /// The rack or availability zone; a segment's copies go to different ones
    #[arg(long, value_parser = parse_zone)]
    zone: Option<String>,
    /// The threads that serve requests [default: one for each core but one, up to 4 on a bookie and 16 on a broker]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    threads: Option<u8>,
    #[command(flatten)]
    store: StoreArg,
}

impl MemberArgs {
    pub(super) fn threads_up_to(&self, most: usize) -> usize {
        self.threads.map_or_else(|| process::threads_up_to(most), usize::from)
    }
}

#[derive(Args)]
#[command(after_help = BOOKIE_EXAMPLES)]
pub(crate) struct BookieArgs {
    /// The address to serve on
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    listen: String,
    #[command(flatten)]
    pub(super) member: MemberArgs,
    #[command(flatten)]
    data_dir: DataDirArg,
    #[command(flatten)]
    disk: DiskArg,
    /// The most bytes a second that repair copies to this bookie
    #[arg(long, value_name = "SIZE", value_parser = parse_positive_size)]
    #[arg(default_value = format_size(DEFAULT_REPAIR_BYTES_PER_SECOND).replace(' ', ""))]
    repair_rate: u64,
    #[command(flatten)]
    security: SecurityArgs,
}

impl BookieArgs {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let env = self.security.env().await?;
        let listener = listen(&env, &self.listen).await?;
        let bound = listener.address();
        let advertise = advertised(self.member.advertise.as_deref(), &self.listen, bound)?;
        self.security.check(bound)?;
        let config = BookieConfig {
            zone: self.member.zone.unwrap_or_default(),
            repair_bytes_per_second: self.repair_rate,
            ..self.disk.config(self.member.metadata, advertise, self.data_dir.path, self.member.store.config())
        };
        run_alone("bookie", bound, bookie_role(env, config, listener)).await
    }
}

#[derive(Args)]
pub(super) struct DiskArg {
    /// The most disk space to fill with messages, such as 500GiB [default: what the file system has]
    #[arg(long, value_name = "SIZE", value_parser = parse_positive_size)]
    max_disk: Option<u64>,
}

impl DiskArg {
    /// A bookie with this limit, and defaults for the rest.
    pub(super) fn config(
        &self,
        metadata: Vec<String>,
        advertise: String,
        data_dir: PathBuf,
        store: BucketConfig,
    ) -> BookieConfig {
        BookieConfig {
            metadata,
            advertise,
            zone: String::new(),
            data_dir,
            max_disk_bytes: self.max_disk,
            shared_dir: None,
            extent_bytes: DEFAULT_EXTENT_BYTES,
            repair_bytes_per_second: DEFAULT_REPAIR_BYTES_PER_SECOND,
            store,
        }
    }
}

#[derive(Args)]
#[command(after_help = BROKER_EXAMPLES)]
pub(crate) struct BrokerArgs {
    #[command(flatten)]
    pub(super) member: MemberArgs,
    #[command(flatten)]
    serving: ServingArgs,
}

impl BrokerArgs {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let security = &self.serving.security;
        security.check_tokens(self.serving.clients.admin_token_file.as_deref())?;
        let (env, access) = (security.env().await?, self.serving.clients.access(security)?);
        let listener = listen(&env, &self.serving.listen).await?;
        let bound = listener.address();
        let advertise = advertised(self.member.advertise.as_deref(), &self.serving.listen, bound)?;
        security.check(bound)?;
        let config = BrokerConfig {
            zone: self.member.zone.unwrap_or_default(),
            ..self.serving.config(self.member.metadata, advertise, bound, self.member.store.config(), access).await?
        };
        let kafka = self.serving.kafka.bind(&env, security, &config.advertise_client).await?;
        let broker = broker_role(env, config, listener, kafka, self.serving.registry.open()?);
        self.serving.traces.export_during(run_alone("broker", bound, broker)).await
    }
}

/// How a broker serves clients.
#[derive(Args)]
pub(super) struct ServingArgs {
    /// The address to serve gRPC and REST on
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_LISTEN, value_parser = parse_address)]
    pub(super) listen: String,
    /// The address where clients reach this broker [default: where other nodes reach it]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_reachable)]
    pub(super) advertise_client: Option<String>,
    /// The memory that keeps recent messages for consumers, over all partitions
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(default_value = format_size(DEFAULT_TAIL_CACHE_BYTES as u64).replace(' ', ""))]
    tail_cache_size: u64,
    /// How many message ids to remember, at about 40 bytes each for five minutes; publishes with further ones wait
    #[arg(long, value_name = "N", default_value_t = DEFAULT_REMEMBERED_IDS)]
    max_ids: usize,
    #[command(flatten)]
    pub(super) new_topics: NewTopicsArgs,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    pub(super) kafka: KafkaArgs,
    #[command(flatten)]
    pub(super) traces: TracesArg,
    #[command(flatten)]
    pub(super) registry: RegistryArgs,
    #[command(flatten)]
    pub(super) security: SecurityArgs,
    #[command(flatten)]
    pub(super) clients: ClientsArgs,
}

impl ServingArgs {
    /// A broker that serves so on the port that it has `bound`, with defaults for the rest.
    pub(super) async fn config(
        &self,
        metadata: Vec<String>,
        advertise: String,
        bound: SocketAddr,
        store: BucketConfig,
        access: Access,
    ) -> anyhow::Result<BrokerConfig> {
        Ok(BrokerConfig {
            metadata,
            advertise_client: with_real_port(self.advertise_client.as_ref().unwrap_or(&advertise), bound),
            advertise,
            zone: String::new(),
            default_replicas: DEFAULT_REPLICAS,
            default_partitions: self.new_topics.default_partitions.unwrap_or(1),
            create_topics: self.new_topics.create_topics.unwrap_or(false),
            keep_deleted: self.new_topics.keep_deleted.unwrap_or(DEFAULT_KEEP_DELETED),
            tail_cache_bytes: usize::try_from(self.tail_cache_size).unwrap_or(usize::MAX),
            remembered_ids: self.max_ids,
            store,
            cache: self.cache.open().await?,
            identity_provider: self.clients.identity_provider(&access)?,
            access,
            signing_key: self.clients.signing_key()?,
            limits: self.clients.limits(),
        })
    }
}

pub(super) fn metadata_role(env: Env, config: MetadataConfig, listener: Box<dyn Listener>) -> Role {
    Role::new("metadata node", |lifecycle| tidelog_metadata::run(env, config, listener, lifecycle))
}

pub(super) fn bookie_role(env: Env, config: BookieConfig, listener: Box<dyn Listener>) -> Role {
    Role::new("bookie", |lifecycle| bookie::run(env, config, listener, lifecycle))
}

pub(super) fn broker_role(
    env: Env,
    config: BrokerConfig,
    listener: Box<dyn Listener>,
    kafka: Option<KafkaPort>,
    schemas: Option<Arc<Registry>>,
) -> Role {
    Role::new("broker", |lifecycle| tidelog_broker::run(env, config, listener, kafka, schemas, lifecycle))
}

async fn run_alone(command: &str, bound: SocketAddr, role: Role) -> anyhow::Result<()> {
    // Being ready takes other nodes, and whoever starts those may need this address first.
    announce(format_args!("tidelog {command} is starting on {bound}"));
    supervise(vec![role], || announce(format_args!("tidelog {command}{READY}{bound}"))).await
}

fn parse_id(text: &str) -> Result<u64, &'static str> {
    text.trim().parse().ok().filter(|id| *id > 0).ok_or("a metadata node's number is a whole number from 1")
}

fn parse_peer(text: &str) -> Result<(u64, String), String> {
    let (id, address) = text.split_once('=').ok_or("expected N=HOST:PORT, such as 1=10.0.0.1:7630")?;
    Ok((parse_id(id)?, parse_reachable(address)?))
}

fn parse_zone(text: &str) -> Result<String, String> {
    if text.len() > ZONE_BYTES || text.contains(char::is_control) {
        return Err(format!("a zone is a name of at most {ZONE_BYTES} bytes, with no control characters"));
    }
    Ok(text.trim().to_owned())
}

fn parse_positive_size(text: &str) -> Result<u64, String> {
    match parse_size(text).map_err(|error| error.to_string())? {
        0 => Err("it must be more than 0".to_owned()),
        bytes => Ok(bytes),
    }
}
