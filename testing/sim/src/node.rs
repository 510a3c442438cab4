//! One simulated machine, and the role that it runs.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bookkeeper_lite::bookie::{self, BookieConfig};
use tidelog_broker::{Access, BrokerConfig, KafkaPort, SigningKey};
use tidelog_env::Env;
use tidelog_env::random::Random;
use tidelog_metadata::MetadataConfig;
use tidelog_node::bucket::BucketConfig;
use tidelog_node::lifecycle::Lifecycle;
use tidelog_proto::access::Secret;
use tidelog_test_disk::MemoryDisk;
use tokio::sync::{Notify, watch};

use crate::bucket::{self, SimulatedStore, SmallCache};
use crate::dice::Dice;
use crate::seams::{self, SkewedClock};

const PORT: u16 = 7650;
const KAFKA_PORT: u16 = 9092;

/// The token that every broker is started with. Only those who call as outsiders need one.
pub(crate) const ADMIN_SECRET: &str = "the-simulated-administrator";

const SIGNING_KEY: &str = "the-simulated-signing-key";

pub(crate) const DISK_LATENCY: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_millis(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Metadata,
    Bookie,
    Broker,
}

impl Role {
    fn host(self, number: u64) -> String {
        format!("{self:?}{number}").to_lowercase()
    }

    fn address(self, number: u64) -> String {
        format!("{}:{PORT}", self.host(number))
    }
}

/// The size and the settings of a cluster.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) metadata_nodes: u64,
    pub(crate) bookies: u64,
    pub(crate) brokers: u64,
    pub(crate) extent_bytes: u64,
    pub(crate) max_disk_bytes: Option<u64>,
    pub(crate) repair_bytes_per_second: u64,
    pub(crate) tail_cache_bytes: usize,
    pub(crate) remembered_ids: usize,
    pub(crate) has_store: bool,
}

impl Shape {
    /// Three of each role, with small extents and no tail cache, so that a little data reaches all the code.
    pub(crate) const USUAL: Self = Self {
        metadata_nodes: 3,
        bookies: 3,
        brokers: 3,
        extent_bytes: 256 << 10,
        max_disk_bytes: None,
        repair_bytes_per_second: bookie::DEFAULT_REPAIR_BYTES_PER_SECOND,
        tail_cache_bytes: 0,
        remembered_ids: tidelog_broker::DEFAULT_REMEMBERED_IDS,
        has_store: false,
    };

