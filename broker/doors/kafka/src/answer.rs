//! Has each request but a publish served by its module, and makes a frame of the answer.

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::{Encodable, HeaderVersion};

use super::admin::{acls, cluster, partitions, quotas};
use super::fetch::Session;
use super::frame::{self, Ending, Frame};
use super::groups::{self, assigned, membership, share};
use super::memory::Share;
use super::request::{Header, Request};
use super::{Client, Door, configs, fetch, login, metadata, offsets, topics, transactions};

/// A connection serves one request and one answer at a time, and up to this size they are drawn from no pool.
pub(super) const FREE_BYTES: usize = 16 << 10;

/// What lasts from one request of a connection to the next.
#[derive(Default)]
pub(super) struct Sessions {
    fetch: Option<Session>,
    share: share::Opener,
}

/// A frame, and the memory that it takes.
pub(super) struct Answer {
    pub(super) frame: Frame,
    pub(super) share: Share,
}

impl Answer {
    /// It cannot wait for memory, since it has been made already.
    pub(super) fn new(
        door: &Door,
        header: Header,
        response: &(impl Encodable + HeaderVersion),
    ) -> Result<Self, Ending> {
        let frame = frame::encode(header, response)?;
        let share = door.pools.answers.try_take(frame.len().saturating_sub(FREE_BYTES));
        Ok(Self {
            frame: vec![frame].into(),
            share: share.ok_or_else(|| "too many large answers are on their way".to_owned())?,
        })
    }
}

pub(super) async fn serve(
    door: &Door,
    header: Header,
    client: &Client,
    sessions: &mut Sessions,
    request: Request,
) -> Result<Answer, Ending> {
    macro_rules! answer {
        ($response:expr) => {
            Answer::new(door, header, &$response)
        };
    }
    let version = header.version;
    match request {
        Request::ApiVersions(request) => {
            let (header, response) = cluster::api_versions(door, header, &request);
            Answer::new(door, header, &response)
        }
        Request::SaslHandshake(_) => answer!(login::handshake(Some(ResponseError::IllegalSaslState))),
        Request::SaslAuthenticate(_) => answer!(login::refusal(ResponseError::IllegalSaslState, "no login is due")),

        Request::Metadata(request) => answer!(metadata::describe(door, request, version).await),
        Request::Produce(_) => unreachable!("a publish is admitted as it is read"),
        Request::InitProducerId(request) => answer!(transactions::init_producer(door, request, version).await),
        Request::AddPartitionsToTxn(request) => answer!(transactions::add_partitions(door, request, version).await),
        Request::AddOffsetsToTxn(request) => answer!(transactions::add_offsets(door, request, version).await),
        Request::TxnOffsetCommit(request) => {
            answer!(groups::commits::commit_in_transaction(door, request, version).await)
        }
        Request::EndTxn(request) => answer!(transactions::end(door, request, version).await),
        Request::ListTransactions(request) => answer!(transactions::admin::list(door, request).await),
        Request::DescribeTransactions(request) => answer!(transactions::admin::describe(door, request).await),
        Request::WriteTxnMarkers(request) => answer!(transactions::admin::write_markers(door, request).await),
        Request::Fetch(request) => {
            let (response, share) = fetch::fetch(door, request, version, &mut sessions.fetch).await;
            Ok(Answer { frame: response.encode(header)?, share })
        }
        Request::ListOffsets(request) => answer!(offsets::list(door, request, version).await),
        Request::OffsetForLeaderEpoch(request) => answer!(offsets::ends_of_epochs(door, request).await),

        Request::CreateTopics(request) => answer!(topics::create(door, request, version).await),
        Request::DeleteTopics(request) => answer!(topics::delete(door, request).await),
        Request::CreatePartitions(request) => answer!(topics::grow(door, request).await),
        Request::DescribeConfigs(request) => answer!(configs::describe(door, request).await),
        Request::AlterConfigs(request) => answer!(configs::replace(door, request).await),
        Request::IncrementalAlterConfigs(request) => answer!(configs::alter(door, request).await),
        Request::ListConfigResources(request) => answer!(configs::list(door, &request, version).await),
        Request::DeleteRecords(request) => answer!(offsets::delete_before(door, request).await),

        Request::FindCoordinator(request) => answer!(metadata::find_coordinators(door, request, version).await),
        Request::ConsumerGroupHeartbeat(request) => answer!(assigned::heartbeat(door, request, version, client).await),
        Request::JoinGroup(request) => answer!(membership::join(door, request, version, client).await),
        Request::SyncGroup(request) => answer!(membership::sync(door, request).await),
        Request::Heartbeat(request) => answer!(membership::heartbeat(door, request).await),
        Request::LeaveGroup(request) => answer!(membership::leave(door, request, version).await),
        Request::OffsetCommit(request) => answer!(groups::commits::commit(door, request).await),
        Request::OffsetFetch(request) => answer!(groups::offsets::fetch(door, request, version).await),
        Request::OffsetDelete(request) => answer!(groups::offsets::delete(door, request).await),
        Request::ListGroups(request) => answer!(groups::admin::list(door, request).await),
        Request::DescribeGroups(request) => answer!(groups::admin::describe(door, request, version).await),
        Request::ConsumerGroupDescribe(request) => answer!(assigned::describe(door, request).await),
        Request::DeleteGroups(request) => answer!(groups::admin::delete(door, request).await),

        Request::ShareGroupHeartbeat(request) => answer!(share::heartbeat(door, request, client).await),
        Request::ShareFetch(request) => {
            let (response, share) = share::fetch(door, request, &mut sessions.share).await;
            Ok(Answer { frame: response.encode(header)?, share })
        }
        Request::ShareAcknowledge(request) => answer!(share::acknowledge(door, request).await),
        Request::ShareGroupDescribe(request) => answer!(share::admin::describe(door, request).await),
        Request::DescribeShareGroupOffsets(request) => answer!(share::offsets::describe(door, request).await),
        Request::AlterShareGroupOffsets(request) => answer!(share::offsets::alter(door, request).await),
        Request::DeleteShareGroupOffsets(request) => answer!(share::offsets::delete(door, request).await),

        Request::DescribeCluster(request) => answer!(cluster::describe(door, &request).await),
        Request::DescribeTopicPartitions(request) => answer!(partitions::describe(door, request).await),
        Request::DescribeLogDirs(request) => answer!(partitions::log_dirs(door, request)),
        Request::DescribeProducers(request) => answer!(partitions::producers(door, request).await),
        Request::ListPartitionReassignments(_request) => answer!(partitions::reassignments()),
        Request::DescribeAcls(request) => answer!(acls::describe(door, &request).await),
        Request::CreateAcls(request) => answer!(acls::create(door, &request)),
        Request::DeleteAcls(request) => answer!(acls::delete(door, &request)),
        Request::DescribeClientQuotas(request) => answer!(quotas::describe(door, &request).await),
        Request::AlterClientQuotas(request) => answer!(quotas::alter(request)),
    }
}
