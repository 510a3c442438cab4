//! Single calls for scripted scenarios, where it matters which broker is asked and nothing may be retried unseen.

use std::time::Duration;

use anyhow::{Result, ensure};
use tidelog_client::ConsumerOptions;
use tidelog_env::rpc;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::fetch_request::From;
use tidelog_proto::wire::v1::messages_client::MessagesClient;
use tidelog_proto::{Error, ErrorCode, Message};

use crate::cluster::{Cluster, TOPIC, until};
use crate::node::{Node, Role};

/// Longer than any broker takes to give up by itself.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

const PRODUCER: u64 = 7;

impl Cluster {
    /// Publishes one message through `broker`, idempotently if it has a `sequence`, and returns its offset.
    pub(crate) async fn publish(&self, broker: &Node, body: &str, sequence: Option<u32>) -> Result<u64, Error> {
        self.publish_on(broker, TOPIC, plain(body), sequence).await
    }

    async fn publish_on(
        &self,
        broker: &Node,
        topic: &str,
        message: v1::Message,
        sequence: Option<u32>,
    ) -> Result<u64, Error> {
        let request = v1::PublishRequest {
            topic: topic.to_owned(),
            messages: vec![message],
            producer: sequence.map(|sequence| v1::Producer { id: PRODUCER, sequence, partitions: 0 }),
            ..Default::default()
        };
        let answer = tokio::time::timeout(CALL_TIMEOUT, self.stub(broker).publish(request)).await;
        let answer =
            answer.map_err(|_| Error::outcome_unknown("no answer"))?.map_err(|status| Error::from_write(&status))?;
        Ok(answer.into_inner().results[0].offset.expect("a confirmed message has an offset"))
    }

    /// Publishes idempotently through any broker that is ready, again and again until it is confirmed.
    pub(crate) async fn insist(&self, body: &str, sequence: u32) -> Result<u64> {
        self.insist_on(TOPIC, plain(body), sequence).await
    }

    pub(crate) async fn insist_on(&self, topic: &str, message: v1::Message, sequence: u32) -> Result<u64> {
        let publish = async |broker: &Node| self.publish_on(broker, topic, message.clone(), Some(sequence)).await;
        Ok(self.through_any_broker(publish, |error| error.code.is_transient()).await?)
    }

    /// Fetches from a topic's first partition through any broker that is ready, again and again until it is answered.
    pub(crate) async fn fetch(&self, topic: &str, from: From, max_messages: u32) -> Result<v1::FetchResponse, Error> {
        self.fetch_in((topic, 0), from, max_messages).await
    }

    /// The same for any partition.
    pub(crate) async fn fetch_in(
        &self,
        (topic, partition): (&str, u32),
        from: From,
        max_messages: u32,
    ) -> Result<v1::FetchResponse, Error> {
        let request = v1::FetchRequest {
            topic: topic.to_owned(),
            partition,
            from: Some(from),
            max_messages,
            ..Default::default()
        };
        let fetch = async |broker: &Node| {
            let answer = tokio::time::timeout(CALL_TIMEOUT, self.stub(broker).fetch(request.clone())).await;
            let answer = answer.map_err(|_| Error::unavailable("no answer"))?;
            answer.map(tonic::Response::into_inner).map_err(|status| Error::from_read(&status))
        };
        // A disk's passing read error looks like damage.
        self.through_any_broker(fetch, |error| error.code.is_transient() || error.code == ErrorCode::DataDamaged).await
    }

    /// All that a topic holds. It is read again for as long as that fails, since a disk's passing read error looks like damage.
    pub(crate) async fn read_all(&self, topic: &str) -> Result<Vec<Message>> {
        let read = async || {
            let mut consumer = self.client.consumer(topic, ConsumerOptions::default().until_end(true)).await?;
            let mut messages = Vec::new();
            while let Some(stored) = consumer.next().await? {
                messages.push(stored.message);
            }
            Ok(messages)
        };
        let mut outcome: Result<_, Error> = Ok(Vec::new());
        let is_read = async || {
            outcome = read().await;
            outcome.is_ok()
        };
        drop(until("a topic is read", is_read).await);
        Ok(outcome?)
    }

    async fn through_any_broker<T>(
        &self,
        call: impl AsyncFn(&Node) -> Result<T, Error>,
        may_pass: fn(&Error) -> bool,
    ) -> Result<T, Error> {
        let mut outcome = Err(Error::unavailable("no broker is ready"));
        let answered = until("a call is answered", async || {
            let broker = self.dice.pick(&self.all(Role::Broker));
            if broker.is_ready() {
                outcome = call(&broker).await;
            }
            !outcome.as_ref().is_err_and(may_pass)
        });
        drop(answered.await);
        outcome
    }

    pub(crate) fn stub(&self, broker: &Node) -> MessagesClient<tonic::transport::Channel> {
        MessagesClient::new(rpc::channel(&self.env, &broker.address()).expect("a node has an address"))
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

fn plain(body: &str) -> v1::Message {
    v1::Message { body: Some(body.to_owned().into()), ..Default::default() }
}
