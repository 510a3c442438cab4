//! One load at one size. Bodies have 1 KiB.

use std::time::Duration;

use anyhow::ensure;
use futures::future::try_join_all;
use serde_json::json;
use tidelog_client::{Client, Message, Outcome, Producer, ProducerOptions, SettingsChange, WorkerOptions};
use tidelog_harness::{Cluster, Node};
use tokio::time::{Instant, sleep};

use super::Figures;
use crate::committers::{Committers, fill};
use crate::noise::Noise;
use crate::report::{mebibytes, median};
use crate::rig::TOPIC;

pub(super) const BODY_BYTES: usize = 1024;

/// At every size. With the default of 32 MiB, 10,000 partitions could hold no more than three messages each.
const BUFFER_BYTES: usize = 256 << 20;

/// The same for any number of subscriptions, each of which gets all of them.
const FANNED_OUT_PER_SECOND: f64 = 2_000.0;

const RESTARTS: usize = 5;

/// One producer gives a message to each partition in turn, as keys would.
pub(super) async fn partitions(count: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (cluster, client) = start(3, count).await?;
    let producer = client.producer(TOPIC, ProducerOptions::default().buffer_bytes(BUFFER_BYTES)).await?;
    // This opens every partition's segment.
    let mut sent = publish_while(&producer, |sent| sent < count.into()).await?;
    let meter = Meter::start(&cluster);
    let timed = publish_while(&producer, |sent| sent == 0 || meter.started.elapsed() < duration).await?;
    let figures = meter.figures(timed);
    sent += timed;
    check_stored(&client, sent).await.map(|()| figures)
}

pub(super) async fn connections(count: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (cluster, client) = start(3, 1).await?;
    let (owner, mut producers) = (cluster.owner(TOPIC, 0), Vec::new());
    let memory_before = owner.process().memory_bytes();
    for _ in 0..count {
        let producer = Client::connect([&owner.address]).await?.producer(TOPIC, ProducerOptions::default()).await?;
        publish_while(&producer, |sent| sent == 0).await?;
        producers.push(producer);
    }
    let added_bytes = owner.process().memory_bytes().saturating_sub(memory_before);
    let (noise, meter) = (Noise::new(BODY_BYTES), Meter::start(&cluster));
    let publish = |producer: Producer| {
        let (mut noise, stop_at, mut sent) = (noise.clone(), meter.started + duration, 0);
        tidelog_env::spawn(async move {
            while sent == 0 || Instant::now() < stop_at {
                producer.send(Message::new(noise.next_body())).await?.await?;
                sent += 1;
            }
            anyhow::Ok(sent)
        })
    };
    let tasks: Vec<_> = producers.into_iter().map(publish).collect();
    let sent: u64 = try_join_all(tasks.into_iter().map(async |task| task.await?)).await?.into_iter().sum();
    let mut figures = meter.figures(sent);
    figures.push(("the owner's memory for each idle connection, KiB", added_bytes as f64 / 1024.0 / f64::from(count)));
    check_stored(&client, sent + u64::from(count)).await.map(|()| figures)
}

/// Counts each delivery with its ack as a message.
pub(super) async fn subscriptions(count: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (cluster, client) = start(3, 1).await?;
    let queues = (0..count).map(|number| client.queue(TOPIC, &number.to_string())).collect::<Result<Vec<_>, _>>()?;
    try_join_all(queues.iter().map(|queue| queue.create(Default::default()))).await?;
    let producer = client.producer(TOPIC, ProducerOptions::default()).await?;
    let wanted = (FANNED_OUT_PER_SECOND * duration.as_secs_f64()) as u64;
    let messages = publish_while(&producer, |sent| sent < wanted).await?;

    let meter = Meter::start(&cluster);
    let drain = |queue: tidelog_client::Queue| {
        tidelog_env::spawn(async move {
            let worker = queue.worker(WorkerOptions::default()).await?;
            for _ in 0..messages {
                worker.settle(&worker.next().await?, Outcome::Ack);
            }
            worker.close().await?;
            let counts = queue.describe().await?.counts.unwrap_or_default();
            ensure!((counts.acked, counts.backlog) == (messages, 0), "a subscription is not drained: {counts:?}");
            Ok(())
        })
    };
    let tasks: Vec<_> = queues.into_iter().map(drain).collect();
    try_join_all(tasks.into_iter().map(async |task| task.await?)).await?;
    Ok(meter.figures(messages * u64::from(count)))
}

