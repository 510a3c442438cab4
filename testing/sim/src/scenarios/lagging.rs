//! Brokers that are behind metadata, and answer by what they last knew.

use anyhow::{Context, Result, ensure};
use futures::{FutureExt, StreamExt, join, stream};
use tidelog_proto::wire::v1;
use tidelog_proto::{ErrorCode, Position, SettingsChange};
use tokio::time::sleep;

use super::SECOND;
use super::take_over::{successor_of, with_first_message};
use crate::cluster::{Cluster, TOPIC};
use crate::door::{self, Door};
use crate::links::Cut;
use crate::node::{Node, Role};

const QUEUE: &str = "mail";

/// A request that names [`QUEUE`].
macro_rules! on_queue {
    ($request:ident { $($field:ident: $value:expr),* }) => {
        v1::$request { topic: TOPIC.into(), subscription: QUEUE.into(), $($field: $value,)* ..Default::default() }
    };
}

async fn create_queue(door: &Door) -> Result<()> {
    let request = v1::CreateSubscriptionRequest { topic: TOPIC.into(), name: QUEUE.into(), settings: None };
    Ok(door.call("Subscriptions/CreateSubscription", request).await?)
}

/// Makes every kind of call that goes by the names, and fails if one hears that there is no such thing.
async fn expect_found(cluster: &Cluster, broker: &Node) -> Result<()> {
    let door = Door::of(&cluster.env, broker);
    let work = async {
        let open = v1::WorkRequest { request: Some(v1::work_request::Request::Open(on_queue!(Open {}))) };
        let mut events = door.stream::<()>("Subscriptions/Work", stream::iter([open]).chain(stream::pending())).await?;
        while door::next(&mut events).await?.is_some() {}
        Ok(())
    };
    let offsets = vec![v1::PartitionOffset { topic: TOPIC.into(), partition: 0, offset: 0 }];
    let commit = v1::CommitOffsetsRequest { group: "billing".into(), offsets };
    let to = Some(Position::Latest.into());
    let seek = v1::SeekGroupRequest { group: "billing".into(), topic: TOPIC.into(), to, ..Default::default() };
    let fetch = v1::FetchRequest { topic: TOPIC.into(), ..Default::default() };
    let describe = v1::GetSubscriptionRequest { topic: TOPIC.into(), name: QUEUE.into(), with_workers: true };
    let calls = [
        ("work", work.boxed_local()),
        ("describe", door.call("Subscriptions/GetSubscription", describe).boxed_local()),
        ("receive", door.call("Subscriptions/Receive", on_queue!(ReceiveRequest {})).boxed_local()),
        ("peek", door.call("Subscriptions/Peek", on_queue!(PeekRequest {})).boxed_local()),
        ("purge", door.call("Subscriptions/PurgeSubscription", on_queue!(PurgeSubscriptionRequest {})).boxed_local()),
        ("publish", cluster.publish(broker, "second", None).map(|offset| offset.map(drop)).boxed_local()),
        ("fetch", door.call("Messages/Fetch", fetch).boxed_local()),
        ("offload", door.call("Topics/OffloadTopic", v1::OffloadTopicRequest { name: TOPIC.into() }).boxed_local()),
        ("seek", door.call("Groups/SeekGroup", seek).boxed_local()),
        ("commit", door.call("Groups/CommitOffsets", commit).boxed_local()),
    ];
    let answers = futures::future::join_all(calls.map(|(what, call)| call.map(move |answer| (what, answer)))).await;
    let is_gone = |code| matches!(code, ErrorCode::TopicNotFound | ErrorCode::SubscriptionNotFound);
    let misled: Vec<_> = answers.iter().filter(|(_, it)| it.as_ref().is_err_and(|error| is_gone(error.code))).collect();
    ensure!(misled.is_empty(), "{misled:?}");
    Ok(())
}

pub(super) async fn name_that_has_passed_on_is_never_said_to_be_gone(cluster: &Cluster) -> Result<()> {
    with_first_message(cluster).await?;
    create_queue(&Door::of(&cluster.env, &*cluster.owner()?)).await?;
    // The broker catches up during the calls, or only after them.
    for (replaces_topic, lag) in [(false, 2), (false, 10), (true, 2), (true, 10)] {
        cluster.until_healthy().await?;
        let owner = cluster.owner()?;
        let behind = cluster.all(Role::Broker).into_iter().find(|it| it.host != owner.host).context("one broker")?;
        let (door, unaware) = (Door::of(&cluster.env, &owner), cluster.cut_from_metadata(&behind, Cut::Hold));
        if replaces_topic {
            door.call::<()>("Topics/DeleteTopic", v1::DeleteTopicRequest { name: TOPIC.into(), erase: false }).await?;
            let create = v1::CreateTopicRequest { name: TOPIC.into(), ..Default::default() };
            door.call::<()>("Topics/CreateTopic", create).await?;
        } else {
            let delete = v1::DeleteSubscriptionRequest { topic: TOPIC.into(), name: QUEUE.into(), erase: false };
            door.call::<()>("Subscriptions/DeleteSubscription", delete).await?;
        }
        create_queue(&door).await?;
        join!(expect_found(cluster, &behind), unaware.lasting(lag * SECOND)).0?;
    }
    Ok(())
}

pub(super) async fn deposed_owner_gives_no_bound_that_leaves_a_message_out(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let old = cluster.owner()?;
    let door = Door::of(&cluster.env, &old);
    create_queue(&door).await?;
    cluster.insist("first", 0).await?;
    let request = on_queue!(PurgeSubscriptionRequest { dry_run: true });
    let preview = || door.call::<v1::PurgeSubscriptionResponse>("Subscriptions/PurgeSubscription", request.clone());
    ensure!(preview().await?.purged == 1);

    let _unaware = cluster.cut_from_metadata(&old, Cut::Hold);
    cluster.publish(&*successor_of(cluster, &old).await?, "second", None).await?;
    sleep(SECOND).await;
    let shown = preview().await.map(|it| it.purged).map_err(|error| error.code);
    ensure!(matches!(shown, Ok(2) | Err(ErrorCode::Unavailable)), "the dry run was answered with {shown:?}");
    Ok(())
}

pub(super) async fn deposed_owner_does_not_say_that_a_seek_skips_what_is_settled(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let old = cluster.owner()?;
    let door = Door::of(&cluster.env, &old);
    create_queue(&door).await?;
    cluster.insist("first", 0).await?;
    let request = on_queue!(SeekSubscriptionRequest { dry_run: true, offsets: [(0, 1)].into() });
    let preview = || door.call::<v1::SeekSubscriptionResponse>("Subscriptions/SeekSubscription", request.clone());
    ensure!(preview().await?.skipped == 1);

    let _unaware = cluster.cut_from_metadata(&old, Cut::Hold);
    let successor = Door::of(&cluster.env, &*successor_of(cluster, &old).await?);
    successor.call::<()>("Subscriptions/PurgeSubscription", on_queue!(PurgeSubscriptionRequest {})).await?;
    let shown = preview().await.map(|it| it.skipped).map_err(|error| error.code);
    ensure!(matches!(shown, Ok(0) | Err(ErrorCode::Unavailable)), "the dry run was answered with {shown:?}");
    Ok(())
}
