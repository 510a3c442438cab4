//! A message id holds for its five minutes, whatever happens meanwhile.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use tidelog_client::{Delivered, ErrorCode, Message, ProducerOptions, SettingsChange};
use tidelog_proto::limits::ID_WINDOW;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, LogKind};
use tokio::time::{Instant, sleep, sleep_until};

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::faults::Fault;
use crate::node::{Role, Shape};

/// Few hosts, because minutes have to pass.
pub(super) const SMALL: Shape = Shape { metadata_nodes: 1, bookies: 1, brokers: 1, ..Shape::USUAL };
pub(super) const FORGETFUL: Shape = Shape { remembered_ids: 2_000, ..SMALL };

fn single(partitions: u32) -> SettingsChange {
    SettingsChange { partitions: Some(partitions), replicas: Some(1), ..SettingsChange::default() }
}

/// Sends a message for each id through the Rust client. Every other one has a key.
async fn send(cluster: &Cluster, ids: impl Iterator<Item = u32>) -> Result<Vec<Delivered>> {
    let (producer, mut deliveries) = (cluster.client.producer(TOPIC, ProducerOptions::default()).await?, Vec::new());
    for id in ids {
        let message = Message::new("").with_id(id.to_string());
        deliveries.push(producer.send(if id % 2 == 0 { message } else { message.with_key(format!("k{id}")) }).await?);
    }
    let mut delivered = Vec::new();
    for delivery in deliveries {
        delivered.push(delivery.await?);
    }
    Ok(delivered)
}

/// The same messages in one plain request, which is not repeated.
async fn request(cluster: &Cluster, ids: Range<u32>) -> Result<Vec<v1::PublishResult>, Error> {
    let messages = ids.map(|id| v1::Message {
        id: Some(id.to_string()),
        key: (id % 2 == 1).then(|| format!("k{id}").into()),
        body: Some("".into()),
        ..Default::default()
    });
    let request = v1::PublishRequest { topic: TOPIC.to_owned(), messages: messages.collect(), ..Default::default() };
    let answer = cluster.stub(&cluster.all(Role::Broker)[0]).publish(request).await;
    Ok(answer.map_err(|status| Error::from_write(&status))?.into_inner().results)
}

fn repeats(again: &[Delivered], first: impl IntoIterator<Item = Delivered>) -> bool {
    again
        .iter()
        .map(|it| (it.partition, it.offset, it.duplicate))
        .eq(first.into_iter().map(|it| (it.partition, it.offset, true)))
}

pub(super) async fn ids_hold_beside_a_thousand_idle_partitions(cluster: &Cluster) -> Result<()> {
    cluster.client.create_topic("idle", single(1_000)).await?;
    cluster.create_topic(single(1)).await?;
    let first = send(cluster, 0..5_000).await?;
    ensure!(repeats(&send(cluster, 0..5_000).await?, first));
    cluster.expect_counts(TOPIC, &[5_000]).await
}

pub(super) async fn ids_that_objects_leave_out_outlast_the_loss_of_every_bookie(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let (mut first, mut tiered_bytes) = (Vec::new(), Vec::new());
    for ids in [0..5_000, 5_000..5_003] {
        first.extend(send(cluster, ids).await?);
        cluster.client.offload_topic(TOPIC).await?;
        let is_tiered = |it| cluster.metadata.catalog().tiered_end(&it).0 == first.len() as u64;
        until("all is tiered", async || cluster.partition().is_ok_and(is_tiered)).await?;
        tiered_bytes.push(cluster.client.topic(TOPIC).await?.partitions[0].tiered_bytes);
    }
    ensure!((1..2_000).contains(&(tiered_bytes[1] - tiered_bytes[0])), "{tiered_bytes:?}");
    let wiped = cluster.all(Role::Bookie).into_iter().map(|bookie| cluster.wipe(&bookie));
    wiped.chain([cluster.kill_all(Role::Broker)]).collect::<Fault>().lasting(SECOND).await;
    sleep(3 * SECOND).await;
    let stated = cluster.client.reopen_topic(TOPIC, &[], None).await?;
    ensure!(cluster.client.reopen_topic(TOPIC, &[], Some(&stated.statement)).await?.reopened);
    ensure!(repeats(&send(cluster, 0..5_003).await?, first));
    Ok(())
}

