//! The ways in which a workload publishes. Each writer runs until told to stop, and reports every outcome.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tidelog_client::{Client, Compression, Message, ProducerOptions};
use tidelog_env::backoff::Backoff;
use tidelog_env::rpc;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::messages_client::MessagesClient;
use tidelog_proto::{Acks, Error, ErrorCode, Offset, Result};
use tokio::time::{Instant, MissedTickBehavior, timeout};
use tonic::transport::Channel;

use crate::Tag;
use crate::workload::{Run, WriterKind};

/// A pipelining writer pauses while it has this many messages unanswered.
const UNANSWERED: usize = 20_000;

/// Well inside the five minutes for which an id is remembered.
const RESEND_FOR: Duration = Duration::from_secs(60);

const RETRY: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(300));

pub(crate) struct Writer {
    pub(crate) run: Run,
    pub(crate) number: u32,
    pub(crate) kind: WriterKind,
}

impl Writer {
    pub(crate) async fn write(self, client: Client) -> Result<()> {
        match self.kind {
            WriterKind::Idempotent => self.write_pipelined(client, Acks::Majority).await,
            WriterKind::AcksOne => self.write_pipelined(client, Acks::One).await,
            WriterKind::ById | WriterKind::Plain => self.write_one_by_one().await,
        }
    }

    fn body(&self, tag: Tag) -> bytes::Bytes {
        let sizes = &self.run.load.body_bytes;
        tag.body(sizes.start() + self.run.env.random.next_u64() as usize % (sizes.end() - sizes.start() + 1))
    }

    fn ticks(&self) -> tokio::time::Interval {
        let mut ticks = tokio::time::interval(self.run.load.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        ticks
    }

    async fn write_pipelined(&self, client: Client, acks: Acks) -> Result<()> {
        let Run { history, load, stop, .. } = &self.run;
        let compression = [Compression::None, Compression::Lz4][self.number as usize % 2];
        let options = || ProducerOptions::default().acks(acks).compression(compression);
        let producer = self.run.patiently(|| client.producer(&load.topic, options())).await?;
        let (mut ticks, mut unanswered) = (self.ticks(), FuturesUnordered::new());
        while !stop.is_cancelled() || !unanswered.is_empty() {
            tokio::select! {
                _ = ticks.tick(), if !stop.is_cancelled() && unanswered.len() < UNANSWERED => for _ in 0..load.burst {
                    let tag = history.send(self.number);
                    match producer.send_to(tag.number % producer.partitions(), Message::new(self.body(tag))).await {
                        // Reported as each completes, so that one partition's pause does not look like another's.
                        Ok(delivery) => unanswered.push(async move {
                            match delivery.await {
                                Ok(stored) if acks == Acks::Majority => {
                                    history.confirmed(tag, stored.partition, stored.offset.expect("a majority gives one"));
                                }
                                Ok(_provisional) => {}
                                Err(error) => history.failed(tag, &error),
                            }
                        }),
                        Err(error) => history.failed(tag, &error),
                    }
                },
                Some(()) = unanswered.next() => {}
            }
        }
        Ok(())
    }

    /// Publishes as a generated stub would: through any broker, which forwards.
    async fn write_one_by_one(&self) -> Result<()> {
        let Run { env, history, load, stop } = &self.run;
        let channels = load.servers.iter().map(|server| rpc::channel(env, server).map(MessagesClient::new));
        let brokers = channels.collect::<Result<Vec<_>, _>>().map_err(|error| Error::invalid(error.to_string()))?;
        let mut ticks = self.ticks();
        while stop.run_until_cancelled(ticks.tick()).await.is_some() {
            let tag = history.send(self.number);
            let id = (self.kind == WriterKind::ById).then(|| format!("{}-{}", tag.writer, tag.number));
            let message = v1::Message { body: Some(self.body(tag)), id, ..Default::default() };
            match self.publish(&brokers, message).await {
                Ok((partition, offset)) => history.confirmed(tag, partition, offset),
                Err(error) => history.failed(tag, &error),
            }
        }
        Ok(())
    }

    /// A message with an id is resent whatever the error; one without only if it was certainly not stored.
    async fn publish(&self, brokers: &[MessagesClient<Channel>], message: v1::Message) -> Result<(u32, Offset)> {
        let Run { env, load, .. } = &self.run;
        let (give_up_at, mut backoff, mut in_doubt) = (Instant::now() + RESEND_FOR, RETRY, false);
        loop {
            let mut broker = brokers[env.random.next_u64() as usize % brokers.len()].clone();
            let request =
                v1::PublishRequest { topic: load.topic.clone(), messages: vec![message.clone()], ..Default::default() };
            let error = match timeout(load.call_timeout, broker.publish(request)).await {
                Ok(Ok(answer)) => match answer.into_inner().results[..] {
                    [v1::PublishResult { partition, offset: Some(offset), .. }] => {
                        return Ok((partition, Offset(offset)));
                    }
                    ref other => panic!("a publish of one message was answered with {other:?}"),
                },
                Ok(Err(status)) => Error::from_write(&status),
                Err(_) => Error::outcome_unknown("no answer"),
            };
            in_doubt |= error.code == ErrorCode::OutcomeUnknown;
            if (in_doubt && message.id.is_none()) || !error.code.is_transient() || Instant::now() >= give_up_at {
                return Err(if in_doubt { Error::outcome_unknown(error.message) } else { error });
            }
            backoff.pause(env).await;
        }
    }
}
