//! Segments on their way to the bucket and out of it again, with stores that fail and nodes that die.

use anyhow::{Context, Result, ensure};
use futures::future::try_join;
use tidelog_metadata::Upkeep;
use tidelog_proto::wire::v1::fetch_request::From;
use tidelog_proto::{ErrorCode, LogKind, Offset, SettingsChange, Timestamp};
use tokio::time::{Instant, sleep};

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::faults::Fault;
use crate::keyed::Keyed;
use crate::node::{Role, Shape};

pub(super) const TIERED: Shape = Shape { has_store: true, ..Shape::USUAL };
pub(super) const THREE_TIERS: Shape = Shape { tail_cache_bytes: 4 << 10, ..TIERED };
pub(super) const SMALL_DISKS: Shape = Shape { max_disk_bytes: Some(4 << 20), ..TIERED };

async fn small_segments(cluster: &Cluster, messages: u8) -> Result<Keyed<'_>> {
    let settings = SettingsChange { segment_bytes: Some(6 << 10), ..SettingsChange::default() };
    let topic = Keyed::create(cluster, TOPIC, settings).await?;
    for key in 0..messages {
        topic.put(key).await?;
    }
    Ok(topic)
}

pub(super) async fn reader_crosses_from_bucket_to_bookie_to_cache(cluster: &Cluster) -> Result<()> {
    let topic = small_segments(cluster, 40).await?;
    topic.settle().await?;
    cluster.kill_all(Role::Broker).lasting(SECOND / 10).await;
    let write = async {
        for key in 0..80 {
            topic.put(key).await?;
        }
        anyhow::Ok(())
    };
    let read = async {
        let mut offsets = Vec::new();
        while offsets.len() < 120 {
            offsets.extend(topic.fetch(offsets.len() as u64, 2).await?.0);
        }
        Ok(offsets)
    };
    let ((), offsets) = try_join(write, read).await?;
    ensure!(offsets.into_iter().eq(0..120));
    Ok(())
}

pub(super) async fn publishing_outlasts_a_minute_of_503_and_a_take_over(cluster: &Cluster) -> Result<()> {
    let topic = small_segments(cluster, 30).await?;
    topic.settle().await?;
    let down = cluster.store_weather(|weather| &mut weather.down);
    for second in 0..60 {
        if second == 20 {
            cluster.kill(&cluster.owner()?).lasting(SECOND / 10).await;
        }
        topic.put(second).await?;
        sleep(SECOND).await;
    }
    let status = cluster.client.cluster().await?;
    ensure!(status.problems.concat().contains("503") && status.store.is_some_and(|store| store.lag_segments > 0));
    drop(down);
    topic.settle().await?;
    cluster.until_healthy().await?;
    ensure!(topic.read(0, 50).await?.len() == 90);
    Ok(())
}

pub(super) async fn bucket_ends_empty_after_deaths_in_an_upload_and_a_deletion(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let bodies = cluster.fill(140, 64_000).await?;
    let slow = cluster.store_weather(|weather| &mut weather.slow);
    cluster.client.offload_topic(TOPIC).await?;
    until("an upload is open", async || cluster.store.has_open_uploads()).await?;
    let uploader = cluster.metadata.catalog().claims().find_map(|claim| cluster.node(claim.bookie));
    cluster.kill(&uploader.context("nobody has the claim")?).lasting(SECOND / 10).await;
    drop(slow);
    let partition = cluster.partition()?;
    until("it is tiered", async || cluster.metadata.catalog().tiered_end(&partition) == Offset(140)).await?;
    cluster.expect_log(&bodies).await?;

    cluster.client.remove_topic(TOPIC, true).await?;
    sleep(SECOND).await;
    ensure!(!cluster.store.segments().await.is_empty(), "nothing waited for readers");
    cluster.kill_all(Role::Metadata).lasting(SECOND).await;
    cluster.until_bucket_is_tidy().await?;
    ensure!(cluster.store.segments().await.is_empty());
    Ok(())
}

pub(super) async fn tiered_messages_are_read_with_every_bookie_down(cluster: &Cluster) -> Result<()> {
    let topic = small_segments(cluster, 30).await?;
    topic.settle().await?;
    topic.put(0).await?;
    let _bookies = cluster.kill_all(Role::Bookie);
    let _owner = cluster.kill(&cluster.owner()?);
    let mut consumer = cluster.client.consumer(TOPIC, Default::default()).await?;
    for offset in 0..30 {
        ensure!(consumer.next().await?.map(|stored| stored.offset) == Some(Offset(offset)));
    }
    Ok(())
}

