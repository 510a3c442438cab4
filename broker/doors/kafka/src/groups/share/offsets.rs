//! A share group's offsets. To describe them reads its queues' floors, to alter them is a seek, and to delete them deletes
//! a subscription.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_share_group_offsets_request::AlterShareGroupOffsetsRequestTopic;
use kafka_protocol::messages::alter_share_group_offsets_response::{
    AlterShareGroupOffsetsResponsePartition as AlteredPartition, AlterShareGroupOffsetsResponseTopic as AlteredTopic,
};
use kafka_protocol::messages::delete_share_group_offsets_response::DeleteShareGroupOffsetsResponseTopic as DeletedTopic;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::describe_share_group_offsets_response::{
    DescribeShareGroupOffsetsResponseGroup as DescribedGroup,
    DescribeShareGroupOffsetsResponsePartition as DescribedPartition,
    DescribeShareGroupOffsetsResponseTopic as DescribedTopic,
};
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse, DeleteShareGroupOffsetsRequest,
    DeleteShareGroupOffsetsResponse, DescribeShareGroupOffsetsRequest, DescribeShareGroupOffsetsResponse,
};
use tidelog_broker_engine::access::Use;
use uuid::Uuid;

use super::admin::{check_exists, check_idle};
use super::{check_kind, require, unless_overtaken};
use crate::configs::group::Settings;
use crate::groups::{check_group, unless_undecided};
use crate::refusal::{self, Refusal, Refused};
use crate::view::{View, topic_id};
use crate::{Door, brokers, text};

/// In the place of an offset or a lag.
const UNKNOWN: i64 = -1;

pub(crate) async fn describe(
    door: &Door,
    request: DescribeShareGroupOffsetsRequest,
) -> DescribeShareGroupOffsetsResponse {
    let (view, mut groups) = (door.latest_view(Use::See).await, Vec::new());
    // A group is described once, however often it is named.
    for (name, asked) in BTreeMap::from_iter(request.groups.iter().map(|group| (&group.group_id, group))) {
        let topics = describe_group(door, &view, asked).await;
        let group = DescribedGroup::default().with_error_code(refusal::code(&topics));
        let group = group.with_error_message(refusal::message(&topics)).with_group_id(name.clone());
        groups.push(group.with_topics(topics.unwrap_or_default()));
    }
    DescribeShareGroupOffsetsResponse::default().with_groups(groups)
}

async fn describe_group(
    door: &Door,
    view: &View<'_>,
    asked: &DescribeShareGroupOffsetsRequestGroup,
) -> Refused<Vec<DescribedTopic>> {
    let (group, catalog) = (asked.group_id.as_str(), &view.catalog);
    require(door, Use::See, group)?;
    let mut wanted = BTreeMap::<&str, BTreeSet<i32>>::new();
    for topic in asked.topics.iter().flatten() {
        wanted.entry(topic.topic_name.as_str()).or_default().extend(&topic.partitions);
    }
    if asked.topics.is_none() {
        let topics = catalog.subscriptions_shared_by(group).filter_map(|it| catalog.topic(it.key.0));
        wanted.extend(topics.map(|it| (it.name.as_str(), (0..it.settings.partitions as i32).collect())));
    }
    let mut topics = Vec::new();
    for (name, numbers) in wanted {
        let progress = match view.topic(name) {
            Ok(topic) => {
                door.services.share_groups.progress(&door.caller, group, topic).await.map_err(unless_overtaken)
            }
            Err(refusal) if refusal.error == ResponseError::UnknownTopicOrPartition => Ok(Vec::new()),
            Err(refusal) => Err(unless_undecided(refusal)),
        };
        let progress = match progress {
            // Clients try again only for an error of the whole group.
            Err(refusal) if refusal.error.is_retriable() => return Err(refusal),
            progress => progress,
        };
        let partitions = numbers.into_iter().map(|number| {
            let known = progress.as_ref().ok().and_then(|all| all.get(number as usize));
            DescribedPartition::default()
                .with_partition_index(number)
                .with_start_offset(known.map_or(UNKNOWN, |it| it.floor.0 as i64))
                .with_lag(known.map_or(UNKNOWN, |it| it.backlog as i64))
                .with_leader_epoch(known.and(view.partition(name, number).ok()).map_or(0, brokers::leader_epoch))
                .with_error_code(refusal::code(&progress))
                .with_error_message(refusal::message(&progress))
        });
        let topic = DescribedTopic::default().with_topic_name(text(name)).with_topic_id(id_of(view, name));
        topics.push(topic.with_partitions(partitions.collect()));
    }
    Ok(topics)
}

