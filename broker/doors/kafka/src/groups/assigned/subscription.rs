//! The topics that a member's names and pattern stand for.

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use tidelog_broker_engine::access::rules;
use tidelog_metadata::{Catalog, Terms};
use tidelog_proto::{TopicId, limits};

use crate::Door;
use crate::refusal::{Refusal, Refused};

/// The most topics that a member may name, and that it may read.
const TOPICS: usize = 10_000;

/// A pattern passes over the topics that the caller may not read, as in Kafka. A name does not.
pub(super) async fn topics(door: &Door, catalog: &Arc<Catalog>, terms: &Terms) -> Refused<BTreeSet<TopicId>> {
    let Some(kafka) = &terms.kafka else { return Ok(BTreeSet::new()) };
    if kafka.topic_names.len() > TOPICS || kafka.topic_names.iter().any(|name| name.len() > limits::NAME_BYTES) {
        return Err(Refusal::new(
            ResponseError::InvalidRequest,
            format!("a member may name {TOPICS} topics, by valid names"),
        ));
    }
    kafka.topic_names.iter().try_for_each(|name| door.caller.require(rules::COMMIT_IN_TOPIC.on(name)))?;
    let mut topics: BTreeSet<_> =
        kafka.topic_names.iter().filter_map(|name| Some(catalog.topic_named(name)?.id)).collect();
    if !kafka.pattern.is_empty() {
        let pattern = crate::pattern::compile(&kafka.pattern)?;
        let (catalog, caller) = (catalog.clone(), door.caller.clone());
        let search = move || {
            let matching = catalog.topics().filter(|topic| pattern.is_match(&topic.name));
            Vec::from_iter(
                matching.filter(|topic| caller.may(rules::COMMIT_IN_TOPIC.on(&topic.name))).map(|topic| topic.id),
            )
        };
        topics.extend(door.engine.env.compute(search).await);
    }
    if topics.len() > TOPICS {
        let why = format!("a member may read {TOPICS} topics, and this one's pattern matches {}", topics.len());
        return Err(Refusal::new(ResponseError::InvalidRequest, why));
    }
    Ok(topics)
}
