//! What is not in use costs brokers nothing, and is all there when it is used again.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tidelog_client::{Message, Offset, Producer, ProducerOptions, SettingsChange, SubscriptionChange};
use tidelog_proto::wire::v1;
use tokio::time::sleep;

use super::SECOND;
use crate::cluster::{Cluster, TOPIC, until};
use crate::door::Door;
use crate::node::Role;

const QUEUE: &str = "mail";

async fn create(cluster: &Cluster, partitions: u32) -> Result<Producer> {
    let settings = SettingsChange { partitions: Some(partitions), segment_age: Some(SECOND), ..Default::default() };
    cluster.create_topic(settings).await?;
    cluster.client.queue(TOPIC, QUEUE)?.create(SubscriptionChange::default()).await?;
    Ok(cluster.client.producer(TOPIC, ProducerOptions::default()).await?)
}

fn door(cluster: &Cluster) -> Door {
    let broker = cluster.dice.pick(&cluster.all(Role::Broker));
    Door::of(&cluster.env, &broker)
}

/// Publishes a message, which a receive that does not wait must find, and settles it.
async fn pass(cluster: &Cluster, producer: &Producer, partition: u32, action: v1::Action) -> Result<()> {
    producer.send_to(partition, Message::new("")).await?.await?;
    let (topic, subscription) = (TOPIC.to_owned(), QUEUE.to_owned());
    let receive = v1::ReceiveRequest {
        topic: topic.clone(),
        subscription: subscription.clone(),
        max_messages: 1,
        ..Default::default()
    };
    let mut received: v1::ReceiveResponse = door(cluster).call("Subscriptions/Receive", receive).await?;
    let receipts = vec![received.deliveries.pop().context("the message did not come")?.receipt];
    let settlement = Some(v1::Settlement { action: action.into(), receipts, ..Default::default() });
    let settle = v1::SettleRequest { topic, subscription, settlement };
    let settled: v1::SettleResponse = door(cluster).call("Subscriptions/Settle", settle).await?;
    ensure!(settled.stale.is_empty(), "the receipt is stale");
    Ok(())
}

async fn until_all_sleep(cluster: &Cluster) -> Result<()> {
    until("all queues sleep", async || {
        let catalog = cluster.metadata.catalog();
        let mut own = catalog.partitions().filter(|it| catalog.subscriptions_of(it.topic).next().is_some());
        own.all(|it| catalog.queues_may_sleep(it) && !catalog.has_open_segment(it.id))
    })
    .await
}

async fn expect_totals(cluster: &Cluster, acked: u64, dead_lettered: u64) -> Result<()> {
    let counts = cluster.client.queue(TOPIC, QUEUE)?.describe().await?.counts.unwrap_or_default();
    ensure!(counts == v1::Counts { acked, dead_lettered, ..Default::default() }, "{counts:?}");
    Ok(())
}

pub(super) async fn sleeping_queues_keep_their_totals_and_wake_for_a_message(cluster: &Cluster) -> Result<()> {
    let producer = create(cluster, 6).await?;
    for partition in [0, 1, 1] {
        pass(cluster, &producer, partition, v1::Action::Ack).await?;
    }
    until_all_sleep(cluster).await?;
    let opened = || cluster.metadata.catalog().partitions().map(|it| it.next_segments).collect::<Vec<_>>();
    ensure!(opened()[2..] == [[0; 3]; 4], "unused partitions have had segments");

    // Counting needs no bookie, whoever owns the partitions by now.
    let bookies = cluster.kill_all(Role::Bookie);
    cluster.kill(&cluster.owner()?).lasting(3 * SECOND).await;
    expect_totals(cluster, 3, 0).await?;
    drop(bookies);
    cluster.until_healthy().await?;

    pass(cluster, &producer, 1, v1::Action::Ack).await?;
    pass(cluster, &producer, 5, v1::Action::Reject).await?;
    until_all_sleep(cluster).await?;
    expect_totals(cluster, 4, 1).await?;
    until_all_sleep(cluster).await?;
    ensure!(cluster.client.queue(TOPIC, QUEUE)?.redrive().await? == 1);
    let counts = cluster.client.queue(TOPIC, QUEUE)?.describe().await?.counts.unwrap_or_default();
    ensure!((counts.acked, counts.backlog, counts.dead_lettered) == (4, 1, 0), "{counts:?}");
    Ok(())
}

pub(super) async fn publishes_and_receives_that_meet_a_partition_falling_asleep_lose_nothing(
    cluster: &Cluster,
) -> Result<()> {
    const ROUNDS: u64 = 20;

    let (producer, dice) = (create(cluster, 1).await?, &cluster.dice);
    for round in 0..ROUNDS {
        pass(cluster, &producer, 0, v1::Action::Ack).await?;
        // The queues look whether they can sleep every five seconds, and so does the partition after them.
        let tick = Duration::from_secs(5 * dice.between(1..=4));
        sleep(tick - dice.millis(0..=60)).await;
        if dice.one_in(4) {
            expect_totals(cluster, round + 1, 0).await?;
        }
    }
    ensure!(cluster.read_all(TOPIC).await?.len() as u64 == ROUNDS);
    expect_totals(cluster, ROUNDS, 0).await
}

pub(super) async fn commits_go_to_no_broker_and_are_known_at_each(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    cluster.fill(30, 10).await?;
    cluster.client.commit_offsets("billing", TOPIC, [(0, Offset(0))]).await?;
    let before = cluster.metadata.sync().await?;
    for offset in 1..=30 {
        cluster.client.commit_offsets("billing", TOPIC, [(0, Offset(offset))]).await?;
        let described = cluster.all(Role::Broker).into_iter().map(async |broker| {
            let request = v1::GetGroupRequest { name: "billing".into(), ..Default::default() };
            Door::of(&cluster.env, &broker).call::<v1::GetGroupResponse>("Groups/GetGroup", request).await
        });
        ensure!(
            try_join_all(described)
                .await?
                .iter()
                .all(|it| it.group.as_ref().is_some_and(|group| group.partitions[0].committed == offset))
        );
    }
    let after = cluster.metadata.sync().await?;
    let group = after.group_named("billing").context("there is no group")?.id;
    ensure!(after.offsets_of(group).eq(before.offsets_of(group)), "a commit was sent to a watcher");
    Ok(())
}
