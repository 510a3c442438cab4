//! Which topics a group reads, and which hold its dead letters.

use std::collections::BTreeSet;
use std::sync::Arc;

use tidelog_metadata::{Catalog, Group, Topic};
use tidelog_proto::dead_letter;

/// The names of the topics that a group has offsets or members in.
pub(crate) fn topics_read<'a>(catalog: &'a Catalog, group: &Group) -> BTreeSet<&'a str> {
    // Its offsets in its own dead-letter topics only say how far those have been redriven.
    let dead: Vec<_> = sources(catalog, group).into_iter().map(|(_, dead)| dead.id).collect();
    // A Kafka member reads before its group has offsets.
    let read = catalog.members_of(group.id).flat_map(|member| &member.terms.topics).filter_map(|id| catalog.topic(*id));
    let topics = catalog.topics_of(group.id).into_iter().chain(read).filter(|topic| !dead.contains(&topic.id));
    topics.map(|topic| topic.name.as_str()).collect()
}

/// Each topic of a group that has a dead-letter topic, with that.
pub(crate) fn sources(catalog: &Catalog, group: &Group) -> Vec<(Arc<Topic>, Arc<Topic>)> {
    let with_dead = |topic: &Arc<Topic>| {
        let dead = catalog.topic_named(&dead_letter::group_topic(&topic.name, &group.name).ok()?)?;
        Some((topic.clone(), dead.clone()))
    };
    catalog.topics_of(group.id).into_iter().filter_map(with_dead).collect()
}
