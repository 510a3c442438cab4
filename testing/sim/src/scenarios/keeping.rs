//! What a topic's settings promise to keep: for how long, and in how many copies.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_proto::SettingsChange;
use tokio::time::{Instant, sleep};

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::keyed::Keyed;
use crate::node::Role;

const YEAR_MILLIS: i64 = 365 * 24 * 3600 * 1000;

pub(super) async fn no_wall_clock_shortens_retention_or_a_tombstones_grace(cluster: &Cluster) -> Result<()> {
    const KEPT_FOR: Duration = Duration::from_secs(30);
    let set_clocks = |role, skew| cluster.all(role).iter().for_each(|node| node.clock.set_skew(skew));
    let window = SettingsChange { retention: Some(KEPT_FOR), ..SettingsChange::default() };
    let table = SettingsChange { compact: Some(true), tombstone_grace: Some(KEPT_FOR), ..SettingsChange::default() };
    let (window, table) = (Keyed::create(cluster, TOPIC, window).await?, Keyed::create(cluster, "table", table).await?);
    set_clocks(Role::Broker, -YEAR_MILLIS);
    let started = Instant::now();
    window.put(1).await?;
    table.delete(1).await?;
    window.settle().await?;
    table.settle().await?;

    // Under the leader that runs, and then under one that has started with the wrong time, as have all others.
    [Role::Metadata, Role::Bookie, Role::Broker].into_iter().for_each(|role| set_clocks(role, YEAR_MILLIS));
    sleep(3 * SECOND).await;
    cluster.kill_all(Role::Metadata).and(cluster.kill_all(Role::Broker)).lasting(SECOND).await;
    let is_gone = async |topic: &Keyed<'_>| topic.read(0, 10).await.is_ok_and(|offsets| offsets.is_empty());
    until("one of the two is gone", async || is_gone(&window).await || is_gone(&table).await).await?;
    ensure!(started.elapsed() >= KEPT_FOR, "a message was removed after {:?}", started.elapsed());
    until("both are gone", async || is_gone(&window).await && is_gone(&table).await).await?;
    ensure!(started.elapsed() < 2 * KEPT_FOR, "the messages stayed for {:?}", started.elapsed());
    Ok(())
}

pub(super) async fn raising_replicas_copies_all_that_a_topic_holds(cluster: &Cluster) -> Result<()> {
    let replicas = |count| SettingsChange { replicas: Some(count), ..SettingsChange::default() };
    cluster.create_topic(replicas(1)).await?;
    let mut bodies = cluster.fill(20, 1_000).await?;
    cluster.seal_and_heal().await?;
    bodies.push("in the open segment".to_owned());
    cluster.insist(&bodies[20], 20).await?;
    let catalog = cluster.metadata.sync().await?;
    let first = catalog.segments().next().and_then(|oldest| cluster.node(oldest.ensemble[0])).context("no segment")?;

    cluster.client.update_topic(TOPIC, replicas(3)).await?;
    let is_healthy = async || cluster.client.cluster().await.is_ok_and(|status| status.problems.is_empty());
    until("the status is healthy", is_healthy).await?;
    let catalog = cluster.metadata.sync().await?;
    let short = catalog.segments().find(|segment| segment.ensemble.len() != 3);
    ensure!(short.is_none(), "the cluster is healthy with {short:?}");

    let _gone = cluster.kill(&first);
    cluster.kill_all(Role::Broker).lasting(SECOND).await;
    cluster.expect_log(&bodies).await
}
