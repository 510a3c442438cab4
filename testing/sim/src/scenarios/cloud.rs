//! What a cloud has and loopback lacks: slow links, disks and name lookups, names that lag, and a slow store.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_checker::{Load, Workload};
use tidelog_proto::SettingsChange;
use tokio::time::sleep;

use super::SECOND;
use crate::cluster::{Cluster, until};
use crate::faults::Fault;
use crate::node::Role;

const MILLISECOND: Duration = Duration::from_millis(1);

async fn with_load(cluster: &Cluster) -> Result<Workload> {
    cluster.create_topic(SettingsChange { partitions: Some(3), ..SettingsChange::default() }).await?;
    Ok(Workload::start(&cluster.env, Load { burst: 3, ..cluster.load() }).await?)
}

async fn leader(cluster: &Cluster) -> Result<u64> {
    let members = cluster.metadata.status().await?.members;
    Ok(members.iter().find(|member| member.leader).context("the status names no leader")?.id)
}

/// A round trip takes 200 ms, a flush up to 300 ms, and a connection 660 ms more for its lookup and its handshake.
pub(super) async fn slow_cluster_elects_keeps_its_leader_and_restarts_in_turn(cluster: &Cluster) -> Result<()> {
    let workload = with_load(cluster).await?;
    cluster.spread_out(100 * MILLISECOND, 660 * MILLISECOND);
    let _slow: Fault = cluster.nodes.iter().map(|node| cluster.slow_disk(node, 300 * MILLISECOND)).collect();
    cluster.kill_all(Role::Metadata).lasting(SECOND).await;
    cluster.until_healthy().await?;

    let epochs = || Vec::from_iter(cluster.metadata.catalog().partitions().map(|partition| partition.epoch));
    sleep(20 * SECOND).await;
    let (first, before) = (leader(cluster).await?, epochs());
    sleep(30 * SECOND).await;
    ensure!(leader(cluster).await? == first && epochs() == before, "leaders or owners change without a fault");

    let dead = cluster.cut_power(&cluster.all(Role::Metadata)[first as usize - 1]);
    until("another leads", async || leader(cluster).await.is_ok_and(|now| now != first)).await?;
    drop(dead);
    for node in &cluster.nodes {
        cluster.until_healthy().await?;
        let _stopped = cluster.stop(node);
        until("it has stopped", async || *node.process.borrow() == crate::node::Process::Absent).await?;
    }
    cluster.until_healthy().await?;
    let tally = workload.finish().await?;
    ensure!(tally.confirmed > 0 && tally.failed == 0, "{tally:?}");
    Ok(())
}

pub(super) async fn node_whose_name_is_stale_is_not_ready_and_stops_no_publish(cluster: &Cluster) -> Result<()> {
    let workload = with_load(cluster).await?;
    for role in [Role::Broker, Role::Bookie, Role::Metadata] {
        let node = cluster.dice.pick(&cluster.all(role));
        let stale = cluster.stale_name(&node);
        cluster.kill(&node).lasting(SECOND).await;
        sleep(5 * SECOND).await;
        workload.history().take_longest_pause();
        sleep(25 * SECOND).await;
        let pause = workload.history().take_longest_pause();
        ensure!(!node.is_ready(), "{} is ready, and nobody reaches it", node.host);
        ensure!(pause < 3 * SECOND, "publishing has stopped for {pause:?}");
        drop(stale);
        cluster.until_healthy().await?;
    }
    Ok(workload.finish().await.map(drop)?)
}

pub(super) async fn snapshots_pass_a_stuck_sweep_and_are_missed_when_they_fail(cluster: &Cluster) -> Result<()> {
    let stuck = cluster.store_weather(|weather| &mut weather.stuck_sweeps);
    cluster.kill_all(Role::Metadata).lasting(SECOND).await;
    sleep(20 * SECOND).await;
    let age = async || cluster.client.cluster().await.ok()?.store?.snapshot_age_seconds;
    ensure!(age().await > Some(5), "an idle cluster stores snapshots");
    cluster.create_topic(SettingsChange::default()).await?;
    until("the topic is in a snapshot", async || age().await.is_some_and(|age| age < 3)).await?;

    let down = cluster.store_weather(|weather| &mut weather.down);
    cluster.client.create_topic("later", SettingsChange::default()).await?;
    sleep(30 * SECOND).await;
    let status = cluster.client.cluster().await?;
    let is_named = status.problems.iter().any(|problem| problem.contains("snapshot") && problem.contains("503"));
    ensure!(is_named && status.store.as_ref().is_some_and(|it| it.snapshot_overdue_seconds > 20), "{status:?}");
    drop((down, stuck));
    cluster.until_healthy().await
}
