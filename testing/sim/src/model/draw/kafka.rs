//! Transactions through Kafka's door, under both of its protocols.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, FetchRequest, InitProducerIdRequest,
    ProduceRequest, TxnOffsetCommitRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};
use kafka_protocol::records::{
    Compression, Record, RecordBatchDecoder, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};
use tidelog_proto::routing::partition_for;
use tidelog_proto::wire::v1;
use tidelog_proto::{Message, duration_to_wire};
use tokio::time::{Instant, sleep};

use super::topics::KEYS;
use crate::model::coverage::{ADD_OFFSETS, ADD_PARTITIONS, END, FETCH, INIT_PRODUCER, OFFSET_COMMIT, PRODUCE};
use crate::model::spec::{CommittedPage, Part, meanings};
use crate::model::{Model, PATIENCE, Rule, Sequence, brief};

/// The transactional ids of the producers under the first protocol, and under the second.
pub(super) const NAMES: [&str; 2] = ["first", "second"];

const READ_COMMITTED: i8 = 1;

/// A partition may forget the sequence of a producer that is older.
const LIFE: Duration = Duration::from_secs(86_400);

type Outcome<T> = Result<T, ResponseError>;

fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

fn is_under_first(transaction: &v1::Transaction) -> bool {
    transaction.name == NAMES[0]
}

impl Sequence {
    /// The next request of one of the producers. Rarely it is a late one, or one of a producer that has been fenced.
    pub(super) async fn transact_through_kafka(&mut self) -> Result<()> {
        let name = self.dice.pick(&NAMES);
        self.caller = None;
        let given = self.model.producers.get(name).map_or(&[][..], |producer| &producer.given);
        let young = given.iter().rev().take(3).filter(|(_, at)| self.model.now.since(*at) < LIFE);
        let young = Vec::from_iter(young.map(|(transaction, _)| transaction.clone()));
        let is_over = self.model.producers.get(name).is_some_and(|producer| producer.current.is_none());
        if young.is_empty() || self.dice.one_in(if is_over { 2 } else { 12 }) {
            return self.init_producer(name).await;
        }
        let transaction = self.maybe(6, &young).unwrap_or_else(|| young[0].clone());
        match self.dice.between(0..=7) {
            0..=3 => self.produce(transaction).await,
            4 => self.commit_through_kafka(transaction).await,
            _ => self.end_through_kafka(transaction).await,
        }
    }

