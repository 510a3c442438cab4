//! The SQS door under load: a standard or a FIFO queue with a dead-letter queue, whose letters are moved back.

mod clients;
mod history;
mod operator;
pub(crate) mod wire;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tidelog_proto::SettingsChange;
use tidelog_proto::wire::v1;
use tokio::time::{sleep, timeout};

use self::history::{History, Side};
use self::wire::{Outcome, Refusal};
use crate::cluster::Cluster;
use crate::door::Door;
use crate::node::Role;

/// Longer than a receive waits, and shorter than a broker tries. So a request may be carried out after its retry.
const CALL_TIMEOUT: Duration = Duration::from_secs(4);

const RETRY_PAUSE: Duration = Duration::from_millis(100);

const SENDERS: u64 = 2;

pub(crate) struct SqsLoad<'a> {
    cluster: &'a Cluster,
    key: v1::GetAccessKeyResponse,
    is_fifo: bool,
    history: RefCell<History>,
    /// Once set, receivers delete all that they get.
    is_calm: Cell<bool>,
}

impl<'a> SqsLoad<'a> {
    pub(crate) async fn create(cluster: &'a Cluster) -> Result<Self> {
        let (dice, door) = (&cluster.dice, Door::of(&cluster.env, &cluster.all(Role::Broker)[0]));
        let (key, is_fifo) = (door.call("Tokens/GetAccessKey", v1::GetAccessKeyRequest {}).await?, dice.one_in(2));
        let load = Self { cluster, key, is_fifo, history: RefCell::default(), is_calm: Cell::new(false) };
        let policy = json!({
            "deadLetterTargetArn": wire::arn(load.name(Side::DeadLetters)),
            "maxReceiveCount": dice.pick(&[1, 2, 3]),
        });
        for (side, policy) in [(Side::DeadLetters, String::new()), (Side::Work, policy.to_string())] {
            // A queue makes a topic of one partition, unless it finds one.
            if dice.one_in(3) {
                let settings = SettingsChange { partitions: Some(dice.pick(&[2, 3])), ..SettingsChange::default() };
                cluster.client.create_topic(load.name(side), settings).await?;
            }
            let mut attributes = json!({ "VisibilityTimeout": "1", "RedrivePolicy": policy });
            if is_fifo {
                attributes["FifoQueue"] = "true".into();
            }
            let parameters = json!({ "QueueName": load.name(side), "Attributes": attributes });
            tracing::info!(%parameters, "an SQS queue is created");
            load.insist("CreateQueue", &parameters).await?;
        }
        Ok(load)
    }

    /// Sends until `is_over`, and ends once all of it has been deleted.
    pub(crate) async fn run(&self, is_over: &Cell<bool>) -> Result<()> {
        let receivers = try_join_all((0..self.cluster.dice.between(2..=3)).map(|_| self.receive_and_work()));
        let traffic = async {
            let senders = try_join_all((0..SENDERS).map(|sender| self.send(sender, is_over)));
            futures::try_join!(senders, self.operate(is_over))?;
            self.is_calm.set(true);
            let counts = self.drain().await?;
            tracing::info!(?counts, "the SQS queues are empty");
            self.history.borrow().check_end(counts.acked)
        };
        tokio::select! {
            biased;
            Err(error) = receivers => Err(error),
            outcome = traffic => outcome,
        }
    }

    fn name(&self, side: Side) -> &'static str {
        match (side, self.is_fifo) {
            (Side::Work, false) => "work",
            (Side::Work, true) => "work.fifo",
            (Side::DeadLetters, false) => "work-dead",
            (Side::DeadLetters, true) => "work-dead.fifo",
        }
    }

    /// One try at any broker. `None` if an SDK would try again.
    async fn try_once(&self, action: &str, parameters: &Value) -> Option<Outcome> {
        let address = self.cluster.dice.pick(&self.cluster.all(Role::Broker)).outsiders_address();
        let call = wire::call(&self.cluster.env, (&address, &self.key), action, parameters);
        let answer = timeout(CALL_TIMEOUT, call).await.context("no answer").flatten();
        tracing::debug!(address, action, %parameters, ?answer);
        let outcome = answer.ok().filter(|it| !it.as_ref().is_err_and(|refusal| refusal.is_transient));
        if outcome.is_none() {
            sleep(RETRY_PAUSE).await;
        }
        outcome
    }

    /// Tries until the request succeeds.
    async fn insist(&self, action: &str, parameters: &Value) -> Result<Value> {
        loop {
            match self.try_once(action, parameters).await {
                Some(Ok(result)) => return Ok(result),
                Some(Err(refusal)) => bail!("an SDK would give up on {action}: {refusal:?}"),
                None => {}
            }
        }
    }

    /// One try of a batch or a single request. Returns the result of each entry that has one. An entry may be refused for
    /// good only with an `excuse`.
    async fn try_entries(&self, action: &str, entries: &[Value], excuse: Option<&str>) -> Result<Vec<Option<Value>>> {
        let (action, parameters) = wire::request(action, self.name(Side::Work), entries, self.cluster.dice.one_in(2));
        let outcomes = match self.try_once(&action, &parameters).await {
            Some(Ok(result)) => wire::outcomes(&action, result, entries.len())?,
            Some(Err(refusal)) => vec![Err(refusal); entries.len()],
            None => return Ok(vec![None; entries.len()]),
        };
        outcomes.iter().filter_map(|it| it.as_ref().err()).try_for_each(|refusal| bear(&action, refusal, excuse))?;
        Ok(outcomes.into_iter().map(Result::ok).collect())
    }
}

/// Fails on a refusal that ends a client, unless its message has the `excuse`.
fn bear(action: &str, refusal: &Refusal, excuse: Option<&str>) -> Result<()> {
    let is_excused = excuse.is_some_and(|excuse| refusal.message.contains(excuse));
    ensure!(refusal.is_transient || is_excused, "an SDK would give up on {action}: {refusal:?}");
    Ok(())
}
