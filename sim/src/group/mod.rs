//! A group on a keyed topic that may grow, with members of both kinds that come, go and hang.

mod history;
mod members;

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::{try_join, try_join_all};
use tidelog_client::{Message, ProducerOptions, SettingsChange};
use tokio::time::sleep;

use self::history::History;
use crate::cluster::{Cluster, until};

const TOPIC: &str = "shared";
const GROUP: &str = "readers";
const KEYS: u64 = 12;

pub(crate) struct GroupLoad<'a> {
    cluster: &'a Cluster,
    history: History,
    /// Once set, members behave.
    is_calm: Cell<bool>,
}

impl<'a> GroupLoad<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, replicas: u32) -> Result<Self> {
        let settings = SettingsChange {
            partitions: Some(cluster.dice.pick(&[1, 2, 3])),
            replicas: Some(replicas),
            retention: Some(Duration::ZERO),
            ..SettingsChange::default()
        };
        cluster.client.create_topic(TOPIC, settings).await?;
        Ok(Self { cluster, history: History::default(), is_calm: Cell::new(false) })
    }

    /// Publishes until `is_over`, and ends once the group has committed all of it.
    pub(crate) async fn run(&self, is_over: &Cell<bool>) -> Result<()> {
        let members = try_join_all((0..self.cluster.dice.between(2..=3)).map(|_| self.member_after_member()));
        let traffic = async {
            let (published, ()) = try_join(self.publish(is_over), self.grow(is_over)).await?;
            self.is_calm.set(true);
            self.check_end(published).await
        };
        tokio::select! {
            biased;
            Err(error) = members => Err(error),
            outcome = traffic => outcome,
        }
    }

    /// Message `n` has the key `n % KEYS`. Returns how many there are.
    async fn publish(&self, is_over: &Cell<bool>) -> Result<u64> {
        let options = ProducerOptions::default().delivery_timeout(Duration::from_secs(600));
        let mut opened = None;
        until("a producer opens", async || opened.insert(self.cluster.client.producer(TOPIC, options).await).is_ok())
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
                let grown = self.cluster.client.update_topic(TOPIC, change).await.map(drop);
                tracing::info!(partitions, ?grown, "the group's topic grows");
            }
        }
        Ok(())
    }

    async fn check_end(&self, published: u64) -> Result<()> {
        let mut described = None;
        let has_no_lag = async || {
            described = self.cluster.client.group(GROUP).await.ok();
            let mut partitions = described.iter().flat_map(|group| &group.partitions);
            partitions.all(|partition| partition.lag == Some(0)) && described.is_some()
        };
        until("the group has committed everything", has_no_lag).await?;
        let handled = self.history.handled();
        ensure!(handled == published, "the group has committed everything, and handled {handled} of {published}");
        Ok(())
    }
}
