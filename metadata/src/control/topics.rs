//! Creating, changing and deleting topics.

use std::sync::Arc;

use tidelog_proto::units::{format_duration, format_size};
use tidelog_proto::{Error, ErrorCode, LogKind, PartitionId, SettingsChange, TopicId, TopicSettings, check_name};

use super::assignment;
use super::{conflict, groups, growth, subscriptions, topic_deleted};
use crate::wire::Verdict;
use crate::{Catalog, Change, Counters, NodeRole, Outcome, Partition, Refusal, Topic};

/// A take-over is one proposal, and every node holds the whole catalog. This bounds both.
const CLUSTER_PARTITIONS: usize = 1_000_000;

/// Each growth is remembered, with an offset for every partition, for as long as messages from before it are kept.
const GROWTHS: usize = 32;

pub(super) fn create(draft: &mut Catalog, name: String, settings: TopicSettings, token: u64) -> Verdict {
    check_name("topic", &name)?;
    match draft.topic_named(&name) {
        Some(topic) if topic.creation_token == token => return Ok(Outcome::Done),
        Some(topic) if topic.settings.in_effect() == settings.in_effect() => return Ok(Outcome::Existed),
        Some(topic) => return Err(exists(topic, &settings).into()),
        None => {}
    }
    check_bookies(draft, settings.replicas)?;
    check_room(draft, settings.partitions)?;
    let id = TopicId(draft.counters().last_topic.0 + 1);
    draft.apply(Change::Counters(Counters { last_topic: id, ..draft.counters() }));
    put_with_partitions(draft, Topic { creation_token: token, ..Topic::new(id, name, settings) });
    Ok(Outcome::Done)
}

pub(super) fn update(draft: &mut Catalog, id: TopicId, change: SettingsChange) -> Result<(), Refusal> {
    let topic = draft.topic(id).ok_or_else(topic_deleted)?;
    let settings = topic.settings.changed(change)?;
    if settings.replicas > topic.settings.replicas {
        check_bookies(draft, settings.replicas)?;
    }
    let added = settings.partitions - topic.settings.partitions;
    check_room(draft, added)?;
    groups::check_growth(draft, topic, added)?;
    subscriptions::check_growth(draft, topic, added)?;
    let mut changed = Topic { settings, ..Topic::clone(topic) };
    growth::forget_overtaken(draft, &mut changed);
    if settings.compact && !topic.settings.compact && (changed.is_growing() || !changed.growths.is_empty()) {
        let why = "a topic that has grown cannot become compacted while it keeps messages from before, because a \
                   tombstone would miss its key's old partition";
        return Err(conflict(why.to_owned()));
    }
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

fn check_bookies(catalog: &Catalog, replicas: u32) -> Result<(), Error> {
    let bookies = catalog.nodes(NodeRole::Bookie).filter(|bookie| !bookie.lost && !bookie.leaving).count();
    if bookies >= replicas as usize {
        return Ok(());
    }
    let advice = if bookies == 0 { "start a bookie" } else { "start more bookies, or ask for fewer replicas" };
    let why = format!("`replicas` is {replicas}, which needs as many bookies, and the cluster has {bookies}; {advice}");
    Err(Error::new(ErrorCode::NotEnoughBookies, why))
}

fn check_room(catalog: &Catalog, added: u32) -> Result<(), Refusal> {
    let present = catalog.partitions().len();
    if present + added as usize <= CLUSTER_PARTITIONS {
        return Ok(());
    }
    Err(conflict(format!("a cluster holds at most {CLUSTER_PARTITIONS} partitions, and this one has {present}")))
}

fn exists(topic: &Topic, wanted: &TopicSettings) -> Error {
    let is_compacted = topic.settings.compact || wanted.compact;
    let differences: Vec<_> = std::iter::zip(describe(&topic.settings), describe(wanted))
        .filter(|(has, wanted)| has != wanted && !(is_compacted && has.0.starts_with("retention")))
        .map(|((name, has), (_, wanted))| format!("`{name}` is {has}, not {wanted}"))
        .collect();
    let why = format!("topic {:?} exists with other settings: {}", topic.name, differences.join("; "));
    Error::new(ErrorCode::TopicExists, why)
}

fn describe(settings: &TopicSettings) -> [(&'static str, String); 9] {
    let TopicSettings {
        partitions,
        replicas,
        retention,
        retention_bytes,
        compact,
        segment_bytes,
        segment_age,
        tombstone_grace,
        drop_settled,
    } = *settings;
    [
        ("partitions", partitions.to_string()),
        ("replicas", replicas.to_string()),
        ("retention", format_duration(retention)),
        ("retention_bytes", format_size(retention_bytes)),
        ("compact", compact.to_string()),
        ("segment_bytes", format_size(segment_bytes)),
        ("segment_age", format_duration(segment_age)),
        ("tombstone_grace", format_duration(tombstone_grace)),
        ("drop_settled", drop_settled.to_string()),
    ]
}
