//! `tidelog-bench tiering`: far more than the bookies hold goes into MinIO, and a new broker reads it back.

use std::fmt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use serde::Serialize;
use serde_json::{Value, json};
use tidelog_client::{Client, ConsumerOptions, Message, ProducerOptions};
use tidelog_harness::{Cluster, Minio, Node, ProxyMode, Store, StoreProxy, run};
use tidelog_node::bucket::Buckets;
use tidelog_proto::units::{format_duration, format_size, parse_duration, parse_size};
use tidelog_stores::{S3Access, Stores};
use tokio::runtime::Runtime;
use tokio::time::Instant;
use twox_hash::XxHash3_128;

use crate::noise::Noise;
use crate::report::{Report, median};
use crate::rig::TOPIC;

const BODY_BYTES: usize = 1024;
const DELAY: Duration = Duration::from_millis(30);
const ROUNDS: usize = 3;

/// The plain download: this many ranged requests at once, each of this size.
const REQUESTS_AT_ONCE: usize = 10;
const REQUEST_BYTES: u64 = 8 << 20;

#[derive(Args)]
pub(crate) struct Tiering {
    /// How much to publish, in messages of 1 KiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "10GB")]
    size: u64,
    /// Each bookie's --max-disk
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "1GB")]
    max_disk: u64,
    /// How much of it the timed replays and downloads read
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "3GB")]
    replay: u64,
    /// The messages a second that are published beside a replay
    #[arg(long, value_name = "N", default_value = "2000")]
    rate: u64,
    /// How long that is measured, in each of three rounds alone and three beside a replay
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "5s")]
    duration: Duration,
}

#[derive(Default, Serialize)]
pub(crate) struct Results {
    published_bytes: u64,
    publish_seconds: f64,
    same_checksum: bool,
    /// By role, while publishing and then while reading back.
    peak_memory_bytes: Vec<(String, u64)>,
    replays: Vec<Replay>,
    p99_ms_alone: f64,
    p99_ms_beside_a_replay: f64,
}

#[derive(Serialize)]
struct Replay {
    added_ms: u128,
    download_bytes_per_second: f64,
    replay_bytes_per_second: f64,
}

impl Tiering {
    pub(crate) fn run(self) -> anyhow::Result<Results> {
        let (minio, runtime) = (Minio::start_process(), Runtime::new()?);
        let (store, messages) = (minio.store(), self.size / BODY_BYTES as u64);
        let cluster = Cluster::plan(3, 3, 1).with_variables(minio.variables()).with_store(store.url());
        let mut cluster = cluster.with_flag("bookie", "--max-disk", &self.max_disk.to_string()).started();
        cluster.create_topic(TOPIC, json!({}));
        let mut results = Results { published_bytes: messages * BODY_BYTES as u64, ..Results::default() };

        eprintln!("publishing");
        let started = Instant::now();
        let published = runtime.block_on(publish(cluster.servers(), messages))?;
        run(&mut cluster.cli(&["topic", "offload", TOPIC])).success();
        results.publish_seconds = started.elapsed().as_secs_f64();
        for nodes in [&cluster.metadata, &cluster.bookies, &cluster.brokers] {
            results.peak_memory_bytes.push((nodes[0].role().to_owned(), peak_memory_bytes(nodes)));
        }

        eprintln!("reading back");
        restart_broker(&cluster);
        let mut read = XxHash3_128::new();
        runtime.block_on(replay(cluster.servers(), messages, |body| read.write(body)))?;
        results.same_checksum = read.finish_128() == published;
        results.peak_memory_bytes.push(("reading broker".to_owned(), peak_memory_bytes(&cluster.brokers)));

        eprintln!("publishing alone, and beside a replay");
        // What MinIO has left in the page cache would compete with the bookies' flushes.
        run(&mut Command::new("sync")).success();
        let mut rounds = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            rounds[0].push(self.p99_ms(&cluster)?);
            let servers = cluster.servers();
            let replaying =
                runtime.spawn(async move { while replay(servers.clone(), messages, |_| ()).await.is_ok() {} });
            rounds[1].push(self.p99_ms(&cluster)?);
            ensure!(!replaying.is_finished(), "the replay failed");
            replaying.abort();
        }
        [results.p99_ms_alone, results.p99_ms_beside_a_replay] = rounds.map(|p99s| median(p99s, |p99| *p99));

