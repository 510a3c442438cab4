//! A cluster of child processes that share one data directory.
//!
//! The directory holds the [`Layout`], a folder for each metadata node and bookie, and a log for each node. It stays
//! locked while the cluster runs.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use futures::future::{select_all, try_join_all};
use rustix::process::Signal;
use tidelog_env::Env;
use tidelog_node::data_dir::DataDir;

use super::child::{Child, Role};
use super::layout::Layout;
use crate::exit::Usage;
use crate::process::STOP_DEADLINE;
use crate::schema_registry::RegistryArgs;
use crate::server::{
    KafkaArgs, NewTopicsArgs, OidcArgs, SecurityArgs, from_this_machine, listen, listen_as, split_address,
};

const DEFAULT_NODES: usize = 3;

/// What to start.
pub(crate) struct Plan {
    /// `None` for as many as the directory has, or three.
    pub(crate) metadata_nodes: Option<usize>,
    /// `None` for as many as the directory has, or three.
    pub(crate) bookies: Option<usize>,
    pub(crate) brokers: usize,
    /// The first broker's `HOST:PORT`. With port 0, brokers get free ports, and keep them.
    pub(crate) listen: String,
    /// The first broker's Kafka addresses. The others take the ports after it.
    pub(crate) kafka: KafkaArgs,
    pub(crate) new_topics: NewTopicsArgs,
    pub(crate) data_dir: PathBuf,
    /// The URL of the object store, if there is to be one.
    pub(crate) store: Option<String>,
    pub(crate) read_only: bool,
    /// All nodes share one certificate.
    pub(crate) security: SecurityArgs,
    pub(crate) admin_token_file: Option<PathBuf>,
    pub(crate) signing_key_file: Option<PathBuf>,
    pub(crate) oidc: OidcArgs,
    pub(crate) registry: RegistryArgs,
}

impl Plan {
    /// The brokers' ports from that of `address` on, unless any will do.
    fn ports_from(&self, address: &str, flag: &str) -> Result<Option<Vec<u16>>, Usage> {
        let first = split_address(address).1;
        let ports: Vec<u16> = (first..=u16::MAX).take(self.brokers).collect();
        if ports.len() < self.brokers {
            return Err(Usage(format!("{} brokers do not fit from port {first} on; lower {flag}", self.brokers)));
        }
        Ok((first != 0).then_some(ports))
    }

    /// For each broker, where it listens for Kafka clients and where they reach it.
    async fn kafka_addresses(&self, env: &Env) -> anyhow::Result<Vec<[String; 2]>> {
        let Some((listen, advertise)) = self.kafka.given()? else { return Ok(Vec::new()) };
        let ports = self.ports_from(listen, "--kafka-listen")?;
        let told_ports = advertise.map(|address| self.ports_from(address, "--kafka-advertise")).transpose()?.flatten();
        let host = listen_as(env, listen, "--kafka-listen").await?.address().ip();
        self.security.check((host, 0).into())?;
        let mut picked = Layout::default();
        if ports.is_none() {
            picked.grow(env, Role::Broker, self.brokers, host).await?;
        }
        let bound = ports.map_or_else(
            || picked.addresses(Role::Broker),
            |ports| ports.into_iter().map(|port| SocketAddr::new(host, port)).collect(),
        );
        let addresses = bound.into_iter().enumerate().map(|(place, bound)| {
            let port = told_ports.as_ref().map_or(bound.port(), |ports| ports[place]);
            let told = advertise.map(|address| format!("{}:{port}", split_address(address).0));
            [bound.to_string(), told.unwrap_or_else(|| from_this_machine(bound).to_string())]
        });
        Ok(addresses.collect())
    }

