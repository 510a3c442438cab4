//! Tidelog, through its Rust client with the default options: idempotent, and confirmed by a majority's flush.

use anyhow::Context;
use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use tidelog_client::{
    Client, ClientOptions, Consumer, ConsumerOptions, Message, Outcome, Position, Producer, ProducerOptions,
    SettingsChange, SubscriptionChange, Trust, Worker, WorkerOptions,
};

use super::{COPIES, Confirmation, Publisher, Purpose, Reader, System, Tuning, Visitor};
use crate::Cli;

const SUBSCRIPTION: &str = "workers";

pub(super) struct Tidelog {
    client: Client,
    topic: String,
    partitions: u32,
}

impl Tidelog {
    pub(super) async fn connect(cli: &Cli) -> anyhow::Result<Self> {
        let options = match cli.tls_ca.as_ref().zip(cli.token.as_ref()) {
            Some((authority, token)) => ClientOptions::default().tls(Trust::file(authority)?).token(token.parse()?),
            None => ClientOptions::default(),
        };
        let client = Client::connect_with(cli.servers.clone(), options).await?;
        Ok(Self { client, topic: cli.name.clone(), partitions: cli.partitions })
    }
}

#[async_trait]
impl System for Tidelog {
    fn tuning(&self, body_bytes: u64) -> Tuning {
        Tuning { batch: (256 << 10) / body_bytes, window: (8 << 20) / body_bytes, prefetch: 10_000 }
    }

    async fn create(&self, purpose: Purpose) -> anyhow::Result<String> {
        let settings =
            SettingsChange { partitions: Some(self.partitions), replicas: Some(COPIES as u32), ..Default::default() };
        self.client.create_topic(&self.topic, settings).await?;
        if purpose == Purpose::Queue {
            let settings = SubscriptionChange { from: Some(Position::Earliest), ..Default::default() };
            self.client.queue(&self.topic, SUBSCRIPTION)?.create(settings).await?;
        }
        let partition = self.client.topic(&self.topic).await?.partitions.pop().context("the topic has no partition")?;
        Ok(partition.owner)
    }

    async fn delete(&self) -> anyhow::Result<()> {
        Ok(self.client.remove_topic(&self.topic, true).await.map(drop)?)
    }

    async fn publisher(&self) -> anyhow::Result<Box<dyn Publisher>> {
        Ok(Box::new(self.client.producer(&self.topic, ProducerOptions::default()).await?))
    }

    async fn reader(&self, purpose: Purpose, prefetch: u16) -> anyhow::Result<Box<dyn Reader>> {
        Ok(match purpose {
            Purpose::Log => Box::new(self.client.consumer(&self.topic, ConsumerOptions::default()).await?),
            Purpose::Queue => {
                let options = WorkerOptions::default().prefetch(prefetch.into());
                Box::new(self.client.queue(&self.topic, SUBSCRIPTION)?.worker(options).await?)
            }
        })
    }
}

#[async_trait]
impl Publisher for Producer {
    async fn send(&mut self, bodies: Vec<Bytes>) -> anyhow::Result<Confirmation> {
        let mut deliveries = Vec::with_capacity(bodies.len());
        for body in bodies {
            deliveries.push(Producer::send(self, Message::new(body)).await?);
        }
        Ok(Box::pin(async {
            for delivery in deliveries {
                delivery.await?;
            }
            Ok(())
        }))
    }
}

#[async_trait]
impl Reader for Consumer {
    async fn read_some(&mut self, visit: Visitor<'_>) -> anyhow::Result<()> {
        let mut next = self.next().await?;
        while let Some(stored) = next {
            visit(stored.message.body.as_deref().unwrap_or_default())?;
            next = self.try_next()?;
        }
        Ok(())
    }
}

#[async_trait]
impl Reader for Worker {
    async fn read_some(&mut self, visit: Visitor<'_>) -> anyhow::Result<()> {
        let mut next = Some(self.next().await?);
        while let Some(job) = next {
            visit(job.message.body.as_deref().unwrap_or_default())?;
            self.settle(&job, Outcome::Ack);
            next = self.next().now_or_never().transpose()?;
        }
        Ok(())
    }

    async fn finish(&mut self) -> anyhow::Result<()> {
        let lost = self.flush().await?;
        anyhow::ensure!(lost == 0, "{lost} acks had no effect");
        Ok(())
    }
}
