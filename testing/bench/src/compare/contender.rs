//! A running cluster of any of the systems.

use std::fmt;
use std::path::Path;

use clap::ValueEnum;
use rustix::process::Signal;
use serde::Serialize;
use tidelog_harness::{Cluster, Minio, Process, Sandbox, run, wait_until};

use super::{elasticmq, kafka, nats, pulsar, rabbitmq};

pub(super) const COPIES: usize = 3;

const TOKEN: &str = "the-token-of-this-comparison-only";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(super) enum System {
    Tidelog,
    /// Tidelog, with Kafka's Java client
    Java,
    Kafka,
    /// Kafka, with a flush for each write
    KafkaFlushing,
    Pulsar,
    Quorum,
    Streams,
    JetStream,
    /// Tidelog, with TLS on every connection
    Tls,
    /// Tidelog, with its bookies uploading to MinIO on the same cores and disk
    Tiering,
    /// The build of Tidelog that `--against` names.
    #[value(skip)]
    OtherBuild,
    /// `tidelog dev`: one process, and one copy that is flushed.
    #[value(skip)]
    Dev,
    #[value(skip)]
    ElasticMq,
}

impl System {
    pub(super) const COMPARED: [Self; 8] = [
        Self::Tidelog,
        Self::Java,
        Self::Kafka,
        Self::KafkaFlushing,
        Self::Pulsar,
        Self::Quorum,
        Self::Streams,
        Self::JetStream,
    ];
    pub(super) const PEERS: [Self; 6] =
        [Self::Kafka, Self::KafkaFlushing, Self::Pulsar, Self::Quorum, Self::Streams, Self::JetStream];
    pub(super) const BUILDS: [Self; 2] = [Self::Tidelog, Self::OtherBuild];

    /// What the load generators call it.
    pub(super) fn argument(self) -> &'static str {
        match self {
            Self::Tidelog | Self::Tls | Self::Tiering | Self::OtherBuild | Self::Dev => "tidelog",
            Self::Java | Self::Kafka | Self::KafkaFlushing => "kafka",
            Self::Pulsar => "pulsar",
            Self::Quorum => "quorum",
            Self::Streams => "streams",
            Self::JetStream => "jetstream",
            Self::ElasticMq => unreachable!("no load generator calls the SQS API"),
        }
    }

    pub(super) fn has_java_client(self) -> bool {
        matches!(self, Self::Java | Self::Kafka | Self::KafkaFlushing | Self::Pulsar)
    }

    pub(super) fn is_on_jvms(self) -> bool {
        matches!(self, Self::Kafka | Self::KafkaFlushing | Self::Pulsar | Self::ElasticMq)
    }

    pub(super) fn has_partitions(self) -> bool {
        !matches!(self, Self::Quorum | Self::Streams | Self::JetStream)
    }

    /// Whether its client can ack single messages.
    pub(super) fn has_queues(self) -> bool {
        !matches!(self, Self::Streams | Self::Java)
    }
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tidelog => "Tidelog",
            Self::Java => "Tidelog, Java client",
            Self::Kafka => "Kafka",
            Self::KafkaFlushing => "Kafka, flushing",
            Self::Pulsar => "Pulsar",
            Self::Quorum => "quorum queues",
            Self::Streams => "RabbitMQ streams",
            Self::JetStream => "JetStream",
            Self::Tls => "Tidelog with TLS",
            Self::Tiering => "Tidelog with tiering",
            Self::OtherBuild => "the other build",
            Self::Dev => "tidelog dev",
            Self::ElasticMq => "ElasticMQ",
        })
    }
}

/// Dropping it kills its processes and removes their data.
pub(super) struct Contender {
    pub(super) system: System,
    /// Where clients connect.
    pub(super) servers: Vec<String>,
    /// What else they need to get in.
    pub(super) flags: Vec<String>,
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
            Self { system, servers, flags: Vec::new(), processes: Processes::Peer { nodes, sandbox } }
        };
        let tidelog = |store: Option<Minio>| {
            let mut cluster =
                if system == System::Dev { Cluster::plan_dev() } else { Cluster::plan(COPIES, COPIES, COPIES) };
            if let (System::OtherBuild, Some(binary)) = (system, other_build) {
                cluster = cluster.with_binary(binary);
            }
            if let Some(minio) = &store {
                cluster = cluster.with_variables(minio.variables()).with_store(minio.store().url());
            }
            let mut flags = Vec::new();
            if system == System::Tls {
                (cluster, flags) = secured(cluster);
            }
            cluster.start_all();
            wait_until("the cluster to report no problem", || {
                run(&mut cluster.cli(&["cluster", "status"])).status.success()
            });
            let servers = if system == System::Java { vec![cluster.bootstrap()] } else { cluster.servers() };
            Self { system, servers, flags, processes: Processes::Tidelog { cluster: cluster.into(), _store: store } }
        };
        match system {
            System::Tidelog | System::Java | System::Tls | System::OtherBuild | System::Dev => tidelog(None),
            System::Kafka => peer(|sandbox| kafka::start(sandbox, false)),
            System::KafkaFlushing => peer(|sandbox| kafka::start(sandbox, true)),
            System::Pulsar => peer(pulsar::start),
            System::Tiering => tidelog(Some(Minio::start_process())),
            System::Quorum => peer(|sandbox| rabbitmq::start(sandbox, rabbitmq::AMQP_PORTS)),
            System::Streams => peer(|sandbox| rabbitmq::start(sandbox, rabbitmq::STREAM_PORTS)),
            System::JetStream => peer(nats::start),
            System::ElasticMq => peer(elasticmq::start),
        }
    }

    /// The server that has an SQS queue, which has one partition.
    pub(super) fn owner(&self, queue: &str) -> &str {
        match &self.processes {
            Processes::Tidelog { cluster, .. } => &cluster.owner(queue, 0).address,
            Processes::Peer { .. } => &self.servers[0],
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

/// The cluster with TLS and tokens, and the flags with which `tidelog-load` gets in.
fn secured(mut cluster: Cluster) -> (Cluster, Vec<String>) {
    let sandbox = &cluster.sandbox;
    run(&mut tidelog_harness::tidelog(["certs", "--dir", &sandbox.path("certs"), &format!("node={}", sandbox.host())]))
        .success();
    let (dir, token_file) = (sandbox.path("certs/node"), sandbox.write("admin.token", TOKEN));
    for role in ["metadata", "bookie", "broker"] {
        cluster = cluster.with_flag(role, "--tls-dir", &dir);
    }
    let variables = vec![("TIDELOG_TLS_CA", format!("{dir}/ca.crt")), ("TIDELOG_TOKEN", TOKEN.to_owned())];
    let cluster = cluster.with_flag("broker", "--admin-token-file", &token_file).with_variables(variables);
    (cluster, vec![format!("--tls-ca={dir}/ca.crt"), format!("--token={TOKEN}")])
}
