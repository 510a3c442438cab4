//! A group on a keyed topic that may grow, with members of both kinds that come, go and hang.

mod history;
mod members;

use std::cell::Cell;

use anyhow::{Result, ensure};
use futures::future::try_join_all;

use self::history::History;
use crate::cluster::{Cluster, until};
use crate::numbered::{KEYS, Numbered};

const TOPIC: &str = "shared";
const GROUP: &str = "readers";

pub(crate) struct GroupLoad<'a> {
    cluster: &'a Cluster,
    topic: Numbered<'a>,
    history: History,
    /// Once set, members behave.
    is_calm: Cell<bool>,
}

impl<'a> GroupLoad<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, replicas: u32) -> Result<Self> {
        let topic = Numbered::create(cluster, TOPIC, replicas).await?;
        Ok(Self { cluster, topic, history: History::default(), is_calm: Cell::new(false) })
    }

    /// Publishes until `is_over`, and ends once the group has committed all of it.
    pub(crate) async fn run(&self, is_over: &Cell<bool>) -> Result<()> {
        let members = try_join_all((0..self.cluster.dice.between(2..=3)).map(|_| self.member_after_member()));
        let traffic = async {
            let published = self.topic.write(is_over).await?;
            self.is_calm.set(true);
            self.check_end(published).await
        };
        tokio::select! {
            biased;
            Err(error) = members => Err(error),
            outcome = traffic => outcome,
        }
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
