//! A transactional producer, under either of Kafka's protocols. It repeats a request as a stock client does.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest, OffsetFetchRequest,
    ProduceRequest, TxnOffsetCommitRequest,
};
use kafka_protocol::protocol::Request;
use kafka_protocol::records::{Compression, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType};
use tidelog_checker::Log;
use tidelog_proto::Timestamp;
use tokio::time::{Instant, sleep};

use super::RETRY_PAUSE;
use super::member::Ending;
use super::seat::{Seat, Terms};
use super::wire::{Wire, text};
use crate::cluster::Cluster;

/// How long a request is repeated.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// The producer adds each part before it uses that, and keeps its epoch.
    First,
    /// KIP-890: a step adds its own part, and every end raises the epoch.
    Second,
}

/// Why a request has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Refused(ResponseError),
    /// No try got a clear answer.
    Unanswered,
}

impl Failure {
    pub(crate) fn is_fencing(self) -> bool {
        matches!(self, Self::Refused(ResponseError::ProducerFenced | ResponseError::InvalidProducerEpoch))
    }

    /// The group has gone on without the member.
    pub(crate) fn is_deposing(self) -> bool {
        matches!(self, Self::Refused(ResponseError::IllegalGeneration | ResponseError::UnknownMemberId))
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a Kafka producer's request has failed: {self:?}")
    }
}

impl std::error::Error for Failure {}

/// Whom a request is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Addressee {
    Coordinator,
    Group(&'static str),
    Leader(Log),
}

pub(crate) struct KafkaTransactor<'a> {
    cluster: &'a Cluster,
    wire: Wire<'a>,
    addresses: BTreeMap<Addressee, String>,
    name: String,
    protocol: Protocol,
    /// Its producer id and epoch.
    pub(crate) holder: (i64, i16),
    sequences: BTreeMap<Log, i32>,
    /// The partitions of the open transaction.
    added: Vec<Log>,
    /// A request of this epoch may still be under way.
    has_stragglers: bool,
    /// That of its consumer, if that is a member of a group.
    seat: Option<Seat>,
}

impl<'a> KafkaTransactor<'a> {
    pub(crate) fn new(cluster: &'a Cluster, name: &str, protocol: Protocol) -> Self {
        let name = name.to_owned();
        let (wire, (addresses, sequences, added, seat)) = (Wire::new(cluster), Default::default());
        Self {
            cluster,
            wire,
            addresses,
            name,
            protocol,
            holder: (-1, -1),
            sequences,
            added,
            has_stragglers: false,
            seat,
        }
    }

    /// The same producer at this moment. What it sends later is what a request that was held up would be.
    pub(crate) fn twin(&self) -> Self {
        let (holder, sequences, added) = (self.holder, self.sequences.clone(), self.added.clone());
        Self { holder, sequences, added, ..Self::new(self.cluster, &self.name, self.protocol) }
    }

    /// Under the first protocol, a request that arrives late can join or end the next transaction of its epoch.
    pub(crate) fn needs_new_epoch(&self) -> bool {
        self.has_stragglers && self.protocol == Protocol::First
    }

    /// Those that the open transaction publishes to.
    pub(crate) fn partitions(&self) -> &[Log] {
        &self.added
    }

