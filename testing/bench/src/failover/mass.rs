//! `tidelog-bench failover --partitions N`: a broker is killed while very many partitions have an open segment.
//!
//! The producer works in rounds of one message to each partition. A round starts right after the kill, so its time is
//! that of the take-over plus that of the round itself, which a round with no fault shows.

use anyhow::ensure;
use tidelog_client::{Client, Message, Offset, Producer, ProducerOptions, SettingsChange};
use tokio::time::Instant;

use super::results::{Results, Times};
use crate::rig::{Rig, TOPIC};

const TARGET_MS: u32 = 2000;

pub(crate) fn run(rig: &Rig, partitions: u32, trials: u32) -> anyhow::Result<Results> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let producer = runtime.block_on(async {
        let client = Client::connect(rig.cluster.servers()).await?;
        client.create_topic(TOPIC, SettingsChange { partitions: Some(partitions), ..Default::default() }).await?;
        client.producer(TOPIC, ProducerOptions::default()).await
    })?;
    let mut rounds = 0;
    let mut round_since = |started: Instant| {
        runtime.block_on(publish_to_all(&producer, Offset(rounds)))?;
        rounds += 1;
        anyhow::Ok(started.elapsed())
    };

    let (mut calm, mut killed) = (Vec::new(), Vec::new());
    for trial in 0..trials {
        eprintln!("measuring: trial {} of {trials}", trial + 1);
        rig.settle()?;
        let victim = rig.cluster.owner(TOPIC, (trial % partitions) as usize);
        // This one opens a segment wherever a partition has moved.
        round_since(Instant::now())?;
        calm.push(round_since(Instant::now())?);
        let started = Instant::now();
        victim.kill();
        killed.push(round_since(started)?);
        victim.start();
    }
    Ok(Results {
        measure: format!("until each of {partitions} partitions has confirmed one more message"),
        faults: vec![Times::new("none", None, calm), Times::new("owner killed", Some(TARGET_MS), killed)],
        confirmed: rounds * u64::from(partitions),
    })
}

/// A message that was lost or repeated would shift the offsets after it.
async fn publish_to_all(producer: &Producer, expected: Offset) -> anyhow::Result<()> {
    let mut deliveries = Vec::new();
    for partition in 0..producer.partitions() {
        deliveries.push(producer.send_to(partition, Message::new("one more")).await?);
    }
    for delivery in deliveries {
        let stored = delivery.await?;
        ensure!(stored.offset == Some(expected), "expected offset {expected}, and got {stored:?}");
    }
    Ok(())
}
