//! Kafka's door under load: an idempotent producer, and a group of two members, which may change their protocol.
//!
//! Message `n` of each partition has the sequence `n` and the body `n`, and so must have the offset `n`.

mod consumer;
mod member;
mod reader;
mod seat;
pub(crate) mod share;
mod share_member;
mod transactor;
mod wire;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use tidelog_proto::batch::{BatchBuilder, Compression, ProducerStamp};
use tidelog_proto::{Message, ProducerId, Sequence, SettingsChange, Timestamp};
use tokio::time::{Instant, sleep};

use self::member::{Member, Progress};
pub(crate) use self::reader::{KafkaReader, Page};
pub(crate) use self::share_member::ShareMember;
pub(crate) use self::transactor::{Failure, KafkaTransactor, Protocol};
use self::wire::{Wire, text};
use crate::cluster::{Cluster, until};

const TOPIC: &str = "kafka";
const GROUP: &str = "classic";
const PARTITIONS: usize = 2;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct KafkaLoad<'a> {
    cluster: &'a Cluster,
    /// The pause after each message, and the longest that a fetch waits.
    pace: Duration,
    progress: RefCell<[Progress; PARTITIONS]>,
    /// How often a member has been given its partitions.
    assignments: Cell<u32>,
}

impl<'a> KafkaLoad<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, replicas: u32, pace: Duration) -> Result<Self> {
        let (partitions, replicas, retention) = (Some(PARTITIONS as u32), Some(replicas), Some(Duration::ZERO));
        cluster
            .client
            .create_topic(TOPIC, SettingsChange { partitions, replicas, retention, ..Default::default() })
            .await?;
        Ok(Self { cluster, pace, progress: RefCell::default(), assignments: Cell::new(0) })
    }

    pub(crate) fn assignments(&self) -> u32 {
        self.assignments.get()
    }

    /// Publishes until `is_over`, and ends once the group has committed all of it. Each member changes to the consumer
    /// protocol after the time that is given for it, if any.
    pub(crate) async fn run(&self, is_over: &Cell<bool>, conversions: [Option<Duration>; 2]) -> Result<()> {
        let members =
            try_join_all(conversions.map(|after| Member::new(self, after.map(|it| Instant::now() + it)).run()));
        let traffic = async {
            let published = try_join_all((0..PARTITIONS).map(|partition| self.produce(partition, is_over))).await?;
            let is_done = async || {
                let described = self.cluster.client.group(GROUP).await;
                let reached = described.iter().flat_map(|group| &group.partitions).map(|it| (it.committed, it.end));
                reached.eq(published.iter().map(|count| (*count, Some(*count))))
            };
            until("the Kafka group has committed everything", is_done).await?;
            let handled = self.progress.borrow().each_ref().map(|progress| progress.handled);
            ensure!(handled[..] == published, "the Kafka group has handled {handled:?} of {published:?}");
            Ok(())
        };
        tokio::select! {
            biased;
            Err(error) = members => Err(error),
            outcome = traffic => outcome,
        }
    }

    /// Returns how many messages it has published, which is at least one.
    async fn produce(&self, partition: usize, is_over: &Cell<bool>) -> Result<u64> {
        let (mut wire, mut leader, mut next) = (Wire::new(self.cluster), None, 0);
        loop {
            let mut builder = BatchBuilder::default();
            builder.push(&Message::new(next.to_string()), Timestamp::from(self.cluster.env.clock.now()));
            let stamp = ProducerStamp { id: ProducerId(7), epoch: 0, sequence: Sequence(next as u32) };
            let records = Some(builder.finish(Compression::None, Some(stamp)).into());
            let data = vec![PartitionProduceData::default().with_index(partition as i32).with_records(records)];
            let topics = vec![TopicProduceData::default().with_name(text(TOPIC)).with_partition_data(data)];
            let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(5_000).with_topic_data(topics);
            let call = async {
                let address = match leader.take() {
                    Some(address) => address,
                    None => wire.leader(TOPIC, partition as i32).await?,
                };
                anyhow::Ok((
                    wire.call(&address, 8, &request).await?.responses.remove(0).partition_responses.remove(0),
                    address,
                ))
            };
            match call.await.map(|(answer, address)| (ResponseError::try_from_code(answer.error_code), answer, address))
            {
                Ok((None, answer, address)) => {
                    ensure!(
                        answer.base_offset as u64 == next,
                        "Kafka message {next} got offset {}",
                        answer.base_offset
                    );
                    (leader, next) = (Some(address), next + 1);
                    if is_over.get() {
                        return Ok(next);
                    }
                    sleep(self.pace).await;
                }
                Ok((Some(error), answer, _)) if !error.is_retriable() => {
                    bail!("a Kafka producer would give up on {error}: {:?}", answer.error_message)
                }
                _ => sleep(RETRY_PAUSE).await,
            }
        }
    }
}
