//! The requests that the door serves, and the way from a frame to one of them.
//!
//! ```text
//! API key i16   version i16   correlation id i32   client id (a text)   body
//! ```

#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use bytes::{Buf, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Decodable;
use tidelog_proto::limits;

use super::layout::Field::{self, Blob, Fixed, List, Since, Text, Until};
use super::layout::measure;

/// The API key, the version and the correlation id.
pub(super) const PREFIX_BYTES: usize = 8;

/// The largest request that carries no batches.
const PLAIN_REQUEST_BYTES: usize = 8 << 20;

/// The elements of a request that lists partitions, and of one whose elements each cost much work or a long answer.
const MANY: usize = 100_000;
const FEW: usize = 10_000;

/// What one element of a list may cost while it is served: its decoded form, its future and its answer.
const ELEMENT_BYTES: usize = 1 << 10;

/// One kind of request.
pub(super) struct Api {
    key: ApiKey,
    versions: RangeInclusive<i16>,
    most_elements: usize,
    layout: &'static [Field],
    decode: fn(&mut Bytes, i16) -> Result<Request, String>,
}

macro_rules! apis {
    ($($key:ident($body:ty), $versions:expr, $most:expr, $layout:expr;)*) => {
        /// A request's body.
        #[derive(Debug)]
        pub(super) enum Request {
            /// Its body only names the client's software, and is not read.
            ApiVersions,
            $($key($body),)*
        }

        const APIS: &[Api] = &[
            Api { key: ApiKey::ApiVersions, versions: 0..=4, most_elements: 0, layout: &[], decode: |_, _| Ok(Request::ApiVersions) },
            $(Api {
                key: ApiKey::$key,
                versions: $versions,
                most_elements: $most,
                layout: &$layout,
                decode: |body, version| <$body>::decode(body, version).map(Request::$key).map_err(|e| e.to_string()),
            },)*
        ];
    };
}

// Each range ends before the API's first flexible version. No current client needs a later one.
apis! {
    SaslHandshake(SaslHandshakeRequest), 0..=1, FEW, [Text];
    SaslAuthenticate(SaslAuthenticateRequest), 0..=1, FEW, [Blob];

    Metadata(MetadataRequest), 0..=8, MANY, [List(&[Text]), Since(4, &Fixed(1)), Since(8, &Fixed(2))];
    Produce(ProduceRequest), 3..=8, MANY, [Text, Fixed(6), List(&[Text, List(&[Fixed(4), Blob])])];
    InitProducerId(InitProducerIdRequest), 0..=1, FEW, [Text, Fixed(4)];
    Fetch(FetchRequest), 4..=11, MANY, [
        Fixed(17),
        Since(7, &Fixed(8)),
        List(&[Text, List(&[Fixed(16), Since(5, &Fixed(8)), Since(9, &Fixed(4))])]),
        Since(7, &List(&[Text, List(&[Fixed(4)])])),
        Since(11, &Text),
    ];
    ListOffsets(ListOffsetsRequest), 1..=5, MANY,
        [Fixed(4), Since(2, &Fixed(1)), List(&[Text, List(&[Fixed(12), Since(4, &Fixed(4))])])];

    CreateTopics(CreateTopicsRequest), 2..=4, FEW,
        [List(&[Text, Fixed(6), List(&[Fixed(4), List(&[Fixed(4)])]), List(&[Text, Text])]), Fixed(5)];
    DeleteTopics(DeleteTopicsRequest), 1..=3, FEW, [List(&[Text]), Fixed(4)];
    CreatePartitions(CreatePartitionsRequest), 0..=1, FEW,
        [List(&[Text, Fixed(4), List(&[List(&[Fixed(4)])])]), Fixed(5)];
    DescribeConfigs(DescribeConfigsRequest), 1..=3, FEW,
        [List(&[Fixed(1), Text, List(&[Text])]), Fixed(1), Since(3, &Fixed(1))];
    AlterConfigs(AlterConfigsRequest), 0..=1, FEW, [List(&[Fixed(1), Text, List(&[Text, Text])]), Fixed(1)];
    IncrementalAlterConfigs(IncrementalAlterConfigsRequest), 0..=0, FEW,
        [List(&[Fixed(1), Text, List(&[Text, Fixed(1), Text])]), Fixed(1)];
    DeleteRecords(DeleteRecordsRequest), 0..=1, MANY, [List(&[Text, List(&[Fixed(12)])]), Fixed(4)];

    FindCoordinator(FindCoordinatorRequest), 0..=2, FEW, [Text, Since(1, &Fixed(1))];
    JoinGroup(JoinGroupRequest), 0..=5, FEW,
        [Text, Fixed(4), Since(1, &Fixed(4)), Text, Since(5, &Text), Text, List(&[Text, Blob])];
    SyncGroup(SyncGroupRequest), 0..=3, FEW, [Text, Fixed(4), Text, Since(3, &Text), List(&[Text, Blob])];
    Heartbeat(HeartbeatRequest), 0..=3, FEW, [Text, Fixed(4), Text, Since(3, &Text)];
    LeaveGroup(LeaveGroupRequest), 0..=3, FEW, [Text, Until(2, &Text), Since(3, &List(&[Text, Text]))];
    OffsetCommit(OffsetCommitRequest), 2..=7, MANY, [
        Text,
        Fixed(4),
        Text,
        Since(7, &Text),
        Until(4, &Fixed(8)),
        List(&[Text, List(&[Fixed(12), Since(6, &Fixed(4)), Text])]),
    ];
    OffsetFetch(OffsetFetchRequest), 1..=5, MANY, [Text, List(&[Text, List(&[Fixed(4)])])];
    OffsetDelete(OffsetDeleteRequest), 0..=0, MANY, [Text, List(&[Text, List(&[Fixed(4)])])];
    ListGroups(ListGroupsRequest), 0..=2, FEW, [];
    DescribeGroups(DescribeGroupsRequest), 0..=4, FEW, [List(&[Text]), Since(3, &Fixed(1))];
    DeleteGroups(DeleteGroupsRequest), 0..=1, FEW, [List(&[Text])];
}

