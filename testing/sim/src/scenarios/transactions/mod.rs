//! Transactions, in the moments that have gone wrong in other brokers.

pub(super) mod ending;
pub(super) mod offsets;
pub(super) mod reading;

use std::time::Duration;

use anyhow::{Result, ensure};
use tidelog_checker::Log;
use tidelog_client::{Message, SettingsChange, Transactor, TransactorOptions};

use crate::cluster::{Cluster, TOPIC, until};
use crate::kafka::{KafkaTransactor, Protocol};

const FIRST: Log = Log { topic: TOPIC, partition: 0 };
const NAME: &str = "checkout";

/// No script waits for it.
const TIMEOUT: Duration = Duration::from_secs(3600);

async fn transactor(cluster: &Cluster) -> Result<Transactor> {
    Ok(cluster.client.transactor(TransactorOptions::default().name(NAME).timeout(TIMEOUT)).await?)
}

async fn kafka_transactor(cluster: &Cluster, protocol: Protocol) -> Result<KafkaTransactor<'_>> {
    let mut producer = KafkaTransactor::new(cluster, NAME, protocol);
    producer.init(TIMEOUT).await?;
    Ok(producer)
}

/// Creates a topic of one partition with one message.
async fn one_input(cluster: &Cluster, topic: &'static str) -> Result<Log> {
    cluster.client.create_topic(topic, SettingsChange::default()).await?;
    cluster.insist_on(topic, Message::new("input").into(), 0).await?;
    Ok(Log { topic, partition: 0 })
}

/// Fails unless the topic holds exactly these bodies once every transaction has ended, and holds no reader up.
async fn expect_in_the_end(cluster: &Cluster, expected: &[&str]) -> Result<()> {
    until("every transaction has ended", async || {
        cluster.client.transactions(None).await.is_ok_and(|it| it.total == 0)
    })
    .await?;
    let partitions = cluster.client.topic(TOPIC).await?.partitions;
    ensure!(partitions.iter().all(|it| it.end.is_some() && it.holdup.is_none()), "{partitions:?}");
    cluster.expect_log(expected).await
}
