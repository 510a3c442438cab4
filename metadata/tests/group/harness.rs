//! Metadata nodes in this process, on real directories and loopback ports.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::BoxFuture;
use tempfile::TempDir;
use tidelog_env::network::{Arrival, Listener};
use tidelog_env::{Env, Task};
use tidelog_metadata::{
    Catalog, Command, MetadataClient, MetadataConfig, MetadataError, NodeRole, Outcome, Registered, Registration,
    Report, RunError,
};
use tidelog_node::lifecycle::Lifecycle;
use tidelog_proto::{NodeId, TopicSettings};
use tokio::sync::watch;

/// Only a hung test waits this long.
const PATIENCE: Duration = Duration::from_secs(90);

pub(crate) async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("the awaited condition comes true")
}

/// A port that stays bound between a node's lives, so that no other test can take it. While no node serves it,
/// connections to it hang, as those to a frozen node do.
#[derive(Clone)]
pub(crate) struct Port(Arc<dyn Listener>, Arc<AtomicUsize>);

impl Listener for Port {
    fn accept(&self) -> BoxFuture<'_, std::io::Result<Arrival>> {
        Box::pin(async { self.0.accept().await.inspect(|_| _ = self.1.fetch_add(1, Relaxed)) })
    }

    fn address(&self) -> SocketAddr {
        self.0.address()
    }
}

pub(crate) struct Group {
    pub env: Env,
    pub peers: BTreeMap<u64, String>,
    root: TempDir,
    ports: BTreeMap<u64, Port>,
    running: BTreeMap<u64, (Lifecycle, Task<Result<(), RunError>>)>,
}

impl Group {
    /// A group whose nodes have addresses and do not run yet.
    pub(crate) async fn plan(size: u64) -> Self {
        let (env, root) = (Env::real(), tempfile::tempdir().unwrap());
        let mut group = Self { env, root, peers: BTreeMap::new(), ports: BTreeMap::new(), running: BTreeMap::new() };
        for id in 1..=size {
            group.bind(id).await;
        }
        group
    }

    pub(crate) async fn formed(size: u64) -> (Self, MetadataClient) {
        let mut group = Self::plan(size).await;
        (1..=size).for_each(|id| group.start(id));
        for id in 1..=size {
            group.ready(id).await;
        }
        let client = group.client().await;
        (group, client)
    }

    /// Gives a node an address that it did not have before, and returns the port that it had.
    pub(crate) async fn bind(&mut self, id: u64) -> Option<Port> {
        let port = Port(self.env.network.listen("127.0.0.1:0").await.unwrap().into(), Arc::default());
        self.place(id, port)
    }

    pub(crate) fn place(&mut self, id: u64, port: Port) -> Option<Port> {
        self.peers.insert(id, port.address().to_string());
        self.ports.insert(id, port)
    }

    /// How many connections a node's port has accepted.
    pub(crate) fn connections(&self, id: u64) -> usize {
        self.ports[&id].1.load(Relaxed)
    }

    pub(crate) fn dir(&self, id: u64) -> PathBuf {
        self.root.path().join(id.to_string())
    }

    pub(crate) fn config(&self, id: u64) -> MetadataConfig {
        MetadataConfig {
            id,
            peers: self.peers.clone(),
            data_dir: self.dir(id),
            join: false,
            store: Default::default(),
            read_only: None,
            release: tidelog_proto::Release::current(),
        }
    }

    pub(crate) fn start(&mut self, id: u64) {
        self.start_with(id, self.config(id));
    }

    pub(crate) fn start_with(&mut self, id: u64, config: MetadataConfig) {
        let (lifecycle, port) = (Lifecycle::default(), Box::new(self.ports[&id].clone()));
        let node = tidelog_env::spawn(tidelog_metadata::run(self.env.clone(), config, port, lifecycle.clone()));
        self.running.insert(id, (lifecycle, node));
    }

    pub(crate) async fn ready(&mut self, id: u64) {
        let (lifecycle, node) = self.running.get_mut(&id).unwrap();
        tokio::select! {
            () = in_time(lifecycle.ready()) => {}
            ended = node => panic!("node {id} ended: {ended:?}"),
        }
    }

    pub(crate) async fn ended(&mut self, id: u64) -> Result<(), RunError> {
        in_time(self.running.remove(&id).unwrap().1).await.unwrap()
    }

    pub(crate) async fn stop(&mut self, id: u64) {
        self.running[&id].0.stop();
        self.ended(id).await.unwrap();
    }

    pub(crate) async fn crash(&mut self, id: u64) {
        let (_, node) = self.running.remove(&id).unwrap();
        node.abort();
        assert!(node.await.unwrap_err().is_cancelled());
    }

    pub(crate) async fn wipe(&mut self, id: u64) {
        self.stop(id).await;
        std::fs::rename(self.dir(id), self.root.path().join(format!("wiped-{id}"))).unwrap();
    }

    pub(crate) async fn client(&self) -> MetadataClient {
        let addresses: Vec<_> = self.peers.values().cloned().collect();
        in_time(MetadataClient::connect(&self.env, &addresses)).await.unwrap()
    }

    /// The value that a node's `/metrics` shows.
    pub(crate) async fn metric(&self, id: u64, name: &str) -> u64 {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let (mut connection, mut page) = (self.env.network.connect(&self.peers[&id]).await.unwrap(), String::new());
        connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
        in_time(connection.read_to_string(&mut page)).await.unwrap();
        let prefix = format!("tidelog_metadata_{name} ");
        page.lines().find_map(|line| line.strip_prefix(&prefix)).expect(&page).parse().unwrap()
    }
}

/// Asks until there is an answer, for conditions that nothing announces.
pub(crate) async fn eventually<T>(mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    in_time(async {
        loop {
            if let Some(answer) = ask().await {
                return answer;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await
}

pub(crate) async fn leader(client: &MetadataClient) -> u64 {
    eventually(async || Some(client.status().await.ok()?.members.iter().find(|member| member.leader)?.id)).await
}

pub(crate) async fn catalog_where(client: &MetadataClient, holds: impl Fn(&Catalog) -> bool) -> Arc<Catalog> {
    in_time(client.watch().wait_for(|catalog| holds(catalog))).await.unwrap().clone()
}

/// Proposes until the leader answers, which a loaded machine can delay past the client's own patience.
pub(crate) async fn decide(client: &MetadataClient, command: Command) -> Result<Outcome, MetadataError> {
    eventually(async || {
        Some(client.propose(command.clone()).await)
            .filter(|answer| matches!(answer, Ok(_) | Err(MetadataError::Refused(_))))
    })
    .await
}

pub(crate) fn registration(id: u64, role: NodeRole) -> Registration {
    let address = format!("127.0.0.1:{id}");
    Registration {
        id: NodeId(id),
        role,
        client_address: address.clone(),
        address,
        kafka_address: String::new(),
        release: tidelog_proto::Release::current(),
        zone: String::new(),
    }
}

pub(crate) async fn register(client: &MetadataClient, id: u64, role: NodeRole) -> Registered {
    let report = watch::channel(Report { writable: role == NodeRole::Bookie, ..Report::default() }).1;
    let registered = client.register(registration(id, role), report).unwrap();
    catalog_where(client, |catalog| catalog.node(NodeId(id)).is_some_and(|node| node.up)).await;
    registered
}

pub(crate) fn create(name: &str, partitions: u32) -> Command {
    let settings = TopicSettings { partitions, replicas: 1, ..TopicSettings::default() };
    Command::CreateTopic { name: name.to_owned(), settings, token: 1, kafka: Default::default() }
}
