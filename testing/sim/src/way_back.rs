//! One more topic for a storm. It and its subscription are deleted and restored, while transactions publish to it and
//! acknowledge from it, and mirrors that keep being killed copy it. All its clients name their zones.
//!
//! In the end the topic has what was committed and nothing else, every message has been handled exactly once, and the
//! copy has the same messages at the same offsets.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use tidelog_client::{
    Actions, Client, ClientOptions, ConsumerOptions, ErrorCode, Message, Offset, RestoreOptions, SettingsChange,
    StoredMessage, SubscriptionChange, TransactorOptions, WorkerOptions,
};
use tidelog_mirror::{Metrics, Mirror, Selection, Source};
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, until};
use crate::node::Role;

const TOPIC: &str = "journal";
const QUEUE: &str = "booking";
const GROUP: &str = "auditors";
/// Gets a message for each that is acknowledged, in the same transaction.
const BOOKED: &str = "booked";
const PREFIX: &str = "copy-";
const COPY: &str = "copy-journal";

pub(crate) struct WayBack<'a> {
    cluster: &'a Cluster,
    client: Client,
    replicas: u32,
    /// Whether each body's transaction has committed, where that is known.
    outcomes: RefCell<BTreeMap<String, Option<bool>>>,
}

impl<'a> WayBack<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, replicas: u32) -> Result<Self> {
        let (dice, brokers) = (&cluster.dice, cluster.all(Role::Broker));
        let options = ClientOptions::default().zone(format!("zone{}", dice.between(0..=2)));
        let client = Client::connect_in(&cluster.env, brokers.iter().map(|it| it.address()), options).await?;
        let settings = SettingsChange {
            partitions: Some(dice.pick(&[1, 2])),
            replicas: Some(replicas),
            retention: Some(Duration::ZERO),
            segment_bytes: Some(dice.pick(&[4 << 10, 256 << 20])),
            ..SettingsChange::default()
        };
        for topic in [TOPIC, BOOKED, COPY] {
            client.create_topic(topic, settings).await?;
        }
        let terms = SubscriptionChange {
            visibility_timeout: Some(Duration::from_secs(2)),
            max_attempts: Some(1_000),
            ..Default::default()
        };
        client.queue(TOPIC, QUEUE)?.create(SubscriptionChange { backoff: Some(Duration::ZERO), ..terms }).await?;
        client.commit_offsets(GROUP, TOPIC, [(0, Offset(0))]).await?;
        cluster.metadata.sync().await?;
        Ok(Self { cluster, client, replicas, outcomes: RefCell::default() })
    }

    pub(crate) async fn run(&self, stop: &Cell<bool>) -> Result<()> {
        let storm = async {
            futures::join!(self.publish(stop), self.delete_and_restore(stop), self.mirror(stop));
            self.check().await
        };
        let booking = async {
            loop {
                // Whatever fails, another worker goes on.
                let ended = self.book().await;
                tracing::info!(?ended, "booking starts again");
                sleep(self.cluster.dice.millis(50..=300)).await;
            }
        };
        tokio::select! {
            biased;
            checked = storm => checked,
            () = booking => unreachable!("it never ends"),
        }
    }

    fn transactor_options() -> TransactorOptions {
        TransactorOptions::default().timeout(Duration::from_secs(3))
    }

    async fn publish(&self, stop: &Cell<bool>) {
        let dice = &self.cluster.dice;
        while !stop.get() {
            let first = self.outcomes.borrow().len();
            let (bodies, commits) =
                (Vec::from_iter((first..=first + dice.pick(&[0, 2])).map(|it| format!("{it:-<200}"))), !dice.one_in(4));
            let transacting = async {
                let mut transactor = self.client.transactor(Self::transactor_options()).await?;
                let mut transaction = transactor.begin().await?;
                transaction.publish(TOPIC, bodies.iter().cloned().map(Message::new)).await?;
                sleep(dice.millis(0..=100)).await;
                if commits { transaction.commit().await } else { transaction.abort().await }
            };
            let outcome = (transacting.await.is_ok() || !commits).then_some(commits);
            self.outcomes.borrow_mut().extend(bodies.into_iter().map(|body| (body, outcome)));
            sleep(dice.millis(0..=100)).await;
        }
    }

    async fn book(&self) -> Result<()> {
        let queue = self.client.queue(TOPIC, QUEUE)?;
        let (worker, mut transactor) =
            (queue.worker(WorkerOptions::default()).await?, self.client.transactor(Self::transactor_options()).await?);
        loop {
            let job = worker.next().await?;
            let mut transaction = transactor.begin().await?;
            let booking = Message::new(job.message.body.clone().unwrap_or_default());
            transaction.step(Actions::default().ack(&queue, &job).publish(BOOKED, [booking])).await?;
            sleep(self.cluster.dice.millis(0..=40)).await;
            transaction.commit().await?;
        }
    }

    async fn delete_and_restore(&self, stop: &Cell<bool>) {
        let (client, dice) = (&self.client, &self.cluster.dice);
        while !stop.get() {
            sleep(dice.millis(0..=2_500)).await;
            drop(if dice.one_in(2) {
                client.remove_topic(TOPIC, false).await
            } else {
                client.remove_subscription(TOPIC, QUEUE, false).await
            });
            sleep(dice.millis(0..=dice.pick(&[0, 300, 1_500]))).await;
            self.restore().await;
        }
    }

    /// A deletion that had no answer may still be on its way.
    async fn restore(&self) {
        drop(self.client.restore_topic(TOPIC, RestoreOptions::default()).await);
        drop(self.client.restore_subscription(TOPIC, QUEUE, RestoreOptions::default()).await);
    }

    async fn new_mirror(&self) -> tidelog_client::Result<Mirror> {
        let selection = Selection { topics: vec![TOPIC.parse()?], prefix: PREFIX.to_owned() };
        Mirror::new(
            &self.cluster.env,
            Source::tidelog(self.client.clone()),
            self.client.clone(),
            selection,
            Metrics::default(),
        )
        .await
    }

    /// Two at once, each of which is killed now and then.
    async fn mirror(&self, stop: &Cell<bool>) {
        let one = async || {
            while !stop.get() {
                drop(
                    timeout(self.cluster.dice.millis(100..=4_000), async { self.new_mirror().await?.run().await })
                        .await,
                );
                sleep(self.cluster.dice.millis(20..=500)).await;
            }
        };
        futures::join!(one(), one());
    }

    async fn read(&self, topic: &str) -> Result<Vec<StoredMessage>> {
        let (mut consumer, mut all) =
            (self.client.consumer(topic, ConsumerOptions::default().until_end(true)).await?, Vec::new());
        while let Some(stored) = consumer.next().await? {
            all.push(stored);
        }
        all.sort_by_key(|it| (it.partition, it.offset));
        Ok(all)
    }

    /// Whether the topic or its subscription has been erased, which it may be only where most of its bookies were full.
    async fn has_made_room(&self) -> bool {
        let catalog = self.cluster.metadata.catalog();
        let topic = catalog.kept_topics().find(|topic| topic.name == TOPIC);
        self.cluster.filled.borrow().iter().filter(|host| host.starts_with("bookie")).count()
            > self.replicas as usize / 2
            && topic.is_none_or(|topic| catalog.kept_subscriptions_of(topic.id).next().is_none())
    }

    async fn check(&self) -> Result<()> {
        let (client, queue) = (&self.client, self.client.queue(TOPIC, QUEUE)?);
        let is_worked_off = async || {
            self.restore().await;
            let is_open = client
                .transactions(None)
                .await
                .ok()?
                .transactions
                .iter()
                .flat_map(|it| &it.parts)
                .any(|it| [TOPIC, BOOKED].contains(&&*it.topic));
            let counts = queue.describe().await.ok()?.counts?;
            Some(!is_open && counts.ready + counts.in_flight + counts.delayed == 0)
        };
        let is_over = async || is_worked_off().await == Some(true) || self.has_made_room().await;
        if let Err(late) = until("all is restored and booked", is_over).await {
            let counts = queue.describe().await.map(|it| it.counts);
            return Err(late.context(format!("{counts:?}, {:?}", client.transactions(None).await)));
        }
        if self.has_made_room().await {
            return Ok(());
        }
        // The faults may not have ended yet.
        let (mut read, mut cut_over) = (Vec::new(), Ok(()));
        let read_all =
            async || futures::future::try_join_all([TOPIC, BOOKED, COPY].map(|topic| self.read(topic))).await;
        let cutting_over = until("the copy is cut over to", async || {
            let cut = async {
                let end = client.topic(TOPIC).await?.partitions[0].end.unwrap_or_default();
                client.commit_offsets(GROUP, TOPIC, [(0, Offset(end))]).await?;
                self.new_mirror().await?.cut_over().await.map(drop)
            };
            cut_over = cut.await;
            cut_over.is_ok()
                || cut_over.as_ref().is_err_and(|it| !it.code.is_transient() && it.code != ErrorCode::Conflict)
        });
        cutting_over.await.map_err(|late| late.context(format!("{cut_over:?}")))?;
        cut_over?;
        until("all is read", async || read_all().await.map(|all| read = all).is_ok()).await?;

        let bodies = |all: &[StoredMessage]| {
            let mut bodies = Vec::from_iter(
                all.iter()
                    .map(|it| String::from_utf8_lossy(it.message.body.as_deref().unwrap_or_default()).into_owned()),
            );
            bodies.sort();
            bodies
        };
        let (stored, booked) = (bodies(&read[0]), bodies(&read[1]));
        let distinct = BTreeSet::from_iter(&stored);
        ensure!(distinct.len() == stored.len(), "a message is stored twice");
        for (body, is_committed) in
            self.outcomes.borrow().iter().filter_map(|(body, outcome)| Some((body, (*outcome)?)))
        {
            ensure!(
                distinct.contains(body) == is_committed,
                "{body:.8} is stored: {}, and committed: {is_committed}",
                !is_committed
            );
        }
        ensure!(booked == stored, "{} messages are stored, and {} booked", stored.len(), booked.len());
        ensure!(
            read[2] == read[0],
            "the copy has {} messages, and differs from the {} of its source",
            read[2].len(),
            read[0].len()
        );
        let mut commits = Vec::new();
        until("the group is described", async || client.group(GROUP).await.map(|it| commits = it.partitions).is_ok())
            .await?;
        let committed = |topic| commits.iter().find(|it| it.topic == topic && it.partition == 0).map(|it| it.committed);
        ensure!(committed(COPY) == committed(TOPIC), "the group is at {commits:?}");
        Ok(())
    }
}