    /// What every node of a role is given. Values are joined to their flags, since one may start with a dash.
    fn shared_flags<'a>(&'a self, role: Role) -> impl Iterator<Item = OsString> {
        let for_brokers =
            |path: &'a Option<PathBuf>| path.as_deref().filter(|_| role == Role::Broker).map(Path::as_os_str);
        let flags = [
            ("--store=", self.store.as_deref().map(OsStr::new)),
            ("--read-only", (self.read_only && role == Role::Metadata).then_some(OsStr::new(""))),
            ("--tls-dir=", self.security.tls_dir.as_deref().map(Path::as_os_str)),
            ("--admin-token-file=", for_brokers(&self.admin_token_file)),
            ("--signing-key-file=", for_brokers(&self.signing_key_file)),
            ("--insecure", self.security.insecure.then_some(OsStr::new(""))),
        ];
        let others =
            self.oidc.flags().map(OsString::from).chain(self.registry.flags()).filter(move |_| role == Role::Broker);
        flags
            .into_iter()
            .filter_map(|(flag, value)| Some([OsStr::new(flag), value?].join(OsStr::new(""))))
            .chain(others)
    }

    /// How many metadata nodes and bookies to run. Leaving out one that the directory has would hide its data.
    fn counts(&self, layout: &Layout) -> Result<[(Role, usize); 2], Usage> {
        let had = |role| Some(layout.addresses(role).len()).filter(|count| *count > 0);
        let refuse = |had: usize, flag: &str| {
            let dir = self.data_dir.display();
            Err(Usage(format!("the cluster in {dir} has --{flag} {had}; keep that, or name another --data-dir")))
        };
        match [(had(Role::Metadata), self.metadata_nodes), (had(Role::Bookie), self.bookies)] {
            [(Some(had), Some(wanted)), _] if wanted != had => refuse(had, "metadata-nodes"),
            [_, (Some(had), Some(wanted))] if wanted < had => refuse(had, "bookies"),
            counts => {
                let [metadata_nodes, bookies] = counts.map(|(had, wanted)| wanted.or(had).unwrap_or(DEFAULT_NODES));
                Ok([(Role::Metadata, metadata_nodes), (Role::Bookie, bookies)])
            }
        }
    }
}

/// Dropping it kills every node.
pub(crate) struct LocalCluster {
    children: Vec<Child>,
    kafka: Vec<[String; 2]>,
    dir: DataDir,
}

impl LocalCluster {
    /// Starts every node, without waiting for any.
    pub(crate) async fn start(plan: &Plan) -> anyhow::Result<Self> {
        let env = Env::real();
        let fixed_ports = plan.ports_from(&plan.listen, "--listen")?;
        // A trial first, so that the commonest failure leaves no directory behind.
        let broker_host = listen(&env, &plan.listen).await?.address().ip();
        plan.security.check((broker_host, 0).into())?;
        plan.security.env().await?;
        let kafka = plan.kafka_addresses(&env).await?;
        // Only brokers are for other machines to reach.
        let inner_host = if broker_host.is_loopback() { broker_host } else { Ipv4Addr::LOCALHOST.into() };

        let dir = DataDir::open(&env, &plan.data_dir, "local").await?;
        let mut layout = Layout::load(&env, dir.path()).await?;
        for (role, count) in plan.counts(&layout)? {
            layout.grow(&env, role, count, inner_host).await?;
        }
        if fixed_ports.is_none() {
            layout.grow(&env, Role::Broker, plan.brokers, broker_host).await?;
        }
        layout.save(&env, dir.path()).await?;

        let ports =
            fixed_ports.unwrap_or_else(|| layout.addresses(Role::Broker).iter().map(SocketAddr::port).collect());
        let brokers = ports.into_iter().take(plan.brokers).map(|port| SocketAddr::new(broker_host, port));
        let mut cluster = Self { children: Vec::new(), kafka, dir };
        cluster.start_children(&layout, brokers, plan)?;
        Ok(cluster)
    }

