//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup: from the wire to a group's coordinator, and back.
//!
//! Bytes that a group keeps are copied, or they would keep their whole frame alive.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse,
    SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;
use tidelog_broker_engine::access::{Need, Use};
use tidelog_metadata::Seat;
use tidelog_proto::{MemberId, limits};
use tokio::sync::oneshot;

use super::classic::{Caller, Identity, Join};
use super::coordinator::Ask;
use super::{check_group, consumer, forbidden, member_id, require};
use crate::{Door, millis, text};

/// Clients offer one to four. Electing one costs a pass over all of them for each.
const PROTOCOLS: usize = 16;

fn caller(id: &str, instance: Option<&StrBytes>) -> Caller {
    Caller { id: member_id(id), instance: instance.map(ToString::to_string).unwrap_or_default() }
}

/// Asks a group's coordinator, on behalf of a caller who may be its member.
async fn ask<T>(
    door: &Door,
    group: &str,
    question: impl FnOnce(oneshot::Sender<Result<T, ResponseError>>) -> Ask,
) -> Result<T, ResponseError> {
    require(door, Use::Acknowledge, group).map_err(|refusal| refusal.error)?;
    door.coordinator.ask(group, question).await
}

/// A member that brought another's topic into its group would shut the whole group out.
fn require_topics(door: &Door, mut topics: impl Iterator<Item = StrBytes>) -> Result<(), ResponseError> {
    let allowed = topics.try_for_each(|topic| door.caller.require(Need::Topic(Use::Acknowledge, &topic)));
    allowed.map_err(|error| forbidden(error).error)
}

fn code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}

pub(crate) async fn join(door: &Door, request: JoinGroupRequest, version: i16, client_id: &[u8]) -> JoinGroupResponse {
    let fresh = MemberId(door.engine.env.random.next_u64().max(1));
    let identity = match request.member_id.as_str() {
        "" if version >= 4 && request.group_instance_id.is_none() => Identity::Offered(fresh),
        "" => Identity::New(fresh),
        id => Identity::Known(member_id(id)),
    };
    let joining = async {
        let seat = seat(door, &request, version, client_id)?;
        let join = Join { identity, protocol_type: request.protocol_type.to_string(), seat };
        ask(door, &request.group_id, |answer| Ask::Join(join, answer)).await
    };
    let refused = |error: ResponseError| {
        JoinGroupResponse::default().with_error_code(error.code()).with_protocol_name(Some(StrBytes::new()))
    };
    let joined = match joining.await {
        Ok(joined) => joined,
        Err(error @ ResponseError::MemberIdRequired) => return refused(error).with_member_id(text(fresh)),
        Err(error) => return refused(error).with_member_id(request.member_id),
    };
    let members = joined.members.into_iter().map(|(id, instance, subscription)| {
        let instance = Some(instance).filter(|instance| !instance.is_empty() && version >= 5).map(text);
        JoinGroupResponseMember::default()
            .with_member_id(text(id))
            .with_group_instance_id(instance)
            .with_metadata(subscription)
    });
    JoinGroupResponse::default()
        .with_generation_id(joined.generation)
        .with_protocol_name(Some(text(joined.protocol)))
        .with_leader(text(joined.leader))
        .with_member_id(text(joined.id))
        .with_members(members.collect())
}

/// What a member asks for, if it may.
fn seat(door: &Door, request: &JoinGroupRequest, version: i16, client_id: &[u8]) -> Result<Seat, ResponseError> {
    check_group(&request.group_id).map_err(|refusal| refusal.error)?;
    let session_timeout = millis(request.session_timeout_ms);
    if !limits::SESSION_TIMEOUT.contains(&session_timeout) {
        return Err(ResponseError::InvalidSessionTimeout);
    }
    let instance = request.group_instance_id.as_deref().unwrap_or_default();
    let names = request.protocols.iter().map(|protocol| protocol.name.as_str());
    let longest = names.chain([instance, &request.protocol_type]).map(str::len).max();
    if request.protocols.len() > PROTOCOLS || longest > Some(limits::LABEL_BYTES) || instance.contains(char::is_control)
    {
        return Err(ResponseError::InvalidRequest);
    }
    require_topics(door, request.protocols.iter().filter_map(|it| consumer::topics(&it.metadata)).flatten())?;
    let catalog = door.services.catalogs.current();
    let is_native = |id| catalog.roster(id).is_none() && catalog.members_of(id).next().is_some();
    if request.protocol_type.is_empty()
        || catalog.group_named(&request.group_id).is_some_and(|group| is_native(group.id))
    {
        return Err(ResponseError::InconsistentGroupProtocol);
    }

    let rebalance_timeout = if version == 0 { session_timeout } else { millis(request.rebalance_timeout_ms) };
    let protocols = request.protocols.iter().map(|it| (it.name.to_string(), Bytes::copy_from_slice(&it.metadata)));
    let client = String::from_utf8_lossy(&client_id[..client_id.len().min(limits::LABEL_BYTES)]);
    Ok(Seat {
        instance: instance.to_owned(),
        client: client.replace(char::is_control, " "),
        session_timeout,
        rebalance_timeout: rebalance_timeout
            .clamp(*limits::PROCESSING_TIMEOUT.start(), *limits::PROCESSING_TIMEOUT.end()),
        protocols: protocols.collect(),
        assignment: Bytes::new(),
    })
}

pub(crate) async fn sync(door: &Door, request: SyncGroupRequest) -> SyncGroupResponse {
    let topics = request.assignments.iter().flat_map(|it| consumer::assigned_topics(&it.assignment));
    if let Err(error) = require_topics(door, topics) {
        return SyncGroupResponse::default().with_error_code(error.code());
    }
    let from = (caller(&request.member_id, request.group_instance_id.as_ref()), request.generation_id);
    let assignments =
        request.assignments.iter().map(|it| (member_id(&it.member_id), Bytes::copy_from_slice(&it.assignment)));
    let assignments = assignments.collect();
    let assigned = ask(door, &request.group_id, |answer| Ask::Sync(from, assignments, answer)).await;
    SyncGroupResponse::default().with_error_code(code(&assigned)).with_assignment(assigned.unwrap_or_default())
}

pub(crate) async fn heartbeat(door: &Door, request: HeartbeatRequest) -> HeartbeatResponse {
    let from = (caller(&request.member_id, request.group_instance_id.as_ref()), request.generation_id);
    let heard = ask(door, &request.group_id, |answer| Ask::Heartbeat(from, answer)).await;
    HeartbeatResponse::default().with_error_code(code(&heard))
}

pub(crate) async fn leave(door: &Door, request: LeaveGroupRequest, version: i16) -> LeaveGroupResponse {
    let leave = |caller| ask(door, &request.group_id, |answer| Ask::Leave(caller, answer));
    let mut response = LeaveGroupResponse::default();
    if version < 3 {
        return response.with_error_code(code(&leave(caller(&request.member_id, None)).await));
    }
    for member in request.members {
        let left = leave(caller(&member.member_id, member.group_instance_id.as_ref())).await;
        if left == Err(ResponseError::NotCoordinator) {
            return LeaveGroupResponse::default().with_error_code(code(&left));
        }
        let answer = MemberResponse::default().with_member_id(member.member_id).with_error_code(code(&left));
        response.members.push(answer.with_group_instance_id(member.group_instance_id));
    }
    response
}
