//! A group's dead letters return to that group alone.

use anyhow::{Result, anyhow, ensure};
use tidelog_client::{
    ConsumerOptions, GroupOptions, Message, Offset, Outcome, Position, ProcessOptions, ProducerOptions, Received,
    SettingsChange, SubscriptionChange, WorkerOptions,
};
use tidelog_proto::dead_letter::{self, Provenance};
use tidelog_proto::{StoredMessage, SubscriptionId};
use tokio::time::sleep;

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};

const GROUP: &str = "billing";

fn order(number: u32) -> Message {
    Message::new(format!("order {number}"))
        .with_key(number.to_string())
        .with_id(format!("id-{number}"))
        .with_header("by", "shop")
}

async fn publish(cluster: &Cluster, topic: &str, messages: impl IntoIterator<Item = Message>) -> Result<()> {
    let producer = cluster.client.producer(topic, ProducerOptions::default()).await?;
    for message in messages {
        drop(producer.send(message).await?);
    }
    Ok(producer.flush().await?)
}

/// Has the group give up on all that it has not read.
async fn fail_all(cluster: &Cluster) -> Result<()> {
    let member = cluster.client.join(GROUP, [TOPIC], GroupOptions::default().until_end(true)).await?;
    let fail = async |_: Received| Err::<(), _>(anyhow!("no such card"));
    Ok(member.process(ProcessOptions::default().max_attempts(1), fail, std::future::pending()).await?)
}

/// What a group has not read, in order of body and without timestamps.
async fn read_on(cluster: &Cluster, group: &str) -> Result<Vec<Message>> {
    let mut member = cluster.client.join(group, [TOPIC], GroupOptions::default().until_end(true)).await?;
    let mut read = Vec::new();
    while let Some(Received { mut message, .. }) = member.next().await? {
        message.timestamp = None;
        read.push(message);
    }
    member.leave().await?;
    read.sort_by_key(|message| message.body.clone());
    Ok(read)
}

async fn lag(cluster: &Cluster, group: &str) -> Result<Option<u64>> {
    Ok(cluster.client.group(group).await?.partitions.iter().map(|partition| partition.lag).sum())
}

pub(super) async fn redrive_gives_its_group_the_counted_letters_and_nobody_else(cluster: &Cluster) -> Result<()> {
    let (client, queue) = (&cluster.client, cluster.client.queue(TOPIC, "mail")?);
    cluster.create_topic(SettingsChange { partitions: Some(3), ..SettingsChange::default() }).await?;
    queue.create(SubscriptionChange::default()).await?;
    publish(cluster, TOPIC, (0..6).map(order)).await?;
    fail_all(cluster).await?;
    let shown = client.group(GROUP).await?;
    publish(cluster, TOPIC, (6..9).map(order)).await?;
    fail_all(cluster).await?;
    ensure!(read_on(cluster, "audit").await?.len() == 9);

    // Both start at the first letter, as one does that is cut off and repeated.
    let (one, other) = futures::try_join!(client.redrive_counted(&shown), client.redrive_counted(&shown))?;
    ensure!((shown.dead_letters, one.max(other)) == (6, 6));
    client.update_topic(TOPIC, SettingsChange { partitions: Some(5), ..SettingsChange::default() }).await?;
    cluster.seal_and_heal().await?;
    ensure!(client.group(GROUP).await?.dead_letters == 3);
    ensure!([lag(cluster, GROUP).await?, lag(cluster, "audit").await?] == [Some(6), Some(0)]);
    ensure!(read_on(cluster, GROUP).await? == Vec::from_iter((0..6).map(order)));

    ensure!(client.redrive_group(GROUP).await? == 3);
    ensure!(read_on(cluster, GROUP).await? == Vec::from_iter((6..9).map(order)));
    ensure!(read_on(cluster, "audit").await?.is_empty() && read_on(cluster, "new").await?.len() == 9);
    for (options, expected) in [(ConsumerOptions::default(), 9), (ConsumerOptions::default().for_group(GROUP), 18)] {
        let (mut consumer, mut count) = (client.consumer(TOPIC, options.until_end(true)).await?, 0);
        while consumer.next().await?.is_some() {
            count += 1;
        }
        ensure!(count == expected, "a consumer has read {count} messages");
    }
    let has_nine = async || queue.describe().await.is_ok_and(|it| it.counts.unwrap_or_default().backlog == 9);
    until("the subscription has each message once", has_nine).await
}

pub(super) async fn keyless_letter_returns_to_a_topic_that_has_become_compacted(cluster: &Cluster) -> Result<()> {
    let dead = dead_letter::group_topic(TOPIC, GROUP)?;
    cluster.create_topic(SettingsChange { compact: Some(true), ..SettingsChange::default() }).await?;
    cluster.client.create_topic(&dead, SettingsChange::default()).await?;
    cluster.client.commit_offsets(GROUP, TOPIC, [(0, Offset(0))]).await?;
    let (provenance, messages) =
        (Provenance { topic: TOPIC, reader: GROUP, attempts: 1, reason: "" }, [Message::new("a"), order(1)]);
    let letters =
        messages.clone().map(|message| provenance.letter(&StoredMessage { partition: 0, offset: Offset(0), message }));
    publish(cluster, &dead, letters).await?;
    ensure!(cluster.client.redrive_group(GROUP).await? == 2 && read_on(cluster, GROUP).await? == messages);
    Ok(())
}

pub(super) async fn group_leaves_the_letters_of_a_subscription_in_its_dead_letter_topic(
    cluster: &Cluster,
) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    publish(cluster, TOPIC, [order(0)]).await?;
    fail_all(cluster).await?;
    let provenance = Provenance { topic: TOPIC, reader: "billing.group", attempts: 1, reason: "" };
    let stored = StoredMessage { partition: 0, offset: Offset(1), message: order(1) };
    let dead = dead_letter::group_topic(TOPIC, GROUP)?;
    publish(cluster, &dead, [provenance.letter_of(SubscriptionId(1), &stored, None)]).await?;
    ensure!(cluster.client.redrive_group(GROUP).await? == 1 && read_on(cluster, GROUP).await? == [order(0)]);
    Ok(())
}

pub(super) async fn seek_to_a_time_keeps_what_has_returned_to_the_subscription(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let (queue, other) = (cluster.client.queue(TOPIC, "mail")?, cluster.client.queue(TOPIC, "audit")?);
    queue.create(SubscriptionChange::default()).await?;
    other.create(SubscriptionChange::default()).await?;
    publish(cluster, TOPIC, [order(0)]).await?;
    let worker = queue.worker(WorkerOptions::default()).await?;
    let job = worker.next().await?;
    let afterwards = Position::Time(job.message.timestamp.unwrap_or_default().plus(SECOND));
    worker.settle(&job, Outcome::reject("no address"));
    worker.close().await?;
    sleep(5 * SECOND).await;
    ensure!(queue.redrive().await? == 1);
    until("it has returned", async || cluster.client.topic(TOPIC).await.is_ok_and(|it| it.partitions[0].end() == 2))
        .await?;

    let (own, others) = (queue.preview_seek(afterwards).await?, other.preview_seek(afterwards).await?);
    ensure!((own.skipped, others.skipped) == (0, 1), "{own:?}, {others:?}");
    Ok(())
}
