//! The arithmetic of a plan. It assumes an even load, and `report::assumptions` says what else.

use serde::Serialize;

use super::{Capacity, Load, Prices};
use crate::exit::Usage;

pub(super) const MONTH_HOURS: f64 = 730.0;
pub(super) const METADATA_NODES: u64 = 3;

/// What tiering writes with one request, and what it reads with one.
pub(super) const PART_BYTES: u64 = 8 << 20;
pub(super) const BLOCK_BYTES: u64 = 3 << 20;

const MONTH_SECONDS: f64 = MONTH_HOURS * 3600.0;
const SNAPSHOTS_A_MONTH: f64 = MONTH_HOURS * 60.0;
const GIB: f64 = (1u64 << 30) as f64;

/// So that one can fail.
const MIN_BROKERS: u64 = 2;

/// One load, kept in two ways.
#[derive(Debug, Serialize)]
pub(super) struct Plan {
    pub(super) bytes_per_second: f64,
    /// One copy of all that is kept.
    pub(super) retained_bytes: u64,
    pub(super) tiered: Tiered,
    pub(super) replicated: Replicated,
    pub(super) between_zones: BetweenZones,
}

/// The traffic between zones, which comes on top of either total.
#[derive(Debug, PartialEq, Serialize)]
pub(super) struct BetweenZones {
    /// Clients go to each partition's owner, wherever that is.
    pub(super) clients_anywhere: Traffic,
    /// Clients name their zones, and messages have no keys.
    pub(super) clients_in_zone: Traffic,
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Traffic {
    /// As a multiple of what is published.
    pub(super) factor: f64,
    pub(super) monthly_cost: f64,
}

/// Tidelog with a bucket.
#[derive(Debug, Serialize)]
pub(super) struct Tiered {
    pub(super) bookies: u64,
    pub(super) brokers: u64,
    pub(super) metadata_nodes: u64,
    /// Of each bookie.
    pub(super) disk_bytes: u64,
    pub(super) bucket_bytes: u64,
    pub(super) monthly_puts: u64,
    pub(super) monthly_gets: u64,
    pub(super) monthly_cost: Cost,
}

/// Brokers that keep every copy on their own disks.
#[derive(Debug, Serialize)]
pub(super) struct Replicated {
    pub(super) brokers: u64,
    pub(super) metadata_nodes: u64,
    /// Of each broker.
    pub(super) disk_bytes: u64,
    pub(super) monthly_cost: Cost,
}

/// Each is rounded to a hundredth.
#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Cost {
    pub(super) machines: f64,
    pub(super) disks: f64,
    pub(super) bucket: f64,
    pub(super) requests: f64,
    pub(super) total: f64,
}

impl Plan {
    pub(super) fn new(load: &Load, capacity: &Capacity, prices: &Prices) -> Result<Self, Usage> {
        let (replicas, partitions) = (f64::from(load.replicas), f64::from(load.partitions));
        let bytes_per_second = load.rate * load.size as f64;
        let retained = bytes_per_second * load.retention.as_secs_f64();
        let retained_bytes = whole(retained, "bytes")?;

        // A segment is at least one message, however rare those are.
        let by_age = bytes_per_second / partitions * load.segment_age.as_secs_f64();
        let segment = by_age.min(load.segment_bytes as f64).max(load.size as f64);
        let tail = (segment * partitions + bytes_per_second * capacity.outage.as_secs_f64()).min(retained);

        let served = bytes_per_second * (1.0 + load.consumers + load.replays);
        let brokers = whole(served / capacity.broker_throughput as f64, "brokers")?.max(MIN_BROKERS);
        let machines_to_keep = |bytes: f64| {
            let to_write = bytes_per_second * replicas / capacity.bookie_throughput as f64;
            let to_hold = bytes * replicas / capacity.machine_disk as f64;
            whole(to_write.max(to_hold).max(replicas), "machines")
        };
        let bookies = machines_to_keep(tail)?;
        let holders = machines_to_keep(retained)?.max(brokers);

        let segments = bytes_per_second * MONTH_SECONDS / segment;
        let monthly_puts = whole(segments * puts_for(segment) + SNAPSHOTS_A_MONTH, "requests")?;
        let monthly_gets = whole(segments * gets_for(segment) * load.replays, "requests")?;
        let requests = (monthly_puts as f64 * prices.put_price + monthly_gets as f64 * prices.get_price) / 1000.0;

        let tiered = Tiered {
            bookies,
            brokers,
            metadata_nodes: METADATA_NODES,
            disk_bytes: whole(tail * replicas / bookies as f64, "bytes")?,
            bucket_bytes: retained_bytes,
            monthly_puts,
            monthly_gets,
            monthly_cost: Cost::new(prices, bookies + brokers, tail * replicas, retained, requests),
        };
        let replicated = Replicated {
            brokers: holders,
            metadata_nodes: METADATA_NODES,
            disk_bytes: whole(retained * replicas / holders as f64, "bytes")?,
            monthly_cost: Cost::new(prices, holders, retained * replicas, 0.0, 0.0),
        };
        Ok(Self {
            bytes_per_second,
            retained_bytes,
            tiered,
            replicated,
            between_zones: BetweenZones::new(load, prices),
        })
    }
}

