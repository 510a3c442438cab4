//! A message that is delayed for long keeps only itself from retention.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_client::{Message, Offset, Position, ProducerOptions, SettingsChange, SubscriptionChange};
use tidelog_metadata::ObjectName;
use tidelog_proto::LogKind;
use tidelog_proto::wire::v1;
use tokio::time::sleep;

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::door::Door;
use crate::node::Role;

const QUEUE: &str = "mail";
const DELAY: Duration = Duration::from_secs(900);

/// Receives and acks all that is due, and returns the bodies.
async fn drain(cluster: &Cluster) -> Result<Vec<String>> {
    let (door, mut bodies) = (Door::of(&cluster.env, &*cluster.owner()?), Vec::new());
    loop {
        let (topic, subscription) = (TOPIC.to_owned(), QUEUE.to_owned());
        let receive = v1::ReceiveRequest {
            topic: topic.clone(),
            subscription: subscription.clone(),
            max_messages: 100,
            ..Default::default()
        };
        let v1::ReceiveResponse { deliveries } = door.call("Subscriptions/Receive", receive).await?;
        if deliveries.is_empty() {
            return Ok(bodies);
        }
        let receipts = deliveries.iter().map(|it| it.receipt.clone()).collect();
        let settlement = Some(v1::Settlement { action: v1::Action::Ack.into(), receipts, ..Default::default() });
        door.call::<v1::SettleResponse>("Subscriptions/Settle", v1::SettleRequest { topic, subscription, settlement })
            .await?;
        for delivery in deliveries {
            let body = delivery.message.and_then(|stored| stored.body).context("it has no body")?;
            bodies.push(String::from_utf8(body.into())?);
        }
    }
}

/// Publishes `delayed` messages among many others, and waits until all that is left of them is one small object.
async fn set_aside(cluster: &Cluster, settings: SettingsChange, delayed: u64) -> Result<()> {
    cluster
        .create_topic(SettingsChange { segment_bytes: Some(4 << 10), segment_age: Some(SECOND), ..settings })
        .await?;
    cluster.client.queue(TOPIC, QUEUE)?.create(SubscriptionChange::default()).await?;
    let producer = cluster.client.producer(TOPIC, ProducerOptions::default()).await?;
    for number in 0..delayed {
        let mut message = Message::new(number.to_string());
        message.schedule(cluster.env.clock.now().into(), Some(DELAY), None)?;
        producer.send(message).await?.await?;
        for _ in 0..200 / delayed {
            producer.send(Message::new("x".repeat(500))).await?.await?;
        }
    }
    ensure!(drain(cluster).await?.len() as u64 == 200 / delayed * delayed);
    let id = cluster.partition()?.id;
    until("all segments have gone", async || cluster.metadata.catalog().log(id, LogKind::Messages).next().is_none())
        .await?;
    cluster.until_bucket_is_tidy().await?;
    let kept = cluster.partition()?.upkeep.set_aside;
    ensure!(kept.len() == 1 && kept[0].tiered_bytes() < 400 + 300 * delayed, "{kept:?}");
    expect_delayed(cluster, delayed).await
}

async fn expect_delayed(cluster: &Cluster, delayed: u64) -> Result<()> {
    let counts = cluster.client.queue(TOPIC, QUEUE)?.describe().await?.counts.unwrap_or_default();
    ensure!((counts.delayed, counts.backlog, counts.removed) == (delayed, delayed, 0), "{counts:?}");
    Ok(())
}

async fn expect_delivery(cluster: &Cluster, numbers: impl Iterator<Item = u64>) -> Result<()> {
    ensure!(drain(cluster).await?.is_empty());
    cluster.all(Role::Broker).iter().for_each(|broker| broker.clock.set_skew(DELAY.as_millis() as i64));
    sleep(SECOND).await;
    let bodies = drain(cluster).await?;
    ensure!(numbers.map(|number| number.to_string()).eq(bodies.iter().cloned()), "{bodies:?}");
    until("the bucket is empty", async || cluster.store.segments().await.is_empty()).await
}

pub(super) async fn delayed_message_outlasts_retention_a_take_over_and_a_seek_to_the_start(
    cluster: &Cluster,
) -> Result<()> {
    set_aside(cluster, SettingsChange { retention: Some(2 * SECOND), ..Default::default() }, 1).await?;
    cluster.kill_all(Role::Broker).lasting(SECOND).await;
    cluster.until_healthy().await?;
    expect_delayed(cluster, 1).await?;
    let now = Position::Time(cluster.env.clock.now().into());
    ensure!(cluster.client.queue(TOPIC, QUEUE)?.preview_seek(now).await?.skipped == 1);
    cluster.client.queue(TOPIC, QUEUE)?.seek(Position::Earliest).await?;
    expect_delayed(cluster, 1).await?;
    expect_delivery(cluster, 0..1).await
}

pub(super) async fn more_delayed_messages_than_a_deferral_lists_are_kept_without_the_others(
    cluster: &Cluster,
) -> Result<()> {
    set_aside(cluster, SettingsChange { drop_settled: Some(true), ..Default::default() }, 50).await?;
    ensure!(cluster.client.queue(TOPIC, QUEUE)?.cancel(0, [Offset(0), Offset(5)]).await? == 2);
    expect_delivery(cluster, 2..50).await
}

pub(super) async fn damaged_object_with_delayed_messages_is_given_up_and_its_queue_goes_on(
    cluster: &Cluster,
) -> Result<()> {
    set_aside(cluster, SettingsChange { drop_settled: Some(true), ..Default::default() }, 1).await?;
    let name = ObjectName::of(&cluster.partition()?.upkeep.set_aside[0]).context("it is no object")?;
    cluster.store.spoil(name).await?;
    cluster.kill_all(Role::Broker).lasting(SECOND).await;
    cluster.until_healthy().await?;
    let named = [name.path().to_string()];
    let stated = cluster.client.reopen_topic(TOPIC, &named, None).await?;
    ensure!(cluster.client.reopen_topic(TOPIC, &named, Some(&stated.statement)).await?.reopened, "{stated:?}");
    cluster.client.producer(TOPIC, ProducerOptions::default()).await?.send(Message::new("next")).await?.await?;
    sleep(3 * SECOND).await;
    ensure!(drain(cluster).await? == ["next"]);
    Ok(())
}
