//! A metadata node: opens its directory, runs Raft, forms or joins the group, and serves while it leads.

mod bootstrap;
mod clock;
mod config;
mod following;
mod founding;
mod leader;
mod metrics;
mod releases;
mod replace;
mod service;
mod streams;
mod tenure;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use tidelog_env::network::Listener;
use tidelog_env::{Env, Task};
use tidelog_node::bucket::BucketError;
use tidelog_node::data_dir::{DataDir, DataDirError, Problem};
use tidelog_node::lifecycle::Lifecycle;
use tidelog_node::server::Server;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::clock::MemberClock;
pub use self::config::{Examine, MetadataConfig, RunError};
use self::leader::Leadership;
use crate::bucket::{StoreLink, keeper};
use crate::raft::{self, Applied, Group, Identity, Log, Machine, Network, Probation, Pulse, Raft};
use crate::store::{self, Files, Stored};
use crate::timing;

/// A process that was killed a moment ago may still hold the directory.
const LOCK_PATIENCE: Duration = Duration::from_millis(300);

/// How long a node whose cluster has been superseded goes on answering, so that brokers and bookies hear of it.
const FAREWELL: Duration = Duration::from_secs(1);

/// What the parts of a running node share.
struct Node {
    env: Env,
    group: Group,
    store: StoreLink,
    clock: MemberClock,
    /// Present while this node leads and a majority answers it.
    leadership: watch::Sender<Option<Arc<Leadership>>>,
    /// Why the cluster must stop, once this node has found as its leader that the object store has passed to another.
    superseded: watch::Sender<Option<BucketError>>,
    /// How they were doing when this node last led.
    snapshots: parking_lot::Mutex<keeper::Progress>,
    proposals: prometheus_client::metrics::counter::Counter,
    nodes_marked_down: prometheus_client::metrics::counter::Counter,
}

/// Runs a metadata node until [`Lifecycle::stop`] is called or it can go on no longer. Dropping the future is a crash.
pub async fn run(
    env: Env,
    config: MetadataConfig,
    listener: Box<dyn Listener>,
    lifecycle: Lifecycle,
) -> Result<(), RunError> {
    config.check()?;
    let dir = Arc::new(Mutex::new(lock_dir(&env, &config).await?));
    let (group, _writing) = start_raft(&env, config, &dir).await?;
    let store = StoreLink::new(group.me.config.store.clone(), group.me.applied.watch());
    let node = Arc::new(Node {
        env,
        group,
        store,
        clock: MemberClock::default(),
        leadership: watch::Sender::default(),
        superseded: watch::Sender::default(),
        snapshots: Default::default(),
        proposals: Default::default(),
        nodes_marked_down: Default::default(),
    });

    let close = CancellationToken::new();
    let server = Server::new(&lifecycle, metrics::registry(&node))
        .grpc(raft::serve(node.group.clone()))
        .grpc(service::serve(node.clone()));
    let working = async {
        let ended = tokio::select! {
            () = lifecycle.stopping() => Ok(()),
            Err(error) = take_part(&node, &dir, &lifecycle) => Err(error),
        };
        lifecycle.set_ready(false);
        node.group.transfer_leadership().await;
        drop(node.group.raft.shutdown().await);
        close.cancel();
        ended
    };
    tokio::join!(working, server.serve(listener, close.cancelled())).0
}

async fn lock_dir(env: &Env, config: &MetadataConfig) -> Result<DataDir, DataDirError> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match DataDir::open(env, &config.data_dir, "metadata").await {
            Err(DataDirError { problem: Problem::Locked, .. }) if Instant::now() < deadline => {}
            opened => return opened,
        }
        tokio::time::sleep(LOCK_PATIENCE / 30).await;
    }
}

