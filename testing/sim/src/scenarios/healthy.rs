//! A long time without any fault, so that every periodic timer fires, and every timeout passes, while all is well.
//!
//! The longest that are fixed take ten minutes: the bucket's sweep, the roll of a queue's log, the loss of a bookie, and
//! the end of an idle Kafka connection. Those that a topic sets, such as retention, are set short.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join4;
use tidelog_client::subscription::Mode;
use tidelog_client::{
    ConsumerOptions, GroupOptions, Message, Outcome, ProducerOptions, SettingsChange, SubscriptionChange, WorkerOptions,
};
use tidelog_metadata::{Catalog, NodeRole};
use tokio::time::{Instant, sleep, timeout};

use super::SECOND;
use crate::cluster::{Cluster, TOPIC};
use crate::kafka::KafkaLoad;
use crate::node::Shape;

pub(super) const SHAPE: Shape = Shape { brokers: 2, has_store: true, tail_cache_bytes: 1 << 20, ..Shape::USUAL };

const LENGTH: Duration = Duration::from_secs(11 * 60);

pub(super) async fn nothing_moves_or_repeats_while_every_timer_fires(cluster: &Cluster) -> Result<()> {
    let (segment_age, retention) = (Some(30 * SECOND), Some(120 * SECOND));
    cluster.create_topic(SettingsChange { partitions: Some(2), segment_age, retention, ..Default::default() }).await?;
    cluster.client.create_topic("idle", SettingsChange::default()).await?;
    let (kafka, is_over) = (KafkaLoad::create(cluster, 3, 2 * SECOND).await?, Cell::new(false));
    let watch = async {
        sleep(20 * SECOND).await;
        let (before, assignments) = (standing(cluster, &*cluster.metadata.sync().await?).await?, kafka.assignments());
        let (mut catalogs, stop_at) = (cluster.metadata.watch(), Instant::now() + LENGTH - 30 * SECOND);
        while Instant::now() < stop_at {
            sleep(SECOND).await;
            let catalog = catalogs.borrow_and_update().clone();
            let now = standing(cluster, &catalog).await?;
            ensure!(now == before, "the cluster was {before:#?}, and is {now:#?}");
        }
        ensure!(assignments >= 2 && kafka.assignments() == assignments, "Kafka's members were assigned again");
        ensure!(cluster.partition()?.start.0 > 0, "retention has removed nothing");
        is_over.set(true);
        Ok(())
    };
    try_join4(
        watch,
        kafka.run(&is_over, [None, Some(5 * SECOND)]),
        use_topic(cluster, TOPIC, 5 * SECOND),
        use_topic(cluster, "idle", LENGTH),
    )
    .await?;
    let problems = cluster.client.cluster().await?.problems;
    ensure!(problems.is_empty(), "{problems:?}");
    Ok(())
}

/// All that only a fault or an operator should change.
async fn standing(cluster: &Cluster, catalog: &Catalog) -> Result<BTreeMap<&'static str, String>> {
    let status = cluster.metadata.status().await?;
    let nodes = catalog.nodes(NodeRole::Broker).chain(catalog.nodes(NodeRole::Bookie));
    let members = catalog.members().map(|member| (member.key, member.attachment, member.assignment));
    Ok(BTreeMap::from([
        ("metadata", format!("{:?}", Vec::from_iter(status.members.iter().map(|it| (it.id, it.leader, it.up))))),
        ("nodes", format!("{:?}", Vec::from_iter(nodes.map(|it| (it.id, it.up, it.lost, it.takes_work()))))),
        ("owners", format!("{:?}", Vec::from_iter(catalog.partitions().map(|it| (it.id, it.owner, it.epoch))))),
        ("members", format!("{:?}", Vec::from_iter(members))),
        ("subscriptions", format!("{:?}", Vec::from_iter(catalog.subscriptions()))),
    ]))
}

/// One producer, consumer, member and worker stay connected throughout, and each gets every message once and promptly.
async fn use_topic(cluster: &Cluster, topic: &str, pause: Duration) -> Result<()> {
    let (client, queue) = (&cluster.client, cluster.client.queue(topic, "workers")?);
    queue.create(SubscriptionChange { mode: Some(Mode::KeyShared), ..SubscriptionChange::default() }).await?;
    let producer = client.producer(topic, ProducerOptions::default()).await?;
    let mut consumer = client.consumer(topic, ConsumerOptions::default()).await?;
    let mut member = client.join(topic, [topic], GroupOptions::default()).await?;
    let worker = queue.worker(WorkerOptions::default()).await?;
    for number in 0..LENGTH.as_secs() / pause.as_secs() {
        let name = number.to_string();
        let send = async {
            sleep(pause).await;
            producer.send(Message::new("").with_key(name.clone()).with_id(&name)).await?.await
        };
        let all = try_join4(send, consumer.next(), member.next(), worker.next());
        let (_, consumed, received, job) = timeout(pause + 2 * SECOND, all).await.context("a message is late")??;
        let ids =
            [consumed.and_then(|it| it.message.id), received.and_then(|it| it.message.id), job.message.id.clone()];
        ensure!(ids.iter().all(|id| id.as_ref() == Some(&name)) && job.attempt == 1, "{topic} gave {ids:?} for {name}");
        worker.settle(&job, Outcome::Ack);
    }
    ensure!(worker.close().await? == 0, "an ack came too late");
    Ok(member.leave().await?)
}
