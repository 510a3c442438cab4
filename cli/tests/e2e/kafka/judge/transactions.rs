//! The life of a transactional id, by either protocol, on a topic of its own.
//!
//! Kafka writes markers after it has answered, and refuses the producer meanwhile. So each end is waited for.

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::*;
use kafka_protocol::records::{Compression, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType};

use super::messages::lately;
use super::side::Side;
use crate::harness::wait_until;
use crate::kafka::wire::{fetching, outcome, publishing, text};

/// COORDINATOR_LOAD_IN_PROGRESS, COORDINATOR_NOT_AVAILABLE, NOT_COORDINATOR and CONCURRENT_TRANSACTIONS.
const TRY_AGAIN: [i16; 4] = [14, 15, 16, 51];

struct Life<'a> {
    side: &'a mut Side,
    /// Of the transactional id, its topic and its group.
    name: String,
    /// KIP-890, which the versions of requests select.
    is_second: bool,
    producer: ProducerId,
    epoch: i16,
    /// How often the epoch has risen.
    rises: u32,
    sequences: [i32; 2],
    is_open: bool,
}

pub(super) fn live(side: &mut Side) {
    let (name, is_second) = (format!("step-{}-of-{}", side.step, side.seed), side.one_in(2));
    let topic = create_topics_request::CreatableTopic::default().with_name(text(&name)).with_num_partitions(2);
    let topics = vec![topic.with_replication_factor(-1)];
    side.change(4, &CreateTopicsRequest::default().with_topics(topics).with_timeout_ms(30_000));
    side.aside(3, &FindCoordinatorRequest::default().with_key_type(1).with_key(text(&name)));
    let mut life = Life {
        side,
        name,
        is_second,
        producer: ProducerId(-1),
        epoch: -1,
        rises: 0,
        sequences: [0; 2],
        is_open: false,
    };

    life.describe();
    life.init();
    for _ in 0..14 {
        let steps: [fn(&mut Life); 10] = [
            |it| it.produce(),
            |it| it.produce(),
            |it| it.produce(),
            |it| it.commit_offset(),
            |it| it.end(),
            |it| it.end(),
            |it| it.init(),
            |it| it.describe(),
            |it| it.read(),
            |it| it.read(),
        ];
        life.side.pick(&steps)(&mut life);
    }
    life.init();
    life.read();
}

