//! `tidelog-bench failover`: the longest gap between two confirmations of one partition while one node fails.
//!
//! One idempotent producer sends a message to each partition every millisecond, so a gap cannot be much under that.
//! The clients' history is judged at the end: a short pause counts only if nothing was lost or repeated.

mod mass;
mod results;

use std::thread::sleep;
use std::time::Duration;

use anyhow::ensure;
use clap::{Args, ValueEnum, value_parser};
use serde_json::json;
use tidelog_checker::Load;
use tidelog_harness::{Node, Traffic};
use tidelog_proto::limits;

use self::results::{Results, Times};
use crate::rig::{NODES_OF_A_ROLE, Rig, TOPIC, wait_for_every_partition};

/// One for each broker.
const PARTITIONS: usize = NODES_OF_A_ROLE;

/// A fault lasts at least this long, so that the gap covers the cluster's reaction to it: a frozen node is marked down
/// after 600 ms.
const HOLD: Duration = Duration::from_secs(1);

/// An election, and then the grace that the new leader gives every node.
const LEADER_HOLD: Duration = Duration::from_millis(2500);

/// An owner takes this long at most to reconnect to a bookie that has returned, and to roll so that it is written to
/// again. A fault before then would be a second one. The cluster's status does not show it.
const REJOIN: Duration = Duration::from_millis(1500);

/// Lets the last move of a partition finish before the next trial.
const QUIET: Duration = Duration::from_millis(200);

#[derive(Args)]
pub(crate) struct Failover {
    /// How often each fault is tried
    #[arg(long, value_name = "N", default_value = "10", value_parser = value_parser!(u32).range(1..))]
    trials: u32,
    /// Try only these faults
    #[arg(long, value_name = "FAULT,...", value_delimiter = ',')]
    only: Vec<Fault>,
    /// Instead, kill a broker with this many partitions in use, and measure until every one has confirmed again
    #[arg(long, value_name = "N", conflicts_with = "only")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(limits::PARTITIONS)))]
    partitions: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Fault {
    None,
    OwnerKilled,
    OwnerFrozen,
    OwnerCutOff,
    OwnerDrained,
    BookieKilled,
    BookieFrozen,
    LeaderKilled,
}

impl Failover {
    pub(crate) fn run(self, rig: &Rig) -> anyhow::Result<Results> {
        if let Some(partitions) = self.partitions {
            return mass::run(rig, partitions, self.trials);
        }
        rig.cluster.create_topic(TOPIC, json!({"partitions": PARTITIONS}));
        let light = Traffic::light(&rig.cluster, TOPIC);
        let traffic = Traffic::start(Load { interval: Duration::from_millis(1), burst: PARTITIONS, ..light });
        let mut faults = Vec::new();
        for fault in Fault::value_variants().iter().filter(|fault| self.only.is_empty() || self.only.contains(fault)) {
            let (name, target_ms) = fault.name_and_target();
            eprintln!("measuring: {name}");
            let trials = (0..self.trials as usize).map(|trial| fault.measure(rig, &traffic, trial));
            faults.push(Times::new(name, target_ms, trials.collect::<anyhow::Result<_>>()?));
        }
        rig.settle()?;
        let tally = traffic.finish()?;
        ensure!(tally.failed == 0, "the producer got an error for {} messages", tally.failed);
        let measure = "the longest gap between confirmations of one partition".to_owned();
        Ok(Results { measure, faults, confirmed: tally.confirmed })
    }
}

impl Fault {
    fn name_and_target(self) -> (&'static str, Option<u32>) {
        match self {
            Self::None => ("none", None),
            Self::OwnerKilled => ("owner killed", Some(100)),
            Self::OwnerFrozen => ("owner frozen", Some(1000)),
            Self::OwnerCutOff => ("owner cut off", Some(1000)),
            Self::OwnerDrained => ("owner drained", Some(50)),
            Self::BookieKilled => ("bookie killed", Some(50)),
            Self::BookieFrozen => ("bookie frozen", Some(50)),
            Self::LeaderKilled => ("metadata leader killed", Some(50)),
        }
    }

    /// Lets the cluster settle, brings the fault about, measures, and undoes it.
    fn measure(self, rig: &Rig, traffic: &Traffic, trial: usize) -> anyhow::Result<Duration> {
        let (cluster, history) = (&rig.cluster, traffic.history());
        rig.settle()?;
        let victim = match self {
            Self::BookieKilled | Self::BookieFrozen => &cluster.bookies[trial % NODES_OF_A_ROLE],
            Self::LeaderKilled => cluster.metadata_leader(),
            _ => cluster.owner(TOPIC, trial % PARTITIONS),
        };
        sleep(QUIET);
        wait_for_every_partition(history, PARTITIONS);
        history.take_longest_pause();

        self.begin(rig, victim);
        sleep(if self == Self::LeaderKilled { LEADER_HOLD } else { HOLD });
        wait_for_every_partition(history, PARTITIONS);
        let gap = history.take_longest_pause();
        self.end(rig, victim)?;
        if self == Self::BookieKilled {
            sleep(REJOIN);
        }
        Ok(gap)
    }

    fn begin(self, rig: &Rig, victim: &Node) {
        let address = victim.address.as_str();
        match self {
            Self::None => {}
            Self::OwnerKilled | Self::BookieKilled | Self::LeaderKilled => victim.kill(),
            Self::OwnerFrozen | Self::BookieFrozen => victim.freeze(),
            Self::OwnerCutOff => rig.network.drop_packets(rig.hosts().flat_map(|to| [(address, to), (to, address)])),
            Self::OwnerDrained => drop(victim.put(&drain_path(victim), "").json(202)),
        }
    }

    fn end(self, rig: &Rig, victim: &Node) -> anyhow::Result<()> {
        match self {
            Self::None => {}
            Self::OwnerKilled | Self::BookieKilled | Self::LeaderKilled => victim.restart(),
            Self::OwnerFrozen | Self::BookieFrozen => victim.thaw(),
            Self::OwnerCutOff => rig.network.drop_packets([]),
            Self::OwnerDrained => {
                ensure!(rig.cluster.status_of(victim)["partitions"] == 0, "{victim} was not drained within {HOLD:?}");
                victim.send("DELETE", &drain_path(victim), "").json(200);
            }
        }
        Ok(())
    }
}

fn drain_path(broker: &Node) -> String {
    format!("/v1/cluster/brokers/{}/drain", broker.address)
}
