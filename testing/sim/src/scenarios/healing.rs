//! Bookies that rot, lag, fill up or lose everything, and a cluster that mends them with no operator.

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use tidelog_env::disk;
use tidelog_proto::SettingsChange;
use tokio::time::{sleep, timeout};

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::faults::Fault;
use crate::node::{Node, Role, Shape};

pub(super) const SMALL_DISKS: Shape = Shape { max_disk_bytes: Some(4 << 20), ..Shape::USUAL };
pub(super) const SLOW_REPAIR: Shape = Shape { repair_bytes_per_second: 100 << 10, ..Shape::USUAL };

/// A topic of about a megabyte, in several segments and extents.
async fn with_history(cluster: &Cluster) -> Result<Vec<String>> {
    cluster.create_topic(SettingsChange { segment_bytes: Some(200 << 10), ..SettingsChange::default() }).await?;
    cluster.fill(50, 20_000).await
}

/// Fails unless `bookie` alone can serve all of `bodies`.
async fn expect_complete_copy(cluster: &Cluster, bookie: &Node, bodies: &[String]) -> Result<()> {
    let others = cluster.all(Role::Bookie).into_iter().filter(|other| other.host != bookie.host);
    let _others: Fault = others.map(|other| cluster.kill(&other)).collect();
    sleep(SECOND / 10).await;
    cluster.expect_log(bodies).await
}

/// Where the body of message 20 is on a bookie's disk.
fn find_message(bookie: &Node) -> Result<(PathBuf, u64)> {
    let found = bookie.disk.files().into_iter().find_map(|(path, _)| {
        let position = disk::read_file(&bookie.disk, &path).ok()?.windows(8).position(|bytes| bytes == b"20------")?;
        Some((path, position as u64))
    });
    found.context("the message is not on the disk")
}

/// Nobody reads the damaged message, so it is the bookie that has to notice.
async fn damage_is_repaired(cluster: &Cluster, damage: impl Fn(&Rc<Node>) -> Result<()>) -> Result<()> {
    let bodies = with_history(cluster).await?;
    cluster.seal_and_heal().await?;
    let bookie = &cluster.all(Role::Bookie)[0];
    damage(bookie)?;
    cluster.kill(bookie).lasting(SECOND / 10).await;
    until("the bookie has the message again", async || {
        sleep(SECOND).await;
        find_message(bookie).is_ok()
    })
    .await?;
    cluster.until_healthy().await?;
    expect_complete_copy(cluster, bookie, &bodies).await
}

pub(super) async fn flipped_bit_is_repaired(cluster: &Cluster) -> Result<()> {
    damage_is_repaired(cluster, |bookie| {
        let (path, position) = find_message(bookie)?;
        Ok(bookie.disk.flip_bit(&path, position * 8 + 6)?)
    })
    .await
}

pub(super) async fn file_cut_short_is_repaired(cluster: &Cluster) -> Result<()> {
    damage_is_repaired(cluster, |bookie| {
        let (path, position) = find_message(bookie)?;
        Ok(bookie.disk.truncate(&path, position)?)
    })
    .await
}

pub(super) async fn slow_bookie_slows_no_producer_and_catches_up(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let (mut bodies, owner) = (cluster.fill(1, 10).await?, cluster.owner()?);
    let bookie = &cluster.all(Role::Bookie)[0];
    let slow = cluster.slow_disk(bookie, 8 * SECOND);
    for number in 1..60 {
        bodies.push(format!("{number:-<1000}"));
        timeout(SECOND / 5, cluster.publish(&owner, &bodies[number], None)).await.context("a producer waited")??;
        sleep(SECOND / 5).await;
    }
    drop(slow);
    sleep(10 * SECOND).await;
    cluster.until_healthy().await?;
    expect_complete_copy(cluster, bookie, &bodies).await
}

pub(super) async fn full_bookie_restarts_serves_and_takes_writes_again(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let mut bodies = Vec::new();
    let refusal = loop {
        let body = format!("{:-<40000}", bodies.len());
        match cluster.publish(&*cluster.owner()?, &body, Some(bodies.len() as u32)).await {
            Ok(_) => bodies.push(body),
            Err(error) => break error,
        }
    };
    ensure!(refusal.code.is_transient() && bodies.len() > 20, "after {} messages: {refusal}", bodies.len());

    // The take-over that follows needs fences on the full disks, and the read needs the bookies themselves.
    let everyone = [cluster.all(Role::Bookie), cluster.all(Role::Broker)].concat();
    everyone.iter().map(|node| cluster.kill(node)).collect::<Fault>().lasting(SECOND).await;
    until("all are back", async || everyone.iter().all(|node| node.is_ready())).await?;
    cluster.expect_log(&bodies).await?;

    cluster.client.delete_topic(TOPIC).await?;
    cluster.create_topic(SettingsChange::default()).await?;
    let bodies = cluster.fill(20, 40_000).await?;
    cluster.until_healthy().await?;
    cluster.expect_log(&bodies).await
}

pub(super) async fn each_bookie_is_wiped_in_turn(cluster: &Cluster) -> Result<()> {
    let mut bodies = with_history(cluster).await?;
    for bookie in cluster.all(Role::Bookie) {
        cluster.wipe(&bookie).lasting(SECOND).await;
        bodies.push(format!("after {}", bookie.host));
        cluster.insist(&bodies[bodies.len() - 1], bodies.len() as u32 - 1).await?;
        cluster.until_healthy().await?;
    }
    cluster.expect_log(&bodies).await
}

pub(super) async fn repair_ends_though_interrupted_twenty_times(cluster: &Cluster) -> Result<()> {
    let bodies = with_history(cluster).await?;
    cluster.seal_and_heal().await?;
    let bookie = &cluster.all(Role::Bookie)[0];
    let whole_bytes = bookie.disk.used_bytes();
    cluster.wipe(bookie).lasting(SECOND / 10).await;

    let mut most_bytes = 0;
    for interruption in 0..20 {
        until("the bookie is back", async || bookie.is_ready()).await?;
        sleep(cluster.dice.millis(50..=400)).await;
        most_bytes = most_bytes.max(bookie.disk.used_bytes());
        let missing = cluster.client.cluster().await?.missing_copies;
        ensure!(missing > 0 || interruption > 5, "the repair was over before it could be interrupted");
        let fault = if interruption % 2 == 0 { cluster.kill(bookie) } else { cluster.cut_power(bookie) };
        fault.lasting(SECOND / 10).await;
    }
    cluster.until_healthy().await?;
    most_bytes = most_bytes.max(bookie.disk.used_bytes());
    ensure!(most_bytes <= 2 * whole_bytes, "the repair of {whole_bytes} bytes took {most_bytes}");
    expect_complete_copy(cluster, bookie, &bodies).await
}
