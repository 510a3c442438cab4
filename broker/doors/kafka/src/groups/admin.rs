//! Listing, describing and deleting groups, whether their members are Kafka's or native.

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse, ListGroupsResponse,
};
use tidelog_broker_engine::access::{Need, Use, rules};
use tidelog_metadata::{Catalog, Group, GroupMember, Roster};
use tidelog_proto::{Error, ErrorCode};

use super::classic::Phase;
use super::coordinator::Ask;
use super::{consumer, precheck, require, unless_final};
use crate::refusal::{self, Refusal, Refused};
use crate::view::View;
use crate::{Door, text};

/// What stands for the assignor of a group with native members.
const NATIVE_PROTOCOL: &str = "tidelog";

/// Clients ask every broker and join the answers, so each lists the groups that it coordinates.
pub(crate) async fn list(door: &Door) -> ListGroupsResponse {
    let catalog = door.latest_view(Use::See).await.catalog;
    let coordinated = catalog.groups().filter(|group| door.coordinates(&catalog, &group.name));
    let groups = coordinated.filter(|group| door.caller.may(Need::Group(Use::See, &group.name))).map(|group| {
        let protocol_type = protocol_type(catalog.roster(group.id));
        ListedGroup::default().with_group_id(text(&group.name)).with_protocol_type(text(protocol_type))
    });
    ListGroupsResponse::default().with_groups(groups.collect())
}

fn protocol_type(roster: Option<&Roster>) -> &str {
    roster.map_or(consumer::PROTOCOL_TYPE, |roster| &roster.protocol_type)
}

pub(crate) async fn describe(door: &Door, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let mut phases = Vec::new();
    for name in request.groups.into_iter().collect::<BTreeSet<_>>() {
        phases.push((door.coordinator.ask(&name, Ask::Phase).await, name));
    }
    let catalog = door.latest_view(Use::See).await.catalog;
    let groups = phases.into_iter().map(|(phase, name)| {
        let described = match require(door, Use::See, &name).map_err(|refusal| refusal.error).and(phase) {
            Ok(phase) => describe_group(&catalog, &name, phase),
            Err(error) => DescribedGroup::default().with_error_code(error.code()),
        };
        described.with_group_id(name)
    });
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

fn describe_group(catalog: &Catalog, name: &str, phase: Phase) -> DescribedGroup {
    let group = catalog.group_named(name).map(|group| group.id);
    let roster = group.and_then(|group| catalog.roster(group));
    let members: Vec<_> = group.into_iter().flat_map(|group| catalog.members_of(group)).collect();
    let state = match phase {
        Phase::Joining { .. } => "PreparingRebalance",
        Phase::Syncing { .. } => "CompletingRebalance",
        Phase::Stable if group.is_none() => "Dead",
        Phase::Stable if members.is_empty() => "Empty",
        Phase::Stable => "Stable",
    };
    let protocol = roster.map_or(if members.is_empty() { "" } else { NATIVE_PROTOCOL }, |roster| &roster.protocol);
    DescribedGroup::default()
        .with_group_state(state.into())
        .with_protocol_type(text(if state == "Dead" { "" } else { protocol_type(roster) }))
        .with_protocol_data(text(protocol))
        .with_members(members.into_iter().map(|member| describe_member(catalog, roster, member)).collect())
}

fn describe_member(catalog: &Catalog, roster: Option<&Roster>, member: &GroupMember) -> DescribedGroupMember {
    let described = DescribedGroupMember::default()
        .with_member_id(text(member.key.1))
        .with_group_instance_id(Some(&member.terms.instance).filter(|instance| !instance.is_empty()).map(text))
        .with_client_id(text(&member.terms.label));
    match roster.and_then(|roster| Some((roster.seats.get(&member.key.1)?, &roster.protocol))) {
        Some((seat, protocol)) => described
            .with_member_metadata(seat.subscription(protocol).cloned().unwrap_or_default())
            .with_member_assignment(seat.assignment.clone()),
        None => described.with_member_assignment(consumer::assignment(catalog, member.held())),
    }
}

pub(crate) async fn delete(door: &Door, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let (view, mut results) = (door.latest_view(Use::See).await, Vec::new());
    for name in request.groups_names {
        let deleting = async {
            precheck(door, rules::DELETE_GROUP, &name)?;
            existing(&view, &name)?;
            door.services.groups.delete(&door.caller, &name).await.map_err(unless_in_use)
        };
        let code = refusal::code(&deleting.await);
        results.push(DeletableGroupResult::default().with_group_id(name).with_error_code(code));
    }
    DeleteGroupsResponse::default().with_results(results)
}

pub(super) fn existing<'a>(view: &'a View, name: &str) -> Refused<&'a Arc<Group>> {
    let error = if view.is_current { ResponseError::GroupIdNotFound } else { ResponseError::CoordinatorNotAvailable };
    view.catalog.group_named(name).ok_or_else(|| Refusal::new(error, "there is no such group"))
}

pub(super) fn unless_in_use(error: Error) -> Refusal {
    match error {
        error if error.code == ErrorCode::Conflict => Refusal::new(ResponseError::NonEmptyGroup, error),
        error => unless_final(error),
    }
}
