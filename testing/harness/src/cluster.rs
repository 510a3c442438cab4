//! A cluster: `tidelog dev`, or a process for each node.

use std::fmt::Display;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{Node, Sandbox, Variables, request, tidelog, wait_for, wait_until};

/// Dropping it kills its nodes and removes their data.
pub struct Cluster {
    /// Of `tidelog dev`, the one process.
    pub brokers: Vec<Node>,
    /// Each in a zone of its own.
    pub bookies: Vec<Node>,
    /// In order of id, from 1.
    pub metadata: Vec<Node>,
    /// Those that every node and command has.
    variables: Variables,
    /// Last, so that it outlives the processes.
    pub sandbox: Sandbox,
}

impl Cluster {
    /// `tidelog dev`, ready.
    pub fn dev() -> Self {
        Self::plan_dev().started()
    }

    /// `tidelog dev`, not started.
    pub fn plan_dev() -> Self {
        let sandbox = Sandbox::new();
        let brokers = vec![Node::new(&sandbox, "dev", sandbox.address(), &[])];
        Self { brokers, bookies: Vec::new(), metadata: Vec::new(), variables: Vec::new(), sandbox }
    }

    /// That many processes of each role, ready.
    pub fn start(metadata_nodes: usize, bookies: usize, brokers: usize) -> Self {
        Self::plan(metadata_nodes, bookies, brokers).started()
    }

    /// That many nodes of each role, none of them started. Each bookie has a zone of its own.
    pub fn plan(metadata_nodes: usize, bookies: usize, brokers: usize) -> Self {
        Self::plan_at(Sandbox::address, metadata_nodes, bookies, brokers)
    }

    pub(crate) fn plan_at(
        mut next_address: impl FnMut(&Sandbox) -> String,
        metadata_nodes: usize,
        bookies: usize,
        brokers: usize,
    ) -> Self {
        let sandbox = Sandbox::new();
        let addresses: Vec<_> = (0..metadata_nodes).map(|_| next_address(&sandbox)).collect();
        let peers: Vec<_> = (1..).zip(&addresses).map(|(id, address)| format!("{id}={address}")).collect();
        let (peers, seeds) = (peers.join(","), addresses.join(","));

        let metadata = (1..).zip(addresses).map(|(id, address): (u64, _)| {
            Node::new(&sandbox, "metadata", address, &["--id", &id.to_string(), "--peers", &peers])
        });
        let mut member = |role, zone: usize| {
            Node::new(
                &sandbox,
                role,
                next_address(&sandbox),
                &["--metadata", &seeds, "--zone", &format!("zone-{zone}")],
            )
        };
        Self {
            metadata: metadata.collect(),
            bookies: (1..=bookies).map(|zone| member("bookie", zone)).collect(),
            brokers: (1..=brokers).map(|zone| member("broker", zone)).collect(),
            variables: Vec::new(),
            sandbox,
        }
    }

    /// Has every node run another build.
    pub fn with_binary(self, binary: &Path) -> Self {
        self.nodes().for_each(|node| node.set_binary(binary));
        self
    }

    /// Gives every node `--store url`.
    pub fn with_store(mut self, url: &str) -> Self {
        self.nodes_mut().for_each(|node| node.set_flag("--store", url));
        self
    }

    /// Gives every node and every [`Cluster::cli`] command these variables, such as [`crate::Minio::variables`].
    pub fn with_variables(mut self, variables: Variables) -> Self {
        self.nodes_mut().for_each(|node| node.set_variables(&variables));
        self.variables.extend(variables);
        self
    }

    /// Gives a flag to every node of a role: `with_flag("bookie", "--max-disk", "1GiB")`.
    #[track_caller]
    pub fn with_flag(mut self, role: &str, flag: &str, value: &str) -> Self {
        assert!(self.nodes().any(|node| node.role() == role), "the cluster has no {role}");
        self.nodes_mut().filter(|node| node.role() == role).for_each(|node| node.set_flag(flag, value));
        self
    }

