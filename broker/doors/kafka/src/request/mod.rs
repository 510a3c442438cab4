//! The requests that the door serves, and the way from a frame to one of them.
//!
//! ```text
//! API key i16   version i16   correlation id i32   client id (a text)   tagged fields, in flexible versions   body
//! ```

#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use bytes::{Buf, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Message;
use prost::encoding::decode_varint;
use tidelog_proto::limits;

use super::bounded;

/// The API key, the version and the correlation id.
pub(super) const PREFIX_BYTES: usize = 8;

/// The largest request that carries no batches.
const PLAIN_REQUEST_BYTES: usize = 8 << 20;

/// How many fields a kind of request may have, and what each may cost while it is served: its share of the decoded form,
/// of the futures and of the answer.
#[derive(Clone, Copy)]
struct Budget {
    fields: usize,
    field_bytes: usize,
}

/// For a request that lists partitions or members, of which 100,000 fit.
const MANY: Budget = Budget { fields: 1_000_000, field_bytes: 200 };

/// For one whose elements each cost much work.
const FEW: Budget = Budget { fields: 50_000, field_bytes: 512 };

/// For one whose elements each get a long answer.
const LONG: Budget = Budget { field_bytes: 4 << 10, ..FEW };

/// One kind of request.
pub(super) struct Api {
    key: ApiKey,
    versions: RangeInclusive<i16>,
    budget: Budget,
    decode: Decoder,
}

/// From a body, its version and the most fields that it may have, to a request and the fields that it has.
type Decoder = fn(Bytes, i16, usize) -> Result<(Request, usize), String>;

macro_rules! apis {
    ($($key:ident($body:ty) $(up to $newest:literal)?: $budget:expr,)*) => {
        /// A request's body.
        #[derive(Debug)]
        pub(super) enum Request {
            $($key($body),)*
        }

        const APIS: &[Api] = &[$(Api {
            key: ApiKey::$key,
            versions: <$body>::VERSIONS.min..=[$($newest,)? <$body>::VERSIONS.max][0],
            budget: $budget,
            decode: |body, version, most| {
                bounded::decode(body, version, most).map(|(body, fields)| (Request::$key(body), fields))
            },
        },)*];
    };
}

// Each is served in every version that kafka-protocol has, but for those that only Kafka's own brokers send.
apis! {
    ApiVersions(ApiVersionsRequest): FEW,
    SaslHandshake(SaslHandshakeRequest): FEW,
    SaslAuthenticate(SaslAuthenticateRequest): FEW,

    Metadata(MetadataRequest): MANY,
    Produce(ProduceRequest): MANY,
    InitProducerId(InitProducerIdRequest): FEW,
    AddPartitionsToTxn(AddPartitionsToTxnRequest) up to 3: MANY,
    AddOffsetsToTxn(AddOffsetsToTxnRequest): FEW,
    TxnOffsetCommit(TxnOffsetCommitRequest): MANY,
    EndTxn(EndTxnRequest): FEW,
    ListTransactions(ListTransactionsRequest): FEW,
    DescribeTransactions(DescribeTransactionsRequest): LONG,
    WriteTxnMarkers(WriteTxnMarkersRequest): FEW,
    Fetch(FetchRequest): MANY,
    ListOffsets(ListOffsetsRequest): MANY,
    OffsetForLeaderEpoch(OffsetForLeaderEpochRequest): MANY,

    CreateTopics(CreateTopicsRequest): LONG,
    DeleteTopics(DeleteTopicsRequest): FEW,
    CreatePartitions(CreatePartitionsRequest): FEW,
    DescribeConfigs(DescribeConfigsRequest): LONG,
    AlterConfigs(AlterConfigsRequest): FEW,
    IncrementalAlterConfigs(IncrementalAlterConfigsRequest): FEW,
    ListConfigResources(ListConfigResourcesRequest): FEW,
    DeleteRecords(DeleteRecordsRequest): MANY,

    FindCoordinator(FindCoordinatorRequest): FEW,
    ConsumerGroupHeartbeat(ConsumerGroupHeartbeatRequest): MANY,
    JoinGroup(JoinGroupRequest): FEW,
    SyncGroup(SyncGroupRequest): MANY,
    Heartbeat(HeartbeatRequest): FEW,
    LeaveGroup(LeaveGroupRequest): FEW,
    OffsetCommit(OffsetCommitRequest): MANY,
    OffsetFetch(OffsetFetchRequest): MANY,
    OffsetDelete(OffsetDeleteRequest): MANY,
    ListGroups(ListGroupsRequest): FEW,
    DescribeGroups(DescribeGroupsRequest): LONG,
    ConsumerGroupDescribe(ConsumerGroupDescribeRequest): LONG,
    DeleteGroups(DeleteGroupsRequest): FEW,

    ShareGroupHeartbeat(ShareGroupHeartbeatRequest): FEW,
    ShareFetch(ShareFetchRequest): MANY,
    ShareAcknowledge(ShareAcknowledgeRequest): MANY,
    ShareGroupDescribe(ShareGroupDescribeRequest): LONG,
    DescribeShareGroupOffsets(DescribeShareGroupOffsetsRequest): MANY,
    AlterShareGroupOffsets(AlterShareGroupOffsetsRequest): MANY,
    DeleteShareGroupOffsets(DeleteShareGroupOffsetsRequest): FEW,

    DescribeCluster(DescribeClusterRequest): FEW,
    DescribeTopicPartitions(DescribeTopicPartitionsRequest): MANY,
    DescribeLogDirs(DescribeLogDirsRequest): MANY,
    DescribeProducers(DescribeProducersRequest): LONG,
    ListPartitionReassignments(ListPartitionReassignmentsRequest): MANY,
    DescribeAcls(DescribeAclsRequest): FEW,
    CreateAcls(CreateAclsRequest): FEW,
    DeleteAcls(DeleteAclsRequest): FEW,
    DescribeClientQuotas(DescribeClientQuotasRequest): FEW,
    AlterClientQuotas(AlterClientQuotasRequest): FEW,
}

