//! A subscription with more queues on each broker than one take looks at.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tidelog_client::{Message, Position, Producer, ProducerOptions, SettingsChange, SubscriptionChange};
use tidelog_proto::subscription::Mode;
use tidelog_proto::wire::v1;

use super::SECOND;
use crate::cluster::{Cluster, TOPIC};
use crate::door::Door;
use crate::node::Role;

const QUEUE: &str = "mail";
const PARTITIONS: u32 = 60;

async fn create(cluster: &Cluster) -> Result<Producer> {
    cluster.create_topic(SettingsChange { partitions: Some(PARTITIONS), ..Default::default() }).await?;
    let mode = Some(cluster.dice.pick(&[Mode::Shared, Mode::Fifo]));
    let settings = SubscriptionChange { mode, visibility_timeout: Some(3_600 * SECOND), ..Default::default() };
    cluster.client.queue(TOPIC, QUEUE)?.create(settings).await?;
    Ok(cluster.client.producer(TOPIC, ProducerOptions::default()).await?)
}

/// Receives through any broker, without waiting.
async fn receive(cluster: &Cluster, max_messages: u32) -> Result<Vec<v1::StoredMessage>> {
    let request =
        v1::ReceiveRequest { topic: TOPIC.into(), subscription: QUEUE.into(), max_messages, ..Default::default() };
    let broker = cluster.dice.pick(&cluster.all(Role::Broker));
    let door = Door::of(&cluster.env, &broker);
    let received: v1::ReceiveResponse = door.call("Subscriptions/Receive", request).await?;
    Ok(received.deliveries.into_iter().filter_map(|delivery| delivery.message).collect())
}

/// As many workers as there are partitions receive at once, and each must get the message of another.
async fn expect_one_in_each(cluster: &Cluster) -> Result<()> {
    let received = try_join_all((0..PARTITIONS).map(|_| receive(cluster, 1))).await?;
    let mut partitions = Vec::from_iter(received.into_iter().flatten().map(|message| message.partition));
    partitions.sort_unstable();
    ensure!(partitions.iter().copied().eq(0..PARTITIONS), "messages came from {partitions:?}");
    Ok(())
}

pub(super) async fn receive_finds_whatever_wakes_an_empty_queue(cluster: &Cluster) -> Result<()> {
    let (producer, queue) = (create(cluster).await?, cluster.client.queue(TOPIC, QUEUE)?);
    for partition in 0..PARTITIONS {
        producer.send_to(partition, Message::new("")).await?.await?;
        let found = Vec::from_iter(receive(cluster, 5).await?.iter().map(|message| message.partition));
        ensure!(found == [partition], "after a publish to {partition}, messages came from {found:?}");
    }
    queue.seek(Position::Earliest).await?;
    expect_one_in_each(cluster).await?;

    queue.seek(Position::Earliest).await?;
    cluster.kill(&cluster.owner()?).lasting(3 * SECOND).await;
    cluster.until_healthy().await?;
    expect_one_in_each(cluster).await
}

pub(super) async fn priorities_hold_and_partitions_take_turns_among_many(cluster: &Cluster) -> Result<()> {
    let (producer, mut priorities) = (create(cluster).await?, Vec::new());
    for partition in 0..PARTITIONS {
        let priority = cluster.dice.between(1..=9) as u8;
        priorities.push(Some(u32::from(priority)));
        let mut urgent = Message::new("");
        urgent.priority = Some(priority);
        producer.send_to(partition, urgent).await?;
        for _ in 0..10 {
            producer.send_to(partition, Message::new("")).await?;
        }
    }
    producer.flush().await?;
    priorities.sort_unstable_by(|one, other| other.cmp(one));
    for expected in priorities.chunks(3) {
        let got = Vec::from_iter(receive(cluster, 3).await?.iter().map(|message| message.priority));
        ensure!(got == expected, "the priorities {got:?} came in place of {expected:?}");
    }

    // Owners are chosen at random, so one may get less than its share of the receives.
    let mut served = BTreeSet::new();
    for _ in 0..3 * PARTITIONS {
        served.extend(receive(cluster, 1).await?.iter().map(|message| message.partition));
    }
    ensure!(served.len() as u32 == PARTITIONS, "only {served:?} have had a turn");
    Ok(())
}
