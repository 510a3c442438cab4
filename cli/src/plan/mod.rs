//! `tidelog plan`: the machines, the disks and the bucket that a load needs, and what they cost.

mod model;
mod report;

use std::time::Duration;

use anyhow::ensure;
use clap::{Args, value_parser};
use tidelog_proto::limits;
use tidelog_proto::units::{format_size, parse_duration, parse_size};

use self::model::Plan;
use crate::output::{print, print_json};

const EXAMPLES: &str = "\
Examples:
  tidelog plan --rate 100000 --size 1kB --retention 7d
  tidelog plan --rate 5000 --retention 365d --partitions 200 --store-price 0.01 --json";

/// No real rate or price comes near it, and no product of such numbers overflows.
const LARGEST_NUMBER: f64 = 1e12;

#[derive(Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(crate) struct PlanArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    capacity: Capacity,
    #[command(flatten)]
    prices: Prices,
}

#[derive(Args)]
#[command(next_help_heading = "Load")]
struct Load {
    /// Messages a second
    #[arg(long, value_name = "N", value_parser = positive)]
    rate: f64,
    /// Of a message as it is stored, so after compression
    #[arg(long, value_name = "SIZE", default_value = "1KiB", value_parser = message_size)]
    size: u64,
    /// How long a message is kept
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = lasting)]
    retention: Duration,
    /// Of all topics together
    #[arg(long, value_name = "N", default_value = "12", value_parser = value_parser!(u32).range(1..))]
    partitions: u32,
    /// The copies on disks
    #[arg(long, value_name = "N", default_value = "3", value_parser = value_parser!(u32).range(1..))]
    replicas: u32,
    /// The zones that nodes and clients are spread over
    #[arg(long, value_name = "N", default_value = "3", value_parser = value_parser!(u32).range(1..))]
    zones: u32,
    /// How often each message is read soon after it is published
    #[arg(long, value_name = "N", default_value = "1", value_parser = not_negative)]
    consumers: f64,
    /// How often each message is read from the bucket
    #[arg(long, value_name = "N", default_value = "1", value_parser = not_negative)]
    replays: f64,
    /// The size at which a segment rolls
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = some_size)]
    segment_bytes: u64,
    /// The age at which a segment rolls
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = lasting)]
    segment_age: Duration,
}

// The throughputs are just under the slowest run of docs/performance.md, 10 GB published and tiered in 116 s.
// Each of its bookies wrote all of that, and one broker served it.
#[derive(Args)]
#[command(next_help_heading = "Capacity")]
struct Capacity {
    /// What one bookie writes in a second
    #[arg(long, value_name = "SIZE", default_value = "80MB", value_parser = some_size)]
    bookie_throughput: u64,
    /// What one broker takes in and gives out in a second
    #[arg(long, value_name = "SIZE", default_value = "80MB", value_parser = some_size)]
    broker_throughput: u64,
    /// The most data that one machine holds
    #[arg(long, value_name = "SIZE", default_value = "4TB", value_parser = some_size)]
    machine_disk: u64,
    /// How long the store may be down before bookies are full
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = lasting)]
    outage: Duration,
}

#[derive(Args)]
#[command(next_help_heading = "Prices, in any one currency")]
struct Prices {
    /// Of a machine without its disk, for a month
    #[arg(long, value_name = "PRICE", default_value = "140", value_parser = not_negative)]
    machine_price: f64,
    /// Of a GiB of disk, for a month
    #[arg(long, value_name = "PRICE", default_value = "0.08", value_parser = not_negative)]
    disk_price: f64,
    /// Of a GiB in the bucket, for a month
    #[arg(long, value_name = "PRICE", default_value = "0.023", value_parser = not_negative)]
    store_price: f64,
    /// Of 1,000 requests that write
    #[arg(long, value_name = "PRICE", default_value = "0.005", value_parser = not_negative)]
    put_price: f64,
    /// Of 1,000 requests that read
    #[arg(long, value_name = "PRICE", default_value = "0.0004", value_parser = not_negative)]
    get_price: f64,
    /// Of a GiB from one zone to another, both ends together
    #[arg(long, value_name = "PRICE", default_value = "0.02", value_parser = not_negative)]
    zone_price: f64,
}

impl PlanArgs {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let plan = Plan::new(&self.load, &self.capacity, &self.prices)?;
        let assumptions = report::assumptions(&self.load, &self.capacity, &self.prices);
        let report = report::Report { plan, assumptions };
        if self.json { print_json(&report) } else { print(report) }
    }
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.0..=LARGEST_NUMBER).contains(number));
    // `-0` is in the range, and would be printed with its sign.
    number.map(f64::abs).ok_or("expected a number from 0 to 1e12")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|number| *number > 0.0).ok_or("expected a number above 0, and at most 1e12")
}

fn some_size(text: &str) -> anyhow::Result<u64> {
    let size = parse_size(text)?;
    ensure!(size > 0, "expected a size above 0");
    Ok(size)
}

fn message_size(text: &str) -> anyhow::Result<u64> {
    let (size, limit) = (some_size(text)?, limits::MESSAGE_BYTES as u64);
    ensure!(size <= limit, "a message has at most {}", format_size(limit));
    Ok(size)
}

fn lasting(text: &str) -> anyhow::Result<Duration> {
    let duration = parse_duration(text)?;
    ensure!(duration >= Duration::from_secs(1), "expected at least 1s");
    Ok(duration)
}