    /// Takes the transactional id, as a process that starts does.
    pub(crate) async fn init(&mut self, timeout: Duration) -> Result<(), Failure> {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(&self.name)))
            .with_transaction_timeout_ms(timeout.as_millis() as i32);
        let answer = self.ask(Addressee::Coordinator, 4, &request, |it| it.error_code).await?;
        self.go_on_as((answer.producer_id.0, answer.producer_epoch));
        Ok(())
    }

    /// Returns the message's offset.
    pub(crate) async fn produce(&mut self, log: Log, key: Option<Bytes>, body: Bytes) -> Result<u64, Failure> {
        if !self.added.contains(&log) {
            if self.protocol == Protocol::First {
                self.add(log).await?;
            }
            self.added.push(log);
        }
        let data = PartitionProduceData::default().with_index(log.partition as i32);
        let data = vec![data.with_records(Some(self.batch(log, key, body)))];
        let request = ProduceRequest::default()
            .with_transactional_id(Some(text(&self.name)))
            .with_acks(-1)
            .with_timeout_ms(5_000)
            .with_topic_data(vec![TopicProduceData::default().with_name(text(log.topic)).with_partition_data(data)]);
        let version = self.version(11, 12);
        let answer = self
            .ask(Addressee::Leader(log), version, &request, |it| it.responses[0].partition_responses[0].error_code)
            .await?;
        *self.sequences.entry(log).or_default() += 1;
        Ok(answer.responses[0].partition_responses[0].base_offset as u64)
    }

    /// Takes part in a round of a group that reads one partition. Returns whether it is given that.
    pub(crate) async fn join(&mut self, group: &'static str, log: Log) -> anyhow::Result<bool> {
        let terms = Terms { group, topic: log.topic, partitions: 1, rebalance_millis: 1_000 };
        match self.seat.get_or_insert_default().join(&mut self.wire, terms).await {
            Ok(partitions) => Ok(!partitions.is_empty()),
            Err(Ending::Rejoin) => Ok(false),
            Err(Ending::Violation(error)) => Err(error),
        }
    }

    /// Commits an offset, as a member if it has joined.
    pub(crate) async fn commit_offset(&mut self, group: &'static str, log: Log, next: u64) -> Result<(), Failure> {
        let (producer, epoch) = self.holder;
        if self.protocol == Protocol::First {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(text(&self.name))
                .with_producer_id(producer.into())
                .with_producer_epoch(epoch)
                .with_group_id(text(group));
            self.ask(Addressee::Coordinator, 3, &request, |it| it.error_code).await?;
        }
        let offset = TxnOffsetCommitRequestPartition::default()
            .with_partition_index(log.partition as i32)
            .with_committed_offset(next as i64);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(text(log.topic)).with_partitions(vec![offset]);
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(text(&self.name))
            .with_producer_id(producer.into())
            .with_producer_epoch(epoch)
            .with_group_id(text(group))
            .with_member_id(self.seat.as_ref().map(|seat| seat.id.clone()).unwrap_or_default())
            .with_generation_id_or_member_epoch(self.seat.as_ref().map_or(-1, |seat| seat.generation))
            .with_topics(vec![topic]);
        let version = self.version(3, 5);
        self.ask(Addressee::Group(group), version, &request, |it| it.topics[0].partitions[0].error_code).await.map(drop)
    }

    /// A group's offset, once no transaction has it pending.
    pub(crate) async fn stable_offset(&mut self, group: &'static str, log: Log) -> Result<u64, Failure> {
        let topic = OffsetFetchRequestTopic::default().with_name(text(log.topic));
        let request = OffsetFetchRequest::default()
            .with_group_id(text(group))
            .with_topics(Some(vec![topic.with_partition_indexes(vec![log.partition as i32])]))
            .with_require_stable(true);
        let had_stragglers = self.has_stragglers;
        let answer = self.ask(Addressee::Group(group), 7, &request, |it| match it.error_code {
            0 => it.topics[0].partitions[0].error_code,
            code => code,
        });
        let answer = answer.await?;
        self.has_stragglers = had_stragglers;
        Ok(answer.topics[0].partitions[0].committed_offset.max(0) as u64)
    }

    pub(crate) async fn end(&mut self, is_commit: bool) -> Result<(), Failure> {
        let request = EndTxnRequest::default()
            .with_transactional_id(text(&self.name))
            .with_producer_id(self.holder.0.into())
            .with_producer_epoch(self.holder.1)
            .with_committed(is_commit);
        let answer = self.ask(Addressee::Coordinator, self.version(3, 5), &request, |it| it.error_code).await?;
        match self.protocol {
            Protocol::First => self.added.clear(),
            Protocol::Second => self.go_on_as((answer.producer_id.0, answer.producer_epoch)),
        }
        Ok(())
    }

    /// The address of its coordinator.
    pub(crate) async fn coordinator(&mut self) -> anyhow::Result<String> {
        self.wire.transaction_coordinator(&self.name).await
    }

    fn go_on_as(&mut self, holder: (i64, i16)) {
        (self.holder, self.sequences, self.added, self.has_stragglers) = (holder, BTreeMap::new(), Vec::new(), false);
    }

    fn version(&self, first: i16, second: i16) -> i16 {
        if self.protocol == Protocol::First { first } else { second }
    }

    async fn add(&mut self, log: Log) -> Result<(), Failure> {
        let topic = AddPartitionsToTxnTopic::default().with_name(text(log.topic));
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.name))
            .with_v3_and_below_producer_id(self.holder.0.into())
            .with_v3_and_below_producer_epoch(self.holder.1)
            .with_v3_and_below_topics(vec![topic.with_partitions(vec![log.partition as i32])]);
        self.ask(Addressee::Coordinator, 3, &request, |it| {
            it.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        })
        .await
        .map(drop)
    }

    fn batch(&self, log: Log, key: Option<Bytes>, body: Bytes) -> Bytes {
        let record = Record {
            transactional: true,
            control: false,
            delete_horizon: false,
            partition_leader_epoch: -1,
            producer_id: self.holder.0,
            producer_epoch: self.holder.1,
            timestamp_type: TimestampType::Creation,
            offset: 0,
            sequence: self.sequences.get(&log).copied().unwrap_or_default(),
            timestamp: Timestamp::from(self.cluster.env.clock.now()).0,
            key,
            value: Some(body),
            headers: Default::default(),
        };
        let (mut bytes, options) =
            (BytesMut::new(), RecordEncodeOptions { version: 2, compression: Compression::None });
        RecordBatchEncoder::encode(&mut bytes, [&record], &options).expect("it is well formed");
        bytes.freeze()
    }

    /// Repeats a request until its `code` says that it is done or refused.
    async fn ask<R: Request>(
        &mut self,
        to: Addressee,
        version: i16,
        request: &R,
        code: fn(&R::Response) -> i16,
    ) -> Result<R::Response, Failure> {
        let give_up_at = Instant::now() + PATIENCE;
        while Instant::now() < give_up_at {
            if let Ok(address) = self.take_address(to).await {
                let answer = self.wire.call(&address, version, request).await;
                match answer.map(|answer| (ResponseError::try_from_code(code(&answer)), answer)) {
                    Ok((None, answer)) => {
                        self.addresses.insert(to, address);
                        return Ok(answer);
                    }
                    Ok((Some(error), _)) if !error.is_retriable() => return Err(Failure::Refused(error)),
                    _ => self.has_stragglers = true,
                }
            }
            sleep(RETRY_PAUSE).await;
        }
        Err(Failure::Unanswered)
    }

    async fn take_address(&mut self, of: Addressee) -> anyhow::Result<String> {
        match (self.addresses.remove(&of), of) {
            (Some(address), _) => Ok(address),
            (_, Addressee::Coordinator) => self.coordinator().await,
            (_, Addressee::Group(group)) => self.wire.coordinator(group).await,
            (_, Addressee::Leader(log)) => self.wire.leader(log.topic, log.partition as i32).await,
        }
    }
}