impl BetweenZones {
    fn new(load: &Load, prices: &Prices) -> Self {
        let (zones, replicas) = (f64::from(load.zones), f64::from(load.replicas));
        let traffic = |factor: f64| {
            let gib = factor * load.rate * load.size as f64 * MONTH_SECONDS / GIB;
            Traffic { factor: rounded(factor), monthly_cost: rounded(gib * prices.zone_price) }
        };
        // The chance that two places are in different zones, and that a zone has no copy.
        let (apart, without_copy) = (1.0 - 1.0 / zones, (1.0 - replicas / zones).max(0.0));
        Self {
            clients_anywhere: traffic(apart * (replicas + 1.0 + load.consumers + load.replays)),
            clients_in_zone: traffic(apart * replicas + without_copy * load.consumers.min(zones)),
        }
    }
}

fn rounded(amount: f64) -> f64 {
    (amount * 100.0).round() / 100.0
}

impl Cost {
    /// `machines` are those beside the metadata nodes.
    fn new(prices: &Prices, machines: u64, disk_bytes: f64, bucket_bytes: f64, requests: f64) -> Self {
        let machines = rounded((machines + METADATA_NODES) as f64 * prices.machine_price);
        let disks = rounded(disk_bytes / GIB * prices.disk_price);
        let (bucket, requests) = (rounded(bucket_bytes / GIB * prices.store_price), rounded(requests));
        Self { machines, disks, bucket, requests, total: rounded(machines + disks + bucket + requests) }
    }
}

/// Its parts, the start and the end of an upload that has several, and the partition's state.
fn puts_for(segment_bytes: f64) -> f64 {
    let parts = (segment_bytes / PART_BYTES as f64).ceil();
    parts + if parts > 1.0 { 2.0 } else { 0.0 } + 1.0
}

/// Its blocks and its index.
fn gets_for(segment_bytes: f64) -> f64 {
    (segment_bytes / BLOCK_BYTES as f64).ceil() + 1.0
}

/// Rounds up, to a number of which several can still be added.
fn whole(amount: f64, unit: &str) -> Result<u64, Usage> {
    if amount < 1e18 {
        return Ok(amount.ceil() as u64);
    }
    Err(Usage(format!(
        "this plan comes to {amount:.1e} {unit}, which is beyond any cluster; check the flags and their units"
    )))
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;
    use crate::plan::PlanArgs;

    fn plan(flags: &str) -> Plan {
        let matches =
            PlanArgs::augment_args(Command::new("plan").no_binary_name(true)).get_matches_from(flags.split(' '));
        let PlanArgs { load, capacity, prices, .. } = PlanArgs::from_arg_matches(&matches).unwrap();
        Plan::new(&load, &capacity, &prices).unwrap()
    }

    #[test]
    fn a_week_of_100_megabytes_a_second_takes_4_bookies_or_46_machines() {
        let Plan { retained_bytes, tiered, replicated, .. } = plan("--rate 100000 --size 1kB --retention 7d");
        assert_eq!(retained_bytes, 60_480_000_000_000);
        assert_eq!((tiered.bookies, tiered.brokers, replicated.brokers), (4, 4, 46));
        // An hour of the load and twelve open segments, three times, over four bookies.
        assert_eq!(tiered.disk_bytes, (360_000_000_000 + 12 * (256 << 20)) * 3 / 4);
        // 979,006 segments a month, with 35 writes and 87 reads each.
        let expected = Cost { machines: 1540.0, disks: 81.19, bucket: 1295.51, requests: 205.61, total: 3122.31 };
        assert_eq!(tiered.monthly_cost, expected);
        assert_eq!(replicated.monthly_cost.total, 20_378.33);
    }

    #[test]
    fn slow_partitions_roll_by_age_and_pay_for_it_in_requests() {
        let puts = |partitions: u32| plan(&format!("--rate 1024 --partitions {partitions}")).tiered.monthly_puts;
        assert_eq!(puts(1024), 1024 * 730 * 2 + 43_800);
        assert!(puts(1) < puts(1024) / 3);
    }

    #[test]
    fn a_tiny_load_still_gets_its_copies_and_a_spare_broker() {
        let Plan { tiered, replicated, .. } = plan("--rate 1e-9 --replicas 5 --replays 0");
        assert_eq!((tiered.bookies, tiered.brokers, replicated.brokers, tiered.monthly_gets), (5, 2, 5, 0));
    }

    #[test]
    fn bookies_hold_a_long_outage_but_never_more_than_is_retained() {
        assert_eq!(plan("--rate 100000 --size 1kB --outage 1d").tiered.bookies, 7);
        assert_eq!(plan("--rate 1000 --size 1kB --retention 1m").tiered.disk_bytes, 60_000_000);
    }
}
