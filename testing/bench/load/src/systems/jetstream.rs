//! A NATS JetStream stream on files. It confirms what a majority has in its page cache.

use std::time::Duration;

use anyhow::{Context as _, anyhow, ensure};
use async_nats::jetstream::consumer::{AckPolicy, pull, push};
use async_nats::jetstream::context::ContextBuilder;
use async_nats::jetstream::message::Acker;
use async_nats::jetstream::stream::{Config, RetentionPolicy, StorageType};
use async_nats::jetstream::{Context, Message};
use async_nats::{ConnectOptions, Subject};
use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::{COPIES, Confirmation, Publisher, Purpose, Reader, System, Tuning, Visitor};

/// Above any window, so that only the workload limits what is in flight.
const MOST_IN_FLIGHT: usize = 1 << 20;

const ANSWER_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct JetStream {
    context: Context,
    name: Subject,
}

impl JetStream {
    pub(super) async fn connect(servers: Vec<String>, name: String) -> anyhow::Result<Self> {
        let options = ConnectOptions::new().retain_servers_order().ignore_discovered_servers();
        let client = options.connect(servers).await?;
        let context = ContextBuilder::new().timeout(ANSWER_TIME).max_ack_inflight(MOST_IN_FLIGHT).build(client);
        Ok(Self { context, name: name.into() })
    }
}

#[async_trait]
impl System for JetStream {
    fn tuning(&self, _: u64) -> Tuning {
        Tuning { batch: 50, window: 250, prefetch: 4_000 }
    }

    /// Each server is named for its address, with `-` for each `.`.
    async fn create(&self, purpose: Purpose) -> anyhow::Result<String> {
        let retention = if purpose == Purpose::Queue { RetentionPolicy::WorkQueue } else { RetentionPolicy::Limits };
        let (name, storage) = (self.name.to_string(), StorageType::File);
        let config = Config { name, retention, storage, num_replicas: COPIES, ..Config::default() };
        let cluster = self.context.create_stream(config).await?.cached_info().cluster.clone().unwrap_or_default();
        ensure!(cluster.replicas.len() + 1 == COPIES, "the stream has {} replicas", cluster.replicas.len());
        Ok(cluster.leader.context("the stream has no leader")?.replace('-', "."))
    }

    async fn delete(&self) -> anyhow::Result<()> {
        self.context.delete_stream(self.name.as_str()).await?;
        Ok(())
    }

    async fn publisher(&self) -> anyhow::Result<Box<dyn Publisher>> {
        Ok(Box::new(self.clone()))
    }

    async fn reader(&self, purpose: Purpose, prefetch: u16) -> anyhow::Result<Box<dyn Reader>> {
        let stream = self.context.get_stream_no_info(self.name.as_str()).await?;
        let messages = match purpose {
            Purpose::Log => {
                let deliver_subject = self.context.client().new_inbox();
                let consumer = stream.create_consumer(push::OrderedConfig { deliver_subject, ..Default::default() });
                consumer.await?.messages().await?.err_into().boxed()
            }
            Purpose::Queue => {
                let (durable_name, ack_policy) = (Some("workers".to_owned()), AckPolicy::Explicit);
                let config = pull::Config {
                    durable_name,
                    ack_policy,
                    max_ack_pending: 2 * i64::from(prefetch),
                    ..Default::default()
                };
                let consumer = stream.create_consumer(config).await?;
                consumer.stream().max_messages_per_batch(prefetch.into()).messages().await?.err_into().boxed()
            }
        };
        Ok(Box::new(JetStreamReader { messages, purpose, unacked: None }))
    }
}

#[async_trait]
impl Publisher for JetStream {
    async fn send(&mut self, bodies: Vec<Bytes>) -> anyhow::Result<Confirmation> {
        let mut acks = Vec::with_capacity(bodies.len());
        for body in bodies {
            acks.push(self.context.publish(self.name.clone(), body).await?);
        }
        Ok(Box::pin(async {
            for ack in acks {
                ack.await?;
            }
            Ok(())
        }))
    }
}

/// Each ack is sent when the next message comes, so that the last one can ask for an answer.
struct JetStreamReader {
    messages: BoxStream<'static, anyhow::Result<Message>>,
    purpose: Purpose,
    unacked: Option<Acker>,
}

#[async_trait]
impl Reader for JetStreamReader {
    async fn read_some(&mut self, visit: Visitor<'_>) -> anyhow::Result<()> {
        let message = self.messages.next().await.context("the consumer has ended")??;
        visit(&message.payload)?;
        if self.purpose == Purpose::Queue
            && let Some(previous) = self.unacked.replace(message.split().1)
        {
            previous.ack().await.map_err(|error| anyhow!(error))?;
        }
        Ok(())
    }

    async fn finish(&mut self) -> anyhow::Result<()> {
        let Some(last) = self.unacked.take() else { return Ok(()) };
        last.double_ack().await.map_err(|error| anyhow!(error))
    }
}