    pub(crate) fn metadata_addresses(&self) -> Vec<String> {
        (1..=self.metadata_nodes).map(|number| Role::Metadata.address(number)).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Process {
    Absent,
    Running,
    /// It has returned, with an error or without, and has not been cleared away yet.
    Exited(Option<String>),
}

pub(crate) struct Node {
    pub(crate) role: Role,
    pub(crate) number: u64,
    pub(crate) host: String,
    pub(crate) disk: MemoryDisk,
    pub(crate) clock: Arc<SkewedClock>,
    pub(crate) process: RefCell<Process>,
    pub(crate) lifecycle: RefCell<Lifecycle>,
    /// The number of faults that keep it from being started.
    pub(crate) kept_down: Cell<u32>,
    /// Its disk has been made to fail, so it may exit with an error.
    pub(crate) may_fail: Cell<bool>,
    /// A metadata node that replaces a member, and so founds no group.
    pub(crate) joins: Cell<bool>,
    /// Whether it names the store at its next start.
    pub(crate) names_store: Cell<bool>,
    leap: (Cell<Duration>, Notify),
    shape: Shape,
    store: SimulatedStore,
    dice: Dice,
}

impl Node {
    pub(crate) fn new(role: Role, number: u64, shape: Shape, store: &SimulatedStore, dice: &Dice) -> Rc<Self> {
        let disk = MemoryDisk::new(dice.next_u64());
        disk.set_latency(DISK_LATENCY);
        disk.set_direct_io(!dice.one_in(4));
        Rc::new(Self {
            role,
            number,
            host: role.host(number),
            disk,
            clock: Arc::default(),
            process: RefCell::new(Process::Running),
            lifecycle: RefCell::default(),
            kept_down: Cell::new(0),
            may_fail: Cell::new(false),
            joins: Cell::new(false),
            names_store: Cell::new(shape.has_store),
            leap: Default::default(),
            shape,
            store: store.clone(),
            dice: Dice::new(dice.next_u64()),
        })
    }

    pub(crate) fn address(&self) -> String {
        self.role.address(self.number)
    }

    /// Where a broker speaks Kafka's protocol.
    pub(crate) fn kafka_address(&self) -> String {
        format!("{}:{KAFKA_PORT}", self.host)
    }

    /// Where a broker takes its callers for outsiders, who must show a token.
    pub(crate) fn outsiders_address(&self) -> String {
        format!("{}:{}", self.host, PORT + seams::OUTSIDERS)
    }

    pub(crate) fn outsiders_kafka_address(&self) -> String {
        format!("{}:{}", self.host, KAFKA_PORT + seams::OUTSIDERS)
    }

    pub(crate) fn is_ready(&self) -> bool {
        *self.process.borrow() == Process::Running && self.lifecycle.borrow().is_ready()
    }

    /// Moves the node's monotonic clock forward at once, as a process sees it that has been stopped and continued.
    pub(crate) fn leap(&self, by: Duration) {
        self.leap.0.set(by);
        self.leap.1.notify_waiters();
    }

    /// One life of the process. It stays after the role has returned, until the cluster clears it away.
    pub(crate) async fn live(self: Rc<Self>) -> turmoil::Result {
        let leaps = async {
            loop {
                self.leap.1.notified().await;
                tokio::time::advance(self.leap.0.get()).await;
            }
        };
        let role = async {
            let outcome = self.run_role(seams::env(&self.disk, &self.clock, self.dice.clone())).await;
            self.process.replace(Process::Exited(outcome.err().map(|error| format!("{error:#}"))));
            std::future::pending().await
        };
        tokio::select! {
            never = leaps => never,
            never = role => never,
        }
    }

    /// Runs the node's role until its lifecycle stops it.
    pub(crate) async fn run_role(&self, env: Env) -> anyhow::Result<()> {
        let Shape { extent_bytes, max_disk_bytes, repair_bytes_per_second, tail_cache_bytes, .. } = self.shape;
        let (advertise, metadata) = (self.address(), self.shape.metadata_addresses());
        let (zone, data_dir) = (format!("zone{}", self.number % 3), PathBuf::from("/data"));
        let listener = env.network.listen(&advertise).await?;
        let lifecycle = self.lifecycle.borrow().clone();
        let named = self.names_store.get().then(|| bucket::URL.to_owned());
        let store = BucketConfig { named, fallback: None, stores: Some(Arc::new(self.store.clone())) };
        match self.role {
            Role::Metadata => {
                let config = MetadataConfig {
                    id: self.number,
                    peers: (1..).zip(metadata).collect(),
                    data_dir,
                    join: self.joins.get(),
                    read_only: None,
                    release: tidelog_proto::Release::current(),
                    store,
                };
                tidelog_metadata::run(env, config, listener, lifecycle).await?;
            }
            Role::Bookie => {
                let config = BookieConfig {
                    metadata,
                    advertise,
                    zone,
                    data_dir,
                    max_disk_bytes,
                    shared_dir: None,
                    extent_bytes,
                    repair_bytes_per_second,
                    store,
                };
                bookie::run(env, config, listener, lifecycle).await?;
            }
            Role::Broker => {
                let advertise_client = advertise.clone();
                let (default_replicas, create_topics) = (self.shape.bookies.min(3) as u32, false);
                let (_token_file, admin_token) = watch::channel(Some(ADMIN_SECRET.parse::<Secret>()?.digest()));
                let config = BrokerConfig {
                    metadata,
                    advertise,
                    advertise_client,
                    zone,
                    access: Access::Tokens(admin_token),
                    signing_key: Some(SigningKey::new(&SIGNING_KEY.parse()?)),
                    identity_provider: None,
                    limits: Default::default(),
                    default_replicas,
                    default_partitions: 1,
                    create_topics,
                    keep_deleted: tidelog_broker::DEFAULT_KEEP_DELETED,
                    tail_cache_bytes,
                    remembered_ids: self.shape.remembered_ids,
                    store,
                    cache: Arc::new(SmallCache::default()),
                };
                let advertise = self.kafka_address();
                let kafka = KafkaPort { listener: env.network.listen(&advertise).await?, advertise };
                tidelog_broker::run(env, config, listener, Some(kafka), None, lifecycle).await?;
            }
        }
        Ok(())
    }
}
