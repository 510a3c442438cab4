//! Nodes that are started from a snapshot of their disk, and have forgotten what they promised since.

use anyhow::{Context, Result, ensure};
use tidelog_client::SubscriptionChange;
use tidelog_proto::{LogKind, SettingsChange};
use tokio::time::sleep;

use super::SECOND;
use super::take_over::{successor_of, with_first_message};
use crate::cluster::{Cluster, TOPIC, until};
use crate::faults::hosts;
use crate::links::Cut;
use crate::node::Role;
use crate::restores::DiskSnapshot;

pub(super) async fn restored_bookie_is_no_evidence(cluster: &Cluster) -> Result<()> {
    let old = with_first_message(cluster).await?;
    let bookies = cluster.all(Role::Bookie);
    sleep(SECOND).await;
    let snapshot = DiskSnapshot::take(&bookies[0]).context("the disk is sound")?;
    let _misses_them = cluster.cut(&old.host, hosts(&bookies[2..]), Cut::Drop);
    let mut bodies = vec!["first".to_owned()];
    for number in 0..10 {
        bodies.push(format!("on two bookies, {number}"));
        cluster.publish(&old, &bodies[number + 1], None).await?;
    }

    // Of the two that have the messages, one comes back from before them and the other is away.
    let (away, _dead) = (cluster.kill(&bookies[1]), cluster.kill(&old));
    cluster.restore(&bookies[0], snapshot).lasting(SECOND / 10).await;
    sleep(15 * SECOND).await;
    let still_open =
        cluster.metadata.catalog().log(cluster.partition()?.id, LogKind::Messages).all(|s| s.seal.is_none());
    ensure!(still_open, "the segment was sealed on the word of a restored bookie");
    drop(away);
    cluster.expect_log(&bodies).await
}

pub(super) async fn restored_bookie_heals_while_its_partition_is_idle(cluster: &Cluster) -> Result<()> {
    let owner = with_first_message(cluster).await?;
    let (bookie, queue) = (&cluster.all(Role::Bookie)[0], cluster.client.queue(TOPIC, "workers")?);
    queue.create(SubscriptionChange::default()).await?;
    let snapshot = DiskSnapshot::take(bookie).context("the disk is sound")?;
    cluster.publish(&owner, "second", None).await?;
    ensure!(queue.purge().await? == 2);
    sleep(SECOND).await;

    let epoch = cluster.partition()?.epoch;
    cluster.restore(bookie, snapshot).lasting(SECOND / 10).await;
    sleep(SECOND).await;
    cluster.until_healthy().await?;
    ensure!(cluster.partition()?.epoch == epoch, "the partition has changed owners");
    cluster.expect_log(&["first", "second"]).await
}

pub(super) async fn restored_bookie_does_not_forget_a_fence(cluster: &Cluster) -> Result<()> {
    let old = with_first_message(cluster).await?;
    let (bookies, brokers) = (cluster.all(Role::Bookie), cluster.all(Role::Broker));
    sleep(SECOND).await;
    let snapshot = DiskSnapshot::take(&bookies[0]).context("the disk is sound")?;
    let heirs = hosts(&brokers).into_iter().filter(|host| *host != old.host);
    let _fence_is_lost = cluster.cut(&bookies[2].host, heirs, Cut::Drop);
    let _unaware = cluster.cut_from_metadata(&old, Cut::Hold);
    successor_of(cluster, &old).await?;
    let sealed = async || cluster.metadata.catalog().segments().all(|segment| segment.seal.is_some());
    until("the segment is sealed", sealed).await?;

    let away = cluster.kill(&bookies[1]);
    cluster.restore(&bookies[0], snapshot).lasting(SECOND / 10).await;
    sleep(2 * SECOND).await;
    let stale = cluster.publish(&old, "stale", None).await;
    ensure!(stale.is_err(), "the deposed owner confirmed offset {stale:?}");
    drop(away);
    cluster.expect_log(&["first"]).await
}

pub(super) async fn restored_metadata_node_elects_no_member_that_lags(cluster: &Cluster) -> Result<()> {
    let members = cluster.all(Role::Metadata);
    let snapshot = DiskSnapshot::take(&members[0]).context("the disk is sound")?;
    let lagging = cluster.kill(&members[2]);
    until("the topic is created", async || cluster.create_topic(SettingsChange::default()).await.is_ok()).await?;
    cluster.insist("first", 0).await?;

    // Of the two that know of the topic, one comes back from before it and the other is away.
    let away = cluster.kill(&members[1]);
    cluster.restore(&members[0], snapshot).and(lagging).lasting(SECOND / 10).await;
    sleep(15 * SECOND).await;
    drop(away);
    cluster.until_healthy().await?;
    cluster.expect_log(&["first"]).await
}
