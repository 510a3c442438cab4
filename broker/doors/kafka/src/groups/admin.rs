//! Listing, describing and deleting groups, whether their members are Kafka's or native.

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse, ListGroupsRequest,
    ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;
use tidelog_broker_engine::access::{Need, Use, rules};
use tidelog_metadata::{Catalog, Group, GroupMember, Roster};
use tidelog_proto::{Error, ErrorCode};

use super::classic::Phase;
use super::coordinator::Ask;
use super::{assigned, classic_id, consumer, is_only_shared, precheck, require, share, unless_final};
use crate::refusal::{self, Refusal, Refused};
use crate::view::View;
use crate::{Door, operations, text};

/// What stands for the assignor of a group with native members.
const NATIVE_PROTOCOL: &str = "tidelog";

/// The state of a group that does not exist.
const DEAD: &str = "Dead";

/// Clients ask every broker and join the answers, so each lists the groups that it coordinates.
pub(crate) async fn list(door: &Door, request: ListGroupsRequest) -> ListGroupsResponse {
    let (catalog, mut groups) = (door.latest_view(Use::See).await.catalog, Vec::new());
    let passes = |filter: &[StrBytes], value: &str| {
        filter.is_empty() || filter.iter().any(|it| it.trim().eq_ignore_ascii_case(value))
    };
    for group in catalog.groups() {
        if !door.coordinates(&catalog, &group.name) || !door.caller.may(Need::Group(Use::See, &group.name)) {
            continue;
        }
        let (kind, state) = match catalog.roster(group.id) {
            Some(_) => ("classic", classic_state(&catalog, &group.name, phase(door, &catalog, &group.name).await.ok())),
            None if catalog.has_kafka_members(group.id) => ("consumer", assigned::state(&catalog, group.id)),
            None => ("classic", classic_state(&catalog, &group.name, None)),
        };
        if passes(&request.states_filter, state) && passes(&request.types_filter, kind) {
            let listed = ListedGroup::default().with_group_id(text(&group.name)).with_group_state(state.into());
            groups.push(
                listed.with_group_type(kind.into()).with_protocol_type(text(protocol_type(catalog.roster(group.id)))),
            );
        }
    }
    let shared = share::admin::list(door, &catalog);
    groups.extend(
        shared.filter(|it| {
            passes(&request.states_filter, &it.group_state) && passes(&request.types_filter, &it.group_type)
        }),
    );
    ListGroupsResponse::default().with_groups(groups)
}

fn protocol_type(roster: Option<&Roster>) -> &str {
    roster.map_or(consumer::PROTOCOL_TYPE, |roster| &roster.protocol_type)
}

async fn phase(door: &Door, catalog: &Catalog, name: &str) -> Result<Phase, ResponseError> {
    if assigned::is_assigned(catalog, name) { Ok(Phase::Stable) } else { door.coordinator.ask(name, Ask::Phase).await }
}

fn classic_state(catalog: &Catalog, name: &str, phase: Option<Phase>) -> &'static str {
    match (phase, catalog.group_named(name)) {
        (Some(Phase::Joining { .. }), _) => "PreparingRebalance",
        (Some(Phase::Syncing { .. }), _) => "CompletingRebalance",
        (_, None) => DEAD,
        (_, Some(group)) if catalog.members_of(group.id).next().is_none() => "Empty",
        _ => "Stable",
    }
}

pub(crate) async fn describe(door: &Door, request: DescribeGroupsRequest, version: i16) -> DescribeGroupsResponse {
    let (mut phases, catalog) = (Vec::new(), door.services.catalogs.current());
    for name in request.groups.into_iter().collect::<BTreeSet<_>>() {
        phases.push((phase(door, &catalog, &name).await, name));
    }
    let catalog = door.latest_view(Use::See).await.catalog;
    let groups = phases.into_iter().map(|(phase, name)| {
        let mut described = match require(door, Use::See, &name).map_err(|refusal| refusal.error).and(phase) {
            Ok(phase) => describe_group(&catalog, &name, phase),
            Err(error) => DescribedGroup::default().with_error_code(error.code()),
        };
        if version >= 6 && described.group_state.as_str() == DEAD {
            (described.error_code, described.error_message) =
                (ResponseError::GroupIdNotFound.code(), Some(text(Error::group_not_found(&name))));
        }
        if request.include_authorized_operations && described.error_code == 0 {
            described.authorized_operations = operations::on_group(&door.caller, &name);
        }
        described.with_group_id(name)
    });
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

fn describe_group(catalog: &Catalog, name: &str, phase: Phase) -> DescribedGroup {
    let group = catalog.group_named(name).map(|group| group.id).unwrap_or_default();
    let (roster, state) = (catalog.roster(group), classic_state(catalog, name, Some(phase)));
    let members: Vec<_> = catalog.members_of(group).map(|member| describe_member(catalog, roster, member)).collect();
    let protocol = match roster {
        Some(roster) => &roster.protocol,
        None if members.is_empty() => "",
        None if catalog.has_kafka_members(group) => assigned::assignor(catalog, group),
        None => NATIVE_PROTOCOL,
    };
    DescribedGroup::default()
        .with_group_state(state.into())
        .with_protocol_type(text(if state == DEAD { "" } else { protocol_type(roster) }))
        .with_protocol_data(text(protocol))
        .with_members(members)
}

fn describe_member(catalog: &Catalog, roster: Option<&Roster>, member: &GroupMember) -> DescribedGroupMember {
    let mut described = DescribedGroupMember::default()
        .with_member_id(text(member.key.1))
        .with_group_instance_id(Some(&member.terms.instance).filter(|instance| !instance.is_empty()).map(text))
        .with_client_id(text(&member.terms.label));
    if let Some(kafka) = &member.terms.kafka {
        (described.member_id, described.client_host) = (text(&kafka.id), text(&kafka.host));
    }
    match roster.and_then(|roster| Some((roster.seats.get(&member.key.1)?, &roster.protocol))) {
        Some((seat, protocol)) => described
            .with_member_id(classic_id(catalog, &seat.client, member.key.1))
            .with_client_host(text(&seat.host))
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
            if is_only_shared(&view.catalog, &name) {
                return share::admin::delete(door, &name).await;
            }
            existing(&view, &name)?;
            door.services.groups.delete(&door.caller, &name).await.map_err(unless_in_use)
        };
        let deleted = deleting.await;
        let result = DeletableGroupResult::default().with_group_id(name).with_error_code(refusal::code(&deleted));
        results.push(result.with_error_message(refusal::message(&deleted)));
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