pub(super) async fn lookup_by_time_works_across_tiers(cluster: &Cluster) -> Result<()> {
    let topic = small_segments(cluster, 30).await?;
    topic.settle().await?;
    for key in 0..3 {
        topic.put(key).await?;
    }
    for message in cluster.fetch(TOPIC, From::Offset(0), 100).await?.messages {
        let time = message.timestamp.context("a message has a time")?;
        for (time, expected) in
            [(time, message.offset), (Timestamp(Timestamp::from(time).0 + 1).into(), message.offset + 1)]
        {
            let page = cluster.fetch(TOPIC, From::Time(time), 1).await?;
            ensure!(page.messages.first().map_or(page.next_offset, |found| found.offset) == expected, "{page:?}");
        }
    }
    Ok(())
}

pub(super) async fn small_objects_are_merged(cluster: &Cluster) -> Result<()> {
    let topic = Keyed::create(cluster, TOPIC, SettingsChange::default()).await?;
    for key in 0..17 {
        topic.put(key).await?;
        topic.settle().await?;
    }
    until("three objects are left", async || cluster.store.segments().await.len() == 3).await?;
    cluster.until_bucket_is_tidy().await?;
    ensure!(topic.read(0, 5).await?.len() == 17);
    Ok(())
}

pub(super) async fn retention_frees_a_silent_topic_and_remembers_its_producer(cluster: &Cluster) -> Result<()> {
    let settings =
        SettingsChange { retention: Some(5 * SECOND), segment_age: Some(SECOND), ..SettingsChange::default() };
    let topic = Keyed::create(cluster, TOPIC, settings).await?;
    topic.put(0).await?;
    let published_at = Instant::now();
    until("the message is gone", async || topic.partition().is_ok_and(|found| found.start == Offset(1))).await?;
    ensure!((4..15).contains(&published_at.elapsed().as_secs()), "it went after {:?}", published_at.elapsed());
    cluster.until_bucket_is_tidy().await?;
    ensure!(cluster.metadata.catalog().segments().all(|segment| segment.id.log == LogKind::State));

    cluster.kill_all(Role::Broker).lasting(SECOND / 10).await;
    topic.resend(0).await?;
    topic.put(1).await?;
    ensure!(topic.read(0, 5).await? == [1]);
    Ok(())
}

pub(super) async fn full_bookies_wait_for_the_store_and_drop_nothing(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let mut bodies = cluster.fill(120, 60_000).await?;
    let down = cluster.store_weather(|weather| &mut weather.down);
    let refusal = loop {
        let sequence = bodies.len() as u32;
        ensure!(sequence < 220, "the bookies never filled up");
        bodies.push(format!("{sequence:-<60000}"));
        let publish =
            async || cluster.publish(&cluster.all(Role::Broker)[0], &bodies[sequence as usize], Some(sequence)).await;
        if publish().await.is_err() {
            sleep(10 * SECOND).await;
            if let Err(error) = publish().await {
                break error;
            }
        }
    };
    ensure!(refusal.code == ErrorCode::Unavailable && refusal.message.contains("free space"), "{refusal}");
    drop(down);
    let last = bodies.len() - 1;
    ensure!(cluster.insist(&bodies[last], last as u32).await? == last as u64);
    cluster.expect_log(&bodies).await
}

pub(super) async fn partition_is_reopened_from_its_last_copy(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let mut bodies = cluster.fill(5, 10).await?;
    let bookies = cluster.all(Role::Bookie);
    let behind = cluster.kill(&bookies[0]);
    sleep(SECOND / 10).await;
    cluster.insist("lost", 5).await?;
    bookies[1..]
        .iter()
        .map(|bookie| cluster.wipe(bookie))
        .chain([cluster.kill_all(Role::Broker), behind])
        .collect::<Fault>()
        .lasting(SECOND)
        .await;
    sleep(3 * SECOND).await;

    let stated = cluster.client.reopen_topic(TOPIC, &[], None).await?;
    ensure!(!stated.reopened && stated.losses.iter().map(|loss| (loss.start, loss.end)).eq([(5, None)]), "{stated:?}");
    ensure!(cluster.client.reopen_topic(TOPIC, &[], Some("another")).await.is_err());
    ensure!(cluster.client.reopen_topic(TOPIC, &[], Some(&stated.statement)).await?.reopened);
    ensure!(cluster.insist("next", 5).await? == 5 + Upkeep::JUMP);
    bodies.push("next".to_owned());
    cluster.until_healthy().await?;
    cluster.expect_log(&bodies).await
}
