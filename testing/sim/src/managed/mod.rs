//! A queue that an operator meddles with all through a storm, while it is published to and worked.
//!
//! It goes in rounds. Each creates a topic and a subscription, runs for some seconds, is worked until it is empty, has
//! every message accounted for, and deletes the topic.

mod accounts;
mod operator;
mod worker;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join;
use tidelog_proto::subscription::Mode;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, SettingsChange, SubscriptionChange};
use tokio::time::{Instant, sleep};

use self::accounts::Accounts;
use crate::cluster::{Cluster, until};
use crate::door::{Door, Wire};
use crate::node::Role;

const SUBSCRIPTION: &str = "meddled";
const KEYS: u64 = 7;

pub(crate) async fn run(cluster: &Cluster, replicas: u32, is_over: &Cell<bool>) -> Result<()> {
    let doors = Vec::from_iter(cluster.all(Role::Broker).iter().map(|broker| Door::of(&cluster.env, broker)));
    let mut topic = "managed".to_owned();
    for number in 0.. {
        let (dead_letters, accounts, is_calm) = (format!("dead-{number}"), RefCell::default(), Cell::new(false));
        let round = Round { cluster, doors: &doors, topic: topic.clone(), dead_letters, accounts, is_calm };
        round.play(replicas).await.with_context(|| format!("round {number} of the managed queue"))?;
        let bystander = round.open_stream(1).await;
        let request = v1::DeleteTopicRequest { name: topic.clone(), erase: cluster.dice.one_in(2) };
        let deleted = round.door().call("Topics/DeleteTopic", request).await;
        // A deletion without an answer may still be on its way, and would take the next topic of that name.
        if !deleted.is_ok_and(|v1::DeleteTopicResponse { .. }| true) {
            topic = format!("managed-{number}");
        } else if let Ok(bystander) = bystander {
            bystander.check_end().await?;
        }
        if is_over.get() {
            break;
        }
    }
    Ok(())
}

struct Round<'a> {
    cluster: &'a Cluster,
    doors: &'a [Door],
    topic: String,
    /// Not the default one, so every letter stays there for the accounts.
    dead_letters: String,
    accounts: RefCell<Accounts>,
    /// Once set, the worker acks all that it gets.
    is_calm: Cell<bool>,
}

