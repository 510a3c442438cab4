//! Listing, describing and deleting share groups.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::share_group_describe_response::{self as described, DescribedGroup, TopicPartitions};
use kafka_protocol::messages::{ShareGroupDescribeRequest, ShareGroupDescribeResponse};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_broker_engine::services::subscriptions::sharing::ShareGroups;
use tidelog_metadata::Catalog;

use super::members::Member;
use super::{coordinated, require, unless_overtaken};
use crate::refusal::{Refusal, Refused};
use crate::view::{View, topic_id};
use crate::{Door, operations, text};

/// Both the type of the group and that of its protocol.
const SHARE: &str = "share";

/// Kafka's only one.
const ASSIGNOR: &str = "simple";

/// Every member lists every partition, so a description grows with the product of the two. This many fit into one answer.
const DESCRIBED_PARTITIONS: u64 = 5_000_000;

/// Those that this broker coordinates, and the caller may see.
pub(in crate::groups) fn list<'a>(door: &'a Door, catalog: &'a Catalog) -> impl Iterator<Item = ListedGroup> + 'a {
    let listed = catalog.share_groups().filter(|(name, group)| {
        group.exists && door.coordinates(catalog, name) && ShareGroups::is_visible(&door.caller, catalog, name)
    });
    listed.map(|(name, _)| {
        let group = ListedGroup::default().with_group_id(text(name)).with_group_state(state(door, name).into());
        group.with_group_type(SHARE.into()).with_protocol_type(SHARE.into())
    })
}

fn state(door: &Door, group: &str) -> &'static str {
    if door.share_members.has_any(group) { "Stable" } else { "Empty" }
}

pub(crate) async fn describe(door: &Door, request: ShareGroupDescribeRequest) -> ShareGroupDescribeResponse {
    let (view, mut room) = (door.latest_view(Use::See).await, DESCRIBED_PARTITIONS);
    let groups = BTreeSet::from_iter(request.group_ids).into_iter().map(|name| {
        let described = match describe_group(door, &view, &name, &mut room) {
            Ok(group) if request.include_authorized_operations => {
                group.with_authorized_operations(operations::on_group(&door.caller, &name))
            }
            Ok(group) => group,
            Err(Refusal { error, message }) => {
                DescribedGroup::default().with_error_code(error.code()).with_error_message(Some(message))
            }
        };
        described.with_group_id(name)
    });
    ShareGroupDescribeResponse::default().with_groups(groups.collect())
}

fn describe_group(door: &Door, view: &View, name: &str, room: &mut u64) -> Refused<DescribedGroup> {
    require(door, Use::See, name)?;
    coordinated(door, name)?;
    check_exists(view, name)?;
    let members = door.share_members.of(name);
    // A member may also name topics that do not exist.
    let mut topics = members.iter().flat_map(|(_, member)| member.profile.topics.iter());
    if !topics.all(|topic| door.caller.may(rules::SEE_TOPIC.on(topic))) {
        let why = "the token may not see a topic that a member names";
        return Err(Refusal::new(ResponseError::TopicAuthorizationFailed, why));
    }
    let partitions = members.iter().flat_map(|(_, member)| &member.assignment).map(|(_, count)| u64::from(*count));
    let too_many =
        || Refusal::new(ResponseError::InvalidRequest, "the members have too many partitions for one answer");
    *room = room.checked_sub(partitions.sum()).ok_or_else(too_many)?;
    let epoch = members.iter().map(|(_, member)| member.epoch).max().unwrap_or_default();
    Ok(DescribedGroup::default()
        .with_group_state(state(door, name).into())
        .with_group_epoch(epoch)
        .with_assignment_epoch(epoch)
        .with_assignor_name(ASSIGNOR.into())
        .with_members(members.into_iter().map(|(id, member)| describe_member(&view.catalog, id, member)).collect()))
}

fn describe_member(
    catalog: &Catalog,
    id: String,
    Member { profile, assignment, epoch, .. }: Member,
) -> described::Member {
    let topics = assignment.into_iter().filter_map(|(id, partitions)| {
        let topic = TopicPartitions::default().with_topic_name(text(&catalog.topic(id)?.name));
        Some(topic.with_topic_id(topic_id(catalog, id)).with_partitions((0..partitions as i32).collect()))
    });
    described::Member::default()
        .with_member_id(text(id))
        .with_rack_id(profile.rack.map(text))
        .with_member_epoch(epoch)
        .with_client_id(text(profile.client))
        .with_client_host(text(profile.host))
        .with_subscribed_topic_names(profile.topics.iter().map(text).collect())
        .with_assignment(described::Assignment::default().with_topic_partitions(topics.collect()))
}

pub(in crate::groups) async fn delete(door: &Door, group: &str) -> Refused<()> {
    check_idle(door, group)?;
    door.services.share_groups.delete(&door.caller, group).await.map_err(unless_overtaken)
}

/// Fails unless the caller may change the group, and it has no members.
pub(super) fn check_idle(door: &Door, group: &str) -> Refused<()> {
    require(door, Use::Change("change share group"), group)?;
    coordinated(door, group)?;
    if door.share_members.has_any(group) {
        return Err(Refusal::new(ResponseError::NonEmptyGroup, "the group has members; stop them first"));
    }
    Ok(())
}

pub(super) fn check_exists(view: &View, group: &str) -> Refused<()> {
    let error = if view.is_current { ResponseError::GroupIdNotFound } else { ResponseError::CoordinatorNotAvailable };
    view.catalog.has_share_group(group).then_some(()).ok_or_else(|| Refusal::new(error, "there is no such share group"))
}
