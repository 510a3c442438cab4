//! Owners that die, freeze or are deposed without knowing it.

use std::rc::Rc;

use anyhow::{Result, ensure};
use futures::join;
use tidelog_checker::{Load, Workload, WriterKind};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, LogKind, SettingsChange};
use tokio::time::sleep;

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::faults::{Fault, hosts};
use crate::links::Cut;
use crate::node::{Node, Role};

/// A topic that holds the message "first", and its owner.
pub(super) async fn with_first_message(cluster: &Cluster) -> Result<Rc<Node>> {
    cluster.create_topic(SettingsChange::default()).await?;
    cluster.insist("first", 0).await?;
    cluster.owner()
}

/// Waits until the partition has an owner other than `old`, and returns it.
pub(super) async fn successor_of(cluster: &Cluster, old: &Node) -> Result<Rc<Node>> {
    until("the partition has moved", async || cluster.owner().is_ok_and(|owner| owner.host != old.host)).await?;
    cluster.owner()
}

pub(super) async fn power_fails_on_every_node(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let mut bodies = Vec::new();
    for sequence in 0..4 {
        bodies.push(format!("{sequence:-<5000}"));
        cluster.insist(&bodies[sequence], sequence as u32).await?;
        cluster.nodes.iter().map(|node| cluster.cut_power(node)).collect::<Fault>().lasting(SECOND).await;
        cluster.until_healthy().await?;
        cluster.expect_log(&bodies).await?;
    }
    Ok(())
}

pub(super) async fn late_append_past_a_lost_fence_is_not_confirmed(cluster: &Cluster) -> Result<()> {
    let old = with_first_message(cluster).await?;
    let (bookies, heirs) =
        (cluster.all(Role::Bookie), cluster.all(Role::Broker).into_iter().filter(|b| b.host != old.host));
    let _fence_is_lost = cluster.cut(&bookies[2].host, hosts(&heirs.collect::<Vec<_>>()), Cut::Drop);
    let _unaware = cluster.cut_from_metadata(&old, Cut::Hold);
    let to_fenced = cluster.cut(&old.host, hosts(&bookies[..2]), Cut::Hold);
    let to_unfenced = cluster.cut(&old.host, hosts(&bookies[2..]), Cut::Hold);

    let take_over = async {
        successor_of(cluster, &old).await?;
        let sealed = async || cluster.metadata.catalog().segments().all(|segment| segment.seal.is_some());
        until("the segment is sealed", sealed).await?;
        drop(to_unfenced);
        to_fenced.lasting(SECOND / 10).await;
        anyhow::Ok(())
    };
    let (late, taken_over) = join!(cluster.publish(&old, "late", None), take_over);
    taken_over?;
    ensure!(late.is_err(), "the deposed owner confirmed offset {late:?}");
    cluster.expect_log(&["first"]).await
}

pub(super) async fn fence_outlives_a_restart_of_the_bookies(cluster: &Cluster) -> Result<()> {
    let old = with_first_message(cluster).await?;
    let _unaware = cluster.cut_from_metadata(&old, Cut::Hold);
    let new = successor_of(cluster, &old).await?;
    cluster.publish(&new, "second", None).await?;
    // Without metadata, the bookies have only their own disks to learn of the new owner from.
    let bookies = cluster.all(Role::Bookie);
    let alone: Fault = bookies.iter().map(|bookie| cluster.cut_from_metadata(bookie, Cut::Hold)).collect();
    cluster.kill_all(Role::Bookie).lasting(SECOND / 10).await;
    sleep(2 * SECOND).await;

    let stale = cluster.publish(&old, "stale", None).await;
    ensure!(stale.is_err(), "the deposed owner confirmed offset {stale:?}");
    drop(alone);
    cluster.expect_log(&["first", "second"]).await
}

