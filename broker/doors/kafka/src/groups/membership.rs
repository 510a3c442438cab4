//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup: from the wire to a group's coordinator, and back. In a group whose partitions
//! the metadata leader assigns, they go to [`guests`] instead.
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

use super::assigned::{self, guests};
use super::classic::{Caller, Identity, Join};
use super::coordinator::Ask;
use super::{
    check_group, classic_id, consumer, forbidden, has_native_members, is_label, is_only_shared, member_id,
    rebalance_timeout, require,
};
use crate::{Client, Door, millis, text};

/// Clients offer one to four. Electing one costs a pass over all of them for each.
const PROTOCOLS: usize = 16;

fn caller(id: &str, instance: Option<&StrBytes>) -> Caller {
    Caller { id: member_id(id), instance: instance.map(ToString::to_string).unwrap_or_default() }
}

/// Whether the members of a group are its guests, if the caller may be one of them.
fn has_guests(door: &Door, group: &str) -> Result<bool, ResponseError> {
    require(door, Use::Acknowledge, group).and_then(|()| check_group(group)).map_err(|refusal| refusal.error)?;
    Ok(assigned::is_assigned(&door.services.catalogs.current(), group))
}

/// A member that brought another's topic into its group would shut the whole group out.
fn require_topics(door: &Door, mut topics: impl Iterator<Item = StrBytes>) -> Result<(), ResponseError> {
    let allowed = topics.try_for_each(|topic| door.caller.require(Need::Topic(Use::Acknowledge, &topic)));
    allowed.map_err(|error| forbidden(error).error)
}

fn code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}

