//! `tidelog-bench zone-traffic`: the bytes that cross between three zones, with a producer and a reader in each.

use std::fmt;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use serde::Serialize;
use serde_json::json;
use tidelog_harness::{Cluster, Node, Process, Zones, in_repository, wait_until};

use crate::report::Report;

const PARTITIONS: usize = 6;
const MESSAGE_BYTES: usize = 1_000;

/// Producers write so many messages at a time, and then pause.
const BURST: (usize, Duration) = (100, Duration::from_millis(20));

#[derive(Args)]
pub(crate) struct ZoneTraffic {
    /// The messages of 1,000 bytes that each of the three producers publishes
    #[arg(long, value_name = "N", default_value_t = 20_000)]
    messages: usize,
}

#[derive(Clone, Copy, Serialize)]
struct Case {
    readers: &'static str,
    name_their_zones: bool,
    has_keys: bool,
}

#[derive(Serialize)]
struct Measured {
    #[serde(flatten)]
    case: Case,
    /// Every packet between two zones, with its headers, as a multiple of the bodies that were published.
    crossed: f64,
    /// The same by the brokers' metrics, which have only messages.
    exported: f64,
}

#[derive(Serialize)]
pub(crate) struct Results(Vec<Measured>);

impl ZoneTraffic {
    pub(crate) fn run(&self, binary: &Path) -> anyhow::Result<Results> {
        let (zones, cluster) = Zones::plan(Duration::from_millis(2));
        let cluster = cluster.with_variables(vec![("TIDELOG_INSECURE", "true".to_owned())]).started();
        let cases = [("rust", false, false), ("rust", true, false), ("java", true, false), ("rust", true, true)];
        let cases = cases.map(|(readers, name_their_zones, has_keys)| Case { readers, name_their_zones, has_keys });
        let measured = cases.into_iter().enumerate().map(|(number, case)| {
            let topic = format!("orders-{number}");
            cluster.create_topic(&topic, json!({ "partitions": PARTITIONS }));
            let before = [zones.crossed_bytes() as f64, exported_bytes(&cluster)];
            self.play(&cluster, binary, &topic, case)?;
            let published = (cluster.brokers.len() * self.messages * MESSAGE_BYTES) as f64;
            let (crossed, exported) = (zones.crossed_bytes() as f64 - before[0], exported_bytes(&cluster) - before[1]);
            Ok(Measured { case, crossed: crossed / published, exported: exported / published })
        });
        measured.collect::<anyhow::Result<_>>().map(Results)
    }

    /// Each client runs beside the broker of its zone.
    fn play(&self, cluster: &Cluster, binary: &Path, topic: &str, case: Case) -> anyhow::Result<()> {
        let (total, places) = (cluster.brokers.len() * self.messages, || cluster.brokers.iter().zip(1..));
        let client = |(broker, zone): (&Node, usize), arguments: &[&str]| {
            let mut command = broker.beside(binary, arguments);
            command
                .args(["--server", &broker.address])
                .args(case.name_their_zones.then(|| format!("--client-zone=zone-{zone}")));
            Process::start(&mut command)
        };
        let reader = |place @ (broker, zone): (&Node, usize)| match case.readers {
            "rust" => client(place, &["consume", topic, "--count", &total.to_string()]),
            _ => {
                let classes = format!("{0}/java:{0}/lib/*", in_repository(".tools/kafka").display());
                let arguments =
                    [&*classes, "RackReader", &broker.kafka, topic, &format!("zone-{zone}"), &total.to_string()];
                Process::start(&mut broker.beside(&in_repository("testing/kafka/jvm"), &arguments))
            }
        };
        let mut readers = Vec::from_iter(places().map(reader));
        let keys: &[&str] = if case.has_keys { &["--format", "jsonl", "--key-field", "key"] } else { &[] };
        let mut producers = Vec::from_iter(places().map(|place| client(place, &[&["produce", topic], keys].concat())));
        let mut inputs = Vec::from_iter(producers.iter_mut().map(Process::stdin));
        let body = |number: usize| format!("{:.<1$}\"}}", format!("{{\"key\":{number},\"rest\":\""), MESSAGE_BYTES - 2);
        for number in 0..total {
            let place = number % inputs.len();
            inputs[place].write_all(format!("{}\n", body(number)).as_bytes())?;
            // Readers that keep up are the harder case, so the rest waits until all of them are there.
            if number == 0 {
                wait_until("every reader's first message", || readers.iter().all(|reader| !reader.stdout().is_empty()));
            } else if number % (BURST.0 * inputs.len()) == 0 {
                std::thread::sleep(BURST.1);
            }
        }
        drop(inputs);
        producers.iter_mut().for_each(|producer| drop(producer.wait().success()));
        let mut published = Vec::from_iter((0..total).map(body));
        published.sort();
        for reader in &mut readers {
            let output = reader.wait().success();
            let mut read = Vec::from_iter(output.text().lines());
            read.sort_unstable();
            ensure!(read == published, "a reader has got other messages than were published");
        }
        Ok(())
    }
}

fn exported_bytes(cluster: &Cluster) -> f64 {
    let paths = ["replication", "bookie_reads", "forwarding", "clients"];
    let series = paths.map(|path| format!("tidelog_broker_cross_zone_bytes_total{{path=\"{path}\"}}"));
    let pages = cluster.brokers.iter().map(|broker| broker.get("/metrics"));
    pages.map(|page| series.iter().filter_map(|series| page.metric(series)).sum::<f64>()).sum()
}

impl Report for Results {}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<10}{:<18}{:<8}{:>10}{:>12}", "READERS", "NAME THEIR ZONES", "KEYS", "CROSSED", "EXPORTED")?;
        self.0.iter().try_for_each(
            |Measured { case: Case { readers, name_their_zones, has_keys }, crossed, exported }| {
                write!(f, "\n{readers:<10}{name_their_zones:<18}{has_keys:<8}{crossed:>10.2}{exported:>12.2}")
            },
        )
    }
}
