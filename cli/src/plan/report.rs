//! A plan in words.

use std::fmt::{self, Display};

use serde::Serialize;
use tidelog_proto::units::{format_duration, format_size};

use super::model::{BLOCK_BYTES, Cost, MONTH_HOURS, PART_BYTES, Plan};
use super::{Capacity, Load, Prices};
use crate::output::titled_table;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) plan: Plan,
    pub(super) assumptions: Vec<String>,
}

pub(super) fn assumptions(load: &Load, capacity: &Capacity, prices: &Prices) -> Vec<String> {
    let Load { rate, partitions, replicas, zones, consumers, replays, .. } = load;
    let Prices { machine_price, disk_price, store_price, put_price, get_price, zone_price } = prices;
    let [size, segment, part, block] = [load.size, load.segment_bytes, PART_BYTES, BLOCK_BYTES].map(format_size);
    let [bookie, broker, disk] =
        [capacity.bookie_throughput, capacity.broker_throughput, capacity.machine_disk].map(format_size);
    let [retention, age, outage] = [load.retention, load.segment_age, capacity.outage].map(format_duration);
    vec![
        format!(
            "{rate} messages of {size} a second, even over time and {partitions} partitions, kept for {retention}."
        ),
        format!("Copies on disks: {replicas}. Reads of a message: {consumers} fresh, {replays} from the bucket."),
        format!("A bookie writes {bookie}/s, a broker takes in and gives out {broker}/s, and a machine holds {disk}."),
        "The default speeds are for messages of 1 KiB on two shared cores; measure yours with `tidelog bench`.".into(),
        format!("Bookies hold open segments, which roll at {segment} or {age}, and a store outage of {outage}."),
        format!("A request writes up to {part} or reads up to {block}, and metadata is saved every minute."),
        format!("A machine costs {machine_price}, a GiB of disk {disk_price}, and a GiB in the bucket {store_price}."),
        format!(
            "Those are for a month of {MONTH_HOURS} hours. 1,000 writes cost {put_price}, and 1,000 reads {get_price}."
        ),
        "Each node has a machine of its own. With replicated disks, one machine is both broker and bookie.".into(),
        format!("Nodes and clients are even over {zones} zones, and a GiB from one to another costs {zone_price}."),
        "Left out: spare machines, peaks, other network traffic, caches on disk, and the rewriting of compaction."
            .into(),
    ]
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { bytes_per_second, retained_bytes, tiered, replicated, between_zones } = &self.plan;
        let row = |title: &str, tiered: &dyn Display, replicated: &dyn Display| {
            [title.to_owned(), tiered.to_string(), replicated.to_string()]
        };
        let cost = |title: &str, part: fn(&Cost) -> f64| {
            let [tiered, replicated] = [&tiered.monthly_cost, &replicated.monthly_cost].map(part);
            row(title, &format_args!("{tiered:.2}"), &format_args!("{replicated:.2}"))
        };
        let rows = [
            row("bookies", &tiered.bookies, &"-"),
            row("brokers", &tiered.brokers, &replicated.brokers),
            row("metadata nodes", &tiered.metadata_nodes, &replicated.metadata_nodes),
            row("each data disk", &format_size(tiered.disk_bytes), &format_size(replicated.disk_bytes)),
            row("bucket", &format_size(tiered.bucket_bytes), &"-"),
            row("writes a month", &tiered.monthly_puts, &"-"),
            row("reads a month", &tiered.monthly_gets, &"-"),
            row("", &"", &""),
            cost("cost of machines", |cost| cost.machines),
            cost("cost of disks", |cost| cost.disks),
            cost("cost of the bucket", |cost| cost.bucket),
            cost("cost of requests", |cost| cost.requests),
            cost("total a month", |cost| cost.total),
        ];
        let (rate, retained) = (format_size(bytes_per_second.ceil() as u64), format_size(*retained_bytes));
        writeln!(f, "{rate}/s come in, and {retained} are kept.\n")?;
        writeln!(f, "{}\n", titled_table(["", "TIERED", "REPLICATED DISKS"], rows))?;
        let ways = [
            ("clients anywhere", &between_zones.clients_anywhere),
            ("clients name their zones", &between_zones.clients_in_zone),
        ];
        let rows =
            ways.map(|(way, it)| row(way, &format_args!("{:.2}", it.factor), &format_args!("{:.2}", it.monthly_cost)));
        write!(
            f,
            "{}\n\nAssumptions:",
            titled_table(["BETWEEN ZONES, ON TOP", "TIMES WHAT COMES IN", "COST A MONTH"], rows)
        )?;
        self.assumptions.iter().try_for_each(|assumption| write!(f, "\n- {assumption}"))
    }
}
