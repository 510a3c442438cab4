//! `tidelog-bench zones`: a secured cluster across three zones, with slow flushes, whose nodes restart at new addresses.

use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::Value;
use tidelog_checker::Load;
use tidelog_client::{ClientOptions, Trust};
use tidelog_harness::{Cluster, Node, Output, Traffic, run, tidelog, wait_until};
use tidelog_proto::units::parse_duration;
use tokio::time::Instant;

use crate::report::{Report, milliseconds};
use crate::rig::{TOPIC, is_settled, wait_for_every_partition};
use crate::rolling_restart::{self, Restart};

const PARTITIONS: usize = 6;
const TOKEN: &str = "the-admin-token-of-this-benchmark";

#[derive(Args)]
pub(crate) struct Zones {
    /// The round trip between two zones
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "2ms")]
    round_trip: Duration,
    /// What each flush takes beside the disk's own time
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "5ms")]
    flush: Duration,
    /// How long the name of a restarted node still leads to its old address
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "30s")]
    stale: Duration,
}

#[derive(Serialize)]
pub(crate) struct Results {
    /// From the start of all nodes until each is ready.
    forming_ms: f64,
    /// From kill -9 of the metadata leader until another is ready to lead.
    election_ms: f64,
    /// The longest gap between two confirmations of a partition while nothing happens.
    quiet_gap_ms: f64,
    #[serde(flatten)]
    restarted: rolling_restart::Results,
}

/// A cluster with TLS and tokens.
struct Secured {
    cluster: Cluster,
    authority: String,
}

impl Zones {
    pub(crate) fn run(&self, binary: &Path) -> anyhow::Result<Results> {
        let (zones, cluster) = tidelog_harness::Zones::plan(self.round_trip);
        let slowed = self.with_slow_flushes(&cluster, binary)?;
        cluster.metadata.iter().chain(&cluster.bookies).for_each(|node| node.set_binary(slowed.as_ref()));
        // The log tells of an election sooner than any call across the zones.
        let secured =
            Secured::plan(cluster.with_variables(vec![("TIDELOG_LOG", "warn,tidelog_metadata=info".to_owned())]));
        let (cluster, started) = (&secured.cluster, Instant::now());
        cluster.start_all();
        let forming_ms = milliseconds(started.elapsed());

        for broker in &cluster.brokers {
            // A client that reached only some would still work, and its pauses would say nothing of the others.
            std::net::TcpStream::connect(&broker.address).with_context(|| format!("cannot reach {broker}"))?;
        }
        secured.command(&["topic", "create", TOPIC, "--partitions", &PARTITIONS.to_string()]).success();
        let options = ClientOptions::default().tls(Trust::file(&secured.authority)?).token(TOKEN.parse()?);
        let traffic = Traffic::start_with(Load { burst: PARTITIONS, ..Traffic::light(cluster, TOPIC) }, options);
        let gap_ms = || {
            wait_until("the cluster to settle", || is_settled(&secured.status()));
            wait_for_every_partition(traffic.history(), PARTITIONS);
            milliseconds(traffic.history().take_longest_pause())
        };
        gap_ms();
        std::thread::sleep(Duration::from_secs(2));
        let (quiet_gap_ms, election_ms) = (gap_ms(), milliseconds(secured.time_election()));
        gap_ms();

        let mut restarts = Vec::new();
        for node in cluster.nodes() {
            wait_until(&format!("{node} to be safe to restart"), || secured.entry_of(node)["safe_to_restart"] == true);
            node.stop();
            zones.move_node(node);
            node.start();
            std::thread::sleep(self.stale);
            ensure!(!node.process().stdout().contains(" is ready on "), "{node} is ready, and nobody reaches it");
            zones.update_names();
            node.wait_ready();
            restarts.push(Restart { node: node.to_string(), longest_gap_ms: gap_ms() });
        }
        Ok(Results {
            forming_ms,
            election_ms,
            quiet_gap_ms,
            restarted: rolling_restart::Results::new(restarts, traffic)?,
        })
    }

    /// A script that stands for the binary. `strace` stops it at nothing but flushes, and leaves it its process id.
    fn with_slow_flushes(&self, cluster: &Cluster, binary: &Path) -> anyhow::Result<String> {
        let (calls, micros) = ("fsync,fdatasync", self.flush.as_micros());
        let strace =
            format!("strace -D -f --seccomp-bpf -qq -o /dev/null -e {calls} -e inject={calls}:delay_exit={micros}");
        std::os::unix::fs::symlink(binary, cluster.sandbox.path("slowed.binary"))?;
        let path = cluster.sandbox.write("slowed", format!("#!/bin/sh\nexec {strace} \"$0.binary\" \"$@\"\n"));
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755))?;
        Ok(path)
    }
}

impl Secured {
    fn plan(cluster: Cluster) -> Self {
        let (certs, token) = (cluster.sandbox.path("certs"), cluster.sandbox.write("admin.token", TOKEN));
        let hosts = cluster.servers().join(",").replace(":7650", "");
        run(&mut tidelog(["certs", "--dir", &certs, &format!("all={hosts}")])).success();
        let with_tls = |cluster: Cluster, role| cluster.with_flag(role, "--tls-dir", &format!("{certs}/all"));
        let cluster = ["metadata", "bookie", "broker"].into_iter().fold(cluster, with_tls);
        Self {
            cluster: cluster.with_flag("broker", "--admin-token-file", &token),
            authority: format!("{certs}/ca.crt"),
        }
    }

    fn command(&self, arguments: &[&str]) -> Output {
        run(self.cluster.cli(arguments).envs([("TIDELOG_TLS_CA", &*self.authority), ("TIDELOG_TOKEN", TOKEN)]))
    }

    /// Null if no broker answers.
    fn status(&self) -> Value {
        serde_json::from_slice(&self.command(&["cluster", "status", "--json"]).stdout).unwrap_or_default()
    }

    fn entry_of(&self, node: &Node) -> Value {
        let status = self.status();
        let mut listed = status["nodes"].as_array().into_iter().flatten();
        listed.rfind(|listed| listed["address"] == node.address).cloned().unwrap_or_default()
    }

    /// Kills the metadata leader, and starts it again once another leads.
    fn time_election(&self) -> Duration {
        let members = &self.cluster.metadata;
        let leader = members.iter().find(|node| self.entry_of(node)["state"] == "leader").expect("it has settled");
        let leaderships = || members.iter().map(|node| node.process().stderr().matches("leading the metadata").count());
        let (before, killed_at) = (leaderships().sum::<usize>(), Instant::now());
        leader.kill();
        wait_until("another leader", || leaderships().sum::<usize>() > before);
        let took = killed_at.elapsed();
        leader.restart();
        took
    }
}

impl Report for Results {
    fn broken_promise(&self) -> Option<String> {
        self.restarted.broken_promise()
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { forming_ms, election_ms, quiet_gap_ms, restarted } = self;
        writeln!(f, "formed in {forming_ms:.0} ms, and elected another metadata leader in {election_ms:.0} ms")?;
        write!(f, "the longest gap while nothing happens is {quiet_gap_ms:.1} ms\n\n{restarted}")
    }
}
