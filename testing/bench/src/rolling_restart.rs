//! `tidelog-bench rolling-restart`: SIGTERM and a restart of each node in turn, as in an upgrade.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use tidelog_checker::{Load, WriterKind};
use tidelog_harness::{Traffic, wait_until};

use crate::report::{Report, milliseconds};
use crate::rig::{Rig, TOPIC, wait_for_every_partition};

const PARTITIONS: usize = 6;

/// Long, so that a slow answer on a busy machine is not taken for an error.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize)]
pub(crate) struct Results {
    restarts: Vec<Restart>,
    confirmed: u64,
    failed: u64,
    first_error: Option<String>,
}

#[derive(Serialize)]
struct Restart {
    node: String,
    longest_gap_ms: f64,
}

pub(crate) fn run(rig: &Rig) -> anyhow::Result<Results> {
    let cluster = &rig.cluster;
    cluster.create_topic(TOPIC, json!({"partitions": PARTITIONS}));
    let writers = vec![WriterKind::Idempotent, WriterKind::Idempotent, WriterKind::ById, WriterKind::Plain];
    let load = Load { writers, burst: 2 * PARTITIONS, call_timeout: CALL_TIMEOUT, ..Traffic::light(cluster, TOPIC) };
    let traffic = Traffic::start(load);
    wait_for_every_partition(traffic.history(), PARTITIONS);
    traffic.history().take_longest_pause();

    let mut restarts = Vec::new();
    for node in cluster.nodes() {
        wait_until(&format!("{node} to be safe to restart"), || cluster.status_of(node)["safe_to_restart"] == true);
        node.stop();
        node.restart();
        rig.settle()?;
        wait_for_every_partition(traffic.history(), PARTITIONS);
        let longest_gap_ms = milliseconds(traffic.history().take_longest_pause());
        restarts.push(Restart { node: node.to_string(), longest_gap_ms });
    }
    let history = traffic.history().clone();
    let tally = traffic.finish()?;
    Ok(Results { restarts, confirmed: tally.confirmed, failed: tally.failed, first_error: history.first_error() })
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
