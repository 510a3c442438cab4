//! The bookie: a [`Store`] behind a gRPC service, kept in step with the catalog.
//!
//! It needs metadata once at each start, and then to delete, to tier and to heal, but not to store, fence or read.
//! Dropping [`run`]'s future at any point is a crash that the store survives.

mod follow;
mod history;
mod repair;
mod report;
mod scrub;
mod service;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use prometheus_client::registry::Registry;
use tidelog_env::Env;
use tidelog_env::network::Listener;
use tidelog_env::rpc::{self, BadAddress};
use tidelog_metadata::{MetadataClient, NodeRole, Registration, Report, StoreLink};
use tidelog_node::bucket::{BucketConfig, BucketError};
use tidelog_node::data_dir::{DataDir, DataDirError};
use tidelog_node::lifecycle::Lifecycle;
use tidelog_node::server::Server;
use tidelog_proto::NodeId;
use tidelog_proto::wire::bookie::v1::Target;
use tokio::sync::{SetOnce, watch};

use self::repair::Repairer;
use self::report::Gauges;
use self::service::{Service, Serving};
use crate::client::{Bookies, Zone};
pub use crate::store::StoreError;
use crate::store::{MIN_DISK_BYTES, Store, StoreConfig, StoreMetrics};
use crate::tiering::worker::Worker;

/// How much idle time counts as paid for background work. It makes up for the time that the work itself takes.
const BACKGROUND_BURST: std::time::Duration = std::time::Duration::from_millis(100);

/// Large enough that opening one is rare, and small enough that a restart scans it in a moment.
pub const DEFAULT_EXTENT_BYTES: u64 = 64 << 20;

/// A small share of what a bookie's disk and network can do.
pub const DEFAULT_REPAIR_BYTES_PER_SECOND: u64 = 64 << 20;

/// How to run a bookie.
#[derive(Clone, Debug)]
pub struct BookieConfig {
    /// Addresses of metadata nodes.
    pub metadata: Vec<String>,
    /// Where other nodes reach this one.
    pub advertise: String,
    /// Its failure domain; empty where there are none.
    pub zone: String,
    /// Where it keeps its files.
    pub data_dir: PathBuf,
    /// The most disk space that it uses. The file system's free space limits it too.
    pub max_disk_bytes: Option<u64>,
    /// The folder of the object store, if that counts against `max_disk_bytes` too.
    pub shared_dir: Option<PathBuf>,
    /// The size of new extents. It is kept between 64 KiB and 1 GiB, and to a sixteenth of `max_disk_bytes`.
    pub extent_bytes: u64,
    /// How fast it copies from other bookies.
    pub repair_bytes_per_second: u64,
    /// The object store, which its sealed segments go to.
    pub store: BucketConfig,
}

/// Why a bookie did not start, or has stopped.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum BookieError {
    #[error(transparent)]
    Address(#[from] BadAddress),
    #[error("a disk limit of {0} bytes is too small for a bookie; allow it at least {MIN_DISK_BYTES}")]
    DiskLimit(u64),
    #[error("a repair rate of zero would never repair anything; give a positive one")]
    RepairRate,
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    #[error(transparent)]
    Bucket(#[from] BucketError),
    #[error("cannot use the store in {dir}: {problem}")]
    Store { dir: PathBuf, problem: StoreError },
    #[error("cannot register with the metadata service: {0}")]
    Register(io::Error),
    #[error(
        "the metadata service is older than this bookie, as after a restore from a snapshot: the bookie {0}. Start the \
         metadata nodes from their newest directories, or the bookies from snapshots that are no newer than theirs, or \
         else run `tidelog cluster recover`"
    )]
    CatalogWentBack(String),
    #[error(transparent)]
    Superseded(tidelog_proto::Error),
}

impl BookieConfig {
    fn check(&self) -> Result<(), BookieError> {
        self.metadata.iter().chain([&self.advertise]).try_for_each(|address| rpc::check_address(address))?;
        match self.max_disk_bytes {
            Some(limit) if limit < MIN_DISK_BYTES => Err(BookieError::DiskLimit(limit)),
            _ if self.repair_bytes_per_second == 0 => Err(BookieError::RepairRate),
            _ => Ok(()),
        }
    }
}

/// Runs a bookie until `lifecycle` is stopped or its disk fails.
pub async fn run(
    env: Env,
    config: BookieConfig,
    listener: Box<dyn Listener>,
    lifecycle: Lifecycle,
) -> Result<(), BookieError> {
    config.check()?;
    let mut registry = Registry::with_prefix("tidelog_bookie");
    let (metrics, gauges) = (StoreMetrics::register(&mut registry), Gauges::register(&mut registry));
    let zone = Zone { name: config.zone.as_str().into(), ..Zone::default() };
    registry.register("cross_zone_read_bytes", "Bytes read from bookies of other zones", zone.read_bytes.clone());
    registry.register("cross_zone_written_bytes", "Bytes written to them", zone.written_bytes.clone());
    let bookie = Bookie { env, config, lifecycle: lifecycle.clone(), serving: Arc::default(), gauges, zone };
    let service = Service::new(bookie.serving.clone(), lifecycle.clone()).into_server();

    let (close, closed) = tokio::sync::oneshot::channel::<()>();
    let server = Server::new(&lifecycle, registry)
        .known_as(&bookie.config.advertise)
        .grpc(service)
        .serve(listener, async { drop(closed.await) });
    let work = async {
        let result = bookie.open_and_work(metrics).await;
        lifecycle.set_ready(false);
        drop(close);
        result
    };
    futures::future::join(work, server).await.0
}

