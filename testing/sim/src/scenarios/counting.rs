//! Counts, lags and previews are of messages, wherever offsets have none.

use anyhow::{Context, Result, ensure};
use tidelog_client::{
    ErrorCode, Message, Offset, Outcome, Position, ProducerOptions, Seek, SettingsChange, SubscriptionChange,
    WorkerOptions,
};
use tidelog_metadata::Upkeep;
use tidelog_proto::json;
use tidelog_proto::wire::v1::fetch_request::From;
use tokio::time::sleep;

use super::SECOND;
use super::gaps::lose_bookies;
use crate::cluster::{Cluster, TOPIC, until};

const GROUP: &str = "billing";

impl Cluster {
    /// Fails unless a topic's partitions are said to have so many messages, once they can be counted.
    pub(crate) async fn expect_counts(&self, topic: &str, expected: &[u64]) -> Result<()> {
        let mut counts = None;
        until("the messages are counted", async || {
            let partitions = self.client.topic(topic).await.map(|topic| topic.partitions).ok();
            counts = partitions.and_then(|all| all.iter().map(|it| it.messages).collect::<Option<Vec<_>>>());
            counts.is_some()
        })
        .await?;
        ensure!(counts.as_deref() == Some(expected), "{topic} is said to have {counts:?} messages");
        Ok(())
    }
}

/// Fails unless all that is said of the one partition of [`TOPIC`] agrees with its having messages at just these offsets.
async fn expect_messages_at(cluster: &Cluster, offsets: &[u64]) -> Result<()> {
    let (client, total) = (&cluster.client, offsets.len() as u64);
    cluster.expect_counts(TOPIC, &[total]).await?;
    for (before, offset) in (0..).zip(offsets) {
        let group = &format!("at-{offset}");
        client.commit_offsets(group, TOPIC, [(0, Offset(*offset))]).await?;
        let lag = client.group(group).await?.partitions[0].lag;
        ensure!(lag == Some(total - before), "from {offset} the lag is {lag:?}");
        for (to, skipped, repeated) in [(Position::Latest, total - before, 0), (Position::Earliest, 0, before)] {
            let moved = client.seek_group(group, Seek::to(to).dry_run(true)).await?.remove(0);
            ensure!((moved.skipped, moved.repeated) == (Some(skipped), Some(repeated)), "{moved:?}");
        }
    }
    for last in 0..=total + 1 {
        let newest = cluster.fetch(TOPIC, From::Last(last), 1_000).await?.messages.into_iter().map(|it| it.offset);
        let newest: Vec<_> = newest.collect();
        ensure!(newest == offsets[total.saturating_sub(last) as usize..], "the last {last} are at {newest:?}");
    }
    Ok(())
}

pub(super) async fn what_compaction_has_removed_is_not_counted(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange { compact: Some(true), ..SettingsChange::default() }).await?;
    let producer = cluster.client.producer(TOPIC, ProducerOptions::default()).await?;
    for offset in 0..500 {
        let key = if [7, 9, 250].contains(&offset) { offset } else { offset % 3 };
        drop(producer.send(Message::new("value").with_key(key.to_string())).await?);
        if offset % 100 == 99 {
            producer.flush().await?;
        }
    }
    cluster.client.offload_topic(TOPIC).await?;
    until("it is compacted", async || cluster.partition().is_ok_and(|it| it.upkeep.compacted_to.0 == 500)).await?;
    expect_messages_at(cluster, &[7, 9, 250, 497, 498, 499]).await?;
    producer.send(Message::new("value").with_key("0")).await?.await?;
    expect_messages_at(cluster, &[7, 9, 250, 497, 498, 499, 500]).await
}

pub(super) async fn jump_after_a_loss_is_not_counted(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    cluster.fill(3, 10).await?;
    lose_bookies(cluster, 1, &[TOPIC]).await?;
    expect_messages_at(cluster, &[0, 1, 2]).await?;
    let producer = cluster.client.producer(TOPIC, ProducerOptions::default()).await?;
    producer.send(Message::new("next")).await?.await?;
    expect_messages_at(cluster, &[0, 1, 2, 3 + Upkeep::JUMP]).await
}

pub(super) async fn what_has_returned_to_one_subscription_is_not_counted(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let queue = cluster.client.queue(TOPIC, "mail")?;
    queue.create(SubscriptionChange::default()).await?;
    cluster.fill(3, 10).await?;
    let worker = queue.worker(WorkerOptions::default()).await?;
    for _ in 0..3 {
        worker.settle(&worker.next().await?, Outcome::reject("no address"));
    }
    worker.close().await?;
    let has_letters = async || queue.describe().await.is_ok_and(|it| it.counts.unwrap_or_default().dead_lettered == 3);
    until("they are dead letters", has_letters).await?;
    queue.redrive().await?;
    until("they have returned", async || cluster.client.topic(TOPIC).await.is_ok_and(|it| it.partitions[0].end() == 6))
        .await?;
    expect_messages_at(cluster, &[0, 1, 2]).await?;

    sleep(6 * SECOND).await;
    cluster.insist("later", 3).await?;
    cluster.client.commit_offsets(GROUP, TOPIC, [(0, Offset(3))]).await?;
    let behind = json::lag_time(&cluster.client.group(GROUP).await?.partitions);
    ensure!(behind.is_some_and(|behind| behind < 3 * SECOND), "the group is {behind:?} behind");
    // Now from a checkpoint, with the entries in the object store.
    queue.delete().await?;
    cluster.seal_and_heal().await?;
    cluster.until_bucket_is_tidy().await?;
    cluster.seal_and_heal().await?;
    expect_messages_at(cluster, &[0, 1, 2, 6]).await
}

pub(super) async fn group_with_one_offset_lags_everywhere_and_seeks_as_was_shown(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange { partitions: Some(4), ..SettingsChange::default() }).await?;
    let (client, producer) = (&cluster.client, cluster.client.producer(TOPIC, ProducerOptions::default()).await?);
    let publish = async |count: u32| {
        for number in 0..count {
            drop(producer.send_to(number % 4, Message::new("")).await?);
        }
        producer.flush().await
    };
    let lags = async || anyhow::Ok(Vec::from_iter(client.group(GROUP).await?.partitions.iter().map(|it| it.lag)));
    publish(20).await?;
    client.commit_offsets(GROUP, TOPIC, [(0, Offset(5))]).await?;
    ensure!(lags().await? == [0, 5, 5, 5].map(Some));

    let to = Position::Time(tidelog_proto::Timestamp::from(cluster.env.clock.now()).plus(SECOND));
    let shown = client.seek_group(GROUP, Seek::to(to).dry_run(true)).await?;
    ensure!(shown.iter().map(|it| it.skipped).eq([0, 5, 5, 5].map(Some)), "{shown:?}");
    publish(500).await?;
    ensure!(client.seek_group(GROUP, Seek::exactly(shown.clone())).await? == shown);
    ensure!(lags().await? == [Some(125); 4]);

    client.commit_offsets(GROUP, TOPIC, [(2, Offset(9))]).await?;
    let refusal = client.seek_group(GROUP, Seek::exactly(shown)).await.err().context("the group has moved")?;
    ensure!(refusal.code == ErrorCode::Conflict && lags().await? == [125, 125, 121, 125].map(Some));
    Ok(())
}
