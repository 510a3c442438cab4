//! The frame of a fetch's answer, in [`Pieces`].

use std::io;

use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use tidelog_proto::StoredBatch;

use crate::frame::{Ending, Frame};
use crate::pieces::Pieces;
use crate::request::Header;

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
        Pieces::frame::<FetchResponse>(header, |body| {
            let tags = body.open(&self.fields, (&FetchResponse::default(), 0), self.topics.len())?;
            for Topic { fields, partitions } in &self.topics {
                let tags = body.open(fields, (fields, 0), partitions.len())?;
                partitions.iter().try_for_each(|partition| partition.write(body))?;
                body.copy(&tags);
            }
            body.copy(&tags);
            Ok(())
        })
    }
}

impl Partition {
    /// Only one that is refused has tagged fields, and it has no batches.
    fn write(&self, body: &mut Pieces) -> io::Result<()> {
        let Self { fields, batches, leader_epoch } = self;
        if batches.is_empty() {
            return body.encode(fields);
        }
        let tags = body.open(fields, (fields, 0), batches.iter().map(|stored| stored.batch.size_bytes()).sum())?;
        for (start, rest) in batches.iter().map(|stored| stored.to_kafka(*leader_epoch)) {
            body.copy(&start);
            body.share(rest);
        }
        body.copy(&tags);
        Ok(())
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
    use crate::pieces::SHARED_BYTES;
    use crate::{frame, text};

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