fn id_of(view: &View, topic: &str) -> Uuid {
    view.topic(topic).map(|topic| topic_id(&view.catalog, topic.id)).unwrap_or_default()
}

/// It creates a group that does not exist.
pub(crate) async fn alter(door: &Door, request: AlterShareGroupOffsetsRequest) -> AlterShareGroupOffsetsResponse {
    let (view, group) = (door.current_view(Use::See).await, request.group_id.as_str());
    let allowed =
        check_idle(door, group).and_then(|()| check_group(group)).and_then(|()| check_kind(&view.catalog, group));
    let mut topics = Vec::new();
    for topic in request.topics.iter().filter(|_| allowed.is_ok()) {
        topics.push(alter_topic(door, &view, group, topic).await);
    }
    let response = AlterShareGroupOffsetsResponse::default().with_error_code(refusal::code(&allowed));
    response.with_error_message(refusal::message(&allowed)).with_responses(topics)
}

async fn alter_topic(
    door: &Door,
    view: &View<'_>,
    group: &str,
    asked: &AlterShareGroupOffsetsRequestTopic,
) -> AlteredTopic {
    let name = asked.topic_name.as_str();
    let check = |number, offset: i64| {
        view.partition(name, number).map_err(unless_undecided)?;
        let negative = |_| Refusal::new(ResponseError::InvalidRequest, "the offset is negative");
        Ok((number as u32, u64::try_from(offset).map_err(negative)?))
    };
    let checked: Vec<Refused<_>> =
        asked.partitions.iter().map(|it| check(it.partition_index, it.start_offset)).collect();
    let offsets = BTreeMap::from_iter(checked.iter().flatten().copied());
    let mut sought = Ok(());
    if let Some(topic) = view.topic(name).ok().filter(|_| !offsets.is_empty()) {
        let for_new = Settings::of(&view.catalog, group).for_new_subscription(door.engine.env.clock.now().into());
        sought = door
            .services
            .share_groups
            .seek(&door.caller, (group, topic), offsets, &for_new)
            .await
            .map_err(unless_overtaken);
    }
    let partitions = asked.partitions.iter().zip(checked).map(|(partition, checked)| {
        let outcome = checked.and(sought.clone());
        let altered = AlteredPartition::default().with_partition_index(partition.partition_index);
        altered.with_error_code(refusal::code(&outcome)).with_error_message(refusal::message(&outcome))
    });
    let topic = AlteredTopic::default().with_topic_name(asked.topic_name.clone()).with_topic_id(id_of(view, name));
    topic.with_partitions(partitions.collect())
}

pub(crate) async fn delete(door: &Door, request: DeleteShareGroupOffsetsRequest) -> DeleteShareGroupOffsetsResponse {
    let (view, group) = (door.current_view(Use::See).await, request.group_id.as_str());
    let (allowed, mut topics) = (check_idle(door, group).and_then(|()| check_exists(&view, group)), Vec::new());
    for name in request.topics.iter().map(|topic| &topic.topic_name).filter(|_| allowed.is_ok()) {
        let deleting = async {
            let topic = view.topic(name.as_str()).map_err(unless_undecided)?;
            match door.services.share_groups.leave(&door.caller, group, topic).await.map_err(unless_overtaken)? {
                true => Ok(()),
                false => Err(Refusal::new(ResponseError::UnknownTopicOrPartition, "the group does not read the topic")),
            }
        };
        let deleted = deleting.await;
        let topic = DeletedTopic::default().with_topic_name(name.clone()).with_topic_id(id_of(&view, name));
        topics.push(topic.with_error_code(refusal::code(&deleted)).with_error_message(refusal::message(&deleted)));
    }
    let response = DeleteShareGroupOffsetsResponse::default().with_error_code(refusal::code(&allowed));
    response.with_error_message(refusal::message(&allowed)).with_responses(topics)
}