pub(super) async fn silence_of_a_wiped_bookie_is_no_evidence(cluster: &Cluster) -> Result<()> {
    let old = with_first_message(cluster).await?;
    let bookies = cluster.all(Role::Bookie);
    let _misses_it = cluster.cut(&old.host, hosts(&bookies[2..]), Cut::Drop);
    cluster.publish(&old, "on two bookies", None).await?;

    // Of the two that have the message, one comes back empty and the other is away.
    let away = cluster.kill(&bookies[1]);
    cluster.wipe(&bookies[0]).lasting(SECOND / 10).await;
    until("the wiped bookie is back", async || bookies[0].is_ready()).await?;
    let _dead = cluster.kill(&old);
    away.lasting(15 * SECOND).await;
    let still_open =
        cluster.metadata.catalog().log(cluster.partition()?.id, LogKind::Messages).all(|s| s.seal.is_none());
    ensure!(still_open, "the segment was sealed on the word of one bookie");
    cluster.expect_log(&["first", "on two bookies"]).await
}

pub(super) async fn frozen_owner_confirms_nothing_and_sends_clients_on(cluster: &Cluster) -> Result<()> {
    let old = with_first_message(cluster).await?;
    let frozen = cluster.freeze(&old);
    let meanwhile = async {
        let new = successor_of(cluster, &old).await?;
        let offset = cluster.publish(&new, "at the new owner", None).await?;
        drop(frozen);
        anyhow::Ok(offset)
    };
    let (waited, meanwhile) = join!(cluster.publish(&old, "waited", Some(1)), meanwhile);
    ensure!((meanwhile?, waited?) == (1, 2), "the waiting client was not sent on to the new owner");
    cluster.expect_log(&["first", "at the new owner", "waited"]).await
}

pub(super) async fn deposed_owner_never_refuses_a_sequence(cluster: &Cluster) -> Result<()> {
    let old = with_first_message(cluster).await?;
    let _unaware = cluster.cut_from_metadata(&old, Cut::Hold);
    let new = successor_of(cluster, &old).await?;
    cluster.publish(&new, "second", Some(1)).await?;

    let code = cluster.publish(&old, "third", Some(2)).await.err().map(|error| error.code);
    ensure!(code == Some(ErrorCode::Unavailable), "the producer's next batch was answered with {code:?}");
    Ok(())
}

pub(super) async fn deposed_owner_never_says_past_the_end(cluster: &Cluster) -> Result<()> {
    let old = with_first_message(cluster).await?;
    let _unaware = cluster.cut_from_metadata(&old, Cut::Hold);
    let new = successor_of(cluster, &old).await?;
    cluster.publish(&new, "second", None).await?;

    let from = Some(v1::fetch_request::From::Offset(2));
    let request = v1::FetchRequest { topic: TOPIC.to_owned(), from, ..Default::default() };
    let answer = cluster.stub(&old).fetch(request).await;
    let code = answer.err().map(|status| Error::from_read(&status).code);
    ensure!(code == Some(ErrorCode::Unavailable), "a fetch at the true end was answered with {code:?}");
    Ok(())
}

pub(super) async fn publishing_and_fetching_outlast_the_metadata_quorum(cluster: &Cluster) -> Result<()> {
    // A roll and a first checkpoint both fall due during the outage, and neither can be registered.
    cluster.create_topic(SettingsChange { segment_bytes: Some(64 << 10), ..SettingsChange::default() }).await?;
    let writers = vec![WriterKind::Idempotent, WriterKind::ById, WriterKind::Plain];
    let load = Load { writers, interval: SECOND / 20, body_bytes: 6000..=6000, ..cluster.load() };
    let mut workload = Workload::start(&cluster.env, load).await?;
    until("a segment is open", async || workload.history().tally().confirmed > 3).await?;

    let _no_quorum: Fault = cluster.all(Role::Metadata)[..2].iter().map(|node| cluster.kill(node)).collect();
    sleep(15 * SECOND).await;
    workload.stop_writers().await?;
    let pause = workload.history().take_longest_pause();
    let tally = workload.finish().await?;
    ensure!(tally.failed == 0 && tally.confirmed > 300 && pause < SECOND / 2, "{tally:?}, with a pause of {pause:?}");
    Ok(())
}
