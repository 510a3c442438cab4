//! A RabbitMQ stream, through the stream protocol. It confirms what a majority has in its page cache.
//!
//! This uses the client's lower level, whose batches wait for no timer and whose reader passes on whole chunks.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use rabbitmq_stream_client::types::{Message, MessageResult, OffsetSpecification, ResponseKind};
use rabbitmq_stream_client::{Client, ClientOptions};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{sleep, timeout};

use super::unconfirmed::Unconfirmed;
use super::{COPIES, Confirmation, Publisher, Purpose, Reader, System, Tuning, Visitor, host_and_port};

/// Of the one publisher or subscription on a connection.
const ID: u8 = 1;

/// A reader's credit counts chunks. It has this much at least, and more while chunks are small.
const LEAST_CREDIT: u16 = 10;

pub(super) struct Streams {
    pub(super) servers: Vec<String>,
    pub(super) name: String,
}

impl Streams {
    async fn open(&self) -> anyhow::Result<Client> {
        let (host, port) = host_and_port(&self.servers[0])?;
        Ok(Client::connect(ClientOptions::builder().host(host).port(port).build()).await?)
    }
}

#[async_trait]
impl System for Streams {
    fn tuning(&self, body_bytes: u64) -> Tuning {
        // A frame holds 1 MiB.
        Tuning {
            batch: (1_000_000 / (body_bytes + 32)).min(5_000),
            window: if body_bytes < 512 { 50_000 } else { 20_000 },
            prefetch: 10_000,
        }
    }

    async fn create(&self, purpose: Purpose) -> anyhow::Result<String> {
        ensure!(purpose == Purpose::Log, "a stream has no acks");
        let settings = [("initial-cluster-size", COPIES.to_string()), ("queue-leader-locator", "client-local".into())];
        let client = self.open().await?;
        let answer = client.create_stream(&self.name, settings.map(|(key, value)| (key.into(), value)).into()).await?;
        ensure!(answer.is_ok(), "cannot create the stream: {:?}", answer.code());
        // Its replicas start after the answer.
        let replicated = async {
            loop {
                match client.metadata(vec![self.name.clone()]).await?.remove(&self.name) {
                    Some(stream) if stream.replicas.len() + 1 == COPIES => return anyhow::Ok(stream),
                    _ => sleep(Duration::from_millis(50)).await,
                }
            }
        };
        let stream = timeout(Duration::from_secs(30), replicated).await.context("the stream lacks replicas")??;
        let leader = self.servers.iter().find(|server| server.ends_with(&format!(":{}", stream.leader.port)));
        leader.cloned().context("the stream's leader is not among the servers")
    }

    async fn delete(&self) -> anyhow::Result<()> {
        let answer = self.open().await?.delete_stream(&self.name).await?;
        ensure!(answer.is_ok(), "cannot delete the stream: {:?}", answer.code());
        Ok(())
    }

    async fn publisher(&self) -> anyhow::Result<Box<dyn Publisher>> {
        let (client, unconfirmed) = (self.open().await?, Unconfirmed::default());
        let waiting = unconfirmed.clone();
        let handle = move |answer: MessageResult| async move {
            match answer.and_then(Result::ok).map(|answer| answer.kind()) {
                Some(ResponseKind::PublishConfirm(confirm)) => waiting.confirm(confirm.publishing_ids),
                Some(ResponseKind::PublishError(_) | ResponseKind::MetadataUpdate(_)) | None => waiting.fail_all(),
                Some(_) => {}
            }
            Ok(())
        };
        client.set_handler(handle).await;
        let answer = client.declare_publisher(ID, None, &self.name).await?;
        ensure!(answer.is_ok(), "cannot publish to the stream: {:?}", answer.code());
        Ok(Box::new(StreamPublisher { client, unconfirmed, next_id: 0 }))
    }

    async fn reader(&self, _: Purpose, prefetch: u16) -> anyhow::Result<Box<dyn Reader>> {
        // The credit bounds this channel.
        let (client, (sink, answers)) = (self.open().await?, unbounded_channel());
        let pass_on = move |answer| async move {
            drop(sink.send(answer));
            Ok(())
        };
        client.set_handler(pass_on).await;
        let answer = client.subscribe(ID, &self.name, OffsetSpecification::First, LEAST_CREDIT, HashMap::new()).await?;
        ensure!(answer.is_ok(), "cannot read the stream: {:?}", answer.code());
        Ok(Box::new(StreamReader {
            client,
            answers,
            early: BTreeMap::new(),
            next_offset: 0,
            prefetch,
            credit: LEAST_CREDIT,
        }))
    }
}

struct StreamPublisher {
    client: Client,
    unconfirmed: Unconfirmed,
    next_id: u64,
}

#[async_trait]
impl Publisher for StreamPublisher {
    async fn send(&mut self, bodies: Vec<Bytes>) -> anyhow::Result<Confirmation> {
        let ids = self.next_id..self.next_id + bodies.len() as u64;
        self.next_id = ids.end;
        let confirmation = self.unconfirmed.expect(ids.clone());
        let messages = ids.zip(bodies).map(|(id, body)| Message::builder().publishing_id(id).body(&body[..]).build());
        self.client.publish(ID, messages.collect::<Vec<_>>(), 1).await?;
        Ok(confirmation)
    }
}

struct StreamReader {
    client: Client,
    answers: UnboundedReceiver<MessageResult>,
    /// By their first offsets. The client hands each chunk over in a task of its own, so one may overtake another.
    early: BTreeMap<u64, Vec<Message>>,
    next_offset: u64,
    /// In messages.
    prefetch: u16,
    /// Chunks that were asked for and are not read yet.
    credit: u16,
}

impl StreamReader {
    /// Asks for as many chunks like the one just read as make up the prefetch.
    async fn renew_credit(&mut self, messages_in_chunk: usize) -> anyhow::Result<()> {
        let wanted = u16::try_from(usize::from(self.prefetch) / messages_in_chunk.max(1))?.max(LEAST_CREDIT);
        self.credit -= 1;
        if self.credit < wanted {
            self.client.credit(ID, wanted - self.credit).await?;
            self.credit = wanted;
        }
        Ok(())
    }
}

#[async_trait]
impl Reader for StreamReader {
    async fn read_some(&mut self, visit: Visitor<'_>) -> anyhow::Result<()> {
        loop {
            if let Some(messages) = self.early.remove(&self.next_offset) {
                self.next_offset += messages.len() as u64;
                messages.iter().try_for_each(|message| visit(message.data().unwrap_or_default()))?;
                return self.renew_credit(messages.len()).await;
            }
            let Some(answer) = self.answers.recv().await.flatten() else { bail!("the connection has closed") };
            if let ResponseKind::Deliver(chunk) = answer?.kind() {
                self.early.insert(chunk.chunk_first_offset, chunk.messages);
            }
        }
    }
}
