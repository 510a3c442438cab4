//! A keyed topic that may grow while it is written. Message `n` has the body `n` and the key `n % KEYS`.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join;
use tidelog_client::{Message, ProducerOptions, SettingsChange};
use tokio::time::sleep;

use crate::cluster::{Cluster, until};

pub(crate) const KEYS: u64 = 12;

pub(crate) struct Numbered<'a> {
    cluster: &'a Cluster,
    topic: &'static str,
}

impl<'a> Numbered<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, topic: &'static str, replicas: u32) -> Result<Self> {
        let settings = SettingsChange {
            partitions: Some(cluster.dice.pick(&[1, 2, 3])),
            replicas: Some(replicas),
            retention: Some(Duration::ZERO),
            ..SettingsChange::default()
        };
        cluster.client.create_topic(topic, settings).await?;
        Ok(Self { cluster, topic })
    }

    /// Publishes until `is_over`, and returns how many messages there are.
    pub(crate) async fn write(&self, is_over: &Cell<bool>) -> Result<u64> {
        Ok(try_join(self.publish(is_over), self.grow(is_over)).await?.0)
    }

    async fn publish(&self, is_over: &Cell<bool>) -> Result<u64> {
        let options = ProducerOptions::default().delivery_timeout(Duration::from_secs(600));
        let mut opened = None;
        until("a producer opens", async || {
            opened.insert(self.cluster.client.producer(self.topic, options).await).is_ok()
        })
        .await?;
        let (producer, mut count) = (opened.expect("it was tried")?, 0);
        while !is_over.get() {
            for _ in 0..self.cluster.dice.between(1..=6) {
                producer.send(Message::new(count.to_string()).with_key((count % KEYS).to_string())).await?;
                count += 1;
            }
            sleep(self.cluster.dice.millis(20..=300)).await;
        }
        producer.flush().await?;
        Ok(count)
    }

    async fn grow(&self, is_over: &Cell<bool>) -> Result<()> {
        let mut partitions = 3;
        while partitions < 7 && !self.cluster.dice.one_in(3) {
            sleep(self.cluster.dice.millis(500..=5000)).await;
            partitions += self.cluster.dice.between(1..=2) as u32;
            let change = SettingsChange { partitions: Some(partitions), ..SettingsChange::default() };
            if !is_over.get() {
                let grown = self.cluster.client.update_topic(self.topic, change).await.map(drop);
                tracing::info!(partitions, ?grown, self.topic, "a topic grows");
            }
        }
        Ok(())
    }
}