async fn start_raft(env: &Env, config: MetadataConfig, dir: &Arc<Mutex<DataDir>>) -> Result<(Group, Task), RunError> {
    let (incarnation, stored_cluster) = {
        let dir = dir.lock().await;
        (dir.node(), dir.cluster())
    };
    let path = config.data_dir.clone();
    let files = Files { env: env.clone(), dir: path.clone(), lock: Arc::<Mutex<DataDir>>::downgrade(dir) };
    let Stored { log_file, log, vote, snapshot } =
        env.on_disk(move |disk| store::open(disk, &path, stored_cluster.is_some())).await?;

    let applied = Arc::new(Applied::default());
    let machine = Machine::new(files.clone(), snapshot, applied.clone());
    let probation = Probation::new(log.last().is_some(), Instant::now());
    let pulse = Arc::new(Pulse::new(Instant::now()));
    let (log, writing) = Log::start(files, log_file, log, vote, pulse.clone());
    let me = Arc::new(Identity { config, incarnation, stored_cluster, applied, log: log.clone(), probation, pulse });
    let network = Network { env: env.clone(), me: me.clone() };
    let raft = Raft::new(incarnation, raft::config(), network, log, machine).await.map_err(RunError::raft)?;
    Ok((Group { raft, me }, writing))
}

async fn take_part(node: &Node, dir: &Mutex<DataDir>, lifecycle: &Lifecycle) -> Result<Infallible, RunError> {
    let serving = async {
        bootstrap::enter_group(&node.env, &node.group).await?;
        let hear_peers = async {
            raft::hear_peers(&node.env, &node.group).await;
            std::future::pending::<Infallible>().await
        };
        let stay_ready = async {
            remember_cluster(node, dir).await?;
            if node.group.me.config.read_only.is_some() && !node.group.me.applied.catalog().store().is_read_only() {
                return Err(RunError::NotReadOnly);
            }
            node.store.check().await?;
            Ok(report_readiness(node, lifecycle).await)
        };
        tokio::select! {
            failed = stay_ready => failed,
            error = leader::lead_when_elected(node) => Err(error.into()),
            Err(error) = releases::until_outdated(node) => Err(RunError::Outdated(error)),
            never = node.clock.run(&node.group.me.applied) => match never {},
            error = until_superseded(node) => Err(error.into()),
            never = hear_peers => match never {},
            never = raft::keep_led(&node.env, &node.group) => match never {},
            never = snapshot_when_due(&node.group) => match never {},
        }
    };
    tokio::select! {
        biased;
        error = raft_failure(&node.group) => Err(error),
        failed = serving => failed,
    }
}

async fn remember_cluster(node: &Node, dir: &Mutex<DataDir>) -> Result<(), DataDirError> {
    let applied = &node.group.me.applied;
    // `applied` holds the sender, so the channel cannot close.
    drop(applied.watch().wait_for(|catalog| catalog.version() > 0).await);
    dir.lock().await.join(&node.env, applied.catalog().counters().cluster.0).await
}

async fn until_superseded(node: &Node) -> BucketError {
    let why = node.superseded.subscribe().wait_for(Option::is_some).await.ok().and_then(|why| why.clone());
    tokio::time::sleep(FAREWELL).await;
    why.expect("the node holds the sender, so the channel cannot close")
}

/// A node is ready while it leads, or knows another that does. That one must have reached it, perhaps at a new address.
async fn report_readiness(node: &Node, lifecycle: &Lifecycle) -> Infallible {
    let (mut raft_state, mut leadership) = (node.group.raft.server_metrics(), node.leadership.subscribe());
    loop {
        let leader = raft_state.borrow_watched().current_leader;
        let is_reached = node.group.me.pulse.has_heard_leader();
        let follows = is_reached && leader.is_some_and(|leader| leader != node.group.me.incarnation);
        lifecycle.set_ready(leadership.borrow_and_update().is_some() || follows);
        tokio::select! {
            Ok(()) = raft_state.changed() => {}
            _ = leadership.changed() => {}
            () = tokio::time::sleep(timing::HEARTBEAT_INTERVAL / 5), if !is_reached && !lifecycle.is_ready() => {}
        }
    }
}

async fn snapshot_when_due(group: &Group) -> Infallible {
    loop {
        group.me.applied.snapshot_due.notified().await;
        // It fails only if Raft has stopped, which `raft_failure` reports.
        drop(group.raft.trigger().snapshot().await);
    }
}

async fn raft_failure(group: &Group) -> RunError {
    // This channel is quiet while all is well, and closes when Raft stops.
    let mut raft_state = group.raft.server_metrics();
    while raft_state.changed().await.is_ok() {}
    match group.metrics().running_state {
        Err(fatal) => RunError::raft(fatal),
        Ok(()) => RunError::raft("its task ended"),
    }
}
