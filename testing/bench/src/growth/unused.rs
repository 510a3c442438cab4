//! What topics, partitions and subscriptions cost while few of them are used.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tidelog_client::{Client, Message, Producer, ProducerOptions, SettingsChange};
use tidelog_env::{Env, rpc};
use tidelog_harness::Cluster;
use tidelog_proto::duration_to_wire;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::subscriptions_client::SubscriptionsClient;
use tokio::time::{Instant, sleep};
use tonic::transport::Channel;

use super::Figures;
use super::cases::{cpu_time, start};
use crate::report::{mebibytes, milliseconds};
use crate::rig::TOPIC;

const QUEUE: &str = "jobs";
const CALLS_AT_ONCE: usize = 32;
const RECEIVES_PER_SECOND: f64 = 50.0;
const POLLS: usize = 100;
const EMPTY_SUBSCRIPTIONS: u32 = 13;

/// Of a cluster's partitions, each topic has so many, and one in that many is used.
const WIDTH: u32 = 5;
const ONE_USED_IN: u32 = 100;

pub(super) async fn topics(count: u32) -> anyhow::Result<Figures> {
    let (cluster, client) = start(3, 1).await?;
    let started = Instant::now();
    create_topics(&client, count, 1).await?;
    let created = Instant::now();
    each(count, async |name| Ok(client.queue(&name, QUEUE)?.create(Default::default()).await?)).await?;
    let subscribed = created.elapsed();

    cluster.kill_all();
    let killed = Instant::now();
    cluster.start_all();
    publish_once(&client.producer(&name(count - 1), ProducerOptions::default()).await?, 0).await?;
    Ok(vec![
        ("creating them, s", (created - started).as_secs_f64()),
        ("a subscription on each, s", subscribed.as_secs_f64()),
        ("from a restart of every node to a publish, s", killed.elapsed().as_secs_f64()),
    ])
}

/// One message at a time, from a backlog that is spread over the partitions.
pub(super) async fn receives(partitions: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (cluster, client) = start(3, partitions).await?;
    let (producer, mut stub) = (client.producer(TOPIC, ProducerOptions::default()).await?, stub(&cluster)?);
    subscribe(&client, QUEUE).await?;
    let measured = (RECEIVES_PER_SECOND * duration.as_secs_f64()).max(1.0) as u32;
    let warm_up = measured / 10;
    for number in 0..warm_up + measured {
        producer.send_to(number % partitions, Message::new("job")).await?;
    }
    producer.flush().await?;

    let mut before = Duration::ZERO;
    for number in 0..warm_up + measured {
        before = if number == warm_up { cpu_time(cluster.nodes()) } else { before };
        let delivery = stub.receive(receive(Duration::from_secs(10))).await?.into_inner().deliveries.pop();
        let receipts = vec![delivery.context("a message did not come")?.receipt];
        let settlement = Some(v1::Settlement { action: v1::Action::Ack.into(), receipts, ..Default::default() });
        let ack = v1::SettleRequest { topic: TOPIC.into(), subscription: QUEUE.into(), settlement };
        ensure!(stub.settle(ack).await?.into_inner().stale.is_empty(), "an ack was stale");
    }
    let busy = (cpu_time(cluster.nodes()) - before) / measured;
    Ok(vec![("the cluster's processor time for a receive and ack, ms", busy.as_secs_f64() * 1e3)])
}

