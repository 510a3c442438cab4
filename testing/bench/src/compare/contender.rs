//! A running cluster of any of the systems.

use std::fmt;
use std::path::Path;

use rustix::process::Signal;
use serde::Serialize;
use tidelog_harness::{Cluster, Minio, Process, Sandbox};

use super::{nats, rabbitmq};

pub(super) const COPIES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum System {
    Tidelog,
    Quorum,
    Streams,
    JetStream,
    /// Tidelog, with its bookies uploading to MinIO on the same cores and disk.
    Tiering,
    /// The build of Tidelog that `--against` names.
    OtherBuild,
}

impl System {
    pub(super) const ALL: [Self; 5] = [Self::Tidelog, Self::Quorum, Self::Streams, Self::JetStream, Self::Tiering];
    pub(super) const COMPARED: [Self; 4] = [Self::Tidelog, Self::Quorum, Self::Streams, Self::JetStream];
    pub(super) const PEERS: [Self; 3] = [Self::Quorum, Self::Streams, Self::JetStream];
    pub(super) const BUILDS: [Self; 2] = [Self::Tidelog, Self::OtherBuild];

    /// What `tidelog-load` calls it.
    pub(super) fn argument(self) -> &'static str {
        match self {
            Self::Tidelog | Self::Tiering | Self::OtherBuild => "tidelog",
            Self::Quorum => "quorum",
            Self::Streams => "streams",
            Self::JetStream => "jetstream",
        }
    }
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tidelog => "Tidelog",
            Self::Quorum => "quorum queues",
            Self::Streams => "RabbitMQ streams",
            Self::JetStream => "JetStream",
            Self::Tiering => "Tidelog with tiering",
            Self::OtherBuild => "the other build",
        })
    }
}

/// Dropping it kills its processes and removes their data.
pub(super) struct Contender {
    pub(super) system: System,
    /// Where clients connect.
    pub(super) servers: Vec<String>,
    processes: Processes,
}

enum Processes {
    Tidelog {
        cluster: Box<Cluster>,
        _store: Option<Minio>,
    },
    /// In the order of the servers.
    Peer {
        nodes: Vec<Process>,
        sandbox: Sandbox,
    },
}

impl Contender {
    pub(super) fn start(system: System, other_build: Option<&Path>) -> Self {
        let peer = |start: fn(&Sandbox) -> _| {
            let sandbox = Sandbox::new();
            let (servers, nodes) = start(&sandbox);
            Self { system, servers, processes: Processes::Peer { nodes, sandbox } }
        };
        let tidelog = |store: Option<Minio>| {
            let mut cluster = Cluster::plan(COPIES, COPIES, COPIES);
            if let (System::OtherBuild, Some(binary)) = (system, other_build) {
                cluster = cluster.with_binary(binary);
            }
            if let Some(minio) = &store {
                cluster = cluster.with_variables(minio.variables()).with_store(minio.store().url());
            }
            cluster.start_all();
            cluster.wait_healthy();
            let servers = cluster.servers();
            Self { system, servers, processes: Processes::Tidelog { cluster: cluster.into(), _store: store } }
        };
        match system {
            System::Tidelog | System::OtherBuild => tidelog(None),
            System::Tiering => tidelog(Some(Minio::start_process())),
            System::Quorum => peer(|sandbox| rabbitmq::start(sandbox, rabbitmq::AMQP_PORTS)),
            System::Streams => peer(|sandbox| rabbitmq::start(sandbox, rabbitmq::STREAM_PORTS)),
            System::JetStream => peer(nats::start),
        }
    }

    /// Of all its processes. The page cache is not counted.
    pub(super) fn memory_bytes(&self) -> u64 {
        match &self.processes {
            Processes::Tidelog { cluster, .. } => cluster.nodes().map(|node| node.process().memory_bytes()).sum(),
            Processes::Peer { nodes, .. } => nodes.iter().map(Process::memory_bytes).sum(),
        }
    }

    pub(super) fn disk_bytes(&self) -> u64 {
        match &self.processes {
            Processes::Tidelog { cluster, .. } => cluster.sandbox.used_bytes(),
            Processes::Peer { sandbox, .. } => sandbox.used_bytes(),
        }
    }

    /// kill -9 of the process behind one of the servers.
    pub(super) fn kill(&mut self, server: &str) {
        let place = self.servers.iter().position(|it| it == server).expect("it is one of the servers");
        match &mut self.processes {
            Processes::Tidelog { cluster, .. } => cluster.brokers[place].kill(),
            Processes::Peer { nodes, .. } => nodes[place].signal(Signal::KILL),
        }
    }
}
