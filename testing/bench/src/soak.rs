//! `tidelog-bench soak`: full load, under which no node may be taken for dead.
//!
//! The load is `tidelog bench`, in rounds with a topic each, so that the disk holds only one round's messages.

use std::fmt;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use serde::{Deserialize, Serialize};
use tidelog_harness::{Node, run};
use tidelog_proto::units::{format_duration, parse_duration, parse_size};
use tokio::time::Instant;

use crate::report::Report;
use crate::rig::{Rig, check_running};

/// Three copies of this long at 500 MB/s take 7.5 GB.
const ROUND: Duration = Duration::from_secs(5);

/// Two for each broker.
const PARTITIONS: &str = "6";

#[derive(Args)]
pub(crate) struct Soak {
    /// How long to publish
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10m")]
    duration: Duration,
    /// The size of each body
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "1KiB")]
    size: u64,
}

/// What `tidelog bench --json` prints, in part.
#[derive(Deserialize)]
struct Round {
    seconds: f64,
    confirmed: u64,
    longest_gap_ms: f64,
}

#[derive(Default, Serialize)]
pub(crate) struct Results {
    message_bytes: u64,
    seconds: f64,
    confirmed: u64,
    longest_gap_ms: f64,
    take_overs: u64,
    nodes_marked_down: u64,
    metadata_elections: u64,
}

impl Soak {
    pub(crate) fn run(self, rig: &Rig) -> anyhow::Result<Results> {
        let cluster = &rig.cluster;
        rig.settle()?;
        let counts = || {
            anyhow::Ok([
                metric(&cluster.brokers, "tidelog_broker_take_overs_total")?.iter().sum(),
                metric(&cluster.metadata, "tidelog_metadata_nodes_marked_down_total")?.iter().sum(),
                metric(&cluster.metadata, "tidelog_metadata_term")?.into_iter().max().unwrap_or(0),
            ])
        };
        let (before, started) = (counts()?, Instant::now());
        let mut results = Results { message_bytes: self.size, ..Results::default() };
        while started.elapsed() < self.duration {
            let mut bench = cluster.cli(&["bench", "--json", "--partitions", PARTITIONS]);
            bench.args(["--size", &self.size.to_string(), "--duration", &format_duration(ROUND.min(self.duration))]);
            let round: Round = serde_json::from_slice(&run(&mut bench).success().stdout)?;
            results.seconds += round.seconds;
            results.confirmed += round.confirmed;
            results.longest_gap_ms = results.longest_gap_ms.max(round.longest_gap_ms);
            cluster.nodes().try_for_each(check_running)?;
        }
        let after = counts()?;
        let [take_overs, nodes_marked_down, metadata_elections] = [0, 1, 2].map(|count| after[count] - before[count]);
        Ok(Results { take_overs, nodes_marked_down, metadata_elections, ..results })
    }
}

/// One metric's value on each node.
fn metric(nodes: &[Node], name: &str) -> anyhow::Result<Vec<u64>> {
    let read = |node: &Node| {
        let value = node.get("/metrics").metric(name).with_context(|| format!("{node} has no metric {name}"))?;
        Ok(value as u64)
    };
    nodes.iter().map(read).collect()
}

impl Report for Results {
    fn broken_promise(&self) -> Option<String> {
        (self.take_overs + self.nodes_marked_down > 0).then(|| "load alone had a node taken for dead".to_owned())
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { message_bytes, seconds, confirmed, .. } = self;
        writeln!(f, "confirmed           {confirmed} messages of {message_bytes} bytes in {seconds:.0} s")?;
        writeln!(f, "throughput          {:.0} messages/s", *confirmed as f64 / seconds)?;
        writeln!(f, "longest gap         {:.1} ms", self.longest_gap_ms)?;
        writeln!(f, "take-overs          {}", self.take_overs)?;
        writeln!(f, "nodes marked down   {}", self.nodes_marked_down)?;
        write!(f, "metadata elections  {}", self.metadata_elections)
    }
}
