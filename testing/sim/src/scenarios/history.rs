//! Partitions with more segments than the catalog keeps, whose history is in manifests.

use std::cell::Cell;

use anyhow::{Context, Result, ensure};
use futures::future::try_join;
use tidelog_metadata::{ObjectKind, ObjectName, Segment, Work};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::fetch_request::From;
use tidelog_proto::{ErrorCode, LogKind, SettingsChange};
use tokio::time::sleep;

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::door::Door;
use crate::keyed::Keyed;
use crate::node::Role;

/// A segment has this many messages.
const PER_SEGMENT: u64 = 8;

async fn add(topic: &Keyed<'_>, segments: u64) -> Result<()> {
    for number in 0..segments * PER_SEGMENT {
        topic.put((number % 50) as u8).await?;
    }
    Ok(())
}

async fn archived(cluster: &Cluster, segments: u64) -> Result<Keyed<'_>> {
    let settings = SettingsChange { segment_bytes: Some(4 << 10), ..SettingsChange::default() };
    let topic = Keyed::create(cluster, TOPIC, settings).await?;
    add(&topic, segments).await?;
    until_archived(cluster, &topic).await.map(|()| topic)
}

async fn until_archived(cluster: &Cluster, topic: &Keyed<'_>) -> Result<()> {
    topic.settle().await?;
    let partition = topic.partition()?.id;
    until("ten records are left", async || cluster.metadata.catalog().log(partition, LogKind::Messages).count() <= 10)
        .await?;
    cluster.until_bucket_is_tidy().await
}

fn manifest(cluster: &Cluster) -> Result<Segment> {
    cluster.metadata.catalog().manifests(cluster.partition()?.id).next().cloned().context("there is no manifest")
}

async fn spoil(cluster: &Cluster, name: ObjectName) -> Result<()> {
    cluster.store.spoil(name).await?;
    // The caches go too.
    cluster.kill_all(Role::Broker).and(cluster.kill_all(Role::Bookie)).lasting(SECOND / 10).await;
    cluster.until_healthy().await
}

pub(super) async fn long_history_is_read_by_offset_and_time_and_expires(cluster: &Cluster) -> Result<()> {
    let topic = archived(cluster, 150).await?;
    ensure!(cluster.store.segments().await.iter().any(|name| name.kind == ObjectKind::Page(1)));
    ensure!(topic.read(0, 50).await?.into_iter().eq(0..topic.end()));
    for offset in (0..topic.end()).step_by(97) {
        let message = cluster.fetch(TOPIC, From::Offset(offset), 1).await?.messages.remove(0);
        let found = cluster.fetch(TOPIC, From::Time(message.timestamp.context("it has no time")?), 1).await?;
        ensure!(found.messages[0].offset == offset, "the time of offset {offset} leads to {found:?}");
    }
    let stored = cluster.store.segments().await.into_iter().filter(|name| name.kind == ObjectKind::Messages);
    ensure!(cluster.client.cluster().await?.store.map(|store| store.objects) == Some(stored.count() as u64));

    let change = SettingsChange { retention_bytes: Some(60 << 10), ..SettingsChange::default() };
    cluster.client.update_topic(TOPIC, change).await?;
    let kept = || topic.partition().map_or(u64::MAX, |partition| topic.end() - partition.start.0);
    until("retention has caught up", async || kept() < 20 * PER_SEGMENT).await?;
    until_archived(cluster, &topic).await?;
    ensure!(topic.read(topic.end() - kept(), 50).await?.len() as u64 == kept() && kept() > 12 * PER_SEGMENT);

    cluster.client.remove_topic(TOPIC, true).await?;
    until("the bucket is empty", async || cluster.store.segments().await.is_empty()).await
}