impl Life<'_> {
    /// The producer, or now and then one that is not quite it.
    fn claim(&mut self) -> (ProducerId, i16) {
        match self.side.mostly("", &["stranger", "behind"]) {
            "stranger" => (ProducerId(self.producer.0 ^ 1 << 40), self.epoch),
            "behind" if self.rises > 3 => (self.producer, 0),
            _ => (self.producer, self.epoch),
        }
    }

    fn version(&mut self, first: &[i16], second: &[i16]) -> i16 {
        self.side.pick(if self.is_second { second } else { first })
    }

    fn status(&mut self) -> DescribeTransactionsResponse {
        let (request, mut response) =
            (DescribeTransactionsRequest::default().with_transactional_ids(vec![text(&self.name)]), None);
        wait_until("markers", || {
            let state = &response.insert(self.side.aside(0, &request)).transaction_states[0];
            !TRY_AGAIN.contains(&state.error_code) && !state.transaction_state.starts_with("Prepare")
        });
        response.unwrap()
    }

    fn init(&mut self) {
        let (version, timeout) = (self.version(&[0, 2, 3, 4], &[5]), self.side.mostly(600_000, &[0, i32::MAX]));
        let request = InitProducerIdRequest::default().with_transactional_id(Some(text(&self.name)));
        if timeout != 600_000 {
            self.side.call(version, &request.clone().with_transaction_timeout_ms(timeout));
        }
        let (request, mut response) = (request.with_transaction_timeout_ms(600_000), None);
        wait_until("an id", || !TRY_AGAIN.contains(&response.insert(self.side.aside(version, &request)).error_code));
        let response = response.unwrap();
        let rise = self.go_on_as(response.producer_id, response.producer_epoch);
        self.is_open = false;
        self.side.note(version, &request, &response.with_producer_epoch(rise));
        self.status();
    }

    /// Returns by how much the epoch has risen.
    fn go_on_as(&mut self, producer: ProducerId, epoch: i16) -> i16 {
        (self.producer, self.sequences, self.rises) = (producer, [0; 2], self.rises + 1);
        epoch - std::mem::replace(&mut self.epoch, epoch)
    }

    fn add_partition(&mut self, partition: i32) -> bool {
        let ((producer, epoch), version) = (self.claim(), self.side.pick(&[0, 1, 2, 3]));
        let topic = add_partitions_to_txn_request::AddPartitionsToTxnTopic::default().with_name(text(&self.name));
        let partitions = if self.side.one_in(8) { vec![partition, 9] } else { vec![partition] };
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.name))
            .with_v3_and_below_producer_id(producer)
            .with_v3_and_below_producer_epoch(epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(partitions)]);
        let response = self.side.call(version, &request);
        response.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code == 0
    }

    fn produce(&mut self) {
        let (partition, version) = (self.side.pick(&[0, 0, 1]), self.version(&[3, 8, 10, 11], &[12, 13]));
        if !self.is_second && !self.side.one_in(8) {
            self.is_open |= self.add_partition(partition);
        }
        let mut request = publishing(&self.name, self.batch(partition)).with_timeout_ms(30_000);
        request.transactional_id = Some(text(&self.name));
        request.topic_data[0].topic_id = self.side.id(&text(&self.name));
        request.topic_data[0].partition_data[0].index = partition;
        for _ in 0..self.side.mostly(1, &[2]) {
            let response = self.side.aside(version, &request);
            self.side.note(version, &(&self.name, partition, self.is_open, self.sequences), &response);
            if outcome(&response).0 != 0 {
                return;
            }
        }
        self.sequences[partition as usize] += 1;
        self.is_open = true;
    }

    fn batch(&self, partition: i32) -> Bytes {
        let record = Record {
            transactional: true,
            control: false,
            delete_horizon: false,
            partition_leader_epoch: -1,
            producer_id: self.producer.0,
            producer_epoch: self.epoch,
            timestamp_type: TimestampType::Creation,
            offset: 0,
            sequence: self.sequences[partition as usize],
            timestamp: lately(),
            key: None,
            value: Some("paid".into()),
            headers: Default::default(),
        };
        let mut batch = BytesMut::new();
        RecordBatchEncoder::encode(
            &mut batch,
            [&record],
            &RecordEncodeOptions { version: 2, compression: Compression::None },
        )
        .unwrap();
        batch.freeze()
    }

    fn commit_offset(&mut self) {
        let ((producer, epoch), version) = (self.claim(), self.version(&[0, 2, 3, 4], &[5]));
        if !self.is_second && !self.side.one_in(8) {
            let request = AddOffsetsToTxnRequest::default().with_transactional_id(text(&self.name));
            let request = request.with_producer_id(producer).with_producer_epoch(epoch).with_group_id(text(&self.name));
            self.is_open |= self.side.call(version, &request).error_code == 0;
        }
        let offset = txn_offset_commit_request::TxnOffsetCommitRequestPartition::default();
        let topic = txn_offset_commit_request::TxnOffsetCommitRequestTopic::default().with_name(text(&self.name));
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(text(&self.name))
            .with_group_id(text(&self.name))
            .with_producer_id(self.producer)
            .with_producer_epoch(self.epoch)
            .with_topics(vec![topic.with_partitions(vec![offset.with_partition_index(self.side.pick(&[0, 1]))])]);
        self.is_open |= self.side.call(version, &request).topics[0].partitions[0].error_code == 0;
    }

    /// Ends the transaction, and now and then says so again, or the opposite.
    fn end(&mut self) {
        let ((producer, epoch), version) = (self.claim(), self.version(&[0, 1, 2, 3, 4], &[5]));
        let request = EndTxnRequest::default().with_transactional_id(text(&self.name)).with_producer_id(producer);
        let request = request.with_producer_epoch(epoch).with_committed(self.side.one_in(2));
        let again = request.clone().with_committed(self.side.one_in(2));
        let response = self.call_end(version, &request);
        if response.error_code == 0 {
            if self.side.one_in(3) {
                self.call_end(version, &again);
            }
            self.is_open = false;
            if self.is_second {
                self.go_on_as(response.producer_id, response.producer_epoch);
            }
        }
    }

    fn call_end(&mut self, version: i16, request: &EndTxnRequest) -> EndTxnResponse {
        let response = self.side.aside(version, request);
        let is_same = ProducerId((response.producer_id == self.producer).into());
        let rise = if response.producer_epoch < 0 { -1 } else { response.producer_epoch - self.epoch };
        self.side.note(
            version,
            &(request, self.is_open),
            &response.clone().with_producer_id(is_same).with_producer_epoch(rise),
        );
        self.status();
        response
    }

    fn describe(&mut self) {
        let mut status = self.status();
        let state = &mut status.transaction_states[0];
        (state.producer_id.0, state.transaction_start_time_ms) = (0, state.transaction_start_time_ms.signum());
        state.producer_epoch -= self.epoch.max(0);
        state.topics.retain(|it| it.topic.as_str() != "__consumer_offsets");
        self.side.note(0, &self.name, &status);

        let (version, mut request) =
            (self.side.version::<ListTransactionsRequest>(), ListTransactionsRequest::default());
        request
            .state_filters
            .extend(self.side.one_in(2).then(|| text(self.side.pick(&["Ongoing", "Empty", "Unheard"]))));
        let mut listed = self.side.aside(version, &request);
        listed.transaction_states.retain(|it| it.transactional_id.as_str() == self.name);
        listed.transaction_states.iter_mut().for_each(|it| it.producer_id.0 = 0);
        self.side.note(version, &request, &listed);
    }

    fn read(&mut self) {
        // Version 4 always reads what is committed, for the sake of clients that know no markers.
        let (version, isolation) = (self.side.pick(&[5, 11, 12]), self.side.pick(&[0, 1]));
        let request = fetching(&self.name, &[0, 0]).with_isolation_level(isolation).with_max_bytes(1 << 20);
        let mut response = self.side.aside(version, &request);
        for partition in &mut response.responses[0].partitions {
            let aborted = partition.aborted_transactions.take().unwrap_or_default();
            let firsts = Vec::from_iter(aborted.iter().map(|it| it.first_offset));
            partition.records = partition.records.take().map(|records| as_consumed(records, &firsts));
        }
        self.side.note(version, &request, &response);

        let end = list_offsets_request::ListOffsetsPartition::default().with_timestamp(-1);
        let topic = list_offsets_request::ListOffsetsTopic::default().with_name(text(&self.name));
        let request = ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_isolation_level(isolation);
        self.side.call(7, &request.with_topics(vec![topic.with_partitions(vec![end])]));

        let topic = offset_fetch_request::OffsetFetchRequestTopic::default().with_name(text(&self.name));
        let request = OffsetFetchRequest::default().with_group_id(text(&self.name)).with_require_stable(isolation == 1);
        self.side.call(7, &request.with_topics(Some(vec![topic.with_partition_indexes(vec![0, 1])])));
    }
}

/// The offsets that a consumer hands on, once it has dropped markers and the transactions that begin at `aborted`.
fn as_consumed(mut records: Bytes, aborted: &[i64]) -> Bytes {
    let (mut kept, mut is_aborted) = (Vec::new(), false);
    let batches = kafka_protocol::records::RecordBatchDecoder::decode_all(&mut records).unwrap();
    for record in batches.into_iter().flat_map(|batch| batch.records) {
        is_aborted = !record.control && (is_aborted || aborted.contains(&record.offset));
        kept.extend((!record.control && !is_aborted).then_some(record.offset));
    }
    format!("{kept:?}").into()
}