    async fn init_producer(&mut self, name: &str) -> Result<()> {
        let timeout = Duration::from_secs(self.dice.pick(&[2, 3_600, 3_600, 3_600]));
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(name)))
            .with_transaction_timeout_ms(timeout.as_millis() as i32);
        let outcome = self.ask(4, request, |it| it.error_code).await?.map(|it| {
            let (producer, epoch) = (it.producer_id.0 as u64, it.producer_epoch as u32);
            v1::BeginResponse { transaction: Some(v1::Transaction { name: name.to_owned(), producer, epoch }) }
        });
        let request = v1::BeginRequest { name: name.to_owned(), timeout: Some(duration_to_wire(timeout)) };
        self.record_kafka(INIT_PRODUCER, request, outcome, Model::begin);
        Ok(())
    }

    async fn produce(&mut self, transaction: v1::Transaction) -> Result<()> {
        let topic = self.any_topic();
        let Some(known) = self.model.topics.get(&topic).filter(|it| it.room() > 0 && !self.gets_letters(&topic)) else {
            return Ok(());
        };
        self.memory.messages += 1;
        let (key, body) = (Bytes::from(self.dice.pick(&KEYS)), Bytes::from(self.memory.messages.to_string()));
        let partition =
            partition_for(&Message::default().with_key(key.clone()), known.settings.partitions).unwrap_or(0);
        let run = (transaction.producer, transaction.epoch, known.id, partition);
        self.add(&transaction, Part::Partition(topic.clone(), partition)).await?;

        let record = Record {
            transactional: true,
            control: false,
            delete_horizon: false,
            partition_leader_epoch: -1,
            producer_id: transaction.producer as i64,
            producer_epoch: transaction.epoch as i16,
            timestamp_type: TimestampType::Creation,
            offset: 0,
            sequence: self.memory.sequences.get(&run).copied().unwrap_or(0),
            timestamp: self.model.now.0,
            key: Some(key.clone()),
            value: Some(body.clone()),
            headers: Default::default(),
        };
        let (mut batch, options) =
            (BytesMut::new(), RecordEncodeOptions { version: 2, compression: Compression::None });
        RecordBatchEncoder::encode(&mut batch, [&record], &options)?;
        let data = PartitionProduceData::default().with_index(partition as i32).with_records(Some(batch.freeze()));
        let request = ProduceRequest::default()
            .with_transactional_id(Some(text(&transaction.name)))
            .with_acks(-1)
            .with_topic_data(vec![TopicProduceData::default().with_name(text(&topic)).with_partition_data(vec![data])]);
        let version = if is_under_first(&transaction) { 11 } else { 12 };
        let outcome = self.ask(version, request, |it| it.responses[0].partition_responses[0].error_code).await?;
        *self.memory.sequences.entry(run).or_default() += i32::from(outcome.is_ok());

        let published = outcome.map(|it| {
            let offset = Some(it.responses[0].partition_responses[0].base_offset as u64);
            vec![v1::PublishResponse { results: vec![v1::PublishResult { partition, offset, ..Default::default() }] }]
        });
        let messages = vec![v1::Message { key: Some(key), body: Some(body), ..Default::default() }];
        let actions = v1::Actions { publish: vec![v1::Publication { topic, messages }], ..Default::default() };
        self.record_step(PRODUCE, transaction, actions, published);
        Ok(())
    }

    async fn commit_through_kafka(&mut self, transaction: v1::Transaction) -> Result<()> {
        let (group, topic) = (self.any_group(), self.topic_for_group());
        let (partition, offset) = self.any_place(&topic);
        if self.model.topics.get(&topic).and_then(|it| it.logs.get(partition as usize)).is_none_or(|it| offset > it.end)
        {
            return Ok(());
        }
        self.add(&transaction, Part::Offsets).await?;
        let asked = TxnOffsetCommitRequestPartition::default()
            .with_partition_index(partition as i32)
            .with_committed_offset(offset as i64);
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(text(&transaction.name))
            .with_producer_id((transaction.producer as i64).into())
            .with_producer_epoch(transaction.epoch as i16)
            .with_group_id(text(&group))
            .with_topics(vec![
                TxnOffsetCommitRequestTopic::default().with_name(text(&topic)).with_partitions(vec![asked]),
            ]);
        let version = if is_under_first(&transaction) { 3 } else { 5 };
        let outcome = self.ask(version, request, |it| it.topics[0].partitions[0].error_code).await?;
        let offsets = vec![v1::PartitionOffset { topic, partition, offset }];
        let actions =
            v1::Actions { commit: vec![v1::OffsetCommit { group, member_id: 0, offsets }], ..Default::default() };
        self.record_step(OFFSET_COMMIT, transaction, actions, outcome.map(|_| Vec::new()));
        Ok(())
    }

    /// Under the first protocol, and most often.
    async fn add(&mut self, transaction: &v1::Transaction, part: Part) -> Result<()> {
        if !is_under_first(transaction) || self.dice.one_in(6) {
            return Ok(());
        }
        let (producer, epoch) = ((transaction.producer as i64).into(), transaction.epoch as i16);
        let (method, outcome) = if let Part::Partition(topic, partition) = &part {
            let topic = AddPartitionsToTxnTopic::default().with_name(text(topic));
            let request = AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(text(&transaction.name))
                .with_v3_and_below_producer_id(producer)
                .with_v3_and_below_producer_epoch(epoch)
                .with_v3_and_below_topics(vec![topic.with_partitions(vec![*partition as i32])]);
            let asking = self
                .ask(3, request, |it| it.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code);
            (ADD_PARTITIONS, asking.await?.map(drop))
        } else {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(text(&transaction.name))
                .with_producer_id(producer)
                .with_producer_epoch(epoch)
                .with_group_id(text("g"));
            (ADD_OFFSETS, self.ask(3, request, |it| it.error_code).await?.map(drop))
        };
        self.record_kafka(method, (transaction.clone(), part), outcome, Model::add_part);
        Ok(())
    }

    async fn end_through_kafka(&mut self, transaction: v1::Transaction) -> Result<()> {
        let is_commit = self.dice.one_in(2);
        let request = EndTxnRequest::default()
            .with_transactional_id(text(&transaction.name))
            .with_producer_id((transaction.producer as i64).into())
            .with_producer_epoch(transaction.epoch as i16)
            .with_committed(is_commit);
        if is_under_first(&transaction) {
            let outcome = self.ask(3, request, |it| it.error_code).await?.map(drop);
            self.record_kafka(END, (transaction, is_commit), outcome, Model::end_keeping_epoch);
        } else {
            let next = self.ask(5, request, |it| it.error_code).await?.map(|it| {
                Some(v1::Transaction {
                    producer: it.producer_id.0 as u64,
                    epoch: it.producer_epoch as u32,
                    ..transaction.clone()
                })
            });
            self.record_kafka(END, (transaction, is_commit), next, Model::end_raising_epoch);
        }
        Ok(())
    }

    pub(super) async fn fetch_committed(&mut self) -> Result<()> {
        let topic = self.any_topic();
        let (partition, from) = self.any_place(&topic);
        if self.model.topics.get(&topic).is_none_or(|it| partition >= it.settings.partitions) {
            return Ok(());
        }
        let asked = FetchPartition::default().with_partition(partition as i32).with_fetch_offset(from as i64);
        let asked = vec![asked.with_partition_max_bytes(1 << 20)];
        let request = FetchRequest::default()
            .with_isolation_level(READ_COMMITTED)
            .with_topics(vec![FetchTopic::default().with_topic(text(&topic)).with_partitions(asked)]);
        self.caller = None;
        let mut outcome = self.ask(11, request, |it| it.responses[0].partitions[0].error_code).await?;
        let mut page = CommittedPage::default();
        if let Ok(fetched) = outcome.as_mut().map(|it| &mut it.responses[0].partitions[0]) {
            (page.stable_offset, page.high_watermark) =
                (fetched.last_stable_offset as u64, fetched.high_watermark as u64);
            let batches = RecordBatchDecoder::decode_all(&mut fetched.records.take().unwrap_or_default())?;
            let messages = batches.into_iter().flat_map(|batch| batch.records).filter(|record| !record.control);
            page.offsets = messages.map(|record| record.offset as u64).filter(|offset| *offset >= from).collect();
        }
        self.record_kafka(FETCH, (topic, partition, from), outcome.map(|_| page), Model::fetch_committed);
        Ok(())
    }

    /// Asks any broker, until the `code` of an answer does not say to ask again.
    async fn ask<R: Request + Clone>(
        &self,
        version: i16,
        request: R,
        code: fn(&R::Response) -> i16,
    ) -> Result<Outcome<R::Response>> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let answer = self.door().call_kafka(version, request.clone()).await?;
            match ResponseError::try_from_code(code(&answer)) {
                None => return Ok(Ok(answer)),
                Some(ResponseError::NotLeaderOrFollower) if Instant::now() < deadline => {}
                Some(error) if error.is_retriable() => bail!("the request with the key {} got {error:?}", R::KEY),
                Some(error) => return Ok(Err(error)),
            }
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn record_step(
        &mut self,
        method: &str,
        transaction: v1::Transaction,
        actions: v1::Actions,
        published: Outcome<Vec<v1::PublishResponse>>,
    ) {
        let rule = if is_under_first(&transaction) { Model::step_in_added } else { Model::step };
        let request = v1::StepRequest { transaction: Some(transaction), actions: Some(actions) };
        self.record_kafka(method, request, published.map(|published| v1::StepResponse { published }), rule);
    }

    /// A refusal is right if any of its meanings is.
    fn record_kafka<Asked: Debug + 'static, Told: Debug + 'static>(
        &mut self,
        method: &str,
        request: Asked,
        outcome: Outcome<Told>,
        rule: Rule<Asked, Told>,
    ) {
        self.drawn.extend(outcome.is_ok().then(|| method.to_owned()));
        let line = format!("{method} {}\n       -> {:.300}", brief(&request), brief(&outcome));
        let answers =
            outcome.map_or_else(|error| meanings(error).into_iter().map(Err).collect(), |told| vec![Ok(told)]);
        self.expect(line, move |model| {
            let mut verdicts = answers.iter().map(|it| model.judge(None, it, |model| rule(model, &request, it)));
            let first = verdicts.next().expect("each has a meaning");
            first.or_else(|objection| verdicts.find(Result::is_ok).unwrap_or(Err(objection)))
        });
    }
}
