//! ConsumerGroupDescribe. For any other kind of group it answers that there is none, and clients then ask DescribeGroups.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_describe_response::{Assignment, DescribedGroup, Member, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse};
use tidelog_broker_engine::access::Use;
use tidelog_metadata::{Catalog, GroupMember};
use tidelog_proto::{GroupId, PartitionId};

use super::is_assigned;
use crate::groups::{admin, consumer, require};
use crate::refusal::{Refusal, Refused};
use crate::view::{View, topic_id};
use crate::{Door, operations, text};

pub(super) const RANGE: &str = "range";
pub(super) const UNIFORM: &str = "uniform";

pub(in crate::groups) fn assignor(catalog: &Catalog, group: GroupId) -> &'static str {
    if catalog.assigns_ranges(group) { RANGE } else { UNIFORM }
}

pub(in crate::groups) fn state(catalog: &Catalog, group: GroupId) -> &'static str {
    if catalog.members_of(group).all(|member| member.revoked.is_empty()) { "Stable" } else { "Reconciling" }
}

pub(crate) async fn describe(door: &Door, request: ConsumerGroupDescribeRequest) -> ConsumerGroupDescribeResponse {
    let view = door.latest_view(Use::See).await;
    let groups = BTreeSet::from_iter(request.group_ids).into_iter().map(|name| {
        let described = match describe_group(door, &view, &name) {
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
    ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
}

fn describe_group(door: &Door, view: &View, name: &str) -> Refused<DescribedGroup> {
    require(door, Use::See, name)?;
    let (catalog, group) = (&*view.catalog, admin::existing(view, name)?.id);
    if !is_assigned(catalog, name) {
        return Err(Refusal::new(ResponseError::GroupIdNotFound, "the group has no member of the consumer protocol"));
    }
    let members = Vec::from_iter(catalog.members_of(group).filter_map(|member| describe_member(catalog, member)));
    let epoch = members.iter().map(|member| member.member_epoch).max().unwrap_or_default();
    Ok(DescribedGroup::default()
        .with_group_state(state(catalog, group).into())
        .with_group_epoch(epoch)
        .with_assignment_epoch(epoch)
        .with_assignor_name(assignor(catalog, group).into())
        .with_members(members))
}

fn describe_member(catalog: &Catalog, member: &GroupMember) -> Option<Member> {
    let (kafka, if_any) = (member.terms.kafka.as_ref()?, |it: &str| (!it.is_empty()).then(|| text(it)));
    let described = Member::default()
        .with_member_id(text(&kafka.id))
        .with_instance_id(if_any(&member.terms.instance))
        .with_rack_id(if_any(&kafka.rack))
        .with_member_epoch(member.assignment as i32)
        .with_client_id(text(&member.terms.label))
        .with_client_host(text(&kafka.host))
        .with_subscribed_topic_names(kafka.topic_names.iter().map(text).collect())
        .with_subscribed_topic_regex(Some(text(&kafka.pattern)))
        .with_assignment(assignment(catalog, member.held()))
        .with_target_assignment(assignment(catalog, member.assigned.iter().copied()))
        .with_member_type(i8::from(!kafka.is_classic));
    Some(described)
}

fn assignment(catalog: &Catalog, partitions: impl Iterator<Item = PartitionId>) -> Assignment {
    let topics = consumer::by_topic(catalog, partitions).map(|(topic, numbers)| {
        let named =
            TopicPartitions::default().with_topic_id(topic_id(catalog, topic.id)).with_topic_name(text(&topic.name));
        named.with_partitions(numbers)
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
