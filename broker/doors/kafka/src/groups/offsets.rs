//! Reads and deletes a group's committed offsets, which are the ones that native members, REST and `tidelog group` see.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse, OffsetFetchRequest, OffsetFetchResponse};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_metadata::Catalog;
use tidelog_proto::GroupId;

use super::{consumer, precheck, promptly, require, unless_final};
use crate::refusal::{self, Refusal, Refused};
use crate::view::{NO_EPOCH, Named, topic_id};
use crate::{Door, text};

pub(crate) async fn fetch(door: &Door, request: OffsetFetchRequest, version: i16) -> OffsetFetchResponse {
    if version >= 8 {
        let mut groups = Vec::new();
        for (name, topics) in BTreeMap::from_iter(request.groups.into_iter().map(|it| (it.group_id, it.topics))) {
            let found = with_offsets_of(door, &name)
                .await
                .map(|catalog| offsets(&catalog, &name, topics, request.require_stable));
            let group = OffsetFetchResponseGroup::default().with_error_code(refusal::code(&found));
            groups.push(group.with_group_id(name).with_topics(found.unwrap_or_default()));
        }
        return OffsetFetchResponse::default().with_groups(groups);
    }

    // Earlier versions have the same fields in types of their own, and the first has no error but those of partitions.
    let asked = request.topics.map(|topics| {
        let topics = topics.into_iter();
        topics
            .map(|it| {
                OffsetFetchRequestTopics::default().with_name(it.name).with_partition_indexes(it.partition_indexes)
            })
            .collect()
    });
    let catalog = with_offsets_of(door, &request.group_id).await;
    let code = refusal::code(&catalog);
    let found = if code == 0 || version < 2 {
        offsets(&catalog.unwrap_or_default(), &request.group_id, asked, request.require_stable)
    } else {
        Vec::new()
    };
    let topics = found.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|it| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_error_code(if code == 0 { it.error_code } else { code })
                .with_committed_offset(it.committed_offset)
                .with_committed_leader_epoch(it.committed_leader_epoch)
                .with_metadata(it.metadata)
        });
        OffsetFetchResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    OffsetFetchResponse::default().with_topics(topics.collect()).with_error_code(code)
}

/// A partition's new holder must see its last holder's last commit, so a catalog that may be stale will not do.
async fn with_offsets_of(door: &Door, group: &str) -> Refused<Arc<Catalog>> {
    let catalog = promptly(door.services.catalogs.sync_group(group)).await.map_err(unless_final);
    require(door, Use::See, group).and(catalog)
}

/// Those that are `asked` for, or all. One who wants them `stable` is told to ask again for those that are pending.
fn offsets(
    catalog: &Catalog,
    group: &str,
    asked: Option<Vec<OffsetFetchRequestTopics>>,
    stable: bool,
) -> Vec<OffsetFetchResponseTopics> {
    let group = catalog.group_named(group).map(|group| group.id).unwrap_or_default();
    let mut wanted = BTreeMap::<_, BTreeSet<i32>>::new();
    match asked {
        Some(topics) => topics
            .into_iter()
            .for_each(|it| wanted.entry((it.name, it.topic_id)).or_default().extend(it.partition_indexes)),
        None => {
            let topics = consumer::by_topic(catalog, catalog.offsets_of(group).map(|(partition, _)| partition));
            wanted.extend(
                topics.map(|(it, numbers)| ((text(&it.name), topic_id(catalog, it.id)), BTreeSet::from_iter(numbers))),
            );
        }
    }
    let topics = wanted.into_iter().map(|((name, id), numbers)| {
        let partitions =
            numbers.into_iter().map(|number| offset(catalog, group, Named::of(&name, id), number, stable)).collect();
        OffsetFetchResponseTopics::default().with_partitions(partitions).with_name(name).with_topic_id(id)
    });
    topics.collect()
}

fn offset(catalog: &Catalog, group: GroupId, named: Named, number: i32, stable: bool) -> OffsetFetchResponsePartitions {
    let topic = named.find(catalog);
    let partition = topic.and_then(|topic| topic.partitions.get(number as usize).copied());
    let is_unstable = stable && partition.is_some_and(|id| catalog.is_pending(group, id));
    let partition = partition.filter(|_| !is_unstable);
    let (offset, note) =
        (partition.and_then(|id| catalog.committed(group, id)), partition.and_then(|id| catalog.note(group, id)));
    let error = match named {
        Named::Id(_) if topic.is_none() => Some(ResponseError::UnknownTopicId),
        _ => is_unstable.then_some(ResponseError::UnstableOffsetCommit),
    };
    OffsetFetchResponsePartitions::default()
        .with_partition_index(number)
        .with_error_code(error.map_or(0, |error| error.code()))
        .with_committed_offset(offset.map_or(-1, |offset| offset.0 as i64))
        .with_committed_leader_epoch(note.and_then(|note| note.leader_epoch).map_or(NO_EPOCH, |epoch| epoch as i32))
        .with_metadata(Some(text(note.map_or("", |note| &note.text))))
}

pub(crate) async fn delete(door: &Door, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let view = door.latest_view(Use::See).await;
    let admitted = precheck(door, rules::DELETE_OFFSETS, &request.group_id);
    let group = match admitted.and_then(|()| super::admin::existing(&view, &request.group_id)) {
        Ok(group) => group,
        Err(refusal) => return OffsetDeleteResponse::default().with_error_code(refusal.error.code()),
    };
    let read: BTreeSet<_> = view.catalog.members_of(group.id).flat_map(|member| &member.terms.topics).collect();
    let mut partitions = BTreeSet::new();
    let topics = request.topics.into_iter().map(|topic| {
        let answers = topic.partitions.iter().map(|asked| {
            let found = view.partition(topic.name.as_str(), asked.partition_index).and_then(|found| {
                match read.contains(&found.topic) {
                    true => Err(Refusal::new(ResponseError::GroupSubscribedToTopic, "a member reads the topic")),
                    false => Ok(partitions.insert(found.id)),
                }
            });
            let answer = OffsetDeleteResponsePartition::default().with_partition_index(asked.partition_index);
            answer.with_error_code(refusal::code(&found))
        });
        OffsetDeleteResponseTopic::default().with_partitions(answers.collect()).with_name(topic.name)
    });
    let response = OffsetDeleteResponse::default().with_topics(topics.collect());
    let deleted = door.services.groups.delete_offsets(&door.caller, group, partitions).await;
    response.with_error_code(refusal::code(&deleted.map_err(super::admin::unless_in_use)))
}
