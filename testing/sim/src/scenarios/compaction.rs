//! Compaction, as readers of a table meet it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_metadata::{Catalog, Work};
use tidelog_proto::SettingsChange;
use tokio::time::sleep;

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::faults::Fault;
use crate::keyed::Keyed;
use crate::links::Cut;
use crate::node::Role;

/// A compacted topic with a value for each of these keys, and a retention that must not touch it.
async fn table(cluster: &Cluster, grace: Duration, keys: impl IntoIterator<Item = u8>) -> Result<Keyed<'_>> {
    let (compact, tombstone_grace, retention) = (Some(true), Some(grace), Some(SECOND));
    let settings = SettingsChange { compact, tombstone_grace, retention, ..SettingsChange::default() };
    let topic = Keyed::create(cluster, TOPIC, settings).await?;
    for key in keys {
        topic.put(key).await?;
    }
    Ok(topic)
}

pub(super) async fn read_completes_though_its_object_is_replaced(cluster: &Cluster) -> Result<()> {
    let topic = table(cluster, SECOND, 0..10).await?;
    topic.settle().await?;
    let (first, next) = topic.fetch(0, 2).await?;
    let old = cluster.store.segments().await;
    for key in [1, 3, 4] {
        topic.put(key).await?;
    }
    topic.settle().await?;
    until("the old object is deleted", async || cluster.store.segments().await.iter().all(|name| !old.contains(name)))
        .await?;
    ensure!([first, topic.read(next, 2).await?].concat() == [0, 1, 2, 5, 6, 7, 8, 9, 10, 11, 12]);
    topic.expect_table().await
}

pub(super) async fn lost_answer_to_a_compaction_settles(cluster: &Cluster) -> Result<()> {
    let topic = table(cluster, SECOND, [1, 2, 1, 2]).await?;
    let slow = cluster.store_weather(|weather| &mut weather.slow);
    cluster.client.offload_topic(TOPIC).await?;
    let compaction = || cluster.metadata.catalog().claims().find(|claim| claim.work == Work::Compact).cloned();
    until("a compaction starts", async || compaction().is_some()).await?;
    let claim = compaction().context("it has just started")?;
    until("its object is written", async || cluster.store.segments().await.iter().any(|name| name.claim == claim.id))
        .await?;
    drop(slow);

    let bookie = cluster.node(claim.bookie).context("the claim has a bookie")?;
    let answers = cluster.all(Role::Metadata).into_iter();
    let deaf: Fault = answers.map(|node| cluster.cut(&node.host, [bookie.host.clone()], Cut::DropOneWay)).collect();
    let is_recorded = |catalog: &Catalog| catalog.segments().any(|s| s.object.is_some_and(|o| o.claim == claim.id));
    until("the object is recorded", async || is_recorded(&cluster.metadata.catalog())).await?;
    deaf.lasting(SECOND).await;

    topic.settle().await?;
    cluster.until_healthy().await?;
    cluster.until_bucket_is_tidy().await?;
    let version = cluster.metadata.sync().await?.version();
    sleep(20 * SECOND).await;
    ensure!(cluster.metadata.sync().await?.version() == version, "the catalog goes on changing");
    topic.expect_table().await
}

pub(super) async fn paused_reader_sees_the_delete_within_the_grace_period(cluster: &Cluster) -> Result<()> {
    let topic = table(cluster, 20 * SECOND, [1, 2]).await?;
    ensure!(topic.fetch(0, 1).await? == (vec![0], 1));
    topic.delete(1).await?;
    // The grace period starts with the compaction, however old the tombstone is by then.
    sleep(21 * SECOND).await;
    topic.settle().await?;
    topic.put(3).await?;
    topic.settle().await?;
    sleep(10 * SECOND).await;
    ensure!(topic.read(0, 10).await? == [1, 2, 3]);
    until("the tombstone is gone", async || topic.read(0, 10).await.is_ok_and(|offsets| offsets == [1, 3])).await
}

pub(super) async fn reading_ends_though_the_last_message_is_compacted_away(cluster: &Cluster) -> Result<()> {
    let topic = table(cluster, Duration::ZERO, [1, 2]).await?;
    for (key, left) in [(2, &[format!("{:-<400}", 0)][..]), (1, &[])] {
        topic.delete(key).await?;
        topic.settle().await?;
        until("the tombstone is gone", async || topic.read(0, 10).await.is_ok_and(|all| all.len() == left.len()))
            .await?;
        cluster.expect_log(left).await?;
    }
    Ok(())
}
