//! `tidelog-bench rolling-restart`: SIGTERM and a restart of each node in turn, as in an upgrade.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};
use tidelog_checker::{Load, WriterKind};
use tidelog_harness::{Sandbox, Store, Traffic, wait_until};

use crate::report::{Report, milliseconds};
use crate::rig::{Rig, TOPIC, wait_for_every_partition};

const PARTITIONS: usize = 6;

/// Long, so that a slow answer on a busy machine is not taken for an error.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub(crate) struct RollingRestart {
    /// Start on this earlier build, with a store and small segments, so that each restart is an upgrade
    #[arg(long, value_name = "PATH")]
    from: Option<PathBuf>,
}

#[derive(Serialize)]
pub(crate) struct Results {
    restarts: Vec<Restart>,
    confirmed: u64,
    failed: u64,
    first_error: Option<String>,
}

#[derive(Serialize)]
pub(crate) struct Restart {
    pub(crate) node: String,
    pub(crate) longest_gap_ms: f64,
}

impl Results {
    /// Ends the traffic, and has the checker judge it.
    pub(crate) fn new(restarts: Vec<Restart>, traffic: Traffic) -> anyhow::Result<Self> {
        let history = traffic.history().clone();
        let tally = traffic.finish()?;
        Ok(Self { restarts, confirmed: tally.confirmed, failed: tally.failed, first_error: history.first_error() })
    }
}

impl RollingRestart {
    pub(crate) fn run(&self, binary: &Path) -> anyhow::Result<Results> {
        let Some(earlier) = &self.from else { return restart_each(&Rig::start(), json!({}), binary, || ()) };
        let sandbox = Sandbox::new();
        let (store, earlier) = (Store::folder(&sandbox), earlier.canonicalize()?);
        let rig = Rig::start_with(|cluster| cluster.with_binary(&earlier).with_store(store.url()));
        let is_archived = || store.objects().iter().any(|(path, _)| path.ends_with(".manifest"));
        restart_each(&rig, json!({"segment_bytes": "16KiB"}), binary, || wait_until("a manifest", is_archived))
    }
}

/// The load goes on until `finish` has returned.
fn restart_each(rig: &Rig, mut settings: Value, binary: &Path, finish: impl FnOnce()) -> anyhow::Result<Results> {
    settings["partitions"] = PARTITIONS.into();
    let cluster = &rig.cluster;
    cluster.create_topic(TOPIC, settings);
    let writers = vec![WriterKind::Idempotent, WriterKind::Idempotent, WriterKind::ById, WriterKind::Plain];
    let load = Load { writers, burst: 2 * PARTITIONS, call_timeout: CALL_TIMEOUT, ..Traffic::light(cluster, TOPIC) };
    let traffic = Traffic::start(load);
    wait_for_every_partition(traffic.history(), PARTITIONS);
    traffic.history().take_longest_pause();

    let mut restarts = Vec::new();
    for node in cluster.nodes() {
        wait_until(&format!("{node} to be safe to restart"), || cluster.status_of(node)["safe_to_restart"] == true);
        node.stop();
        node.set_binary(binary);
        node.restart();
        rig.settle()?;
        wait_for_every_partition(traffic.history(), PARTITIONS);
        let longest_gap_ms = milliseconds(traffic.history().take_longest_pause());
        restarts.push(Restart { node: node.to_string(), longest_gap_ms });
    }
    finish();
    Results::new(restarts, traffic)
}

impl Report for Results {
    fn broken_promise(&self) -> Option<String> {
        let first = self.first_error.as_ref()?;
        Some(format!("clients got an error for {} messages; the first was {first}", self.failed))
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<28}{:>14}", "RESTARTED", "LONGEST GAP")?;
        for Restart { node, longest_gap_ms } in &self.restarts {
            writeln!(f, "{node:<28}{longest_gap_ms:>11.1} ms")?;
        }
        write!(f, "\n{} messages confirmed, {} failed; none lost or repeated", self.confirmed, self.failed)
    }
}