/// The publishes go to another topic, so that the polls stay idle.
pub(super) async fn polls(partitions: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (cluster, client) = start(3, partitions).await?;
    subscribe(&client, QUEUE).await?;
    create_topics(&client, 1, 3).await?;
    let (producer, stub) = (client.producer(&name(0), ProducerOptions::default()).await?, stub(&cluster)?);
    let p99 = async || {
        let (started, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || started.elapsed() < duration / 2 {
            times.push(publish_once(&producer, times.len() as u32 % 3).await?);
        }
        times.sort();
        anyhow::Ok(times[times.len() * 99 / 100].as_secs_f64() * 1e3)
    };
    let alone = p99().await?;
    let polls = (0..POLLS).map(async |_| stub.clone().receive(receive(Duration::from_secs(300))).await);
    let beside_polls = tokio::select! {
        biased;
        ended = try_join_all(polls) => anyhow::bail!("the polls have ended: {ended:?}"),
        p99 = p99() => p99?,
    };
    Ok(vec![("publishers' p99, ms", alone), ("beside 100 idle long polls, ms", beside_polls)])
}

pub(super) async fn queues(partitions: u32) -> anyhow::Result<Figures> {
    let (cluster, client) = start(3, partitions).await?;
    let memory_bytes = || cluster.nodes().map(|node| node.process().memory_bytes()).sum::<u64>();
    client.topic(TOPIC).await?;
    let before = memory_bytes();
    for number in 0..EMPTY_SUBSCRIPTIONS {
        subscribe(&client, &name(number)).await?;
    }
    Ok(vec![("the cluster's memory for 13 empty subscriptions, MiB", mebibytes(memory_bytes().saturating_sub(before)))])
}

pub(super) async fn idle(partitions: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (cluster, client) = start(3, 1).await?;
    create_topics(&client, partitions.div_ceil(WIDTH), WIDTH).await?;
    let used = partitions.div_ceil(WIDTH * ONE_USED_IN);
    let producers = each(used, async |name| Ok(client.producer(&name, ProducerOptions::default()).await?)).await?;
    let publish_to_all = || try_join_all(producers.iter().flat_map(|it| (0..WIDTH).map(|at| publish_once(it, at))));
    publish_to_all().await?;

    let busy = || cluster.nodes().map(|node| node.process().cpu_time());
    let (started, before) = (Instant::now(), Vec::from_iter(busy()));
    sleep(duration).await;
    let busiest = busy().zip(before).map(|(after, before)| after - before).max().unwrap_or_default();
    let share = busiest.div_duration_f64(started.elapsed());
    let largest_bytes = cluster.nodes().map(|node| node.process().memory_bytes()).max().unwrap_or(0);

    let (before, scrapes) = (cpu_time(cluster.nodes()), cluster.brokers.len() as u32);
    ensure!(cluster.brokers.iter().all(|broker| broker.get("/metrics").status == 200), "a scrape has failed");
    let scrape = (cpu_time(cluster.nodes()) - before) / scrapes;

    cluster.brokers[0].kill();
    let longest = publish_to_all().await?.into_iter().max().unwrap_or_default();
    Ok(vec![
        ("the largest node, MiB", mebibytes(largest_bytes)),
        ("the busiest node while idle, % of a core", 100.0 * share),
        ("the cluster's processor time for a scrape, ms", milliseconds(scrape)),
        ("until the used ones serve after a broker's death, ms", milliseconds(longest)),
    ])
}

fn name(number: u32) -> String {
    format!("n{number}")
}

/// Makes a call for each of so many names.
async fn each<T>(count: u32, call: impl AsyncFn(String) -> anyhow::Result<T>) -> anyhow::Result<Vec<T>> {
    stream::iter(0..count).map(|number| call(name(number))).buffer_unordered(CALLS_AT_ONCE).try_collect().await
}

async fn create_topics(client: &Client, count: u32, partitions: u32) -> anyhow::Result<()> {
    let settings = SettingsChange { partitions: Some(partitions), ..SettingsChange::default() };
    each(count, async |name| Ok(client.create_topic(&name, settings).await?)).await.map(drop)
}

/// Returns once every partition has answered for the new subscription.
async fn subscribe(client: &Client, name: &str) -> anyhow::Result<()> {
    let queue = client.queue(TOPIC, name)?;
    queue.create(Default::default()).await?;
    Ok(queue.describe().await.map(drop)?)
}

/// Tells how long it took.
async fn publish_once(producer: &Producer, partition: u32) -> anyhow::Result<Duration> {
    let started = Instant::now();
    producer.send_to(partition, Message::new("job")).await?.await?;
    Ok(started.elapsed())
}

fn stub(cluster: &Cluster) -> anyhow::Result<SubscriptionsClient<Channel>> {
    Ok(SubscriptionsClient::new(rpc::channel(&Env::real(), &cluster.owner(TOPIC, 0).address)?))
}

fn receive(wait: Duration) -> v1::ReceiveRequest {
    let wait = Some(duration_to_wire(wait));
    v1::ReceiveRequest { topic: TOPIC.into(), subscription: QUEUE.into(), max_messages: 1, wait, ..Default::default() }
}