pub(crate) async fn join(door: &Door, request: JoinGroupRequest, version: i16, client: &Client) -> JoinGroupResponse {
    let fresh = MemberId(door.engine.env.random.next_u64().max(1));
    let identity = match request.member_id.as_str() {
        "" if version >= 4 && request.group_instance_id.is_none() => Identity::Offered(fresh),
        "" => Identity::New(fresh),
        id => Identity::Known(member_id(id)),
    };
    let joining = async {
        let (group, has_guests) = (&request.group_id, has_guests(door, &request.group_id)?);
        if is_only_shared(&door.services.catalogs.current(), group) {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        let (seat, protocol_type) = (seat(door, &request, version, client)?, request.protocol_type.to_string());
        let join = Join { identity, protocol_type, seat, may_skip_assigning: version >= 9 };
        match has_guests {
            true => guests::join(door, group, join).await,
            false => door.coordinator.ask(group, |answer| Ask::Join(join, answer)).await,
        }
    };
    let refused = |error: ResponseError| {
        JoinGroupResponse::default().with_error_code(error.code()).with_protocol_name((version < 7).then(StrBytes::new))
    };
    let (catalog, label) = (door.services.catalogs.current(), client.label());
    let joined = match joining.await {
        Ok(joined) => joined,
        Err(error @ ResponseError::MemberIdRequired) => {
            return refused(error).with_member_id(classic_id(&catalog, &label, fresh));
        }
        Err(error) => return refused(error).with_member_id(request.member_id),
    };
    let members = joined.members.into_iter().map(|(id, seat)| {
        let instance = Some(&seat.instance).filter(|instance| !instance.is_empty() && version >= 5).map(text);
        JoinGroupResponseMember::default()
            .with_member_id(classic_id(&catalog, &seat.client, id))
            .with_group_instance_id(instance)
            .with_metadata(seat.subscription(&joined.protocol).cloned().unwrap_or_default())
    });
    JoinGroupResponse::default()
        .with_generation_id(joined.generation)
        .with_protocol_name(Some(text(&joined.protocol)))
        .with_protocol_type(Some(request.protocol_type))
        .with_leader(classic_id(&catalog, &joined.leaders_client, joined.leader))
        .with_skip_assignment(joined.skips_assigning)
        .with_member_id(classic_id(&catalog, &label, joined.id))
        .with_members(members.collect())
}

/// What a member asks for, if it may.
fn seat(door: &Door, request: &JoinGroupRequest, version: i16, client: &Client) -> Result<Seat, ResponseError> {
    let session_timeout = millis(request.session_timeout_ms);
    if !limits::SESSION_TIMEOUT.contains(&session_timeout) {
        return Err(ResponseError::InvalidSessionTimeout);
    }
    let instance = request.group_instance_id.as_deref().unwrap_or_default();
    let names = request.protocols.iter().map(|protocol| protocol.name.as_str());
    if request.protocols.len() > PROTOCOLS || !names.chain([instance, &request.protocol_type]).all(is_label) {
        return Err(ResponseError::InvalidRequest);
    }
    require_topics(door, request.protocols.iter().filter_map(|it| consumer::topics(&it.metadata)).flatten())?;
    let catalog = door.services.catalogs.current();
    let is_native = |id| has_native_members(&catalog, id);
    if request.protocol_type.is_empty()
        || catalog.group_named(&request.group_id).is_some_and(|group| is_native(group.id))
    {
        return Err(ResponseError::InconsistentGroupProtocol);
    }

    let protocols = request.protocols.iter().map(|it| (it.name.to_string(), Bytes::copy_from_slice(&it.metadata)));
    Ok(Seat {
        instance: instance.to_owned(),
        client: client.label(),
        host: client.host(),
        session_timeout,
        rebalance_timeout: rebalance_timeout(if version == 0 {
            session_timeout
        } else {
            millis(request.rebalance_timeout_ms)
        }),
        protocols: protocols.collect(),
        assignment: Bytes::new(),
    })
}

pub(crate) async fn sync(door: &Door, request: SyncGroupRequest) -> SyncGroupResponse {
    let (group, from) =
        (&request.group_id, (caller(&request.member_id, request.group_instance_id.as_ref()), request.generation_id));
    let syncing = async {
        require_topics(door, request.assignments.iter().flat_map(|it| consumer::assigned_topics(&it.assignment)))?;
        if has_guests(door, group)? {
            return guests::sync(door, group, from).await;
        }
        let assignments =
            request.assignments.iter().map(|it| (member_id(&it.member_id), Bytes::copy_from_slice(&it.assignment)));
        let assignments = assignments.collect();
        door.coordinator.ask(group, |answer| Ask::Sync(from, assignments, answer)).await
    };
    match syncing.await {
        Ok(assignment) => SyncGroupResponse::default()
            .with_protocol_type(request.protocol_type)
            .with_protocol_name(request.protocol_name)
            .with_assignment(assignment),
        Err(error) => SyncGroupResponse::default().with_error_code(error.code()),
    }
}

pub(crate) async fn heartbeat(door: &Door, request: HeartbeatRequest) -> HeartbeatResponse {
    let (group, from) =
        (&request.group_id, (caller(&request.member_id, request.group_instance_id.as_ref()), request.generation_id));
    let hearing = async {
        match has_guests(door, group)? {
            true => guests::heartbeat(door, group, from).await,
            false => door.coordinator.ask(group, |answer| Ask::Heartbeat(from, answer)).await,
        }
    };
    HeartbeatResponse::default().with_error_code(code(&hearing.await))
}

pub(crate) async fn leave(door: &Door, request: LeaveGroupRequest, version: i16) -> LeaveGroupResponse {
    let mut response = LeaveGroupResponse::default();
    if version < 3 {
        return response
            .with_error_code(code(&leave_one(door, &request.group_id, caller(&request.member_id, None)).await));
    }
    if let Err(error) = has_guests(door, &request.group_id) {
        return response.with_error_code(error.code());
    }
    for member in request.members {
        let left =
            leave_one(door, &request.group_id, caller(&member.member_id, member.group_instance_id.as_ref())).await;
        if left == Err(ResponseError::NotCoordinator) {
            return LeaveGroupResponse::default().with_error_code(code(&left));
        }
        let answer = MemberResponse::default().with_member_id(member.member_id).with_error_code(code(&left));
        response.members.push(answer.with_group_instance_id(member.group_instance_id));
    }
    response
}

async fn leave_one(door: &Door, group: &str, caller: Caller) -> Result<(), ResponseError> {
    match has_guests(door, group)? {
        true => guests::leave(door, group, caller).await,
        false => door.coordinator.ask(group, |answer| Ask::Leave(caller, answer)).await,
    }
}
