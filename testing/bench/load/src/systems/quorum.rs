//! A RabbitMQ quorum queue, through AMQP 0-9-1 with publisher confirms. It flushes before it confirms.

use std::collections::BTreeSet;

use amqprs::callbacks::ChannelCallback;
use amqprs::channel::{
    BasicAckArguments, BasicConsumeArguments, BasicPublishArguments, BasicQosArguments, Channel,
    ConfirmSelectArguments, ConsumerMessage, QueueDeclareArguments, QueueDeleteArguments,
};
use amqprs::connection::{Connection, OpenConnectionArguments};
use amqprs::error::Error;
use amqprs::{Ack, BasicProperties, Cancel, CloseChannel, FieldTable, FieldValue, Nack, Return};
use anyhow::{Context, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::mpsc::UnboundedReceiver;

use super::unconfirmed::Unconfirmed;
use super::{COPIES, Confirmation, Publisher, Purpose, Reader, System, Tuning, Visitor, host_and_port};

pub(super) struct Quorum {
    pub(super) server: String,
    pub(super) name: String,
}

/// A channel closes with its connection.
struct Line {
    channel: Channel,
    _connection: Connection,
}

impl Quorum {
    async fn open(&self) -> anyhow::Result<Line> {
        let (host, port) = host_and_port(&self.server)?;
        let connection = Connection::open(&OpenConnectionArguments::new(host, port, "guest", "guest")).await?;
        Ok(Line { channel: connection.open_channel(None).await?, _connection: connection })
    }
}

#[async_trait]
impl System for Quorum {
    fn tuning(&self, _: u64) -> Tuning {
        Tuning { batch: 500, window: 16_000, prefetch: 8_000 }
    }

    async fn create(&self, _: Purpose) -> anyhow::Result<String> {
        let mut settings = FieldTable::new();
        settings.insert("x-queue-type".try_into()?, "quorum".into());
        settings.insert("x-quorum-initial-group-size".try_into()?, FieldValue::I(COPIES as i32));
        settings.insert("x-queue-leader-locator".try_into()?, "client-local".into());
        let queue = QueueDeclareArguments::durable_client_named(&self.name).arguments(settings).finish();
        self.open().await?.channel.queue_declare(queue).await?;
        Ok(self.server.clone())
    }

    async fn delete(&self) -> anyhow::Result<()> {
        self.open().await?.channel.queue_delete(QueueDeleteArguments::new(&self.name)).await?;
        Ok(())
    }

    async fn publisher(&self) -> anyhow::Result<Box<dyn Publisher>> {
        let (line, unconfirmed) = (self.open().await?, Unconfirmed::default());
        let confirms = Confirms { unconfirmed: unconfirmed.clone(), all_before: 1, ahead: BTreeSet::new() };
        line.channel.register_callback(confirms).await?;
        line.channel.confirm_select(ConfirmSelectArguments::new(false)).await?;
        Ok(Box::new(QueuePublisher { line, queue: self.name.clone(), unconfirmed, next_tag: 1 }))
    }

    /// A queue cannot be read without acks, whatever the purpose.
    async fn reader(&self, _: Purpose, prefetch: u16) -> anyhow::Result<Box<dyn Reader>> {
        let line = self.open().await?;
        line.channel.basic_qos(BasicQosArguments::new(0, prefetch, false)).await?;
        let (_, deliveries) = line.channel.basic_consume_rx(BasicConsumeArguments::new(&self.name, "")).await?;
        Ok(Box::new(QueueReader { line, deliveries, acks_at_once: u64::from(prefetch).div_ceil(4), acked: 0 }))
    }
}

struct QueuePublisher {
    line: Line,
    queue: String,
    unconfirmed: Unconfirmed,
    next_tag: u64,
}

#[async_trait]
impl Publisher for QueuePublisher {
    async fn send(&mut self, bodies: Vec<Bytes>) -> anyhow::Result<Confirmation> {
        let tags = self.next_tag..self.next_tag + bodies.len() as u64;
        self.next_tag = tags.end;
        let confirmation = self.unconfirmed.expect(tags);
        for body in bodies {
            let properties = BasicProperties::default().with_persistence(true).finish();
            self.line
                .channel
                .basic_publish(properties, body.to_vec(), BasicPublishArguments::new("", &self.queue))
                .await?;
        }
        Ok(confirmation)
    }
}

/// A confirm names one tag, or all up to one, which may include some that were confirmed before.
struct Confirms {
    unconfirmed: Unconfirmed,
    all_before: u64,
    ahead: BTreeSet<u64>,
}

#[async_trait]
impl ChannelCallback for Confirms {
    async fn publish_ack(&mut self, _: &Channel, ack: Ack) {
        let tag = ack.delivery_tag();
        if ack.mutiple() {
            self.unconfirmed.confirm((self.all_before..=tag).filter(|tag| !self.ahead.remove(tag)));
            self.all_before = self.all_before.max(tag + 1);
        } else if self.ahead.insert(tag) {
            self.unconfirmed.confirm([tag]);
        }
    }

    async fn publish_nack(&mut self, _: &Channel, _: Nack) {
        self.unconfirmed.fail_all();
    }

    async fn close(&mut self, _: &Channel, _: CloseChannel) -> Result<(), Error> {
        self.unconfirmed.fail_all();
        Ok(())
    }

    async fn cancel(&mut self, _: &Channel, _: Cancel) -> Result<(), Error> {
        Ok(())
    }

    async fn flow(&mut self, _: &Channel, active: bool) -> Result<bool, Error> {
        Ok(active)
    }

    async fn publish_return(&mut self, _: &Channel, _: Return, _: BasicProperties, _: Vec<u8>) {}
}

/// AMQP has no answer to an ack, so the time for storing the last ones is not counted.
struct QueueReader {
    line: Line,
    deliveries: UnboundedReceiver<ConsumerMessage>,
    acks_at_once: u64,
    acked: u64,
}

#[async_trait]
impl Reader for QueueReader {
    async fn read_some(&mut self, visit: Visitor<'_>) -> anyhow::Result<()> {
        let ConsumerMessage { deliver, content, .. } =
            self.deliveries.recv().await.context("the channel has closed")?;
        let deliver = deliver.context("a delivery has no tag")?;
        ensure!(!deliver.redelivered(), "a message was delivered twice");
        visit(&content.unwrap_or_default())?;
        if deliver.delivery_tag() >= self.acked + self.acks_at_once {
            self.line.channel.basic_ack(BasicAckArguments::new(deliver.delivery_tag(), true)).await?;
            self.acked = deliver.delivery_tag();
        }
        Ok(())
    }
}