/// What is known of a request from its first bytes.
#[derive(Clone, Copy)]
pub(super) struct Header {
    api: &'static Api,
    pub(super) version: i16,
    pub(super) correlation_id: i32,
}

/// A request whose layout is sound.
pub(super) struct Checked {
    header: Header,
    pub(super) client_id: Bytes,
    body: Bytes,
    elements: usize,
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
        self.api.key == ApiKey::Fetch
    }

    pub(super) fn in_version(self, version: i16) -> Self {
        Self { version, ..self }
    }

    /// Checks what follows the prefix.
    pub(super) fn check(self, mut rest: Bytes) -> Result<Checked, String> {
        let malformed = |misfit| format!("a {:?} request is malformed: {misfit}", self.api.key);
        measure(&[Text], 0, &rest, 0).map_err(malformed)?;
        let length = rest.get_i16().max(0) as usize;
        let client_id = rest.split_to(length);
        let elements = measure(self.api.layout, self.version, &rest, self.api.most_elements).map_err(malformed)?;
        Ok(Checked { header: self, client_id, body: rest, elements })
    }

    /// The answer to ApiVersions, and the version to send it in.
    pub(super) fn api_versions(&self) -> (ApiVersionsResponse, i16) {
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
            (response, self.version)
        } else {
            (response.with_error_code(ResponseError::UnsupportedVersion.code()), 0)
        }
    }
}

impl Checked {
    /// The memory that serving it takes, beside any batches.
    pub(super) fn cost_bytes(&self) -> usize {
        self.elements * ELEMENT_BYTES
            + if self.header.is_produce() { 0 } else { self.client_id.len() + self.body.len() }
    }

    pub(super) fn decode(mut self) -> Result<Request, String> {
        let Header { api, version, .. } = self.header;
        (api.decode)(&mut self.body, version).map_err(|why| format!("a {:?} request is malformed: {why}", api.key))
    }
}