impl Round<'_> {
    async fn play(&self, replicas: u32) -> Result<()> {
        self.create(replicas).await?;
        let (dice, has_ended) = (&self.cluster.dice, Cell::new(false));
        let meddle = async {
            self.meddle(Instant::now() + dice.millis(2_000..=6_000)).await?;
            has_ended.set(true);
            self.alter(SubscriptionChange { max_length: Some(0), ..SubscriptionChange::default() }).await
        };
        let traffic = async {
            try_join(self.publish(&has_ended), meddle).await?;
            self.is_calm.set(true);
            self.drain().await
        };
        let counts = tokio::select! {
            biased;
            Err(error) = self.work() => Err(error),
            outcome = traffic => outcome,
        }?;
        let unanswered = self.accounts.borrow().being_acked;
        unanswered.into_iter().for_each(|number| self.accounts.borrow_mut().note_ack(number, None));
        let letters = self.letters().await?;
        self.accounts.borrow().balance(&letters, counts)?;
        self.check_operator().await
    }

    async fn create(&self, replicas: u32) -> Result<()> {
        let dice = &self.cluster.dice;
        let kept = SettingsChange { replicas: Some(replicas), retention: Some(Duration::ZERO), ..Default::default() };
        let own =
            SettingsChange { partitions: Some(dice.pick(&[1, 2, 3])), drop_settled: Some(dice.one_in(3)), ..kept };
        for (name, settings) in [(self.dead_letters.clone(), kept), (self.topic.clone(), own)] {
            let request = v1::CreateTopicRequest { name, settings: Some(settings.into()) };
            let _: v1::CreateTopicResponse = self.insist("Topics/CreateTopic", request).await?;
        }
        let settings = SubscriptionChange {
            mode: Some(dice.pick(&[Mode::Shared, Mode::Fifo])),
            max_attempts: Some(3),
            backoff: Some(Duration::from_millis(20)),
            visibility_timeout: Some(Duration::from_secs(2)),
            dead_letter_topic: Some(self.dead_letters.clone()),
            dead_letter_overflowed: Some(true),
            ..SubscriptionChange::default()
        };
        let (topic, name) = self.names();
        let request = v1::CreateSubscriptionRequest { topic, name, settings: Some(settings.into()) };
        let _: v1::CreateSubscriptionResponse = self.insist("Subscriptions/CreateSubscription", request).await?;
        Ok(())
    }

    /// Message `n` has the body and the id `n`. It is sent until it is confirmed, however long the queue is full.
    async fn publish(&self, has_ended: &Cell<bool>) -> Result<()> {
        while !has_ended.get() {
            let numbers = self.accounts.borrow_mut().note_sent(self.cluster.dice.between(1..=3));
            let message = |number: u64| v1::Message {
                key: Some((number % KEYS).to_string().into()),
                body: Some(number.to_string().into()),
                id: Some(number.to_string()),
                headers: vec![v1::Header { name: "kind".into(), value: Some("job".into()) }],
                ..Default::default()
            };
            let messages = numbers.clone().map(message).collect();
            let request = v1::PublishRequest { topic: self.topic.clone(), messages, ..Default::default() };
            let results = loop {
                match self.insist("Messages/Publish", request.clone()).await {
                    Ok(v1::PublishResponse { results }) if results.iter().all(|it| it.error.is_none()) => {
                        break results;
                    }
                    Err(error) if error.code != ErrorCode::SubscriptionFull => return Err(error.into()),
                    _ => sleep(Duration::from_millis(100)).await,
                }
            };
            for (number, result) in numbers.zip(results) {
                self.accounts.borrow_mut().note_stored(number, (result.partition, result.offset()));
            }
            sleep(self.cluster.dice.millis(20..=200)).await;
        }
        Ok(())
    }

    /// Redrives until nothing is left in the queue or among its dead letters.
    async fn drain(&self) -> Result<v1::Counts> {
        let mut counts = Err(Error::unavailable("not asked yet"));
        let is_empty = async || {
            sleep(Duration::from_millis(200)).await;
            let (topic, name) = self.names();
            let described = self
                .insist("Subscriptions/GetSubscription", v1::GetSubscriptionRequest { topic, name, with_workers: true })
                .await;
            counts = described
                .map(|it: v1::GetSubscriptionResponse| it.subscription.and_then(|it| it.counts).unwrap_or_default());
            if counts.as_ref().is_ok_and(|counts| counts.dead_lettered > 0) {
                drop(self.redrive(false, String::new()).await);
            }
            // A count is of each partition at another moment, so only a second one that is the same proves anything.
            counts
                .as_ref()
                .is_ok_and(|it| it.backlog + it.dead_lettered == 0 && self.accounts.borrow_mut().is_steady(*it))
        };
        until("the managed queue is empty", is_empty).await.with_context(|| format!("{counts:?}"))?;
        Ok(counts?)
    }

    /// The number of the message in each dead letter that there has ever been.
    async fn letters(&self) -> Result<Vec<u64>> {
        let letters = self.cluster.read_all(&self.dead_letters).await?;
        let numbers = letters.iter().map(|it| accounts::number_of(it.body.as_deref())).collect::<Result<Vec<_>>>()?;
        ensure!(numbers.iter().all(|number| *number < self.accounts.borrow().sent()), "a letter was never published");
        Ok(numbers)
    }

    fn names(&self) -> (String, String) {
        (self.topic.clone(), SUBSCRIPTION.to_owned())
    }

    fn door(&self) -> Door {
        self.cluster.dice.pick(self.doors)
    }

    /// Repeats a call through any broker until it gets a final answer.
    async fn insist<Answer: Wire>(&self, method: &str, request: impl Wire) -> Result<Answer, Error> {
        self.insist_on(async |door| door.call(method, request.clone()).await).await
    }

    async fn insist_on<T>(&self, call: impl AsyncFn(Door) -> Result<T, Error>) -> Result<T, Error> {
        // A disk's passing read error looks like damage, and a bookie that is being decommissioned does not count.
        let may_pass = |it: &Error| {
            it.code.is_transient() || matches!(it.code, ErrorCode::DataDamaged | ErrorCode::NotEnoughBookies)
        };
        let mut outcome = Err(Error::unavailable("not asked yet"));
        let is_answered = async || {
            outcome = call(self.door()).await;
            !outcome.as_ref().is_err_and(may_pass)
        };
        drop(until("a call is answered", is_answered).await);
        outcome
    }
}
