//! The topics that a member's names and pattern stand for.

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use regex_lite::{Regex, RegexBuilder};
use tidelog_broker_engine::access::rules;
use tidelog_metadata::{Catalog, Terms};
use tidelog_proto::{TopicId, limits};

use crate::Door;
use crate::refusal::{Refusal, Refused};

/// The most topics that a member may name, and that it may read.
const TOPICS: usize = 10_000;

/// A pattern's text, and its compiled form. Matching a name takes time in proportion to the second.
const PATTERN_BYTES: usize = 4 << 10;
const COMPILED_BYTES: usize = 128 << 10;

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
        let pattern =
            compile(&kafka.pattern).map_err(|why| Refusal::new(ResponseError::InvalidRegularExpression, why))?;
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

/// It has to match a whole name.
fn compile(pattern: &str) -> Result<Regex, String> {
    if pattern.len() > PATTERN_BYTES {
        return Err(format!("a pattern may have {PATTERN_BYTES} bytes"));
    }
    let build =
        |text: &str| RegexBuilder::new(text).size_limit(COMPILED_BYTES).build().map_err(|error| error.to_string());
    // By itself first, or `a)|(b` would pass.
    build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_and_has_limits() {
        let pattern = compile(r"eu\..*|us").unwrap();
        assert_eq!(
            ["eu.orders", "us", "us.orders", "neu.orders"].map(|name| pattern.is_match(name)),
            [true, true, false, false]
        );
        for bad in ["a)|(b", "[", "(a{1000}){1000}", &"a".repeat(PATTERN_BYTES + 1)] {
            assert!(compile(bad).is_err(), "{bad}");
        }
    }
}
