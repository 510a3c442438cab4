//! The frame of a fetch's answer, in which large batches stay where they are.
//!
//! kafka-protocol encodes into one buffer. An answer has its topics, a topic its partitions and a partition its batches
//! as the last field before the tagged ones. So each is encoded with that field empty, and cut open there.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use tidelog_proto::StoredBatch;

use crate::frame::{self, Ending, Frame};
use crate::request::Header;

/// A smaller batch is copied, which costs less than a piece of its own.
const SHARED_BYTES: usize = 16 << 10;

/// In each of these, the list that is in `fields` is empty.
pub(crate) struct Response {
    pub(super) fields: FetchResponse,
    pub(super) topics: Vec<Topic>,
}

pub(super) struct Topic {
    pub(super) fields: FetchableTopicResponse,
    pub(super) partitions: Vec<Partition>,
}

#[derive(Default)]
pub(super) struct Partition {
    pub(super) fields: PartitionData,
    pub(super) batches: Vec<StoredBatch>,
    pub(super) leader_epoch: i32,
}

impl Response {
    pub(crate) fn encode(&self, header: Header) -> Result<Frame, Ending> {
        let mut body = Body {
            version: header.version,
            is_flexible: FetchResponse::header_version(header.version) > 0,
            finished: Vec::new(),
            growing: BytesMut::new(),
        };
        body.put_response(self).map_err(|error| format!("an answer cannot be encoded: {error}"))?;
        body.finished.push(body.growing.freeze());
        let start = frame::start::<FetchResponse>(header, body.finished.iter().map(Bytes::len).sum());
        Ok(std::iter::once(start.freeze()).chain(body.finished).collect())
    }
}

struct Body {
    version: i16,
    /// Whether lengths are varints, and tagged fields end each structure.
    is_flexible: bool,
    finished: Vec<Bytes>,
    growing: BytesMut,
}

impl Body {
    fn put_response(&mut self, Response { fields, topics }: &Response) -> io::Result<()> {
        let tags = self.open(fields, &FetchResponse::default(), topics.len())?;
        for Topic { fields, partitions } in topics {
            let tags = self.open(fields, fields, partitions.len())?;
            partitions.iter().try_for_each(|partition| self.put_partition(partition))?;
            self.growing.put_slice(&tags);
        }
        self.growing.put_slice(&tags);
        Ok(())
    }

    /// Only a partition that is refused has tagged fields, and it has no batches.
    fn put_partition(&mut self, Partition { fields, batches, leader_epoch }: &Partition) -> io::Result<()> {
        if batches.is_empty() {
            return fields.encode(&mut self.growing, self.version).map_err(io::Error::other);
        }
        let tags = self.open(fields, fields, batches.iter().map(|stored| stored.batch.size_bytes()).sum())?;
        for (start, rest) in batches.iter().map(|stored| stored.to_kafka(*leader_epoch)) {
            self.growing.put_slice(&start);
            if rest.len() < SHARED_BYTES {
                self.growing.put_slice(&rest);
            } else {
                self.finished.extend([self.growing.split().freeze(), rest]);
            }
        }
        self.growing.put_slice(&tags);
        Ok(())
    }

    /// Writes `fields` up to their list, which gets this `length`, and returns what follows that. Up to there, they have
    /// the size of `untagged`.
    fn open<T: Encodable>(&mut self, fields: &T, untagged: &T, length: usize) -> io::Result<Vec<u8>> {
        let (empty_list_bytes, no_tags_bytes) = if self.is_flexible { (1, 1) } else { (4, 0) };
        let tags_at =
            self.growing.len() + untagged.compute_size(self.version).map_err(io::Error::other)? - no_tags_bytes;
        fields.encode(&mut self.growing, self.version).map_err(io::Error::other)?;
        let tags = self.growing[tags_at..].to_vec();
        self.growing.truncate(tags_at - empty_list_bytes);
        if self.is_flexible {
            prost::encoding::encode_varint(length as u64 + 1, &mut self.growing);
        } else {
            self.growing.put_u32(length as u32);
        }
        Ok(tags)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Buf;
    use kafka_protocol::messages::ApiKey;
    use kafka_protocol::messages::fetch_response::{LeaderIdAndEpoch, NodeEndpoint};
    use kafka_protocol::protocol::Message as _;
    use tidelog_proto::batch::{BatchBuilder, Compression};
    use tidelog_proto::{Message, Offset, Timestamp};

    use super::*;
    use crate::text;

    fn partition(bodies: &[usize]) -> Partition {
        let stored = |(offset, body_bytes): (u64, &usize)| {
            let mut builder = BatchBuilder::default();
            builder.push(&Message::new(vec![7; *body_bytes]), Timestamp(1));
            StoredBatch { first_offset: Offset(offset), batch: builder.finish(Compression::None, None) }
        };
        let fields = PartitionData::default().with_high_watermark(9);
        Partition { fields, batches: (0..).zip(bodies).map(stored).collect(), leader_epoch: 3 }
    }

    fn response(version: i16) -> Response {
        let (mut fields, mut refused) = (FetchResponse::default(), partition(&[]));
        if version >= 16 {
            fields.node_endpoints.push(NodeEndpoint::default().with_host(text("elsewhere")));
            refused.fields.current_leader = LeaderIdAndEpoch::default().with_leader_epoch(4);
        }
        let topic = |partitions| Topic { fields: FetchableTopicResponse::default().with_topic(text("t")), partitions };
        let many = (0..200).map(|_| partition(&[1])).collect();
        Response { fields, topics: vec![topic(vec![partition(&[1, 1 << 20, SHARED_BYTES, 2]), refused]), topic(many)] }
    }

    fn in_one_piece(Response { fields, topics }: Response) -> FetchResponse {
        let partition = |Partition { fields, batches, leader_epoch }| {
            let parts = batches.iter().map(|stored| stored.to_kafka(leader_epoch));
            fields.with_records(Some(parts.flat_map(|(start, rest)| start.into_iter().chain(rest)).collect()))
        };
        let topic =
            |Topic { fields, partitions }| fields.with_partitions(partitions.into_iter().map(partition).collect());
        fields.with_responses(topics.into_iter().map(topic).collect())
    }

    #[test]
    fn every_version_is_as_the_library_encodes_it_and_shares_its_large_batches() {
        for version in FetchResponse::VERSIONS.min..=FetchResponse::VERSIONS.max {
            let prefix = [0, ApiKey::Fetch as u8, 0, version as u8, 0, 0, 0, 5];
            let (header, response) = (Header::parse(prefix, 100).unwrap(), response(version));
            let mut frame = response.encode(header).unwrap();
            let large = response.topics[0].partitions[0].batches[1].to_kafka(0).1;
            assert!(frame.clone().into_inner().iter().any(|piece| piece.as_ptr() == large.as_ptr()));
            let expected = frame::encode(header, &in_one_piece(response)).unwrap();
            assert!(frame.copy_to_bytes(frame.remaining()) == expected, "version {version}");
        }
    }
}
