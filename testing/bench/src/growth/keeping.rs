//! What the bucket keeps for a few messages.

use std::time::Duration;

use anyhow::ensure;
use tidelog_client::{Client, Message, Outcome, ProducerOptions, SettingsChange, WorkerOptions};
use tidelog_env::Env;
use tidelog_harness::Cluster;
use tidelog_proto::limits;
use tidelog_proto::wire::v1;
use tokio::time::{Instant, sleep};

use super::Figures;
use super::cases::{BODY_BYTES, publish_while};
use crate::rig::TOPIC;

pub(super) async fn ids(count: u32) -> anyhow::Result<Figures> {
    let (_cluster, client) = start(SettingsChange::default()).await?;
    let producer = client.producer(TOPIC, ProducerOptions::default()).await?;
    let mut tiered_bytes = [0; 2];
    for (ids, tiered_bytes) in [0..count, count..count + 3].into_iter().zip(&mut tiered_bytes) {
        for id in ids {
            producer.send(Message::new("x".repeat(100)).with_id(id.to_string())).await?;
        }
        producer.flush().await?;
        client.offload_topic(TOPIC).await?;
        *tiered_bytes = until(&client, |partition| partition.tiered_end == partition.end()).await?.tiered_bytes;
    }
    Ok(vec![("an object of three messages of 100 bytes, bytes", (tiered_bytes[1] - tiered_bytes[0]) as f64)])
}

/// The other messages follow it, and are acked.
pub(super) async fn delayed(megabytes: u32) -> anyhow::Result<Figures> {
    let second = Some(Duration::from_secs(1));
    let (_cluster, client) =
        start(SettingsChange { retention: second, segment_age: second, ..Default::default() }).await?;
    let (queue, producer) = (client.queue(TOPIC, "jobs")?, client.producer(TOPIC, ProducerOptions::default()).await?);
    queue.create(Default::default()).await?;
    let mut delayed = Message::new(vec![b'x'; BODY_BYTES]);
    delayed.schedule(Env::real().clock.now().into(), Some(limits::DELAY - Duration::from_secs(24 * 3600)), None)?;
    producer.send(delayed).await?.await?;
    let others = publish_while(&producer, |sent| sent * (BODY_BYTES as u64) < u64::from(megabytes) * 1_000_000).await?;
    let worker = queue.worker(WorkerOptions::default()).await?;
    for _ in 0..others {
        worker.settle(&worker.next().await?, Outcome::Ack);
    }
    worker.close().await?;

    let kept = until(&client, |partition| partition.start > others).await?;
    let shown = queue.peek(1).await?.pop().and_then(|peeked| peeked.message?.body);
    ensure!(shown.is_some_and(|body| body.len() == BODY_BYTES), "the delayed message has gone");
    Ok(vec![("what is kept once the others have expired, bytes", (kept.tiered_bytes + kept.bookie_bytes) as f64)])
}

/// The topic's partition, once it is as `wanted`.
async fn until(client: &Client, wanted: impl Fn(&v1::Partition) -> bool) -> anyhow::Result<v1::Partition> {
    let give_up_at = Instant::now() + Duration::from_secs(120);
    loop {
        let partition = client.topic(TOPIC).await?.partitions.remove(0);
        if wanted(&partition) {
            return Ok(partition);
        }
        ensure!(Instant::now() < give_up_at, "tiering or retention has stopped at {partition:?}");
        sleep(Duration::from_millis(100)).await;
    }
}

async fn start(settings: SettingsChange) -> anyhow::Result<(Cluster, Client)> {
    let cluster = Cluster::dev();
    let client = Client::connect(cluster.servers()).await?;
    client.create_topic(TOPIC, settings).await?;
    Ok((cluster, client))
}