    /// The cluster, after [`Cluster::start_all`].
    pub fn started(self) -> Self {
        self.start_all();
        self
    }

    pub(crate) fn nodes_mut(&mut self) -> impl Iterator<Item = &mut Node> {
        self.metadata.iter_mut().chain(&mut self.bookies).chain(&mut self.brokers)
    }

    /// Metadata nodes, then bookies, then brokers.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = &Node> {
        self.metadata.iter().chain(&self.bookies).chain(&self.brokers)
    }

    /// Starts every node that is not running, and waits until all are ready.
    pub fn start_all(&self) {
        self.nodes().filter(|node| !node.is_running()).for_each(Node::start);
        self.nodes().for_each(Node::wait_ready);
    }

    /// kill -9 of every node, frozen first so that none sees another die.
    pub fn kill_all(&self) {
        let running: Vec<_> = self.nodes().filter(|node| node.is_running()).collect();
        running.iter().for_each(|node| node.freeze());
        running.iter().for_each(|node| node.kill());
    }

    /// The first broker that is running.
    #[track_caller]
    pub fn broker(&self) -> &Node {
        self.brokers.iter().find(|broker| broker.is_running()).expect("no broker is running")
    }

    /// The address of every broker.
    pub fn servers(&self) -> Vec<String> {
        self.brokers.iter().map(|broker| broker.address.clone()).collect()
    }

    /// The Kafka address of every broker, as `bootstrap.servers` takes them.
    pub fn bootstrap(&self) -> String {
        self.brokers.iter().map(|broker| broker.kafka.as_str()).collect::<Vec<_>>().join(",")
    }

    /// What `GET /v1/cluster` answers.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.broker().get("/v1/cluster").json(200)
    }

    /// The entry of [`Cluster::status`] for the node that has this one's address, and is not lost.
    #[track_caller]
    pub fn status_of(&self, node: &Node) -> Value {
        let status = self.status();
        let mut listed = status["nodes"].as_array().unwrap().iter();
        listed
            .find(|listed| listed["address"] == node.address && listed["state"] != "lost")
            .cloned()
            .unwrap_or_default()
    }

    /// Waits until the cluster reports no problem.
    #[track_caller]
    pub fn wait_healthy(&self) {
        wait_until("the cluster to report no problem", || self.status()["healthy"] == true);
    }

    /// Waits until metadata has a leader, and returns it.
    #[track_caller]
    pub fn metadata_leader(&self) -> &Node {
        wait_for("a metadata leader", || self.metadata.iter().find(|node| self.status_of(node)["state"] == "leader"))
    }

    /// A client command that knows every broker. Give it to `run`, `run_with_input` or `Process::start`.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = tidelog(arguments);
        command.env("TIDELOG_SERVER", self.servers().join(",")).envs(self.variables.clone());
        command
    }

    /// Creates a topic with `settings`, a JSON object.
    #[track_caller]
    pub fn create_topic(&self, topic: &str, settings: impl Display) {
        self.broker().put(&format!("/v1/topics/{topic}"), settings).json(201);
    }

    /// Waits until a running broker owns the partition, and returns it.
    #[track_caller]
    pub fn owner(&self, topic: &str, partition: usize) -> &Node {
        wait_for(&format!("an owner of partition {partition} of {topic}"), || {
            let reply = request(&self.broker().address, "GET", &format!("/v1/topics/{topic}"), b"").ok()?;
            let described = Some(reply).filter(|reply| reply.status == 200)?.json(200);
            let owner = &described["partitions"][partition]["owner"];
            self.brokers.iter().find(|broker| *owner == broker.address && broker.is_running())
        })
    }

    /// A running broker that does not own the partition.
    #[track_caller]
    pub fn non_owner(&self, topic: &str, partition: usize) -> &Node {
        let owner = self.owner(topic, partition);
        let mut others = self.brokers.iter().filter(|broker| broker.address != owner.address);
        others.find(|broker| broker.is_running()).expect("only the owner is running")
    }
}