/// What is known of a request from its first bytes.
#[derive(Clone, Copy)]
pub(super) struct Header {
    api: &'static Api,
    pub(super) version: i16,
    pub(super) correlation_id: i32,
}

/// A request that has been read whole.
pub(super) struct Decoded {
    pub(super) request: Request,
    pub(super) client_id: Bytes,
    /// The memory that serving it takes, beside any batches.
    pub(super) cost_bytes: usize,
}

impl Header {
    /// Refuses what is not Kafka, is not served or is too large, before the rest of its frame is read.
    pub(super) fn parse(prefix: [u8; PREFIX_BYTES], frame_bytes: usize) -> Result<Self, String> {
        let mut prefix = &prefix[..];
        let (key, version, correlation_id) = (prefix.get_i16(), prefix.get_i16(), prefix.get_i32());
        let api = APIS.iter().find(|api| api.key as i16 == key);
        let api = api.ok_or_else(|| format!("API {key} is not served, or this is no Kafka client"))?;
        // A client may open with any version of ApiVersions: the answer tells it which to use.
        if !api.versions.contains(&version) && api.key != ApiKey::ApiVersions {
            return Err(format!("{:?} is served in versions {:?}, not {version}", api.key, api.versions));
        }
        let header = Self { api, version, correlation_id };
        let limit = if header.is_produce() { limits::REQUEST_BYTES } else { PLAIN_REQUEST_BYTES };
        if frame_bytes > limit {
            return Err(format!("a {:?} request has {frame_bytes} bytes; the limit is {limit}", api.key));
        }
        Ok(header)
    }

    pub(super) fn is_produce(&self) -> bool {
        self.api.key == ApiKey::Produce
    }

    pub(super) fn is_fetch(&self) -> bool {
        matches!(self.api.key, ApiKey::Fetch | ApiKey::ShareFetch)
    }

    /// Decodes what follows the prefix.
    pub(super) fn decode(self, mut rest: Bytes) -> Result<Decoded, String> {
        let (Api { key, budget, .. }, frame_bytes) = (self.api, if self.is_produce() { 0 } else { rest.len() });
        if !self.api.versions.contains(&self.version) {
            let request = Request::ApiVersions(ApiVersionsRequest::default());
            return Ok(Decoded { request, client_id: Bytes::new(), cost_bytes: 0 });
        }
        let malformed = |why: String| format!("a {key:?} request is malformed: {why}");
        let client_id = take_rest_of_header(&mut rest, key.request_header_version(self.version) > 1);
        let client_id = client_id.ok_or_else(|| malformed("its header is cut short".to_owned()))?;
        let (request, fields) = (self.api.decode)(rest, self.version, budget.fields).map_err(malformed)?;
        Ok(Decoded { request, client_id, cost_bytes: frame_bytes + fields * budget.field_bytes })
    }

    /// The answer to ApiVersions, and the header that it goes under.
    pub(super) fn api_versions(self) -> (Self, ApiVersionsResponse) {
        let offered = APIS.iter().map(|api| {
            // Older librdkafka compresses nothing for a broker that does not list version 0, and then never sends that.
            let oldest = if api.key == ApiKey::Produce { 0 } else { *api.versions.start() };
            ApiVersion::default()
                .with_api_key(api.key as i16)
                .with_min_version(oldest)
                .with_max_version(*api.versions.end())
        });
        let response = ApiVersionsResponse::default().with_api_keys(offered.collect());
        if self.api.versions.contains(&self.version) {
            (self, response)
        } else {
            (Self { version: 0, ..self }, response.with_error_code(ResponseError::UnsupportedVersion.code()))
        }
    }
}

/// Returns the client id, which need not be UTF-8.
fn take_rest_of_header(rest: &mut Bytes, has_tagged_fields: bool) -> Option<Bytes> {
    let take = |rest: &mut Bytes, length: usize| (length <= rest.len()).then(|| rest.split_to(length));
    let length = rest.try_get_i16().ok()?.max(0);
    let client_id = take(rest, length as usize)?;
    let count = if has_tagged_fields { decode_varint(rest).ok()? } else { 0 };
    for _ in 0..count {
        let (_tag, length) = (decode_varint(rest).ok()?, decode_varint(rest).ok()?);
        take(rest, length.try_into().ok()?)?;
    }
    Some(client_id)
}