    fn start_children(
        &mut self,
        layout: &Layout,
        brokers: impl Iterator<Item = SocketAddr>,
        plan: &Plan,
    ) -> anyhow::Result<()> {
        let metadata = layout.addresses(Role::Metadata);
        let seeds = metadata.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let peers = (1..).zip(&metadata).map(|(id, address)| format!("{id}={address}")).collect::<Vec<_>>().join(",");
        let mut start = |role, number, address, flags: &[&str]| {
            let flags: Vec<_> = flags.iter().map(OsString::from).chain(plan.shared_flags(role)).collect();
            Child::start(self.dir.path(), role, number, address, &flags).map(|child| self.children.push(child))
        };
        for (number, address) in (1..).zip(metadata) {
            start(Role::Metadata, number, address, &["--id", &number.to_string(), "--peers", &peers])?;
        }
        for (number, address) in (1..).zip(layout.addresses(Role::Bookie)) {
            start(Role::Bookie, number, address, &["--metadata", &seeds, "--zone", &format!("zone-{number}")])?;
        }
        let for_new_topics = plan.new_topics.flags();
        for (number, address) in (1..).zip(brokers) {
            let advertise = from_this_machine(address).to_string();
            let mut flags = vec!["--metadata", &seeds, "--advertise", &advertise];
            flags.extend(for_new_topics.iter().map(String::as_str));
            if let Some([listen, advertise]) = self.kafka.get(number - 1) {
                flags.extend(["--kafka-listen", listen, "--kafka-advertise", advertise]);
            }
            start(Role::Broker, number, address, &flags)?;
        }
        Ok(())
    }

    /// Waits until every node serves, or fails with the error of one that cannot.
    pub(crate) async fn ready(&mut self) -> anyhow::Result<()> {
        try_join_all(self.children.iter_mut().map(Child::ready)).await.map(drop)
    }

    /// Where the nodes' data and logs are.
    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Metadata nodes, then bookies, then brokers.
    pub(crate) fn children(&self) -> &[Child] {
        &self.children
    }

    /// The brokers' addresses, as `--server` takes them.
    pub(crate) fn server(&self) -> String {
        let brokers = self.children.iter().filter(|child| child.role == Role::Broker);
        brokers.map(|child| child.address.as_str()).collect::<Vec<_>>().join(",")
    }

    /// The brokers' Kafka addresses, as `bootstrap.servers` takes them, if they have any.
    pub(crate) fn kafka(&self) -> Option<String> {
        let addresses: Vec<_> = self.kafka.iter().map(|[_, advertised]| advertised.as_str()).collect();
        (!addresses.is_empty()).then(|| addresses.join(","))
    }

    /// Waits for a node to end, and says which and why. `None` once all have.
    pub(crate) async fn next_ending(&mut self) -> Option<String> {
        let running = self.children.iter_mut().filter(|child| child.is_running());
        let endings: Vec<_> = running
            .map(|child| {
                Box::pin(async move {
                    let status = child.ended().await;
                    format!("{} (process {}) has ended: {}", child.name, child.pid, child.reason(status))
                })
            })
            .collect();
        if endings.is_empty() { None } else { Some(select_all(endings).await.0) }
    }

    /// Stops brokers, then bookies, then metadata nodes, each gracefully.
    pub(crate) async fn stop(mut self) -> anyhow::Result<()> {
        let stopped = tokio::time::timeout(STOP_DEADLINE, self.stop_in_order()).await;
        self.kill().await;
        stopped.ok().with_context(|| format!("killed the nodes that had not stopped after {STOP_DEADLINE:?}"))?
    }

    async fn stop_in_order(&mut self) -> anyhow::Result<()> {
        let mut failures = Vec::new();
        for role in Role::ALL.into_iter().rev() {
            let mut group: Vec<_> =
                self.children.iter_mut().filter(|child| child.role == role && child.is_running()).collect();
            for child in &group {
                child.signal(Signal::TERM);
                // Someone may have frozen it to see what happens.
                child.signal(Signal::CONT);
            }
            for child in &mut group {
                let status = child.ended().await;
                // One that had yet to catch signals has no code, and had nothing to finish.
                if status.code().is_some_and(|code| code != 0) {
                    failures.push(format!("{} did not stop cleanly: {}", child.name, child.reason(status)));
                }
            }
        }
        if !failures.is_empty() {
            bail!(failures.join("; "));
        }
        Ok(())
    }

    /// Ends every node at once, and waits until their ports and folders are free.
    pub(crate) async fn kill(mut self) {
        self.children.iter().for_each(|child| child.signal(Signal::KILL));
        for child in &mut self.children {
            child.ended().await;
        }
    }
}
