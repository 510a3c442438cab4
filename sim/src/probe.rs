//! Single calls for scripted scenarios, where it matters which broker is asked and nothing may be retried unseen.

use std::time::Duration;

use anyhow::{Result, ensure};
use tidelog_client::ConsumerOptions;
use tidelog_env::rpc;
use tidelog_proto::Error;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::messages_client::MessagesClient;

use crate::cluster::{Cluster, TOPIC, until};
use crate::node::{Node, Role};

/// Longer than any broker takes to give up by itself.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

const PRODUCER: u64 = 7;

impl Cluster {
    /// Publishes one message through `broker`, idempotently if it has a `sequence`, and returns its offset.
    pub(crate) async fn publish(&self, broker: &Node, body: &str, sequence: Option<u32>) -> Result<u64, Error> {
        let channel = rpc::channel(&self.env, &broker.address()).expect("a node has an address");
        let request = v1::PublishRequest {
            topic: TOPIC.to_owned(),
            messages: vec![v1::Message { body: Some(body.to_owned().into()), ..Default::default() }],
            producer: sequence.map(|sequence| v1::Producer { id: PRODUCER, sequence }),
            ..Default::default()
        };
        let answer = tokio::time::timeout(CALL_TIMEOUT, MessagesClient::new(channel).publish(request)).await;
        let answer =
            answer.map_err(|_| Error::outcome_unknown("no answer"))?.map_err(|status| Error::from_write(&status))?;
        Ok(answer.into_inner().results[0].offset.expect("a confirmed message has an offset"))
    }

    /// Publishes idempotently through any broker that is ready, again and again until it is confirmed.
    pub(crate) async fn insist(&self, body: &str, sequence: u32) -> Result<u64> {
        let mut outcome = Err(Error::unavailable("no broker is ready"));
        let confirmed = until("a publish is confirmed", async || {
            let broker = self.dice.pick(&self.all(Role::Broker));
            if broker.is_ready() {
                outcome = self.publish(&broker, body, Some(sequence)).await;
            }
            outcome.as_ref().err().is_none_or(|error| !error.code.is_transient())
        });
        drop(confirmed.await);
        Ok(outcome?)
    }

    /// Publishes `count` messages of `size_bytes`, one after the other, to an empty topic, and returns their bodies.
    pub(crate) async fn fill(&self, count: u32, size_bytes: usize) -> Result<Vec<String>> {
        let bodies: Vec<_> = (0..count).map(|number| format!("{number:-<size_bytes$}")).collect();
        for (sequence, body) in (0..).zip(&bodies) {
            ensure!(self.insist(body, sequence).await? == u64::from(sequence), "message {sequence} got another offset");
        }
        Ok(bodies)
    }

    /// Fails unless the topic holds exactly these bodies.
    pub(crate) async fn expect_log(&self, expected: &[impl AsRef<str>]) -> Result<()> {
        let mut consumer = self.client.consumer(TOPIC, ConsumerOptions::default().until_end(true)).await?;
        let mut log = Vec::new();
        while let Some(stored) = consumer.next().await? {
            log.push(String::from_utf8(stored.message.body.unwrap_or_default().into())?);
        }
        let brief = |body: &str| body.trim_end_matches('-').to_owned();
        let same = log.iter().map(String::as_str).eq(expected.iter().map(AsRef::as_ref));
        ensure!(same, "the log holds {:?}", log.iter().map(|body| brief(body)).collect::<Vec<_>>());
        Ok(())
    }
}