pub(super) async fn restart(megabytes: u32) -> anyhow::Result<Figures> {
    let (cluster, client) = start(3, 1).await?;
    let (producer, bookie) = (client.producer(TOPIC, ProducerOptions::default()).await?, &cluster.bookies[0]);
    publish_while(&producer, |sent| sent * (BODY_BYTES as u64) < u64::from(megabytes) * 1_000_000).await?;
    let mut times = Vec::new();
    for _ in 0..RESTARTS {
        cluster.wait_healthy();
        bookie.kill();
        let started = Instant::now();
        bookie.restart();
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    let memory_bytes = bookie.process().memory_bytes();
    Ok(vec![("until it is ready, ms", median(times, |time| *time)), ("its memory then, MiB", mebibytes(memory_bytes))])
}

/// Every broker sends heartbeats, and gets every change to the catalog. Here that is a topic's new setting.
pub(super) async fn brokers(count: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (cluster, client) = start(count as usize, 1).await?;
    let leader = std::slice::from_ref(cluster.metadata_leader());
    let busy_seconds = || [leader, &cluster.brokers].map(|nodes| cpu_time(nodes).as_secs_f64());
    let shares_since = |started: Instant, before: [f64; 2]| {
        [0, 1].map(|role| (busy_seconds()[role] - before[role]) / started.elapsed().as_secs_f64())
    };
    let (started, before) = (Instant::now(), busy_seconds());
    sleep(duration).await;
    let idle = shares_since(started, before);

    let (started, before, mut changes) = (Instant::now(), busy_seconds(), 0);
    while changes == 0 || started.elapsed() < duration {
        client
            .update_topic(
                TOPIC,
                SettingsChange { retention_bytes: Some(1 << (30 + changes % 2)), ..Default::default() },
            )
            .await?;
        changes += 1;
    }
    let (busy, per_second) = (shares_since(started, before), changes as f64 / started.elapsed().as_secs_f64());
    let each_change = |role: usize| 1e6 * (busy[role] - idle[role]) / per_second;
    Ok(vec![
        ("the idle metadata leader, % of a core", 100.0 * idle[0]),
        ("an idle broker, % of a core", 100.0 * idle[1] / f64::from(count)),
        ("changes to the catalog, one at a time, a second", per_second),
        ("the leader's processor time for each, µs", each_change(0)),
        ("a broker's, µs", each_change(1) / f64::from(count)),
    ])
}

/// Each member commits in a partition of its own, one commit at a time.
pub(super) async fn commits(brokers: u32, members: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (cluster, client) = start(brokers as usize, members).await?;
    fill(&client, TOPIC, duration).await?;
    let (servers, leader) = (cluster.servers(), std::slice::from_ref(cluster.metadata_leader()));
    let measure = async |group, servers: &[String]| {
        let committers = Committers::join(servers, (group, TOPIC), members).await?;
        let busy = || [cpu_time(cluster.nodes()), cpu_time(leader)];
        let (before, commits) = (busy(), committers.commit_for(duration).await? as f64);
        let each = |part: usize| (busy()[part] - before[part]).as_secs_f64() * 1e6 / commits;
        anyhow::Ok([commits / duration.as_secs_f64(), each(0), each(1)])
    };
    let (at_three, at_all) =
        (measure("at-three", &servers[..servers.len().min(3)]).await?, measure("at-all", &servers).await?);
    Ok(vec![
        ("commits a second, with the members at three brokers", at_three[0]),
        ("  the cluster's processor time for each, µs", at_three[1]),
        ("  the metadata leader's, µs", at_three[2]),
        ("with the members spread over all brokers", at_all[0]),
        ("  the cluster's processor time for each, µs", at_all[1]),
        ("  the metadata leader's, µs", at_all[2]),
    ])
}

pub(super) async fn start(brokers: usize, partitions: u32) -> anyhow::Result<(Cluster, Client)> {
    let cluster = Cluster::start(3, 3, brokers);
    cluster.create_topic(TOPIC, json!({ "partitions": partitions }));
    let client = Client::connect(cluster.servers()).await?;
    Ok((cluster, client))
}

/// Publishes to each partition in turn, and returns how many messages are confirmed.
pub(super) async fn publish_while(producer: &Producer, wants_more: impl Fn(u64) -> bool) -> anyhow::Result<u64> {
    let (mut noise, mut sent, partitions) = (Noise::new(BODY_BYTES), 0, u64::from(producer.partitions()));
    while wants_more(sent) {
        producer.send_to((sent % partitions) as u32, Message::new(noise.next_body())).await?;
        sent += 1;
    }
    producer.flush().await?;
    Ok(sent)
}

async fn check_stored(client: &Client, confirmed: u64) -> anyhow::Result<()> {
    let stored: u64 = client.topic(TOPIC).await?.partitions.iter().map(|partition| partition.end()).sum();
    ensure!(stored == confirmed, "{confirmed} messages were confirmed, and {stored} are stored");
    Ok(())
}

/// What a cluster spends on a load.
struct Meter<'a> {
    cluster: &'a Cluster,
    started: Instant,
    cpu_time: Duration,
}

impl<'a> Meter<'a> {
    fn start(cluster: &'a Cluster) -> Self {
        Self { cluster, started: Instant::now(), cpu_time: cpu_time(cluster.nodes()) }
    }

    fn figures(&self, messages: u64) -> Figures {
        let (seconds, busy) = (self.started.elapsed().as_secs_f64(), cpu_time(self.cluster.nodes()) - self.cpu_time);
        let peak_bytes = self.cluster.nodes().map(|node| node.process().peak_memory_bytes()).max();
        vec![
            ("messages", messages as f64),
            ("msg/s", messages as f64 / seconds),
            ("the cluster's processor time for each, µs", busy.as_secs_f64() * 1e6 / messages as f64),
            ("the largest process at its peak, MiB", mebibytes(peak_bytes.unwrap_or(0))),
        ]
    }
}

pub(super) fn cpu_time<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Duration {
    nodes.into_iter().map(|node| node.process().cpu_time()).sum()
}