pub(super) async fn more_ids_than_a_checkpoint_takes_outlast_take_overs_and_then_expire(
    cluster: &Cluster,
) -> Result<()> {
    const IDS: u32 = 270_000;
    let sample = || (0..IDS).step_by(499);
    cluster.create_topic(single(1)).await?;
    let (started, first) = (Instant::now(), send(cluster, 0..IDS).await?);
    let stored = Instant::now();
    for _ in 0..2 {
        cluster.seal_and_heal().await?;
        ensure!(repeats(&send(cluster, sample()).await?, sample().map(|id| first[id as usize])));
    }
    sleep_until(started + ID_WINDOW - 2 * SECOND).await;
    ensure!(send(cluster, 0..1).await?[0].duplicate);

    sleep_until(stored + ID_WINDOW + SECOND).await;
    ensure!(send(cluster, sample()).await?.iter().all(|delivered| !delivered.duplicate));
    let partition = cluster.partition()?.id;
    let state_bytes = || {
        let catalog = cluster.metadata.catalog();
        catalog
            .log(partition, LogKind::State)
            .filter_map(|segment| segment.seal)
            .map(|seal| seal.size_bytes)
            .sum::<u64>()
    };
    until("the bookies are rid of the expired ids", async || state_bytes() < 1 << 20).await
}

pub(super) async fn publisher_waits_while_the_memory_for_ids_is_full(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(single(1)).await?;
    let started = Instant::now();
    request(cluster, 0..2_000).await?;
    ensure!(request(cluster, 2_000..2_001).await.is_err_and(|error| error.code == ErrorCode::Overloaded));
    ensure!(request(cluster, 0..2_000).await?.iter().all(|result| result.duplicate));
    cluster.insist("one without an id", 0).await?;

    sleep(ID_WINDOW - 30 * SECOND).await;
    ensure!(!send(cluster, 2_000..2_001).await?[0].duplicate && started.elapsed() > ID_WINDOW);
    cluster.expect_counts(TOPIC, &[2_002]).await
}

pub(super) async fn ids_and_producers_outlast_clocks_that_jump_ahead(cluster: &Cluster) -> Result<()> {
    const MONTH: Duration = Duration::from_secs(30 * 24 * 3600);
    cluster.create_topic(SettingsChange::default()).await?;
    cluster.insist("sequenced", 0).await?;
    let mut first = send(cluster, 0..10).await?;
    cluster.all(Role::Broker).iter().for_each(|broker| broker.clock.set_skew(MONTH.as_millis() as i64));
    first.extend(send(cluster, 10..20).await?);
    let mut deaths = Vec::new();
    for _ in 0..3 {
        ensure!(repeats(&send(cluster, 0..20).await?, first.clone()));
        ensure!(cluster.insist("sequenced", 0).await? == 0);
        // The next owner goes by the log, and the one after that by a checkpoint.
        sleep(6 * SECOND).await;
        deaths.push(cluster.kill(&cluster.owner()?));
    }
    Ok(())
}

pub(super) async fn id_that_is_repeated_across_growths_is_stored_once(cluster: &Cluster) -> Result<()> {
    let grow = async |partitions| {
        cluster.client.update_topic(TOPIC, SettingsChange { partitions: Some(partitions), ..Default::default() }).await
    };
    cluster.create_topic(SettingsChange { partitions: Some(2), ..SettingsChange::default() }).await?;
    let mut first = send(cluster, 0..40).await?;
    for (partitions, ids) in [(3, 80), (7, 120)] {
        grow(partitions).await?;
        let mut delivered = send(cluster, 0..ids).await?;
        let fresh = delivered.split_off(first.len());
        ensure!(repeats(&delivered, first.clone()) && fresh.iter().all(|it| !it.duplicate), "with {partitions}");
        first.extend(fresh);
    }
    cluster.seal_and_heal().await?;
    let again = request(cluster, 0..120).await?.into_iter().map(|it| (it.partition, it.offset, it.duplicate));
    ensure!(again.eq(first.iter().map(|it| (it.partition, it.offset.map(|offset| offset.0), true))));
    let stored = cluster.client.topic(TOPIC).await?.partitions.iter().map(|it| it.end()).sum::<u64>();
    ensure!(stored == 120, "{stored} messages are stored");
    Ok(())
}
