//! Creating, changing and deleting topics.

use std::sync::Arc;

use tidelog_proto::{Error, ErrorCode, LogKind, PartitionId, SettingsChange, TopicId, TopicSettings, check_name};

use super::assignment;
use super::{conflict, groups, growth, subscriptions, topic_deleted};
use crate::wire::Verdict;
use crate::{COORDINATORS, Catalog, Change, Counters, KafkaEdit, Outcome, Partition, Refusal, Topic};

/// A take-over is one proposal, and every node holds the whole catalog. This bounds both.
const CLUSTER_PARTITIONS: usize = 1_000_000;

/// Each growth is remembered, with an offset for every partition, for as long as messages from before it are kept.
const GROWTHS: usize = 32;

pub(super) fn create(
    draft: &mut Catalog,
    name: String,
    (settings, kafka): (TopicSettings, KafkaEdit),
    token: u64,
) -> Verdict {
    match name == COORDINATORS {
        true if draft.coordinators().is_some() => return Ok(Outcome::Existed),
        true => {}
        false => check_name("topic", &name)?,
    }
    match draft.topic_named(&name) {
        Some(topic) if topic.creation_token == token => return Ok(Outcome::Done),
        Some(topic) if topic.settings.in_effect() == settings.in_effect() => return Ok(Outcome::Existed),
        Some(topic) => return Err(exists(topic, &settings).into()),
        None => {}
    }
    draft.check_bookies(settings.replicas)?;
    check_room(draft, settings.partitions)?;
    let id = TopicId(draft.counters().last_topic.0 + 1);
    draft.apply(Change::Counters(Counters { last_topic: id, ..draft.counters() }));
    put_with_partitions(
        draft,
        Topic { creation_token: token, kafka_settings: kafka.set, ..Topic::new(id, name, settings) },
    );
    Ok(Outcome::Done)
}

pub(super) fn update(
    draft: &mut Catalog,
    id: TopicId,
    change: SettingsChange,
    kafka: KafkaEdit,
) -> Result<(), Refusal> {
    let topic = draft.topic(id).ok_or_else(topic_deleted)?;
    let settings = topic.settings.changed(change)?;
    if settings.replicas > topic.settings.replicas {
        draft.check_bookies(settings.replicas)?;
    }
    let added = settings.partitions - topic.settings.partitions;
    check_room(draft, added)?;
    groups::check_growth(draft, topic, added)?;
    subscriptions::check_growth(draft, topic, added)?;
    let mut changed = Topic { settings, ..Topic::clone(topic) };
    growth::forget_overtaken(draft, &mut changed);
    kafka.apply(&mut changed.kafka_settings);
    if added > 0 && !topic.is_growing() {
        if changed.growths.len() >= GROWTHS {
            return Err(conflict(format!(
                "the topic has grown {GROWTHS} times since its oldest message was published"
            )));
        }
        changed.growing_from = topic.partitions.iter().filter_map(|id| Some(draft.partition(*id)?.epoch)).collect();
    }
    put_with_partitions(draft, changed);
    Ok(())
}

pub(super) fn delete(draft: &mut Catalog, id: TopicId) {
    let Some(topic) = draft.topic(id).cloned() else { return };
    let before = draft.clone();
    for &partition in &topic.partitions {
        for segment in LogKind::ALL.into_iter().flat_map(|log| before.log(partition, log)) {
            draft.apply(Change::SegmentRemoved(segment.id));
        }
        draft.apply(Change::PartitionRemoved(partition));
    }
    draft.apply(Change::TopicRemoved(id));
}

/// Stores the topic, with the partitions that its settings call for and that it lacks.
fn put_with_partitions(draft: &mut Catalog, mut topic: Topic) {
    for number in topic.partitions.len() as u32..topic.settings.partitions {
        let id = PartitionId(draft.counters().last_partition.0 + 1);
        draft.apply(Change::Counters(Counters { last_partition: id, ..draft.counters() }));
        assignment::hand_over(draft, Partition::new(id, topic.id, number));
        topic.partitions.push(id);
    }
    draft.apply(Change::Topic(Arc::new(topic)));
}

fn check_room(catalog: &Catalog, added: u32) -> Result<(), Refusal> {
    let present = catalog.partitions().len();
    if present + added as usize <= CLUSTER_PARTITIONS {
        return Ok(());
    }
    Err(conflict(format!("a cluster holds at most {CLUSTER_PARTITIONS} partitions, and this one has {present}")))
}

fn exists(topic: &Topic, wanted: &TopicSettings) -> Error {
    let both_expire = topic.settings.expires() && wanted.expires();
    let differences = topic.settings.differences(wanted).into_iter();
    let differences: Vec<_> = differences
        .filter(|(name, ..)| both_expire || !name.starts_with("retention"))
        .map(|(name, has, wanted)| format!("`{name}` is {has}, not {wanted}"))
        .collect();
    let why = format!("topic {:?} exists with other settings: {}", topic.name, differences.join("; "));
    Error::new(ErrorCode::TopicExists, why)
}
