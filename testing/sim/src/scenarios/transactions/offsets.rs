//! Offsets that are committed in a transaction.

use anyhow::{Context, Result, ensure};
use tidelog_client::{GroupOptions, Offset, SettingsChange};
use tokio::time::{sleep, timeout};

use super::{FIRST, expect_in_the_end, kafka_transactor, one_input, transactor};
use crate::cluster::Cluster;
use crate::kafka::Protocol;
use crate::scenarios::SECOND;

const GROUP: &str = "billing";

pub(crate) async fn successor_repeats_the_work_of_an_application_that_died_once(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let mut done = Vec::new();
    for (protocol, topic) in [(Protocol::First, "first"), (Protocol::Second, "second")] {
        let input = one_input(cluster, topic).await?;
        // One dies before it has named the offset, and the next after that.
        for names_offset in [false, true] {
            let mut dying = kafka_transactor(cluster, protocol).await?;
            ensure!(dying.stable_offset(GROUP, input).await? == 0);
            dying.produce(FIRST, None, topic.into()).await?;
            if names_offset {
                dying.commit_offset(GROUP, input, 1).await?;
            }
            cluster.expect_log(&done).await?;
        }
        let mut successor = kafka_transactor(cluster, protocol).await?;
        ensure!(successor.stable_offset(GROUP, input).await? == 0);
        successor.produce(FIRST, None, topic.into()).await?;
        successor.commit_offset(GROUP, input, 1).await?;
        successor.end(true).await?;
        ensure!(successor.stable_offset(GROUP, input).await? == 1);
        done.push(topic);
        expect_in_the_end(cluster, &done).await?;
    }
    Ok(())
}

/// The answer to a commit comes before the offset counts, so the fetch meets that change on its way to the broker.
pub(crate) async fn stable_offset_of_a_group_is_never_older_than_a_confirmed_commit(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    cluster.fill(100, 10).await?;
    let mut producer = kafka_transactor(cluster, Protocol::Second).await?;
    for next in 1..=100 {
        producer.commit_offset(GROUP, FIRST, next).await?;
        producer.end(true).await?;
        sleep(cluster.dice.millis(0..=20)).await;
        let found = producer.stable_offset(GROUP, FIRST).await?;
        ensure!(found == next, "the offset is {found} after the commit of {next}");
    }
    Ok(())
}

pub(crate) async fn member_waits_for_the_outcome_of_a_pending_offset(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    cluster.fill(2, 10).await?;
    let mut transactor = transactor(cluster).await?;
    for (group, is_commit) in [("committing", true), ("aborting", false)] {
        let mut transaction = transactor.begin().await?;
        transaction.commit_offset(group, FIRST.topic, 0, Offset(1)).await?;
        let mut member = cluster.client.join(group, [FIRST.topic], GroupOptions::default()).await?;
        ensure!(timeout(5 * SECOND, member.next()).await.is_err(), "the member has not waited");
        if is_commit {
            transaction.commit().await?
        } else {
            transaction.abort().await?
        }
        let first = timeout(5 * SECOND, member.next()).await??.context("the member has ended")?;
        ensure!(first.offset == Offset(is_commit.into()), "{group} starts at {}", first.offset);
    }
    Ok(())
}
