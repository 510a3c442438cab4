//! Compares librdkafka with the native client: kcat and the `tidelog` command publish one file and read it back, in
//! alternating rounds on one cluster.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::num::{NonZeroU32, NonZeroU64};
use std::process::Command;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use serde::Serialize;
use serde_json::json;
use tidelog_harness::{Cluster, children_cpu_time, run, tool};
use tokio::time::Instant;

use crate::report::{Report, median};

const BODY_BYTES: usize = 1024;

/// As the native client: confirmed by a majority, stored once, and read with checksums, 4 MiB at a time. librdkafka
/// stops fetching for a second whenever its queue is full, so that is made large.
const KCAT_PRODUCER: [&str; 1] = ["enable.idempotence=true"];
const KCAT_CONSUMER: [&str; 4] = [
    "check.crcs=true",
    "max.partition.fetch.bytes=4194304",
    "queued.min.messages=10000000",
    "queued.max.messages.kbytes=1048576",
];

#[derive(Args)]
pub(crate) struct Kafka {
    /// How many messages of 1 KiB each client publishes and reads in a round
    #[arg(long, value_name = "N", default_value = "1000000")]
    messages: NonZeroU64,
    /// The partitions of the topic
    #[arg(long, value_name = "N", default_value = "1")]
    partitions: NonZeroU32,
    /// How many rounds; the median is reported
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZeroU32,
}

#[derive(Serialize)]
pub(crate) struct Results {
    produce: Comparison,
    consume: Comparison,
    /// How many different lines of the file each client has read whole, in a run that is not timed.
    read_back: Vec<u64>,
}

#[derive(Serialize)]
struct Comparison {
    native: Run,
    librdkafka: Run,
    ratio: f64,
}

/// The times on a processor say which side is the limit.
#[derive(Clone, Copy, Serialize)]
struct Run {
    messages_per_second: f64,
    client_cpu_seconds: f64,
    cluster_cpu_seconds: f64,
}

impl Kafka {
    pub(crate) fn run(self) -> anyhow::Result<Results> {
        let cluster = Cluster::start(3, 3, 3);
        let (input, count) = (cluster.sandbox.path("input"), self.messages.to_string());
        let mut lines = BufWriter::new(File::create(&input)?);
        (0..self.messages.get()).try_for_each(|number| writeln!(lines, "{number:0BODY_BYTES$}"))?;
        lines.into_inner()?.sync_all()?;

        let kcat = |arguments: &[&str], settings: &[&str]| {
            let mut command = Command::new(tool("kcat"));
            command.args(["-b", &cluster.bootstrap()]).args(settings.iter().flat_map(|setting| ["-X", setting]));
            command.args(arguments);
            command
        };
        let (mut runs, mut read_back) = ([(); 4].map(|()| Vec::new()), Vec::new());
        for round in 1..=self.rounds.get() {
            eprintln!("round {round}");
            let topic = format!("round-{round}");
            let native =
                [cluster.cli(&["produce", &topic, &input]), cluster.cli(&["consume", &topic, "--count", &count])];
            let librdkafka = [
                kcat(&["-P", "-t", &topic, "-l", &input], &KCAT_PRODUCER),
                kcat(&["-C", "-t", &topic, "-c", &count], &KCAT_CONSUMER),
            ];
            for (commands, runs) in [native, librdkafka].iter().zip(runs.chunks_mut(2)) {
                let path = format!("/v1/topics/{topic}");
                cluster.create_topic(&topic, json!({ "partitions": self.partitions }));
                runs[0].push(self.measure(&cluster, &commands[0]));
                let described = cluster.broker().get(&path).json(200);
                let ends = described["partitions"].as_array().into_iter().flatten().filter_map(|it| it["end"].as_u64());
                ensure!(ends.sum::<u64>() == self.messages.get(), "not every message is stored once: {described}");
                runs[1].push(self.measure(&cluster, &commands[1]));
                if round == 1 {
                    read_back.push(distinct_lines(&cluster, &commands[1])?);
                }
                cluster.broker().send("DELETE", &path, "").json(204);
            }
        }
        let [native_produce, native_consume, produce, consume] =
            runs.map(|runs| median(runs, |run| run.messages_per_second));
        ensure!(
            read_back.iter().all(|lines| *lines == self.messages.get()),
            "the clients have read {read_back:?} lines"
        );
        Ok(Results { produce: compare(native_produce, produce), consume: compare(native_consume, consume), read_back })
    }

    fn measure(&self, cluster: &Cluster, command: &Command) -> Run {
        let mut quiet = writing_to("/dev/null", command);
        let cluster_cpu_time = || cluster.nodes().map(|node| node.process().cpu_time()).sum::<Duration>();

        let (started, client_before, cluster_before) = (Instant::now(), children_cpu_time(), cluster_cpu_time());
        run(&mut quiet).success();
        Run {
            messages_per_second: self.messages.get() as f64 / started.elapsed().as_secs_f64(),
            client_cpu_seconds: (children_cpu_time() - client_before).as_secs_f64(),
            cluster_cpu_seconds: (cluster_cpu_time() - cluster_before).as_secs_f64(),
        }
    }
}

fn writing_to(path: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec "$@" >"$0""#, path]).arg(command.get_program()).args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

fn distinct_lines(cluster: &Cluster, reader: &Command) -> anyhow::Result<u64> {
    let (output, mut numbers) = (cluster.sandbox.path("output"), BTreeSet::new());
    run(&mut writing_to(&output, reader)).success();
    for line in BufReader::new(File::open(&output)?).lines() {
        let line = line?;
        ensure!(line.len() == BODY_BYTES, "a message has come back with {} bytes", line.len());
        numbers.insert(line.parse::<u64>()?);
    }
    // Its pages would be flushed during the next run.
    std::fs::remove_file(output)?;
    Ok(numbers.len() as u64)
}

fn compare(native: Run, librdkafka: Run) -> Comparison {
    Comparison { native, librdkafka, ratio: librdkafka.messages_per_second / native.messages_per_second }
}

impl Report for Results {}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<20}{:>10}{:>16}{:>16}", "", "msg/s", "client CPU, s", "cluster CPU, s")?;
        for (work, Comparison { native, librdkafka, .. }) in [("produce", &self.produce), ("consume", &self.consume)] {
            for (client, run) in [("native", native), ("librdkafka", librdkafka)] {
                let Run { messages_per_second: rate, client_cpu_seconds: own, cluster_cpu_seconds: cluster } = run;
                writeln!(f, "{work:<8}{client:<12}{rate:>10.0}{own:>16.2}{cluster:>16.2}")?;
            }
        }
        let [produce, consume] = [&self.produce, &self.consume].map(|comparison| 100.0 * comparison.ratio);
        write!(f, "librdkafka reaches {produce:.0}% of the native client in producing, and {consume:.0}% in consuming")
    }
}
