//! The simulated cluster, as a scenario sees it. It restarts whatever has exited, as a service manager would.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::LocalBoxFuture;
use tidelog_checker::{Load, Log, WriterKind};
use tidelog_client::Client;
use tidelog_env::Env;
use tidelog_env::random::Random;
use tidelog_metadata::{Catalog, MetadataClient, ObjectKind, ObjectName, Partition, Segment};
use tidelog_proto::{LogKind, NodeId, SettingsChange};
use tidelog_test_disk::MemoryDisk;
use tokio::time::{Instant, sleep, timeout};

use crate::bucket::SimulatedStore;
use crate::dice::Dice;
use crate::links::Links;
use crate::node::{Node, Process, Role, Shape};
use crate::world::Errands;
use crate::{observer, seams};

/// The host of the scenario and of all clients.
pub(crate) const CLIENTS: &str = "clients";

/// The topic that scenarios write to.
pub(crate) const TOPIC: &str = "orders";

/// How long a cluster without faults may take to get where it should. Hung connections alone take a quarter minute.
const PATIENCE: Duration = Duration::from_secs(180);

const POLL: Duration = Duration::from_millis(50);

pub(crate) type Script = fn(Rc<Cluster>) -> LocalBoxFuture<'static, Result<()>>;

pub(crate) struct Cluster {
    pub(crate) env: Env,
    pub(crate) dice: Dice,
    pub(crate) shape: Shape,
    pub(crate) metadata: MetadataClient,
    pub(crate) client: Client,
    pub(crate) nodes: Vec<Rc<Node>>,
    pub(crate) store: SimulatedStore,
    pub(crate) links: Rc<RefCell<Links>>,
    pub(crate) errands: Errands,
    /// The nodes whose disks have been full at some time.
    pub(crate) filled: RefCell<std::collections::BTreeSet<String>>,
}

impl Cluster {
    /// Waits for the cluster to form, and runs `script` on it while watching its processes and its catalog.
    pub(crate) async fn host(
        nodes: Vec<Rc<Node>>,
        store: SimulatedStore,
        shape: Shape,
        dice: Dice,
        errands: Errands,
        script: Script,
    ) -> Result<()> {
        let env = seams::env(&MemoryDisk::new(0), &Arc::default(), Dice::new(dice.next_u64()));
        until("every node is ready", async || nodes.iter().all(|node| node.is_ready())).await?;
        let metadata = MetadataClient::connect(&env, &shape.metadata_addresses()).await?;
        let brokers = nodes.iter().filter(|node| node.role == Role::Broker).map(|node| node.address());
        let client = Client::connect_in(&env, brokers, Default::default()).await?;
        let cluster = Rc::new(Self {
            env,
            dice,
            shape,
            metadata,
            client,
            nodes,
            store,
            links: Rc::default(),
            filled: RefCell::default(),
            errands,
        });
        tokio::select! {
            biased;
            outcome = cluster.supervise() => outcome,
            outcome = observer::watch(&cluster.metadata, &cluster.store) => outcome,
            outcome = script(cluster.clone()) => outcome,
        }
    }

    async fn supervise(&self) -> Result<()> {
        loop {
            sleep(POLL).await;
            for node in &self.nodes {
                let process = node.process.borrow().clone();
                match process {
                    Process::Exited(Some(error)) if !node.may_fail.get() => bail!("{} exited: {error}", node.host),
                    Process::Exited(error) => {
                        tracing::info!(node.host, error, "exited");
                        self.end_process(node, MemoryDisk::crash_process);
                    }
                    Process::Absent if node.kept_down.get() == 0 => self.start_process(node),
                    Process::Absent | Process::Running => {}
                }
            }
        }
    }

    /// Ends the node's process, if it has one, and does `to_disk` at that same moment.
    pub(crate) fn end_process(&self, node: &Rc<Node>, to_disk: fn(&MemoryDisk)) {
        let node = node.clone();
        self.errands.push(move |sim| {
            to_disk(&node.disk);
            sim.crash(node.host.as_str());
            node.process.replace(Process::Absent);
        });
    }

    fn start_process(&self, node: &Rc<Node>) {
        tracing::info!(node.host, "starts");
        let node = node.clone();
        self.errands.push(move |sim| {
            node.lifecycle.take();
            node.process.replace(Process::Running);
            sim.bounce(node.host.as_str());
        });
    }

    pub(crate) fn all(&self, role: Role) -> Vec<Rc<Node>> {
        self.nodes.iter().filter(|node| node.role == role).cloned().collect()
    }

    /// The node that the catalog knows under `id`.
    pub(crate) fn node(&self, id: NodeId) -> Option<Rc<Node>> {
        let address = self.metadata.catalog().node(id)?.address.clone();
        self.nodes.iter().find(|node| node.address() == address).cloned()
    }

    /// The first partition of [`TOPIC`].
    pub(crate) fn partition(&self) -> Result<Partition> {
        self.first_partition(TOPIC)
    }

    pub(crate) fn first_partition(&self, topic: &str) -> Result<Partition> {
        let catalog = self.metadata.catalog();
        let first = catalog.topic_named(topic).and_then(|topic| catalog.partition(topic.partitions[0]));
        first.cloned().context("there is no topic")
    }