/// Each claim on a manifest has its holder or the metadata leader die at some step, beside a store that loses answers.
pub(super) async fn manifests_outlast_deaths_and_lost_answers_at_every_step(cluster: &Cluster) -> Result<()> {
    let settings =
        SettingsChange { segment_bytes: Some(4 << 10), retention_bytes: Some(80 << 10), ..SettingsChange::default() };
    let (topic, dice) = (Keyed::create(cluster, TOPIC, settings).await?, &cluster.dice);
    let struck = Cell::new([0; 2]);
    let strike = async {
        while struck.get().iter().any(|count| *count < 6) {
            let on_manifest = || {
                let catalog = cluster.metadata.catalog();
                catalog.claims().find(|claim| matches!(claim.work, Work::Archive | Work::Recall)).cloned()
            };
            until("there is a claim on a manifest", async || on_manifest().is_some()).await?;
            let (claim, mut counts) = (on_manifest().context("it has gone")?, struck.get());
            counts[usize::from(claim.work == Work::Recall)] += 1;
            struck.set(counts);
            sleep(dice.millis(0..=150)).await;
            let flaky = cluster.store_weather(|weather| &mut weather.flaky);
            sleep(dice.millis(0..=100)).await;
            match cluster.node(claim.bookie).filter(|_| dice.one_in(2)) {
                Some(holder) => cluster.kill(&holder).lasting(SECOND / 10).await,
                None => cluster.kill_all(Role::Metadata).lasting(SECOND / 10).await,
            }
            flaky.lasting(dice.millis(0..=2_000)).await;
            sleep(dice.millis(1_000..=4_000)).await;
        }
        anyhow::Ok(())
    };
    let write = async {
        while struck.get().iter().any(|count| *count < 6) {
            add(&topic, 1).await?;
            sleep(SECOND).await;
        }
        Ok(())
    };
    try_join(strike, write).await?;
    until_archived(cluster, &topic).await?;
    ensure!(topic.read(0, 50).await?.last() == Some(&(topic.end() - 1)));
    Ok(())
}

pub(super) async fn manifest_that_is_damaged_or_missing_loses_nothing(cluster: &Cluster) -> Result<()> {
    let topic = archived(cluster, 20).await?;
    spoil(cluster, ObjectName::of(&manifest(cluster)?).context("it is no object")?).await?;
    ensure!(topic.read(0, 50).await?.into_iter().eq(0..topic.end()));
    add(&topic, 6).await?;
    until_archived(cluster, &topic).await?;
    ensure!(topic.read(0, 50).await?.into_iter().eq(0..topic.end()));
    Ok(())
}

pub(super) async fn object_inside_a_manifest_is_given_up_alone(cluster: &Cluster) -> Result<()> {
    let topic = archived(cluster, 24).await?;
    let name = cluster.store.objects_of(&manifest(cluster)?).await?[8];
    spoil(cluster, name).await?;
    let named = [name.path().to_string()];
    let stated = cluster.client.reopen_topic(TOPIC, &named, None).await?;
    let lost = stated.losses[0].start..stated.losses[0].end();
    let fetch = v1::FetchRequest { topic: TOPIC.into(), from: Some(From::Offset(lost.start)), ..Default::default() };
    let failure = Door::of(&cluster.env, &*cluster.owner()?)
        .call::<v1::FetchResponse>("Messages/Fetch", fetch)
        .await
        .err()
        .context("it is served")?;
    ensure!(
        failure.code == ErrorCode::DataDamaged && lost.end - lost.start <= PER_SEGMENT + 1,
        "{failure}, {stated:?}"
    );

    ensure!(cluster.client.reopen_topic(TOPIC, &named, Some(&stated.statement)).await?.reopened);
    cluster.until_bucket_is_tidy().await?;
    ensure!(cluster.read_all(TOPIC).await?.len() as u64 == topic.end() - (lost.end - lost.start));
    Ok(())
}

pub(super) async fn archived_history_is_compacted_once_its_topic_is(cluster: &Cluster) -> Result<()> {
    let topic = archived(cluster, 30).await?;
    cluster.client.update_topic(TOPIC, SettingsChange { compact: Some(true), ..Default::default() }).await?;
    until("all is compacted", async || topic.partition().is_ok_and(|it| it.upkeep.compacted_to.0 == topic.end()))
        .await?;
    cluster.until_bucket_is_tidy().await?;
    ensure!(cluster.read_all(TOPIC).await?.len() == 50 && manifest(cluster).is_err());
    Ok(())
}
