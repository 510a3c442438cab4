//! The frame of a share fetch's answer, in [`Pieces`].

use std::io;

use bytes::Bytes;
use kafka_protocol::messages::ShareFetchResponse;
use kafka_protocol::messages::share_fetch_response::{PartitionData, ShareFetchableTopicResponse};
use kafka_protocol::protocol::Encodable;
use uuid::Uuid;

use crate::frame::{Ending, Frame};
use crate::pieces::Pieces;
use crate::request::Header;

/// The topics in `fields` are empty.
#[derive(Default)]
pub(crate) struct Response {
    pub(super) fields: ShareFetchResponse,
    pub(super) topics: Vec<(Uuid, Vec<Partition>)>,
}

/// The records in `fields` are empty.
#[derive(Default)]
pub(super) struct Partition {
    pub(super) fields: PartitionData,
    pub(super) records: Vec<Bytes>,
}

impl Response {
    /// About the size of its frame.
    pub(super) fn size_bytes(&self) -> usize {
        let partitions = self.topics.iter().flat_map(|(_, partitions)| partitions);
        partitions.map(|it| it.fields.compute_size(2).unwrap_or_default() + it.records_bytes()).sum()
    }

    pub(crate) fn encode(&self, header: Header) -> Result<Frame, Ending> {
        Pieces::frame::<ShareFetchResponse>(header, |body| {
            let bare = self.fields.clone().with_node_endpoints(Vec::new());
            let endpoints = body.open(&self.fields, (&bare, 1), self.topics.len())?;
            for (id, partitions) in &self.topics {
                let fields = ShareFetchableTopicResponse::default().with_topic_id(*id);
                let tags = body.open(&fields, (&fields, 0), partitions.len())?;
                partitions.iter().try_for_each(|partition| partition.write(body))?;
                body.copy(&tags);
            }
            body.copy(&endpoints);
            Ok(())
        })
    }
}

impl Partition {
    fn records_bytes(&self) -> usize {
        self.records.iter().map(Bytes::len).sum()
    }

    fn write(&self, body: &mut Pieces) -> io::Result<()> {
        let bare = self.fields.clone().with_acquired_records(Vec::new());
        let acquired = body.open(&self.fields, (&bare, 1), self.records_bytes())?;
        self.records.iter().for_each(|piece| body.share(piece.clone()));
        body.copy(&acquired);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bytes::Buf;
    use kafka_protocol::messages::ApiKey;
    use kafka_protocol::messages::share_fetch_response::{AcquiredRecords, NodeEndpoint};
    use kafka_protocol::protocol::Message as _;

    use super::*;
    use crate::{frame, text};

    #[test]
    fn every_version_is_as_the_library_encodes_it_and_shares_its_large_runs() {
        let large = Bytes::from(vec![7; 1 << 20]);
        let partitions = || {
            let acquired = PartitionData::default().with_acquired_records(vec![AcquiredRecords::default(); 200]);
            let refused = PartitionData::default().with_error_code(6).with_error_message(Some(text("moved")));
            let taken = Partition { fields: acquired, records: vec!["header".into(), large.clone(), "small".into()] };
            vec![taken, Partition { fields: refused, records: Vec::new() }]
        };
        let fields = ShareFetchResponse::default().with_node_endpoints(vec![NodeEndpoint::default()]);
        let ids = [1, 2].map(Uuid::from_u128);
        let response = Response { fields: fields.clone(), topics: ids.map(|id| (id, partitions())).into() };
        let whole = |it: Partition| it.fields.with_records(Some(it.records.concat().into()));
        let topic =
            ShareFetchableTopicResponse::default().with_partitions(partitions().into_iter().map(whole).collect());
        let in_one_piece = fields.with_responses(ids.map(|id| topic.clone().with_topic_id(id)).into());

        for version in ShareFetchResponse::VERSIONS.min..=ShareFetchResponse::VERSIONS.max {
            let header = Header::parse([0, ApiKey::ShareFetch as u8, 0, version as u8, 0, 0, 0, 5], 100).unwrap();
            let mut frame = response.encode(header).unwrap();
            assert!(frame.clone().into_inner().iter().any(|piece| piece.as_ptr() == large.as_ptr()));
            assert!(frame.copy_to_bytes(frame.remaining()) == frame::encode(header, &in_one_piece).unwrap());
        }
    }
}