    /// The owner of the first partition of [`TOPIC`].
    pub(crate) fn owner(&self) -> Result<Rc<Node>> {
        self.partition()?.owner.and_then(|id| self.node(id)).context("the partition has no owner")
    }

    /// A light load on [`TOPIC`], through all brokers.
    pub(crate) fn load(&self) -> Load {
        Load {
            servers: self.all(Role::Broker).iter().map(|broker| broker.address()).collect(),
            topic: TOPIC.to_owned(),
            writers: vec![WriterKind::Idempotent],
            interval: Duration::from_millis(100),
            burst: 1,
            body_bytes: 12..=40,
            call_timeout: Duration::from_secs(3),
        }
    }

    pub(crate) async fn create_topic(&self, settings: SettingsChange) -> Result<()> {
        self.client.create_topic(TOPIC, settings).await?;
        self.metadata.sync().await?;
        Ok(())
    }

    /// Restarts the brokers, which empties their caches and has every segment sealed, and waits for complete copies.
    pub(crate) async fn seal_and_heal(&self) -> Result<()> {
        self.kill_all(Role::Broker).lasting(Duration::from_millis(10)).await;
        let is_at_rest = |catalog: &Catalog, segment: &Segment| {
            let covered = catalog.partition(segment.id.partition).map_or(0, |partition| partition.upkeep.covered);
            segment.seal.is_some() && (segment.id.log != LogKind::Messages || segment.id.number < covered)
        };
        let all_sealed =
            async || self.metadata.sync().await.is_ok_and(|now| now.segments().all(|s| is_at_rest(&now, s)));
        let stay_sealed = async {
            until("every segment is sealed", all_sealed).await?;
            sleep(Duration::from_secs(1)).await;
            until("every segment is sealed", all_sealed).await
        };
        // The last word of a client that is leaving may open another, also just after the last has been sealed.
        if timeout(Duration::from_secs(20), stay_sealed).await.is_err() {
            self.kill_all(Role::Broker).lasting(Duration::from_millis(10)).await;
        }
        until("every segment is sealed", all_sealed).await?;
        self.until_healthy().await
    }

    /// Has a partition tiered up to `end`, and compacted if its topic is. Without a store, it waits for segments to age.
    pub(crate) async fn settle(&self, log: Log, end: u64) -> Result<()> {
        if self.shape.has_store {
            until("the topic is sealed", async || self.client.offload_topic(log.topic).await.is_ok()).await?;
        }
        let reached = || {
            let catalog = self.metadata.catalog();
            let partition = catalog.partition(catalog.topic_named(log.topic)?.partitions[log.partition as usize])?;
            let is_compacted = catalog.settings_of(partition.id)?.compact;
            Some(if is_compacted { partition.upkeep.compacted_to } else { catalog.tiered_end(partition) }.0)
        };
        until(&format!("{log} is tiered up to {end}"), async || reached() >= Some(end)).await
    }

    /// Gives a store to a cluster that has none, as an operator does.
    pub(crate) async fn add_store(&self) {
        let broker = self.dice.pick(&self.all(Role::Broker));
        broker.names_store.set(true);
        self.kill(&broker).lasting(Duration::from_millis(10)).await;
    }

    /// Waits until the bucket holds the catalog's objects and nothing else, and no work on them is left.
    pub(crate) async fn until_bucket_is_tidy(&self) -> Result<()> {
        until("the bucket is tidy", async || {
            let (catalog, mut stored) = (self.metadata.catalog(), BTreeSet::from_iter(self.store.segments().await));
            for segment in catalog.segments_and_set_aside() {
                let Ok(names) = self.store.objects_of(segment).await else { return false };
                if !names.iter().all(|name| stored.remove(name)) {
                    return false;
                }
            }
            // A page whose segments have all been recalled waits for the next sweep of the whole bucket.
            let may_wait = |name: &ObjectName| {
                matches!(name.kind, ObjectKind::Page(_)) && catalog.manifests(name.segment.partition).next().is_some()
            };
            catalog.claims().next().is_none() && !self.store.has_open_uploads() && stored.iter().all(may_wait)
        })
        .await
    }

    /// Waits until the cluster has said for some seconds that nothing is wrong, with all nodes that may run ready.
    pub(crate) async fn until_healthy(&self) -> Result<()> {
        /// Long enough for a bookie to notice a copy that it lacks, and to report it.
        const STEADY: Duration = Duration::from_secs(2);

        let (mut healthy_since, mut problems) = (Instant::now(), Vec::new());
        let healthy = until("the cluster is healthy", async || {
            sleep(POLL * 3).await;
            problems = self.client.cluster().await.map_or_else(|error| vec![error.message], |status| status.problems);
            let unready = self.nodes.iter().filter(|node| node.kept_down.get() == 0 && !node.is_ready());
            problems.extend(unready.map(|node| format!("{} is not ready", node.host)));
            if !problems.is_empty() {
                healthy_since = Instant::now();
            }
            healthy_since.elapsed() >= STEADY
        });
        healthy.await.with_context(|| problems.join("; "))
    }
}

/// Waits for something that a cluster without faults must bring about.
pub(crate) async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !condition().await {
        anyhow::ensure!(Instant::now() < deadline, "waited in vain until {what}");
        sleep(POLL).await;
    }
    Ok(())
}