struct Bookie {
    env: Env,
    config: BookieConfig,
    lifecycle: Lifecycle,
    serving: Arc<OnceLock<Serving>>,
    gauges: Gauges,
    zone: Zone,
}

impl Bookie {
    async fn open_and_work(&self, metrics: StoreMetrics) -> Result<(), BookieError> {
        let BookieConfig { data_dir, extent_bytes, max_disk_bytes, shared_dir, .. } = self.config.clone();
        let failed = |problem| BookieError::Store { dir: self.config.data_dir.clone(), problem };
        let mut dir = DataDir::open(&self.env, &data_dir, "bookie").await?;
        // A new extent holds appends up for five flushes. Bookies that start together get the same entries, so with first
        // extents of one size they would all pause at once, and no majority could hide that.
        let first_extent_share = 0.25 + 0.75 * self.env.random.fraction();
        // The store is created before the cluster is joined, so a directory that has joined must have one.
        let must_exist = dir.cluster().is_some();
        let config =
            StoreConfig { dir: data_dir, extent_bytes, first_extent_share, max_disk_bytes, shared_dir, must_exist };
        let (store, mut storing) = Store::open(&self.env, config, metrics).await.map_err(failed)?;
        tokio::select! {
            biased;
            Ok(Err(problem)) = &mut storing => return Err(failed(problem)),
            () = self.lifecycle.stopping() => {}
            Err(error) = self.take_part(&mut dir, &store) => return Err(error),
        }
        // All that was answered is on disk with or without the marker.
        store.mark().await.ok();
        Ok(())
    }

    async fn take_part(&self, dir: &mut DataDir, store: &Store) -> Result<Infallible, BookieError> {
        let id = NodeId(dir.node());
        let serve = |cluster| {
            let target = Target { cluster, bookie: id.0 };
            self.serving.get_or_init(|| Serving { store: store.clone(), target, resumed: SetOnce::new() })
        };
        if let Some(cluster) = dir.cluster() {
            serve(cluster);
        }
        let metadata = MetadataClient::connect_as_bookie(&self.env, &self.config.metadata).await?;
        let cluster = metadata.catalog().counters().cluster.0;
        dir.join(&self.env, cluster).await?;
        let serving = serve(cluster);
        history::compare(id, store, &metadata).await?;
        serving.resumed.set(()).ok();
        let (link, _attaching) = StoreLink::start(self.config.store.clone(), &metadata).await?;

        metadata.until_reached(&self.config.advertise).await;

        let report = watch::Sender::new(Report::default());
        let peers = || Bookies::new(&self.env, &metadata, self.zone.clone());
        // Before the first heartbeat, which must not claim that no copy is missing.
        let repairer = Repairer::new(peers(), id, store, &metadata, self.config.repair_bytes_per_second, &report);
        report::update(store, &report, &self.gauges);
        let _registered =
            metadata.register(self.registration(id), report.subscribe()).map_err(BookieError::Register)?;
        let _following = tidelog_env::spawn(follow::deletions(store.clone(), metadata.clone()));
        let _progressing = tidelog_env::spawn(report::progress(store.clone(), report.clone()));
        let _reporting = tidelog_env::spawn(report::run(store.clone(), report, self.gauges.clone()));
        let _repairing = tidelog_env::spawn(repairer.run());
        let _scrubbing = tidelog_env::spawn(scrub::run(store.clone()));
        let _tiering = tidelog_env::spawn(Worker::new(&self.env, &metadata, store, link.clone(), peers()).run(id));
        let _reloading = tidelog_env::spawn(follow::reload_after_losses(id, store.clone(), metadata.clone()));

        tokio::select! {
            why = link.until_superseded(&metadata) => Err(BookieError::Superseded(why)),
            never = self.stay_ready(id, &metadata) => match never {},
        }
    }

    async fn stay_ready(&self, id: NodeId, metadata: &MetadataClient) -> Infallible {
        let address = &self.config.advertise;
        let mut catalogs = metadata.watch();
        catalogs
            .wait_for(|catalog| catalog.node(id).is_some_and(|node| node.up && node.address == *address))
            .await
            .ok();
        tracing::info!(%id, %address, "the bookie is ready");
        self.lifecycle.set_ready(true);
        std::future::pending().await
    }

    fn registration(&self, id: NodeId) -> Registration {
        let BookieConfig { advertise, zone, .. } = self.config.clone();
        Registration {
            id,
            role: NodeRole::Bookie,
            address: advertise,
            client_address: String::new(),
            kafka_address: String::new(),
            zone,
            release: tidelog_proto::Release::current(),
        }
    }
}
