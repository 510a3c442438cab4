//! One more topic for a storm, whose subscription waits for a few messages that are delayed for months. All the others
//! must go, and none of those.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Result, ensure};
use tidelog_proto::subscription::{Condition, Filter};
use tidelog_proto::wire::v1;
use tidelog_proto::{SettingsChange, SubscriptionChange, duration_to_wire};
use tokio::time::sleep;

use crate::cluster::{Cluster, until};

const TOPIC: &str = "reminders";
const QUEUE: &str = "later";
const DELAY: Duration = Duration::from_secs(100 * 24 * 3600);

pub(crate) struct Reminders<'a> {
    cluster: &'a Cluster,
    /// The offsets of those that are confirmed. Each has its own as its body.
    delayed: RefCell<Vec<u64>>,
    end: Cell<u64>,
}

impl<'a> Reminders<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, common: SettingsChange) -> Result<Self> {
        let by_age = SettingsChange { retention: Some(Duration::from_secs(1)), ..common };
        let settings = cluster.dice.pick(&[by_age, SettingsChange { drop_settled: Some(true), ..common }]);
        cluster.client.create_topic(TOPIC, settings).await?;
        // Only the delayed messages have a key.
        let filter = Some(Filter { key: Some(Condition::default()), ..Filter::default() });
        cluster.client.queue(TOPIC, QUEUE)?.create(SubscriptionChange { filter, ..Default::default() }).await?;
        cluster.metadata.sync().await?;
        Ok(Self { cluster, delayed: RefCell::default(), end: Cell::new(0) })
    }

    pub(crate) async fn run(&self, stop: &Cell<bool>) -> Result<()> {
        let (cluster, one_in) = (self.cluster, self.cluster.dice.pick(&[2, 20]));
        while !stop.get() {
            let (offset, is_delayed) = (self.end.get(), cluster.dice.one_in(one_in));
            let message = v1::Message {
                key: is_delayed.then(|| "k".into()),
                body: Some(offset.to_string().into()),
                delay: is_delayed.then(|| duration_to_wire(DELAY)),
                ..Default::default()
            };
            ensure!(cluster.insist_on(TOPIC, message, offset as u32).await? == offset);
            self.delayed.borrow_mut().extend(is_delayed.then_some(offset));
            self.end.set(offset + 1);
            sleep(cluster.dice.millis(20..=200)).await;
        }
        Ok(())
    }

    pub(crate) async fn check(&self) -> Result<()> {
        let (cluster, queue) = (self.cluster, self.cluster.client.queue(TOPIC, QUEUE)?);
        let is_cut = async || cluster.first_partition(TOPIC).is_ok_and(|it| it.base().0 == self.end.get());
        until("only the reminders are kept", is_cut).await?;
        let mut kept = Vec::new();
        until("the reminders are shown", async || queue.peek(1_000).await.map(|peeked| kept = peeked).is_ok()).await?;
        let mut kept: Vec<_> = kept.into_iter().filter_map(|it| it.message).map(|it| (it.offset, it.body)).collect();
        kept.sort();
        let delayed = self.delayed.take();
        ensure!(
            delayed.iter().map(|it| (*it, Some(it.to_string().into()))).eq(kept.clone()),
            "{kept:?} of {delayed:?}"
        );
        Ok(())
    }
}
