//! What readers find of transactions, in each tier.

use anyhow::{Context, Result, ensure};
use futures::future::{try_join_all, try_join3};
use tidelog_client::{ConsumerOptions, Message, SettingsChange};
use tidelog_proto::wire::v1::fetch_request::From;
use tokio::time::{Instant, sleep};

use super::{FIRST, TIMEOUT, expect_in_the_end, transactor};
use crate::cluster::{Cluster, TOPIC, until};
use crate::kafka::{KafkaReader, KafkaTransactor, Protocol};
use crate::node::Shape;
use crate::scenarios::{SECOND, ids};

/// The tail cache has room for all that is tiered.
pub(crate) const CACHED: Shape = Shape { has_store: true, tail_cache_bytes: 4 << 20, ..ids::SMALL };

pub(crate) async fn marker_wakes_a_reader_at_the_stable_offset(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let mut transactor = transactor(cluster).await?;
    let mut consumer = cluster.client.consumer(TOPIC, ConsumerOptions::default()).await?;
    // After the abort, what wakes the readers is the message that has waited behind the transaction.
    for (from, is_commit) in [(0, false), (3, true)] {
        let mut transaction = transactor.begin().await?;
        transaction.publish(TOPIC, [Message::new("inside")]).await?;
        cluster.insist("behind", is_commit.into()).await?;
        let (expected, ends_at) = (from + u64::from(!is_commit), Instant::now() + 2 * SECOND);
        let check = |offset: u64| {
            let is_in_time = (ends_at..ends_at + SECOND).contains(&Instant::now());
            ensure!(offset == expected && is_in_time, "offset {offset} came {:?} after the end", ends_at.elapsed());
            Ok(())
        };
        let native = async { check(consumer.next().await?.context("it has ended")?.offset.0) };
        let kafka = async {
            let page = KafkaReader::new(cluster).fetch(FIRST, from, 8 * SECOND).await?.context("it has failed")?;
            check(page.messages.first().context("the fetch is empty")?.0)
        };
        let end = async {
            sleep(2 * SECOND).await;
            Ok(if is_commit { transaction.commit().await } else { transaction.abort().await }?)
        };
        try_join3(native, kafka, end).await?;
    }
    Ok(())
}

pub(crate) async fn aborted_transaction_across_tiers_is_skipped_from_any_offset(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let (mut transactor, mut plain) = (transactor(cluster).await?, Vec::new());
    let mut transaction = transactor.begin().await?;
    for sequence in 0..4 {
        plain.push(cluster.insist("plain", sequence).await?);
        transaction.publish(TOPIC, [Message::new("aborted"), Message::new("aborted")]).await?;
        if sequence == 1 {
            cluster.client.offload_topic(TOPIC).await?;
            sleep(3 * SECOND).await;
        }
    }
    let tiered_end = || cluster.partition().map(|it| cluster.metadata.catalog().tiered_end(&it).0);
    ensure!(tiered_end()? <= 1, "an open transaction is in the bucket");
    transaction.abort().await?;
    until("the first segment is tiered", async || tiered_end().is_ok_and(|end| end > 1)).await?;
    ensure!(tiered_end()? == 6, "the bucket ends at {:?}", tiered_end());

    expect_from_every_offset(cluster, &plain, 13).await?;
    cluster.seal_and_heal().await?;
    cluster.settle(FIRST, 13).await?;
    expect_from_every_offset(cluster, &plain, 13).await
}

/// An owner remembers the last 4,096 markers. Before those, only objects tell what is aborted.
pub(crate) async fn aborted_messages_stay_hidden_once_their_owner_has_forgotten_them(cluster: &Cluster) -> Result<()> {
    const PRODUCERS: u64 = 100;
    const EACH: u64 = 44;

    cluster.create_topic(SettingsChange { replicas: Some(1), ..SettingsChange::default() }).await?;
    let produce = async |number| {
        let mut producer = KafkaTransactor::new(cluster, &format!("producer-{number}"), Protocol::Second);
        producer.init(TIMEOUT).await?;
        for is_commit in (0..EACH).map(|round| round % 2 == 1) {
            producer.produce(FIRST, None, if is_commit { "kept" } else { "aborted" }.into()).await?;
            producer.end(is_commit).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..PRODUCERS).map(produce)).await?;
    let mut expected = vec!["kept"; (PRODUCERS * EACH / 2) as usize];
    expect_in_the_end(cluster, &expected).await?;

    // It forgets at a checkpoint, which takes a message, and its successor goes by that.
    for sequence in 0..2 {
        let end = cluster.insist("plain", sequence).await? + 1;
        expected.push("plain");
        cluster.settle(FIRST, end).await?;
        cluster.expect_log(&expected).await?;
        cluster.seal_and_heal().await?;
    }
    let counted = cluster.client.topic(TOPIC).await?.partitions[0].messages;
    ensure!(counted == Some(expected.len() as u64), "{counted:?} messages are counted");
    cluster.expect_log(&expected).await
}

/// Fails unless both doors show just the messages at these offsets, wherever a reader starts.
async fn expect_from_every_offset(cluster: &Cluster, offsets: &[u64], end: u64) -> Result<()> {
    let mut kafka = KafkaReader::new(cluster);
    for (start, is_kafka) in (0..end).flat_map(|start| [(start, false), (start, true)]) {
        let (mut from, mut read) = (start, Vec::new());
        while from < end {
            let next = if is_kafka {
                let Some(page) = kafka.fetch(FIRST, from, SECOND).await? else { continue };
                read.extend(page.messages.iter().map(|(offset, _)| *offset));
                page.next
            } else {
                let page = cluster.fetch(TOPIC, From::Offset(from), 100).await?;
                read.extend(page.messages.iter().map(|it| it.offset));
                page.next_offset
            };
            ensure!(next > std::mem::replace(&mut from, next), "a reader gets no further than offset {next}");
        }
        ensure!(read.iter().eq(offsets.iter().filter(|it| **it >= start)), "from {start}, a reader finds {read:?}");
    }
    Ok(())
}

pub(crate) async fn compaction_keeps_the_committed_value_under_an_aborted_one(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange { compact: Some(true), ..SettingsChange::default() }).await?;
    let mut transactor = transactor(cluster).await?;
    let value = |body: &'static str| Message::new(body).with_key("key");
    let mut tombstone = value("");
    tombstone.body = None;
    let writes = [(value("replaced"), true), (value("kept"), true), (value("aborted"), false), (tombstone, false)];
    for (number, (message, is_commit)) in (1..).zip(writes) {
        let mut transaction = transactor.begin().await?;
        transaction.publish(TOPIC, [message]).await?;
        // The message and its marker go to different segments, and compaction has time to meet the open transaction.
        cluster.client.offload_topic(TOPIC).await?;
        sleep(3 * SECOND).await;
        if is_commit {
            transaction.commit().await?
        } else {
            transaction.abort().await?
        }
        cluster.settle(FIRST, 2 * number).await?;
    }
    expect_in_the_end(cluster, &["kept"]).await?;
    cluster.seal_and_heal().await?;
    expect_from_every_offset(cluster, &[2], 8).await
}
