//! Groups and dead letters where a loss, retention or compaction has taken messages away.

use anyhow::{Result, ensure};
use tidelog_client::{
    GroupOptions, Message, Offset, Outcome, ProducerOptions, Queue, SettingsChange, SubscriptionChange, WorkerOptions,
};
use tokio::time::sleep;

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::faults::Fault;
use crate::node::Role;

const DEAD: &str = "dead";

/// Wipes all bookies but `survivors`, and accepts the loss in `topics`.
pub(super) async fn lose_bookies(cluster: &Cluster, survivors: usize, topics: &[&str]) -> Result<()> {
    let bookies = cluster.all(Role::Bookie);
    sleep(SECOND).await;
    let loss = bookies[survivors..].iter().map(|bookie| cluster.wipe(bookie)).chain([cluster.kill_all(Role::Broker)]);
    loss.collect::<Fault>().lasting(SECOND).await;
    sleep(3 * SECOND).await;
    for topic in topics {
        let stated = cluster.client.reopen_topic(topic, &[], None).await?;
        cluster.client.reopen_topic(topic, &[], Some(&stated.statement)).await?;
    }
    Ok(())
}

async fn publish(cluster: &Cluster, keys: impl IntoIterator<Item = u32>) -> Result<()> {
    let producer = cluster.client.producer(TOPIC, ProducerOptions::default()).await?;
    for key in keys {
        drop(producer.send(Message::new("order").with_key(key.to_string())).await?);
    }
    Ok(producer.flush().await?)
}

async fn until_dead_letters(queue: &Queue, count: u64) -> Result<()> {
    let are_counted =
        async || queue.describe().await.is_ok_and(|it| it.counts.unwrap_or_default().dead_lettered == count);
    until(&format!("there are {count} dead letters"), are_counted).await
}

/// A subscription that has three dead letters of one key in [`DEAD`].
async fn with_dead_letters(cluster: &Cluster) -> Result<Queue> {
    cluster.create_topic(SettingsChange::default()).await?;
    let queue = cluster.client.queue(TOPIC, "mail")?;
    queue.create(SubscriptionChange { dead_letter_topic: Some(DEAD.into()), ..Default::default() }).await?;
    publish(cluster, [7; 3]).await?;
    let worker = queue.worker(WorkerOptions::default()).await?;
    for _ in 0..3 {
        worker.settle(&worker.next().await?, Outcome::reject("no address"));
    }
    worker.close().await?;
    until_dead_letters(&queue, 3).await.map(|()| queue)
}

pub(super) async fn group_passes_a_growth_that_follows_a_loss(cluster: &Cluster) -> Result<()> {
    let partitions = |count| SettingsChange { partitions: Some(count), ..SettingsChange::default() };
    cluster.create_topic(partitions(2)).await?;
    publish(cluster, 0..20).await?;
    lose_bookies(cluster, 1, &[TOPIC]).await?;
    cluster.client.update_topic(TOPIC, partitions(3)).await?;
    publish(cluster, 0..20).await?;

    let (mut member, mut read) =
        (cluster.client.join("billing", [TOPIC], GroupOptions::default().until_end(true)).await?, 0);
    while member.next().await?.is_some() {
        read += 1;
    }
    ensure!(read == 40, "the group has read {read} messages");
    Ok(())
}

pub(super) async fn dead_letters_that_compaction_removes_leave_the_count(cluster: &Cluster) -> Result<()> {
    let queue = with_dead_letters(cluster).await?;
    cluster.client.update_topic(DEAD, SettingsChange { compact: Some(true), ..SettingsChange::default() }).await?;
    cluster.client.offload_topic(DEAD).await?;
    until_dead_letters(&queue, 1).await?;
    ensure!(queue.describe().await?.counts.unwrap_or_default().removed == 2 && queue.redrive().await? == 1);
    Ok(())
}

pub(super) async fn dead_letters_in_a_former_topic_are_found_after_a_loss(cluster: &Cluster) -> Result<()> {
    let queue = with_dead_letters(cluster).await?;
    queue.alter(SubscriptionChange { dead_letter_topic: Some("failed".into()), ..Default::default() }).await?;
    cluster.client.offload_topic(DEAD).await?;
    until("they are tiered", async || {
        cluster.client.topic(DEAD).await.is_ok_and(|it| it.partitions[0].tiered_end == 3)
    })
    .await?;
    lose_bookies(cluster, 0, &[TOPIC, DEAD]).await?;
    until_dead_letters(&queue, 3).await?;
    ensure!(queue.redrive().await? == 3);
    Ok(())
}

pub(super) async fn message_that_a_queue_has_read_is_explained_as_removed_once_it_is(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange { drop_settled: Some(true), ..SettingsChange::default() }).await?;
    let queue = cluster.client.queue(TOPIC, "mail")?;
    queue.create(SubscriptionChange::default()).await?;
    publish(cluster, [1]).await?;
    cluster.seal_and_heal().await?;
    let worker = queue.worker(WorkerOptions::default()).await?;
    worker.settle(&worker.next().await?, Outcome::Ack);
    worker.close().await?;
    until("it is removed", async || queue.explain(0, Offset(0)).await.is_ok_and(|it| it.state == "removed")).await
}
