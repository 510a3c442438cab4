//! A Kafka client with no will of its own: it sends what it is given.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ProduceRequest, ProduceResponse, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use tidelog_proto::batch::{Batch, BatchBuilder, Compression, ProducerStamp};
use tidelog_proto::{Message, ProducerId, Sequence, Timestamp};

use crate::harness::Node;

pub(super) struct Wire {
    stream: TcpStream,
    sent: i32,
}

impl Wire {
    pub(super) fn to(broker: &Node) -> Self {
        Self::over(TcpStream::connect(&broker.kafka).unwrap())
    }

    pub(super) fn over(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream, sent: 0 }
    }

    /// The broker may close the connection before it has read all of them.
    pub(super) fn send_bytes(&mut self, bytes: &[u8]) {
        drop(self.stream.write_all(bytes));
    }

    /// Returns the correlation id.
    pub(super) fn send<R: Request>(&mut self, version: i16, request: &R) -> i32 {
        self.sent += 1;
        self.send_bytes(&frame(self.sent, version, request));
        self.sent
    }

    /// The next frame, or `None` if the broker has closed the connection.
    pub(super) fn next_frame(&mut self) -> Option<Bytes> {
        let mut length = [0; 4];
        match self.stream.read_exact(&mut length) {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => return None,
            read => read.unwrap(),
        }
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.stream.read_exact(&mut frame).unwrap();
        Some(frame.into())
    }

    #[track_caller]
    pub(super) fn receive<Response: Decodable + HeaderVersion>(
        &mut self,
        correlation_id: i32,
        version: i16,
    ) -> Response {
        self.try_receive(correlation_id, version).expect("the broker has closed the connection")
    }

    #[track_caller]
    pub(super) fn try_receive<Response: Decodable + HeaderVersion>(
        &mut self,
        correlation_id: i32,
        version: i16,
    ) -> Option<Response> {
        let mut frame = self.next_frame()?;
        let header = ResponseHeader::decode(&mut frame, Response::header_version(version)).unwrap();
        let response = Response::decode(&mut frame, version).unwrap();
        assert_eq!((header.correlation_id, frame.len()), (correlation_id, 0));
        Some(response)
    }

    #[track_caller]
    pub(super) fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        let id = self.send(version, request);
        self.receive(id, version)
    }

    /// Says that nothing more will be sent.
    pub(super) fn finish(&self) {
        drop(self.stream.shutdown(std::net::Shutdown::Write));
    }

    /// The error code and the offset that a batch for partition 0 gets.
    #[track_caller]
    pub(super) fn publish(&mut self, topic: &str, batch: impl Into<Bytes>) -> (i16, i64) {
        outcome(&self.call(8, &publishing(topic, batch)))
    }
}

pub(super) fn frame<R: Request>(correlation_id: i32, version: i16, request: &R) -> Vec<u8> {
    let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
    let mut bytes = Vec::new();
    header.with_correlation_id(correlation_id).encode(&mut bytes, R::header_version(version)).unwrap();
    request.encode(&mut bytes, version).unwrap();
    [&(bytes.len() as u32).to_be_bytes(), &bytes[..]].concat()
}

pub(super) fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

pub(super) fn batch(messages: &[Message], compression: Compression) -> Batch {
    let mut builder = BatchBuilder::default();
    messages.iter().for_each(|message| builder.push(message, Timestamp(1)));
    builder.finish(compression, None)
}

pub(super) fn one_message(body: impl Into<Bytes>) -> Batch {
    batch(&[Message::new(body)], Compression::None)
}

/// An idempotent producer's batch, whose one message is its sequence.
pub(super) fn in_sequence(sequence: u32) -> Batch {
    let stamp = ProducerStamp { id: ProducerId(7), epoch: 0, sequence: Sequence(sequence) };
    one_message(sequence.to_string()).stamped(Some(stamp))
}

pub(super) fn publishing(topic: &str, batch: impl Into<Bytes>) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_records(Some(batch.into()));
    let topic = TopicProduceData::default().with_name(text(topic)).with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(-1).with_topic_data(vec![topic])
}

pub(super) fn outcome(response: &ProduceResponse) -> (i16, i64) {
    let partition = &response.responses[0].partition_responses[0];
    (partition.error_code, partition.base_offset)
}

/// A fetch that does not wait, with an offset for each partition from 0 on.
pub(super) fn fetching(topic: &str, offsets: &[i64]) -> FetchRequest {
    let partitions = (0..).zip(offsets).map(|(number, offset)| {
        FetchPartition::default().with_partition(number).with_fetch_offset(*offset).with_partition_max_bytes(1 << 20)
    });
    FetchRequest::default()
        .with_topics(vec![FetchTopic::default().with_topic(text(topic)).with_partitions(partitions.collect())])
}
