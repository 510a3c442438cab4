//! Which key of a subscription in fifo mode is served next.

use anyhow::{Result, ensure};
use tidelog_proto::SettingsChange;
use tidelog_proto::wire::v1;

use crate::cluster::{Cluster, TOPIC};
use crate::door::Door;
use crate::node::Role;

const SUBSCRIPTION: &str = "workers";

/// Both keys have had a turn, and no message comes afterwards.
pub(super) async fn fair_keys_alternate_though_one_has_all_the_older_messages(cluster: &Cluster) -> Result<()> {
    let messages = ["a", "a", "a", "a", "b", "b", "b"].map(|key| (key, 0, 0));
    let (door, mut order) = (fill(cluster, &messages).await?, Vec::new());
    for _ in messages {
        order.extend(receive_and_ack(&door, 1).await?);
    }
    ensure!(order == ["a", "b", "a", "b", "a", "b", "a"], "the keys are served as {order:?}");
    Ok(())
}

/// The second message of one key has a lower priority than what the other partition offers.
pub(super) async fn messages_follow_the_first_of_their_key_whatever_their_priority(cluster: &Cluster) -> Result<()> {
    let door = fill(cluster, &[("a", 0, 9), ("a", 0, 0), ("b", 0, 9), ("c", 1, 3)]).await?;
    let order = receive_and_ack(&door, 10).await?;
    ensure!(order == ["a", "a", "b", "c"], "the answer has the keys {order:?}");
    Ok(())
}

/// Makes a fair subscription whose messages have these keys, partitions and priorities, and has it read them.
async fn fill(cluster: &Cluster, messages: &[(&'static str, u32, u32)]) -> Result<Door> {
    cluster.create_topic(SettingsChange { partitions: Some(2), ..SettingsChange::default() }).await?;
    let (door, topic, name) =
        (Door::of(&cluster.env, &cluster.all(Role::Broker)[0]), TOPIC.to_owned(), SUBSCRIPTION.to_owned());
    let settings =
        Some(v1::SubscriptionSettings { mode: Some(v1::Mode::Fifo.into()), fair: Some(true), ..Default::default() });
    let creation = v1::CreateSubscriptionRequest { topic: topic.clone(), name: name.clone(), settings };
    let _: v1::CreateSubscriptionResponse = door.call("Subscriptions/CreateSubscription", creation).await?;
    let message = |&(key, partition, priority): &(&'static str, _, _)| v1::Message {
        key: Some(key.into()),
        partition: Some(partition),
        priority: Some(priority),
        ..Default::default()
    };
    let publish = v1::PublishRequest {
        topic: topic.clone(),
        messages: messages.iter().map(message).collect(),
        ..Default::default()
    };
    let _: v1::PublishResponse = door.call("Messages/Publish", publish).await?;
    let _: v1::GetSubscriptionResponse = door
        .call("Subscriptions/GetSubscription", v1::GetSubscriptionRequest { topic, name, with_workers: false })
        .await?;
    Ok(door)
}

/// Returns the keys of one answer.
async fn receive_and_ack(door: &Door, max_messages: u32) -> Result<Vec<String>> {
    let (topic, subscription) = (TOPIC.to_owned(), SUBSCRIPTION.to_owned());
    let request = v1::ReceiveRequest { topic, subscription, max_messages, several_per_key: true, ..Default::default() };
    let v1::ReceiveResponse { deliveries } = door.call("Subscriptions/Receive", request.clone()).await?;
    let receipts = deliveries.iter().map(|it| it.receipt.clone()).collect();
    let settlement = Some(v1::Settlement { action: v1::Action::Ack.into(), receipts, ..Default::default() });
    let ack = v1::SettleRequest { topic: request.topic, subscription: request.subscription, settlement };
    let _: v1::SettleResponse = door.call("Subscriptions/Settle", ack).await?;
    let keys = deliveries.into_iter().filter_map(|it| it.message?.key);
    Ok(keys.map(|key| String::from_utf8_lossy(&key).into_owned()).collect())
}
