//! Producers that do not know what became of a publish.

use anyhow::{Result, ensure};
use futures::future::join_all;
use futures::join;
use tidelog_proto::{LogKind, SettingsChange};
use tokio::time::{Instant, sleep, timeout};

use super::SECOND;
use super::take_over::{successor_of, with_first_message};
use crate::cluster::{CLIENTS, Cluster};
use crate::faults::{Fault, hosts};
use crate::links::Cut;
use crate::node::Role;

pub(super) async fn publish_without_storage_is_an_error(cluster: &Cluster) -> Result<()> {
    with_first_message(cluster).await?;
    let no_storage = cluster.kill_all(Role::Bookie);
    sleep(SECOND / 10).await;
    for broker in cluster.all(Role::Broker) {
        let answer = cluster.publish(&broker, "second", Some(1)).await;
        ensure!(answer.as_ref().is_err_and(|error| error.code.is_transient()), "the answer was {answer:?}");
    }
    drop(no_storage);
    ensure!(cluster.insist("second", 1).await? == 1);
    cluster.expect_log(&["first", "second"]).await
}

pub(super) async fn resend_after_two_bookies_return_is_stored_once(cluster: &Cluster) -> Result<()> {
    let owner = with_first_message(cluster).await?;
    let mut bodies = vec!["first".to_owned()];
    // Back before the owner gives up, and back only after it has.
    for (sequence, away) in [(1, SECOND), (2, 20 * SECOND)] {
        bodies.push(format!("resent {sequence}"));
        let stopping = &cluster.all(Role::Bookie)[..2];
        let on_its_way = cluster.cut(&cluster.owner()?.host, hosts(stopping), Cut::Hold);
        let unanswered = timeout(SECOND / 4, cluster.publish(&owner, &bodies[sequence], Some(sequence as u32))).await;
        ensure!(unanswered.is_err(), "one bookie was enough for {unanswered:?}");
        stopping.iter().map(|bookie| cluster.kill(bookie)).collect::<Fault>().and(on_its_way).lasting(away).await;
        ensure!(cluster.insist(&bodies[sequence], sequence as u32).await? == sequence as u64);
    }
    cluster.expect_log(&bodies).await
}

pub(super) async fn five_unanswered_batches_get_their_first_offsets(cluster: &Cluster) -> Result<()> {
    let owner = with_first_message(cluster).await?;
    let bodies = ["first", "a", "b", "c", "d", "e"];
    // The bookies' answers wait until all five batches are in flight, and by then the client no longer hears.
    let slow: Fault = cluster.all(Role::Bookie).iter().map(|bookie| cluster.slow_disk(bookie, 2 * SECOND)).collect();
    let owner = &owner;
    let sends = join_all((1..=5).map(|sequence| async move {
        sleep(SECOND / 10 * sequence).await;
        timeout(6 * SECOND, cluster.publish(owner, bodies[sequence as usize], Some(sequence))).await
    }));
    let deafen = async {
        slow.lasting(SECOND * 8 / 10).await;
        cluster.cut(&owner.host, [CLIENTS.to_owned()], Cut::DropOneWay)
    };
    let (answers, deaf) = join!(sends, deafen);
    ensure!(answers.iter().all(Result::is_err), "an answer got through: {answers:?}");
    let _dead = cluster.kill(owner).and(deaf);

    let new = successor_of(cluster, owner).await?;
    // Any order will do, which shows that none of them is being stored now.
    for sequence in (1..=5).rev() {
        ensure!(cluster.publish(&new, bodies[sequence as usize], Some(sequence)).await? == u64::from(sequence));
    }
    cluster.expect_log(&bodies).await
}

pub(super) async fn resending_all_through_a_take_over_stores_one_copy(cluster: &Cluster) -> Result<()> {
    let owner = with_first_message(cluster).await?;
    let (brokers, end) = (cluster.all(Role::Broker), Instant::now() + 2 * SECOND);
    let loops = join_all(brokers.iter().chain(&brokers).map(|broker| async move {
        let mut offsets = Vec::new();
        while Instant::now() < end {
            offsets.extend(cluster.publish(broker, "again", Some(1)).await.ok());
        }
        offsets
    }));
    let kill = async {
        sleep(cluster.dice.millis(0..=60)).await;
        cluster.kill(&owner).lasting(SECOND).await;
    };
    let offsets = join!(loops, kill).0.concat();
    ensure!(offsets.len() > 20 && offsets.iter().all(|offset| *offset == 1), "the answers were {offsets:?}");
    cluster.expect_log(&["first", "again"]).await
}

pub(super) async fn sequences_survive_through_checkpoints(cluster: &Cluster) -> Result<()> {
    let small = SettingsChange { segment_bytes: Some(4 << 10), segment_age: Some(SECOND), ..SettingsChange::default() };
    cluster.create_topic(small).await?;
    let mut bodies = cluster.fill(1, 10).await?;
    // The producer's one batch ends up many segments and checkpoints back.
    for number in 1..150 {
        bodies.push(format!("{number:-<4000}"));
        cluster.publish(&*cluster.owner()?, &bodies[number], None).await?;
    }
    let checkpoints: Vec<_> =
        cluster.metadata.catalog().log(cluster.partition()?.id, LogKind::State).map(|s| s.id).collect();
    ensure!(checkpoints.first().is_some_and(|oldest| oldest.number > 0), "no checkpoint was trimmed: {checkpoints:?}");

    let _dead = cluster.kill(&cluster.owner()?);
    ensure!(cluster.insist(&bodies[0], 0).await? == 0);
    cluster.expect_log(&bodies).await
}