        let proxy = StoreProxy::start(&minio);
        proxy.set(ProxyMode::Delay(DELAY));
        for (added, access, variables) in
            [(Duration::ZERO, minio.access(), minio.variables()), (DELAY, proxy.access(), proxy.variables())]
        {
            eprintln!("downloading and replaying with {added:?} added");
            let size_bytes = self.replay.min(results.published_bytes);
            let download_bytes_per_second = download(&runtime, &store, access, size_bytes)?;
            cluster.brokers[0].set_variables(&variables);
            restart_broker(&cluster);
            let started = Instant::now();
            runtime.block_on(replay(cluster.servers(), size_bytes / BODY_BYTES as u64, |_| ()))?;
            let replay_bytes_per_second = size_bytes as f64 / started.elapsed().as_secs_f64();
            results.replays.push(Replay {
                added_ms: added.as_millis(),
                download_bytes_per_second,
                replay_bytes_per_second,
            });
        }
        Ok(results)
    }

    fn p99_ms(&self, cluster: &Cluster) -> anyhow::Result<f64> {
        let mut bench = cluster.cli(&[
            "bench",
            "--json",
            "--rate",
            &self.rate.to_string(),
            "--duration",
            &format_duration(self.duration),
        ]);
        let measured: Value = serde_json::from_slice(&run(&mut bench).success().stdout)?;
        measured["latency_ms"]["p99"].as_f64().context("`tidelog bench` printed no p99")
    }
}

/// A broker keeps nothing, so this is a new one with an empty cache.
fn restart_broker(cluster: &Cluster) {
    cluster.brokers[0].stop();
    cluster.brokers[0].restart();
}

fn peak_memory_bytes(nodes: &[Node]) -> u64 {
    nodes.iter().map(|node| node.process().peak_memory_bytes()).max().unwrap_or(0)
}

/// Publishes bodies that do not compress, and returns their checksum.
async fn publish(servers: Vec<String>, messages: u64) -> anyhow::Result<u128> {
    let (mut noise, mut checksum) = (Noise::new(BODY_BYTES), XxHash3_128::new());
    let producer = Client::connect(servers).await?.producer(TOPIC, ProducerOptions::default()).await?;
    for _ in 0..messages {
        let body = noise.next_body();
        checksum.write(&body);
        drop(producer.send(Message::new(body)).await?);
    }
    producer.flush().await?;
    Ok(checksum.finish_128())
}

async fn replay(servers: Vec<String>, messages: u64, mut take: impl FnMut(&[u8])) -> anyhow::Result<()> {
    let options = ConsumerOptions::default().until_end(true);
    let mut consumer = Client::connect(servers).await?.consumer(TOPIC, options).await?;
    for _ in 0..messages {
        take(&consumer.next().await?.context("the topic ends early")?.message.body.unwrap_or_default());
    }
    Ok(())
}

/// Downloads the topic's first objects, up to `size_bytes`, and returns the bytes a second.
fn download(runtime: &Runtime, store: &Store, access: S3Access, size_bytes: u64) -> anyhow::Result<f64> {
    let objects = store.objects().into_iter().filter(|(path, _)| path.starts_with("segments/1/"));
    let ranges = objects.flat_map(|(path, size)| {
        (0..size)
            .step_by(REQUEST_BYTES as usize)
            .map(move |start| (path.clone(), start..size.min(start + REQUEST_BYTES)))
    });
    let ranges = ranges.scan(0, |before, (path, range)| {
        (std::mem::replace(before, *before + range.end - range.start) < size_bytes).then_some((path, range))
    });
    runtime.block_on(async {
        let (bucket, started) = (Stores::new().with_access(access).open(store.url()).await?, Instant::now());
        let requests = stream::iter(ranges).map(|(path, range): (String, _)| {
            let bucket = bucket.clone();
            tidelog_env::spawn(
                async move { bucket.objects().get_range(&path.into(), range).await.map(|got| got.len()) },
            )
        });
        let sum = async |sum, got: object_store::Result<usize>| match got {
            // A merge has replaced it since it was listed.
            Err(object_store::Error::NotFound { .. }) => Ok(sum),
            got => anyhow::Ok(sum + got?),
        };
        let got = requests.buffer_unordered(REQUESTS_AT_ONCE).err_into().try_fold(0, sum).await?;
        Ok(got as f64 / started.elapsed().as_secs_f64())
    })
}

impl Report for Results {
    fn broken_promise(&self) -> Option<String> {
        (!self.same_checksum).then(|| "what was read back is not what was published".to_owned())
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, checksum) =
            (format_size(self.published_bytes), if self.same_checksum { "the same" } else { "another" });
        writeln!(
            f,
            "{size} published and tiered in {:.0} s, and read back with {checksum} checksum",
            self.publish_seconds
        )?;
        for (role, bytes) in &self.peak_memory_bytes {
            writeln!(f, "peak memory, {role:<16}{:>5} MiB", bytes >> 20)?;
        }
        for replay in &self.replays {
            let [download, read] =
                [replay.download_bytes_per_second, replay.replay_bytes_per_second].map(|speed| speed / 1e6);
            let (added, share) = (replay.added_ms, 100.0 * read / download);
            writeln!(f, "{added:>2} ms added: download {download:.0} MB/s, cold replay {read:.0} MB/s, {share:.0}%")?;
        }
        write!(
            f,
            "producers' p99: {:.2} ms alone, {:.2} ms beside a replay",
            self.p99_ms_alone, self.p99_ms_beside_a_replay
        )
    }
}
