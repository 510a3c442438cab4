//! Creating and changing topics.

use std::sync::Arc;

use tidelog_proto::{Error, ErrorCode, PartitionId, SettingsChange, TopicId, TopicSettings, check_name};

use super::assignment;
use super::{conflict, deletions, groups, growth, subscriptions, topic_deleted};
use crate::catalog::Deleted;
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
    make_room(draft, settings.partitions)?;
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
    let topic = &*draft.topic(id).ok_or_else(topic_deleted)?.clone();
    let settings = topic.settings.changed(change)?;
    if settings.replicas > topic.settings.replicas {
        draft.check_bookies(settings.replicas)?;
    }
    let added = settings.partitions - topic.settings.partitions;
    make_room(draft, added)?;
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

fn make_room(draft: &mut Catalog, added: u32) -> Result<(), Refusal> {
    let has_room = |catalog: &Catalog| catalog.partitions().len() + added as usize <= CLUSTER_PARTITIONS;
    deletions::make_room(draft, |what| matches!(what, Deleted::Topic(_)), has_room);
    let present = draft.partitions().len();
    if has_room(draft) {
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
