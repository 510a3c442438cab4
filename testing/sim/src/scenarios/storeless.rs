//! Compaction in a cluster without a store, which keeps its objects on its bookies.

use anyhow::{Context, Result, ensure};
use tidelog_client::{Message, ProducerOptions};
use tidelog_proto::SettingsChange;
use tokio::time::sleep;

use super::SECOND;
use super::gaps::lose_bookies;
use crate::cluster::{Cluster, TOPIC, until};
use crate::keyed::Keyed;
use crate::node::Role;

fn compacted() -> SettingsChange {
    SettingsChange { compact: Some(true), segment_age: Some(SECOND), ..SettingsChange::default() }
}

/// Three keys, at the offsets 2 to 4.
async fn table(cluster: &Cluster) -> Result<Keyed<'_>> {
    let topic = Keyed::create(cluster, TOPIC, compacted()).await?;
    for key in [1, 2, 1, 3, 2] {
        topic.put(key).await?;
    }
    topic.settle().await?;
    Ok(topic)
}

/// With default settings, so it is the shrinking space that seals the segments. An object takes several entries.
pub(super) async fn table_takes_far_more_than_its_disks_hold(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange { compact: Some(true), ..SettingsChange::default() }).await?;
    let producer = cluster.client.producer(TOPIC, ProducerOptions::default()).await?;
    let (keys, body) = (10, |number: u64| format!("{number:-<20000}"));
    let count = 3 * cluster.shape.max_disk_bytes.context("the disks are small")? / body(0).len() as u64;
    for number in 0..count {
        producer.send(Message::new(body(number)).with_key((number % keys).to_string())).await?.await?;
        sleep(SECOND / 2).await;
    }
    cluster.seal_and_heal().await?;
    until("all is compacted", async || cluster.partition().is_ok_and(|it| it.upkeep.compacted_to.0 == count)).await?;
    cluster.expect_log(&Vec::from_iter((count - keys..count).map(body))).await?;
    let described = cluster.client.topic(TOPIC).await?.partitions.remove(0);
    ensure!((described.messages, described.tiered_end, described.tiered_bytes) == (Some(keys), 0, 0), "{described:?}");
    ensure!((200_000..220_000).contains(&described.bookie_bytes), "{described:?}");
    Ok(())
}

pub(super) async fn compacted_messages_outlive_each_of_their_first_bookies(cluster: &Cluster) -> Result<()> {
    let topic = table(cluster).await?;
    let first = topic.carriers().await?.pop().context("there is no carrier")?.ensemble;
    for id in first {
        cluster.wipe(&cluster.node(id).context("it is a bookie")?).lasting(SECOND).await;
        until("its place is taken", async || topic.carriers().await.is_ok_and(|it| !it[0].ensemble.contains(&id)))
            .await?;
    }
    cluster.kill_all(Role::Broker).lasting(SECOND).await;
    cluster.until_healthy().await?;
    topic.expect_table().await
}

pub(super) async fn compacted_messages_move_to_a_store_that_comes_later(cluster: &Cluster) -> Result<()> {
    let topic = table(cluster).await?;
    cluster.add_store().await;
    until("no carrier is left", async || topic.carriers().await.is_ok_and(|it| it.is_empty())).await?;
    cluster.until_bucket_is_tidy().await?;
    let _bookies = cluster.kill_all(Role::Bookie);
    ensure!(topic.fetch(0, 10).await? == (vec![2, 3, 4], 5));
    Ok(())
}

pub(super) async fn compacted_messages_that_are_lost_can_be_given_up(cluster: &Cluster) -> Result<()> {
    let topic = table(cluster).await?;
    topic.carriers().await?;
    lose_bookies(cluster, 0, &[TOPIC]).await?;
    let producer = cluster.client.producer(TOPIC, ProducerOptions::default()).await?;
    producer.send(Message::new("next").with_key("4")).await?.await?;
    let holes = cluster.partition()?.upkeep.holes;
    ensure!(holes.iter().map(|hole| (hole.start.0, hole.end.0)).eq([(0, 5)]), "{holes:?}");
    cluster.expect_log(&["next"]).await
}
